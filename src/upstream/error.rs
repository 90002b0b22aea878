//! Why a link, or one call on it, failed.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub struct LinkError {
    pub fault: LinkErrorKind,
    /// This is set if the server may have acted on the call.
    pub delivered: bool,
    /// The detail may quote the server, so it is shown only through `Text`.
    pub detail: String,
    /// The detail quotes this message of a JSON-RPC error, with which the server answered under an HTTP error status.
    pub words: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkErrorKind {
    /// No connection could be made.
    Unreachable,
    /// The connection or stream ended before the reply.
    Lost,
    /// The server answered with an HTTP 5xx status.
    ServerError,
    Unparsable,
    TooLarge,
    /// The server answered with HTTP 429, and this much of the wait is left.
    RateLimited(Duration),
    /// The server answered with HTTP 401 even to a fresh credential, or with 403 for a missing scope.
    NeedsAuth,
    /// The server answered a handshake with HTTP 503, and asked to be tried again after this long.
    Away(Duration),
    /// The server wants a new token, and the issuer of our login is down.
    IssuerDown,
    /// The server refused the handshake, or sent another HTTP error that holds no JSON-RPC reply.
    Rejected,
    /// Too much is already waiting for the server to read it.
    Busy,
}

impl LinkErrorKind {
    /// Makes an error for a call that the server cannot have acted on.
    pub(super) fn before_delivery(self, detail: impl Into<String>) -> LinkError {
        LinkError { fault: self, delivered: false, detail: detail.into(), words: None }
    }

    /// Makes an error for a call that the server may have acted on.
    pub(super) fn after_delivery(self, detail: impl Into<String>) -> LinkError {
        LinkError { fault: self, delivered: true, detail: detail.into(), words: None }
    }
}

impl LinkError {
    /// Takes the server's words out of the detail. In the answer to a call they can quote an agent's data.
    pub fn take_words(&mut self) -> Option<Box<str>> {
        let words = self.words.take()?;
        self.detail = self.detail.replace(&format!(": {words}"), "");
        Some(words)
    }

    /// Restates a link's error for one of its calls. Whatever ended the link, a delivered call counts as lost.
    pub(super) fn for_caller(self) -> Self {
        if self.delivered { Self { fault: LinkErrorKind::Lost, ..self } } else { self }
    }
}
