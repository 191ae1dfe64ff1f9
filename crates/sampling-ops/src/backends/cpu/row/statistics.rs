//! Sums over a row's survivors. Each block is summed in f32, and the blocks are added up in f64.

use super::super::blocks::rough::RoughTotal;
use super::Row;
use crate::simd;
use crate::simd::exp::{self, NEGLIGIBLE_GAP};

/// The most by which a logprob may be off, beyond its own rounding. No draw depends on a logprob,
/// so the mass behind one need not be exact.
const LOGPROB_ERROR: f64 = 1e-5;

/// The two sums from which a row's entropy follows.
pub(super) struct RowMoments {
    /// The sum of the weights.
    pub(super) mass: f64,
    /// The mean of z − max under the row's distribution.
    pub(super) mean_depth: f64,
}

impl Row<'_> {
    /// Returns the sum of the survivors' weights, exp(z − max).
    pub(crate) fn mass(&self) -> f64 {
        let level = self.level;
        let max = self.max();
        let mut mass = 0.0;
        self.for_each_block(max - NEGLIGIBLE_GAP, |block| {
            mass += f64::from(exp::mass(level, block, max))
        });
        mass
    }

    /// Returns the sum of the survivors' weights, to within a relative error of [`LOGPROB_ERROR`].
    ///
    /// A tenth of that error is spent on leaving out the lowest blocks, and the rest on summing low
    /// blocks roughly.
    pub(crate) fn quick_mass(&self) -> f64 {
        let Some(blocks) = &self.blocks else { return self.mass() };
        // Even a whole vocabulary of tokens this far down weighs only a tenth of the error.
        let gap = (10.0 * self.vocab_size as f32 / LOGPROB_ERROR as f32).ln();
        let mut total = RoughTotal::new(blocks, blocks.max());
        total.extend_to(blocks.max() - gap);
        if total.error() > 0.9 * LOGPROB_ERROR * total.estimate() {
            total.refine();
        }
        total.estimate()
    }

    /// Counts the tokens whose logit is at least `logit`. For −∞, that includes the removed tokens.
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

    /// Returns the row's mass and mean depth, from one pass.
    pub(super) fn moments(&self) -> RowMoments {
        let level = self.level;
        let max = self.max();
        let mut mass = 0.0;
        let mut moment = 0.0;
        self.for_each_block(max - NEGLIGIBLE_GAP, |block| {
            let (block_mass, block_moment) = exp::mass_and_moment(level, block, max);
            mass += f64::from(block_mass);
            moment += f64::from(block_moment);
        });
        RowMoments { mass, mean_depth: moment / mass }
    }

    /// Returns the entropy of the row's distribution, in nats.
    pub(crate) fn entropy(&self) -> f64 {
        let RowMoments { mass, mean_depth } = self.moments();
        (mass.ln() - mean_depth).max(0.0)
    }

    /// Counts the tokens that have not been removed.
    pub(crate) fn survivors(&self) -> usize {
        self.rank_of(f32::MIN)
    }

    /// Returns the population standard deviation of the survivors' logits, in which +∞ counts as
    /// the largest finite number.
    ///
    /// Each block is measured about its own mean. The blocks are then combined as sums of depths, z
    /// − max, and of their squares.
    pub(crate) fn deviation(&self) -> f64 {
        let mut centre = simd::saturate(self.max());
        let max = f64::from(centre);
        let mut count = 0.0;
        let mut sum = 0.0;
        let mut squares = 0.0;
        self.for_each_block(f32::MIN, |block| {
            let spread = simd::spread::of(self.level, block, &mut centre);
            let depth = spread.mean - max;
            count += spread.count;
            sum += spread.count * depth;
            squares += spread.squares + spread.count * depth * depth;
        });
        // The top token has depth 0 and a row has at most 2²⁴ tokens,
        // so the variance is at least 2⁻²⁴ of the squared
        // mean. The subtraction therefore cancels at most 24 of the 53 bits.
        (squares / count - (sum / count).powi(2)).max(0.0).sqrt()
    }
}
