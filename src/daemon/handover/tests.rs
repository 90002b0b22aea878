//! The first release's handovers are read whole. See tests/fixtures/README.md.

use serde_json::{Value, json};

use super::Handover;

/// A log's size is counted again from its lines, and its rate limit lasts only a second.
const NOT_NEEDED: [&str; 2] = ["/log/bytes", "/log/offered"];

fn released_handovers() -> Vec<Value> {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/v1/handovers");
    let files = std::fs::read_dir(folder).unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap());
    let handovers: Vec<Value> = files.map(|bytes| serde_json::from_slice(&bytes).unwrap()).collect();
    assert!(!handovers.is_empty());
    handovers
}

fn read_and_write(handover: &Value) -> anyhow::Result<Value> {
    let read = Handover::read(handover.to_string().as_bytes())?;
    Ok(serde_json::from_slice(&serde_json::to_vec(&read)?)?)
}

/// Lists the paths of the values in `before` that `after` lacks or has changed.
fn losses(path: &str, before: &Value, after: &Value) -> Vec<String> {
    if NOT_NEEDED.iter().any(|ending| path.ends_with(ending)) {
        return Vec::new();
    }
    match (before, after) {
        // The servers that an agent has used are a set, which has no order.
        (Value::Array(before), Value::Array(after))
            if path.ends_with("/servers") && before.iter().all(|name| after.contains(name)) =>
        {
            Vec::new()
        }
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().flat_map(|(key, field)| losses(&format!("{path}/{key}"), field, &after[key])).collect()
        }
        (Value::Array(before), Value::Array(after)) if before.len() == after.len() => {
            let pairs = before.iter().zip(after).enumerate();
            pairs.flat_map(|(index, (before, after))| losses(&format!("{path}/{index}"), before, after)).collect()
        }
        _ if before == after => Vec::new(),
        _ => vec![path.to_owned()],
    }
}

#[test]
fn a_released_handover_that_is_read_and_written_again_loses_nothing() {
    for handover in released_handovers() {
        assert_eq!(losses("", &handover, &read_and_write(&handover).unwrap()), [] as [&str; 0]);
    }
}

#[test]
fn statistics_and_logs_that_are_missing_or_garbled_cost_nothing_else() {
    let expendable = [("/supervisor", "stats"), ("/supervisor", "events"), ("/supervisor/runners/0", "log")];
    for handover in released_handovers() {
        for (parent, field) in expendable {
            for replacement in [None, Some(json!("garbled")), Some(json!([{"lines": 7}]))] {
                let mut damaged = handover.clone();
                let fields = damaged.pointer_mut(parent).unwrap().as_object_mut().unwrap();
                fields.remove(field).unwrap();
                fields.extend(replacement.map(|garbled| (field.to_owned(), garbled)));
                let path = format!("{parent}/{field}");
                let written = read_and_write(&damaged).unwrap_or_else(|error| panic!("{path}: {error:#}"));
                let lost = losses("", &handover, &written);
                assert!(lost.iter().all(|lost| lost.starts_with(&path)), "{lost:?}");
            }
        }
    }
}

#[test]
fn a_handover_whose_connections_cannot_be_read_is_refused() {
    for mut handover in released_handovers() {
        handover["gateway"]["connections"][0] = json!({"Pigeon": {}});
        assert!(read_and_write(&handover).is_err());
    }
}

#[test]
fn a_handover_of_a_later_version_is_refused_with_both_versions() {
    let error = read_and_write(&json!({"version": 2})).unwrap_err();
    assert_eq!(error.to_string(), "the handover has version 2, and this binary reads up to 1");
}
