//! Signs that agents are being served badly, although the process may be fine.

use serde::{Deserialize, Serialize};

use crate::model::{ErrorText, Moment, ServerName, Text, ToolName, named_enum};

named_enum! {
    /// The variants are ordered by how much they hurt agents, with the worst first.
    SymptomKind {
        Errors = "errors",
        Refusing = "refusing",
        Canary = "canary",
        Queueing = "queueing",
        Slow = "slow",
        MemoryGrowth = "memory_growth",
        CpuSpin = "cpu_spin",
        /// Only an agent can have this.
        Looping = "looping",
        Stale = "stale",
    } else Unknown = "unknown"
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Symptom {
    pub kind: SymptomKind,
    /// This is set if it is about one tool.
    pub tool: Option<ToolName>,
    pub since: Moment,
    /// This is when the latest sign of it was seen. A symptom outlasts its signs, so that it does not flap.
    pub last_seen: Moment,
    /// This is a clause in our own words, with the measured values: "the last 5 calls to export failed".
    pub message: Text,
    /// These are the server's words for the latest error behind it.
    pub error: Option<ErrorText>,
}

impl Symptom {
    /// Gives the message as a sentence, followed by the server's words if this reader was given them.
    pub fn for_operator(&self) -> String {
        let mut characters = self.message.chars();
        let first = characters.next().map(|first| first.to_ascii_uppercase());
        let sentence: String = first.into_iter().chain(characters).chain(['.']).collect();
        match &self.error {
            Some(error) => format!("{sentence} Last error: \"{}\".", error.for_operator()),
            None => sentence,
        }
    }
}

/// A symptom of one agent's calls to a server that is well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentSymptom {
    pub server: ServerName,
    pub symptom: Symptom,
}

/// Says that other servers went bad at about the same time as this one, with the same error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedCause {
    /// All of those servers have this number, and no other group has it until the supervisor stops.
    pub id: u64,
    /// These are the first few of the other servers, sorted by name.
    pub others: Vec<ServerName>,
    /// This counts the servers that `others` has no room for.
    pub more: usize,
}

impl SharedCause {
    /// Gives a clause that names the other servers.
    pub fn describe(&self) -> String {
        let mut names: Vec<_> = self.others.iter().map(ToString::to_string).collect();
        if self.more > 0 {
            names.push(format!("{} more", self.more));
        }
        let list = match names.as_slice() {
            [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
            _ => names.concat(),
        };
        format!("{list} went bad at about the same time, with the same error")
    }
}
