//! Taking an output's text apart into thinking, answer and tool calls, as it comes.

use crate::ToolFormat;
use crate::masks::reasoning::MOST_LEADING_SPACE;

/// An output without its markers. Made by [`Sequence::message`](crate::Sequence::message).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// What came before the end of the thinking.
    pub thinking: String,
    /// What came after it, and before any call.
    pub answer: String,
    /// The last may be unfinished, if the sequence is or was cut short.
    pub tool_calls: Vec<ToolCall>,
}

/// A call of one of the request's tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// A JSON object, as text.
    pub arguments: String,
}

/// The next piece of a [`Message`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MessagePart {
    /// More thinking.
    Thinking(String),
    /// More of the answer.
    Answer(String),
    /// A call starts, of the function with this name.
    Call(String),
    /// More of the latest call's arguments.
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
                    self.tool_calls.last_mut().into_iter().for_each(|call| call.arguments += &text)
                }
            }
        }
    }
}

/// Turns a sequence's streamed text into parts. Made by [`Sequence::reader`](crate::Sequence::reader).
#[derive(Clone, Debug)]
pub struct MessageReader {
    /// The thinking's markers.
    start: String,
    end: String,
    format: Option<ToolFormat>,
    state: State,
    /// What could yet turn out to be a marker.
    unread: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    MayThink,
    Thinking,
    /// Calls can still start.
    MayCall,
    Answer,
    Name,
    Arguments {
        depth: usize,
        is_in_text: bool,
        is_escaped: bool,
    },
    AfterCall,
}

impl MessageReader {
    /// `start` is empty unless the output has yet to open its thinking, and `end` is if there is none.
    pub(crate) fn new(start: &str, end: &str, format: Option<ToolFormat>) -> Self {
        let state = match (start, end) {
            (_, "") => State::MayCall,
            ("", _) => State::Thinking,
            _ => State::MayThink,
        };
        Self { start: start.into(), end: end.into(), format, state, unread: String::new() }
    }

    /// The parts that are certain once a sample's `text` has come.
    pub fn read(&mut self, text: &str) -> Vec<MessagePart> {
        self.unread += text;
        let mut parts = Vec::new();
        while let Some(state) = self.advance(&mut parts) {
            self.state = state;
        }
        parts
    }

    /// What was held back, once the sequence has ended.
    pub fn finish(self) -> Option<MessagePart> {
        match self.state {
            _ if self.unread.is_empty() => None,
            State::Thinking => Some(MessagePart::Thinking(self.unread)),
            State::MayThink | State::MayCall | State::Answer => {
                Some(MessagePart::Answer(self.unread))
            }
            _ => None,
        }
    }

    /// Reads as far as this state goes, and gives the next one if it has reached that.
    fn advance(&mut self, parts: &mut Vec<MessagePart>) -> Option<State> {
        let Self { start, end, format, state, unread } = self;
        let mut emit = |part: fn(String) -> MessagePart, text: String| {
            parts.extend((!text.is_empty()).then(|| part(text)))
        };
        match (state, format) {
            (State::MayThink, _) => {
                Some(if starts_with(unread, start)? { State::Thinking } else { State::MayCall })
            }
            (State::Thinking, _) => {
                let (text, is_found) = take_before(unread, end);
                emit(MessagePart::Thinking, text);
                is_found.then_some(State::MayCall)
            }
            (State::Answer, _) | (_, None) => {
                emit(MessagePart::Answer, std::mem::take(unread));
                None
            }
            (State::MayCall, Some(format)) => {
                let marker = format!("{}{}", format.opening, format.before_name);
                if format.is_only_at_start {
                    return Some(if starts_with(unread, &marker)? {
                        State::Name
                    } else {
                        State::Answer
                    });
                }
                let (text, is_found) = take_before(unread, &marker);
                emit(MessagePart::Answer, text);
                is_found.then_some(State::Name)
            }
            (State::Name, Some(format)) => {
                unread
                    .contains(&*format.after_name)
                    .then(|| emit(MessagePart::Call, take_before(unread, &format.after_name).0))?;
                Some(State::Arguments { depth: 0, is_in_text: false, is_escaped: false })
            }
            (State::Arguments { depth, is_in_text, is_escaped }, _) => {
                let closes = |byte: u8| {
                    match byte {
                        _ if std::mem::take(is_escaped) => return false,
                        b'\\' => *is_escaped = true,
                        b'"' => *is_in_text ^= true,
                        b'{' if !*is_in_text => *depth += 1,
                        b'}' if !*is_in_text => *depth = depth.saturating_sub(1),
                        _ => {}
                    }
                    byte == b'}' && *depth == 0
                };
                let last = unread.bytes().position(closes);
                emit(
                    MessagePart::Arguments,
                    unread.drain(..last.map_or(unread.len(), |at| at + 1)).collect(),
                );
                last.map(|_| State::AfterCall)
            }
            (State::AfterCall, Some(format)) => {
                take_before(unread, &format.before_name).1.then_some(State::Name)
            }
        }
    }
}

/// Whether the text starts with `marker`, after a little space, once that is certain. If so, both are taken off.
fn starts_with(text: &mut String, marker: &str) -> Option<bool> {
    let trimmed = text.trim_ascii_start();
    match (text.len() - trimmed.len(), trimmed.strip_prefix(marker)) {
        (..=MOST_LEADING_SPACE, Some(rest)) => *text = rest.into(),
        (..=MOST_LEADING_SPACE, None) if marker.starts_with(trimmed) => return None,
        _ => return Some(false),
    }
    Some(true)
}

/// Takes off all that is sure to come before `marker`, and says whether that was there. If so, it goes too.
fn take_before(text: &mut String, marker: &str) -> (String, bool) {
    let found = text.find(marker);
    let could_start = |&at: &usize| text.get(at..).is_some_and(|rest| marker.starts_with(rest));
    let end =
        found.or_else(|| (text.len().saturating_sub(marker.len())..text.len()).find(could_start));
    let before = text.drain(..end.unwrap_or(text.len())).collect();
    text.drain(..found.map_or(0, |_| marker.len()));
    (before, found.is_some())
}
