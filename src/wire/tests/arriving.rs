//! A message that is checked in pieces gets the verdict that it gets whole.

use fastrand::Rng;

use super::{for_seeds, message, parse, pick, split};
use crate::wire::spans::{SpanScanner, Spans};
use crate::wire::{Field, Frame, Kind, LARGE_BYTES, LineFramer, PartialEnvelope, SseFramer, WireErrorKind};

fn verdict(text: &[u8], cuts: impl IntoIterator<Item = usize>) -> Result<(Kind, Spans), WireErrorKind> {
    let mut scanner = SpanScanner::default();
    for cut in cuts {
        scanner.advance(&text[..cut]);
    }
    scanner.finish(text)
}

fn assert_same_however_it_is_cut(text: &[u8]) {
    let whole = verdict(text, []);
    assert_eq!(verdict(text, 0..=text.len()), whole, "byte by byte: {}", text.escape_ascii());
    for cut in 0..=text.len() {
        assert_eq!(verdict(text, [cut]), whole, "cut at {cut}: {}", text.escape_ascii());
    }
}

/// Writes a result that is large through many small values, or through one long string.
fn large_result(rng: &mut Rng, ending: &str) -> String {
    let content = match rng.bool() {
        true => r#"{"é":[-1.5e3,true,[],"🦀\n"]},"#.repeat(rng.usize(3000..6000)) + "0",
        false => format!("\"{}\"", r#"é \"a\" \u00e9 12"#.repeat(rng.usize(5000..10_000))),
    };
    format!(r#"{{"result":{{"content":[{content}]{ending}}},"jsonrpc":"2.0","id":41}}"#)
}

#[test]
fn a_sound_or_damaged_message_gets_one_verdict_wherever_it_is_cut() {
    for_seeds(100, |rng| {
        let mut text = message(rng).into_bytes();
        for _ in 0..rng.usize(..3) {
            let at = rng.usize(..text.len());
            text[at] = pick(rng, b"\"\\{}[],:0-.eu \n\x00\x80\xff");
        }
        assert_same_however_it_is_cut(&text);
    });
}

#[test]
fn a_token_that_looks_finished_at_a_cut_is_not_taken_for_finished() {
    let values = ["[ ]", "{ }", "[[],[ [ ]]]", "120.50e+10", "-0", "01", "1 2", "[1,]", "truex", r#""\u00e9🦀""#];
    for value in values {
        for member in ["result", "params", "other"] {
            assert_same_however_it_is_cut(format!(r#"{{"jsonrpc":"2.0","{member}":{value},"id":123}}"#).as_bytes());
        }
    }
    for text in ["12", "[{}]", r#"{"id":1,"id":2}"#, r#"{"jsonrpc":"2.0","id":1,"result":{}} 1"#] {
        assert_same_however_it_is_cut(text.as_bytes());
    }
}

#[test]
fn a_large_reply_is_already_checked_when_its_line_or_event_ends() {
    for_seeds(12, |rng| {
        let text = large_result(rng, "");
        let (mut lines, mut events) = (LineFramer::new(usize::MAX), SseFramer::new(usize::MAX));
        for piece in split(rng, format!("{text}\r\n{{}}\n").as_bytes()) {
            match lines.is_within_large_line() {
                true => lines.read_in_place(|line| line.extend(piece)),
                false => lines.push(piece),
            }
        }
        split(rng, format!("data: {text}\n\n").as_bytes()).into_iter().for_each(|piece| events.push(piece));
        let whole = parse(&text).unwrap();
        for frame in [lines.pop(), events.pop().map(|event| event.data)] {
            let Some(Frame::Checked(checked)) = frame else { panic!("it was left unchecked") };
            assert!(checked == whole && Field::ALL.iter().all(|&field| checked.span(field) == whole.span(field)));
        }
        assert_eq!(lines.pop(), Some(Frame::Whole("{}".into())));
    });
}

#[test]
fn a_large_reply_that_needs_another_pass_is_left_whole() {
    let long_key = format!(r#","{}":1"#, "k".repeat(8 * LARGE_BYTES));
    for ending in [r#","a":NaN"#, r#","isError":true"#, r#"},"error":null,"a":{"#, &long_key] {
        let text = large_result(&mut Rng::with_seed(1), ending);
        let mut lines = LineFramer::new(usize::MAX);
        text.as_bytes().chunks(LARGE_BYTES).for_each(|piece| lines.push(piece));
        lines.end_line();
        assert!(lines.pop() == Some(Frame::Whole(text.into())), "{ending:.20}");
    }
}

#[test]
fn a_large_reply_with_no_line_break_is_found_only_once_it_is_whole() {
    let text = large_result(&mut Rng::with_seed(1), "");
    let (most, last) = text.as_bytes().split_at(text.len() - 1);
    let mut lines = LineFramer::new(usize::MAX);
    lines.push(most);
    assert!(!lines.end_line_after_message());
    lines.push(last);
    assert!(lines.end_line_after_message() && lines.pop().unwrap().bytes().unwrap() == &text);
}

#[test]
fn only_the_state_of_the_request_itself_is_read_from_a_dropped_retry() {
    let text = br#"{"params":{"arguments":{"requestState":"no"},"id":1,"requestState":"yes"},"method":"m","id":[2]}"#;
    let envelope = PartialEnvelope::of(text);
    assert_eq!((envelope.request_state.as_deref(), envelope.id), (Some("yes"), None));
}
