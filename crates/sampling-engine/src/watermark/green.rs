//! The detector of green lists, from Kirchenbauer et al., ["A Watermark for Large Language
//! Models"](https://arxiv.org/abs/2301.10226) (2023).

use sampling_ops::backend::{GreenSet, is_allowed};
use sampling_params::GreenList;

use super::Detection;

/// The z-score above which transformers calls a text marked.
const LEAST_MARKED_SCORE: f64 = 3.0;

/// Counts the green tokens. In a text with no mark, each token is green with a chance of `greenlist_ratio`, so the
/// count is nearly normal.
pub(super) fn detect(config: &GreenList, tokens: &[u32], width: usize) -> Detection {
    // A shuffle is costly, so the places are sorted by the token before them, and one shuffle serves each run.
    let mut places = Vec::from_iter(config.context_width..tokens.len());
    places.sort_unstable_by_key(|&place| (tokens[place - 1], tokens[place], place));
    // A pair that comes again is green exactly if it was before, so only its first place is evidence.
    places.dedup_by_key(|&mut place| (tokens[place - 1], tokens[place]));
    let mut evidence = vec![None; tokens.len()];
    for run in places.chunk_by(|&a, &b| tokens[a - 1] == tokens[b - 1]) {
        GreenSet::after(config, tokens[run[0] - 1], width).with_bitmask(|green| {
            for &place in run {
                evidence[place] = Some(f64::from(is_allowed(Some(green), tokens[place])));
            }
        });
    }

    let found = Detection::of(evidence);
    let hits = found.score;
    let mut score = 0.0;
    let mut p_value = 1.0;
    if found.scored > 0 {
        let count = found.scored as f64;
        let ratio = config.greenlist_ratio;
        score = (hits - ratio * count) / (count * ratio * (1.0 - ratio)).sqrt();
        p_value = libm::erfc(score / 2f64.sqrt()) / 2.0;
    }
    Detection {
        hits: Some(hits as usize),
        score,
        p_value: Some(p_value),
        watermarked: Some(score > LEAST_MARKED_SCORE),
        ..found
    }
}
