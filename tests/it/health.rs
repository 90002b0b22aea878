//! Symptoms of real servers: what operators are told, whose fault it is, and what outlasts the supervisor.

use crate::harness::*;

const BRIEF: &str = "health = { window = '2s', max_wait = '200ms' }";

fn fail(agent: &mut Agent<Http>, times: usize) {
    (0..times).for_each(|_| assert!(!agent.call("fail", json!({})).ok()));
}

fn kinds(row: &Value) -> Vec<&str> {
    row["symptoms"].as_array().unwrap().iter().map(|symptom| symptom["kind"].as_str().unwrap()).collect()
}

#[track_caller]
fn expect_symptoms(warden: &Warden, server: &str, wanted: &[&str]) -> Value {
    wait_for(&format!("{server} has {wanted:?}"), || Some(warden.server(server)).filter(|row| kinds(row) == wanted))
}

/// Checks that the words are in no report and in no file of the state folder.
#[track_caller]
fn stop_and_find_nowhere(lab: &Lab, warden: &mut Warden, words: &str) {
    assert!(!warden.command(&["report"]).contains(words));
    warden.stop(Signal::TERM);
    for file in lab.path("state").read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains(words), "{file:?}");
    }
}

#[test]
fn failing_servers_are_told_in_their_own_words_and_name_each_other_across_an_upgrade() {
    let lab = Lab::new();
    let mut warden = lab.serve(&(lab.mock("db", Legacy).entry("") + &lab.mock("mail", Modern).entry("")));
    fail(&mut warden.agent("/mcp/db", Legacy), 5);
    fail(&mut warden.agent("/mcp/mail", Legacy), 5);
    warden.command(&["upgrade"]);

    let row = warden.expect("db", json!({"health": "at_risk", "breaker": {"state": "closed"}}));
    assert!(fits(&row["symptoms"][0], &json!({"kind": "errors", "tool": "fail"})), "{row}");
    let why = row["why"].as_str().unwrap();
    assert!(why.contains("\"it failed\"") && why.contains("mail went bad"), "{why}");

    warden.command(&["reset", "db"]);
    assert_eq!(warden.server("db")["health"], "healthy");
    for kind in ["at_risk", "recovered"] {
        assert_eq!(warden.events(json!({"server": "db", "kind": kind, "reason": "errors", "tool": "fail"})).len(), 1);
    }
    stop_and_find_nowhere(&lab, &mut warden, "it failed");
}

#[test]
fn the_words_of_an_error_under_http_500_reach_only_their_own_agent_and_operators() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    let mut warden = lab.serve(&api.remote_entry("/mcp", "breaker = { failures = 5 }"));
    let [mut asker, mut other] = ["asker", "other"].map(|name| warden.agent(&format!("/mcp/api?agent={name}"), Modern));
    assert_eq!(asker.echo("one"), "one");
    let error = json!({"jsonrpc": "2.0", "id": 7, "error": {"code": -32603, "message": "no pelican"}});
    api.set_faults(json!({"http_status": 500, "http_body": error.to_string()}));
    (0..5).for_each(|_| assert!(asker.call("echo", json!({})).raw.contains("no pelican")));

    let refused = other.call("echo", json!({}));
    assert!(refused.refusal()["reason"] == "circuit_open" && !refused.raw.contains("pelican"), "{refused:?}");
    assert!(expect_symptoms(&warden, "api", &["errors"])["why"].as_str().unwrap().contains("no pelican"));
    assert!(warden.command(&["calls", "--finished"]).contains("no pelican"));
    stop_and_find_nowhere(&lab, &mut warden, "pelican");
}

#[test]
fn kept_words_are_listed_with_their_event() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry("error_text = 'kept'"));
    fail(&mut warden.agent("/mcp/db", Legacy), 5);
    expect_symptoms(&warden, "db", &["errors"]);
    assert!(warden.command(&["events", "--kind", "at_risk"]).contains("[error: it failed]"));
    assert!(!warden.command(&["report"]).contains("it failed"));
}

#[test]
fn one_agents_errors_are_its_own_and_open_no_breaker_until_another_meets_them() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry("breaker = { count_tool_errors = true }"));
    let [mut careful, mut careless] =
        ["careful", "careless"].map(|name| warden.agent(&format!("/mcp/db?agent={name}"), Legacy));
    let (good, bad) = (json!({"json": r#"{"content":[]}"#}), r#"{"isError":true,"content":[]}"#);
    assert!(careful.call("literal", good).ok());
    (0..8).for_each(|_| drop(careless.call("literal", json!({"json": bad}))));

    let agents = lab.run(&["agents", "--json"]).json();
    assert_eq!([kinds(&agents["agents"][0]), kinds(&agents["agents"][1])], [vec![], vec!["errors"]], "{agents}");
    assert!(fits(&warden.server("db"), &json!({"health": "healthy", "breaker": {"state": "closed"}})));
    assert!(warden.events(json!({"kind": "at_risk"})).is_empty());

    (0..3).for_each(|_| drop(careful.call("literal", json!({"json": bad}))));
    warden.expect("db", json!({"breaker": {"state": "open"}}));
}

#[test]
fn a_call_that_waits_for_a_place_is_a_symptom_that_ends() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(&format!("max_in_flight = 1\n{BRIEF}")));
    let [mut first, mut second] = [(); 2].map(|()| warden.connect(&["db"], Legacy));
    first.begin_call("wait", json!({"gate": "open"}));
    db.expect("tools/call", 1);
    second.begin_call("echo", json!({}));
    expect_symptoms(&warden, "db", &["queueing"]);
    lab.write("open", "");
    warden.expect_event(json!({"kind": "recovered", "reason": "queueing"}));
}

#[test]
fn what_is_usual_outlasts_the_supervisor() {
    let lab = Lab::new();
    let config = lab.mock("db", Legacy).entry("");
    let mut warden = lab.serve(&config);
    let mut agent = warden.agent("/mcp/db", Legacy);
    (0..25).for_each(|_| assert!(agent.call("sleep", json!({"ms": 0})).ok()));
    warden.stop(Signal::TERM);

    let written = || lab.path("state/usual-times.json").metadata().unwrap().modified().unwrap();
    let first_written = written();
    lab.serve(&config).stop(Signal::TERM);
    assert_eq!(written(), first_written, "times that have not changed are not written again");

    let warden = lab.serve(&config);
    let mut agents = [(); 5].map(|()| warden.connect(&["db"], Legacy));
    agents.iter_mut().for_each(|agent| _ = agent.begin_call("sleep", json!({"ms": 2000})));
    assert_eq!(expect_symptoms(&warden, "db", &["slow"])["symptoms"][0]["tool"], "sleep");
}

#[test]
fn a_crash_ends_with_a_recovered_event_once_the_server_is_stable() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry("restart = { backoff = '10ms', stable_after = '100ms' }"));
    warden.agent("/mcp/db", Legacy).call("crash", json!({}));
    warden.expect_event(json!({"server": "db", "kind": "recovered", "reason": "exited"}));
}
