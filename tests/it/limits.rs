//! The limits behind the gateway, each reached and passed by a supervisor under a cap on memory.
//!
//! The figures are those of docs/limits.md.

use crate::harness::*;

/// So that on a slow machine no deadline ends what a test has piled up.
const UNHURRIED: &str = "call_timeout = '10m'\nkeepalive = { interval = '10m' }";
/// Requests that are sent before their replies are read. Few enough to fit in a pipe.
const AT_ONCE: usize = 64;

#[track_caller]
fn assert_refused(reply: &Reply, why: &str) {
    assert!(reply.code().is_some() && reply.raw.contains(why), "{reply:?}");
}

/// Makes requests that must all succeed, without a round trip for each.
fn request_all(agent: &mut Agent<Bridge>, method: &str, params: impl Iterator<Item = Value>) {
    for batch in params.collect::<Vec<_>>().chunks(AT_ONCE) {
        for params in batch {
            agent.begin(method, params.clone());
        }
        for _ in batch {
            let reply = agent.finish();
            assert!(reply.ok(), "{reply:?}");
        }
    }
}

/// The next message with this method. No reply may come first.
#[track_caller]
fn hear(agent: &mut Agent<Bridge>, method: &str) -> Value {
    loop {
        let message = agent.hear();
        assert!(message["method"].is_string(), "wanted {method}, heard {message}");
        if message["method"] == method {
            return message;
        }
    }
}

fn acknowledgement(agent: &mut Agent<Bridge>) -> Value {
    hear(agent, "notifications/subscriptions/acknowledged")
}

fn uri(number: usize) -> String {
    format!("mock://db/{number}")
}

#[test]
fn a_subscription_past_the_hosts_limit_is_refused_until_one_is_closed() {
    const SUBSCRIPTIONS: usize = 4096;
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Modern).entry(UNHURRIED));
    let (mut hoarder, mut other) = (warden.connect(&["db"], Modern), warden.connect(&["db"], Modern));
    assert!(!hoarder.tools().is_empty());
    let filter = json!({"notifications": {"toolsListChanged": true}});
    for _ in 0..SUBSCRIPTIONS / AT_ONCE {
        for _ in 0..AT_ONCE {
            hoarder.begin("subscriptions/listen", filter.clone());
        }
        for _ in 0..AT_ONCE {
            acknowledgement(&mut hoarder);
        }
    }
    assert_refused(&other.request("subscriptions/listen", filter.clone()), "4096 subscriptions");

    hoarder.notify("notifications/cancelled", json!({"requestId": hoarder.id}));
    assert_eq!(hoarder.echo("after the cancellation"), "after the cancellation");
    other.begin("subscriptions/listen", filter);
    acknowledgement(&mut other);
}

#[test]
fn a_subscription_or_a_session_watches_only_so_many_resources() {
    const RESOURCES: usize = 1024;
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Legacy).entry(UNHURRIED));
    let filter = |count| json!({"notifications": {"resourceSubscriptions": (0..count).map(uri).collect::<Value>()}});
    let mut modern = warden.connect(&["db"], Modern);
    assert_refused(&modern.request("subscriptions/listen", filter(RESOURCES + 1)), "1024 resources");
    modern.begin("subscriptions/listen", filter(RESOURCES));
    assert!(fits(&acknowledgement(&mut modern)["params"], &filter(RESOURCES)));

    let resource = |number| json!({"uri": uri(number)});
    let mut legacy = warden.connect(&["db"], Legacy);
    request_all(&mut legacy, "resources/subscribe", (0..RESOURCES).map(resource));
    assert_refused(&legacy.request("resources/subscribe", resource(RESOURCES)), "1024 resources");
    assert!(legacy.request("resources/unsubscribe", resource(0)).ok());
    assert!(legacy.request("resources/subscribe", resource(RESOURCES)).ok());
}

#[test]
fn a_question_past_a_legacy_agents_limit_gets_an_error_until_one_is_answered() {
    const QUESTIONS: usize = 256;
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Legacy).entry(&format!("max_in_flight = 1000\n{UNHURRIED}")));
    let mut agent = warden.connect(&["db"], Legacy);
    let ask = |agent: &mut Agent<Bridge>| {
        agent.begin_call("ask", json!({}));
        hear(agent, "elicitation/create")
    };
    let open: Vec<_> = (0..QUESTIONS).map(|_| ask(&mut agent)).collect();

    let refused = agent.call("ask", json!({}));
    let told: Value = serde_json::from_str(refused.text()).unwrap();
    assert!(told["error"]["message"].as_str().unwrap().contains("256 questions open"), "{refused:?}");

    let answer = json!({"jsonrpc": "2.0", "id": open[0]["id"], "result": agent.answer});
    agent.transport.tell(&answer.to_string()).unwrap();
    assert!(agent.finish().text().contains("accept"));
    ask(&mut agent);
}

#[test]
fn a_server_that_never_has_enough_input_fails_its_call() {
    const ROUNDS: usize = 100;
    let lab = Lab::new();
    let db = lab.mock("db", Modern);
    let form = json!({"message": "And?", "requestedSchema": {"type": "object", "properties": {}}});
    let asked = json!({"more": {"method": "elicitation/create", "params": form}});
    db.set_faults(json!({"results": {"tools/call": {"resultType": "input_required", "inputRequests": asked}}}));
    let warden = lab.serve_capped(&db.entry(UNHURRIED));
    let mut agent = warden.connect(&["db"], Legacy);

    let reply = agent.call("echo", json!({}));
    assert_refused(&reply, "asked for input 100 times");
    let questions = reply.before.iter().filter(|message| message["method"] == "elicitation/create");
    assert_eq!((questions.count(), db.calls().len()), (ROUNDS, ROUNDS + 1));

    db.set_faults(json!({}));
    assert_eq!(agent.echo("hi"), "hi");
}

#[test]
fn a_call_past_those_that_wait_for_an_instance_is_refused_at_once() {
    const WAITING: usize = 4096;
    const AGENTS: usize = 8;
    let lab = Lab::new();
    let (db, neighbour) = (lab.mock("db", Legacy), lab.mock("neighbour", Legacy));
    let entries = db.entry(&format!("max_in_flight = 1\n{UNHURRIED}")) + &neighbour.entry(UNHURRIED);
    let warden = lab.serve_capped(&format!("[fleet]\nqueue_timeout = '10m'{entries}"));
    let mut first = warden.connect(&["db"], Legacy);
    assert!(!first.tools().is_empty());
    first.begin_call("wait", json!({"gate": "go"}));
    db.expect("tools/call", 1);
    let crowd = |_| {
        let mut agent = warden.connect(&["db"], Legacy);
        for _ in 0..WAITING / AGENTS {
            agent.begin_call("echo", json!({}));
        }
        // Requests begin in order, so this reply shows that all the calls wait and none was refused.
        assert_eq!(agent.request("ping", json!({})).message["id"], agent.id);
        agent
    };
    let waiting: Vec<_> = (0..AGENTS).map(crowd).collect();

    let refused = warden.agent("/mcp/db", Legacy).call("echo", json!({}));
    assert!(fits(refused.refusal(), &json!({"reason": "busy", "delivered": false})), "{refused:?}");
    assert_eq!((warden.agent("/mcp/neighbour", Legacy).echo("hi").as_str(), db.calls().len()), ("hi", 1));

    drop(waiting);
    lab.write("go", "");
    assert!(first.finish().ok());
    assert_eq!(first.echo("hi"), "hi");
}

#[test]
fn a_listing_of_too_many_items_is_cut_with_an_event() {
    const ITEMS: usize = 20_000;
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let prompts: Value = (0..=ITEMS).map(|number| json!({"name": number.to_string()})).collect();
    db.set_faults(json!({"results": {"prompts/list": {"prompts": prompts}}}));
    let warden = lab.serve_capped(&db.entry(UNHURRIED));
    let message = "prompts/list: it does not end, so only its first 20000 items are kept";
    warden.expect_event(json!({"kind": "protocol_error", "message": message}));

    let mut agent = warden.agent("/mcp/db", Legacy);
    assert_eq!(agent.request("prompts/list", json!({})).result()["prompts"].as_array().map(Vec::len), Some(ITEMS));
    db.set_faults(json!({}));
    assert_eq!(agent.echo("hi"), "hi");
}

#[test]
fn a_log_keeps_only_its_newest_lines_and_bytes_and_cuts_a_long_line() {
    const LINES: usize = 1000;
    const BYTES: usize = 256 << 10;
    const LINE_BYTES: usize = 4 << 10;
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Legacy).entry(UNHURRIED));
    let mut agent = warden.agent("/mcp/db", Legacy);
    let mut log_after = |lines: String, last: &str| {
        assert!(agent.call("emit", json!({"stderr": format!("{lines}{last}\n")})).ok());
        eventually("the last line is logged", || warden.command(&["logs", "db", "-n", "1"]).contains(last));
        let text = |line| serde_json::from_str::<Value>(line).unwrap()["text"].as_str().unwrap().to_owned();
        warden.command(&["logs", "db", "--json"]).lines().map(text).collect::<Vec<_>>()
    };

    let log = log_after((0..LINES + 100).map(|number| format!("line {number}\n")).collect(), "the short ones end");
    assert!(log.len() == LINES && !log.contains(&"line 100".into()), "{} lines from {}", log.len(), log[0]);

    let log = log_after(format!("{}\n", "x".repeat(LINE_BYTES + 100)).repeat(100), "the long ones end");
    let bytes: usize = log.iter().map(String::len).sum();
    assert!((BYTES - LINE_BYTES..=BYTES).contains(&bytes), "{bytes} bytes");
    assert_eq!(log.iter().map(String::len).max(), Some(LINE_BYTES));
}

#[test]
fn an_oversized_reply_fails_only_its_own_call_on_every_transport() {
    let lab = Lab::new();
    let remotes = ["mcp", "sse", "ws"].map(|name| lab.network_mock(name, Legacy));
    let _servers = remotes.each_ref().map(Mock::launch);
    let entries: String = remotes.iter().map(|it| it.remote_entry(&format!("/{}", it.name), UNHURRIED)).collect();
    let piped = lab.mock("stdio", Legacy);
    let warden = lab.serve_capped(&format!("max_message = '1MiB'{}{entries}", piped.entry(UNHURRIED)));
    for server in remotes.iter().chain([&piped]) {
        let target = format!("/mcp/{}", server.name);
        let (mut bystander, mut agent) = (warden.agent(&target, Legacy), warden.agent(&target, Legacy));
        bystander.begin_call("wait", json!({"gate": server.name}));
        server.expect("tools/call", 1);

        let reply = agent.call("big", json!({"bytes": 2 << 20}));
        assert!(reply.refusal()["reason"] == "too_large" && reply.raw.contains("max_message"), "{target}: {reply:?}");
        assert_eq!(agent.call("big", json!({"bytes": 900_000})).text().len(), 900_000, "{target}");
        lab.write(&server.name, "");
        assert!(bystander.finish().ok(), "{target}");
    }
}

#[test]
fn a_call_that_asks_fails_while_too_many_wait_for_modern_agents() {
    const CALLS: usize = 4096;
    const SERVERS: usize = 32;
    let lab = Lab::new();
    let entries: String =
        (0..SERVERS).map(|number| lab.mock(&format!("db{number}"), Legacy).entry(UNHURRIED)).collect();
    let warden = lab.serve_capped(&format!("[fleet]\nmax_memory = '64GiB'\nqueue_timeout = '10m'{entries}"));
    let mut agent = warden.connect(&[], Modern);
    for _ in 0..CALLS / SERVERS {
        for number in 0..SERVERS {
            agent.begin_call(&format!("db{number}__ask"), json!({}));
        }
        for _ in 0..SERVERS {
            let reply = agent.finish();
            assert_eq!(reply.result()["resultType"], "input_required", "{reply:?}");
        }
    }
    assert_refused(&agent.request("tools/call", json!({"name": "db0__ask"})), "4096 others");
    assert!(agent.call("db1__echo", json!({})).ok());
}

#[test]
fn past_the_limit_the_oldest_task_is_forgotten() {
    const TASKS: usize = 4096;
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&db.entry(UNHURRIED));
    let mut agent = warden.connect(&["db"], Legacy);
    let task = |number: usize| {
        let result = json!({"task": {"taskId": number.to_string(), "status": "working"}});
        json!({"name": "literal", "arguments": {"json": result.to_string()}, "task": {}})
    };
    assert!(agent.request("tools/call", task(0)).ok());
    request_all(&mut agent, "tools/call", (1..TASKS).map(task));
    db.set_faults(json!({"results": {"tasks/get": {"status": "working"}}}));
    assert!(agent.request("tasks/get", json!({"taskId": "0"})).ok());

    assert!(agent.request("tools/call", task(TASKS)).ok());
    assert_eq!(agent.request("tasks/get", json!({"taskId": "0"})).code(), Some(-32602));
    assert!(agent.request("tasks/get", json!({"taskId": "1"})).ok());
}

#[test]
fn a_tool_past_those_that_are_held_is_refused_and_a_held_one_can_still_be_changed() {
    const TOOLS: usize = 256;
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Legacy).entry(UNHURRIED));
    let trip = |number: usize| lab.run(&["trip", "db", "--tool", &format!("tool{number}")]);
    for number in 0..TOOLS {
        trip(number).ok();
    }
    let refused = trip(TOOLS);
    assert!(refused.code == Some(1) && refused.stderr.contains("256 of its tools are held"), "{refused:?}");
    trip(0).ok();
    warden.command(&["trip", "db"]);
}

#[test]
fn a_handshake_may_declare_only_so_much() {
    const BYTES: usize = 64 << 10;
    let lab = Lab::new();
    let _warden = lab.serve_capped(&lab.mock("db", Legacy).entry(UNHURRIED));
    let declaring = |bytes: usize| {
        let capabilities = json!({"x": "x".repeat(bytes - r#"{"x":""}"#.len())});
        Agent { capabilities, ..Agent::new(Http::new(lab.port, "/mcp/db"), Legacy) }.initialize()
    };
    assert!(declaring(BYTES).ok());
    assert_refused(&declaring(BYTES + 1), "65536 bytes");
}

#[test]
fn only_a_burst_of_notifications_leaves_an_event() {
    const A_SECOND: usize = 200;
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Legacy).entry(UNHURRIED));
    let mut agent = warden.agent("/mcp/db", Legacy);
    let line = json!({"jsonrpc": "2.0", "method": "notifications/indexing"}).to_string();
    let mut has_event_after = |count| {
        assert!(agent.call("emit", json!({"line": line, "count": count})).ok());
        warden.command(&["events"]).contains("a burst of notifications")
    };
    // The burst is twice the limit, since a second may end in its middle.
    assert_eq!([has_event_after(A_SECOND - 1), has_event_after(2 * A_SECOND)], [false, true]);
}
