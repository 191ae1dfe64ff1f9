//! Aaronson's watermark, as vLLM has it: the draw's noise comes from a key and the last tokens.

use std::collections::HashSet;

use sampling_ops::backend::KeyedNoise;
use sampling_params::{ContextScope, KeyedGumbel};

use super::{Detection, context_at};
use crate::masks::history::History;

/// A context that has been seen would bring the same noise, and so the same token, again.
pub(super) fn noise(config: &KeyedGumbel, history: &History) -> Option<KeyedNoise> {
    let (width, output) = (config.context_width, &history.output);
    let context = &output[output.len().checked_sub(width)?..];
    let scope = match config.deduplicate_contexts {
        ContextScope::None => 0,
        ContextScope::All => history.len(),
        _ => output.len(),
    };
    let searched = scope.min(
        config
            .deduplicate_contexts_max_history
            .map_or(usize::MAX, |most| most.saturating_add(width)),
    );
    let is_same = |window: &[u32]| window[0] == context[0] && window == context;
    let is_repeat = history.with_latest(searched, |latest| {
        latest[..latest.len().saturating_sub(1)].windows(width).any(is_same)
    });
    (!is_repeat).then(|| KeyedNoise::new(config.key, context))
}

pub(super) fn detect(config: &KeyedGumbel, tokens: &[u32]) -> Detection {
    let (width, mut seen) = (config.context_width, HashSet::new());
    let evidence = |place: usize| {
        let noise = || KeyedNoise::new(config.key, &context_at(tokens, place, width, u32::MAX));
        seen.insert(&tokens[place.saturating_sub(width)..place])
            .then(|| -(-f64::from(noise().uniform(tokens[place]))).ln_1p())
    };
    let found = Detection::of((0..tokens.len()).map(evidence).collect());
    // The upper tail of a sum of so many exponentials.
    let terms = (0..found.scored)
        .map(|count| count as f64)
        .map(|count| count * found.score.ln() - libm::lgamma(count + 1.0));
    let largest = terms.clone().fold(f64::MIN, f64::max);
    let tail =
        (largest - found.score + terms.map(|term| (term - largest).exp()).sum::<f64>().ln()).exp();
    let p_value = if found.scored == 0 { 1.0 } else { tail.min(1.0) };
    Detection { p_value: Some(p_value), watermarked: Some(p_value <= 0.01), ..found }
}
