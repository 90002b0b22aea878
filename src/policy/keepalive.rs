//! Probes a server that has been silent, and acts when it misses too many probes.

use std::collections::VecDeque;
use std::time::Duration;

use super::instance::{Instance, Phase};
use super::lifecycle::PendingStop;
use super::{Context, HangReport, InstanceError, InstanceErrorKind, Order};
use crate::model::{Cause, Moment, units};
use crate::snapshot::{EventKind, Step};

const TREND_LENGTH: usize = 16;

#[derive(Debug, Default)]
pub struct Keepalive {
    pub last_heard: Moment,
    pub last_probed: Moment,
    /// This is the probe that awaits its answer.
    pub probe: Option<Probe>,
    pub misses: u32,
    /// This holds when a probe was last answered, and its round trip.
    pub last_ok: Option<(Moment, Duration)>,
    /// These are the round trips of the latest probes, oldest first, with `None` for a miss.
    pub trend: VecDeque<Option<Duration>>,
    /// This is set while the server refuses our credential.
    pub denied: Option<Denied>,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub number: u64,
    pub timed_from: Moment,
    /// Another reply has come meanwhile, so a timeout of this probe is no miss.
    pub other_reply_seen: bool,
}

/// What the server refuses our credential for. A probe that succeeds clears only `Everything`, since a tool may need an
/// OAuth scope that a probe does not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denied {
    Everything,
    Calls,
}

impl Keepalive {
    fn add_to_trend(&mut self, round_trip: Option<Duration>) {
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

    /// Notes a reply of any kind. That clears the misses, and calls off a stop that they caused.
    pub fn note_alive(&mut self, at: Moment) {
        self.keepalive.last_heard = self.keepalive.last_heard.max(at);
        self.keepalive.misses = 0;
        if let Some(probe) = &mut self.keepalive.probe {
            probe.other_reply_seen |= at >= self.keepalive.last_probed;
        }
        if matches!(self.pending_stop, Some(PendingStop::Unresponsive)) {
            self.pending_stop = None;
        }
    }

    /// Notes the link's latest reply, which may be one that no call or probe waited for any longer.
    pub fn note_reply(&mut self, at: Option<Moment>) {
        if let Some(at) = at.filter(|&at| at > self.keepalive.last_heard) {
            self.note_alive(at);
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
        self.keepalive.probe = Some(Probe { number, timed_from: cx.now, other_reply_seen: false });
        self.keepalive.last_probed = cx.now;
        self.order(cx, Order::Probe(number));
    }

    pub fn probed(&mut self, cx: &mut Context, number: u64, error: Option<InstanceError>) {
        if self.keepalive.probe.take_if(|probe| probe.number == number).is_none() {
            return;
        }
        let Some(error) = error else { return self.probe_answered(cx, cx.now - self.keepalive.last_probed) };
        self.note_error(cx, &error, true);
        match error.kind {
            // A server that refuses a probe is alive, so this is no miss.
            InstanceErrorKind::NeedsAuth
            | InstanceErrorKind::RateLimited(_)
            | InstanceErrorKind::IssuerDown
            | InstanceErrorKind::TooLarge
            | InstanceErrorKind::Rejected => {
                self.note_alive(cx.now);
                self.finish_probes(cx, &Err(error.detail));
            }
            _ => self.miss(cx, error.detail),
        }
    }

    fn probe_answered(&mut self, cx: &mut Context, round_trip: Duration) {
        self.note_alive(cx.now);
        self.keepalive.last_ok = Some((cx.now, round_trip));
        self.keepalive.add_to_trend(Some(round_trip));
        self.keepalive.denied.take_if(|denied| *denied == Denied::Everything);
        self.note_reached(cx);
        self.finish_probes(cx, &Ok(format!("answered in {}", units::duration(round_trip)).into()));
    }

    pub fn probe_timed_out(&mut self, cx: &mut Context) {
        let Some(probe) = self.keepalive.probe.take() else { return };
        let detail =
            Cause::from(format!("no answer to a probe in {}", units::duration(self.settings.keepalive.timeout)));
        if probe.other_reply_seen { self.finish_probes(cx, &Err(detail)) } else { self.miss(cx, detail) }
    }

    fn miss(&mut self, cx: &mut Context, detail: Cause) {
        let last_heard = self.keepalive.last_heard;
        self.report_hang(cx, HangReport { tool: None, since: last_heard, last_heard, has_other_calls: false });
        self.keepalive.misses += 1;
        self.keepalive.add_to_trend(None);
        let misses = self.keepalive.misses;
        let allowed = self.settings.keepalive.misses;
        if misses <= allowed {
            self.record(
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
            self.request_stop(PendingStop::Unresponsive);
        }
    }

    pub fn note_denied(&mut self, cx: &mut Context, detail: &Cause, everything: bool) {
        if self.keepalive.denied.is_none() {
            self.record(cx, EventKind::NeedsAuth, detail.clone());
        }
        if everything || self.keepalive.denied.is_none() {
            self.keepalive.denied = Some(if everything { Denied::Everything } else { Denied::Calls });
        }
    }
}
