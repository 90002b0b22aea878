//! Cuts a stream of bytes into server-sent events, as the HTML standard describes them.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Frame, FrameCollector, json};

/// A longer field name, event type, id or retry is ignored.
const MAX_FIELD_BYTES: usize = 4096;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Debug, PartialEq)]
pub struct SseEvent {
    /// This is `None` for the default type, `message`.
    pub name: Option<String>,
    pub data: Frame,
}

#[derive(Debug)]
pub struct SseFramer {
    place: Place,
    /// This holds the current line, unless that is data, which goes straight into `data`.
    line: Vec<u8>,
    is_first_line: bool,
    after_carriage_return: bool,
    name: Option<String>,
    data: FrameCollector,
    has_data: bool,
    id: Option<Vec<u8>>,
    last_event_id: Option<Vec<u8>>,
    retry: Option<Duration>,
    ready: VecDeque<SseEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    FieldName,
    OtherValue,
    DataStart,
    Data,
}

impl SseFramer {
    pub fn new(max_data: usize) -> Self {
        Self {
            place: Place::FieldName,
            line: Vec::new(),
            is_first_line: true,
            after_carriage_return: false,
            name: None,
            data: FrameCollector::new(max_data),
            has_data: false,
            id: None,
            last_event_id: None,
            retry: None,
            ready: VecDeque::new(),
        }
    }

    /// Takes what was read. Callers `pop` every event before they read again, which bounds the queue.
    pub fn push(&mut self, mut chunk: &[u8]) {
        while !chunk.is_empty() {
            if std::mem::take(&mut self.after_carriage_return) {
                chunk = chunk.strip_prefix(b"\n").unwrap_or(chunk);
            }
            let Some(end) = memchr::memchr2(b'\n', b'\r', chunk) else { return self.extend_line(chunk) };
            self.extend_line(&chunk[..end]);
            self.end_line();
            self.after_carriage_return = chunk[end] == b'\r';
            chunk = &chunk[end + 1..];
        }
    }

    /// Takes the next event whose data is not blank.
    pub fn pop(&mut self) -> Option<SseEvent> {
        self.ready.pop_front()
    }

    /// Gives the id that was in force at the last complete event. It is empty if the server withdrew it.
    pub fn last_event_id(&self) -> Option<&[u8]> {
        self.last_event_id.as_deref()
    }

    pub fn retry(&self) -> Option<Duration> {
        self.retry
    }

    pub fn unfinished_data(&mut self) -> &mut FrameCollector {
        &mut self.data
    }

    pub fn set_limit(&mut self, max_data: usize) {
        self.data.set_limit(max_data);
    }

    fn extend_line(&mut self, mut text: &[u8]) {
        if self.place == Place::FieldName {
            let Some(colon) = memchr::memchr(b':', text) else { return self.keep(text) };
            self.keep(&text[..colon]);
            self.end_field_name();
            text = &text[colon + 1..];
        }
        if self.place == Place::DataStart && !text.is_empty() {
            text = text.strip_prefix(b" ").unwrap_or(text);
            self.place = Place::Data;
        }
        if self.place == Place::OtherValue { self.keep(text) } else { self.data.push(text) }
    }

    fn keep(&mut self, text: &[u8]) {
        self.line.extend(text.iter().take(MAX_FIELD_BYTES + 1 - self.line.len()));
    }

    fn end_field_name(&mut self) {
        if std::mem::take(&mut self.is_first_line) && self.line.starts_with(BYTE_ORDER_MARK) {
            self.line.drain(..BYTE_ORDER_MARK.len());
        }
        if self.line == b"data" {
            if std::mem::replace(&mut self.has_data, true) {
                self.data.push(b"\n");
            }
            self.place = Place::DataStart;
        } else {
            self.keep(b":");
            self.place = Place::OtherValue;
        }
    }

    fn end_line(&mut self) {
        match self.place {
            Place::FieldName if self.line.is_empty() => self.end_event(),
            Place::FieldName => self.end_field_name(),
            _ => {}
        }
        if self.place == Place::OtherValue && self.line.len() <= MAX_FIELD_BYTES {
            self.apply_field();
        }
        self.line.clear();
        self.place = Place::FieldName;
        self.is_first_line = false;
    }

    fn apply_field(&mut self) {
        let value_of = |name: &[u8]| self.line.strip_prefix(name).map(|v| v.strip_prefix(b" ").unwrap_or(v));
        if let Some(name) = value_of(b"event:") {
            self.name = (!matches!(name, b"" | b"message")).then(|| String::from_utf8_lossy(name).into_owned());
        } else if let Some(id) = value_of(b"id:").filter(|id| !id.contains(&0)) {
            self.id = Some(id.to_vec());
        } else if let Some(retry) = value_of(b"retry:").filter(|retry| retry.iter().all(u8::is_ascii_digit)) {
            self.retry = json::integer(retry).map(Duration::from_millis).or(self.retry);
        }
    }

    fn end_event(&mut self) {
        self.last_event_id = self.id.take().or(self.last_event_id.take());
        self.has_data = false;
        let event = SseEvent { name: self.name.take(), data: self.data.take() };
        if !matches!(&event.data, Frame::Whole(data) if data.trim_ascii_start().is_empty()) {
            self.ready.push_back(event);
        }
    }
}
