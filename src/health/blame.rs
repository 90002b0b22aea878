//! Tells one agent's bad arguments from a broken tool, by what the tool does for others.

use std::time::Duration;

use crate::model::{AgentName, Moment};

/// Remembers who has called one tool. However many agents there are, the latest two are all that matter.
#[derive(Debug, Default)]
pub struct Callers {
    latest: Option<(AgentName, Attempt)>,
    /// This counts the calls that the latest agent has made since any other called.
    calls_by_latest: u64,
    /// This is the last call of any agent but the latest.
    previous: Option<Attempt>,
    canary: Option<Attempt>,
    last_error: Option<(AgentName, Moment)>,
    /// This is when an agent other than the one in `last_error` last met an error.
    others_last_error: Option<Moment>,
    /// This is decided at each call, so that silence moves no blame.
    is_blamed: bool,
}

#[derive(Clone, Copy, Debug)]
struct Attempt {
    at: Moment,
    succeeded: bool,
}

impl Callers {
    /// Takes over a blame from before an upgrade. It stands for a window after the agent's last error.
    pub fn blaming(agent: AgentName, failed_at: Moment) -> Self {
        Self {
            latest: Some((agent.clone(), Attempt { at: failed_at, succeeded: false })),
            previous: Some(Attempt { at: failed_at, succeeded: true }),
            last_error: Some((agent, failed_at)),
            is_blamed: true,
            ..Self::default()
        }
    }

    pub fn add(&mut self, now: Moment, agent: &AgentName, succeeded: bool, window: Duration) {
        let attempt = Attempt { at: now, succeeded };
        match &mut self.latest {
            Some((latest, last_attempt)) if latest == agent => *last_attempt = attempt,
            _ => {
                self.previous = self.latest.replace((agent.clone(), attempt)).map(|(_, attempt)| attempt);
                self.calls_by_latest = 0;
            }
        }
        self.calls_by_latest += 1;
        if !succeeded
            && let Some((other, at)) = self.last_error.replace((agent.clone(), now))
            && other != *agent
        {
            self.others_last_error = self.others_last_error.max(Some(at));
        }
        self.is_blamed = self.fails_for_one_agent(now, window);
    }

    pub fn add_canary(&mut self, now: Moment, succeeded: bool, window: Duration) {
        self.canary = Some(Attempt { at: now, succeeded });
        self.is_blamed = self.fails_for_one_agent(now, window);
    }

    /// Gives the agent for which alone the tool fails.
    pub fn blamed(&self) -> Option<&AgentName> {
        if self.is_blamed { self.last_error.as_ref().map(|(agent, _)| agent) } else { None }
    }

    /// Gives a clause that names the agent, if one agent made all of the last `calls` calls.
    pub fn describe_only_agent(&self, calls: u64) -> Option<String> {
        let (agent, _) = self.latest.as_ref()?;
        match self.previous {
            _ if self.calls_by_latest < calls => None,
            None => Some(format!("only one agent, {agent}, has called it")),
            Some(_) => Some(format!("only one agent, {agent}, made those calls")),
        }
    }

    fn fails_for_one_agent(&self, now: Moment, window: Duration) -> bool {
        let is_recent = |at: Moment| now - at < window;
        let Some((agent, failed_at)) = &self.last_error else { return false };
        if !is_recent(*failed_at) || self.others_last_error.is_some_and(is_recent) {
            return false;
        }
        let by_another_agent = match &self.latest {
            Some((latest, attempt)) if latest != agent => Some(*attempt),
            _ => self.previous,
        };
        let latest = by_another_agent.into_iter().chain(self.canary).max_by_key(|attempt| attempt.at);
        latest.is_some_and(|attempt| attempt.succeeded && is_recent(attempt.at))
    }
}
