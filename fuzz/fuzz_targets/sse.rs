#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src/wire/mod.rs"]
mod wire;

use wire::{Dropped, Excess, Frame, PartialEnvelope, SseEvent, SseFramer};

const LIMIT: usize = 64;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The framer ignores longer field lines, and the plain reading does not.
    if input.len() >= 4096 {
        return;
    }
    let Some((&piece, stream)) = input.split_first() else { return };
    let (mut framer, mut events) = (SseFramer::new(LIMIT), Vec::new());
    for chunk in stream.chunks(usize::from(piece) + 1) {
        framer.push(chunk);
        events.extend(std::iter::from_fn(|| framer.pop()));
    }
    assert_eq!((events, framer.last_event_id()), read_whole(stream));
});

/// The HTML standard's rules, with no thought for memory.
fn read_whole(stream: &[u8]) -> (Vec<SseEvent>, Option<&[u8]>) {
    let mut rest = stream.strip_prefix("\u{feff}".as_bytes()).unwrap_or(stream);
    let (mut events, mut data, mut name, mut id, mut last_id) = (Vec::new(), Vec::<&[u8]>::new(), None, None, None);
    while let Some(end) = rest.iter().position(|byte| matches!(byte, b'\r' | b'\n')) {
        let line = &rest[..end];
        rest = rest[end..].strip_prefix(b"\r\n").unwrap_or(&rest[end + 1..]);
        let mut parts = line.splitn(2, |&byte| byte == b':');
        let (field, value) = (parts.next().unwrap(), parts.next().unwrap_or_default());
        match (field, value.strip_prefix(b" ").unwrap_or(value)) {
            _ if line.is_empty() => {
                last_id = id;
                events.extend(event(name.take(), std::mem::take(&mut data).join(&b'\n')));
            }
            (b"data", value) => data.push(value),
            (b"event", b"" | b"message") => name = None,
            (b"event", value) => name = Some(String::from_utf8_lossy(value).into_owned()),
            (b"id", value) if !value.contains(&0) => id = Some(value),
            _ => {}
        }
    }
    (events, last_id)
}

fn event(name: Option<String>, data: Vec<u8>) -> Option<SseEvent> {
    if data.len() > LIMIT {
        let dropped = Dropped { why: Excess::Size, envelope: PartialEnvelope::of(&data) };
        return Some(SseEvent { name, data: Frame::Dropped(dropped) });
    }
    (!data.trim_ascii().is_empty()).then(|| SseEvent { name, data: Frame::Whole(data.into()) })
}
