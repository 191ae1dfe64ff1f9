//! One sample's tokens and state: what it shows, and its noise.
//!
//! [`shaping`] works out its masks, [`job`] describes its next draw to a back end, [`advance`]
//! adds a token, [`revise`] changes what
//! is already there, [`guidance`] holds it to a grammar, [`custom`] to the caller's own code, and
//! [`snapshot`] stores it. [`thinking`] finds its answer, [`rewind`] keeps banned strings out, and [`unconditional`]
//! is its second row under guidance.

mod advance;
pub(crate) mod custom;
mod error;
mod guidance;
mod job;
pub(crate) mod logprobs;
mod revise;
mod rewind;
mod sample;
mod selector;
mod shaping;
mod snapshot;
pub(crate) mod stopper;
mod text;
mod thinking;
mod unconditional;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use sampling_ops::backend::{Choice, DrawKey, TokenSets};
use sampling_params::{ParamsError, SamplingParams, Seed, Warning};

use crate::callbacks::Callback;
use crate::chunked::Chunked;
use crate::grammar::Guide;
use crate::masks::counts::WindowCounts;
use crate::masks::history::History;
use crate::request::{Request, Setup};
use crate::{FinishReason, Generator, Stopper};
use custom::{OwnStage, Place, RowProcessor};
pub use error::RowError;
pub(crate) use job::{Draws, Moment, Pick, Prepared, Task};
pub(crate) use revise::Checkpoint;
use rewind::Retry;
use sample::Entry;
pub use sample::Sample;
use selector::Memory;
pub(crate) use shaping::Outlook;
pub use snapshot::{Snapshot, SnapshotError};

/// A prompt, its settings, and the output so far. Made by [`Sampler::sequence`](crate::Sampler::sequence).
///
/// The caller owns it: put it at any row of any batch, and drop it to cancel it. A clone has the
/// same seed and stream, so it draws the same tokens; [`fork`](Self::fork) it for a different sample.
#[derive(Clone, Debug)]
pub struct Sequence {
    pub(crate) request: Arc<Request>,
    pub(crate) history: History,
    /// An entry for each output token.
    journal: Chunked<Entry>,
    prompt_fingerprint: u64,
    /// What the selector knew before the first of them.
    opening_memory: Memory,
    /// Of the penalty window.
    counts: WindowCounts,
    /// The same for the whole history, if no token may repeat.
    seen: WindowCounts,
    /// Banned at the next position alone.
    vetoed: Vec<u32>,
    processors: Vec<Callback<RowProcessor>>,
    stages: Vec<(Place, Callback<OwnStage>)>,
    stoppers: Vec<Callback<dyn Stopper>>,
    /// From the settings.
    grammar: Option<Guide>,
    /// The caller's own.
    constraint: Option<Guide>,
    /// Where the thinking ends in the output, once it has.
    answer_start: Option<usize>,
    /// Whether it is up to the output to open the thinking.
    may_think: bool,
    /// Whether its output is the start of a text, and so loses a space.
    opens_text: bool,
    sets: Option<Arc<TokenSets>>,
    /// For each place in the output that a banned string has sent it back over.
    retries: BTreeMap<usize, Retry>,
    pub(crate) role: Role,
    pub(crate) key: DrawKey,
    finish_reason: Option<FinishReason>,
}

/// What a sequence's tokens are for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Role {
    Output,
    /// A throwaway copy, which lists this many logprobs in place of the request's.
    Draft {
        logprobs: Option<usize>,
    },
}

fn resolve_seed(seed: Option<Seed>) -> u64 {
    match seed {
        Some(Seed::Fixed(seed)) => seed,
        _ => rand::random(),
    }
}

impl Sequence {
    pub(crate) fn new(
        setup: &Setup,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Self, ParamsError> {
        let (request, history) = (Request::new(setup, params, prompt.len())?, History::new(prompt));
        Ok(Self {
            counts: WindowCounts::of(request.penalty_window, &history),
            seen: WindowCounts::of(request.unique_window, &history),
            grammar: request.grammar.clone().map(|origin| Guide::new(origin, 0)),
            constraint: None,
            answer_start: request.reasoning.answer_start(false, &[]),
            may_think: request.reasoning.is_optional_after(prompt),
            opens_text: setup.table.as_ref().is_some_and(|table| table.opens_text_after(prompt)),
            sets: request.token_sets(prompt),
            retries: BTreeMap::new(),
            role: Role::Output,
            request,
            history,
            journal: Chunked::default(),
            prompt_fingerprint: sample::fingerprint_of_prompt(prompt),
            opening_memory: Memory::Blank,
            vetoed: Vec::new(),
            processors: Vec::new(),
            stages: Vec::new(),
            stoppers: Vec::new(),
            key: DrawKey::new(resolve_seed(params.seed), prompt.len() as u32),
            finish_reason: None,
        })
    }

    /// The prompt, then the output. As forks share the prompt, this is as a rule a copy.
    pub fn tokens(&self) -> Cow<'_, [u32]> {
        self.history.since(0)
    }

    /// The tokens from position `start` on, such as those that a model has yet to read.
    /// They are copied only if they span the prompt and the output.
    pub fn tokens_from(&self, start: usize) -> Cow<'_, [u32]> {
        self.history.since(start)
    }

    /// The position of the next token: the length of the prompt and output together.
    pub fn position(&self) -> usize {
        self.history.len()
    }

    /// The tokens before the output.
    pub fn prompt(&self) -> &[u32] {
        &self.history.prompt
    }

    /// The tokens drawn or pushed since, with the stop token if there was one.
    pub fn output(&self) -> &[u32] {
        &self.history.output
    }

    /// Why the sequence ended, once it has.
    pub fn finish_reason(&self) -> Option<&FinishReason> {
        self.finish_reason.as_ref()
    }

    /// The sum of the output's raw logprobs, whatever the `logprobs_mode`.
    ///
    /// They are computed for requests with logprobs, or with `best_of` above `n`. This is `None` if
    /// any token has none, as a pushed one does.
    pub fn cumulative_logprob(&self) -> Option<f64> {
        self.journal.iter().map(|entry| entry.evidence.raw_logprob.map(f64::from)).sum()
    }

    /// The settings in force, with the sampler's own defaults applied.
    pub fn params(&self) -> &SamplingParams {
        &self.request.params
    }

    /// Settings that this sampler cannot honour, beyond those that parsing warns about.
    pub fn warnings(&self) -> &[Warning] {
        &self.request.warnings
    }

    /// Mirostat's current limit on the surprise, in bits, if it is on.
    pub fn mirostat_mu(&self) -> Option<f32> {
        match self.memory().choice(self.request.plan.selector) {
            Choice::Mirostat { mu, .. } => Some(mu),
            _ => None,
        }
    }

    /// The request's seed, or the random one that it was given. Using it again repeats the draws.
    pub fn seed(&self) -> u64 {
        self.key.seed
    }

    /// Which of its request's samples this is. It starts at 0.
    pub fn stream(&self) -> u32 {
        self.key.stream
    }

    /// Draws from another stream from now on. Streams of one seed are independent.
    pub fn set_stream(&mut self, stream: u32) {
        self.key.stream = stream;
    }

    /// A copy that draws from `stream`, and shares the prompt and the compiled settings.
    #[must_use]
    pub fn fork(&self, stream: u32) -> Self {
        let mut fork = self.clone();
        fork.set_stream(stream);
        fork
    }

    /// The attempt that the next draw uses. It returns to 0 with each new token.
    pub fn attempt(&self) -> u32 {
        self.key.attempt()
    }

    /// Chooses other noise for the next draw.
    ///
    /// # Errors
    ///
    /// `attempt` is 2²⁴ or more.
    pub fn set_attempt(&mut self, attempt: u32) -> Result<(), ParamsError> {
        self.key.set_attempt(attempt)
    }

    /// Rejects a token that was sampled and not committed: it is banned at this position, and the
    /// next draw takes the next attempt. Banning it with the same noise would bias that draw.
    ///
    /// # Errors
    ///
    /// This position has had 2²⁴ attempts.
    pub fn veto(&mut self, token: u32) -> Result<(), ParamsError> {
        self.set_attempt(self.attempt() + 1)?;
        self.vetoed.push(token);
        Ok(())
    }

    /// Noise of your own for the next token, from this seed, stream, position and attempt.
    /// Use a `purpose` of [`Generator::FIRST_FREE_PURPOSE`] or more.
    pub fn generator(&self, purpose: u8) -> Generator {
        self.key.generator(purpose)
    }

    /// The sum of the raw logprobs that were computed.
    pub(crate) fn known_logprob(&self) -> f64 {
        self.journal.iter().filter_map(|entry| entry.evidence.raw_logprob).map(f64::from).sum()
    }

    /// Each output token's probability before truncation, where it is known.
    pub(crate) fn probabilities(&self) -> impl DoubleEndedIterator<Item = Option<f32>> {
        self.journal.iter().map(|entry| entry.evidence.probability)
    }

    fn memory(&self) -> Memory {
        self.journal.last().map_or(self.opening_memory, |entry| entry.evidence.memory)
    }

    /// Of the prompt, and of the first `output_len` tokens of the output.
    pub(crate) fn fingerprint_at(&self, output_len: usize) -> u64 {
        output_len
            .checked_sub(1)
            .map_or(self.prompt_fingerprint, |last| self.journal.at(last).fingerprint)
    }

    #[inline]
    fn fingerprint(&self) -> u64 {
        self.journal.last().map_or(self.prompt_fingerprint, |last| last.fingerprint)
    }

    /// Makes a clone a draft, which will go a few tokens further and be dropped.
    pub(crate) fn become_draft(&mut self) {
        self.role = Role::Draft { logprobs: None };
        self.grammar.iter_mut().for_each(Guide::borrow_cursor);
    }
}
