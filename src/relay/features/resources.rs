//! Finds the server that a resource belongs to. Resources keep their URIs, since tools' results refer to them.

use std::sync::Arc;

use futures_util::future::join_all;

use super::lists;
use crate::catalog::names;
use crate::relay::state::{Agent, Hub, RelayError, Request, Result, Route, Target};
use crate::wire::era::{self, ListKind};
use crate::wire::object::Object;

const RESOURCE_LISTS: [ListKind; 2] = [ListKind::Resources, ListKind::Templates];

/// The evidence that a URI belongs to a server, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Evidence {
    HasResources,
    SameScheme,
    /// The URI fits one of the server's templates, and a higher number is a closer fit.
    Template(usize),
    Listed,
}

/// The fleet's lists are refreshed first, unless a server is already known to have the resource.
pub async fn route(hub: &Hub, request: &Request, uri: &str) -> Result<Route> {
    if let Some(route) = best_route(hub, &request.agent, uri, Evidence::Template(0))? {
        return Ok(route);
    }
    refresh_lists(hub, &request.agent).await;
    guess_route(hub, &request.agent, uri)?.ok_or_else(|| {
        let example = names::qualified_uri("SERVER", "URI");
        let message = format!("No server is known to have this resource. Name one, as in {example}.");
        RelayError::new(era::resource_not_found(request.era), message).with_data(Object::new().with_text("uri", uri))
    })
}

pub async fn refresh_lists(hub: &Hub, agent: &Arc<Agent>) {
    join_all(RESOURCE_LISTS.map(|kind| lists::of_fleet(hub, agent, kind))).await;
}

/// Routes by the lists as they are, on any evidence at all.
pub fn guess_route(hub: &Hub, agent: &Arc<Agent>, uri: &str) -> Result<Option<Route>> {
    best_route(hub, agent, uri, Evidence::HasResources)
}

/// Takes the first server with the strongest evidence. Weak evidence counts only if no other server has as much.
fn best_route(hub: &Hub, agent: &Arc<Agent>, uri: &str, least: Evidence) -> Result<Option<Route>> {
    if let Some(target) = hub.targets.sole(agent)? {
        return Ok(Some(Route::to(target)));
    }
    if let Some((server, own_uri)) = names::split_qualified_uri(uri) {
        return Ok(Some(Route { subject: Some(own_uri.into()), ..Route::to(hub.targets.named(agent, server)?) }));
    }
    let with_evidence = |target| Some((evidence(hub, &target, uri)?, target));
    let mut candidates: Vec<_> = hub.targets.all(agent).into_iter().filter_map(with_evidence).collect();
    let Some(strongest) = candidates.iter().map(|(evidence, _)| *evidence).max() else { return Ok(None) };
    candidates.retain(|(evidence, _)| *evidence == strongest);
    let is_decided = strongest >= least && (candidates.len() == 1 || strongest > Evidence::SameScheme);
    Ok(is_decided.then(|| Route::to(candidates.swap_remove(0).1)))
}

fn evidence(hub: &Hub, target: &Target, uri: &str) -> Option<Evidence> {
    era::capabilities::declared(&*hub.catalogs().handshake(&target.key)?, &["resources"])?;
    let [resources, templates] = RESOURCE_LISTS.map(|kind| hub.catalogs().list(&target.key, kind));
    if resources.iter().chain(&templates).any(|list| list.get(uri).is_some()) {
        return Some(Evidence::Listed);
    }
    let fits = templates.iter().flat_map(|list| list.items()).filter_map(|item| names::template_fit(&item.key, uri));
    if let Some(closest) = fits.max() {
        return Some(Evidence::Template(closest));
    }
    let mut items = resources.iter().chain(&templates).flat_map(|list| list.items());
    let shares_scheme = items.any(|item| item.key.split(':').next() == uri.split(':').next());
    Some(if shares_scheme { Evidence::SameScheme } else { Evidence::HasResources })
}
