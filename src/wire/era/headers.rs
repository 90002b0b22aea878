//! The HTTP headers in which a modern request repeats parts of its body.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use super::Method;
use crate::wire::object::at;
use crate::wire::{Message, json};

pub const VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub const NAME: HeaderName = HeaderName::from_static("mcp-name");
const PARAM_PREFIX: &str = "mcp-param-";
const MARK: &str = "x-mcp-header";

/// Says which header is missing or differs from the body.
#[derive(Debug, PartialEq)]
pub struct Mismatch(pub HeaderName);

pub fn encode(text: &str) -> Option<HeaderValue> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~')) && text.trim() == text;
    if is_plain && encoded_part(text).is_none() {
        return HeaderValue::from_str(text).ok();
    }
    HeaderValue::try_from(format!("=?base64?{}?=", BASE64.encode(text))).ok()
}

fn decode(text: &str) -> Option<Cow<'_, str>> {
    match encoded_part(text) {
        Some(encoded) => String::from_utf8(BASE64.decode(encoded).ok()?).ok().map(Cow::Owned),
        None => Some(text.into()),
    }
}

fn encoded_part(text: &str) -> Option<&str> {
    text.strip_prefix("=?base64?")?.strip_suffix("?=")
}

/// A header that is sent twice counts as absent, since two readers could each take a different value.
fn only_value<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    let mut values = headers.get_all(name).iter();
    let first = values.next()?;
    if values.next().is_some() { None } else { first.to_str().ok() }
}

pub fn check(headers: &HeaderMap, name: HeaderName, body: &str) -> Result<(), Mismatch> {
    if only_value(headers, &name) == Some(body) { Ok(()) } else { Err(Mismatch(name)) }
}

pub fn check_subject(headers: &HeaderMap, request: &Message, method: Method) -> Result<(), Mismatch> {
    let Some(subject) = method.subject().and_then(|field| request.text(field)) else { return Ok(()) };
    if only_value(headers, &NAME).and_then(decode) == Some(subject) { Ok(()) } else { Err(Mismatch(NAME)) }
}

/// Copies the `Mcp-Param-*` headers. No other header of an agent's reaches a server.
pub fn params(headers: &HeaderMap) -> HeaderMap {
    let mut params = HeaderMap::new();
    for (name, value) in headers.iter().filter(|(name, _)| name.as_str().starts_with(PARAM_PREFIX)) {
        params.append(name, value.clone());
    }
    params
}

/// Describes an argument that a tool's schema marks with `x-mcp-header`, to be repeated in a header.
#[derive(Clone, Debug, PartialEq)]
pub struct HeaderMark {
    pub header: HeaderName,
    path: Vec<String>,
}

impl HeaderMark {
    /// Finds the marks in an input schema, or says why they are invalid.
    pub fn all_in(schema: &[u8]) -> Result<Vec<Self>, &'static str> {
        let mut marks = Vec::new();
        if memchr::memmem::find(schema, MARK.as_bytes()).is_some() {
            // Parsing also bounds the depth of the walk.
            let schema =
                serde_json::from_slice(schema).map_err(|_| "its schema cannot be searched for header marks")?;
            collect(&schema, Some(&[]), &mut marks)?;
        }
        Ok(marks)
    }

    pub fn value(&self, arguments: &[u8]) -> Option<HeaderValue> {
        encode(&self.text(arguments)?)
    }

    pub fn check(&self, headers: &HeaderMap, arguments: &[u8]) -> Result<(), Mismatch> {
        let sent = only_value(headers, &self.header).and_then(decode);
        let is_number = at(arguments, &self.path).is_some_and(|raw| matches!(raw, [b'-' | b'0'..=b'9', ..]));
        let agrees = match (self.text(arguments), sent) {
            (Some(body), Some(sent)) => body == sent || is_number && body == whole_number(&sent),
            (Some(_), None) => false,
            (None, _) => !headers.contains_key(&self.header),
        };
        if agrees { Ok(()) } else { Err(Mismatch(self.header.clone())) }
    }

    fn text<'a>(&self, arguments: &'a [u8]) -> Option<Cow<'a, str>> {
        match at(arguments, &self.path)? {
            [b'{' | b'[', ..] => None,
            raw @ [b'"', ..] => json::string(raw),
            raw => str::from_utf8(raw).ok().map(whole_number),
        }
    }
}

/// Writes a whole number in its plain form, so that `42.0` and `4.2e1` both become `42`.
fn whole_number(text: &str) -> Cow<'_, str> {
    let number = text.contains(['.', 'e', 'E']).then(|| text.parse::<f64>().ok()).flatten();
    number.filter(|number| number.fract() == 0.0).map_or(text.into(), |number| number.to_string().into())
}

/// Walks a schema for marks. `path` is `None` once any step from the root was not into `properties`.
fn collect(schema: &Value, path: Option<&[String]>, marks: &mut Vec<HeaderMark>) -> Result<(), &'static str> {
    if let Some(alternatives) = schema.as_array() {
        return alternatives.iter().try_for_each(|alternative| collect(alternative, None, marks));
    }
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        let mut named = value.as_object().into_iter().flatten();
        match keyword.as_str() {
            MARK => marks.push(mark(schema, value, path, marks)?),
            "properties" => named.try_for_each(|(name, property)| {
                let path = path.map(|path| [path, std::slice::from_ref(name)].concat());
                collect(property, path.as_deref(), marks)
            })?,
            "$defs" | "definitions" | "patternProperties" | "dependentSchemas" => {
                named.try_for_each(|(_, inner)| collect(inner, None, marks))?;
            }
            "default" | "const" | "enum" | "examples" => {}
            _ => collect(value, None, marks)?,
        }
    }
    Ok(())
}

fn mark(
    property: &Value,
    name: &Value,
    path: Option<&[String]>,
    others: &[HeaderMark],
) -> Result<HeaderMark, &'static str> {
    let path = path.filter(|path| !path.is_empty()).ok_or("a header mark is not on a plain property")?;
    let name = name.as_str().filter(|name| !name.is_empty());
    let header = name.and_then(|name| HeaderName::try_from(format!("{PARAM_PREFIX}{name}")).ok());
    let header = header.ok_or("a header mark is no valid header name")?;
    let types = property["type"].as_array().map_or(std::slice::from_ref(&property["type"]), Vec::as_slice);
    if !types.iter().all(|kind| matches!(kind.as_str(), Some("string" | "integer" | "boolean" | "null"))) {
        return Err("a header mark is on a property that is no string, integer or boolean");
    }
    if others.iter().any(|other| other.header == header) {
        return Err("two header marks have the same name");
    }
    Ok(HeaderMark { header, path: path.to_vec() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn marks(properties: Value) -> Result<Vec<HeaderMark>, &'static str> {
        HeaderMark::all_in(json!({"type": "object", "properties": properties}).to_string().as_bytes())
    }

    #[test]
    fn any_text_survives_a_header_and_plain_text_stays_plain() {
        for text in ["us-west1", "", "Hello, 世界", " padded ", "a\r\nInjected: 1", "=?base64?literal?="] {
            let value = encode(text).unwrap();
            assert_eq!(decode(value.to_str().unwrap()).as_deref(), Some(text));
        }
        assert_eq!(encode("us-west1").unwrap(), "us-west1");
        assert_eq!(encode(" padded ").unwrap(), "=?base64?IHBhZGRlZCA=?=");
    }

    #[test]
    fn each_kind_of_invalid_mark_is_refused() {
        let marked = |kind: &str, name: &str| json!({"type": kind, "x-mcp-header": name});
        for properties in [
            json!({"a": marked("string", "")}),
            json!({"a": marked("string", "two words")}),
            json!({"a": marked("number", "A")}),
            json!({"a": marked("string", "Same"), "b": marked("string", "sAME")}),
            json!({"a": {"type": "array", "items": marked("string", "A")}}),
            json!({"a": {"anyOf": [marked("string", "A")]}}),
        ] {
            assert!(marks(properties.clone()).is_err(), "{properties}");
        }
        assert_eq!(marks(json!({"x-mcp-header": {"default": marked("number", "")}})), Ok(Vec::new()));
    }

    #[test]
    fn a_nested_integer_is_compared_as_a_number() {
        let marks = marks(json!({"a": {"properties": {"b": {"type": "integer", "x-mcp-header": "N"}}}})).unwrap();
        let check = |sent: Option<&'static str>, arguments: &str| {
            let header = sent.map(|sent| (marks[0].header.clone(), HeaderValue::from_static(sent)));
            marks[0].check(&header.into_iter().collect(), arguments.as_bytes()).is_ok()
        };
        assert!(check(Some("42"), r#"{"a":{"b":42.0}}"#) && check(None, r#"{"a":{"b":null}}"#));
        assert!(!check(Some("43"), r#"{"a":{"b":42}}"#) && !check(None, r#"{"a":{"b":42}}"#));
        assert!(!check(Some("42"), "{}"));
    }
}
