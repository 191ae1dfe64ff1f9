//! One rank's part of a row on the host, padded out to the whole row's block borders.

use fearless_simd::Level;

use crate::BLOCK;
use crate::program::by_rank;
use crate::program::op::Op;
use crate::program::survey::{Answer, Question};
use crate::simd::{self, Scale, exp, search, select};

/// Ids are those of the whole row.
pub(super) struct Piece {
    level: Level,
    first: usize,
    /// Whole blocks, with −∞ for other ranks' tokens.
    logits: Vec<f32>,
    /// False if an op met logits so large that its result depends on the rest of the row.
    is_exact: bool,
    first_nan: Option<u32>,
}

impl Piece {
    /// `own` starts at token `start`. If it holds a NaN, nothing of it survives.
    pub(super) fn new(own: &[f32], start: usize, ops: &[Op<'_>]) -> Self {
        let first_nan =
            own.iter().position(|logit| logit.is_nan()).map(|place| (start + place) as u32);
        let (own, first) = (if first_nan.is_some() { &[] } else { own }, start / BLOCK * BLOCK);
        let mut logits =
            vec![f32::NEG_INFINITY; (start + own.len()).next_multiple_of(BLOCK) - first];
        logits[start - first..][..own.len()].copy_from_slice(own);
        let mut piece =
            Self { level: simd::level::current(), first, logits, is_exact: true, first_nan };
        ops.iter().for_each(|&op| piece.apply(op));
        piece
    }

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

    fn logit(&self, id: u32) -> f32 {
        self.logits
            .get((id as usize).wrapping_sub(self.first))
            .copied()
            .unwrap_or(f32::NEG_INFINITY)
    }

    fn max(&self) -> f32 {
        simd::max(self.level, &self.logits)
    }

    /// Whether [`apply`](Self::apply) can run it, as it changes each logit by itself.
    pub(super) fn is_local(op: Op<'_>) -> bool {
        matches!(op, Op::Mask(..) | Op::Edit(_) | Op::Divide(_))
    }

    fn apply(&mut self, op: Op<'_>) {
        match op {
            Op::Mask(Some(ids), bitmask) => {
                let kept: Vec<(u32, f32)> = ids.iter().map(|&id| (id, self.logit(id))).collect();
                self.logits.fill(f32::NEG_INFINITY);
                kept.into_iter()
                    .for_each(|(id, logit)| _ = self.logit_mut(id).map(|it| *it = logit));
                self.apply(Op::Mask(None, bitmask));
            }
            Op::Mask(None, bitmask) => {
                let words =
                    bitmask.and_then(|words| words.get(self.first / 32..)).unwrap_or_default();
                let blocks = self.logits.as_chunks_mut().0.iter_mut().zip(words.chunks(BLOCK / 32));
                blocks.for_each(|(block, words)| simd::apply_bitmask(self.level, block, words));
            }
            Op::Edit(edits) => edits.for_each(|id, amount| {
                self.logit_mut(id).into_iter().for_each(|it| *it = edits.change()(*it, amount));
            }),
            Op::Divide(temperature) => {
                let max = self.max();
                self.is_exact &= max == f32::NEG_INFINITY || (max / temperature).is_finite();
                simd::scale(self.level, &mut self.logits, Scale::new(temperature, 0.0));
            }
            _ => unreachable!("this op needs the whole row"),
        }
    }

    fn logit_mut(&mut self, id: u32) -> Option<&mut f32> {
        self.logits.get_mut((id as usize).wrapping_sub(self.first))
    }

    /// Each block's sum of weights, against the piece's own maximum.
    fn block_masses(&self) -> Vec<f32> {
        let max = self.max();
        let mass = |block| if max.is_finite() { exp::mass(self.level, block, max) } else { 0.0 };
        self.logits.as_chunks().0.iter().map(mass).collect()
    }

    /// The first `count` ranks, or all survivors.
    fn leaders(&self, count: usize) -> Vec<(u32, f32)> {
        let least = select::by_count(self.level, &self.logits, self.max(), count).key;
        let places = search::within(self.level, &self.logits, least.max(f32::MIN), f32::INFINITY);
        let mut leaders: Vec<_> =
            places.map(|at| ((self.first + at) as u32, self.logits[at])).collect();
        leaders.sort_by(by_rank);
        leaders.truncate(count);
        leaders
    }

    /// How many logits are at least `least`, which is above −∞.
    fn count_from(&self, least: f32) -> usize {
        let blocks = self.logits.as_chunks().0.iter();
        blocks.map(|block| simd::spread::reaching(self.level, block, least)).sum()
    }
}
