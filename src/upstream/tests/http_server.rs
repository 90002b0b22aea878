//! An HTTP server that hands each request to the test, which answers it.

use std::convert::Infallible;

use ::http::{HeaderMap, Method, Response};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use url::Url;

use super::*;
use crate::upstream::{Credentials, Target};

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct HttpServer {
    pub url: Url,
    requests: mpsc::UnboundedReceiver<Received>,
}

pub struct Received {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Value,
    /// The client's port tells connections apart.
    pub port: u16,
    response: oneshot::Sender<Response<Body>>,
}

/// Dropping it ends the stream.
pub struct Stream(pub mpsc::UnboundedSender<String>);

impl HttpServer {
    pub async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap()).parse().unwrap();
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                let sender = sender.clone();
                let service = service_fn(move |request| hand_over(request, peer.port(), sender.clone()));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Self { url, requests }
    }

    pub async fn next(&mut self) -> Received {
        soon(self.requests.recv()).await.unwrap()
    }

    pub async fn expect(&mut self, method: &str) -> Received {
        let received = self.next().await;
        assert_eq!(received.body["method"].as_str().unwrap_or(received.method.as_str()), method);
        received
    }

    /// Fails if anything but this call has been, or is now, sent.
    pub async fn expect_only_a_new_call(&mut self, link: &Link) {
        let replies = request(link, "marker", json!({}));
        self.expect("marker").await.answer(json!(1));
        assert_eq!(result(replies).await, 1);
    }

    pub async fn open_session(&mut self, session: &str) {
        let initialize = self.expect("initialize").await;
        assert_eq!(initialize.header("mcp-session-id"), None);
        let reply = reply_to(&initialize.body, initialized());
        initialize.respond(200, &[("mcp-session-id", session)], reply);
        self.expect("notifications/initialized").await.respond(202, &[], "");
    }
}

async fn hand_over(
    request: ::http::Request<Incoming>,
    port: u16,
    requests: mpsc::UnboundedSender<Received>,
) -> Result<Response<Body>, oneshot::error::RecvError> {
    let (parts, body) = request.into_parts();
    let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
    let (response, responded) = oneshot::channel();
    let _ = requests.send(Received { method: parts.method, headers: parts.headers, body, port, response });
    responded.await
}

impl Received {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn respond(self, status: u16, headers: &[(&str, &str)], body: impl ToString) {
        self.respond_with_bytes(status, headers, body.to_string().into());
    }

    pub fn respond_with_bytes(self, status: u16, headers: &[(&str, &str)], body: Bytes) {
        let head =
            headers.iter().fold(Response::builder().status(status), |head, (name, value)| head.header(*name, *value));
        let _ = self.response.send(head.body(Full::from(body).boxed_unsync()).unwrap());
    }

    pub fn answer(self, result: Value) {
        let reply = reply_to(&self.body, result);
        self.respond(200, &[], reply);
    }

    pub fn stream(self) -> Stream {
        let (sender, mut chunks) = mpsc::unbounded_channel::<String>();
        let frames = futures_util::stream::poll_fn(move |context| {
            chunks.poll_recv(context).map(|chunk| chunk.map(|text| Ok(Frame::data(text.into()))))
        });
        let head = Response::builder().header("content-type", "text/event-stream; charset=utf-8");
        let _ = self.response.send(head.body(StreamBody::new(frames).boxed_unsync()).unwrap());
        Stream(sender)
    }
}

impl Stream {
    pub fn write(&self, text: impl Into<String>) {
        self.0.send(text.into()).unwrap();
    }

    pub fn say(&self, message: Value) {
        self.write(format!("data: {message}\n\n"));
    }
}

pub fn key(value: &str) -> Vec<(String, String)> {
    vec![("X-Key".into(), value.into())]
}

pub fn target(url: &Url, reread: impl Fn() -> Option<Vec<(String, String)>> + Send + Sync + 'static) -> Target {
    let credentials = Credentials::new(key("old"), reread, "/nonexistent/api.json".into(), Default::default());
    Target::Remote { url: url.clone(), credentials }
}
