//! The difference between two JSON values.
//!
//! | A patch that is | Means |
//! |---|---|
//! | an object | patch each of these fields |
//! | `[]` | remove this field |
//! | `[value]` | it is now this value |
//! | `[n, [items]]` | drop the first `n` items of this array, and add these |
//! | anything else | it is now this value |

use serde_json::{Map, Value, json};

pub fn removal() -> Value {
    json!([])
}

pub fn replacement(value: Value) -> Value {
    if value.is_object() || value.is_array() { Value::Array(vec![value]) } else { value }
}

/// There is no patch between equal values.
pub fn between(old: &Value, new: &Value) -> Option<Value> {
    match (old, new) {
        _ if old == new => None,
        (Value::Object(old), Value::Object(new)) => Some(Value::Object(between_objects(old, new))),
        (Value::Array(old), Value::Array(items)) => {
            let dropped = (0..old.len()).find(|dropped| items.starts_with(&old[*dropped..]));
            let shift = dropped.map(|dropped| json!([dropped, items[old.len() - dropped..]]));
            shift.or_else(|| Some(replacement(new.clone())))
        }
        _ => Some(replacement(new.clone())),
    }
}

fn between_objects(old: &Map<String, Value>, new: &Map<String, Value>) -> Map<String, Value> {
    let changed = new.iter().filter_map(|(key, value)| {
        let patch = old.get(key).map_or_else(|| Some(replacement(value.clone())), |old| between(old, value));
        Some((key.clone(), patch?))
    });
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), removal()));
    changed.chain(removed).collect()
}

/// Gives `None` if the value is removed. A patch that does not fit gives some value, and no panic.
pub fn apply(old: Option<Value>, patch: Value) -> Option<Value> {
    match patch {
        Value::Object(patches) => {
            let mut fields = if let Some(Value::Object(fields)) = old { fields } else { Map::new() };
            for (key, patch) in patches {
                if let Some(value) = apply(fields.remove(&key), patch) {
                    fields.insert(key, value);
                }
            }
            Some(Value::Object(fields))
        }
        Value::Array(mut operands) => match (operands.pop()?, operands.pop(), old) {
            (Value::Array(added), Some(dropped), Some(Value::Array(items))) => {
                let dropped = dropped.as_u64().and_then(|dropped| usize::try_from(dropped).ok()).unwrap_or(0);
                Some(items.into_iter().skip(dropped).chain(added).collect())
            }
            (value, ..) => Some(value),
        },
        value => Some(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_value(random: &mut fastrand::Rng, depth: u8) -> Value {
        let length = random.usize(..4);
        match random.u8(..if depth == 0 { 2 } else { 5 }) {
            0 => Value::Null,
            1 => random.u8(..3).into(),
            2 => (0..length).map(|_| any_value(random, depth - 1)).collect(),
            _ => (0..length).map(|_| (random.char('a'..='c').to_string(), any_value(random, depth - 1))).collect(),
        }
    }

    #[test]
    fn a_patch_turns_any_value_into_any_other() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let (old, new) = (any_value(&mut random, 3), any_value(&mut random, 3));
            let patched = between(&old, &new).map_or(Some(old.clone()), |patch| apply(Some(old.clone()), patch));
            assert_eq!(patched.as_ref(), Some(&new), "from {old}");
            apply(Some(old), new);
        }
    }

    #[test]
    fn a_trend_that_moves_on_costs_only_its_new_items() {
        let patch = between(&json!({"trend": [1, 2, 3], "pid": 7}), &json!({"trend": [2, 3, 4], "pid": 7}));
        assert_eq!(patch, Some(json!({"trend": [1, [4]]})));
    }
}
