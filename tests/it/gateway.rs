//! The gateway's routes, guards and sessions.

use crate::harness::*;

const TOKEN: &str = "sesame-sesame-sesame";
const CHANGED: &str = "notifications/resources/updated";

fn one_server(gateway_keys: &str) -> (Mock, Warden) {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&format!("{gateway_keys}\n{}", db.entry("")));
    (db, warden)
}

fn ping(id: u64) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": "ping"})
}

#[test]
fn strangers_reach_no_server_and_the_token_goes_no_further() {
    let lab = Lab::new();
    let db = lab.network_mock("db", Modern);
    let _server = db.launch();
    let warden = lab.serve(&format!("token = '{TOKEN}'\n{}", db.remote_entry("/mcp", "")));
    let (bare, bearer) = (|| Http::new(lab.port, "/mcp/db"), format!("Bearer {TOKEN}"));
    let keyed = || bare().with("authorization", &bearer);
    let strangers = [
        (bare(), 401),
        (bare().with("authorization", "Bearer sesame"), 401),
        (keyed().with("origin", "http://a.example"), 403),
        (keyed().with("origin", "null"), 403),
        (keyed().with("host", "a.example"), 403),
    ];
    for (stranger, status) in strangers {
        assert_eq!(Agent::new(stranger, Modern).call("echo", json!({})).status, status);
    }
    assert!(db.calls().is_empty());

    assert_eq!(Agent::new(keyed().with("origin", "http://localhost:3000"), Modern).echo("hi"), "hi");
    assert!(!lab.read("db.journal").contains(TOKEN) && !warden.log().contains(TOKEN));
}

#[test]
fn health_needs_no_token_and_metrics_do() {
    let (_, warden) = one_server(&format!("token = '{TOKEN}'"));
    let get = |path, headers| Connection::once(warden.lab.port, "GET", path, headers, "");
    assert_eq!((get("/healthz", &[]).status, get("/metrics", &[]).status), (200, 401));
    let bearer = format!("Bearer {TOKEN}");
    let keyed = [("authorization", bearer.as_str())];
    assert!(get("/metrics", &keyed).body.contains("mcpwarden_"));
    assert_eq!((get("/mcp", &keyed).status, get("/elsewhere", &keyed).status), (405, 404));
}

#[test]
fn a_bad_message_fails_alone_with_the_code_that_json_rpc_names() {
    let (_, warden) = one_server("");
    let (mut http, mut stdio) = (warden.agent("/mcp/db", Legacy), warden.connect(&["db"], Legacy));
    for (bad, code) in [("{nope", -32700), (r#"{"id":1,"method":"ping"}"#, -32600), ("7", -32600), ("[]", -32600)] {
        let reply = http.send(bad);
        assert_eq!((reply.status, reply.code()), (400, Some(code)), "{bad}: {reply:?}");
        assert_eq!(stdio.send(bad).code(), Some(code), "{bad}");
    }
    assert_eq!([http.echo("hi"), stdio.echo("hi")], ["hi", "hi"]);

    let unknown = Agent::new(Http::new(warden.lab.port, "/mcp/nobody"), Legacy).initialize();
    assert!(unknown.status == 404 && unknown.raw.contains("nobody"), "{unknown:?}");
}

#[test]
fn a_reply_is_json_unless_something_comes_before_it() {
    let (_, warden) = one_server("");
    for era in ERAS {
        let mut agent = warden.agent("/mcp/db", era);
        let plain = agent.compose("tools/call", json!({"name": "sleep"})).to_string();
        let tracked =
            agent.compose("tools/call", json!({"name": "sleep", "_meta": {"progressToken": "t"}})).to_string();
        assert!(!agent.transport.aside("POST", &plain).unwrap().0.is_stream());

        let reply = agent.send(&tracked);
        assert!(reply.ok() && reply.before[0]["params"]["progressToken"] == "t", "{reply:?}");
        assert_eq!(agent.echo("the connection is kept"), "the connection is kept");

        let (response, _) = agent.transport.fork().with("accept", "application/json").aside("POST", &tracked).unwrap();
        assert!(response.body.contains("result"), "{response:?}");
    }
}

#[test]
fn a_session_belongs_to_its_route_and_deleting_it_cancels_its_calls() {
    let (db, warden) = one_server("");
    let mut agent = warden.agent("/mcp/db", Legacy);
    let status = |transport: &Http, verb| transport.aside(verb, &ping(9).to_string()).unwrap().0.status;
    let mut astray = agent.transport.fork();
    astray.target = "/mcp".into();
    assert_eq!([status(&agent.transport, "POST"), status(&astray, "POST")], [200, 404]);
    assert_eq!(status(&Http::new(warden.lab.port, "/mcp/db"), "POST"), 400);

    agent.begin_call("hang", json!({}));
    db.expect("tools/call", 1);
    assert_eq!(agent.transport.aside("DELETE", "").unwrap().0.status, 200);
    db.expect("notifications/cancelled", 1);
    assert_eq!(status(&agent.transport, "POST"), 404);
}

#[test]
fn a_sessions_stream_carries_notifications_and_ends_with_the_session() {
    let (_, warden) = one_server("");
    let mut agent = warden.agent("/mcp/db", Legacy);
    let (response, mut stream) = agent.transport.aside("GET", "").unwrap();
    assert!(response.is_stream());
    let note = json!({"uri": "mock://db/note"});
    assert!(agent.request("resources/subscribe", note.clone()).ok());
    agent.call("announce", json!({"method": CHANGED, "params": note}));
    while !stream.event().unwrap().expect("the stream ended").contains(CHANGED) {}

    agent.transport.aside("DELETE", "").unwrap();
    while stream.event().unwrap().is_some() {}
}

#[test]
fn hanging_up_cancels_a_modern_call_and_not_a_legacy_one() {
    for meta in [json!({}), json!({"progressToken": 1})] {
        let (db, warden) = one_server("");
        for (count, era) in [(1, Legacy), (2, Modern)] {
            let mut agent = warden.agent("/mcp/db", era);
            agent.begin("tools/call", json!({"name": "wait", "arguments": {"gate": "go"}, "_meta": meta}));
            db.expect("tools/call", count);
            if meta != json!({}) {
                assert_eq!(agent.hear()["method"], "notifications/progress");
            }
        }
        let cancelled = db.expect("notifications/cancelled", 1);
        assert_eq!(cancelled["message"]["params"]["requestId"], db.calls()[1]["message"]["id"]);
        warden.expect("db", json!({"in_flight": 1}));
        warden.lab.write("go", "");
        warden.expect("db", json!({"in_flight": 0}));
        assert_eq!(db.seen("notifications/cancelled").len(), 1);
    }
}

#[test]
fn batches_are_taken_in_the_one_revision_that_has_them() {
    fn check<T: Transport>(transport: impl Fn() -> T) {
        let echo = json!({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "echo"}});
        let batch = json!([ping(1), {"jsonrpc": "2.0", "method": "notifications/initialized"}, echo, 7]).to_string();
        let reply = Agent { version: "2025-03-26", ..Agent::new(transport(), Legacy) }.opened().send(&batch);
        let replies = reply.message.as_array().unwrap_or_else(|| panic!("{reply:?}"));
        let mut outcomes: Vec<_> = replies.iter().map(|it| (it["id"].as_u64(), it["result"].is_object())).collect();
        outcomes.sort();
        assert_eq!(outcomes, [(None, false), (Some(1), true), (Some(2), true)]);
        assert_eq!(Agent::new(transport(), Legacy).opened().send(&batch).code(), Some(-32600));
    }
    let (_, warden) = one_server("");
    check(|| Http::new(warden.lab.port, "/mcp/db"));
    check(|| Bridge::spawn(&mut warden.lab.command(&["connect", "db"])));
}

#[test]
fn a_reload_moves_the_port_and_changes_the_token() {
    let (db, warden) = one_server("");
    let mut moved = warden.lab.clone();
    moved.port = free_port();
    moved.configure(&format!("token = '{TOKEN}'\n{}", db.entry("")));
    warden.command(&["reload"]);
    eventually("it listens on the new port", || Connection::open(moved.port).is_ok());
    assert_eq!(Connection::once(moved.port, "GET", "/metrics", &[], "").status, 401);
    assert!(Connection::open(warden.lab.port).is_err());
}

#[test]
fn a_reload_to_a_port_that_is_taken_changes_nothing() {
    let (db, warden) = one_server("");
    let mut moved = warden.lab.clone();
    moved.port = free_port();
    let _squatter = std::net::TcpListener::bind(("127.0.0.1", moved.port)).unwrap();
    moved.configure(&format!("token = '{TOKEN}'\n{}", db.entry("")));
    let reload = warden.lab.run(&["reload"]);
    assert!(reload.code == Some(1) && reload.stderr.contains("cannot listen"), "{reload:?}");
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
}

#[test]
fn a_sessions_call_is_resumed_after_the_last_event_that_arrived() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let mut agent = warden.agent("/mcp/db", Legacy);
    let params = json!({"name": "wait", "arguments": {"gate": "open", "text": "kept"}, "_meta": {"progressToken": 1}});
    let call = agent.compose("tools/call", params).to_string();
    let (_, mut stream) = agent.transport.aside("POST", &call).unwrap();
    assert!(stream.event().unwrap().unwrap().contains("progress"));
    let resume = |http: &Http, event: &str| http.fork().with("last-event-id", event).aside("GET", "").unwrap();
    let event = std::mem::take(&mut stream.last_event_id);
    drop(stream);

    lab.write("open", "");
    assert_eq!(resume(&warden.agent("/mcp/db", Legacy).transport, &event).0.status, 400);
    let (_, mut rest) = resume(&agent.transport, &event);
    assert!(rest.event().unwrap().unwrap().contains(r#""result""#));
    assert_eq!(rest.event().unwrap(), None);
    assert_eq!(resume(&agent.transport, &rest.last_event_id).0.status, 204);
    assert_eq!(db.calls().len(), 1);
}

#[test]
fn large_results_that_overlap_each_arrive_whole() {
    let lab = Lab::new();
    let [left, right] = ["left", "right"].map(|name| lab.mock(name, Legacy));
    let warden = lab.serve(&(left.entry("") + &right.entry("")));
    let (mut http, mut stdio) = (warden.agent("/mcp/left", Legacy), warden.connect(&["right"], Legacy));
    // Each size takes over the memory of the one before.
    for (round, count) in [200_000, 10_000, 150_000, 5, 40_000].into_iter().enumerate() {
        let [one, other] = ['h', 's'].map(|letter| format!("{letter}{round}, ").repeat(count));
        http.begin_call("echo", json!({"text": one}));
        stdio.begin_call("echo", json!({"text": other}));
        assert!(stdio.finish().text() == other && http.finish().text() == one, "round {round}");
    }
}
