//! One whole list of a server's, prepared so that serving it is little more than copying.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::names;
use crate::model::{Moment, ToolName, secrets};
use crate::wire::era::headers::HeaderMark;
use crate::wire::era::{ListKind, translate};
use crate::wire::object::{at, text_at};
use crate::wire::{Era, json, schema};

/// Holds a list as the server gave it, with its pages joined.
#[derive(Clone, Debug)]
pub struct Listing {
    pub kind: ListKind,
    pub terms: ListMetadata,
    /// Each item is raw JSON.
    pub items: Vec<String>,
}

/// Says how a list was obtained, and for whom and how long it is valid.
#[derive(Clone, Debug)]
pub struct ListMetadata {
    pub era: Era,
    /// This is set if calls to the server carry `Mcp-Param-*` headers.
    pub needs_headers: bool,
    /// The server said that only this credential may see it.
    pub private: bool,
    /// A legacy list has no time to live, and is valid until its server announces a change.
    pub ttl: Option<Duration>,
    /// This holds the result's other members as a raw JSON object.
    pub extra: String,
    /// The list was requested at this moment.
    pub fetched: Moment,
}

#[derive(Debug)]
pub struct List {
    pub kind: ListKind,
    pub terms: ListMetadata,
    items: Vec<Arc<Item>>,
    by_key: HashMap<Arc<str>, Arc<Item>>,
    by_alias: HashMap<Arc<str>, Arc<Item>>,
}

#[derive(Debug)]
pub struct Item {
    /// This is the item's exact name or URI.
    pub key: Arc<str>,
    pub label: ToolName,
    /// The fleet's endpoint shows the item under this name. A tool that is left out there has none.
    pub alias: Option<Arc<str>>,
    pub marks: Vec<HeaderMark>,
    /// This is set for a legacy tool that can only be called as a task.
    pub needs_task: bool,
    native: ItemJson,
    /// Agents of the other era get this form, if they need one of their own.
    translated: Option<ItemJson>,
}

/// Holds an item's JSON and the place of its key's value in that.
#[derive(Debug, PartialEq)]
struct ItemJson {
    json: Box<[u8]>,
    key: Range<usize>,
}

impl ItemJson {
    fn of(raw: &[u8], kind: ListKind) -> Option<Self> {
        let value = json::member(raw, kind.key())?;
        let start = value.as_ptr().addr() - raw.as_ptr().addr();
        Some(Self { json: raw.into(), key: start..start + value.len() })
    }
}

impl Item {
    /// Gives its JSON as the server wrote it.
    pub fn json(&self) -> &[u8] {
        &self.native.json
    }
}

/// Says what a strict client would refuse in a tool. On `/mcp` that would cost it the tools of every server.
fn schema_flaw(tool: &[u8], server: Era) -> Option<String> {
    let input = at(tool, &["inputSchema"]).unwrap_or_default();
    let output = at(tool, &["outputSchema"]);
    if !translate::is_object_schema(input) {
        return Some("its input schema is no object schema".to_owned());
    }
    if server == Era::Legacy && output.is_some_and(|output| !translate::is_object_schema(output)) {
        return Some("its output schema is no object schema".to_owned());
    }
    [("input", input), ("output", output.unwrap_or_default())].into_iter().find_map(|(side, raw)| {
        Some(format!("its {side} schema has the type {}, which JSON Schema lacks", schema::unknown_type(raw)?))
    })
}

impl List {
    /// Prepares a list, and gives a warning for each item that was left out.
    pub fn new(server: &str, listing: Listing) -> (Self, Vec<String>) {
        let Listing { kind, terms, items } = listing;
        let mut list =
            Self { kind, terms, items: Vec::new(), by_key: HashMap::default(), by_alias: HashMap::default() };
        let warnings = items.iter().filter_map(|raw| list.add(server, raw.as_bytes()).err()).collect();
        (list, warnings)
    }

    pub fn quotes_a_secret(&self) -> bool {
        self.items.iter().any(|item| secrets::found_in(&String::from_utf8_lossy(&item.native.json)))
    }

    fn add(&mut self, server: &str, raw: &[u8]) -> Result<(), String> {
        let kind = self.kind;
        let keyed = text_at(raw, &[kind.key()]).zip(ItemJson::of(raw, kind));
        let (key, native) = keyed.ok_or_else(|| format!("an item with no \"{}\" is not listed", kind.key()))?;
        if self.by_key.contains_key(key.as_ref()) {
            return Ok(());
        }
        let label = ToolName::new(&key);
        let key = Arc::from(key);
        let mut item = Item { key, label, alias: None, marks: Vec::new(), needs_task: false, native, translated: None };
        if kind == ListKind::Tools {
            let schema = at(raw, &["inputSchema"]).unwrap_or_default();
            item.marks = match HeaderMark::all_in(schema) {
                Err(why) if self.terms.needs_headers => return Err(format!("{} is not listed: {why}", item.label)),
                marks => marks.unwrap_or_default(),
            };
            item.translated = translate::tool(raw, self.terms.era).and_then(|json| ItemJson::of(&json, kind));
            item.needs_task = text_at(raw, &["execution", "taskSupport"]).as_deref() == Some("required");
        }
        let flaw = if kind == ListKind::Tools { schema_flaw(raw, self.terms.era) } else { None };
        let fits_fleet = kind.is_named() && flaw.is_none();
        let aliases = if fits_fleet { self.free_aliases(server, &item.key) } else { Vec::new() };
        item.alias = aliases.first().cloned();
        let item = Arc::new(item);
        self.by_alias.extend(aliases.into_iter().map(|alias| (alias, item.clone())));
        self.by_key.insert(item.key.clone(), item.clone());
        self.items.push(item.clone());
        match (flaw, &item.alias) {
            (Some(flaw), _) => Err(format!("{} is left out of /mcp: {flaw}", item.label)),
            (None, None) if fits_fleet => Err(format!("{} is left out of /mcp: its name there is taken", item.label)),
            _ => Ok(()),
        }
    }

    /// Gives the item's names on the fleet's endpoint, of which the first is shown. The shortened name is added as a
    /// fallback if another server could take the plain one.
    fn free_aliases(&self, server: &str, name: &str) -> Vec<Arc<str>> {
        let is_free = |alias: &String| !self.by_alias.contains_key(alias.as_str());
        let plain = names::plain(server, name).filter(is_free);
        let shortened = (plain.is_none() || names::is_contestable(server)).then(|| names::shortened(server, name));
        plain.into_iter().chain(shortened.filter(is_free)).map(Arc::from).collect()
    }

    pub fn items(&self) -> &[Arc<Item>] {
        &self.items
    }

    pub fn get(&self, key: &str) -> Option<&Arc<Item>> {
        self.by_key.get(key)
    }

    pub fn aliased(&self, alias: &str) -> Option<&Arc<Item>> {
        self.by_alias.get(alias)
    }

    /// Appends an item's JSON for an agent, under another quoted key if one is given.
    pub fn write(&self, item: &Item, agent: Era, renamed: Option<&[&[u8]]>, out: &mut Vec<u8>) {
        let ItemJson { json, key } = match &item.translated {
            Some(translated) if agent != self.terms.era => translated,
            _ => &item.native,
        };
        let Some(parts) = renamed else { return out.extend_from_slice(json) };
        out.extend_from_slice(&json[..key.start]);
        parts.iter().for_each(|part| out.extend_from_slice(part));
        out.extend_from_slice(&json[key.end..]);
    }

    pub fn bytes(&self) -> usize {
        self.items.iter().map(|item| item.native.json.len()).sum()
    }

    pub(super) fn has_same_items(&self, other: &Self) -> bool {
        self.items.iter().map(|item| &item.native).eq(other.items.iter().map(|item| &item.native))
    }

    /// Gives each item's JSON as the server wrote it.
    pub(super) fn raw_items(&self) -> Vec<String> {
        self.items.iter().map(|item| String::from_utf8_lossy(&item.native.json).into_owned()).collect()
    }
}
