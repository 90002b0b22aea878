use std::time::Duration;

use fastrand::Rng;

use super::{for_seeds, message, pick, split};
use crate::wire::saved::SavedLineFramer;
use crate::wire::{Dropped, Frame, LARGE_BYTES, LineFramer, SseFramer};

const LIMIT: usize = 300;

fn assert_frames(frames: &[Frame], messages: &[String]) {
    assert_eq!(frames.len(), messages.len());
    for (frame, text) in frames.iter().zip(messages) {
        match frame.bytes() {
            Ok(bytes) => assert!(bytes == text && text.len() <= LIMIT, "{text}"),
            Err(Dropped { envelope, .. }) => {
                assert!(text.len() >= LIMIT, "{text}");
                assert_eq!(envelope.id.as_deref(), Some("41"), "{text}");
                assert_eq!(envelope.is_reply(), !text.contains("tools/call"), "{text}");
            }
        }
    }
}

fn saved(framer: &LineFramer) -> String {
    serde_json::to_string(&SavedLineFramer::from(framer)).unwrap()
}

fn messages(rng: &mut Rng, unwanted: &[char]) -> Vec<String> {
    (0..rng.usize(1..5)).map(|_| message(rng).replace(unwanted, "")).collect()
}

#[test]
fn lines_survive_any_split_and_a_handover_at_any_point() {
    for_seeds(500, |rng| {
        let messages = messages(rng, &['\r', '\n']);
        let stream: String = messages.iter().map(|text| text.clone() + pick(rng, &["\n", "\r\n", "\n \n"])).collect();
        let (mut framer, mut frames) = (LineFramer::new(LIMIT), Vec::new());
        for chunk in split(rng, stream.as_bytes()) {
            framer.push(chunk);
            if rng.usize(..20) == 0 {
                framer = serde_json::from_str::<SavedLineFramer>(&saved(&framer)).unwrap().into();
            }
            frames.extend(std::iter::from_fn(|| framer.pop()));
        }
        assert_frames(&frames, &messages);
        assert!(framer.is_empty());
    });
}

#[test]
fn a_line_of_exactly_the_limit_is_kept_and_one_byte_more_is_not() {
    const LIMIT: usize = 2 * LARGE_BYTES;
    for (length, is_kept) in [(LIMIT, true), (LIMIT + 1, false)] {
        let line = [vec![b'x'; length], vec![b'\n']].concat();
        let (beginning, rest) = line.split_at(LARGE_BYTES);
        let mut framer = LineFramer::new(LIMIT);
        framer.push(&line);
        framer.push(beginning);
        framer.read_in_place(|held| held.extend(rest));
        assert_eq!([(); 2].map(|()| framer.pop().unwrap().bytes().is_ok()), [is_kept; 2]);
    }
}

#[test]
fn an_endless_line_is_not_held() {
    let mut framer = LineFramer::new(LIMIT);
    framer.push(b"{\"");
    (0..1000).for_each(|_| framer.push(&[b'x'; 1000]));
    assert!(saved(&framer).len() < 2000);
}

#[test]
fn events_survive_any_split_and_any_line_ending() {
    for_seeds(500, |rng| {
        let (messages, end) = (messages(rng, &['\r']), pick(rng, &["\n", "\r", "\r\n"]));
        let mut stream = pick(rng, &["", "\u{feff}"]).to_owned();
        for (number, text) in messages.iter().enumerate() {
            stream.extend(text.split('\n').map(|line| format!("data: {line}{end}")));
            let other = pick(rng, &[": comment", "event:message", "datum: 1", "retry: soon"]);
            stream += &format!("{other}{end}id:{number}{end}{end}");
        }
        let (mut framer, mut frames) = (SseFramer::new(LIMIT), Vec::new());
        for chunk in split(rng, stream.as_bytes()) {
            framer.push(chunk);
            frames.extend(std::iter::from_fn(|| framer.pop()).filter(|event| event.name.is_none()).map(|e| e.data));
        }
        assert_frames(&frames, &messages);
        assert_eq!(framer.last_event_id().unwrap(), (messages.len() - 1).to_string().as_bytes());
        assert_eq!(framer.retry(), None);
    });
}

#[test]
fn an_event_without_data_only_sets_the_last_id_and_an_unfinished_one_does_nothing() {
    let mut framer = SseFramer::new(LIMIT);
    framer.push(b"id: 1\nretry: 250\ndata:\n\nid: 2\ndata: {}\n");
    assert_eq!(framer.pop(), None);
    assert_eq!((framer.last_event_id(), framer.retry()), (Some(&b"1"[..]), Some(Duration::from_millis(250))));
}
