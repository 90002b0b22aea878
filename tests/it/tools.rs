//! The commands `tools`, `call` and `status --check`, and changes to a server's tools.

use crate::harness::*;

fn tool(lab: &Lab, server: &str, name: &str) -> Value {
    let listed = lab.run(&["tools", server, "--json"]).json();
    listed["tools"].as_array().unwrap().iter().find(|tool| tool["name"] == name).unwrap().clone()
}

#[test]
fn tools_gives_each_tools_figures_and_the_clean_words_of_its_last_error() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let quiet = lab.mock("quiet", Legacy).entry("error_text = 'off'");
    let warden = lab.serve(&(db.entry("env = { API_TOKEN = 'marmalade-77' }") + &quiet));
    let mut agent = warden.agent("/mcp", Legacy);
    agent.call("db__echo", json!({}));
    agent.call("db__error", json!({"code": 7}));
    agent.call("quiet__fail", json!({}));
    let image = json!({"type": "image", "data": "A".repeat(1 << 20), "mimeType": "image/png"});
    let text = json!({"type": "text", "text": format!("\x1b[2Jbad key marmalade-77\n{}", "é".repeat(1 << 20))});
    db.set_faults(json!({"results": {"tools/call": {"content": [image, text], "isError": true}}}));
    agent.call("db__fail", json!({}));

    let echo = tool(&lab, "db", "echo");
    assert!(fits(&echo, &json!({"calls": 1, "errors": 0, "last_error": null, "input_schema": {"type": "object"}})));
    assert!(echo["last_ok_ago_ms"].is_u64() && echo["p95_ms"].is_number(), "{echo}");
    assert!(fits(&tool(&lab, "db", "hang"), &json!({"calls": 0, "p95_ms": null, "last_ok_ago_ms": null})));
    assert_eq!(tool(&lab, "db", "error")["last_error"], "it went wrong");
    assert_eq!(tool(&lab, "db", "fail")["last_error"], format!("bad key [redacted] {}", "é".repeat(181)));
    assert_eq!(tool(&lab, "quiet", "fail")["last_error"], "isError");
    assert!(!warden.command(&["report", "--json"]).contains("it went wrong"));
}

#[test]
fn call_prints_a_clean_result_in_either_era_and_logs_neither_it_nor_the_arguments() {
    for era in ERAS {
        let lab = Lab::new();
        lab.set_env("MCPWARDEN_LOG", "debug");
        let db = lab.network_mock("db", era);
        let _running = db.launch();
        let warden = lab.serve(&db.remote_entry("/mcp", "deny_tools = ['crash']"));
        let printed = warden.command(&["call", "db", "echo", "{\n\"text\": \"pelican\\n\\u001b[2Jtwo\"}"]);
        assert_eq!(printed, "pelican\ntwo\n");
        let failed = lab.run(&["call", "db", "fail"]);
        assert_eq!((failed.code, failed.stdout.as_str()), (Some(1), "it failed\n"));
        assert_eq!(lab.run(&["call", "db", "ask"]).code == Some(0), era == Legacy, "a question is declined");
        assert_eq!(lab.run(&["call", "db", "crash", "--force"]).code, Some(1));

        let events = warden.events(json!({"kind": "called"}));
        assert!(events.len() == 3 && events[0]["by"].is_string() && events[0]["tool"] == "echo", "{events:?}");
        assert!(!(format!("{events:?}") + &warden.log()).contains("pelican"));
        warden.expect("db", json!({"last_minute": {"calls": 0}}));
    }
}

#[test]
fn bad_arguments_say_where_and_send_nothing() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let _warden = lab.serve(&db.entry(""));
    for (arguments, told) in [("{\"a\": 1,\n b: 2}", "line 2 column 2"), ("{} {}", "column 4"), ("[1]", "JSON object")]
    {
        let run = lab.run(&["call", "db", "echo", arguments]);
        assert!(run.code == Some(2) && run.stderr.contains(told), "{run:?}");
    }
    assert!(db.calls().is_empty());
}

#[test]
fn force_passes_a_hold_and_an_open_breaker_and_the_check_tells_the_two_apart() {
    let lab = Lab::new();
    let settings = "tools.hang.call_timeout = '100ms'\nbreaker = { failures = 1, cooldown = '1h' }";
    let warden = lab.serve(&lab.mock("db", Legacy).entry(settings));
    warden.expect("db", json!({"state": "ready"}));
    let codes = || {
        let commands = [&["call", "db", "echo"][..], &["call", "db", "echo", "--force"], &["status", "--check"]];
        commands.map(|command| lab.run(command).code.unwrap())
    };
    warden.command(&["trip", "db", "--tool", "echo"]);
    assert_eq!(codes(), [1, 0, 0]);
    warden.command(&["trip", "db"]);
    assert_eq!(codes(), [1, 0, 0]);
    warden.command(&["reset", "db"]);
    assert_eq!(lab.run(&["call", "db", "hang"]).code, Some(1));
    assert_eq!(codes(), [1, 0, 1]);
    warden.expect("db", json!({"breaker": {"state": "open"}}));
    warden.command(&["trip", "db"]);
    assert_eq!(codes(), [1, 0, 1]);
}

#[test]
fn a_scoped_server_is_called_on_an_instance_of_its_own_and_its_tools_sum_up_all_instances() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("scope = 'client'"));
    let mut agents = [warden.agent("/mcp/db", Legacy), warden.agent("/mcp/db", Legacy)];
    agents.iter_mut().for_each(|agent| drop(agent.call("fail", json!({}))));
    assert!(fits(&tool(&lab, "db", "fail"), &json!({"calls": 2, "errors": 2, "last_error": "it failed"})));
    assert_eq!(warden.command(&["call", "db", "echo", r#"{"text": "hi"}"#]), "hi\n");
    eventually("the operator's instance is gone", || db.pids().len() == 3 && db.running().len() == 2);
}

#[test]
fn tools_that_changed_while_no_supervisor_ran_are_named_unless_the_settings_changed_too() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let changes = |tool: &str, settings| {
        db.set_faults(json!({"extra_tools": [{"name": tool, "inputSchema": {"type": "object"}}]}));
        let warden = lab.serve(&db.entry(settings));
        assert!(warden.expect("db", json!({"state": "ready"}))["server_version"].is_string());
        Vec::from_iter(warden.events(json!({"kind": "tools_changed"})).iter().map(|event| event["message"].clone()))
    };
    assert!(changes("read", "").is_empty());
    assert_eq!(changes("purge", ""), ["added purge; removed read"]);
    assert_eq!(changes("other", "env = { MODE = 'other' }").len(), 1);
}

#[test]
fn private_instances_that_go_back_and_forth_between_two_lists_leave_one_event() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("scope = 'client'\nstart = 'lazy'"));
    for tool in ["read", "purge", "read", "purge"] {
        db.set_faults(json!({"extra_tools": [{"name": tool, "inputSchema": {"type": "object"}}]}));
        assert!(warden.agent("/mcp/db", Legacy).call(tool, json!({})).ok());
    }
    assert_eq!(warden.events(json!({"kind": "tools_changed"})).len(), 1);
}
