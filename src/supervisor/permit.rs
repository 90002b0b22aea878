//! A caller's side of the supervisor: it asks for a permit, and reports what became of its call.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Handle;
use super::connection::trouble;
use super::state::State;
use crate::config::Place;
use crate::policy::{Admission, CallKind, Decision, Demand, Outcome, Purpose, Room, Settlement, Ticket};
use crate::snapshot::{Ending, Event, EventKind, InstanceKey, Moment, Reason, Refusal, Text, Traffic};
use crate::stats::Sample;
use crate::upstream::{Link, LinkError};
use crate::wire::era::code::INTERNAL_ERROR;

#[derive(Clone, Debug)]
pub struct Call {
    pub instance: InstanceKey,
    pub place: Place,
    pub agent: Text,
    pub method: Text,
    pub tool: Option<Text>,
    pub kind: CallKind,
}

/// What a server's answer was, by its structure.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Ok,
    ToolError,
    Error(i64),
}

/// Holds a ticket, and gives it back on drop.
pub(super) struct Claim {
    handle: Handle,
    ticket: Ticket,
    settled: bool,
}

/// The right to send one call. Dropping it is a cancellation.
pub struct Permit {
    claim: Claim,
    link: Link,
    call: Call,
    began: Moment,
    has_waited: bool,
}

/// Keeps an instance from being idle, for a task or a question that outlives its call.
pub struct Lease {
    _claim: Option<Claim>,
}

/// Counts one of an agent's connections for as long as it lives.
pub struct AgentGuard {
    handle: Handle,
    name: Text,
}

impl Call {
    fn demand(&self) -> Demand {
        let (agent, method, tool) = (self.agent.clone(), self.method.clone(), self.tool.clone());
        Demand { purpose: Purpose::Call(self.kind), agent, method, tool, connected: self.place.connected }
    }

    fn count(&self, state: &mut State, now: Moment, ending: Ending, duration: Duration) {
        let sample =
            Sample { instance: &self.instance, tool: self.tool.as_ref(), agent: &self.agent, ending, duration };
        if state.stats.record(now, &sample) {
            let message = format!("its last {} calls all ended in errors", Traffic::AT_RISK_ERRORS);
            state.record(Event::about(&self.instance, EventKind::AtRisk, message));
        }
    }
}

fn unlabelled(purpose: Purpose, method: &str, connected: bool) -> Demand {
    Demand { purpose, agent: Text::default(), method: method.into(), tool: None, connected }
}

fn vanished(key: &InstanceKey) -> Refusal {
    let sentence = format!("The MCP server {} stopped just as the call began. Try again.", key.server);
    Refusal::new(Reason::Unavailable, key.server.clone(), sentence)
}

impl Handle {
    /// Waits for a start, a place among the calls in flight, or room in the fleet, as need be.
    pub async fn admit(&self, call: Call) -> Result<Permit, Refusal> {
        match self.enter(&call.instance, &call.place, call.demand()).await {
            Ok((claim, link, at_once)) => {
                let began = at_once.unwrap_or_else(crate::clock::now);
                Ok(Permit { claim, link, call, began, has_waited: at_once.is_none() })
            }
            Err(refusal) => {
                self.with(|state, now| call.count(state, now, Ending::Refused(refusal.reason), Duration::ZERO));
                Err(refusal)
            }
        }
    }

    /// For a handshake or a list that has never been seen. It is no trial, and counts for nothing.
    pub async fn ensure_running(&self, key: &InstanceKey, place: &Place, room: Room) -> Result<Link, Refusal> {
        Ok(self.enter(key, place, unlabelled(Purpose::Link(room), "", place.connected)).await?.1)
    }

    pub(super) async fn force_start(&self, key: &InstanceKey, place: &Place) -> Result<Link, Refusal> {
        Ok(self.enter(key, place, unlabelled(Purpose::ForcedStart, "", false)).await?.1)
    }

    /// The moment is that of an admission which needed no wait.
    async fn enter(
        &self,
        key: &InstanceKey,
        place: &Place,
        demand: Demand,
    ) -> Result<(Claim, Link, Option<Moment>), Refusal> {
        let (ticket, admitted) = self.with(|state, now| match state.policy.admit(now, key, demand) {
            Admission::Admitted(ticket) => Ok((ticket, Some((state.link(ticket.instance), now)))),
            Admission::Waiting(ticket) => {
                state.runners.entry(ticket.instance).or_default().place.get_or_insert_with(|| place.clone());
                Ok((ticket, None))
            }
            Admission::Refused(refusal) => Err(refusal),
        })?;
        let claim = self.claim(ticket);
        let (link, at_once) = match admitted {
            Some((link, now)) => (link, Some(now)),
            None => match claim.decision().await {
                (Decision::Refuse(refusal), _) => return Err(refusal.with_fate(false)),
                (_, link) => (link, None),
            },
        };
        Ok((claim, link.ok_or_else(|| vanished(key))?, at_once))
    }

    pub(super) fn claim(&self, ticket: Ticket) -> Claim {
        Claim { handle: self.clone(), ticket, settled: false }
    }

    /// Its link, if it is ready. This is not use, and starts nothing.
    pub fn link(&self, key: &InstanceKey) -> Option<Link> {
        let state = self.0.state.lock();
        state.link(state.policy.id(key).filter(|&id| state.policy.is_ready(id))?)
    }

    /// For a lease that came through an upgrade.
    pub fn lease(&self, key: &InstanceKey, length: Duration) -> Lease {
        self.lease_for(key, unlabelled(Purpose::Call(CallKind::FollowUp), "task", false), length)
    }

    fn lease_for(&self, key: &InstanceKey, demand: Demand, length: Duration) -> Lease {
        let ticket = self.with(|state, now| state.policy.lease(now, state.policy.id(key)?, demand, length));
        Lease { _claim: ticket.map(|ticket| self.claim(ticket)) }
    }

    pub fn agent(&self, name: Text) -> AgentGuard {
        self.with(|state, now| state.stats.agent_connected(&name, now));
        AgentGuard { handle: self.clone(), name }
    }

    /// Stops the instances that are private to an agent.
    pub fn agent_left(&self, scope: &Text) {
        self.with(|state, now| state.policy.agent_left(now, scope));
    }
}

impl Claim {
    fn poll_decision(&self, cx: &Context) -> Poll<(Decision, Option<Link>)> {
        self.handle.0.state.lock().poll_decision(self.ticket, cx)
    }

    pub(super) async fn decision(&self) -> (Decision, Option<Link>) {
        poll_fn(|cx| self.poll_decision(cx)).await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.settled {
            self.handle.with(|state, now| {
                state.close_mailbox(self.ticket);
                state.policy.settle(now, self.ticket, Outcome::Cancelled);
            });
        }
    }
}

impl Permit {
    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn has_waited(&self) -> bool {
        self.has_waited
    }

    /// Ready when the supervisor has ended the call: by a timeout, a death or an operator.
    pub fn poll_interrupted(&mut self, cx: &mut Context) -> Poll<Refusal> {
        let Poll::Ready((Decision::Refuse(refusal), _)) = self.claim.poll_decision(cx) else { return Poll::Pending };
        self.finish(Outcome::Cancelled, Ending::Failed(refusal.reason));
        Poll::Ready(refusal)
    }

    /// Restarts the timeout.
    pub fn progress(&self) {
        self.claim.handle.with(|state, now| state.policy.progress(now, self.claim.ticket));
    }

    /// The timeout is paused while the agent has a question to answer.
    pub fn asking(&self, asking: bool) {
        self.claim.handle.with(|state, now| state.policy.asking(now, self.claim.ticket, asking));
    }

    pub fn lease(&self, length: Duration) -> Lease {
        self.claim.handle.lease_for(&self.call.instance, self.call.demand(), length)
    }

    pub fn answered(mut self, verdict: Verdict) {
        let (outcome, ending) = match verdict {
            Verdict::Ok => (Outcome::Answered, Ending::Ok),
            Verdict::ToolError | Verdict::Error(INTERNAL_ERROR) => (Outcome::AnsweredWithError, Ending::ServerError),
            Verdict::Error(_) => (Outcome::Answered, Ending::ServerError),
        };
        self.finish(outcome, ending);
    }

    /// If the server's process is dying, this waits a moment for its exit status and its last words.
    pub async fn failed(mut self, error: LinkError) -> Refusal {
        let (ticket, delivered) = (self.claim.ticket, error.delivered);
        let outcome = Outcome::Failed(trouble(error));
        let refusal = match self.claim.handle.with(|state, now| state.policy.settle(now, ticket, outcome)) {
            Settlement::Refused(refusal) => refusal,
            // The policy has ended the call by itself, or is about to.
            Settlement::Deferred | Settlement::Done if !self.claim.settled => {
                return poll_fn(|cx| self.poll_interrupted(cx)).await.with_fate(delivered);
            }
            _ => Refusal { delivered, ..vanished(&self.call.instance) },
        };
        self.finish(Outcome::Cancelled, Ending::Failed(refusal.reason));
        refusal
    }

    fn finish(&mut self, outcome: Outcome, ending: Ending) {
        if !std::mem::replace(&mut self.claim.settled, true) {
            self.claim.handle.with(|state, now| {
                state.close_mailbox(self.claim.ticket);
                self.call.count(state, now, ending, now - self.began);
                state.policy.settle(now, self.claim.ticket, outcome);
            });
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.finish(Outcome::Cancelled, Ending::Failed(Reason::Cancelled));
    }
}

impl Drop for AgentGuard {
    fn drop(&mut self) {
        self.handle.with(|state, _| state.stats.agent_disconnected(&self.name));
    }
}
