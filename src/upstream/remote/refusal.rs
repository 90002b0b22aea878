//! What an HTTP failure means for a call. No detail quotes the URL's query, which may hold a secret.

use std::error::Error;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::StatusCode;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::Response;
use rmcp::transport::auth::WWWAuthenticateParams;
use url::Origin;

use crate::upstream::credentials::Complaint;
use crate::upstream::{Fault, LinkError};
use crate::wire::{Field, Kind, Message};

/// For a 429 that does not say.
const DEFAULT_REST: Duration = Duration::from_secs(5);
const MAX_REST: Duration = Duration::from_secs(3600);
const MAX_REFUSAL_BYTES: usize = 256 << 10;
const REFUSAL_BODY_TIMEOUT: Duration = Duration::from_secs(2);
/// A longer body is a page, not a reason.
const MAX_QUOTED_BYTES: usize = 300;

/// A response that is not a success.
pub struct Refusal {
    pub status: StatusCode,
    body: Bytes,
}

impl Refusal {
    pub async fn read(mut response: Response) -> Self {
        let mut body = Vec::new();
        let _ = tokio::time::timeout(REFUSAL_BODY_TIMEOUT, async {
            while body.len() < MAX_REFUSAL_BYTES
                && let Ok(Some(chunk)) = response.chunk().await
            {
                body.extend_from_slice(&chunk);
            }
        })
        .await;
        Self { status: response.status(), body: body.into() }
    }

    /// The JSON-RPC error that it carries, if that can stand as the server's answer.
    pub fn answer(&self) -> Option<Message> {
        let is_answer = self.status.is_client_error() && !matches!(self.status.as_u16(), 403 | 413);
        self.error().filter(|_| is_answer)
    }

    fn error(&self) -> Option<Message> {
        Message::parse(self.body.clone()).ok().filter(|message| message.kind() == Kind::Error)
    }

    pub fn into_error(self) -> LinkError {
        let error = self.error();
        let is_brief = self.body.len() <= MAX_QUOTED_BYTES && !self.body.trim_ascii_start().starts_with(b"<");
        let plain = || is_brief.then(|| String::from_utf8_lossy(self.body.trim_ascii()));
        let detail = match error.as_ref().and_then(|error| error.text(Field::Message)).or_else(plain) {
            Some(reason) if !reason.is_empty() => format!("HTTP {}: {reason}", self.status),
            _ => format!("HTTP {}", self.status),
        };
        match self.status {
            StatusCode::PAYLOAD_TOO_LARGE => Fault::TooLarge.before_delivery(detail),
            status if status.is_client_error() => Fault::Rejected.before_delivery(detail),
            status if status.is_server_error() => Fault::ServerError.after_delivery(detail),
            _ => Fault::Rejected.after_delivery(detail),
        }
    }
}

pub fn transport(origin: &Origin, error: &reqwest::Error) -> LinkError {
    let (origin, cause) = (origin.ascii_serialization(), root_cause(error));
    if error.is_connect() {
        Fault::Unreachable.before_delivery(format!("cannot connect to {origin}: {cause}"))
    } else {
        Fault::Lost.after_delivery(format!("the connection to {origin} was lost: {cause}"))
    }
}

fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.last().map_or_else(|| "the request failed".to_owned(), ToString::to_string)
}

pub fn complaint(response: &Response) -> Option<Complaint> {
    match response.status() {
        StatusCode::UNAUTHORIZED => Some(Complaint::Invalid),
        StatusCode::FORBIDDEN => {
            let challenges = response.headers().get_all(WWW_AUTHENTICATE).iter().flat_map(|value| value.to_str());
            let mut parsed = challenges.map(|challenge| WWWAuthenticateParams::parse(challenge, response.url()));
            Some(Complaint::Scopes(
                parsed.find(WWWAuthenticateParams::is_insufficient_scope)?.scope.unwrap_or_default(),
            ))
        }
        _ => None,
    }
}

pub fn needs_auth(complaint: &Complaint, trouble: Option<&str>, remedy: &str) -> LinkError {
    let cause = match complaint {
        Complaint::Invalid => "the server wants a valid credential (HTTP 401)".to_owned(),
        Complaint::Scopes(scopes) => format!("the server wants more scopes: {scopes:?} (HTTP 403)"),
    };
    let trouble = trouble.map(|trouble| format!(", and {trouble}")).unwrap_or_default();
    Fault::NeedsAuth.before_delivery(format!("{cause}{trouble}; {remedy}"))
}

pub fn retry_after(response: &Response) -> Duration {
    let until =
        |date: &str| Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    header.and_then(|text| seconds(text).or_else(|| until(text))).unwrap_or(DEFAULT_REST).min(MAX_REST)
}

pub fn rate_limited(left: Duration) -> LinkError {
    let seconds = left.as_secs_f64().ceil();
    Fault::RateLimited(left).before_delivery(format!("the server asked for a rest of {seconds}s (HTTP 429)"))
}
