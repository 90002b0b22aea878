//! Why a request fails, and the reply in which its agent hears of it.

use http::StatusCode;

use crate::model::{CallEnd, ErrorText, ErrorTextMode, Refusal, ServerName};
use crate::wire::era::headers::Mismatch;
use crate::wire::era::{self, Method, code, translate};
use crate::wire::object::{Object, array};
use crate::wire::{Era, Field, Message, Payload};

/// The code of a refusal is our own, so it lies outside the range that JSON-RPC and MCP reserve.
const REFUSED: i64 = -31000;
const REFUSAL_KEY: &str = "mcpwarden/error";

pub type Result<T, E = RelayError> = std::result::Result<T, E>;

/// Both variants are boxed, so that the results on the path of a call stay small.
#[derive(Debug)]
pub enum RelayError {
    Error(Box<RpcError>),
    Refused(Box<Refusal>),
}

#[derive(Debug)]
pub struct RpcError {
    code: i64,
    message: String,
    data: Option<Vec<u8>>,
    /// The HTTP status is set here when the code alone does not decide it.
    status: Option<StatusCode>,
}

impl RelayError {
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self::Error(Box::new(RpcError { code, message: message.into(), data: None, status: None }))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(code::INVALID_PARAMS, message)
    }

    pub fn missing_field(field: &str) -> Self {
        Self::invalid(format!("The request needs \"{field}\", as a string."))
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(code::INTERNAL_ERROR, message)
    }

    pub fn unknown_request_state() -> Self {
        Self::invalid("This requestState is unknown, used, expired or from another call. Make the call anew.")
    }

    /// `needed` is a capabilities object, as JSON.
    pub fn missing_capability(server: &str, needed: &str) -> Self {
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

    /// Tells the agent which record is its call's, if one was made just now.
    pub fn with_call(mut self, id: Option<u64>) -> Self {
        match (&mut self, id) {
            (Self::Refused(refusal), _) => refusal.call = refusal.call.or(id),
            (Self::Error(error), Some(id)) => {
                let data = Object::of(error.data.as_deref().unwrap_or_default());
                error.data = Some(data.with("call", id.to_string()).finish());
            }
            (Self::Error(_), None) => {}
        }
        self
    }

    pub fn server(&self) -> Option<&ServerName> {
        match self {
            Self::Error(_) => None,
            Self::Refused(refusal) => Some(&refusal.server),
        }
    }

    /// Describes this as the end of a call, which has or has not been sent to its server.
    pub fn end(&self, mode: ErrorTextMode, is_sent: bool) -> CallEnd {
        match self {
            Self::Error(error) => {
                CallEnd::own_error(error.code, ErrorText::read(mode, || Some(&error.message)), is_sent)
            }
            Self::Refused(refusal) => CallEnd::incomplete(refusal, is_sent),
        }
    }

    /// Names the error for the debug log. The message is left out, since it may quote the request.
    pub fn summary(&self) -> String {
        match self {
            Self::Error(error) => format!("error {}", error.code),
            Self::Refused(refusal) => format!("{} at {}", refusal.reason, refusal.server),
        }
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

/// A refused tool call gets a result, since a model reads results and is seldom shown a protocol error.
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

impl From<Refusal> for RelayError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(Box::new(refusal))
    }
}

impl From<Mismatch> for RelayError {
    fn from(Mismatch(header): Mismatch) -> Self {
        Self::new(code::HEADER_MISMATCH, format!("The header {header} is missing, or differs from the request's body."))
    }
}

/// Builds the reply to a request that reached no relay. A request that was too large to keep gets a plain error.
pub fn refusal_reply(id: &[u8], request: Option<&Message>, refusal: &Refusal) -> Payload {
    let agent = if request.is_some_and(era::is_modern) { Era::Modern } else { Era::Legacy };
    let method = request.and_then(|request| Method::named(request.method(), agent)).unwrap_or(Method::Unknown);
    let (member, body) = refusal_body(refusal, agent, method);
    translate::reply(id, member, body)
}
