//! Remembered lists, and the endpoint that joins the whole fleet's.

use crate::harness::*;

fn tools_named(names: &[&str]) -> Value {
    names.iter().map(|name| json!({"name": name, "inputSchema": {"type": "object"}})).collect()
}

fn has<T: Transport>(agent: &mut Agent<T>, tool: &str) -> bool {
    agent.tools().iter().any(|name| name == tool)
}

#[test]
fn fleet_names_are_valid_distinct_stable_and_reach_the_right_tool() {
    let (lab, long) = (Lab::new(), "x".repeat(128));
    let (a, ab) = (lab.mock("a", Legacy), lab.mock("a__b", Modern));
    let own = ["b__c", "files.read", "files_read", "Echo", &long];
    a.set_faults(json!({"extra_tools": tools_named(&own), "page_size": 3}));
    ab.set_faults(json!({"extra_tools": tools_named(&["c"])}));
    let only_extras = "allow_tools = [\"*c\", \"files*\", \"Echo\", \"xx*\"]";
    let warden = lab.serve(&(a.entry(only_extras) + &ab.entry(only_extras)));
    let mut agent = warden.agent("/mcp", Legacy);
    let names = wait_for("both are listed", || Some(agent.tools()).filter(|names| names.len() == 6));

    let is_valid =
        |name: &String| name.len() <= 48 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    assert!(names.iter().all(is_valid), "{names:?}");
    let reached: Vec<_> = names.iter().map(|name| agent.call(name, json!({})).text().to_owned()).collect();
    assert_eq!(reached, [&own[..], &["c"]].concat());
    assert_eq!(warden.connect(&[], Modern).tools(), names);
}

#[test]
fn a_denied_tool_is_neither_listed_nor_callable() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("deny_tools = [\"cr*\"]"));
    for (target, prefix) in [("/mcp/db", ""), ("/mcp", "db__")] {
        let mut agent = warden.agent(target, Legacy);
        eventually("it is listed", || has(&mut agent, &format!("{prefix}echo")));
        assert!(!has(&mut agent, &format!("{prefix}crash")));
        assert_eq!(agent.call(&format!("{prefix}crash"), json!({})).code(), Some(-32602));
        let escaped =
            format!(r#"{{"jsonrpc":"2.0","id":9,"method":"tools\/call","params":{{"name":"{prefix}\u0063rash"}}}}"#);
        assert_eq!(agent.send(&escaped).code(), Some(-32602));
        agent.notify("tools/call", json!({"name": "crash"}));
    }
    assert_eq!(warden.agent("/mcp", Modern).call("nobody__echo", json!({})).code(), Some(-32602));
    warden.agent("/mcp/db", Legacy).notify("notifications/acme", json!({}));
    db.expect("notifications/acme", 1);
    assert!(db.calls().is_empty());
}

#[test]
fn prompts_resources_and_completions_find_their_server_in_the_fleet() {
    let lab = Lab::new();
    let (a, b) = (lab.mock("a", Legacy), lab.mock("b", Modern));
    let lists = |template: &str| {
        let templates = json!({"resourceTemplates": [{"name": "t", "uriTemplate": template}]});
        let resources = json!({"resources": [{"name": "same", "uri": "file:///same"}]});
        json!({"results": {"resources/list": resources, "resources/templates/list": templates}})
    };
    a.set_faults(lists("db://{path}"));
    b.set_faults(lists("db://tables/{name}"));
    let warden = lab.serve(&(a.entry("") + &b.entry("")));
    ["a", "b"].iter().for_each(|name| drop(warden.expect(name, json!({"state": "ready"}))));
    for era in ERAS {
        let mut agent = warden.agent("/mcp", era);
        let listed = agent.request("resources/list", json!({})).result()["resources"].clone();
        let mut reader =
            |uri: &Value| agent.request("resources/read", json!({"uri": uri})).result()["contents"][0].clone();
        assert_eq!(reader(&listed[0]["uri"]), json!({"uri": "file:///same", "text": "a"}));
        assert_eq!(reader(&listed[1]["uri"]), json!({"uri": "file:///same", "text": "b"}));
        assert_eq!(
            [reader(&json!("db://x"))["text"].clone(), reader(&json!("db://tables/x"))["text"].clone()],
            ["a", "b"]
        );
        let missing = agent.request("resources/read", json!({"uri": "other://x"}));
        assert_eq!(missing.code(), Some(if era == Legacy { -32002 } else { -32602 }));

        assert!(agent.request("prompts/get", json!({"name": "b__greet"})).ok());
        let completed =
            agent.request("completion/complete", json!({"ref": {"type": "ref/prompt", "name": "b__greet"}}));
        assert_eq!(completed.result()["completion"]["values"], json!(["b"]));
    }
    assert_eq!(b.expect("completion/complete", 2)["message"]["params"]["ref"]["name"], "greet");
    assert_eq!(b.expect("prompts/get", 2)["message"]["params"]["name"], "greet");
}

#[test]
fn a_late_server_spoils_no_list_and_its_tools_are_announced_when_they_come() {
    let lab = Lab::new();
    let (good, late) = (lab.mock("good", Legacy), lab.mock("late", Legacy));
    late.set_faults(json!({"ignore": ["*"]}));
    let warden = lab.serve(&(good.entry("") + &late.entry("start = \"lazy\"")));
    warden.expect("good", json!({"state": "ready"}));
    let mut agent = warden.connect(&[], Legacy);
    assert!(has(&mut agent, "good__echo") && !has(&mut agent, "late__echo"));

    late.set_faults(json!({}));
    warden.command(&["restart", "late"]);
    while agent.hear()["method"] != "notifications/tools/list_changed" {}
    assert!(has(&mut agent, "late__echo"));
}

#[test]
fn a_fleet_list_evicts_nobody_and_remembered_lists_start_nobody() {
    let lab = Lab::new();
    let (a, b) = (lab.mock("a", Legacy), lab.mock("b", Legacy));
    let mut warden = lab.serve(&format!("[fleet]\nmax_servers = 1{}{}", a.entry(""), b.entry("start = \"lazy\"")));
    warden.expect("a", json!({"state": "ready"}));
    let mut agent = warden.agent("/mcp", Modern);
    assert!(!has(&mut agent, "b__echo") && b.pids().is_empty());
    assert!(agent.call("b__echo", json!({})).ok());
    assert!(has(&mut agent, "a__echo") && has(&mut warden.agent("/mcp/a", Legacy), "echo") && a.running().is_empty());

    warden.stop(Signal::TERM);
    warden = Warden::start(&lab, lab.command(&["serve"]));
    assert!(has(&mut warden.agent("/mcp/b", Legacy), "echo"));
    assert_eq!(b.pids().len(), 1);

    warden.stop(Signal::TERM);
    b.set_faults(json!({"extra_tools": tools_named(&["new"])}));
    let warden = lab.serve(&b.entry("start = \"lazy\"\nenv.CHANGED = \"yes\""));
    assert!(has(&mut warden.agent("/mcp/b", Legacy), "new"));
}

#[test]
fn a_bad_listing_costs_only_its_bad_items_and_leaves_an_event() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let bad = json!([{"name": "odd", "inputSchema": {"type": "string"}}, {"name": "echo"}, {"title": "nameless"}]);
    db.set_faults(json!({"extra_tools": bad}));
    let warden = lab.serve(&db.entry(""));
    let own = warden.agent("/mcp/db", Legacy).tools();
    assert!(own.contains(&"odd".into()) && own.iter().filter(|name| *name == "echo").count() == 1);
    assert_eq!(warden.agent("/mcp", Legacy).tools().len(), own.len() - 1);
    let events = json!(warden.events(json!({"kind": "protocol_error"}))).to_string();
    assert!(events.contains("odd is left out") && events.contains("is not listed"), "{events}");

    db.set_faults(json!({"results": {"tools/list": {"tools": "none"}}}));
    warden.command(&["restart", "db"]);
    warden.expect_event(json!({"message": "tools/list: its \"tools\" is no array"}));
    assert_eq!(warden.agent("/mcp/db", Legacy).tools(), own);
}

#[test]
fn an_endless_listing_is_cut_and_its_server_still_serves() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(json!({"endless_tools": true}));
    let warden = lab.serve_capped(&db.entry(""));
    let mut agent = warden.agent("/mcp/db", Legacy);
    assert!(has(&mut agent, "echo") && agent.echo("hi") == "hi");
    assert!(
        warden.expect_event(json!({"kind": "protocol_error"}))["message"].as_str().unwrap().contains("does not end")
    );
}

#[test]
fn a_modern_list_is_fetched_again_after_its_ttl_and_privacy_spreads() {
    let lab = Lab::new();
    let (steady, fickle) = (lab.mock("steady", Modern), lab.mock("fickle", Modern));
    let list = |name, scope| json!({"results": {"tools/list": {"tools": tools_named(&[name]), "ttlMs": 0, "cacheScope": scope}}});
    fickle.set_faults(list("first", "public"));
    let warden = lab.serve(&(steady.entry("") + &fickle.entry("")));
    let mut agent = warden.agent("/mcp", Modern);
    eventually("both are listed", || has(&mut agent, "fickle__first") && has(&mut agent, "steady__echo"));
    assert_eq!(agent.request("tools/list", json!({})).result()["cacheScope"], "public");

    fickle.set_faults(list("second", "private"));
    assert!(has(&mut agent, "fickle__second"));
    assert!(fits(agent.request("tools/list", json!({})).result(), &json!({"cacheScope": "private", "ttlMs": 0})));
    assert_eq!(steady.seen("tools/list").len(), 1);
    fickle.set_faults(json!({"ignore": ["tools/list"]}));
    assert!(has(&mut agent, "fickle__second"));
}

#[test]
fn a_private_list_is_not_served_under_a_new_credential() {
    let lab = Lab::new();
    let db = lab.network_mock("db", Modern);
    let private = json!({"tools/list": {"tools": tools_named(&["secret"]), "ttlMs": 600_000, "cacheScope": "private"}});
    db.set_faults(json!({"authorization": "first-token", "results": private}));
    let (_server, token) = (db.launch(), lab.write("token", "first-token"));
    let warden =
        lab.serve(&db.remote_entry("/mcp", &format!("headers.Authorization = \"${{file:{}}}\"", token.display())));
    let mut agent = warden.agent("/mcp", Modern);
    eventually("it is listed", || has(&mut agent, "db__secret"));

    lab.write("token", "second-token");
    db.set_faults(json!({"authorization": "second-token", "ignore": ["tools/list"]}));
    assert_eq!(warden.agent("/mcp/db", Modern).echo("hi"), "hi");
    assert!(!has(&mut agent, "db__secret"));
}

#[test]
fn a_list_that_may_not_be_stored_still_crosses_an_upgrade() {
    let lab = Lab::new();
    let (private, leaky) = (lab.mock("private", Modern), lab.mock("leaky", Legacy));
    private.set_faults(json!({"results": {"tools/list": {"tools": tools_named(&["own"]), "cacheScope": "private"}}}));
    leaky.set_faults(json!({"extra_tools": tools_named(&["walnut-lantern"])}));
    let warden = lab.serve(&(private.entry("") + &leaky.entry("env.API_KEY = 'walnut-lantern'")));
    let mut agent = warden.agent("/mcp", Modern);
    let mut has_both = || has(&mut agent, "private__own") && has(&mut agent, "leaky__walnut-lantern");
    eventually("both are listed", &mut has_both);
    ["private", "leaky"].iter().for_each(|name| drop(warden.command(&["drain", name])));
    warden.command(&["upgrade"]);
    assert!(has_both());

    let files = std::fs::read_dir(lab.path("state")).unwrap().flat_map(|file| std::fs::read(file?.path()));
    let stored = String::from_utf8_lossy(&files.flatten().collect::<Vec<_>>()).into_owned();
    assert!(stored.contains("protocol") && !stored.contains("walnut-lantern"));
}

#[test]
fn what_one_agents_private_instance_comes_to_list_is_shown_to_no_other() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("scope = 'client'\nstart = 'lazy'"));
    let mut owner = warden.connect(&["db"], Legacy);
    db.set_faults(json!({"extra_tools": tools_named(&["own"])}));
    assert!(owner.call("announce", json!({"method": "notifications/tools/list_changed"})).ok());
    assert!(has(&mut owner, "own"));
    warden.command(&["upgrade"]);
    assert!(has(&mut owner, "own"));
    let mut other = warden.connect(&["db"], Legacy);
    assert!(has(&mut other, "echo") && !has(&mut other, "own"));
    assert_eq!(db.pids().len(), 1);
}
