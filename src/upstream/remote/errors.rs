//! What an HTTP failure means for a call. No detail quotes the URL's query, which may hold a secret.

use std::error::Error;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_ENCODING, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::Response;
use rmcp::transport::auth::WWWAuthenticateParams;
use url::Origin;

use crate::upstream::credentials::{AuthChallenge, CredentialHeaders};
use crate::upstream::{LinkError, LinkErrorKind};
use crate::wire::{Field, Kind, Message};

/// We wait this long after a 429 that gives no time.
const DEFAULT_RETRY_AFTER: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
const MAX_BODY_BYTES: usize = 256 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(2);
/// A longer body is probably a web page, and is not quoted.
const MAX_QUOTED_BYTES: usize = 300;
/// A cause that holds one of these words of rustls is followed by its remedy.
const TLS_REMEDIES: &[(&str, &str)] = &[
    ("UnknownIssuer", "if you trust that certificate or its authority, name it in ca_file"),
    ("CertificateRequired", "name your own certificate and its key in client_cert"),
];

/// Holds the status and the beginning of the body of a response that is not a success.
pub struct ErrorResponse {
    pub status: StatusCode,
    body: Bytes,
}

impl ErrorResponse {
    pub async fn read(mut response: Response) -> Self {
        let mut body = Vec::new();
        let _ = tokio::time::timeout(BODY_TIMEOUT, async {
            while body.len() < MAX_BODY_BYTES
                && let Ok(Some(chunk)) = response.chunk().await
            {
                body.extend_from_slice(&chunk);
            }
        })
        .await;
        Self { status: response.status(), body: body.into() }
    }

    /// Gives the JSON-RPC error in the body, if that can stand as the server's answer to the call.
    pub fn answer(&self) -> Option<Message> {
        let is_answer = self.status.is_client_error() && !matches!(self.status.as_u16(), 403 | 413);
        if is_answer { self.error() } else { None }
    }

    fn error(&self) -> Option<Message> {
        Message::parse(self.body.clone())
            .ok()
            .map(Message::without_nulls)
            .filter(|message| message.kind() == Kind::Error)
    }

    pub fn into_error(self) -> LinkError {
        let error = self.error();
        let is_brief = self.body.len() <= MAX_QUOTED_BYTES && !self.body.trim_ascii_start().starts_with(b"<");
        let plain = || is_brief.then(|| String::from_utf8_lossy(self.body.trim_ascii()));
        let detail = match error.as_ref().and_then(|error| error.text(Field::Message)).or_else(plain) {
            Some(reason) if !reason.is_empty() => format!("HTTP {}: {reason}", self.status),
            _ => format!("HTTP {}", self.status),
        };
        // An error with no id is about the session or the transport.
        let answer = error.as_ref().filter(|error| error.id().is_some_and(|id| id != b"null"));
        let words = answer.and_then(|answer| answer.text(Field::Message)).filter(|words| !words.is_empty());
        let link_error = match self.status {
            StatusCode::PAYLOAD_TOO_LARGE => LinkErrorKind::TooLarge.before_delivery(detail),
            status if status.is_client_error() => LinkErrorKind::Rejected.before_delivery(detail),
            status if status.is_server_error() => LinkErrorKind::ServerError.after_delivery(detail),
            _ => LinkErrorKind::Rejected.after_delivery(detail),
        };
        LinkError { words: words.map(Into::into), ..link_error }
    }
}

pub fn from_transport(origin: &Origin, error: &reqwest::Error) -> LinkError {
    let origin = origin.ascii_serialization();
    let cause = root_cause(error);
    if error.is_connect() {
        LinkErrorKind::Unreachable.before_delivery(format!("cannot connect to {origin}: {cause}"))
    } else {
        LinkErrorKind::Lost.after_delivery(format!("the connection to {origin} was lost: {cause}"))
    }
}

fn root_cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let cause = causes.last().map_or_else(|| "the request failed".to_owned(), ToString::to_string);
    match TLS_REMEDIES.iter().find(|(word, _)| cause.contains(word)) {
        Some((_, remedy)) => format!("{cause}; {remedy}"),
        None => cause,
    }
}

/// The client undoes gzip and deflate, and removes this header when it does.
pub fn check_encoding(response: &Response) -> Result<(), LinkError> {
    let encoding = response.headers().get(CONTENT_ENCODING).and_then(|value| value.to_str().ok());
    match encoding {
        Some(name @ ("br" | "zstd" | "compress")) if response.status().is_success() => Err(LinkErrorKind::Unparsable
            .after_delivery(format!("the server compressed its reply with {name}, and we read only gzip and deflate"))),
        _ => Ok(()),
    }
}

pub fn auth_challenge(response: &Response) -> Option<AuthChallenge> {
    match response.status() {
        StatusCode::UNAUTHORIZED => Some(AuthChallenge::Invalid),
        StatusCode::FORBIDDEN => {
            let challenges = response.headers().get_all(WWW_AUTHENTICATE).iter().flat_map(|value| value.to_str());
            let mut parsed = challenges.map(|challenge| WWWAuthenticateParams::parse(challenge, response.url()));
            Some(AuthChallenge::Scopes(
                parsed.find(WWWAuthenticateParams::is_insufficient_scope)?.scope.unwrap_or_default(),
            ))
        }
        _ => None,
    }
}

/// Makes the error for a credential that was refused and could not be replaced.
pub fn unauthorized(auth_challenge: &AuthChallenge, current: &CredentialHeaders, remedy: &str) -> LinkError {
    let renewal_error = current.renewal_error.as_deref();
    if current.outage.is_some() && *auth_challenge == AuthChallenge::Invalid {
        return LinkErrorKind::IssuerDown.before_delivery(renewal_error.unwrap_or_default());
    }
    let cause = match auth_challenge {
        AuthChallenge::Invalid => "the server wants a valid credential (HTTP 401)".to_owned(),
        AuthChallenge::Scopes(scopes) => format!("the server wants more scopes: {scopes:?} (HTTP 403)"),
    };
    let renewal_error = renewal_error.map(|renewal_error| format!(", and {renewal_error}")).unwrap_or_default();
    LinkErrorKind::NeedsAuth.before_delivery(format!("{cause}{renewal_error}; {remedy}"))
}

pub fn retry_after(response: &Response) -> Duration {
    let until =
        |date: &str| Some(httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).unwrap_or_default());
    let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    header.and_then(|text| seconds(text).or_else(|| until(text))).unwrap_or(DEFAULT_RETRY_AFTER).min(MAX_RETRY_AFTER)
}

pub fn rate_limited(left: Duration) -> LinkError {
    let seconds = left.as_secs_f64().ceil();
    LinkErrorKind::RateLimited(left).before_delivery(format!("the server asked for a rest of {seconds}s (HTTP 429)"))
}

/// Gives the error for a server that says it is away, and for how long.
pub fn away(response: &Response) -> Option<LinkError> {
    if response.status() != StatusCode::SERVICE_UNAVAILABLE || !response.headers().contains_key(RETRY_AFTER) {
        return None;
    }
    let left = retry_after(response);
    let detail = format!("the server asked to be tried again in {}s (HTTP 503)", left.as_secs_f64().ceil());
    Some(LinkErrorKind::Away(left).before_delivery(detail))
}
