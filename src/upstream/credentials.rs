//! The headers by which a remote server knows us: those in the config, and the token from `login`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use url::Url;

use super::oauth::{Grant, GrantFile, Lifetime, TokenError};
use crate::model::Secrets;
use crate::sys::blocking;
use crate::sys::http_client::Connector;

/// An issuer that is down is asked no more often than this, however many calls are refused.
const OUTAGE_PAUSE: Duration = Duration::from_secs(1);
/// After a refresh by the clock has failed, the next one waits this long.
const REFRESH_PAUSE: Duration = Duration::from_secs(10);

type Headers = Vec<(String, String)>;

#[derive(Clone)]
pub struct Credentials(Arc<Sources>);

struct Sources {
    configured: Mutex<Headers>,
    reread: Box<dyn Fn() -> Option<Headers> + Send + Sync>,
    grant: GrantFile,
    connector: Connector,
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
    /// This is when the issuer was found to be down, if that is why.
    pub outage: Option<Instant>,
    lifetime: Option<Lifetime>,
    is_being_refreshed: AtomicBool,
    /// This is set until someone has been told that the headers differ from the last ones.
    is_news: AtomicBool,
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
        connector: Connector,
    ) -> Self {
        Self(Arc::new(Sources {
            configured: Mutex::new(headers),
            reread: Box::new(reread),
            grant: GrantFile::at(oauth_file),
            connector,
            tokens: Mutex::default(),
            current: Mutex::default(),
            renewing: Mutex::default(),
            renewal_queue: tokio::sync::Mutex::default(),
        }))
    }

    pub(super) fn current(&self) -> Arc<CredentialHeaders> {
        self.0.current.lock().clone()
    }

    pub(super) fn connector(&self) -> &Connector {
        &self.0.connector
    }

    /// Gives the headers to send now. A token that is near its end is refreshed in the background, and the caller waits
    /// only for one that has expired.
    pub(super) async fn unexpired(&self, url: &Url) -> Arc<CredentialHeaders> {
        let current = self.current();
        let Some(lifetime) = current.lifetime else { return current };
        let now = SystemTime::now();
        if lifetime.expires_at.is_some_and(|expires_at| expires_at <= now) {
            return Box::pin(self.replace(url, &current, None)).await;
        }
        if lifetime.renew_at <= now && !current.is_being_refreshed.swap(true, Ordering::Relaxed) {
            let (credentials, url, old) = (self.clone(), url.clone(), current.clone());
            tokio::spawn(async move { credentials.replace(&url, &old, None).await });
        }
        current
    }

    /// Reads the credentials for the first time. It fails only on a header that cannot be sent.
    pub(super) async fn load(&self, url: &Url) -> Result<(), String> {
        let sources = self.0.clone();
        let url = url.clone();
        let read = move || sources.build_headers(sources.grant.read_for(&url));
        *self.0.current.lock() = Arc::new(blocking::run(read).await?);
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
        if refused.outage.is_some_and(|since| since.elapsed() < OUTAGE_PAUSE) {
            return self.current();
        }
        self.replace(url, refused, Some(auth_challenge)).await
    }

    /// With no challenge, it is the clock that calls for new headers.
    async fn replace(
        &self,
        url: &Url,
        old: &Arc<CredentialHeaders>,
        auth_challenge: Option<AuthChallenge>,
    ) -> Arc<CredentialHeaders> {
        let _queue_guard = self.0.renewal_queue.lock().await;
        let sources = self.0.clone();
        let url = url.clone();
        let old = old.clone();
        blocking::run(move || sources.replace(&url, &old, auth_challenge)).await;
        self.current()
    }

    /// Says what the operator can do about a refusal.
    pub(super) fn remedy(&self) -> String {
        if self.0.has_own_authorization() {
            return "correct the Authorization header in its config".to_owned();
        }
        format!("run `mcpwarden login {}`, or correct its headers", self.0.grant.server())
    }
}

impl CredentialHeaders {
    /// Returns true only to the first caller that asks about headers which have replaced others.
    pub fn take_news(&self) -> bool {
        self.is_news.swap(false, Ordering::Relaxed)
    }

    /// After a failed refresh the old token stays. It may still serve, and the next refusal tries to refresh it again.
    fn kept_after(&self, error: &anyhow::Error) -> Self {
        let is_outage = matches!(error.downcast_ref(), Some(TokenError::Outage(_)));
        Self {
            headers: self.headers.clone(),
            renewal_error: Some(format!("{error:#}")),
            outage: is_outage.then(Instant::now),
            lifetime: self.lifetime.map(|_| Lifetime { renew_at: SystemTime::now() + REFRESH_PAUSE, expires_at: None }),
            ..Self::default()
        }
    }
}

impl Sources {
    fn replace(&self, url: &Url, old: &Arc<CredentialHeaders>, auth_challenge: Option<AuthChallenge>) {
        let _renewing = self.renewing.lock();
        if !Arc::ptr_eq(&self.current.lock(), old) {
            return;
        }
        if let Some(headers) = (self.reread)() {
            *self.configured.lock() = headers;
        }
        let bearer = old.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let grant = match auth_challenge {
            _ if self.has_own_authorization() => Ok(None),
            None => self.grant.refresh(url, &self.connector, None),
            Some(AuthChallenge::Invalid) => self.grant.refresh(url, &self.connector, bearer),
            Some(AuthChallenge::Scopes(scopes)) => self.grant.want_scopes(url, &scopes),
        };
        let new = grant.and_then(|grant| self.build_headers(Ok(grant)).map_err(anyhow::Error::msg));
        let new = new.unwrap_or_else(|error| old.kept_after(&error));
        new.is_news.store(new.headers != old.headers || old.take_news(), Ordering::Relaxed);
        *self.current.lock() = Arc::new(new);
    }

    fn has_own_authorization(&self) -> bool {
        self.configured.lock().iter().any(|(name, _)| name.eq_ignore_ascii_case(AUTHORIZATION.as_str()))
    }

    fn build_headers(&self, grant: anyhow::Result<Option<Grant>>) -> Result<CredentialHeaders, String> {
        let renewal_error = grant.as_ref().err().map(|error| format!("{error:#}"));
        let grant = grant.unwrap_or_default();
        *self.tokens.lock() = Secrets::new(grant.iter().flat_map(Grant::secrets));
        let lifetime = grant.as_ref().and_then(Grant::lifetime);
        let bearer = grant.map(|grant| (AUTHORIZATION.to_string(), format!("Bearer {}", grant.tokens.access)));
        let mut headers = HeaderMap::new();
        // A configured header comes last, and so wins.
        for (name, value) in bearer.iter().chain(self.configured.lock().iter()) {
            let invalid = || format!("the header {name:?} has a name or a value that HTTP does not allow");
            let mut value = HeaderValue::from_bytes(value.trim().as_bytes()).map_err(|_| invalid())?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
        }
        Ok(CredentialHeaders { headers, renewal_error, lifetime, ..CredentialHeaders::default() })
    }
}
