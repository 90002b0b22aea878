use bytes::Buf;
use serde_json::Value;

use super::{for_seeds, message, parse, path, pick, value};
use crate::wire::Field;

#[test]
fn edits_do_what_the_same_edits_of_a_tree_do() {
    let fields = [Field::Id, Field::Name, Field::IsError, Field::Uri, Field::MetaProgressToken, Field::LogLevel];
    for_seeds(2000, |rng| {
        let text = message(rng);
        let (parsed, mut tree) = (parse(&text).unwrap(), serde_json::from_str::<Value>(&text).unwrap());
        let mut edit = parsed.edit();
        for field in fields {
            let mut parents = path(&parsed, field);
            let key = parents.pop().unwrap();
            match pick(rng, &["set", "remove", "keep"]) {
                "set" => {
                    let raw = value(rng, 1);
                    edit.set(field, &raw);
                    parents.iter().fold(&mut tree, |tree, key| &mut tree[key])[key] = raw.parse().unwrap();
                }
                "remove" => {
                    edit.remove(field);
                    let parent = parents.iter().try_fold(&mut tree, |tree, key| tree.get_mut(key));
                    parent.map(|parent| parent.as_object_mut().unwrap().remove(key));
                }
                _ => {}
            }
        }
        let edited = edit.finish().one_line().into_bytes();
        assert_eq!(serde_json::from_slice::<Value>(&edited).unwrap(), tree, "{text}");
        assert!(!edited.contains(&b'\n') && !edited.contains(&b'\r'));
    });
}

#[test]
fn setting_fields_to_their_own_values_changes_no_byte() {
    for_seeds(500, |rng| {
        let text = message(rng);
        let parsed = parse(&text).unwrap();
        let mut edit = parsed.edit();
        for field in [Field::Id, Field::Name, Field::MetaProgressToken] {
            parsed.get(field).map(|raw| edit.set(field, raw));
        }
        assert_eq!(edit.finish().into_bytes(), text.trim());
    });
}

#[test]
fn a_large_value_is_shared_and_not_copied() {
    let large = format!("\"{}\"", "x".repeat(1 << 20));
    let reply = parse(format!(r#"{{"jsonrpc":"2.0","result":{{"structuredContent":{large}}},"id":1}}"#)).unwrap();
    let line = reply.edit().set_number(Field::Id, 22).wrap(Field::StructuredContent, "[", "]").finish().into_line();
    let original = reply.bytes().as_ptr_range();
    let copied = line.pieces().iter().filter(|piece| !original.contains(&piece.as_ptr()));
    assert!(copied.map(|piece| piece.len()).sum::<usize>() < 100);
    let expected = format!("{{\"jsonrpc\":\"2.0\",\"result\":{{\"structuredContent\":[{large}]}},\"id\":22}}\n");
    let mut rest = line.clone();
    rest.advance(100);
    assert!(line.into_bytes() == expected && rest.into_bytes() == expected[100..]);
}

#[test]
fn a_field_replaces_null_parents_but_not_a_result_of_another_type() {
    let tagged = |text| parse(text).unwrap().edit().set(Field::MetaProgressToken, "1").finish().into_bytes();
    let expected = r#"{"jsonrpc":"2.0","method":"m","params":{"_meta":{"progressToken":1}}}"#;
    assert_eq!(tagged(r#"{"jsonrpc":"2.0","method":"m","params":null}"#), expected);
    assert_eq!(tagged(r#"{"jsonrpc":"2.0","id":1,"result":[2]}"#), r#"{"jsonrpc":"2.0","id":1,"result":[2]}"#);
}
