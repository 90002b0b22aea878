//! Decides a request's era, and holds it to that era's rules before anything acts on it.

use std::sync::{Arc, LazyLock};

use http::{HeaderMap, HeaderName, StatusCode};
use memchr::memmem::Finder;

use crate::model::{AgentName, CallEnd, ErrorTextMode, TraceParent};
use crate::relay::call;
use crate::relay::features::handshake;
use crate::relay::state::{Agent, Caller, Hub, Mailbox, PeerKind, RelayError, Request, Result};
use crate::supervisor::CallStart;
use crate::wire::era::{self, LEGACY_VERSIONS, Level, MODERN_VERSION, Method, code, headers};
use crate::wire::object::{Object, array, is_object, text_at};
use crate::wire::{Era, Field, Kind, Message, Payload, json};

const TRACEPARENT: &str = "traceparent";

/// Tells whether a POST that names no session is a legacy agent's `initialize`.
pub fn opens_session(message: &Message, headers: &HeaderMap) -> bool {
    let claims_modern = headers.get(headers::VERSION).is_some_and(|version| version == MODERN_VERSION);
    let is_initialize = message.kind() == Kind::Request && message.method() == Method::Initialize.name();
    is_initialize && !era::is_modern(message) && !(claims_modern && headers.contains_key(headers::METHOD))
}

/// Gives the checked request, or else the reply that refuses it.
pub fn accept(
    hub: &Hub,
    agent: &Arc<Agent>,
    message: Message,
    headers: Option<&HeaderMap>,
) -> Result<Arc<Request>, (Payload, StatusCode)> {
    let (hello, session_level, has_declared) =
        agent.profile(|profile| (profile.hello.clone(), profile.level, profile.first_capabilities.is_some()));
    let era = era_of(agent, &message, hello.is_some());
    let is_legacy = era == Era::Legacy;
    let checked = if is_legacy { check_legacy(&message, headers) } else { check_modern(&message, headers) };
    let method = checked.map_err(|error| {
        log::debug!("a request from {agent} breaks the rules of the {era:?} era: {}", error.summary());
        let call = record_if_call(hub, agent, &message, headers, error.end(ErrorTextMode::Shown, false));
        error.with_call(call).reply(message.id().unwrap_or_default(), era, Method::Unknown)
    })?;
    let request = Arc::new(Request {
        agent: agent.clone(),
        agent_name: name_of(hub, agent, &message, method),
        caller: caller_of(hub, agent),
        param_headers: if is_legacy { None } else { headers.map(headers::params) },
        mailbox: Mailbox::default(),
        hello: if is_legacy { hello } else { None },
        level: if is_legacy { session_level } else { message.get(Field::LogLevel).and_then(Level::parse) },
        traceparent: traceparent_of(&message, headers),
        message,
        era,
        method,
    });
    if !is_legacy && !has_declared {
        handshake::note_first_request(&request);
    }
    agent.add_request(&request);
    Ok(request)
}

/// Records a message that is turned away, if it is a call. A method that we do not know may be a client's own probe.
pub fn record_if_call(
    hub: &Hub,
    agent: &Arc<Agent>,
    message: &Message,
    headers: Option<&HeaderMap>,
    end: CallEnd,
) -> Option<u64> {
    let method = Method::named(message.method(), Era::Legacy).unwrap_or(Method::Unknown);
    let is_call = message.kind() == Kind::Request && method.is_call() && method != Method::Unknown;
    is_call.then(|| {
        let start = CallStart {
            arrived: hub.now(),
            agent: name_of(hub, agent, message, method),
            method: method.name().into(),
            tool: None,
            traceparent: traceparent_of(message, headers),
        };
        call::record_rejected(hub, agent, message, start, end)
    })
}

/// The one in `_meta` wins, since a header may belong to a span of the HTTP request.
fn traceparent_of(message: &Message, headers: Option<&HeaderMap>) -> Option<TraceParent> {
    static KEY: LazyLock<Finder> = LazyLock::new(|| Finder::new(TRACEPARENT));
    static HEADER: HeaderName = HeaderName::from_static(TRACEPARENT);
    // Few calls have one, and this search costs much less than a walk through `_meta`.
    let meta = message.get(Field::Meta).filter(|meta| KEY.find(meta).is_some());
    let in_meta = meta.and_then(|meta| TraceParent::parse(&text_at(meta, &[TRACEPARENT])?));
    in_meta.or_else(|| TraceParent::parse(headers?.get(&HEADER)?.to_str().ok()?))
}

fn era_of(agent: &Agent, message: &Message, has_session: bool) -> Era {
    let is_legacy = match message.text(Field::ProtocolVersion) {
        _ if agent.info.kind == PeerKind::Stateless => false,
        Some(version) => has_session && era::legacy_version(&version).is_some(),
        None => has_session || [Method::Initialize.name(), Method::Ping.name()].contains(&message.method()),
    };
    if is_legacy { Era::Legacy } else { Era::Modern }
}

fn name_of(hub: &Hub, agent: &Agent, message: &Message, method: Method) -> AgentName {
    let client_info = match method {
        // A ping may come before the agent has said who it is.
        Method::Ping => return AgentName::default(),
        Method::Initialize => message.get(Field::Params).and_then(|params| json::member(params, "clientInfo")),
        _ => message.get(Field::ClientInfo),
    };
    agent.name(client_info, &hub.supervisor)
}

fn caller_of(hub: &Hub, agent: &Agent) -> Caller {
    match &agent.info.name {
        _ if agent.is_connected() => Caller::Connected(agent.number),
        Some(name) => Caller::Named(name.clone()),
        None => Caller::Anonymous(hub.next_number()),
    }
}

fn check_legacy(message: &Message, headers: Option<&HeaderMap>) -> Result<Method> {
    let method = method_of(message, Era::Legacy)?;
    let version = headers.and_then(|all| all.get(headers::VERSION));
    match version.map(|version| String::from_utf8_lossy(version.as_bytes())) {
        Some(version) if method != Method::Initialize && era::legacy_version(&version).is_none() => {
            Err(unsupported(&version, &LEGACY_VERSIONS))
        }
        _ => Ok(method),
    }
}

fn check_modern(message: &Message, headers: Option<&HeaderMap>) -> Result<Method> {
    let version = message.text(Field::ProtocolVersion).ok_or_else(|| missing_meta(Field::ProtocolVersion))?;
    headers.map(|all| headers::check(all, headers::VERSION, &version)).transpose()?;
    if version != MODERN_VERSION {
        return Err(unsupported(&version, &[MODERN_VERSION]));
    }
    if !message.get(Field::ClientCapabilities).is_some_and(is_object) {
        return Err(missing_meta(Field::ClientCapabilities));
    }
    if message.get(Field::LogLevel).is_some_and(|level| Level::parse(level).is_none()) {
        return Err(RelayError::invalid("The log level in _meta is unknown.").with_status(StatusCode::BAD_REQUEST));
    }
    headers.map(|all| headers::check(all, headers::METHOD, message.method())).transpose()?;
    let method = method_of(message, Era::Modern)?;
    headers.map(|all| headers::check_subject(all, message, method)).transpose()?;
    Ok(method)
}

fn method_of(message: &Message, era: Era) -> Result<Method> {
    let name = message.method();
    let foreign = || RelayError::new(code::METHOD_NOT_FOUND, format!("This revision of MCP has no method {name}."));
    Method::named(name, era).ok_or_else(foreign)
}

fn missing_meta(field: Field) -> RelayError {
    let key = field.key();
    let message = format!("The request needs \"{key}\" in its _meta, or else a session that initialize has opened.");
    RelayError::invalid(message).with_status(StatusCode::BAD_REQUEST)
}

fn unsupported(requested: &str, supported: &[&str]) -> RelayError {
    let message = format!("Unsupported protocol version. Use {}.", supported.join(" or "));
    let supported = array(supported.iter().map(|version| json::quote(version)));
    let data = Object::new().with("supported", supported).with_text("requested", requested);
    RelayError::new(code::UNSUPPORTED_VERSION, message).with_data(data).with_status(StatusCode::BAD_REQUEST)
}
