//! An output as thinking, answer and tool calls, whole or while it streams.
//!
//! The [`reader`] turns what a [reading](crate::reading) reports into parts, and [`to_json`] translates arguments.

pub(crate) mod reader;
mod to_json;

use serde::de::IgnoredAny;

/// An output taken apart, with its markers removed. It is made by [`Sequence::message`](crate::Sequence::message).
///
/// Two messages are equal if their thinking, their answers and their calls are.
#[derive(Clone, Debug, Default, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The text between the markers of the thinking, from all its blocks. It is empty if there was no thinking.
    pub thinking: String,
    /// The text that is neither thinking nor part of a call. White space that stands alone beside calls is left out.
    pub answer: String,
    /// The tool calls, in order. The last one may not be [whole](ToolCall::is_whole) if the sequence is still running
    /// or was cut short.
    pub tool_calls: Vec<ToolCall>,
    /// Whether the request named the function to call, which changes OpenAI's finish reason.
    pub(crate) is_call_named: bool,
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.thinking == other.thinking
            && self.answer == other.answer
            && self.tool_calls == other.tool_calls
    }
}

/// A call of one of the request's tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// The function's arguments as the text of a JSON object, in whatever syntax the model wrote them.
    pub arguments: String,
    /// The id that the model gave the call, in a format that has ids. Its chat template expects to get this id back.
    pub id: Option<String>,
}

impl ToolCall {
    /// Whether the arguments are complete.
    pub fn is_whole(&self) -> bool {
        serde_json::from_str::<IgnoredAny>(&self.arguments).is_ok()
    }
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
    /// The id of the latest call. It comes before the arguments, unless the format writes it after them.
    CallId(String),
    /// Text to append to the arguments of the latest call.
    Arguments(String),
}

impl Extend<MessagePart> for Message {
    fn extend<I: IntoIterator<Item = MessagePart>>(&mut self, parts: I) {
        for part in parts {
            match (part, self.tool_calls.last_mut()) {
                (MessagePart::Thinking(text), _) => self.thinking += &text,
                (MessagePart::Answer(text), _) => self.answer += &text,
                (MessagePart::Call(name), _) => {
                    self.tool_calls.push(ToolCall { name, ..ToolCall::default() })
                }
                (MessagePart::CallId(id), Some(call)) => call.id = Some(id),
                (MessagePart::Arguments(text), Some(call)) => call.arguments += &text,
                (MessagePart::CallId(_) | MessagePart::Arguments(_), None) => {}
            }
        }
    }
}
