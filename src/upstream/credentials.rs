//! The headers by which a remote server knows us: those in the config, and the token from `login`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use url::Url;

use super::oauth::{Grant, GrantFile};
use crate::model::Secrets;

type Headers = Vec<(String, String)>;

#[derive(Clone)]
pub struct Credentials(Arc<Sources>);

struct Sources {
    configured: Mutex<Headers>,
    reread: Box<dyn Fn() -> Option<Headers> + Send + Sync>,
    grant: GrantFile,
    /// This keeps the tokens of the login that was read last redacted.
    tokens: Mutex<Secrets>,
    current: Mutex<Arc<CredentialHeaders>>,
    /// The thread that does a renewal holds this throughout.
    renewing: Mutex<()>,
    /// Callers wait for a renewal here, so that each of them does not block a thread.
    renewal_queue: tokio::sync::Mutex<()>,
}

/// Holds the headers that one reading of the config and the login gave.
#[derive(Default)]
pub struct CredentialHeaders {
    pub headers: HeaderMap,
    /// This says why the login could not be read or renewed.
    pub renewal_error: Option<String>,
    announced: AtomicBool,
}

/// Says what a server found wrong with our credential.
#[derive(Clone, Debug, PartialEq)]
pub enum AuthChallenge {
    Invalid,
    /// The credential lacks these scopes, which only a new login can add.
    Scopes(String),
}

impl Credentials {
    /// `reread` may block.
    pub fn new(
        headers: Headers,
        reread: impl Fn() -> Option<Headers> + Send + Sync + 'static,
        oauth_file: PathBuf,
    ) -> Self {
        Self(Arc::new(Sources {
            configured: Mutex::new(headers),
            reread: Box::new(reread),
            grant: GrantFile::at(oauth_file),
            tokens: Mutex::default(),
            current: Mutex::default(),
            renewing: Mutex::default(),
            renewal_queue: tokio::sync::Mutex::default(),
        }))
    }

    pub(super) fn current(&self) -> Arc<CredentialHeaders> {
        self.0.current.lock().clone()
    }

    /// Reads the credentials for the first time. It fails only on a header that cannot be sent.
    pub(super) async fn load(&self, url: &Url) -> Result<(), String> {
        let sources = self.0.clone();
        let url = url.clone();
        let read = move || sources.build_headers(sources.grant.read_for(&url));
        *self.0.current.lock() = Arc::new(tokio::task::spawn_blocking(read).await.map_err(|error| error.to_string())??);
        Ok(())
    }

    /// Looks for a better credential than the refused one, and does so once however many calls were refused with it. A
    /// caller that gives up does not stop the renewal, which may have spent a refresh token by then.
    pub(super) async fn renew(
        &self,
        url: &Url,
        refused: &Arc<CredentialHeaders>,
        auth_challenge: AuthChallenge,
    ) -> Arc<CredentialHeaders> {
        let _queue_guard = self.0.renewal_queue.lock().await;
        let sources = self.0.clone();
        let url = url.clone();
        let refused = refused.clone();
        let _ = tokio::task::spawn_blocking(move || sources.renew(&url, &refused, &auth_challenge)).await;
        self.current()
    }

    /// Returns true only to the first caller that asks about these headers.
    pub(super) fn should_announce(&self, current: &CredentialHeaders) -> bool {
        !current.announced.swap(true, Ordering::Relaxed)
    }

    /// Says what the operator can do about a refusal.
    pub(super) fn remedy(&self) -> String {
        if self.0.has_own_authorization() {
            return "correct the Authorization header in its config".to_owned();
        }
        format!("run `mcpwarden login {}`, or correct its headers", self.0.grant.server())
    }
}

impl Sources {
    fn renew(&self, url: &Url, refused: &Arc<CredentialHeaders>, auth_challenge: &AuthChallenge) {
        let _renewing = self.renewing.lock();
        if !Arc::ptr_eq(&self.current.lock(), refused) {
            return;
        }
        if let Some(headers) = (self.reread)() {
            *self.configured.lock() = headers;
        }
        let bearer = refused.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let grant = match auth_challenge {
            _ if self.has_own_authorization() => Ok(None),
            AuthChallenge::Invalid => self.grant.refresh(url, bearer),
            AuthChallenge::Scopes(scopes) => self.grant.want_scopes(url, scopes),
        };
        // After a failed refresh the old token stays, so that the next refusal tries to refresh it again.
        let renewed = grant.map_err(|error| format!("{error:#}")).and_then(|grant| self.build_headers(Ok(grant)));
        let unchanged = |renewal_error| CredentialHeaders {
            headers: refused.headers.clone(),
            renewal_error: Some(renewal_error),
            ..CredentialHeaders::default()
        };
        *self.current.lock() = Arc::new(renewed.unwrap_or_else(unchanged));
    }

    fn has_own_authorization(&self) -> bool {
        self.configured.lock().iter().any(|(name, _)| name.eq_ignore_ascii_case(AUTHORIZATION.as_str()))
    }

    fn build_headers(&self, grant: anyhow::Result<Option<Grant>>) -> Result<CredentialHeaders, String> {
        let renewal_error = grant.as_ref().err().map(|error| format!("{error:#}"));
        let grant = grant.unwrap_or_default();
        *self.tokens.lock() = Secrets::new(grant.iter().flat_map(Grant::secrets));
        let bearer = grant.and_then(|grant| grant.access_token());
        let bearer = bearer.map(|token| (AUTHORIZATION.to_string(), format!("Bearer {token}")));
        let mut headers = HeaderMap::new();
        // A configured header comes last, and so wins.
        for (name, value) in bearer.iter().chain(self.configured.lock().iter()) {
            let invalid = || format!("the header {name:?} has a name or a value that HTTP does not allow");
            let mut value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| invalid())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
        }
        Ok(CredentialHeaders { headers, renewal_error, ..CredentialHeaders::default() })
    }
}
