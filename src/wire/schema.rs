//! Finds what a strict client would refuse in a JSON Schema. Such a client drops the whole list over one bad tool.

use super::json;
use super::object::is_object;

const TYPES: &[&str] = &["object", "array", "string", "number", "integer", "boolean", "null"];
/// Each of these keywords holds a subschema, or an array of them.
const APPLICATORS: &[&str] = &[
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "contentSchema",
];
/// Each of these holds subschemas under names, which may be any words, `type` among them.
const NAMED_SUBSCHEMAS: &[&str] =
    &["properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"];
/// Each level scans all that is below it again, so deeper subschemas are not looked at.
const MAX_DEPTH: usize = 64;
const MAX_QUOTED_BYTES: usize = 60;

/// Quotes the first `type` that JSON Schema does not have. Data, such as a `default` or an `enum`, may hold anything.
pub fn unknown_type(schema: &[u8]) -> Option<String> {
    let raw = find_unknown_type(schema, 0)?;
    Some(String::from_utf8_lossy(&raw[..raw.len().min(MAX_QUOTED_BYTES)]).into_owned())
}

fn find_unknown_type(schema: &[u8], depth: usize) -> Option<&[u8]> {
    if depth > MAX_DEPTH {
        return None;
    }
    let within = |subschema| find_unknown_type(subschema, depth + 1);
    json::members(schema).find_map(|(keyword, value)| match keyword.as_ref() {
        "type" if !names_types(value) => Some(value),
        keyword if APPLICATORS.contains(&keyword) && is_object(value) => within(value),
        keyword if APPLICATORS.contains(&keyword) => json::elements(value).find_map(within),
        keyword if NAMED_SUBSCHEMAS.contains(&keyword) => json::members(value).find_map(|(_, named)| within(named)),
        _ => None,
    })
}

fn names_types(value: &[u8]) -> bool {
    let is_type = |raw| json::string(raw).is_some_and(|name| TYPES.contains(&name.as_ref()));
    is_type(value) || json::elements(value).next().is_some() && json::elements(value).all(is_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_checked_wherever_a_subschema_stands() {
        let places = [
            r#"{"properties":{"a":{"items":@}}}"#,
            r#"{"items":[true,@]}"#,
            r#"{"$defs":{"default":{"anyOf":[{},@]}}}"#,
            r#"{"if":{"not":{"additionalProperties":@}}}"#,
        ];
        for place in places {
            for (kind, is_known) in [(r#""int""#, false), (r#"["string",1]"#, false), (r#"["string","null"]"#, true)] {
                let schema = place.replace('@', &format!(r#"{{"type":{kind}}}"#));
                assert_eq!(unknown_type(schema.as_bytes()).as_deref(), (!is_known).then_some(kind), "{schema}");
            }
        }
    }

    #[test]
    fn data_and_names_are_not_taken_for_types() {
        let schema = br#"{"properties":{"type":{"type":"object","default":{"type":"int"},"enum":[{"type":1}]}},
            "examples":[{"items":{"type":"x"}}],"const":{"type":"x"},"x-own":{"type":"x"},"dependencies":{"type":["a"]}}"#;
        assert_eq!(unknown_type(schema), None);
    }

    #[test]
    fn a_type_is_checked_only_so_deep() {
        let at_depth = |depth| r#"{"not":"#.repeat(depth) + r#"{"type":"int"}"# + &"}".repeat(depth);
        let is_found = |depth| unknown_type(at_depth(depth).as_bytes()).is_some();
        assert_eq!([MAX_DEPTH, MAX_DEPTH + 1].map(is_found), [true, false]);
    }
}
