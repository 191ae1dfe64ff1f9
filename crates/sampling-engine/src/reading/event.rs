//! What a reading reports as it goes.

use std::ops::Range;

/// Something that has become certain about an output.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Event {
    /// The bytes from the end of the last span up to `end` have this role. A span can be empty.
    Span { role: Role, end: usize },
    /// The text that has not been in a span yet is the start of a call, whose arguments begin at the byte
    /// `arguments_start`. `tool` is an index into the offer's tools.
    Call { tool: usize, arguments_start: usize, is_enforced: bool },
    /// These bytes, which have not been in a span yet, are the id of the latest call.
    Id(Range<usize>),
    /// The arguments of the latest call are complete.
    ArgumentsEnd,
    /// The arguments of the latest call have broken off, because the text does not follow their syntax.
    Misfit,
}

/// What some bytes of an output are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Thinking,
    Answer,
    /// The bytes are markers of the thinking or of the answer.
    Marker,
    /// The bytes belong to a call, and are outside its arguments.
    CallMarkup,
    /// The bytes are in arguments that are written like JSON, outside any string.
    Syntax,
    /// The bytes open or close a string.
    Quote,
    /// The bytes are inside a string.
    Quoted,
    /// The bytes are the key of a tagged argument.
    Key,
    /// The bytes are the last marker before the value of a tagged argument.
    ValueStart,
    /// The bytes are the value of a tagged argument.
    Value,
    /// The bytes are the marker after the value of a tagged argument.
    ValueEnd,
    /// The bytes are other markers of tagged arguments, or white space between them.
    Tag,
}
