//! Holds the supervisors that the console shows. A console on one supervisor has one host, which has no name.
//!
//! Each host has a clock of its own, so a [`Moment`] means something only beside the `now` of the host that sent it.
//! Whatever comes from a host or goes to one therefore travels as an [`On`].

use std::ops::{Deref, Index, IndexMut};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use crate::model::{Moment, Text};
use crate::snapshot::Snapshot;

/// A snapshot that is a little late must not turn the countdowns back.
const CLOCK_JITTER: Duration = Duration::from_secs(1);
/// A smaller difference between two wall clocks cannot be told from a slow link.
const MIN_SKEW: TimeDelta = TimeDelta::seconds(2);

/// A host's place in the order of names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostId(pub usize);

/// A row, an event, a command or anything else that belongs to one host.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct On<T> {
    pub host: HostId,
    pub item: T,
}

impl HostId {
    pub fn with<T>(self, item: T) -> On<T> {
        On { host: self, item }
    }
}

/// Puts one host's new answer in place of its last, in a list that spans the hosts.
pub fn replace_hosts_part<T>(list: &mut Vec<On<T>>, host: HostId, items: Vec<T>) {
    list.retain(|item| item.host != host);
    list.extend(items.into_iter().map(|item| host.with(item)));
}

impl<T> Deref for On<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

#[derive(Default)]
pub struct Host {
    pub id: HostId,
    pub name: Option<Text>,
    /// This is what is on screen, which may be of the past. Its `attachment` is always that of the present.
    pub snapshot: Snapshot,
    /// The latest snapshot is set aside here while the past is shown.
    present: Option<Snapshot>,
    /// Its frame of the time that is shown has not come yet.
    pub is_awaited: bool,
    /// This says why it has no frame of the time that is shown.
    pub no_record: Option<String>,
    /// This is the supervisor's clock, carried forward from the snapshot. It stands still while the link is down.
    pub now: Moment,
    /// The time since it was last heard from.
    pub age: Duration,
    /// How far its wall clock is ahead of ours. It is measured only for a named host.
    pub skew: TimeDelta,
    /// What it answered to the last action.
    pub last_action: Option<Result<String, String>>,
    /// When it was last heard from, as time since the console opened.
    heard: Duration,
}

impl Host {
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.snapshot.supervisor.host)
    }

    /// This is also true while the first connection is being made.
    pub fn is_lost(&self) -> bool {
        self.snapshot.attachment.lost.is_some()
    }

    pub fn is_connecting(&self) -> bool {
        self.snapshot.attachment.is_first_attempt
    }

    pub fn has_failed(&self) -> bool {
        self.is_lost() && !self.is_connecting()
    }

    pub fn was_reached(&self) -> bool {
        self.snapshot.wall != DateTime::<Utc>::default()
    }

    /// Converts a time on its wall clock to ours, so that what happened on several hosts can be put in order.
    pub fn our_time(&self, at: DateTime<Utc>) -> DateTime<Utc> {
        at.checked_sub_signed(self.skew).unwrap_or(at)
    }

    pub fn its_time(&self, ours: DateTime<Utc>) -> DateTime<Utc> {
        ours.checked_add_signed(self.skew).unwrap_or(ours)
    }

    /// Gives its latest snapshot, whatever time is shown.
    pub fn present(&self) -> &Snapshot {
        self.present.as_ref().unwrap_or(&self.snapshot)
    }

    pub fn show_past(&mut self, snapshot: Snapshot) {
        self.now = snapshot.now;
        self.snapshot = Snapshot { attachment: self.present().attachment.clone(), ..snapshot };
        self.is_awaited = false;
        self.no_record = None;
    }

    /// Takes its rows off the screen. With no reason given, its frame is still awaited.
    pub fn show_nothing(&mut self, why: Option<String>) {
        let Snapshot { supervisor, wall, .. } = self.present();
        self.show_past(Snapshot { supervisor: supervisor.clone(), wall: *wall, ..Snapshot::default() });
        self.is_awaited = why.is_none();
        self.no_record = why;
    }

    /// Whether its rows are not those of the time that is shown.
    pub fn is_stale(&self) -> bool {
        self.is_awaited || (self.is_lost() && self.name.is_some())
    }

    fn tick(&mut self, elapsed: Duration) {
        self.age = elapsed.saturating_sub(self.heard);
        if self.present.is_some() {
            return;
        }
        let estimate = self.snapshot.now + if self.is_lost() { Duration::ZERO } else { self.age };
        if estimate > self.now || self.now - estimate > CLOCK_JITTER {
            self.now = estimate;
        }
    }

    fn measure_skew(&mut self, our_wall: DateTime<Utc>) {
        let measured = self.present().wall - our_wall;
        if measured.abs() < MIN_SKEW {
            self.skew = TimeDelta::zero();
        } else if (measured - self.skew).abs() >= MIN_SKEW {
            self.skew = measured;
        }
    }
}

/// There is always at least one host.
pub struct Hosts {
    list: Vec<Host>,
    /// The time since the console opened.
    pub elapsed: Duration,
    /// This is the time that is shown, on our clock, unless that is the present.
    pub past: Option<DateTime<Utc>>,
    /// This is false for a recording, whose latest time never moves.
    pub has_clock: bool,
    our_wall: DateTime<Utc>,
}

impl Default for Hosts {
    fn default() -> Self {
        Self::new([])
    }
}

impl Hosts {
    pub fn new(names: impl IntoIterator<Item = Option<Text>>) -> Self {
        let host = |(index, name)| Host { id: HostId(index), name, ..Host::default() };
        let mut list: Vec<_> = names.into_iter().enumerate().map(host).collect();
        list.resize_with(list.len().max(1), Host::default);
        Self { list, elapsed: Duration::ZERO, past: None, has_clock: true, our_wall: DateTime::default() }
    }

    /// Whether the console was opened with `--hosts`, and so says which host each thing is on.
    pub fn are_named(&self) -> bool {
        self.first().name.is_some()
    }

    pub fn first(&self) -> &Host {
        &self[HostId(0)]
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Host> {
        self.list.iter()
    }

    pub fn live(&self) -> impl Iterator<Item = &Host> {
        self.iter().filter(|host| !host.is_lost())
    }

    pub fn count(&self) -> usize {
        self.list.len()
    }

    pub fn are_all_lost(&self) -> bool {
        self.live().next().is_none()
    }

    /// Gives the time that is shown.
    pub fn wall(&self) -> DateTime<Utc> {
        self.past.unwrap_or_else(|| self.present_wall())
    }

    /// The clock is ours if the hosts are named, and otherwise the one supervisor's.
    pub fn present_wall(&self) -> DateTime<Utc> {
        if self.are_named() {
            return self.our_wall;
        }
        let host = self.first();
        let since = match &host.present {
            None => host.now - host.snapshot.now,
            Some(_) if self.has_clock && !host.is_lost() => host.age,
            Some(_) => Duration::ZERO,
        };
        let wall = host.present().wall;
        wall.checked_add_signed(TimeDelta::from_std(since).unwrap_or_default()).unwrap_or(wall)
    }

    /// Each host's rows stay until its frame of that time comes, so that the selection keeps its place.
    pub fn rewind_to(&mut self, at: DateTime<Utc>) {
        self.past = Some(at);
        for host in &mut self.list {
            host.present.get_or_insert_with(|| host.snapshot.clone());
            host.is_awaited = true;
            if host.is_lost() {
                host.show_nothing(None);
            }
        }
    }

    pub fn return_to_live(&mut self) {
        self.past = None;
        for host in &mut self.list {
            if let Some(present) = host.present.take() {
                host.show_past(present);
                host.tick(self.elapsed);
            }
        }
    }

    pub fn tick(&mut self, elapsed: Duration, our_wall: DateTime<Utc>) {
        self.elapsed = elapsed;
        self.our_wall = our_wall;
        self.list.iter_mut().for_each(|host| host.tick(elapsed));
    }

    /// Returns whether the link has just come back or leads to another supervisor, which numbers its calls and its
    /// log lines afresh.
    pub fn update(&mut self, id: HostId, snapshot: Snapshot) -> bool {
        let (elapsed, our_wall) = (self.elapsed, self.our_wall);
        let host = &mut self[id];
        let is_back = host.is_lost() && snapshot.attachment.lost.is_none();
        let is_replaced = snapshot.supervisor != host.present().supervisor;
        let is_news = snapshot.now != host.present().now;
        if let Some(present) = &mut host.present {
            host.snapshot.attachment = snapshot.attachment.clone();
            *present = snapshot;
            host.is_awaited |= is_back || is_replaced;
        } else {
            host.snapshot = snapshot;
        }
        if host.is_awaited && host.is_lost() {
            host.show_nothing(None);
        }
        if is_news {
            host.heard = elapsed;
        }
        if is_news && host.name.is_some() {
            host.measure_skew(our_wall);
        }
        host.tick(elapsed);
        is_back || is_replaced
    }

    /// Lists the names of some hosts, each once and in order.
    pub fn names(&self, ids: impl IntoIterator<Item = HostId>) -> Vec<&str> {
        let ids: std::collections::BTreeSet<_> = ids.into_iter().collect();
        ids.into_iter().map(|id| self[id].label()).collect()
    }
}

impl Index<HostId> for Hosts {
    type Output = Host;

    fn index(&self, id: HostId) -> &Host {
        &self.list[id.0]
    }
}

impl IndexMut<HostId> for Hosts {
    fn index_mut(&mut self, id: HostId) -> &mut Host {
        &mut self.list[id.0]
    }
}
