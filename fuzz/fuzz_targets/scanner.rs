#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src/wire/mod.rs"]
mod wire;

use bytes::Bytes;
use serde_json::Value;
use serde_json::value::RawValue;
use wire::spans::SpanScanner;
use wire::{Field, Kind, Message, PartialEnvelope, WireErrorKind};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    let is_json = serde_json::from_slice::<&RawValue>(text).is_ok();
    let bytes = Bytes::copy_from_slice(text);
    assert_eq!(wire::batch(&bytes).is_some() && str::from_utf8(text).is_ok(), is_json && text.trim_ascii()[0] == b'[');
    check_in_pieces(text);
    match Message::parse(bytes) {
        Ok(message) => {
            assert!(is_json);
            check_id_is_found(&message);
            check_edit(&message);
        }
        Err(malformed) => match malformed.kind {
            WireErrorKind::Encoding | WireErrorKind::Syntax(_) => assert!(!is_json),
            WireErrorKind::Envelope(_) => assert!(is_json),
            WireErrorKind::Ambiguous(_) => {}
        },
    }
});

/// A text that is scanned as it arrives gets the same verdict and the same spans, wherever it is cut.
fn check_in_pieces(text: &[u8]) {
    let whole = SpanScanner::default().finish(text);
    let mut byte_by_byte = SpanScanner::default();
    for cut in 0..=text.len() {
        let mut in_two = SpanScanner::default();
        in_two.advance(&text[..cut]);
        assert_eq!(in_two.finish(text), whole, "cut at {cut}");
        byte_by_byte.advance(&text[..cut]);
    }
    assert_eq!(byte_by_byte.finish(text), whole);
}

/// In a longer message, the id may be past the length that the search keeps.
fn check_id_is_found(message: &Message) {
    if message.bytes().len() < 256 {
        let expected = message.id().filter(|&id| id != b"null");
        assert_eq!(PartialEnvelope::of(message.bytes()).id.as_ref().map(String::as_bytes), expected);
    }
}

fn check_edit(message: &Message) {
    let edited = message.edit().set(Field::Id, "7").remove(Field::Name).set(Field::MetaProgressToken, "8").finish();
    let edited = edited.one_line().into_bytes();
    assert_eq!(Message::parse(edited.clone()).unwrap().id(), Some(&b"7"[..]));

    // A tree cannot hold all that the scanner accepts, such as a lone surrogate.
    let Ok(mut tree) = serde_json::from_slice::<Value>(message.bytes()) else { return };
    tree["id"] = 7.into();
    let body = match message.kind() {
        Kind::Request | Kind::Notification => &mut tree["params"],
        Kind::Result => &mut tree["result"],
        Kind::Error => &mut tree["error"],
    };
    if body.is_object() || message.kind() != Kind::Result {
        body.as_object_mut().map(|body| body.remove("name"));
        if !body["_meta"].is_object() {
            body["_meta"] = Value::Null;
        }
        body["_meta"]["progressToken"] = 8.into();
    }
    assert_eq!(serde_json::from_slice::<Value>(&edited).unwrap(), tree);
}
