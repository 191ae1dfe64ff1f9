//! Version 1 of a snapshot's state. Stored data depends on every name here: add only fields that
//! may be absent. Floats are held as their bits, which keeps them exact, −∞ included.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{SnapshotError, corrupt, first_release};
use crate::request::{Request, Setup};
use crate::rules::selector::Memory;
use crate::sequence::grammars::Grammars;
use crate::sequence::journal::Evidence;
use crate::sequence::{Past, StillValid};
use crate::text::transcript::Extent;
use crate::{FinishReason, SamplingParams, Sequence};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct State {
    vocab_size: usize,
    params: SamplingParams,
    seed: u64,
    stream: u32,
    attempt: u32,
    vetoed: Vec<u32>,
    prompt: Vec<u32>,
    opening_memory: StoredMemory,
    output: Vec<StoredToken>,
    /// The checksum of the output's bytes, if the sampler had a vocabulary.
    text_crc32: Option<u32>,
    /// Why the sequence ended. A length limit is not stored, as it follows from the rest.
    stop: Option<Stop>,
    /// The first output token that the grammar applies to, if it is not the very first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    grammar_start: Option<usize>,
    /// The place and the number of bytes of each token that was skipped, or lost its space.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shortened: Vec<(usize, usize)>,
    /// The place, the attempt and the bans of each token that a banned string has made it draw again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    retries: Vec<(usize, u32, Vec<u32>)>,
    /// The place, the fingerprint and the bans of each of those whose bans wait for other tokens than the output's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dormant_bans: Vec<(usize, u64, Vec<u32>)>,
    /// How many draws banned strings have discarded, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    discarded: Option<usize>,
}

/// The id, the selector's memory, the raw logprob, the probability, and the bytes released.
#[derive(Serialize, Deserialize)]
struct StoredToken(u32, StoredMemory, Option<u32>, Option<u32>, usize);

/// Nothing, mirostat's μ, or adaptive-p's sum and weight.
#[derive(Serialize, Deserialize)]
struct StoredMemory(Vec<u32>);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stop {
    Token(u32),
    String(String),
    Grammar,
    Loop,
    Custom(String),
    Repetition,
}

impl State {
    pub(super) fn of(sequence: &Sequence) -> Self {
        let Sequence { request, journal, transcript, .. } = sequence;
        let stop = sequence.finish_reason.clone().and_then(Stop::of);
        let spelt_len = spelt_len(sequence.output().len(), stop.as_ref());
        let mut output = Vec::with_capacity(sequence.output().len());
        let mut shortened = Vec::new();
        for (place, (&token, evidence)) in
            sequence.output().iter().zip(journal.evidence()).enumerate()
        {
            let extent = transcript.after(place + 1);
            output.push(StoredToken::of(token, evidence, extent.released));
            let length = extent.byte_len - transcript.after(place).byte_len;
            if place < spelt_len && length != request.speller.usual_bytes(token).len() {
                shortened.push((place, length));
            }
        }
        let retries = sequence.retries.places(journal);
        let text_crc32 =
            || crc32fast::hash(&transcript.bytes_from(&request.speller, sequence.output(), 0));
        Self {
            vocab_size: request.plan.vocab_size,
            params: sequence.params().clone(),
            seed: sequence.seed(),
            stream: sequence.stream(),
            attempt: sequence.attempt(),
            vetoed: sequence.retries.vetoed().to_vec(),
            prompt: sequence.prompt().to_vec(),
            opening_memory: StoredMemory::of(journal.opening_memory()),
            output,
            text_crc32: request.setup.table.is_some().then(text_crc32),
            stop,
            grammar_start: Some(sequence.grammars.start()).filter(|&start| start > 0),
            shortened,
            retries: retries
                .map(|(place, attempt, bans)| (place, attempt, bans.to_vec()))
                .collect(),
            dormant_bans: (sequence.retries.dormant_bans(journal))
                .map(|(place, fingerprint, bans)| (place, fingerprint, bans.to_vec()))
                .collect(),
            discarded: Some(sequence.retries.discarded()).filter(|&count| count > 0),
        }
    }

    pub(super) fn open(self, setup: &Setup) -> Result<Sequence, SnapshotError> {
        if self.vocab_size != setup.vocab_size {
            let message =
                format!("it has {} tokens, and the sampler {}", self.vocab_size, setup.vocab_size);
            return Err(SnapshotError::OtherVocabulary { message });
        }
        let request = Request::restored(setup, &self.params, self.prompt.len())?;
        let mut past =
            Past::before_output(&request, &self.prompt, self.seed, self.opening_memory.open()?);
        for stored in &self.output {
            past.history.output.push(stored.0);
            past.journal.push(stored.0, stored.evidence()?);
        }
        self.fill_transcript(&request, &mut past)?;

        past.key.move_to(past.history.len());
        past.key.stream = self.stream;
        for (place, attempt, bans) in self.retries {
            // The key is given the attempt only to check that the noise has room for it.
            past.key.set_attempt(attempt).map_err(corrupt)?;
            past.retries.restore_place(place, attempt, bans, &past.journal);
        }
        for (place, fingerprint, bans) in self.dormant_bans {
            past.retries.restore_dormant_bans(place, fingerprint, bans);
        }
        past.retries.set_discarded(self.discarded.unwrap_or(0));
        past.key.set_attempt(self.attempt).map_err(corrupt)?;
        past.retries.set_vetoed(self.vetoed);
        past.finish_reason = self.stop.map(Stop::open);
        past.grammars = Grammars::new(&request, self.grammar_start.unwrap_or(0));
        Ok(Sequence::assemble(request, past, StillValid::default()))
    }

    /// Spells the output, which is in `past` already, and checks that this gives the text that was stored.
    fn fill_transcript(&self, request: &Request, past: &mut Past) -> Result<(), SnapshotError> {
        let Some(table) = &request.setup.table else {
            for _ in &self.output {
                past.transcript.push(Extent::default());
            }
            return Ok(());
        };
        let tokens = &past.history.output;
        let spelt_len = spelt_len(tokens.len(), self.stop.as_ref());
        let shortened: HashMap<usize, usize> = self.shortened.iter().copied().collect();
        let first_release_ends = self
            .text_crc32
            .and_then(|crc32| first_release::token_ends(table, &tokens[..spelt_len], crc32));

        let mut byte_len = 0;
        for (place, &StoredToken(token, .., mut released)) in self.output.iter().enumerate() {
            if place < spelt_len {
                let length = shortened.get(&place).copied().unwrap_or(table.bytes_of(token).len());
                byte_len +=
                    request.speller.spelling_of_length(token, length).ok_or_else(other_text)?.len();
            }
            if let Some(ends) = &first_release_ends {
                // The stored count is of that release's bytes. As many bytes are held back now as were then.
                let held = ends[place.min(spelt_len - 1)].saturating_sub(released);
                released = byte_len.saturating_sub(held);
            }
            past.transcript.push(Extent { byte_len, released, open_from: released });
        }

        if let Some(crc32) = self.text_crc32
            && first_release_ends.is_none()
            && crc32 != crc32fast::hash(&past.transcript.bytes_from(&request.speller, tokens, 0))
        {
            return Err(other_text());
        }
        let mut extents = (1..=tokens.len()).map(|count| past.transcript.after(count));
        if extents.any(|extent| extent.released > extent.byte_len) {
            return Err(corrupt("it has sent more text than its output has"));
        }
        Ok(())
    }
}

/// How many tokens of an output can have text: all, but for a stop token that has ended it.
fn spelt_len(output_len: usize, stop: Option<&Stop>) -> usize {
    if let Some(Stop::Token(_)) = stop { output_len.saturating_sub(1) } else { output_len }
}

impl StoredToken {
    fn of(token: u32, evidence: Evidence, released: usize) -> Self {
        let raw_logprob = evidence.raw_logprob.map(f32::to_bits);
        let probability = evidence.probability.map(f32::to_bits);
        Self(token, StoredMemory::of(evidence.memory), raw_logprob, probability, released)
    }

    fn evidence(&self) -> Result<Evidence, SnapshotError> {
        let Self(_, memory, raw_logprob, probability, _) = self;
        Ok(Evidence {
            memory: memory.open()?,
            raw_logprob: raw_logprob.map(f32::from_bits),
            probability: probability.map(f32::from_bits),
        })
    }
}

fn other_text() -> SnapshotError {
    SnapshotError::OtherVocabulary { message: "its output has other text here".into() }
}

impl StoredMemory {
    fn of(memory: Memory) -> Self {
        Self(match memory {
            Memory::Blank => Vec::new(),
            Memory::Mirostat { mu } => vec![mu.to_bits()],
            Memory::Adaptive { sum, weight } => vec![sum.to_bits(), weight.to_bits()],
        })
    }

    fn open(&self) -> Result<Memory, SnapshotError> {
        match self.0.iter().copied().map(f32::from_bits).collect::<Vec<_>>()[..] {
            [] => Ok(Memory::Blank),
            [mu] if mu.is_finite() => Ok(Memory::Mirostat { mu }),
            [sum, weight @ 1.0..=f32::MAX] if sum.is_finite() => {
                Ok(Memory::Adaptive { sum, weight })
            }
            _ => Err(corrupt("a selector's state is out of range")),
        }
    }
}

impl Stop {
    fn of(reason: FinishReason) -> Option<Self> {
        match reason {
            FinishReason::StopToken(token) => Some(Self::Token(token)),
            FinishReason::StopString(text) => Some(Self::String(text)),
            FinishReason::Grammar => Some(Self::Grammar),
            FinishReason::Loop => Some(Self::Loop),
            FinishReason::Repetition => Some(Self::Repetition),
            FinishReason::Custom(reason) => Some(Self::Custom(reason)),
            FinishReason::MaxTokens
            | FinishReason::MaxTotalTokens
            | FinishReason::ContextLength => None,
        }
    }

    fn open(self) -> FinishReason {
        match self {
            Self::Token(token) => FinishReason::StopToken(token),
            Self::String(text) => FinishReason::StopString(text),
            Self::Grammar => FinishReason::Grammar,
            Self::Loop => FinishReason::Loop,
            Self::Repetition => FinishReason::Repetition,
            Self::Custom(reason) => FinishReason::Custom(reason),
        }
    }
}
