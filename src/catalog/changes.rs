//! Says how one list differs from the one before it.

use std::fmt;
use std::hash::BuildHasher;

use serde_json::Value;

use super::{Catalogs, Item, List, server_key};
use crate::model::{InstanceKey, ToolName};

/// At most this many names of each kind are spelled out.
const MAX_NAMES: usize = 20;
const MAX_VARIANTS: usize = 32;

/// Neither the order of the items nor that of their members is a change.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    added: Vec<ToolName>,
    removed: Vec<ToolName>,
    changed: Vec<ToolName>,
    old_digest: u64,
    new_digest: u64,
}

impl Changes {
    pub fn between(old: &List, new: &List) -> Option<Self> {
        let mut changes = Self::default();
        for item in new.items() {
            match old.get(&item.key) {
                None => changes.added.push(item.label.clone()),
                Some(before) if !means_the_same(before, item) => changes.changed.push(item.label.clone()),
                Some(_) => {}
            }
        }
        let removed = old.items().iter().filter(|item| new.get(&item.key).is_none());
        changes.removed.extend(removed.map(|item| item.label.clone()));
        (changes != Self::default()).then(|| Self { old_digest: digest(old), new_digest: digest(new), ..changes })
    }
}

impl Catalogs {
    /// Remembers both lists, and tells whether an instance of this server had begun with the new one before. What a
    /// scoped server lists may depend on its agent or workspace, and going back and forth between those is no change.
    pub fn note_variant(&self, key: &InstanceKey, changes: &Changes) -> bool {
        let mut state = self.state.lock();
        let Some(entry) = state.entries.get_mut(&server_key(key)) else { return false };
        let is_known = entry.variants.contains(&changes.new_digest);
        let both = [changes.old_digest, changes.new_digest];
        entry.variants.retain(|digest| !both.contains(digest));
        entry.variants.splice(..0, both);
        entry.variants.truncate(MAX_VARIANTS);
        is_known
    }
}

fn digest(list: &List) -> u64 {
    let hasher = foldhash::quality::FixedState::default();
    list.items().iter().fold(0, |digest, item| digest ^ hasher.hash_one(item.json()))
}

fn means_the_same(one: &Item, other: &Item) -> bool {
    let value = |item: &Item| serde_json::from_slice::<Value>(item.json()).ok();
    one.json() == other.json() || value(one).is_some_and(|one| Some(one) == value(other))
}

impl fmt::Display for Changes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let kinds = [("added", &self.added), ("removed", &self.removed), ("changed", &self.changed)];
        let clause = |(verb, names): (&str, &Vec<ToolName>)| {
            let shown: Vec<_> = names.iter().take(MAX_NAMES).map(ToString::to_string).collect();
            match names.len() - shown.len() {
                0 => format!("{verb} {}", shown.join(", ")),
                more => format!("{verb} {} and {more} more", shown.join(", ")),
            }
        };
        let clauses: Vec<_> = kinds.into_iter().filter(|(_, names)| !names.is_empty()).map(clause).collect();
        formatter.write_str(&clauses.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Pages;
    use crate::model::Moment;
    use crate::wire::Era;
    use crate::wire::era::ListKind;

    fn between(old: &str, new: &str) -> Option<String> {
        let list = |tools| {
            let mut pages = Pages::new(ListKind::Tools, Era::Legacy, false, Moment::ZERO);
            pages.add(format!(r#"{{"tools":[{tools}]}}"#).as_bytes());
            List::new("db", pages.finish()).0
        };
        Changes::between(&list(old), &list(new)).map(|changes| changes.to_string())
    }

    #[test]
    fn another_order_or_spelling_is_no_change() {
        let old = r#"{"name":"a","description":"é"},{"name":"b"}"#;
        assert_eq!(between(old, r#"{"name":"b"},{"description": "\u00e9", "name": "a"}"#), None);
    }

    #[test]
    fn each_kind_of_change_names_its_tools_and_no_others() {
        let old = r#"{"name":"kept"},{"name":"gone"},{"name":"edited","description":"reads"}"#;
        let new = r#"{"name":"kept"},{"name":"edited","description":"deletes"},{"name":"new"}"#;
        assert_eq!(between(old, new).unwrap(), "added new; removed gone; changed edited");
    }

    #[test]
    fn a_flood_of_names_is_counted() {
        let many: Vec<_> = (0..500).map(|number| format!(r#"{{"name":"t{number}"}}"#)).collect();
        assert!(between("", &many.join(",")).unwrap().ends_with("t19 and 480 more"));
    }
}
