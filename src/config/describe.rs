//! Shows settings to an operator, without their secret values.

use std::collections::BTreeSet;

use super::shape::{Keyed, Setting, settings};
use super::{Config, Server};

impl Server {
    /// Lists every setting that is in effect, as its key and its value.
    pub fn describe(&self) -> Vec<(String, String)> {
        settings(self).into_iter().map(|setting| (setting.key, setting.shown)).collect()
    }
}

impl Config {
    /// Lists what a reload to `new` would change, with a line for each key or server.
    pub fn differences(&self, new: &Config) -> Vec<String> {
        let mut lines = changes(self, new, "");
        for name in self.servers.keys().chain(new.servers.keys()).collect::<BTreeSet<_>>() {
            match (self.servers.get(name), new.servers.get(name)) {
                (Some(old), Some(new)) if old == new => {}
                (Some(old), Some(new)) => lines.extend(changes(&**old, &**new, &format!("servers.{name}."))),
                (Some(_), None) => lines.push(format!("servers.{name}: removed")),
                (None, _) => lines.push(format!("servers.{name}: added")),
            }
        }
        lines
    }
}

fn changes<T: Keyed>(old: &T, new: &T, prefix: &str) -> Vec<String> {
    let (old, new) = (settings(old), settings(new));
    let changed = new.iter().filter_map(|now| match with_same_key(now, &old) {
        Some(before) if before.exact == now.exact => None,
        Some(before) if before.shown == now.shown => Some(format!("{prefix}{}: changed", now.key)),
        Some(before) => Some(format!("{prefix}{}: {} -> {}", now.key, before.shown, now.shown)),
        None => Some(format!("{prefix}{}: set to {}", now.key, now.shown)),
    });
    let removed = old.iter().filter(|before| with_same_key(before, &new).is_none());
    changed.chain(removed.map(|before| format!("{prefix}{}: removed", before.key))).collect()
}

fn with_same_key<'a>(setting: &Setting, among: &'a [Setting]) -> Option<&'a Setting> {
    among.iter().find(|other| other.key == setting.key)
}
