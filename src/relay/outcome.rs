//! How a request ends, and the words and statuses in which its agent hears of it.

use http::StatusCode;

use super::intake::Request;
use crate::model::Refusal;
use crate::wire::era::headers::Mismatch;
use crate::wire::era::{self, Method, code, translate};
use crate::wire::object::{Object, array};
use crate::wire::{Era, Field, Message, Payload};

/// The code of a refusal. It is ours, and so outside the range that JSON-RPC and MCP reserve.
const REFUSED: i64 = -31000;
const REFUSAL_KEY: &str = "mcpwarden/error";

pub type Outcome = Result<Answer, Failure>;

pub enum Answer {
    /// A whole reply, with the agent's id.
    Reply(Payload, StatusCode),
    /// A subscription that goes on among its agent's notifications.
    Deferred,
}

impl Answer {
    /// A final result of our own.
    pub fn of(request: &Request, result: Object) -> Self {
        Self::raw(request, translate::complete(result, request.era).finish())
    }

    pub fn raw(request: &Request, result: impl Into<Payload>) -> Self {
        Self::Reply(translate::reply(request.id(), Field::Result, result), StatusCode::OK)
    }
}

/// Boxed, since it passes through every call and is rarely there.
#[derive(Debug)]
pub enum Failure {
    Error(Box<RpcError>),
    Refused(Box<Refusal>),
}

#[derive(Debug)]
pub struct RpcError {
    code: i64,
    message: String,
    data: Option<Vec<u8>>,
    /// Where the code alone does not decide it.
    status: Option<StatusCode>,
}

impl Failure {
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self::Error(Box::new(RpcError { code, message: message.into(), data: None, status: None }))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(code::INVALID_PARAMS, message)
    }

    pub fn missing(field: &str) -> Self {
        Self::invalid(format!("The request needs \"{field}\", as a string."))
    }

    pub fn no_method(request: &Request) -> Self {
        Self::new(code::METHOD_NOT_FOUND, format!("Method not found: {}", request.method_label()))
    }

    /// `needed` is a capabilities object.
    pub fn lacking(server: &str, needed: &str) -> Self {
        let message = format!("Server {server} needs the capability {needed}, which this client did not declare.");
        Self::new(code::MISSING_CAPABILITY, message).with_data(Object::new().with("requiredCapabilities", needed))
    }

    pub fn with_data(mut self, data: Object) -> Self {
        if let Self::Error(error) = &mut self {
            error.data = Some(data.finish());
        }
        self
    }

    pub fn with_status(mut self, status: StatusCode) -> Self {
        if let Self::Error(error) = &mut self {
            error.status = Some(status);
        }
        self
    }

    pub fn reply(&self, id: &[u8], agent: Era, method: Method) -> (Payload, StatusCode) {
        let (member, body, status) = match self {
            Self::Error(error) => {
                let body = translate::error(error.code, &error.message, error.data.as_deref());
                (Field::Error, body, error.status.unwrap_or_else(|| era::status_of(error.code, agent)))
            }
            Self::Refused(refusal) => {
                let (member, body) = refusal_body(refusal, agent, method);
                (member, body, StatusCode::OK)
            }
        };
        (translate::reply(id, member, body), status)
    }
}

/// A model reads a tool's result, and seldom gets to see a protocol error.
fn refusal_body(refusal: &Refusal, agent: Era, method: Method) -> (Field, Vec<u8>) {
    let details = serde_json::to_vec(refusal).ok();
    if method != Method::CallTool {
        return (Field::Error, translate::error(REFUSED, &refusal.sentence, details.as_deref()));
    }
    let text = Object::new().with_text("type", "text").with_text("text", &refusal.sentence);
    let result = Object::new().with("content", array([text.finish()])).with("isError", "true");
    let result = result.with("_meta", Object::new().with_some(REFUSAL_KEY, details).finish());
    (Field::Result, translate::complete(result, agent).finish())
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Box::new(refusal))
    }
}

impl From<Mismatch> for Failure {
    fn from(Mismatch(header): Mismatch) -> Self {
        Self::new(code::HEADER_MISMATCH, format!("The header {header} is missing, or differs from the request's body."))
    }
}

/// Why an agent is not taken on at all.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub status: StatusCode,
    pub message: String,
}

/// The reply to a request that reached no relay. One that was too large to keep is answered as any method is.
pub fn refusal_reply(id: &[u8], request: Option<&Message>, refusal: &Refusal) -> Payload {
    let agent = if request.is_some_and(era::is_modern) { Era::Modern } else { Era::Legacy };
    let method = request.and_then(|request| Method::named(request.method(), agent)).unwrap_or(Method::Unknown);
    let (member, body) = refusal_body(refusal, agent, method);
    translate::reply(id, member, body)
}
