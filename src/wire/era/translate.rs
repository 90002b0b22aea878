//! Carries a message from one era into the other, changing no more than that era demands.

use super::{Level, MODERN_VERSION, Method, code};
use crate::wire::object::{Object, at, is_object, text_at};
use crate::wire::{Edit, Era, Field, Kind, Message, Payload, json};

const OWN_INFO: &str = concat!(r#"{"name":"mcpwarden","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);
const QUOTED_MODERN_VERSION: &str = r#""2026-07-28""#;

/// Describes a client. A legacy agent says this once for its session, and a modern one in each request.
#[derive(Clone, Copy)]
pub struct Client<'a> {
    pub info: Option<&'a [u8]>,
    pub capabilities: &'a [u8],
    pub level: Option<Level>,
}

impl Client<'static> {
    /// This describes us in the requests that we make for no agent.
    pub const OURSELVES: Self = Self { info: Some(OWN_INFO.as_bytes()), capabilities: b"{}", level: None };
}

pub fn own_info() -> &'static [u8] {
    OWN_INFO.as_bytes()
}

/// Builds a request of our own in the server's era.
pub fn request(server: Era, id: u64, method: &str, params: Object, client: Client) -> Payload {
    let meta = (server == Era::Modern).then(|| {
        Object::new()
            .with_text(Field::ProtocolVersion.key(), MODERN_VERSION)
            .with(Field::ClientCapabilities.key(), client.capabilities)
            .with_some(Field::ClientInfo.key(), client.info)
            .finish()
    });
    let envelope = Object::new().with_text("jsonrpc", "2.0").with("id", id.to_string()).with_text("method", method);
    envelope.with("params", params.with_some("_meta", meta).finish()).finish().into()
}

pub fn notification(method: &str, params: Object) -> Payload {
    let envelope = Object::new().with_text("jsonrpc", "2.0").with_text("method", method);
    envelope.with_some("params", (!params.is_empty()).then(|| params.finish())).finish().into()
}

/// Builds a reply around a raw `result` or `error` without copying it.
pub fn reply(id: &[u8], member: Field, value: impl Into<Payload>) -> Payload {
    let head = [br#"{"jsonrpc":"2.0","id":"#, id, b",\"", member.key().as_bytes(), b"\":"].concat();
    let mut payload = Payload::from(head);
    payload.append(value.into());
    payload.push(bytes::Bytes::from_static(b"}"));
    payload
}

pub fn error(code: i64, message: &str, data: Option<&[u8]>) -> Vec<u8> {
    Object::new().with("code", code.to_string()).with_text("message", message).with_some("data", data).finish()
}

/// Marks a result of our own as final.
pub fn complete(result: Object, agent: Era) -> Object {
    result.with_some(Field::ResultType.key(), (agent == Era::Modern).then_some(r#""complete""#))
}

pub fn request_to_modern(edit: &mut Edit, client: Client, method: Method) {
    edit.set(Field::ProtocolVersion, QUOTED_MODERN_VERSION).set(Field::ClientCapabilities, client.capabilities);
    if let Some(info) = client.info {
        edit.set(Field::ClientInfo, info);
    }
    if let Some(level) = client.level {
        edit.set(Field::LogLevel, level.to_json());
    }
    if method.may_ask() {
        edit.remove(Field::Task);
    }
}

/// Removes the modern fields, which a server that speaks both eras would take as a change of era.
pub fn request_to_legacy(edit: &mut Edit, method: Method) {
    for field in [Field::ProtocolVersion, Field::ClientCapabilities, Field::ClientInfo, Field::LogLevel] {
        edit.remove(field);
    }
    if method.may_ask() {
        edit.remove(Field::InputResponses).remove(Field::Task);
    }
}

/// Returns the code that the agent will see, if the reply is an error.
pub fn reply_to_modern(edit: &mut Edit, reply: &Message, method: Method) -> Option<i64> {
    if reply.kind() == Kind::Error {
        let theirs = reply.integer(Field::Code)?;
        let ours = match theirs {
            code::RESOURCE_NOT_FOUND => code::INVALID_PARAMS,
            // The modern revision reserves these, and a legacy server cannot have meant what it defines.
            -32099..=-32020 => code::INTERNAL_ERROR,
            _ => return Some(theirs),
        };
        edit.set(Field::Code, ours.to_string());
        return Some(ours);
    }
    edit.set(Field::ResultType, r#""complete""#).remove(Field::RelatedTask);
    if method == Method::ReadResource {
        edit.set(Field::TtlMs, "0").set(Field::CacheScope, r#""private""#);
    }
    None
}

pub fn reply_to_legacy(edit: &mut Edit, reply: &Message, method: Method) {
    edit.remove(Field::ResultType);
    match (method, reply.get(Field::StructuredContent)) {
        (Method::ReadResource, _) => {
            edit.remove(Field::TtlMs).remove(Field::CacheScope);
        }
        (Method::CallTool, Some(content)) if !is_object(content) => {
            edit.wrap(Field::StructuredContent, r#"{"result":"#, "}");
        }
        _ => {}
    }
    // A modern server tells a missing resource from other bad parameters only by naming its URI.
    let names_uri = || reply.get(Field::Data).and_then(|data| at(data, &["uri"])).is_some();
    let is_invalid = reply.kind() == Kind::Error && reply.integer(Field::Code) == Some(code::INVALID_PARAMS);
    if method == Method::ReadResource && is_invalid && names_uri() {
        edit.set(Field::Code, code::RESOURCE_NOT_FOUND.to_string());
    }
}

/// Rewrites a tool for agents of the other era, or returns `None` if they can take it as it is.
pub fn tool(raw: &[u8], server: Era) -> Option<Vec<u8>> {
    let unfit = match server {
        Era::Legacy => at(raw, &["execution"]).map(|_| "execution"),
        Era::Modern => at(raw, &["outputSchema"]).filter(|schema| !is_object_schema(schema)).map(|_| "outputSchema"),
    };
    Some(Object::of(raw).without(&[unfit?]).finish())
}

pub fn is_object_schema(schema: &[u8]) -> bool {
    text_at(schema, &["type"]).as_deref() == Some("object")
}

/// Adapts the parameters of a server's request for an agent of the other era. Only the legacy era gives a URL
/// elicitation an id.
pub fn question<'a>(params: Object<'a>, agent: Era, id: u64) -> Object<'a> {
    let is_visit = params.get("mode").and_then(json::string).as_deref() == Some("url");
    match agent {
        Era::Legacy if is_visit => params.with_text("elicitationId", &id.to_string()),
        Era::Legacy => params,
        Era::Modern => params.without(&["elicitationId", "task", "_meta"]),
    }
}
