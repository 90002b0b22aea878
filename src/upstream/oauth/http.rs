//! Sends the requests of OAuth, and keeps a public server from steering them to private addresses.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, ensure};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION};
use http::{Request, Response, StatusCode};
use rmcp::transport::OAuthAddressPolicy;
use url::Url;

use crate::sys::blocking;
use crate::sys::http_client::{self, Connector};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;

#[derive(Clone)]
pub struct OAuthHttp {
    connector: Connector,
    /// There is none for a refresh, which goes only to the endpoint that the login settled.
    guard: Option<AddressGuard>,
}

#[derive(Clone)]
struct AddressGuard {
    server: Url,
    /// The server's name is looked up once, so that it cannot be private now and public at the next request.
    server_addresses: Vec<SocketAddr>,
    policy: OAuthAddressPolicy,
    is_private: bool,
}

impl OAuthHttp {
    pub fn for_refresh(connector: Connector) -> Self {
        Self { connector, guard: None }
    }

    pub async fn for_login(connector: Connector, server: &Url) -> Self {
        // A name that only a proxy can look up has no address here.
        let addresses = look_up(server).await.unwrap_or_default();
        Self { connector, guard: Some(AddressGuard::new(server, addresses)) }
    }

    /// Tells whether secrets may be sent to this URL. Plain HTTP will do for this host, and for a private server that
    /// the user has chosen to reach that way.
    pub fn is_safe(&self, url: &Url) -> bool {
        let is_own_plain_host = |guard: &AddressGuard| {
            guard.is_private && guard.server.scheme() == "http" && guard.server.host() == url.host()
        };
        let may_be_plain = http_client::is_loopback(url) || self.guard.as_ref().is_some_and(is_own_plain_host);
        url.scheme() == "https" || url.scheme() == "http" && may_be_plain
    }

    /// Follows the redirects that keep both the body and the origin.
    pub async fn post(
        &self,
        url: &str,
        content_type: &str,
        authorization: Option<&str>,
        body: String,
    ) -> anyhow::Result<Response<Vec<u8>>> {
        let mut url = Url::parse(url)?;
        for _ in 0..=MAX_REDIRECTS {
            let mut request =
                Request::post(url.as_str()).header(CONTENT_TYPE, content_type).header(ACCEPT, "application/json");
            if let Some(authorization) = authorization {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = self.send(request.body(body.clone().into_bytes())?).await?;
            match redirection(&url, &response) {
                Some(target) => url = target,
                None => return Ok(response),
            }
        }
        anyhow::bail!("it redirected more than {MAX_REDIRECTS} times")
    }

    pub async fn send(&self, request: Request<Vec<u8>>) -> anyhow::Result<Response<Vec<u8>>> {
        let mut response = self.open(request).await?;
        let mut whole = Response::new(Vec::new());
        *whole.status_mut() = response.status();
        *whole.headers_mut() = response.headers().clone();
        while let Some(chunk) = response.chunk().await? {
            whole.body_mut().extend_from_slice(&chunk);
            ensure!(whole.body().len() <= MAX_RESPONSE_BYTES, "the response is too large");
        }
        Ok(whole)
    }

    /// Sends a request, and leaves the body of its response unread.
    pub async fn open(&self, request: Request<Vec<u8>>) -> anyhow::Result<reqwest::Response> {
        let request = reqwest::Request::try_from(request)?;
        let url = request.url();
        let mut builder = self.connector.builder(url)?.timeout(REQUEST_TIMEOUT);
        if let Some(guard) = &self.guard {
            ensure!(guard.policy.allows_url(url), not_allowed(url));
            if let Some(name) = url.domain()
                && self.connector.proxy_for(url).is_none()
            {
                builder = builder.resolve_to_addrs(name, &guard.allowed_addresses(url).await?);
            }
        }
        Ok(builder.build()?.execute(request).await?)
    }
}

impl AddressGuard {
    /// A server that the user has configured at a private address may have its issuer at one too.
    fn new(server: &Url, server_addresses: Vec<SocketAddr>) -> Self {
        let mut by_address = server.clone();
        let is_private = match server_addresses.first() {
            Some(first) if !server_addresses.iter().any(is_public) => by_address.set_ip_host(first.ip()).is_ok(),
            _ => http_client::is_loopback(server),
        };
        let policy = OAuthAddressPolicy::new(&by_address);
        let policy = if is_private { policy.allowing_private_addresses() } else { policy };
        Self { server: server.clone(), server_addresses, policy, is_private }
    }

    async fn allowed_addresses(&self, url: &Url) -> anyhow::Result<Vec<SocketAddr>> {
        if url.host() == self.server.host() && !self.server_addresses.is_empty() {
            return Ok(self.server_addresses.clone());
        }
        let mut addresses = look_up(url).await?;
        addresses.retain(|address| self.policy.allows_resolved_ip(address.ip()));
        ensure!(!addresses.is_empty(), not_allowed(url));
        Ok(addresses)
    }
}

fn not_allowed(url: &Url) -> String {
    format!("{} is at an internal address, to which this server may not send us", url.host_str().unwrap_or_default())
}

fn is_public(address: &SocketAddr) -> bool {
    let of_public_server = Url::parse("https://server.invalid").map(|url| OAuthAddressPolicy::new(&url));
    of_public_server.is_ok_and(|policy| policy.allows_resolved_ip(address.ip()))
}

/// The addresses have port 0, for which the client puts the URL's own.
async fn look_up(url: &Url) -> anyhow::Result<Vec<SocketAddr>> {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let query = (host.to_owned(), 0);
    Ok(blocking::run(move || query.to_socket_addrs())
        .await
        .with_context(|| format!("cannot look up {host}"))?
        .collect())
}

fn redirection(from: &Url, response: &Response<Vec<u8>>) -> Option<Url> {
    let keeps_body = matches!(response.status(), StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    let target = from.join(response.headers().get(LOCATION)?.to_str().ok()?).ok()?;
    (keeps_body && target.origin() == from.origin()).then_some(target)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nothing is looked up or sent: the test only asks the guard.
    #[test]
    fn only_a_server_whose_every_address_is_private_may_name_a_private_issuer() {
        let allows = |server: &[&str], issuer: &str| {
            let addresses = server.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 0)).collect();
            let guard = AddressGuard::new(&"https://mcp.example/mcp".parse().unwrap(), addresses);
            guard.policy.allows_resolved_ip(issuer.parse().unwrap())
        };
        assert!(allows(&["10.0.0.1"], "10.0.0.2") && allows(&["127.0.1.1"], "127.0.0.1"));
        assert!(!allows(&["10.0.0.1"], "127.0.0.1") && !allows(&["10.0.0.1"], "169.254.0.1"));
        for public in [&["93.184.216.34"][..], &["10.0.0.1", "93.184.216.34"], &[]] {
            assert!(!allows(public, "10.0.0.2"), "{public:?}");
        }
    }
}
