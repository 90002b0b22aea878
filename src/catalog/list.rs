//! One whole list of a server's, prepared so that serving it is little more than copying.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::names;
use crate::model::{Moment, ToolName};
use crate::wire::era::headers::Mark;
use crate::wire::era::{ListKind, translate};
use crate::wire::object::{at, text_at};
use crate::wire::{Era, json};

/// A list as the server gave it, with its pages joined.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    pub kind: ListKind,
    pub terms: Terms,
    /// Raw JSON.
    pub items: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub era: Era,
    /// Whether calls travel with `Mcp-Param-*` headers.
    pub needs_headers: bool,
    /// The server said that only this credential may see it.
    pub private: bool,
    /// A legacy list has none, and holds until its server announces a change.
    pub ttl: Option<Duration>,
    /// The result's other members, as a raw object.
    pub extra: String,
    /// When it was asked for.
    #[serde(skip)]
    pub fetched: Moment,
}

#[derive(Debug)]
pub struct List {
    pub kind: ListKind,
    pub terms: Terms,
    items: Vec<Arc<Item>>,
    by_key: HashMap<Arc<str>, Arc<Item>>,
    by_alias: HashMap<Arc<str>, Arc<Item>>,
}

#[derive(Debug)]
pub struct Item {
    /// Its name or URI, exactly.
    pub key: Arc<str>,
    pub label: ToolName,
    /// Its name on the fleet's endpoint. A tool that is left out there has none.
    pub alias: Option<Arc<str>>,
    pub marks: Vec<Mark>,
    /// A legacy tool that can only be called as a task.
    pub needs_task: bool,
    native: Form,
    translated: Option<Form>,
}

/// An item's JSON, and where its key's value stands in it.
#[derive(Debug, PartialEq)]
struct Form {
    json: Box<[u8]>,
    key: Range<usize>,
}

impl Form {
    fn of(raw: &[u8], kind: ListKind) -> Option<Self> {
        let value = json::member(raw, kind.key())?;
        let start = value.as_ptr().addr() - raw.as_ptr().addr();
        Some(Self { json: raw.into(), key: start..start + value.len() })
    }
}

impl List {
    /// Also says what was left out, and why.
    pub fn new(server: &str, listing: Listing) -> (Self, Vec<String>) {
        let Listing { kind, terms, items } = listing;
        let mut list =
            Self { kind, terms, items: Vec::new(), by_key: HashMap::default(), by_alias: HashMap::default() };
        let complaints = items.iter().filter_map(|raw| list.add(server, raw.as_bytes()).err()).collect();
        (list, complaints)
    }

    fn add(&mut self, server: &str, raw: &[u8]) -> Result<(), String> {
        let (kind, era) = (self.kind, self.terms.era);
        let keyed = text_at(raw, &[kind.key()]).zip(Form::of(raw, kind));
        let (key, native) = keyed.ok_or_else(|| format!("an item with no \"{}\" is not listed", kind.key()))?;
        if self.by_key.contains_key(key.as_ref()) {
            return Ok(());
        }
        let (label, key) = (ToolName::new(&key), Arc::from(key));
        let mut item = Item { key, label, alias: None, marks: Vec::new(), needs_task: false, native, translated: None };
        let mut fits_fleet = kind.is_named();
        if kind == ListKind::Tools {
            let schema = at(raw, &["inputSchema"]).unwrap_or_default();
            item.marks = match Mark::all_in(schema) {
                Err(why) if self.terms.needs_headers => return Err(format!("{} is not listed: {why}", item.label)),
                marks => marks.unwrap_or_default(),
            };
            item.translated = translate::tool(raw, era).and_then(|json| Form::of(&json, kind));
            item.needs_task = text_at(raw, &["execution", "taskSupport"]).as_deref() == Some("required");
            fits_fleet = translate::is_object_schema(schema);
        }
        let aliases = if fits_fleet { self.free_aliases(server, &item.key) } else { Vec::new() };
        item.alias = aliases.first().cloned();
        let item = Arc::new(item);
        self.by_alias.extend(aliases.into_iter().map(|alias| (alias, item.clone())));
        self.by_key.insert(item.key.clone(), item.clone());
        self.items.push(item.clone());
        match (kind.is_named(), fits_fleet, &item.alias) {
            (true, false, _) => {
                Err(format!("{} is left out of /mcp: its input schema is no object schema", item.label))
            }
            (true, true, None) => Err(format!("{} is left out of /mcp: its name there is taken", item.label)),
            _ => Ok(()),
        }
    }

    /// The name to show first. The shortened one is kept in reserve where another server could take the plain one.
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
        let Form { json, key } = item.translated.as_ref().filter(|_| agent != self.terms.era).unwrap_or(&item.native);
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

    pub(super) fn listing(&self) -> Listing {
        let items = self.items.iter().map(|item| String::from_utf8_lossy(&item.native.json).into_owned()).collect();
        Listing { kind: self.kind, terms: self.terms.clone(), items }
    }
}
