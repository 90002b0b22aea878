use super::*;

fn dying(settings: &str) -> Harness {
    Harness::with_behaviours(&format!("[servers.db]\ncommand = 'db'\n{settings}"), &[("db", Behaviour::DiesAtStart)])
}

#[test]
fn the_first_restart_is_immediate_and_later_ones_back_off() {
    let mut harness = dying("restart = { attempts = 10, backoff = '4s', max_backoff = '10s' }");
    assert_eq!(harness.starts("db"), 2);
    for (starts, longest) in [(3, secs(4)), (4, secs(8)), (5, secs(10)), (6, secs(10))] {
        let refusal = harness.ask("db", Purpose::Call(CallKind::Fresh), "query").unwrap_err();
        let wait = harness.row("db").when(crate::snapshot::Step::Start).unwrap() - harness.now;
        assert!(refusal.reason == Reason::Unavailable && refusal.retry_after_ms.is_some());
        assert!((longest * 3 / 4..=longest).contains(&wait), "{wait:?}");
        harness.happens_after(wait, |harness| harness.starts("db") == starts);
    }
}

#[test]
fn a_failed_eager_server_is_tried_for_ever_and_its_breaker_closes_when_it_starts() {
    let mut harness = dying("restart = { attempts = 2 }\nbreaker = { cooldown = '10h' }");
    assert_eq!((harness.state("db"), harness.breaker("db")), (State::Failed, BreakerState::Open));
    harness.happens_after(secs(3600), |harness| harness.starts("db") == 62);
    harness.behaviours.clear();
    harness.happens_after(secs(60), |harness| harness.breaker("db") == BreakerState::Closed);
}

#[test]
fn a_failed_lazy_server_is_tried_by_its_next_trial() {
    let mut harness = dying("start = 'lazy'\nrestart = { attempts = 1 }");
    assert_eq!(harness.try_call("db"), Err(Reason::Unavailable));
    harness.behaviours.clear();
    assert_eq!(harness.try_call("db"), Err(Reason::CircuitOpen));
    harness.pass(secs(600));
    assert_eq!(harness.starts("db"), 1);
    harness.succeed("db");
}

#[test]
fn a_server_that_was_crashing_comes_back_half_open() {
    let mut harness = Harness::one("restart = { attempts = 2, max_backoff = '5s' }");
    (0..2).for_each(|_| harness.crash("db"));
    harness.happens_after(secs(5), |harness| harness.breaker("db") == BreakerState::HalfOpen);
}

#[test]
fn a_restart_does_not_close_a_breaker_that_calls_opened() {
    let mut harness = Harness::one("breaker = { failures = 1 }");
    harness.fail("db");
    harness.crash("db");
    assert_eq!((harness.state("db"), harness.breaker("db")), (State::Ready, BreakerState::Open));
}

#[test]
fn only_staying_up_refills_the_budget() {
    let mut harness = Harness::one("");
    harness.crash("db");
    harness.succeed("db");
    harness.happens_after(secs(30), |harness| harness.row("db").failed_starts.0 == 0);
}

#[test]
fn a_slow_start_is_bounded_by_its_own_timeout_and_not_by_the_calls() {
    let toml = "[servers.db]\ncommand = 'db'\nstart = 'lazy'";
    let mut harness = Harness::with_behaviours(toml, &[("db", Behaviour::SlowToStart)]);
    let call = harness.call("db");
    harness.happens_after(secs(120), |harness| harness.reason(call) == Some(Reason::Unavailable));
}

#[test]
fn a_report_from_an_earlier_life_changes_nothing() {
    let mut harness = Harness::one("");
    let old = harness.lives["db"];
    harness.crash("db");
    let (before, events) = (harness.row("db"), harness.events.len());
    for report in [Report::Dying, Report::Died("late".into()), Report::LinkLost("late".into()), Report::Gone, linked()]
    {
        harness.act(|policy, now| policy.report(now, old, report));
    }
    harness.act(|policy, now| policy.measured(now, [(old, 1 << 40)]));
    assert_eq!((harness.row("db"), harness.events.len()), (before, events));
}

#[test]
fn no_deadline_fires_after_a_cancel_an_eviction_or_a_shutdown() {
    let mut harness = Harness::new("[servers.a]\ncommand = 'a'\n[servers.b]\ncommand = 'b'");
    let cancelled = harness.call("a");
    harness.settle(cancelled, Completion::Cancelled);
    (0..2).for_each(|_| harness.crash("a"));
    harness.evict("a");
    let orders = harness.count("a", |_| true);
    harness.pass(secs(3600));
    assert!(harness.refusal(cancelled).is_none() && harness.count("a", |_| true) == orders);
    harness.act(Policy::shut_down);
    let orders = harness.orders.len();
    harness.pass(secs(3600));
    assert_eq!((harness.orders.len(), harness.policy.next_deadline()), (orders, None));
}

#[test]
fn a_refused_credential_spends_no_budget_and_opens_no_breaker() {
    let mut harness =
        Harness::with_behaviours("[servers.db]\nurl = 'http://127.0.0.1:1/'", &[("db", Behaviour::SlowToStart)]);
    for _ in 0..10 {
        harness.report("db", Report::StartFailed(error(InstanceErrorKind::NeedsAuth)));
        assert_eq!((harness.state("db"), harness.try_call("db")), (State::NeedsAuth, Err(Reason::NeedsAuth)));
        harness.pass(secs(60));
    }
    assert_eq!((harness.breaker("db"), harness.row("db").failed_starts.0), (BreakerState::Closed, 0));
}

#[test]
fn a_reload_restarts_only_for_launch_settings_and_after_the_calls_in_flight() {
    let mut harness = Harness::one("");
    let call = harness.call("db");
    harness.configure("[servers.db]\ncommand = 'db'\ncall_timeout = '9s'");
    harness.configure("[servers.db]\ncommand = 'db'\nargs = ['new']");
    assert_eq!(harness.starts("db"), 1);
    harness.settle(call, Completion::Answered);
    assert_eq!((harness.starts("db"), harness.state("db")), (2, State::Ready));
}

#[test]
fn a_failed_lazy_server_that_a_reload_makes_eager_is_tried_without_a_call() {
    let entry = "[servers.db]\ncommand = 'db'\nrestart.attempts = 1";
    let mut harness = Harness::new(&format!("{entry}\nstart = 'lazy'"));
    harness.succeed("db");
    harness.crash("db");
    assert_eq!((harness.state("db"), harness.starts("db")), (State::Failed, 1));
    harness.configure(entry);
    assert_eq!((harness.state("db"), harness.starts("db")), (State::Ready, 2));
}

#[test]
fn calls_to_the_old_process_do_not_open_the_breaker_of_the_one_that_a_reload_brings() {
    let mut harness = Harness::one("");
    (0..3).for_each(|_| _ = harness.call("db"));
    harness.configure("[servers.db]\ncommand = 'mended'");
    harness.pass(secs(50));
    assert_eq!((harness.starts("db"), harness.breaker("db")), (2, BreakerState::Closed));
}
