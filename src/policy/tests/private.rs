use super::*;

const SERVERS: &str = "[servers.own]\ncommand = 'own'\nscope = 'client'\n[servers.db]\ncommand = 'db'\nstart = 'lazy'\n\
                       [servers.web]\ncommand = 'web'\nstart = 'lazy'";

fn fleet_of(cap: usize) -> Harness {
    Harness::new(&format!("fleet.max_servers = {cap}\n{SERVERS}"))
}

fn start_early(harness: &mut Harness, name: &str) {
    harness.ask(name, Purpose::Link(Room::Free), "").ok();
}

#[test]
fn a_private_instance_gives_way_first_until_it_has_served_a_call_and_last_after_that() {
    for (has_served, evicted) in [(false, "own over_cap"), (true, "db over_cap")] {
        let mut harness = fleet_of(2);
        harness.succeed("db");
        harness.pass(secs(60));
        start_early(&mut harness, "own@a");
        if has_served {
            harness.succeed("own@a");
        }
        harness.succeed("web");
        assert_eq!(harness.evictions(), [evicted]);
    }
}

#[test]
fn an_early_start_that_is_still_under_way_gives_way_at_once() {
    let mut harness = fleet_of(1);
    harness.behaviours.insert("own@a".into(), Behaviour::SlowToStart);
    start_early(&mut harness, "own@a");
    harness.succeed("db");
    assert_eq!((harness.state("own@a"), harness.starts("own@a")), (State::Stopped, 1));
}

#[test]
fn an_early_start_evicts_nobody_not_even_another_unused_instance() {
    let mut harness = fleet_of(1);
    start_early(&mut harness, "own@a");
    start_early(&mut harness, "own@b");
    assert!(harness.evictions().is_empty() && harness.starts("own@b") == 0);
}

#[test]
fn an_eager_server_takes_the_room_of_an_unused_private_instance_but_not_of_a_used_one() {
    for (has_served, state) in [(false, State::Ready), (true, State::Stopped)] {
        let mut harness = fleet_of(1);
        start_early(&mut harness, "own@a");
        if has_served {
            harness.succeed("own@a");
        }
        harness.configure(&format!("fleet.max_servers = 1\n{SERVERS}\n[servers.new]\ncommand = 'new'"));
        assert_eq!(harness.state("new"), state);
    }
}

fn with_slow_siblings() -> Harness {
    let mut harness = fleet_of(8);
    for name in ["own@a", "own@b", "own@c"] {
        harness.behaviours.insert(name.into(), Behaviour::SlowToStart);
        harness.call(name);
    }
    harness
}

fn starts(harness: &Harness) -> [usize; 3] {
    ["own@a", "own@b", "own@c"].map(|name| harness.starts(name))
}

#[test]
fn siblings_wait_for_the_first_handshake_and_then_start_together() {
    let mut harness = with_slow_siblings();
    harness.succeed("db");
    harness.pass(secs(100));
    assert_eq!(
        (starts(&harness), harness.state("own@b"), harness.row("own@b").waiting),
        ([1, 0, 0], State::Starting, 1)
    );
    harness.report("own@a", linked());
    assert_eq!(starts(&harness), [1, 1, 1]);
}

#[test]
fn when_the_first_start_fails_one_sibling_goes_next() {
    let mut harness = with_slow_siblings();
    harness.crash("own@a");
    assert_eq!(starts(&harness), [1, 1, 0]);
}

#[test]
fn a_sibling_waits_no_longer_than_its_start_timeout() {
    let mut harness = with_slow_siblings();
    harness.happens_after(secs(120), |harness| harness.starts("own@c") == 1);
}
