//! Why the gateway turned a message away before it reached the relay.

use http::StatusCode;

use super::limits;
use crate::model::units;
use crate::relay::Rejection;
use crate::wire::era::code::INVALID_REQUEST;
use crate::wire::{Malformed, Payload, json};

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub message: String,
    code: i64,
    /// Raw JSON.
    id: Option<String>,
}

impl Problem {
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

    /// As a JSON-RPC error.
    pub fn to_json(&self) -> String {
        let (id, code, message) = (self.id.as_deref().unwrap_or("null"), self.code, json::quote(&self.message));
        format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{{"code":{code},"message":{message}}}}}"#)
    }
}

impl From<Problem> for Payload {
    fn from(problem: Problem) -> Self {
        problem.to_json().into()
    }
}

impl From<Malformed> for Problem {
    fn from(malformed: Malformed) -> Self {
        let problem = Self::new(StatusCode::BAD_REQUEST, format!("the message was refused, as {malformed}"));
        // A broken answer's id is one of ours, and could be mistaken for one of the agent's.
        let id = malformed.remains.id.clone().filter(|_| malformed.remains.has_method);
        Self { code: malformed.code(), id, ..problem }
    }
}

impl From<Rejection> for Problem {
    fn from(rejection: Rejection) -> Self {
        Self::new(rejection.status, rejection.message)
    }
}
