//! The detector of SynthID, from Dathathri et al., ["Scalable watermarking for identifying large
//! language model outputs"](https://doi.org/10.1038/s41586-024-08025-4) (2024).

use std::collections::HashMap;

use sampling_ops::backend::Tournament;
use sampling_params::SynthId;

use super::Detection;

/// Takes the mean of the tokens' bits over all the keys. In a text with no mark, each bit is a fair coin.
pub(super) fn detect(config: &SynthId, tokens: &[u32]) -> Detection {
    let tournament = Tournament::new(config);
    let width = config.ngram_len - 1;
    let mut latest_place_of_context = HashMap::new();
    let mut evidence = vec![None; tokens.len()];
    let mut hits = 0;
    for place in width..tokens.len() {
        let earlier = latest_place_of_context.insert(&tokens[place - width..place], place);
        // The sampler did not mark a token whose context had come shortly before.
        if earlier.is_some_and(|earlier| place - earlier <= config.context_history_size) {
            continue;
        }
        let hash = Tournament::token_hash(tournament.context_hash(&tokens[..place]), tokens[place]);
        let ones: usize = config.keys.iter().map(|&key| tournament.bit(hash, key) as usize).sum();
        hits += ones;
        evidence[place] = Some(ones as f64 / config.keys.len() as f64);
    }
    let found = Detection::of(evidence);
    let bits = (found.scored * config.keys.len()).max(1);
    Detection { hits: Some(hits), score: hits as f64 / bits as f64, ..found }
}
