//! Fetches a server's lists into its catalog. This is not use: it takes no permit and moves no breaker.

use std::time::Duration;

use futures_util::future::join_all;
use http::HeaderMap;

use super::Handle;
use crate::catalog::{Changes, List, Next, Pages};
use crate::config::{Config, Scope};
use crate::model::{InstanceKey, Moment, units};
use crate::snapshot::{Event, EventKind};
use crate::sys::{blocking, clock};
use crate::upstream::{Link, LinkError, Replies, Request};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{ListKind, capabilities, code};
use crate::wire::object::Object;
use crate::wire::{Era, Field, Kind, Message};

/// However short a call's timeout is, a listing of many pages gets this long.
const MIN_LISTING_TIME: Duration = Duration::from_secs(30);
/// A server may ignore a request for a list that it has not declared, and is ready after this long all the same.
const GUESS_TIMEOUT: Duration = Duration::from_secs(1);
/// A larger list is prepared off the runtime's thread.
const INLINE_BYTES: usize = 128 << 10;
/// One list's bad items leave at most this many events, and the last of those counts the rest.
const MAX_PROBLEM_EVENTS: usize = 8;

/// Why a list could not be fetched.
#[derive(Debug)]
pub enum ListError {
    /// The server's own error.
    Answered(Message),
    Malformed,
    Link(LinkError),
    TimedOut(Duration),
}

/// Fetches the lists of one instance over one link.
pub struct ListFetcher<'a> {
    supervisor: &'a Handle,
    key: &'a InstanceKey,
    link: &'a Link,
}

impl<'a> ListFetcher<'a> {
    pub fn new(supervisor: &'a Handle, key: &'a InstanceKey, link: &'a Link) -> Self {
        Self { supervisor, key, link }
    }

    /// Remembers the handshake, and fetches each list that has not been fetched since.
    pub async fn refresh_all(&self) {
        self.supervisor.catalogs().meet(self.key, self.link.id(), self.link.handshake(), clock::now());
        join_all(ListKind::ALL.map(|kind| self.refresh(kind, Moment::ZERO))).await;
    }

    /// Fetches a list unless it is fresh enough for one who asked at that moment. The old one stays if this fails.
    pub async fn refresh(&self, kind: ListKind, asked: Moment) -> Result<(), ListError> {
        let catalogs = self.supervisor.catalogs();
        let call_timeout =
            self.supervisor.config().servers.get(self.key.server.as_str()).map(|server| server.call_timeout);
        let limit = call_timeout.unwrap_or_default().max(MIN_LISTING_TIME);
        let refresh = async {
            let _turn = catalogs.turn(self.key, kind).lock_owned().await;
            if catalogs.is_stale(self.key, kind, asked) {
                log::debug!("{}: {} is fetched, since what we have is stale", self.key, kind.method());
                let (pages, end) = self.fetch(kind).await?;
                self.remember(pages, end).await;
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(limit, refresh).await.unwrap_or(Err(ListError::TimedOut(limit)));
        match outcome {
            Err(ListError::TimedOut(_)) => {
                self.record_problem(kind, &format!("it did not end within {}", units::duration(limit)));
            }
            // This is recorded after a handshake, and not again for each agent that asks.
            Err(ListError::Malformed) if asked == Moment::ZERO => {
                self.record_problem(kind, &format!("its \"{}\" is no array", kind.member()));
            }
            _ => {}
        }
        outcome
    }

    /// A modern server hears of capabilities in each request, and a private one is to list what its agent can use.
    fn capabilities(&self) -> Option<String> {
        let is_private = self.supervisor.config().servers.get(self.key.server.as_str())?.scope == Scope::Client;
        let listener = self.supervisor.0.listener.get()?;
        is_private.then(|| listener.capabilities(self.key).to_string())
    }

    /// Some servers give a list and do not declare it. Nearly all have tools, so those are simply fetched. For any other
    /// list we only guess, and whatever goes wrong means that there is none.
    async fn fetch(&self, kind: ListKind) -> Result<(Pages, Next), ListError> {
        let catalogs = self.supervisor.catalogs();
        let client = self.capabilities();
        let is_declared = capabilities::declared(&self.link.handshake(), &[kind.capability()]).is_some();
        let was_given = catalogs.list(self.key, kind).is_some_and(|list| !list.items().is_empty());
        if kind == ListKind::Tools || is_declared || was_given {
            return fetch(self.link, kind, client.as_deref(), Link::call).await;
        }
        if catalogs.takes_guesses(&self.key.server) {
            match tokio::time::timeout(GUESS_TIMEOUT, fetch(self.link, kind, client.as_deref(), Link::guess)).await {
                Ok(Ok(listing)) => return Ok(listing),
                Ok(Err(ListError::Answered(_) | ListError::Malformed)) => {}
                Ok(Err(_)) | Err(_) => catalogs.stop_guessing(&self.key.server),
            }
        }
        Ok((no_pages(self.link, kind), Next::End))
    }

    async fn remember(&self, pages: Pages, end: Next) {
        let server = self.key.server.clone();
        let is_large = pages.bytes() > INLINE_BYTES;
        let old_tools = self.supervisor.catalogs().list(self.key, ListKind::Tools);
        let prepare = move || {
            let (list, problems) = List::new(server.as_str(), pages.finish());
            let changes = old_tools.filter(|old| old.kind == list.kind).and_then(|old| Changes::between(&old, &list));
            (list, problems, changes)
        };
        let (list, mut problems, changes) = if is_large { blocking::run(prepare).await } else { prepare() };
        if problems.len() > MAX_PROBLEM_EVENTS {
            let more = problems.drain(MAX_PROBLEM_EVENTS - 1..).count();
            problems.push(format!("{more} more items are left out"));
        }
        if end == Next::Endless {
            problems.push(format!("it does not end, so only its first {} items are kept", list.items().len()));
        }
        let kind = list.kind;
        let is_first = !self.supervisor.catalogs().has_own_list(self.key, kind);
        let has_changed = self.supervisor.catalogs().put(self.key, self.link.id(), list);
        if has_changed && let Some(changes) = changes {
            self.record_changes(&changes, is_first);
        }
        if has_changed || is_first {
            problems.iter().for_each(|problem| self.record_problem(kind, problem));
        }
    }

    /// The first list of a scoped instance has been compared with another instance's.
    fn record_changes(&self, changes: &Changes, is_first: bool) {
        if !(is_first && self.supervisor.catalogs().note_variant(self.key, changes)) {
            self.supervisor.record(Event::about(self.key, EventKind::ToolsChanged, changes.to_string()));
        }
    }

    fn record_problem(&self, kind: ListKind, problem: &str) {
        self.supervisor.record(Event::about(
            self.key,
            EventKind::ProtocolError,
            format!("{}: {problem}", kind.method()),
        ));
    }
}

pub(super) fn launch_digest(config: &Config, server: &str) -> Option<u32> {
    Some(config.servers.get(server)?.launch.digest())
}

/// Fetches the tools of a server that is not in the fleet.
pub(super) async fn fetch_tools(server: &str, link: &Link) -> Option<List> {
    let (pages, _) =
        tokio::time::timeout(MIN_LISTING_TIME, fetch(link, ListKind::Tools, None, Link::call)).await.ok()?.ok()?;
    let server = server.to_owned();
    Some(blocking::run(move || List::new(&server, pages.finish()).0).await)
}

fn no_pages(link: &Link, kind: ListKind) -> Pages {
    Pages::new(kind, link.era(), link.era() == Era::Modern && link.carries_headers(), clock::now())
}

async fn fetch(
    link: &Link,
    kind: ListKind,
    declared: Option<&str>,
    send: fn(&Link, Request) -> Replies,
) -> Result<(Pages, Next), ListError> {
    let client = declared.map_or(Client::OURSELVES, |raw| Client { capabilities: raw.as_bytes(), ..Client::OURSELVES });
    let mut pages = no_pages(link, kind);
    let mut cursor = None;
    loop {
        let (id, method) = (link.next_id(), kind.method());
        let params = Object::new().with_some(Field::Cursor.key(), cursor.as_ref());
        let payload = translate::request(link.era(), id, method, params, client);
        let replies = send(link, Request { id, payload, method, headers: HeaderMap::new() });
        let reply = replies.reply().await.map_err(ListError::Link)?;
        match reply.kind() {
            Kind::Error if reply.integer(Field::Code) == Some(code::METHOD_NOT_FOUND) => return Ok((pages, Next::End)),
            // Some servers end with an empty cursor, and then refuse it.
            Kind::Error if cursor.as_deref() == Some(&br#""""#[..]) => return Ok((pages, Next::End)),
            Kind::Error => return Err(ListError::Answered(reply)),
            _ => match pages.add(reply.get(Field::Result).unwrap_or_default()) {
                Next::Page(next) => cursor = Some(next),
                Next::Malformed => return Err(ListError::Malformed),
                end => return Ok((pages, end)),
            },
        }
    }
}
