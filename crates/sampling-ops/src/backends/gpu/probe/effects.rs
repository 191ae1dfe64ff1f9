//! The trial jobs of the [probe](super) that have effects, a repair, or the answers that follow a listing.

use std::sync::Arc;

use candle_core::Tensor;
use sampling_params::plan::{Rule, Step};
use sampling_params::{GreenList, SynthId};

use super::{WIDTH, cut};
use crate::noise::{DrawKey, GreenSet, KeyedNoise, Tournament};
use crate::program::{Effect, Job, SecondRow, Trial, View, Wants, Weighted};

/// The trial rows that have only numbers or −∞, that have a NaN, and that have a +∞.
const PLAIN_ROW: usize = 0;
const NAN_ROW: usize = 1;
const INFINITE_ROW: usize = 2;

/// Steps that leave a list, and steps that leave a wide row.
const PLANS: [&[Step]; 2] = [&[Step::TopK(200)], &[Step::Temperature(1.5)]];

/// The effects of each trial job.
pub(super) fn trial_effects() -> [Vec<Effect>; 5] {
    let tournament = Arc::new(Tournament::new(&SynthId::new(2, [3, -4, 5])));
    let green = GreenSet::after(&GreenList::new(7), 9, WIDTH);
    [
        vec![Effect::Guide { scale: 1.5 }],
        vec![Effect::KeepRanges([0..1000, 2000..u32::MAX]), Effect::PreferFrom(2500)],
        vec![Effect::Favour { green, bias: 2.0 }],
        vec![Effect::Tournament { tournament, context_hash: 11 }],
        vec![Effect::DrawKeyed(KeyedNoise::new(13, &[1, 2]))],
    ]
}

/// Makes jobs that run each of `effects`, and each trial of block verification, on both forms of row. `draft` has
/// a draft's probabilities.
pub(super) fn trial_jobs<'a>(effects: &'a [Vec<Effect>], draft: &'a Tensor) -> Vec<Job<'a>> {
    let wants = Wants { entropy: Some(View::Processed), survivors: true, ..Wants::default() };
    let weighted = Weighted { token: 23, probabilities: Some(draft), weight: 0.5 };
    let mut jobs = Vec::new();
    for steps in PLANS {
        let plain =
            Job { wants, ..Job::plain(PLAIN_ROW, steps, DrawKey::new(jobs.len() as u64, 6)) };
        for effects in effects {
            let is_guided = matches!(effects[0], Effect::Guide { .. });
            let second_row = is_guided.then_some(SecondRow::InBatch(INFINITE_ROW));
            jobs.push(Job { effects, second_row, ..plain });
        }
        jobs.push(Job { row: NAN_ROW, repairs: true, ..plain });
        jobs.push(Job {
            given: Some(weighted.token),
            trial: Some(Trial::Excess(weighted)),
            ..plain
        });
        jobs.push(Job { trial: Some(Trial::Residual(weighted)), ..plain });
    }
    // This cut sorts more tokens than the kernel's list can hold.
    const TAIL_FREE: &[Step] = &[cut(Rule::Tfs, 0.9)];
    jobs.push(Job { wants, ..Job::plain(PLAIN_ROW, TAIL_FREE, DrawKey::new(0, 6)) });
    jobs
}
