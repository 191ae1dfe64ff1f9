//! What a sequence remembers of each output token besides its id and its text.

use crate::chunked::Chunked;
use crate::rules::selector::Memory;

/// What only the logits could tell about a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Evidence {
    /// What the selector knows after the token.
    pub(super) memory: Memory,
    /// The token's logprob in the model's own distribution, if that was computed.
    pub(super) raw_logprob: Option<f32>,
    /// The token's probability before any truncation, if that was computed.
    pub(super) probability: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
struct Line {
    evidence: Evidence,
    /// The fingerprint of the whole history up to and including this token.
    fingerprint: u64,
}

/// The part of a sequence that has a line for each output token, so that going back to a token is only a cut.
///
/// A *fingerprint* is a hash of a history. It tells apart histories that no one has made to collide, and so shows
/// whether a sample, a ban or a grammar's position still belongs to the sequence as it now stands. Snapshots hold
/// some fingerprints, so the hash must not change.
#[derive(Clone, Debug)]
pub(super) struct Journal {
    prompt_fingerprint: u64,
    /// What the selector knew before the first output token. It is blank unless an earlier turn taught it.
    opening_memory: Memory,
    lines: Chunked<Line>,
}

impl Journal {
    /// The journal of an empty output after `prompt`.
    pub(super) fn new(prompt: &[u32], opening_memory: Memory) -> Self {
        let prompt_fingerprint =
            prompt.iter().copied().fold(prompt.len() as u64, fingerprint_after);
        Self { prompt_fingerprint, opening_memory, lines: Chunked::default() }
    }

    #[inline]
    pub(super) fn push(&mut self, token: u32, evidence: Evidence) {
        let fingerprint = fingerprint_after(self.fingerprint(), token);
        self.lines.push(Line { evidence, fingerprint });
    }

    pub(super) fn truncate(&mut self, output_len: usize) {
        self.lines.truncate(output_len);
    }

    /// How many tokens the output has.
    pub(super) fn len(&self) -> usize {
        self.lines.len()
    }

    /// The evidence of each output token, oldest first.
    pub(super) fn evidence(&self) -> impl DoubleEndedIterator<Item = Evidence> {
        self.lines.iter().map(|line| line.evidence)
    }

    pub(super) fn opening_memory(&self) -> Memory {
        self.opening_memory
    }

    /// What the selector knows now.
    #[inline]
    pub(super) fn memory(&self) -> Memory {
        self.lines.last().map_or(self.opening_memory, |line| line.evidence.memory)
    }

    /// The fingerprint of the whole history.
    #[inline]
    pub(super) fn fingerprint(&self) -> u64 {
        self.lines.last().map_or(self.prompt_fingerprint, |line| line.fingerprint)
    }

    /// The fingerprint of the prompt and the first `output_len` tokens of the output.
    pub(super) fn fingerprint_at(&self, output_len: usize) -> u64 {
        match output_len.checked_sub(1) {
            Some(last) => self.lines.at(last).fingerprint,
            None => self.prompt_fingerprint,
        }
    }
}

#[inline]
fn fingerprint_after(before: u64, token: u32) -> u64 {
    /// 2⁶⁴ over the golden ratio, an odd number whose product spreads each bit upwards.
    const MIXER: u64 = 0x9E37_79B9_7F4A_7C15;
    (before.rotate_left(29) ^ u64::from(token)).wrapping_add(1).wrapping_mul(MIXER)
}
