//! Adding a token: first all that follows from it, which changes nothing, and then the change.

use sampling_ops::backend::Drawn;

use super::job::wants_of;
use super::journal::Evidence;
use super::sample::Receipt;
use super::{Role, Sequence};
use crate::reading::{Piece, Reading};
use crate::rules::banned_strings::{BannedStrings, Search};
use crate::text::transcript::OpenText;
use crate::text::whole_characters;
use crate::{FinishReason, Logprobs, Progress, RowError, Sample};

/// What a search of the open text has found. Its places count bytes from the start of that text.
#[derive(Default)]
struct Findings<'a> {
    /// If the new token completes a banned string, how many earlier tokens go back with it.
    rewind: Option<usize>,
    /// The search for banned strings after the new token, if the request has any.
    search: Option<Search>,
    /// If the new token completes a stop string, that string, and where the text then ends.
    stop_string: Option<(&'a str, usize)>,
    /// How many bytes are safe to send if the sequence goes on.
    safe_len: usize,
}

impl Sequence {
    /// Appends a token chosen elsewhere, counting it and checking the stops as a step does.
    ///
    /// An id past the vocabulary takes its place in the history, and is never penalised.
    /// Mirostat and adaptive-p learn nothing from it. A grammar that is still compiling judges the
    /// token at the next step, so only a token that ends the arguments of a tool call can wait for one.
    ///
    /// # Errors
    ///
    /// The sequence has finished, a grammar refuses the token, or a stopper panics.
    pub fn push(&mut self, token: u32) -> Result<(), RowError> {
        self.append(token)?;
        Ok(())
    }

    /// Appends a token as [`push`](Self::push) does, and returns its sample, which has the token's text and any finish
    /// reason. It has no logprobs, as those need the logits: give the token to a step with
    /// [`RowEdits::token`](crate::RowEdits::token) for them.
    ///
    /// # Errors
    ///
    /// The sequence has finished, a grammar refuses the token, or a stopper panics.
    pub fn append(&mut self, token: u32) -> Result<Sample, RowError> {
        let sample = self.preview(token, None)?;
        self.apply(&sample);
        Ok(sample)
    }

    /// Appends a token from [`Sampler::sample`](crate::Sampler::sample), exactly as `step` would have.
    ///
    /// # Errors
    ///
    /// [`RowError::StaleSample`] if the sequence has moved since the sample was drawn. It also fails if the sequence
    /// has finished, a grammar refuses the token, or a stopper panics.
    pub fn commit(&mut self, sample: &Sample) -> Result<(), RowError> {
        let receipt = &sample.receipt;
        let is_fresh = receipt.key == self.key
            && receipt.fingerprint == self.journal.fingerprint()
            && receipt.token == sample.token
            && !self.retries.vetoed().contains(&receipt.token);
        if !is_fresh {
            return Err(RowError::StaleSample);
        }
        // The settings may have changed since the draw, so the stops are checked again.
        let mut checked = self.consequences(receipt.token, receipt.evidence, receipt.is_drawn)?;
        if self.membership.is_some() {
            checked.logprobs.clone_from(&sample.logprobs);
        }
        self.apply(&checked);
        Ok(())
    }

    /// The sample for a token that was not drawn.
    pub(crate) fn preview(&self, token: u32, raw_logprob: Option<f32>) -> Result<Sample, RowError> {
        let evidence = Evidence { memory: self.journal.memory(), raw_logprob, probability: None };
        self.consequences(token, evidence, false)
    }

    /// The sample for the outcome of this sequence's job.
    pub(crate) fn sample_of(&self, drawn: Drawn) -> Result<Sample, RowError> {
        let wants = wants_of(self);
        let mut memory = self.journal.memory();
        // The selector learns nothing from a given token that it could not have drawn.
        if !drawn.is_given || drawn.log_probability.is_finite() {
            memory = memory.after(self.request.plan.selector, drawn.log_probability);
        }
        let evidence = Evidence {
            memory,
            raw_logprob: wants.raw_logprob.then_some(drawn.raw_logprob),
            probability: wants.untruncated_logprob.then(|| drawn.untruncated_logprob.exp()),
        };
        let entropy = wants.entropy.map(|_| drawn.entropy);
        if drawn.scores.is_none() && drawn.survivors.is_none() && entropy.is_none() {
            return self.consequences(drawn.token, evidence, !drawn.is_given);
        }
        self.sample_with_reports(drawn, evidence, entropy)
    }

    /// The sample for an outcome that has logprobs, an entropy or a sampling mask. It is out of line so that a draw with
    /// none of those neither fetches this code nor copies its sample.
    #[inline(never)]
    fn sample_with_reports(
        &self,
        drawn: Drawn,
        evidence: Evidence,
        entropy: Option<f32>,
    ) -> Result<Sample, RowError> {
        let mut sample = self.consequences(drawn.token, evidence, !drawn.is_given)?;
        // A token that is taken back has nothing to report.
        if sample.rewind.is_none() {
            // A beam's listing holds its candidates, and not its logprobs.
            let scores = drawn.scores.filter(|_| !self.request.is_beam());
            sample.logprobs = scores.map(|scores| Logprobs::new(drawn.token, scores));
            sample.entropy = entropy;
            sample.sampling_mask = drawn.survivors;
        }
        Ok(sample)
    }

    /// The sample for a token that the selector could not have drawn, and from which it therefore learns nothing.
    pub(crate) fn sample_without_learning(&self, drawn: Drawn) -> Result<Sample, RowError> {
        let mut sample = self.sample_of(drawn)?;
        sample.receipt.evidence.memory = self.journal.memory();
        Ok(sample)
    }

    /// Makes the change that a sample describes. This sequence, as it now stands, has made the sample.
    pub(crate) fn apply(&mut self, sample: &Sample) {
        let Receipt { token, evidence, extent, search, .. } = sample.receipt;
        if let Some(count) = sample.rewind {
            return self.rewind(count, token, sample.finish_reason.clone());
        }
        if let Some(outline) = &mut self.outline {
            let length = extent.byte_len - self.transcript.latest().byte_len;
            let bytes = self.request.speller.spelling_of_length(token, length).unwrap_or_default();
            outline.push(&self.request, &self.history.output, Piece { token: Some(token), bytes });
        }
        if let Some(logprobs) = &sample.logprobs
            && let Some(membership) = &mut self.membership
        {
            membership.push(self.history.output.len(), logprobs);
        }
        self.history.output.push(token);
        self.journal.push(token, evidence);
        self.transcript.push(extent);
        if let Some(search) = search {
            self.watch.push(search);
        }
        self.windows.push(&self.history);
        self.finish_reason.clone_from(&sample.finish_reason);
        self.start_position();
    }

    /// Drops the last `count` tokens, because `refused` would have completed a banned string that starts in them. With a
    /// `finish_reason`, that was the last draw that the length limits allow.
    #[cold]
    fn rewind(&mut self, count: usize, refused: u32, finish_reason: Option<FinishReason>) {
        let output = &self.history.output;
        let place = output.len() - count;
        self.retries.note_rewind(place, output, refused, self.key.attempt(), &self.journal);
        self.cut_to(place);
        // Cutting does nothing if `count` is 0, but the place still has a new ban and a new attempt.
        self.start_position();
        if finish_reason.is_some() {
            self.retries.set_discarded(self.request.stops.most_discards(self.prompt().len()));
            self.transcript.release_all();
            self.finish_reason = finish_reason;
        }
    }

    /// Readies the noise and the bans of the token after the history.
    #[inline]
    pub(super) fn start_position(&mut self) {
        self.key.move_to(self.history.len());
        let attempt = self.retries.move_to_end(&self.journal);
        if attempt > 0 {
            // The retries give only attempts that the noise has room for.
            _ = self.key.set_attempt(attempt);
        }
    }

    /// The sample that says what adding `token` would do. Only a token that `is_drawn` can be taken back for a
    /// banned string.
    fn consequences(
        &self,
        token: u32,
        evidence: Evidence,
        is_drawn: bool,
    ) -> Result<Sample, RowError> {
        self.check_unfinished()?;
        let is_stop_token = self.request.stops.ends_with(token);
        let spelt_token = if is_stop_token { None } else { Some(token) };
        let open_text =
            self.transcript.open_text(&self.request.speller, self.output(), spelt_token);
        let piece = Piece { token: Some(token), bytes: open_text.new_bytes() };
        let next_reading = self.outline.as_ref().map(|outline| outline.reading_after(piece));
        let next_reading = next_reading.as_ref();
        let completes_grammar = self.is_constrained()
            && self.grammars.are_completed_by(self.so_far(), token, piece, next_reading)?;
        let mut found = if open_text.bytes().is_empty() && self.request.banned_strings.is_none() {
            Findings::default()
        } else {
            self.search(&open_text, next_reading, is_drawn)
        };

        // A sequence that ends sends all its text, unless a stop string cuts it.
        let mut closed_len = open_text.bytes().len();
        let finish_reason = if let Some(count) = &mut found.rewind {
            let discarded = self.retries.discarded().saturating_add(*count + 1);
            let limit =
                self.request.stops.limit_reached_by_discards(discarded, self.prompt().len());
            closed_len = 0;
            if limit.is_some() {
                // The output ends as it stands, without the new token.
                *count = 0;
                closed_len = open_text.bytes().len() - open_text.new_len();
            }
            limit
        } else if is_stop_token {
            Some(FinishReason::StopToken(token))
        } else if let Some((stop_string, text_end)) = found.stop_string {
            closed_len = text_end;
            Some(FinishReason::StopString(stop_string.to_owned()))
        } else if completes_grammar {
            Some(FinishReason::Grammar)
        } else {
            let progress = Progress { sequence: self, token, probability: evidence.probability };
            let reason = self.judge(progress, next_reading.is_some_and(Reading::is_thinking))?;
            if reason.is_none() {
                closed_len = found.safe_len;
            }
            reason
        };

        let (extent, text) = open_text.close(closed_len);
        let fingerprint = self.journal.fingerprint();
        Ok(Sample {
            token,
            finish_reason,
            logprobs: None,
            text,
            entropy: None,
            sampling_mask: None,
            rewind: found.rewind,
            receipt: Receipt {
                key: self.key,
                fingerprint,
                token,
                is_drawn,
                evidence,
                extent,
                search: found.search,
            },
        })
    }

    /// Looks for banned strings and stop strings in the open text, which ends with the bytes of a new token.
    /// `next_reading` is the reading after that token.
    #[inline(never)]
    fn search(
        &self,
        open_text: &OpenText,
        next_reading: Option<&Reading>,
        is_drawn: bool,
    ) -> Findings<'_> {
        let request = &*self.request;
        let bytes = open_text.bytes();
        let mut found = match &request.banned_strings {
            Some(banned_strings) => self.search_for_banned(banned_strings, open_text, is_drawn),
            None => Findings { safe_len: bytes.len(), ..Findings::default() },
        };

        // Stop strings are looked for in the answer alone.
        let mut answer_from = 0;
        let mut unsearched_len = open_text.new_len();
        if let Some((outline, next)) = self.outline.as_ref().zip(next_reading)
            && !request.stop_strings.is_empty()
        {
            let answer_start =
                if next.is_thinking() { open_text.end() } else { next.answer_start().byte };
            answer_from = answer_start.saturating_sub(open_text.start());
            if next.is_undecided() {
                // The text may yet turn out to be the answer, so it is held until that is known.
                return Findings { safe_len: found.safe_len.min(answer_from), ..found };
            }
            if outline.reading().is_undecided() {
                unsearched_len = bytes.len();
            }
        }
        let answer = &bytes[answer_from..];

        let is_too_short = request.stops.is_too_short(self.output().len(), self.position());
        if open_text.new_len() > 0 && !is_too_short {
            let stop = request.stop_strings.find(answer, unsearched_len.min(answer.len()));
            found.stop_string = stop.map(|(text, end)| (text, answer_from + end));
        }
        let settled_len = if answer.is_empty() {
            whole_characters(bytes)
        } else {
            answer_from + request.stop_strings.safe_len(answer)
        };
        found.safe_len = found.safe_len.min(settled_len);
        found
    }

    /// Looks for a banned string that the new token completes, and for the start of one that has to be held back.
    #[cold]
    fn search_for_banned(
        &self,
        banned_strings: &BannedStrings,
        open_text: &OpenText,
        is_drawn: bool,
    ) -> Findings<'_> {
        let before = self.watch.latest();
        let (search, completed_from) =
            banned_strings.search(before, &open_text.bytes()[before.start - open_text.start()..]);
        let mut found = Findings {
            search: Some(search),
            safe_len: open_text.bytes().len(),
            ..Findings::default()
        };

        // A length limit can have let the string's start go out. Only the tokens after that can be taken back.
        let return_place =
            |byte: usize| self.transcript.first_unsent_place(self.transcript.place_of_byte(byte));
        if is_drawn && matches!(self.role, Role::Output) {
            found.rewind = completed_from.map(|byte| self.output().len() - return_place(byte));
        }
        if search.start < open_text.end() {
            // Going back to that token would also reopen all that was open before it, so that stays held too.
            let held_from =
                self.transcript.after(self.transcript.place_of_byte(search.start)).open_from;
            found.safe_len = held_from.saturating_sub(open_text.start());
        }
        found
    }

    /// Applies the stops that look at the output as a whole, in the order of their [reasons](FinishReason).
    ///
    /// If the output `is_thinking` after the new token, a repetition only cuts the thinking short.
    fn judge(
        &self,
        progress: Progress<'_>,
        is_thinking: bool,
    ) -> Result<Option<FinishReason>, RowError> {
        let stops = &self.request.stops;
        if stops.is_loop(progress.probabilities()) {
            return Ok(Some(FinishReason::Loop));
        }
        if let Some(reason) = self.hooks.ask_stoppers(&progress)? {
            return Ok(Some(reason));
        }
        if let Some(reason) = stops.limit_reached(self.output().len() + 1, self.position() + 1) {
            return Ok(Some(reason));
        }
        let is_repetition = !is_thinking && stops.is_repetition(self.output(), progress.token);
        Ok(is_repetition.then_some(FinishReason::Repetition))
    }
}
