//! Past each of the gateway's limits comes a refusal, and no client can spoil it for the others.

use mcpwarden::gateway::limits;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::harness::*;

const DESCRIPTORS: usize = 120;
const CONNECTIONS: usize = DESCRIPTORS / 3;

fn serve_with_few_descriptors(lab: &Lab, config: &str) -> Warden {
    lab.configure(config);
    let mut serve = lab.program("sh");
    let script = format!("ulimit -d {MEMORY_CAP_KIB} && ulimit -n {DESCRIPTORS} && exec \"$0\" serve");
    serve.arg("-c").arg(script).arg(&lab.binary);
    Warden::start(lab, serve)
}

#[test]
fn an_oversized_request_is_refused_by_name_and_reaches_no_server() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("max_message = '1MiB'\n{}", db.entry("")));
    let (mut http, mut stdio) = (warden.agent("/mcp/db", Legacy), warden.connect(&["db"], Legacy));
    let text = "x".repeat(2 << 20);

    let reply = http.call("echo", json!({"text": text}));
    assert!(reply.status == 413 && reply.raw.contains("max_message"), "{reply:?}");
    let reply = stdio.call("echo", json!({"text": text}));
    assert!(reply.message["id"] == stdio.id && reply.raw.contains("max_message"), "{reply:?}");

    let mut chunked = Connection::open(lab.port).unwrap();
    let head = "POST /mcp/db HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked";
    chunked.write(&format!("{head}\r\n\r\n{:x}\r\n{text}\r\n", text.len())).unwrap();
    assert_eq!(chunked.response().unwrap().status, 413);

    assert!(db.calls().is_empty());
    let fitting = &text[..900_000];
    assert!(http.echo(fitting) == fitting && stdio.echo(fitting) == fitting);
}

#[test]
fn a_request_of_exactly_max_message_passes_and_one_byte_more_does_not() {
    fn check<T: Transport>(mut agent: Agent<T>) {
        let mut passes = |bytes: usize| {
            let request = agent.compose("tools/call", json!({"name": "echo", "arguments": {}})).to_string();
            agent.send(&(" ".repeat(bytes - request.len()) + &request)).ok()
        };
        assert_eq!([passes(1 << 20), passes((1 << 20) + 1)], [true, false]);
    }
    let lab = Lab::new();
    let warden = lab.serve_capped(&format!("max_message = '1MiB'\n{}", lab.mock("db", Legacy).entry("")));
    check(warden.agent("/mcp/db", Legacy));
    check(warden.connect(&["db"], Legacy));
}

#[test]
fn a_batch_or_a_session_has_only_so_many_calls_in_flight() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("[fleet]\nqueue_timeout = '5m'\n{}", db.entry("max_in_flight = 1")));
    let agent = Agent::new(Http::new(lab.port, "/mcp/db"), Legacy);
    let mut agent = Agent { version: "2025-03-26", ..agent }.opened();
    let mut batch = |count, method, params: Value| {
        (0..count).map(|_| agent.compose(method, params.clone())).collect::<Value>().to_string()
    };
    let pings = [limits::CALLS, limits::CALLS + 1].map(|count| batch(count, "ping", json!({})));
    let hanging = [limits::CALLS - 1, 1].map(|count| batch(count, "tools/call", json!({"name": "hang"})));
    assert_eq!(pings.map(|pings| agent.send(&pings).status), [200, 429]);

    let mut connections = [agent.transport.fork(), agent.transport.fork()];
    connections[0].begin(&hanging[0]).unwrap();
    db.expect("tools/call", 1);
    assert!(agent.request("ping", json!({})).ok());
    connections[1].begin(&hanging[1]).unwrap();
    warden.expect("db", json!({"waiting": limits::CALLS - 1}));
    let reply = agent.call("echo", json!({}));
    assert!(reply.status == 429 && reply.refusal()["call"].is_u64(), "{reply:?}");
}

#[test]
fn oversized_headers_are_refused() {
    let warden = Lab::new().serve_capped("");
    let status = |bytes| Connection::once(warden.lab.port, "GET", "/healthz", &[("x", &"x".repeat(bytes))], "").status;
    assert_eq!([status(limits::HEADER_BYTES - 1000), status(limits::HEADER_BYTES)], [200, 431]);

    let names: Vec<_> = (0..101).map(|number| format!("x-{number}")).collect();
    let headers: Vec<_> = names.iter().map(|name| (name.as_str(), "x")).collect();
    let status = |headers| Connection::once(warden.lab.port, "GET", "/healthz", headers, "").status;
    assert_eq!([status(&headers[..90]), status(&headers)], [200, 431]);
}

#[test]
fn unfinished_uploads_are_bounded_together_and_spare_small_calls() {
    let lab = Lab::new();
    let warden = lab.serve_capped(&format!("max_message = '1MiB'\n{}", lab.mock("db", Legacy).entry("")));
    let unfinished = || {
        let mut connection = Connection::open(lab.port).unwrap();
        let request = connection.format("POST", "/mcp/db", &[], &" ".repeat(1 << 20));
        connection.write(&request[..request.len() - 1]).unwrap();
        connection
    };
    let mut uploads: Vec<_> = (0..4).map(|_| unfinished()).collect();
    let large = || warden.agent("/mcp/db", Modern).call("echo", json!({"text": "x".repeat(900_000)}));
    eventually("a large request is refused", || {
        uploads.push(unfinished());
        large().status == 503
    });
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
    drop(uploads);
    eventually("large requests pass again", || large().ok());
}

#[test]
fn calls_past_an_agents_limit_are_refused_at_once() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("[fleet]\nqueue_timeout = '5m'\n{}", db.entry("max_in_flight = 1")));
    let mut agent = warden.connect(&["db"], Legacy);
    for _ in 0..limits::CALLS {
        agent.begin_call("hang", json!({}));
    }
    let reply = agent.call("hang", json!({}));
    assert!(reply.message["id"] == agent.id && reply.raw.contains("1024 calls"), "{reply:?}");

    agent.notify("notifications/cancelled", json!({"requestId": agent.id - 1}));
    assert!(agent.request("ping", json!({})).ok());
}

#[test]
fn silent_clients_lock_nobody_out() {
    let lab = Lab::new();
    let warden = serve_with_few_descriptors(&lab, &lab.mock("db", Legacy).entry(""));
    let openings = ["", "POST /mcp/db HTT", "POST /mcp/db HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{"];
    let open = |opening| {
        let mut connection = Connection::open(lab.port).unwrap();
        connection.write(opening).unwrap();
        connection
    };
    let _silent: Vec<_> = openings.into_iter().cycle().take(2 * DESCRIPTORS).map(open).collect();
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
    assert_eq!(warden.connect(&["db"], Modern).echo("hi"), "hi");
    warden.expect("db", json!({"state": "ready"}));
}

#[test]
fn when_every_connection_is_at_work_a_newcomer_is_told_the_limit_and_operators_are_answered() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = serve_with_few_descriptors(&lab, &db.entry(""));
    let mut busy: Vec<_> = (0..CONNECTIONS).map(|_| warden.agent("/mcp/db", Modern)).collect();
    for agent in &mut busy {
        agent.begin_call("wait", json!({"gate": "go"}));
    }
    db.expect("tools/call", CONNECTIONS);

    let (refusal, limit) =
        (Connection::open(lab.port).unwrap().response().unwrap(), format!("{CONNECTIONS} connections"));
    assert!(refusal.status == 503 && refusal.body.contains(&limit), "{refusal:?}");
    assert!(lab.run(&["connect", "db"]).stderr.contains(&limit));
    warden.expect_event(json!({"kind": "warning"}));

    lab.write("go", "");
    assert!(busy.iter_mut().all(|agent| agent.finish().ok()));
    assert_eq!(warden.agent("/mcp/db", Modern).echo("hi"), "hi");
}

#[test]
fn when_descriptors_run_out_a_newcomer_is_told_so_and_others_carry_on() {
    let lab = Lab::new();
    let warden = lab.serve_capped(&lab.mock("db", Legacy).entry(""));
    let mut agent = warden.connect(&["db"], Legacy);
    assert_eq!(agent.echo("hi"), "hi");
    let allow = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Nofile) };
        prlimit(Some(Pid::from_child(&warden.process.0)), Resource::Nofile, limit).unwrap();
    };
    let is_open = |number| std::fs::read_link(format!("/proc/{}/fd/{number}", warden.process.pid())).is_ok();
    eventually("a newcomer is refused", || {
        allow((0..).find(|&number| !is_open(number)));
        let response = Connection::open(lab.port).unwrap().request("GET", "/healthz", &[], "");
        response.is_ok_and(|response| response.status == 503 && response.body.contains("open files"))
    });
    assert_eq!(agent.echo("still"), "still");
    allow(getrlimit(Resource::Nofile).current);
    assert_eq!(warden.agent("/mcp/db", Legacy).echo("again"), "again");
}

#[test]
fn an_agent_that_stops_reading_stalls_nobody_and_still_gets_its_replies() {
    fn check<T: Transport>(warden: &Warden, db: &Mock, mut deaf: Agent<T>) {
        let (calls, flood) = (db.calls().len(), 300);
        let arguments = json!({"steps": flood, "text": "x".repeat(100_000)});
        deaf.begin("tools/call", json!({"name": "sleep", "arguments": arguments, "_meta": {"progressToken": 1}}));
        db.expect("tools/call", calls + 1);
        assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
        eventually("both calls have ended", || warden.command(&["calls", "--json"]).matches("sleep").count() == 0);
        warden.expect("db", json!({"in_flight": 0, "breaker": {"state": "closed"}}));

        let reply = deaf.finish();
        assert!(reply.ok() && reply.before.len() < flood, "{} came before {reply:?}", reply.before.len());
    }
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&db.entry("breaker = { failures = 1 }"));
    check(&warden, &db, warden.agent("/mcp/db", Legacy));
    check(&warden, &db, warden.connect(&["db"], Legacy));
}

#[test]
fn a_connect_that_hoards_results_is_cut_off_told_which_server_and_served_again() {
    const RESULT: usize = 4_000_000;
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    // On a busy machine, the last result can take longer than the usual timeout.
    let warden = lab.serve_capped(&format!("max_message = '32MiB'\n{}", db.entry("call_timeout = '10m'")));
    let mut agent = warden.connect(&[], Legacy);
    // Sent in one piece, so that all are taken before the first result stops the gateway from reading.
    let calls = ((32 << 20) + limits::UNREAD_BYTES) / RESULT + 4;
    let big = json!({"name": "db__big", "arguments": {"bytes": RESULT}});
    let lines: String = (0..calls).map(|_| format!("{}\n", agent.compose("tools/call", big.clone()))).collect();
    agent.transport.write(&lines).unwrap();
    db.expect("tools/call", calls);
    assert!(warden.agent("/mcp/db", Legacy).call("big", json!({})).ok());
    warden.expect("db", json!({"in_flight": 0}));

    let lost = json!({"reason": "connection_lost", "server": "db"});
    assert!((0..calls).filter(|_| fits(agent.finish().refusal(), &lost)).count() > calls / 2);
    assert!(agent.call("db__echo", json!({})).ok());
}
