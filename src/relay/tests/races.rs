//! Events that can come in either order, each played in a chosen one.

use serde_json::{Value, json};

use super::rig::{Rig, assert_done, done, pass_millis};
use crate::wire::Era::{Legacy, Modern};

#[tokio::test(start_paused = true)]
async fn a_reply_that_comes_after_a_cancellation_reaches_nobody() {
    let mut rig = Rig::new(Legacy, "").await;
    let agent = rig.agent(Legacy).await;
    let mut cancelled = agent.call(1);
    let first = rig.expect("tools/call").await;
    agent.cancel(1);
    assert_eq!(rig.expect("notifications/cancelled").await["params"]["requestId"], first["id"]);

    let mut reused = agent.call(1);
    let second = rig.expect("tools/call").await;
    rig.reply(&first, json!({"content": []})).await;
    assert!(cancelled.has_ended() && cancelled.so_far().is_empty() && reused.so_far().is_empty());
    rig.reply(&second, done()).await;
    assert_done(&reused.next().await);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_comes_before_the_answer_to_its_question_withdraws_the_question() {
    let mut rig = Rig::new(Legacy, "").await;
    let agent = rig.agent(Legacy).await;
    let mut pending = agent.call(1);
    let call = rig.expect("tools/call").await;
    rig.ask("q").await;
    let question = pending.next().await;

    rig.reply(&call, done()).await;
    assert_eq!(pending.next().await["params"]["requestId"], question["id"]);
    assert_done(&pending.next().await);
    assert!(rig.receive().await["error"].is_object());
    agent.answer(&question);
    rig.expect_nothing().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_comes_after_the_server_withdrew_its_question_is_dropped() {
    let mut rig = Rig::new(Legacy, "call_timeout = '1s'").await;
    let agent = rig.agent(Legacy).await;
    let mut pending = agent.call(1);
    rig.expect("tools/call").await;
    rig.ask("q").await;
    let question = pending.next().await;

    rig.say(json!({"method": "notifications/cancelled", "params": {"requestId": "q"}})).await;
    assert_eq!(pending.next().await["params"]["requestId"], question["id"]);
    agent.answer(&question);
    rig.expect_nothing().await;
    pass_millis(1050).await;
    assert_eq!(pending.next().await["result"]["_meta"]["mcpwarden/error"]["reason"], "timeout");
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_comes_while_its_call_is_suspended_is_kept_for_the_retry() {
    let mut rig = Rig::new(Legacy, "").await;
    let agent = rig.agent(Modern).await;
    let mut pending = agent.call(1);
    let call = rig.expect("tools/call").await;
    rig.ask("q").await;
    let question = pending.next().await;

    rig.reply(&call, done()).await;
    let reply = agent.retry(2, &question).next().await;
    assert_done(&reply);
    assert_eq!(reply["id"], 2);
}

#[tokio::test(start_paused = true)]
async fn a_second_question_that_comes_while_its_call_is_suspended_is_put_after_the_retry() {
    let mut rig = Rig::new(Legacy, "").await;
    let agent = rig.agent(Modern).await;
    let mut pending = agent.call(1);
    let call = rig.expect("tools/call").await;
    rig.ask("first").await;
    let first = pending.next().await;
    rig.ask("second").await;

    let second = agent.retry(2, &first).next().await;
    assert_eq!(rig.receive().await["id"], "first");
    let mut pending = agent.retry(3, &second);
    assert_eq!(rig.receive().await["id"], "second");
    rig.reply(&call, done()).await;
    assert_done(&pending.next().await);
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_leaves_during_a_question_frees_its_server_at_once() {
    for era in [Legacy, Modern] {
        let mut rig = Rig::new(Legacy, "").await;
        let agent = rig.agent(era).await;
        let mut pending = agent.call(1);
        let call = rig.expect("tools/call").await;
        rig.ask("q").await;
        pending.next().await;

        drop(agent);
        let told = [rig.receive().await, rig.receive().await];
        assert!(told.iter().any(|message| message["id"] == "q" && message["error"].is_object()), "{told:?}");
        assert!(told.iter().any(|message| message["params"]["requestId"] == call["id"]), "{told:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_question_could_come_from_another_agents_abandoned_call_for_thirty_seconds() {
    let mut rig = Rig::new(Legacy, "call_timeout = '1m'").await;
    let quitter = rig.agent(Legacy).await;
    let other = rig.agent(Legacy).await;
    let _abandoned = quitter.call(1);
    rig.expect("tools/call").await;
    quitter.cancel(1);
    rig.expect("notifications/cancelled").await;
    let mut pending = other.call(1);
    rig.expect("tools/call").await;

    pass_millis(29_990).await;
    rig.ask("early").await;
    assert!(rig.receive().await["error"]["message"].as_str().unwrap().contains("cannot tell which agent"));
    assert_eq!(pending.so_far(), [] as [Value; 0]);
    pass_millis(10).await;
    rig.ask("late").await;
    assert_eq!(pending.next().await["method"], "elicitation/create");
}
