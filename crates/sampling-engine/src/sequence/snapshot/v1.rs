//! Version 1 of a snapshot's state. Stored data depends on every name here: add only fields that
//! may be absent. Floats are held as their bits, which keeps them exact, −∞ included.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{SnapshotError, corrupt};
use crate::request::Setup;
use crate::sequence::rewind::Retry;
use crate::sequence::sample::{Entry, Evidence, fingerprint_after};
use crate::sequence::selector::Memory;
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
    /// Of the output's bytes, if the sampler had a vocabulary.
    text_crc32: Option<u32>,
    /// Length limits are not stored, as they follow from the rest.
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
        let stored = |(&token, entry): (&u32, &Entry)| {
            let Evidence { memory, raw_logprob, probability } = entry.evidence;
            let (raw_logprob, probability) =
                (raw_logprob.map(f32::to_bits), probability.map(f32::to_bits));
            StoredToken(token, StoredMemory::of(memory), raw_logprob, probability, entry.released)
        };
        let has_text = sequence.request.setup.table.is_some();
        let has_stop_token = matches!(sequence.finish_reason, Some(FinishReason::StopToken(_)));
        let ends = || sequence.journal.iter().map(|entry| entry.byte_len);
        let lengths = ends().zip([0].into_iter().chain(ends())).map(|(end, start)| end - start);
        let lengths =
            lengths.take(sequence.output().len().saturating_sub(has_stop_token.into())).enumerate();
        Self {
            shortened: lengths
                .filter(|&(at, length)| {
                    length != sequence.request.bytes_of(sequence.output()[at]).len()
                })
                .collect(),
            retries: sequence
                .retries
                .iter()
                .map(|(&at, retry)| (at, retry.attempt, sequence.bans_at(at).to_vec()))
                .collect(),
            vocab_size: sequence.request.plan.vocab_size,
            params: sequence.params().clone(),
            seed: sequence.seed(),
            stream: sequence.stream(),
            attempt: sequence.attempt(),
            vetoed: sequence.vetoed.clone(),
            prompt: sequence.prompt().to_vec(),
            opening_memory: StoredMemory::of(sequence.opening_memory),
            output: sequence.output().iter().zip(sequence.journal.iter()).map(stored).collect(),
            text_crc32: has_text.then(|| crc32fast::hash(&sequence.bytes_from(0))),
            stop: sequence.finish_reason.clone().and_then(Stop::of),
            grammar_start: sequence.grammar.as_ref().map(|it| it.start).filter(|&start| start > 0),
        }
    }

    pub(super) fn open(self, setup: &Setup) -> Result<Sequence, SnapshotError> {
        if self.vocab_size != setup.vocab_size {
            let message =
                format!("it has {} tokens, and the sampler {}", self.vocab_size, setup.vocab_size);
            return Err(SnapshotError::OtherVocabulary { message });
        }
        let mut sequence = Sequence::new(setup, &self.params, &self.prompt)?;
        sequence.opening_memory = self.opening_memory.open()?;
        self.fill_output(&mut sequence)?;
        sequence.recount();
        for (at, attempt, bans) in self.retries {
            sequence.key.set_attempt(attempt).map_err(corrupt)?;
            let fingerprint = sequence.fingerprint_at(at.min(sequence.output().len()));
            sequence.retries.insert(at, Retry { attempt, bans, fingerprint });
        }
        sequence.start_position();
        (sequence.key.seed, sequence.key.stream) = (self.seed, self.stream);
        sequence.key.set_attempt(self.attempt).map_err(corrupt)?;
        sequence.vetoed = self.vetoed;
        sequence.finish_reason = self.stop.map(Stop::open);
        sequence.grammar.iter_mut().for_each(|guide| guide.start = self.grammar_start.unwrap_or(0));
        sequence.settle_guides();
        sequence.settle_limits();
        Ok(sequence)
    }

    fn fill_output(&self, sequence: &mut Sequence) -> Result<(), SnapshotError> {
        let (has_text, mut byte_len) = (sequence.request.setup.table.is_some(), 0);
        let shortened: HashMap<usize, usize> =
            self.shortened.iter().copied().filter(|_| has_text).collect();
        let earlier_ends = self.first_release_ends(sequence);
        for (count, StoredToken(token, memory, raw_logprob, probability, released)) in
            (1..).zip(&self.output)
        {
            if count < self.output.len() || !matches!(self.stop, Some(Stop::Token(_))) {
                let length = shortened
                    .get(&(count - 1))
                    .map_or(sequence.request.bytes_of(*token).len(), |&length| length);
                byte_len +=
                    sequence.spelling_of_length(*token, length).ok_or_else(other_text)?.len();
            }
            let evidence = Evidence {
                memory: memory.open()?,
                raw_logprob: raw_logprob.map(f32::from_bits),
                probability: probability.map(f32::from_bits),
            };
            let released = match &earlier_ends {
                Some(ends) => byte_len.saturating_sub(ends[count - 1].saturating_sub(*released)),
                None if has_text => *released,
                None => 0,
            };
            sequence.history.output.push(*token);
            let fingerprint = fingerprint_after(sequence.fingerprint(), *token);
            sequence.journal.push(Entry {
                evidence,
                byte_len,
                released,
                open_from: released,
                fingerprint,
            });
        }
        if has_text
            && earlier_ends.is_none()
            && self
                .text_crc32
                .is_some_and(|crc32| crc32 != crc32fast::hash(&sequence.bytes_from(0)))
        {
            return Err(other_text());
        }
        if sequence.journal.iter().any(|entry| entry.released > entry.byte_len) {
            return Err(corrupt("it has sent more text than its output has"));
        }
        Ok(())
    }

    /// Where each token ended in the text, if that is the first release's and differs from today's.
    fn first_release_ends(&self, sequence: &Sequence) -> Option<Vec<usize>> {
        let (table, mut text, mut has_changed) =
            (sequence.request.setup.table.as_ref()?, Vec::new(), false);
        let with_text =
            self.output.len().saturating_sub(matches!(self.stop, Some(Stop::Token(_))).into());
        let end = |(at, &StoredToken(token, ..)): (usize, &StoredToken)| {
            if at < with_text && (token as usize) < self.vocab_size {
                let bytes = table.vocabulary.first_release_bytes(token).unwrap_or_default();
                has_changed |= bytes != table.bytes_of(token);
                text.extend_from_slice(bytes);
            }
            text.len()
        };
        let ends = self.output.iter().enumerate().map(end).collect();
        (has_changed && self.text_crc32 == Some(crc32fast::hash(&text))).then_some(ends)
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
