//! Seeded property tests, against serde_json and over arbitrary splits. A failure names its seed.

mod arriving;
mod edits;
mod framers;
mod messages;

use fastrand::Rng;

use super::{Field, Message, WireError};

fn parse(text: impl AsRef<[u8]>) -> Result<Message, WireError> {
    Message::parse(text.as_ref().to_vec().into())
}

fn for_seeds(count: u64, check: impl Fn(&mut Rng) + std::panic::RefUnwindSafe) {
    for seed in 0..count {
        assert!(std::panic::catch_unwind(|| check(&mut Rng::with_seed(seed))).is_ok(), "seed {seed}");
    }
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn space(rng: &mut Rng) -> &'static str {
    pick(rng, &["", "", "", "", " ", "\n  ", "\t", "\r\n"])
}

fn string(rng: &mut Rng) -> String {
    let pieces =
        ["a", "é", "🦀", "\\\"", "\\\\", "\\n", "\\/", "\\u00e9", "{", "}", "]", ",", ":", "\\\"id\\\":9", "\x7f"];
    let piece = |rng: &mut Rng| match rng.usize(..12) {
        0 => "x".repeat(rng.usize(..300)),
        _ => pick(rng, &pieces).to_owned(),
    };
    format!("\"{}\"", (0..rng.usize(..6)).map(|_| piece(rng)).collect::<String>())
}

fn value(rng: &mut Rng, depth: usize) -> String {
    match rng.usize(..if depth == 0 { 2 } else { 4 }) {
        0 => pick(rng, &["null", "true", "false", "0", "-0", "12", "1.10", "-3e+2", "1E-7"]).to_owned(),
        1 => string(rng),
        2 => {
            let elements: Vec<_> =
                (0..rng.usize(..4)).map(|_| space(rng).to_owned() + &value(rng, depth - 1)).collect();
            format!("[{}{}]", elements.join(","), space(rng))
        }
        _ => {
            let members = some_members(rng, &["id", "name", "_meta", "k,{"], depth - 1);
            object(rng, members)
        }
    }
}

fn some_members(rng: &mut Rng, keys: &[&'static str], depth: usize) -> Vec<(&'static str, String)> {
    let chosen: Vec<_> = keys.iter().filter(|_| rng.bool()).collect();
    chosen.into_iter().map(|&key| (key, value(rng, depth))).collect()
}

/// Writes an object in a random order, with random spacing, and with some keys as escapes.
fn object(rng: &mut Rng, mut members: Vec<(&str, String)>) -> String {
    rng.shuffle(&mut members);
    let written = members.iter().map(|(key, value)| {
        let key =
            if rng.usize(..6) == 0 { format!("\\u{:04x}{}", key.as_bytes()[0], &key[1..]) } else { (*key).into() };
        format!("{}\"{key}\"{}:{}{value}{}", space(rng), space(rng), space(rng), space(rng))
    });
    format!("{{{}{}}}", written.collect::<Vec<_>>().join(","), space(rng))
}

/// Writes a valid request or result whose id is 41.
fn message(rng: &mut Rng) -> String {
    let mut body = some_members(rng, &["name", "arguments", "isError", "progressToken", "other"], 3);
    if rng.bool() {
        let meta = some_members(rng, &["progressToken", Field::LogLevel.key(), "other"], 1);
        body.push(("_meta", object(rng, meta)));
    }
    let mut envelope = some_members(rng, &["extra"], 2);
    envelope.extend([("jsonrpc", "\"2.0\"".into()), ("id", "41".into())]);
    if rng.bool() {
        envelope.push(("result", object(rng, body)));
    } else {
        envelope.push(("method", "\"tools/call\"".into()));
        envelope.extend((rng.usize(..4) > 0).then(|| ("params", object(rng, body))));
    }
    format!("{}{}{}", space(rng), object(rng, envelope), space(rng))
}

/// Gives the keys that lead to a field in a `serde_json` tree.
fn path(message: &Message, field: Field) -> Vec<&'static str> {
    match field.parent() {
        super::field::Parent::Envelope => vec![field.key()],
        super::field::Parent::Body => vec![message.body().key(), field.key()],
        super::field::Parent::Meta => vec![message.body().key(), "_meta", field.key()],
    }
}

fn split<'a>(rng: &mut Rng, mut text: &'a [u8]) -> Vec<&'a [u8]> {
    let longest = pick(rng, &[1, 3, 40, 5000]);
    std::iter::from_fn(|| (!text.is_empty()).then(|| text.split_off(..rng.usize(..=longest).min(text.len())))?)
        .collect()
}
