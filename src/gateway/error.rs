//! Why the gateway turned a message away before it reached the relay.

use http::StatusCode;

use super::limits;
use crate::model::units;
use crate::relay::{Peer, Rejection};
use crate::wire::era::code::INVALID_REQUEST;
use crate::wire::{BUDGET, Dropped, Excess, PartialEnvelope, Payload, WireError, json};

#[derive(Debug)]
pub struct GatewayError {
    pub status: StatusCode,
    pub message: String,
    pub code: i64,
    /// This is the raw JSON of the id of the refused request, if that is known.
    id: Option<String>,
    /// This is the id of the refused call's record.
    call: Option<u64>,
    /// This is what could be read of a message that is unusable.
    unusable: Option<Box<PartialEnvelope>>,
}

impl GatewayError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: INVALID_REQUEST, id: None, call: None, unusable: None }
    }

    pub fn dropped(Dropped { why, envelope }: Dropped, max_message: usize) -> Self {
        let error = match why {
            Excess::Size => {
                let limit = units::size(max_message as u64);
                let message = format!("the message is larger than {limit}; send less, or raise [gateway] max_message");
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
            }
            Excess::Budget => {
                let total = units::size(BUDGET.total() as u64);
                let message = format!(
                    "other messages fill mcpwarden's {total} for messages; try again shortly, or raise [gateway] max_message"
                );
                Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
            }
        };
        error.about(envelope)
    }

    fn about(self, envelope: PartialEnvelope) -> Self {
        Self { id: envelope.request_id().map(str::to_owned), unusable: Some(Box::new(envelope)), ..self }
    }

    pub fn is_about_unusable_message(&self) -> bool {
        self.unusable.is_some()
    }

    /// If the unusable message was an agent's answer, this tells the server that waits for it.
    pub fn end_question(&self, peer: &Peer) {
        let Some(envelope) = &self.unusable else { return };
        // A modern agent sends its answers in a request, and will try that again if it only came at a bad time.
        if !envelope.has_method || self.status != StatusCode::SERVICE_UNAVAILABLE {
            peer.answer_lost(envelope, &self.message);
        }
    }

    pub fn with_call(self, call: Option<u64>) -> Self {
        Self { call, ..self }
    }

    pub fn too_many_calls() -> Self {
        let message = format!("an agent may have {} calls in flight; wait for some to end", limits::CALLS);
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn answering(self, id: Option<&[u8]>) -> Self {
        Self { id: id.map(|raw| String::from_utf8_lossy(raw).into_owned()), ..self }
    }

    /// Writes this as a JSON-RPC error reply.
    pub fn to_json(&self) -> String {
        let id = self.id.as_deref().unwrap_or("null");
        let code = self.code;
        let message = json::quote(&self.message);
        let data = self.call.map(|call| format!(r#","data":{{"call":{call}}}"#)).unwrap_or_default();
        format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":{code},"message":{message}{data}}}}}"#)
    }
}

impl From<GatewayError> for Payload {
    fn from(error: GatewayError) -> Self {
        error.to_json().into()
    }
}

impl From<WireError> for GatewayError {
    fn from(malformed: WireError) -> Self {
        let error = Self::new(StatusCode::BAD_REQUEST, format!("the message was refused, as {malformed}"));
        Self { code: malformed.code(), ..error }.about(malformed.remains)
    }
}

impl From<Rejection> for GatewayError {
    fn from(rejection: Rejection) -> Self {
        Self::new(rejection.status, rejection.message)
    }
}
