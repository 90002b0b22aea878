//! How long a task keeps its server running.

use serde_json::json;

use super::rig::{Agent, ERAS, Rig, pass_millis};
use crate::wire::Era::{self, Legacy, Modern};

/// Has the server make the task `t1`, which it promises to keep for ten seconds.
async fn with_task(era: Era) -> (Rig, Agent) {
    let mut rig = Rig::new(era, "idle_timeout = '1s'").await;
    let agent = rig.agent(era).await;
    let mut pending = agent.request(1, "tools/call", json!({"name": "work", "task": {}}));
    let call = rig.expect("tools/call").await;
    let created = match era {
        Legacy => json!({"task": {"taskId": "t1", "status": "working", "ttl": 10_000}}),
        Modern => json!({"resultType": "task", "taskId": "t1", "status": "working", "ttlMs": 10_000}),
    };
    rig.reply(&call, created.clone()).await;
    assert_eq!(pending.next().await["result"], created);
    (rig, agent)
}

#[tokio::test(start_paused = true)]
async fn a_task_keeps_its_server_from_being_idle_until_it_ends() {
    for era in ERAS {
        let (mut rig, agent) = with_task(era).await;
        pass_millis(5000).await;
        assert!(rig.is_running(), "{era:?}");

        let mut pending = agent.request(2, "tasks/get", json!({"taskId": "t1"}));
        let poll = rig.expect("tasks/get").await;
        rig.reply(&poll, json!({"taskId": "t1", "status": "completed"})).await;
        assert_eq!(pending.next().await["result"]["status"], "completed");
        pass_millis(950).await;
        assert!(rig.is_running(), "{era:?}");
        pass_millis(100).await;
        assert!(!rig.is_running(), "{era:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_nobody_polls_keeps_its_server_only_for_its_ttl() {
    let (rig, _agent) = with_task(Modern).await;
    pass_millis(9950).await;
    assert!(rig.is_running());
    pass_millis(1200).await;
    assert!(!rig.is_running());
}

#[tokio::test(start_paused = true)]
async fn a_sessions_task_no_longer_keeps_its_server_once_the_session_has_ended() {
    let (rig, agent) = with_task(Legacy).await;
    drop(agent);
    pass_millis(1050).await;
    assert!(!rig.is_running());
}
