//! Checks a message's text, whole or in pieces, and notes where its known fields stand.

use std::ops::Range;

use smallvec::SmallVec;

use super::field::Parent;
use super::keys::{Lookalikes, identify};
use super::scan::{OpenValue, Scanner, SyntaxError, resumable};
use super::{Field, Kind, WireErrorKind, json};

const MAX_CHARACTER_BYTES: usize = 4;

/// Each step either succeeds or changes nothing, so the scan can go on when more of the text has come.
#[derive(Debug, Default)]
pub struct SpanScanner {
    spans: Spans,
    at: usize,
    step: Step,
    /// These are only as deep as the table of fields, however deeply the text is nested.
    objects: SmallVec<[OpenObject; 3]>,
    value: OpenValue,
    /// The text is known to be UTF-8 up to this offset.
    encoded: usize,
}

#[derive(Clone, Copy, Debug, Default)]
enum Step {
    #[default]
    Envelope,
    FirstMember,
    NextMember,
    /// The scan is within the value of a member, and looks for no field in it.
    Value(Member),
}

#[derive(Clone, Copy, Debug, Default)]
struct Member {
    field: Option<Field>,
    value_start: usize,
}

/// An object that can hold fields.
#[derive(Clone, Copy, Debug)]
struct OpenObject {
    member: Member,
    parent: Parent,
    lookalikes: Lookalikes,
}

impl SpanScanner {
    pub fn position(&self) -> usize {
        self.at
    }

    /// Scans as far as it can. Each text must begin with the one before. Returns true if only its end stopped the scan.
    pub fn advance(&mut self, text: &[u8]) -> bool {
        let text = resumable(text);
        let tail = text.len().saturating_sub(MAX_CHARACTER_BYTES);
        let is_continuation = |byte: u8| byte >> 6 == 0b10;
        let last_character = text[tail..].iter().rposition(|&byte| !is_continuation(byte)).map(|at| tail + at);
        self.check_encoding(&text[..last_character.unwrap_or(text.len())]).is_ok()
            && self.run(text) == Err(WireErrorKind::Syntax(text.len()))
    }

    pub fn finish(&mut self, text: &[u8]) -> Result<(Kind, Spans), WireErrorKind> {
        u32::try_from(text.len()).map_err(|_| WireErrorKind::Envelope("it is 4 GiB or more"))?;
        self.check_encoding(text)?;
        self.run(text)?;
        Ok((self.spans.kind(text)?, self.spans))
    }

    fn check_encoding(&mut self, text: &[u8]) -> Result<(), WireErrorKind> {
        let unchecked = text.get(self.encoded..).unwrap_or_default();
        self.encoded += simdutf8::basic::from_utf8(unchecked).map_err(|_| WireErrorKind::Encoding)?.len();
        Ok(())
    }

    fn run(&mut self, text: &[u8]) -> Result<(), WireErrorKind> {
        let mut scanner = Scanner::new(text);
        scanner.seek(self.at);
        loop {
            self.step = match (self.step, self.objects.last().copied()) {
                (Step::Envelope, _) => self.open_envelope(&mut scanner)?,
                (_, None) => return Ok(scanner.end()?),
                (Step::Value(member), _) => {
                    scanner.resume_value(&mut self.value).inspect_err(|_| self.at = scanner.position())?;
                    self.close(member, &scanner)
                }
                (_, Some(object)) if scanner.accept(b'}') => {
                    self.objects.pop();
                    self.close(object.member, &scanner)
                }
                (Step::FirstMember, Some(object)) => self.open_member(&mut scanner, object)?,
                (Step::NextMember, Some(object)) => {
                    scanner.expect(b',')?;
                    self.open_member(&mut scanner, object)?
                }
            };
            self.at = scanner.position();
        }
    }

    fn open_envelope(&mut self, scanner: &mut Scanner) -> Result<Step, WireErrorKind> {
        if !scanner.accept(b'{') {
            scanner.value()?;
            scanner.end()?;
            return Err(WireErrorKind::Envelope("it is not an object"));
        }
        let member = Member::default();
        self.objects.push(OpenObject { member, parent: Parent::Envelope, lookalikes: Lookalikes::Refused });
        Ok(Step::FirstMember)
    }

    #[inline(always)]
    fn open_member(&mut self, scanner: &mut Scanner, object: OpenObject) -> Result<Step, WireErrorKind> {
        let field = identify(scanner.key()?, object.parent, object.lookalikes)?;
        if let Some(repeated) = field.filter(|&field| self.spans.span(field).is_some()) {
            return Err(WireErrorKind::Ambiguous(repeated));
        }
        scanner.peek().ok_or(SyntaxError(scanner.position()))?;
        let member = Member { field, value_start: scanner.position() };
        match field.and_then(Field::children) {
            Some(parent) if scanner.accept(b'{') => {
                let is_reply = matches!(field, Some(Field::Result | Field::Error));
                let lookalikes = if is_reply { Lookalikes::Ignored } else { object.lookalikes };
                self.objects.push(OpenObject { member, parent, lookalikes });
                Ok(Step::FirstMember)
            }
            _ if scanner.accept_string() => Ok(self.close(member, scanner)),
            _ => Ok(Step::Value(member)),
        }
    }

    fn close(&mut self, member: Member, scanner: &Scanner) -> Step {
        if let Some(field) = member.field {
            self.spans.0[field as usize] = (member.value_start as u32, scanner.position() as u32);
        }
        Step::NextMember
    }
}

/// Holds the start and end of each field's value. No value can end at zero, so that marks an absent field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spans([(u32, u32); Field::ALL.len()]);

impl Default for Spans {
    fn default() -> Self {
        Self([(0, 0); _])
    }
}

impl Spans {
    pub fn span(&self, field: Field) -> Option<Range<usize>> {
        let (start, end) = self.0[field as usize];
        (end > 0).then_some(start as usize..end as usize)
    }

    pub fn get<'a>(&self, field: Field, text: &'a [u8]) -> Option<&'a [u8]> {
        text.get(self.span(field)?)
    }

    pub fn is_tool_error(&self, text: &[u8]) -> bool {
        self.get(Field::IsError, text) == Some(b"true")
    }

    fn kind(&self, text: &[u8]) -> Result<Kind, WireErrorKind> {
        let get = |field| self.get(field, text);
        // Some libraries write the members that do not apply as `null`.
        let given = |field| get(field).filter(|&raw| raw != b"null");
        let require = |holds: bool, otherwise| holds.then_some(()).ok_or(WireErrorKind::Envelope(otherwise));

        require(get(Field::Jsonrpc).and_then(json::string).is_some_and(|v| v == "2.0"), "\"jsonrpc\" is not \"2.0\"")?;
        let id = given(Field::Id);
        require(matches!(id, None | Some([b'"' | b'-' | b'0'..=b'9', ..])), "\"id\" is no string or number")?;
        match (given(Field::Method), given(Field::Params), given(Field::Result), given(Field::Error)) {
            (Some(method), params, None, None) => {
                require(json::string(method).is_some(), "\"method\" is not a string")?;
                require(matches!(params, None | Some([b'{', ..])), "\"params\" is not an object")?;
                require(id == get(Field::Id), "\"id\" is null")?;
                Ok(if id.is_some() { Kind::Request } else { Kind::Notification })
            }
            (None, None, None, Some(error)) => {
                require(error.starts_with(b"{"), "\"error\" is not an object").map(|()| Kind::Error)
            }
            (None, None, _, None) if get(Field::Result).is_some() => {
                require(id.is_some(), "a result has no \"id\"").map(|()| Kind::Result)
            }
            _ => Err(WireErrorKind::Envelope("it needs exactly one of \"method\", \"result\" and \"error\"")),
        }
    }
}
