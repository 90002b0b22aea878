//! The network transports that live on one connection.

use futures_util::{SinkExt, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message as Packet;
use tokio_tungstenite::tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

use super::http_server::{HttpServer, Stream, target};
use super::*;
use crate::config::ProbeMethod;

async fn offer_event_source(server: &mut HttpServer, endpoint: &str) -> Stream {
    server.expect("server/discover").await.respond(405, &[], "");
    server.expect("initialize").await.respond(405, &[], "");
    let stream = server.expect("GET").await.stream();
    stream.write(format!("event: endpoint\ndata: {endpoint}\n\n"));
    stream
}

#[tokio::test]
async fn http_with_sse_is_detected_and_ends_with_its_stream() {
    let (mut server, (sink, mut events)) = (HttpServer::new().await, sink());
    let (link, stream) = tokio::join!(Link::open(target(&server.url, || None), options(Protocol::Auto), sink), async {
        let stream = offer_event_source(&mut server, "/messages?session=1").await;
        let initialize = server.expect("initialize").await;
        stream.say(notification("early", json!({})));
        stream.say(reply_to(&initialize.body, initialized()));
        initialize.respond(202, &[], "Accepted");
        server.expect("notifications/initialized").await.respond(202, &[], "");
        stream
    });
    let link = link.unwrap();
    assert_eq!((link.transport(), next_message(&mut events).await.method()), ("sse", "early"));
    let replies = call(&link);
    server.expect("tools/call").await.respond(202, &[], "");
    drop(stream);
    assert_eq!(failure(replies).await, (LinkErrorKind::Lost, true));
    assert!(matches!(events.try_recv(), Ok(LinkEvent::Closed(_))));
}

#[tokio::test]
async fn an_endpoint_event_cannot_send_us_to_another_origin() {
    let (mut server, other_origin) = (HttpServer::new().await, HttpServer::new().await);
    let opening = Link::open(target(&server.url, || None), options(Protocol::Auto), sink().0);
    let (link, _stream) = tokio::join!(soon(opening), offer_event_source(&mut server, other_origin.url.as_str()));
    assert_eq!(link.unwrap_err().fault, LinkErrorKind::Rejected);
}

struct Socket(WebSocketStream<TcpStream>);

impl Socket {
    async fn read(&mut self) -> Value {
        loop {
            if let Packet::Text(text) = soon(self.0.next()).await.unwrap().unwrap() {
                return text.parse().unwrap();
            }
        }
    }

    async fn say(&mut self, message: Value) {
        self.0.send(Packet::text(message.to_string())).await.unwrap();
    }

    async fn answer(&mut self, result: Value) {
        let request = self.read().await;
        self.say(reply_to(&request, result)).await;
    }
}

struct ExpectSubprotocol;

impl Callback for ExpectSubprotocol {
    fn on_request(self, request: &Request, response: Response) -> Result<Response, ErrorResponse> {
        assert!(request.headers()["sec-websocket-protocol"] == "mcp" && request.headers()["x-key"] == "old");
        Ok(response)
    }
}

async fn websocket() -> (Link, Socket, Events) {
    let (listener, (sink, events)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), sink());
    let url = format!("ws://{}/ws", listener.local_addr().unwrap()).parse().unwrap();
    let (link, socket) = tokio::join!(Link::open(target(&url, || None), options(Protocol::Auto), sink), async {
        let stream = listener.accept().await.unwrap().0;
        let mut socket = Socket(tokio_tungstenite::accept_hdr_async(stream, ExpectSubprotocol).await.unwrap());
        socket.answer(initialized()).await;
        assert_eq!(socket.read().await["method"], "notifications/initialized");
        socket
    });
    (link.unwrap(), socket, events)
}

#[tokio::test]
async fn an_oversized_websocket_message_fails_only_its_own_call() {
    let (link, mut socket, _events) = websocket().await;
    let (large, small) = (call(&link), call(&link));
    socket.answer("x".repeat(MAX_MESSAGE).into()).await;
    socket.answer(json!(1)).await;
    assert_eq!((failure(large).await, result(small).await), ((LinkErrorKind::TooLarge, true), json!(1)));
}

#[tokio::test]
async fn a_websocket_message_may_come_in_frames_with_a_ping_between_them() {
    let (link, mut socket, _events) = websocket().await;
    let text = "é".repeat(40_000);
    let replies = request(&link, "tools/call", json!({"text": text}));
    let request = socket.read().await;
    let reply = reply_to(&request, request["params"]["text"].clone()).to_string();
    let (first, last) = reply.as_bytes().split_at(70_001);
    let frame =
        |part: &[u8], data, is_final| Packet::Frame(Frame::message(part.to_vec(), OpCode::Data(data), is_final));
    for packet in [frame(first, Data::Text, false), Packet::Ping("there?".into()), frame(last, Data::Continue, true)] {
        socket.0.send(packet).await.unwrap();
    }
    assert_eq!(result(replies).await, text);
    assert_eq!(soon(socket.0.next()).await.unwrap().unwrap(), Packet::Pong("there?".into()));
}

#[tokio::test]
async fn a_websocket_frame_that_continues_nothing_ends_the_link() {
    let (_link, mut socket, mut events) = websocket().await;
    socket.0.send(Packet::Frame(Frame::message("{}", OpCode::Data(Data::Continue), true))).await.unwrap();
    assert!(matches!(soon(events.recv()).await, Some(LinkEvent::Closed(error)) if error.detail.contains("forbids")));
}

#[tokio::test]
async fn a_miss_spares_a_websocket_with_a_call_in_flight_and_replaces_an_idle_one() {
    let (link, mut socket, mut events) = websocket().await;
    let replies = call(&link);
    let request = socket.read().await;
    // The server is not reading now, so it answers neither the ping frame nor the probe.
    link.probe(ProbeMethod::ToolsList, Duration::from_millis(20)).await.unwrap_err();
    link.replace_idle_connections();
    tokio::task::yield_now().await;
    socket.say(reply_to(&request, json!(1))).await;
    assert_eq!(result(replies).await, 1);
    assert!(events.try_recv().is_err());

    link.replace_idle_connections();
    assert!(matches!(soon(events.recv()).await, Some(LinkEvent::Closed(_))));
    let packets: Vec<_> = soon(socket.0.filter_map(async |packet| packet.ok()).collect()).await;
    assert!(packets.iter().any(Packet::is_ping));
}
