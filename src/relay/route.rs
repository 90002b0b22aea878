//! Finds the server that a call is for, and what its subject is called there.

use std::sync::Arc;

use futures_util::future::join_all;

use super::agent::Agent;
use super::intake::Request;
use super::outcome::Failure;
use super::scope::Target;
use super::{lists, tasks};
use crate::catalog::{Item, names};
use crate::model::Text;
use crate::wire::era::{self, ListKind, Method};
use crate::wire::object::{Object, text_at};
use crate::wire::{Field, json};

const RESOURCE_LISTS: [ListKind; 2] = [ListKind::Resources, ListKind::Templates];

pub struct Route {
    pub target: Target,
    /// The tool or prompt, if its server has listed it.
    pub item: Option<Arc<Item>>,
    /// The server's own name for the request's subject, where the agent knows another.
    pub subject: Option<Arc<str>>,
}

impl Route {
    pub fn to(target: Target) -> Self {
        Self { target, item: None, subject: None }
    }

    fn of_item((target, item): (Target, Arc<Item>)) -> Self {
        Self { target, subject: Some(item.key.clone()), item: Some(item) }
    }
}

/// The common cases, which need no waiting. `None` leaves it to `search`.
pub fn find(request: &Request) -> Result<Option<Route>, Failure> {
    let agent = &request.agent;
    let route = match (agent.sole_target(), request.method) {
        (_, method) if method.follows_task() => Some(tasks::route(request)?),
        (Some(target), Method::CallTool) => {
            let (target, name) = (target?, request.text(Field::Name)?);
            if !target.settings.allows_tool(&name) {
                return Err(unknown(ListKind::Tools, &name));
            }
            Some(Route { item: tool(agent, &target, &name), ..Route::to(target) })
        }
        (Some(target), _) => Some(Route::to(target?)),
        (None, Method::CallTool) => {
            let alias = request.text(Field::Name)?;
            let likely = names::likely_server(&alias).and_then(|server| agent.target(server).ok());
            likely.and_then(|target| aliased(agent, target, ListKind::Tools, &alias)).map(Route::of_item)
        }
        (None, _) => None,
    };
    Ok(route)
}

/// A reload may deny a tool while a call to it waits.
pub fn ensure_still_allowed(agent: &Arc<Agent>, route: &Route, name: &str) -> Result<(), Failure> {
    let settings = agent.target(route.target.key.server.as_str())?.settings;
    let is_allowed = settings.allows_tool(route.subject.as_deref().unwrap_or(name));
    if is_allowed { Ok(()) } else { Err(unknown(ListKind::Tools, name)) }
}

pub fn tool(agent: &Agent, target: &Target, name: &str) -> Option<Arc<Item>> {
    agent.hub.supervisor.catalogs().list(&target.key, ListKind::Tools)?.get(name).cloned()
}

/// Looks through the whole fleet.
pub async fn search(request: &Request) -> Result<Route, Failure> {
    let reference = |key| text_at(request.params(), &[Field::Ref.key(), key]);
    match request.method {
        Method::CallTool => named(request, ListKind::Tools, &request.text(Field::Name)?).await,
        Method::GetPrompt => named(request, ListKind::Prompts, &request.text(Field::Name)?).await,
        Method::ReadResource => resource(request, &request.text(Field::Uri)?).await,
        Method::Complete => match (reference("type").as_deref(), reference("name"), reference("uri")) {
            (Some("ref/prompt"), Some(name), _) => named(request, ListKind::Prompts, &name).await,
            (Some("ref/resource"), _, Some(uri)) => resource(request, &uri).await,
            _ => Err(Failure::invalid("The request needs a \"ref\" to a prompt or a resource.")),
        },
        _ => Err(Failure::no_method(request)),
    }
}

/// The `ref` of a completion, with the server's own name in it.
pub fn renamed_reference(request: &Request, subject: &str) -> Vec<u8> {
    let reference = Object::of(request.message.get(Field::Ref).unwrap_or_default());
    let is_prompt = reference.get("type").and_then(json::string).as_deref() == Some("ref/prompt");
    reference.with_text(if is_prompt { "name" } else { "uri" }, subject).finish()
}

fn aliased(agent: &Agent, target: Target, kind: ListKind, alias: &str) -> Option<(Target, Arc<Item>)> {
    let item = agent.hub.supervisor.catalogs().list(&target.key, kind)?.aliased(alias)?.clone();
    (kind != ListKind::Tools || target.settings.allows_tool(&item.key)).then_some((target, item))
}

async fn named(request: &Request, kind: ListKind, alias: &str) -> Result<Route, Failure> {
    let agent = &request.agent;
    let look = || agent.targets().into_iter().find_map(|target| aliased(agent, target, kind, alias));
    if let Some(found) = look() {
        return Ok(Route::of_item(found));
    }
    // An agent may call what it listed on another day, before this server has been seen.
    let config = agent.hub.supervisor.config();
    let mut failure = None;
    for (server, _) in config.servers.iter().filter(|(name, server)| server.enabled && names::could_belong(alias, name))
    {
        let listed = async { lists::current(agent, &agent.target(server)?, kind).await };
        failure = listed.await.err().or(failure);
    }
    look().map(Route::of_item).ok_or_else(|| failure.unwrap_or_else(|| unknown(kind, alias)))
}

/// Resources keep their URIs, since tools' results refer to them.
pub async fn resource(request: &Request, uri: &str) -> Result<Route, Failure> {
    let agent = &request.agent;
    if let Some(route) = known_resource(agent, uri, Claim::Template(0)) {
        return route;
    }
    join_all(RESOURCE_LISTS.map(|kind| lists::of_fleet(agent, kind))).await;
    guessed_resource(agent, uri).unwrap_or_else(|| {
        let example = names::qualified_uri("SERVER", "URI");
        let message = format!("No server is known to have this resource. Name one, as in {example}.");
        Err(Failure::new(era::resource_not_found(request.era), message).with_data(Object::new().with_text("uri", uri)))
    })
}

/// From the lists as they are.
pub fn guessed_resource(agent: &Arc<Agent>, uri: &str) -> Option<Result<Route, Failure>> {
    known_resource(agent, uri, Claim::HasResources)
}

/// The first of the surest claims. A mere guess counts only if no other server is as likely.
fn known_resource(agent: &Arc<Agent>, uri: &str, least: Claim) -> Option<Result<Route, Failure>> {
    if let Some(target) = agent.sole_target() {
        return Some(target.map(Route::to));
    }
    if let Some((server, own_uri)) = names::split_qualified_uri(uri) {
        return Some(agent.target(server).map(|target| Route { subject: Some(own_uri.into()), ..Route::to(target) }));
    }
    let claims = agent.targets().into_iter().filter_map(|target| Some((claim(agent, &target, uri)?, target)));
    let mut claims: Vec<_> = claims.collect();
    let surest = claims.iter().map(|(claim, _)| *claim).max().filter(|&surest| surest >= least)?;
    claims.retain(|(claim, _)| *claim == surest);
    (claims.len() == 1 || surest > Claim::SameScheme).then(|| Ok(Route::to(claims.swap_remove(0).1)))
}

/// How sure it is that a URI is a server's, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    HasResources,
    SameScheme,
    Template(usize),
    Listed,
}

fn claim(agent: &Agent, target: &Target, uri: &str) -> Option<Claim> {
    let catalogs = agent.hub.supervisor.catalogs();
    era::capabilities::declared(&*catalogs.handshake(&target.key)?, &["resources"])?;
    let [resources, templates] = RESOURCE_LISTS.map(|kind| catalogs.list(&target.key, kind));
    if resources.iter().chain(&templates).any(|list| list.get(uri).is_some()) {
        return Some(Claim::Listed);
    }
    let fits = templates.iter().flat_map(|list| list.items()).filter_map(|item| names::template_fit(&item.key, uri));
    let mut items = resources.iter().chain(&templates).flat_map(|list| list.items());
    let shares_scheme = items.any(|item| item.key.split(':').next() == uri.split(':').next());
    Some(fits.max().map_or(if shares_scheme { Claim::SameScheme } else { Claim::HasResources }, Claim::Template))
}

fn unknown(kind: ListKind, name: &str) -> Failure {
    let (noun, method) = (if kind == ListKind::Tools { "tool" } else { "prompt" }, kind.method());
    Failure::invalid(format!("Unknown {noun}: {}. {method} names those that there are.", Text::new(name)))
}
