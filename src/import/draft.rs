//! Holds a server between its client's entry and our config.

use std::time::Duration;

use serde_json::Value;

use super::handoff::Handoff;
use super::syntax::Members;
use crate::config::template::optional_name;

/// A draft is a server that was read from a client's entry, and is not yet in our config.
#[derive(Clone, Debug)]
pub struct Draft {
    /// Two entries are the same server if these keys are equal. They are named as in our config, and are digested, so
    /// what an entry gives here must stay the same in every release.
    pub identity: Members,
    /// These are the same keys as they are written to our config.
    pub launch: Members,
    pub handoff: Handoff,
    pub sse: bool,
    /// This says how the user switched the server off, if they did.
    pub switched_off: Option<String>,
    /// The client lets a call run this long.
    pub call_timeout: Duration,
    pub start_timeout: Option<Duration>,
    /// These keys of the entry have no meaning in our config, and stay in the entry.
    pub ignored_keys: Vec<String>,
    /// Each sentence says how the server will behave differently through mcpwarden.
    pub differences: Vec<String>,
}

impl Draft {
    pub fn is_enabled(&self) -> bool {
        self.switched_off.is_none()
    }

    /// Ours ends a little before the client's, so that the agent is told why and the breaker counts the call.
    pub fn our_call_timeout(&self) -> Duration {
        let tenth = self.call_timeout.as_millis() / 10;
        self.call_timeout - Duration::from_millis(tenth as u64)
    }

    /// Makes this draft stand for an equal entry too, so it must do whatever either did.
    pub fn merge(&mut self, other: &Self) {
        if other.is_enabled() {
            self.switched_off = None;
        }
        self.call_timeout = self.call_timeout.max(other.call_timeout);
        self.start_timeout = self.start_timeout.zip(other.start_timeout).map(|(a, b)| a.max(b));
        for key in ["env", "headers"] {
            let theirs = other.launch.get(key).and_then(Value::as_object).into_iter().flatten();
            for (name, value) in theirs.filter(|(_, value)| value.as_str().and_then(optional_name).is_some()) {
                if let Some(table) = self.launch.get_mut(key).and_then(Value::as_object_mut) {
                    table.insert(name.clone(), value.clone());
                }
            }
        }
    }
}
