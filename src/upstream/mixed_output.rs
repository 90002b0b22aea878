//! Takes the messages out of a line on which a server has also written something else.
//!
//! A server that logs to stdout may quote what we sent it, and such a quote must not pass for the server's own word.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::LinkErrorKind;
use super::channel::Channel;
use super::inbound::{batch_of_objects, call_number, scan};
use crate::sys::blocking;
use crate::wire::era::capabilities;
use crate::wire::{Embedded, Field, Kind, Message, PartialEnvelope, WireError, json};

const MAX_REMEMBERED_QUESTIONS: usize = 16;
/// A broken reply may be only a log's excerpt of the real one, which gets this long to follow.
const REAL_REPLY_WAIT: Duration = Duration::from_secs(2);
const BROKEN_LINE: &str = "the server wrote a message that is cut or mixed with other output; each message must be \
                           whole on one line of stdout, and all else belongs on stderr";
/// Only an agent's answer to a question has one of these members.
const ANSWER_MEMBERS: &[&str] = &["roots", "action", "model"];
const OUR_NOTIFICATIONS: &[&str] = &["notifications/initialized", "notifications/roots/list_changed"];

/// Holds the ids of the server's latest requests, where they could be taken for those of our calls.
#[derive(Default)]
pub struct RecentQuestions(VecDeque<u64>);

impl RecentQuestions {
    pub fn add(&mut self, request: &Message) {
        self.0.extend(request.id().and_then(call_number));
        self.0.drain(..self.0.len().saturating_sub(MAX_REMEMBERED_QUESTIONS));
    }
}

impl Channel {
    /// Deals with a line that is not one message.
    pub(super) async fn receive_mixed(self: &Arc<Self>, line: Bytes, malformed: WireError, origin: Option<u64>) {
        let found = blocking::run_if_large(line.clone(), |line| Embedded::in_line(&line)).await;
        let mut taken_to = 0;
        for span in found.messages.into_iter().filter(|span| span.len() < line.trim_ascii().len()) {
            let value = line.slice(span.clone());
            let elements = batch_of_objects(&value).await;
            for element in elements.unwrap_or_else(|| vec![value]) {
                if let Ok(message) = scan(element).await
                    && !self.is_our_own(&message)
                {
                    self.noise(line.get(taken_to..span.start).unwrap_or_default());
                    taken_to = span.end;
                    self.take(message, origin);
                }
            }
        }
        if taken_to == 0 && malformed.remains.id.is_some() {
            return self.refuse_malformed(&line, &malformed);
        }
        self.noise(&line[taken_to..]);
        if let Some(envelope) = found.broken {
            self.fail_unless_answered(&envelope);
        }
    }

    fn is_our_own(&self, message: &Message) -> bool {
        let id = message.id().and_then(call_number);
        let mut state = self.state.lock();
        match message.kind() {
            Kind::Request if message.method() == "ping" => id.is_some_and(|id| state.calls.open(id).is_some()),
            Kind::Request => !capabilities::is_input_request(message.method()),
            Kind::Notification => OUR_NOTIFICATIONS.contains(&message.method()),
            Kind::Result | Kind::Error => {
                id.is_some_and(|id| state.recent_questions.0.contains(&id)) && could_answer_a_question(message)
            }
        }
    }

    fn fail_unless_answered(self: &Arc<Self>, envelope: &PartialEnvelope) {
        if !envelope.is_reply() {
            return;
        }
        self.violation(BROKEN_LINE.to_owned());
        let Some(id) = envelope.id.as_ref().and_then(|id| call_number(id.as_bytes())) else { return };
        let mut state = self.state.lock();
        let Some(call) = state.calls.open(id).filter(|call| call.delivered) else { return };
        if !std::mem::replace(&mut call.has_broken_reply, true) {
            let channel = self.clone();
            self.spawn(async move {
                tokio::time::sleep(REAL_REPLY_WAIT).await;
                channel.fail(id, LinkErrorKind::Unparsable.after_delivery(BROKEN_LINE));
            });
        }
    }
}

fn could_answer_a_question(reply: &Message) -> bool {
    let Some(result) = reply.get(Field::Result) else { return true };
    json::members(result).next().is_none() || json::members(result).any(|(key, _)| ANSWER_MEMBERS.contains(&&*key))
}
