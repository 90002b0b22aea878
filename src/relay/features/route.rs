//! Finds the instance that a call is for, and the name that its tool, prompt or task has there.

use std::sync::Arc;

use super::{lists, resources, tasks};
use crate::catalog::{Item, names};
use crate::model::Text;
use crate::relay::state::{Agent, Hub, RelayError, Request, Result, Route, Target};
use crate::wire::Field;
use crate::wire::era::{ListKind, Method};
use crate::wire::object::text_at;

/// Routes the common cases, which need no waiting. `None` leaves the request to [`search`].
pub fn find(hub: &Hub, request: &Request) -> Result<Option<Route>> {
    let agent = &request.agent;
    if request.method.follows_task() {
        let (target, id) = tasks::locate(hub, request)?;
        return Ok(Some(Route { subject: agent.sees_fleet().then_some(id), ..Route::to(target) }));
    }
    let route = match (hub.targets.sole(agent)?, request.method) {
        (Some(target), Method::CallTool) => {
            let name = request.required_text(Field::Name)?;
            if !target.settings.allows_tool(&name) {
                log::debug!("a call from {agent} is refused, since the config of {} denies its tool", target.key);
                return Err(unknown(ListKind::Tools, &name));
            }
            Some(Route { item: listed_tool(hub, &target, &name), ..Route::to(target) })
        }
        (Some(target), _) => Some(Route::to(target)),
        (None, Method::CallTool) => {
            let alias = request.required_text(Field::Name)?;
            let likely = names::likely_server(&alias).and_then(|server| hub.targets.named(agent, server).ok());
            likely.and_then(|target| by_alias(hub, target, ListKind::Tools, &alias))
        }
        (None, _) => None,
    };
    Ok(route)
}

/// Looks through the whole fleet, and fetches the lists that it needs for that.
pub async fn search(hub: &Hub, request: &Request) -> Result<Route> {
    let reference = |key| text_at(request.params(), &[Field::Ref.key(), key]);
    match request.method {
        Method::CallTool => search_alias(hub, request, ListKind::Tools, &request.required_text(Field::Name)?).await,
        Method::GetPrompt => search_alias(hub, request, ListKind::Prompts, &request.required_text(Field::Name)?).await,
        Method::ReadResource => resources::route(hub, request, &request.required_text(Field::Uri)?).await,
        Method::Complete => match (reference("type").as_deref(), reference("name"), reference("uri")) {
            (Some("ref/prompt"), Some(name), _) => search_alias(hub, request, ListKind::Prompts, &name).await,
            (Some("ref/resource"), _, Some(uri)) => resources::route(hub, request, &uri).await,
            _ => Err(RelayError::invalid("The request needs a \"ref\" to a prompt or a resource.")),
        },
        _ => Err(request.method_not_found()),
    }
}

/// A reload may deny a tool while a call to it waits for admission.
pub fn ensure_still_allowed(hub: &Hub, agent: &Arc<Agent>, route: &Route, name: &str) -> Result<()> {
    let settings = hub.targets.named(agent, route.target.key.server.as_str())?.settings;
    let is_allowed = settings.allows_tool(route.subject.as_deref().unwrap_or(name));
    if is_allowed { Ok(()) } else { Err(unknown(ListKind::Tools, name)) }
}

pub fn listed_tool(hub: &Hub, target: &Target, name: &str) -> Option<Arc<Item>> {
    hub.catalogs().list(&target.key, ListKind::Tools)?.get(name).cloned()
}

/// An alias is the name that a tool or prompt has on the fleet's endpoint.
fn by_alias(hub: &Hub, target: Target, kind: ListKind, alias: &str) -> Option<Route> {
    let item = hub.catalogs().list(&target.key, kind)?.aliased(alias)?.clone();
    let is_allowed = kind != ListKind::Tools || target.settings.allows_tool(&item.key);
    is_allowed.then(|| Route { target, subject: Some(item.key.clone()), item: Some(item) })
}

async fn search_alias(hub: &Hub, request: &Request, kind: ListKind, alias: &str) -> Result<Route> {
    let agent = &request.agent;
    let look = || hub.targets.all(agent).into_iter().find_map(|target| by_alias(hub, target, kind, alias));
    if let Some(route) = look() {
        return Ok(route);
    }
    // An agent may call what it listed on another day, before this supervisor has seen that server.
    let config = hub.supervisor.config();
    let mut last_error = None;
    for (server, settings) in &config.servers {
        if settings.enabled && names::could_belong(alias, server) {
            let listed =
                async { lists::of_server(hub, &request.agent_name, &hub.targets.named(agent, server)?, kind).await };
            last_error = listed.await.err().or(last_error);
        }
    }
    look().ok_or_else(|| last_error.unwrap_or_else(|| unknown(kind, alias)))
}

fn unknown(kind: ListKind, name: &str) -> RelayError {
    let noun = if kind == ListKind::Tools { "tool" } else { "prompt" };
    RelayError::invalid(format!("Unknown {noun}: {}. {} names those that there are.", Text::new(name), kind.method()))
}
