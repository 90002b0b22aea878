use std::sync::Arc;
use std::time::Duration;

use super::event;
use crate::model::{InstanceKey, Moment};
use crate::observe::alerts::limiter::AlertLimiter;
use crate::observe::alerts::trouble::ends;
use crate::snapshot::{Event, EventKind, Row, State};

fn at(second: u64) -> Moment {
    Moment::ZERO + Duration::from_secs(second)
}

#[derive(Default)]
struct Receiver {
    limiter: AlertLimiter,
    /// Each alert has its second and its events.
    alerts: Vec<(u64, Vec<Arc<Event>>)>,
}

impl Receiver {
    fn run_until(&mut self, second: u64) {
        while let Some(now) = self.limiter.deadline().filter(|deadline| *deadline <= at(second)) {
            assert!(self.limiter.take_due(now - Duration::from_nanos(1)).is_none());
            if let Some(alert) = self.limiter.take_due(now) {
                let events = alert.items.into_iter().map(|item| item.event).collect();
                self.alerts.push(((now - Moment::ZERO).as_secs(), events));
            }
        }
    }

    fn offer(&mut self, second: u64, line: &str) {
        self.run_until(second);
        self.limiter.offer(&event(line), at(second));
    }

    fn sent(&self) -> Vec<&Arc<Event>> {
        self.alerts.iter().flat_map(|(_, events)| events).collect()
    }
}

/// Plays events at their seconds, and gives each alert's second and the kinds in it.
fn play(events: impl IntoIterator<Item = (u64, &'static str)>) -> Vec<String> {
    let mut receiver = Receiver::default();
    events.into_iter().for_each(|(second, line)| receiver.offer(second, line));
    receiver.run_until(1_000_000);
    let kinds = |events: &[Arc<Event>]| Vec::from_iter(events.iter().map(|event| event.kind.as_str())).join(" ");
    receiver.alerts.iter().map(|(second, events)| format!("{second} {}", kinds(events))).collect()
}

#[test]
fn events_within_seconds_share_an_alert() {
    let alerts = play([(0, "a breaker_opened"), (2, "b failed"), (4, "c at_risk slow query")]);
    assert_eq!(alerts, ["3 breaker_opened failed", "7 at_risk"]);
}

#[test]
fn a_flapping_server_is_told_as_down_until_it_has_been_well_for_a_while() {
    let flaps = (0..120).map(|flap| (flap * 10, ["a breaker_opened", "a breaker_closed"][flap as usize % 2]));
    let alerts = play(flaps);
    assert_eq!(alerts[4..], ["43 breaker_opened", "663 breaker_opened", "1223 breaker_closed"], "{alerts:?}");
}

#[test]
fn a_server_that_flaps_faster_than_alerts_are_gathered_is_damped_too() {
    let alerts = play((0..300).map(|flap| (flap, ["a breaker_opened", "a breaker_closed"][flap as usize % 2])));
    assert!(alerts.len() <= 8 && alerts[0].starts_with("3 "), "{alerts:?}");
}

#[test]
fn a_repeated_opening_is_withheld_and_does_not_delay_the_closing() {
    let alerts = play((0..8).map(|minute| (minute * 60, "a breaker_opened")).chain([(500, "a breaker_closed")]));
    assert_eq!(alerts, ["3 breaker_opened", "503 breaker_closed"]);
}

#[test]
fn an_end_is_followed_by_a_trouble_that_remains() {
    let troubles = [(0, "a at_risk errors read"), (0, "a breaker_opened - write")];
    let alerts = play(troubles.into_iter().chain([(10, "a breaker_closed - write"), (20, "a recovered errors read")]));
    assert_eq!(alerts, ["3 at_risk breaker_opened", "13 breaker_closed at_risk", "23 recovered"]);
}

#[test]
fn a_crash_is_told_only_if_it_lasts_and_the_last_word_is_an_end() {
    let crash = |second, down| [(second, "a exited"), (second + down, "a ready"), (second + 60, "a recovered exited")];
    let outage = [(100, "a needs_auth"), (110, "a recovered needs_auth")];
    let alerts = play(crash(0, 20).into_iter().chain(outage).chain(crash(200, 1)).chain(crash(300, 20)));
    assert_eq!(alerts, ["103 needs_auth", "113 recovered", "303 exited", "363 recovered"]);
}

#[test]
fn only_an_eviction_over_the_limit_alerts_and_many_are_merged() {
    assert_eq!(play([(0, "a evicted idle"), (10, "a evicted over_limit")]), ["13 evicted"]);
    assert!(play((0..120).map(|turn| (turn * 10, "a evicted over_limit"))).len() <= 8);
}

#[test]
fn a_trouble_that_an_earlier_supervisor_told_of_ends_once_it_is_no_longer_seen() {
    let saved = include_str!("../../../../tests/fixtures/alerts/told-v1.json");
    let mut limiter = AlertLimiter::restore(serde_json::from_str(saved).unwrap());
    assert_eq!(serde_json::json!(limiter.save()), serde_json::from_str::<serde_json::Value>(saved).unwrap());
    let rows = |state| [Arc::new(Row { key: InstanceKey::shared("db"), state, ..Row::default() })];
    for state in [State::Starting, State::Failed, State::Failed, State::Ready] {
        assert_eq!(limiter.compare_with(&rows(state)), []);
    }
    let [end] = limiter.compare_with(&rows(State::Ready)).try_into().unwrap();
    limiter.offer(&Arc::new(end), at(0));
    assert_eq!(limiter.take_all().unwrap().ended.len(), 1);
    assert!(limiter.told().is_empty());
}

#[test]
fn whatever_happens_each_trouble_gets_its_end_and_no_end_hides_a_trouble() {
    const TROUBLES: [[&str; 2]; 5] = [
        ["a at_risk errors read", "a recovered errors read"],
        ["a at_risk errors write", "a recovered errors write"],
        ["a breaker_opened", "a breaker_closed"],
        ["a breaker_opened - read", "a breaker_closed - read"],
        ["a needs_auth", "a recovered needs_auth"],
    ];
    for seed in 0..300 {
        let (mut rng, mut receiver) = (fastrand::Rng::with_seed(seed), Receiver::default());
        let kinds = &TROUBLES[..rng.usize(1..=TROUBLES.len())];
        let longest_gap = [4, 20, 200, 900][rng.usize(..4)];
        let (mut second, mut open) = (0, Vec::<&[&str; 2]>::new());
        for _ in 0..80 {
            let pair = &kinds[rng.usize(..kinds.len())];
            if open.contains(&pair) && rng.u8(..4) > 0 {
                receiver.offer(second, pair[1]);
                open.retain(|other| !ends(&event(pair[1]), &event(other[0])));
            } else {
                receiver.offer(second, pair[0]);
                open.push(pair);
            }
            let gap = rng.u64(..=longest_gap);
            second += gap;
            receiver.run_until(second);
            if gap >= 3 && !open.is_empty() {
                let last = receiver.sent().last().unwrap().kind;
                assert!(!matches!(last, EventKind::Recovered | EventKind::BreakerClosed), "seed {seed} at {second}");
            }
        }
        open.iter().for_each(|pair| receiver.offer(second, pair[1]));
        receiver.offer(second, "a recovered breaker_opened");
        receiver.run_until(second + 603);
        let sent = receiver.sent();
        for (index, trouble) in sent.iter().enumerate() {
            let is_end = matches!(trouble.kind, EventKind::Recovered | EventKind::BreakerClosed);
            assert!(is_end || sent[index..].iter().any(|end| ends(end, trouble)), "seed {seed}: {trouble:?}");
        }
        assert!(receiver.limiter.told().is_empty() && receiver.limiter.deadline().is_none(), "seed {seed}");
    }
}
