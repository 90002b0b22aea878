//! Calls a tool for no agent, as a canary or for an operator. Such a call needs a permit, and leaves no record.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use http::HeaderMap;

use super::{CallKind, CallSpec, CallStart, Handle, Permit};
use crate::catalog::List;
use crate::config::Place;
use crate::model::{AgentName, InstanceKey, Refusal};
use crate::sys::clock;
use crate::upstream::{Link, LinkError, Replies, Request};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{ListKind, Method, ResultType, code, headers};
use crate::wire::object::{Object, at, text_at};
use crate::wire::{Era, Field, Kind, Message, json};

pub struct OwnCall<'a> {
    pub key: &'a InstanceKey,
    pub place: &'a Place,
    pub kind: CallKind,
    pub tool: &'a str,
    /// This is a JSON object.
    pub arguments: &'a str,
}

/// The caller judges the reply, and settles the permit.
pub struct Answered {
    pub reply: Message,
    pub took: Duration,
    pub permit: Permit,
}

pub enum OwnCallError {
    NotAdmitted(Refusal),
    Failed(Refusal),
}

impl OwnCall<'_> {
    pub async fn make(&self, supervisor: &Handle) -> Result<Answered, OwnCallError> {
        let mut permit = supervisor.admit(self.spec()).await.map_err(OwnCallError::NotAdmitted)?;
        let link = permit.link().clone();
        let sent = clock::now();
        let tools = supervisor.catalogs().list(self.key, ListKind::Tools);
        let mut replies = send(&link, self.tool, self.arguments, tools.as_deref());
        loop {
            let next = poll_fn(|context| match replies.poll_next(context) {
                Poll::Ready(next) => Poll::Ready(Ok(next)),
                Poll::Pending => permit.poll_interrupted(context).map(Err),
            });
            match next.await.map_err(OwnCallError::Failed)? {
                Ok(reply) if reply.is_reply() => return Ok(Answered { reply, took: clock::now() - sent, permit }),
                Ok(question) if question.kind() == Kind::Request => decline(&link, &question),
                Ok(_) => {}
                Err(error) => return Err(OwnCallError::Failed(permit.failed(error).await)),
            }
        }
    }

    fn spec(&self) -> CallSpec {
        let start = CallStart {
            arrived: clock::now(),
            agent: AgentName::default(),
            method: Method::CallTool.name().into(),
            tool: Some(self.tool.into()),
            traceparent: None,
        };
        CallSpec { instance: self.key.clone(), place: self.place.clone(), start, kind: self.kind }
    }
}

/// Calls a process that the policy sends no call to yet. The caller must bound the wait.
pub async fn without_permit(
    link: &Link,
    tool: &str,
    arguments: &str,
    tools: Option<&List>,
) -> Result<Message, LinkError> {
    let mut replies = send(link, tool, arguments, tools);
    loop {
        match poll_fn(|context| replies.poll_next(context)).await? {
            reply if reply.is_reply() => return Ok(reply),
            question if question.kind() == Kind::Request => decline(link, &question),
            _ => {}
        }
    }
}

fn send(link: &Link, tool: &str, arguments: &str, tools: Option<&List>) -> Replies {
    let id = link.next_id();
    let method = Method::CallTool.name();
    let params = Object::new().with_text(Field::Name.key(), tool).with(Field::Arguments.key(), arguments);
    let payload = translate::request(link.era(), id, method, params, Client::OURSELVES);
    let needs_headers = link.era() == Era::Modern && link.carries_headers();
    let headers = if needs_headers { modern_headers(tool, arguments, tools) } else { HeaderMap::new() };
    link.own_call(Request { id, payload, method, headers })
}

fn modern_headers(tool: &str, arguments: &str, tools: Option<&List>) -> HeaderMap {
    let mut all = HeaderMap::new();
    all.extend(headers::encode(tool).map(|name| (headers::NAME, name)));
    for mark in tools.and_then(|tools| tools.get(tool)).into_iter().flat_map(|tool| &tool.marks) {
        all.extend(mark.value(arguments.as_bytes()).map(|value| (mark.header.clone(), value)));
    }
    all
}

/// No agent is there to answer, and the server would otherwise wait until the call times out.
fn decline(link: &Link, question: &Message) {
    let error = translate::error(code::METHOD_NOT_FOUND, "This call has no agent to ask.", None);
    link.send(translate::reply(question.id().unwrap_or_default(), Field::Error, error));
}

/// Says in our own words why a reply is no success, if it is none.
pub fn fault_in(reply: &Message) -> Option<String> {
    if reply.kind() == Kind::Error {
        let code = reply.integer(Field::Code).unwrap_or(code::INTERNAL_ERROR);
        return Some(format!("it answered with error {code}"));
    }
    match ResultType::of(reply) {
        ResultType::Complete => reply.is_tool_error().then(|| "it answered with isError".into()),
        ResultType::InputRequired => Some("it asked for input, which only an agent can give".into()),
        ResultType::Task => Some("it made a task, which only an agent can follow".into()),
    }
}

/// Gives all of a reply's text, with a note for each block of another kind. This takes long if the reply is large.
pub fn text_of(reply: &Message) -> String {
    let lossy = |raw: &[u8]| json::string_prefix(raw, usize::MAX);
    if reply.kind() == Kind::Error {
        return reply.get(Field::Message).and_then(lossy).unwrap_or_default();
    }
    let text = |block| at(block, &["text"]).or_else(|| at(block, &["resource", "text"])).and_then(lossy);
    let note = |block| format!("[{}]", text_at(block, &["type"]).unwrap_or("unknown content".into()));
    let content = reply.get(Field::Result).and_then(|result| at(result, &["content"])).unwrap_or_default();
    let blocks: Vec<_> = json::elements(content).map(|block| text(block).unwrap_or_else(|| note(block))).collect();
    match reply.get(Field::StructuredContent) {
        Some(structured) if blocks.is_empty() => String::from_utf8_lossy(structured).into_owned(),
        _ => blocks.join("\n"),
    }
}
