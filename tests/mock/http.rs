//! Serves Streamable HTTP at /mcp, HTTP+SSE at /sse, and WebSocket at /ws.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{Message, handshake, protocol::Role};

use crate::faults::includes_method;
use crate::protocol::{Server, ToClient};

type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Each open stream of HTTP+SSE is kept under the path that its client posts to.
static STREAMS: Mutex<BTreeMap<String, ToClient>> = Mutex::new(BTreeMap::new());

pub async fn serve(server: Arc<Server>, port: u16) {
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    server.options.journal("listening", json!({}));
    while let Ok((socket, _)) = listener.accept().await {
        server.options.journal("connection", json!({}));
        socket.set_nodelay(true).ok();
        let server = server.clone();
        let service = service_fn(move |request| {
            let server = server.clone();
            async move { Ok::<_, Infallible>(route(server, request).await) }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service).with_upgrades());
    }
}

async fn route(server: Arc<Server>, request: Request<Incoming>) -> Reply {
    let headers: Value = request.headers().iter().map(|(name, value)| (name.as_str(), value.to_str().ok())).collect();
    let (verb, path) = (request.method().to_string(), request.uri().path().to_owned());
    server.options.journal("http", json!({"verb": verb, "target": request.uri().to_string(), "headers": headers}));
    let faults = server.options.faults();
    let unauthorised = faults.authorization.is_some_and(|wanted| headers["authorization"] != wanted);
    if let Some(status) = faults.http_status.or(unauthorised.then_some(401)) {
        let head = faults.http_headers.iter().fold(Response::builder(), |head, (name, value)| head.header(name, value));
        return head.status(status).body(Full::from(faults.http_body).boxed_unsync()).unwrap();
    }
    if path == "/ws" {
        return websocket(server, request);
    }
    let body = request.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let raw = String::from_utf8_lossy(&body);
    let (to_client, outgoing) = mpsc::unbounded_channel();
    let stream = STREAMS.lock().get(&path).cloned();
    match (verb.as_str(), path.as_str(), stream) {
        ("POST", "/mcp", _) => post(&server, &raw, headers).await,
        ("DELETE", "/mcp", _) if !server.options.modern => json_reply(200, ""),
        ("GET", "/mcp", _) if !server.options.modern => {
            server.add_listener(&to_client);
            stream_reply(": open\n\n".into(), outgoing)
        }
        ("GET", "/sse", _) => {
            let endpoint = format!("/messages/{}", fastrand::u64(..));
            server.add_listener(&to_client);
            STREAMS.lock().insert(endpoint.clone(), to_client);
            stream_reply(format!("event: endpoint\ndata: {endpoint}\n\n"), outgoing)
        }
        ("POST", _, Some(stream)) => {
            server.receive(&raw, headers, &stream);
            json_reply(202, "")
        }
        (_, "/mcp" | "/sse", _) => json_reply(405, ""),
        _ => json_reply(404, ""),
    }
}

async fn post(server: &Arc<Server>, raw: &str, headers: Value) -> Reply {
    let faults = server.options.faults();
    let modern = server.options.modern;
    let message: Value = serde_json::from_str(raw).unwrap_or_default();
    let method = message["method"].as_str().unwrap_or_default();
    let session = format!("{}-{}", std::process::id(), faults.session_epoch);
    if !modern && method != "initialize" && headers["mcp-session-id"] != session {
        return json_reply(if headers["mcp-session-id"].is_null() { 400 } else { 404 }, "");
    }
    if modern && headers["mcp-method"] != method {
        let error = json!({"code": -32020, "message": "Mcp-Method differs from the body"});
        return json_reply(400, &json!({"jsonrpc": "2.0", "id": message["id"], "error": error}).to_string());
    }
    let (to_client, mut outgoing) = mpsc::unbounded_channel();
    server.receive(raw, headers, &to_client);
    drop(to_client);
    if includes_method(&faults.cut_stream, method) {
        return stream_reply(String::new(), mpsc::unbounded_channel().1);
    }
    let mut reply = match outgoing.recv().await {
        None => json_reply(202, ""),
        Some(first) if !first.starts_with(r#"{"jsonrpc":"2.0","id":"#) => stream_reply(event(&first), outgoing),
        Some(only) => json_reply(if modern && only.contains(r#""code":-32601"#) { 404 } else { 200 }, &only),
    };
    if !modern && method == "initialize" {
        reply.headers_mut().insert("mcp-session-id", session.parse().unwrap());
    }
    reply
}

fn json_reply(status: u16, json: &str) -> Reply {
    let head = Response::builder().status(status).header("content-type", "application/json");
    head.body(Full::from(json.to_owned()).boxed_unsync()).unwrap()
}

fn event(message: &str) -> String {
    format!("event: message\ndata: {message}\n\n")
}

fn stream_reply(opening: String, mut outgoing: UnboundedReceiver<String>) -> Reply {
    let rest = stream::poll_fn(move |cx| outgoing.poll_recv(cx)).map(|message| event(&message));
    let frames = stream::iter([opening]).chain(rest).map(|text| Ok(Frame::data(Bytes::from(text))));
    let body = BodyExt::boxed_unsync(StreamBody::new(frames));
    Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
}

fn websocket(server: Arc<Server>, request: Request<Incoming>) -> Reply {
    let Some(key) = request.headers().get("sec-websocket-key") else { return json_reply(400, "") };
    let head = Response::builder()
        .status(101)
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-protocol", "mcp")
        .header("sec-websocket-accept", handshake::derive_accept_key(key.as_bytes()));
    tokio::spawn(async move {
        let io = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let mut socket = WebSocketStream::from_raw_socket(io, Role::Server, None).await;
        let (to_client, mut outgoing) = mpsc::unbounded_channel();
        server.add_listener(&to_client);
        loop {
            tokio::select! {
                Some(message) = outgoing.recv() => drop(socket.send(Message::text(message)).await),
                frame = socket.next() => match frame {
                    Some(Ok(Message::Text(raw))) => server.receive(&raw, Value::Null, &to_client),
                    Some(Ok(_)) => {}
                    _ => break,
                },
            }
        }
    });
    head.body(Full::default().boxed_unsync()).unwrap()
}
