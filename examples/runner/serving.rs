//! The serving loop's step: one forward pass, then one call to the sampler.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::Tensor;
use sampling_engine::{
    Batch, Error, Group, GroupStep, Logprobs, RowError, Sampler, SamplingParams, Sequence, Warning,
};

use crate::model::Model;
use crate::network::{Cache, Output};

/// A number of prompt tokens for one step that bounds the memory of attention and prompt logprobs.
pub const PROMPT_CHUNK: usize = 256;

/// One request, from its prompt to its completions.
pub struct Request {
    /// Its sequences.
    pub group: Group,
    /// Its prompt.
    pub prompt: Vec<u32>,
    /// Its seed.
    pub seed: u64,
    /// Those of each prompt token after the first, if it asked for them.
    pub prompt_logprobs: Option<Vec<Logprobs>>,
    /// The first completion's text so far, if the group can stream.
    pub streamed: String,
    /// Why it stopped short.
    pub error: Option<RowError>,
    /// The result of its latest step, until someone takes it.
    pub last_step: Option<Result<GroupStep, RowError>>,
    /// Whether the user has ended it early.
    pub is_interrupted: bool,
    has_grammar: bool,
    /// One for each running sequence.
    caches: Vec<Caches>,
}

/// A sequence's caches. Each is made in the first step that needs it.
#[derive(Clone, Default)]
struct Caches {
    own: Option<Cache>,
    /// Of the negative prompt and the output, under classifier-free guidance.
    unconditional: Option<Cache>,
}

impl Request {
    /// Checks the settings against the sampler.
    pub fn new(sampler: &Sampler, params: &SamplingParams, prompt: &[u32]) -> Result<Self> {
        Ok(Self::of(sampler.group(params, prompt)?))
    }

    /// `group` has just been made, so it has one running sequence.
    pub fn of(group: Group) -> Self {
        let first = group.running().next().expect("a new group has a running sequence");
        let params = first.params();
        Self {
            prompt: first.prompt().to_vec(),
            seed: first.seed(),
            prompt_logprobs: params.prompt_logprobs.map(|_| Vec::new()),
            streamed: String::new(),
            error: None,
            last_step: None,
            is_interrupted: false,
            has_grammar: params.json_schema.is_some()
                || params.regex.is_some()
                || params.choice.is_some()
                || params.grammar.is_some()
                || params.structural_tag.is_some()
                || params.tools.is_some(),
            caches: vec![Caches::default()],
            group,
        }
    }

    /// The sampler's warnings about the settings, beyond those of parsing. A finished request has none.
    pub fn warnings(&self) -> &[Warning] {
        self.group.running().next().map_or(&[], Sequence::warnings)
    }

    /// Whether it needs another step.
    pub fn is_running(&self) -> bool {
        self.error.is_none() && !self.is_interrupted && !self.group.is_finished()
    }

    fn record(&mut self, step: &GroupStep) {
        self.caches = step.parents.iter().map(|&parent| self.caches[parent].clone()).collect();
        if let Some(scored) = &mut self.prompt_logprobs {
            scored.extend(step.prompt_logprobs.iter().map(|(_, logprobs)| logprobs.clone()));
        }
        if self.group.can_stream() {
            let first = step.samples.iter().filter(|(index, _)| *index == 0);
            self.streamed.extend(first.map(|(_, sample)| sample.text.as_str()));
        }
    }
}

/// Fails with the error of each request that has one.
pub fn check_all(requests: &[Request]) -> Result<()> {
    let errors = requests.iter().zip(1..).filter_map(|(request, number)| {
        Some(format!("prompt {number} failed: {}", request.error.as_ref()?))
    });
    let errors: Vec<String> = errors.collect();
    ensure!(errors.is_empty(), errors.join("; "));
    Ok(())
}

/// Where the time went.
#[derive(Default)]
pub struct Timing {
    /// The tokens generated, counting every sample and beam.
    pub tokens: usize,
    /// In the model.
    pub model: Duration,
    /// In the sampler, which includes the LM head if that is a [`Head`](sampling_engine::Head).
    pub sampler: Duration,
    includes_head: bool,
}

impl Timing {
    /// Prints the speed and the sampler's share on stderr.
    pub fn report(&self) {
        let (sampler, total) =
            (self.sampler.as_secs_f64(), (self.model + self.sampler).as_secs_f64());
        if self.tokens > 0 {
            eprintln!(
                "{} tokens in {total:.2} s, prompts included: {:.1} tokens/s; the {} took {:.3}% ({:.0} µs per token)",
                self.tokens,
                self.tokens as f64 / total,
                if self.includes_head { "LM head and the sampler" } else { "sampler" },
                100.0 * sampler / total,
                1e6 * sampler / self.tokens as f64,
            );
        }
    }
}

/// A model and its sampler, with what they keep from step to step.
pub struct Engine<'a> {
    model: &'a Model,
    sampler: &'a Sampler,
    /// The most tokens of one prompt in a step.
    chunk: usize,
    batch: Batch,
    /// The totals so far.
    pub timing: Timing,
}

impl<'a> Engine<'a> {
    /// `chunk` is at least 1.
    pub fn new(model: &'a Model, sampler: &'a Sampler, chunk: usize) -> Self {
        let includes_head = matches!(model.network.output, Output::Head(_));
        let timing = Timing { includes_head, ..Timing::default() };
        Self { model, sampler, chunk, batch: Batch::new(), timing }
    }

    /// Gives each running request a chunk of its prompt, or one more token.
    pub fn step<'r>(&mut self, requests: impl IntoIterator<Item = &'r mut Request>) -> Result<()> {
        let (sampler, output) = (self.sampler, &self.model.network.output);
        self.step_with(
            requests,
            |rows| match output {
                Output::Weights(weights) => Ok(sampler.project(rows, weights, None)?),
                Output::Logits | Output::Head(_) => Ok(rows.clone()),
            },
            |rows, batch, groups| match output {
                Output::Head(head) => sampler.step_groups(head.logits(rows)?, batch, groups, &[]),
                Output::Logits | Output::Weights(_) => {
                    sampler.step_groups(rows, batch, groups, &[])
                }
            },
        )
    }

    /// As [`step`](Self::step), with another LM head and another sampler's call.
    pub fn step_with<'r>(
        &mut self,
        requests: impl IntoIterator<Item = &'r mut Request>,
        head: impl FnOnce(&Tensor) -> Result<Tensor>,
        step_groups: impl FnOnce(
            &Tensor,
            &Batch,
            Vec<&mut Group>,
        ) -> Result<Vec<Result<GroupStep, RowError>>, Error>,
    ) -> Result<()> {
        let mut running: Vec<&mut Request> =
            requests.into_iter().filter(|request| request.is_running()).collect();
        if running.is_empty() {
            return Ok(());
        }

        let started = Instant::now();
        let network = &self.model.network;
        self.batch.clear();
        let mut unread: Vec<(Cow<'_, [u32]>, usize, &mut Cache)> = Vec::new();
        let mut guided: Vec<&Sequence> = Vec::new();
        for Request { group, caches, has_grammar, .. } in
            running.iter_mut().map(|request| &mut **request)
        {
            for (sequence, Caches { own, unconditional }) in group.running().zip(caches) {
                let own = own.get_or_insert_with(|| network.new_cache());
                // A banned string takes tokens back.
                own.truncate(sequence.position().saturating_sub(1))?;
                let start = own.tokens();
                let end = sequence.position().min(start.saturating_add(self.chunk));
                self.batch.push(sequence, start..end)?;
                guided.extend(has_grammar.then_some(sequence));
                unread.push((sequence.tokens_from(start), end - start, own));
                if end < sequence.position() {
                    continue;
                }
                self.timing.tokens += 1;
                if let Some(end) = sequence.unconditional_position() {
                    let unconditional = unconditional.get_or_insert_with(|| network.new_cache());
                    unconditional.truncate(end - 1)?;
                    let start = unconditional.tokens();
                    self.batch.push_unconditional(sequence, start..end)?;
                    unread.push((
                        sequence.unconditional_tokens_from(start).into(),
                        end - start,
                        unconditional,
                    ));
                }
            }
        }
        let chunks: Vec<(&[u32], &mut Cache)> = unread
            .iter_mut()
            .map(|(tokens, count, cache)| (&tokens[..*count], &mut **cache))
            .collect();
        let rows = std::thread::scope(|scope| {
            if !guided.is_empty() {
                scope.spawn(|| self.sampler.prepare_masks(guided));
            }
            network.forward(chunks, &self.batch)
        })?;
        let logits = head(&rows)?;
        // Otherwise a GPU's unfinished work would count as the sampler's.
        logits.device().synchronize()?;
        self.timing.model += started.elapsed();

        let started = Instant::now();
        let groups = running.iter_mut().map(|request| &mut request.group);
        let steps = step_groups(&logits, &self.batch, groups.collect())?;
        self.timing.sampler += started.elapsed();

        for (request, step) in running.into_iter().zip(steps) {
            match &step {
                Ok(step) => request.record(step),
                Err(error) => request.error = Some(error.clone()),
            }
            request.last_step = Some(step);
        }
        Ok(())
    }
}
