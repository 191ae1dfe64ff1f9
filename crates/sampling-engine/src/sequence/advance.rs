//! Adding a token: first all that follows from it, which changes nothing, and then the change.

use sampling_ops::backend::{Drawn, Wants};

use super::sample::{Entry, Evidence, Receipt, fingerprint_after};
use super::{Role, Sequence};
use crate::callbacks::contained;
use crate::request::Request;
use crate::stopping::whole_characters;
use crate::{FinishReason, Logprobs, Progress, RowError, Sample};

impl Sequence {
    /// Appends a token chosen elsewhere, counting it and checking the stops as a step does.
    ///
    /// An id past the vocabulary takes its place in the history, and is never penalised.
    /// Mirostat and adaptive-p learn nothing from it. This never waits for a grammar: one that is
    /// still compiling judges the token at the next step.
    ///
    /// # Errors
    ///
    /// The sequence has finished, a grammar refuses the token, or a stopper panics.
    pub fn push(&mut self, token: u32) -> Result<(), RowError> {
        let sample = self.preview(token, None)?;
        self.apply(&sample);
        Ok(())
    }

    /// Appends a token from [`Sampler::sample`](crate::Sampler::sample), exactly as `step` would have.
    ///
    /// # Errors
    ///
    /// [`RowError::StaleSample`] if the sequence has moved since, and otherwise as [`push`](Self::push).
    pub fn commit(&mut self, sample: &Sample) -> Result<(), RowError> {
        let Receipt { key, token, entry } = sample.receipt;
        let follows = entry.fingerprint == fingerprint_after(self.fingerprint(), token);
        if (key, token) != (self.key, sample.token) || !follows || self.vetoed.contains(&token) {
            return Err(RowError::StaleSample);
        }
        // The settings may have changed since, so the stops are checked again.
        let sample = self.consequences(token, entry.evidence, true)?;
        self.apply(&sample);
        Ok(())
    }

    /// The sample for a token that was not drawn.
    pub(crate) fn preview(&self, token: u32, raw_logprob: Option<f32>) -> Result<Sample, RowError> {
        self.consequences(
            token,
            Evidence { memory: self.memory(), raw_logprob, probability: None },
            false,
        )
    }

    /// The sample for the outcome of this sequence's job.
    pub(crate) fn sample_of(&self, drawn: Drawn) -> Result<Sample, RowError> {
        let Wants { raw_logprob, untruncated_logprob, entropy, .. } = self.wants();
        let evidence = Evidence {
            memory: self.memory().after(self.request.plan.selector, drawn.log_probability),
            raw_logprob: raw_logprob.then_some(drawn.raw_logprob),
            probability: untruncated_logprob.then(|| drawn.untruncated_logprob.exp()),
        };
        // A beam's listing holds its candidates.
        let scores = drawn.scores.filter(|_| !self.request.is_beam());
        let logprobs = scores.map(|scores| Logprobs::new(drawn.token, scores));
        let sample = self.consequences(drawn.token, evidence, true)?;
        if sample.rewind.is_some() {
            return Ok(sample);
        }
        Ok(Sample {
            logprobs,
            entropy: entropy.map(|_| drawn.entropy),
            sampling_mask: drawn.survivors,
            ..sample
        })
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
        if let Some(count) = sample.rewind {
            return self.rewind(count, token);
        }
        self.answer_start = self.answer_start_after(token);
        self.history.output.push(token);
        self.journal.push(entry);
        self.counts.slide(self.request.penalty_window, &self.history);
        self.seen.slide(self.request.unique_window, &self.history);
        self.finish_reason.clone_from(&sample.finish_reason);
        self.start_position();
    }

    /// Readies the first attempt at the token after the history.
    pub(super) fn start_position(&mut self) {
        self.key.move_to(self.history.len());
        self.vetoed.clear();
        if !self.retries.is_empty() {
            self.resume_retry();
        }
    }

    /// Only a token that `is_drawn` can be taken back.
    fn consequences(
        &self,
        token: u32,
        evidence: Evidence,
        is_drawn: bool,
    ) -> Result<Sample, RowError> {
        self.check_unfinished()?;
        let Request { stops, stop_strings, banned_strings, .. } = &*self.request;
        let (output_len, probability) = (self.output().len(), evidence.probability);
        let is_stop_token = stops.ends_with(token);
        let new = if is_stop_token { &[] } else { self.spelling(self.output(), token) };
        let completes_guide = self.is_guided() && self.completes_guide(token)?;
        let (before, released, open_from) =
            self.journal.last().map_or((0, 0, 0), |it| (it.byte_len, it.released, it.open_from));
        let mut joined;
        let open = if open_from == before {
            new
        } else {
            joined = self.bytes_from(open_from);
            joined.extend_from_slice(new);
            &joined
        };

        let (mut rewind, mut held) = (None, open.len());
        if !banned_strings.is_empty() && matches!(self.role, Role::Output) {
            let sighting = banned_strings.look(open, if is_drawn { new.len() } else { 0 });
            rewind = sighting.whole.map(|at| output_len - self.place_of_byte(open_from + at));
            held = sighting
                .possible
                .map_or(held, |at| self.held_from(open_from + at).saturating_sub(open_from));
        }
        // Stop strings are looked for in the answer alone. Until that is known to have started, all is held.
        let (mut thinking, mut fresh) = (0, new.len());
        if self.answer_start != Some(0) && !stop_strings.is_empty() {
            let bytes = self.thinking_bytes(token, before + new.len());
            (thinking, held) =
                bytes.map_or((open.len(), 0), |bytes| (bytes.saturating_sub(open_from), held));
            fresh = if self.answer_start.is_none() { open.len() } else { fresh };
        }
        let answer = &open[thinking..];

        let can_stop = !new.is_empty() && !stops.is_too_short(output_len, self.position());
        let stop_string =
            can_stop.then(|| stop_strings.find(answer, fresh.min(answer.len()))).flatten();
        let (finish_reason, closed) = match stop_string {
            _ if rewind.is_some() => (None, 0),
            _ if is_stop_token => (Some(FinishReason::StopToken(token)), open.len()),
            Some((text, sent)) => {
                (Some(FinishReason::StopString(text.to_owned())), thinking + sent)
            }
            None if completes_guide => (Some(FinishReason::Grammar), open.len()),
            None => match self.judge(Progress { sequence: self, token, probability })? {
                None if !answer.is_empty() => {
                    (None, held.min(thinking + stop_strings.safe_len(answer)))
                }
                None if !open.is_empty() => (None, held.min(whole_characters(open))),
                reason => (reason, open.len()),
            },
        };
        let entry = Entry {
            evidence,
            byte_len: before + new.len(),
            released: released.max(open_from + closed),
            open_from: open_from + closed,
            fingerprint: fingerprint_after(self.fingerprint(), token),
        };
        let text = match open.get(released - open_from..closed) {
            None | Some([]) => String::new(),
            Some(unsent) => String::from_utf8_lossy(unsent).into(),
        };
        Ok(Sample {
            token,
            finish_reason,
            logprobs: None,
            text,
            entropy: None,
            sampling_mask: None,
            rewind,
            receipt: Receipt { key: self.key, token, entry },
        })
    }

    /// The stops that look at the output as a whole.
    fn judge(&self, progress: Progress<'_>) -> Result<Option<FinishReason>, RowError> {
        let stops = &self.request.stops;
        if stops.is_loop(progress.probabilities()) {
            return Ok(Some(FinishReason::Loop));
        }
        for stopper in &self.stoppers {
            // The job has asked this too, and could not report a panic.
            let reason =
                contained(|| Ok((stopper.0.reads_probabilities(), stopper.0.check(&progress)).1));
            if !matches!(reason, Ok(None)) {
                return reason.map_err(|message| RowError::Stopper { message });
            }
        }
        let is_repetition = || {
            stops.is_repetition(self.output(), progress.token).then_some(FinishReason::Repetition)
        };
        Ok(stops.limit_reached(self.output().len() + 1, self.position() + 1).or_else(is_repetition))
    }
}
