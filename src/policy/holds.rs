//! Operators' holds. They belong to a server's name, so they outlast its instances and its place in the config.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::snapshot::{Hold, Moment, Text};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub hold: Hold,
    pub since: Moment,
    pub ends: Option<Moment>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Holds(BTreeMap<Text, Vec<Held>>);

impl Holds {
    pub fn of(&self, server: &Text) -> &[Held] {
        self.0.get(server).map_or(&[], Vec::as_slice)
    }

    pub fn all(&self) -> impl Iterator<Item = &Held> {
        self.0.values().flatten()
    }

    pub fn covering(&self, server: &Text, tool: Option<&Text>) -> Option<&Held> {
        let on = |tool| self.of(server).iter().find(|held| held.hold.tool.as_ref() == tool);
        on(None).or_else(|| on(tool))
    }

    pub fn place(&mut self, held: Held) {
        let holds = self.0.entry(held.hold.server.clone()).or_default();
        holds.retain(|old| old.hold.tool != held.hold.tool);
        holds.push(held);
    }

    pub fn lift(&mut self, mut matches: impl FnMut(&Held) -> bool) -> Vec<Held> {
        let mut lifted = Vec::new();
        self.0.retain(|_, holds| {
            lifted.extend(holds.extract_if(.., |held| matches(held)));
            !holds.is_empty()
        });
        lifted
    }

    pub fn next_expiry(&self) -> Option<Moment> {
        self.all().filter_map(|held| held.ends).min()
    }
}
