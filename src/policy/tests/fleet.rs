use super::*;

/// Makes the lazy servers `a` to `d`, of which `a` may have more settings.
fn fleet(bounds: &str, settings_of_a: &str) -> Harness {
    let others: String = ["b", "c", "d"].map(|name| format!("[servers.{name}]\ncommand = 'x'\n")).concat();
    Harness::new(&format!(
        "[fleet]\n{bounds}\n[defaults]\nstart = 'lazy'\n{others}[servers.a]\ncommand = 'x'\n{settings_of_a}"
    ))
}

fn use_in_turn(harness: &mut Harness, names: &str) {
    for name in names.split(' ') {
        harness.succeed(name);
        harness.pass(secs(1));
    }
}

#[test]
fn the_least_recently_used_is_gone_before_the_newcomer_is_spawned() {
    let mut harness = fleet("max_servers = 2", "");
    use_in_turn(&mut harness, "a b a");
    harness.behaviours.insert("b".into(), Behaviour::SlowToStop);
    let call = harness.call("c");
    harness.pass(secs(300));
    assert_eq!((harness.evictions(), harness.starts("c"), harness.reason(call)), (vec!["b over_cap".into()], 0, None));
    harness.report("b", Report::Gone);
    assert!(harness.admitted(call));
}

#[test]
fn without_a_cap_the_same_calls_evict_nobody() {
    let mut harness = fleet("max_servers = 4", "");
    use_in_turn(&mut harness, "a b a c d");
    assert!(harness.evictions().is_empty() && harness.policy.fleet().running == 4);
}

#[test]
fn newcomers_are_served_in_order_of_arrival() {
    let mut harness = fleet("max_servers = 1", "");
    let calls = ["a", "d", "b", "c"].map(|name| harness.call(name));
    for (turn, &call) in calls.iter().enumerate() {
        assert_eq!(calls.iter().filter(|&&call| harness.admitted(call)).count(), turn + 1);
        assert!(harness.admitted(call));
        harness.settle(call, Completion::Answered);
    }
}

#[test]
fn a_busy_server_is_drained_after_a_third_of_the_wait_and_released_if_the_newcomer_gives_up() {
    let mut harness = fleet("max_servers = 1", "");
    let (long, newcomer) = (harness.call("a"), harness.call("b"));
    harness.happens_after(secs(10), |harness| harness.row("a").cause.is_some());
    let next = harness.call("a");
    assert!(!harness.admitted(next));
    harness.happens_after(secs(20), |harness| harness.reason(newcomer) == Some(Reason::FleetFull));
    assert!(harness.admitted(next) && harness.admitted(long) && harness.evictions().is_empty());
}

#[test]
fn an_unfinished_task_keeps_its_server_and_its_polls_pass_a_drain() {
    let mut harness = fleet("max_servers = 1\nqueue_timeout = '60s'", "");
    let call = harness.call("a");
    let request = harness.policy.instances[&call.instance].work.running[&call.number].request.clone();
    harness.act(|policy, now| policy.lease(now, call.instance, request, secs(40)));
    harness.settle(call, Completion::Answered);
    let newcomer = harness.call("b");
    harness.pass(secs(30));
    let poll = harness.ask("a", Purpose::Call(CallKind::FollowUp), "query").unwrap();
    assert!(harness.admitted(poll));
    harness.settle(poll, Completion::Answered);
    harness.happens_after(secs(10), |harness| harness.admitted(newcomer));
}

#[test]
fn pins_that_fill_the_cap_refuse_at_once() {
    let mut harness = fleet("max_servers = 1", "pinned = true");
    harness.succeed("a");
    assert_eq!(harness.try_call("b"), Err(Reason::FleetFull));
}

#[test]
fn a_missing_program_evicts_nobody() {
    let mut harness = fleet("max_servers = 1", "");
    harness.behaviours.insert("b".into(), Behaviour::Missing);
    harness.succeed("a");
    assert!(harness.try_call("b") == Err(Reason::Unavailable) && harness.evictions().is_empty());
}

#[test]
fn a_server_that_keeps_failing_to_start_evicts_at_most_once_a_cooldown() {
    let mut harness = fleet("max_servers = 1", "restart = { attempts = 1000, backoff = '1ms', max_backoff = '1ms' }");
    harness.behaviours.insert("a".into(), Behaviour::DiesAtStart);
    for _ in 0..150 {
        harness.succeed("b");
        harness.pass(secs(1));
        assert_eq!(harness.try_call("a"), Err(Reason::Unavailable));
    }
    assert_eq!(harness.evictions().len(), 3);
}

#[test]
fn a_private_instance_of_a_connected_agent_goes_last_and_leaves_with_its_agent() {
    let mut harness = fleet("max_servers = 2", "scope = 'client'");
    use_in_turn(&mut harness, "a@ann b c");
    harness.act(|policy, now| policy.agent_left(now, &"ann".into()));
    assert_eq!(harness.evictions(), ["b over_cap", "a agent_left"]);
}

#[test]
fn an_idle_server_is_reaped_although_it_is_probed() {
    let mut harness = fleet("max_servers = 4", "idle_timeout = '100s'");
    harness.succeed("a");
    harness.happens_after(secs(100), |harness| harness.evictions() == ["a idle"]);
    assert_eq!(harness.probes("a"), 3);
}

const SMALL_HOST: &str = "max_servers = 8\nmax_memory = '300MiB'\nserver_memory = '50MiB'";

#[test]
fn growth_sheds_in_the_same_order_but_never_the_last_server() {
    let mut harness = fleet(SMALL_HOST, "");
    use_in_turn(&mut harness, "a b c");
    [("a", 50), ("b", 50), ("c", 240)].into_iter().for_each(|(name, size)| harness.measure(name, size));
    assert_eq!(harness.evictions(), ["a over_memory"]);
    harness.measure("c", 290);
    harness.measure("c", 900);
    assert_eq!((harness.evictions().len(), harness.state("c")), (2, State::Ready));
}

#[test]
fn a_server_that_outgrows_the_whole_budget_is_shed_alone_even_if_it_is_busy() {
    let mut harness = fleet(SMALL_HOST, "");
    use_in_turn(&mut harness, "a b c");
    ["a", "b", "c"].into_iter().for_each(|name| harness.measure(name, 50));
    let call = harness.call("c");
    (0..2).for_each(|_| harness.measure("c", 301));
    assert!(harness.evictions().is_empty());
    harness.settle(call, Completion::Answered);
    harness.succeed("c");
    assert_eq!((harness.evictions(), harness.starts("c")), (vec!["c over_memory".into()], 2));
}

#[test]
fn a_server_that_is_larger_than_the_budget_from_its_start_may_run_alone() {
    let mut harness = fleet(SMALL_HOST, "");
    use_in_turn(&mut harness, "a b");
    harness.measure("b", 301);
    assert_eq!(harness.evictions(), ["a over_memory"]);
}

#[test]
fn a_leak_past_its_own_limit_is_drained_and_restarted_and_evicts_nobody_else() {
    let mut harness = fleet(SMALL_HOST, "memory_limit = '100MiB'");
    harness.succeed("b");
    let call = harness.call("a");
    harness.measure("a", 101);
    assert!(harness.evictions().is_empty());
    harness.settle(call, Completion::Answered);
    assert_eq!((harness.evictions(), harness.starts("a")), (vec!["a over_limit".into()], 2));
}

#[test]
fn a_size_once_grown_to_does_not_bar_a_server_for_good() {
    let mut harness = fleet(SMALL_HOST, "pinned = true");
    use_in_turn(&mut harness, "a b");
    [("a", 100), ("b", 250)].into_iter().for_each(|(name, size)| harness.measure(name, size));
    assert_eq!(harness.try_call("b"), Err(Reason::FleetFull));
    harness.pass(secs(60));
    assert!((0..2).any(|_| harness.try_call("b").is_ok()));
}

#[test]
fn eight_start_at_once_and_a_hung_start_gives_up_its_place() {
    let names: Vec<_> = (0..10).map(|number| format!("s{number}")).collect();
    let toml: String = names.iter().map(|name| format!("[servers.{name}]\ncommand = '{name}'\n")).collect();
    let behaviours: Vec<_> = names.iter().map(|name| (name.as_str(), Behaviour::SlowToStart)).collect();
    let mut harness = Harness::with_behaviours(&toml, &behaviours);
    assert_eq!(harness.policy.fleet().running, 8);
    harness.happens_after(secs(10), |harness| harness.policy.fleet().running == 10);
}

#[test]
fn an_operators_eviction_waits_for_calls_in_flight() {
    let mut harness = Harness::one("");
    let call = harness.call("db");
    let operator_request = harness.evict("db");
    assert!(!harness.decisions.contains_key(&operator_request));
    harness.settle(call, Completion::Answered);
    assert!(
        matches!(harness.decisions[&operator_request], Decision::Finish(Ok(_)))
            && harness.state("db") == State::Stopped
    );
}

#[test]
fn leaks_under_use_spend_no_restart_budget_but_a_server_that_starts_too_large_backs_off() {
    let mut harness = Harness::one("memory_limit = '100MiB'");
    for _ in 0..10 {
        harness.succeed("db");
        harness.pass(secs(1));
        harness.measure("db", 101);
    }
    assert_eq!((harness.state("db"), harness.starts("db")), (State::Ready, 11));
    (0..2).for_each(|_| harness.measure("db", 101));
    assert_eq!(harness.state("db"), State::Backoff);
}

#[test]
fn an_eager_server_whose_restart_found_no_room_comes_back_when_there_is() {
    let mut harness = fleet("max_servers = 1", "start = 'eager'");
    harness.call("a");
    let newcomer = harness.call("b");
    harness.crash("a");
    harness.settle(newcomer, Completion::Answered);
    harness.evict("b");
    harness.happens_after(secs(60), |harness| harness.state("a") == State::Ready);
}

#[test]
fn calls_past_the_bound_on_waiting_are_refused_at_once() {
    let mut harness = Harness::one("max_in_flight = 1");
    for _ in 0..=waiting::MAX_WAITING {
        harness.call("db");
    }
    assert_eq!(harness.try_call("db"), Err(Reason::Busy));
}

#[test]
fn past_the_bound_on_instances_a_stopped_one_is_forgotten_or_the_call_refused() {
    let mut harness = Harness::new("[servers.db]\nurl = 'http://127.0.0.1:1/'\nscope = 'client'");
    let settings = harness.policy.servers["db"].clone();
    for number in 1..configure::MAX_INSTANCES as u64 {
        let (id, key) = (InstanceId(u64::MAX - number), key(&format!("db@{number}")));
        let ready = Instance { phase: Phase::Ready, ..Instance::new(id, key, settings.clone(), harness.now) };
        harness.policy.instances.insert(id, ready);
    }
    harness.succeed("db@last");
    assert_eq!(harness.try_call("db@more"), Err(Reason::FleetFull));
    harness.evict("db@last");
    harness.succeed("db@more");
    assert_eq!((harness.policy.instances.len(), harness.policy.id(&key("db@last"))), (configure::MAX_INSTANCES, None));
}

#[test]
fn a_queued_server_that_a_reload_makes_remote_serves_its_call_though_it_is_to_be_evicted() {
    let bounds = "[fleet]\nmax_servers = 1\n[defaults]\nstart = 'lazy'\n[servers.a]\ncommand = 'x'\n";
    let mut harness = Harness::new(&format!("{bounds}[servers.b]\ncommand = 'x'"));
    harness.call("a");
    let call = harness.call("b");
    harness.evict("b");
    harness.configure(&format!("{bounds}[servers.b]\nurl = 'http://127.0.0.1:1/'"));
    assert!(harness.admitted(call));
}
