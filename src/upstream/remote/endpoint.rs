//! One HTTP request to a server, with what every transport shares: credentials, redirects and rate limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::{Body, Client, Response};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use url::{Origin, Url};

use super::errors;
use super::session::{SESSION_ID, SessionId};
use crate::sys::http_client;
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
    pool: Mutex<Arc<Pool>>,
    rate_limited_until: Mutex<Option<Instant>>,
    one_way_posts: Arc<Semaphore>,
}

struct Pool {
    client: Client,
    /// This is set once requests have overlapped, since the pool may then hold more than one connection.
    has_spares: AtomicBool,
}

pub struct HttpRequest {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Payload,
    pub session: Option<SessionId>,
    /// This names the call that the request delivers, if any.
    pub call: Option<u64>,
}

impl HttpRequest {
    pub fn new(method: Method, url: &Url) -> Self {
        Self {
            method,
            url: url.clone(),
            headers: HeaderMap::new(),
            body: Payload::default(),
            session: None,
            call: None,
        }
    }

    pub fn post(url: &Url, body: Payload, mut headers: HeaderMap) -> Self {
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONTENT_LENGTH, body.len().into());
        Self { body, headers, ..Self::new(Method::POST, url) }
    }

    pub fn event_stream(url: &Url) -> Self {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static("text/event-stream"))]);
        Self { headers, ..Self::new(Method::GET, url) }
    }

    fn body(&self) -> Option<Body> {
        match self.body.pieces() {
            [] => None,
            [piece] => Some(piece.clone().into()),
            _ => Some(Body::wrap_stream(futures_util::stream::iter(
                self.body.clone().into_pieces().map(Ok::<_, Infallible>),
            ))),
        }
    }

    /// A call counts as delivered from the moment when it may be written until the server is known to have refused it.
    pub fn mark_delivered(&self, channel: &Channel, delivered: bool) {
        if let Some(id) = self.call {
            channel.state.lock().calls.mark_delivered(id, delivered);
        }
    }
}

impl Endpoint {
    pub async fn new(mut url: Url, credentials: Credentials) -> Result<Arc<Self>, LinkError> {
        let unusable = |reason: String| LinkErrorKind::Rejected.before_delivery(reason);
        let scheme = if matches!(url.scheme(), "https" | "wss") { "https" } else { "http" };
        url.set_scheme(scheme).map_err(|()| unusable("its url must be http, https, ws or wss".into()))?;
        http_client::prepare_for(&url).await;
        let pool = Pool::new(&url).map_err(|error| unusable(format!("cannot make an HTTP client: {error:#}")))?;
        let template = pool.client.get(url).build().map_err(|error| unusable(error.without_url().to_string()))?;
        let url = template.url().clone();
        credentials.load(&url).await.map_err(unusable)?;
        Ok(Arc::new(Self {
            origin: url.origin(),
            url,
            basic_auth: template.headers().clone(),
            credentials,
            pool: Mutex::new(pool),
            rate_limited_until: Mutex::default(),
            one_way_posts: Arc::new(Semaphore::new(MAX_ONE_WAY_POSTS)),
        }))
    }

    /// Sends a request, and deals with redirects, refused credentials and rate limits itself. The request is repeated
    /// only when the server has said that it did not act on it.
    pub async fn fetch(&self, channel: &Channel, http_request: &HttpRequest) -> Result<Response, LinkError> {
        let mut current = self.credentials.current();
        let mut may_renew = true;
        loop {
            if let Some(left) = self.rate_limit_left() {
                return Err(errors::rate_limited(left));
            }
            http_request.mark_delivered(channel, true);
            let response = self.follow(http_request, &current).await?;
            if response.status() == StatusCode::TOO_MANY_REQUESTS {
                let pause = self.rate_limit_for(errors::retry_after(&response));
                log::debug!("link {}: after HTTP 429, nothing is sent for {pause:?}", channel.id);
                return Err(errors::rate_limited(pause));
            }
            let Some(auth_challenge) = errors::auth_challenge(&response) else { return Ok(response) };
            http_request.mark_delivered(channel, false);
            let refused = current.clone();
            if std::mem::take(&mut may_renew) {
                current = self.credentials.renew(&self.url, &refused, auth_challenge.clone()).await;
            }
            if current.headers == refused.headers {
                log::debug!(
                    "link {}: after HTTP {}, there is no other credential to try",
                    channel.id,
                    response.status()
                );
                return Err(errors::needs_auth(
                    &auth_challenge,
                    current.renewal_error.as_deref(),
                    &self.credentials.remedy(),
                ));
            }
            if self.credentials.should_announce(&current) {
                log::debug!("link {}: after HTTP {}, a new credential is tried", channel.id, response.status());
                channel.emit(LinkEvent::CredentialChanged);
            }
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

    /// Credentials go only to the configured origin, and a session's id only to the origin that gave it.
    async fn send(
        &self,
        http_request: &HttpRequest,
        url: Url,
        current: &CredentialHeaders,
    ) -> Result<Response, LinkError> {
        let origin = url.origin();
        let mut outgoing = reqwest::Request::new(http_request.method.clone(), url);
        if origin == self.origin {
            outgoing.headers_mut().extend(self.basic_auth.clone());
            outgoing.headers_mut().extend(current.headers.clone());
        }
        outgoing.headers_mut().extend(http_request.headers.clone());
        if let Some(session) = http_request.session.as_ref().filter(|session| session.origin == origin) {
            outgoing.headers_mut().insert(SESSION_ID, session.value.clone());
        }
        *outgoing.body_mut() = http_request.body();
        let pool = self.pool.lock().clone();
        pool.has_spares.fetch_or(Arc::strong_count(&pool) > 2, Ordering::Relaxed);
        let mut response =
            pool.client.execute(outgoing).await.map_err(|error| errors::from_transport(&origin, &error))?;
        // The response holds the pool, so that the request counts as overlapping while its body is being read.
        response.extensions_mut().insert(pool);
        Ok(response)
    }

    fn rate_limit_left(&self) -> Option<Duration> {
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
        if let Ok(pool) = Pool::new(&self.url) {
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
    fn new(url: &Url) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { client: http_client::for_url(url)?, has_spares: AtomicBool::new(false) }))
    }
}

fn redirection(method: &Method, response: &Response) -> Result<Option<Url>, LinkError> {
    let status = response.status();
    if !status.is_redirection() {
        return Ok(None);
    }
    let from = response.url();
    let location = response.headers().get(LOCATION);
    let Some(target) = location.and_then(|location| from.join(location.to_str().ok()?).ok()) else { return Ok(None) };
    let keeps_body = matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    if (keeps_body || method == Method::GET) && may_redirect(from, &target) {
        return Ok(Some(target));
    }
    let place = format!("{}{}", target.origin().ascii_serialization(), target.path());
    let detail = format!("the server redirected to {place} (HTTP {status}); make that its url if you trust it");
    // Any other redirect of a POST may be the answer to a request that was carried out.
    let delivered = !keeps_body && status != StatusCode::MOVED_PERMANENTLY;
    Err(LinkError { fault: LinkErrorKind::Rejected, delivered, detail })
}

/// A server may not send us from TLS to plain text, nor from another host to this one.
fn may_redirect(from: &Url, to: &Url) -> bool {
    let keeps_tls = to.scheme() == "https" || (to.scheme(), from.scheme()) == ("http", "http");
    keeps_tls && (http_client::is_loopback(from) || !http_client::is_loopback(to))
}

#[cfg(test)]
mod tests {
    use super::may_redirect;

    #[test]
    fn a_redirect_may_not_drop_tls_nor_turn_to_this_host() {
        let leads = |from: &str, to: &str| may_redirect(&from.parse().unwrap(), &to.parse().unwrap());
        assert!(leads("http://a.example", "https://b.example") && leads("http://localhost", "http://[::1]:8"));
        assert!(!leads("https://a.example", "http://a.example") && !leads("http://a.example", "file:///etc"));
        for here in ["localhost", "a.localhost.", "127.0.0.2", "0.0.0.0", "[::ffff:127.0.0.1]"] {
            assert!(!leads("http://a.example", &format!("http://{here}")), "{here}");
        }
    }
}
