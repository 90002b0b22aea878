//! An instance's own breaker and those of its tools: which of them judges a call, and the record of their changes.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Context;
use super::breaker::{Breaker, Change, Failure, Origin, Pass};
use super::calls::Call;
use super::instance::Instance;
use super::lifecycle::Departure;
use crate::config::BreakerPer;
use crate::model::{Cause, Moment, Refusal, Text, ToolName};
use crate::snapshot::{BreakerState, Event, EventKind};

/// Agents choose tools' names. Past this, a new tool is judged by its server's breaker.
const MAX_TOOL_BREAKERS: usize = 256;
const TIMELINE_LENGTH: usize = 16;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Breakers {
    pub server: Breaker,
    pub tools: BTreeMap<ToolName, Breaker>,
    pub timeline: VecDeque<(Moment, BreakerState)>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Passes {
    server: Option<Pass>,
    tool: Option<Pass>,
}

impl Passes {
    pub fn trial(self) -> bool {
        [self.server, self.tool].into_iter().flatten().any(|pass| pass.trial)
    }
}

/// What a call's end says about its server.
pub enum Evidence<'a> {
    Nothing,
    Success,
    /// A timeout or a counted error, which may be one tool's fault.
    AgainstTool(Failure<'a>),
    AgainstServer(Failure<'a>),
}

/// Begins an event's message when that is about one tool.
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

    pub fn would_count(&self, passes: Passes) -> bool {
        passes.server.is_some_and(|pass| self.server.honours(pass))
    }

    pub fn mark(&mut self, now: Moment, state: BreakerState) {
        if self.timeline.len() == TIMELINE_LENGTH {
            self.timeline.pop_front();
        }
        self.timeline.push_back((now, state));
    }
}

impl Instance {
    /// Gives a call its passes, or renews those that have gone stale while it waited.
    pub fn pass_breakers(&mut self, cx: &Context, call: &mut Call) -> Result<(), Refusal> {
        let rules = self.settings.breaker;
        call.passes.server = self.breakers.server.admit(call.passes.server, &rules);
        if call.passes.server.is_none() {
            return Err(self.refuse_open(cx, None));
        }
        let Some(tool) = call.demand.tool.as_ref().filter(|_| rules.per == BreakerPer::Tool) else { return Ok(()) };
        let Some(breaker) = self.tool_breaker(cx.now, tool) else { return Ok(()) };
        call.passes.tool = breaker.admit(call.passes.tool, &rules);
        if call.passes.tool.is_none() {
            return Err(self.refuse_open(cx, Some(tool)));
        }
        Ok(())
    }

    fn tool_breaker(&mut self, now: Moment, tool: &ToolName) -> Option<&mut Breaker> {
        let (tools, work, rules) = (&mut self.breakers.tools, &self.work, &self.settings.breaker);
        if tools.len() >= MAX_TOOL_BREAKERS && !tools.contains_key(tool) {
            let calls = || work.running.values().chain(&work.waiting);
            let in_use = |name: &ToolName| calls().any(|call| call.demand.tool.as_ref() == Some(name));
            tools.retain(|name, breaker| {
                breaker.state() != BreakerState::Closed || breaker.counts(now, rules).failures > 0 || in_use(name)
            });
            if tools.len() >= MAX_TOOL_BREAKERS {
                return None;
            }
        }
        Some(tools.entry(tool.clone()).or_default())
    }

    pub fn weigh_evidence(&mut self, cx: &mut Context, call: &Call, evidence: Evidence) {
        let tool = call.demand.tool.as_ref().zip(call.passes.tool);
        let (for_tool, for_server) = match evidence {
            Evidence::Success => (Evidence::Success, Evidence::Success),
            Evidence::AgainstTool(_) if tool.is_some() => (evidence, Evidence::Nothing),
            _ => (Evidence::Nothing, evidence),
        };
        if let Some((name, pass)) = tool {
            self.judge(cx, Some(name), pass, for_tool);
        }
        if let Some(pass) = call.passes.server {
            self.judge(cx, None, pass, for_server);
        }
    }

    fn judge(&mut self, cx: &mut Context, tool: Option<&ToolName>, pass: Pass, evidence: Evidence) {
        let rules = &self.settings.breaker;
        let breaker = match tool {
            Some(name) => self.breakers.tools.get_mut(name),
            None => Some(&mut self.breakers.server),
        };
        let Some(breaker) = breaker else { return };
        let change = match evidence {
            Evidence::Nothing => return breaker.release(pass),
            Evidence::Success => breaker.succeed(cx.now, pass, rules),
            Evidence::AgainstTool(failure) | Evidence::AgainstServer(failure) => {
                breaker.fail(cx.now, pass, &failure, rules)
            }
        };
        let hung = breaker.take_hung();
        self.announce(cx, tool, change, None);
        if hung && self.owned() {
            self.depart(Departure::Hung);
        }
    }

    pub fn open_breaker(&mut self, cx: &mut Context, origin: Origin, cause: &Cause) {
        let change = self.breakers.server.open(cx.now, origin, cause, &self.settings.breaker);
        self.announce(cx, None, change, None);
    }

    pub fn note_reached(&mut self, cx: &mut Context) {
        let change = self.breakers.server.reached(cx.now);
        self.announce(cx, None, change, None);
    }

    pub fn end_cooldowns(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.move_breakers(cx, None, |_, breaker| {
            breaker.cooldown_ends().filter(|&until| until <= now)?;
            breaker.end_cooldown(now, "the cooldown is over")
        });
    }

    /// Applies a move to the instance's own breaker, whose name is `None`, and to each tool's.
    pub fn move_breakers(
        &mut self,
        cx: &mut Context,
        by: Option<&Text>,
        mut make_move: impl FnMut(Option<&ToolName>, &mut Breaker) -> Change,
    ) {
        let mut changes = vec![(None, make_move(None, &mut self.breakers.server))];
        let tools = self.breakers.tools.iter_mut();
        changes.extend(tools.map(|(name, breaker)| (Some(name.clone()), make_move(Some(name), breaker))));
        for (tool, change) in changes {
            self.announce(cx, tool.as_ref(), change, by);
        }
    }

    fn announce(&mut self, cx: &mut Context, tool: Option<&ToolName>, change: Change, by: Option<&Text>) {
        let Some((state, sentence)) = change else { return };
        let kind = match state {
            BreakerState::Closed => EventKind::BreakerClosed,
            BreakerState::HalfOpen => EventKind::BreakerHalfOpen,
            BreakerState::Open => EventKind::BreakerOpened,
            BreakerState::Held | BreakerState::Unknown => return,
        };
        if tool.is_none() {
            self.breakers.mark(cx.now, state);
        }
        let message = sentence.reworded(|sentence| tool_prefix(tool) + sentence);
        cx.record(Event { tool: tool.cloned(), ..Event::about(&self.key, kind, message).by(by.cloned()) });
    }
}
