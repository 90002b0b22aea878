//! Answers an agent's handshake from the one that we remember of its server.

use std::sync::Arc;

use super::lists;
use super::private;
use crate::model::AgentName;
use crate::relay::state::{Answer, Hello, Hub, RelayError, Request, Result, Target};
use crate::wire::era::{self, LATEST_LEGACY_VERSION, ListKind, MODERN_VERSION, capabilities, translate};
use crate::wire::object::{Object, array, at, is_object, text_at};
use crate::wire::{Era, Field, Handshake, json};

/// An agent's client info and capabilities are each held to this, since they are kept for as long as its session.
const MAX_HELLO_BYTES: usize = 64 << 10;
const MAX_FLEET_INSTRUCTIONS_BYTES: usize = 64 << 10;

/// We write these members of either era's handshake ourselves. Any others pass through.
const KNOWN_MEMBERS: [&str; 7] =
    ["protocolVersion", "supportedVersions", "capabilities", "serverInfo", "resultType", "ttlMs", "cacheScope"];

/// What an agent is told of the server that it has reached. The parts are raw JSON.
struct Introduction {
    info: Vec<u8>,
    capabilities: Vec<u8>,
    /// This object holds the instructions, and the members that we do not know.
    rest: Vec<u8>,
    is_public: bool,
}

/// This must run before any wait. A private server may start for this very request and need the agent's capabilities,
/// and a script may pipe a call right behind it.
pub fn note_hello(request: &Request) -> Result<Arc<Hello>> {
    let hello = Arc::new(hello_in(request.params())?);
    request.agent.profile(|profile| {
        profile.awaits_initialized = true;
        profile.hello = Some(hello.clone());
    });
    Ok(hello)
}

/// A modern agent has no handshake, so its private servers are told of the capabilities in its first request.
pub fn note_first_request(request: &Request) {
    let declared = capabilities::without_tasks(Object::of(request.client().capabilities)).finish();
    let kept = if declared.len() <= MAX_HELLO_BYTES { String::from_utf8_lossy(&declared) } else { "{}".into() };
    request.agent.profile(|profile| profile.first_capabilities = Some(kept.into()));
}

pub async fn initialize(hub: &Hub, request: &Request, hello: &Hello) -> Result<Answer> {
    if let Some(target) = hub.targets.sole(&request.agent)? {
        private::restart_if_misinformed(hub, &request.agent, &target, hello);
    }
    let Introduction { info, capabilities, rest, .. } = introduce(hub, request).await?;
    log::debug!("{} is {}, and has opened a session in version {}", request.agent, request.agent_name, hello.version);
    hub.watchers.open_session(&request.agent);
    let result = Object::of(&rest).with_text("protocolVersion", &hello.version);
    Ok(request.answer(result.with("capabilities", capabilities).with("serverInfo", info)))
}

pub async fn discover(hub: &Hub, request: &Request) -> Result<Answer> {
    if let Some(target) = hub.targets.sole(&request.agent)?
        && private::prefers_legacy(request, &target)
        && of_server(hub, &request.agent_name, &target).await.is_some_and(|handshake| handshake.era == Era::Legacy)
    {
        log::debug!(
            "{} is refused server/discover, as the legacy server {} would refuse it",
            request.agent,
            target.key
        );
        return Err(request.method_not_found());
    }
    let introduction = introduce(hub, request).await?;
    let result = Object::of(&introduction.rest)
        .with("supportedVersions", array([json::quote(MODERN_VERSION)]))
        .with("capabilities", &introduction.capabilities)
        .with(Field::TtlMs.key(), "0")
        .with_text(Field::CacheScope.key(), if introduction.is_public { "public" } else { "private" })
        .ensuring("_meta")
        .within("_meta", |meta| meta.with(Field::ServerInfo.key(), &introduction.info));
    Ok(request.answer(result))
}

/// Gives a server's handshake, and starts the server only if it has never been seen.
pub async fn of_server(hub: &Hub, agent: &AgentName, target: &Target) -> Option<Arc<Handshake>> {
    let supervisor = &hub.supervisor;
    match supervisor.catalogs().handshake(&target.key) {
        Some(remembered) => Some(remembered),
        None => Some(supervisor.start_for(agent, &target.key, &target.place).await.ok()?.handshake()),
    }
}

fn hello_in(params: &[u8]) -> Result<Hello> {
    let asked = text_at(params, &["protocolVersion"]).ok_or_else(|| RelayError::missing_field("protocolVersion"))?;
    let declared = Object::of(at(params, &["capabilities"]).unwrap_or_default());
    let capabilities = capabilities::without_tasks(declared).finish();
    let info = at(params, &["clientInfo"]).filter(|info| is_object(info));
    if capabilities.len().max(info.map_or(0, <[u8]>::len)) > MAX_HELLO_BYTES {
        return Err(RelayError::invalid(format!("The client's info or capabilities exceed {MAX_HELLO_BYTES} bytes.")));
    }
    Ok(Hello {
        version: era::legacy_version(&asked).unwrap_or(LATEST_LEGACY_VERSION).into(),
        info: info.map(|info| String::from_utf8_lossy(info).into()),
        capabilities: String::from_utf8_lossy(&capabilities).into(),
    })
}

async fn introduce(hub: &Hub, request: &Request) -> Result<Introduction> {
    let Some(target) = hub.targets.sole(&request.agent)? else { return Ok(of_fleet(hub, request)) };
    // A server that has never been seen is started in any case, and that start is awaited to its end.
    let is_known = hub.catalogs().handshake(&target.key).is_some();
    let own = if is_known { private::start_early(hub, &target).await } else { None };
    let handshake = if own.is_some() { own } else { of_server(hub, &request.agent_name, &target).await };
    Ok(match handshake {
        Some(handshake) => {
            let given = lists::undeclared(hub, &target, &handshake).await;
            from_handshake(&target, &handshake, &given, request.era)
        }
        None => of_unseen_server(&target),
    })
}

fn from_handshake(target: &Target, handshake: &Handshake, given: &[ListKind], agent: Era) -> Introduction {
    let result = &handshake.result;
    Introduction {
        info: handshake.server_info().map_or_else(|| placeholder_info(target), Vec::from),
        capabilities: capabilities::of_server(handshake, given, agent),
        rest: Object::of(result).without(&KNOWN_MEMBERS).finish(),
        is_public: text_at(result, &[Field::CacheScope.key()]).as_deref() == Some("public"),
    }
}

/// Many clients never try a failed handshake again. With this one a client stays, hears the cause from its next
/// request, and is told when the tools come.
fn of_unseen_server(target: &Target) -> Introduction {
    log::debug!("{} has never given a handshake, so its agent gets a placeholder", target.key);
    let capabilities = capabilities::OF_UNSEEN_SERVER.into();
    Introduction { info: placeholder_info(target), capabilities, rest: Vec::new(), is_public: false }
}

fn placeholder_info(target: &Target) -> Vec<u8> {
    Object::new().with_text("name", target.key.server.as_str()).with_text("version", "unknown").finish()
}

fn of_fleet(hub: &Hub, request: &Request) -> Introduction {
    let mut instructions = String::new();
    for Target { key, .. } in hub.targets.all(&request.agent) {
        let handshake = hub.catalogs().handshake(&key);
        let own = handshake.as_ref().and_then(|handshake| text_at(&handshake.result, &["instructions"]));
        if let Some(own) = own.filter(|own| instructions.len() + own.len() <= MAX_FLEET_INSTRUCTIONS_BYTES) {
            instructions += &format!("## {0} (tools named {0}__*)\n\n{own}\n\n", key.server);
        }
    }
    let instructions = (!instructions.is_empty()).then(|| json::quote(instructions.trim_end()));
    Introduction {
        info: translate::own_info().into(),
        capabilities: capabilities::of_fleet(request.era),
        rest: Object::new().with_some("instructions", instructions).finish(),
        is_public: false,
    }
}
