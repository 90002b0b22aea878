//! HTTP clients, which all share one TLS configuration. The host's certificates are read only if it is used.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use reqwest::Client;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use rustls_platform_verifier::Verifier;
use url::{Host, Url};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than the default keepalive interval, so that a probe finds the connection that it is meant to test.
const IDLE_CONNECTION_LIFE: Duration = Duration::from_secs(50);
const MAX_IDLE_CONNECTIONS: usize = 32;
const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));
static VERIFIER: LazyLock<Result<Verifier, Error>> = LazyLock::new(|| Verifier::new(PROVIDER.clone()));
static TLS: LazyLock<Result<ClientConfig, Error>> = LazyLock::new(|| {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(LazyVerifier)).with_no_client_auth())
});

/// Makes a client with a pool of its own. It follows no redirect and repeats no request, since its callers decide that.
pub fn for_url(url: &Url) -> anyhow::Result<Client> {
    let builder = Client::builder()
        .tls_backend_preconfigured(TLS.clone()?)
        .user_agent(USER_AGENT)
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_CONNECTION_LIFE)
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS);
    Ok(if is_loopback(url) { builder.no_proxy() } else { builder }.build()?)
}

/// Reads the certificates off the runtime's thread, ahead of the handshake that would do it there.
pub async fn prepare_for(url: &Url) {
    if url.scheme() == "https" {
        let _ = tokio::task::spawn_blocking(|| VERIFIER.is_ok()).await;
    }
}

/// Clients that a library builds by itself need this. It does nothing if a provider is already installed.
pub fn install_provider() {
    let _ = CryptoProvider::clone(&PROVIDER).install_default();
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

/// Passes on to the platform's verifier, which is made on first use.
#[derive(Debug)]
struct LazyVerifier;

fn verifier() -> Result<&'static Verifier, Error> {
    VERIFIER.as_ref().map_err(Error::clone)
}

impl ServerCertVerifier for LazyVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        verifier()?.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verifier()?.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verifier()?.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
