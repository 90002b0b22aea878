//! Stdio servers that bend the rules.

use tokio::io::AsyncWriteExt;

use super::stdio::{Server, linked};
use super::*;

#[tokio::test]
async fn each_older_revision_is_offered_in_turn() {
    let (mut server, target) = Server::new();
    let (link, ()) = tokio::join!(Link::open(target, options(Protocol::Auto), sink().0), async {
        for version in ["2025-11-25", "2025-06-18", "2025-03-26"] {
            let initialize = server.expect("initialize").await;
            assert_eq!(initialize["params"]["protocolVersion"], version);
            server.say(error_to(&initialize, -32602)).await;
        }
        let last = server.answer("initialize", json!({"protocolVersion": "2024-11-05"})).await;
        assert_eq!(last["params"]["protocolVersion"], "2024-11-05");
    });
    assert_eq!(link.unwrap().handshake().version, "2024-11-05");
}

#[tokio::test]
async fn a_reply_is_taken_amid_other_text_and_without_a_line_break() {
    let (link, mut server, mut events) = linked().await;
    for (before, after) in [("50%... ", "\n"), ("", ""), ("\u{1b}[0m{", ""), ("", " done")] {
        let replies = call(&link);
        let reply = reply_to(&server.read().await, json!({"n": 1}));
        server.stdout.write_all(format!("{before}{reply}{after}").as_bytes()).await.unwrap();
        assert_eq!(result(replies).await["n"], 1, "{before} {after}");
    }
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Noise(text)) if text == "50%... "));
}

#[tokio::test]
async fn a_log_that_quotes_our_own_messages_answers_nothing() {
    let (link, mut server, mut events) = linked().await;
    let replies = call(&link);
    let request = server.read().await;
    server.say(json!({"jsonrpc": "2.0", "id": request["id"], "method": "roots/list"})).await;
    assert_eq!(next_message(&mut events).await.method(), "roots/list");
    server.say(format!("got {request}\ngot {}", reply_to(&request, json!({"roots": []})))).await;
    server.say(format!("... {}", reply_to(&request, json!({"content": []})))).await;
    assert_eq!(result(replies).await, json!({"content": []}));
    assert!(std::iter::from_fn(|| events.try_recv().ok()).all(|event| matches!(event, LinkEvent::Noise(_))));
}

#[tokio::test]
async fn a_reply_that_other_output_has_cut_fails_its_call_with_the_cause() {
    let (link, mut server, mut events) = linked().await;
    let replies = call(&link);
    let id = server.read().await["id"].clone();
    server.say(format!(r#"... {{"jsonrpc":"2.0","id":{id},"result":{{ 50% done"#)).await;
    while !matches!(soon(events.recv()).await.unwrap(), LinkEvent::Violation(_)) {}
    tokio::task::yield_now().await;
    skip(3).await;
    let error = soon(replies.reply()).await.unwrap_err();
    assert!(error.delivered && error.detail.contains("belongs on stderr"), "{error}");
}

#[tokio::test]
async fn members_that_are_null_are_not_passed_on() {
    let (link, mut server, _events) = linked().await;
    let error = json!({"code": 1, "message": "no"});
    for (sent, kept) in [
        (json!({"result": {"a": null}, "error": null, "method": null}), json!({"result": {"a": null}})),
        (json!({"result": null, "error": error}), json!({"error": error})),
        (json!({"result": null, "error": null}), json!({"result": {}})),
    ] {
        let replies = call(&link);
        let id = server.read().await["id"].clone();
        let enveloped = |mut members: Value| {
            members["jsonrpc"] = "2.0".into();
            members["id"] = id.clone();
            members
        };
        server.say(enveloped(sent)).await;
        let reply = soon(replies.reply()).await.unwrap();
        assert_eq!(serde_json::from_slice::<Value>(reply.bytes()).unwrap(), enveloped(kept));
    }
}
