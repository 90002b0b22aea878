//! Operators' holds. They belong to a server's name, so they outlast its instances and its place in the config.

use std::collections::BTreeMap;

use crate::model::{Moment, ServerName, ToolName};
use crate::snapshot::Hold;

/// A hold that is in force, with its times on the supervisor's monotonic clock.
#[derive(Clone, Debug)]
pub struct ActiveHold {
    pub hold: Hold,
    pub since: Moment,
    pub ends: Option<Moment>,
}

#[derive(Debug, Default)]
pub struct Holds {
    by_server: BTreeMap<ServerName, Vec<ActiveHold>>,
    /// This is cached, since it is asked for on every call.
    next_expiry: Option<Moment>,
}

impl Holds {
    pub fn of(&self, server: &ServerName) -> &[ActiveHold] {
        self.by_server.get(server).map_or(&[], Vec::as_slice)
    }

    pub fn all(&self) -> impl Iterator<Item = &ActiveHold> {
        self.by_server.values().flatten()
    }

    /// Finds the hold that stops a call. A hold on the whole server comes before one on the tool.
    pub fn covering(&self, server: &ServerName, tool: Option<&ToolName>) -> Option<&ActiveHold> {
        let holds = self.of(server);
        let on_tool =
            |held: &&ActiveHold| held.hold.tool.as_ref().zip(tool).is_some_and(|(held, tool)| held.covers(tool));
        holds.iter().find(|held| held.hold.tool.is_none()).or_else(|| holds.iter().find(on_tool))
    }

    /// Replaces any earlier hold on the same server and tool.
    pub fn place(&mut self, held: ActiveHold) {
        let holds = self.by_server.entry(held.hold.server.clone()).or_default();
        holds.retain(|old| old.hold.tool != held.hold.tool);
        holds.push(held);
        self.find_next_expiry();
    }

    pub fn lift(&mut self, mut matches: impl FnMut(&ActiveHold) -> bool) -> Vec<ActiveHold> {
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
