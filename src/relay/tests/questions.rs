//! How a question bears on the timeouts of its call and its server.

use serde_json::json;

use super::rig::{ERAS, Rig, assert_done, done, pass_millis};
use crate::wire::Era::{Legacy, Modern};

#[tokio::test(start_paused = true)]
async fn a_persons_time_is_no_timeout_and_the_server_is_not_idle_meanwhile() {
    for (era, server) in ERAS.into_iter().flat_map(|era| ERAS.map(|server| (era, server))) {
        let mut rig = Rig::new(server, "call_timeout = '1s'\nidle_timeout = '1s'").await;
        let agent = rig.agent(era).await;
        let mut pending = agent.call(1);
        let mut call = rig.expect("tools/call").await;
        let inputs = json!({"q": {"method": "elicitation/create", "params": {"message": "Which?"}}});
        match server {
            Legacy => rig.ask("q").await,
            Modern => {
                let result = json!({"resultType": "input_required", "inputRequests": inputs, "requestState": "s"});
                rig.reply(&call, result).await;
            }
        }
        let question = pending.next().await;

        pass_millis(5000).await;
        assert!(rig.is_running(), "{era:?} agent, {server:?} server");
        match era {
            Legacy => agent.answer(&question),
            Modern => pending = agent.retry(2, &question),
        }
        match server {
            Legacy => assert_eq!(rig.receive().await["result"]["action"], "accept"),
            Modern => {
                call = rig.expect("tools/call").await;
                assert_eq!(call["params"]["inputResponses"]["q"]["action"], "accept");
            }
        }
        rig.reply(&call, done()).await;
        assert_done(&pending.next().await);

        pass_millis(950).await;
        assert!(rig.is_running());
        pass_millis(100).await;
        assert!(!rig.is_running(), "{era:?} agent, {server:?} server");
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_question_ends_its_call_without_blaming_the_server() {
    let mut rig = Rig::new(Legacy, "call_timeout = '3s'\nmax_call_time = '3s'\nbreaker = { failures = 1 }").await;
    let agent = rig.agent(Modern).await;
    let mut pending = agent.call(1);
    let call = rig.expect("tools/call").await;
    rig.ask("q").await;
    let question = pending.next().await;

    pass_millis(2950).await;
    rig.expect_nothing().await;
    pass_millis(100).await;
    let told = [rig.receive().await, rig.receive().await];
    assert!(told.iter().any(|message| message["id"] == "q" && message["error"].is_object()), "{told:?}");
    assert!(told.iter().any(|message| message["params"]["requestId"] == call["id"]), "{told:?}");
    assert_eq!(agent.retry(2, &question).next().await["error"]["code"], -32602);

    let mut pending = agent.call(3);
    let call = rig.expect("tools/call").await;
    rig.reply(&call, done()).await;
    assert_done(&pending.next().await);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_asks_for_retries_for_ever_is_paced_until_the_call_times_out() {
    let mut rig = Rig::new(Modern, "call_timeout = '1s'").await;
    let agent = rig.agent(Legacy).await;
    let mut pending = agent.call(1);
    let mut call = rig.expect("tools/call").await;
    let again = json!({"resultType": "input_required", "requestState": "again"});
    for pause in [50, 100, 150, 200] {
        rig.reply(&call, again.clone()).await;
        pass_millis(pause - 10).await;
        rig.expect_nothing().await;
        pass_millis(20).await;
        call = rig.expect("tools/call").await;
        assert_eq!(call["params"]["requestState"], "again");
    }
    pass_millis(400).await;
    rig.reply(&call, again).await;
    assert!(!pending.has_ended());
    pass_millis(100).await;
    assert_eq!(pending.next().await["result"]["_meta"]["mcpwarden/error"]["reason"], "timeout");
}

#[tokio::test(start_paused = true)]
async fn only_so_many_questions_wait_until_a_private_servers_agent_can_be_asked() {
    const WAITING: usize = 16;
    let mut rig = Rig::new(Legacy, "scope = 'client'").await;
    let _agent = rig.agent(Modern).await;
    for number in 0..WAITING {
        rig.ask(&number.to_string()).await;
    }
    rig.expect_nothing().await;
    rig.ask("one more").await;
    let told = rig.receive().await;
    assert!(told["id"] == "one more" && told["error"].is_object(), "{told}");
}
