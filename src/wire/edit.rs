//! Rewrites some fields of a message and keeps every other byte.

use std::ops::Range;

use smallvec::SmallVec;

use super::field::Parent;
use super::payload::SHARED_PIECE_BYTES;
use super::scan::is_space;
use super::{BUDGET, Field, Message, Payload};

/// Collects changes to one message. The last change to a field wins, and a change to an object hides any changes to the
/// fields inside it.
pub struct Edit<'a> {
    message: &'a Message,
    changes: SmallVec<[(Field, Change); 6]>,
    values: SmallVec<[u8; 128]>,
}

enum Change {
    /// The new value is this part of `values`.
    Set(Range<usize>),
    Wrap(&'static str, &'static str),
    Remove,
}

impl<'a> Edit<'a> {
    pub(super) fn new(message: &'a Message) -> Self {
        Self { message, changes: SmallVec::new(), values: SmallVec::new() }
    }

    /// Gives a field this raw JSON, adding the field and the objects around it if need be.
    /// A result that is not an object has no place for fields, and stays as it is.
    pub fn set(&mut self, field: Field, raw: impl AsRef<[u8]>) -> &mut Self {
        let start = self.values.len();
        self.values.extend_from_slice(raw.as_ref());
        self.change(field, Change::Set(start..self.values.len()))
    }

    pub fn set_number(&mut self, field: Field, number: u64) -> &mut Self {
        self.set(field, itoa::Buffer::new().format(number))
    }

    /// Puts text around a field's value, if it has one, without copying the value.
    pub fn wrap(&mut self, field: Field, before: &'static str, after: &'static str) -> &mut Self {
        self.change(field, Change::Wrap(before, after))
    }

    pub fn remove(&mut self, field: Field) -> &mut Self {
        self.change(field, Change::Remove)
    }

    pub fn finish(&self) -> Payload {
        let source = self.message.bytes();
        if self.changes.is_empty() {
            return source.clone().into();
        }
        let room = source.len().min(SHARED_PIECE_BYTES) + self.values.len() + 48 * self.changes.len();
        let mut writer = Writer { edit: self, source, done: Payload::default(), text: Vec::with_capacity(room) };
        let start = source.len() - source.trim_ascii_start().len();
        writer.object(Parent::Envelope, Some(start..source.trim_ascii_end().len()));
        writer.done.push(BUDGET.count(writer.text));
        writer.done
    }

    fn change(&mut self, field: Field, change: Change) -> &mut Self {
        self.changes.retain(|(changed, _)| *changed != field);
        if matches!(change, Change::Set(_)) || self.message.span(field).is_some() {
            self.changes.push((field, change));
        }
        self
    }

    /// Gives the members of an object that change or contain a change. Those that exist come first, in their order in
    /// the message, and new ones follow.
    fn touched(&self, parent: Parent) -> SmallVec<[Field; 8]> {
        let container = |field: &Field| match field.parent() {
            Parent::Envelope => None,
            Parent::Body => Some(self.message.body()),
            Parent::Meta => Some(Field::Meta),
        };
        let with_ancestors = self.changes.iter().flat_map(|(field, _)| std::iter::successors(Some(*field), container));
        let mut fields: SmallVec<[Field; 8]> = with_ancestors.filter(|field| field.parent() == parent).collect();
        fields.sort_unstable_by_key(|&field| (self.message.span(field).map_or(usize::MAX, |s| s.start), field as u8));
        fields.dedup();
        fields
    }
}

struct Writer<'a> {
    edit: &'a Edit<'a>,
    source: &'a [u8],
    done: Payload,
    text: Vec<u8>,
}

impl Writer<'_> {
    /// Writes the object at `span`, or a new one, as runs of untouched members with the touched ones between them.
    fn object(&mut self, parent: Parent, span: Option<Range<usize>>) {
        let mut unwritten = span.map_or(0..0, |span| span.start + 1..span.end - 1);
        let mut members = 0;
        self.text.push(b'{');
        for field in self.edit.touched(parent) {
            let value = self.edit.message.span(field);
            let member = value.as_ref().map(|value| self.member_around(value));
            let run_end = member.as_ref().map_or(unwritten.end, |member| member.start - 1);
            self.untouched(unwritten.start..run_end, &mut members);
            unwritten.start = member.as_ref().map_or(unwritten.end, |member| member.end + 1);
            let change = self.edit.changes.iter().find(|(changed, _)| *changed == field).map(|(_, change)| change);
            if !matches!(change, Some(Change::Remove)) {
                self.separate(&mut members);
                self.member(field, change, member.zip(value));
            }
        }
        self.untouched(unwritten, &mut members);
        self.text.push(b'}');
    }

    fn member(&mut self, field: Field, change: Option<&Change>, place: Option<(Range<usize>, Range<usize>)>) {
        if let Some((member, value)) = place {
            self.copy(member.start..value.start);
            self.value(field, change, Some(value.clone()));
            self.copy(value.end..member.end);
        } else {
            ["\"", field.key(), "\":"].iter().for_each(|part| self.text.extend_from_slice(part.as_bytes()));
            self.value(field, change, None);
        }
    }

    fn value(&mut self, field: Field, change: Option<&Change>, span: Option<Range<usize>>) {
        let is_object = span.as_ref().is_some_and(|span| self.source.get(span.start) == Some(&b'{'));
        match (change, field.children()) {
            (Some(Change::Set(raw)), _) => self.text.extend_from_slice(&self.edit.values[raw.clone()]),
            (Some(Change::Wrap(before, after)), _) => {
                self.text.extend_from_slice(before.as_bytes());
                self.copy(span.unwrap_or_default());
                self.text.extend_from_slice(after.as_bytes());
            }
            (_, Some(parent)) if is_object => self.object(parent, span),
            (_, Some(parent)) if field != Field::Result => self.object(parent, None),
            _ => self.copy(span.unwrap_or_default()),
        }
    }

    fn untouched(&mut self, run: Range<usize>, members: &mut usize) {
        if self.source.get(run.clone()).is_some_and(|text| !text.iter().copied().all(is_space)) {
            self.separate(members);
            self.copy(run);
        }
    }

    fn separate(&mut self, members: &mut usize) {
        if *members > 0 {
            self.text.push(b',');
        }
        *members += 1;
    }

    /// Gives everything between the delimiters on either side of a value, which includes its key. Searching backwards
    /// is safe because no field's key holds a comma or a brace.
    fn member_around(&self, value: &Range<usize>) -> Range<usize> {
        let before = self.source[..value.start].iter().rposition(|byte| matches!(byte, b',' | b'{'));
        let trailing = self.source[value.end..].iter().take_while(|&&byte| is_space(byte)).count();
        before.unwrap_or_default() + 1..value.end + trailing
    }

    fn copy(&mut self, span: Range<usize>) {
        if span.len() < SHARED_PIECE_BYTES {
            self.text.extend_from_slice(&self.source[span]);
        } else {
            self.done.push(BUDGET.count(std::mem::take(&mut self.text)));
            self.done.push(self.edit.message.bytes().slice(span));
        }
    }
}
