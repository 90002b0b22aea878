//! Keeps what has been told of one server and what is still to be told, and damps the news of one that flaps.
//!
//! Damping delays ends, and hardly ever beginnings. A trouble that returns before its end was sent then needs no alert,
//! and the last word is never an end while a trouble remains.

use std::sync::Arc;
use std::time::Duration;

use super::alert::{Alert, Item};
use super::trouble::{self, Meaning, ends, is_repeat};
use crate::model::Moment;
use crate::snapshot::{Event, EventKind, Row};

/// A server's third end waits this long, and each further one twice as long as the one before.
const FIRST_DELAY: Duration = Duration::from_secs(30);
/// No news waits longer than this, and a server that is quiet for this long is no longer damped.
const LONGEST_DELAY: Duration = Duration::from_secs(600);
/// After this many alerts of different troubles, such as those of many instances, beginnings wait too.
const MANY_BEGINNINGS: u32 = 8;
/// A server has at most this many troubles that are open, as many that are told, and as many events that wait.
const MAX_TROUBLES: usize = 256;

#[derive(Default)]
pub struct News {
    open: Vec<OpenTrouble>,
    /// These troubles have been sent, and their ends have not.
    pub told: Vec<Arc<Event>>,
    pub was_end_sent_last: bool,
    unsent: Vec<Unsent>,
    /// A minor trouble began at this time, after an end had been sent.
    minor_since: Option<Moment>,
    withheld: u64,
    last_event_at: Moment,
    /// This counts the alerts that told of a trouble after an end, or of an eviction.
    relapses: u32,
    /// This counts the alerts that told of a trouble that was not told already.
    beginnings: u32,
}

struct OpenTrouble {
    event: Arc<Event>,
    /// The health monitor may not know of it, and would then never end it.
    may_be_unwatched: bool,
    was_missing_from_rows: bool,
}

struct Unsent {
    event: Arc<Event>,
    meaning: Meaning,
    due: Moment,
}

fn push_bounded<T>(items: &mut Vec<T>, item: T) {
    items.push(item);
    items.drain(..items.len().saturating_sub(MAX_TROUBLES));
}

impl News {
    /// Takes over the troubles that an earlier supervisor told of.
    pub fn inherit(told: Vec<Arc<Event>>, was_end_sent_last: bool) -> Self {
        let reopen = |event| OpenTrouble { event, may_be_unwatched: true, was_missing_from_rows: false };
        Self { open: told.iter().cloned().map(reopen).collect(), told, was_end_sent_last, ..Self::default() }
    }

    pub fn offer(&mut self, event: &Arc<Event>, meaning: Meaning, now: Moment) {
        if now - self.last_event_at >= LONGEST_DELAY {
            (self.relapses, self.beginnings) = (0, 0);
        }
        match meaning {
            Meaning::Major => self.begin_major(event, now),
            Meaning::Minor => self.begin_minor(event, now),
            Meaning::Mended => self.forget_minors(event),
            Meaning::End => self.end(event, now),
            Meaning::Notice => self.queue(event, meaning, now, self.delay()),
        }
    }

    pub fn due(&self) -> Option<Moment> {
        self.unsent.iter().map(|unsent| unsent.due).chain(self.minor_since).min()
    }

    /// Moves into `alert` all that waits, apart from the ends that are not due by `now`.
    pub fn tell(&mut self, now: Moment, alert: &mut Alert) {
        self.minor_since = None;
        let mut items = self.take_items(now);
        self.put_a_remaining_trouble_last(&mut items);
        let Some(last) = items.last_mut() else { return };
        last.withheld_before = std::mem::take(&mut self.withheld);
        let is_end_last = last.meaning() == Some(Meaning::End);
        self.count_towards_damping(&items);
        self.was_end_sent_last = is_end_last;
        for item in items {
            self.note_as_told(&item, alert);
            alert.items.push(item);
        }
    }

    /// Gives an end for each trouble that nothing else will end, once two looks in a row have not found it.
    pub fn overdue_ends(&mut self, rows: &[Arc<Row>]) -> Vec<Event> {
        let mut found = Vec::new();
        for open in self.open.iter_mut().filter(|open| open.may_be_unwatched) {
            let is_missing = !trouble::may_go_on(&open.event, rows);
            if is_missing && open.was_missing_from_rows && !found.iter().any(|end| ends(end, &open.event)) {
                found.push(trouble::end_of(&open.event));
            }
            open.was_missing_from_rows = is_missing;
        }
        found
    }

    pub fn is_settled(&self) -> bool {
        self.open.is_empty() && self.told.is_empty() && self.unsent.is_empty()
    }

    fn delay(&self) -> Duration {
        let level = self.relapses + (self.beginnings + 2).saturating_sub(MANY_BEGINNINGS);
        match level.checked_sub(2) {
            Some(doublings) => LONGEST_DELAY.min(FIRST_DELAY * (1 << doublings.min(8))),
            None => Duration::ZERO,
        }
    }

    fn is_told(&self, event: &Event) -> bool {
        self.told.iter().any(|told| is_repeat(told, event))
    }

    fn begin_major(&mut self, event: &Arc<Event>, now: Moment) {
        self.open(event);
        let wait = if self.was_end_sent_last {
            Duration::ZERO
        } else if self.is_told(event) {
            LONGEST_DELAY
        } else if self.beginnings >= MANY_BEGINNINGS {
            self.delay()
        } else {
            Duration::ZERO
        };
        self.queue(event, Meaning::Major, now, wait);
    }

    fn begin_minor(&mut self, event: &Arc<Event>, now: Moment) {
        self.open(event);
        if self.was_end_sent_last {
            self.minor_since.get_or_insert(now);
        }
    }

    fn open(&mut self, event: &Arc<Event>) {
        // The monitor does not watch a disabled server, nor an open breaker that a hold's end tells of with no instance.
        let may_be_unwatched = !matches!(event.kind, EventKind::AtRisk | EventKind::FleetFull);
        self.open.retain(|open| !is_repeat(&open.event, event));
        let open = OpenTrouble { event: event.clone(), may_be_unwatched, was_missing_from_rows: false };
        push_bounded(&mut self.open, open);
        if !self.delay().is_zero() {
            self.withheld += self.unsent.extract_if(.., |unsent| ends(&unsent.event, event)).count() as u64;
        }
    }

    fn forget_minors(&mut self, mended: &Event) {
        let is_minor = |event: &Event| Meaning::of(event) == Some(Meaning::Minor);
        self.open.retain(|open| !(is_minor(&open.event) && trouble::is_same_instance(&open.event, mended)));
    }

    /// The end of a major trouble is sent even if its beginning is not known, since an older release may have told it.
    fn end(&mut self, event: &Arc<Event>, now: Moment) {
        self.open.retain(|open| !ends(event, &open.event));
        if !trouble::is_end_of_minor(event) || self.told.iter().any(|told| ends(event, told)) {
            self.queue(event, Meaning::End, now, self.delay());
        }
    }

    /// An event takes the place of a like one that still waits, and waits no longer than that would have.
    fn queue(&mut self, event: &Arc<Event>, meaning: Meaning, now: Moment, wait: Duration) {
        log::debug!("event {} ({}) waits up to {wait:?} to go into an alert", event.seq, event.kind);
        self.last_event_at = now;
        let mut due = now + wait;
        for earlier in self.unsent.extract_if(.., |unsent| is_repeat(&unsent.event, event)) {
            due = due.min(earlier.due);
            self.withheld += 1;
        }
        self.withheld += u64::from(self.unsent.len() == MAX_TROUBLES);
        push_bounded(&mut self.unsent, Unsent { event: event.clone(), meaning, due });
    }

    fn take_items(&mut self, now: Moment) -> Vec<Item> {
        let is_ready = |unsent: &mut Unsent| unsent.meaning != Meaning::End || unsent.due <= now;
        let events: Vec<_> = self.unsent.extract_if(.., is_ready).map(|unsent| unsent.event).collect();
        let mut items = Vec::new();
        for (index, event) in events.iter().enumerate() {
            if self.is_told(event) && events[index..].iter().any(|later| ends(later, event)) {
                self.withheld += 1;
            } else {
                items.push(Item::new(event.clone()));
            }
        }
        items
    }

    fn put_a_remaining_trouble_last(&self, items: &mut Vec<Item>) {
        let is_end_last = items.last().map_or(self.was_end_sent_last, |last| last.meaning() == Some(Meaning::End));
        let worst = self.open.iter().max_by_key(|open| Meaning::of(&open.event) == Some(Meaning::Major));
        if is_end_last && let Some(OpenTrouble { event, .. }) = worst {
            items.retain(|item| !is_repeat(&item.event, event));
            items.push(Item { is_reminder: self.is_told(event), ..Item::new(event.clone()) });
        }
    }

    fn count_towards_damping(&mut self, items: &[Item]) {
        let has_beginning = items.iter().any(|item| item.is_trouble() && !self.is_told(&item.event));
        let has_notice = items.iter().any(|item| item.meaning() == Some(Meaning::Notice));
        self.beginnings += u32::from(has_beginning);
        self.relapses += u32::from(has_notice || has_beginning && self.was_end_sent_last);
    }

    fn note_as_told(&mut self, item: &Item, alert: &mut Alert) {
        alert.ended.extend(self.told.extract_if(.., |told| ends(&item.event, told)));
        if item.is_trouble() {
            alert.ended.retain(|ended| ended.server != item.event.server || !is_repeat(ended, &item.event));
            self.told.retain(|told| !is_repeat(told, &item.event));
            push_bounded(&mut self.told, item.event.clone());
        }
    }
}
