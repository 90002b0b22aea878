//! Calls that return at once and are polled.

use crate::harness::*;

const EXTENSION: &str = "io.modelcontextprotocol/tasks";

/// Faults that make every call the task `t1`, in this status.
fn tasked(server: Era, status: &str) -> Value {
    let done = json!({"content": [{"type": "text", "text": "done"}]});
    let task = json!({"taskId": "t1", "status": status, "pollIntervalMs": 1, "result": done});
    let identity = json!({"name": "db", "version": "1"});
    let capabilities = json!({"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}});
    let tool = json!({"name": "slow", "inputSchema": {"type": "object"}, "execution": {"taskSupport": "required"}});
    let results = match server {
        Modern => json!({"tools/call": {"resultType": "task", "taskId": "t1"}, "tasks/get": task, "tasks/cancel": {}}),
        Legacy => json!({
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": identity},
            "tools/call": {"task": task}, "tasks/get": task, "tasks/result": done,
        }),
    };
    let blocked: &[&str] = if status == "working" { &["tasks/result"] } else { &[] };
    json!({"results": results, "extra_tools": [tool], "ignore": blocked})
}

fn start_task(agent: &mut Agent<Http>, tool: &str) -> Value {
    agent.capabilities = json!({"extensions": {EXTENSION: {}}});
    let reply = agent.request("tools/call", json!({"name": tool, "task": {}}));
    reply.result().get("task").unwrap_or(reply.result())["taskId"].clone()
}

#[test]
fn servers_that_use_the_same_task_id_stay_apart_in_the_fleet() {
    for era in ERAS {
        let lab = Lab::new();
        let (a, b) = (lab.mock("a", era), lab.mock("b", era));
        a.set_faults(tasked(era, "working"));
        b.set_faults(tasked(era, "completed"));
        let warden = lab.serve(&(a.entry("") + &b.entry("")));
        let mut agent = warden.agent("/mcp", era);
        let ids = ["a__slow", "b__slow"].map(|tool| start_task(&mut agent, tool));
        for (id, status) in ids.iter().zip(["working", "completed"]) {
            let reply = agent.request("tasks/get", json!({"taskId": id}));
            assert!(fits(reply.result(), &json!({"taskId": id, "status": status})), "{reply:?}");
        }
        assert_eq!(b.seen("tasks/get")[0]["message"]["params"]["taskId"], "t1");
    }
}

#[test]
fn a_session_sees_only_its_own_tasks_even_after_an_upgrade() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(tasked(Legacy, "completed"));
    let warden = lab.serve(&db.entry(""));
    let (mut owner, mut other) = (warden.agent("/mcp/db", Legacy), warden.agent("/mcp/db", Legacy));
    let task = json!({"taskId": start_task(&mut owner, "slow")});
    warden.command(&["upgrade"]);
    for method in ["tasks/get", "tasks/result", "tasks/cancel"] {
        assert_eq!(other.request(method, task.clone()).code(), Some(-32602));
        assert!(!warden.agent("/mcp/db", Modern).request(method, task.clone()).ok());
        assert!(db.seen(method).is_empty());
    }
    assert_eq!(other.request("tasks/list", json!({})).result()["tasks"], json!([]));
    assert_eq!(owner.request("tasks/list", json!({})).result()["tasks"][0]["taskId"], "t1");
    assert_eq!(owner.request("tasks/result", task).text(), "done");
}

#[test]
fn across_eras_a_task_is_a_plain_call_and_cancelling_that_cancels_the_task() {
    for (era, server, wait) in [(Legacy, Modern, "tasks/get"), (Modern, Legacy, "tasks/result")] {
        let lab = Lab::new();
        let db = lab.mock("db", server);
        db.set_faults(tasked(server, "working"));
        let warden = lab.serve(&db.entry(""));
        let mut agent = warden.connect(&["db"], era);
        let greeting = if era == Legacy { agent.initialize() } else { agent.request("server/discover", json!({})) };
        assert!(greeting.ok() && !greeting.raw.contains("tasks"), "{greeting:?}");

        let id = agent.begin_call("slow", json!({}));
        db.expect(wait, 1);
        agent.notify("notifications/cancelled", json!({"requestId": id}));
        assert_eq!(db.expect("tasks/cancel", 1)["message"]["params"]["taskId"], "t1");
        db.set_faults(tasked(server, "completed"));
        assert_eq!(agent.call("slow", json!({})).text(), "done");
    }
}

#[test]
fn a_legacy_tasks_progress_and_status_go_on_reaching_its_own_session() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(tasked(Legacy, "working"));
    let warden = lab.serve(&db.entry(""));
    let (mut owner, mut other) = (warden.connect(&["db"], Legacy), warden.connect(&["db"], Legacy));
    assert!(owner.request("tools/call", json!({"name": "slow", "task": {}, "_meta": {"progressToken": "mine"}})).ok());
    let token = db.calls()[0]["message"]["params"]["_meta"]["progressToken"].clone();
    db.set_faults(json!({}));
    for (method, sent, heard) in [
        ("notifications/progress", json!({"progressToken": token}), json!({"progressToken": "mine"})),
        ("notifications/tasks/status", json!({"taskId": "t1"}), json!({"taskId": "t1"})),
    ] {
        assert!(other.call("announce", json!({"method": method, "params": sent})).before.is_empty());
        assert_eq!(owner.hear()["params"], heard);
    }
}

#[test]
fn a_modern_tasks_question_is_put_once_to_a_legacy_agent() {
    let lab = Lab::new();
    let db = lab.mock("db", Modern);
    let mut asking = tasked(Modern, "input_required");
    asking["results"]["tasks/get"]["inputRequests"] = json!({"name": {"method": "elicitation/create", "params": {}}});
    asking["results"]["tasks/update"] = json!({});
    db.set_faults(asking);
    let warden = lab.serve(&db.entry(""));
    let mut agent = warden.connect(&["db"], Legacy);
    let reply = std::thread::scope(|scope| {
        scope.spawn(|| {
            db.expect("tasks/get", 3);
            db.set_faults(tasked(Modern, "completed"));
        });
        agent.call("slow", json!({}))
    });
    assert_eq!((reply.text(), reply.before.len()), ("done", 1));
    assert_eq!(db.seen("tasks/update")[0]["message"]["params"]["inputResponses"], json!({"name": agent.answer}));
}
