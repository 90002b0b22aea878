//! Decides a request's era, and holds it to that era's rules before anything acts on it.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use http::{HeaderMap, StatusCode};
use sha2::{Digest, Sha256};

use super::Hub;
use super::agent::{Agent, Hello};
use super::mailbox::Mailbox;
use super::outcome::Failure;
use super::peer::PeerKind;
use crate::model::{AgentName, Text};
use crate::wire::era::translate::Client;
use crate::wire::era::{self, LEGACY_VERSIONS, Level, MODERN_VERSION, Method, code, headers};
use crate::wire::object::{Object, array, is_object};
use crate::wire::{Era, Field, Kind, Message, Payload, json};

pub struct Request {
    pub agent: Arc<Agent>,
    pub message: Message,
    pub era: Era,
    pub method: Method,
    pub agent_name: AgentName,
    pub caller: Caller,
    /// `Mcp-Param-*`, for a request that had to carry them.
    pub param_headers: Option<HeaderMap>,
    pub mailbox: Mailbox,
    hello: Option<Arc<Hello>>,
    level: Option<Level>,
}

/// Who made a request, as far as can be known.
#[derive(Clone, Debug, PartialEq)]
pub enum Caller {
    Connected(u64),
    Named(AgentName),
    /// Numbered by request, since any two may be different agents.
    Anonymous(u64),
}

/// Whether a POST that names no session is a legacy agent's first.
pub fn opens_session(message: &Message, headers: &HeaderMap) -> bool {
    let claims_modern = headers.get(headers::VERSION).is_some_and(|version| version == MODERN_VERSION);
    let is_initialize = message.kind() == Kind::Request && message.method() == Method::Initialize.name();
    is_initialize && !era::is_modern(message) && !(claims_modern && headers.contains_key(headers::METHOD))
}

impl Request {
    /// Gives the reply, if it is refused.
    pub fn accept(
        agent: &Arc<Agent>,
        message: Message,
        headers: Option<&HeaderMap>,
    ) -> Result<Arc<Self>, (Payload, StatusCode)> {
        let (hello, level) = agent.session();
        let era = era_of(agent, &message, hello.is_some());
        let (hello, level, checked) = match era {
            Era::Legacy => (hello, level, check_legacy(&message, headers)),
            Era::Modern => (None, message.get(Field::LogLevel).and_then(Level::parse), check_modern(&message, headers)),
        };
        let id = message.id().unwrap_or_default();
        let method = checked.map_err(|failure| failure.reply(id, era, Method::Unknown))?;
        let request = Arc::new(Self {
            agent_name: name_of(agent, &message, method),
            caller: caller_of(agent),
            param_headers: headers.filter(|_| era == Era::Modern).map(headers::params),
            mailbox: Mailbox::default(),
            agent: agent.clone(),
            message,
            era,
            method,
            hello,
            level,
        });
        if agent.is_connected() {
            agent.state.lock().requests.push(request.clone());
        }
        Ok(request)
    }

    pub fn hub(&self) -> &Arc<Hub> {
        &self.agent.hub
    }

    pub fn id(&self) -> &[u8] {
        self.message.id().unwrap_or_default()
    }

    pub fn params(&self) -> &[u8] {
        self.message.get(Field::Params).unwrap_or_default()
    }

    pub fn text(&self, field: Field) -> Result<Cow<'_, str>, Failure> {
        self.message.text(field).ok_or_else(|| Failure::missing(field.key()))
    }

    pub fn method_label(&self) -> Text {
        static CALL_TOOL: LazyLock<Text> = LazyLock::new(|| Method::CallTool.name().into());
        if self.method == Method::CallTool { CALL_TOOL.clone() } else { self.message.method().into() }
    }

    pub fn client(&self) -> Client<'_> {
        let (info, capabilities) = match &self.hello {
            Some(hello) => (hello.info.as_deref().map(str::as_bytes), Some(hello.capabilities.as_bytes())),
            None => (self.message.get(Field::ClientInfo), self.message.get(Field::ClientCapabilities)),
        };
        Client { info, capabilities: capabilities.unwrap_or(b"{}"), level: self.level }
    }

    /// A modern request gets no logs unless it asks, and a legacy session gets them all unless it does.
    pub fn takes_log(&self, level: Option<Level>) -> bool {
        self.level.map_or(self.era == Era::Legacy, |least| level.is_none_or(|level| level >= least))
    }
}

/// Names some text without keeping it. It crosses upgrades, so it is the same in every release.
pub fn fingerprint(parts: &[&[u8]]) -> u64 {
    let digest = parts
        .iter()
        .fold(Sha256::new(), |digest, part| digest.chain_update((part.len() as u64).to_be_bytes()).chain_update(part));
    digest.finalize().first_chunk().map_or(0, |first| u64::from_be_bytes(*first))
}

fn era_of(agent: &Agent, message: &Message, has_session: bool) -> Era {
    let is_legacy = match message.text(Field::ProtocolVersion) {
        _ if agent.info.kind == PeerKind::Stateless => false,
        Some(version) => has_session && era::legacy_version(&version).is_some(),
        None => has_session || [Method::Initialize.name(), Method::Ping.name()].contains(&message.method()),
    };
    if is_legacy { Era::Legacy } else { Era::Modern }
}

fn name_of(agent: &Agent, message: &Message, method: Method) -> AgentName {
    match method {
        // It may come before the agent has said who it is.
        Method::Ping => AgentName::default(),
        Method::Initialize => agent.name(message.get(Field::Params).and_then(|all| json::member(all, "clientInfo"))),
        _ => agent.name(message.get(Field::ClientInfo)),
    }
}

fn caller_of(agent: &Agent) -> Caller {
    match &agent.info.name {
        _ if agent.is_connected() => Caller::Connected(agent.number),
        Some(name) => Caller::Named(name.clone()),
        None => Caller::Anonymous(agent.hub.number()),
    }
}

fn check_legacy(message: &Message, headers: Option<&HeaderMap>) -> Result<Method, Failure> {
    let method = method_of(message, Era::Legacy)?;
    let version = headers.and_then(|all| all.get(headers::VERSION)).filter(|_| method != Method::Initialize);
    match version.map(|version| String::from_utf8_lossy(version.as_bytes())) {
        Some(version) if era::legacy_version(&version).is_none() => Err(unsupported(&version, &LEGACY_VERSIONS)),
        _ => Ok(method),
    }
}

fn check_modern(message: &Message, headers: Option<&HeaderMap>) -> Result<Method, Failure> {
    let version = message.text(Field::ProtocolVersion).ok_or_else(|| lacks(Field::ProtocolVersion))?;
    headers.map(|all| headers::check(all, headers::VERSION, &version)).transpose()?;
    if version != MODERN_VERSION {
        return Err(unsupported(&version, &[MODERN_VERSION]));
    }
    if !message.get(Field::ClientCapabilities).is_some_and(is_object) {
        return Err(lacks(Field::ClientCapabilities));
    }
    if message.get(Field::LogLevel).is_some_and(|level| Level::parse(level).is_none()) {
        return Err(Failure::invalid("The log level in _meta is unknown.").with_status(StatusCode::BAD_REQUEST));
    }
    headers.map(|all| headers::check(all, headers::METHOD, message.method())).transpose()?;
    let method = method_of(message, Era::Modern)?;
    headers.map(|all| headers::check_subject(all, message, method)).transpose()?;
    Ok(method)
}

fn method_of(message: &Message, era: Era) -> Result<Method, Failure> {
    let name = message.method();
    let foreign = || Failure::new(code::METHOD_NOT_FOUND, format!("This revision of MCP has no method {name}."));
    Method::named(name, era).ok_or_else(foreign)
}

fn lacks(field: Field) -> Failure {
    let key = field.key();
    let message = format!("The request needs \"{key}\" in its _meta, or else a session that initialize has opened.");
    Failure::invalid(message).with_status(StatusCode::BAD_REQUEST)
}

fn unsupported(requested: &str, supported: &[&str]) -> Failure {
    let message = format!("Unsupported protocol version. Use {}.", supported.join(" or "));
    let supported = array(supported.iter().map(|version| json::quote(version)));
    let data = Object::new().with("supported", supported).with_text("requested", requested);
    Failure::new(code::UNSUPPORTED_VERSION, message).with_data(data).with_status(StatusCode::BAD_REQUEST)
}
