//! The commands that look back, with a supervisor and without one.

use chrono::{DateTime, Utc};

use crate::harness::*;

pub fn listed(lab: &Lab, arguments: &[&str]) -> Vec<Value> {
    let lines = lab.run(&[arguments, &["--json"]].concat()).ok();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn now() -> String {
    Utc::now().to_rfc3339()
}

fn on_disk(lab: &Lab, text: &str) -> bool {
    String::from_utf8_lossy(&std::fs::read(lab.path("state/history.db")).unwrap()).contains(text)
}

#[test]
fn a_refused_call_is_explained_by_its_id_and_its_incident_outlasts_the_supervisor() {
    let lab = Lab::new();
    let mut warden = lab.serve(&lab.mock("db", Legacy).entry("breaker = { failures = 1, cooldown = '10m' }"));
    let mut agent = warden.agent("/mcp/db?agent=coder", Modern);
    agent.echo("hi");
    agent.call("crash", json!({}));
    let id = agent.call("echo", json!({})).refusal()["call"].to_string();
    assert_eq!(listed(&lab, &["incidents"])[0]["to"], Value::Null);
    warden.stop(Signal::TERM);

    let outcomes: Vec<_> = listed(&lab, &["calls", "--finished"]).iter().map(|call| call["outcome"].clone()).collect();
    assert_eq!(outcomes, ["ok", "failed", "refused"]);
    let story = lab.run(&["calls", &id]).ok();
    assert!(
        ["coder called echo on db", "circuit_open", "breaker open", "incident 1"].iter().all(|it| story.contains(it)),
        "{story}"
    );
    let incident = listed(&lab, &["incidents", "--server", "db"]).remove(0);
    assert!(
        fits(&incident, &json!({"calls": 2, "planned": false, "agents": [{"name": "coder", "calls": 2}]})),
        "{incident}"
    );
    assert!(incident["to"].is_string());
    let timeline = lab.run(&["incidents", "1"]).ok();
    assert!(timeline.contains("breaker_opened") && timeline.contains("## Stderr of db"), "{timeline}");
    assert!(fits(&lab.run(&["uptime", "--json"]).json()["servers"][0], &json!({"calls": 3, "ok": 1, "incidents": 1})));
    assert_eq!(
        listed(&lab, &["calls", "--finished", "--totals"]),
        [json!({"agent": "coder", "calls": 3, "ok": 1, "failed": 2})]
    );
    assert_eq!(
        [&["calls", "7"][..], &["incidents", "7"], &["incidents", "--server", "bd"]].map(|it| lab.run(it).code),
        [1, 2, 2].map(Some)
    );
}

#[test]
fn shown_error_text_is_listed_and_only_kept_text_is_stored() {
    for (mode, is_listed, is_stored) in [("shown", true, false), ("kept", true, true), ("off", false, false)] {
        let lab = Lab::new();
        let mut warden = lab.serve(&lab.mock("db", Legacy).entry(&format!("error_text = '{mode}'")));
        let mut agent = warden.agent("/mcp/db", Modern);
        (0..6).for_each(|_| _ = agent.call("error", json!({})));
        warden.expect("db", json!({"health": "at_risk"}));
        let has_words = |arguments: &[&str]| lab.run(arguments).ok().contains("it went wrong");
        assert_eq!(
            (has_words(&["calls", "--finished"]), has_words(&["incidents", "1"])),
            (is_listed, is_stored),
            "{mode}"
        );
        assert!(!has_words(&["status", "db", "--at", "0s"]), "{mode}");
        warden.stop(Signal::TERM);
        assert_eq!(
            (has_words(&["calls", "--finished"]), on_disk(&lab, "it went wrong")),
            (is_stored, is_stored),
            "{mode}"
        );
    }
}

#[test]
fn a_follower_sees_each_call_once_through_an_upgrade_and_a_kill() {
    let lab = Lab::new();
    let config = lab.mock("db", Legacy).entry("");
    let mut warden = lab.serve(&config);
    let call = |warden: &Warden, name: &str| {
        warden.agent(&format!("/mcp/db?agent={name}"), Modern).echo("hi");
        eventually("the call is printed", || lab.read("followed").contains(name));
    };
    let output = std::fs::File::create(lab.path("followed")).unwrap();
    let _follower = Process::spawn(lab.command(&["calls", "--finished", "-f", "--json"]).stdout(output));
    call(&warden, "first");
    warden.command(&["upgrade"]);
    call(&warden, "second");
    warden.stop(Signal::KILL);
    call(&lab.serve(&config), "third");
    let ids = lab
        .read("followed")
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].as_u64())
        .collect::<Vec<_>>();
    assert!(ids.len() == 3 && ids.is_sorted_by(|one, next| one < next), "{ids:?}");
}

#[test]
fn a_call_reaches_the_disk_without_anyone_asking() {
    let lab = Lab::new();
    let mut warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    warden.expect("db", json!({"state": "ready"}));
    warden.agent("/mcp/db?agent=nightingale", Modern).echo("hi");
    eventually("the call is stored", || {
        on_disk(&lab, "nightingale") && lab.read("state/history.db-journal").is_empty()
    });
    warden.stop(Signal::KILL);
    assert_eq!(listed(&lab, &["calls", "--finished"]).len(), 1);
}

#[test]
fn status_at_a_time_is_read_in_the_zone_that_is_shown_and_fails_where_nothing_ran() {
    let lab = Lab::new();
    let mut warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    warden.command(&["trip", "db", "--reason", "migration"]);
    let during = now();
    warden.command(&["reset", "db"]);
    warden.stop(Signal::TERM);

    lab.set_env("TZ", "XXX-5:30");
    let in_india = during.parse::<DateTime<Utc>>().unwrap() + chrono::TimeDelta::minutes(330);
    let shown = lab.run(&["status", "db", "--local", "--at", &in_india.format("%F %T%.3f").to_string()]).ok();
    assert!(shown.contains("migration") && shown.contains("+05:30"), "{shown}");
    let kinds = ["events", "--until", &during, "--kind", "breaker_held", "--kind", "supervisor_stopped"];
    assert_eq!(listed(&lab, &kinds).len(), 1);
    for (time, code, words) in [("90m", 1, "no supervisor ran"), ("2999-01-01", 1, "future"), ("noonish", 2, "14:02")] {
        let run = lab.run(&["status", "--at", time]);
        assert!(run.code == Some(code) && run.stderr.contains(words), "{time}: {}", run.stderr);
    }
}

#[test]
fn a_replay_file_is_written_whole_or_not_at_all() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    warden.command(&["trip", "db"]);
    warden.command(&["report", "--since", "1h", "--replay", "night.replay"]);
    let last = mcpwarden::store::replay::open(&lab.path("night.replay")).unwrap().last_snapshot().unwrap().unwrap();
    assert_eq!(last.servers[0].breaker.state.as_str(), "held");

    let before = std::fs::read(lab.path("night.replay")).unwrap();
    assert_eq!(lab.run(&["report", "--since", "2h", "--until", "1h", "--replay", "night.replay"]).code, Some(1));
    assert_eq!(lab.run(&["report", "--replay", "state"]).code, Some(1));
    assert_eq!(std::fs::read(lab.path("night.replay")).unwrap(), before);
}

#[test]
fn the_fixtures_of_the_database_and_of_a_replay_file_still_tell_their_story() {
    use mcpwarden::snapshot::{CallQuery, HistoryQuery, HistoryReply, Seek};

    let fixture =
        |name: &str| std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/history").join(name);
    let lab = Lab::new();
    let database = lab.write("history.db", std::fs::read(fixture("database-2.db")).unwrap());
    let stored = mcpwarden::store::Reader::open(&database, None).unwrap();
    for reader in [stored, mcpwarden::store::replay::open(&fixture("replay-1.replay")).unwrap()] {
        let ask = |query| reader.history(query).unwrap();
        let HistoryReply::Calls(page) = ask(HistoryQuery::Calls(CallQuery { limit: 9, ..CallQuery::default() })) else {
            panic!()
        };
        let outcomes: Vec<_> = page.calls.iter().map(|call| call.outcome.as_str()).collect();
        assert_eq!(outcomes, ["ok", "ok", "error", "failed", "refused"]);
        let HistoryReply::Timeline(crash) = ask(HistoryQuery::Incident { id: 1 }) else { panic!() };
        assert_eq!((crash.incident.calls, crash.stderr[0].1[0].text.as_str()), (2, "the mock crashed on purpose"));
        let HistoryReply::Frame(Some(frame)) = ask(HistoryQuery::Frame(Seek::IncidentAfter(crash.incident.from)))
        else {
            panic!()
        };
        assert_eq!(
            Vec::from_iter(frame.snapshot.servers.iter().map(|row| row.breaker.state.as_str())),
            ["open", "held"]
        );
    }
}
