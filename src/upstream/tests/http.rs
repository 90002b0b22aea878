use std::sync::atomic::{AtomicUsize, Ordering};

use super::stage::{Stage, Visit, key, target};
use super::*;
use crate::config::ProbeMethod;
use crate::upstream::Target;
use crate::wire::Era;

async fn modern_with(stage: &mut Stage, target: Target) -> (Link, Events) {
    let (sink, events) = sink();
    let opening = Link::open(target, options(Protocol::Auto), sink);
    let (link, ()) = tokio::join!(opening, async { stage.expect("server/discover").await.answer(discovered()) });
    (link.unwrap(), events)
}

async fn modern() -> (Link, Stage, Events) {
    let mut stage = Stage::new().await;
    let target = target(&stage.url, || None);
    let (link, events) = modern_with(&mut stage, target).await;
    (link, stage, events)
}

/// With the request for its stream of news, still unanswered.
async fn legacy_listening() -> (Link, Stage, Events, Visit) {
    let (mut stage, (sink, events)) = (Stage::new().await, sink());
    let (link, ()) = tokio::join!(Link::open(target(&stage.url, || None), options(Protocol::Auto), sink), async {
        stage.expect("server/discover").await.respond(400, &[], "no session");
        stage.open_session("one").await;
    });
    let listen = stage.expect("GET").await;
    (link.unwrap(), stage, events, listen)
}

async fn legacy() -> (Link, Stage, Events) {
    let (link, stage, events, listen) = legacy_listening().await;
    listen.respond(405, &[], "");
    (link, stage, events)
}

#[tokio::test]
async fn a_modern_call_carries_its_headers_and_is_cancelled_by_hanging_up() {
    let (link, mut stage, _events) = modern().await;
    let mut replies = call(&link);
    let visit = stage.next().await;
    let sent = ["mcp-protocol-version", "mcp-method", "x-key"].map(|name| visit.header(name).unwrap());
    assert_eq!((link.era(), sent), (Era::Modern, ["2026-07-28", "tools/call", "old"]));
    let stream = visit.stream();
    stream.say(notification("notifications/message", json!({})));
    assert_eq!(soon(replies.next()).await.unwrap().method(), "notifications/message");
    drop(replies);
    soon(stream.0.closed()).await;
    stage.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn a_legacy_call_is_cancelled_by_a_notification_and_its_session_ends_with_a_delete() {
    let (link, mut stage, _events) = legacy().await;
    let replies = call(&link);
    let visit = stage.expect("tools/call").await;
    assert_eq!(visit.header("mcp-protocol-version"), Some("2025-06-18"));
    drop(replies);
    assert_eq!(stage.expect("notifications/cancelled").await.body["params"]["requestId"], visit.body["id"]);
    drop(link);
    assert_eq!(stage.expect("DELETE").await.header("mcp-session-id"), Some("one"));
}

#[tokio::test]
async fn each_failure_is_classified_and_none_is_sent_again() {
    let (link, mut stage, _events) = modern().await;
    let large = "x".repeat(MAX_MESSAGE + 1);
    let cases = [
        (503, "", Fault::ServerError, true),
        (403, "", Fault::Rejected, false),
        (413, "", Fault::TooLarge, false),
        (200, "<html>", Fault::Unparsable, true),
        (200, &large, Fault::TooLarge, true),
        (202, "", Fault::Lost, true),
    ];
    for (status, body, fault, delivered) in cases {
        let replies = call(&link);
        stage.expect("tools/call").await.respond(status, &[], body);
        assert_eq!(failure(replies).await, (fault, delivered), "{status}");
    }
    let replies = call(&link);
    drop(stage.next().await);
    assert_eq!(failure(replies).await, (Fault::Lost, true));
    stage.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn a_json_rpc_error_under_a_4xx_status_is_an_answer_and_no_lost_session() {
    for (link, mut stage, _events) in [modern().await, legacy().await] {
        let replies = call(&link);
        let visit = stage.next().await;
        let error = error_to(&visit.body, -32601);
        visit.respond(404, &[], error);
        assert_eq!(soon(replies.reply()).await.unwrap().integer(Field::Code), Some(-32601));
    }
}

#[tokio::test]
async fn a_refused_connection_delivers_nothing_and_names_no_secret() {
    // Bound, so that the port stays ours, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://me:hunter2@{}/mcp?key=hunter2", socket.local_addr().unwrap()).parse().unwrap();
    let error = Link::open(target(&url, || None), options(Protocol::Auto), sink().0).await.unwrap_err();
    assert_eq!((error.fault, error.delivered, error.detail.contains("hunter2")), (Fault::Unreachable, false, false));
}

#[tokio::test]
async fn a_forgotten_session_is_renewed_once_for_all_callers() {
    let (link, mut stage, mut events) = legacy().await;
    let calls = [call(&link), call(&link), call(&link)];
    let [first, second, late] = [stage.next().await, stage.next().await, stage.next().await];
    let refusal = error_to(&first.body, -32603);
    first.respond(404, &[], refusal);
    let refusal = error_to(&second.body, -32000);
    second.respond(400, &[], refusal);
    stage.open_session("two").await;
    late.respond(404, &[], "");
    let mut seen = Vec::new();
    for _ in 0..5 {
        let visit = stage.next().await;
        seen.push(format!("{} {}", visit.method, visit.header("mcp-session-id").unwrap()));
        visit.answer(json!(1));
    }
    seen.sort();
    assert_eq!(seen, ["DELETE one", "GET two", "POST two", "POST two", "POST two"]);
    for replies in calls {
        assert_eq!(result(replies).await, 1);
    }
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Renewed)) && events.try_recv().is_err());
}

#[tokio::test]
async fn a_failed_renewal_ends_the_link_with_the_call_undelivered() {
    let (link, mut stage, mut events) = legacy().await;
    let replies = call(&link);
    stage.next().await.respond(404, &[], "");
    stage.expect("initialize").await.respond(500, &[], "");
    assert_eq!(failure(replies).await, (Fault::ServerError, false));
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Closed(_))));
}

#[tokio::test]
async fn a_stream_with_an_event_id_is_resumed_and_its_call_never_sent_again() {
    let (link, mut stage, _events) = legacy().await;
    for resumable in [true, false] {
        let replies = call(&link);
        let visit = stage.expect("tools/call").await;
        let reply = reply_to(&visit.body, json!(1));
        let cut = tokio::time::Instant::now();
        visit.stream().write("id: e1\nretry: 200\ndata:\n\n");
        let resume = stage.expect("GET").await;
        assert!(resume.header("last-event-id") == Some("e1") && cut.elapsed() >= Duration::from_millis(200));
        if resumable {
            resume.stream().say(reply);
            assert_eq!(result(replies).await, 1);
        } else {
            resume.respond(404, &[], "");
            assert_eq!(failure(replies).await, (Fault::Lost, true));
        }
    }
    stage.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn the_legacy_stream_of_news_is_read_and_reopened() {
    let (_link, mut stage, mut events, listen) = legacy_listening().await;
    listen.stream().write(format!("id: 7\ndata: {}\n\n", notification("news", json!({}))));
    assert_eq!(next_message(&mut events).await.method(), "news");
    for bookmark in [Some("7"), None, None] {
        let reopening = stage.expect("GET").await;
        assert_eq!(reopening.header("last-event-id"), bookmark);
        reopening.respond(403, &[], "");
    }
}

#[tokio::test]
async fn what_a_delivered_call_still_needs_waits_out_another_calls_rate_limit() {
    let (link, mut stage, _events) = legacy().await;
    let delivered = call(&link);
    let visit = stage.next().await;
    let (reply, stream) = (reply_to(&visit.body, json!(1)), visit.stream());
    let refused = call(&link);
    stage.next().await.respond(429, &[("retry-after", "1")], "");
    failure(refused).await;

    link.send(reply_to(&json!({"id": "question"}), json!({})).to_string().into());
    stream.write("id: e1\ndata:\n\n");
    drop(stream);
    let mut visits = [stage.next().await, stage.next().await];
    visits.sort_by_key(|visit| visit.method.to_string());
    let [resume, answer] = visits;
    assert_eq!(answer.body["id"], "question");
    resume.stream().say(reply);
    assert_eq!(result(delivered).await, 1);
}

#[tokio::test]
async fn nothing_is_sent_until_a_rate_limit_has_passed() {
    let (link, mut stage, _events) = modern().await;
    let replies = call(&link);
    stage.next().await.respond(429, &[("retry-after", "600")], "");
    assert_eq!(failure(replies).await, (Fault::RateLimited(Duration::from_secs(600)), false));
    skip(500).await;
    assert!(matches!(failure(call(&link)).await, (Fault::RateLimited(left), false) if left.as_secs() <= 100));
    skip(100).await;
    stage.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn one_reread_serves_all_refused_calls_and_a_second_refusal_needs_auth() {
    static REREADS: AtomicUsize = AtomicUsize::new(0);
    let mut stage = Stage::new().await;
    let target = target(&stage.url, || {
        REREADS.fetch_add(1, Ordering::Relaxed);
        Some(key("new"))
    });
    let (link, mut events) = modern_with(&mut stage, target).await;
    let calls = [call(&link), call(&link), call(&link)];
    for visit in [stage.next().await, stage.next().await, stage.next().await] {
        visit.respond(401, &[], "");
    }
    for _ in &calls {
        let visit = stage.next().await;
        assert_eq!(visit.header("x-key"), Some("new"));
        visit.answer(json!(1));
    }
    assert_eq!(futures_util::future::join_all(calls.map(result)).await, [1, 1, 1]);
    assert_eq!(REREADS.load(Ordering::Relaxed), 1);
    assert!(matches!(events.try_recv(), Ok(LinkEvent::CredentialChanged)) && events.try_recv().is_err());

    for (status, challenge) in [(401, "Bearer"), (403, r#"Bearer error="insufficient_scope", scope="write""#)] {
        let replies = call(&link);
        stage.next().await.respond(status, &[("www-authenticate", challenge)], "");
        assert_eq!(failure(replies).await, (Fault::NeedsAuth, false));
    }
}

#[tokio::test]
async fn a_redirect_is_followed_but_secrets_stay_at_their_origin() {
    let ((link, mut home, _events), mut abroad) = (legacy().await, Stage::new().await);
    let replies = call(&link);
    home.next().await.respond(307, &[("location", "/moved")], "");
    let moved = home.expect("tools/call").await;
    assert_eq!((moved.header("x-key"), moved.header("mcp-session-id")), (Some("old"), Some("one")));
    moved.respond(308, &[("location", abroad.url.as_str())], "");
    let visit = abroad.expect("tools/call").await;
    assert_eq!((visit.header("x-key"), visit.header("mcp-session-id")), (None, None));
    visit.answer(json!(1));
    assert_eq!(result(replies).await, 1);

    let replies = call(&link);
    home.next().await.respond(303, &[("location", "/done")], "");
    assert_eq!(failure(replies).await, (Fault::Rejected, true));
}

#[tokio::test]
async fn a_miss_replaces_idle_connections_and_spares_calls_in_flight() {
    let (link, mut stage, _events) = modern().await;
    let (slow, slow_visit) = (call(&link), stage.next().await);
    let (quick, quick_visit) = (call(&link), stage.next().await);
    let old_ports = [slow_visit.port, quick_visit.port];
    quick_visit.answer(json!(1));
    result(quick).await;
    link.replace_idle_connections();
    let (_next, next_visit) = (call(&link), stage.next().await);
    assert!(!old_ports.contains(&next_visit.port));
    slow_visit.answer(json!(2));
    assert_eq!(result(slow).await, 2);
}

#[tokio::test]
async fn a_probe_leaves_no_spare_connection_to_go_stale() {
    let (link, mut stage, _events) = modern().await;
    let burst = [call(&link), call(&link)];
    let visits = [stage.next().await, stage.next().await];
    let old_ports = visits.each_ref().map(|visit| visit.port);
    visits.into_iter().for_each(|visit| visit.answer(json!(1)));
    futures_util::future::join_all(burst.map(result)).await;
    let answer = async { stage.expect("server/discover").await.answer(json!({})) };
    assert_eq!(tokio::join!(link.probe(ProbeMethod::Auto, PATIENCE), answer).0, Ok(()));
    let _calls = [call(&link), call(&link)];
    assert!([stage.next().await, stage.next().await].iter().all(|visit| !old_ports.contains(&visit.port)));
}
