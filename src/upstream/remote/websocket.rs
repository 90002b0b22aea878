//! WebSocket: a message a frame, with the subprotocol `mcp`.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use http::{HeaderValue, Method, StatusCode};
use reqwest::Upgraded;
use tokio::sync::Notify;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message as Packet};

use super::endpoint::Endpoint;
use super::errors::{self, ErrorResponse};
use super::request::HttpRequest;
use crate::upstream::channel::Channel;
use crate::upstream::{LinkError, LinkErrorKind};
use crate::wire::{Frame, PartialEnvelope};

/// A message must be read whole before its id is known. One that passes `max_message` by up to this much fails only
/// its own call; a larger one ends the link.
const OVERSIZE_ALLOWANCE: usize = 64 << 20;
const READ_BYTES: usize = 16 << 10;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

type Socket = WebSocketStream<Upgraded>;

#[derive(Default)]
pub struct WebSocket {
    ping_wanted: Notify,
    awaits_pong: AtomicBool,
}

impl WebSocket {
    pub async fn connect(self: Arc<Self>, channel: &Arc<Channel>, endpoint: &Endpoint) -> Result<(), LinkError> {
        let limit = Some(channel.max_message.get().saturating_add(OVERSIZE_ALLOWANCE));
        let config =
            WebSocketConfig::default().read_buffer_size(READ_BYTES).max_message_size(limit).max_frame_size(limit);
        let socket = Socket::from_raw_socket(upgrade(channel, endpoint).await?, Role::Client, Some(config)).await;
        let channel = channel.clone();
        tokio::spawn(async move {
            let (mut writer, mut reader) = socket.split();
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

    async fn read_all(&self, channel: &Arc<Channel>, reader: &mut SplitStream<Socket>) -> LinkError {
        loop {
            let data = match reader.next().await {
                Some(Ok(packet @ (Packet::Text(_) | Packet::Binary(_)))) => packet.into_data(),
                Some(Ok(Packet::Close(_))) | None => {
                    return LinkErrorKind::Lost.before_delivery("the server closed the WebSocket");
                }
                Some(Ok(Packet::Pong(_))) => {
                    self.awaits_pong.store(false, Ordering::Relaxed);
                    continue;
                }
                Some(Ok(_)) => continue,
                Some(Err(Error::Capacity(_))) => return channel.too_large(),
                Some(Err(error)) => return lost(&error),
            };
            let fits = data.len() <= channel.max_message.get();
            channel
                .receive(if fits { Frame::Whole(data) } else { Frame::Oversized(PartialEnvelope::of(&data)) }, None)
                .await;
        }
    }

    async fn write_all(&self, channel: &Channel, writer: &mut SplitSink<Socket, Packet>) -> Result<(), Error> {
        loop {
            tokio::select! {
                () = self.ping_wanted.notified() => writer.feed(Packet::Ping(Bytes::new())).await?,
                () = poll_fn(|context| channel.state.lock().outbox.poll_filled(context.waker())) => {}
            }
            while let Some(text) = take_next(channel) {
                writer.feed(Packet::Text(text.try_into()?)).await?;
            }
            writer.flush().await?;
        }
    }
}

fn take_next(channel: &Channel) -> Option<Bytes> {
    let mut state = channel.state.lock();
    let (call, payload) = state.outbox.pop()?;
    if let Some(id) = call {
        state.calls.mark_delivered(id, true);
    }
    drop(state);
    Some(payload.into_bytes())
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

fn lost(error: &Error) -> LinkError {
    LinkErrorKind::Lost.before_delivery(format!("the WebSocket was lost: {error}"))
}
