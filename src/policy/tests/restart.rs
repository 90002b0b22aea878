use super::*;

fn dying(settings: &str) -> Bench {
    Bench::with_habits(&format!("[servers.db]\ncommand = 'db'\n{settings}"), &[("db", Habit::DiesAtStart)])
}

#[test]
fn the_first_restart_is_immediate_and_later_ones_back_off() {
    let mut bench = dying("restart = { attempts = 10, backoff = '4s', max_backoff = '10s' }");
    assert_eq!(bench.starts("db"), 2);
    for (starts, longest) in [(3, secs(4)), (4, secs(8)), (5, secs(10)), (6, secs(10))] {
        let refusal = bench.ask("db", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
        let wait = bench.row("db").when(crate::snapshot::Step::Start).unwrap() - bench.now;
        assert!(refusal.reason == Reason::Unavailable && refusal.retry_after_ms.is_some());
        assert!((longest * 3 / 4..=longest).contains(&wait), "{wait:?}");
        bench.happens_after(wait, |bench| bench.starts("db") == starts);
    }
}

#[test]
fn a_failed_eager_server_is_tried_for_ever_and_its_breaker_closes_when_it_starts() {
    let mut bench = dying("restart = { attempts = 2 }\nbreaker = { cooldown = '10h' }");
    assert_eq!((bench.state("db"), bench.breaker("db")), (State::Failed, BreakerState::Open));
    bench.happens_after(secs(3600), |bench| bench.starts("db") == 62);
    bench.habits.clear();
    bench.happens_after(secs(60), |bench| bench.breaker("db") == BreakerState::Closed);
}

#[test]
fn a_failed_lazy_server_is_tried_by_its_next_trial() {
    let mut bench = dying("start = 'lazy'\nrestart = { attempts = 1 }");
    assert_eq!(bench.try_call("db"), Err(Reason::Unavailable));
    bench.habits.clear();
    assert_eq!(bench.try_call("db"), Err(Reason::CircuitOpen));
    bench.pass(secs(600));
    assert_eq!(bench.starts("db"), 1);
    bench.succeed("db");
}

#[test]
fn a_server_that_was_crashing_comes_back_half_open() {
    let mut bench = Bench::one("restart = { attempts = 2, max_backoff = '5s' }");
    (0..2).for_each(|_| bench.crash("db"));
    bench.happens_after(secs(5), |bench| bench.breaker("db") == BreakerState::HalfOpen);
}

#[test]
fn a_restart_does_not_close_a_breaker_that_calls_opened() {
    let mut bench = Bench::one("breaker = { failures = 1 }");
    bench.fail("db");
    bench.crash("db");
    assert_eq!((bench.state("db"), bench.breaker("db")), (State::Ready, BreakerState::Open));
}

#[test]
fn only_staying_up_refills_the_budget() {
    let mut bench = Bench::one("");
    bench.crash("db");
    bench.succeed("db");
    bench.happens_after(secs(30), |bench| bench.row("db").failed_starts.0 == 0);
}

#[test]
fn a_slow_start_is_bounded_by_its_own_timeout_and_not_by_the_calls() {
    let toml = "[servers.db]\ncommand = 'db'\nstart = 'lazy'";
    let mut bench = Bench::with_habits(toml, &[("db", Habit::SlowToStart)]);
    let call = bench.call("db");
    bench.happens_after(secs(120), |bench| bench.reason(call) == Some(Reason::Unavailable));
}

#[test]
fn a_report_from_an_earlier_life_changes_nothing() {
    let mut bench = Bench::one("");
    let old = bench.lives["db"];
    bench.crash("db");
    let (before, events) = (bench.row("db"), bench.events.len());
    for report in [Report::Dying, Report::Died("late".into()), Report::LinkLost("late".into()), Report::Gone, linked()]
    {
        bench.act(|policy, now| policy.report(now, old, report));
    }
    bench.act(|policy, now| policy.measured(now, [(old, 1 << 40)]));
    assert_eq!((bench.row("db"), bench.events.len()), (before, events));
}

#[test]
fn no_deadline_fires_after_a_cancel_an_eviction_or_a_shutdown() {
    let mut bench = Bench::new("[servers.a]\ncommand = 'a'\n[servers.b]\ncommand = 'b'");
    let cancelled = bench.call("a");
    bench.settle(cancelled, Completion::Cancelled);
    (0..2).for_each(|_| bench.crash("a"));
    bench.evict("a");
    let orders = bench.count("a", |_| true);
    bench.pass(secs(3600));
    assert!(bench.refusal(cancelled).is_none() && bench.count("a", |_| true) == orders);
    bench.act(Policy::shut_down);
    let orders = bench.orders.len();
    bench.pass(secs(3600));
    assert_eq!((bench.orders.len(), bench.policy.next_deadline()), (orders, None));
}

#[test]
fn a_refused_credential_spends_no_budget_and_opens_no_breaker() {
    let mut bench = Bench::with_habits("[servers.db]\nurl = 'http://127.0.0.1:1/'", &[("db", Habit::SlowToStart)]);
    for _ in 0..10 {
        bench.report("db", Report::StartFailed(trouble(TroubleKind::NeedsAuth)));
        assert_eq!((bench.state("db"), bench.try_call("db")), (State::NeedsAuth, Err(Reason::NeedsAuth)));
        bench.pass(secs(60));
    }
    assert_eq!((bench.breaker("db"), bench.row("db").failed_starts.0), (BreakerState::Closed, 0));
}

#[test]
fn a_reload_restarts_only_for_launch_settings_and_after_the_calls_in_flight() {
    let mut bench = Bench::one("");
    let call = bench.call("db");
    bench.configure("[servers.db]\ncommand = 'db'\ncall_timeout = '9s'");
    bench.configure("[servers.db]\ncommand = 'db'\nargs = ['new']");
    assert_eq!(bench.starts("db"), 1);
    bench.settle(call, Completion::Answered);
    assert_eq!((bench.starts("db"), bench.state("db")), (2, State::Ready));
}

#[test]
fn a_failed_lazy_server_that_a_reload_makes_eager_is_tried_without_a_call() {
    let entry = "[servers.db]\ncommand = 'db'\nrestart.attempts = 1";
    let mut bench = Bench::new(&format!("{entry}\nstart = 'lazy'"));
    bench.succeed("db");
    bench.crash("db");
    assert_eq!((bench.state("db"), bench.starts("db")), (State::Failed, 1));
    bench.configure(entry);
    assert_eq!((bench.state("db"), bench.starts("db")), (State::Ready, 2));
}

#[test]
fn calls_to_the_old_process_do_not_open_the_breaker_of_the_one_that_a_reload_brings() {
    let mut bench = Bench::one("");
    (0..3).for_each(|_| _ = bench.call("db"));
    bench.configure("[servers.db]\ncommand = 'mended'");
    bench.pass(secs(50));
    assert_eq!((bench.starts("db"), bench.breaker("db")), (2, BreakerState::Closed));
}
