//! Reading a sequence's output: its text, its thinking and tool calls, and its logprob.

use std::borrow::Cow;

use super::Sequence;
use crate::reading::{Piece, Reading};
use crate::{FinishReason, Message, MessagePart, MessageReader};

impl Sequence {
    /// The output's text as far as it is safe to send; empty if the sampler has no vocabulary.
    ///
    /// Until the sequence ends, a possible start of a stop string and an unfinished character are
    /// held back. The stop token is left out, and so is the stop string unless the request includes
    /// it. Bytes that are not UTF-8 become U+FFFD.
    pub fn text(&self) -> Cow<'_, str> {
        let bytes = self.transcript.bytes_from(&self.request.speller, self.output(), 0);
        Cow::Owned(String::from_utf8_lossy(&bytes[..self.text_len()]).into_owned())
    }

    /// The [`text`](Self::text) from the output's byte `start` on, and the byte at which it ends.
    pub(crate) fn text_from(&self, start: usize) -> (String, usize) {
        let end = self.text_len().max(start);
        let bytes = self.transcript.bytes_from(&self.request.speller, self.output(), start);
        (String::from_utf8_lossy(&bytes[..end - start]).into_owned(), end)
    }

    /// The bytes that the output's token at `place` has added to the text. A token that is skipped has none.
    pub(crate) fn spelling_at(&self, place: usize) -> &[u8] {
        self.transcript.bytes_of(&self.request.speller, place, self.output()[place])
    }

    /// How many of the output's tokens are settled: no banned string can take them back, and no stop string can cut the
    /// text before they start. The first `known` are settled already.
    pub(crate) fn settled_tokens(&self, known: usize) -> usize {
        if self.finish_reason.is_some() {
            return self.output().len();
        }
        let released = self.transcript.latest().released;
        let end = self.transcript.first_unsent_place(known);
        (known..end).find(|&place| self.transcript.after(place).byte_len > released).unwrap_or(end)
    }

    /// How many of the output's bytes are in its [`text`](Self::text).
    fn text_len(&self) -> usize {
        let extent = self.transcript.latest();
        // New settings can end a sequence at a length limit while it holds text back. That text then counts too.
        let is_cut_off = self.finish_reason.as_ref().is_some_and(FinishReason::is_length);
        if is_cut_off { extent.byte_len } else { extent.released }
    }

    /// How many of the output's tokens are thinking, with its markers, in all its blocks.
    pub fn thinking_tokens(&self) -> usize {
        self.outline.as_ref().map_or(0, |outline| outline.reading().thinking_tokens())
    }

    /// A reader that takes the output apart as it comes, from its start. Give it to [`new_parts`](Self::new_parts) after
    /// each step, or give it each sample's text.
    ///
    /// After a [`truncate`](Self::truncate), a restore or new tools, make a new reader. One that reads text has to be
    /// given the [`text`](Self::text) so far first.
    pub fn reader(&self) -> MessageReader {
        let source = self.outline.as_ref().map(|outline| {
            (outline.layout.clone(), Reading::new(&outline.layout, outline.starts_as_thinking))
        });
        MessageReader::new(source, self.transcript.after(self.grammars.start()).byte_len)
    }

    /// Returns the parts of the [`message`](Self::message) that have become certain since this was last called with
    /// `reader`. Once the sequence has ended, that is all the rest.
    ///
    /// If a raised length limit lets the sequence go on, the reader goes on too. Text that it gave out at the end is not
    /// given again, and cannot be taken back if it turns out to be the start of a marker or a call.
    pub fn new_parts(&self, reader: &mut MessageReader) -> Vec<MessagePart> {
        let has_ended = self.finish_reason.is_some();
        self.read_into(reader, has_ended);
        if has_ended { reader.take_last_parts() } else { reader.take_parts() }
    }

    /// The output's [`text`](Self::text) as thinking, answer and tool calls.
    pub fn message(&self) -> Message {
        let mut reader = self.reader();
        self.read_into(&mut reader, true);
        if self.finish_reason.is_some() {
            reader.end();
        }
        let calls = self.outline.as_ref().and_then(|outline| outline.layout.calls.as_ref());
        let mut message = Message {
            is_call_named: calls.is_some_and(|calls| calls.offer.is_named),
            ..Message::default()
        };
        message.extend(reader.take_parts());
        message
    }

    /// Gives `reader` each token that it has not had, and whose bytes are all in the text. With `takes_part_of_token`, it
    /// also gets the start of the token that the text ends in, after which it can take no more.
    fn read_into(&self, reader: &mut MessageReader, takes_part_of_token: bool) {
        let text_len = self.text_len();
        for (place, &token) in self.output().iter().enumerate().skip(reader.token_count) {
            let bytes = self.transcript.bytes_of(&self.request.speller, place, token);
            let len_in_text = text_len.saturating_sub(self.transcript.after(place).byte_len);
            if len_in_text >= bytes.len() {
                reader.read_piece(Piece { token: Some(token), bytes });
                reader.token_count += 1;
                continue;
            }
            if takes_part_of_token {
                reader.read_piece(Piece { token: None, bytes: &bytes[..len_in_text] });
                reader.token_count = self.output().len();
            }
            break;
        }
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
