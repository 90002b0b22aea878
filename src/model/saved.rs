//! The saved forms of shared values. Like every saved form, they may gain optional fields and never change.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::{Cause, InstanceKey};

/// Reads a field that is not worth a failed upgrade, such as statistics or a log. One that cannot be read is empty.
pub fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(deserializer: D) -> Result<T, D::Error> {
    let json = Box::<RawValue>::deserialize(deserializer)?;
    Ok(serde_json::from_str(json.get()).unwrap_or_default())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedKey {
    pub server: String,
    pub scope: Option<String>,
}

impl From<&InstanceKey> for SavedKey {
    fn from(key: &InstanceKey) -> Self {
        Self { server: key.server.as_str().into(), scope: key.scope.as_ref().map(|scope| scope.as_str().into()) }
    }
}

impl From<SavedKey> for InstanceKey {
    fn from(saved: SavedKey) -> Self {
        Self { server: saved.server.into(), scope: saved.scope.map(Into::into) }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SavedCause {
    /// The first release knew only this form.
    Sentence(String),
    /// This is written when the sentence would not read back as the same cause.
    Parts { summary: String, stderr: Option<String> },
}

impl From<&Cause> for SavedCause {
    fn from(cause: &Cause) -> Self {
        let sentence = cause.in_full();
        if Cause::from_sentence(&sentence) == *cause {
            return Self::Sentence(sentence.to_string());
        }
        Self::Parts { summary: cause.summary.to_string(), stderr: cause.stderr.as_deref().map(String::from) }
    }
}

impl From<SavedCause> for Cause {
    fn from(saved: SavedCause) -> Self {
        match saved {
            SavedCause::Sentence(sentence) => Self::from_sentence(&sentence),
            SavedCause::Parts { summary, stderr } => Self { summary: summary.into(), stderr: stderr.map(Into::into) },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(json: &str) -> Cause {
        serde_json::from_str::<SavedCause>(json).unwrap().into()
    }

    #[test]
    fn a_cause_of_the_first_release_has_its_stderr_apart() {
        let expected = Cause { summary: "it exited".into(), stderr: Some("no key; stderr: x".into()) };
        assert_eq!(read(r#""it exited; stderr: no key; stderr: x""#), expected);
    }

    #[test]
    fn a_summary_that_only_speaks_of_stderr_is_not_taken_for_it() {
        let cause = Cause::from("held by ops: noisy; stderr: see the ticket");
        assert_eq!(read(&serde_json::to_string(&SavedCause::from(&cause)).unwrap()), cause);
    }
}
