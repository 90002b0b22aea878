use serde_json::Value;
use serde_json::value::RawValue;

use super::{for_seeds, message, parse, path, pick, value};
use crate::wire::scan::Scanner;
use crate::wire::{Field, Kind, WireErrorKind, batch, json};

fn is_valid(text: &[u8]) -> bool {
    let mut scanner = Scanner::new(text);
    scanner.value().is_ok() && scanner.end().is_ok() && str::from_utf8(text).is_ok()
}

fn error_kind(text: &str) -> WireErrorKind {
    parse(text).unwrap_err().kind
}

#[test]
fn the_scanner_agrees_with_serde_json_on_damaged_text() {
    for_seeds(4000, |rng| {
        let mut text = message(rng).into_bytes();
        for _ in 0..rng.usize(..3) {
            let (at, byte) = (rng.usize(..text.len()), pick(rng, b"\"\\{}[],:0-.eu \n\x00\x1f\xff"));
            match rng.usize(..3) {
                0 => text[at] = byte,
                1 => text.insert(at, byte),
                _ => drop(text.remove(at)),
            }
        }
        let expected = serde_json::from_slice::<&RawValue>(&text).is_ok();
        assert_eq!(is_valid(&text), expected, "{}", String::from_utf8_lossy(&text));
        assert!(expected || parse(&text).is_err());
    });
}

#[test]
fn a_special_byte_is_found_wherever_it_stands_in_a_long_string() {
    for at in 1..400 {
        for special in [b'"', b'\\', 0, 0x1f] {
            let mut text = format!("\"{}\"", "x".repeat(400)).into_bytes();
            text[at] = special;
            assert!(!is_valid(&text), "{special} at {at}");
        }
    }
}

#[test]
fn every_escape_is_judged_as_serde_json_does_wherever_a_block_ends() {
    for padding in 55..70 {
        for escape in (0..=0x7f).map(|letter| format!("\\{}00e9", char::from(letter))).chain(["\\u00e".into()]) {
            let text = format!("[\"{}{escape}\",\"\"]", "x".repeat(padding));
            assert_eq!(is_valid(text.as_bytes()), serde_json::from_str::<&RawValue>(&text).is_ok(), "{text}");
        }
    }
}

#[test]
fn every_field_is_what_serde_json_finds_there() {
    for_seeds(1000, |rng| {
        let text = message(rng);
        let (parsed, tree) = (parse(&text).unwrap(), serde_json::from_str::<Value>(&text).unwrap());
        for &field in Field::ALL {
            let expected = path(&parsed, field).into_iter().try_fold(&tree, |tree, key| tree.get(key));
            let found = parsed.get(field).map(|raw| serde_json::from_slice::<Value>(raw).unwrap());
            assert_eq!(found.as_ref(), expected, "{field:?} in {text}");
        }
    });
}

#[test]
fn walking_raw_json_finds_what_serde_json_does() {
    fn rebuild(raw: &[u8]) -> Value {
        match raw[0] {
            b'{' => json::members(raw).map(|(key, value)| (key, rebuild(value))).collect(),
            b'[' => json::elements(raw).map(rebuild).collect(),
            b'"' => json::string(raw).unwrap().into(),
            _ => serde_json::from_slice(raw).unwrap(),
        }
    }
    for_seeds(1000, |rng| {
        let text = value(rng, 4);
        assert_eq!(rebuild(text.as_bytes()), serde_json::from_str::<Value>(&text).unwrap());
    });
}

#[test]
fn what_typed_parsers_refuse_or_round_is_kept_exactly() {
    let deep = "[{\"a\":".repeat(200_000) + "0" + &"}]".repeat(200_000);
    for result in [r#""\ud800""#, "1e400", "123456789012345678901234567890", &deep] {
        let reply = parse(format!(r#"{{"jsonrpc":"2.0","result":{result},"id":1}}"#)).unwrap();
        assert_eq!(reply.get(Field::Result), Some(result.as_bytes()));
    }
    assert!(!is_valid(format!("{}}}", &deep[..deep.len() - 1]).as_bytes()));
}

#[test]
fn a_key_that_parsers_would_disagree_on_is_refused() {
    let call = |params: &str| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
    for twin in ["name", r"n\u0061me", "Name", r"name\u0000x"] {
        assert_eq!(
            error_kind(&call(&format!(r#"{{"name":"read","{twin}":"delete"}}"#))),
            WireErrorKind::Ambiguous(Field::Name)
        );
    }
    assert_eq!(error_kind(&call(r#"{},"paramſ":{}"#)), WireErrorKind::Ambiguous(Field::Params));
    assert_eq!(error_kind(&call(r#"{},"id":2"#)), WireErrorKind::Ambiguous(Field::Id));
    assert!(parse(call(r#"{"arguments":{"name":1,"name":2,"Name":3}}"#)).is_ok());
    assert!(parse(r#"{"jsonrpc":"2.0","id":1,"result":{"Status":1,"status":2}}"#).is_ok());
}

#[test]
fn the_envelope_decides_the_kind() {
    let kind = |members: &str| parse(format!(r#"{{"jsonrpc":"2.0",{members}}}"#)).ok().map(|message| message.kind());
    assert_eq!(kind(r#""id":"a","method":"m""#), Some(Kind::Request));
    assert_eq!(kind(r#""method":"m","params":null"#), Some(Kind::Notification));
    assert_eq!(kind(r#""id":1,"result":null,"error":null"#), Some(Kind::Result));
    assert_eq!(kind(r#""id":null,"result":null,"error":{}"#), Some(Kind::Error));
    let invalid = [
        r#""id":1"#,
        r#""result":{}"#,
        r#""id":null,"method":"m""#,
        r#""id":[],"method":"m""#,
        r#""id":1,"method":7"#,
        r#""id":1,"method":"m","params":["delete"]"#,
        r#""id":1,"method":"m","result":{}"#,
        r#""id":1,"result":{},"error":{}"#,
    ];
    assert_eq!(invalid.map(kind), [None; 8]);
    assert_eq!(parse(r#"{"jsonrpc":"2.0","method":"tools\/call"}"#).unwrap().method(), "tools/call");
}

#[test]
fn a_broken_message_still_gives_its_id_and_code() {
    let broken = parse(r#"{"jsonrpc":"2.0","result":{"id":1,"x":NaN},"id":"seven"}"#).unwrap_err();
    assert_eq!((broken.code(), broken.remains.id.as_deref()), (-32700, Some("\"seven\"")));
    let log_line = parse(r#"{"id":3,"error":"disk"}"#).unwrap_err();
    assert_eq!((log_line.code(), log_line.remains.is_reply()), (-32600, false));
}

#[test]
fn only_one_whole_array_is_a_batch() {
    let elements = |text: &'static str| batch(&text.into()).map(Iterator::collect::<Vec<_>>);
    assert_eq!(elements(r#" [{"a":[1]} , 2]"#).unwrap(), [r#"{"a":[1]}"#, "2"]);
    assert_eq!(["[INFO] up", "[1] 2", "{}"].map(elements), [None, None, None]);
}
