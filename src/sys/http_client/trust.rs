//! Decides whether a server's certificate is to be trusted.

use std::sync::{Arc, LazyLock};

use rustls::client::danger::{ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};
use sha2::{Digest, Sha256};

use super::tls::PROVIDER;

/// Holds certificates that the user trusts. Each may be an authority, or a server's own.
#[derive(Debug)]
pub struct Trusted {
    authorities: Arc<WebPkiServerVerifier>,
    digests: Vec<[u8; 32]>,
}

/// Gives the certificates in `SSL_CERT_FILE` and `SSL_CERT_DIR`, or else the system's. The first call reads them.
pub fn of_host() -> Result<&'static Trusted, Error> {
    static HOST: LazyLock<Result<Trusted, Error>> = LazyLock::new(|| {
        let found = rustls_native_certs::load_native_certs();
        Trusted::new(found.certs).ok_or_else(|| {
            let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
            Error::General(format!("this host trusts no certificates{cause}; install some, or set ca_file"))
        })
    });
    HOST.as_ref().map_err(Error::clone)
}

impl Trusted {
    /// Gives `None` if none of the certificates can be used.
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Option<Self> {
        let digests = certificates.iter().map(digest).collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        let authorities = WebPkiServerVerifier::builder_with_provider(roots.into(), PROVIDER.clone()).build().ok()?;
        Some(Self { authorities, digests })
    }

    pub fn verify(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.authorities.verify_server_cert(leaf, intermediates, name, &[], now) {
            Err(error) if lacks_only_an_issuer(&error) => {}
            verdict => return verdict,
        }
        if !self.digests.contains(&digest(leaf)) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        Ok(ServerCertVerified::assertion())
    }
}

fn digest(certificate: &CertificateDer) -> [u8; 32] {
    Sha256::digest(certificate).into()
}

/// openssl marks a self-signed certificate as an authority, which webpki refuses for a server. webpki gives either of
/// these errors only after it has found the dates good, and a test holds it to that.
fn lacks_only_an_issuer(error: &Error) -> bool {
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => true,
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rustls::pki_types::pem::PemObject;

    use super::*;

    /// `openssl req -x509 -days 2` made both for 127.0.0.1, and their keys were thrown away.
    const SELF_SIGNED: &[u8] = include_bytes!("../../../tests/fixtures/self-signed.pem");
    const VALID_AT: u64 = 1798518440;
    const WEEK: u64 = 7 * 24 * 3600;

    #[test]
    fn a_named_self_signed_certificate_is_trusted_only_for_its_names_and_dates() {
        let [named, stranger]: [CertificateDer; 2] =
            CertificateDer::pem_slice_iter(SELF_SIGNED).map(Result::unwrap).collect::<Vec<_>>().try_into().unwrap();
        let trusted = Trusted::new(vec![named.clone()]).unwrap();
        let accepts = |leaf: &CertificateDer, name: &str, at| {
            let now = UnixTime::since_unix_epoch(Duration::from_secs(at));
            trusted.verify(leaf, &[], &ServerName::try_from(name).unwrap(), now).is_ok()
        };
        assert!(accepts(&named, "127.0.0.1", VALID_AT));
        assert!(!accepts(&stranger, "127.0.0.1", VALID_AT));
        assert!(!accepts(&named, "localhost", VALID_AT));
        assert!(!accepts(&named, "127.0.0.1", VALID_AT + WEEK));
        assert!(!accepts(&named, "127.0.0.1", VALID_AT - WEEK));
    }
}
