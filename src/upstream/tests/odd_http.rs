//! HTTP servers that bend the rules.

use super::http::{legacy, modern};
use super::http_server::{HttpServer, Received, target};
use super::*;
use crate::config::ProbeMethod;

impl HttpServer {
    /// Gives the next POST. It turns down the stream and accepts the `DELETE` that follow a new session.
    async fn expect_post(&mut self, method: &str) -> Received {
        loop {
            let received = self.next().await;
            if received.method == "POST" {
                assert_eq!(received.body["method"], method);
                return received;
            }
            received.respond(405, &[], "");
        }
    }

    async fn refuse_under_200(&mut self, method: &str, code: i64) {
        let received = self.expect_post(method).await;
        let error = error_to(&received.body, code);
        received.respond(200, &[], error);
    }

    async fn expect_no_handshake(&mut self, link: &Link) {
        let replies = request(link, "marker/list", json!({}));
        self.expect_post("marker/list").await.answer(json!(1));
        assert_eq!(result(replies).await, 1);
    }
}

#[tokio::test]
async fn a_401_is_believed_only_after_one_new_handshake() {
    let (link, mut server, _events) = legacy().await;
    let replies = call(&link);
    server.expect_post("tools/call").await.respond(401, &[], "");
    server.open_session("two").await;
    server.expect_post("tools/call").await.answer(json!(1));
    assert_eq!(result(replies).await, 1);

    let replies = call(&link);
    server.expect_post("tools/call").await.respond(401, &[], "");
    server.expect_post("initialize").await.respond(401, &[], "");
    assert_eq!(failure(replies).await, (LinkErrorKind::NeedsAuth, false));
    let replies = call(&link);
    server.expect_post("tools/call").await.respond(401, &[], "");
    assert_eq!(failure(replies).await, (LinkErrorKind::NeedsAuth, false));
    server.expect_no_handshake(&link).await;
}

#[tokio::test]
async fn a_429_or_a_refused_guess_leads_to_no_handshake() {
    let (link, mut server, _events) = legacy().await;
    let id = link.next_id();
    let payload = json!({"jsonrpc": "2.0", "id": id, "method": "prompts/list"}).to_string().into();
    let guess = link.guess(Request { id, payload, method: "prompts/list", headers: Default::default() });
    server.expect_post("prompts/list").await.respond(404, &[], "");
    failure(guess).await;
    let replies = call(&link);
    server.expect_post("tools/call").await.respond(429, &[("retry-after", "0")], "");
    failure(replies).await;
    server.expect_no_handshake(&link).await;
}

#[tokio::test]
async fn errors_under_200_lead_to_a_probe_and_one_handshake_and_no_call_is_sent_again() {
    let (link, mut server, _events) = legacy().await;
    for _ in 0..2 {
        let replies = call(&link);
        server.refuse_under_200("tools/call", -32002).await;
        assert_eq!(soon(replies.reply()).await.unwrap().integer(Field::Code), Some(-32002));
    }
    server.refuse_under_200("ping", -32002).await;
    server.open_session("two").await;
    server.expect_post("ping").await.answer(json!({}));
    server.expect_no_handshake(&link).await;
}

#[tokio::test]
async fn an_error_that_a_new_session_gives_too_is_believed() {
    let (link, mut server, _events) = legacy().await;
    let probe = || link.probe(ProbeMethod::Auto, TEST_TIMEOUT);
    let (first, ()) = tokio::join!(probe(), async {
        server.refuse_under_200("ping", -32603).await;
        server.open_session("two").await;
        server.refuse_under_200("ping", -32603).await;
    });
    let (second, ()) = tokio::join!(probe(), server.refuse_under_200("ping", -32603));
    assert_eq!((first, second), (Ok(()), Ok(())));
    server.expect_no_handshake(&link).await;
}

#[tokio::test]
async fn a_server_that_does_not_know_ping_keeps_its_session() {
    let (link, mut server, _events) = legacy().await;
    let (probed, ()) = tokio::join!(link.probe(ProbeMethod::Auto, TEST_TIMEOUT), async {
        server.refuse_under_200("ping", -32601).await;
        server.expect_post("tools/list").await.answer(json!({}));
    });
    assert_eq!(probed, Ok(()));
    server.expect_no_handshake(&link).await;
}

#[tokio::test]
async fn a_modern_server_that_refuses_a_probe_is_linked_afresh() {
    let (link, mut server, mut events) = modern().await;
    let refuse = async { server.expect("server/discover").await.respond(400, &[], "a session is needed") };
    assert!(tokio::join!(link.probe(ProbeMethod::Auto, TEST_TIMEOUT), refuse).0.is_err());
    assert!(matches!(soon(events.recv()).await, Some(LinkEvent::Closed(_))));
}

#[tokio::test]
async fn a_401_to_discover_decides_needs_auth_only_for_a_server_that_proves_modern() {
    for (status, code, fault) in [
        (401, -32000, LinkErrorKind::NeedsAuth),
        (404, -32601, LinkErrorKind::NeedsAuth),
        (400, -32020, LinkErrorKind::NeedsAuth),
        (500, -32603, LinkErrorKind::ServerError),
    ] {
        let mut server = HttpServer::new().await;
        let opening = Link::open(target(&server.url, || None), options(Protocol::Auto), sink().0);
        let (link, ()) = tokio::join!(opening, async {
            server.expect("server/discover").await.respond(401, &[], "");
            let initialize = server.expect("initialize").await;
            let error = error_to(&initialize.body, code);
            initialize.respond(status, &[], error);
        });
        assert_eq!(link.unwrap_err().fault, fault, "{status}");
    }
}

#[tokio::test]
async fn a_handshake_that_gets_503_with_retry_after_is_not_followed_by_another() {
    let mut server = HttpServer::new().await;
    let opening = Link::open(target(&server.url, || None), options(Protocol::Auto), sink().0);
    let refuse = async { server.next().await.respond(503, &[("retry-after", "90")], "") };
    assert_eq!(tokio::join!(opening, refuse).0.unwrap_err().fault, LinkErrorKind::Away(Duration::from_secs(90)));
}

#[tokio::test]
async fn a_saved_session_is_ended_on_its_own_replica() {
    let (link, mut server, _events) = legacy().await;
    let replies = call(&link);
    let received = server.next().await;
    let reply = reply_to(&received.body, json!(1));
    received.respond(200, &[("set-cookie", "replica=2; Path=/")], reply);
    result(replies).await;
    let crate::upstream::Target::Remote { url, credentials } = target(&server.url, || None) else { panic!() };
    tokio::join!(Link::end_saved_session(url, credentials, link.save_session().unwrap()), async {
        let delete = server.expect("DELETE").await;
        assert_eq!((delete.header("mcp-session-id"), delete.header("cookie")), (Some("one"), Some("replica=2")));
    });
}

#[tokio::test]
async fn a_reply_that_is_compressed_all_the_same_is_read_or_its_encoding_named() {
    /// This is the gzip of `{"jsonrpc":"2.0","id":2,"result":1}`.
    const GZIPPED: &[u8] = b"\
        \x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\xab\x56\xca\x2a\xce\xcf\x2b\x2a\x48\x56\xb2\x52\x32\xd2\x33\x50\
        \xd2\x51\xca\x4c\x51\xb2\x32\xd2\x51\x2a\x4a\x2d\x2e\xcd\x29\x51\xb2\x32\xac\x05\x00\x65\x7a\xe7\x5b\x23\
        \x00\x00\x00";
    let (link, mut server, _events) = modern().await;
    let replies = call(&link);
    let received = server.next().await;
    assert_eq!(received.header("accept-encoding"), Some("identity"));
    received.respond_with_bytes(200, &[("content-encoding", "gzip")], GZIPPED.into());
    assert_eq!(result(replies).await, 1);

    let replies = call(&link);
    server.next().await.respond(200, &[("content-encoding", "br")], "?");
    assert!(soon(replies.reply()).await.unwrap_err().detail.contains("with br"));
}
