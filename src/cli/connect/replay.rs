//! Tracks what `connect` must know to outlive a supervisor: which requests await a reply, and which messages to repeat
//! to the next supervisor.

use std::collections::{BTreeSet, HashMap, HashSet};

use bytes::Bytes;

use crate::wire::era::{self, ListKind, translate};
use crate::wire::object::Object;
use crate::wire::{self, Field, Frame, Kind, Message, PartialEnvelope, Payload};

/// Subscriptions past this many are not restored.
const MAX_REPLAYED: usize = 4096;
/// The gateway refuses calls past its own, far lower limit, so this binds only an agent that never reads.
const MAX_AWAITED: usize = 65_536;
const CANCELLED: &str = "notifications/cancelled";

#[derive(Default)]
pub struct ReplayState {
    /// These requests await a reply. The key is the id as the agent wrote it.
    awaited: HashMap<Vec<u8>, AwaitedRequest>,
    /// These are the handshake, the log level and the subscriptions, in the order in which they were made.
    session_messages: Vec<Message>,
    /// These are the ids of the servers' questions that the agent has yet to answer.
    questions: HashSet<Vec<u8>>,
    /// For each list that a legacy agent has asked for, this holds the method that announces a change to it.
    lists: BTreeSet<&'static str>,
}

pub struct AwaitedRequest {
    pub id: Vec<u8>,
    /// This is `None` if the request was too large to keep, or could not be parsed.
    pub message: Option<Message>,
}

impl AwaitedRequest {
    fn is_listen(&self) -> bool {
        self.message.as_ref().is_some_and(|message| message.method() == "subscriptions/listen")
    }
}

impl ReplayState {
    /// Notes a line from the agent, and gives the requests in it.
    pub fn requests_in(&mut self, line: Frame) -> Vec<AwaitedRequest> {
        match line.bytes() {
            Ok(line) => elements(line).into_iter().filter_map(|element| self.request_in(element)).collect(),
            Err(dropped) => Vec::from_iter(unparsed_request(dropped.envelope.clone())),
        }
    }

    fn request_in(&mut self, element: Bytes) -> Option<AwaitedRequest> {
        let message = match Message::parse(element) {
            Ok(message) => message,
            Err(malformed) => return unparsed_request(malformed.remains),
        };
        match (message.kind(), message.method()) {
            (Kind::Request, method) => {
                let list = ListKind::ALL.into_iter().find(|list| list.method() == method && !era::is_modern(&message));
                self.lists.extend(list.map(ListKind::notification));
                return Some(AwaitedRequest { id: message.id()?.to_vec(), message: Some(message) });
            }
            (Kind::Result | Kind::Error, _) => _ = self.questions.remove(message.id()?),
            (Kind::Notification, CANCELLED) => drop(self.awaited.remove(message.get(Field::RequestId)?)),
            (Kind::Notification, "notifications/initialized") => self.keep_for_replay(message),
            _ => {}
        }
        None
    }

    pub fn await_replies(&mut self, requests: Vec<AwaitedRequest>) {
        let room = MAX_AWAITED.saturating_sub(self.awaited.len());
        self.awaited.extend(requests.into_iter().take(room).map(|request| (request.id.clone(), request)));
    }

    /// Notes a line from the gateway.
    pub fn note_from_gateway(&mut self, line: &Bytes) {
        for message in elements(line).into_iter().flat_map(Message::parse) {
            match (message.kind(), message.get(Field::RequestId)) {
                (Kind::Request, _) => self.questions.extend(message.id().map(Vec::from)),
                (Kind::Notification, Some(id)) if message.method() == CANCELLED => _ = self.questions.remove(id),
                (Kind::Notification, _) => {}
                (Kind::Result | Kind::Error, _) => self.note_reply(&message),
            }
        }
    }

    fn note_reply(&mut self, reply: &Message) {
        let Some(request) = reply.id().and_then(|id| self.awaited.remove(id)?.message) else { return };
        let lasting_methods = ["initialize", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"];
        if reply.kind() == Kind::Result && lasting_methods.contains(&request.method()) {
            self.keep_for_replay(request);
        }
    }

    /// Keeps a message for replay, in place of any earlier one that it supersedes.
    fn keep_for_replay(&mut self, message: Message) {
        let superseded = match message.method() {
            "resources/unsubscribe" => "resources/subscribe",
            method => method,
        };
        self.session_messages
            .retain(|old| old.method() != superseded || old.text(Field::Uri) != message.text(Field::Uri));
        match message.method() {
            "initialize" => self.session_messages.insert(0, message),
            "resources/unsubscribe" => {}
            _ if self.session_messages.len() < MAX_REPLAYED => self.session_messages.push(message),
            _ => {}
        }
    }

    pub fn session_messages(&self) -> Vec<Message> {
        self.session_messages.clone()
    }

    /// Returns the open `subscriptions/listen` requests, which carry on with the next supervisor.
    pub fn listens(&self) -> Vec<Message> {
        self.awaited.values().filter(|request| request.is_listen()).filter_map(|it| it.message.clone()).collect()
    }

    /// Tells the agent to fetch its lists again, since a new supervisor does not know what it was last shown.
    pub fn list_changes(&self) -> Vec<Payload> {
        self.lists.iter().map(|method| translate::notification(method, Object::new())).collect()
    }

    pub fn withdraw_questions(&mut self) -> Vec<Payload> {
        let withdrawal = |id| translate::notification(CANCELLED, Object::new().with(Field::RequestId.key(), id));
        self.questions.drain().map(withdrawal).collect()
    }

    pub fn has_calls(&self) -> bool {
        !self.awaited.values().all(AwaitedRequest::is_listen)
    }

    pub fn take_calls(&mut self) -> Vec<AwaitedRequest> {
        self.awaited.extract_if(|_, request| !request.is_listen()).map(|(_, request)| request).collect()
    }
}

fn elements(line: &Bytes) -> Vec<Bytes> {
    wire::batch(line).map_or_else(|| vec![line.clone()], Iterator::collect)
}

fn unparsed_request(envelope: PartialEnvelope) -> Option<AwaitedRequest> {
    envelope.request_id().map(|id| AwaitedRequest { id: id.into(), message: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn send(replay: &mut ReplayState, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        let requests = replay.requests_in(Frame::Whole(message.to_string().into()));
        replay.await_replies(requests);
    }

    fn exchange(replay: &mut ReplayState, method: &str, uri: &str, outcome: &str) {
        send(replay, json!({"id": 1, "method": method, "params": {"uri": uri}}));
        replay.note_from_gateway(&json!({"jsonrpc": "2.0", "id": 1, outcome: {}}).to_string().into());
    }

    #[test]
    fn only_subscriptions_that_were_granted_and_not_undone_are_replayed() {
        let mut replay = ReplayState::default();
        for (uri, outcome) in [("kept", "result"), ("kept", "result"), ("undone", "result"), ("denied", "error")] {
            exchange(&mut replay, "resources/subscribe", uri, outcome);
        }
        exchange(&mut replay, "resources/unsubscribe", "undone", "result");
        let uris: Vec<_> = replay.session_messages.iter().map(|message| message.text(Field::Uri).unwrap()).collect();
        assert_eq!(uris, ["kept"]);
    }

    #[test]
    fn a_call_is_awaited_until_its_reply_or_cancellation_and_a_question_with_its_id_is_neither() {
        let mut replay = ReplayState::default();
        for (id, method) in [(1, "tools/call"), (2, "tools/call"), (3, "tools/call"), (4, "subscriptions/listen")] {
            send(&mut replay, json!({"id": id, "method": method}));
        }
        replay.note_from_gateway(&r#"{"jsonrpc":"2.0","id":1,"method":"elicitation/create"}"#.into());
        replay.note_from_gateway(&r#"[{"jsonrpc":"2.0","id":2,"result":{}}]"#.into());
        send(&mut replay, json!({"method": "notifications/cancelled", "params": {"requestId": 3}}));
        assert_eq!(Vec::from_iter(replay.take_calls().into_iter().map(|request| request.id)), [b"1"]);
        assert_eq!(replay.listens().len(), 1);
    }
}
