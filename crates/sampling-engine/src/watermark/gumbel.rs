//! The detector of Aaronson's watermark, as vLLM has it, in which a key and the last tokens give the draw's noise.

use std::collections::HashSet;
use std::iter::repeat_n;

use sampling_ops::backend::KeyedNoise;
use sampling_params::KeyedGumbel;

use super::Detection;

/// The p-value up to which vLLM calls a text marked.
const LARGEST_MARKED_P_VALUE: f64 = 0.01;
/// The id that stands for the tokens before a text's first.
const FILLER: u32 = u32::MAX;

/// Adds up −ln(1 − u), where u is each token's keyed uniform number. The marked draw favours tokens with a high u.
/// In a text with no mark, each term is exponential with mean 1.
pub(super) fn detect(config: &KeyedGumbel, tokens: &[u32]) -> Detection {
    let width = config.context_width;
    let mut seen_contexts = HashSet::new();
    let mut evidence = vec![None; tokens.len()];
    for (place, &token) in tokens.iter().enumerate() {
        let before = &tokens[place.saturating_sub(width)..place];
        // A context that comes again has the same noise, and so is no further evidence.
        if seen_contexts.insert(before) {
            let context: Vec<u32> =
                repeat_n(FILLER, width - before.len()).chain(before.iter().copied()).collect();
            let uniform = f64::from(KeyedNoise::new(config.key, &context).uniform(token));
            evidence[place] = Some(-(-uniform).ln_1p());
        }
    }
    let found = Detection::of(evidence);
    let p_value =
        if found.scored == 0 { 1.0 } else { chance_of_reaching(found.score, found.scored) };
    Detection {
        p_value: Some(p_value),
        watermarked: Some(p_value <= LARGEST_MARKED_P_VALUE),
        ..found
    }
}

/// The chance that `count` exponentials add up to `score` or more: e^−score · Σ scoreʲ / j!, for j below `count`.
/// The terms would overflow, so they are added as logarithms, relative to the largest.
fn chance_of_reaching(score: f64, count: usize) -> f64 {
    let log_terms = (0..count).map(|j| j as f64 * score.ln() - libm::lgamma(j as f64 + 1.0));
    let largest = log_terms.clone().fold(f64::MIN, f64::max);
    let relative_sum: f64 = log_terms.map(|log_term| (log_term - largest).exp()).sum();
    (largest - score + relative_sum.ln()).exp().min(1.0)
}
