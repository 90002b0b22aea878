//! Makes HTTP clients, with the proxy and the certificates of our environment or of one server's settings.

mod tls;
mod trust;

use std::path::PathBuf;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::{Client, ClientBuilder};
use rustls::ClientConfig;
use url::{Host, Url};

use super::blocking;
use super::resolver::Resolver;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than the default keepalive interval, so that a probe finds the connection that it is meant to test.
const IDLE_CONNECTION_LIFE: Duration = Duration::from_secs(50);
const MAX_IDLE_CONNECTIONS: usize = 32;
const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
const PROXY_SCHEMES: &[&str] = &["http", "https", "socks4", "socks4a", "socks5", "socks5h"];

/// Holds what a server's settings say about connecting to it. The default leaves it all to our environment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConnectOptions {
    pub proxy: Proxy,
    pub ca_file: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Proxy {
    #[default]
    FromEnvironment,
    Off,
    Through(Url),
}

impl Proxy {
    /// An error does not quote the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // As in `HTTPS_PROXY`, a host and a port alone mean an HTTP proxy.
        let is_bare = !text.contains("://") && text.contains(':');
        match Url::parse(&if is_bare { format!("http://{text}") } else { text.to_owned() }) {
            Ok(url) if PROXY_SCHEMES.contains(&url.scheme()) && url.has_host() => Ok(Self::Through(url)),
            _ if text == "off" => Ok(Self::Off),
            _ => Err(format!(r#"must be "off", or a URL that begins with one of {}://"#, PROXY_SCHEMES.join("://, "))),
        }
    }
}

/// Makes the clients for one server and its issuer.
#[derive(Clone, Default)]
pub struct Connector {
    proxy: Proxy,
    /// Without certificates of its own, it uses the configuration that all such clients share.
    tls: Option<ClientConfig>,
}

impl Connector {
    /// Reads the files that the options name, so it blocks.
    pub fn new(server: &Url, options: ConnectOptions) -> Result<Self, String> {
        let has_own_tls = options.ca_file.is_some() || options.client_cert.is_some();
        let tls = has_own_tls.then(|| tls::for_server(server, &options)).transpose()?;
        Ok(Self { proxy: options.proxy, tls })
    }

    /// Makes a client with a pool of its own. It follows no redirect and repeats no request, since its callers decide
    /// that.
    pub fn client(&self, url: &Url) -> anyhow::Result<Client> {
        Ok(self.builder(url)?.build()?)
    }

    pub fn builder(&self, url: &Url) -> anyhow::Result<ClientBuilder> {
        let builder = Client::builder()
            .tls_backend_preconfigured(self.tls.clone().map_or_else(tls::shared, Ok)?)
            .dns_resolver(Resolver)
            .user_agent(USER_AGENT)
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_CONNECTION_LIFE)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS);
        Ok(match &self.proxy {
            Proxy::Through(proxy) => builder.proxy(reqwest::Proxy::all(proxy.as_str())?),
            Proxy::FromEnvironment if !is_loopback(url) => builder,
            Proxy::FromEnvironment | Proxy::Off => builder.no_proxy(),
        })
    }

    /// Names the proxy that carries requests for this URL, without its password.
    pub fn proxy_for(&self, url: &Url) -> Option<String> {
        let matcher = match &self.proxy {
            Proxy::Through(proxy) => Matcher::builder().all(proxy.to_string()).build(),
            Proxy::FromEnvironment if !is_loopback(url) => Matcher::from_env(),
            Proxy::FromEnvironment | Proxy::Off => return None,
        };
        let intercept = matcher.intercept(&url.origin().ascii_serialization().parse().ok()?)?;
        Some(intercept.uri().to_string().trim_end_matches('/').to_owned())
    }
}

/// Makes a client that takes its proxy and certificates from our environment.
pub fn for_url(url: &Url) -> anyhow::Result<Client> {
    Connector::default().client(url)
}

/// Reads the host's certificates off the runtime's thread, ahead of the handshake that would do it there.
pub async fn prepare_for(url: &Url) {
    if url.scheme() == "https" {
        blocking::run(|| trust::of_host().is_ok()).await;
    }
}

/// Whether the URL names this host, as `0.0.0.0` also does.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback() || address.is_unspecified(),
        None => false,
    }
}
