//! Why the gateway turned a message away before it reached the relay.

use http::StatusCode;

use super::limits;
use crate::model::units;
use crate::relay::Rejection;
use crate::wire::era::code::INVALID_REQUEST;
use crate::wire::{Payload, WireError, json};

#[derive(Debug)]
pub struct GatewayError {
    pub status: StatusCode,
    pub message: String,
    pub code: i64,
    /// This is the raw JSON of the id of the refused request, if that is known.
    id: Option<String>,
}

impl GatewayError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), code: INVALID_REQUEST, id: None }
    }

    pub fn too_large(limit: usize) -> Self {
        let limit = units::size(limit as u64);
        let message = format!("the message is larger than {limit}; send less, or raise [gateway] max_message");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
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
        format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":{code},"message":{message}}}}}"#)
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
        let id = malformed.remains.request_id().map(str::to_owned);
        Self { code: malformed.code(), id, ..error }
    }
}

impl From<Rejection> for GatewayError {
    fn from(rejection: Rejection) -> Self {
        Self::new(rejection.status, rejection.message)
    }
}
