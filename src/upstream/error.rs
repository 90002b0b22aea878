use std::time::Duration;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub struct LinkError {
    pub fault: Fault,
    /// Whether the server may have acted on the call.
    pub delivered: bool,
    /// May quote the server, so it is shown only through `Text`.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// No connection could be made.
    Unreachable,
    /// The connection or stream ended before the reply.
    Lost,
    /// HTTP 5xx.
    ServerError,
    Unparsable,
    TooLarge,
    /// HTTP 429, with the time left to wait.
    RateLimited(Duration),
    /// HTTP 401 that a fresh credential did not cure, or 403 for want of a scope.
    NeedsAuth,
    /// Any other HTTP refusal that holds no JSON-RPC reply, or a refused handshake.
    Rejected,
    /// Too much is already waiting for the server to read it.
    Busy,
}

impl Fault {
    /// The server cannot have acted.
    pub(super) fn before_delivery(self, detail: impl Into<String>) -> LinkError {
        LinkError { fault: self, delivered: false, detail: detail.into() }
    }

    /// The server may have acted.
    pub(super) fn after_delivery(self, detail: impl Into<String>) -> LinkError {
        LinkError { fault: self, delivered: true, detail: detail.into() }
    }
}

impl LinkError {
    /// A link's fault as one of its calls sees it: whatever ended the link, a delivered call was simply lost.
    pub(super) fn for_caller(self) -> Self {
        if self.delivered { Self { fault: Fault::Lost, ..self } } else { self }
    }
}
