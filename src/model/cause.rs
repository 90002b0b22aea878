//! Why something went wrong, and why an instance stops.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Text;

/// The control protocol and `--json` carry a cause as one sentence, in which stderr comes last and follows this.
const BEFORE_STDERR: &str = "; stderr: ";
const BEFORE_EVICTION: &str = "evicted: ";

/// What went wrong, with the server's stderr kept apart because viewers may not read it.
///
/// It has no `Display`, so that nobody can put the stderr into another sentence without asking for it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Sentence", into = "Sentence")]
pub struct Cause {
    pub summary: Text,
    /// The last lines that the server's process wrote.
    pub stderr: Option<Text>,
}

impl Cause {
    /// Puts the summary into a longer sentence, and keeps the stderr with it.
    pub fn reworded(&self, reword: impl FnOnce(&Text) -> String) -> Self {
        Self { summary: reword(&self.summary).into(), stderr: self.stderr.clone() }
    }

    pub fn in_full(&self) -> Text {
        match &self.stderr {
            Some(stderr) => format!("{}{BEFORE_STDERR}{stderr}", self.summary).into(),
            None => self.summary.clone(),
        }
    }

    /// Reads what `in_full` wrote.
    pub(super) fn from_sentence(sentence: &str) -> Self {
        match sentence.split_once(BEFORE_STDERR) {
            Some((summary, stderr)) => Self { summary: summary.into(), stderr: Some(stderr.into()) },
            None => sentence.into(),
        }
    }
}

impl<T: Into<Text>> From<T> for Cause {
    fn from(summary: T) -> Self {
        Self { summary: summary.into(), stderr: None }
    }
}

/// Why an instance is stopped, stopping, queued or draining.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Sentence", into = "Sentence")]
pub enum StopCause {
    Evicted(Text),
    Other(Text),
}

impl StopCause {
    /// Reads what `Display` wrote.
    pub fn from_sentence(sentence: &str) -> Self {
        match sentence.strip_prefix(BEFORE_EVICTION) {
            Some(detail) => Self::Evicted(detail.into()),
            None => Self::Other(sentence.into()),
        }
    }
}

impl fmt::Display for StopCause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Evicted(detail) => write!(formatter, "{BEFORE_EVICTION}{detail}"),
            Self::Other(detail) => detail.fmt(formatter),
        }
    }
}

/// The form in which both kinds of cause are sent.
#[derive(Serialize, Deserialize)]
struct Sentence(Text);

impl From<Cause> for Sentence {
    fn from(cause: Cause) -> Self {
        Self(cause.in_full())
    }
}

impl From<Sentence> for Cause {
    fn from(sentence: Sentence) -> Self {
        Self::from_sentence(&sentence.0)
    }
}

impl From<StopCause> for Sentence {
    fn from(cause: StopCause) -> Self {
        Self(cause.to_string().into())
    }
}

impl From<Sentence> for StopCause {
    fn from(sentence: Sentence) -> Self {
        Self::from_sentence(&sentence.0)
    }
}
