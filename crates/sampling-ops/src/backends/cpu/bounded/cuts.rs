//! Where a job's cuts could end, in a row that is known only in part.
//!
//! Every cut keeps the first ranks, so together they keep the first ranks too. What is open is how many.

use super::known::{Known, TooMany};
use super::plan::{RankCut, Rule};
use crate::simd;

/// A comparison of weights is sure only if it holds by this factor, which is more than rounding could make up.
pub(super) const SURE_LEAD: f64 = 1.0 + 1e-4;

/// What is known of the survivors of some cuts.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    /// This many of the known tokens, from the first rank on, are sure to survive.
    pub(super) sure: usize,
    /// This many of them would survive if there were no pending tokens.
    pub(super) likely: usize,
    /// No token with a lower logit than this survives.
    pub(super) floor: f32,
    /// No more tokens than this survive.
    most: usize,
}

impl Reach {
    /// Works out the reach of `cuts`. Only if it `weighs_pending` does it take the pass over the row that a floor for
    /// top-p needs.
    pub(super) fn of(row: &Known<'_>, cuts: &[RankCut], weighs_pending: bool) -> Self {
        let ranked = row.ranked();
        let settled = row.settled_count();
        let mut reach = Self {
            sure: ranked.len(),
            likely: ranked.len(),
            floor: f32::NEG_INFINITY,
            most: usize::MAX,
        };
        for &cut in cuts {
            let own = match cut.rule {
                Rule::Count => {
                    Self { sure: 0, likely: 0, floor: f32::INFINITY, most: cut.min_keep }
                }
                Rule::Near(distance) => Self::of_near(row, distance),
                Rule::Mass(share) => reach.of_mass(row, share, cut.temperature, weighs_pending),
            };
            // The true logit at a rank is at least the known logit at that rank.
            let floor_of_min_keep =
                ranked.get(cut.min_keep - 1).map_or(f32::NEG_INFINITY, |&(_, logit)| logit);
            reach = Self {
                sure: reach.sure.min(own.sure.max(cut.min_keep.min(settled))),
                likely: reach.likely.min(own.likely.max(cut.min_keep)),
                floor: reach.floor.max(own.floor.min(floor_of_min_keep)),
                most: reach.most.min(own.most),
            };
        }
        reach
    }

    /// The reach of a cut that keeps the tokens within `distance` of the first.
    fn of_near(row: &Known<'_>, distance: f32) -> Self {
        let count_from = |floor: f32| row.ranked().partition_point(|&(_, logit)| logit >= floor);
        let threshold = row.top() - distance;
        let margin = rounding_margin(row.top(), distance);
        Self {
            sure: count_from(threshold + margin),
            likely: count_from(threshold),
            floor: threshold - margin,
            most: usize::MAX,
        }
    }

    /// The reach of a cut that keeps `share` of the mass of this reach's survivors.
    fn of_mass(self, row: &Known<'_>, share: f32, temperature: f32, weighs_pending: bool) -> Self {
        let weights = row.known_weights(temperature);
        let least_mass = simd::sum(row.level, &weights[..self.likely]);
        let most_mass = self.most_mass(row, &weights, temperature, weighs_pending);

        // A rank survives if those before it weigh less than the target. Pending tokens could only add to that weight.
        let count_for = |mass: f64| {
            let mut before = 0.0;
            let is_past_target = |&weight: &f32| {
                let is_past = before >= f64::from(share) * mass;
                before += f64::from(weight);
                is_past
            };
            weights.iter().position(is_past_target)
        };
        let most_count =
            if most_mass.is_finite() { count_for(most_mass * SURE_LEAD) } else { None };
        Self {
            sure: count_for(least_mass / SURE_LEAD)
                .unwrap_or(weights.len())
                .min(row.settled_count()),
            likely: count_for(least_mass).unwrap_or(weights.len()),
            floor: most_count.map_or(f32::NEG_INFINITY, |count| row.ranked()[count.max(1) - 1].1),
            most: usize::MAX,
        }
    }

    /// The most that this reach's survivors could weigh. `weights` are those of the known tokens.
    fn most_mass(
        self,
        row: &Known<'_>,
        weights: &[f32],
        temperature: f32,
        weighs_pending: bool,
    ) -> f64 {
        let possible = &weights
            [..row.ranked().partition_point(|&(_, logit)| logit >= self.floor).min(self.most)];
        let highest_pending = row.highest_pending();
        if highest_pending < self.floor.max(f32::MIN) {
            return simd::sum(row.level, possible);
        }
        // The token at each rank is at most the known one of that rank, or else the highest pending one.
        let pending_weight = f64::from((highest_pending - row.top()) / temperature).exp();
        let mut by_ranks = f64::INFINITY;
        if self.most < usize::MAX {
            let of_known: f64 =
                possible.iter().map(|&weight| pending_weight.max(weight.into())).sum();
            by_ranks = of_known + (self.most - possible.len()) as f64 * pending_weight;
        }
        if !weighs_pending {
            return by_ranks;
        }
        let of_pending = simd::sum(row.level, &row.pending_weights(self.floor, temperature));
        by_ranks.min(simd::sum(row.level, possible) + of_pending)
    }
}

/// Makes every token known that could survive `cut`, which must not be by mass.
pub(super) fn know_survivors(row: &mut Known<'_>, cut: RankCut) -> Result<(), TooMany> {
    row.settle_ranks(cut.min_keep)?;
    row.settle_from(Reach::of(row, &[cut], false).floor)
}

/// How far rounding could move a threshold that is `distance` below the logit `top`.
fn rounding_margin(top: f32, distance: f32) -> f32 {
    1e-5 * (top.abs() + distance.abs())
}
