//! Making the parts of a message from the events of a reading.

use std::sync::Arc;

use super::MessagePart;
use super::to_json::ToJson;
use crate::reading::{Event, Layout, Piece, Reading, Role};
use crate::text::whole_characters;

/// Turns an output into [`MessagePart`]s while it streams. It is made by [`Sequence::reader`](crate::Sequence::reader).
///
/// Either give it each sample's text with [`read`](Self::read), or let it look at the sequence with
/// [`Sequence::new_parts`](crate::Sequence::new_parts). Use only one of the two for a reader.
#[derive(Clone, Debug)]
pub struct MessageReader {
    /// The layout, with the reading so far. `None` if all of the output is the answer.
    source: Option<(Arc<Layout>, Reading)>,
    /// The byte of the output from which the request's grammar and tools apply.
    in_force_from: usize,
    /// The number of the sequence's tokens that have been read. It stays 0 for a reader that is given text.
    pub(crate) token_count: usize,
    /// The `token_count` at which the held text has last been given out, because the sequence had ended.
    ended_at: Option<usize>,
    assembler: Assembler,
}

impl MessageReader {
    /// Makes a reader for an output from its start, given the reading there.
    pub(crate) fn new(source: Option<(Arc<Layout>, Reading)>, in_force_from: usize) -> Self {
        Self {
            source,
            in_force_from,
            token_count: 0,
            ended_at: None,
            assembler: Assembler::default(),
        }
    }

    /// Reads the `text` of the next sample, and returns the parts that are now certain. Text that could be the start of
    /// a marker is held back for a later call.
    ///
    /// A marker that has to be one token is taken for that token if it comes whole in one text.
    pub fn read(&mut self, text: &str) -> Vec<MessagePart> {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let piece = self.first_piece(rest);
            self.read_piece(piece);
            rest = &rest[piece.bytes.len()..];
        }
        self.take_parts()
    }

    /// Returns any thinking or answer that is still held back. Call it once the sequence has ended.
    pub fn finish(mut self) -> Option<MessagePart> {
        self.end();
        self.take_parts().pop()
    }

    /// Returns the marker's token that `text` starts with, or else the text up to the next such token.
    fn first_piece<'t>(&self, text: &'t [u8]) -> Piece<'t> {
        let plain = |len: usize| Piece { token: None, bytes: &text[..len] };
        let Some((layout, reading)) = &self.source else { return plain(text.len()) };
        let Some(table) = &layout.table else { return plain(text.len()) };
        let token_at = |at: usize| {
            let starts_here = |&id: &u32| {
                !table.bytes_of(id).is_empty() && text[at..].starts_with(table.bytes_of(id))
            };
            layout.marker_tokens().filter(starts_here).max_by_key(|&id| table.bytes_of(id).len())
        };
        if let Some(id) = token_at(0) {
            return Piece { token: Some(id), bytes: &text[..table.bytes_of(id).len()] };
        }
        let ends_piece =
            |&at: &usize| token_at(at).is_some() || reading.byte_len() + at == self.in_force_from;
        plain((1..text.len()).find(ends_piece).unwrap_or(text.len()))
    }

    pub(crate) fn read_piece(&mut self, piece: Piece<'_>) {
        let assembler = &mut self.assembler;
        let Some((layout, reading)) = &mut self.source else {
            return assembler.output.end_of(Kind::Answer).extend_from_slice(piece.bytes);
        };
        if reading.byte_len() >= self.in_force_from {
            reading.put_in_force(layout, |event| assembler.take(layout, event));
        }
        assembler.unsettled.extend_from_slice(piece.bytes);
        reading.read(layout, piece, |event| assembler.take(layout, event));
        assembler.drop_settled();
    }

    /// Returns all the parts that are left, for a sequence that has ended. The reader can still go on, because a raised
    /// length limit lets the sequence do so.
    pub(crate) fn take_last_parts(&mut self) -> Vec<MessagePart> {
        if self.ended_at.replace(self.token_count) == Some(self.token_count) {
            return Vec::new();
        }
        let mut parts = self.take_parts();
        let mut ended = self.clone();
        ended.end();
        let held_parts = ended.take_parts();
        if !held_parts.is_empty() {
            let Assembler { unsettled, offset, output, .. } = &mut self.assembler;
            output.given_len = *offset + whole_characters(unsettled);
        }
        parts.extend(held_parts);
        parts
    }

    /// Reads the end of the output, after which the reader cannot go on.
    pub(crate) fn end(&mut self) {
        if let Some((layout, reading)) = &mut self.source {
            reading.finish(layout, |event| self.assembler.take(layout, event));
        }
        self.assembler.output.has_ended = true;
    }

    /// Returns the parts that have become certain since the last call.
    pub(crate) fn take_parts(&mut self) -> Vec<MessagePart> {
        self.assembler.output.take()
    }
}

/// Sorts the bytes of an output into parts, as events say what they are.
#[derive(Clone, Debug, Default)]
struct Assembler {
    /// The output's bytes from the one at `offset` on.
    unsettled: Vec<u8>,
    offset: usize,
    /// The end of the last span.
    settled: usize,
    /// The call whose arguments are being read.
    call: Option<OpenCall>,
    /// Whether the last call was not valid, so that the rest of its markup follows it into the answer.
    is_call_spoilt: bool,
    output: Output,
}

#[derive(Clone, Debug)]
struct OpenCall {
    /// The index of its tool in the offer.
    tool: usize,
    to_json: ToJson,
    /// `None` if masks vouch for the call, whose parts then go out at once.
    unchecked: Option<UncheckedCall>,
}

/// A call that is kept back until it is known to be valid.
#[derive(Clone, Debug, Default)]
struct UncheckedCall {
    /// All its text so far, which becomes part of the answer if it is not valid.
    text: Vec<u8>,
    id: Vec<u8>,
    arguments: Vec<u8>,
}

impl Assembler {
    fn drop_settled(&mut self) {
        self.unsettled.drain(..self.settled - self.offset);
        self.offset = self.settled;
    }

    fn take(&mut self, layout: &Layout, event: Event) {
        match event {
            Event::Span { role, end } => self.span(layout, role, end),
            Event::Call { tool, is_enforced, .. } => {
                let Some(calls) = &layout.calls else { return };
                if is_enforced {
                    self.output.begin(Kind::Call, calls.offer.tools[tool].name.as_bytes());
                }
                let unchecked = if is_enforced { None } else { Some(UncheckedCall::default()) };
                self.call = Some(OpenCall { tool, to_json: ToJson::default(), unchecked });
                self.is_call_spoilt = false;
            }
            Event::Id(range) => {
                let id = &self.unsettled[range.start - self.offset..range.end - self.offset];
                match self.call.as_mut().and_then(|call| call.unchecked.as_mut()) {
                    Some(unchecked) => unchecked.id = id.to_vec(),
                    None if self.is_call_spoilt => {}
                    None => self.output.begin(Kind::CallId, id),
                }
            }
            Event::ArgumentsEnd => self.end_call(layout),
            Event::Misfit => {
                if let Some(unchecked) = self.call.take().and_then(|call| call.unchecked) {
                    self.output.append(Kind::Answer, &unchecked.text, self.settled);
                }
            }
        }
    }

    fn span(&mut self, layout: &Layout, role: Role, end: usize) {
        let bytes = &self.unsettled[self.settled - self.offset..end - self.offset];
        self.settled = end;
        match (role, &mut self.call, &layout.calls) {
            (Role::Thinking, ..) => self.output.append(Kind::Thinking, bytes, end),
            (Role::Answer, ..) => self.output.append(Kind::Answer, bytes, end),
            (Role::CallMarkup, None, _) if self.is_call_spoilt => {
                self.output.append(Kind::Answer, bytes, end)
            }
            (_, Some(call), Some(calls)) => {
                let json = match &mut call.unchecked {
                    Some(unchecked) => {
                        unchecked.text.extend_from_slice(bytes);
                        &mut unchecked.arguments
                    }
                    None => self.output.end_of(Kind::Arguments),
                };
                call.to_json.read(
                    &calls.notation,
                    &calls.offer.tools[call.tool].schema,
                    role,
                    bytes,
                    json,
                );
            }
            _ => {}
        }
    }

    fn end_call(&mut self, layout: &Layout) {
        let (Some(call), Some(calls)) = (self.call.take(), &layout.calls) else { return };
        let Some(mut unchecked) = call.unchecked else {
            return call.to_json.finish(&calls.notation, self.output.end_of(Kind::Arguments));
        };
        call.to_json.finish(&calls.notation, &mut unchecked.arguments);
        let tool = &calls.offer.tools[call.tool];
        let arguments = serde_json::from_slice(&unchecked.arguments);
        if arguments.is_ok_and(|arguments| tool.schema.fits(tool.schema.root, &arguments)) {
            self.output.begin(Kind::Call, tool.name.as_bytes());
            self.output.begin(Kind::CallId, &unchecked.id);
            self.output.begin(Kind::Arguments, &unchecked.arguments);
        } else {
            self.output.append(Kind::Answer, &unchecked.text, self.settled);
            self.is_call_spoilt = true;
        }
    }
}

/// The variants of [`MessagePart`].
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Thinking,
    Answer,
    Call,
    CallId,
    Arguments,
}

/// The parts that have not been given out yet. They are held as bytes, because a token can end inside a character.
#[derive(Clone, Debug, Default)]
struct Output {
    parts: Vec<(Kind, Vec<u8>)>,
    has_ended: bool,
    /// The output's bytes before this one went out as thinking or answer when the sequence ended, although they were
    /// being held back. It is 0 unless that has happened.
    given_len: usize,
}

impl Output {
    fn begin(&mut self, kind: Kind, bytes: &[u8]) {
        self.parts.push((kind, bytes.to_vec()));
    }

    /// Returns the last part if it is of this kind, and otherwise a new one.
    fn end_of(&mut self, kind: Kind) -> &mut Vec<u8> {
        if self.parts.last().is_none_or(|(last, _)| *last != kind) {
            self.begin(kind, &[]);
        }
        let last = self.parts.len() - 1;
        &mut self.parts[last].1
    }

    /// Appends thinking or answer that ends at the output's byte `end`, leaving out what has been given already.
    fn append(&mut self, kind: Kind, bytes: &[u8], end: usize) {
        let new_len = end.saturating_sub(self.given_len).min(bytes.len());
        self.end_of(kind).extend_from_slice(&bytes[bytes.len() - new_len..]);
    }

    /// Gives out all the parts that are not empty, except for an unfinished character at their end. At the end of the
    /// output that becomes U+FFFD, but not in arguments, where it would spoil a call that goes on later.
    fn take(&mut self) -> Vec<MessagePart> {
        let mut parts = std::mem::take(&mut self.parts);
        parts.retain(|(_, bytes)| !bytes.is_empty());
        if let Some((kind, bytes)) = parts.last_mut()
            && (!self.has_ended || *kind == Kind::Arguments)
            && whole_characters(bytes) < bytes.len()
        {
            self.parts.push((*kind, bytes.split_off(whole_characters(bytes))));
        }
        let mut given = Vec::new();
        for (kind, bytes) in parts.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
            let text = String::from_utf8_lossy(&bytes).into_owned();
            given.push(match kind {
                Kind::Thinking => MessagePart::Thinking(text),
                Kind::Answer => MessagePart::Answer(text),
                Kind::Call => MessagePart::Call(text),
                Kind::CallId => MessagePart::CallId(text),
                Kind::Arguments => MessagePart::Arguments(text),
            });
        }
        given
    }
}
