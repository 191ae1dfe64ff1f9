//! Telling a sequence's thinking from its answer.

use super::Sequence;
use crate::masks::reasoning::Opening;
use crate::{Message, MessageReader, ToolChoice};

impl Sequence {
    /// How many of the output's tokens are thinking, with its markers. The rest are the answer.
    pub fn thinking_tokens(&self) -> usize {
        self.answer_start.unwrap_or(if self.is_undecided() { 0 } else { self.output().len() })
    }

    /// A reader for its text from the start: give it each sample's. After a
    /// [`truncate`](Self::truncate) or a restore, give a new one the [`text`](Self::text) so far.
    pub fn reader(&self) -> MessageReader {
        let (request, reasoning) = (&self.request, &self.request.reasoning);
        let can_call = request.has_tools && request.params.tool_choice != Some(ToolChoice::None);
        let format = request.setup.tool_format.as_deref().filter(|_| can_call).cloned();
        MessageReader::new(
            if self.may_think { &reasoning.start } else { "" },
            &reasoning.end,
            format,
        )
    }

    /// Its [`text`](Self::text) as thinking, answer and tool calls.
    pub fn message(&self) -> Message {
        let (mut reader, mut message) = (self.reader(), Message::default());
        message.extend(reader.read(&self.text()));
        message.extend(reader.finish().filter(|_| self.finish_reason.is_some()));
        message
    }

    /// Whether the output so far could be the start of either its thinking or its answer.
    #[inline]
    pub(super) fn is_undecided(&self) -> bool {
        self.may_think
            && self.answer_start.is_none()
            && self.request.reasoning.opening(self.output(), None) == Opening::Undecided
    }

    /// Where the answer will start once `token` has come.
    #[inline]
    pub(super) fn answer_start_after(&self, token: u32) -> Option<usize> {
        self.answer_start.or_else(|| {
            self.request.reasoning.answer_start_after(self.may_think, self.output(), token)
        })
    }

    /// The bytes of the answer that are in the token before it.
    pub(super) fn answer_lead(&self, start: usize) -> &[u8] {
        let lead = self.output()[..start]
            .split_last()
            .and_then(|(&last, before)| self.request.reasoning.bytes_after_end(before, last));
        lead.unwrap_or_default()
    }

    /// How many of the output's `length` bytes are thinking, once `token` has come. `None` if that is undecided.
    #[inline(never)]
    pub(super) fn thinking_bytes(&self, token: u32, length: usize) -> Option<usize> {
        let reasoning = &self.request.reasoning;
        Some(match (self.answer_start, self.answer_start_after(token)) {
            (_, Some(0)) => 0,
            (Some(start), _) => {
                self.journal.at(start - 1).byte_len.saturating_sub(self.answer_lead(start).len())
            }
            (None, Some(_)) => length.saturating_sub(
                reasoning.bytes_after_end(self.output(), token).map_or(0, <[u8]>::len),
            ),
            _ if self.may_think
                && reasoning.opening(self.output(), Some(token)) == Opening::Undecided =>
            {
                return None;
            }
            _ => length,
        })
    }

    /// Finds the answer anew.
    pub(super) fn settle_thinking(&mut self) {
        self.may_think = self.request.reasoning.is_optional_after(self.prompt());
        self.answer_start = self.request.reasoning.answer_start(self.may_think, self.output());
    }

    /// The same, after tokens have been dropped.
    pub(super) fn pull_answer_back(&mut self) {
        let (reasoning, output) = (&self.request.reasoning, &self.history.output);
        let is_open_again = self.may_think && reasoning.opening(output, None) == Opening::Undecided;
        self.answer_start.take_if(|start| *start > output.len() || is_open_again);
    }
}
