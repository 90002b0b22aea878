//! WebSocket: a message a frame, with the subprotocol `mcp`.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use http::{HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::Upgraded;
use tokio::sync::Notify;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::endpoint::Endpoint;
use super::errors::{self, ErrorResponse};
use super::request::HttpRequest;
use super::websocket_frames::{self, Packet, Reader, Writer};
use crate::upstream::channel::Channel;
use crate::upstream::{LinkError, LinkErrorKind};
use crate::wire::Payload;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct WebSocket {
    ping_wanted: Notify,
    awaits_pong: AtomicBool,
    pong_wanted: Notify,
    /// Only the server's latest ping is answered, as the protocol allows.
    pong: Mutex<Vec<u8>>,
}

impl WebSocket {
    pub async fn connect(self: Arc<Self>, channel: &Arc<Channel>, endpoint: &Endpoint) -> Result<(), LinkError> {
        let (mut reader, mut writer) = websocket_frames::split(upgrade(channel, endpoint).await?, &channel.max_message);
        let channel = channel.clone();
        tokio::spawn(async move {
            tokio::select! {
                cause = self.read_all(&channel, &mut reader) => channel.end_with_error(cause),
                Err(error) = self.write_all(&channel, &mut writer) => channel.end_with_error(lost(&error)),
                () = channel.ended.cancelled() => {}
            }
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, writer.close()).await;
        });
        Ok(())
    }

    /// Sends a ping frame. Its pong shows that the connection is sound, even if the server behind it is stuck.
    pub fn ping(&self) {
        self.awaits_pong.store(true, Ordering::Relaxed);
        self.ping_wanted.notify_one();
    }

    pub fn awaits_pong(&self) -> bool {
        self.awaits_pong.load(Ordering::Relaxed)
    }

    async fn read_all(&self, channel: &Arc<Channel>, reader: &mut Reader) -> LinkError {
        loop {
            match reader.next().await {
                Ok(Packet::Message(frame)) => channel.receive(frame, None).await,
                Ok(Packet::Control(Control::Pong, _)) => self.awaits_pong.store(false, Ordering::Relaxed),
                Ok(Packet::Control(Control::Ping, content)) => {
                    *self.pong.lock() = content;
                    self.pong_wanted.notify_one();
                }
                Ok(Packet::Control(..)) => {
                    return LinkErrorKind::Lost.before_delivery("the server closed the WebSocket");
                }
                Err(error) => return lost(&error),
            }
        }
    }

    async fn write_all(&self, channel: &Channel, writer: &mut Writer) -> io::Result<()> {
        loop {
            let (opcode, content) = tokio::select! {
                biased;
                () = self.ping_wanted.notified() => (OpCode::Control(Control::Ping), Payload::default()),
                () = self.pong_wanted.notified() => (OpCode::Control(Control::Pong), self.pong.lock().clone().into()),
                message = poll_fn(|context| poll_outbox(channel, context)) => (OpCode::Data(Data::Text), message),
            };
            writer.send(opcode, content).await?;
        }
    }
}

fn poll_outbox(channel: &Channel, context: &mut Context) -> Poll<Payload> {
    let mut state = channel.state.lock();
    ready!(state.outbox.poll_filled(context.waker()));
    let (call, payload) = state.outbox.pop().unwrap_or_default();
    if let Some(id) = call {
        state.calls.mark_delivered(id, true);
    }
    Poll::Ready(payload)
}

async fn upgrade(channel: &Channel, endpoint: &Endpoint) -> Result<Upgraded, LinkError> {
    let key = generate_key();
    let mut http_request = HttpRequest::new(Method::GET, &endpoint.url);
    let headers = [
        (CONNECTION, "Upgrade"),
        (UPGRADE, "websocket"),
        (SEC_WEBSOCKET_VERSION, "13"),
        (SEC_WEBSOCKET_PROTOCOL, "mcp"),
        (SEC_WEBSOCKET_KEY, &key),
    ];
    http_request
        .headers
        .extend(headers.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::from_str(value).ok()?))));
    let response = endpoint.fetch(channel, &http_request).await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        let error = ErrorResponse::read(response).await.into_error();
        return Err(error.fault.before_delivery(format!("the server did not open a WebSocket: {error}")));
    }
    if response.headers().get(SEC_WEBSOCKET_ACCEPT).is_none_or(|accept| *accept != derive_accept_key(key.as_bytes())) {
        return Err(LinkErrorKind::Rejected.before_delivery("the server's WebSocket handshake is wrong"));
    }
    let origin = response.url().origin();
    response.upgrade().await.map_err(|error| errors::from_transport(&origin, &error))
}

fn lost(error: &io::Error) -> LinkError {
    LinkErrorKind::Lost.before_delivery(format!("the WebSocket was lost: {error}"))
}
