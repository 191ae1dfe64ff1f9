//! Counting the cases in which a setting that is not a stage made a difference.

use std::collections::BTreeMap;

use sampling_engine::SamplingParams;
use sampling_engine::watermark::WatermarkingConfig;

use crate::Request;
use crate::definitions::{self, Expected, Memory};

/// Counting a case takes another run of the reference, so a setting's count stops here.
const ENOUGH: u32 = 30;
/// Each setting must have had an effect in one of this many steps, up to [`ENOUGH`] times.
const STEPS_PER_EFFECT: u32 = 500;

/// Takes one setting out of a request's parameters.
type Removal = fn(&mut SamplingParams);

const SETTINGS: [(&str, Removal); 24] = [
    ("guidance_scale", |p| p.guidance_scale = None),
    ("negative_prompt_ids", |p| p.negative_prompt_ids = None),
    ("remove_invalid_values", |p| p.remove_invalid_values = None),
    ("sequence_bias", |p| p.sequence_bias = None),
    ("encoder_input_ids", |p| p.encoder_input_ids = None),
    ("encoder_no_repeat_ngram_size", |p| p.encoder_no_repeat_ngram_size = None),
    ("encoder_repetition_penalty", |p| p.encoder_repetition_penalty = None),
    ("penalty_slope", |p| p.penalty_slope = None),
    ("exponential_decay_length_penalty", |p| p.exponential_decay_length_penalty = None),
    ("return_timestamps", |p| p.return_timestamps = None),
    ("max_initial_timestamp_index", |p| p.max_initial_timestamp_index = None),
    ("tfs_over_survivors", |p| p.tfs_over_survivors = None),
    ("xtc_spared_ids", |p| p.xtc_spared_ids = None),
    ("xtc_spares_ends", |p| p.xtc_spares_ends = None),
    ("min_total_tokens", |p| p.min_total_tokens = None),
    ("the green list", |p| {
        if let Some(WatermarkingConfig::GreenList(_)) = p.watermarking_config {
            p.watermarking_config = None;
        }
    }),
    ("SynthID", |p| {
        if let Some(WatermarkingConfig::SynthId(_)) = p.watermarking_config {
            p.watermarking_config = None;
        }
    }),
    ("watermark_config", |p| p.watermark_config = None),
    ("watermarking", |p| p.watermarking = None),
    ("return_entropy", |p| p.return_entropy = None),
    // These three have an effect only through the entropy, as the judge asks for no logprobs.
    ("logprobs_mode", |p| p.logprobs_mode = None),
    ("temp_scaled_logprobs", |p| p.temp_scaled_logprobs = None),
    ("top_p_normalized_logprobs", |p| p.top_p_normalized_logprobs = None),
    ("return_sampling_mask", |p| p.return_sampling_mask = None),
];

/// For each setting, the steps in which the reference expects something else without it.
#[derive(Default)]
pub struct Coverage(BTreeMap<&'static str, u32>);

impl Coverage {
    /// `expected` is what the reference gave for the other arguments.
    pub fn count(
        &mut self,
        logits: &[f32],
        request: &Request,
        memory: Memory,
        expected: &Expected,
    ) {
        for (name, remove) in SETTINGS {
            let count = self.0.entry(name).or_default();
            let mut without = request.clone();
            remove(&mut without.params);
            if *count == ENOUGH || without.params == request.params {
                continue;
            }
            let is_same = definitions::sample(logits, &without, memory)
                .is_ok_and(|other| other.has_results_of(expected));
            *count += u32::from(!is_same);
        }
    }

    /// Panics with the settings that had too few effects in this many steps.
    pub fn assert_is_complete(&self, steps: u32) {
        println!("effects: {:?}", self.0);
        let least = (steps / STEPS_PER_EFFECT).min(ENOUGH);
        let is_rare = |name: &&str| self.0.get(name).copied().unwrap_or(0) < least;
        let rare: Vec<&str> = SETTINGS.iter().map(|setting| setting.0).filter(is_rare).collect();
        assert!(rare.is_empty(), "{rare:?} had fewer than {least} effects");
    }
}
