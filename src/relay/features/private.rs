//! What makes a private server run as its agent's client would have run it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;

use crate::config::{Scope, Start};
use crate::model::InstanceKey;
use crate::relay::state::{Agent, Hello, Hub, PeerKind, Request, Target};
use crate::snapshot::{Event, EventKind};
use crate::wire::object::at;
use crate::wire::{Era, Handshake};

/// After this, an agent gets the handshake that another instance gave. With the wait for its own list, that stays
/// under the ten seconds that some clients allow a server to start.
const OWN_HANDSHAKE_WAIT: Duration = Duration::from_secs(5);

fn starts_early(target: &Target) -> bool {
    target.settings.scope == Scope::Client && target.settings.start == Start::Eager
}

fn has_agents_environment(target: &Target) -> bool {
    target.settings.launch.agent_environment(&target.place).is_some()
}

/// Starts the private instance of an agent that shakes hands with it, if there is free room.
///
/// An instance with its agent's environment may differ from all others, so its own handshake is awaited and given.
pub async fn start_early(hub: &Hub, target: &Target) -> Option<Arc<Handshake>> {
    if !starts_early(target) {
        return None;
    }
    let wait = if has_agents_environment(target) { OWN_HANDSHAKE_WAIT } else { Duration::ZERO };
    log::debug!("{} is started ahead of its first call, and awaited for {wait:?}", target.key);
    // The first poll queues the start, which goes on when nobody waits for it any more.
    let start = hub.supervisor.ensure_running(&target.key, &target.place);
    let link = if wait.is_zero() { start.now_or_never() } else { tokio::time::timeout(wait, start).await.ok() };
    Some(link?.ok()?.handshake())
}

/// Tells whether an agent should be refused `server/discover` by this server, if it is a legacy one. The agent then
/// falls back to `initialize`, after which it can be asked for its roots at any time.
pub fn prefers_legacy(request: &Request, target: &Target) -> bool {
    let declares_roots = at(request.client().capabilities, &["roots"]).is_some();
    request.agent.info.kind == PeerKind::Connect
        && target.settings.scope == Scope::Client
        && (declares_roots || has_agents_environment(target))
}

/// An agent that falls back may declare more than it did in `server/discover`, for which its instance was started.
pub fn restart_if_misinformed(hub: &Hub, agent: &Agent, target: &Target, hello: &Hello) {
    let Some(earlier) = agent.profile(|profile| profile.first_capabilities.clone()) else { return };
    let value = |raw: &str| serde_json::from_str::<Value>(raw).ok();
    let is_legacy = hub.supervisor.link(&target.key).is_some_and(|link| link.era() == Era::Legacy);
    if is_legacy && value(&earlier) != value(&hello.capabilities) {
        hub.supervisor.restart_unused(&target.key, "its agent has declared other capabilities");
    }
}

/// Tells whether the instance is on its way, so that its own list is worth a short wait. That list may depend on its
/// agent's capabilities or credentials.
pub fn is_starting(hub: &Hub, target: &Target) -> bool {
    target.settings.scope == Scope::Client && hub.supervisor.is_running_or_starting(&target.key)
}

/// Leaves an event for each private server that an agent with no name and no connection does not see.
pub fn report_left_out(hub: &Hub, agent: &Agent) {
    if agent.is_connected() || agent.info.name.is_some() {
        return;
    }
    for server in hub.targets.newly_left_out(hub.now()) {
        let message = "an agent on /mcp was not offered this server, which is private to each agent, since it has no \
                       session and no name; add ?agent=NAME to its URL, or have it run `mcpwarden connect`";
        hub.supervisor.record(Event::about(&InstanceKey::shared(server), EventKind::LeftOut, message));
    }
}
