//! Lends a link to rmcp, as its `Transport`, for one handshake or one probe.
//!
//! rmcp writes the requests and negotiates the version. The raw reply stays with us, and rmcp is shown only what it
//! negotiates on: its types would drop unknown fields, and refuse a server over one that does not matter here.

use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use parking_lot::Mutex;
use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use serde_json::{Value, json};

use super::calls::Purpose;
use super::channel::Channel;
use super::{LinkError, LinkErrorKind, Replies, Request};
use crate::wire::object::Object;
use crate::wire::{Era, Field, Handshake, Kind, Message, json};

/// Holds the reply to the last message that rmcp sent, or the error that it met.
pub type LastResult = Arc<Mutex<Option<Result<Message, LinkError>>>>;

pub struct RmcpTransport {
    channel: Arc<Channel>,
    purpose: Purpose,
    /// This pairs the request as rmcp wrote it with the stream of its replies.
    pending: Option<(Message, Replies)>,
    last_result: LastResult,
}

impl RmcpTransport {
    pub fn new(channel: &Arc<Channel>, purpose: Purpose) -> (Self, LastResult) {
        let last_result = LastResult::default();
        (Self { channel: channel.clone(), purpose, pending: None, last_result: last_result.clone() }, last_result)
    }

    fn call(&mut self, request: Message) {
        if self.purpose == Purpose::Handshake
            && let Some(version) = request.text(Field::ProtocolVersion)
        {
            self.assume_handshake(Era::Modern, &version, Bytes::new());
        }
        let id = self.channel.next_id();
        let mut edit = request.edit();
        edit.set_number(Field::Id, id).remove(Field::MetaProgressToken);
        if request.method() == "initialize" {
            // rmcp's types would drop the capabilities that they do not know.
            let params = Object::of(request.get(Field::Params).unwrap_or_default());
            edit.set(Field::Params, params.with("capabilities", self.channel.capabilities.to_string()).finish());
        }
        if request.method() == "ping" {
            edit.remove(Field::Params);
        }
        let call = Request { id, payload: edit.finish(), method: request.method(), headers: HeaderMap::new() };
        let replies = self.channel.call(call, self.purpose);
        self.pending = Some((request, replies));
    }

    /// The transport needs the era and version for its headers before the handshake is over.
    fn assume_handshake(&self, era: Era, version: &str, result: Bytes) {
        self.channel.state.lock().handshake = Arc::new(Handshake { era, version: version.to_owned(), result });
    }

    /// Reduces a reply to what rmcp negotiates on, under the id that rmcp gave its request.
    fn reply_for_rmcp(&self, request: &Message, reply: &Message) -> Value {
        let value = |raw: Option<&[u8]>| raw.and_then(|raw| serde_json::from_slice::<Value>(raw).ok());
        let id = value(request.id());
        if reply.kind() == Kind::Error {
            let code = reply.integer::<i32>(Field::Code).unwrap_or_default();
            let message = reply.text(Field::Message).unwrap_or_default();
            let error = json!({"code": code, "message": message, "data": value(reply.get(Field::Data))});
            return json!({"jsonrpc": "2.0", "id": id, "error": error});
        }
        // A handshake is kept for as long as its link, and as a copy it holds none of the budget for messages.
        let raw = Bytes::copy_from_slice(reply.get(Field::Result).unwrap_or_default());
        let result = match (self.purpose, request.method()) {
            (Purpose::Handshake, "initialize") => {
                let version = json::member(&raw, "protocolVersion").and_then(json::string).unwrap_or_default();
                self.assume_handshake(Era::Legacy, &version, raw.clone());
                json!({"protocolVersion": version, "capabilities": {}, "serverInfo": {"name": "", "version": ""}})
            }
            (Purpose::Handshake, _) => {
                self.assume_handshake(
                    Era::Modern,
                    &request.text(Field::ProtocolVersion).unwrap_or_default(),
                    raw.clone(),
                );
                let versions = value(json::member(&raw, "supportedVersions")).unwrap_or(json!([]));
                json!({"resultType": "complete", "supportedVersions": versions, "capabilities": {},
                       "ttlMs": 0, "cacheScope": "private"})
            }
            _ => json!({}),
        };
        json!({"jsonrpc": "2.0", "id": id, "result": result})
    }
}

impl Transport<RoleClient> for RmcpTransport {
    type Error = LinkError;

    fn send(&mut self, item: ClientJsonRpcMessage) -> impl Future<Output = Result<(), LinkError>> + Send + 'static {
        let notification = match Message::parse(serde_json::to_vec(&item).unwrap_or_default().into()) {
            Ok(request) if request.kind() == Kind::Request => {
                self.call(request);
                Ok(None)
            }
            Ok(notification) if self.purpose == Purpose::Handshake => Ok(Some(notification)),
            Ok(_) => Ok(None),
            Err(error) => Err(LinkErrorKind::Rejected.before_delivery(format!("cannot write the request: {error}"))),
        };
        let channel = self.channel.clone();
        let last_result = self.last_result.clone();
        async move {
            let Some(notification) = notification? else { return Ok(()) };
            let sent: futures_util::future::BoxFuture<_> = Box::pin(channel.send_in_order(notification.into()));
            sent.await.inspect_err(|error| *last_result.lock() = Some(Err(error.clone())))
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        let Some((_, replies)) = &mut self.pending else { return std::future::pending().await };
        let last_result = replies.next().await;
        let (request, _) = self.pending.take()?;
        *self.last_result.lock() = Some(last_result.clone());
        serde_json::from_str(&self.reply_for_rmcp(&request, &last_result.ok()?).to_string()).ok()
    }

    async fn close(&mut self) -> Result<(), LinkError> {
        Ok(())
    }
}
