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

use super::refusal;
use super::session::{SESSION_ID, SessionId};
use crate::sys::http_client;
use crate::upstream::channel::Channel;
use crate::upstream::credentials::Presented;
use crate::upstream::{Credentials, Fault, LinkError, LinkEvent};
use crate::wire::Payload;

const MAX_REDIRECTS: usize = 5;
/// Notifications and answers being posted at once. Further ones are dropped.
const MAX_NOTICES_IN_FLIGHT: usize = 256;
const NOTICE_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_REST: Duration = Duration::from_millis(250);

pub struct Endpoint {
    /// With an HTTP scheme, and without a user or password.
    pub url: Url,
    origin: Origin,
    /// From the user and password in the configured URL.
    basic_auth: HeaderMap,
    credentials: Credentials,
    pool: Mutex<Arc<Pool>>,
    resting_until: Mutex<Option<Instant>>,
    notices: Arc<Semaphore>,
}

struct Pool {
    client: Client,
    /// Requests have overlapped, so it may hold more than one connection.
    has_spares: AtomicBool,
}

pub struct Query {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Payload,
    pub session: Option<SessionId>,
    /// The call that this request delivers.
    pub call: Option<u64>,
}

impl Query {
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

    /// From the moment that it may be written until the server is known to have refused it.
    pub fn mark_delivered(&self, channel: &Channel, delivered: bool) {
        if let Some(id) = self.call {
            channel.state.lock().calls.mark_delivered(id, delivered);
        }
    }
}

impl Endpoint {
    pub async fn new(mut url: Url, credentials: Credentials) -> Result<Arc<Self>, LinkError> {
        let unusable = |reason: String| Fault::Rejected.before_delivery(reason);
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
            resting_until: Mutex::default(),
            notices: Arc::new(Semaphore::new(MAX_NOTICES_IN_FLIGHT)),
        }))
    }

    /// Any response but a redirect, a refused credential or a rate limit. The request is repeated only when the
    /// server has said that it did not act on it.
    pub async fn fetch(&self, channel: &Channel, query: &Query) -> Result<Response, LinkError> {
        let mut presented = self.credentials.current();
        let mut may_renew = true;
        loop {
            if let Some(left) = self.rest_left() {
                return Err(refusal::rate_limited(left));
            }
            query.mark_delivered(channel, true);
            let response = self.follow(query, &presented).await?;
            if response.status() == StatusCode::TOO_MANY_REQUESTS {
                return Err(refusal::rate_limited(self.rest_for(refusal::retry_after(&response))));
            }
            let Some(complaint) = refusal::complaint(&response) else { return Ok(response) };
            query.mark_delivered(channel, false);
            let refused = presented.clone();
            if std::mem::take(&mut may_renew) {
                presented = self.credentials.renew(&self.url, &refused, complaint.clone()).await;
            }
            if presented.headers == refused.headers {
                return Err(refusal::needs_auth(&complaint, presented.trouble.as_deref(), &self.credentials.remedy()));
            }
            if self.credentials.is_news(&presented) {
                channel.emit(LinkEvent::CredentialChanged);
            }
        }
    }

    /// For when the link has ended, and nothing is worth a second try.
    pub async fn fetch_once(&self, query: &Query) -> Result<Response, LinkError> {
        self.follow(query, &self.credentials.current()).await
    }

    async fn follow(&self, query: &Query, presented: &Presented) -> Result<Response, LinkError> {
        let mut url = query.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(query, url, presented).await?;
            match redirection(&query.method, &response)? {
                Some(target) => url = target,
                None => return Ok(response),
            }
        }
        Err(Fault::Rejected.before_delivery(format!("the server redirected more than {MAX_REDIRECTS} times")))
    }

    /// Credentials go only to the configured origin, and a session's id only to the origin that gave it.
    async fn send(&self, query: &Query, url: Url, presented: &Presented) -> Result<Response, LinkError> {
        let origin = url.origin();
        let mut request = reqwest::Request::new(query.method.clone(), url);
        if origin == self.origin {
            request.headers_mut().extend(self.basic_auth.clone());
            request.headers_mut().extend(presented.headers.clone());
        }
        request.headers_mut().extend(query.headers.clone());
        if let Some(session) = query.session.as_ref().filter(|session| session.origin == origin) {
            request.headers_mut().insert(SESSION_ID, session.value.clone());
        }
        *request.body_mut() = query.body();
        let pool = self.pool.lock().clone();
        pool.has_spares.fetch_or(Arc::strong_count(&pool) > 2, Ordering::Relaxed);
        let mut response = pool.client.execute(request).await.map_err(|error| refusal::transport(&origin, &error))?;
        // So that it counts as overlapping for as long as its body is being read.
        response.extensions_mut().insert(pool);
        Ok(response)
    }

    fn rest_left(&self) -> Option<Duration> {
        self.resting_until.lock().map(|until| until - Instant::now()).filter(|left| !left.is_zero())
    }

    fn rest_for(&self, rest: Duration) -> Duration {
        let rest = rest.max(self.rest_left().unwrap_or_default());
        *self.resting_until.lock() = Some(Instant::now() + rest);
        rest
    }

    pub fn end_rest(&self) {
        *self.resting_until.lock() = None;
    }

    /// Requests in flight keep their connections, which close when they are done.
    pub fn replace_connections(&self) {
        if let Ok(pool) = Pool::new(&self.url) {
            *self.pool.lock() = pool;
        }
    }

    /// Probes keep one connection warm. The spares of a burst could be forgotten by a NAT, and swallow a later call.
    pub fn shed_spare_connections(&self) {
        if self.pool.lock().has_spares.load(Ordering::Relaxed) {
            self.replace_connections();
        }
    }

    pub fn in_background(&self, channel: &Arc<Channel>, notice: Payload) {
        if let Ok(permit) = self.notices.clone().try_acquire_owned() {
            let owner = channel.clone();
            channel.spawn(async move {
                let sent = outlasting_rests(|| owner.clone().send_in_order(notice.clone()));
                let _ = tokio::time::timeout(NOTICE_TIMEOUT, sent).await;
                drop(permit);
            });
        }
    }
}

/// For what a call that was delivered still needs, such as an answer: to refuse that would lose the call.
pub async fn outlasting_rests<T, F>(attempt: impl Fn() -> F) -> Result<T, LinkError>
where
    F: Future<Output = Result<T, LinkError>>,
{
    loop {
        match attempt().await {
            Err(LinkError { fault: Fault::RateLimited(rest), .. }) => tokio::time::sleep(rest.max(SHORTEST_REST)).await,
            outcome => return outcome,
        }
    }
}

impl Pool {
    fn new(url: &Url) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { client: http_client::for_url(url)?, has_spares: AtomicBool::new(false) }))
    }
}

fn redirection(method: &Method, response: &Response) -> Result<Option<Url>, LinkError> {
    let (status, from) = (response.status(), response.url());
    let location = response.headers().get(LOCATION).filter(|_| status.is_redirection());
    let Some(target) = location.and_then(|location| from.join(location.to_str().ok()?).ok()) else { return Ok(None) };
    let keeps_body = matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    if (keeps_body || method == Method::GET) && may_lead(from, &target) {
        return Ok(Some(target));
    }
    let place = format!("{}{}", target.origin().ascii_serialization(), target.path());
    let detail = format!("the server redirected to {place} (HTTP {status}); make that its url if you trust it");
    // Any other redirect of a POST may be the answer to a request that was carried out.
    let delivered = !keeps_body && status != StatusCode::MOVED_PERMANENTLY;
    Err(LinkError { fault: Fault::Rejected, delivered, detail })
}

/// A server may not send us from TLS to plain text, nor from another host to this one.
fn may_lead(from: &Url, to: &Url) -> bool {
    let keeps_tls = to.scheme() == "https" || (to.scheme(), from.scheme()) == ("http", "http");
    keeps_tls && (http_client::is_loopback(from) || !http_client::is_loopback(to))
}

#[cfg(test)]
mod tests {
    use super::may_lead;

    #[test]
    fn a_redirect_may_not_drop_tls_nor_turn_to_this_host() {
        let leads = |from: &str, to: &str| may_lead(&from.parse().unwrap(), &to.parse().unwrap());
        assert!(leads("http://a.example", "https://b.example") && leads("http://localhost", "http://[::1]:8"));
        assert!(!leads("https://a.example", "http://a.example") && !leads("http://a.example", "file:///etc"));
        for here in ["localhost", "a.localhost.", "127.0.0.2", "0.0.0.0", "[::ffff:127.0.0.1]"] {
            assert!(!leads("http://a.example", &format!("http://{here}")), "{here}");
        }
    }
}
