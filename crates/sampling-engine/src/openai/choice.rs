//! One entry of a response's `choices`.
//!
//! A [`Choice`] remembers how much of its sequence it has written, and each call writes what has become certain since.
//! A whole response is one such call on a finished sequence, so it has the text and logprobs of the stream.

use serde_json::json;

use super::echo::Echo;
use super::logprobs::{CharacterCount, ChatLogprobs, PlacedToken};
use super::message::{self, MessageStream};
use super::response::{ChoiceLogprobs, Content, WrittenChoice};
use crate::{FinishReason, Sequence, Vocabulary};

/// What all the choices of a response have in common.
#[derive(Clone, Copy)]
pub(super) struct Shared<'a> {
    /// The response's id, without the prefix for its endpoint.
    pub(super) id: &'a str,
    pub(super) vocabulary: &'a dyn Vocabulary,
    pub(super) has_logprobs: bool,
    /// Whether the request asks for its prompt and no tokens, so that the one token of each output is left out.
    pub(super) only_echoes: bool,
}

/// How far one choice has been written.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    /// The choice's place among all those of the response.
    index: usize,
    /// Whether the finish reason has been written, after which nothing follows.
    pub(super) is_finished: bool,
    /// How many of the output's tokens have been settled, and so have had any logprobs written.
    written_tokens: usize,
    /// The fingerprint of the prompt and those tokens. `None` before anything has been written.
    fingerprint: Option<u64>,
    /// The deltas of a streamed chat completion. `None` before the first.
    message: Option<MessageStream>,
    /// The text of a completion. `None` before its first piece.
    text: Option<WrittenText>,
}

/// How much of a completion's text has been written.
#[derive(Clone, Debug)]
struct WrittenText {
    /// How many of the output's bytes have been written.
    bytes: usize,
    /// How many characters have been written, with those of an echoed prompt.
    characters: usize,
    /// The offset of the next token whose logprobs are written.
    offset: CharacterCount,
}

impl Choice {
    pub(super) fn new(index: usize) -> Self {
        Self {
            index,
            is_finished: false,
            written_tokens: 0,
            fingerprint: None,
            message: None,
            text: None,
        }
    }

    /// Whether `sequence` still starts with all that has been written of it.
    pub(super) fn is_start_of(&self, sequence: &Sequence) -> bool {
        self.fingerprint.is_none_or(|fingerprint| {
            self.written_tokens <= sequence.output().len()
                && sequence.fingerprint_at(self.written_tokens) == fingerprint
        })
    }

    /// Writes the choice of a whole chat completion.
    pub(super) fn whole_message(
        &mut self,
        sequence: &Sequence,
        shared: Shared<'_>,
    ) -> WrittenChoice {
        let message = sequence.message();
        let finish_reason =
            sequence.finish_reason().map(|reason| message::finish_reason(reason, &message));
        let logprobs = self.next_chat_logprobs(sequence, shared);
        let message = message::whole(message, &self.call_prefix(shared));
        self.written(Content::Message(message), logprobs.map(ChoiceLogprobs::Chat), finish_reason)
    }

    /// Writes the choice for each of a chat stream's next chunks: one with the role if the message starts here, one with
    /// anything new, and one with the finish reason.
    pub(super) fn next_deltas(
        &mut self,
        sequence: &Sequence,
        shared: Shared<'_>,
    ) -> Vec<WrittenChoice> {
        let mut choices = Vec::new();
        // The role has a chunk of its own, as OpenAI's Python client counts any logprobs in a choice's first chunk twice.
        if self.message.is_none() {
            choices.push(self.written(Content::Delta(json!({"role": "assistant"})), None, None));
        }
        let logprobs = self
            .next_chat_logprobs(sequence, shared)
            .filter(|logprobs| !logprobs.content.is_empty());
        let call_prefix = self.call_prefix(shared);
        let delta = self
            .message
            .get_or_insert_with(|| MessageStream::new(sequence, call_prefix))
            .next_delta(sequence);
        if !delta.is_empty() || logprobs.is_some() {
            choices.push(self.written(
                Content::Delta(delta.into()),
                logprobs.map(ChoiceLogprobs::Chat),
                None,
            ));
        }
        // The reason has a chunk of its own, as some clients read no further in a chunk that has one.
        if let Some(reason) = sequence.finish_reason() {
            let reason = message::finish_reason(reason, &sequence.message());
            choices.push(self.written(Content::Delta(json!({})), None, Some(reason)));
            self.is_finished = true;
        }
        choices
    }

    /// Writes the next piece of a completion's choice, or returns `None` if nothing is new. The first piece starts with
    /// `echo`, which is empty for a request without one.
    pub(super) fn next_text(
        &mut self,
        sequence: &Sequence,
        echo: &Echo,
        shared: Shared<'_>,
    ) -> Option<WrittenChoice> {
        let mut piece = if self.text.is_none() { echo.clone() } else { Echo::default() };
        let mut finish_reason = Some("length");
        if !shared.only_echoes {
            self.add_output(sequence, &mut piece, shared);
            finish_reason = sequence.finish_reason().map(FinishReason::as_str);
        }
        self.is_finished = finish_reason.is_some();
        if piece.text.is_empty() && piece.logprobs.tokens.is_empty() && !self.is_finished {
            return None;
        }
        let logprobs = shared.has_logprobs.then_some(ChoiceLogprobs::Completion(piece.logprobs));
        Some(self.written(Content::Text(piece.text), logprobs, finish_reason))
    }

    fn written(
        &self,
        content: Content,
        logprobs: Option<ChoiceLogprobs>,
        finish_reason: Option<&'static str>,
    ) -> WrittenChoice {
        WrittenChoice { index: self.index, content, logprobs, finish_reason, prompt_logprobs: None }
    }

    /// Appends the output's new text, and the logprobs of its newly settled tokens, to `piece`.
    fn add_output(&mut self, sequence: &Sequence, piece: &mut Echo, shared: Shared<'_>) {
        let tokens = self.next_tokens(sequence, shared);
        let written = self.text.get_or_insert_with(|| {
            let characters = piece.text.chars().count();
            WrittenText { bytes: 0, characters, offset: CharacterCount::after(characters) }
        });
        let (text, end) = sequence.text_from(written.bytes);
        written.bytes = end;
        written.characters += text.chars().count();
        piece.text += &text;
        for token in tokens {
            // The last tokens of a stop string start past the end of the text.
            let offset = written.offset.pass(token.spelling).min(written.characters);
            piece.logprobs.push(token, offset, shared.vocabulary);
        }
    }

    /// The logprobs of the newly settled tokens, or `None` if the request wants none.
    fn next_chat_logprobs(
        &mut self,
        sequence: &Sequence,
        shared: Shared<'_>,
    ) -> Option<ChatLogprobs> {
        let mut logprobs = ChatLogprobs::default();
        for token in self.next_tokens(sequence, shared) {
            logprobs.push(token, shared.vocabulary);
        }
        shared.has_logprobs.then_some(logprobs)
    }

    /// The tokens that have been settled since the last call. There are none if the request wants no logprobs.
    fn next_tokens<'s>(
        &mut self,
        sequence: &'s Sequence,
        shared: Shared<'_>,
    ) -> Vec<PlacedToken<'s>> {
        let places = self.written_tokens..sequence.settled_tokens(self.written_tokens);
        self.written_tokens = places.end;
        self.fingerprint = Some(sequence.fingerprint_at(places.end));
        if !shared.has_logprobs {
            return Vec::new();
        }
        let mut kept = sequence.kept_logprobs(places.start).peekable();
        let token_at = |place: usize| PlacedToken {
            id: sequence.output()[place],
            spelling: sequence.spelling_at(place),
            logprobs: kept
                .next_if(|(own_place, _)| *own_place == place)
                .map(|(_, logprobs)| logprobs),
        };
        places.map(token_at).collect()
    }

    /// The start of the ids that are made up for this choice's calls.
    fn call_prefix(&self, shared: Shared<'_>) -> String {
        format!("call_{}_{}", shared.id, self.index)
    }
}
