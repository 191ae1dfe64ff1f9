//! What a job's program needs of a row that is known only within bounds.

use crate::noise::DrawKey;
use crate::plain::LEADING_RANKS;
use crate::program::op::{Cut, Op};
use crate::program::{Goal, Job};

/// A program as changes to each logit by itself, then cuts that each keep the first ranks, and then an ending.
pub(super) struct Plan<'a> {
    /// The masks and edits, with any division that comes before an edit. Each keeps the order of any two values that
    /// one logit could have, so it can be applied to a bound.
    pub(super) changes: Vec<Op<'a>>,
    pub(super) cuts: Vec<RankCut>,
    /// What the divisions after the `changes` have divided the row by at its ending.
    pub(super) temperature: f32,
    /// The least that they have divided it by at any point.
    pub(super) least_temperature: f32,
    pub(super) ending: Ending,
}

/// A cut that keeps the first ranks of a row.
#[derive(Clone, Copy)]
pub(super) struct RankCut {
    pub(super) rule: Rule,
    /// The fewest ranks that the cut keeps.
    pub(super) min_keep: usize,
    /// What the row has been divided by since the plan's changes.
    pub(super) temperature: f32,
}

/// How many ranks a [`RankCut`] keeps beyond its `min_keep`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    /// Top-k, which keeps only its `min_keep` ranks.
    Count,
    /// Min-p, which keeps the tokens whose logits are at most this far below the highest.
    Near(f32),
    /// Top-p, which keeps ranks until they have this share of the mass.
    Mass(f32),
}

/// What follows a plan's cuts.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    /// The job takes the first rank, and wants nothing else.
    Leader,
    /// The job draws with this noise, and wants nothing else.
    Draw(DrawKey),
    /// The job does more. Its first cut needs no sum over the row, and it reads only that cut's survivors afterwards.
    Kernel,
}

impl<'a> Plan<'a> {
    /// Returns the plan of a job, or `None` if the job needs most of its logits. Any sum over the whole row does, so a
    /// request for raw logprobs has no plan.
    pub(super) fn of(job: &Job<'a>, goal: Goal) -> Option<Self> {
        let mut ops = Vec::new();
        job.lower(goal, &mut |op| ops.push(op));
        // A row that has bounds is finite, so these two change nothing in it.
        ops.retain(|op| !matches!(op, Op::Repair | Op::ResolveInfinities { .. }));
        let [Op::Restart, ops @ ..] = &ops[..] else { return None };
        if ops.iter().any(|op| matches!(op, Op::Restart)) {
            return None;
        }

        let leading = ops
            .iter()
            .take_while(|op| matches!(op, Op::Mask(..) | Op::Edit(_) | Op::Divide(_)))
            .count();
        let change_count = ops[..leading]
            .iter()
            .rposition(|op| !matches!(op, Op::Divide(_)))
            .map_or(0, |last| last + 1);
        let (changes, rest) = ops.split_at(change_count);
        // An edit with a negative factor would turn an upper bound into a lower one.
        if changes.iter().any(|op| matches!(op, Op::Edit(edits) if edits.factors()[1] < 0.0)) {
            return None;
        }

        let mut plan = Self {
            changes: changes.to_vec(),
            cuts: Vec::new(),
            temperature: 1.0,
            least_temperature: 1.0,
            ending: Ending::Kernel,
        };
        for (at, &op) in rest.iter().enumerate() {
            let is_last = at + 1 == rest.len();
            match op {
                Op::Divide(temperature) => {
                    plan.temperature *= temperature;
                    plan.least_temperature = plan.least_temperature.min(plan.temperature);
                }
                Op::Keep(cut, min_keep) => {
                    if !plan.add_cut(cut, min_keep) {
                        break;
                    }
                }
                Op::TakeFirst if is_last => return Some(Self { ending: Ending::Leader, ..plan }),
                Op::Draw(key) if is_last => {
                    return Some(Self { ending: Ending::Draw(key), ..plan });
                }
                _ => break,
            }
        }
        let needs_no_sum =
            plan.cuts.first().is_some_and(|first| !matches!(first.rule, Rule::Mass(_)));
        needs_no_sum.then_some(plan)
    }

    /// Adds a cut, and returns whether the plan can follow the program past it.
    fn add_cut(&mut self, cut: Cut, min_keep: usize) -> bool {
        let temperature = self.temperature;
        let has_mass_cut = self.cuts.iter().any(|cut| matches!(cut.rule, Rule::Mass(_)));
        let rule = match cut {
            Cut::Count => Rule::Count,
            Cut::Threshold(threshold)
                if !threshold.needs_mass() && !threshold.needs_mean_depth() =>
            {
                Rule::Near(-threshold.depth(0.0, 0.0) as f32 * temperature)
            }
            Cut::Mass(share) if !has_mass_cut => Rule::Mass(share),
            // Top-h looks only at the leading ranks, but it takes the kernel to say how many of them it keeps.
            Cut::Entropy(_) => {
                self.cuts.push(RankCut {
                    rule: Rule::Count,
                    min_keep: min_keep.max(LEADING_RANKS),
                    temperature,
                });
                return false;
            }
            _ => return false,
        };
        self.cuts.push(RankCut { rule, min_keep, temperature });
        true
    }
}
