//! Probes of a silent server, and what follows a miss.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::instance::{Instance, Phase};
use super::lifecycle::Departure;
use super::{Context, Order, Trouble, TroubleKind};
use crate::model::{Cause, Moment, units};
use crate::snapshot::{EventKind, Step};

const TREND_LENGTH: usize = 16;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Keepalive {
    pub last_heard: Moment,
    pub last_probed: Moment,
    #[serde(skip)]
    pub probe: Option<Probe>,
    pub misses: u32,
    pub last_ok: Option<(Moment, Duration)>,
    pub trend: VecDeque<Option<Duration>>,
    /// The server refuses our credential.
    pub denied: Option<Denied>,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub number: u64,
    pub timed_from: Moment,
    /// Something else has answered meanwhile.
    pub excused: bool,
}

/// A probe that succeeds says nothing of a scope that only some tool needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Denied {
    Everything,
    Calls,
}

impl Keepalive {
    fn chart(&mut self, round_trip: Option<Duration>) {
        if self.trend.len() == TREND_LENGTH {
            self.trend.pop_front();
        }
        self.trend.push_back(round_trip);
    }
}

impl Instance {
    pub fn keepalive_deadline(&self) -> Option<(Moment, Step)> {
        let rules = &self.settings.keepalive;
        let quiet_since = self.keepalive.last_heard.max(self.keepalive.last_probed);
        let due = (quiet_since + rules.interval).max(self.rate_limited_until.unwrap_or_default());
        let deadline =
            self.keepalive.probe.map_or((due, Step::Probe), |probe| (probe.timed_from + rules.timeout, Step::Miss));
        (self.phase == Phase::Ready).then_some(deadline)
    }

    /// Any reply proves life: it clears the misses, and calls off what they set in motion.
    pub fn heard(&mut self, at: Moment) {
        self.keepalive.last_heard = self.keepalive.last_heard.max(at);
        self.keepalive.misses = 0;
        if let Some(probe) = &mut self.keepalive.probe {
            probe.excused |= at >= self.keepalive.last_probed;
        }
        if matches!(self.departure, Some(Departure::Unresponsive)) {
            self.departure = None;
        }
    }

    /// A reply that no call or probe waited for any longer.
    pub fn note_reply(&mut self, at: Option<Moment>) {
        if let Some(at) = at.filter(|&at| at > self.keepalive.last_heard) {
            self.heard(at);
        }
    }

    /// Time in which we were not running is not held against the server.
    pub fn restart_probe_clock(&mut self, now: Moment) {
        if let Some(probe) = &mut self.keepalive.probe {
            probe.timed_from = now;
        }
    }

    pub fn send_probe(&mut self, cx: &mut Context) {
        let number = cx.next_number();
        self.keepalive.probe = Some(Probe { number, timed_from: cx.now, excused: false });
        self.keepalive.last_probed = cx.now;
        self.order(cx, Order::Probe(number));
    }

    pub fn probed(&mut self, cx: &mut Context, number: u64, trouble: Option<Trouble>) {
        if self.keepalive.probe.take_if(|probe| probe.number == number).is_none() {
            return;
        }
        let Some(trouble) = trouble else { return self.probe_answered(cx, cx.now - self.keepalive.last_probed) };
        self.note_trouble(cx, &trouble, true);
        match trouble.kind {
            TroubleKind::NeedsAuth | TroubleKind::RateLimited(_) | TroubleKind::TooLarge | TroubleKind::Rejected => {
                self.heard(cx.now);
                self.finish_probes(cx, &Err(trouble.detail));
            }
            _ => self.miss(cx, trouble.detail),
        }
    }

    fn probe_answered(&mut self, cx: &mut Context, round_trip: Duration) {
        self.heard(cx.now);
        self.keepalive.last_ok = Some((cx.now, round_trip));
        self.keepalive.chart(Some(round_trip));
        self.keepalive.denied.take_if(|denied| *denied == Denied::Everything);
        self.note_reached(cx);
        self.finish_probes(cx, &Ok(format!("answered in {}", units::duration(round_trip)).into()));
    }

    pub fn probe_timed_out(&mut self, cx: &mut Context) {
        let Some(probe) = self.keepalive.probe.take() else { return };
        let detail =
            Cause::from(format!("no answer to a probe in {}", units::duration(self.settings.keepalive.timeout)));
        if probe.excused { self.finish_probes(cx, &Err(detail)) } else { self.miss(cx, detail) }
    }

    fn miss(&mut self, cx: &mut Context, detail: Cause) {
        self.keepalive.misses += 1;
        self.keepalive.chart(None);
        let (misses, allowed) = (self.keepalive.misses, self.settings.keepalive.misses);
        if misses <= allowed {
            self.log(
                cx,
                EventKind::KeepaliveMissed,
                detail.reworded(|detail| format!("{detail}; miss {misses} of {allowed}")),
            );
        }
        self.history.last_error = Some(detail.clone());
        self.finish_probes(cx, &Err(detail));
        if self.over_network() {
            self.order(cx, Order::ReplaceIdleConnections);
        }
        if misses >= allowed {
            self.depart(Departure::Unresponsive);
        }
    }

    pub fn note_denied(&mut self, cx: &mut Context, detail: &Cause, everything: bool) {
        if self.keepalive.denied.is_none() {
            self.log(cx, EventKind::NeedsAuth, detail.clone());
        }
        if everything || self.keepalive.denied.is_none() {
            self.keepalive.denied = Some(if everything { Denied::Everything } else { Denied::Calls });
        }
    }
}
