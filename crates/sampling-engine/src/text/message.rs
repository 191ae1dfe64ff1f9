//! Taking an output's text apart into thinking, answer and tool calls, while it streams.
//!
//! A [`MessageReader`] is a state machine over the text. A marker can be split between samples, so
//! the reader holds back any text that could be the start of the marker that it is looking for.

use super::MOST_LEADING_SPACE;
use crate::ToolFormat;

/// An output taken apart, with its markers removed. It is made by [`Sequence::message`](crate::Sequence::message).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The text between the markers of the thinking. It is empty if there was no thinking.
    pub thinking: String,
    /// The text after the thinking and before the first tool call.
    pub answer: String,
    /// The tool calls, in order. The last one may be unfinished if the sequence is still running
    /// or was cut short.
    pub tool_calls: Vec<ToolCall>,
}

/// A call of one of the request's tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// The function's arguments, as the text of a JSON object.
    pub arguments: String,
}

/// The next piece of a [`Message`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessagePart {
    /// Text to append to the thinking.
    Thinking(String),
    /// Text to append to the answer.
    Answer(String),
    /// The start of a new call, with the name of its function.
    Call(String),
    /// Text to append to the arguments of the latest call.
    Arguments(String),
}

impl Extend<MessagePart> for Message {
    fn extend<I: IntoIterator<Item = MessagePart>>(&mut self, parts: I) {
        for part in parts {
            match part {
                MessagePart::Thinking(text) => self.thinking += &text,
                MessagePart::Answer(text) => self.answer += &text,
                MessagePart::Call(name) => {
                    self.tool_calls.push(ToolCall { name, arguments: String::new() })
                }
                MessagePart::Arguments(text) => {
                    if let Some(call) = self.tool_calls.last_mut() {
                        call.arguments += &text;
                    }
                }
            }
        }
    }
}

/// Turns a sequence's streamed text into [`MessagePart`]s. It is made by
/// [`Sequence::reader`](crate::Sequence::reader).
#[derive(Clone, Debug)]
pub struct MessageReader {
    /// The marker that opens the thinking. It is empty unless the output has to write it.
    thinking_start: String,
    /// The marker that ends the thinking. It is empty if the request has no thinking.
    thinking_end: String,
    /// The format of the tool calls. `None` means that the request cannot call tools.
    format: Option<ToolFormat>,
    state: ReaderState,
    /// The text that has come but has not been given out, because it could be part of a marker or
    /// of a function's name.
    unread: String,
}

/// The part of the output that a reader is in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ReaderState {
    /// The output has not yet shown whether it starts with the marker that opens the thinking.
    MayThink,
    /// The reader is in the thinking, and looks for its end marker.
    Thinking,
    /// The reader is in the answer, and tool calls can still start.
    MayCall,
    /// The reader is in the answer, and it is too late for a tool call.
    Answer,
    /// The reader is in a function's name.
    Name,
    /// The reader is in a call's arguments.
    Arguments(ObjectScanner),
    /// A call has ended, and the reader skips the text up to the next call's name.
    AfterCall,
}

/// Finds the end of a JSON object whose text comes in pieces.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct ObjectScanner {
    /// The number of braces that are open, not counting those in strings.
    depth: usize,
    is_in_string: bool,
    /// Whether the last byte was a backslash that escapes the next one.
    is_escaped: bool,
}

impl ObjectScanner {
    /// Reads one byte, and returns whether it is the brace that closes the object.
    fn closes_with(&mut self, byte: u8) -> bool {
        if self.is_escaped {
            self.is_escaped = false;
            return false;
        }
        match byte {
            b'\\' => self.is_escaped = true,
            b'"' => self.is_in_string = !self.is_in_string,
            b'{' if !self.is_in_string => self.depth += 1,
            b'}' if !self.is_in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        byte == b'}' && self.depth == 0
    }
}

impl MessageReader {
    /// Makes a reader for an output from its start. An empty `thinking_end` means that there is no
    /// thinking. Otherwise, an empty `thinking_start` means that the output starts as thinking.
    pub(crate) fn new(
        thinking_start: &str,
        thinking_end: &str,
        format: Option<ToolFormat>,
    ) -> Self {
        let state = if thinking_end.is_empty() {
            ReaderState::MayCall
        } else if thinking_start.is_empty() {
            ReaderState::Thinking
        } else {
            ReaderState::MayThink
        };
        Self {
            thinking_start: thinking_start.into(),
            thinking_end: thinking_end.into(),
            format,
            state,
            unread: String::new(),
        }
    }

    /// Reads the `text` of the next sample, and returns the parts that are now certain. Text that
    /// could be the start of a marker is held back for a later call.
    pub fn read(&mut self, text: &str) -> Vec<MessagePart> {
        self.unread += text;
        let mut parts = Vec::new();
        while let Some(state) = self.advance(&mut parts) {
            self.state = state;
        }
        parts
    }

    /// Returns any thinking or answer that is still held back. Call it once the sequence has ended.
    pub fn finish(self) -> Option<MessagePart> {
        if self.unread.is_empty() {
            return None;
        }
        match self.state {
            ReaderState::Thinking => Some(MessagePart::Thinking(self.unread)),
            ReaderState::MayThink | ReaderState::MayCall | ReaderState::Answer => {
                Some(MessagePart::Answer(self.unread))
            }
            ReaderState::Name | ReaderState::Arguments(_) | ReaderState::AfterCall => None,
        }
    }

    /// Moves the unread text that belongs to the current state into `parts`. Returns the next state
    /// if the text reaches it, and `None` if more text is needed.
    fn advance(&mut self, parts: &mut Vec<MessagePart>) -> Option<ReaderState> {
        let unread = &mut self.unread;
        match (&mut self.state, &self.format) {
            (ReaderState::MayThink, _) => {
                let is_thinking = take_leading_marker(unread, &self.thinking_start)?;
                Some(if is_thinking { ReaderState::Thinking } else { ReaderState::MayCall })
            }
            (ReaderState::Thinking, _) => {
                let (thinking, has_ended) = take_until_marker(unread, &self.thinking_end);
                push_part(parts, MessagePart::Thinking, thinking);
                has_ended.then_some(ReaderState::MayCall)
            }
            // Without a tool format, all that follows the thinking is the answer.
            (ReaderState::Answer, _) | (_, None) => {
                push_part(parts, MessagePart::Answer, std::mem::take(unread));
                None
            }
            (ReaderState::MayCall, Some(format)) if format.is_only_at_start => {
                let is_call = take_leading_marker(unread, &format.start_of_calls())?;
                Some(if is_call { ReaderState::Name } else { ReaderState::Answer })
            }
            (ReaderState::MayCall, Some(format)) => {
                let (answer, has_call) = take_until_marker(unread, &format.start_of_calls());
                push_part(parts, MessagePart::Answer, answer);
                has_call.then_some(ReaderState::Name)
            }
            (ReaderState::Name, Some(format)) => {
                // A name is given out only once it is whole.
                if !unread.contains(&*format.after_name) {
                    return None;
                }
                let (name, _) = take_until_marker(unread, &format.after_name);
                push_part(parts, MessagePart::Call, name);
                Some(ReaderState::Arguments(ObjectScanner::default()))
            }
            (ReaderState::Arguments(scanner), _) => {
                let closing_brace = unread.bytes().position(|byte| scanner.closes_with(byte));
                let end = closing_brace.map_or(unread.len(), |offset| offset + 1);
                push_part(parts, MessagePart::Arguments, unread.drain(..end).collect());
                closing_brace.is_some().then_some(ReaderState::AfterCall)
            }
            (ReaderState::AfterCall, Some(format)) => {
                let (_, has_next_call) = take_until_marker(unread, &format.before_name);
                has_next_call.then_some(ReaderState::Name)
            }
        }
    }
}

/// Appends a part of this `kind`, unless `text` is empty.
fn push_part(parts: &mut Vec<MessagePart>, kind: fn(String) -> MessagePart, text: String) {
    if !text.is_empty() {
        parts.push(kind(text));
    }
}

/// Returns whether `text` starts with `marker`, after at most [`MOST_LEADING_SPACE`] bytes of white
/// space, and removes both if it does. `None` means that the text is still too short to tell.
fn take_leading_marker(text: &mut String, marker: &str) -> Option<bool> {
    let trimmed = text.trim_ascii_start();
    if text.len() - trimmed.len() > MOST_LEADING_SPACE {
        return Some(false);
    }
    if let Some(rest) = trimmed.strip_prefix(marker) {
        *text = rest.into();
        return Some(true);
    }
    if marker.starts_with(trimmed) { None } else { Some(false) }
}

/// Removes and returns all of `text` that is sure to come before `marker`, and also returns whether
/// the marker was found. A whole marker is removed too. An ending that could grow into one is left.
fn take_until_marker(text: &mut String, marker: &str) -> (String, bool) {
    if let Some(offset) = text.find(marker) {
        let before = text.drain(..offset).collect();
        text.drain(..marker.len());
        return (before, true);
    }
    let could_start_marker =
        |&offset: &usize| text.get(offset..).is_some_and(|rest| marker.starts_with(rest));
    let earliest = text.len().saturating_sub(marker.len());
    let held_from = (earliest..text.len()).find(could_start_marker).unwrap_or(text.len());
    (text.drain(..held_from).collect(), false)
}
