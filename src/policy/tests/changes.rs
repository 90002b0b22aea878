//! Reloads that are proved, rolled back or done by overlap. The test says how each start ends.

use super::*;

const OVERLAP: &str = "rollout = 'overlap'";

fn db(command: &str, settings: &str) -> String {
    format!("[servers.db]\ncommand = '{command}'\n{settings}")
}

impl Harness {
    /// Makes a fleet in which `db` serves with the command `old`, and waits to be told how its next starts end.
    fn serving(settings: &str) -> Self {
        let mut harness = Self::new(&db("old", settings));
        harness.behaviours.insert("db".into(), Behaviour::SlowToStart);
        harness
    }

    fn reload(&mut self, toml: &str) {
        let config = config::parse(toml, Path::new("/config.toml")).unwrap();
        let reload = Reload { proves: true, ..Reload::default() };
        self.act(|policy, now| policy.reload(now, &config, config.fleet.caps(Some(64 << 30)), &reload));
    }

    fn command(&self, name: &str) -> String {
        self.policy.settings(&key(name)).unwrap().launch.command.clone().unwrap()
    }

    fn rollbacks(&self) -> usize {
        self.events.iter().filter(|event| event.kind == EventKind::RolledBack).count()
    }
}

#[test]
fn a_call_waits_through_a_failed_trial_and_is_served_by_the_old_settings() {
    let mut harness = Harness::serving("");
    harness.reload(&db("new", ""));
    let call = harness.call("db");
    assert_eq!(harness.command("db"), "new");
    harness.crash("db");
    assert_eq!((harness.command("db").as_str(), harness.rollbacks()), ("old", 1));
    assert!(!harness.decisions.contains_key(&call));
    harness.report("db", linked());
    assert!(harness.admitted(call) && harness.row("db").stale.is_some());
}

#[test]
fn a_stale_server_starts_as_it_did_until_the_file_is_put_back_which_restarts_nothing() {
    let mut harness = Harness::serving("");
    harness.reload(&db("new", ""));
    harness.crash("db");
    harness.report("db", linked());
    harness.upgrade(&db("new", ""));
    harness.crash("db");
    assert_eq!(harness.command("db"), "old");
    harness.report("db", linked());

    let starts = harness.starts("db");
    harness.reload(&db("old", ""));
    assert_eq!((harness.row("db").stale, harness.starts("db")), (None, starts));
}

#[test]
fn each_reload_tries_the_file_again_and_the_symptom_lasts_until_it_passes() {
    let mut harness = Harness::serving("");
    harness.reload(&db("new", ""));
    harness.crash("db");
    harness.report("db", linked());
    harness.reload(&db("new", ""));
    assert!(harness.command("db") == "new" && harness.row("db").stale.is_some());
    harness.report("db", linked());
    assert!(harness.row("db").stale.is_none() && harness.policy.fallback(&"db".into()).is_none());
}

#[test]
fn a_second_bad_reload_during_a_trial_still_goes_back_to_what_served() {
    let mut harness = Harness::serving("");
    harness.reload(&db("bad", ""));
    harness.reload(&db("worse", ""));
    harness.crash("db");
    assert_eq!(harness.command("db"), "old");
}

#[test]
fn old_settings_that_fail_too_spend_the_budget_as_usual() {
    let mut harness = Harness::serving("");
    harness.behaviours.insert("db".into(), Behaviour::DiesAtStart);
    harness.reload(&db("new", ""));
    assert!(harness.policy.fallback(&"db".into()).unwrap().old_error.is_some());
    assert!(harness.state("db") == State::Backoff && !harness.policy.is_on_trial(&key("db")));
}

#[test]
fn a_program_that_is_missing_stops_nothing() {
    let mut harness = Harness::serving("");
    harness.behaviours.insert("db".into(), Behaviour::Missing);
    harness.reload(&db("typo", ""));
    assert_eq!((harness.rollbacks(), harness.starts("db"), harness.state("db")), (1, 1, State::Ready));
}

#[test]
fn a_bad_change_is_tried_on_one_instance_and_a_good_one_reaches_all() {
    let scoped = |command| db(command, "scope = 'client'");
    let mut harness = Harness::new(&scoped("old"));
    for name in ["db@a", "db@b"] {
        harness.succeed(name);
        harness.pass(secs(1));
    }
    harness.behaviours.insert("db@a".into(), Behaviour::SlowToStart);
    harness.reload(&scoped("bad"));
    harness.crash("db@a");
    harness.report("db@a", linked());
    harness.succeed("db@c");
    assert_eq!((harness.starts("db@b"), harness.command("db@c").as_str()), (1, "old"));

    harness.behaviours.clear();
    harness.reload(&scoped("good"));
    assert!(["db@a", "db@b", "db@c"].iter().all(|name| harness.command(name) == "good"));
    assert!(harness.policy.fallback(&"db".into()).is_none());
}

#[test]
fn under_overlap_no_call_waits_and_the_old_process_finishes_its_own() {
    let mut harness = Harness::serving(OVERLAP);
    harness.reload(&db("new", OVERLAP));
    let on_old = harness.call("db");
    assert!(harness.admitted(on_old));
    harness.report("db", linked());
    let on_new = harness.call("db");
    assert!(harness.admitted(on_new));
    assert_eq!((harness.command("db").as_str(), harness.policy.fleet().running), ("new", 2));
    harness.settle(on_old, Completion::Answered);
    assert_eq!((harness.policy.fleet().running, harness.state("db")), (1, State::Ready));
    assert_eq!((harness.row("db").restarts, harness.row("db").reconnects), (1, 0));
}

#[test]
fn a_candidate_that_hangs_is_rolled_back_at_its_start_timeout() {
    let mut harness = Harness::serving(OVERLAP);
    let first = harness.lives["db"];
    harness.behaviours.insert("db".into(), Behaviour::SlowToStart);
    harness.reload(&db("new", &format!("{OVERLAP}\nstart_timeout = '9s'")));
    harness.happens_after(secs(9), |harness| harness.rollbacks() == 1);
    assert!(harness.policy.is_current(first) && harness.policy.fleet().running == 1);
}

#[test]
fn an_overlap_with_no_room_or_on_the_same_port_is_a_replacement() {
    for rest in ["[fleet]\nmax_servers = 1", "url = 'http://127.0.0.1:8000/mcp'"] {
        let settings = format!("{OVERLAP}\n{rest}");
        let mut harness = Harness::serving(&settings);
        harness.reload(&db("new", &settings));
        assert_eq!((harness.state("db"), harness.policy.fleet().running), (State::Starting, 1), "{rest}");
    }
}

#[test]
fn a_candidate_that_outgrows_the_free_memory_evicts_nobody() {
    let settings = format!("{OVERLAP}\n[servers.other]\ncommand = 'other'\n[fleet]\nmax_memory = '1GiB'");
    let mut harness = Harness::serving(&settings);
    harness.measure("db", 100);
    harness.measure("other", 100);
    harness.reload(&db("new", &settings));
    assert_eq!(harness.policy.fleet().running, 3);
    harness.measure("db", 900);
    assert_eq!((harness.policy.fleet().running, harness.evictions()), (2, Vec::new()));
}

#[test]
fn an_overlap_does_not_take_the_room_of_a_server_that_is_restarting() {
    let settings = format!("{OVERLAP}\n[servers.other]\ncommand = 'other'\n[fleet]\nmax_servers = 2");
    let mut harness = Harness::serving(&settings);
    harness.behaviours.insert("other".into(), Behaviour::SlowToStop);
    harness.crash("other");
    harness.reload(&db("new", &settings));
    assert_eq!(harness.state("db"), State::Starting);
}

#[test]
fn a_trial_whose_room_a_called_server_has_taken_still_comes_to_a_verdict() {
    let others = "[servers.idle]\ncommand = 'idle'\n[servers.late]\ncommand = 'late'\nstart = 'lazy'\n";
    let settings = format!("{others}[fleet]\nmax_servers = 2");
    let mut harness = Harness::serving(&settings);
    harness.succeed("idle");
    harness.behaviours.insert("db".into(), Behaviour::SlowToStop);
    harness.reload(&db("new", &settings));
    let call = harness.call("late");
    harness.behaviours.insert("db".into(), Behaviour::SlowToStart);
    harness.report("db", Report::Gone);
    assert!(harness.admitted(call));
    assert_eq!((harness.state("db"), harness.command("db").as_str()), (State::Starting, "new"));
    assert_eq!(harness.evictions(), ["idle over_cap"]);
}

#[test]
fn a_trial_goes_on_through_an_upgrade() {
    for settings in ["", OVERLAP] {
        let mut harness = Harness::serving(settings);
        harness.reload(&db("new", settings));
        harness.upgrade(&db("new", settings));
        assert_eq!(harness.starts("db"), 3);
        harness.crash("db");
        assert_eq!((harness.command("db").as_str(), harness.rollbacks()), ("old", 1));
    }
}
