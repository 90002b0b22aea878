//! Posts an alert.

use std::time::Duration;

use anyhow::Context;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, StatusCode, redirect};
use url::{Host, Url};

const TIMEOUT: Duration = Duration::from_secs(10);
/// The waits before the second and third attempts.
const RETRIES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];

/// No error names the URL, which is often the webhook's only secret.
pub async fn post(url: &str, body: Vec<u8>) -> anyhow::Result<()> {
    let url = Url::parse(url).context("its URL is not valid")?;
    // Made for each alert, since alerts are rare and the system's certificates take memory.
    let target = url.clone();
    let client = tokio::task::spawn_blocking(move || client(&target)).await??;
    let mut waits = RETRIES.into_iter();
    loop {
        let sent = client.post(url.clone()).header(CONTENT_TYPE, "application/json").body(body.clone()).send().await;
        let (error, may_pass) = match sent.map(|response| response.status()) {
            Ok(status) if status.is_success() => return Ok(()),
            Ok(status) => (
                anyhow::anyhow!("it answered {status}"),
                status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
            ),
            Err(error) => (error.without_url().into(), true),
        };
        match waits.next().filter(|_| may_pass) {
            Some(wait) => tokio::time::sleep(wait).await,
            None => return Err(error),
        }
    }
}

fn client(url: &Url) -> reqwest::Result<Client> {
    // This fails only if it has been done already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
    if url.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    }
    if is_loopback(url) {
        builder = builder.no_proxy();
    }
    builder.build()
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}
