//! One sample's tokens and state.
//!
//! A [`Sequence`] is a history and a few *parts*, each of which keeps one kind of state in private fields. A part can
//! take a new token, go back to an earlier one, and be made from the history. The parts that are here:
//!
//! - [`journal`] has what only the logits could tell about each token;
//! - [`outline`] knows whether the output is thinking, answer or a call;
//! - [`grammars`] holds it to a grammar, a format of calls and a constraint, with [`verdicts`] on its markup;
//! - [`watch`] knows how much of a banned string the text ends with;
//! - [`retries`] has the bans and attempts of places that are drawn again;
//! - [`hooks`] has the caller's own code;
//! - [`membership`] has the logprobs of a sequence that is in a group.
//!
//! The windows are among the [`rules`](crate::rules), and the transcript is in [`text`](crate::text).
//! The other files put the parts to work: [`shaping`] and [`job`] describe a draw to a back end, [`advance`] adds a
//! token, [`revise`] changes what is already there, [`output`] reads it, and [`snapshot`] stores it.

mod advance;
mod bitmask;
mod error;
mod grammars;
pub(crate) mod hooks;
mod job;
mod journal;
pub(crate) mod logprobs;
mod membership;
mod needs;
mod outline;
mod output;
mod retries;
mod revise;
mod sample;
mod shaping;
mod snapshot;
pub(crate) mod stopper;
mod verdicts;
mod watch;

use std::borrow::Cow;
use std::sync::Arc;

use sampling_ops::backend::{Choice, DrawKey, TokenSets};
use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams, Seed, Warning};

use crate::history::History;
use crate::request::{Request, Setup};
use crate::rules::penalties::Windows;
use crate::rules::selector::Memory;
use crate::text::transcript::Transcript;
use crate::{FinishReason, Generator};
use bitmask::Bitmask;
pub use error::RowError;
use grammars::{Grammars, SoFar};
use hooks::Hooks;
pub(crate) use job::{Draws, Moment, Pick, Prepared, Task};
use journal::Journal;
use membership::Membership;
use outline::Outline;
use retries::Retries;
pub(crate) use revise::Checkpoint;
pub use sample::Sample;
pub(crate) use shaping::{CallInputs, Outlook};
pub use snapshot::{Snapshot, SnapshotError};
use watch::Watch;

/// A prompt, its settings, and the output so far. Made by [`Sampler::sequence`](crate::Sampler::sequence).
///
/// The caller owns it: put it at any row of any batch, and drop it to cancel it. A clone has the
/// same seed and stream, so it draws the same tokens; [`fork`](Self::fork) it for a different sample.
#[derive(Clone, Debug)]
pub struct Sequence {
    request: Arc<Request>,
    history: History,
    journal: Journal,
    /// Where the noise of the next draw comes from.
    key: DrawKey,
    finish_reason: Option<FinishReason>,
    windows: Windows,
    /// The tokens that the request's steps single out. They can depend on the prompt, so they are not in the request.
    token_sets: Option<Arc<TokenSets>>,
    transcript: Transcript,
    /// `None` if all of any output of the request is the answer.
    outline: Option<Box<Outline>>,
    grammars: Grammars,
    watch: Watch,
    retries: Retries,
    hooks: Hooks,
    /// `None` unless the sequence is in a group, or is a copy of one that is.
    membership: Option<Box<Membership>>,
    role: Role,
}

/// What a sequence's tokens are for.
#[derive(Clone, Copy, Debug)]
enum Role {
    /// The tokens are a request's output.
    Output,
    /// The tokens are a draft, in a throwaway copy of a sequence. Each of its samples lists `logprobs` of the likeliest
    /// tokens, in place of the number that the request asks for.
    Draft { logprobs: Option<usize> },
}

/// The parts of a sequence that its tokens and its settings alone do not decide. [`Sequence::assemble`] makes the rest.
struct Past {
    history: History,
    journal: Journal,
    key: DrawKey,
    finish_reason: Option<FinishReason>,
    transcript: Transcript,
    grammars: Grammars,
    retries: Retries,
    hooks: Hooks,
    membership: Option<Box<Membership>>,
    role: Role,
}

/// The parts that [`Sequence::assemble`] would make from the history, where a caller has them already. Making one
/// goes over the whole history, which a change of some other setting should not have to do.
#[derive(Default)]
struct StillValid {
    windows: Option<Windows>,
    outline: Option<Box<Outline>>,
    watch: Option<Watch>,
}

impl Past {
    /// The past of a sequence that has only its prompt, and whose selector starts with `memory`.
    fn before_output(request: &Request, prompt: &[u32], seed: u64, memory: Memory) -> Self {
        Self {
            history: History::new(prompt),
            journal: Journal::new(prompt, memory),
            key: DrawKey::new(seed, prompt.len() as u32),
            finish_reason: None,
            transcript: Transcript::new(&request.speller, prompt),
            grammars: Grammars::new(request, 0),
            retries: Retries::default(),
            hooks: Hooks::default(),
            membership: None,
            role: Role::Output,
        }
    }
}

/// The request's own seed, or else a random one.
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
        let request = Request::new(setup, params, prompt)?;
        let past = Past::before_output(&request, prompt, resolve_seed(params.seed), Memory::Blank);
        Ok(Self::assemble(request, past, StillValid::default()))
    }

    /// Makes a sequence for another prompt, which shares this one's compiled settings and its budget for masks.
    pub(crate) fn for_other_prompt(&self, prompt: &[u32]) -> Result<Self, ParamsError> {
        self.request.stops.check_prompt(prompt.len())?;
        self.request.check_cost_after(prompt)?;
        let seed = resolve_seed(self.params().seed);
        let past = Past::before_output(&self.request, prompt, seed, Memory::Blank);
        Ok(Self::assemble(self.request.clone(), past, StillValid::default()))
    }

    /// The one constructor: a new sequence, a new turn, new settings and a restored snapshot all come through here.
    fn assemble(request: Arc<Request>, past: Past, still_valid: StillValid) -> Self {
        let Past {
            history,
            journal,
            key,
            finish_reason,
            transcript,
            mut grammars,
            retries,
            hooks,
            membership,
            role,
        } = past;
        let windows =
            still_valid.windows.unwrap_or_else(|| Windows::new(request.window_shapes, &history));
        grammars.truncate(history.output.len());
        let outline = still_valid
            .outline
            .or_else(|| Outline::new(&request, &history, &transcript, grammars.start()));
        let watch =
            still_valid.watch.unwrap_or_else(|| Watch::new(&request, &history.output, &transcript));
        let mut sequence = Self {
            watch,
            token_sets: request.token_sets(&history.prompt),
            outline,
            request,
            history,
            journal,
            key,
            finish_reason,
            windows,
            transcript,
            grammars,
            retries,
            hooks,
            membership,
            role,
        };
        sequence.apply_length_limits();
        sequence
    }

    /// Ends the sequence if it has reached a length limit, and lets it run if a limit that ended it no longer holds.
    /// Any other reason for its end stands.
    fn apply_length_limits(&mut self) {
        if self.finish_reason.as_ref().is_some_and(|reason| !reason.is_length()) {
            return;
        }
        let request = &*self.request;
        self.finish_reason =
            request.stops.limit_reached(self.output().len(), self.position()).or_else(|| {
                request
                    .stops
                    .limit_reached_by_discards(self.retries.discarded(), self.prompt().len())
            });
        if self.finish_reason.is_none() {
            self.transcript.reopen(&request.speller, &self.history.output, &request.stop_strings);
            if request.banned_strings.is_some() {
                self.transcript.keep_open_from(self.watch.latest().start);
            }
        }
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
        match self.journal.memory().choice(self.request.plan.selector) {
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
        fork.set_awaits_forks(false);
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
        self.retries.veto(token);
        Ok(())
    }

    /// Noise of your own for the next token, from this seed, stream, position and attempt.
    /// Use a `purpose` of [`Generator::FIRST_FREE_PURPOSE`] or more.
    pub fn generator(&self, purpose: u8) -> Generator {
        self.key.generator(purpose)
    }

    /// Whether a step would not have to wait for the grammar to compile. A scheduler can leave the
    /// sequence out until then.
    pub fn is_ready(&self) -> bool {
        self.grammars.is_ready(self.so_far())
    }

    /// Waits for the grammar to compile, as a step would.
    ///
    /// # Errors
    ///
    /// [`RowError::Constraint`] if the grammar is invalid or too complex.
    pub fn wait_for_grammar(&self) -> Result<(), RowError> {
        self.grammars.wait()
    }

    /// Whether it has a grammar or masked tools in its settings, or a constraint of the caller's.
    #[inline]
    pub(crate) fn is_constrained(&self) -> bool {
        !self.grammars.is_empty()
    }

    /// The tokens that its grammar and its constraint allow next. `None` allows all.
    #[inline]
    pub(crate) fn grammar_mask(&self) -> Result<Option<Bitmask>, RowError> {
        if self.is_constrained() { self.grammars.mask(self.so_far()) } else { Ok(None) }
    }

    /// Has its grammars make their next masks, which they keep. A failure is left for the step to report.
    pub(crate) fn prepare_mask(&self) {
        _ = self.grammars.prepare_masks(self.so_far());
    }

    fn so_far(&self) -> SoFar<'_> {
        SoFar {
            request: &self.request,
            output: self.output(),
            journal: &self.journal,
            transcript: &self.transcript,
            outline: self.outline.as_deref(),
        }
    }

    /// Whether the next token is drawn with the request's `answer_settings`, as it is sure to be no thinking.
    #[inline]
    fn is_answering(&self) -> bool {
        self.request.has_answer_settings()
            && self.outline.as_ref().is_none_or(|outline| {
                !outline.reading().is_thinking() && !outline.reading().is_undecided()
            })
    }

    /// The plan whose stages the next draw runs.
    #[inline]
    fn stages(&self) -> &Plan {
        self.request.stages(self.is_answering()).1
    }

    #[inline]
    pub(crate) fn request(&self) -> &Arc<Request> {
        &self.request
    }

    pub(crate) fn history(&self) -> &History {
        &self.history
    }

    /// The fingerprint of the prompt and the first `output_len` tokens of the output.
    pub(crate) fn fingerprint_at(&self, output_len: usize) -> u64 {
        self.journal.fingerprint_at(output_len)
    }

    /// The key of the draw that follows `steps` more tokens. With 0, that is the next draw.
    pub(crate) fn key_after(&self, steps: usize) -> DrawKey {
        let mut key = self.key;
        if steps > 0 {
            key.move_to(self.position() + steps);
        }
        key
    }

    /// Fails unless the sequence was made for a sampler with this many tokens.
    pub(crate) fn check_vocab_size(&self, sampler: usize) -> Result<(), RowError> {
        let sequence = self.request.plan.vocab_size;
        if sequence == sampler {
            Ok(())
        } else {
            Err(RowError::VocabMismatch { sequence, sampler })
        }
    }

    pub(crate) fn check_unfinished(&self) -> Result<(), RowError> {
        match &self.finish_reason {
            None => Ok(()),
            Some(reason) => Err(RowError::Finished(reason.clone())),
        }
    }

    /// Makes a clone a draft, which will go a few tokens further and be dropped. Each of its samples lists this many
    /// `logprobs`.
    pub(crate) fn become_draft(&mut self, logprobs: Option<usize>) {
        self.role = Role::Draft { logprobs };
        self.membership = None;
        self.grammars.borrow_cursor();
    }
}
