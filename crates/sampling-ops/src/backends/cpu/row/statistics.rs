//! Sums over a row's survivors, taken a block at a time in f32 and added up in f64.

use super::super::blocks::rough::RoughTotal;
use super::Row;
use crate::simd;
use crate::simd::exp::{self, NEGLIGIBLE_DEPTH};

/// How far a logprob can be off, beyond its own rounding. No draw depends on it.
const LOGPROB_ERROR: f64 = 1e-5;

impl Row<'_> {
    /// The sum of the weights.
    pub(crate) fn mass(&self) -> f64 {
        let (level, max) = (self.level, self.max());
        let mut mass = 0.0;
        self.for_each_block(max - NEGLIGIBLE_DEPTH, |block| {
            mass += f64::from(exp::mass(level, block, max))
        });
        mass
    }

    /// The mass, to within [`LOGPROB_ERROR`].
    pub(crate) fn quick_mass(&self) -> f64 {
        let Some(blocks) = &self.blocks else { return self.mass() };
        // All that lies deeper weighs less than a tenth of the error.
        let depth = (10.0 * self.vocab_size as f32 / LOGPROB_ERROR as f32).ln();
        let mut total = RoughTotal::new(blocks, blocks.max());
        total.extend_to(blocks.max() - depth);
        if total.error() > 0.9 * LOGPROB_ERROR * total.estimate() {
            total.refine();
        }
        total.estimate()
    }

    /// How many tokens, removed ones included, have at least this logit.
    pub(crate) fn rank_of(&self, logit: f32) -> usize {
        if logit == f32::NEG_INFINITY {
            return self.vocab_size;
        }
        let mut count = 0;
        self.for_each_block(logit, |block| {
            count += simd::spread::reaching(self.level, block, logit)
        });
        count
    }

    /// The mass, and the mean depth under the row's distribution.
    pub(super) fn moments(&self) -> (f64, f64) {
        let (level, max) = (self.level, self.max());
        let (mut mass, mut moment) = (0.0, 0.0);
        self.for_each_block(max - NEGLIGIBLE_DEPTH, |block| {
            let sums = exp::mass_and_moment(level, block, max);
            (mass, moment) = (mass + f64::from(sums.0), moment + f64::from(sums.1));
        });
        (mass, moment / mass)
    }

    /// In nats.
    pub(crate) fn entropy(&self) -> f64 {
        let (mass, mean_depth) = self.moments();
        (mass.ln() - mean_depth).max(0.0)
    }

    pub(crate) fn survivors(&self) -> usize {
        self.rank_of(f32::MIN)
    }

    /// The population standard deviation of the logits.
    pub(crate) fn deviation(&self) -> f64 {
        let mut centre = self.max();
        let max = f64::from(centre);
        let (mut count, mut sum, mut squares) = (0.0, 0.0, 0.0);
        self.for_each_block(f32::MIN, |block| {
            let spread = simd::spread::of(self.level, block, &mut centre);
            let depth = spread.mean - max;
            count += spread.count;
            sum += spread.count * depth;
            squares += spread.squares + spread.count * depth * depth;
        });
        // With the maximum among the logits, this cancels at most 24 of the 53 bits.
        (squares / count - (sum / count).powi(2)).max(0.0).sqrt()
    }
}
