//! An agent's request that has passed its era's checks, and the answer that it gets.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use http::{HeaderMap, StatusCode};

use super::agent::{Agent, OpenRequest};
use super::error::{RelayError, Result};
use super::mailbox::Mailbox;
use super::profile::Hello;
use crate::model::{AgentName, Moment, Text, ToolName, TraceParent};
use crate::supervisor::CallStart;
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{Level, Method, code};
use crate::wire::object::Object;
use crate::wire::{Era, Field, Message, Payload};

pub struct Request {
    pub agent: Arc<Agent>,
    pub message: Message,
    pub era: Era,
    pub method: Method,
    pub agent_name: AgentName,
    pub caller: Caller,
    /// A modern request that came over HTTP keeps its `Mcp-Param-*` headers here.
    pub param_headers: Option<HeaderMap>,
    /// Progress, logs and questions wait here to go out ahead of the reply.
    pub mailbox: Mailbox,
    /// A legacy request keeps its session's handshake as it was when the request came.
    pub hello: Option<Arc<Hello>>,
    pub level: Option<Level>,
    pub traceparent: Option<TraceParent>,
}

/// Who made a request, as far as can be known.
#[derive(Clone, Debug, PartialEq)]
pub enum Caller {
    /// This is the number of an agent that has a socket or a session.
    Connected(u64),
    Named(AgentName),
    /// Each such request has a number of its own, since any two may come from different agents.
    Anonymous(u64),
}

pub enum Answer {
    /// This is a whole reply, with the agent's own id.
    Reply(Payload, StatusCode),
    /// A subscription gets no reply yet, and goes on among its agent's notifications.
    Deferred,
}

/// The stream on which a message reaches an agent.
#[derive(Clone)]
pub enum Recipient {
    Request(Arc<Request>),
    Agent(Arc<Agent>),
}

impl Request {
    pub fn id(&self) -> &[u8] {
        self.message.id().unwrap_or_default()
    }

    pub fn params(&self) -> &[u8] {
        self.message.get(Field::Params).unwrap_or_default()
    }

    pub fn required_text(&self, field: Field) -> Result<Cow<'_, str>> {
        self.message.text(field).ok_or_else(|| RelayError::missing_field(field.key()))
    }

    /// Gives the method as it is shown. The label of a tool call is built only once.
    pub fn method_label(&self) -> Text {
        static CALL_TOOL: LazyLock<Text> = LazyLock::new(|| Method::CallTool.name().into());
        if self.method == Method::CallTool { CALL_TOOL.clone() } else { self.message.method().into() }
    }

    pub fn call_start(&self, arrived: Moment, tool: Option<ToolName>) -> CallStart {
        let agent = self.agent_name.clone();
        CallStart { arrived, agent, method: self.method_label(), tool, traceparent: self.traceparent }
    }

    /// Gives what the agent declared, in its session's handshake or in this request.
    pub fn client(&self) -> Client<'_> {
        let (info, capabilities) = match &self.hello {
            Some(hello) => (hello.info.as_deref().map(str::as_bytes), Some(hello.capabilities.as_bytes())),
            None => (self.message.get(Field::ClientInfo), self.message.get(Field::ClientCapabilities)),
        };
        Client { info, capabilities: capabilities.unwrap_or(b"{}"), level: self.level }
    }

    /// A modern request gets no logs unless it sets a level, and a legacy session gets them all until it sets one.
    pub fn takes_log(&self, level: Option<Level>) -> bool {
        self.level.map_or(self.era == Era::Legacy, |least| level.is_none_or(|level| level >= least))
    }

    /// Answers with a final result of our own.
    pub fn answer(&self, result: Object) -> Answer {
        self.answer_raw(translate::complete(result, self.era).finish())
    }

    pub fn answer_raw(&self, result: impl Into<Payload>) -> Answer {
        Answer::Reply(translate::reply(self.id(), Field::Result, result), StatusCode::OK)
    }

    pub fn method_not_found(&self) -> RelayError {
        RelayError::new(code::METHOD_NOT_FOUND, format!("Method not found: {}", self.method_label()))
    }
}

impl OpenRequest for Request {
    fn id(&self) -> &[u8] {
        Request::id(self)
    }

    fn method(&self) -> Method {
        self.method
    }

    fn mailbox(&self) -> &Mailbox {
        &self.mailbox
    }
}

impl Recipient {
    pub fn agent(&self) -> &Arc<Agent> {
        match self {
            Self::Request(request) => &request.agent,
            Self::Agent(agent) => agent,
        }
    }

    pub fn with_mailbox<T>(&self, send: impl FnOnce(&Mailbox) -> T) -> T {
        match self {
            Self::Request(request) => send(&request.mailbox),
            Self::Agent(agent) => send(&agent.notifications()),
        }
    }
}
