//! Writes the table of an imported server, and the comment above it that says where it came from.

use std::fmt;
use std::time::Duration;

use serde_json::{Value, json};

use super::digest::digest;
use super::draft::Draft;
use super::entry::scalar;
use super::ours;
use super::syntax::{Members, inline};

/// These keys decide whether two servers are the same. They are written in this order.
pub const IDENTITY_KEYS: &[&str] =
    &["command", "args", "cwd", "env", "env_file", "url", "headers", "client_cert", "allow_tools", "deny_tools"];
/// These say how a hosted server is reached. They do not tell servers apart, and a value in our config stays.
pub const CONNECTION_KEYS: &[&str] = &["proxy", "ca_file"];

/// The comment above each server that we add begins with this.
pub const ORIGIN: &str = "# From ";

#[derive(Clone, Debug)]
pub struct Addition {
    pub draft: Draft,
    /// This names the client and its file.
    pub origin: String,
}

/// This is what the comment above an imported server says, as in `# From ORIGIN, written 0a1b2c3d off, entry 4e5f6a7b`.
#[derive(Clone, Debug, PartialEq)]
pub struct Provenance {
    pub origin: String,
    /// This is the digest of the launch keys as import wrote them. The first release's comments have none.
    pub written: Option<String>,
    /// This is true if import disabled the server, and not the user.
    pub is_off: bool,
    /// This is the digest of the entry's identity.
    pub entry: String,
}

impl Provenance {
    pub fn of(Addition { draft, origin }: &Addition) -> Self {
        Self {
            origin: origin.clone(),
            written: Some(digest(&draft.launch)),
            is_off: !draft.is_enabled(),
            entry: digest(&draft.identity),
        }
    }

    pub fn parse(comment: &str) -> Option<Self> {
        let (rest, entry) = comment.strip_prefix(ORIGIN)?.rsplit_once(", entry ")?;
        let (rest, is_off) = rest.strip_suffix(" off").map_or((rest, false), |rest| (rest, true));
        let (origin, written) = rest.rsplit_once(", written ").map_or((rest, None), |(origin, it)| (origin, Some(it)));
        Some(Self { origin: origin.into(), written: written.map(String::from), is_off, entry: entry.into() })
    }

    /// Tells whether a server's launch keys are still as import wrote them.
    pub fn describes(&self, server: &str, table: &Members) -> bool {
        digest(&identity(server, table)) == *self.written.as_ref().unwrap_or(&self.entry)
    }
}

impl fmt::Display for Provenance {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let written = self.written.as_ref().map(|digest| format!(", written {digest}")).unwrap_or_default();
        let off = if self.is_off { " off" } else { "" };
        write!(formatter, "{ORIGIN}{}{written}{off}, entry {}", self.origin, self.entry)
    }
}

/// Lists the keys of a new server's table, in the order in which they are written.
pub fn table(draft: &Draft) -> Vec<(&'static str, Value)> {
    let launch = IDENTITY_KEYS.iter().chain(CONNECTION_KEYS).map(|key| (*key, draft.launch.get(*key).cloned()));
    let settings = [
        ("transport", draft.sse.then(|| json!("sse"))),
        ("scope", Some(json!("client"))),
        ("environment", Some(json!("agent"))),
        ("call_timeout", Some(duration(draft.our_call_timeout()))),
        ("start_timeout", draft.start_timeout.map(duration)),
        ("enabled", (!draft.is_enabled()).then_some(json!(false))),
    ];
    launch.chain(settings).filter_map(|(key, value)| Some((key, value?))).collect()
}

/// Returns the text of a new server's table, under its comment.
pub fn block(name: &str, addition: &Addition) -> String {
    let lines: String = table(&addition.draft).iter().map(|(key, value)| line(key, value)).collect();
    format!("\n{}\n[servers.{name}]\n{lines}", Provenance::of(addition))
}

pub fn line(key: &str, value: &Value) -> String {
    inline(value).map(|value| format!("{key} = {value}\n")).unwrap_or_default()
}

/// Writes a duration in the largest single unit that is exact.
pub fn duration(duration: Duration) -> Value {
    let milliseconds = duration.as_millis();
    let units = [(3_600_000, "h"), (60_000, "m"), (1000, "s")];
    let exact = units
        .into_iter()
        .find(|(size, unit)| milliseconds.is_multiple_of(*size) && (milliseconds > *size || *unit == "s"));
    exact.map_or(format!("{milliseconds}ms"), |(size, unit)| format!("{}{unit}", milliseconds / size)).into()
}

/// Reduces a table of our config to the form of a draft's identity, so that the two can be compared.
pub fn identity(name: &str, table: &Members) -> Members {
    let is_empty = |value: &Value| *value == Value::Array(Vec::new()) || *value == Value::Object(Members::new());
    let members = IDENTITY_KEYS.iter().filter_map(|key| Some((*key, table.get(*key)?)));
    let identifying = members.filter(|(key, value)| match *key {
        "env_file" => **value != ours::env_file(name),
        "allow_tools" => true,
        _ => !is_empty(value),
    });
    identifying.map(|(key, value)| (key.to_owned(), with_strings(value))).collect()
}

fn with_strings(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(with_strings).collect(),
        Value::Object(members) => members.iter().map(|(key, value)| (key.clone(), with_strings(value))).collect(),
        _ => scalar(value).into(),
    }
}
