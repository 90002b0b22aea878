//! What the bridge must know to outlive a supervisor: who awaits a reply, and what to say again to the next one.

use std::collections::{BTreeSet, HashMap, HashSet};

use bytes::Bytes;

use crate::wire::era::{self, ListKind, translate};
use crate::wire::object::Object;
use crate::wire::{self, Field, Frame, Kind, Message, Payload, Remains};

/// Subscriptions past this many are not restored.
const MAX_STANDING: usize = 4096;
/// The gateway refuses calls past its own, far lower limit, so this binds only an agent that never reads.
const MAX_AWAITED: usize = 65_536;
const CANCELLED: &str = "notifications/cancelled";

#[derive(Default)]
pub struct Ledger {
    /// By raw id.
    awaited: HashMap<Vec<u8>, Request>,
    /// The handshake, the log level and the subscriptions, in the order in which they were made.
    standing: Vec<Message>,
    /// The raw ids of the questions that the agent has yet to answer.
    questions: HashSet<Vec<u8>>,
    /// For each list that a legacy agent has asked for, the notification that it has changed.
    lists: BTreeSet<&'static str>,
}

pub struct Request {
    pub id: Vec<u8>,
    /// `None` if it was too large to keep.
    pub message: Option<Message>,
}

impl Request {
    fn is_listen(&self) -> bool {
        self.message.as_ref().is_some_and(|message| message.method() == "subscriptions/listen")
    }
}

impl Ledger {
    /// Notes a line from the agent, and gives the requests in it.
    pub fn requests_in(&mut self, line: Frame) -> Vec<Request> {
        match line {
            Frame::Whole(line) => elements(&line).into_iter().filter_map(|element| self.request_in(element)).collect(),
            Frame::Oversized(remains) => Vec::from_iter(unread_request(remains)),
        }
    }

    fn request_in(&mut self, element: Bytes) -> Option<Request> {
        let message = match Message::parse(element) {
            Ok(message) => message,
            Err(malformed) => return unread_request(malformed.remains),
        };
        match (message.kind(), message.method()) {
            (Kind::Request, method) => {
                let list = ListKind::ALL.into_iter().find(|list| list.method() == method && !era::is_modern(&message));
                self.lists.extend(list.map(ListKind::notification));
                return Some(Request { id: message.id()?.to_vec(), message: Some(message) });
            }
            (Kind::Result | Kind::Error, _) => _ = self.questions.remove(message.id()?),
            (Kind::Notification, CANCELLED) => drop(self.awaited.remove(message.get(Field::RequestId)?)),
            (Kind::Notification, "notifications/initialized") => self.stand(message),
            _ => {}
        }
        None
    }

    pub fn await_replies(&mut self, requests: Vec<Request>) {
        let room = MAX_AWAITED.saturating_sub(self.awaited.len());
        self.awaited.extend(requests.into_iter().take(room).map(|request| (request.id.clone(), request)));
    }

    /// Notes a line from the gateway.
    pub fn settle(&mut self, line: &Bytes) {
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
        let lasts = ["initialize", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"];
        if reply.kind() == Kind::Result && lasts.contains(&request.method()) {
            self.stand(request);
        }
    }

    fn stand(&mut self, message: Message) {
        let undone = match message.method() {
            "resources/unsubscribe" => "resources/subscribe",
            method => method,
        };
        self.standing.retain(|old| old.method() != undone || old.text(Field::Uri) != message.text(Field::Uri));
        match message.method() {
            "initialize" => self.standing.insert(0, message),
            "resources/unsubscribe" => {}
            _ if self.standing.len() < MAX_STANDING => self.standing.push(message),
            _ => {}
        }
    }

    pub fn standing(&self) -> Vec<Message> {
        self.standing.clone()
    }

    /// The open `subscriptions/listen` requests, which carry on with the next supervisor.
    pub fn listens(&self) -> Vec<Message> {
        self.awaited.values().filter(|request| request.is_listen()).filter_map(|it| it.message.clone()).collect()
    }

    /// A new supervisor does not know what the agent was last shown.
    pub fn list_changes(&self) -> Vec<Payload> {
        self.lists.iter().map(|method| translate::notification(method, Object::new())).collect()
    }

    pub fn withdraw_questions(&mut self) -> Vec<Payload> {
        let withdrawal = |id| translate::notification(CANCELLED, Object::new().with(Field::RequestId.key(), id));
        self.questions.drain().map(withdrawal).collect()
    }

    pub fn has_calls(&self) -> bool {
        !self.awaited.values().all(Request::is_listen)
    }

    pub fn take_calls(&mut self) -> Vec<Request> {
        self.awaited.extract_if(|_, request| !request.is_listen()).map(|(_, request)| request).collect()
    }
}

fn elements(line: &Bytes) -> Vec<Bytes> {
    wire::batch(line).map_or_else(|| vec![line.clone()], Iterator::collect)
}

fn unread_request(remains: Remains) -> Option<Request> {
    remains.id.filter(|_| remains.has_method).map(|id| Request { id: id.into(), message: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn send(ledger: &mut Ledger, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        let requests = ledger.requests_in(Frame::Whole(message.to_string().into()));
        ledger.await_replies(requests);
    }

    fn exchange(ledger: &mut Ledger, method: &str, uri: &str, outcome: &str) {
        send(ledger, json!({"id": 1, "method": method, "params": {"uri": uri}}));
        ledger.settle(&json!({"jsonrpc": "2.0", "id": 1, outcome: {}}).to_string().into());
    }

    #[test]
    fn only_subscriptions_that_were_granted_and_not_undone_stand() {
        let mut ledger = Ledger::default();
        for (uri, outcome) in [("kept", "result"), ("kept", "result"), ("undone", "result"), ("denied", "error")] {
            exchange(&mut ledger, "resources/subscribe", uri, outcome);
        }
        exchange(&mut ledger, "resources/unsubscribe", "undone", "result");
        let uris: Vec<_> = ledger.standing.iter().map(|message| message.text(Field::Uri).unwrap()).collect();
        assert_eq!(uris, ["kept"]);
    }

    #[test]
    fn a_call_is_awaited_until_its_reply_or_cancellation_and_a_question_with_its_id_is_neither() {
        let mut ledger = Ledger::default();
        for (id, method) in [(1, "tools/call"), (2, "tools/call"), (3, "tools/call"), (4, "subscriptions/listen")] {
            send(&mut ledger, json!({"id": id, "method": method}));
        }
        ledger.settle(&r#"{"jsonrpc":"2.0","id":1,"method":"elicitation/create"}"#.into());
        ledger.settle(&r#"[{"jsonrpc":"2.0","id":2,"result":{}}]"#.into());
        send(&mut ledger, json!({"method": "notifications/cancelled", "params": {"requestId": 3}}));
        assert_eq!(Vec::from_iter(ledger.take_calls().into_iter().map(|request| request.id)), [b"1"]);
        assert_eq!(ledger.listens().len(), 1);
    }
}
