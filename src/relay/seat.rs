//! A call's place at its instance, where what a server says without naming a call can find it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::instance::{Instance, Users};
use super::intake::Request;
use super::questions::Question;
use super::route::Route;
use crate::wire::{Field, Message};

pub struct Seat {
    request: Mutex<Arc<Request>>,
    pub makes_task: bool,
    /// Its progress token, which a task that we run to its end goes on using.
    pub token: AtomicU64,
    pauses: AtomicUsize,
    /// For a modern agent, which can be asked only in a result.
    questions: Mutex<Vec<Question>>,
}

/// Leaves its instance's calls when dropped.
pub struct Seated {
    pub seat: Arc<Seat>,
    pub instance: Arc<Instance>,
    /// The id of the request that the server has not answered.
    pub owed: Option<u64>,
}

/// Stops a call's timeout for as long as it lives.
pub struct Pause(Weak<Seat>);

impl Seat {
    pub fn request(&self) -> Arc<Request> {
        self.request.lock().clone()
    }

    pub fn replace_request(&self, request: Arc<Request>) {
        *self.request.lock() = request;
    }

    pub fn report_progress(&self, progress: &Message) {
        let request = self.request();
        if let Some(token) = request.message.get(Field::MetaProgressToken) {
            request.mailbox.offer(progress.edit().set(Field::ProgressToken, token).finish());
        }
    }

    pub fn is_paused(&self) -> bool {
        self.pauses.load(Ordering::Relaxed) > 0
    }

    pub fn pause(self: &Arc<Self>) -> Pause {
        self.pauses.fetch_add(1, Ordering::Relaxed);
        self.request().mailbox.wake();
        Pause(Arc::downgrade(self))
    }

    /// The question's pause wakes the call.
    pub fn hold(&self, question: Question) {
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
    /// Whether its call is this one, or has ended.
    pub fn ends_with(&self, seat: &Arc<Seat>) -> bool {
        self.0.upgrade().is_none_or(|own| Arc::ptr_eq(&own, seat))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        if let Some(seat) = self.0.upgrade() {
            seat.pauses.fetch_sub(1, Ordering::Relaxed);
            seat.request().mailbox.wake();
        }
    }
}

impl Seated {
    pub fn take(request: &Arc<Request>, route: &Route, instance: Arc<Instance>) -> Self {
        let makes_task = request.message.get(Field::Task).is_some() || route.item.iter().any(|tool| tool.needs_task);
        let (token, pauses, questions) = Default::default();
        let seat = Arc::new(Seat { request: Mutex::new(request.clone()), makes_task, token, pauses, questions });
        let mut state = instance.state.lock();
        state.seats.push(seat.clone());
        match &state.users {
            Users::Nobody => state.users = Users::One(request.caller.clone()),
            Users::One(caller) if *caller != request.caller => state.users = Users::Several,
            _ => {}
        }
        drop(state);
        Self { seat, instance, owed: None }
    }

    pub fn leave(&self) {
        self.instance.state.lock().seats.retain(|seat| !Arc::ptr_eq(seat, &self.seat));
    }
}

impl Drop for Seated {
    fn drop(&mut self) {
        self.leave();
        if let Some(id) = self.owed {
            self.instance.add_ghost(id, self.seat.request().caller.clone());
        }
        if self.seat.is_paused() {
            self.seat.request().hub().questions.call_ended(&self.seat);
        }
    }
}
