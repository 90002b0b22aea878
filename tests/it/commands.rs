//! The operators' commands: what they print, what they do and how they exit.

use std::fs::File;
use std::os::unix::net::UnixStream;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::harness::*;

fn ready(lab: &Lab, settings: &str) -> (Warden, Mock) {
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(settings));
    warden.expect("db", json!({"state": "ready"}));
    (warden, db)
}

#[track_caller]
fn assert_fails(run: Run, code: i32, words: &str) {
    assert!(run.code == Some(code) && run.stderr.contains(words) && run.stdout.is_empty(), "{run:?}");
}

fn follow(lab: &Lab, arguments: &[&str]) -> Process {
    let [stdout, stderr] = ["followed", "notes"].map(|name| File::create(lab.path(name)).unwrap());
    Process::spawn(lab.command(arguments).stdout(stdout).stderr(stderr))
}

/// Every path to a value that is no object or array.
fn fields(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Object(members) => members.iter().flat_map(|(key, it)| fields(it, &format!("{path}.{key}"))).collect(),
        Value::Array(items) => items.iter().flat_map(|item| fields(item, &format!("{path}[]"))).collect(),
        _ => vec![path.to_owned()],
    }
}

#[test]
fn status_json_keeps_its_promised_fields() {
    let lab = Lab::new();
    let (warden, db) = ready(&lab, "");
    let status = warden.status();
    let promised = ".schema .generation .fleet.running .fleet.max_servers .fleet.memory_bytes .fleet.max_memory_bytes
        .fleet.queued .fleet.next_out.name .servers[].name .servers[].instance .servers[].state .servers[].pid
        .servers[].in_flight .servers[].restarts .servers[].reconnects .servers[].last_error .servers[].breaker.state
        .servers[].breaker.retry_in_ms .servers[].keepalive.last_rtt_ms .servers[].keepalive.next_in_ms
        .servers[].keepalive.misses";
    let found = fields(&status, "");
    for field in promised.split_whitespace() {
        assert!(found.iter().any(|it| it == field), "{field} is not in {status}");
    }
    assert!(fits(&status, &json!({"schema": 1, "pid": warden.process.pid(), "fleet": {"running": 1}})), "{status}");
    assert_eq!(status["servers"][0]["pid"], db.pids()[0]);
}

#[test]
fn a_status_right_after_a_command_shows_its_effect() {
    let lab = Lab::new();
    let (warden, db) = ready(&lab, "");
    let after = |command: &[&str], pattern: Value| {
        assert!(!warden.command(command).is_empty(), "{command:?} says what it did");
        let row = warden.server("db");
        assert!(fits(&row, &pattern), "after {command:?}: {row}");
        row
    };
    let held = json!({"breaker": {"state": "held", "hold": {"reason": "moving"}}});
    let row = after(&["trip", "db", "--reason", "moving", "--for", "1h"], held);
    assert!((3_000_000..=3_600_000).contains(&row["breaker"]["retry_in_ms"].as_u64().unwrap()));
    after(&["reset", "db"], json!({"breaker": {"state": "closed"}}));
    let one_tool = json!({"breaker": {"state": "closed"}, "tool_breakers": {"echo": {"state": "held"}}});
    after(&["trip", "db", "--tool", "echo"], one_tool);
    after(&["reset", "db", "--tool", "echo"], json!({"health": "healthy"}));
    assert!(warden.command(&["trip", "db", "--tool", "ehco"]).contains("lists no tool named ehco"));
    after(&["evict", "db"], json!({"state": "stopped", "pid": null}));
    after(&["probe", "db"], json!({"state": "ready"}));
    let row = after(&["restart", "db"], json!({"state": "ready"}));
    assert_eq!((db.pids().len(), &row["pid"]), (3, &json!(db.pids()[2])));
    after(&["drain", "db"], json!({"state": "stopped", "breaker": {"state": "held"}}));
    assert!(db.running().is_empty());
}

#[test]
fn status_and_report_say_why_a_server_is_down_and_a_failed_probe_exits_1() {
    let lab = Lab::new();
    lab.set_env("DB_KEY", "violet-walrus");
    let db = lab.mock("db", Legacy);
    db.set_faults(json!({"stderr": "\u{1b}[31mbad key violet-walrus\u{1b}[0m\n", "exit_at_start": 3}));
    let warden = lab.serve(&db.entry("env = { KEY = \"${DB_KEY}\" }\nrestart = { attempts = 1 }"));
    warden.expect("db", json!({"state": "failed", "health": "blocked"}));

    for command in [&["status", "db"][..], &["report"], &["logs", "db"], &["report", "--json"]] {
        let said = warden.command(command);
        assert!(said.contains("bad key [redacted]") && !said.contains("walrus") && !said.contains("[31m"), "{said}");
    }
    let said = warden.command(&["status", "db"]);
    assert!(["WHY", "status 3", "NEXT"].iter().all(|word| said.contains(word)), "{said}");
    assert!(warden.command(&["status"]).contains("db: cannot stay up"));
    assert_fails(lab.run(&["probe", "db"]), 1, "status 3");
}

#[test]
fn a_call_is_listed_without_its_arguments_and_can_be_cancelled() {
    let lab = Lab::new();
    let (warden, db) = ready(&lab, "");
    let mut agent = warden.connect(&["db", "--as", "nightly"], Legacy);
    agent.begin_call("hang", json!({"password": "hunter-two"}));
    db.expect("tools/call", 1);

    let listed = lab.run(&["calls", "--json"]).json();
    let call = &listed["calls"][0];
    assert!(fits(call, &json!({"server": "db", "agent": "nightly", "tool": "hang"})), "{listed}");
    let table = warden.command(&["calls"]);
    assert!(table.contains("nightly") && !format!("{table}{listed}").contains("hunter-two"));
    let agents = lab.run(&["agents", "--json"]).json();
    assert!(fits(&agents["agents"][0], &json!({"name": "nightly", "connections": 1, "in_flight": 1})), "{agents}");

    warden.command(&["cancel", &call["id"].to_string()]);
    assert_eq!(agent.finish().refusal()["reason"], "cancelled");
    assert_ne!(lab.run(&["cancel", &call["id"].to_string()]).code, Some(0));
}

#[test]
fn a_status_right_after_a_call_shows_the_instance_that_it_started() {
    let lab = Lab::new();
    let files = lab.mock("files", Legacy);
    let warden = lab.serve(&format!("workspace_roots = [{:?}]\n{}", lab.dir(), files.entry("scope = \"workspace\"")));
    for name in ["a", "b", "c", "d", "e", "f"] {
        std::fs::create_dir(lab.path(name)).unwrap();
        let identity = warden.agent(&format!("/mcp/files?workspace={}", lab.path(name).display()), Legacy).whoami();
        let status = lab.run(&["status", &format!("files@{name}"), "--json"]).json();
        assert!(fits(&status["servers"][0], &json!({"state": "ready", "pid": identity["pid"]})), "{status}");
    }
}

#[test]
fn one_instance_is_named_by_the_end_of_its_workspace() {
    let lab = Lab::new();
    let files = lab.mock("files", Legacy);
    let warden = lab.serve(&format!("workspace_roots = [{:?}]\n{}", lab.dir(), files.entry("scope = \"workspace\"")));
    let [_, right] = ["left", "right"].map(|name| {
        std::fs::create_dir(lab.path(name)).unwrap();
        warden.agent(&format!("/mcp/files?workspace={}", lab.path(name).display()), Legacy).whoami()["pid"].clone()
    });
    warden.command(&["evict", "files@left"]);
    assert_eq!(json!(files.running()), json!([right]));
    assert_eq!(lab.run(&["status", "files@right", "--json"]).json()["servers"][0]["pid"], right);
    assert!(warden.command(&["events", "--server", "files@left"]).contains("evicted"));
    assert!(!warden.command(&["events", "--server", "files@right"]).contains("evicted"));
    assert_fails(lab.run(&["trip", "files@right"]), 2, "every instance");
}

#[test]
fn events_are_filtered_and_followed_across_a_restart_with_none_lost_or_repeated() {
    let lab = Lab::new();
    let (mut warden, _db) = ready(&lab, "");
    for reason in ["first", "second"] {
        warden.command(&["trip", "db", "--reason", reason]);
        warden.command(&["reset", "db"]);
    }
    let newest = lab.run(&["events", "--kind", "breaker_held", "-n", "1", "--json"]).json();
    assert_eq!(newest["reason"], "second");
    assert_eq!(warden.command(&["events", "--since", "1h", "--kind", "breaker_held"]).lines().count(), 2);
    assert_eq!(warden.command(&["events", "--since", "1ms", "--kind", "breaker_held"]), "");

    let _follower = follow(&lab, &["events", "--follow", "--json"]);
    eventually("history is printed", || lab.read("followed").contains("second"));
    warden.stop(Signal::TERM);
    let warden = Warden::start(&lab, lab.command(&["serve"]));
    warden.command(&["drain", "db", "--reason", "third"]);
    eventually("the follower has all of history", || lab.read("followed") == warden.command(&["events", "--json"]));
    assert!(lab.read("followed").contains("third") && lab.read("notes").contains("reconnected"));
}

#[test]
fn history_longer_than_one_answer_is_printed_whole_and_in_order() {
    let lab = Lab::new();
    // Each fails at once, and leaves three events.
    let missing: String = (0..370).map(|n| format!("[servers.s{n}]\ncommand = \"/nonexistent\"\n")).collect();
    let warden = lab.serve(&format!("[defaults]\nrestart = {{ attempts = 1, max_backoff = \"1h\" }}\n{missing}"));
    let numbers = |options: &[&str]| -> Vec<u64> {
        let lines = warden.command(&[&["events", "--json"], options].concat());
        lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["seq"].as_u64().unwrap()).collect()
    };
    eventually("there are 1,100 events", || numbers(&["--since", "1h"]).len() >= 1100);
    assert_eq!(numbers(&[]).len(), 1000);
    assert_eq!(numbers(&["-n", "1050"]).len(), 1050);
    for options in [["--since", "1h"], ["-n", "1050"]] {
        assert!(numbers(&options).windows(2).all(|pair| pair[1] == pair[0] + 1), "{options:?}");
    }
}

#[test]
fn a_log_is_followed_across_an_upgrade_and_a_restart() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let say = |words: &str| db.set_faults(json!({"stderr": format!("{words}\n")}));
    let followed = |words| eventually(words, || lab.read("followed").contains(words));
    say("one");
    let mut warden = lab.serve(&db.entry(""));
    let _follower = follow(&lab, &["logs", "db", "--follow"]);
    followed("one");
    say("two");
    assert!(warden.command(&["upgrade"]).contains("generation 2"));
    warden.command(&["restart", "db"]);
    followed("two");
    say("three");
    warden.stop(Signal::TERM);
    let _warden = Warden::start(&lab, lab.command(&["serve"]));
    followed("three");
    assert_eq!(lab.read("followed").lines().count(), 3, "{}", lab.read("followed"));
}

#[test]
fn mistakes_are_named_and_exit_2() {
    let lab = Lab::new();
    let postgres = lab.mock("postgres", Legacy);
    let _warden = lab.serve(&postgres.entry("start = \"lazy\""));
    let mistakes: [(&[&str], &str); 10] = [
        (&["events", "--server", "postgers"], "did you mean postgres?"),
        (&["evict", "postgers"], "did you mean postgres?"),
        (&["status", "postgres@nowhere"], "does not exist"),
        (&["trip", "postgres", "--for", "soon"], "soon"),
        (&["trip", "postgres", "--for", "0s"], "would end at once"),
        (&["events", "--kind", "evictd"], "evicted"),
        (&["--ssh=-oProxyCommand=true", "status"], "expected HOST"),
        (&["--ssh", "prod", "serve"], "does not take --ssh"),
        (&["--remote-command", "mcpwarden", "stop"], "needs --ssh"),
        (&["serve", "--socket", "elsewhere"], "[control]"),
    ];
    for (arguments, words) in mistakes {
        assert_fails(lab.run(arguments), 2, words);
    }
}

#[test]
fn with_no_supervisor_each_command_says_how_to_start_one() {
    let lab = Lab::new();
    for command in ["attach", "status", "events", "reload", "stop"] {
        assert_fails(lab.run(&[command]), 1, "mcpwarden serve");
    }
    assert!(!lab.path("state").exists());
}

#[test]
fn a_closed_stdout_ends_a_command_quietly() {
    let lab = Lab::new();
    let _fleet = ready(&lab, "");
    for arguments in [&["status"][..], &["events", "--follow"], &["report"], &["completions", "bash"], &["man"]] {
        let (_, writer) = std::io::pipe().unwrap();
        let stderr = File::create(lab.path("stderr")).unwrap();
        let status = Process::spawn(lab.command(arguments).stdout(writer).stderr(stderr)).wait();
        assert_eq!((status.code(), lab.read("stderr")), (Some(0), String::new()), "{arguments:?}");
    }
}

#[test]
fn help_completions_and_the_man_page_offer_the_public_commands_only() {
    let lab = Lab::new();
    for arguments in [&["--help"][..], &["man"], &["completions", "bash"], &["completions", "zsh"]] {
        let text = lab.run(arguments).ok().replace('\\', "");
        assert!(text.contains("drain") && text.contains("--remote-command"), "{text}");
        assert!(!text.contains("verify-handover") && !text.contains("unless-running"), "{text}");
    }
    assert!(lab.run(&["completions", "bash"]).ok().contains("alerts,test"));
}

#[test]
fn connections_that_say_nothing_do_not_lock_operators_out() {
    let lab = Lab::new();
    let warden = lab.serve("");
    let _silent: Vec<_> = (0..200).map(|_| UnixStream::connect(lab.path("state/control")).unwrap()).collect();
    assert_eq!(warden.status()["schema"], 1);
}

#[test]
fn operators_are_answered_when_descriptors_have_run_out() {
    let lab = Lab::new();
    let mut warden = lab.serve("");
    let is_open = |number: &u64| std::fs::read_link(format!("/proc/{}/fd/{number}", warden.process.pid())).is_ok();
    // Below the first free number, by more than it may have open in passing.
    let limit = (0..).take_while(is_open).count() as u64 - 3;
    let rlimit = Rlimit { current: Some(limit), maximum: Some(limit) };
    prlimit(Some(Pid::from_child(&warden.process.0)), Resource::Nofile, rlimit).unwrap();

    for _ in 0..12 {
        assert_eq!(warden.status()["schema"], 1);
    }
    warden.command(&["stop"]);
    assert!(warden.process.wait().success());
}

#[test]
fn a_reload_moves_the_socket_for_other_accounts() {
    let lab = Lab::new();
    let control = |name| format!("[control]\nsocket = {:?}\nviewers = \"root\"", lab.path(name));
    let warden = lab.serve(&control("old"));
    lab.configure(&control("new"));
    warden.command(&["--socket", "old", "reload"]);
    warden.command(&["--socket", "new", "status"]);
    assert!(!lab.path("old").exists());

    lab.configure(&control("config.toml"));
    assert_fails(lab.run(&["reload"]), 1, "cannot listen");
    warden.command(&["--socket", "new", "status"]);
}
