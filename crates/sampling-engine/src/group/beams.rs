//! Beam search, by the rules of Hugging Face transformers.

use sampling_params::require;

use super::{Completion, Group, GroupStep};
use crate::batch::Reading;
use crate::sequence::{Draws, Pick, Task};
use crate::{EarlyStopping, Logprobs, ParamsError, RowError, Sample, Sequence};

#[derive(Clone, Copy, Debug)]
pub(super) struct Search {
    width: usize,
    candidates: usize,
    length_penalty: f64,
    stops_at_once: bool,
    /// The length at which running beams are judged, if it is not their own.
    horizon: Option<usize>,
}

/// A beam with one more token.
pub(super) struct Extension {
    candidate: Candidate,
    sample: Sample,
}

impl Extension {
    pub(super) fn goes_on(&self) -> bool {
        self.sample.finish_reason.is_none()
    }

    pub(super) fn parent_and_token(&self) -> [u32; 2] {
        [self.candidate.parent as u32, self.sample.token]
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    parent: usize,
    row: usize,
    token: u32,
    sum: f64,
}

impl Search {
    pub(super) fn new(first: &Sequence) -> Result<Option<Self>, ParamsError> {
        let params = first.params();
        let Some((width, candidates)) = params.beams().zip(first.request().beam_candidates())
        else {
            return Ok(None);
        };
        let listed = first
            .request()
            .candidates_of_each_beam()
            .unwrap_or(0)
            .min(first.request().plan.vocab_size);
        let limit = first.request().setup.policy.max_beam_candidates;
        let (stops, most) =
            (first.request().stops.tokens().len(), (limit / width).saturating_sub(2 * width));
        let fits = listed <= 2 * width || listed.saturating_mul(width) <= limit;
        require!(
            fits,
            "the length of stop_token_ids",
            stops,
            "at most {most} with a beam_width of {width}"
        );
        let length_penalty = f64::from(params.filled().length_penalty);
        let mut horizon = None;
        if params.early_stopping == Some(EarlyStopping::Never) && length_penalty > 0.0 {
            let expected = r#"set, or a search with early_stopping "never" would not end"#;
            let longest = first.request().stops.longest_output(first.prompt().len());
            horizon = Some(
                longest.ok_or_else(|| ParamsError::invalid("max_tokens", "not set", expected))?,
            );
        }
        let stops_at_once = params.early_stopping == Some(EarlyStopping::Immediate);
        Ok(Some(Self { width, candidates, length_penalty, stops_at_once, horizon }))
    }

    /// The beams that finish or go on, best first.
    pub(super) fn plan<E: From<RowError>>(
        self,
        group: &Group,
        readings: Vec<Reading>,
        score: impl FnOnce(&[Task<'_>]) -> Result<Draws, E>,
    ) -> Result<Vec<Extension>, E> {
        let mut chosen = self.choose(group, self.best_candidates(group, readings)?)?;
        let parent = |chosen: &Extension| &group.running[chosen.candidate.parent].sequence;

        // A beam's job lists its candidates, so logprobs take a second look at the chosen rows.
        if group.running[0].sequence.params().wants_logprobs() && !chosen.is_empty() {
            let task = |chosen: &Extension| {
                let Candidate { row, token, .. } = chosen.candidate;
                Task { pick: Pick::ScoreOutput(token), ..Task::own_row(row, parent(chosen)) }
            };
            let scored = score(&chosen.iter().map(task).collect::<Vec<_>>())?;
            for (chosen, drawn) in chosen.iter_mut().zip(scored) {
                let (drawn, token) = (drawn?, chosen.candidate.token);
                chosen.sample = parent(chosen).preview(token, Some(drawn.raw_logprob))?;
                chosen.sample.logprobs = drawn.scores.map(|scores| Logprobs::new(token, scores));
            }
        }
        Ok(chosen)
    }

    fn best_candidates(
        self,
        group: &Group,
        readings: Vec<Reading>,
    ) -> Result<Vec<Candidate>, RowError> {
        let mut candidates = Vec::new();
        for (parent, (beam, mut reading)) in group
            .running
            .iter()
            .zip(readings)
            .enumerate()
            .filter(|(_, (beam, _))| !beam.is_finished())
        {
            let (row, draw) =
                reading.row.zip(reading.draws.pop()).ok_or(RowError::BeamsOutOfStep)?;
            let top = match draw {
                // A dead end for one beam leaves the others.
                Err(RowError::NoToken) => continue,
                draw => draw?.scores.unwrap_or_default().top,
            };
            let sum = |value: f32| beam.score.unwrap_or(0.0) + f64::from(value);
            let extend = |(token, value)| Candidate { parent, row, token, sum: sum(value) };
            candidates.extend(top.into_iter().map(extend));
        }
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

    /// Only the first `width` candidates may finish, and the best `width` of the others go on.
    fn choose(self, group: &Group, best: Vec<Candidate>) -> Result<Vec<Extension>, RowError> {
        let (mut chosen, mut going_on) = (Vec::new(), 0);
        for (place, candidate) in best.into_iter().enumerate() {
            if going_on == self.width {
                break;
            }
            let sample = group.running[candidate.parent].sequence.preview(candidate.token, None)?;
            going_on += usize::from(sample.finish_reason.is_none());
            if sample.finish_reason.is_none() || place < self.width {
                chosen.push(Extension { candidate, sample });
            }
        }
        Ok(chosen)
    }

    pub(super) fn extend(self, group: &mut Group, extensions: Vec<Extension>) -> GroupStep {
        let (before, mut step) = (std::mem::take(&mut group.running), GroupStep::default());
        let extended = extensions.into_iter().map(
            |Extension { candidate: Candidate { parent, sum, .. }, sample }| {
                let mut beam = Completion { score: Some(sum), ..before[parent].clone() };
                beam.apply(&sample);
                (parent, beam)
            },
        );
        for (parent, mut beam) in
            before.iter().filter(|beam| beam.is_finished()).cloned().enumerate().chain(extended)
        {
            if beam.is_finished() {
                beam.score =
                    Some(self.score(beam.score.unwrap_or(0.0), beam.sequence.output().len()));
                let place = group.finished.partition_point(|other| other.score >= beam.score);
                group.finished.insert(place, beam);
            } else {
                step.parents.push(parent);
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

    fn is_over(self, group: &Group) -> bool {
        let (Some(worst), Some(leader)) =
            (group.finished.get(self.width - 1), group.running.first())
        else {
            return false;
        };
        let length = self.horizon.unwrap_or(leader.sequence.output().len());
        self.stops_at_once || leader.score.map(|sum| self.score(sum, length)) <= worst.score
    }

    /// Finite, however extreme the penalty.
    fn score(self, sum: f64, length: usize) -> f64 {
        let divisor = (length as f64).powf(self.length_penalty).max(f64::MIN_POSITIVE);
        (sum / divisor).clamp(f64::MIN, f64::MAX)
    }
}
