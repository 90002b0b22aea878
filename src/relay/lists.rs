//! Serves lists from the catalog, always as one page.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::agent::Agent;
use super::intake::Request;
use super::outcome::{Answer, Failure, Outcome};
use super::scope::Target;
use crate::catalog::{Item, List, names};
use crate::model::{InstanceKey, Reason, Refusal, Text, units};
use crate::supervisor::ListFetcher;
use crate::supervisor::{Handle, ListError, Room};
use crate::sys::clock;
use crate::upstream::Fault;
use crate::wire::era::{ListKind, capabilities, code, translate};
use crate::wire::object::Object;
use crate::wire::{Era, Field, Payload, json};

/// How long a list waits for a server that it can do without.
const PATIENCE: Duration = Duration::from_secs(3);

/// A server, and its list if one is known.
type Source = (Target, Option<Arc<List>>);

pub async fn serve(request: Arc<Request>, kind: ListKind) -> Outcome {
    let outcome = answer(&request, kind).await;
    request.agent.state.lock().facts.has_listed = true;
    outcome
}

async fn answer(request: &Request, kind: ListKind) -> Outcome {
    if request.message.get(Field::Cursor).is_some_and(|cursor| !matches!(cursor, b"null" | b"\"\"")) {
        return Err(Failure::invalid("Unknown cursor. The whole list comes as one page: ask without one."));
    }
    let Some(target) = request.agent.sole_target().transpose()? else {
        return Ok(render(request, kind, &of_fleet(&request.agent, kind).await));
    };
    let list = current(&request.agent, &target, kind).await?;
    let handshake = request.hub().supervisor.catalogs().handshake(&target.key);
    let declared = handshake.as_ref().and_then(|handshake| capabilities::declared(handshake, &[kind.capability()]));
    if declared.is_none() && list.items().is_empty() {
        return Err(Failure::no_method(request));
    }
    Ok(render(request, kind, &[(target, Some(list))]))
}

/// One server's list. If none is remembered, this waits for as long as the server takes.
pub async fn current(agent: &Agent, target: &Target, kind: ListKind) -> Result<Arc<List>, Failure> {
    let supervisor = &agent.hub.supervisor;
    if supervisor.catalogs().list(&target.key, kind).is_some() {
        freshen(agent, target, kind).await;
    } else {
        learn(supervisor, target, kind, Room::Any).await?;
    }
    let gone = || unlisted(&target.key, Reason::Unavailable, "it was restarted meanwhile");
    supervisor.catalogs().list(&target.key, kind).ok_or_else(gone)
}

pub async fn of_fleet(agent: &Arc<Agent>, kind: ListKind) -> Vec<Source> {
    let source = async |target: Target| {
        freshen(agent, &target, kind).await;
        target
    };
    let targets = join_all(agent.targets().into_iter().map(source)).await;
    let with_list = |target: Target| {
        let list = agent.hub.supervisor.catalogs().list(&target.key, kind);
        (target, list)
    };
    targets.into_iter().map(with_list).collect()
}

/// Fetches a list that is missing, or stale on a running server. Once a fetch is late, nobody else waits for it.
async fn freshen(agent: &Agent, target: &Target, kind: ListKind) {
    let (supervisor, key) = (&agent.hub.supervisor, &target.key);
    let is_known = supervisor.catalogs().list(key, kind).is_some();
    if is_known && !(supervisor.catalogs().is_stale(key, kind, clock::now()) && supervisor.link(key).is_some()) {
        return;
    }
    let instance = agent.hub.instances.get(key);
    if instance.is_late(kind) {
        return;
    }
    let (supervisor, target) = (supervisor.clone(), target.clone());
    let (patience, lost) = tokio::sync::oneshot::channel::<()>();
    tokio::spawn(async move {
        let mut learning = std::pin::pin!(learn(&supervisor, &target, kind, Room::Free));
        if timeout(PATIENCE, &mut learning).await.is_err() {
            let _late = instance.mark_late(kind);
            drop(patience);
            let _ = learning.await;
        }
    });
    let _ = lost.await;
}

async fn learn(supervisor: &Handle, target: &Target, kind: ListKind, room: Room) -> Result<(), Failure> {
    let (key, asked) = (&target.key, clock::now());
    let link = match supervisor.link(key) {
        Some(link) => link,
        None => supervisor.ensure_running(key, &target.place, room).await?,
    };
    supervisor.catalogs().meet(key, link.id(), link.handshake(), clock::now());
    ListFetcher::new(supervisor, key, &link).refresh(kind, asked).await.map_err(|why| match why {
        ListError::Answered(reply) => {
            let theirs = Text::new(reply.text(Field::Message).unwrap_or_default());
            Failure::new(code::INTERNAL_ERROR, format!("Server {} refused {}: {theirs}", key.server, kind.method()))
        }
        ListError::Malformed => unlisted(key, Reason::Unavailable, "its result holds no list"),
        ListError::Link(error) => unlisted(key, reason_for(&error.fault), &error.detail),
        ListError::TimedOut(limit) => {
            unlisted(key, Reason::Timeout, &format!("it took over {}", units::duration(limit)))
        }
    })
}

fn reason_for(fault: &Fault) -> Reason {
    match fault {
        Fault::NeedsAuth => Reason::NeedsAuth,
        Fault::RateLimited(_) => Reason::RateLimited,
        Fault::TooLarge => Reason::TooLarge,
        _ => Reason::Unavailable,
    }
}

fn unlisted(key: &InstanceKey, reason: Reason, why: &str) -> Failure {
    let sentence = format!("Server {} did not give its list: {why}. Try again later.", key.server);
    Refusal { last_error: Some(why.into()), ..Refusal::new(reason, key.server.clone(), sentence) }.into()
}

fn render(request: &Request, kind: ListKind, sources: &[Source]) -> Answer {
    let lists = || sources.iter().filter_map(|(target, list)| Some((target, list.as_deref()?)));
    let mut items = Vec::with_capacity(lists().map(|(_, list)| list.bytes() + 32 * list.items().len()).sum());
    for (index, (target, list)) in lists().enumerate() {
        let has_rivals = !kind.is_named() || names::is_contestable(target.key.server.as_str());
        let rivals: Vec<_> = lists().take(if has_rivals { index } else { 0 }).map(|(_, list)| list).collect();
        for item in list.items().iter().filter(|item| kind != ListKind::Tools || target.settings.allows_tool(&item.key))
        {
            write_item(request, target, list, item, &rivals, &mut items);
        }
    }
    items.pop();
    let extra = lists().next().filter(|_| !request.agent.sees_fleet()).map(|(_, list)| list.terms.extra.as_bytes());
    let head = with_terms(Object::of(extra.unwrap_or_default()), request.era, sources);
    let mut head = translate::complete(head, request.era).with(kind.member(), "[]").finish();
    head.truncate(head.len() - "]}".len());
    let mut result = Payload::from(head);
    result.push(items.into());
    result.push(Bytes::from_static(b"]}"));
    Answer::raw(request, result)
}

/// Writes an item and a comma. `rivals` are the earlier lists that may have taken its name.
fn write_item(request: &Request, target: &Target, list: &List, item: &Item, rivals: &[&List], out: &mut Vec<u8>) {
    let server = &target.key.server;
    let mut write = |renamed: Option<&[&[u8]]>| list.write(item, request.era, renamed, out);
    match &item.alias {
        _ if !request.agent.sees_fleet() => write(None),
        Some(alias) if rivals.iter().any(|rival| rival.aliased(alias).is_some()) => {
            write(Some(&[json::quote(&names::shortened(server.as_str(), &item.key)).as_bytes()]));
        }
        Some(alias) => write(Some(&[b"\"", alias.as_bytes(), b"\""])),
        None if list.kind.is_named() => return,
        None if rivals.iter().any(|rival| rival.get(&item.key).is_some()) => {
            write(Some(&[json::quote(&names::qualified_uri(server.as_str(), &item.key)).as_bytes()]));
        }
        None => write(None),
    }
    out.push(b',');
}

/// A list is as fresh and as public as the least of its sources. A legacy server promises neither.
fn with_terms<'a>(result: Object<'a>, agent: Era, sources: &[Source]) -> Object<'a> {
    if agent == Era::Legacy {
        return result;
    }
    let now = clock::now();
    let left = |(_, list): &Source| list.as_ref().and_then(|list| Some(list.terms.fetched + list.terms.ttl? - now));
    let ttl = sources.iter().map(|source| left(source).unwrap_or_default()).min().unwrap_or_default();
    let is_public = |list: &Arc<List>| list.terms.era == Era::Modern && !list.terms.private;
    let are_public = sources.iter().all(|(target, list)| target.key.scope.is_none() && list.iter().all(is_public));
    let scope = if are_public { "public" } else { "private" };
    result.with(Field::TtlMs.key(), ttl.as_millis().to_string()).with_text(Field::CacheScope.key(), scope)
}
