//! The stored form of a frame.
//!
//! A frame is a JSON object with a [patch](super::patch) for each row that has changed, and one for the rest of the
//! snapshot. The first frame of a chain has them all in full. A row is held as it is on the control socket, where
//! fields are only ever added, so a new field is recorded and shown with no change here.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::patch;
use crate::snapshot::{Row, Snapshot};

pub const VERSION: i64 = 1;
/// A chain of frames is ended when its patches come to this much, which keeps a seek quick.
pub const MAX_PATCH_BYTES: usize = 1280 << 10;
pub const MAX_PATCHES: usize = 500;
/// We write no chain that comes near these. They bound the memory that a foreign one can take.
pub const MAX_CHAIN_BYTES: usize = 16 << 20;
const MAX_BYTES_OF_A_ROW: usize = 2 << 20;
const MAX_ROWS: usize = 20_000;

/// No row has this key, since no server has an empty name.
const REST: &str = "";

/// Gives the whole of a snapshot, or how it differs from the one before. The words of errors are left out.
pub fn encode(old: Option<&Snapshot>, new: &Snapshot) -> serde_json::Result<String> {
    let mut patches = BTreeMap::new();
    let mut add = |key: String, old: Option<Value>, new: Value| {
        let patch = match old {
            Some(old) => patch::between(&old, &new),
            None => Some(patch::replacement(new)),
        };
        patches.extend(patch.map(|patch| (key, patch)));
    };
    add(REST.into(), old.map(rest).transpose()?, rest(new)?);
    for row in &new.servers {
        let was = old.and_then(|old| find(old, row));
        if !was.is_some_and(|was| Arc::ptr_eq(was, row)) {
            add(row.key.to_string(), was.map(|was| stored(was)).transpose()?, stored(row)?);
        }
    }
    let removed = old.iter().flat_map(|old| &old.servers).filter(|row| find(new, row).is_none());
    patches.extend(removed.map(|row| (row.key.to_string(), patch::removal())));
    serde_json::to_string(&patches)
}

fn find<'a>(snapshot: &'a Snapshot, row: &Row) -> Option<&'a Arc<Row>> {
    snapshot.servers.get(snapshot.servers.binary_search_by(|other| other.key.cmp(&row.key)).ok()?)
}

fn rest(snapshot: &Snapshot) -> serde_json::Result<Value> {
    serde_json::to_value(Snapshot { servers: Vec::new(), events: Vec::new(), ..snapshot.clone() })
}

fn stored(row: &Row) -> serde_json::Result<Value> {
    let mut row = row.clone();
    row.withhold_error_text();
    serde_json::to_value(row)
}

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a recorded frame is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("a recorded frame is larger than any that mcpwarden writes")]
    TooLarge,
}

/// The frames from a full one up to the one that is wanted, as each row's patches in order.
pub struct Chain<'a>(BTreeMap<String, Vec<&'a RawValue>>);

impl<'a> Chain<'a> {
    pub fn parse(frames: &'a [String]) -> Result<Self, FrameError> {
        let mut parts = BTreeMap::<String, Vec<&RawValue>>::new();
        for frame in frames {
            for (key, patch) in serde_json::from_str::<BTreeMap<String, &RawValue>>(frame)? {
                parts.entry(key).or_default().push(patch);
                if parts.len() > MAX_ROWS {
                    return Err(FrameError::TooLarge);
                }
            }
        }
        Ok(Self(parts))
    }

    /// Its `now` and `wall` are those of the last frame, and it has no events.
    pub fn snapshot(&self) -> Result<Snapshot, FrameError> {
        let (mut snapshot, mut rows) = (Snapshot::default(), Vec::new());
        for (key, patches) in &self.0 {
            match fold(patches)? {
                Some(value) if key == REST => snapshot = with_defaults(value)?,
                Some(value) => rows.push(Arc::new(with_defaults::<Row>(value)?)),
                None => {}
            }
        }
        rows.sort_by(|one, other| one.key.cmp(&other.key));
        rows.dedup_by(|one, other| one.key == other.key);
        Ok(Snapshot { servers: rows, events: Vec::new(), ..snapshot })
    }

    /// Gives one full frame that stands for the chain, and that the patches which follow it still fit.
    pub fn flatten(&self) -> Result<String, FrameError> {
        let mut parts = BTreeMap::new();
        for (key, patches) in &self.0 {
            if let Some(value) = fold(patches)? {
                parts.insert(key, serde_json::value::to_raw_value(&patch::replacement(value))?);
            }
        }
        Ok(serde_json::to_string(&parts)?)
    }
}

fn fold(patches: &[&RawValue]) -> Result<Option<Value>, FrameError> {
    if patches.iter().map(|patch| patch.get().len()).sum::<usize>() > MAX_BYTES_OF_A_ROW {
        return Err(FrameError::TooLarge);
    }
    patches.iter().try_fold(None, |value, next| Ok(patch::apply(value, serde_json::from_str(next.get())?)))
}

/// A field that was added after the frame was recorded gets its default.
fn with_defaults<T: Default + Serialize + DeserializeOwned>(mut value: Value) -> serde_json::Result<T> {
    if let (Value::Object(fields), Value::Object(defaults)) = (&mut value, serde_json::to_value(T::default())?) {
        for (key, default) in defaults {
            fields.entry(key).or_insert(default);
        }
    }
    serde_json::from_value(value)
}
