//! Adding a token: first all that follows from it, which changes nothing, and then the change.

use sampling_ops::backend::{DrawKey, Drawn, Wants};

use super::Sequence;
use crate::processors::contained;
use crate::request::Request;
use crate::selector::Memory;
use crate::{FinishReason, Logprobs, Progress, RowError, Sample, Stopper};

/// What only the logits could tell about a token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Evidence {
    /// The selector's, after it.
    pub(super) memory: Memory,
    pub(super) raw_logprob: Option<f32>,
    /// Before truncation.
    pub(super) probability: Option<f32>,
}

/// The state after one output token, so that going back to it is only a cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Entry {
    pub(super) evidence: Evidence,
    /// How many bytes the output has.
    pub(super) byte_len: usize,
    /// How many of them have been given out as text.
    pub(super) released: usize,
}

/// What a sample needs to be committed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Receipt {
    key: DrawKey,
    token: u32,
    entry: Entry,
}

impl Sequence {
    /// Appends a token chosen elsewhere, counting it and checking the stops as a step does.
    ///
    /// An id past the vocabulary takes its place in the history, and is never penalised.
    /// Mirostat and adaptive-p learn nothing from it. A finished sequence refuses it, and so
    /// does a grammar that does not allow it. This never waits for a grammar: one that is still
    /// compiling judges the token at the next step.
    pub fn push(&mut self, token: u32) -> Result<(), RowError> {
        let sample = self.preview(token, None)?;
        self.apply(&sample);
        Ok(())
    }

    /// Appends a token from [`Sampler::sample`](crate::Sampler::sample), exactly as `step` would have.
    pub fn commit(&mut self, sample: &Sample) -> Result<(), RowError> {
        let Receipt { key, token, entry } = sample.receipt;
        if (key, token) != (self.key, sample.token) {
            return Err(RowError::StaleSample);
        }
        // The settings may have changed since, so the stops are checked again.
        let sample = self.consequences(token, entry.evidence)?;
        self.apply(&sample);
        Ok(())
    }

    /// The sample for a token that was not drawn.
    pub(crate) fn preview(&self, token: u32, raw_logprob: Option<f32>) -> Result<Sample, RowError> {
        self.consequences(token, Evidence { memory: self.memory(), raw_logprob, probability: None })
    }

    /// The sample for the outcome of this sequence's job.
    pub(crate) fn sample_of(&self, drawn: Drawn) -> Result<Sample, RowError> {
        let Wants { raw_logprob, untruncated_logprob, .. } = self.wants();
        let evidence = Evidence {
            memory: self.memory().after(self.request.plan.selector, drawn.log_probability),
            raw_logprob: raw_logprob.then_some(drawn.raw_logprob),
            probability: untruncated_logprob.then(|| drawn.untruncated_logprob.exp()),
        };
        // A beam's listing holds its candidates.
        let scores = drawn.scores.filter(|_| !self.request.is_beam());
        let logprobs = scores.map(|scores| Logprobs::new(drawn.token, scores));
        Ok(Sample { logprobs, ..self.consequences(drawn.token, evidence)? })
    }

    /// As [`sample_of`](Self::sample_of), for a token that the selector could not have drawn.
    pub(crate) fn sample_without_learning(&self, drawn: Drawn) -> Result<Sample, RowError> {
        let mut sample = self.sample_of(drawn)?;
        sample.receipt.entry.evidence.memory = self.memory();
        Ok(sample)
    }

    /// `sample` was made by this sequence as it now stands.
    pub(crate) fn apply(&mut self, sample: &Sample) {
        let Receipt { token, entry, .. } = sample.receipt;
        if entry.byte_len > self.bytes.len() {
            self.bytes.extend_from_slice(self.request.bytes_of(token));
        }
        self.history.output.push(token);
        self.journal.push(entry);
        if self.answer_start.is_none() && self.request.reasoning.ends(self.output()) {
            self.answer_start = Some(self.output().len());
        }
        self.counts.slide(&self.request.plan, &self.history);
        self.finish_reason.clone_from(&sample.finish_reason);
        self.start_position();
    }

    /// Readies the first attempt at the token after the history.
    pub(super) fn start_position(&mut self) {
        self.key.move_to(self.history.len());
        self.vetoed.clear();
    }

    fn consequences(&self, token: u32, evidence: Evidence) -> Result<Sample, RowError> {
        self.check_unfinished()?;
        let Request { stops, stop_strings, .. } = &*self.request;
        let (output_len, total_len) = (self.output().len(), self.position());
        let is_stop_token = stops.ends_with(token);
        let new = if is_stop_token { &[] } else { self.request.bytes_of(token) };
        let completes_guide = self.completes_guide(token)?;
        let unsent = [&self.bytes[self.released()..], new].concat();

        let stop_string = stop_strings
            .find(&unsent, new.len())
            .filter(|_| !stops.is_too_short(output_len, total_len));
        let (finish_reason, sent) = match stop_string {
            _ if is_stop_token => (Some(FinishReason::StopToken(token)), unsent.len()),
            Some((text, sent)) => (Some(FinishReason::StopString(text.to_owned())), sent),
            None if completes_guide => (Some(FinishReason::Grammar), unsent.len()),
            None => match self
                .ask_stoppers(token, evidence.probability)?
                .or_else(|| stops.limit_reached(output_len + 1, total_len + 1))
            {
                None => (None, stop_strings.safe_len(&unsent)),
                reason => (reason, unsent.len()),
            },
        };
        let entry = Entry {
            evidence,
            byte_len: self.bytes.len() + new.len(),
            released: self.released() + sent,
        };
        Ok(Sample {
            token,
            finish_reason,
            logprobs: None,
            text: String::from_utf8_lossy(&unsent[..sent]).into_owned(),
            receipt: Receipt { key: self.key, token, entry },
        })
    }

    fn ask_stoppers(
        &self,
        token: u32,
        probability: Option<f32>,
    ) -> Result<Option<FinishReason>, RowError> {
        let progress = Progress { sequence: self, token, probability };
        let built_in = self.request.loop_stopper.iter().map(|stopper| stopper as &dyn Stopper);
        let mut stoppers = built_in.chain(self.stoppers.iter());
        contained(|| stoppers.find_map(|stopper| stopper.check(&progress)))
            .map_err(|message| RowError::Stopper { message })
    }
}
