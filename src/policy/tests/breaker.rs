use super::*;
use BreakerState::{Closed, HalfOpen, Held, Open};

fn half_open(settings: &str) -> Harness {
    let mut harness = Harness::one(&format!("breaker = {{ failures = 1, {settings} }}"));
    harness.fail("db");
    harness.pass(secs(60));
    harness
}

#[test]
fn failures_in_a_row_open_it_until_the_cooldown_ends() {
    let mut harness = Harness::one("");
    (0..2).for_each(|_| harness.fail("db"));
    assert_eq!(harness.breaker("db"), Closed);
    harness.fail("db");
    harness.pass(secs(10));
    let refusal = harness.ask("db", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
    assert_eq!((refusal.reason, refusal.retry_after_ms, refusal.delivered), (Reason::CircuitOpen, Some(50_000), false));
    harness.happens_after(secs(50), |harness| harness.breaker("db") == HalfOpen);
}

#[test]
fn the_window_opens_it_only_at_its_count_and_rate_and_forgets() {
    let breaker_after = |successes_between, pause| {
        let mut harness = Harness::one("breaker = { window_failures = 3 }");
        for _ in 0..3 {
            (0..successes_between).for_each(|_| harness.succeed("db"));
            harness.fail("db");
            harness.pass(pause);
        }
        harness.breaker("db") != Closed
    };
    assert!(breaker_after(1, secs(30) - INSTANT));
    assert!(!breaker_after(1, secs(30)));
    assert!(!breaker_after(2, secs(1)));
}

#[test]
fn trials_stay_within_their_number_and_a_cancelled_one_frees_its_place() {
    let mut harness = half_open("half_open_calls = 2");
    let (first, second) = (harness.call("db"), harness.call("db"));
    assert_eq!(harness.try_call("db"), Err(Reason::CircuitOpen));
    harness.settle(first, Completion::Cancelled);
    harness.succeed("db");
    assert_eq!((harness.breaker("db"), harness.try_call("db")), (HalfOpen, Err(Reason::CircuitOpen)));
    harness.settle(second, Completion::Answered);
    assert_eq!(harness.breaker("db"), Closed);
}

#[test]
fn a_failed_trial_begins_a_fresh_cooldown() {
    let mut harness = half_open("half_open_calls = 1");
    harness.fail("db");
    harness.happens_after(secs(60), |harness| harness.breaker("db") == HalfOpen);
}

#[test]
fn two_timed_out_trials_in_a_row_restart_the_process() {
    let mut harness = half_open("half_open_calls = 1");
    harness.call("db");
    harness.pass(secs(110));
    harness.call("db");
    harness.happens_after(secs(50), |harness| harness.starts("db") == 2);
    assert_eq!(harness.breaker("db"), Open);
}

#[test]
fn a_call_admitted_before_it_opened_neither_closes_nor_reopens_it() {
    let mut harness = Harness::one("call_timeout = '5m'\nbreaker = { failures = 1 }");
    let (good, bad) = (harness.call("db"), harness.call("db"));
    harness.fail("db");
    harness.pass(secs(60));
    harness.settle(good, Completion::Answered);
    harness.settle(bad, Completion::Failed(error(InstanceErrorKind::BadReply)));
    assert_eq!(harness.breaker("db"), HalfOpen);
}

#[test]
fn only_failures_of_the_server_count() {
    use InstanceErrorKind::*;
    let opens = |settings: &str, outcome| {
        let mut harness = Harness::one(&format!("breaker = {{ failures = 1{settings} }}"));
        harness.complete("db", outcome);
        harness.breaker("db") == Open
    };
    for kind in [TooLarge, NeedsAuth, Rejected, NotReading, RateLimited(secs(1))] {
        assert!(!opens("", Completion::Failed(error(kind))), "{kind:?}");
    }
    assert!([Lost, BadReply, Unreachable].into_iter().all(|kind| opens("", Completion::Failed(error(kind)))));
    assert!(!opens("", Completion::Cancelled) && !opens("", Completion::AnsweredWithError));
    assert!(opens(", count_tool_errors = true", Completion::AnsweredWithError));
}

#[test]
fn a_crash_is_one_failure_if_it_ends_calls_and_none_if_it_does_not() {
    let mut harness = Harness::one("");
    harness.crash("db");
    assert_eq!(harness.row("db").breaker.failures_in_a_row, 0);
    let calls = [(); 5].map(|()| harness.call("db"));
    harness.settle(calls[0], Completion::Failed(error(InstanceErrorKind::Lost)));
    harness.crash("db");
    assert!(calls[1..].iter().all(|&call| harness.reason(call) == Some(Reason::ConnectionLost)));
    assert_eq!(harness.row("db").breaker.failures_in_a_row, 1);
}

#[test]
fn per_tool_a_timeout_blames_the_tool_and_a_broken_reply_the_server() {
    let mut harness = Harness::one("breaker = { per = 'tool', failures = 1 }");
    harness.call("db");
    harness.pass(secs(50));
    assert_eq!((harness.try_call("db"), harness.breaker("db")), (Err(Reason::CircuitOpen), Closed));
    let other = harness.ask("db", Purpose::Call(CallKind::Fresh), "other").unwrap();
    harness.settle(other, Completion::Failed(error(InstanceErrorKind::BadReply)));
    assert_eq!(harness.breaker("db"), Open);
}

#[test]
fn made_up_tool_names_cannot_grow_the_breakers_without_bound() {
    let mut harness = Harness::one("breaker = { per = 'tool' }");
    for number in 0..1000 {
        let call = harness.ask("db", Purpose::Call(CallKind::Fresh), &format!("tool{number}")).unwrap();
        harness.settle(call, Completion::Answered);
    }
    assert!(harness.policy.instances.values().all(|instance| instance.breakers.tools.len() <= 256));
}

#[test]
fn a_hold_outlasts_probes_crashes_and_reloads_and_ends_on_time() {
    let mut harness = Harness::one("");
    harness.trip("db", Some(secs(600)));
    let id = harness.lives["db"].instance;
    harness.act(|policy, now| policy.probe(now, id, &"ann".into()));
    harness.crash("db");
    harness.configure("[servers.db]\ncommand = 'other'");
    let refusal = harness.ask("db", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
    assert!(refusal.reason == Reason::Held && refusal.sentence.contains("migration"));
    harness.happens_after(secs(600), |harness| harness.breaker("db") != Held);
}

#[test]
fn progress_restarts_a_timeout_and_a_question_pauses_it_up_to_the_longest_time() {
    let mut harness = Harness::one("max_call_time = '5m'");
    let (progressing, asking) = (harness.call("db"), harness.call("db"));
    harness.pass(secs(40));
    harness.act(|policy, now| policy.progress(now, progressing));
    harness.act(|policy, now| policy.asking(now, asking, true));
    harness.happens_after(secs(50), |harness| harness.reason(progressing) == Some(Reason::Timeout));
    harness.happens_after(secs(210), |harness| harness.reason(asking) == Some(Reason::Timeout));
    assert_eq!(harness.row("db").breaker.failures_in_a_row, 1, "a slow person is not the server's failure");
}

#[test]
fn calls_past_max_in_flight_wait_in_order_and_are_then_refused_as_busy() {
    let mut harness = Harness::one("max_in_flight = 1");
    let [first, second, third] = [(); 3].map(|()| harness.call("db"));
    harness.settle(first, Completion::Answered);
    assert!(harness.admitted(second));
    harness.happens_after(secs(30), |harness| harness.reason(third) == Some(Reason::Busy));
}

#[test]
fn a_rest_that_a_server_asks_for_is_free_of_calls_and_probes() {
    let mut harness = Harness::one("");
    harness.complete("db", Completion::Failed(error(InstanceErrorKind::RateLimited(secs(100)))));
    assert_eq!(harness.try_call("db"), Err(Reason::RateLimited));
    harness.happens_after(secs(100), |harness| harness.probes("db") == 1);
    harness.succeed("db");
}

#[test]
fn calls_that_wait_for_a_place_are_refused_as_soon_as_it_is_held() {
    let mut harness = Harness::one("max_in_flight = 1");
    let [_, second, third] = [(); 3].map(|()| harness.call("db"));
    harness.trip("db", None);
    assert_eq!([second, third].map(|call| harness.reason(call)), [Some(Reason::Held); 2]);
}

#[test]
fn a_hold_that_ends_over_an_open_breaker_does_not_say_that_it_closed() {
    let mut harness = Harness::one("");
    (0..3).for_each(|_| harness.fail("db"));
    harness.trip("db", Some(secs(5)));
    harness.pass(secs(5));
    assert_eq!(
        (harness.events.last().unwrap().kind, harness.breaker("db")),
        (EventKind::BreakerOpened, BreakerState::Open)
    );
}
