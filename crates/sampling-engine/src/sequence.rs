//! One request's tokens and state.

use std::sync::Arc;

use sampling_ops::backend::{Choice, DrawKey, Drawn, Job};
use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams, Seed, Warning};

use crate::breakers::Breakers;
use crate::counts::WindowCounts;
use crate::masks::{MaskRules, StepMasks};
use crate::processors::{Processors, RowProcessor};
use crate::selector::SelectorState;
use crate::stopping::StopRules;
use crate::vocabulary::lexicon::Lexicon;
use crate::{BoxError, FinishReason, Generator, RowEdits, RowError};

/// A prompt, its settings, and the output so far. Made by [`Sampler::sequence`](crate::Sampler::sequence).
///
/// The caller owns it: put it at any row of any batch, and drop it to cancel it. A clone has the
/// same seed and stream, so it draws the same tokens; give it [another stream](Self::set_stream)
/// for a different sample.
#[derive(Clone, Debug)]
pub struct Sequence {
    request: Arc<Request>,
    tokens: Vec<u32>,
    prompt_len: usize,
    counts: WindowCounts,
    selector: SelectorState,
    processors: Processors<RowProcessor>,
    key: DrawKey,
    finish_reason: Option<FinishReason>,
}

/// The compiled settings, which clones share.
#[derive(Debug)]
struct Request {
    plan: Plan,
    masks: MaskRules,
    breakers: Breakers,
    stops: StopRules,
    warnings: Vec<Warning>,
}

/// What a sequence's job needs that is worked out anew at each step.
pub(crate) struct PendingJob<'a> {
    pub(crate) sequence: &'a Sequence,
    pub(crate) row: usize,
    masks: StepMasks<'a>,
    repeats: Vec<(u32, u32)>,
}

impl PendingJob<'_> {
    pub(crate) fn job(&self) -> Job<'_> {
        Job {
            row: self.row,
            plan: &self.sequence.request.plan,
            masks: self.masks.borrow(),
            counts: self.sequence.counts.as_slice(),
            repeats: &self.repeats,
            choice: self.sequence.selector.choice(),
            key: self.sequence.key,
        }
    }
}

impl Sequence {
    pub(crate) fn new(
        params: &SamplingParams,
        prompt: &[u32],
        vocab_size: usize,
        lexicon: Option<&Lexicon>,
    ) -> Result<Self, ParamsError> {
        let plan = Plan::compile(params, vocab_size)?;
        let stops = StopRules::new(params, prompt.len())?;
        let masks = MaskRules::new(params, lexicon)?;
        let mut warnings = Vec::new();
        let breakers = Breakers::new(params, &plan, lexicon, &mut warnings);
        let position = u32::try_from(prompt.len()).map_err(|_| {
            ParamsError::invalid(
                "the prompt's length",
                prompt.len(),
                format!("at most {}", u32::MAX),
            )
        })?;
        let seed = match params.seed {
            Some(Seed::Fixed(seed)) => seed,
            _ => rand::random(),
        };
        Ok(Self {
            counts: WindowCounts::of_prompt(&plan, prompt),
            selector: SelectorState::new(plan.selector),
            processors: Processors::new(),
            request: Arc::new(Request { plan, masks, breakers, stops, warnings }),
            tokens: prompt.to_vec(),
            prompt_len: prompt.len(),
            key: DrawKey::new(seed, position),
            finish_reason: None,
        })
    }

    /// The prompt, then the output.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The tokens that the sequence was made with.
    pub fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    /// The tokens drawn or pushed since, with the stop token if there was one.
    pub fn output(&self) -> &[u32] {
        &self.tokens[self.prompt_len..]
    }

    /// Why the sequence ended, once it has.
    pub fn finish_reason(&self) -> Option<&FinishReason> {
        self.finish_reason.as_ref()
    }

    /// Settings that this sampler cannot honour, beyond those that parsing warns about.
    pub fn warnings(&self) -> &[Warning] {
        &self.request.warnings
    }

    /// Mirostat's current limit on the surprise, in bits, if it is on.
    pub fn mirostat_mu(&self) -> Option<f32> {
        match self.selector.choice() {
            Choice::Mirostat { mu, .. } => Some(mu),
            _ => None,
        }
    }

    /// Runs `processor` at every step, with the prompt, the output and a copy of this row's logits.
    ///
    /// Processors run in the order added, on the calling thread, and before the masks and bias, so
    /// none can undo a ban. An error or a panic fails this row alone. Clones share them.
    ///
    /// ```
    /// # use sampling_engine::{Sampler, SamplingParams};
    /// let mut sequence = Sampler::new(4).sequence(&SamplingParams::default(), &[1])?;
    /// sequence.add_processor(|_prompt, output, logits| {
    ///     logits[2] += 0.1 * output.len() as f32;
    ///     Ok(())
    /// });
    /// # Ok::<(), sampling_engine::ParamsError>(())
    /// ```
    pub fn add_processor(
        &mut self,
        processor: impl Fn(&[u32], &[u32], &mut [f32]) -> Result<(), BoxError> + Send + Sync + 'static,
    ) {
        self.processors.push(Arc::new(processor));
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

    /// The attempt that the next draw uses. It returns to 0 with each new token.
    pub fn attempt(&self) -> u32 {
        self.key.attempt()
    }

    /// Chooses fresh noise for the next draw. `attempt` is below 2²⁴.
    ///
    /// After rejecting a token from [`Sampler::sample`](crate::Sampler::sample), raise the attempt
    /// before drawing again. The same noise gives the same token, or, if you mask that token, a
    /// biased draw from the rest.
    pub fn set_attempt(&mut self, attempt: u32) -> Result<(), ParamsError> {
        self.key.set_attempt(attempt)
    }

    /// Noise of your own for the next token, from this seed, stream, position and attempt.
    /// Use a `purpose` of [`Generator::FIRST_FREE_PURPOSE`] or more.
    pub fn generator(&self, purpose: u8) -> Generator {
        self.key.generator(purpose)
    }

    /// Appends a token chosen elsewhere, counting it and checking the stops as a step does.
    ///
    /// An id past the vocabulary takes its place in the history, and is never penalised.
    /// Mirostat and adaptive-p learn nothing from it. Fails only if the sequence has finished.
    pub fn push(&mut self, token: u32) -> Result<(), RowError> {
        self.check_unfinished()?;
        self.finish_reason = self.finish_reason_after(token);
        self.tokens.push(token);
        self.counts.slide(&self.request.plan, &self.tokens, self.prompt_len);
        self.key.advance();
        Ok(())
    }

    pub(crate) fn commit(&mut self, drawn: Drawn) -> Result<(), RowError> {
        self.push(drawn.token)?;
        self.selector.learn(drawn.log_probability);
        Ok(())
    }

    pub(crate) fn has_processors(&self) -> bool {
        !self.processors.is_empty()
    }

    pub(crate) fn process(&self, logits: &mut [f32]) -> Result<(), RowError> {
        self.processors.run(self.prompt(), self.output(), logits)
    }

    pub(crate) fn finish_reason_after(&self, token: u32) -> Option<FinishReason> {
        self.request.stops.check(token, self.output().len() + 1, self.tokens.len() + 1)
    }

    /// The work of drawing this sequence's next token from `row`.
    pub(crate) fn prepare<'a>(
        &'a self,
        row: usize,
        vocab_size: usize,
        edits: RowEdits<'a>,
    ) -> Result<PendingJob<'a>, RowError> {
        self.check_unfinished()?;
        let Request { plan, masks, breakers, stops, .. } = &*self.request;
        if plan.vocab_size != vocab_size {
            return Err(RowError::VocabMismatch { sequence: plan.vocab_size, sampler: vocab_size });
        }
        edits.validate(vocab_size).map_err(RowError::InvalidEdits)?;
        Ok(PendingJob {
            sequence: self,
            row,
            masks: masks.at(plan, stops, (&self.tokens, self.output().len()), edits),
            repeats: breakers.repeats(plan, &self.tokens),
        })
    }

    fn check_unfinished(&self) -> Result<(), RowError> {
        self.finish_reason.clone().map_or(Ok(()), |reason| Err(RowError::Finished(reason)))
    }
}
