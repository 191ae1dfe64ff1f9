//! Deciding which true logits a program demands, given bounds on them all.
//!
//! The program is followed on a [`Known`] row, whose bounds take its masks, edits and divisions.
//! What must be computed depends on the op that comes after those:
//!
//! - A cut demands every token that could survive it, so that the rest of the program sees only true
//!   logits.
//! - A draw demands logits until every row within the bounds has the same winner.
//! - A logprob demands the row's mass, and so every token but the lightest.
//!
//! A *doubt* is the share of a row's mass that may lie in tokens that have not been computed.

use super::known::{BoundsChange, Known, MassBounds, TooMany};
use crate::BLOCK;
use crate::head::Bounds;
use crate::noise::DrawKey;
use crate::plain::LEADING_RANKS;
use crate::program::op::{Cut, Op, Precision, Threshold};
use crate::program::{Goal, Job, Listing};
use crate::simd::{self, search, select};

/// The doubt that a logprob allows. It is about what summing the row's mass in f32 loses.
const LOGPROB_DOUBT: f64 = 1e-5;
/// The doubt that a cut or a selector allows. It is smaller than a logprob's, because a token can
/// depend on it.
const CUT_DOUBT: f64 = 1e-6;
/// The doubts at which a draw checks whether its winner is sure, from the cheapest to reach.
const DRAW_DOUBTS: [f64; 3] = [3e-2, 2e-3, 1e-4];
/// A winner is sure only if it leads by this factor, which is more than rounding could make up.
const SURE_LEAD: f64 = 1.0 + 1e-4;
/// The search for the lightest tokens counts any token as at most this far below the top. A token
/// that is so far down weighs next to nothing.
const FARTHEST_BELOW_TOP: f32 = 100.0;
/// The least weight that a search for the end of a nucleus aims at, so that even a share of 0 keeps
/// the first rank.
const LEAST_TARGET: f64 = 1e-30;

/// Whether [`Known::prepare`] can follow the job's program.
pub(super) fn is_prunable(job: &Job<'_>, goal: Goal) -> bool {
    // A job that wants more than its token runs twice, and a stage of the caller's must not.
    let mut can_follow = job.custom.is_empty() || !job.wants.is_any();
    // While every survivor has its true logit, the kernel can run any op at all.
    let mut are_survivors_known = false;
    job.lower(goal, &mut |op| {
        if let Op::Restart = op {
            are_survivors_known = false;
        } else if makes_survivors_known(op) {
            are_survivors_known = true;
        } else if !are_survivors_known && !can_follow_on_bounds(op) {
            can_follow = false;
        }
    });
    can_follow
}

/// Whether the bounds show which tokens could survive `op`, so that all of those can be computed.
fn makes_survivors_known(op: Op<'_>) -> bool {
    match op {
        Op::Keep(Cut::Threshold(threshold), _) => !threshold.needs_mean_depth(),
        Op::Force(_) | Op::Keep(Cut::Count | Cut::Mass(_) | Cut::Entropy(_), _) => true,
        _ => false,
    }
}

/// Whether `op` can be followed on a row in which some survivors are only bounded.
fn can_follow_on_bounds(op: Op<'_>) -> bool {
    matches!(
        op,
        // A row that has bounds is finite, so a repair changes nothing in it.
        Op::Repair
            | Op::Mask(..)
            | Op::Edit(_)
            | Op::Divide(_)
            | Op::ResolveInfinities { .. }
            | Op::Normalize
            | Op::Measure(_)
            | Op::Draw(_)
            | Op::TakeFirst
            | Op::Take(_)
            | Op::Report(_)
            | Op::List(_)
    )
}

/// The range of logits in which a nucleus could end.
struct NucleusEnd {
    /// The last logit of the smallest nucleus that the bounds allow.
    highest: f32,
    /// The last logit of the largest nucleus that the bounds allow. It is −∞ if the lower bounds
    /// together weigh too little to tell.
    lowest: f32,
}

impl Known<'_> {
    /// Computes every logit that the job's program demands. The job must be
    /// [prunable](is_prunable).
    ///
    /// `token` is the job's token if an earlier run has drawn it. Without it, nothing is computed
    /// for the figures that depend on the token.
    pub(super) fn prepare(
        &mut self,
        job: &Job<'_>,
        goal: Goal,
        token: Option<u32>,
    ) -> Result<(), TooMany> {
        let mut ops = Vec::new();
        job.lower(goal, &mut |op| ops.push(op));
        // A program begins with a restart, so the first piece is empty.
        for ops in ops.split(|op| matches!(op, Op::Restart)).skip(1) {
            self.follow(ops, token)?;
        }
        Ok(())
    }

    /// Computes what the ops from one restart to the next demand.
    fn follow(&mut self, ops: &[Op<'_>], token: Option<u32>) -> Result<(), TooMany> {
        let changes = &mut Vec::new();
        self.refresh(changes)?;
        for (at, &op) in ops.iter().enumerate() {
            if let Op::Mask(..) | Op::Edit(_) | Op::Divide(_) = op {
                self.know_reversed(op, changes)?;
                self.apply(BoundsChange::Op(op))?;
                changes.push(BoundsChange::Op(op));
                continue;
            }
            // No logit matters once a token has been forced, or once none survives.
            if matches!(op, Op::Force(_)) || self.highest_upper() == f32::NEG_INFINITY {
                break;
            }
            match op {
                Op::Normalize => {
                    let MassBounds { top, least, .. } = self.weigh();
                    changes.push(BoundsChange::Subtract(top + least.ln() as f32));
                    self.refresh(changes)?;
                }
                Op::Keep(cut, min_keep) => {
                    let key = if let [Op::Draw(key)] = ops[at + 1..] { Some(key) } else { None };
                    return self.know_survivors(cut, min_keep, key, changes);
                }
                Op::Measure(Precision::Quick) => self.know_mass(LOGPROB_DOUBT, changes)?,
                Op::Measure(Precision::Exact) => self.know_mass(CUT_DOUBT, changes)?,
                Op::Draw(key) if token.is_none() => self.know_winner(key, changes)?,
                Op::TakeFirst => self.know_from(self.rank_floor(1), changes)?,
                Op::Report(_) => self.compute(Vec::from_iter(token), changes)?,
                Op::List(listing) => self.know_listing(listing, token, changes)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Computes the tokens of an edit with a negative factor, which would swap their two bounds.
    /// Any other op needs nothing.
    fn know_reversed(&mut self, op: Op<'_>, changes: &[BoundsChange<'_>]) -> Result<(), TooMany> {
        let Op::Edit(edits) = op else { return Ok(()) };
        let [_, factor] = edits.factors();
        if factor < 0.0 {
            let mut ids = Vec::new();
            edits.for_each(|id, _| ids.push(id));
            self.compute(ids, changes)?;
        }
        Ok(())
    }

    /// Computes a listing's named tokens and first ranks, and the job's token. That token's rank
    /// counts the tokens that reach its logit, so every token that could do so is computed too.
    fn know_listing(
        &mut self,
        listing: Listing<'_>,
        token: Option<u32>,
        changes: &[BoundsChange<'_>],
    ) -> Result<(), TooMany> {
        self.compute(listing.named.iter().copied().chain(token).collect(), changes)?;
        let own_logit = token.map(|id| self.now.lower[id as usize]);
        let own_floor = own_logit.filter(|logit| logit.is_finite()).unwrap_or(f32::MAX);
        let top_floor = self.rank_floor(listing.top.max(1));
        self.know_from(top_floor.min(own_floor), changes)
    }

    /// Computes every token that could survive a cut. `key` is the noise of the draw, if the draw is
    /// the only op that follows the cut.
    fn know_survivors(
        &mut self,
        cut: Cut,
        min_keep: usize,
        key: Option<DrawKey>,
        changes: &[BoundsChange<'_>],
    ) -> Result<(), TooMany> {
        let ranks = if let Cut::Entropy(_) = cut { min_keep.max(LEADING_RANKS) } else { min_keep };
        self.know_from(self.rank_floor(ranks), changes)?;
        match cut {
            Cut::Threshold(threshold) => self.know_from_threshold(threshold, changes),
            Cut::Mass(share) => {
                // A `min_keep` above 1 could keep tokens past the nucleus, and one of them could win.
                let key = if min_keep == 1 { key } else { None };
                self.know_nucleus(share, key, changes)
            }
            // A cut by count or by entropy looks at no token past those ranks.
            _ => Ok(()),
        }
    }

    /// Computes every token that could reach a threshold. The first rank must be known already.
    fn know_from_threshold(
        &mut self,
        threshold: Threshold,
        changes: &[BoundsChange<'_>],
    ) -> Result<(), TooMany> {
        // A prunable job's threshold does not need the mean depth, so 0 stands in for that.
        let depth_at = |mass: f64| threshold.depth(mass, 0.0);
        let depth = if threshold.needs_mass() {
            self.know_mass(CUT_DOUBT, changes)?;
            let MassBounds { least, most, .. } = self.weigh();
            depth_at(least).min(depth_at(most))
        } else {
            depth_at(1.0)
        };
        let top = self.highest_lower();
        self.know_from(top + (depth as f32 - rounding_margin(top)), changes)
    }

    /// Computes every token that could be in the nucleus with `share` of the mass.
    ///
    /// Where the nucleus ends depends on the row's mass, which takes many logits to find. If only a
    /// draw with the noise `key` follows, the exact end rarely changes the winner. So the mass is
    /// then narrowed in stages, and the work stops as soon as the winner is sure.
    fn know_nucleus(
        &mut self,
        share: f32,
        key: Option<DrawKey>,
        changes: &[BoundsChange<'_>],
    ) -> Result<(), TooMany> {
        if let Some(key) = key {
            // The doubt must be well below the share that the cut removes, or the nucleus could
            // reach to the end of the row.
            let most_doubt = f64::from(1.0 - share) / 4.0;
            for doubt in DRAW_DOUBTS {
                self.know_mass(doubt.min(most_doubt).max(CUT_DOUBT), changes)?;
                if self.is_sure_in_nucleus(share, key, changes)? {
                    return Ok(());
                }
            }
        }
        self.know_mass(CUT_DOUBT, changes)?;
        let end = self.nucleus_end(share);
        self.know_from(end.lowest, changes)
    }

    /// Finds where the nucleus with `share` of the mass could end. This also weighs the row.
    fn nucleus_end(&mut self, share: f32) -> NucleusEnd {
        let MassBounds { top, least, most } = self.weigh();
        let least_target = f64::from(share) * (least / SURE_LEAD);
        let most_target = f64::from(share) * (most * SURE_LEAD);

        // The tokens that are lighter than `spare` together weigh too little for the nucleus to
        // reach them, so they are left out of the search.
        let spare = (least - most_target) / (2 * self.columns) as f64;
        let floor = if spare > 0.0 { top + spare.ln() as f32 } else { f32::MIN };
        let ids = search::within(self.level, &self.now.lower, floor.max(f32::MIN), f32::INFINITY);
        let (logits, weights): (Vec<f32>, Vec<f32>) =
            ids.map(|id| (self.now.lower[id], self.weights.lower[id])).unzip();

        let end_at = |target: f64| {
            select::by_weight(self.level, &logits, &weights, top, target.max(LEAST_TARGET)).key
        };
        NucleusEnd { highest: end_at(least_target), lowest: end_at(most_target) }
    }

    /// Whether the draw has the same winner wherever the nucleus ends. To find out, it computes the
    /// tokens that could be in the nucleus.
    fn is_sure_in_nucleus(
        &mut self,
        share: f32,
        key: DrawKey,
        changes: &[BoundsChange<'_>],
    ) -> Result<bool, TooMany> {
        let rough_end = self.nucleus_end(share);
        if rough_end.lowest == f32::NEG_INFINITY {
            return Ok(false);
        }
        self.know_from(rough_end.lowest, changes)?;
        let NucleusEnd { highest, lowest } = self.nucleus_end(share);

        // If several tokens tie at the end, the cut may leave some of them out.
        let is_tied =
            search::within(self.level, &self.now.lower, highest, highest).nth(1).is_some();
        let sure = if is_tied { highest.next_up() } else { highest };
        // A token weighs at least 0 unless it is sure to be in the nucleus, and at most 0 if it is
        // sure to be outside.
        simd::combine(self.level, &self.now.lower, &mut self.weights.lower, |logit, weight| {
            if logit >= sure { weight } else { 0.0 }
        });
        simd::combine(self.level, &self.now.upper, &mut self.weights.upper, |logit, weight| {
            if logit >= lowest { weight } else { 0.0 }
        });
        Ok(self.doubtful_blocks(key).is_empty())
    }

    /// Computes enough logits to fix the winner of a draw from the whole row. The heaviest tokens
    /// come first, and then every survivor of the blocks that are still in doubt.
    fn know_winner(&mut self, key: DrawKey, changes: &[BoundsChange<'_>]) -> Result<(), TooMany> {
        self.know_mass(DRAW_DOUBTS[0], changes)?;
        self.weigh();
        let mut ids = Vec::new();
        for block in self.doubtful_blocks(key) {
            for id in block * BLOCK..(block + 1) * BLOCK {
                if self.now.upper[id].is_finite() {
                    ids.push(id as u32);
                }
            }
        }
        self.compute(ids, changes)
    }

    /// Returns the blocks that could win the draw, given `weights`. It returns none if one block is
    /// sure to win, and one token is sure to win within that block.
    fn doubtful_blocks(&self, key: DrawKey) -> Vec<usize> {
        let Bounds { lower, upper } = &self.weights;
        let masses = lower.chunks(BLOCK).zip(upper.chunks(BLOCK)).map(|(lower, upper)| {
            WeightBounds { least: simd::sum(self.level, lower), most: simd::sum(self.level, upper) }
        });
        let blocks = contenders(masses, |block| key.block_noise().exponential(block));
        if let [block] = blocks[..] {
            let weights = (block * BLOCK..(block + 1) * BLOCK)
                .map(|id| WeightBounds { least: lower[id].into(), most: upper[id].into() });
            if contenders(weights, |place| key.token_noise().exponential(place)).len() == 1 {
                return Vec::new();
            }
        }
        blocks
    }

    /// Computes all but the lightest tokens, which together weigh at most `doubt` of the row.
    ///
    /// A quarter of the doubt goes to the tokens that are so light that even a whole row of them
    /// would not exceed it. The other three quarters go to the lightest of the remaining tokens, by
    /// their upper bounds.
    fn know_mass(&mut self, doubt: f64, changes: &[BoundsChange<'_>]) -> Result<(), TooMany> {
        self.know_from(self.rank_floor(1), changes)?;
        let MassBounds { top, least: mass, .. } = self.weigh();
        let floor = top + (doubt * mass / (4 * self.columns) as f64).ln() as f32;
        let ids = search::within(self.level, &self.now.upper, floor.max(f32::MIN), f32::INFINITY);

        // A selection goes from the highest key down. To start from the lightest token, its keys
        // are the distances below the top.
        let distance_of = |id: usize| (top - self.now.upper[id]).min(FARTHEST_BELOW_TOP);
        let (distances, weights): (Vec<f32>, Vec<f32>) =
            ids.map(|id| (distance_of(id), self.weights.upper[id])).unzip();
        let target = 0.75 * doubt * mass;
        let cutoff =
            select::by_weight(self.level, &distances, &weights, FARTHEST_BELOW_TOP, target);
        self.know_from(top - (cutoff.key + rounding_margin(top)), changes)
    }
}

/// Returns how far to lower a floor that was worked out from the logit `top`, so that rounding
/// leaves out no token that reaches the true floor.
fn rounding_margin(top: f32) -> f32 {
    1e-5 * (1.0 + top.abs())
}

/// The bounds of the weight of a block or a token in a race.
struct WeightBounds {
    least: f64,
    most: f64,
}

/// A block or a token that could have some weight, with its noise.
struct Entrant {
    index: usize,
    weight: WeightBounds,
    noise: f64,
}

/// Returns the indices of the entrants that could win a race, which the highest weight ÷ noise wins.
///
/// The winner scores at least as much as any entrant is sure to. So an entrant could win only if its
/// greatest weight brings it up to that score, or to within rounding of it.
fn contenders(
    weights: impl Iterator<Item = WeightBounds>,
    noise_of: impl Fn(u32) -> f64,
) -> Vec<usize> {
    let mut entrants = Vec::new();
    let mut sure_score = 0.0;
    for (index, weight) in weights.enumerate() {
        if weight.most > 0.0 {
            let noise = noise_of(index as u32);
            sure_score = f64::max(sure_score, weight.least / noise);
            entrants.push(Entrant { index, weight, noise });
        }
    }
    entrants.retain(|entrant| entrant.weight.most / entrant.noise * SURE_LEAD >= sure_score);
    entrants.into_iter().map(|entrant| entrant.index).collect()
}
