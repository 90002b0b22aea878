use std::fmt::Display;
use std::os::fd::OwnedFd;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::*;
use crate::config::ProbeMethod;
use crate::sys::descriptors::Descriptors;
use crate::upstream::Target;
use crate::upstream::calls::MAX_INTERIM_MESSAGES;
use crate::upstream::inbound::MAX_NOISE_LINES_PER_SECOND;
use crate::upstream::outbox::{MAX_ONE_WAY_MESSAGES, MAX_OUTBOX_BYTES};
use crate::wire::Era;

pub struct Server {
    stdin: Lines<BufReader<Receiver>>,
    pub stdout: Sender,
}

impl Server {
    pub fn new() -> (Self, Target) {
        let ((its_stdin, stdin), (stdout, its_stdout)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        (Self::on(its_stdin.into(), its_stdout.into()), Target::Stdio { stdin: stdin.into(), stdout: stdout.into() })
    }

    fn on(stdin: OwnedFd, stdout: OwnedFd) -> Self {
        let stdin = BufReader::new(Receiver::from_owned_fd(stdin).unwrap()).lines();
        Self { stdin, stdout: Sender::from_owned_fd(stdout).unwrap() }
    }

    pub async fn read(&mut self) -> Value {
        soon(self.stdin.next_line()).await.unwrap().unwrap().parse().unwrap()
    }

    pub async fn expect(&mut self, method: &str) -> Value {
        let message = self.read().await;
        assert_eq!(message["method"], method);
        message
    }

    pub async fn say(&mut self, line: impl Display) {
        self.stdout.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    pub async fn answer(&mut self, method: &str, result: Value) -> Value {
        let request = self.expect(method).await;
        self.say(reply_to(&request, result)).await;
        request
    }
}

pub async fn linked() -> (Link, Server, Events) {
    let ((mut server, target), (sink, events)) = (Server::new(), sink());
    let (link, ()) = tokio::join!(Link::open(target, options(Protocol::Auto), sink), async {
        let initialize = server.answer("initialize", initialized()).await;
        assert_eq!(initialize["params"]["capabilities"], json!({"sampling": {}}));
        server.expect("notifications/initialized").await;
    });
    (link.unwrap(), server, events)
}

#[tokio::test]
async fn the_handshake_is_kept_as_the_server_wrote_it() {
    let handshake = linked().await.0.handshake();
    assert_eq!((handshake.era, handshake.version.as_str()), (Era::Legacy, "2025-06-18"));
    assert_eq!(handshake.result, initialized().to_string());
}

#[tokio::test]
async fn a_server_that_refuses_initialize_is_discovered_and_probed_as_modern() {
    let (mut server, target) = Server::new();
    let (link, ()) = tokio::join!(Link::open(target, options(Protocol::Auto), sink().0), async {
        let initialize = server.expect("initialize").await;
        server.say(error_to(&initialize, -32601)).await;
        server.answer("server/discover", discovered()).await;
    });
    let link = link.unwrap();
    let (probed, probe) =
        tokio::join!(link.probe(ProbeMethod::Auto, TEST_TIMEOUT), server.answer("server/discover", json!({})));
    assert_eq!((link.era(), probed), (Era::Modern, Ok(())));
    assert_eq!(probe["params"]["_meta"][Field::ProtocolVersion.key()], "2026-07-28");
}

#[tokio::test]
async fn an_unknown_revision_is_refused_by_name() {
    let (mut server, target) = Server::new();
    let opening = Link::open(target, options(Protocol::Legacy), sink().0);
    let (link, _) = tokio::join!(opening, server.answer("initialize", json!({"protocolVersion": "1999-01-01"})));
    assert!(link.unwrap_err().detail.contains("1999-01-01"));
}

#[tokio::test]
async fn progress_and_replies_find_their_calls_even_in_a_batch() {
    let (link, mut server, mut events) = linked().await;
    let (first, mut second) = (call(&link), call(&link));
    let requests = [server.read().await, server.read().await];
    let progress = notification("notifications/progress", json!({"progressToken": requests[1]["id"]}));
    let news = notification("notifications/tools/list_changed", json!({}));
    server.say(json!([progress, news, reply_to(&requests[1], json!(2)), reply_to(&requests[0], json!(1))])).await;
    assert_eq!(soon(second.next()).await.unwrap().method(), "notifications/progress");
    assert_eq!((result(first).await, result(second).await), (json!(1), json!(2)));
    assert_eq!(next_message(&mut events).await.method(), "notifications/tools/list_changed");
}

#[tokio::test]
async fn an_oversized_or_broken_reply_fails_only_its_own_call() {
    let (link, mut server, _events) = linked().await;
    let calls = [call(&link), call(&link), call(&link)];
    let (large, broken) = (server.read().await, server.read().await);
    server.say(format!(r#"{{"result":"{}","jsonrpc":"2.0","id":{}}}"#, "x".repeat(MAX_MESSAGE), large["id"])).await;
    server.say(format!(r#"{{"jsonrpc":"2.0","id":{},"result":NaN}}"#, broken["id"])).await;
    server.answer("tools/call", json!(3)).await;
    let [large, broken, sound] = calls;
    assert_eq!(
        (failure(large).await, failure(broken).await),
        ((LinkErrorKind::TooLarge, true), (LinkErrorKind::Unparsable, true))
    );
    assert_eq!(result(sound).await, 3);
}

#[tokio::test]
async fn pings_are_answered_and_stray_output_is_reported() {
    let (_link, mut server, mut events) = linked().await;
    let unsolicited = reply_to(&json!({"id": 999}), json!({}));
    server.say(format!("Ready!\n{unsolicited}\n{unsolicited}")).await;
    server.say(json!({"jsonrpc": "2.0", "id": "p", "method": "ping"})).await;
    assert_eq!(server.read().await, json!({"jsonrpc": "2.0", "id": "p", "result": {}}));
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Noise(line)) if line == "Ready!"));
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Violation(what)) if what.contains("999")));
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Noise(_))));
}

#[tokio::test]
async fn a_dropped_call_is_cancelled_if_it_was_written_and_withdrawn_if_not() {
    let (link, mut server, mut events) = linked().await;
    drop(request(&link, "never/sent", json!({})));
    let written = call(&link);
    let request = server.expect("tools/call").await;
    drop(written);
    assert_eq!(server.expect("notifications/cancelled").await["params"]["requestId"], request["id"]);
    let before = link.last_reply();
    server.say(format!("{}\n{}", reply_to(&request, json!({})), notification("after", json!({})))).await;
    assert_eq!(next_message(&mut events).await.method(), "after");
    assert!(link.last_reply() > before);
}

#[tokio::test]
async fn a_closed_stdout_fails_each_call_as_delivered_or_not() {
    let (link, mut server, mut events) = linked().await;
    let (begun, queued) = (request(&link, "tools/call", json!({"text": "x".repeat(2 << 20)})), call(&link));
    soon(server.stdin.get_mut().fill_buf()).await.unwrap();
    server.stdout.write_all(br#"{"jsonrpc":"2.0","id":2,"result":{"#).await.unwrap();
    drop(server.stdout);
    assert_eq!(
        (failure(begun).await, failure(queued).await),
        ((LinkErrorKind::Lost, true), (LinkErrorKind::Lost, false))
    );
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Closed(_))));
    assert_eq!(failure(call(&link)).await, (LinkErrorKind::Lost, false));
}

#[tokio::test]
async fn closing_ends_stdin_without_an_event() {
    let (link, mut server, mut events) = linked().await;
    link.close();
    assert_eq!(soon(server.stdin.next_line()).await.unwrap(), None);
    server.say("goodbye").await;
    assert!(events.try_recv().is_err());
}

#[tokio::test]
async fn a_server_that_does_not_read_is_sent_only_so_much() {
    let (link, _server, _events) = linked().await;
    let payload = vec![b' '; MAX_OUTBOX_BYTES].into();
    let large = link.call(Request { id: link.next_id(), payload, method: "m", headers: Default::default() });
    let mut refused = call(&link);
    let error = futures_util::FutureExt::now_or_never(refused.next()).unwrap().unwrap_err();
    assert_eq!((error.fault, error.delivered, large.delivered()), (LinkErrorKind::Busy, false, false));
}

#[tokio::test]
async fn notifications_for_a_server_that_does_not_read_are_bounded() {
    let (link, mut server, _events) = linked().await;
    (0..2 * MAX_ONE_WAY_MESSAGES).for_each(|_| link.send(notification("n", json!({})).to_string().into()));
    let _last = call(&link);
    for _ in 0..MAX_ONE_WAY_MESSAGES {
        server.expect("n").await;
    }
    server.expect("tools/call").await;
}

#[tokio::test]
async fn floods_of_progress_and_noise_are_cut_and_the_reply_still_comes() {
    let (link, mut server, mut events) = linked().await;
    let mut replies = call(&link);
    let request = server.read().await;
    let progress = notification("notifications/progress", json!({"progressToken": request["id"]}));
    server.say(format!("{progress}\n").repeat(3 * MAX_INTERIM_MESSAGES)).await;
    let noise = 50 * MAX_NOISE_LINES_PER_SECOND;
    server
        .say(format!("{}{}\n{}", "y\n".repeat(noise), reply_to(&request, json!(1)), notification("end", json!({}))))
        .await;
    let mut reported = 0;
    while let Some(LinkEvent::Noise(_)) = soon(events.recv()).await {
        reported += 1;
    }
    let mut interim = 0;
    while !replies.next().await.unwrap().is_reply() {
        interim += 1;
    }
    assert!(interim == MAX_INTERIM_MESSAGES && reported < noise, "{interim} and {reported}");
}

#[tokio::test]
async fn a_server_that_ignores_ping_passes_its_first_probe_and_is_not_pinged_again() {
    let (link, mut server, _events) = linked().await;
    let probe = || link.probe(ProbeMethod::Auto, Duration::from_secs(1000));
    let (first, _) = tokio::join!(probe(), async {
        server.expect("ping").await;
        skip(501).await;
        server.answer("tools/list", json!({})).await
    });
    let (second, _) = tokio::join!(probe(), server.answer("tools/list", json!({})));
    assert_eq!((first, second), (Ok(()), Ok(())));
    assert_eq!(tokio::join!(probe(), skip(1001)).0.unwrap_err().fault, LinkErrorKind::Lost);
}

#[tokio::test]
async fn an_error_answers_a_probe() {
    let (link, mut server, _events) = linked().await;
    let (probed, ()) = tokio::join!(link.probe(ProbeMethod::Auto, TEST_TIMEOUT), async {
        let ping = server.expect("ping").await;
        server.say(error_to(&ping, -32603)).await;
    });
    assert_eq!(probed, Ok(()));
}

#[test]
fn a_restored_link_goes_on_from_the_middle_of_a_line_and_reuses_no_id() {
    // Each runtime stands for one binary: its tasks end with it, as they do at an exec.
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut descriptors = Descriptors::default();
    let (saved, listen, stdin, stdout) = runtime().block_on(async {
        let (link, mut server, mut events) = linked().await;
        let _listening = request(&link, "subscriptions/listen", json!({}));
        let listen = server.read().await;
        let text = format!("{}\n{{\"jsonrpc\":\"2.0\",", notification("before", json!({})));
        server.stdout.write_all(text.as_bytes()).await.unwrap();
        next_message(&mut events).await;
        link.send(notification("unwritten", json!({})).to_string().into());
        let saved = serde_json::to_string(&link.save(&mut descriptors).unwrap()).unwrap();
        (
            saved,
            listen,
            server.stdin.into_inner().into_inner().into_nonblocking_fd(),
            server.stdout.into_nonblocking_fd(),
        )
    });
    runtime().block_on(async {
        let (mut server, (sink, mut events)) = (Server::on(stdin.unwrap(), stdout.unwrap()), sink());
        let saved = serde_json::from_str(&saved).unwrap();
        let link = Link::restore(saved, &mut descriptors, options(Protocol::Auto), sink).unwrap();
        server.say(r#""method":"after"}"#).await;
        assert_eq!(next_message(&mut events).await.method(), "after");
        server.expect("unwritten").await;
        assert_eq!(server.expect("notifications/cancelled").await["params"]["requestId"], listen["id"]);
        assert!(link.next_id() > listen["id"].as_u64().unwrap());
        assert_eq!(link.handshake().result, initialized().to_string());
    });
}
