//! Answers an agent's handshake from the one that we remember.

use std::sync::Arc;

use super::agent::{Agent, Hello};
use super::intake::Request;
use super::outcome::{Answer, Failure, Outcome};
use super::scope::Target;
use crate::supervisor::Room;
use crate::wire::era::{self, LATEST_LEGACY_VERSION, MODERN_VERSION, capabilities, translate};
use crate::wire::object::{Object, array, at, is_object, text_at};
use crate::wire::{Era, Field, Handshake, json};

/// Of an agent's client info or capabilities, which last as long as its session.
const MAX_HELLO_BYTES: usize = 64 << 10;
const MAX_FLEET_INSTRUCTIONS_BYTES: usize = 64 << 10;

/// The members of either era's handshake. Any others pass through.
const KNOWN: [&str; 7] =
    ["protocolVersion", "supportedVersions", "capabilities", "serverInfo", "resultType", "ttlMs", "cacheScope"];

struct Introduction {
    info: Vec<u8>,
    capabilities: Vec<u8>,
    /// Instructions and unknown members, as an object.
    rest: Vec<u8>,
    is_public: bool,
}

/// Comes before any wait: a private server may start for this very request, and a script may pipe a call behind it.
pub fn note_hello(request: &Request) -> Result<Arc<Hello>, Failure> {
    let hello = Arc::new(hello_in(request.params())?);
    request.agent.state.lock().facts.hello = Some(hello.clone());
    Ok(hello)
}

pub async fn initialize(request: Arc<Request>, hello: Arc<Hello>) -> Outcome {
    let target = request.agent.sole_target().transpose()?;
    let Introduction { info, capabilities, rest, .. } = introduce(&request, target).await;
    request.hub().watchers.open_session(&request.agent);
    let result = Object::of(&rest).with_text("protocolVersion", &hello.version);
    Ok(Answer::of(&request, result.with("capabilities", capabilities).with("serverInfo", info)))
}

pub async fn discover(request: Arc<Request>) -> Outcome {
    let introduction = introduce(&request, request.agent.sole_target().transpose()?).await;
    let result = Object::of(&introduction.rest)
        .with("supportedVersions", array([json::quote(MODERN_VERSION)]))
        .with("capabilities", &introduction.capabilities)
        .with(Field::TtlMs.key(), "0")
        .with_text(Field::CacheScope.key(), if introduction.is_public { "public" } else { "private" })
        .ensuring("_meta")
        .within("_meta", |meta| meta.with(Field::ServerInfo.key(), &introduction.info));
    Ok(Answer::of(&request, result))
}

/// Starts the server only if it has never been seen.
pub async fn handshake(agent: &Agent, target: &Target) -> Option<Arc<Handshake>> {
    let supervisor = &agent.hub.supervisor;
    match supervisor.catalogs().handshake(&target.key) {
        Some(remembered) => Some(remembered),
        None => Some(supervisor.ensure_running(&target.key, &target.place, Room::Any).await.ok()?.handshake()),
    }
}

fn hello_in(params: &[u8]) -> Result<Hello, Failure> {
    let asked = text_at(params, &["protocolVersion"]).ok_or_else(|| Failure::missing("protocolVersion"))?;
    let declared = Object::of(at(params, &["capabilities"]).unwrap_or_default());
    let capabilities = capabilities::without_tasks(declared).finish();
    let info = at(params, &["clientInfo"]).filter(|info| is_object(info));
    if capabilities.len().max(info.map_or(0, <[u8]>::len)) > MAX_HELLO_BYTES {
        return Err(Failure::invalid(format!("The client's info or capabilities exceed {MAX_HELLO_BYTES} bytes.")));
    }
    Ok(Hello {
        version: era::legacy_version(&asked).unwrap_or(LATEST_LEGACY_VERSION).into(),
        info: info.map(|info| String::from_utf8_lossy(info).into()),
        capabilities: String::from_utf8_lossy(&capabilities).into(),
    })
}

async fn introduce(request: &Request, target: Option<Target>) -> Introduction {
    let Some(target) = target else { return of_fleet(request) };
    let handshake = handshake(&request.agent, &target).await;
    handshake.map_or_else(|| of_unseen(&target), |handshake| of_server(&target, &handshake, request.era))
}

fn of_server(target: &Target, handshake: &Handshake, agent: Era) -> Introduction {
    let result = &handshake.result;
    let info = at(result, &["serverInfo"]).or_else(|| at(result, &["_meta", Field::ServerInfo.key()]));
    Introduction {
        info: info.map_or_else(|| stand_in_info(target), Vec::from),
        capabilities: capabilities::of_server(handshake, agent),
        rest: Object::of(result).without(&KNOWN).finish(),
        is_public: text_at(result, &[Field::CacheScope.key()]).as_deref() == Some("public"),
    }
}

/// Many clients never try a failed handshake again. This way one stays, hears the cause from its next request,
/// and is told when the tools come.
fn of_unseen(target: &Target) -> Introduction {
    let capabilities = capabilities::OF_UNSEEN_SERVER.into();
    Introduction { info: stand_in_info(target), capabilities, rest: Vec::new(), is_public: false }
}

fn stand_in_info(target: &Target) -> Vec<u8> {
    Object::new().with_text("name", target.key.server.as_str()).with_text("version", "unknown").finish()
}

fn of_fleet(request: &Request) -> Introduction {
    let mut instructions = String::new();
    for Target { key, .. } in request.agent.targets() {
        let handshake = request.hub().supervisor.catalogs().handshake(&key);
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
