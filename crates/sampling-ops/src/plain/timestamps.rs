//! Whisper's rules for where timestamps stand in a transcript, from Radford et al., ["Robust Speech
//! Recognition via Large-Scale Weak Supervision"](https://arxiv.org/abs/2212.04356) (2022).
//!
//! A transcript is a row of segments, each of which is text between an opening and a closing timestamp.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use sampling_params::{SamplingParams, range, refuse};

use super::rows::{
    blocked_sum, check_device, check_output_count, column_indices, filter_rows, keep_only, weights,
};
use crate::Error;
use crate::device::upload;

/// The ids that the rules single out.
#[derive(Clone, Copy, Debug)]
pub struct TimestampIds {
    /// Every id above this one is a timestamp.
    no_timestamps: u32,
    /// Every id below this one is text.
    stop_token: u32,
    /// The latest timestamp that can open the output, counted from the first.
    max_initial_index: u32,
}

impl TimestampIds {
    /// The ids in validated settings, if those turn the rules on.
    pub fn of(params: &SamplingParams) -> Option<Self> {
        if params.return_timestamps != Some(true) {
            return None;
        }
        Some(Self {
            no_timestamps: params.no_timestamps_token_id?,
            stop_token: *params.stop_token_ids.as_ref()?.first()?,
            max_initial_index: params
                .filled()
                .max_initial_timestamp_index
                .try_into()
                .unwrap_or(u32::MAX),
        })
    }

    /// The id of the earliest timestamp.
    pub fn first_timestamp(self) -> u32 {
        self.no_timestamps.saturating_add(1)
    }

    /// The ids that can follow `output`: a range of tokens that are no timestamp, and a range of timestamps.
    pub fn allowed_after(self, output: &[u32]) -> [Range<u32>; 2] {
        let first = self.first_timestamp();
        let is_timestamp = |id: u32| id >= first;
        // Time never goes back, and a segment lasts at least one tick.
        let later_timestamps = match output.iter().rfind(|&&id| is_timestamp(id)) {
            Some(latest) => latest.saturating_add(1)..u32::MAX,
            None => first..u32::MAX,
        };
        match *output {
            // The output opens with a timestamp.
            [] => [0..0, first..first.saturating_add(self.max_initial_index).saturating_add(1)],
            // A segment has just closed. The output ends, or the next segment opens at that time or later.
            [.., before, last] if !is_timestamp(before) && is_timestamp(last) => {
                [self.stop_token..self.no_timestamps, last.max(self.stop_token)..u32::MAX]
            }
            // A segment has just opened, so its text comes next.
            [.., last] if is_timestamp(last) => [0..self.no_timestamps, 0..0],
            _ => [0..self.no_timestamps, later_timestamps],
        }
    }
}

/// Where each row's output stands under Whisper's rules, for [`timestamp_rules`].
#[derive(Clone, Debug)]
pub struct TimestampRules {
    /// The ids that the rules single out, which the filter checks against the width of the logits.
    ids: TimestampIds,
    /// Each row's two ranges of allowed ids.
    allowed: Vec<[Range<u32>; 2]>,
    /// `[rows, 4]`: the start and the end of each of the two ranges of allowed ids.
    ranges: Tensor,
    /// `[rows, 1]`: the id of the earliest timestamp.
    first_timestamp: Tensor,
}

impl TimestampRules {
    /// The rules that `params` sets, after each row's output so far. A single output applies to every row.
    ///
    /// # Errors
    ///
    /// Fails if `params` is invalid, or does not set `return_timestamps`.
    pub fn new(
        params: &SamplingParams,
        outputs: &[impl AsRef<[u32]>],
        device: &Device,
    ) -> Result<Self, Error> {
        params.validate()?;
        let Some(ids) = TimestampIds::of(params) else {
            refuse!("return_timestamps", "off", "true, for the timestamp rules")
        };
        let allowed: Vec<_> =
            outputs.iter().map(|output| ids.allowed_after(output.as_ref())).collect();
        Ok(Self {
            ids,
            ranges: upload_ranges(&allowed, device)?,
            allowed,
            first_timestamp: upload(
                vec![ids.first_timestamp() as f32; outputs.len()],
                (outputs.len(), 1),
                device,
            )?,
        })
    }

    /// Checks that the rules fit the matrix `logits`.
    pub(crate) fn check(&self, logits: &Tensor) -> Result<(), Error> {
        check_output_count(self.allowed.len(), logits)?;
        range::check_token("no_timestamps_token_id", self.ids.no_timestamps, logits.dim(1)?)?;
        range::check_token("stop_token_ids", self.ids.stop_token, logits.dim(1)?)?;
        check_device("rules", &self.ranges, logits)
    }

    /// Returns the two ranges of allowed ids after each output, and the id of the earliest timestamp.
    pub(crate) fn on_host(&self) -> (&[[Range<u32>; 2]], u32) {
        (&self.allowed, self.ids.first_timestamp())
    }
}

/// Removes the tokens that Whisper's rules forbid next. Then, if the timestamps together are likelier than each other
/// token, it keeps only those.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `rules` is on another device, or has neither one output nor one for
/// each row.
/// It fails too if an id in the rules' settings is past the logits' last column.
pub fn timestamp_rules(logits: &Tensor, rules: &TimestampRules) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        rules.check(logits)?;
        Ok(prefer_from(&keep_ranges(logits, &rules.ranges)?, &rules.first_timestamp)?)
    })
}

/// Two ranges of ids for each row, as the `[rows, 4]` tensor that [`keep_ranges`] takes.
pub(crate) fn upload_ranges(
    ranges: &[[Range<u32>; 2]],
    device: &Device,
) -> candle_core::Result<Tensor> {
    let ends =
        ranges.as_flattened().iter().flat_map(|range| [range.start as f32, range.end as f32]);
    upload(ends.collect(), (ranges.len(), 4), device)
}

/// Removes the tokens whose ids are in neither of their row's two ranges.
pub(crate) fn keep_ranges(logits: &Tensor, ranges: &Tensor) -> candle_core::Result<Tensor> {
    let ids = column_indices(logits)?;
    let is_inside = |range: usize| {
        let start = ranges.narrow(1, 2 * range, 1)?;
        let end = ranges.narrow(1, 2 * range + 1, 1)?;
        ids.broadcast_ge(&start)?.minimum(&ids.broadcast_lt(&end)?)
    };
    keep_only(logits, &is_inside(0)?.maximum(&is_inside(1)?)?)
}

/// Removes the tokens below the id in the column `first`, if the others together are likelier than each one of them.
pub(crate) fn prefer_from(logits: &Tensor, first: &Tensor) -> candle_core::Result<Tensor> {
    let is_preferred = column_indices(logits)?.broadcast_ge(first)?;
    let weights = weights(logits)?;
    let preferred_weights = weights.broadcast_mul(&is_preferred.to_dtype(DType::F32)?)?;
    let best_other = (&weights - &preferred_weights)?.max_keepdim(1)?;
    let others_stay = blocked_sum(&preferred_weights)?.le(&best_other)?;
    keep_only(logits, &is_preferred.broadcast_maximum(&others_stay)?)
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    /// Tokens 0 and 1 are text, 2 stops, 3 turns timestamps off, and 4 to 6 are timestamps.
    fn rules(outputs: &[&[u32]]) -> TimestampRules {
        let params = SamplingParams::builder()
            .return_timestamps(true)
            .no_timestamps_token_id(3)
            .max_initial_timestamp_index(1)
            .stop_token_ids([2]);
        TimestampRules::new(&params.build().unwrap(), outputs, &crate::test_device()).unwrap()
    }

    #[test]
    fn timestamps_come_in_pairs_and_never_go_back() {
        let logits = tensor(&[[9.0, 9.0, 9.0, 9.0, 0.0, 0.0, 0.0]; 5]);
        let rules = rules(&[&[], &[4], &[4, 0], &[4, 0, 5], &[4, 0, 5, 5]]);
        let expected =
            [vec![4, 5], vec![0, 1, 2], vec![0, 1, 2, 5, 6], vec![2, 5, 6], vec![0, 1, 2]];
        assert_eq!(kept(timestamp_rules(&logits, &rules)), expected);
    }

    #[test]
    fn timestamps_win_if_together_they_are_likelier_than_any_other_token() {
        let logits = tensor(
            &[[0.3f32, 0.2, 0.1, 0.9, 0.9, 0.2, 0.2], [0.5, 0.2, 0.1, 0.9, 0.9, 0.2, 0.2]]
                .map(|row| row.map(f32::ln)),
        );
        assert_eq!(
            kept(timestamp_rules(&logits, &rules(&[&[4, 0]]))),
            [vec![5, 6], vec![0, 1, 2, 5, 6]]
        );
    }

    #[test]
    fn settings_without_the_rules_are_refused() {
        let refusal =
            TimestampRules::new(&SamplingParams::default(), &[[0]], &crate::test_device());
        assert!(refusal.unwrap_err().to_string().starts_with("return_timestamps is off"));
    }
}
