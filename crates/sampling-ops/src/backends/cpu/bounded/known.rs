//! A row of a head's logits for one job, whose true logits are computed on request.
//!
//! A token that the job's masks leave is either *known*, with its true logit, or *pending*, with only an upper bound.
//! Every logit and bound here has had the plan's changes. To *refine* a pending token is to take it one step on: a
//! loose bound becomes tight, and a token whose bound is no longer loose becomes known. A head of float weights has 4 further
//! bits of each weight for tight bounds, and any other computes the logit. Most such tokens turn out not to matter, and so are never ranked.

use fearless_simd::Level;

use crate::head::{Bounds, Budget, RowBuffer, Tightness};
use crate::program::by_rank;
use crate::program::op::Op;
use crate::simd::search::append_ids;
use crate::simd::{self, Block, exp, search, select};
use crate::{BLOCK, Head};

/// How many tokens with the highest bounds are computed first. The first rank is nearly always among them, and its
/// logit then rules out most of the row.
const FIRST_GUESSES: usize = 64;
/// A logit this large could overflow when it is edited or divided. The kernel has rules for that, which bounds do not follow.
const HUGE: f32 = 1e30;

/// The error for a row that is better computed whole. Its job needs more true logits than the budget allows, or hangs
/// on a near-tie or on a huge logit.
pub(super) struct TooMany;

/// One row, as far as it has been computed.
pub(super) struct Known<'a> {
    head: &'a Head,
    /// The hidden state whose logits these are.
    state: &'a [f32],
    pub(super) level: Level,
    /// The bounds of the model's own logits, which the call's other jobs on this row share.
    raw: &'a mut Bounds,
    changes: &'a [Op<'a>],
    /// The bound of each pending token, and −∞ for every other. It is padded to whole blocks.
    pending: RowBuffer,
    /// The maximum of each block of `pending`.
    maxima: Vec<f32>,
    /// The known tokens with their logits, from the first rank down.
    ranked: Vec<(u32, f32)>,
    /// The tokens that this job has given tight bounds. Some have become known since.
    tightened: Vec<u32>,
    /// What the call may spend on refining.
    budget: &'a Budget,
}

impl<'a> Known<'a> {
    /// Makes the row of `state` after `changes`, with every token that they leave pending.
    pub(super) fn new(
        head: &'a Head,
        state: &'a [f32],
        raw: &'a mut Bounds,
        changes: &'a [Op<'a>],
        budget: &'a Budget,
    ) -> Self {
        let level = simd::level::current();
        let mut pending = RowBuffer::reused(raw.upper.len());
        pending.copy_from_slice(&raw.upper);
        for &change in changes {
            apply_to_row(level, change, &mut pending);
        }
        let maxima = pending.chunks(BLOCK).map(|block| simd::max(level, block)).collect();
        Self {
            head,
            state,
            level,
            raw,
            changes,
            pending,
            maxima,
            ranked: Vec::new(),
            tightened: Vec::new(),
            budget,
        }
    }

    /// The known tokens with their logits, from the first rank down.
    pub(super) fn ranked(&self) -> &[(u32, f32)] {
        &self.ranked
    }

    /// The highest known logit. The first rank must have been [settled](Self::settle_ranks).
    pub(super) fn top(&self) -> f32 {
        self.ranked[0].1
    }

    /// The highest bound of a pending token in each block, or −∞ for a block with none.
    pub(super) fn maxima(&self) -> &[f32] {
        &self.maxima
    }

    /// The highest bound of a pending token, or −∞ if there is none.
    pub(super) fn highest_pending(&self) -> f32 {
        simd::max(self.level, &self.maxima)
    }

    /// The bounds of the pending tokens of a block, with −∞ for its other tokens.
    pub(super) fn pending_in(&self, block: usize) -> &Block {
        &self.pending.as_chunks().0[block]
    }

    /// How many of the known tokens are *settled*: no pending token could rank before them.
    pub(super) fn settled_count(&self) -> usize {
        let highest_pending = self.highest_pending();
        self.ranked.partition_point(|&(_, logit)| logit > highest_pending)
    }

    /// Fails if dividing the row by `temperature` could overflow.
    pub(super) fn check_divisible(&self, temperature: f32) -> Result<(), TooMany> {
        if self.top().abs() / temperature < HUGE { Ok(()) } else { Err(TooMany) }
    }

    /// Sets `weights` to the weight that each of `logits` has at this `temperature`, where the first rank's is 1. A logit
    /// below `floor` weighs 0. `scratch` is only for its use.
    pub(super) fn weigh(
        &self,
        logits: &[f32],
        floor: f32,
        temperature: f32,
        scratch: &mut Vec<f32>,
        weights: &mut Vec<f32>,
    ) {
        scratch.resize(logits.len(), 0.0);
        self.write_depths(logits, floor, temperature, scratch);
        exp::weights(self.level, scratch, 0.0, weights);
    }

    /// The most that the pending tokens of a block could [weigh](Self::weigh) together, counting those from `floor` up.
    pub(super) fn pending_mass(&self, block: usize, floor: f32, temperature: f32) -> f64 {
        let mut depths = [0.0; BLOCK];
        self.write_depths(self.pending_in(block), floor, temperature, &mut depths);
        exp::mass(self.level, &depths, 0.0).into()
    }

    /// Writes the logarithm of each logit's [weight](Self::weigh) to `depths`.
    fn write_depths(&self, logits: &[f32], floor: f32, temperature: f32, depths: &mut [f32]) {
        let (top, inverse) = (self.top(), temperature.recip());
        // The loop is vectorised only if the closure has its own copies of these numbers.
        simd::combine(self.level, logits, depths, move |logit, _| {
            if logit >= floor { (logit - top) * inverse } else { f32::NEG_INFINITY }
        });
    }

    /// The [weight](Self::weigh) of each known token, in the order of their ranks.
    pub(super) fn known_weights(&self, temperature: f32) -> Vec<f32> {
        let logits: Vec<f32> = self.ranked.iter().map(|&(_, logit)| logit).collect();
        let mut weights = Vec::new();
        self.weigh(&logits, f32::NEG_INFINITY, temperature, &mut Vec::new(), &mut weights);
        weights
    }

    /// The most that each token could [weigh](Self::weigh) if it is pending and reaches `floor`, and 0 for every other.
    pub(super) fn pending_weights(&self, floor: f32, temperature: f32) -> RowBuffer {
        let mut weights = RowBuffer::reused(self.pending.len());
        self.weigh(
            &self.pending,
            floor,
            temperature,
            &mut RowBuffer::reused(self.pending.len()),
            &mut weights,
        );
        weights
    }

    /// The model's own logits for the kernel to run on, with −∞ for each that has not been computed.
    pub(super) fn computed_logits(&self) -> RowBuffer {
        let mut logits = RowBuffer::reused(self.raw.tightness.len());
        logits.fill(f32::NEG_INFINITY);
        for &(id, _) in &self.ranked {
            logits[id as usize] = self.raw.upper[id as usize];
        }
        logits
    }

    /// Makes at least `count` tokens known, or all if there are fewer. It takes those that are likeliest to lead, but
    /// does not prove that they do.
    pub(super) fn guess_ranks(&mut self, count: usize) -> Result<(), TooMany> {
        // A tight bound is near its logit, so it says much more about a token's rank than a loose one does.
        let mut tight = std::mem::take(&mut self.tightened);
        let floor = self.ranked.get(count - 1).map_or(f32::NEG_INFINITY, |&(_, logit)| logit);
        tight.retain(|&id| self.pending[id as usize] > floor);
        self.make_known(self.highest_among(tight, count))?;

        let missing = count.saturating_sub(self.ranked.len());
        if missing > 0 {
            // If that many blocks have a maximum that reaches some value, so do that many tokens.
            let floor =
                select::by_count(self.level, &self.maxima, self.highest_pending(), missing).key;
            self.make_known(self.highest_among(self.pending_from(floor), missing))?;
        }
        Ok(())
    }

    /// Makes the first `count` ranks known and settled, or all the tokens if there are fewer.
    pub(super) fn settle_ranks(&mut self, count: usize) -> Result<(), TooMany> {
        self.guess_ranks(count.max(FIRST_GUESSES))?;
        match self.ranked.get(count - 1) {
            Some(&(_, logit)) => self.settle_from(logit),
            None => Ok(()),
        }
    }

    /// Refines tokens until no pending one could reach `floor`.
    pub(super) fn settle_from(&mut self, floor: f32) -> Result<(), TooMany> {
        loop {
            let ids = self.pending_from(floor);
            if ids.is_empty() {
                return Ok(());
            }
            self.refine(ids)?;
        }
    }

    /// Refines the heaviest pending tokens from `floor` up, so that those which it leaves weigh at most `most_left`. It
    /// fails if there are none to refine.
    pub(super) fn refine_mass(
        &mut self,
        floor: f32,
        temperature: f32,
        most_left: f64,
    ) -> Result<(), TooMany> {
        let weights = self.pending_weights(floor, temperature);
        let excess = simd::sum(self.level, &weights) - most_left;
        if excess <= 0.0 {
            return Err(TooMany);
        }
        let lightest =
            select::by_weight(self.level, &self.pending, &weights, self.highest_pending(), excess)
                .key;
        self.refine(self.pending_from(lightest.max(floor)))
    }

    /// Takes each of these pending tokens one step on. The ids must ascend.
    pub(super) fn refine(&mut self, mut ids: Vec<u32>) -> Result<(), TooMany> {
        let loose: Vec<u32> = ids
            .extract_if(.., |&mut id| self.raw.tightness[id as usize] == Tightness::Loose)
            .collect();
        if !loose.is_empty() {
            if self.head.can_tighten() {
                self.pay(loose.len(), self.budget.prices.tighter_bound)?;
                self.head.tighten(self.raw, &loose);
            } else {
                self.pay(loose.len(), self.budget.prices.logit)?;
                self.head.make_exact(self.state, self.raw, &loose);
            }
            for (&id, bound) in loose.iter().zip(self.changed(&loose)) {
                self.pending[id as usize] = checked(bound)?;
            }
            self.update_maxima(&loose);
            self.tightened.extend(loose);
        }
        self.make_known(ids)
    }

    /// Makes these pending tokens known. The ids must ascend.
    fn make_known(&mut self, ids: Vec<u32>) -> Result<(), TooMany> {
        if ids.is_empty() {
            return Ok(());
        }
        let mut new = ids.clone();
        new.retain(|&id| self.raw.tightness[id as usize] != Tightness::Exact);
        self.pay(new.len(), self.budget.prices.logit)?;
        self.head.make_exact(self.state, self.raw, &new);

        for (&id, logit) in ids.iter().zip(self.changed(&ids)) {
            self.pending[id as usize] = f32::NEG_INFINITY;
            self.ranked.push((id, checked(logit)?));
        }
        self.update_maxima(&ids);
        // This sort takes the tokens that were known before as one run.
        self.ranked.sort_by(by_rank);
        Ok(())
    }

    fn pay(&self, count: usize, price: f32) -> Result<(), TooMany> {
        if self.budget.try_spend(count as f32 * price) { Ok(()) } else { Err(TooMany) }
    }

    /// The pending tokens whose bounds reach `floor`, by ascending id.
    fn pending_from(&self, floor: f32) -> Vec<u32> {
        let floor = floor.max(f32::MIN);
        let mut ids = Vec::new();
        for block in search::within(self.level, &self.maxima, floor, f32::INFINITY) {
            append_ids(
                block,
                search::reaching(self.level, self.pending_in(block), floor),
                &mut ids,
            );
        }
        ids
    }

    /// The `count` of these pending tokens that have the highest bounds, by ascending id.
    fn highest_among(&self, mut ids: Vec<u32>, count: usize) -> Vec<u32> {
        if count < ids.len() {
            ids.select_nth_unstable_by(count, |&a, &b| {
                self.pending[b as usize].total_cmp(&self.pending[a as usize])
            });
            ids.truncate(count);
        }
        ids.sort_unstable();
        ids
    }

    /// The bounds of `ids` after the plan's changes. The ids must ascend, and no mask may have removed them.
    fn changed(&self, ids: &[u32]) -> Vec<f32> {
        let mut values: Vec<f32> = ids.iter().map(|&id| self.raw.upper[id as usize]).collect();
        for &change in self.changes {
            match change {
                Op::Divide(temperature) => simd::map(self.level, &mut values, move |value| {
                    simd::saturate(value / temperature)
                }),
                Op::Edit(edits) => {
                    let edited = edits.change();
                    // The edits ascend too, so one walk through the ids finds them all.
                    let mut at = 0;
                    edits.for_each(|id, amount| {
                        at += ids[at..].iter().take_while(|&&other| other < id).count();
                        if ids.get(at) == Some(&id) {
                            values[at] = edited(values[at], amount);
                        }
                    });
                }
                _ => {}
            }
        }
        values
    }

    /// Finds the maxima of the blocks of `ids` again. The ids must ascend.
    fn update_maxima(&mut self, ids: &[u32]) {
        for run in ids.chunk_by(|a, b| *a as usize / BLOCK == *b as usize / BLOCK) {
            let block = run[0] as usize / BLOCK;
            self.maxima[block] = simd::max(self.level, self.pending_in(block));
        }
    }
}

/// Returns a logit or a bound, unless it is huge or NaN.
fn checked(value: f32) -> Result<f32, TooMany> {
    if value.abs() < HUGE { Ok(value) } else { Err(TooMany) }
}

/// Applies one of a plan's changes to a whole row of bounds.
fn apply_to_row(level: Level, change: Op<'_>, bounds: &mut [f32]) {
    match change {
        // A bound that overflowed to −∞ would pass for a removed token.
        Op::Divide(temperature) => simd::map(level, bounds, move |bound| {
            if bound == f32::NEG_INFINITY { bound } else { simd::saturate(bound / temperature) }
        }),
        Op::Edit(edits) => {
            let edited = edits.change();
            edits.for_each(|id, amount| bounds[id as usize] = edited(bounds[id as usize], amount));
        }
        Op::Mask(allowed, bitmask) => {
            if let Some(ids) = allowed {
                let kept: Vec<f32> = ids.iter().map(|&id| bounds[id as usize]).collect();
                bounds.fill(f32::NEG_INFINITY);
                for (&id, bound) in ids.iter().zip(kept) {
                    bounds[id as usize] = bound;
                }
            }
            let words = bitmask.into_iter().flat_map(|bitmask| bitmask.chunks(BLOCK / 32));
            for (block, words) in bounds.as_chunks_mut().0.iter_mut().zip(words) {
                simd::apply_bitmask(level, block, words);
            }
        }
        _ => unreachable!("no other op is a change"),
    }
}
