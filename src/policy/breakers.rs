//! Decides which of an instance's breakers a call counts against, and records their changes.

use std::collections::{BTreeMap, VecDeque};

use super::Context;
use super::breaker::{Breaker, BreakerAdmission, Change, FailedCall, OpenReason};
use super::calls::TrackedCall;
use super::instance::Instance;
use super::lifecycle::PendingStop;
use crate::config::BreakerPer;
use crate::model::{Cause, Moment, Refusal, Text, ToolName};
use crate::snapshot::{BreakerState, Event, EventKind};

/// Agents choose tools' names, so their breakers must be bounded. Past this, a new tool uses its server's breaker.
const MAX_TOOL_BREAKERS: usize = 256;
const TIMELINE_LENGTH: usize = 16;

#[derive(Debug, Default)]
pub struct Breakers {
    pub server: Breaker,
    pub tools: BTreeMap<ToolName, Breaker>,
    /// These are the latest changes of the server's breaker, oldest first.
    pub timeline: VecDeque<(Moment, BreakerState)>,
}

/// A call's admissions by its server's breaker and by its tool's.
#[derive(Clone, Copy, Debug, Default)]
pub struct BreakerAdmissions {
    server: Option<BreakerAdmission>,
    tool: Option<BreakerAdmission>,
}

impl BreakerAdmissions {
    pub fn trial(self) -> bool {
        [self.server, self.tool].into_iter().flatten().any(|admission| admission.trial)
    }
}

/// What a call's end says about its server.
pub enum Evidence<'a> {
    Nothing,
    Success,
    /// The call timed out or returned a counted error, which may be the fault of one tool.
    AgainstTool(FailedCall<'a>),
    AgainstServer(FailedCall<'a>),
}

/// Gives the start of an event's message when the event is about one tool.
pub fn tool_prefix(tool: Option<&ToolName>) -> String {
    tool.map(|tool| format!("tool {tool}: ")).unwrap_or_default()
}

impl Breakers {
    pub fn cooldown_ends(&self) -> Option<Moment> {
        self.tools.values().chain([&self.server]).filter_map(Breaker::cooldown_ends).min()
    }

    pub fn state_of(&self, tool: Option<&ToolName>) -> BreakerState {
        tool.map_or(Some(&self.server), |tool| self.tools.get(tool)).map_or(BreakerState::Closed, Breaker::state)
    }

    pub fn would_count(&self, admissions: BreakerAdmissions) -> bool {
        admissions.server.is_some_and(|admission| self.server.is_current(admission))
    }

    pub fn add_to_timeline(&mut self, now: Moment, state: BreakerState) {
        if self.timeline.len() == TIMELINE_LENGTH {
            self.timeline.pop_front();
        }
        self.timeline.push_back((now, state));
    }
}

impl Instance {
    /// Takes a call through the breakers, and renews any admission that has gone stale while it waited.
    pub fn check_breakers(&mut self, cx: &Context, call: &mut TrackedCall) -> Result<(), Refusal> {
        let rules = self.settings.breaker;
        call.admissions.server = self.breakers.server.admit(call.admissions.server, &rules);
        if call.admissions.server.is_none() {
            return Err(self.refuse_open(cx, None));
        }
        if rules.per != BreakerPer::Tool {
            return Ok(());
        }
        let Some(tool) = &call.request.tool else { return Ok(()) };
        let Some(breaker) = self.tool_breaker(cx.now, tool) else { return Ok(()) };
        call.admissions.tool = breaker.admit(call.admissions.tool, &rules);
        if call.admissions.tool.is_none() {
            return Err(self.refuse_open(cx, Some(tool)));
        }
        Ok(())
    }

    /// Takes a canary through the first breaker that is half-open. Those that are closed never hear of it.
    pub fn check_trial(&mut self, cx: &Context, call: &mut TrackedCall) -> Result<(), Refusal> {
        let (breaker, admission, tool) = match call.request.tool.as_ref() {
            _ if self.breakers.server.state() != BreakerState::Closed => {
                (Some(&mut self.breakers.server), &mut call.admissions.server, None)
            }
            Some(tool) => (self.breakers.tools.get_mut(tool), &mut call.admissions.tool, Some(tool)),
            None => return Ok(()),
        };
        let Some(breaker) = breaker.filter(|breaker| breaker.state() != BreakerState::Closed) else { return Ok(()) };
        *admission = breaker.admit(None, &self.settings.breaker);
        if admission.is_some() { Ok(()) } else { Err(self.refuse_open(cx, tool)) }
    }

    /// Finds or makes a tool's breaker. Returns `None` if there are too many and none can be dropped.
    fn tool_breaker(&mut self, now: Moment, tool: &ToolName) -> Option<&mut Breaker> {
        let tools = &mut self.breakers.tools;
        let rules = &self.settings.breaker;
        if tools.len() >= MAX_TOOL_BREAKERS && !tools.contains_key(tool) {
            let calls = || self.work.running.values().chain(self.work.waiting.iter());
            let in_use = |name: &ToolName| calls().any(|call| call.request.tool.as_ref() == Some(name));
            tools.retain(|name, breaker| {
                breaker.state() != BreakerState::Closed || breaker.counts(now, rules).failures > 0 || in_use(name)
            });
            if tools.len() >= MAX_TOOL_BREAKERS {
                return None;
            }
        }
        Some(tools.entry(tool.clone()).or_default())
    }

    /// Must be called once for each call that ends, even with `Evidence::Nothing`, or it would keep its place as a
    /// trial and under its agent's limit.
    pub fn record_evidence(&mut self, cx: &mut Context, call: &TrackedCall, evidence: Evidence) {
        if call.has_agents_place {
            cx.agents.free_place(&call.request.agent);
        }
        let tool = call.request.tool.as_ref().zip(call.admissions.tool);
        let (for_tool, for_server) = match evidence {
            Evidence::Success => (Evidence::Success, Evidence::Success),
            Evidence::AgainstTool(_) if tool.is_some() => (evidence, Evidence::Nothing),
            _ => (Evidence::Nothing, evidence),
        };
        if let Some((name, admission)) = tool {
            self.apply_evidence(cx, Some(name), admission, for_tool);
        }
        if let Some(admission) = call.admissions.server {
            self.apply_evidence(cx, None, admission, for_server);
        }
    }

    fn apply_evidence(
        &mut self,
        cx: &mut Context,
        tool: Option<&ToolName>,
        admission: BreakerAdmission,
        evidence: Evidence,
    ) {
        let rules = &self.settings.breaker;
        let breaker = match tool {
            Some(name) => self.breakers.tools.get_mut(name),
            None => Some(&mut self.breakers.server),
        };
        let Some(breaker) = breaker else { return };
        let change = match evidence {
            Evidence::Nothing => return breaker.release(admission),
            Evidence::Success => breaker.succeed(cx.now, admission, rules),
            Evidence::AgainstTool(failure) | Evidence::AgainstServer(failure) => {
                breaker.fail(cx.now, admission, &failure, rules)
            }
        };
        let hung = breaker.take_hung();
        self.record_change(cx, tool, change, None);
        if hung && self.owned() {
            self.request_stop(PendingStop::Hung);
        }
    }

    pub fn open_breaker(&mut self, cx: &mut Context, open_reason: OpenReason, cause: &Cause) {
        let change = self.breakers.server.open(cx.now, open_reason, cause, &self.settings.breaker);
        self.record_change(cx, None, change, None);
    }

    pub fn note_reached(&mut self, cx: &mut Context) {
        let change = self.breakers.server.reached(cx.now);
        self.record_change(cx, None, change, None);
    }

    pub fn end_cooldowns(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.change_breakers(cx, None, |_, breaker| {
            breaker.cooldown_ends().filter(|&until| until <= now)?;
            breaker.end_cooldown(now, "the cooldown is over")
        });
    }

    /// Applies a change to each tool's breaker, and to the instance's own, whose name is given as `None`.
    pub fn change_breakers(
        &mut self,
        cx: &mut Context,
        by: Option<&Text>,
        mut change: impl FnMut(Option<&ToolName>, &mut Breaker) -> Change,
    ) {
        let mut changes = vec![(None, change(None, &mut self.breakers.server))];
        let tools = self.breakers.tools.iter_mut();
        changes.extend(tools.map(|(name, breaker)| (Some(name.clone()), change(Some(name), breaker))));
        for (tool, change) in changes {
            self.record_change(cx, tool.as_ref(), change, by);
        }
    }

    fn record_change(&mut self, cx: &mut Context, tool: Option<&ToolName>, change: Change, by: Option<&Text>) {
        let Some((state, sentence)) = change else { return };
        let kind = match state {
            BreakerState::Closed => EventKind::BreakerClosed,
            BreakerState::HalfOpen => EventKind::BreakerHalfOpen,
            BreakerState::Open => EventKind::BreakerOpened,
            BreakerState::Held | BreakerState::Unknown => return,
        };
        if tool.is_none() {
            self.breakers.add_to_timeline(cx.now, state);
        }
        let message = sentence.reworded(|sentence| tool_prefix(tool) + sentence);
        cx.record(Event { tool: tool.cloned(), ..Event::about(&self.key, kind, message).by(by.cloned()) });
    }
}
