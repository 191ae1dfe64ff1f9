//! Reading a sequence's output: its text, its thinking and tool calls, and its logprob.

use std::borrow::Cow;

use super::Sequence;
use crate::{FinishReason, Message, MessageReader, ToolChoice};

impl Sequence {
    /// The output's text as far as it is safe to send; empty if the sampler has no vocabulary.
    ///
    /// Until the sequence ends, a possible start of a stop string and an unfinished character are
    /// held back. The stop token is left out, and so is the stop string unless the request includes
    /// it. Bytes that are not UTF-8 become U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        let extent = self.transcript.latest();
        // New settings can end a sequence at a length limit while it holds text back. That text then counts too.
        let is_cut_off = self.finish_reason.as_ref().is_some_and(FinishReason::is_length);
        let end = if is_cut_off { extent.byte_len } else { extent.released };
        let bytes = self.transcript.bytes_from(&self.request.speller, self.output(), 0);
        Cow::Owned(String::from_utf8_lossy(&bytes[..end]).into_owned())
    }

    /// How many of the output's tokens are thinking, with its markers. The rest are the answer.
    pub fn thinking_tokens(&self) -> usize {
        match self.thinking.answer_start() {
            Some(start) => start,
            None if self.thinking.is_undecided(&self.request.reasoning, self.output()) => 0,
            None => self.output().len(),
        }
    }

    /// A reader that takes the output's text apart as it comes. Give it each sample's text, from the first on.
    ///
    /// After a [`truncate`](Self::truncate) or a restore, make a new reader and give it the [`text`](Self::text) so far.
    pub fn reader(&self) -> MessageReader {
        let request = &*self.request;
        let can_call = request.has_tools && request.params.tool_choice != Some(ToolChoice::None);
        let format = request.setup.tool_format.as_deref().filter(|_| can_call).cloned();
        // With no opening marker to look for, the reader starts in the thinking.
        let opening_marker =
            if self.thinking.is_optional() { &request.reasoning.start } else { "" };
        MessageReader::new(opening_marker, &request.reasoning.end, format)
    }

    /// The output's [`text`](Self::text) as thinking, answer and tool calls.
    pub fn message(&self) -> Message {
        let mut reader = self.reader();
        let mut message = Message::default();
        message.extend(reader.read(&self.text()));
        if self.finish_reason.is_some() {
            message.extend(reader.finish());
        }
        message
    }

    /// The sum of the output's raw logprobs, whatever the `logprobs_mode`.
    ///
    /// They are computed for requests with logprobs, or with `best_of` above `n`. This is `None` if
    /// any token has none, as a pushed one does.
    pub fn cumulative_logprob(&self) -> Option<f64> {
        self.journal.evidence().map(|evidence| evidence.raw_logprob.map(f64::from)).sum()
    }

    /// The sum of the raw logprobs that were computed.
    pub(crate) fn known_logprob(&self) -> f64 {
        self.journal.evidence().filter_map(|evidence| evidence.raw_logprob).map(f64::from).sum()
    }

    /// Each output token's probability before truncation, where it is known.
    pub(crate) fn probabilities(&self) -> impl DoubleEndedIterator<Item = Option<f32>> {
        self.journal.evidence().map(|evidence| evidence.probability)
    }
}
