//! This build reads what the first release stored and exchanged. See tests/fixtures/README.md.

mod stored;
mod transcripts;

use std::path::{Path, PathBuf};

use crate::harness::*;

/// The fixtures were captured in this folder.
const CAPTURED_HOME: &str = "/tmp/mcpwarden-fixture";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1").join(name)
}

/// Reads a fixture as if it had been captured in this lab.
fn read_fixture(lab: &Lab, name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap().replace(CAPTURED_HOME, lab.dir().to_str().unwrap())
}

/// Says whether `new` has all that `released` has. A later build may add fields, at any depth.
fn keeps_all_of(new: &Value, released: &Value) -> bool {
    match (new, released) {
        (Value::Object(new), Value::Object(released)) => {
            released.iter().all(|(key, released)| new.get(key).is_some_and(|new| keeps_all_of(new, released)))
        }
        (Value::Array(new), Value::Array(released)) => {
            new.len() == released.len() && new.iter().zip(released).all(|(new, released)| keeps_all_of(new, released))
        }
        _ => new == released,
    }
}

/// Parses JSON values that follow one another, whether or not each has one line.
fn json_values(text: &str) -> Value {
    serde_json::Deserializer::from_str(text).into_iter::<Value>().map(Result::unwrap).collect()
}
