//! What operators are shown of an upgrade that is under way.

use serde::{Deserialize, Serialize};

use crate::model::{Moment, ServerName, Text};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Upgrade {
    pub by: Text,
    pub since: Moment,
    /// These servers have slow calls in flight, which must end first.
    pub waiting_for: Vec<ServerName>,
    /// New calls to these servers wait.
    pub holding: Vec<ServerName>,
    /// Every new call waits.
    pub holds_all: bool,
}

impl Upgrade {
    /// Says what it waits for, and which calls wait for it.
    pub fn describe(&self) -> String {
        let list = |servers: &[ServerName]| servers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        let held = match self.holding.as_slice() {
            _ if self.holds_all => "new calls wait for a moment".into(),
            [] => "new calls flow".into(),
            servers => format!("new calls to {} wait, and all others flow", list(servers)),
        };
        if self.waiting_for.is_empty() {
            held
        } else {
            format!("waiting for calls to {}; {held}", list(&self.waiting_for))
        }
    }
}
