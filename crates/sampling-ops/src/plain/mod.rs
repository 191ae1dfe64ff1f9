//! The definition of each setting that changes a row, in candle's own tensor ops.
//!
//! The tensor path runs these functions, and the kernels are tested against them. Users reach them
//! as [`filters::plain`](crate::filters::plain). The types of the filters' arguments are here too,
//! each beside the definition that reads it.

pub(crate) mod adaptive_p;
mod bias;
pub(crate) mod draw;
mod dry;
mod dynamic_temperature;
pub(crate) mod entropy;
mod epsilon_cutoff;
mod eta_cutoff;
mod green_list;
pub(crate) mod guidance;
mod infinity;
mod length_decay;
pub(crate) mod logprobs;
mod masks;
mod min_p;
mod mirostat;
mod padding;
pub(crate) mod penalties;
pub(crate) mod per_row;
pub(crate) mod prefix;
pub(crate) mod ranks;
mod repair;
pub(crate) mod repeats;
pub(crate) mod rows;
pub(crate) mod smoothing;
pub(crate) mod softmax;
mod sorting;
mod source_penalty;
mod synth_id;
mod tail_free;
mod temperature;
pub(crate) mod timestamps;
mod top_a;
mod top_h;
mod top_k;
mod top_n_sigma;
mod top_p;
mod typical;
mod xtc;

use candle_core::Tensor;
use sampling_params::plan::Rule;

use crate::Error;
pub use adaptive_p::adaptive_p;
pub use bias::{TokenBias, logit_bias};
pub use draw::{DrawSeed, NO_TOKEN, draw};
pub use dry::{dry, repeat_lengths};
pub use dynamic_temperature::dynamic_temperature;
pub use epsilon_cutoff::epsilon_cutoff;
pub use eta_cutoff::eta_cutoff;
pub use green_list::{GreenTokens, green_list};
pub use guidance::guidance;
pub use infinity::resolve_infinities;
pub use length_decay::length_decay;
pub use logprobs::logprobs;
pub use masks::{allow_tokens, ban_tokens, token_mask};
pub use min_p::min_p;
pub use mirostat::{mirostat_v1, mirostat_v2};
pub use padding::drop_padding;
pub use penalties::{
    count_padded_ids, frequency_presence_penalty, repetition_penalty, repetition_penalty_from_ids,
    token_counts,
};
pub use per_row::PerRow;
pub use ranks::{Ranks, first_ranks};
pub use repair::remove_invalid_values;
pub use smoothing::smoothing;
pub use softmax::probabilities;
pub use source_penalty::encoder_repetition_penalty;
pub use synth_id::{SynthIdBits, synth_id};
pub use tail_free::{survivor_tail_free, tail_free};
pub use temperature::{greedy, temperature};
pub use timestamps::{TimestampRules, timestamp_rules};
pub use top_a::top_a;
pub use top_h::top_h;
pub use top_k::top_k;
pub use top_n_sigma::top_n_sigma;
pub use top_p::top_p;
pub use typical::typical_p;
pub use xtc::{xtc, xtc_sparing};

/// What a [`PerRow`] holds. A filter's signature says which kind it takes, so these rarely need naming.
pub mod kind {
    pub use super::per_row::Kind;
    use super::per_row::kinds;

    kinds! {
        /// Above 0; 1 is off.
        RepetitionPenalty(repetition_penalty): f32;
        /// Finite; 0 is off.
        FrequencyPenalty(frequency_penalty): f32;
        /// Finite; 0 is off.
        PresencePenalty(presence_penalty): f32;
        /// At least 0; 1 is off, and below 0.00001 is greedy.
        Temperature(temperature): f32;
        /// Any count; 0 is off.
        TopK(top_k): usize;
        /// From 0 to 1; 1 is off.
        TopP(top_p): f32;
        /// From 0 to 1; 0 is off.
        MinP(min_p): f32;
        /// At least 0, which is off.
        DryMultiplier(dry_multiplier): f32;
        /// At least 0.
        DryBase(dry_base): f32;
        /// At least 0.
        DynatempMin(dynatemp_min): f32;
        /// At least 0, which is off.
        DynatempMax(dynatemp_max): f32;
        /// At least 0.
        DynatempExponent(dynatemp_exponent): f32;
        /// At least 0, which is off.
        TopNSigma(top_n_sigma): f32;
        /// From 0 to 1; both ends are off.
        TopH(top_h): f32;
        /// At least 0, which is off.
        TopA(top_a): f32;
        /// From 0 to 1; 1 is off.
        Tfs(tfs): f32;
        /// From 0 to 1; 0 is off.
        EtaCutoff(eta_cutoff): f32;
        /// From 0 to 1; 0 is off.
        EpsilonCutoff(epsilon_cutoff): f32;
        /// From 0 to 1; 1 is off.
        TypicalP(typical_p): f32;
        /// At least 0, which is off.
        SmoothingFactor(smoothing_factor): f32;
        /// From 1 to 10.
        SmoothingCurve(smoothing_curve): f32;
        /// From 0 to 1; above 0.5 is off.
        XtcThreshold(xtc_threshold): f32;
        /// Finite, in bits.
        MirostatMu(mirostat_mu): f32;
        /// From 0 to 1.
        AdaptiveTarget(adaptive_target): f32;
        /// At least 1.
        DryAllowedLength(dry_allowed_length): usize;
        /// At least 1, which is off.
        MinKeep(min_keep): usize;
        /// Finite; 1 is off.
        GuidanceScale(guidance_scale): f32;
        /// Above 0; 1 is off.
        EncoderRepetitionPenalty(encoder_repetition_penalty): f32;
        /// At least 0; 1 is off.
        LengthGrowth(growth in NON_NEGATIVE): f32;
    }
}

/// Top-h and mirostat 1 look at this many ranks.
pub(crate) const LEADING_RANKS: usize = 100;

/// The filter of a truncation that takes one number, with that number for each row.
pub(crate) fn cut(
    rule: Rule,
    logits: &Tensor,
    values: &[f32],
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    let device = logits.device();
    match rule {
        Rule::TopNSigma => top_n_sigma(logits, &PerRow::new(values, device)?, min_keep),
        Rule::TopH => top_h(logits, &PerRow::new(values, device)?, min_keep),
        Rule::TopP => top_p(logits, &PerRow::new(values, device)?, min_keep),
        Rule::TopA => top_a(logits, &PerRow::new(values, device)?, min_keep),
        Rule::MinP => min_p(logits, &PerRow::new(values, device)?, min_keep),
        Rule::Tfs => tail_free(logits, &PerRow::new(values, device)?, min_keep),
        Rule::EtaCutoff => eta_cutoff(logits, &PerRow::new(values, device)?, min_keep),
        Rule::EpsilonCutoff => epsilon_cutoff(logits, &PerRow::new(values, device)?, min_keep),
        Rule::TypicalP => typical_p(logits, &PerRow::new(values, device)?, min_keep),
    }
}

/// Helpers for each filter's worked example.
#[cfg(test)]
mod worked {
    use candle_core::Tensor;

    use super::{PerRow, kind::Kind};

    pub(super) const GONE: f32 = f32::NEG_INFINITY;

    /// `rows` copies of the logits of the probabilities 0.2, 0.4, 0.1 and 0.3.
    pub(super) fn four_tokens(rows: usize) -> Tensor {
        tensor(&vec![[0.2f32, 0.4, 0.1, 0.3].map(f32::ln); rows])
    }

    pub(super) fn tensor<const N: usize>(rows: &[[f32; N]]) -> Tensor {
        Tensor::from_slice(rows.as_flattened(), (rows.len(), N), &crate::test_device()).unwrap()
    }

    pub(super) fn per_row<K: Kind>(values: &[K::Value]) -> PerRow<K> {
        PerRow::new(values, &crate::test_device()).unwrap()
    }

    pub(super) fn values(logits: Result<Tensor, crate::Error>) -> Vec<Vec<f32>> {
        logits.unwrap().to_vec2().unwrap()
    }

    pub(super) fn assert_close(logits: Result<Tensor, crate::Error>, expected: &[&[f32]]) {
        let rows = values(logits);
        assert_eq!(rows.len(), expected.len());
        for (row, &expected) in rows.iter().zip(expected) {
            approx::assert_relative_eq!(row.as_slice(), expected, epsilon = 1e-5);
        }
    }

    pub(super) fn kept(logits: Result<Tensor, crate::Error>) -> Vec<Vec<usize>> {
        let survivors = |row: Vec<f32>| (0..row.len()).filter(|&id| row[id] > GONE).collect();
        values(logits).into_iter().map(survivors).collect()
    }
}
