//! Reads a server's `canary` table.

use serde_json::{Map, Number, Value as Json};
use toml_edit::{Item, TableLike, Value};

use super::entry::Entry;
use super::shape::Scalar;
use super::{Server, secrets};

const WANTED: &str = "a table of the tool's arguments, such as { id = 1 }";

/// A tool's arguments are written as a table, or as JSON in a string, which can also say `null`.
pub struct ToolArguments;

impl Scalar for ToolArguments {
    type Value = String;

    fn parse(entry: &Entry) -> Result<String, String> {
        if let Some(json) = entry.item().as_str() {
            serde_json::from_str::<Map<_, _>>(json).map_err(|error| format!("expected {WANTED}, or JSON: {error}"))?;
            // A message on stdio is one line. JSON can break a line only between its tokens.
            return Ok(json.trim().replace(['\n', '\r'], " "));
        }
        let table = entry.item().as_table_like().ok_or_else(|| entry.expected(WANTED))?;
        Ok(object(table)?.to_string())
    }

    fn show(_: &String) -> String {
        secrets::MASK.into()
    }
}

fn object(table: &dyn TableLike) -> Result<Json, String> {
    table.iter().map(|(name, member)| Ok((name, item(member)?))).collect()
}

fn item(item: &Item) -> Result<Json, String> {
    match item {
        Item::None => Ok(Json::Null),
        Item::Value(one) => value(one),
        Item::Table(table) => object(table),
        Item::ArrayOfTables(tables) => tables.iter().map(|table| object(table)).collect(),
    }
}

fn value(toml: &Value) -> Result<Json, String> {
    Ok(match toml {
        Value::String(text) => text.value().as_str().into(),
        Value::Integer(number) => (*number.value()).into(),
        Value::Float(number) => Number::from_f64(*number.value()).ok_or("JSON has no inf or nan")?.into(),
        Value::Boolean(flag) => (*flag.value()).into(),
        Value::Datetime(time) => time.value().to_string().into(),
        Value::Array(items) => items.iter().map(value).collect::<Result<_, _>>()?,
        Value::InlineTable(table) => object(table)?,
    })
}

/// `[defaults]` may set a canary's `interval` alone. A server that names no tool then has no canary.
pub fn drop_if_unused(server: &mut Server, entry: &Entry) {
    if entry.get("canary").is_none() {
        server.canary.take_if(|canary| canary.tool.is_empty());
    }
}
