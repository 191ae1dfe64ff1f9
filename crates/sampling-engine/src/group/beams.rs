//! Beam search, by the rules of Hugging Face transformers.
//!
//! Each running beam carries the sum of its tokens' logprobs. A step goes as follows.
//!
//! 1. Each beam's job lists its likeliest next tokens. A beam and one such token are a *candidate*.
//! 2. The candidates of all the beams are sorted by their sums, and taken from the best until `width` of them go on.
//!    A candidate that ends its sequence is kept only if it is among the first `width`.
//! 3. A beam that has ended gets its *score*: its sum, over its length to the power `length_penalty`. The group keeps
//!    the `width` finished beams with the best scores.
//! 4. Once `width` beams have finished, the search ends if the best running beam would score no more than the worst
//!    of them. `early_stopping` chooses the length at which the running beam is scored, or ends the search at once.

use sampling_params::require;

use super::{Completion, Group, GroupStep};
use crate::batch::Reading;
use crate::request::Request;
use crate::sequence::{Draws, Pick, Task};
use crate::{EarlyStopping, Logprobs, ParamsError, RowError, Sample, Sequence};

/// The settings of a beam search. The beams themselves are in the [`Group`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Search {
    /// The most beams that run at once, and also the most finished ones that are kept.
    width: usize,
    /// The most candidates that a step considers, from all the beams together.
    candidates: usize,
    length_penalty: f64,
    /// Whether the search ends as soon as `width` beams have finished.
    stops_at_once: bool,
    /// The output length at which a running beam is scored, to see whether it could still beat a finished one. `None`
    /// means the beam's own length.
    horizon: Option<usize>,
}

/// A running beam, and a token that could follow it.
#[derive(Clone, Copy)]
struct Candidate {
    /// The beam's index among the running ones.
    parent: usize,
    /// The beam's row of the logits.
    row: usize,
    token: u32,
    /// The sum of the logprobs of the beam's output and of `token`.
    sum: f64,
}

/// A candidate that has been chosen, with the sample that adds its token to a copy of its beam.
pub(crate) struct Extension {
    candidate: Candidate,
    sample: Sample,
}

impl Extension {
    /// Whether the new beam will still be running.
    pub(super) fn goes_on(&self) -> bool {
        self.sample.finish_reason.is_none()
    }

    /// The index of the beam that is extended, among those that ran before the step.
    pub(crate) fn parent(&self) -> usize {
        self.candidate.parent
    }

    pub(crate) fn token(&self) -> u32 {
        self.sample.token
    }
}

impl Search {
    /// The search that the settings of a group's `first` sequence ask for. `None` if they ask for no beams.
    pub(super) fn new(first: &Sequence) -> Result<Option<Self>, ParamsError> {
        let params = first.params();
        let request = first.request();
        let Some(width) = params.beams() else { return Ok(None) };
        let Some(candidates) = request.beam_candidates() else { return Ok(None) };
        check_candidate_limit(request, width)?;

        let length_penalty = f64::from(params.filled().length_penalty);
        let mut horizon = None;
        if params.early_stopping == Some(EarlyStopping::Never) && length_penalty > 0.0 {
            // A positive penalty favours long outputs, so the best that a beam could score is at the longest length.
            let Some(longest) = request.stops.longest_output(first.prompt().len()) else {
                let expected = r#"set, or a search with early_stopping "never" would not end"#;
                return Err(ParamsError::invalid("max_tokens", "not set", expected));
            };
            horizon = Some(longest);
        }
        let stops_at_once = params.early_stopping == Some(EarlyStopping::Immediate);
        Ok(Some(Self { width, candidates, length_penalty, stops_at_once, horizon }))
    }

    /// Chooses the beams that finish or go on at this step, best first, and changes nothing.
    ///
    /// `readings` has one for each running beam. `run_tasks` runs further tasks on the same logits.
    pub(super) fn plan<E: From<RowError>>(
        self,
        group: &Group,
        readings: Vec<Reading>,
        run_tasks: impl FnOnce(&[Task<'_>]) -> Result<Draws, E>,
    ) -> Result<Vec<Extension>, E> {
        let candidates = self.best_candidates(group, readings)?;
        let mut extensions = self.choose(group, candidates)?;
        if group.running[0].sequence.params().wants_logprobs() && !extensions.is_empty() {
            add_logprobs(group, &mut extensions, run_tasks)?;
        }
        Ok(extensions)
    }

    /// The best candidates of all the running beams, best first. Ties go to the earlier beam, and then the lower id.
    fn best_candidates(
        self,
        group: &Group,
        readings: Vec<Reading>,
    ) -> Result<Vec<Candidate>, RowError> {
        let mut candidates = Vec::new();
        for (parent, (beam, mut reading)) in group.running.iter().zip(readings).enumerate() {
            // A beam that new settings have ended since the last step has drawn nothing.
            if beam.is_finished() {
                continue;
            }
            let row = reading.row.ok_or(RowError::BeamsOutOfStep)?;
            let draw = reading.draws.pop().ok_or(RowError::BeamsOutOfStep)?;
            let likeliest = match draw {
                Ok(drawn) => drawn.scores.unwrap_or_default().top,
                // A beam whose masks leave no token is dropped, and the others go on.
                Err(RowError::NoToken) => continue,
                Err(error) => return Err(error),
            };
            let sum_so_far = beam.score.unwrap_or(0.0);
            candidates.extend(likeliest.into_iter().map(|(token, logprob)| Candidate {
                parent,
                row,
                token,
                sum: sum_so_far + f64::from(logprob),
            }));
        }
        // With no candidate the search ends, which is an error only if it would have no beam to return.
        if candidates.is_empty()
            && group.finished.is_empty()
            && !group.running.iter().any(Completion::is_finished)
        {
            return Err(RowError::NoToken);
        }
        candidates.sort_unstable_by(|a, b| {
            b.sum.total_cmp(&a.sum).then((a.parent, a.token).cmp(&(b.parent, b.token)))
        });
        candidates.truncate(self.candidates);
        Ok(candidates)
    }

    /// Takes the sorted candidates until `width` of them go on. One that would finish is taken only if it is among
    /// the first `width`.
    fn choose(self, group: &Group, sorted: Vec<Candidate>) -> Result<Vec<Extension>, RowError> {
        let mut extensions = Vec::new();
        let mut going_on = 0;
        for (place, candidate) in sorted.into_iter().enumerate() {
            if going_on == self.width {
                break;
            }
            let sample = group.running[candidate.parent].sequence.preview(candidate.token, None)?;
            let extension = Extension { candidate, sample };
            if extension.goes_on() {
                going_on += 1;
                extensions.push(extension);
            } else if place < self.width {
                extensions.push(extension);
            }
        }
        Ok(extensions)
    }

    /// Replaces the group's running beams with the `extensions` that [`plan`](Self::plan) chose.
    pub(super) fn extend(self, group: &mut Group, extensions: Vec<Extension>) -> GroupStep {
        let before = std::mem::take(&mut group.running);
        // New settings can have ended a running beam since the last step.
        for beam in before.iter().filter(|beam| beam.is_finished()) {
            self.add_finished(group, beam.clone());
        }

        let mut step = GroupStep::default();
        for Extension { candidate, sample } in extensions {
            let mut beam = before[candidate.parent].clone();
            beam.score = Some(candidate.sum);
            beam.sequence.apply(&sample);
            if beam.is_finished() {
                self.add_finished(group, beam);
            } else {
                step.parents.push(candidate.parent);
                group.running.push(beam);
            }
        }

        group.finished.truncate(self.width);
        if self.is_over(group) {
            group.running.clear();
            step.parents.clear();
        }
        step
    }

    /// Turns an ended beam's sum into its score, and puts it after the finished beams that score at least as much.
    fn add_finished(self, group: &mut Group, mut beam: Completion) {
        let sum = beam.score.unwrap_or(0.0);
        beam.score = Some(self.score(sum, beam.sequence.output().len()));
        let place = group.finished.partition_point(|other| other.score >= beam.score);
        group.finished.insert(place, beam);
    }

    /// Whether the beams that are still running should be given up, because enough good ones have finished.
    fn is_over(self, group: &Group) -> bool {
        let Some(worst_finished) = group.finished.get(self.width - 1) else { return false };
        let Some(best_running) = group.running.first() else { return false };
        if self.stops_at_once {
            return true;
        }
        let length = self.horizon.unwrap_or(best_running.sequence.output().len());
        let hoped_for = best_running.score.map(|sum| self.score(sum, length));
        hoped_for <= worst_finished.score
    }

    /// The score of an output with this `sum` of logprobs and this `length`. It is finite, however extreme the
    /// length penalty is.
    fn score(self, sum: f64, length: usize) -> f64 {
        let divisor = (length as f64).powf(self.length_penalty).max(f64::MIN_POSITIVE);
        (sum / divisor).clamp(f64::MIN, f64::MAX)
    }
}

/// Refuses a search whose stop tokens would make its beams list more candidates than the sampler allows.
///
/// Each beam lists twice the width, and one more candidate for each stop token. The width has a limit of its own, so
/// a search whose beams list no more than twice the width always passes.
fn check_candidate_limit(request: &Request, width: usize) -> Result<(), ParamsError> {
    let listed = request.candidates_of_each_beam().unwrap_or(0).min(request.plan.vocab_size);
    let limit = request.setup.policy.max_beam_candidates;
    let most = (limit / width).saturating_sub(2 * width);
    require!(
        listed <= 2 * width || listed.saturating_mul(width) <= limit,
        "the length of stop_token_ids",
        request.stops.tokens().len(),
        "at most {most} with a beam_width of {width}"
    );
    Ok(())
}

/// Gives each extension's sample its logprobs. A beam's own job uses its listing for the candidates, so each chosen
/// token is scored by a further task on its parent's row.
fn add_logprobs<E: From<RowError>>(
    group: &Group,
    extensions: &mut [Extension],
    run_tasks: impl FnOnce(&[Task<'_>]) -> Result<Draws, E>,
) -> Result<(), E> {
    let scoring_task = |extension: &Extension| {
        let Candidate { parent, row, token, .. } = extension.candidate;
        let sequence = &group.running[parent].sequence;
        Task { pick: Pick::ScoreOutput(token), ..Task::own_row(row, sequence) }
    };
    let tasks: Vec<Task<'_>> = extensions.iter().map(scoring_task).collect();
    for (extension, drawn) in extensions.iter_mut().zip(run_tasks(&tasks)?) {
        let drawn = drawn?;
        let Candidate { parent, token, .. } = extension.candidate;
        // The sample is made again so that the sequence records the token's raw logprob.
        extension.sample =
            group.running[parent].sequence.preview(token, Some(drawn.raw_logprob))?;
        extension.sample.logprobs = drawn.scores.map(|scores| Logprobs::new(token, scores));
    }
    Ok(())
}
