//! A caller's side of the supervisor: it asks for a permit, and reports what became of its call.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use super::connection::instance_error;
use super::{CallStart, Fingerprint, Handle};
use crate::config::Place;
use crate::model::{
    AgentName, CallEnd, CallRecord, ErrorText, ErrorTextMode, InstanceKey, InstanceName, Moment, Outcome, Reason,
    Refusal, ToolName,
};
use crate::policy::{Admission, AdmissionRequest, CallId, CallKind, Completion, Decision, Purpose, Room, Settlement};
use crate::upstream::{Link, LinkError};
use crate::wire::era::code::INTERNAL_ERROR;

/// All that the supervisor is told of a call that wants to be admitted.
#[derive(Clone, Debug)]
pub struct CallSpec {
    pub instance: InstanceKey,
    pub place: Place,
    pub start: CallStart,
    pub kind: CallKind,
}

/// Owns a call that the policy knows of, and cancels it there on drop unless it was settled.
pub(super) struct CallGuard {
    handle: Handle,
    id: CallId,
    settled: bool,
}

/// The right to send one call. Dropping it is a cancellation.
pub struct Permit {
    guard: CallGuard,
    link: Link,
    call: CallSpec,
    began: Moment,
    has_waited: bool,
    has_paused: bool,
    is_sent: bool,
    is_recorded: bool,
    fingerprint: Option<Fingerprint>,
}

/// Keeps an instance from being idle, for a task or a question that outlives its call.
pub struct Lease {
    _guard: Option<CallGuard>,
}

/// Counts one of an agent's connections for as long as it lives.
pub struct AgentGuard {
    handle: Handle,
    name: AgentName,
}

impl CallSpec {
    fn demand(&self) -> AdmissionRequest {
        let CallStart { agent, method, tool, .. } = self.start.clone();
        AdmissionRequest { purpose: Purpose::Call(self.kind), agent, method, tool, connected: self.place.connected }
    }
}

impl std::fmt::Display for CallSpec {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let what = self.start.tool.as_ref().map_or_else(|| self.start.method.clone(), ToolName::shown);
        write!(formatter, "{what} from {} to {}", self.start.agent, self.instance)
    }
}

fn without_agent(purpose: Purpose, method: &str, connected: bool) -> AdmissionRequest {
    AdmissionRequest { purpose, agent: AgentName::default(), method: method.into(), tool: None, connected }
}

fn vanished(key: &InstanceKey) -> Refusal {
    let sentence = format!("The MCP server {} stopped just as the call began. Try again.", key.server);
    Refusal::new(Reason::Unavailable, key.server.clone(), sentence)
}

impl Handle {
    /// Waits for a start, a place among the calls in flight, or room in the fleet, as need be.
    /// The caller records a refusal, since it also knows of those that come before this.
    pub async fn admit(&self, call: CallSpec) -> Result<Permit, Refusal> {
        let entered = self.enter(&call.instance, &call.place, call.demand()).await;
        let (guard, link, at_once) = entered
            .inspect_err(|refusal| log::debug!("{call} is refused as {}: {}", refusal.reason, refusal.sentence))?;
        log::debug!("call {}: {call} is admitted", guard.id.number);
        Ok(Permit {
            guard,
            link,
            began: at_once.unwrap_or_else(crate::sys::clock::now),
            has_waited: at_once.is_none(),
            has_paused: call.kind == CallKind::Blocking,
            is_sent: false,
            is_recorded: false,
            fingerprint: None,
            call,
        })
    }

    /// Starts a server if that evicts nobody. This is no trial, and is not counted as a call.
    pub async fn ensure_running(&self, key: &InstanceKey, place: &Place) -> Result<Link, Refusal> {
        Ok(self.enter(key, place, without_agent(Purpose::Link(Room::Free), "", place.connected)).await?.1)
    }

    /// Starts a server whose handshake or list has never been seen, and makes room for it in this agent's turn.
    pub async fn start_for(&self, agent: &AgentName, key: &InstanceKey, place: &Place) -> Result<Link, Refusal> {
        let demand = without_agent(Purpose::Link(Room::Any), "", place.connected);
        Ok(self.enter(key, place, AdmissionRequest { agent: agent.clone(), ..demand }).await?.1)
    }

    pub(super) async fn force_start(&self, key: &InstanceKey, place: &Place) -> Result<Link, Refusal> {
        Ok(self.enter(key, place, without_agent(Purpose::ForcedStart, "", false)).await?.1)
    }

    /// Also gives the moment of admission, if there was no wait.
    async fn enter(
        &self,
        key: &InstanceKey,
        place: &Place,
        demand: AdmissionRequest,
    ) -> Result<(CallGuard, Link, Option<Moment>), Refusal> {
        let (id, admitted) = self.with(|state, now| match state.policy.admit(now, key, demand) {
            Admission::Admitted(id) => Ok((id, Some((state.link(id.instance), now)))),
            Admission::Waiting(id) => {
                log::debug!("call {}: it waits for {key}", id.number);
                state.resources.entry(id.instance).or_default().place.get_or_insert_with(|| place.clone());
                Ok((id, None))
            }
            Admission::Refused(refusal) => Err(refusal),
        })?;
        let guard = self.guard(id);
        let (link, at_once) = match admitted {
            Some((link, now)) => (link, Some(now)),
            None => match guard.decision().await {
                (Decision::Refuse(refusal), _) => return Err(refusal.with_fate(false)),
                (_, link) => (link, None),
            },
        };
        Ok((guard, link.ok_or_else(|| vanished(key))?, at_once))
    }

    pub(super) fn error_text_mode(&self, key: &InstanceKey) -> ErrorTextMode {
        self.config().servers.get(key.server.as_str()).map(|server| server.error_text).unwrap_or_default()
    }

    pub(super) fn guard(&self, id: CallId) -> CallGuard {
        CallGuard { handle: self.clone(), id, settled: false }
    }

    /// Gives an instance's link if it is ready. This starts nothing, and does not keep the instance from being idle.
    pub fn link(&self, key: &InstanceKey) -> Option<Link> {
        let state = self.0.state.lock();
        state.link(state.policy.id(key).filter(|&id| state.policy.is_ready(id))?)
    }

    /// Takes again a lease that came through an upgrade.
    pub fn lease(&self, key: &InstanceKey, length: Duration) -> Lease {
        self.lease_for(key, without_agent(Purpose::Call(CallKind::FollowUp), "task", false), length)
    }

    fn lease_for(&self, key: &InstanceKey, demand: AdmissionRequest, length: Duration) -> Lease {
        let id = self.with(|state, now| state.policy.lease(now, state.policy.id(key)?, demand, length));
        Lease { _guard: id.map(|id| self.guard(id)) }
    }

    pub fn agent(&self, name: AgentName) -> AgentGuard {
        self.with(|state, now| state.stats.agent_connected(&name, now));
        AgentGuard { handle: self.clone(), name }
    }

    /// Stops the instances that are private to an agent.
    pub fn agent_left(&self, scope: &InstanceName) {
        self.with(|state, now| state.policy.agent_left(now, scope));
    }
}

impl CallGuard {
    fn poll_decision(&self, cx: &Context) -> Poll<(Decision, Option<Link>)> {
        self.handle.0.state.lock().poll_decision(self.id, cx)
    }

    pub(super) async fn decision(&self) -> (Decision, Option<Link>) {
        poll_fn(|cx| self.poll_decision(cx)).await
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        if !self.settled {
            self.handle.with(|state, now| {
                state.close_mailbox(self.id);
                state.policy.settle(now, self.id, Completion::Cancelled);
            });
        }
    }
}

impl Permit {
    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn admitted_at(&self) -> Moment {
        self.began
    }

    pub fn has_waited(&self) -> bool {
        self.has_waited
    }

    /// Makes this the permit of an agent's call, which leaves a record however it ends.
    pub fn recorded(mut self) -> Self {
        self.is_recorded = true;
        self
    }

    /// Notes that the request has been given to the link.
    pub fn sent(&mut self) {
        self.is_sent = true;
    }

    /// Says which call this was, before it is settled with its server's own error.
    pub fn identify(&mut self, fingerprint: Fingerprint) {
        self.fingerprint = Some(fingerprint);
    }

    pub fn is_sent(&self) -> bool {
        self.is_sent
    }

    /// This is ready when the supervisor has ended the call: by a timeout, a death or an operator.
    pub fn poll_interrupted(&mut self, cx: &mut Context) -> Poll<Refusal> {
        self.poll_refusal(cx).map(|refusal| self.give_up(refusal, None))
    }

    fn poll_refusal(&self, cx: &Context) -> Poll<Refusal> {
        match self.guard.poll_decision(cx) {
            Poll::Ready((Decision::Refuse(refusal), _)) => Poll::Ready(refusal),
            _ => Poll::Pending,
        }
    }

    /// Restarts the timeout.
    pub fn progress(&self) {
        self.guard.handle.with(|state, now| state.policy.progress(now, self.guard.id));
    }

    /// The timeout is paused while the agent has a question to answer.
    pub fn asking(&mut self, asking: bool) {
        self.has_paused |= asking;
        self.guard.handle.with(|state, now| state.policy.asking(now, self.guard.id, asking));
    }

    pub fn lease(&self, length: Duration) -> Lease {
        self.guard.handle.lease_for(&self.call.instance, self.call.demand(), length)
    }

    /// Ends a call that its server has answered. Gives the id of its record, if this made one.
    pub fn answered(mut self, end: CallEnd) -> Option<u64> {
        let is_own_fault = end.outcome == Outcome::Error && matches!(end.code, None | Some(INTERNAL_ERROR));
        self.finish(if is_own_fault { Completion::AnsweredWithError } else { Completion::Answered }, end)
    }

    /// Ends a call for a reason that says nothing of its server. Gives the id of its record, if this made one.
    pub fn abandon(mut self, end: CallEnd) -> Option<u64> {
        self.finish(Completion::Cancelled, end)
    }

    /// If the server's process is dying, this waits a moment for its exit status and its stderr.
    pub async fn failed(mut self, mut error: LinkError) -> Refusal {
        let id = self.guard.id;
        // The policy stores an error's detail and tells it to other agents, so it must not have the server's words.
        let words = error.take_words();
        let delivered = error.delivered;
        let completion = Completion::Failed(instance_error(error));
        let refusal = match self.guard.handle.with(|state, now| state.policy.settle(now, id, completion)) {
            Settlement::Refused(refusal) => refusal,
            // The policy has ended the call by itself, or is about to.
            Settlement::Deferred | Settlement::Done if !self.guard.settled => {
                poll_fn(|cx| self.poll_refusal(cx)).await.with_fate(delivered)
            }
            _ => Refusal { delivered, ..vanished(&self.call.instance) },
        };
        let mode = self.guard.handle.error_text_mode(&self.call.instance);
        let refusal = self.give_up(refusal, ErrorText::read(mode, || words.as_ref()));
        match words {
            Some(words) => {
                Refusal { sentence: format!("{} The server said: {words}", refusal.sentence).into(), ..refusal }
            }
            None => refusal,
        }
    }

    fn give_up(&mut self, refusal: Refusal, error: Option<ErrorText>) -> Refusal {
        let end = CallEnd { error, ..CallEnd::incomplete(&refusal, true) };
        Refusal { call: self.finish(Completion::Cancelled, end), ..refusal }
    }

    /// Only the first end counts.
    fn finish(&mut self, completion: Completion, end: CallEnd) -> Option<u64> {
        if std::mem::replace(&mut self.guard.settled, true) {
            return None;
        }
        log::debug!("call {}: its outcome is {}", self.guard.id.number, end.outcome);
        self.guard.handle.with(|state, now| {
            state.close_mailbox(self.guard.id);
            if end.outcome == Outcome::Ok {
                state.diagnoses.note_success(&self.call.instance);
            }
            let id = self.is_recorded.then(|| state.call_ids.take());
            if let Some(id) = id {
                let record = self.record(id, now, end);
                state.policy.watch_for_loops(&record, self.fingerprint);
                state.finish_call(record);
            }
            let is_agents_fault = id.is_some()
                && completion == Completion::AnsweredWithError
                && state.health.spares_breaker(&self.call.instance, self.call.start.tool.as_ref());
            state.policy.settle(now, self.guard.id, if is_agents_fault { Completion::Answered } else { completion });
            id
        })
    }

    fn record(&self, id: u64, now: Moment, end: CallEnd) -> CallRecord {
        let until_admission = self.call.start.record(id, self.began, Some(self.call.instance.clone()), end);
        CallRecord { ended: now, took: now - self.began, has_paused: self.has_paused, ..until_admission }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.finish(Completion::Cancelled, CallEnd::cancelled(self.is_sent));
    }
}

impl Drop for AgentGuard {
    fn drop(&mut self) {
        self.handle.with(|state, _| state.stats.agent_disconnected(&self.name));
    }
}
