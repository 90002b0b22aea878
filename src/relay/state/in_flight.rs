//! The part of a call that others can reach while it is in flight, and the questions that hold it up.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::request::Request;
use crate::upstream::Link;
use crate::wire::era::{code, translate};
use crate::wire::{Field, Message};

/// An instance lists these, so that a message which names no call can still be traced to one.
pub struct InFlight {
    /// A modern agent's retry takes the place of its first request.
    request: Mutex<Arc<Request>>,
    pub makes_task: bool,
    /// This is the token that the server knows. A task that we await goes on using it.
    progress_token: AtomicU64,
    pauses: AtomicUsize,
    /// A modern agent can be asked only in a result, so its questions wait here for the call to return them.
    questions: Mutex<Vec<Question>>,
}

/// Stops a call's timeout for as long as it lives.
pub struct Pause(Weak<InFlight>);

/// A legacy server's own request. If it is dropped while open, the server is told that no answer will come.
pub struct Question {
    pub link: Link,
    pub message: Message,
    /// Each call that may have caused the question is paused until it is answered.
    pub pauses: Vec<Pause>,
    pub is_open: bool,
}

impl InFlight {
    pub fn new(request: Arc<Request>, makes_task: bool) -> Self {
        Self {
            request: Mutex::new(request),
            makes_task,
            progress_token: AtomicU64::new(0),
            pauses: AtomicUsize::new(0),
            questions: Mutex::default(),
        }
    }

    pub fn request(&self) -> Arc<Request> {
        self.request.lock().clone()
    }

    pub fn replace_request(&self, request: Arc<Request>) {
        *self.request.lock() = request;
    }

    pub fn progress_token(&self) -> u64 {
        self.progress_token.load(Ordering::Relaxed)
    }

    pub fn set_progress_token(&self, token: u64) {
        self.progress_token.store(token, Ordering::Relaxed);
    }

    /// Passes progress on under the agent's own token, if it gave one.
    pub fn report_progress(&self, progress: &Message) {
        let request = self.request();
        if let Some(token) = request.message.get(Field::MetaProgressToken) {
            request.mailbox.send_if_room(progress.edit().set(Field::ProgressToken, token).finish());
        }
    }

    pub fn is_paused(&self) -> bool {
        self.pauses.load(Ordering::Relaxed) > 0
    }

    /// The call is woken, so that it tells the supervisor of the pause.
    pub fn pause(self: &Arc<Self>) -> Pause {
        self.pauses.fetch_add(1, Ordering::Relaxed);
        self.request().mailbox.wake();
        Pause(Arc::downgrade(self))
    }

    /// The question's pause has already woken the call.
    pub fn hold_question(&self, question: Question) {
        self.questions.lock().push(question);
    }

    pub fn held_questions(&self) -> usize {
        self.questions.lock().len()
    }

    pub fn take_questions(&self) -> Vec<Question> {
        std::mem::take(&mut self.questions.lock())
    }
}

impl Pause {
    /// Tells whether the paused call is this one, or has already ended.
    pub fn ends_with(&self, call: &Arc<InFlight>) -> bool {
        self.0.upgrade().is_none_or(|own| Arc::ptr_eq(&own, call))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        if let Some(call) = self.0.upgrade() {
            call.pauses.fetch_sub(1, Ordering::Relaxed);
            call.request().mailbox.wake();
        }
    }
}

impl Question {
    pub fn new(link: Link, message: Message) -> Self {
        Self { link, message, pauses: Vec::new(), is_open: true }
    }

    pub fn id(&self) -> &[u8] {
        self.message.id().unwrap_or_default()
    }

    pub fn params(&self) -> &[u8] {
        self.message.get(Field::Params).unwrap_or_default()
    }

    pub fn answer(mut self, result: Vec<u8>) {
        self.reply(Field::Result, result);
    }

    pub fn refuse(mut self, code: i64, why: &str) {
        log::debug!("a server's {} is refused: {why}", self.message.method());
        self.reply(Field::Error, translate::error(code, why, None));
    }

    fn reply(&mut self, member: Field, value: Vec<u8>) {
        self.is_open = false;
        self.link.send(translate::reply(self.id(), member, value));
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        if self.is_open {
            self.reply(Field::Error, translate::error(code::INTERNAL_ERROR, "The agent did not answer.", None));
        }
    }
}
