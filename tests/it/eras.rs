//! Calls in every pairing of eras: what is translated, what is checked, and what is left alone.

use crate::harness::*;

/// Runs a check for each era of agent against a stdio server `db` of each era.
pub fn in_every_pairing(settings: &str, check: impl Fn(&Warden, &Mock, Era, Era)) {
    for server in ERAS {
        let lab = Lab::new();
        let db = lab.mock("db", server);
        let warden = lab.serve(&db.entry(settings));
        ERAS.into_iter().for_each(|agent| check(&warden, &db, agent, server));
    }
}

fn literal(agent: &mut Agent<Http>, result: &str) -> Reply {
    agent.call("literal", json!({"json": result}))
}

#[test]
fn each_feature_comes_back_in_the_agents_own_era() {
    in_every_pairing("", |warden, db, era, server| {
        let mut agent = warden.agent("/mcp/db", era);
        let completion =
            json!({"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "a", "value": ""}});
        for (method, params, member, is_cacheable) in [
            ("tools/list", json!({}), "tools", true),
            ("prompts/list", json!({}), "prompts", true),
            ("resources/list", json!({}), "resources", true),
            ("resources/templates/list", json!({}), "resourceTemplates", true),
            ("resources/read", json!({"uri": "mock://db/note"}), "contents", true),
            ("prompts/get", json!({"name": "greet"}), "messages", false),
            ("completion/complete", completion, "completion", false),
            ("tools/call", json!({"name": "echo"}), "content", false),
        ] {
            let reply = agent.request(method, params);
            let has = |key: &str| reply.result().get(key).is_some();
            assert!(has(member) && has("resultType") == (era == Modern), "{method}: {reply:?}");
            assert_eq!(has("ttlMs") && has("cacheScope"), era == Modern && is_cacheable, "{method}: {reply:?}");
        }
        let sent = db.calls().pop().unwrap();
        let client = &sent["message"]["params"]["_meta"]["io.modelcontextprotocol/clientInfo"];
        assert_eq!(client["name"] == "test-agent", server == Modern, "{sent}");
    });
}

#[test]
fn unknown_methods_fields_and_awkward_json_pass_untouched() {
    const AWKWARD: &str = r#"{"z":123456789012345678901234567890,"y":1.10,"huge":1e400,"half":"\ud800"}"#;
    in_every_pairing("", |warden, db, era, _| {
        db.set_faults(json!({"results": {"acme/frob": {"novel": true}}}));
        let mut agent = warden.agent("/mcp/db", era);
        assert_eq!(agent.request("acme/frob", json!({"_meta": {"acme/trace": 7}})).result()["novel"], true);
        assert_eq!(db.seen("acme/frob").pop().unwrap()["message"]["params"]["_meta"]["acme/trace"], 7);
        let reply = literal(&mut agent, &format!(r#"{{"content":[],"novel":{AWKWARD}}}"#));
        assert!(reply.raw.contains(AWKWARD), "{reply:?}");
    });
}

#[test]
fn what_one_era_forbids_is_put_in_its_terms() {
    let lab = Lab::new();
    let (old, new) = (lab.mock("old", Legacy), lab.mock("new", Modern));
    let listed = json!({"name": "rows", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}});
    new.set_faults(json!({"extra_tools": [listed]}));
    let warden = lab.serve(&(old.entry("") + &new.entry("")));

    let mut modern = warden.agent("/mcp/old", Modern);
    assert_eq!(modern.call("error", json!({"code": -32002})).code(), Some(-32602));
    assert_eq!(modern.call("error", json!({"code": -32042})).code(), Some(-32603));
    assert_eq!(warden.agent("/mcp/old", Legacy).call("error", json!({"code": -32002})).code(), Some(-32002));

    for (era, content, schema) in [(Legacy, json!({"result": [1]}), Value::Null), (Modern, json!([1]), json!("array"))]
    {
        let mut agent = warden.agent("/mcp/new", era);
        let reply = literal(&mut agent, r#"{"resultType":"complete","content":[],"structuredContent":[1]}"#);
        assert_eq!(reply.result()["structuredContent"], content);
        let tools = agent.request("tools/list", json!({}));
        assert_eq!(tools.result()["tools"].as_array().unwrap().last().unwrap()["outputSchema"]["type"], schema);
    }
}

#[test]
fn a_modern_request_that_breaks_a_rule_gets_the_named_error_and_status() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let with = |header, value| Agent::new(Http::new(lab.port, "/mcp/db").with(header, value), Modern);
    let verdict = |reply: Reply| (reply.status, reply.code().unwrap());

    for (header, value) in [("mcp-name", "other"), ("mcp-method", "tools/list"), ("mcp-protocol-version", "2025-11-25")]
    {
        assert_eq!(verdict(with(header, value).call("echo", json!({}))), (400, -32020), "{header}");
    }
    let mut agent = warden.agent("/mcp/db", Modern);
    assert_eq!(verdict(agent.request("ping", json!({}))), (404, -32601));
    assert_eq!(verdict(agent.request("acme/nothing", json!({}))), (404, -32601));
    assert_eq!(verdict(agent.send(r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#)), (400, -32602));
    agent.version = "1999-01-01";
    let reply = agent.call("echo", json!({}));
    let data = &reply.message["error"]["data"];
    let call = data["call"].as_u64().unwrap();
    assert_eq!(*data, json!({"supported": ["2026-07-28"], "requested": "1999-01-01", "call": call}));
    assert_eq!(verdict(reply), (400, -32022));
    assert!(db.calls().is_empty());
    assert_eq!(with("mcp-name", "=?base64?ZWNobw==?=").echo("encoded"), "encoded");
    assert_eq!(verdict(warden.agent("/mcp/db", Legacy).request("acme/nothing", json!({}))), (200, -32601));
}

#[test]
fn marked_arguments_are_checked_built_and_forwarded_as_headers() {
    let lab = Lab::new();
    let db = lab.network_mock("db", Modern);
    let tool = |name, kind| {
        let region = json!({"type": kind, "x-mcp-header": "Region"});
        json!({"name": name, "inputSchema": {"type": "object", "properties": {"region": region}}})
    };
    db.set_faults(json!({"extra_tools": [tool("query", "string"), tool("invalid", "number")]}));
    let _server = db.launch();
    let warden = lab.serve(&db.remote_entry("/mcp", ""));
    let last_headers = || db.calls().pop().unwrap()["headers"].clone();

    let mut legacy = warden.agent("/mcp", Legacy);
    assert!(legacy.call("db__query", json!({"region": "süd\r\n"})).ok());
    assert!(fits(&last_headers(), &json!({"mcp-name": "query", "mcp-param-region": "=?base64?c8O8ZA0K?="})));
    assert!(!legacy.tools().contains(&"db__invalid".into()));
    warden.expect_event(json!({"server": "db", "kind": "protocol_error"}));

    let http = Http::new(lab.port, "/mcp/db").with("mcp-param-region", "west").with("mcp-param-novel", "kept");
    let mut modern = Agent::new(http, Modern);
    assert_eq!(modern.call("query", json!({"region": "east"})).code(), Some(-32020));
    assert!(modern.call("query", json!({"region": "west"})).ok());
    assert!(fits(&last_headers(), &json!({"mcp-param-region": "west", "mcp-param-novel": "kept"})));
    assert_eq!(db.calls().len(), 2);
}

#[test]
fn agents_that_share_ids_and_tokens_get_only_their_own_progress_and_cancellations() {
    in_every_pairing("", |warden, db, era, _| {
        let (gate, earlier) = (format!("{era:?}"), db.calls().len());
        let [mut quitter, mut stayer] = ["quitter", "stayer"].map(|name| {
            let mut agent = warden.connect(&["db"], era);
            let arguments = json!({"gate": gate, "text": name});
            agent.begin("tools/call", json!({"name": "wait", "arguments": arguments, "_meta": {"progressToken": "t"}}));
            assert!(fits(&agent.hear()["params"], &json!({"progressToken": "t", "message": name})));
            agent
        });
        quitter.notify("notifications/cancelled", json!({"requestId": quitter.id}));
        let cancelled = json!({"message": {"params": {"requestId": db.calls()[earlier]["message"]["id"]}}});
        eventually("the server hears of it", || !db.journal(&cancelled).is_empty());
        warden.lab.write(&gate, "");
        assert_eq!(stayer.finish().text(), "stayer");
        assert_eq!(quitter.echo("next"), "next");
    });
}

#[test]
fn a_server_that_never_started_still_shakes_hands_and_says_why_calls_fail() {
    let warden = Lab::new().serve("[servers.gone]\ncommand = \"no-such-program\"");
    for era in ERAS {
        let mut agent = warden.agent("/mcp/gone", era);
        let (call, list) = (agent.call("echo", json!({})), agent.request("tools/list", json!({})));
        assert!(call.result()["isError"] == true && call.raw.contains("no-such-program"), "{call:?}");
        assert!(list.code() == Some(-31000) && list.refusal()["server"] == "gone", "{list:?}");
    }
}

#[test]
fn a_private_server_has_one_instance_for_each_agent_and_no_name_reaches_anothers() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry("scope = \"client\""));
    let mut session = warden.agent("/mcp/db", Legacy);
    let own = session.whoami()["pid"].clone();
    let key = warden.expect("db", json!({"pid": own}))["instance"].as_str().unwrap().replace('#', "%23");
    let named = |name: &str| warden.agent(&format!("/mcp/db?agent={name}"), Modern).whoami()["pid"].clone();
    assert!(named("ann") == named("ann") && named("ann") != named("bob") && named(&key) != own);
    assert!(warden.agent("/mcp/db", Modern).call("echo", json!({})).raw.contains("?agent="));

    session.transport.aside("DELETE", "").unwrap();
    eventually("its instance stops", || !alive(own.as_u64().unwrap() as u32));
    assert_eq!(db.running().len(), 3);
}

#[test]
fn a_workspace_outside_the_roots_is_refused_by_name_and_starts_nothing() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    ["root/tree/file", "outside/file"].iter().for_each(|name| drop(lab.write(name, "")));
    std::os::unix::fs::symlink(lab.path("outside"), lab.path("root/link")).unwrap();
    let warden = lab.serve(&format!("workspace_roots = [{:?}]{}", lab.path("root"), db.entry("scope = \"workspace\"")));
    let agent = |name| warden.agent(&format!("/mcp/db?workspace={}", lab.path(name).display()), Modern);
    for name in ["root/link", "root/../outside"] {
        let reply = agent(name).call("echo", json!({}));
        assert!(reply.status == 403 && reply.raw.contains(name), "{reply:?}");
    }
    assert!(db.pids().is_empty());
    assert_eq!(agent("root/tree/../tree").whoami()["cwd"], json!(lab.path("root/tree")));
}
