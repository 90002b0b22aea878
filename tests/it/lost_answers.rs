//! An answer that cannot be passed on ends its question at once.

use crate::harness::*;

const CONFIG: &str = "max_message = '1MiB'";
const UNHURRIED: &str = "call_timeout = '10m'\nmax_call_time = '10m'";

fn oversized() -> Value {
    json!({"action": "accept", "content": {"text": "x".repeat(2 << 20)}})
}

/// Has a legacy agent asked, lets `send` send an answer with this result, and gives the error that the server got.
fn error_after<T: Transport>(agent: &mut Agent<T>, result: &str, send: impl FnOnce(&mut T, &str)) -> String {
    agent.begin_call("ask", json!({}));
    let id = agent.hear()["id"].clone();
    // The TypeScript SDK writes the id last.
    send(&mut agent.transport, &format!(r#"{{"result":{result},"jsonrpc":"2.0","id":{id}}}"#));
    let reply = std::iter::repeat_with(|| agent.finish()).find(|reply| reply.code().is_none()).unwrap();
    serde_json::from_str::<Value>(reply.text()).unwrap()["error"]["message"].to_string()
}

#[test]
fn a_legacy_agents_oversized_or_broken_answer_gives_the_server_an_error() {
    let lab = Lab::new();
    let warden = lab.serve_capped(&format!("{CONFIG}{}", lab.mock("db", Legacy).entry(UNHURRIED)));
    for (result, status, cause) in [(oversized().to_string(), 413, "max_message"), ("NaN".into(), 400, "not valid")] {
        let post = |http: &mut Http, raw: &str| assert_eq!(http.aside("POST", raw).unwrap().0.status, status);
        let told = error_after(&mut warden.agent("/mcp/db", Legacy), &result, post);
        assert!(told.contains(cause), "{told}");
        let told = error_after(&mut warden.connect(&["db"], Legacy), &result, |stdio, raw| stdio.tell(raw).unwrap());
        assert!(told.contains(cause), "{told}");
    }
}

#[test]
fn a_legacy_agents_oversized_answer_fails_the_call_of_a_modern_server() {
    let lab = Lab::new();
    let warden = lab.serve_capped(&format!("{CONFIG}{}", lab.mock("db", Modern).entry(UNHURRIED)));
    let mut agent = warden.connect(&["db"], Legacy);
    agent.answer = oversized();
    assert!(agent.call("ask", json!({})).message["id"].is_null());
    let reply = agent.finish();
    assert!(reply.message["id"] == agent.id && reply.raw.contains("max_message"), "{reply:?}");
}

#[test]
fn a_modern_agents_oversized_retry_gives_a_legacy_server_an_error() {
    fn check<T: Transport>(warden: &Warden, db: &Mock, mut agent: Agent<T>) {
        let errors = || db.journal(&json!({"message": {"error": {"code": -32603}}})).len();
        let before = errors();
        agent.answer = oversized();
        assert!(agent.call("ask", json!({})).raw.contains("max_message"));
        eventually("the server is told", || errors() > before);
        warden.expect("db", json!({"in_flight": 0}));
    }
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve_capped(&format!("{CONFIG}{}", db.entry(UNHURRIED)));
    check(&warden, &db, warden.agent("/mcp/db", Modern));
    warden.command(&["restart", "db"]);
    check(&warden, &db, warden.connect(&["db"], Modern));
}
