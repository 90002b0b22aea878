//! All that lives behind the supervisor's one lock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use foldhash::HashMap;

use super::journal::Journal;
use super::log::Log;
use super::runner::Runner;
use crate::policy::{Action, Decision, InstanceId, Policy, Ticket};
use crate::snapshot::{Event, Moment, Text};
use crate::stats::Stats;
use crate::upstream::Link;

pub struct State {
    pub policy: Policy,
    pub stats: Stats,
    pub journal: Journal,
    pub runners: HashMap<InstanceId, Runner>,
    /// For each scoped server, the log of the last instance that was forgotten.
    pub last_logs: HashMap<Text, Arc<Log>>,
    /// Actions that need I/O, for the driver.
    pub chores: VecDeque<Action>,
    /// When the driver will wake by itself.
    pub alarm: Option<Moment>,
    pub unpublished: bool,
    /// By ticket number. An entry lasts until its ticket's holder lets go.
    mailboxes: HashMap<u64, Mailbox>,
}

enum Mailbox {
    Awaited(Waker),
    /// With the link as it was at that moment, which an eviction may end before the waiter runs.
    Decided(Decision, Option<Link>),
}

impl State {
    pub fn new(journal: Journal) -> Self {
        Self {
            policy: Policy::new(fastrand::u64(..)),
            stats: Stats::default(),
            journal,
            runners: HashMap::default(),
            last_logs: HashMap::default(),
            chores: VecDeque::new(),
            alarm: None,
            unpublished: false,
            mailboxes: HashMap::default(),
        }
    }

    /// Does at once what needs no I/O. True if the driver must wake.
    pub fn take_up_actions(&mut self) -> bool {
        while let Some(action) = self.policy.next_action() {
            match action {
                Action::Decide(ticket, decision) => self.deliver(ticket, decision),
                Action::Record(event) => self.record(event),
                Action::HoldsChanged => self.journal.store_holds(self.policy.holds()),
                Action::Forget(_, ref key) => {
                    self.stats.forget(key);
                    self.chores.push_back(action);
                }
                Action::Order(..) => self.chores.push_back(action),
            }
        }
        let sooner = self.policy.next_deadline().is_some_and(|next| self.alarm.is_none_or(|alarm| next < alarm));
        sooner || !self.chores.is_empty()
    }

    pub fn record(&mut self, event: Event) {
        self.stats.note(&event);
        self.journal.record(event);
    }

    fn deliver(&mut self, ticket: Ticket, decision: Decision) {
        let decided = Mailbox::Decided(decision, self.link(ticket.instance));
        if let Some(Mailbox::Awaited(waker)) = self.mailboxes.insert(ticket.number, decided) {
            waker.wake();
        }
    }

    pub fn poll_decision(&mut self, ticket: Ticket, cx: &Context) -> Poll<(Decision, Option<Link>)> {
        match self.mailboxes.insert(ticket.number, Mailbox::Awaited(cx.waker().clone())) {
            Some(Mailbox::Decided(decision, link)) => Poll::Ready((decision, link)),
            _ => Poll::Pending,
        }
    }

    pub fn close_mailbox(&mut self, ticket: Ticket) {
        self.mailboxes.remove(&ticket.number);
    }

    pub fn link(&self, id: InstanceId) -> Option<Link> {
        self.runners.get(&id)?.link.clone()
    }
}
