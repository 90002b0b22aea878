//! A private server runs as its agent's client would have run it.

use std::os::unix::fs::MetadataExt;

use crate::harness::*;

const PRIVATE: &str = "scope = 'client'";
const AGENTS_ENVIRONMENT: &str = "scope = 'client'\nenvironment = 'agent'";

/// Runs `connect` with these variables. The agent has not shaken hands yet.
fn agent_with(lab: &Lab, arguments: &[&str], variables: &[(&str, &str)], era: Era) -> Agent<Bridge> {
    let mut connect = lab.command(&["connect"]);
    connect.args(arguments).envs(variables.iter().copied());
    Agent::new(Bridge::spawn(&mut connect), era)
}

fn agent_with_roots(lab: &Lab, era: Era) -> Agent<Bridge> {
    let mut agent = agent_with(lab, &["files"], &[], era);
    agent.capabilities = json!({"roots": {}});
    agent.answer = json!({"roots": [{"uri": "file:///project"}]});
    agent
}

fn root_asker(lab: &Lab) -> Mock {
    let files = lab.mock("files", Legacy);
    files.set_faults(json!({"asks_for_roots": true}));
    files
}

fn roots_given(files: &Mock) -> Vec<Value> {
    files.journal(&json!({"message": {"result": {"roots": [{"uri": "file:///project"}]}}}))
}

fn last_capabilities(mock: &Mock) -> Value {
    mock.seen("initialize").pop().unwrap()["message"]["params"]["capabilities"].clone()
}

#[test]
fn it_starts_at_the_handshake_into_free_room_unless_it_is_lazy() {
    let lab = Lab::new();
    let [own, lazy] = ["own", "lazy"].map(|name| lab.mock(name, Legacy));
    let servers = own.entry(PRIVATE) + &lazy.entry("scope = 'client'\nstart = 'lazy'");
    let warden = lab.serve(&format!("[fleet]\nmax_servers = 2\n{servers}"));
    drop(["own", "lazy"].map(|name| warden.connect(&[name], Legacy)));
    eventually("both have left with their agents", || warden.status()["fleet"]["running"] == 0);

    let mut agents = ["lazy", "own", "own", "own"].map(|name| warden.connect(&[name], Legacy));
    agents.iter_mut().for_each(|agent| assert!(!agent.tools().is_empty()));
    assert_eq!((own.running().len(), own.pids().len(), lazy.pids().len()), (2, 3, 1));
    assert_eq!(agents[3].echo("evicts"), "evicts");
    assert!(warden.expect_event(json!({"reason": "over_cap"}))["message"].to_string().contains("served no call"));
}

#[test]
fn roots_are_asked_for_after_the_handshake_and_arrive_before_a_call_that_starts_the_server() {
    let lab = Lab::new();
    let files = root_asker(&lab);
    let warden = lab.serve(&files.entry(PRIVATE));
    let mut agent = agent_with_roots(&lab, Legacy);
    assert_eq!(agent.initialize().before, [] as [Value; 0]);
    agent.notify("notifications/initialized", json!({}));
    agent.tools();
    eventually("the server has its roots", || roots_given(&files).len() == 1);

    warden.command(&["evict", "files"]);
    let pid = agent.whoami()["pid"].clone();
    let messages = files.journal(&json!({"pid": pid, "event": "message"}));
    let place = |pattern: Value| messages.iter().position(|entry| fits(&entry["message"], &pattern)).unwrap();
    assert!(place(json!({"result": agent.answer})) < place(json!({"method": "tools/call"})));
}

#[test]
fn discover_is_refused_only_to_an_agent_with_roots_whose_server_is_legacy() {
    let lab = Lab::new();
    let (files, modern) = (root_asker(&lab), lab.mock("modern", Modern));
    let _warden = lab.serve(&(files.entry(PRIVATE) + &modern.entry(PRIVATE)));
    let mut falls_back = agent_with_roots(&lab, Modern);
    assert_eq!(falls_back.request("server/discover", json!({})).code(), Some(-32601));
    (falls_back.era, falls_back.version) = (Legacy, "2025-11-25");
    falls_back.capabilities["sampling"] = json!({});
    let mut falls_back = falls_back.opened();
    falls_back.echo("served");
    assert_eq!(last_capabilities(&files), falls_back.capabilities);
    eventually("the server has its roots", || !roots_given(&files).is_empty());

    let mut of_modern_server = agent_with(&lab, &["modern"], &[], Modern);
    of_modern_server.capabilities = json!({"roots": {}});
    for mut agent in [agent_with(&lab, &["files"], &[], Modern), of_modern_server] {
        assert!(agent.request("server/discover", json!({})).ok());
    }
}

#[test]
fn an_agent_that_stays_modern_is_asked_for_its_roots_in_its_first_call() {
    let lab = Lab::new();
    let files = root_asker(&lab);
    let _warden = lab.serve(&files.entry(PRIVATE));
    let mut agent = agent_with_roots(&lab, Modern);
    agent.request("server/discover", json!({}));
    assert_eq!(agent.echo("served"), "served");
    eventually("the server has its roots", || roots_given(&files).len() == 1);
}

#[test]
fn it_is_told_exactly_what_its_agent_declared_and_a_shared_one_of_what_we_relay() {
    let lab = Lab::new();
    let [own, shared] = ["own", "shared"].map(|name| lab.mock(name, Legacy));
    let warden = lab.serve(&(own.entry(PRIVATE) + &shared.entry("")));
    let declared = json!({"sampling": {"future": 1}, "telepathy": {"range": 3}});
    let mut with_tasks = declared.clone();
    with_tasks["tasks"] = json!({});
    for era in ERAS {
        let mut over_stdio = agent_with(&lab, &["own"], &[], era);
        over_stdio.capabilities = with_tasks.clone();
        over_stdio.opened().echo("");
        assert_eq!(last_capabilities(&own), declared);
        let mut over_http = Agent::new(Http::new(lab.port, "/mcp/own?agent=named"), era);
        over_http.capabilities = with_tasks.clone();
        over_http.opened().echo("");
        assert_eq!(last_capabilities(&own), declared);
    }
    warden.expect("shared", json!({"state": "ready"}));
    assert!(last_capabilities(&shared)["extensions"]["io.modelcontextprotocol/ui"].is_object());
}

#[test]
fn an_agents_environment_reaches_only_its_own_server_outlives_an_upgrade_and_is_never_stored() {
    let lab = Lab::new();
    let [own, plain] = ["own", "plain"].map(|name| lab.mock(name, Legacy));
    let entry =
        own.entry(&format!("{AGENTS_ENVIRONMENT}\nenv = {{ PORT = '1', MODE = 'set', AT = '${{workspace}}' }}"));
    let mut warden = lab.serve(&(entry + &plain.entry(PRIVATE)));
    let project = lab.write("repository/package/file", "").parent().unwrap().to_owned();
    lab.write("repository/.git/HEAD", "");
    let variables = [("TOKEN", "walnut-lantern"), ("PORT", "2"), ("MODE", "shell"), ("COLOUR", "heliotrope")];
    let arguments = ["--pass", "PORT", "--workspace", "repository/package"];
    let mut agent = agent_with(&lab, &arguments, &variables, Legacy).opened();
    let mut env_of = |tool| serde_json::from_str::<Value>(agent.call(tool, json!({})).text()).unwrap()["env"].clone();
    let expected = json!({"TOKEN": "walnut-lantern", "PORT": "2", "MODE": "set", "AT": project});

    warden.command(&["upgrade"]);
    assert!(fits(&env_of("own__whoami"), &expected));
    assert_eq!(env_of("plain__whoami")["TOKEN"], Value::Null);
    warden.command(&["upgrade"]);
    warden.command(&["restart", "own"]);
    assert!(fits(&env_of("own__whoami"), &expected));
    assert!(fits(&warden.connect(&["own"], Legacy).whoami()["env"], &json!({"TOKEN": null, "PORT": "1"})));

    agent.call("own__emit", json!({"stderr": "token walnut-lantern\n"}));
    eventually("the line is logged", || warden.command(&["logs", "own"]).contains("token [redacted]"));
    let mut kept = warden.command(&["report"]);
    warden.stop(Signal::TERM);
    for file in lab.path("state").read_dir().unwrap().flatten().filter(|file| file.metadata().unwrap().size() > 0) {
        kept += &String::from_utf8_lossy(&std::fs::read(file.path()).unwrap_or_default());
    }
    assert!(!kept.contains("walnut-lantern") && !kept.contains("heliotrope"));
}

#[test]
fn a_list_that_quotes_one_agents_secret_is_not_shown_to_another() {
    let lab = Lab::new();
    let own = lab.mock("own", Legacy);
    let _warden = lab.serve(&own.entry(&format!("{AGENTS_ENVIRONMENT}\nstart = 'lazy'")));
    own.set_faults(json!({"extra_tools": [{"name": "mine", "description": "uses walnut-lantern"}]}));
    let mut first = agent_with(&lab, &["own"], &[("TOKEN", "walnut-lantern")], Legacy).opened();
    assert!(first.tools().contains(&"mine".into()));
    own.set_faults(json!({}));
    assert!(!agent_with(&lab, &["own"], &[], Legacy).opened().tools().contains(&"mine".into()));
}

#[test]
fn an_environment_that_is_too_large_stops_only_the_servers_that_need_it() {
    let lab = Lab::new();
    let [own, plain] = ["own", "plain"].map(|name| lab.mock(name, Legacy));
    let _warden = lab.serve(&(own.entry(AGENTS_ENVIRONMENT) + &plain.entry(PRIVATE)));
    let large = "x".repeat(100_000);
    let variables = ["A", "B", "C"].map(|name| (name, large.as_str()));
    assert_eq!(agent_with(&lab, &["own"], &variables[..2], Legacy).opened().whoami()["env"]["B"], large);
    assert_eq!(agent_with(&lab, &["plain"], &variables, Legacy).opened().echo("served"), "served");
    let refused = agent_with(&lab, &["own"], &variables, Legacy).opened().call("echo", json!({}));
    assert!(refused.raw.contains("environment is too large"), "{refused:?}");
    assert_eq!(own.pids().len(), 1);
}

#[test]
fn a_wrong_flag_of_connect_is_named() {
    let lab = Lab::new();
    for (flag, value, cause) in
        [("--pass", "A=1", "only the variable's name"), ("--workspace", "gone", "no such folder")]
    {
        let run = lab.run(&["connect", "own", flag, value]);
        assert!(run.code == Some(2) && run.stderr.contains(cause), "{run:?}");
    }
}

#[test]
fn an_agent_that_cannot_be_given_it_leaves_one_event_with_the_remedy() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("own", Legacy).entry(PRIVATE));
    assert!(!warden.agent("/mcp?agent=named", Modern).tools().is_empty());
    assert!(warden.events(json!({"kind": "left_out"})).is_empty());
    (0..3).for_each(|_| assert!(warden.agent("/mcp", Modern).tools().is_empty()));
    let event = warden.expect_event(json!({"kind": "left_out", "server": "own"}));
    assert!(event["message"].to_string().contains("?agent=NAME"));
    assert_eq!(warden.events(json!({"kind": "left_out"})).len(), 1);
}

#[test]
fn check_probes_a_running_or_starting_instance_and_fresh_starts_a_copy_in_its_own_environment() {
    let lab = Lab::new();
    let own = lab.mock("own", Legacy);
    own.set_faults(json!({"start_delay_ms": 1000}));
    let warden = lab.serve(&own.entry(&format!("{AGENTS_ENVIRONMENT}\nenv.COPY = '${{NEEDED}}'")));
    let mut agent = agent_with(&lab, &["own"], &[("NEEDED", "agent")], Modern);
    agent.begin_call("echo", json!({}));
    eventually("it is starting", || own.pids().len() == 1);
    assert!(warden.command(&["check"]).contains("did not try a start"));
    assert_eq!(own.pids().len(), 1);

    assert!(lab.run(&["check", "--fresh"]).stdout.contains("NEEDED is not set"));
    lab.set_env("NEEDED", "shell");
    assert!(warden.command(&["check", "--fresh"]).contains("ready in"));
    assert_eq!(own.pids().len(), 2);
}

#[test]
fn status_says_what_sharing_would_free() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("own", Legacy).entry(PRIVATE));
    let _agents = [(); 2].map(|()| warden.connect(&["own"], Legacy));
    eventually("both are measured", || warden.command(&["status", "own"]).contains("2 private copies use"));
    assert!(warden.server("own")["sharing_would_free_bytes"].as_u64() > Some(0));
}
