//! Decodes bytes from the terminal into keys.
//!
//! crossterm's reader is not used. It takes an escape byte that arrives alone for the Escape key and the rest of the
//! sequence for letters, so that F3 over a slow link is `R`, and it spins for ever on a dead terminal.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

/// An escape byte that stands alone for this long is the Escape key. Any key that follows ends the wait.
const ESCAPE_WAIT: Duration = Duration::from_millis(500);
/// After this long, new bytes are no longer taken for the rest of an escape sequence or of a terminal's reply.
const SEQUENCE_WAIT: Duration = Duration::from_secs(3);
const MAX_SEQUENCE_BYTES: usize = 32;
const MAX_PASTE_BYTES: usize = 1024;
/// A read with more different characters than this is a paste, from a terminal that does not mark pastes.
const MAX_TYPED_AT_ONCE: usize = 8;
/// This lower limit applies to a read that ends in a line break.
const MAX_TYPED_BEFORE_ENTER: usize = 2;
const QUEUED_READS: usize = 16;
const ESC: u8 = 0x1b;
const CTRL_C: u8 = 0x03;
const PASTE_END: &[u8] = b"\x1b[201~";

#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    Char(char),
    Ctrl(char),
    Enter,
    Escape,
    Tab,
    BackTab,
    Backspace,
    Up,
    Down,
    Home,
    End,
    PageUp,
    PageDown,
    Paste(String),
    /// Nothing is bound to this key, but it still cancels a confirmation.
    Other,
}

pub struct Keyboard {
    reads: mpsc::Receiver<Vec<u8>>,
    decoder: Decoder,
    last_read: Instant,
}

impl Keyboard {
    /// Nothing joins the thread, since a read of a terminal cannot be called off.
    pub fn open() -> io::Result<Self> {
        let (sender, reads) = mpsc::channel(QUEUED_READS);
        std::thread::Builder::new().name("keyboard".into()).spawn(move || {
            let mut bytes = [0; 4096];
            loop {
                match io::stdin().read(&mut bytes) {
                    Ok(count @ 1..) if sender.blocking_send(bytes[..count].to_vec()).is_ok() => {}
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    _ => return,
                }
            }
        })?;
        Ok(Self { reads, decoder: Decoder::default(), last_read: Instant::now() })
    }

    /// Returns the keys of one read, or `None` once the terminal is dead. It is safe to cancel.
    pub async fn keys(&mut self) -> Option<Vec<Key>> {
        let read = match self.decoder.is_undecided() {
            true => timeout_at(self.last_read + ESCAPE_WAIT, self.reads.recv()).await,
            false => Ok(self.reads.recv().await),
        };
        let Ok(bytes) = read else { return Some(self.decoder.pause()) };
        let is_late = matches!(self.decoder.state, State::LateEscape | State::LateBracket | State::Reply);
        if self.last_read.elapsed() > SEQUENCE_WAIT && is_late {
            self.decoder.state = State::Ground;
        }
        self.last_read = Instant::now();
        Some(self.decoder.decode(&bytes?))
    }
}

#[derive(Default)]
enum State {
    #[default]
    Ground,
    Escape,
    /// The escape byte was reported as a key, but the rest of a sequence may yet follow it.
    LateEscape,
    /// An escape byte and then `[` have been read. They begin a sequence, or else they are two keys.
    Bracket {
        was_escape_reported: bool,
    },
    /// The bracket was reported as a key, but the last byte of a sequence may yet follow it.
    LateBracket,
    /// `ESC [` or `ESC O` has been read, and then these parameters.
    Sequence(Vec<u8>),
    /// A terminal's reply is being skipped. It runs to a bell or to the next escape.
    Reply,
    Character(Vec<u8>),
    Paste {
        text: Vec<u8>,
        end_seen: usize,
    },
}

#[derive(Default)]
struct Decoder {
    state: State,
}

impl Decoder {
    fn decode(&mut self, bytes: &[u8]) -> Vec<Key> {
        // Alt with a key arrives in one read. If the two bytes come in separate reads, they are Escape and then that
        // key.
        let escaped = matches!(self.state, State::Escape) && !matches!(bytes.first(), Some(b'[' | b'O'));
        let is_after_bracket = matches!(self.state, State::Bracket { .. }) && !continues_sequence(bytes);
        let mut keys = if escaped || is_after_bracket { self.pause() } else { Vec::new() };
        if matches!(self.state, State::LateBracket) {
            let continues = continues_sequence(bytes) && !matches!(bytes, [b'0'..=b'9']);
            self.state = if continues { State::Sequence(Vec::new()) } else { State::Ground };
        }
        keys.extend(bytes.iter().filter_map(|&byte| self.step(byte)));
        let characters = || keys.iter().filter_map(|key| if let Key::Char(c) = key { Some(*c) } else { None });
        // A filter or a time that was typed ahead is a whole line too, and can do no harm.
        let is_typed_ahead = matches!(keys[..], [Key::Char('/'), ..] | [Key::Char('t'), Key::Char('0'..='9'), ..]);
        let is_line = keys.last() == Some(&Key::Enter) && !is_typed_ahead;
        let most = if is_line { MAX_TYPED_BEFORE_ENTER } else { MAX_TYPED_AT_ONCE };
        let pasted = characters().collect::<BTreeSet<_>>().len() > most;
        if pasted { vec![Key::Paste(characters().collect())] } else { keys }
    }

    /// Whether what was read is a key, unless more follows soon.
    fn is_undecided(&self) -> bool {
        matches!(self.state, State::Escape | State::Bracket { .. })
    }

    fn pause(&mut self) -> Vec<Key> {
        let (state, keys) = match self.state {
            State::Bracket { was_escape_reported: true } => (State::LateBracket, vec![Key::Char('[')]),
            State::Bracket { .. } => (State::LateBracket, vec![Key::Escape, Key::Char('[')]),
            _ => (State::LateEscape, vec![Key::Escape]),
        };
        self.state = state;
        keys
    }

    fn step(&mut self, byte: u8) -> Option<Key> {
        let (state, key) = match (std::mem::take(&mut self.state), byte) {
            (State::Paste { text, end_seen }, _) => paste(text, end_seen, byte),
            (_, CTRL_C) => (State::Ground, Some(Key::Ctrl('c'))),
            (State::Escape, ESC) => (State::Escape, Some(Key::Escape)),
            (_, ESC) => (State::Escape, None),
            (State::Escape, b'[') => (State::Bracket { was_escape_reported: false }, None),
            (State::LateEscape, b'[') => (State::Bracket { was_escape_reported: true }, None),
            (State::Bracket { .. }, _) => sequence(Vec::new(), byte),
            (State::Escape | State::LateEscape, b'O') => (State::Sequence(Vec::new()), None),
            (State::Escape, b']' | b'P' | b'_') => (State::Reply, None),
            // This is Alt with a key.
            (State::Escape, _) => (State::Ground, Some(Key::Other)),
            (State::Reply, 0x07 | b'\r') => (State::Ground, None),
            (State::Reply, _) => (State::Reply, None),
            (State::Sequence(parameters), _) => sequence(parameters, byte),
            (State::Character(bytes), 0x80..) => character(bytes, byte),
            (_, 0x80..) => character(Vec::new(), byte),
            _ => (State::Ground, Some(ascii(byte))),
        };
        self.state = state;
        key
    }
}

/// Says whether a read that follows `ESC [` can be the rest of a key's sequence. A second bracket alone is taken for
/// the key that rewinds, although the Linux console's function keys have one there.
fn continues_sequence(bytes: &[u8]) -> bool {
    matches!(bytes, [b'0'..=b'9' | b'A'..=b'Z' | b'<' | b'?', ..] | [b'[', b'A'..=b'E', ..])
}

fn ascii(byte: u8) -> Key {
    match byte {
        b'\r' | b'\n' => Key::Enter,
        b'\t' => Key::Tab,
        0x08 | 0x7f => Key::Backspace,
        ..0x20 => Key::Ctrl(char::from(byte + 0x60)),
        _ => Key::Char(char::from(byte)),
    }
}

fn character(mut bytes: Vec<u8>, byte: u8) -> (State, Option<Key>) {
    bytes.push(byte);
    match std::str::from_utf8(&bytes) {
        Ok(text) => (State::Ground, text.chars().next().map(Key::Char)),
        Err(error) if error.error_len().is_none() => (State::Character(bytes), None),
        Err(_) => (State::Ground, None),
    }
}

fn sequence(mut parameters: Vec<u8>, byte: u8) -> (State, Option<Key>) {
    let key = match (parameters.as_slice(), byte) {
        (b"200", b'~') => return (State::Paste { text: Vec::new(), end_seen: 0 }, None),
        // The Linux console's function keys are `ESC [ [` and a letter.
        (_, 0x20..=0x3f) | (b"", b'[') => {
            parameters.push(byte);
            parameters.truncate(MAX_SEQUENCE_BYTES);
            return (State::Sequence(parameters), None);
        }
        (b"", b'A') => Key::Up,
        (b"", b'B') => Key::Down,
        (b"", b'Z') => Key::BackTab,
        (b"", b'H') | (b"1" | b"7", b'~') => Key::Home,
        (b"", b'F') | (b"4" | b"8", b'~') => Key::End,
        (b"5", b'~') => Key::PageUp,
        (b"6", b'~') => Key::PageDown,
        _ => Key::Other,
    };
    (State::Ground, Some(key))
}

fn paste(mut text: Vec<u8>, end_seen: usize, byte: u8) -> (State, Option<Key>) {
    let end_seen = if PASTE_END.get(end_seen) == Some(&byte) { end_seen + 1 } else { usize::from(byte == ESC) };
    if end_seen == PASTE_END.len() {
        return (State::Ground, Some(Key::Paste(String::from_utf8_lossy(&text).into())));
    }
    if end_seen == 0 && text.len() < MAX_PASTE_BYTES {
        text.push(byte);
    }
    (State::Paste { text, end_seen }, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds a byte at a time, with a pause after each that is long enough to time an escape out.
    fn slowly(bytes: &[u8]) -> Vec<Key> {
        let mut decoder = Decoder::default();
        let mut keys = Vec::new();
        for byte in bytes {
            keys.extend(decoder.decode(&[*byte]));
            if matches!(decoder.state, State::Escape) {
                decoder.pause();
            }
        }
        keys
    }

    #[test]
    fn no_piece_of_a_slow_sequence_is_a_key() {
        // These are F3, keypad 5, Left, Shift+F3 and the Linux console's F5. Each holds the letter of an action.
        assert_eq!(slowly(b"\x1bOR\x1b[E\x1b[D\x1b[1;2R"), vec![Key::Other; 4]);
        assert_eq!(Decoder::default().decode(b"\x1b[[E"), [Key::Other]);
        assert_eq!(Decoder::default().decode(b"\x1b]11;rgb:EE/DD/EE\x07j"), [Key::Char('j')]);
    }

    #[test]
    fn a_bracket_that_is_typed_after_escape_is_a_key() {
        assert_eq!(slowly(b"\x1b[[{j"), "[[{j".chars().map(Key::Char).collect::<Vec<_>>());
        let mut decoder = Decoder::default();
        assert_eq!(decoder.decode(b"\x1b["), []);
        assert_eq!(decoder.pause(), [Key::Escape, Key::Char('[')]);
        // The rest of a very slow sequence is still not taken for the key that drains.
        assert_eq!(decoder.decode(b"D"), [Key::Other]);
    }

    #[test]
    fn a_slow_sequence_is_still_its_own_key() {
        assert_eq!(slowly("\x1b[B\x1bOA\x1b[6~é".as_bytes()), [Key::Down, Key::Up, Key::PageDown, Key::Char('é')]);
    }

    #[test]
    fn a_paste_is_one_bounded_piece_of_text_however_it_arrives() {
        assert_eq!(slowly(b"\x1b[200~Ty\x03q\x1b[201~k"), [Key::Paste("Ty\x03q".into()), Key::Char('k')]);
        let flood = [b"\x1b[200~".as_slice(), &[b'y'; 10 * MAX_PASTE_BYTES], PASTE_END].concat();
        assert_eq!(Decoder::default().decode(&flood), [Key::Paste("y".repeat(MAX_PASTE_BYTES))]);
    }

    #[test]
    fn an_unmarked_paste_is_told_from_a_held_key() {
        assert_eq!(Decoder::default().decode(b"Type quickly"), [Key::Paste("Type quickly".into())]);
        assert_eq!(Decoder::default().decode(b"top\n"), [Key::Paste("top".into())]);
        assert_eq!(Decoder::default().decode(b"/top\r").len(), 5);
        assert_eq!(Decoder::default().decode(&[b'j'; 40]).len(), 40);
    }

    #[test]
    fn a_key_after_escape_is_a_key_unless_both_come_in_one_read() {
        let mut decoder = Decoder::default();
        assert_eq!(decoder.decode(b"\x1bT\x1b"), [Key::Other]);
        assert_eq!(decoder.decode(b"T"), [Key::Escape, Key::Char('T')]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_escape_waits_for_the_rest_of_its_sequence_but_not_for_ever() {
        let (terminal, reads) = mpsc::channel(QUEUED_READS);
        let mut keyboard = Keyboard { reads, decoder: Decoder::default(), last_read: Instant::now() };
        tokio::spawn(async move {
            for (pause, bytes) in [(0, "\x1b"), (499, "[B"), (0, "\x1b"), (3001, "[j")] {
                tokio::time::sleep(Duration::from_millis(pause)).await;
                terminal.send(bytes.into()).await.unwrap();
            }
        });
        let mut keys = Vec::new();
        while let Some(more) = keyboard.keys().await {
            keys.extend(more);
        }
        assert_eq!(keys, [Key::Down, Key::Escape, Key::Char('['), Key::Char('j')]);
    }
}
