//! One rank's columns of a row, copied to the host so that the CPU can answer questions about them.

use fearless_simd::Level;

use crate::BLOCK;
use crate::program::by_rank;
use crate::program::op::Op;
use crate::program::survey::{Answer, Question};
use crate::simd::{self, Scale, exp, search, select};

/// One rank's columns of a row, after the ops that change each logit by itself.
///
/// The columns are padded out to the borders of the whole row's blocks, so that a block here has
/// the same tokens as it has in an unsharded draw. Every token id is that of the whole row.
pub(super) struct Piece {
    level: Level,
    /// The id of the token at `logits[0]`. It is a multiple of `BLOCK`.
    first: usize,
    /// The logits of whole blocks, with −∞ for the tokens that other ranks hold.
    logits: Vec<f32>,
    /// False if a division overflowed. An unsharded row is then shifted by its maximum before it is
    /// divided, which one rank cannot do alone.
    is_exact: bool,
    /// The first of this rank's tokens whose logit was NaN.
    first_nan: Option<u32>,
}

impl Piece {
    /// Copies `own`, whose first token has the id `start`, and applies `ops`. If `own` holds a NaN,
    /// the piece has no survivors.
    pub(super) fn new(own: &[f32], start: usize, ops: &[Op<'_>]) -> Self {
        let first_nan =
            own.iter().position(|logit| logit.is_nan()).map(|place| (start + place) as u32);
        let own = if first_nan.is_some() { &[] } else { own };
        let first = start / BLOCK * BLOCK;
        let end = (start + own.len()).next_multiple_of(BLOCK);
        let mut logits = vec![f32::NEG_INFINITY; end - first];
        logits[start - first..][..own.len()].copy_from_slice(own);
        let mut piece =
            Self { level: simd::level::current(), first, logits, is_exact: true, first_nan };
        for &op in ops {
            piece.apply(op);
        }
        piece
    }

    /// Answers a question about the piece. A maximum of +∞ makes the ranks gather the row.
    pub(super) fn answer(&self, question: &Question) -> Answer {
        Answer {
            first_nan: self.first_nan,
            max: if self.is_exact { self.max() } else { f32::INFINITY },
            masses: if question.wants_masses { self.block_masses() } else { Vec::new() },
            leaders: if question.leaders > 0 { self.leaders(question.leaders) } else { Vec::new() },
            named: question.named.iter().map(|&id| self.logit(id)).collect(),
            count: question.least.map_or(0, |least| self.count_from(least) as u32),
        }
    }

    /// Returns the index of a token in `logits`. For a token before the piece the subtraction
    /// wraps, so the index is out of bounds, just as it is for a token after the piece.
    fn place_of(&self, id: u32) -> usize {
        (id as usize).wrapping_sub(self.first)
    }

    /// Returns a token's logit, or −∞ if another rank holds the token.
    fn logit(&self, id: u32) -> f32 {
        self.logits.get(self.place_of(id)).copied().unwrap_or(f32::NEG_INFINITY)
    }

    fn max(&self) -> f32 {
        simd::max(self.level, &self.logits)
    }

    /// Whether `op` changes each logit by itself, so that a rank can apply it without the rest of
    /// the row.
    pub(super) fn is_local(op: Op<'_>) -> bool {
        matches!(op, Op::Mask(..) | Op::Edit(_) | Op::Divide(_))
    }

    /// Applies an op, which must be [local](Self::is_local).
    fn apply(&mut self, op: Op<'_>) {
        match op {
            Op::Mask(ids, bitmask) => {
                if let Some(ids) = ids {
                    self.keep_only(ids);
                }
                if let Some(bitmask) = bitmask {
                    self.apply_bitmask(bitmask);
                }
            }
            Op::Edit(edits) => edits.for_each(|id, amount| {
                if let Some(logit) = self.logit_mut(id) {
                    *logit = edits.change()(*logit, amount);
                }
            }),
            Op::Divide(temperature) => {
                let max = self.max();
                self.is_exact &= max == f32::NEG_INFINITY || (max / temperature).is_finite();
                simd::scale(self.level, &mut self.logits, Scale::new(temperature, 0.0));
            }
            _ => unreachable!("this op needs the whole row"),
        }
    }

    /// Removes every token that is not among `ids`.
    fn keep_only(&mut self, ids: &[u32]) {
        let kept: Vec<(u32, f32)> = ids.iter().map(|&id| (id, self.logit(id))).collect();
        self.logits.fill(f32::NEG_INFINITY);
        for (id, logit) in kept {
            if let Some(slot) = self.logit_mut(id) {
                *slot = logit;
            }
        }
    }

    /// Removes every token whose bit is clear in `bitmask`, which covers the whole row.
    fn apply_bitmask(&mut self, bitmask: &[u32]) {
        const TOKENS_PER_WORD: usize = u32::BITS as usize;
        let own_words = bitmask.get(self.first / TOKENS_PER_WORD..).unwrap_or_default();
        let (blocks, _) = self.logits.as_chunks_mut();
        for (block, words) in blocks.iter_mut().zip(own_words.chunks(BLOCK / TOKENS_PER_WORD)) {
            simd::apply_bitmask(self.level, block, words);
        }
    }

    /// Returns a token's logit, or `None` if the token is outside the piece's blocks.
    fn logit_mut(&mut self, id: u32) -> Option<&mut f32> {
        let place = self.place_of(id);
        self.logits.get_mut(place)
    }

    /// Returns each block's sum of weights, against the piece's own maximum.
    fn block_masses(&self) -> Vec<f32> {
        let max = self.max();
        let mass = |block| if max.is_finite() { exp::mass(self.level, block, max) } else { 0.0 };
        self.logits.as_chunks().0.iter().map(mass).collect()
    }

    /// Returns the piece's best `count` tokens in order, or all its survivors if they are fewer.
    fn leaders(&self, count: usize) -> Vec<(u32, f32)> {
        let least = select::by_count(self.level, &self.logits, self.max(), count).key;
        // Raising the bound to `f32::MIN` keeps removed tokens out. Ties at the bound can give more
        // than `count` tokens, so the sorted list is truncated.
        let places = search::within(self.level, &self.logits, least.max(f32::MIN), f32::INFINITY);
        let mut leaders: Vec<_> =
            places.map(|at| ((self.first + at) as u32, self.logits[at])).collect();
        leaders.sort_by(by_rank);
        leaders.truncate(count);
        leaders
    }

    /// Counts the logits that are at least `least`, which must be above −∞.
    fn count_from(&self, least: f32) -> usize {
        let blocks = self.logits.as_chunks().0.iter();
        blocks.map(|block| simd::spread::reaching(self.level, block, least)).sum()
    }
}
