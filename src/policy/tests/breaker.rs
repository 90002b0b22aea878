use super::*;
use BreakerState::{Closed, HalfOpen, Held, Open};

fn half_open(settings: &str) -> Bench {
    let mut bench = Bench::one(&format!("breaker = {{ failures = 1, {settings} }}"));
    bench.fail("db");
    bench.pass(secs(60));
    bench
}

#[test]
fn failures_in_a_row_open_it_until_the_cooldown_ends() {
    let mut bench = Bench::one("");
    (0..2).for_each(|_| bench.fail("db"));
    assert_eq!(bench.breaker("db"), Closed);
    bench.fail("db");
    bench.pass(secs(10));
    let refusal = bench.ask("db", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
    assert_eq!((refusal.reason, refusal.retry_after_ms, refusal.delivered), (Reason::CircuitOpen, Some(50_000), false));
    bench.happens_after(secs(50), |bench| bench.breaker("db") == HalfOpen);
}

#[test]
fn the_window_opens_it_only_at_its_count_and_rate_and_forgets() {
    let breaker_after = |successes_between, pause| {
        let mut bench = Bench::one("breaker = { window_failures = 3 }");
        for _ in 0..3 {
            (0..successes_between).for_each(|_| bench.succeed("db"));
            bench.fail("db");
            bench.pass(pause);
        }
        bench.breaker("db") != Closed
    };
    assert!(breaker_after(1, secs(30) - INSTANT));
    assert!(!breaker_after(1, secs(30)));
    assert!(!breaker_after(2, secs(1)));
}

#[test]
fn trials_stay_within_their_number_and_a_cancelled_one_frees_its_place() {
    let mut bench = half_open("half_open_calls = 2");
    let (first, second) = (bench.call("db"), bench.call("db"));
    assert_eq!(bench.try_call("db"), Err(Reason::CircuitOpen));
    bench.settle(first, Completion::Cancelled);
    bench.succeed("db");
    assert_eq!((bench.breaker("db"), bench.try_call("db")), (HalfOpen, Err(Reason::CircuitOpen)));
    bench.settle(second, Completion::Answered);
    assert_eq!(bench.breaker("db"), Closed);
}

#[test]
fn a_failed_trial_begins_a_fresh_cooldown() {
    let mut bench = half_open("half_open_calls = 1");
    bench.fail("db");
    bench.happens_after(secs(60), |bench| bench.breaker("db") == HalfOpen);
}

#[test]
fn two_timed_out_trials_in_a_row_restart_the_process() {
    let mut bench = half_open("half_open_calls = 1");
    bench.call("db");
    bench.pass(secs(110));
    bench.call("db");
    bench.happens_after(secs(50), |bench| bench.starts("db") == 2);
    assert_eq!(bench.breaker("db"), Open);
}

#[test]
fn a_call_admitted_before_it_opened_neither_closes_nor_reopens_it() {
    let mut bench = Bench::one("call_timeout = '5m'\nbreaker = { failures = 1 }");
    let (good, bad) = (bench.call("db"), bench.call("db"));
    bench.fail("db");
    bench.pass(secs(60));
    bench.settle(good, Completion::Answered);
    bench.settle(bad, Completion::Failed(trouble(TroubleKind::Broken)));
    assert_eq!(bench.breaker("db"), HalfOpen);
}

#[test]
fn only_failures_of_the_server_count() {
    use TroubleKind::*;
    let opens = |settings: &str, outcome| {
        let mut bench = Bench::one(&format!("breaker = {{ failures = 1{settings} }}"));
        bench.complete("db", outcome);
        bench.breaker("db") == Open
    };
    for kind in [TooLarge, NeedsAuth, Rejected, Clogged, RateLimited(secs(1))] {
        assert!(!opens("", Completion::Failed(trouble(kind))), "{kind:?}");
    }
    assert!([Lost, Broken, Unreachable].into_iter().all(|kind| opens("", Completion::Failed(trouble(kind)))));
    assert!(!opens("", Completion::Cancelled) && !opens("", Completion::AnsweredWithError));
    assert!(opens(", count_tool_errors = true", Completion::AnsweredWithError));
}

#[test]
fn a_crash_is_one_failure_if_it_ends_calls_and_none_if_it_does_not() {
    let mut bench = Bench::one("");
    bench.crash("db");
    assert_eq!(bench.row("db").breaker.failures_in_a_row, 0);
    let calls = [(); 5].map(|()| bench.call("db"));
    bench.settle(calls[0], Completion::Failed(trouble(TroubleKind::Lost)));
    bench.crash("db");
    assert!(calls[1..].iter().all(|&call| bench.reason(call) == Some(Reason::ConnectionLost)));
    assert_eq!(bench.row("db").breaker.failures_in_a_row, 1);
}

#[test]
fn per_tool_a_timeout_blames_the_tool_and_a_broken_reply_the_server() {
    let mut bench = Bench::one("breaker = { per = 'tool', failures = 1 }");
    bench.call("db");
    bench.pass(secs(50));
    assert_eq!((bench.try_call("db"), bench.breaker("db")), (Err(Reason::CircuitOpen), Closed));
    let other = bench.ask("db", Purpose::Call(CallKind::Fresh), "other").unwrap();
    bench.settle(other, Completion::Failed(trouble(TroubleKind::Broken)));
    assert_eq!(bench.breaker("db"), Open);
}

#[test]
fn made_up_tool_names_cannot_grow_the_breakers_without_bound() {
    let mut bench = Bench::one("breaker = { per = 'tool' }");
    for number in 0..1000 {
        let call = bench.ask("db", Purpose::Call(CallKind::Fresh), &format!("tool{number}")).unwrap();
        bench.settle(call, Completion::Answered);
    }
    assert!(bench.policy.instances.values().all(|instance| instance.breakers.tools.len() <= 256));
}

#[test]
fn a_hold_outlasts_probes_crashes_and_reloads_and_ends_on_time() {
    let mut bench = Bench::one("");
    bench.trip("db", Some(secs(600)));
    let id = bench.lives["db"].instance;
    bench.act(|policy, now| policy.probe(now, id, &"ann".into()));
    bench.crash("db");
    bench.configure("[servers.db]\ncommand = 'other'");
    let refusal = bench.ask("db", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
    assert!(refusal.reason == Reason::Held && refusal.sentence.contains("migration"));
    bench.happens_after(secs(600), |bench| bench.breaker("db") != Held);
}

#[test]
fn progress_restarts_a_timeout_and_a_question_pauses_it_up_to_the_longest_time() {
    let mut bench = Bench::one("max_call_time = '5m'");
    let (progressing, asking) = (bench.call("db"), bench.call("db"));
    bench.pass(secs(40));
    bench.act(|policy, now| policy.progress(now, progressing));
    bench.act(|policy, now| policy.asking(now, asking, true));
    bench.happens_after(secs(50), |bench| bench.reason(progressing) == Some(Reason::Timeout));
    bench.happens_after(secs(210), |bench| bench.reason(asking) == Some(Reason::Timeout));
    assert_eq!(bench.row("db").breaker.failures_in_a_row, 1, "a slow person is not the server's failure");
}

#[test]
fn calls_past_max_in_flight_wait_in_order_and_are_then_refused_as_busy() {
    let mut bench = Bench::one("max_in_flight = 1");
    let [first, second, third] = [(); 3].map(|()| bench.call("db"));
    bench.settle(first, Completion::Answered);
    assert!(bench.admitted(second));
    bench.happens_after(secs(30), |bench| bench.reason(third) == Some(Reason::Busy));
}

#[test]
fn a_rest_that_a_server_asks_for_is_free_of_calls_and_probes() {
    let mut bench = Bench::one("");
    bench.complete("db", Completion::Failed(trouble(TroubleKind::RateLimited(secs(100)))));
    assert_eq!(bench.try_call("db"), Err(Reason::RateLimited));
    bench.happens_after(secs(100), |bench| bench.probes("db") == 1);
    bench.succeed("db");
}

#[test]
fn calls_that_wait_for_a_place_are_refused_as_soon_as_it_is_held() {
    let mut bench = Bench::one("max_in_flight = 1");
    let [_, second, third] = [(); 3].map(|()| bench.call("db"));
    bench.trip("db", None);
    assert_eq!([second, third].map(|call| bench.reason(call)), [Some(Reason::Held); 2]);
}

#[test]
fn a_hold_that_ends_over_an_open_breaker_does_not_say_that_it_closed() {
    let mut bench = Bench::one("");
    (0..3).for_each(|_| bench.fail("db"));
    bench.trip("db", Some(secs(5)));
    bench.pass(secs(5));
    assert_eq!(
        (bench.events.last().unwrap().kind, bench.breaker("db")),
        (EventKind::BreakerOpened, BreakerState::Open)
    );
}
