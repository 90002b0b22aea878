//! Operators' holds. They belong to a server's name, so they outlast its instances and its place in the config.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Moment, ServerName, ToolName};
use crate::snapshot::Hold;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub hold: Hold,
    pub since: Moment,
    pub ends: Option<Moment>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Holds {
    by_server: BTreeMap<ServerName, Vec<Held>>,
    /// Kept, since it is asked for on every call.
    next_expiry: Option<Moment>,
}

impl Holds {
    pub fn of(&self, server: &ServerName) -> &[Held] {
        self.by_server.get(server).map_or(&[], Vec::as_slice)
    }

    pub fn all(&self) -> impl Iterator<Item = &Held> {
        self.by_server.values().flatten()
    }

    pub fn covering(&self, server: &ServerName, tool: Option<&ToolName>) -> Option<&Held> {
        let holds = self.of(server);
        let on_tool = |held: &&Held| held.hold.tool.as_ref().zip(tool).is_some_and(|(held, tool)| held.covers(tool));
        holds.iter().find(|held| held.hold.tool.is_none()).or_else(|| holds.iter().find(on_tool))
    }

    pub fn place(&mut self, held: Held) {
        let holds = self.by_server.entry(held.hold.server.clone()).or_default();
        holds.retain(|old| old.hold.tool != held.hold.tool);
        holds.push(held);
        self.find_next_expiry();
    }

    pub fn lift(&mut self, mut matches: impl FnMut(&Held) -> bool) -> Vec<Held> {
        let mut lifted = Vec::new();
        self.by_server.retain(|_, holds| {
            lifted.extend(holds.extract_if(.., |held| matches(held)));
            !holds.is_empty()
        });
        self.find_next_expiry();
        lifted
    }

    pub fn next_expiry(&self) -> Option<Moment> {
        self.next_expiry
    }

    fn find_next_expiry(&mut self) {
        self.next_expiry = self.all().filter_map(|held| held.ends).min();
    }
}
