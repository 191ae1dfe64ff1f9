//! One step: a draft, one forward pass over it, and one call to the sampler.

use std::io::{self, Write};

use anyhow::Result;
use runner::llama::KvCache;
use runner::model::Model;
use runner::printer::print_logprobs;
use runner::serving::PROMPT_CHUNK;
use sampling_engine::speculation::Draft;
use sampling_engine::{Batch, Logprobs, RowError, Sampler, Sequence};

use crate::Totals;
use crate::drafting::Drafting;

pub struct Decoding {
    pub sequence: Sequence,
    pub error: Option<RowError>,
    cache: KvCache,
    batch: Batch,
    logprobs: Vec<Logprobs>,
    prompt_logprobs: Vec<Logprobs>,
}

impl Decoding {
    pub fn new(sequence: Sequence) -> Self {
        Self {
            sequence,
            error: None,
            cache: KvCache::default(),
            batch: Batch::new(),
            logprobs: Vec::new(),
            prompt_logprobs: Vec::new(),
        }
    }

    pub fn is_running(&self) -> bool {
        self.error.is_none() && self.sequence.finish_reason().is_none()
    }

    /// Returns the new text.
    pub fn step(
        &mut self,
        model: &Model,
        sampler: &Sampler,
        drafting: &mut Drafting<'_>,
        totals: &mut Totals,
    ) -> Result<String> {
        let (start, position) = (self.cache.tokens(), self.sequence.position());
        let end = position.min(start + PROMPT_CHUNK);
        let room = model.llama()?.context_length() - position - 1;
        let draft = if end == position {
            drafting.draft(sampler, &self.sequence, room)?
        } else {
            Draft::default()
        };

        self.batch.clear();
        self.batch.push_draft(&self.sequence, start..end, &draft)?;
        let tokens = [&self.sequence.tokens_from(start)[..end - start], draft.tokens()].concat();
        let hidden = model.llama()?.forward(&mut [(&tokens, &mut self.cache)])?;
        let logits = sampler.project(&self.batch.select(&hidden)?, model.llama()?.head(), None)?;
        totals.drafted += draft.tokens().len();
        totals.passes += 1;

        let verdict = match sampler
            .verify(&logits, &self.batch, [&mut self.sequence], &[draft])?
            .rows
            .remove(0)
        {
            Ok(verdict) => verdict,
            Err(error) => {
                self.error = Some(error);
                return Ok(String::new());
            }
        };
        // Neither model may remember a rejected token.
        self.cache.truncate(self.sequence.position() - 1)?;
        drafting.cache.truncate(self.sequence.position() - 1)?;

        totals.accepted += verdict.accepted;
        totals.tokens += verdict.samples.len();
        self.prompt_logprobs.extend(verdict.prompt_logprobs.into_iter().map(|(_, scored)| scored));
        self.logprobs.extend(verdict.samples.iter().filter_map(|sample| sample.logprobs.clone()));
        Ok(verdict.samples.into_iter().map(|sample| sample.text).collect())
    }

    /// Everything but the streamed text.
    pub fn print_rest(&self, model: &Model, as_json: bool, out: &mut impl Write) -> io::Result<()> {
        let scored =
            self.sequence.params().prompt_logprobs.map(|_| self.prompt_logprobs.as_slice());
        if as_json {
            let choices = vec![runner::answer::choice(&self.sequence, &self.logprobs)];
            return writeln!(
                out,
                "{}",
                runner::answer::line(self.sequence.prompt(), choices, scored, self.error.as_ref())
            );
        }
        writeln!(out)?;
        self.logprobs.iter().try_for_each(|logprobs| print_logprobs(model, logprobs, out))?;
        if scored.is_some() {
            writeln!(out, "--- prompt")?;
        }
        self.prompt_logprobs.iter().try_for_each(|logprobs| print_logprobs(model, logprobs, out))
    }
}
