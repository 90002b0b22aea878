use super::*;

/// Lazy servers `a` to `d`, of which `a` may have more settings.
fn fleet(bounds: &str, settings_of_a: &str) -> Bench {
    let others: String = ["b", "c", "d"].map(|name| format!("[servers.{name}]\ncommand = 'x'\n")).concat();
    Bench::new(&format!(
        "[fleet]\n{bounds}\n[defaults]\nstart = 'lazy'\n{others}[servers.a]\ncommand = 'x'\n{settings_of_a}"
    ))
}

fn use_in_turn(bench: &mut Bench, names: &str) {
    for name in names.split(' ') {
        bench.succeed(name);
        bench.pass(secs(1));
    }
}

#[test]
fn the_least_recently_used_is_gone_before_the_newcomer_is_spawned() {
    let mut bench = fleet("max_servers = 2", "");
    use_in_turn(&mut bench, "a b a");
    bench.habits.insert("b".into(), Habit::SlowToStop);
    let call = bench.call("c");
    bench.pass(secs(300));
    assert_eq!((bench.evictions(), bench.starts("c"), bench.reason(call)), (vec!["b over_cap".into()], 0, None));
    bench.report("b", Report::Gone);
    assert!(bench.admitted(call));
}

#[test]
fn without_a_cap_the_same_calls_evict_nobody() {
    let mut bench = fleet("max_servers = 4", "");
    use_in_turn(&mut bench, "a b a c d");
    assert!(bench.evictions().is_empty() && bench.policy.fleet().running == 4);
}

#[test]
fn newcomers_are_served_in_order_of_arrival() {
    let mut bench = fleet("max_servers = 1", "");
    let calls = ["a", "d", "b", "c"].map(|name| bench.call(name));
    for (turn, &call) in calls.iter().enumerate() {
        assert_eq!(calls.iter().filter(|&&call| bench.admitted(call)).count(), turn + 1);
        assert!(bench.admitted(call));
        bench.settle(call, Completion::Answered);
    }
}

#[test]
fn a_busy_server_is_drained_after_a_third_of_the_wait_and_released_if_the_newcomer_gives_up() {
    let mut bench = fleet("max_servers = 1", "");
    let (long, newcomer) = (bench.call("a"), bench.call("b"));
    bench.happens_after(secs(10), |bench| bench.row("a").cause.is_some());
    let next = bench.call("a");
    assert!(!bench.admitted(next));
    bench.happens_after(secs(20), |bench| bench.reason(newcomer) == Some(Reason::FleetFull));
    assert!(bench.admitted(next) && bench.admitted(long) && bench.evictions().is_empty());
}

#[test]
fn an_unfinished_task_keeps_its_server_and_its_polls_pass_a_drain() {
    let mut bench = fleet("max_servers = 1\nqueue_timeout = '60s'", "");
    let call = bench.call("a");
    let demand = bench.policy.instances[&call.instance].work.running[&call.number].demand.clone();
    bench.act(|policy, now| policy.lease(now, call.instance, demand, secs(40)));
    bench.settle(call, Completion::Answered);
    let newcomer = bench.call("b");
    bench.pass(secs(30));
    let poll = bench.ask("a", Purpose::Call(CallKind::FollowUp), "query").unwrap();
    assert!(bench.admitted(poll));
    bench.settle(poll, Completion::Answered);
    bench.happens_after(secs(10), |bench| bench.admitted(newcomer));
}

#[test]
fn pins_that_fill_the_cap_refuse_at_once() {
    let mut bench = fleet("max_servers = 1", "pinned = true");
    bench.succeed("a");
    assert_eq!(bench.try_call("b"), Err(Reason::FleetFull));
}

#[test]
fn a_missing_program_evicts_nobody() {
    let mut bench = fleet("max_servers = 1", "");
    bench.habits.insert("b".into(), Habit::Missing);
    bench.succeed("a");
    assert!(bench.try_call("b") == Err(Reason::Unavailable) && bench.evictions().is_empty());
}

#[test]
fn a_server_that_keeps_failing_to_start_evicts_at_most_once_a_cooldown() {
    let mut bench = fleet("max_servers = 1", "restart = { attempts = 1000, backoff = '1ms', max_backoff = '1ms' }");
    bench.habits.insert("a".into(), Habit::DiesAtStart);
    for _ in 0..150 {
        bench.succeed("b");
        bench.pass(secs(1));
        assert_eq!(bench.try_call("a"), Err(Reason::Unavailable));
    }
    assert_eq!(bench.evictions().len(), 3);
}

#[test]
fn a_private_instance_of_a_connected_agent_goes_last_and_leaves_with_its_agent() {
    let mut bench = fleet("max_servers = 2", "scope = 'client'");
    use_in_turn(&mut bench, "a@ann b c");
    bench.act(|policy, now| policy.agent_left(now, &"ann".into()));
    assert_eq!(bench.evictions(), ["b over_cap", "a agent_left"]);
}

#[test]
fn an_idle_server_is_reaped_although_it_is_probed() {
    let mut bench = fleet("max_servers = 4", "idle_timeout = '100s'");
    bench.succeed("a");
    bench.happens_after(secs(100), |bench| bench.evictions() == ["a idle"]);
    assert_eq!(bench.probes("a"), 3);
}

const SMALL_HOST: &str = "max_servers = 8\nmax_memory = '300MiB'\nserver_memory = '50MiB'";

#[test]
fn growth_sheds_in_the_same_order_but_never_the_last_server() {
    let mut bench = fleet(SMALL_HOST, "");
    use_in_turn(&mut bench, "a b c");
    [("a", 50), ("b", 50), ("c", 240)].into_iter().for_each(|(name, size)| bench.weigh(name, size));
    assert_eq!(bench.evictions(), ["a over_memory"]);
    bench.weigh("c", 900);
    assert_eq!((bench.evictions().len(), bench.state("c")), (2, State::Ready));
}

#[test]
fn a_leak_past_its_own_limit_is_drained_and_restarted_and_evicts_nobody_else() {
    let mut bench = fleet(SMALL_HOST, "memory_limit = '100MiB'");
    bench.succeed("b");
    let call = bench.call("a");
    bench.weigh("a", 101);
    assert!(bench.evictions().is_empty());
    bench.settle(call, Completion::Answered);
    assert_eq!((bench.evictions(), bench.starts("a")), (vec!["a over_limit".into()], 2));
}

#[test]
fn a_size_once_grown_to_does_not_bar_a_server_for_good() {
    let mut bench = fleet(SMALL_HOST, "pinned = true");
    use_in_turn(&mut bench, "a b");
    [("a", 100), ("b", 250)].into_iter().for_each(|(name, size)| bench.weigh(name, size));
    assert_eq!(bench.try_call("b"), Err(Reason::FleetFull));
    bench.pass(secs(60));
    assert!((0..2).any(|_| bench.try_call("b").is_ok()));
}

#[test]
fn eight_start_at_once_and_a_hung_start_gives_up_its_place() {
    let names: Vec<_> = (0..10).map(|number| format!("s{number}")).collect();
    let toml: String = names.iter().map(|name| format!("[servers.{name}]\ncommand = 'x'\n")).collect();
    let habits: Vec<_> = names.iter().map(|name| (name.as_str(), Habit::SlowToStart)).collect();
    let mut bench = Bench::with_habits(&toml, &habits);
    assert_eq!(bench.policy.fleet().running, 8);
    bench.happens_after(secs(10), |bench| bench.policy.fleet().running == 10);
}

#[test]
fn an_operators_eviction_waits_for_calls_in_flight() {
    let mut bench = Bench::one("");
    let call = bench.call("db");
    let errand = bench.evict("db");
    assert!(!bench.decisions.contains_key(&errand));
    bench.settle(call, Completion::Answered);
    assert!(matches!(bench.decisions[&errand], Decision::Finish(Ok(_))) && bench.state("db") == State::Stopped);
}

#[test]
fn leaks_under_use_spend_no_restart_budget_but_a_server_that_starts_too_large_backs_off() {
    let mut bench = Bench::one("memory_limit = '100MiB'");
    for _ in 0..10 {
        bench.succeed("db");
        bench.pass(secs(1));
        bench.weigh("db", 101);
    }
    assert_eq!((bench.state("db"), bench.starts("db")), (State::Ready, 11));
    (0..2).for_each(|_| bench.weigh("db", 101));
    assert_eq!(bench.state("db"), State::Backoff);
}

#[test]
fn an_eager_server_whose_restart_found_no_room_comes_back_when_there_is() {
    let mut bench = fleet("max_servers = 1", "start = 'eager'");
    bench.call("a");
    let newcomer = bench.call("b");
    bench.crash("a");
    bench.settle(newcomer, Completion::Answered);
    bench.evict("b");
    bench.happens_after(secs(60), |bench| bench.state("a") == State::Ready);
}

#[test]
fn calls_past_the_bound_on_waiting_are_refused_at_once() {
    let mut bench = Bench::one("max_in_flight = 1");
    for _ in 0..=calls::MAX_WAITING {
        bench.call("db");
    }
    assert_eq!(bench.try_call("db"), Err(Reason::Busy));
}

#[test]
fn past_the_bound_on_instances_a_stopped_one_is_forgotten_or_the_call_refused() {
    let mut bench = Bench::new("[servers.db]\nurl = 'http://127.0.0.1:1/'\nscope = 'client'");
    let settings = bench.policy.servers["db"].clone();
    for number in 1..configure::MAX_INSTANCES as u64 {
        let (id, key) = (InstanceId(u64::MAX - number), key(&format!("db@{number}")));
        let ready = Instance { phase: Phase::Ready, ..Instance::new(id, key, settings.clone(), bench.now) };
        bench.policy.instances.insert(id, ready);
    }
    bench.succeed("db@last");
    assert_eq!(bench.try_call("db@more"), Err(Reason::FleetFull));
    bench.evict("db@last");
    bench.succeed("db@more");
    assert_eq!((bench.policy.instances.len(), bench.policy.id(&key("db@last"))), (configure::MAX_INSTANCES, None));
}

#[test]
fn a_queued_server_that_a_reload_makes_remote_serves_its_call_though_it_is_to_be_evicted() {
    let bounds = "[fleet]\nmax_servers = 1\n[defaults]\nstart = 'lazy'\n[servers.a]\ncommand = 'x'\n";
    let mut bench = Bench::new(&format!("{bounds}[servers.b]\ncommand = 'x'"));
    bench.call("a");
    let call = bench.call("b");
    bench.evict("b");
    bench.configure(&format!("{bounds}[servers.b]\nurl = 'http://127.0.0.1:1/'"));
    assert!(bench.admitted(call));
}
