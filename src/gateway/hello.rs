//! The first line in each direction on the agents' socket. MCP's stdio transport follows it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize, Serializer};

use crate::model::{AgentEnvironment, AgentName, Text};

/// The version is raised only for a change that an older side could not ignore.
pub const VERSION: u32 = 1;

/// `connect` sends this first. Like a saved form, it may gain optional fields and never change.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    #[serde(rename = "mcpwarden")]
    pub version: u32,
    /// `None` asks for the whole fleet.
    pub server: Option<String>,
    #[serde(serialize_with = "exact_name")]
    pub name: Option<AgentName>,
    pub workspace: Option<PathBuf>,
    pub folder: Option<PathBuf>,
    /// `--workspace` named the workspace, which was otherwise worked out from the folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub names_workspace: bool,
    /// This is sent only to a supervisor of the same account, and taken only from a `connect` of the same account.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<AgentEnvironment>,
}

/// A name's own `Serialize` is redacted, which would change the agent that is meant.
fn exact_name<S: Serializer>(name: &Option<AgentName>, serializer: S) -> Result<S::Ok, S::Error> {
    name.as_ref().map(AgentName::as_str).serialize(serializer)
}

/// The supervisor answers a hello with this. It too may only gain optional fields.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    #[serde(rename = "mcpwarden")]
    pub version: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<Text>,
    /// This is set if `connect` was refused for a mistake in its command line.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub misuse: bool,
    /// The first release does not set this. It ignores `environment` and `names_workspace`, and refuses a long hello.
    #[serde(default)]
    pub knows_environment: bool,
}

impl Welcome {
    pub(super) const ACCEPTING: Self = Self { version: VERSION, refused: None, misuse: false, knows_environment: true };

    pub(super) fn refusing(why: String) -> Self {
        Self { refused: Some(why.into()), ..Self::ACCEPTING }
    }

    pub(super) fn to_line(&self) -> String {
        serde_json::to_string(self).unwrap_or_default() + "\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Secrets;

    #[test]
    fn a_hello_carries_its_names_exactly_even_if_they_hold_a_secret() {
        let _secrets = Secrets::new(["pistachio"]);
        let line = r#"{"mcpwarden":1,"server":"pistachio","name":"pistachio-bot","workspace":"/w","folder":null}"#;
        let hello: Hello = serde_json::from_str(line).unwrap();
        assert_eq!(serde_json::to_string(&hello).unwrap(), line);
    }
}
