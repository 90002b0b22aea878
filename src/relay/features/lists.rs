//! Serves lists from the catalog, always as one page.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::{private, questions};
use crate::catalog::{Item, List, names};
use crate::model::{AgentName, InstanceKey, Moment, Reason, Refusal, Text, units};
use crate::relay::state::{Agent, Answer, Clock, Hub, RelayError, Request, Result, Target};
use crate::supervisor::{Handle, ListError, ListFetcher};
use crate::upstream::LinkErrorKind;
use crate::wire::era::{ListKind, capabilities, translate};
use crate::wire::object::Object;
use crate::wire::{BUDGET, Era, Field, Handshake, Payload, json};

/// An agent waits this long for a list that its answer can do without.
const FETCH_WAIT: Duration = Duration::from_secs(3);

/// Each server contributes its list to an answer, if one is known.
type Source = (Target, Option<Arc<List>>);

pub async fn serve(hub: &Hub, request: &Request, kind: ListKind) -> Result<Answer> {
    if request.era == Era::Legacy {
        questions::agent_initialized(hub, &request.agent);
    }
    let answer = answer(hub, request, kind).await;
    request.agent.profile(|profile| profile.has_listed = true);
    // Each agent gets a copy of its own, so agents that do not read could otherwise take any amount of memory.
    if matches!(&answer, Ok(Answer::Reply(list, _)) if !BUDGET.can_keep(list.len())) {
        BUDGET.note_refusal();
        return Err(RelayError::internal("Other messages fill mcpwarden's memory for messages. Try again shortly."));
    }
    answer
}

async fn answer(hub: &Hub, request: &Request, kind: ListKind) -> Result<Answer> {
    if request.message.get(Field::Cursor).is_some_and(|cursor| !matches!(cursor, b"null" | b"\"\"")) {
        return Err(RelayError::invalid("Unknown cursor. The whole list comes as one page: ask without one."));
    }
    let Some(target) = hub.targets.sole(&request.agent)? else {
        return Ok(render(request, kind, &of_fleet(hub, &request.agent, kind).await, hub.now()));
    };
    let list = of_server(hub, &request.agent_name, &target, kind).await?;
    let handshake = hub.catalogs().handshake(&target.key);
    let declared = handshake.as_ref().and_then(|handshake| capabilities::declared(handshake, &[kind.capability()]));
    if declared.is_none() && list.items().is_empty() {
        return Err(request.method_not_found());
    }
    Ok(render(request, kind, &[(target, Some(list))], hub.now()))
}

/// Gives one server's list. If none is remembered, this waits for as long as the server takes.
pub async fn of_server(hub: &Hub, agent: &AgentName, target: &Target, kind: ListKind) -> Result<Arc<List>> {
    let supervisor = &hub.supervisor;
    if supervisor.catalogs().list(&target.key, kind).is_some() {
        refresh(hub, target, kind).await;
    } else {
        fetch(supervisor, hub.clock, target, kind, Some(agent)).await?;
    }
    let gone = || list_refusal(&target.key, Reason::Unavailable, "it was restarted meanwhile");
    supervisor.catalogs().list(&target.key, kind).ok_or_else(gone)
}

/// Gives the list of every server that the agent sees. A slow or failing server holds up none of the others.
pub async fn of_fleet(hub: &Hub, agent: &Arc<Agent>, kind: ListKind) -> Vec<Source> {
    private::report_left_out(hub, agent);
    let source = async |target: Target| {
        refresh(hub, &target, kind).await;
        target
    };
    let targets = join_all(hub.targets.all(agent).into_iter().map(source)).await;
    let with_list = |target: Target| {
        let list = hub.catalogs().list(&target.key, kind);
        (target, list)
    };
    targets.into_iter().map(with_list).collect()
}

/// Gives the lists that a server has, and did not declare. A server that has only just shaken hands is waited for.
pub async fn undeclared(hub: &Hub, target: &Target, handshake: &Handshake) -> Vec<ListKind> {
    let list = |kind| hub.catalogs().list(&target.key, kind);
    let mut kinds = ListKind::ALL.to_vec();
    kinds.retain(|kind| capabilities::declared(handshake, &[kind.capability()]).is_none());
    join_all(kinds.iter().filter(|&&kind| list(kind).is_none()).map(|&kind| refresh(hub, target, kind))).await;
    kinds.retain(|&kind| list(kind).is_some_and(|list| !list.items().is_empty()));
    kinds
}

/// Fetches a list that is missing, or stale on a running server. Once a fetch is late, nobody else waits for it.
async fn refresh(hub: &Hub, target: &Target, kind: ListKind) {
    let supervisor = &hub.supervisor;
    let key = &target.key;
    let is_known = supervisor.catalogs().list(key, kind).is_some();
    let lacks_own = || !supervisor.catalogs().has_own_list(key, kind) && private::is_starting(hub, target);
    let can_fetch = || supervisor.link(key).is_some() || lacks_own();
    if is_known && !(supervisor.catalogs().is_stale(key, kind, hub.now()) && can_fetch()) {
        return;
    }
    let instance = hub.instance(key);
    if instance.has_late_fetch(kind) {
        return;
    }
    let supervisor = supervisor.clone();
    let clock = hub.clock;
    let target = target.clone();
    // The fetch goes on in a task of its own, which drops `waiting` when it is done or late.
    let (waiting, done_or_late) = tokio::sync::oneshot::channel::<()>();
    tokio::spawn(async move {
        let mut fetching = std::pin::pin!(fetch(&supervisor, clock, &target, kind, None));
        if timeout(FETCH_WAIT, &mut fetching).await.is_err() {
            log::debug!("{} of {} is late, so agents are answered without it", kind.method(), target.key);
            let _late = instance.mark_fetch_late(kind);
            drop(waiting);
            let _ = fetching.await;
        }
    });
    let _ = done_or_late.await;
}

/// Fetches a list into the catalog, and starts its server for that. Only an agent that waits may have another
/// server evicted.
async fn fetch(
    supervisor: &Handle,
    clock: Clock,
    target: &Target,
    kind: ListKind,
    waiter: Option<&AgentName>,
) -> Result<()> {
    let key = &target.key;
    let asked = clock();
    let link = match (supervisor.link(key), waiter) {
        (Some(link), _) => link,
        (None, Some(agent)) => supervisor.start_for(agent, key, &target.place).await?,
        (None, None) => supervisor.ensure_running(key, &target.place).await?,
    };
    supervisor.catalogs().meet(key, link.id(), link.handshake(), clock());
    ListFetcher::new(supervisor, key, &link).refresh(kind, asked).await.map_err(|why| match why {
        ListError::Answered(reply) => {
            let theirs = Text::new(reply.text(Field::Message).unwrap_or_default());
            RelayError::internal(format!("Server {} refused {}: {theirs}", key.server, kind.method()))
        }
        ListError::Malformed => list_refusal(key, Reason::Unavailable, "its result holds no list"),
        ListError::Link(error) => list_refusal(key, reason_for(&error.fault), &error.detail),
        ListError::TimedOut(limit) => {
            list_refusal(key, Reason::Timeout, &format!("it took over {}", units::duration(limit)))
        }
    })
}

fn reason_for(kind: &LinkErrorKind) -> Reason {
    match kind {
        LinkErrorKind::NeedsAuth => Reason::NeedsAuth,
        LinkErrorKind::RateLimited(_) => Reason::RateLimited,
        LinkErrorKind::TooLarge => Reason::TooLarge,
        _ => Reason::Unavailable,
    }
}

fn list_refusal(key: &InstanceKey, reason: Reason, why: &str) -> RelayError {
    let sentence = format!("Server {} did not give its list: {why}. Try again later.", key.server);
    Refusal { last_error: Some(why.into()), ..Refusal::new(reason, key.server.clone(), sentence) }.into()
}

fn render(request: &Request, kind: ListKind, sources: &[Source], now: Moment) -> Answer {
    let lists = || sources.iter().filter_map(|(target, list)| Some((target, list.as_deref()?)));
    let mut items = Vec::with_capacity(lists().map(|(_, list)| list.bytes() + 32 * list.items().len()).sum());
    for (index, (target, list)) in lists().enumerate() {
        let may_collide = !kind.is_named() || names::is_contestable(target.key.server.as_str());
        let earlier_lists: Vec<_> = lists().take(if may_collide { index } else { 0 }).map(|(_, list)| list).collect();
        for item in list.items().iter().filter(|item| kind != ListKind::Tools || target.settings.allows_tool(&item.key))
        {
            write_item(request, target, list, item, &earlier_lists, &mut items);
        }
    }
    items.pop();
    // Members that we do not know pass through only on a server's own endpoint.
    let extra = match lists().next() {
        Some((_, list)) if !request.agent.sees_fleet() => Object::of(list.terms.extra.as_bytes()),
        _ => Object::new(),
    };
    let head = with_cache_terms(extra, request.era, sources, now);
    let mut head = translate::complete(head, request.era).with(kind.member(), "[]").finish();
    head.truncate(head.len() - "]}".len());
    let mut result = Payload::from(head);
    result.append(items.into());
    result.push(Bytes::from_static(b"]}"));
    request.answer_raw(result)
}

/// Writes an item and a comma. The item is renamed if one of `earlier_lists` has taken its name.
fn write_item(
    request: &Request,
    target: &Target,
    list: &List,
    item: &Item,
    earlier_lists: &[&List],
    out: &mut Vec<u8>,
) {
    let server = target.key.server.as_str();
    let mut write = |renamed: Option<&[&[u8]]>| list.write(item, request.era, renamed, out);
    match &item.alias {
        _ if !request.agent.sees_fleet() => write(None),
        Some(alias) if earlier_lists.iter().any(|earlier| earlier.aliased(alias).is_some()) => {
            write(Some(&[json::quote(&names::shortened(server, &item.key)).as_bytes()]));
        }
        Some(alias) => write(Some(&[b"\"", alias.as_bytes(), b"\""])),
        None if list.kind.is_named() => return,
        None if earlier_lists.iter().any(|earlier| earlier.get(&item.key).is_some()) => {
            write(Some(&[json::quote(&names::qualified_uri(server, &item.key)).as_bytes()]));
        }
        None => write(None),
    }
    out.push(b',');
}

/// A list is as fresh and as public as the least of its sources. A legacy server promises neither.
fn with_cache_terms<'a>(result: Object<'a>, agent: Era, sources: &[Source], now: Moment) -> Object<'a> {
    if agent == Era::Legacy {
        return result;
    }

    let left = |(_, list): &Source| list.as_ref().and_then(|list| Some(list.terms.fetched + list.terms.ttl? - now));
    let ttl = sources.iter().map(|source| left(source).unwrap_or_default()).min().unwrap_or_default();
    let is_public = |list: &Arc<List>| list.terms.era == Era::Modern && !list.terms.private;
    let are_public = sources.iter().all(|(target, list)| target.key.scope.is_none() && list.iter().all(is_public));
    let scope = if are_public { "public" } else { "private" };
    result.with(Field::TtlMs.key(), ttl.as_millis().to_string()).with_text(Field::CacheScope.key(), scope)
}
