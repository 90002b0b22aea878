use super::*;
use crate::policy::remote::{ATTEMPT_GAP, WANTED_FOR};

const PATIENT: &str = "[servers.api]\nurl = 'https://api.example/mcp'\n\
    restart = { backoff = '5m', max_backoff = '10m', attempts = 3 }\nbreaker = { cooldown = '10m', failures = 1 }";

/// Gives a remote server that has gone away, and has failed two attempts.
fn away() -> Harness {
    let mut harness = Harness::new(PATIENT);
    harness.behaviours.insert("api".into(), Behaviour::SlowToStart);
    harness.report("api", Report::LinkLost("reset".into()));
    harness.pass(secs(1));
    harness.behaviours.insert("api".into(), Behaviour::Missing);
    harness.report("api", Report::StartFailed(InstanceError::unreachable("refused")));
    assert_eq!(harness.state("api"), State::Backoff);
    harness
}

fn attempts(harness: &Harness) -> usize {
    harness.count("api", |order| order == Order::Resolve)
}

#[test]
fn a_wanted_server_is_served_within_seconds_of_its_return_whatever_its_backoff_and_cooldown() {
    for seconds_away in [1, 12, 100] {
        let mut harness = away();
        for _ in 0..seconds_away {
            let refusal = harness.ask("api", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
            assert!(refusal.sentence.contains("cannot be reached") && refusal.retry_after_ms <= Some(2000));
            harness.pass(secs(1));
        }
        assert!(attempts(&harness) <= 3 + seconds_away / 2);
        harness.behaviours.clear();
        harness.pass(ATTEMPT_GAP);
        assert_eq!((harness.state("api"), harness.breaker("api")), (State::Ready, BreakerState::Closed));
        harness.succeed("api");
    }
}

#[test]
fn a_server_that_nobody_wants_keeps_its_backoff() {
    let mut harness = away();
    let attempts_within = |harness: &mut Harness, span| {
        let before = attempts(harness);
        harness.pass(span);
        attempts(harness) - before
    };
    assert_eq!(attempts_within(&mut harness, secs(60)), 0);
    harness.try_call("api").unwrap_err();
    assert!(attempts_within(&mut harness, WANTED_FOR + ATTEMPT_GAP) >= 15);
    assert_eq!(attempts_within(&mut harness, secs(60)), 0);
}

#[test]
fn a_breaker_that_lost_calls_opened_closes_when_the_server_is_back() {
    let mut harness = Harness::with_behaviours(PATIENT, &[("api", Behaviour::IgnoresProbes)]);
    harness.complete("api", Completion::Failed(error(InstanceErrorKind::Lost)));
    let Some(&(_, Order::Probe(probe))) = harness.orders.last() else { panic!("{:?}", harness.orders) };
    harness.behaviours.insert("api".into(), Behaviour::SlowToStart);
    harness.report("api", Report::Probed { probe, error: Some(error(InstanceErrorKind::Lost)) });
    harness.pass(secs(1));
    assert_eq!(harness.breaker("api"), BreakerState::Open);
    harness.behaviours.clear();
    harness.report("api", Report::StartFailed(InstanceError::unreachable("refused")));
    harness.succeed("api");
}

#[test]
fn no_link_is_made_before_retry_after_has_passed() {
    let rest = InstanceError { delivered: false, ..error(InstanceErrorKind::RateLimited(secs(100))) };
    let mut harness = Harness::new(PATIENT);
    harness.complete("api", Completion::Failed(rest.clone()));
    harness.report("api", Report::LinkLost("reset".into()));
    harness.happens_after(secs(100), |harness| harness.count("api", |order| order == Order::Reconnect) == 1);
    harness.succeed("api");

    let mut harness = Harness::with_behaviours(PATIENT, &[("api", Behaviour::SlowToStart)]);
    harness.report("api", Report::StartFailed(rest));
    assert_eq!(harness.try_call("api"), Err(Reason::RateLimited));
    harness.pass(secs(99));
    assert_eq!(attempts(&harness), 1);
}
