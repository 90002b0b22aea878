//! Finds an agent that keeps making one call which keeps failing, and stops that call if its limits say so.
//!
//! Calls are compared by their fingerprints, which are taken only of calls that fail or may be stopped. Nothing here is
//! stored, shown or carried through an upgrade.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use super::Policy;
use crate::model::{AgentName, CallRecord, ErrorText, Moment, Outcome, Reason, Refusal, ServerName, ToolName};
use crate::snapshot::{AgentSymptom, Symptom, SymptomKind};

/// The same call must get an error so many times in a row.
pub const LOOP_LENGTH: u64 = 20;
pub const STOP_TIME: Duration = Duration::from_secs(60);
/// A loop is no longer shown after this long without a call. Other agents' errors are forgotten as soon.
const RECENT: Duration = Duration::from_secs(600);
/// Past this, the older half is forgotten.
pub const MAX_STREAKS: usize = 4096;
/// Each tool remembers so many agents that it has served, and each agent so many stopped calls to one tool.
const FEW: usize = 8;

/// A keyed hash of a call's method, subject and arguments.
#[derive(Clone, Copy, PartialEq)]
pub struct Fingerprint(pub u64);

/// It is left out of the debug log, where it would tell which calls are the same.
impl std::fmt::Debug for Fingerprint {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("Fingerprint")
    }
}

/// A server's calls that are not to a tool count as one tool with no name.
type ToolKey = (ServerName, Option<ToolName>);

#[derive(Debug, Default)]
pub struct Loops {
    /// This holds only the tools whose latest call by some agent has failed.
    tools: HashMap<ToolKey, FailingTool>,
    /// This counts the streaks that have been made since they were last counted, so it may be too high.
    streaks: usize,
    stops: HashMap<(AgentName, ToolKey), Vec<Stop>>,
}

#[derive(Debug, Default)]
struct FailingTool {
    streaks: HashMap<AgentName, Streak>,
    /// The latest call by each of these agents succeeded, at this time.
    served: Vec<(AgentName, Moment)>,
}

/// One agent's latest calls to a tool, which were all the same and all failed.
#[derive(Clone, Debug)]
struct Streak {
    /// This is `None` for a failure that is not the server's own answer.
    call: Option<Fingerprint>,
    length: u64,
    began: Moment,
    /// It grew long enough to be a loop at this time.
    long_since: Moment,
    latest: Moment,
    error: Option<ErrorText>,
}

#[derive(Debug)]
struct Stop {
    streak: Streak,
    until: Moment,
}

impl FailingTool {
    /// A tool that also fails for every other agent is broken, and retrying it is no loop.
    fn is_loop(&self, now: Moment, agent: &AgentName, streak: &Streak) -> bool {
        let serves_another = || self.served.iter().any(|(_, at)| *at >= streak.began);
        let is_recent = |other: &Streak| other.latest >= streak.began || now - other.latest < RECENT;
        let fails_another = || self.streaks.iter().any(|(name, other)| name != agent && is_recent(other));
        streak.length >= LOOP_LENGTH && now - streak.latest < RECENT && (serves_another() || !fails_another())
    }

    fn succeeded(&mut self, call: &CallRecord) {
        self.streaks.remove(&call.agent);
        self.served.retain(|(agent, _)| *agent != call.agent);
        self.served.truncate(FEW - 1);
        self.served.insert(0, (call.agent.clone(), call.ended));
    }

    fn failed(&mut self, call: &CallRecord, fingerprint: Option<Fingerprint>) -> Streak {
        let now = call.ended;
        self.served.retain(|(agent, _)| *agent != call.agent);
        let same = self.streaks.remove(&call.agent).filter(|old| old.call.is_some() && old.call == fingerprint);
        let new = Streak { call: fingerprint, length: 0, began: now, long_since: now, latest: now, error: None };
        let mut streak = same.unwrap_or(new);
        streak.length += 1;
        streak.latest = now;
        streak.error = call.end.error.clone();
        if streak.length == LOOP_LENGTH {
            streak.long_since = now;
        }
        self.streaks.insert(call.agent.clone(), streak.clone());
        streak
    }
}

impl Loops {
    fn succeeded(&mut self, key: &ToolKey, call: &CallRecord) {
        let Some(tool) = self.tools.get_mut(key) else { return };
        tool.succeeded(call);
        if tool.streaks.is_empty() {
            self.tools.remove(key);
        }
    }

    fn failed(&mut self, key: ToolKey, call: &CallRecord, fingerprint: Option<Fingerprint>, stops_loops: bool) {
        let now = call.ended;
        if self.streaks >= MAX_STREAKS {
            self.forget_older_half();
        }
        let tool = self.tools.entry(key.clone()).or_default();
        self.streaks += usize::from(!tool.streaks.contains_key(&call.agent));
        let streak = tool.failed(call, fingerprint);
        if !stops_loops || !tool.is_loop(now, &call.agent, &streak) {
            return;
        }
        self.forget_ended_stops(now);
        if self.stops.len() < MAX_STREAKS {
            log::debug!("{} repeats a call to {} that fails, so that call is stopped", call.agent, key.0);
            let stops = self.stops.entry((call.agent.clone(), key)).or_default();
            stops.retain(|stop| stop.streak.call != fingerprint);
            stops.truncate(FEW - 1);
            stops.insert(0, Stop { streak, until: now + STOP_TIME });
        }
    }

    fn forget_older_half(&mut self) {
        let streaks = self.tools.values().flat_map(|tool| tool.streaks.values());
        let mut times: Vec<_> = streaks.map(|streak| streak.latest).collect();
        times.sort_unstable();
        let too_old = times.iter().rev().nth(MAX_STREAKS / 2).copied();
        self.retain(|_, _, streak| Some(streak.latest) > too_old);
    }

    fn retain(&mut self, keep: impl Fn(&ServerName, &AgentName, &Streak) -> bool) {
        self.tools.retain(|(server, _), tool| {
            tool.streaks.retain(|agent, streak| keep(server, agent, streak));
            !tool.streaks.is_empty()
        });
        self.streaks = self.tools.values().map(|tool| tool.streaks.len()).sum();
    }

    fn forget_ended_stops(&mut self, now: Moment) {
        self.stops.retain(|_, stops| {
            stops.retain(|stop| now < stop.until);
            !stops.is_empty()
        });
    }

    pub fn forget(&mut self, agent: &AgentName, server: Option<&ServerName>) {
        let is_meant = |on: &ServerName, of: &AgentName| of == agent && server.is_none_or(|server| server == on);
        self.retain(|on, of, _| !is_meant(on, of));
        self.stops.retain(|(of, (on, _)), _| !is_meant(on, of));
    }

    #[cfg(test)]
    pub fn remembered(&self) -> usize {
        self.tools.values().map(|tool| tool.streaks.len()).sum()
    }
}

fn symptom((server, tool): &ToolKey, streak: &Streak, is_stopped: bool) -> AgentSymptom {
    let target = tool.as_ref().map(|tool| format!(" to {tool}")).unwrap_or_default();
    let rest = if is_stopped { ", so that call is being refused" } else { "" };
    let message = format!("the same call{target} has failed {} times in a row{rest}", streak.length);
    let symptom = Symptom {
        kind: SymptomKind::Looping,
        tool: tool.clone(),
        since: streak.long_since,
        last_seen: streak.latest,
        message: message.into(),
        error: streak.error.clone(),
    };
    AgentSymptom { server: server.clone(), symptom }
}

impl Policy {
    /// Takes in how an agent's call has ended. Only one that got the server's own error has a fingerprint.
    pub fn watch_for_loops(&mut self, call: &CallRecord, fingerprint: Option<Fingerprint>) {
        let key = || call.instance.as_ref().map(|instance| (instance.server.clone(), call.tool.clone()));
        match call.end.outcome {
            Outcome::Ok if !self.loops.tools.is_empty() => key().iter().for_each(|key| self.loops.succeeded(key, call)),
            Outcome::Error | Outcome::Failed => {
                let stops_loops = self.cx.agents.limits(&call.agent).stop_loops;
                key().into_iter().for_each(|key| self.loops.failed(key, call, fingerprint, stops_loops));
            }
            Outcome::Ok | Outcome::Refused | Outcome::Cancelled => {}
        }
    }

    /// Gives the agent's calls to this tool that are stopped, each with its refusal. A hold comes before a stop.
    pub fn stopped_calls(
        &self,
        now: Moment,
        agent: &AgentName,
        server: &ServerName,
        tool: Option<&ToolName>,
    ) -> Vec<(Fingerprint, Refusal)> {
        if self.loops.stops.is_empty()
            || !self.cx.agents.limits(agent).stop_loops
            || self.cx.agent_holds.covering(agent, server).is_some()
        {
            return Vec::new();
        }
        let stops = self.loops.stops.get(&(agent.clone(), (server.clone(), tool.cloned())));
        let refuse = |stop: &Stop| {
            let refusal = Refusal::of_agent(Reason::RateLimited, server, agent, "", Some(stop.until - now));
            let sentence = format!(
                "You have made this same call to the MCP server {server} {} times in a row, and it has failed each \
                 time. Stop repeating it. Change its arguments, try another way, or tell the user. {}",
                stop.streak.length,
                Refusal::fate(false)
            );
            Some((stop.streak.call?, Refusal { sentence: sentence.into(), ..refusal }))
        };
        stops.into_iter().flatten().filter(|stop| now < stop.until).filter_map(refuse).collect()
    }

    /// Gives the symptom `looping` of each agent, once for each tool that it loops on.
    pub fn loop_symptoms(&self, now: Moment) -> Vec<(AgentName, AgentSymptom)> {
        let mut found = BTreeMap::new();
        for (key, tool) in &self.loops.tools {
            for (agent, streak) in tool.streaks.iter().filter(|(agent, streak)| tool.is_loop(now, agent, streak)) {
                found.insert((agent, key), symptom(key, streak, false));
            }
        }
        for ((agent, key), stops) in &self.loops.stops {
            if let Some(stop) = stops.first().filter(|stop| now < stop.until)
                && self.cx.agents.limits(agent).stop_loops
            {
                found.insert((agent, key), symptom(key, &stop.streak, true));
            }
        }
        found.into_iter().map(|((agent, _), symptom)| (agent.clone(), symptom)).collect()
    }
}
