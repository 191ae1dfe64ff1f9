//! One rank's part of a row, padded out to the whole row's block borders.

use fearless_simd::Level;
use sampling_params::plan::Step;

use super::formulas::{self, Scale};
use super::row::Row;
use super::simd::{self, exp};
use super::{SCRATCH, Source};
use crate::batch::{BLOCK, Job, Masks};

/// Ids are those of the whole row.
#[derive(Clone)]
pub(crate) struct Piece {
    level: Level,
    first: usize,
    /// Whole blocks, with −∞ for other ranks' tokens.
    logits: Vec<f32>,
    /// False if a step met logits so large that its result depends on the rest of the row.
    pub(crate) is_exact: bool,
}

impl Piece {
    /// `own` starts at token `start`, and holds no NaN.
    pub(crate) fn new(own: &[f32], start: usize) -> Self {
        let first = start / BLOCK * BLOCK;
        let mut logits =
            vec![f32::NEG_INFINITY; (start + own.len()).next_multiple_of(BLOCK) - first];
        logits[start - first..][..own.len()].copy_from_slice(own);
        Self { level: simd::level::current(), first, logits, is_exact: true }
    }

    pub(crate) fn logit(&self, id: u32) -> f32 {
        let place = (id as usize).checked_sub(self.first);
        place.and_then(|place| self.logits.get(place)).copied().unwrap_or(f32::NEG_INFINITY)
    }

    pub(crate) fn max(&self) -> f32 {
        simd::max(self.level, &self.logits)
    }

    pub(crate) fn mask(&mut self, masks: Masks<'_>) {
        let (allowed, bitmask, bias) = match masks {
            Masks::Edits { allowed, bitmask, bias } => (allowed, bitmask, bias),
            Masks::Forced(_) => unreachable!("a forced token needs no row"),
        };
        if let Some(ids) = allowed {
            let kept: Vec<(u32, f32)> = ids.iter().map(|&id| (id, self.logit(id))).collect();
            self.logits.fill(f32::NEG_INFINITY);
            self.edit(kept.into_iter(), |_, logit| logit);
        }
        if let Some(words) = bitmask {
            let words = words.get(self.first / 32..).unwrap_or_default().chunks(BLOCK / 32);
            let blocks = self.logits.as_chunks_mut().0.iter_mut().zip(words);
            blocks.for_each(|(block, words)| simd::apply_bitmask(self.level, block, words));
        }
        self.edit(bias.iter().copied(), formulas::add_bias);
    }

    /// Whether [`apply`](Self::apply) can run it, as it changes each logit by itself.
    pub(crate) fn is_local(step: Step) -> bool {
        matches!(step, Step::Penalties(_) | Step::Dry(_) | Step::Temperature(_))
    }

    pub(crate) fn apply(&mut self, step: Step, job: &Job<'_>) {
        self.is_exact &= self.max() < f32::INFINITY;
        match step {
            Step::Penalties(penalties) => {
                let counts = job.counts.iter().map(|count| (count.id, count.counted));
                self.edit(counts, |logit, counted| formulas::penalize(logit, counted, &penalties));
            }
            Step::Dry(dry) => {
                self.edit(job.repeats.iter().copied(), |logit, length| {
                    formulas::penalize_repeat(logit, length, &dry)
                });
            }
            Step::Temperature(temperature) => {
                let max = self.max();
                self.is_exact &= max == f32::NEG_INFINITY || (max / temperature).is_finite();
                simd::scale(self.level, &mut self.logits, Scale::new(temperature, 0.0));
            }
            _ => unreachable!("this step needs the whole row"),
        }
    }

    fn edit<E>(&mut self, edits: impl Iterator<Item = (u32, E)>, change: impl Fn(f32, E) -> f32) {
        for (id, edit) in edits {
            if let Some(logit) =
                (id as usize).checked_sub(self.first).and_then(|place| self.logits.get_mut(place))
            {
                *logit = change(*logit, edit);
            }
        }
    }

    /// Each block's sum of exp(logit − `max`), where no logit is above `max`.
    pub(crate) fn block_masses(&self, max: f32) -> impl Iterator<Item = f32> {
        let blocks = self.logits.as_chunks().0.iter();
        blocks
            .map(move |block| if max.is_finite() { exp::mass(self.level, block, max) } else { 0.0 })
    }

    /// The first `count` ranks, or all survivors, in any order.
    pub(crate) fn leaders(&self, count: usize) -> Vec<(u32, f32)> {
        if count == 0 || self.logits.is_empty() {
            return Vec::new();
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let Ok(mut row) = Row::scan(self.level, Source::F32(&self.logits), scratch) else {
                unreachable!("a piece holds no NaN");
            };
            row.leaders(count).map(|(place, logit)| (self.first as u32 + place, logit)).collect()
        })
    }

    /// How many logits are at least `least`, which is above −∞.
    pub(crate) fn count_from(&self, least: f32) -> usize {
        self.logits
            .as_chunks()
            .0
            .iter()
            .map(|block| simd::spread::reaching(self.level, block, least))
            .sum()
    }
}
