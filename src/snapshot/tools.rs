//! What `tools` and `call` send and get.

use std::fmt;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{CommandError, ToolView};
use crate::model::{InstanceKey, Text, ToolName};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ListedTool {
    pub view: ToolView,
    /// This is JSON. A tool that has been called and is not listed has none.
    pub input_schema: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub target: InstanceKey,
    pub tool: ToolName,
    pub arguments: Arguments,
    /// The call passes a hold or an open breaker.
    pub force: bool,
}

/// A call's arguments, as they were typed. Its `Debug` hides them, so that they stay out of the log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Arguments(String);

/// What a server answered to an operator's call. Its `Debug` hides the text.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CallOutput {
    /// This is redacted and stripped, but keeps its lines.
    pub text: String,
    pub is_cut: bool,
    /// This says in our own words why the answer is no success.
    pub fault: Option<Text>,
}

impl Arguments {
    /// Even with every byte escaped, this many fit in a request to the control socket.
    const MAX_BYTES: usize = 30 << 10;

    pub fn new(json: String) -> Self {
        Self(json)
    }

    pub fn as_str(&self) -> &str {
        self.0.trim()
    }

    pub fn check(&self) -> Result<(), CommandError> {
        let problem = match serde_json::from_str::<IgnoredAny>(&self.0) {
            _ if self.0.len() > Self::MAX_BYTES => format!("are longer than {} KiB", Self::MAX_BYTES >> 10),
            Err(error) => format!("are not valid JSON: {error}"),
            Ok(_) if !self.as_str().starts_with('{') => "are not a JSON object".into(),
            Ok(_) => return Ok(()),
        };
        Err(CommandError::misuse(format!(r#"the arguments {problem}; nothing was sent. Give them like '{{"id": 1}}'"#)))
    }
}

impl fmt::Debug for Arguments {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Arguments(..)")
    }
}

impl fmt::Debug for CallOutput {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("CallOutput").field("fault", &self.fault).finish_non_exhaustive()
    }
}
