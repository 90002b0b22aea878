//! Decides which new calls an upgrade holds back, so that a moment comes at which none is in flight.
//!
//! An attempt holds back only the calls to servers with a slow call in flight. Once those have ended it holds back
//! all, for the moment that the quick ones need. An attempt that takes too long gives way, and another follows it.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::gateway::HoldBack;
use crate::model::{Moment, ServerName};

/// A call that has run this long is slow, and other servers' calls do not wait for it.
const SLOW_CALL: Duration = Duration::from_millis(250);
/// An attempt waits this long for slow calls. While any has run for longer, no attempt is made.
const DRAIN_LIMIT: Duration = Duration::from_secs(7);
/// With no slow call left, an attempt waits this long for agents that are slow to send or to read.
const WIND_DOWN_LIMIT: Duration = Duration::from_secs(2);
/// An attempt ends after this long, which leaves the next binary a second of the ten that a call may be held back.
pub const ATTEMPT_LIMIT: Duration = Duration::from_secs(9);
/// The calls that an attempt held back begin in the pause after it. Each pause is twice the last.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// Each server that has calls open, with the moment at which the oldest of them began.
pub type OpenCalls = [(ServerName, Moment)];

#[derive(Default)]
pub struct Pacing {
    attempt: Option<Attempt>,
    pause: Duration,
    paused_until: Moment,
}

struct Attempt {
    began: Moment,
    /// A server stays here when its slow call has ended, since its next one may be as slow.
    slow_servers: BTreeSet<ServerName>,
    all_held_since: Option<Moment>,
}

pub fn slow_servers(now: Moment, calls: &OpenCalls) -> BTreeSet<ServerName> {
    calls.iter().filter(|(_, began)| now - *began >= SLOW_CALL).map(|(server, _)| server.clone()).collect()
}

impl Pacing {
    pub fn decide(&mut self, now: Moment, calls: &OpenCalls) -> HoldBack {
        let has_long_call = calls.iter().any(|(_, began)| now - *began >= DRAIN_LIMIT);
        if self.attempt.as_ref().is_some_and(|attempt| has_long_call || attempt.is_overdue(now)) {
            self.give_way(now);
        }
        if has_long_call || now < self.paused_until {
            return HoldBack::Nothing;
        }
        let attempt =
            self.attempt.get_or_insert(Attempt { began: now, slow_servers: BTreeSet::new(), all_held_since: None });
        let slow = slow_servers(now, calls);
        if slow.is_empty() {
            attempt.all_held_since.get_or_insert(now);
            return HoldBack::All;
        }
        attempt.all_held_since = None;
        attempt.slow_servers.extend(slow);
        HoldBack::CallsTo(attempt.slow_servers.clone())
    }

    /// Says how much longer the present attempt may hold calls back.
    pub fn time_left(&self, now: Moment) -> Duration {
        self.attempt.as_ref().map_or(Duration::ZERO, |attempt| attempt.began + ATTEMPT_LIMIT - now)
    }

    pub fn give_way(&mut self, now: Moment) {
        self.attempt = None;
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.paused_until = now + self.pause;
    }
}

impl Attempt {
    fn is_overdue(&self, now: Moment) -> bool {
        match self.all_held_since {
            Some(since) => now - since >= WIND_DOWN_LIMIT || now - self.began >= ATTEMPT_LIMIT,
            None => now - self.began >= DRAIN_LIMIT,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Moment {
        Moment::ZERO + Duration::from_millis(millis)
    }

    fn calls_to(servers: &[&str]) -> HoldBack {
        HoldBack::CallsTo(servers.iter().map(|name| ServerName::new(*name)).collect())
    }

    #[test]
    fn a_long_call_holds_back_other_servers_for_a_moment_and_its_own_for_seven_seconds() {
        let (mut pacing, calls) = (Pacing::default(), [("slow".into(), at(0))]);
        let decisions = [0, 249, 250, 6999, 7000, 60_000].map(|millis| pacing.decide(at(millis), &calls));
        let slow = || calls_to(&["slow"]);
        assert_eq!(decisions, [HoldBack::All, HoldBack::All, slow(), slow(), HoldBack::Nothing, HoldBack::Nothing]);
        assert_eq!(pacing.decide(at(60_001), &[]), HoldBack::All);
        assert_eq!(pacing.time_left(at(60_001)), ATTEMPT_LIMIT);
    }

    #[test]
    fn a_server_whose_slow_call_has_ended_is_held_back_until_the_others_end_too() {
        let mut pacing = Pacing::default();
        assert_eq!(pacing.decide(at(1000), &[("a".into(), at(0)), ("b".into(), at(900))]), calls_to(&["a"]));
        assert_eq!(pacing.decide(at(2000), &[("b".into(), at(900))]), calls_to(&["a", "b"]));
        assert_eq!(pacing.decide(at(3000), &[("c".into(), at(2900))]), HoldBack::All);
        assert_eq!(pacing.time_left(at(3000)), Duration::from_secs(7));
    }

    #[test]
    fn an_agent_that_never_finishes_holds_the_others_back_ever_more_seldom() {
        let mut pacing = Pacing::default();
        let held: Vec<_> = (0..16).filter(|second| pacing.decide(at(second * 1000), &[]) == HoldBack::All).collect();
        assert_eq!(held, [0, 1, 3, 4, 7, 8, 13, 14]);
    }

    #[test]
    fn whatever_the_calls_do_none_is_held_back_for_longer_than_an_attempt() {
        let (mut random, mut pacing) = (fastrand::Rng::with_seed(4), Pacing::default());
        let mut last_open = at(10_000);
        for now in (10_000..600_000).step_by(50).map(at) {
            let age = Duration::from_millis(random.u64(..600));
            if pacing.decide(now, &[(ServerName::new(random.u8(..4).to_string()), now - age)]) == HoldBack::Nothing {
                last_open = now;
            }
            assert!(now - last_open <= ATTEMPT_LIMIT);
        }
    }
}
