//! Fetches a server's lists into its catalog. This is not use: it takes no permit and moves no breaker.

use std::time::Duration;

use futures_util::future::join_all;
use http::HeaderMap;
use sha2::{Digest, Sha256};

use super::Handle;
use crate::catalog::{List, Next, Pages};
use crate::clock;
use crate::config::Config;
use crate::snapshot::{Event, EventKind, InstanceKey, Moment, units};
use crate::upstream::{Link, LinkError, Request};
use crate::wire::era::translate::{self, Client};
use crate::wire::era::{ListKind, capabilities, code};
use crate::wire::object::Object;
use crate::wire::{Era, Field, Kind, Message};

/// However short a call's timeout is, a listing of many pages gets this long.
const MIN_LISTING_TIME: Duration = Duration::from_secs(30);
/// A larger list is prepared off the runtime's thread.
const INLINE_BYTES: usize = 128 << 10;
/// Events for one list's bad items. The last counts the rest.
const MAX_COMPLAINTS: usize = 8;

/// Why a list could not be fetched.
#[derive(Debug)]
pub enum Unlisted {
    /// The server's own error.
    Answered(Message),
    Malformed,
    Link(LinkError),
    TimedOut(Duration),
}

impl Handle {
    /// Remembers the handshake, and fetches each list that has not been fetched since.
    pub async fn refresh_catalog(&self, key: &InstanceKey, link: &Link) {
        self.catalogs().meet(key, link.id(), link.handshake(), clock::now());
        join_all(ListKind::ALL.map(|kind| self.refresh_list(key, link, kind, Moment::ZERO))).await;
    }

    /// Fetches a list unless it is fresh enough for one who asked at that moment. The old one stays if this fails.
    pub async fn refresh_list(
        &self,
        key: &InstanceKey,
        link: &Link,
        kind: ListKind,
        asked: Moment,
    ) -> Result<(), Unlisted> {
        let call_timeout = self.config().servers.get(key.server.as_str()).map(|server| server.call_timeout);
        let limit = call_timeout.unwrap_or_default().max(MIN_LISTING_TIME);
        let refresh = async {
            let _turn = self.catalogs().turn(key, kind).lock_owned().await;
            if self.catalogs().is_stale(key, kind, asked) {
                let (pages, end) = fetch(link, kind).await?;
                self.remember(key, link, pages, end).await;
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(limit, refresh).await.unwrap_or(Err(Unlisted::TimedOut(limit)));
        match outcome {
            Err(Unlisted::TimedOut(_)) => {
                self.complain(key, kind, &format!("it did not end within {}", units::duration(limit)));
            }
            // Not again for each agent that asks.
            Err(Unlisted::Malformed) if asked == Moment::ZERO => {
                self.complain(key, kind, &format!("its \"{}\" is no array", kind.member()));
            }
            _ => {}
        }
        outcome
    }

    async fn remember(&self, key: &InstanceKey, link: &Link, pages: Pages, end: Next) {
        let (server, is_large) = (key.server.clone(), pages.bytes() > INLINE_BYTES);
        let prepare = move || List::new(&server, pages.finish());
        let prepared = if is_large { tokio::task::spawn_blocking(prepare).await.ok() } else { Some(prepare()) };
        let Some((list, mut complaints)) = prepared else { return };
        if complaints.len() > MAX_COMPLAINTS {
            let more = complaints.drain(MAX_COMPLAINTS - 1..).count();
            complaints.push(format!("{more} more items are left out"));
        }
        if end == Next::Endless {
            complaints.push(format!("it does not end, so only its first {} items are kept", list.items().len()));
        }
        let (kind, is_first) = (list.kind, !self.catalogs().has_own_list(key, list.kind));
        if self.catalogs().put(key, link.id(), list) || is_first {
            complaints.iter().for_each(|complaint| self.complain(key, kind, complaint));
        }
    }

    fn complain(&self, key: &InstanceKey, kind: ListKind, complaint: &str) {
        self.record(Event::about(key, EventKind::ProtocolError, format!("{}: {complaint}", kind.method())));
    }
}

/// Short, so that it gives away little of any secret that is written in the settings.
pub(super) fn launch_digest(config: &Config, server: &str) -> Option<u32> {
    let digest = Sha256::digest(format!("{:?}", config.servers.get(server)?.launch));
    digest.first_chunk().copied().map(u32::from_le_bytes)
}

async fn fetch(link: &Link, kind: ListKind) -> Result<(Pages, Next), Unlisted> {
    let needs_headers = link.era() == Era::Modern && link.carries_headers();
    let mut pages = Pages::new(kind, link.era(), needs_headers, clock::now());
    // Some servers have tools and do not say so.
    if kind != ListKind::Tools && capabilities::declared(&link.handshake(), &[kind.capability()]).is_none() {
        return Ok((pages, Next::End));
    }
    let mut cursor = None;
    loop {
        let (id, method) = (link.next_id(), kind.method());
        let params = Object::new().with_some(Field::Cursor.key(), cursor.as_ref());
        let payload = translate::request(link.era(), id, method, params, Client::OURSELVES);
        let replies = link.call(Request { id, payload, method, headers: HeaderMap::new() });
        let reply = replies.reply().await.map_err(Unlisted::Link)?;
        match reply.kind() {
            Kind::Error if reply.integer(Field::Code) == Some(code::METHOD_NOT_FOUND) => return Ok((pages, Next::End)),
            // Some servers end with an empty cursor, and then refuse it.
            Kind::Error if cursor.as_deref() == Some(&br#""""#[..]) => return Ok((pages, Next::End)),
            Kind::Error => return Err(Unlisted::Answered(reply)),
            _ => match pages.add(reply.get(Field::Result).unwrap_or_default()) {
                Next::Page(next) => cursor = Some(next),
                Next::Malformed => return Err(Unlisted::Malformed),
                end => return Ok((pages, end)),
            },
        }
    }
}
