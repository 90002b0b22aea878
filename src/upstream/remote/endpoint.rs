//! Sends requests to a server, with what every transport shares: credentials, cookies, redirects and rate limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue, StatusCode};
use parking_lot::Mutex;
use reqwest::{Client, Response};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use url::{Origin, Url};

use super::cookies::CookieJar;
use super::errors;
use super::redirects::redirection;
use super::request::HttpRequest;
use super::session::SESSION_ID;
use crate::sys::http_client::{self, Connector};
use crate::upstream::channel::Channel;
use crate::upstream::credentials::CredentialHeaders;
use crate::upstream::{Credentials, LinkError, LinkErrorKind, LinkEvent};
use crate::wire::Payload;

const MAX_REDIRECTS: usize = 5;
/// This many notifications and answers may be posted at once. Further ones are dropped.
const MAX_ONE_WAY_POSTS: usize = 256;
const ONE_WAY_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RATE_LIMIT_PAUSE: Duration = Duration::from_millis(250);

pub struct Endpoint {
    /// This URL has an HTTP scheme, and no user or password.
    pub url: Url,
    origin: Origin,
    /// This is made from the user and password in the configured URL.
    basic_auth: HeaderMap,
    credentials: Credentials,
    pub cookies: Mutex<CookieJar>,
    pool: Mutex<Arc<Pool>>,
    rate_limited_until: Mutex<Option<Instant>>,
    one_way_posts: Arc<Semaphore>,
}

struct Pool {
    client: Client,
    /// This is set once requests have overlapped, since the pool may then hold more than one connection.
    has_spares: AtomicBool,
}

/// Holds what came of a request that the server answered.
pub enum Fetched {
    Response(Response),
    /// The server answered 401 to every credential that we have, which it may also do to a session that it forgot.
    Unauthorized(LinkError),
}

impl Endpoint {
    pub async fn new(mut url: Url, credentials: Credentials) -> Result<Arc<Self>, LinkError> {
        let unusable = |reason: String| LinkErrorKind::Rejected.before_delivery(reason);
        let scheme = if matches!(url.scheme(), "https" | "wss") { "https" } else { "http" };
        url.set_scheme(scheme).map_err(|()| unusable("its url must be http, https, ws or wss".into()))?;
        http_client::prepare_for(&url).await;
        let pool = Pool::new(credentials.connector(), &url);
        let pool = pool.map_err(|error| unusable(format!("cannot make an HTTP client: {error:#}")))?;
        let template = pool.client.get(url).build().map_err(|error| unusable(error.without_url().to_string()))?;
        let url = template.url().clone();
        credentials.load(&url).await.map_err(unusable)?;
        Ok(Arc::new(Self {
            origin: url.origin(),
            url,
            basic_auth: template.headers().clone(),
            credentials,
            cookies: Mutex::default(),
            pool: Mutex::new(pool),
            rate_limited_until: Mutex::default(),
            one_way_posts: Arc::new(Semaphore::new(MAX_ONE_WAY_POSTS)),
        }))
    }

    /// Sends a request, and deals with redirects, refused credentials and rate limits itself. The request is repeated
    /// only when the server has said that it did not act on it.
    pub async fn fetch(&self, channel: &Channel, http_request: &HttpRequest) -> Result<Response, LinkError> {
        match self.try_fetch(channel, http_request).await? {
            Fetched::Response(response) => Ok(response),
            Fetched::Unauthorized(error) => Err(error),
        }
    }

    pub async fn try_fetch(&self, channel: &Channel, http_request: &HttpRequest) -> Result<Fetched, LinkError> {
        let mut current = self.credentials.unexpired(&self.url).await;
        let mut may_renew = true;
        loop {
            if current.take_news() {
                log::debug!("link {}: a new credential is used", channel.id);
                channel.emit(LinkEvent::CredentialChanged);
            }
            if let Some(left) = self.rate_limit_left() {
                return Err(errors::rate_limited(left));
            }
            http_request.mark_delivered(channel, true);
            let response = self.follow(http_request, &current).await?;
            self.check_response(channel, &response)?;
            let Some(auth_challenge) = errors::auth_challenge(&response) else {
                return Ok(Fetched::Response(response));
            };
            http_request.mark_delivered(channel, false);
            let refused = current.clone();
            if std::mem::take(&mut may_renew) {
                current = self.credentials.renew(&self.url, &refused, auth_challenge.clone()).await;
            }
            if current.headers == refused.headers {
                log::debug!("link {}: after HTTP {}, we have no other credential", channel.id, response.status());
                let error = errors::unauthorized(&auth_challenge, &current, &self.credentials.remedy());
                let is_401 = error.fault == LinkErrorKind::NeedsAuth && response.status() == StatusCode::UNAUTHORIZED;
                return if is_401 { Ok(Fetched::Unauthorized(error)) } else { Err(error) };
            }
        }
    }

    fn check_response(&self, channel: &Channel, response: &Response) -> Result<(), LinkError> {
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            let pause = self.rate_limit_for(errors::retry_after(response));
            log::debug!("link {}: after HTTP 429, nothing is sent for {pause:?}", channel.id);
            return Err(errors::rate_limited(pause));
        }
        match errors::away(response) {
            Some(error) if channel.is_opening() => Err(error),
            _ => errors::check_encoding(response),
        }
    }

    /// Sends a request with no renewal and no regard for a rate limit. This is for a link that has ended.
    pub async fn fetch_once(&self, http_request: &HttpRequest) -> Result<Response, LinkError> {
        self.follow(http_request, &self.credentials.current()).await
    }

    async fn follow(&self, http_request: &HttpRequest, current: &CredentialHeaders) -> Result<Response, LinkError> {
        let mut url = http_request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(http_request, url, current).await?;
            match redirection(&http_request.method, &response)? {
                Some(target) => url = target,
                None => return Ok(response),
            }
        }
        Err(LinkErrorKind::Rejected.before_delivery(format!("the server redirected more than {MAX_REDIRECTS} times")))
    }

    /// Credentials go only to the configured origin, and a session's id or a cookie only to the one that gave it.
    async fn send(
        &self,
        http_request: &HttpRequest,
        url: Url,
        current: &CredentialHeaders,
    ) -> Result<Response, LinkError> {
        let origin = url.origin();
        let mut outgoing = reqwest::Request::new(http_request.method.clone(), url);
        // A server that compresses an event stream holds its events back. What it compresses all the same is undone.
        outgoing.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if origin == self.origin {
            outgoing.headers_mut().extend(self.basic_auth.clone());
            outgoing.headers_mut().extend(current.headers.clone());
        }
        outgoing.headers_mut().extend(http_request.headers.clone());
        if let Some(session) = http_request.session.as_ref().filter(|session| session.origin == origin) {
            outgoing.headers_mut().insert(SESSION_ID, session.value.clone());
        }
        self.cookies.lock().add_to(&mut outgoing);
        *outgoing.body_mut() = http_request.body();
        let pool = self.pool.lock().clone();
        pool.has_spares.fetch_or(Arc::strong_count(&pool) > 2, Ordering::Relaxed);
        let mut response =
            pool.client.execute(outgoing).await.map_err(|error| self.transport_error(&origin, &error))?;
        self.cookies.lock().take_from(response.url(), response.headers());
        // The response holds the pool, so that the request counts as overlapping while its body is being read.
        response.extensions_mut().insert(pool);
        Ok(response)
    }

    /// A failure to connect may be the proxy's, so the proxy is named too.
    fn transport_error(&self, origin: &Origin, error: &reqwest::Error) -> LinkError {
        let mut link_error = errors::from_transport(origin, error);
        if let Some(proxy) = self.credentials.connector().proxy_for(&self.url) {
            link_error.detail += &format!(" (through the proxy {proxy})");
        }
        link_error
    }

    pub fn rate_limit_left(&self) -> Option<Duration> {
        self.rate_limited_until.lock().map(|until| until - Instant::now()).filter(|left| !left.is_zero())
    }

    fn rate_limit_for(&self, pause: Duration) -> Duration {
        let pause = pause.max(self.rate_limit_left().unwrap_or_default());
        *self.rate_limited_until.lock() = Some(Instant::now() + pause);
        pause
    }

    pub fn clear_rate_limit(&self) {
        *self.rate_limited_until.lock() = None;
    }

    /// Requests in flight keep their connections, which close when they are done.
    pub fn replace_connections(&self) {
        if let Ok(pool) = Pool::new(self.credentials.connector(), &self.url) {
            *self.pool.lock() = pool;
        }
    }

    /// Probes keep only one connection alive. A NAT could forget the spare ones from a burst, and a later call would be
    /// lost.
    pub fn drop_spare_connections(&self) {
        if self.pool.lock().has_spares.load(Ordering::Relaxed) {
            self.replace_connections();
        }
    }

    pub fn post_in_background(&self, channel: &Arc<Channel>, message: Payload) {
        if let Ok(permit) = self.one_way_posts.clone().try_acquire_owned() {
            let task_channel = channel.clone();
            channel.spawn(async move {
                let sent = retry_after_rate_limits(|| task_channel.clone().send_in_order(message.clone()));
                let _ = tokio::time::timeout(ONE_WAY_TIMEOUT, sent).await;
                drop(permit);
            });
        }
    }
}

/// Waits out rate limits for something that a delivered call still needs, such as an answer. Giving up would lose the
/// call.
pub async fn retry_after_rate_limits<T, F>(attempt: impl Fn() -> F) -> Result<T, LinkError>
where
    F: Future<Output = Result<T, LinkError>>,
{
    loop {
        match attempt().await {
            Err(LinkError { fault: LinkErrorKind::RateLimited(pause), .. }) => {
                tokio::time::sleep(pause.max(MIN_RATE_LIMIT_PAUSE)).await
            }
            result => return result,
        }
    }
}

impl Pool {
    fn new(connector: &Connector, url: &Url) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { client: connector.client(url)?, has_spares: AtomicBool::new(false) }))
    }
}
