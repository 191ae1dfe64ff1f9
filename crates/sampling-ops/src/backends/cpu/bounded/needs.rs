//! Which true logits a program needs, given bounds on them all.
//!
//! Masks, edits and divisions never reverse two values of one logit, so they apply to its bounds. After them comes
//! a cut, whose survivors are then computed, so that the rest of the program sees only true logits. Or a draw comes,
//! and logits are computed until every row within the bounds has the same winner.

use fearless_simd::Level;

use crate::filters::LEADING_RANKS;
use crate::head::Bounds;
use crate::noise::DrawKey;
use crate::program::op::{Cut, Op, Precision};
use crate::program::{Goal, Job};
use crate::simd::{self, exp, search, select};
use crate::{BLOCK, Head};

/// The share of a row's mass that may stay unknown, for a logprob and for a cut. Both are about what
/// summing it in f32 loses.
const LOGPROB_DOUBT: f64 = 1e-5;
const CUT_DOUBT: f64 = 1e-6;
/// The shares at which a draw looks whether its winner is sure.
const DRAW_DOUBTS: [f64; 3] = [3e-2, 2e-3, 1e-4];
/// A winner is sure if it leads by more than rounding.
const SURE_LEAD: f64 = 1.0 + 1e-4;

/// The row is better computed whole.
pub(super) struct TooMany;

/// One row, as far as it has been computed.
pub(super) struct Known<'a> {
    head: &'a Head,
    state: &'a [f32],
    level: Level,
    /// Of the model's own logits. They are equal once a logit has been computed.
    raw: Bounds,
    /// The same after the ops so far.
    now: Bounds,
    weights: Bounds,
    columns: usize,
    /// How many more logits may be computed.
    budget: usize,
}

/// A change to each logit by itself.
#[derive(Clone, Copy)]
enum Change<'a> {
    Op(Op<'a>),
    Subtract(f32),
}

/// Whether [`Known::prepare`] can follow the job's program.
pub(super) fn is_prunable(job: &Job<'_>, goal: Goal) -> bool {
    // A job with wants runs twice, which a stage of the caller's must not.
    let (mut is_settled, mut can) = (false, job.custom.is_empty() || !job.wants.is_any());
    job.lower(goal, &mut |op| match op {
        Op::Restart => is_settled = false,
        _ if is_settled => {}
        Op::Keep(Cut::Threshold(threshold), _) if !threshold.needs_mean_depth() => {
            is_settled = true
        }
        Op::Force(_) | Op::Keep(Cut::Count | Cut::Mass(_) | Cut::Entropy(_), _) => {
            is_settled = true
        }
        // A row that has bounds is finite, so a repair changes nothing in it.
        Op::Repair
        | Op::Mask(..)
        | Op::Edit(_)
        | Op::Divide(_)
        | Op::ResolveInfinities { .. }
        | Op::Normalize => {}
        Op::Measure(_)
        | Op::Draw(_)
        | Op::TakeFirst
        | Op::Take(_)
        | Op::Report(_)
        | Op::List(_) => {}
        _ => can = false,
    });
    can
}

impl<'a> Known<'a> {
    pub(super) fn new(
        head: &'a Head,
        state: &'a [f32],
        raw: Bounds,
        columns: usize,
        budget: usize,
    ) -> Self {
        let [now, weights] = [(); 2].map(|()| Bounds::reused(raw.lower.len()));
        Self { head, state, level: simd::level::current(), raw, now, weights, columns, budget }
    }

    pub(super) fn logits(&self) -> &[f32] {
        &self.raw.lower[..self.columns]
    }

    /// The bounds of the model's own logits, with all that has been computed in them.
    pub(super) fn into_bounds(self) -> Bounds {
        self.raw
    }

    /// `token` is the job's, unless it wants to know nothing about that.
    pub(super) fn prepare(
        &mut self,
        job: &Job<'_>,
        goal: Goal,
        token: Option<u32>,
    ) -> Result<(), TooMany> {
        let mut ops = Vec::new();
        job.lower(goal, &mut |op| ops.push(op));
        ops.split(|op| matches!(op, Op::Restart))
            .skip(1)
            .try_for_each(|ops| self.follow(ops, token))
    }

    /// The ops from one restart to the next.
    fn follow(&mut self, ops: &[Op<'_>], token: Option<u32>) -> Result<(), TooMany> {
        let changes = &mut Vec::new();
        self.refresh(changes)?;
        for (at, &op) in ops.iter().enumerate() {
            match op {
                Op::Force(_) => break,
                Op::Mask(..) | Op::Edit(_) | Op::Divide(_) => {
                    // A negative factor would reverse the bounds.
                    if let Op::Edit(edits) = op
                        && edits.factors()[1] < 0.0
                    {
                        let mut ids = Vec::new();
                        edits.for_each(|id, _| ids.push(id));
                        self.compute(ids, changes)?;
                    }
                    self.apply(Change::Op(op))?;
                    changes.push(Change::Op(op));
                }
                _ if self.highest(&self.now.upper) == f32::NEG_INFINITY => break,
                Op::Normalize => {
                    let (top, [mass, _]) = self.weigh();
                    changes.push(Change::Subtract(top + mass.ln() as f32));
                    self.refresh(changes)?;
                }
                Op::Keep(cut, min_keep) => {
                    let key = if let [Op::Draw(key)] = ops[at + 1..] { Some(key) } else { None };
                    return self.cut(cut, min_keep, key, changes);
                }
                Op::Measure(Precision::Quick) => self.know_mass(LOGPROB_DOUBT, changes)?,
                Op::Measure(Precision::Exact) => self.know_mass(CUT_DOUBT, changes)?,
                Op::Draw(key) if token.is_none() => self.know_winner(key, changes)?,
                Op::TakeFirst => self.know_from(self.rank_floor(1), changes)?,
                Op::Report(_) => self.compute(Vec::from_iter(token), changes)?,
                Op::List(listing) => {
                    self.compute(listing.named.iter().copied().chain(token).collect(), changes)?;
                    let own = token
                        .map(|id| self.now.lower[id as usize])
                        .filter(|logit| logit.is_finite());
                    self.know_from(
                        self.rank_floor(listing.top.max(1)).min(own.unwrap_or(f32::MAX)),
                        changes,
                    )?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Computes all that could survive. `key` is that of a draw, if nothing else follows.
    fn cut(
        &mut self,
        cut: Cut,
        min_keep: usize,
        key: Option<DrawKey>,
        changes: &[Change<'_>],
    ) -> Result<(), TooMany> {
        let ranks = if let Cut::Entropy(_) = cut { min_keep.max(LEADING_RANKS) } else { min_keep };
        self.know_from(self.rank_floor(ranks), changes)?;
        match cut {
            Cut::Threshold(threshold) => {
                let mut masses = [1.0; 2];
                if threshold.needs_mass() {
                    self.know_mass(CUT_DOUBT, changes)?;
                    masses = self.weigh().1;
                }
                let depth = threshold.depth(masses[0], 0.0).min(threshold.depth(masses[1], 0.0));
                let top = self.highest(&self.now.lower);
                self.know_from(top + (depth as f32 - 1e-5 * (1.0 + top.abs())), changes)
            }
            Cut::Mass(share) => {
                for (key, doubt) in key
                    .filter(|_| min_keep == 1)
                    .into_iter()
                    .flat_map(|key| DRAW_DOUBTS.map(|it| (key, it)))
                {
                    self.know_mass(
                        doubt.min(f64::from(1.0 - share) / 4.0).max(CUT_DOUBT),
                        changes,
                    )?;
                    if self.is_sure_in_nucleus(share, key, changes)? {
                        return Ok(());
                    }
                }
                self.know_mass(CUT_DOUBT, changes)?;
                let [_, lowest] = self.nucleus_floors(share);
                self.know_from(lowest, changes)
            }
            _ => Ok(()),
        }
    }

    /// The highest and the lowest logit at which the nucleus could end.
    fn nucleus_floors(&mut self, share: f32) -> [f32; 2] {
        let (top, [least, most]) = self.weigh();
        let targets = [least / SURE_LEAD, most * SURE_LEAD].map(|mass| f64::from(share) * mass);
        // Together, the tokens below this weigh too little for the nucleus to reach them.
        let spare = (least - targets[1]) / (2 * self.columns) as f64;
        let floor = if spare > 0.0 { top + spare.ln() as f32 } else { f32::MIN };
        let ids = search::within(self.level, &self.now.lower, floor.max(f32::MIN), f32::INFINITY);
        let (logits, weights): (Vec<f32>, Vec<f32>) =
            ids.map(|id| (self.now.lower[id], self.weights.lower[id])).unzip();
        targets.map(|target| {
            select::by_weight(self.level, &logits, &weights, top, target.max(1e-30)).key
        })
    }

    /// Whether the draw has the same winner wherever the nucleus ends.
    fn is_sure_in_nucleus(
        &mut self,
        share: f32,
        key: DrawKey,
        changes: &[Change<'_>],
    ) -> Result<bool, TooMany> {
        let [_, lowest] = self.nucleus_floors(share);
        if lowest == f32::NEG_INFINITY {
            return Ok(false);
        }
        self.know_from(lowest, changes)?;
        let [highest, lowest] = self.nucleus_floors(share);
        // Of tokens that tie at the end, some may be left out.
        let is_tied =
            search::within(self.level, &self.now.lower, highest, highest).nth(1).is_some();
        let sure = if is_tied { highest.next_up() } else { highest };
        simd::combine(self.level, &self.now.lower, &mut self.weights.lower, |logit, weight| {
            if logit >= sure { weight } else { 0.0 }
        });
        simd::combine(self.level, &self.now.upper, &mut self.weights.upper, |logit, weight| {
            if logit >= lowest { weight } else { 0.0 }
        });
        Ok(self.doubtful_blocks(key).is_empty())
    }

    fn know_winner(&mut self, key: DrawKey, changes: &[Change<'_>]) -> Result<(), TooMany> {
        self.know_mass(DRAW_DOUBTS[0], changes)?;
        self.weigh();
        let blocks = self.doubtful_blocks(key).into_iter();
        let ids = blocks
            .flat_map(|block| block * BLOCK..(block + 1) * BLOCK)
            .filter(|&id| self.now.upper[id].is_finite());
        self.compute(ids.map(|id| id as u32).collect(), changes)
    }

    /// The blocks that could win, unless both a block and its token are sure to.
    fn doubtful_blocks(&self, key: DrawKey) -> Vec<usize> {
        let Bounds { lower, upper } = &self.weights;
        let masses = lower
            .chunks(BLOCK)
            .zip(upper.chunks(BLOCK))
            .map(|(lower, upper)| [lower, upper].map(|it| simd::sum(self.level, it)));
        let blocks = contenders(masses, |block| key.block_noise().exponential(block));
        if let [block] = blocks[..] {
            let weights = (block * BLOCK..(block + 1) * BLOCK)
                .map(|id| [lower[id], upper[id]].map(f64::from));
            if contenders(weights, |place| key.token_noise().exponential(place)).len() == 1 {
                return Vec::new();
            }
        }
        blocks
    }

    /// Computes all but the lightest tokens, which weigh at most `doubt` of the row.
    fn know_mass(&mut self, doubt: f64, changes: &[Change<'_>]) -> Result<(), TooMany> {
        self.know_from(self.rank_floor(1), changes)?;
        let (top, [mass, _]) = self.weigh();
        // The tokens below this weigh a quarter of the doubt at most, so the search is among the others.
        let floor = top + (doubt * mass / (4 * self.columns) as f64).ln() as f32;
        let ids = search::within(self.level, &self.now.upper, floor.max(f32::MIN), f32::INFINITY);
        // The selection goes from the highest key down, so its keys are depths.
        let (depths, weights): (Vec<f32>, Vec<f32>) =
            ids.map(|id| ((top - self.now.upper[id]).min(100.0), self.weights.upper[id])).unzip();
        let depth =
            select::by_weight(self.level, &depths, &weights, 100.0, 0.75 * doubt * mass).key;
        self.know_from(top - (depth + 1e-5 * (1.0 + top.abs())), changes)
    }

    /// Sets the weights. Gives the logit that weighs 1, and the least and the greatest mass.
    fn weigh(&mut self) -> (f32, [f64; 2]) {
        let top = self.highest(&self.now.upper);
        exp::weights(self.level, &self.now.lower, top, &mut self.weights.lower);
        exp::weights(self.level, &self.now.upper, top, &mut self.weights.upper);
        (
            top,
            [&self.weights.lower, &self.weights.upper]
                .map(|weights| simd::sum(self.level, weights)),
        )
    }

    fn highest(&self, logits: &[f32]) -> f32 {
        simd::max(self.level, logits)
    }

    /// A logit that this many tokens are sure to reach.
    fn rank_floor(&self, ranks: usize) -> f32 {
        let (lower, top) = (&self.now.lower, self.highest(&self.now.lower));
        let maxima = || Vec::from_iter(lower.chunks(BLOCK).map(|block| self.highest(block)));
        let floor = match ranks {
            1 => return top,
            _ if ranks > lower.len() / BLOCK => f32::MIN,
            _ => select::by_count(self.level, &maxima(), top, ranks).key.max(f32::MIN),
        };
        let candidates = Vec::from_iter(
            search::within(self.level, lower, floor, f32::INFINITY).map(|id| lower[id]),
        );
        select::by_count(self.level, &candidates, top, ranks).key
    }

    /// Computes every token that could reach `floor`.
    fn know_from(&mut self, floor: f32, changes: &[Change<'_>]) -> Result<(), TooMany> {
        let ids = search::within(self.level, &self.now.upper, floor.max(f32::MIN), f32::INFINITY);
        self.compute(ids.map(|id| id as u32).collect(), changes)
    }

    fn compute(&mut self, mut ids: Vec<u32>, changes: &[Change<'_>]) -> Result<(), TooMany> {
        ids.retain(|&id| self.raw.lower[id as usize] != self.raw.upper[id as usize]);
        if ids.is_empty() {
            return Ok(());
        }
        self.budget = self.budget.checked_sub(ids.len()).ok_or(TooMany)?;
        for (&id, logit) in ids.iter().zip(self.head.logits_of(self.state, &ids)) {
            (self.raw.lower[id as usize], self.raw.upper[id as usize]) = (logit, logit);
        }
        self.refresh(changes)
    }

    fn refresh(&mut self, changes: &[Change<'_>]) -> Result<(), TooMany> {
        self.now.lower.clone_from(&self.raw.lower);
        self.now.upper.clone_from(&self.raw.upper);
        changes.iter().try_for_each(|&change| self.apply(change))
    }

    fn apply(&mut self, change: Change<'_>) -> Result<(), TooMany> {
        let level = self.level;
        for logits in [&mut self.now.lower, &mut self.now.upper] {
            match change {
                Change::Subtract(amount) => simd::map(level, logits, |logit| logit - amount),
                Change::Op(Op::Divide(temperature)) => {
                    simd::map(level, logits, |logit| logit / temperature);
                    // The kernel would shift a row that overflows.
                    (temperature >= 1.0 || simd::max(level, logits).is_finite())
                        .then_some(())
                        .ok_or(TooMany)?;
                }
                Change::Op(Op::Edit(edits)) => {
                    let edited = edits.change();
                    edits.for_each(|id, amount| {
                        logits[id as usize] = edited(logits[id as usize], amount)
                    });
                }
                Change::Op(Op::Mask(allowed, bitmask)) => {
                    if let Some(ids) = allowed {
                        let kept = Vec::from_iter(ids.iter().map(|&id| logits[id as usize]));
                        logits.fill(f32::NEG_INFINITY);
                        ids.iter().zip(kept).for_each(|(&id, logit)| logits[id as usize] = logit);
                    }
                    let blocks = logits
                        .as_chunks_mut()
                        .0
                        .iter_mut()
                        .zip(bitmask.unwrap_or_default().chunks(BLOCK / 32));
                    blocks.for_each(|(block, words)| simd::apply_bitmask(level, block, words));
                }
                Change::Op(_) => unreachable!("no other op is a change"),
            }
        }
        Ok(())
    }
}

/// The entrants of a race that could win it, given the least and the greatest weight of each.
fn contenders(weights: impl Iterator<Item = [f64; 2]>, noise: impl Fn(u32) -> f64) -> Vec<usize> {
    let entrants = weights.enumerate().filter(|(_, weights)| weights[1] > 0.0);
    let scores = Vec::from_iter(entrants.map(|(at, weights)| (at, weights, noise(at as u32))));
    let best = scores.iter().map(|(_, weights, noise)| weights[0] / noise).fold(0.0, f64::max);
    scores
        .into_iter()
        .filter(|(_, weights, noise)| weights[1] / noise * SURE_LEAD >= best)
        .map(|entrant| entrant.0)
        .collect()
}
