//! TLS configurations. The host's certificates are read only if they are used.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, SignatureScheme};
use url::Url;

use super::ConnectOptions;
use super::trust::{self, Trusted};

type Builder = ConfigBuilder<ClientConfig, WantsClientCert>;

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::ring::default_provider()));

pub fn shared() -> Result<ClientConfig, Error> {
    static SHARED: LazyLock<Result<ClientConfig, Error>> =
        LazyLock::new(|| Ok(builder(Verifier::OfHost)?.with_no_client_auth()));
    SHARED.clone()
}

/// An error names the key and the file that are at fault.
pub fn for_server(server: &Url, options: &ConnectOptions) -> Result<ClientConfig, String> {
    let verifier = match &options.ca_file {
        Some(path) => {
            let trusted = read_trusted(path).map_err(|problem| format!("ca_file: {} {problem}", path.display()))?;
            let host = server.host_str().unwrap_or_default().trim_matches(['[', ']']);
            Verifier::OfServer { name: ServerName::try_from(host.to_owned()).ok(), trusted }
        }
        None => Verifier::OfHost,
    };
    let builder = builder(verifier).map_err(|error| error.to_string())?;
    match &options.client_cert {
        Some(path) => identified(builder, path).map_err(|problem| format!("client_cert: {} {problem}", path.display())),
        None => Ok(builder.with_no_client_auth()),
    }
}

fn builder(verifier: Verifier) -> Result<Builder, Error> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

fn read_trusted(path: &Path) -> Result<Trusted, String> {
    Trusted::new(certificates(&read(path)?)?).ok_or_else(|| "holds no certificate that can be used".to_owned())
}

fn identified(builder: Builder, path: &Path) -> Result<ClientConfig, String> {
    let pem = read(path)?;
    let chain = certificates(&pem)?;
    let no_key = |_| "holds no private key, or an encrypted one; append the key to it, unencrypted";
    let key = PrivateKeyDer::from_pem_slice(&pem).map_err(no_key)?;
    builder.with_client_auth_cert(chain, key).map_err(|error| format!("holds a certificate and key that fail: {error}"))
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot be read: {error}"))?;
    // Some editors begin a file with a byte order mark, which would hide its first section.
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if !found.is_empty() => Ok(found),
        Ok(_) => Err("holds no PEM certificate, which begins with -----BEGIN CERTIFICATE-----".to_owned()),
        Err(_) => Err("is not valid PEM".to_owned()),
    }
}

#[derive(Debug)]
enum Verifier {
    OfHost,
    /// Only these certificates vouch for the server. The host's also vouch for others, such as its issuer or a proxy.
    OfServer {
        name: Option<ServerName<'static>>,
        trusted: Trusted,
    },
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Self::OfServer { name: own_name, trusted } = self {
            let verdict = trusted.verify(leaf, intermediates, name, now);
            if verdict.is_ok() || own_name.as_ref().is_none_or(|own_name| own_name == name) {
                return verdict;
            }
        }
        trust::of_host()?.verify(leaf, intermediates, name, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
