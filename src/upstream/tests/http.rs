use std::sync::atomic::{AtomicUsize, Ordering};

use super::http_server::{HttpServer, Received, key, target};
use super::*;
use crate::config::ProbeMethod;
use crate::upstream::Target;
use crate::wire::Era;

async fn modern_with(server: &mut HttpServer, target: Target) -> (Link, Events) {
    let (sink, events) = sink();
    let opening = Link::open(target, options(Protocol::Auto), sink);
    let (link, ()) = tokio::join!(opening, async { server.expect("server/discover").await.answer(discovered()) });
    (link.unwrap(), events)
}

pub async fn modern() -> (Link, HttpServer, Events) {
    let mut server = HttpServer::new().await;
    let target = target(&server.url, || None);
    let (link, events) = modern_with(&mut server, target).await;
    (link, server, events)
}

/// Opens a legacy link, and leaves its request for the notification stream unanswered.
async fn legacy_listening() -> (Link, HttpServer, Events, Received) {
    let (mut server, (sink, events)) = (HttpServer::new().await, sink());
    let (link, ()) = tokio::join!(Link::open(target(&server.url, || None), options(Protocol::Auto), sink), async {
        server.expect("server/discover").await.respond(400, &[], "no session");
        server.open_session("one").await;
    });
    let listen = server.expect("GET").await;
    (link.unwrap(), server, events, listen)
}

pub async fn legacy() -> (Link, HttpServer, Events) {
    let (link, server, events, listen) = legacy_listening().await;
    listen.respond(405, &[], "");
    (link, server, events)
}

#[tokio::test]
async fn a_modern_call_carries_its_headers_and_is_cancelled_by_hanging_up() {
    let (link, mut server, _events) = modern().await;
    let mut replies = call(&link);
    let received = server.next().await;
    let sent = ["mcp-protocol-version", "mcp-method", "x-key"].map(|name| received.header(name).unwrap());
    assert_eq!((link.era(), sent), (Era::Modern, ["2026-07-28", "tools/call", "old"]));
    let stream = received.stream();
    stream.say(notification("notifications/message", json!({})));
    assert_eq!(soon(replies.next()).await.unwrap().method(), "notifications/message");
    drop(replies);
    soon(stream.0.closed()).await;
    server.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn a_legacy_call_is_cancelled_by_a_notification_and_its_session_ends_with_a_delete() {
    let (link, mut server, _events) = legacy().await;
    let replies = call(&link);
    let received = server.expect("tools/call").await;
    assert_eq!(received.header("mcp-protocol-version"), Some("2025-06-18"));
    drop(replies);
    assert_eq!(server.expect("notifications/cancelled").await.body["params"]["requestId"], received.body["id"]);
    drop(link);
    assert_eq!(server.expect("DELETE").await.header("mcp-session-id"), Some("one"));
}

#[tokio::test]
async fn each_failure_is_classified_and_none_is_sent_again() {
    let (link, mut server, _events) = modern().await;
    let large = "x".repeat(MAX_MESSAGE + 1);
    let cases = [
        (503, "", LinkErrorKind::ServerError, true),
        (403, "", LinkErrorKind::Rejected, false),
        (413, "", LinkErrorKind::TooLarge, false),
        (200, "<html>", LinkErrorKind::Unparsable, true),
        (200, &large, LinkErrorKind::TooLarge, true),
        (202, "", LinkErrorKind::Lost, true),
    ];
    for (status, body, fault, delivered) in cases {
        let replies = call(&link);
        server.expect("tools/call").await.respond(status, &[], body);
        assert_eq!(failure(replies).await, (fault, delivered), "{status}");
    }
    let replies = call(&link);
    drop(server.next().await);
    assert_eq!(failure(replies).await, (LinkErrorKind::Lost, true));
    server.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn a_json_rpc_error_under_a_4xx_status_is_an_answer_and_no_lost_session() {
    for (link, mut server, _events) in [modern().await, legacy().await] {
        let replies = call(&link);
        let received = server.next().await;
        let error = error_to(&received.body, -32601);
        received.respond(404, &[], error);
        assert_eq!(soon(replies.reply()).await.unwrap().integer(Field::Code), Some(-32601));
    }
}

#[tokio::test]
async fn a_refused_connection_delivers_nothing_and_names_no_secret() {
    // The socket is bound so that the port stays ours, but it does not listen.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://me:hunter2@{}/mcp?key=hunter2", socket.local_addr().unwrap()).parse().unwrap();
    let error = Link::open(target(&url, || None), options(Protocol::Auto), sink().0).await.unwrap_err();
    assert_eq!(
        (error.fault, error.delivered, error.detail.contains("hunter2")),
        (LinkErrorKind::Unreachable, false, false)
    );
}

#[tokio::test]
async fn a_forgotten_session_is_renewed_once_for_all_callers() {
    let (link, mut server, mut events) = legacy().await;
    let calls = [call(&link), call(&link), call(&link)];
    let [first, second, late] = [server.next().await, server.next().await, server.next().await];
    let refusal = error_to(&first.body, -32603);
    first.respond(404, &[], refusal);
    let refusal = error_to(&second.body, -32000);
    second.respond(400, &[], refusal);
    server.open_session("two").await;
    late.respond(404, &[], "");
    let mut seen = Vec::new();
    for _ in 0..5 {
        let received = server.next().await;
        seen.push(format!("{} {}", received.method, received.header("mcp-session-id").unwrap()));
        received.answer(json!(1));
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
    let (link, mut server, mut events) = legacy().await;
    let replies = call(&link);
    server.next().await.respond(404, &[], "");
    server.expect("initialize").await.respond(500, &[], "");
    assert_eq!(failure(replies).await, (LinkErrorKind::ServerError, false));
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Closed(_))));
}

#[tokio::test]
async fn a_stream_with_an_event_id_is_resumed_and_its_call_never_sent_again() {
    let (link, mut server, _events) = legacy().await;
    for resumable in [true, false] {
        let replies = call(&link);
        let received = server.expect("tools/call").await;
        let reply = reply_to(&received.body, json!(1));
        let cut = tokio::time::Instant::now();
        received.stream().write("id: e1\nretry: 200\ndata:\n\n");
        let resume = server.expect("GET").await;
        assert!(resume.header("last-event-id") == Some("e1") && cut.elapsed() >= Duration::from_millis(200));
        if resumable {
            resume.stream().say(reply);
            assert_eq!(result(replies).await, 1);
        } else {
            resume.respond(404, &[], "");
            assert_eq!(failure(replies).await, (LinkErrorKind::Lost, true));
        }
    }
    server.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn the_legacy_notification_stream_is_read_and_reopened() {
    let (_link, mut server, mut events, listen) = legacy_listening().await;
    listen.stream().write(format!("id: 7\ndata: {}\n\n", notification("news", json!({}))));
    assert_eq!(next_message(&mut events).await.method(), "news");
    for last_event_id in [Some("7"), None, None] {
        let reopening = server.expect("GET").await;
        assert_eq!(reopening.header("last-event-id"), last_event_id);
        reopening.respond(403, &[], "");
    }
}

#[tokio::test]
async fn what_a_delivered_call_still_needs_waits_out_another_calls_rate_limit() {
    let (link, mut server, _events) = legacy().await;
    let delivered = call(&link);
    let received = server.next().await;
    let (reply, stream) = (reply_to(&received.body, json!(1)), received.stream());
    let refused = call(&link);
    server.next().await.respond(429, &[("retry-after", "1")], "");
    failure(refused).await;

    link.send(reply_to(&json!({"id": "question"}), json!({})).to_string().into());
    stream.write("id: e1\ndata:\n\n");
    drop(stream);
    let mut requests = [server.next().await, server.next().await];
    requests.sort_by_key(|received| received.method.to_string());
    let [resume, answer] = requests;
    assert_eq!(answer.body["id"], "question");
    resume.stream().say(reply);
    assert_eq!(result(delivered).await, 1);
}

#[tokio::test]
async fn nothing_is_sent_until_a_rate_limit_has_passed() {
    let (link, mut server, _events) = modern().await;
    let replies = call(&link);
    server.next().await.respond(429, &[("retry-after", "600")], "");
    assert_eq!(failure(replies).await, (LinkErrorKind::RateLimited(Duration::from_secs(600)), false));
    skip(500).await;
    assert!(matches!(failure(call(&link)).await, (LinkErrorKind::RateLimited(left), false) if left.as_secs() <= 100));
    skip(100).await;
    server.expect_only_a_new_call(&link).await;
}

#[tokio::test]
async fn one_reread_serves_all_refused_calls_and_a_second_refusal_needs_auth() {
    static REREADS: AtomicUsize = AtomicUsize::new(0);
    let mut server = HttpServer::new().await;
    let target = target(&server.url, || {
        REREADS.fetch_add(1, Ordering::Relaxed);
        Some(key("new"))
    });
    let (link, mut events) = modern_with(&mut server, target).await;
    let calls = [call(&link), call(&link), call(&link)];
    for received in [server.next().await, server.next().await, server.next().await] {
        received.respond(401, &[], "");
    }
    for _ in &calls {
        let received = server.next().await;
        assert_eq!(received.header("x-key"), Some("new"));
        received.answer(json!(1));
    }
    assert_eq!(futures_util::future::join_all(calls.map(result)).await, [1, 1, 1]);
    assert_eq!(REREADS.load(Ordering::Relaxed), 1);
    assert!(matches!(events.try_recv(), Ok(LinkEvent::CredentialChanged)) && events.try_recv().is_err());

    for (status, challenge) in [(401, "Bearer"), (403, r#"Bearer error="insufficient_scope", scope="write""#)] {
        let replies = call(&link);
        server.next().await.respond(status, &[("www-authenticate", challenge)], "");
        assert_eq!(failure(replies).await, (LinkErrorKind::NeedsAuth, false));
    }
}

#[tokio::test]
async fn a_redirect_is_followed_but_secrets_stay_at_their_origin() {
    let ((link, mut own_origin, _events), mut other_origin) = (legacy().await, HttpServer::new().await);
    let replies = call(&link);
    own_origin.next().await.respond(307, &[("location", "/moved")], "");
    let moved = own_origin.expect("tools/call").await;
    assert_eq!((moved.header("x-key"), moved.header("mcp-session-id")), (Some("old"), Some("one")));
    moved.respond(308, &[("location", other_origin.url.as_str())], "");
    let received = other_origin.expect("tools/call").await;
    assert_eq!((received.header("x-key"), received.header("mcp-session-id")), (None, None));
    received.answer(json!(1));
    assert_eq!(result(replies).await, 1);

    let replies = call(&link);
    own_origin.next().await.respond(303, &[("location", "/done")], "");
    assert_eq!(failure(replies).await, (LinkErrorKind::Rejected, true));
}

#[tokio::test]
async fn a_miss_replaces_idle_connections_and_spares_calls_in_flight() {
    let (link, mut server, _events) = modern().await;
    let (slow, slow_received) = (call(&link), server.next().await);
    let (quick, quick_received) = (call(&link), server.next().await);
    let old_ports = [slow_received.port, quick_received.port];
    quick_received.answer(json!(1));
    result(quick).await;
    link.replace_idle_connections();
    let (_next, next_received) = (call(&link), server.next().await);
    assert!(!old_ports.contains(&next_received.port));
    slow_received.answer(json!(2));
    assert_eq!(result(slow).await, 2);
}

#[tokio::test]
async fn a_probe_leaves_no_spare_connection_to_go_stale() {
    let (link, mut server, _events) = modern().await;
    let burst = [call(&link), call(&link)];
    let requests = [server.next().await, server.next().await];
    let old_ports = requests.each_ref().map(|received| received.port);
    requests.into_iter().for_each(|received| received.answer(json!(1)));
    futures_util::future::join_all(burst.map(result)).await;
    let answer = async { server.expect("server/discover").await.answer(json!({})) };
    assert_eq!(tokio::join!(link.probe(ProbeMethod::Auto, TEST_TIMEOUT), answer).0, Ok(()));
    let _calls = [call(&link), call(&link)];
    assert!([server.next().await, server.next().await].iter().all(|received| !old_ports.contains(&received.port)));
}

#[tokio::test]
async fn only_so_many_notifications_are_on_their_way_at_once() {
    const AT_ONCE: usize = 256;
    let (link, mut server, _events) = modern().await;
    (0..=AT_ONCE).for_each(|_| link.send(notification("note", json!({})).to_string().into()));
    let mut unanswered = Vec::new();
    for _ in 0..AT_ONCE {
        unanswered.push(server.expect("note").await);
    }
    server.expect_only_a_new_call(&link).await;
}
