//! What a server asks of an agent, in every pairing of eras.

use crate::eras::in_every_pairing;
use crate::harness::*;

fn answer_in(reply: &Reply) -> Value {
    serde_json::from_str(reply.text()).unwrap()
}

/// Begins a call of `ask`, and gives what answers it.
pub fn asked<T: Transport>(agent: &mut Agent<T>) -> impl FnOnce(&mut Agent<T>) -> Reply + use<T> {
    agent.begin_call("ask", json!({}));
    let question = agent.hear();
    move |agent| {
        if agent.era == Modern {
            return agent.request("tools/call", retry(&question["result"], &agent.answer));
        }
        let answer = json!({"jsonrpc": "2.0", "id": question["id"], "result": agent.answer});
        agent.transport.tell(&answer.to_string()).unwrap();
        agent.finish()
    }
}

fn retry(result: &Value, answer: &Value) -> Value {
    let responses: Value =
        result["inputRequests"].as_object().unwrap().keys().map(|key| (key, answer.clone())).collect();
    json!({"name": "ask", "arguments": {}, "inputResponses": responses, "requestState": result["requestState"]})
}

#[test]
fn each_kind_of_question_reaches_an_agent_that_declared_it_and_no_other() {
    in_every_pairing("scope = \"client\"", |warden, _, era, _| {
        let visit = json!({"mode": "url", "url": "https://example.invalid", "message": "Go", "elicitationId": "1"});
        for (method, params, capability) in [
            ("elicitation/create", visit, json!({"elicitation": {"url": {}}})),
            ("sampling/createMessage", json!({"messages": [], "maxTokens": 1}), json!({"sampling": {}})),
            ("roots/list", json!({}), json!({"roots": {}})),
        ] {
            let arguments = json!({"method": method, "params": params});
            let mut unable = warden.agent("/mcp/db?agent=a", era);
            let refused = unable.call("ask", arguments.clone());
            assert!(refused.raw.contains("did not declare") && refused.before.is_empty(), "{refused:?}");

            let mut able = Agent::new(Http::new(warden.lab.port, "/mcp/db?agent=a"), era);
            (able.capabilities, able.answer) = (capability, json!({"to": method}));
            assert_eq!(answer_in(&able.opened().call("ask", arguments)), json!({"to": method}));
        }
    });
}

#[test]
fn on_the_fleets_endpoint_an_elicitation_names_its_server() {
    in_every_pairing("", |warden, _, era, _| {
        let mut agent = warden.agent("/mcp", era);
        agent.begin_call("db__ask", json!({}));
        assert!(agent.hear().to_string().contains("[db] Which?"));
        agent.transport.aside("DELETE", "").unwrap();
    });
}

#[test]
fn a_shared_server_is_refused_a_question_that_could_be_for_either_of_two_agents() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let mut bystander = warden.agent("/mcp/db", Legacy);
    bystander.begin_call("wait", json!({"gate": "open"}));
    db.expect("tools/call", 1);
    let asker = warden.agent("/mcp/db", Legacy).call("ask", json!({}));
    assert!(answer_in(&asker)["error"]["message"].as_str().unwrap().contains("scope = \"client\""), "{asker:?}");
    lab.write("open", "");
    assert!(bystander.finish().before.is_empty() && asker.before.is_empty());
    assert_eq!(db.seen("initialize")[0]["message"]["params"]["capabilities"].get("roots"), None);
}

#[test]
fn only_the_agent_that_was_asked_can_answer() {
    let lab = Lab::new();
    let warden = lab.serve(&lab.mock("db", Legacy).entry(""));
    let (mut agent, mut other) = (warden.agent("/mcp/db", Legacy), warden.agent("/mcp/db", Legacy));
    agent.begin_call("ask", json!({}));
    let id = agent.hear()["id"].clone();
    for (name, sender) in [("other", &mut other), ("own", &mut agent)] {
        sender.transport.tell(&json!({"jsonrpc": "2.0", "id": id, "result": {"from": name}}).to_string()).unwrap();
    }
    assert_eq!(answer_in(&agent.finish()), json!({"from": "own"}));
}

#[test]
fn our_request_state_is_good_once_and_only_for_its_own_call() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let mut agent = warden.agent("/mcp/db?agent=ann", Modern);
    let first = agent.request("tools/call", json!({"name": "ask", "arguments": {}}));
    let good = retry(first.result(), &agent.answer);
    for (key, value) in [("name", json!("echo")), ("arguments", json!({"a": 1})), ("requestState", json!("guess"))] {
        let mut altered = good.clone();
        altered[key] = value;
        assert_eq!(agent.request("tools/call", altered).code(), Some(-32602), "{key}");
    }
    assert_eq!(warden.agent("/mcp/db?agent=bob", Modern).request("tools/call", good.clone()).code(), Some(-32602));

    let unanswered = json!({"name": "ask", "arguments": {}, "requestState": good["requestState"]});
    let again = agent.request("tools/call", unanswered);
    assert_eq!(again.result()["inputRequests"], first.result()["inputRequests"]);
    assert_eq!(agent.request("tools/call", good).code(), Some(-32602));
    assert!(agent.request("tools/call", retry(again.result(), &agent.answer)).ok());
    assert_eq!(db.calls().len(), 1);
}

#[test]
fn a_server_that_dies_during_a_question_fails_the_call() {
    in_every_pairing("breaker = { failures = 9 }", |warden, _, era, server| {
        let mut agent = warden.connect(&["db"], era);
        eventually("it runs", || agent.call("echo", json!({})).ok());
        let answer = asked(&mut agent);
        assert!(!warden.agent("/mcp/db", Legacy).call("crash", json!({})).ok());
        // Between two modern sides the state is the server's own, and outlives it.
        if (era, server) != (Modern, Modern) {
            assert_eq!(answer(&mut agent).refusal()["reason"], "connection_lost");
        }
    });
}

#[test]
fn a_legacy_demand_for_a_visit_is_input_required_to_a_modern_agent() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let visit = json!({"mode": "url", "url": "https://example.invalid", "message": "Log in"});
    let arguments = json!({"code": -32042, "data": {"elicitations": [visit]}});
    let mut agent = warden.agent("/mcp/db", Modern);
    assert_eq!(agent.call("error", arguments.clone()).code(), Some(-32021));

    agent.capabilities = json!({"elicitation": {"url": {}}});
    let asked = agent.request("tools/call", json!({"name": "error", "arguments": arguments}));
    assert_eq!(asked.result()["inputRequests"]["visit0"]["params"], visit);
    agent.answer = json!({"action": "decline"});
    assert_eq!(agent.call("error", arguments).code(), Some(-32602));
    assert_eq!(db.calls().len(), 3);
}

#[test]
fn a_call_that_was_given_up_may_still_be_the_one_that_asks_until_it_is_answered() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let (mut quitter, mut other) = (warden.connect(&["db"], Legacy), warden.connect(&["db"], Legacy));
    let id = quitter.begin_call("wait", json!({"gate": "open"}));
    db.expect("tools/call", 1);
    quitter.notify("notifications/cancelled", json!({"requestId": id}));
    db.expect("notifications/cancelled", 1);
    assert!(other.call("ask", json!({})).before.is_empty());
    assert_eq!(quitter.call("ask", json!({})).before.len(), 1);
    lab.write("open", "");
    eventually("the other agent is asked again", || other.call("ask", json!({})).before.len() == 1);
}

#[test]
fn a_question_that_an_operators_call_has_caused_reaches_no_agent() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let warden = lab.serve(&db.entry(""));
    let mut bystander = warden.connect(&["db"], Legacy);
    bystander.begin_call("wait", json!({"gate": "open"}));
    db.expect("tools/call", 1);
    assert!(warden.command(&["call", "db", "ask"]).contains("cannot tell which agent"));
    lab.write("open", "");
    assert!(bystander.finish().before.is_empty());
    assert!(bystander.call("ask", json!({})).text().contains("accept"));
}
