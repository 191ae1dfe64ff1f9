//! SynthID, from Dathathri et al., "Scalable watermarking for identifying large language model outputs" (2024).

use std::collections::HashMap;

use rand_mt::Mt;
use sampling_params::SynthId;

use super::{Detection, context_at};

pub(crate) struct Tournament {
    config: SynthId,
    /// The table's bits.
    table: Vec<u32>,
}

fn hashed(hash: i64, value: i64) -> i64 {
    hash.wrapping_add(value).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1)
}

impl Tournament {
    pub(super) fn new(config: &SynthId) -> Self {
        let mut noise = Mt::new(config.sampling_table_seed as u32);
        let word = |_| (0..32).fold(0, |word, bit| word | (noise.next_u32() & 1) << bit);
        Self {
            config: config.clone(),
            table: (0..config.sampling_table_size.div_ceil(32)).map(word).collect(),
        }
    }

    fn context_hash(&self, output: &[u32], place: usize) -> i64 {
        context_at(output, place, self.config.ngram_len - 1, 0)
            .into_iter()
            .map(i64::from)
            .fold(1, hashed)
    }

    /// The bit of a token, whose hash has its context in it, for one key.
    #[inline]
    fn bit(&self, hash: i64, key: i64) -> u32 {
        let (hash, size) = (hashed(hash, key), self.config.sampling_table_size);
        let place = if size.is_power_of_two() {
            hash as usize & (size - 1)
        } else {
            hash.rem_euclid(size as i64) as usize
        };
        self.table[place / 32] >> (place % 32) & 1
    }

    fn is_marked(&self, output: &[u32]) -> bool {
        let (width, now) = (self.config.ngram_len - 1, output.len());
        let first = if self.config.skip_first_ngram_calls { width } else { 0 };
        let back = |place: usize, steps: usize| place.checked_sub(steps).map_or(0, |at| output[at]);
        let is_same =
            |earlier: usize| (1..=width).all(|steps| back(earlier, steps) == back(now, steps));
        now >= first
            && !(first.max(now.saturating_sub(self.config.context_history_size))..now).any(is_same)
    }

    pub(super) fn reshape(&self, output: &[u32], ids: &[u32], logits: &mut [f32]) {
        if !self.is_marked(output) {
            return;
        }
        let (context, max) = (
            self.context_hash(output, output.len()),
            logits.iter().copied().fold(f32::MIN, f32::max),
        );
        let token = |(&id, &logit): (&u32, &f32)| {
            (hashed(context, id.into()), f64::from((logit - max).exp()), 0.0)
        };
        // Each token's hash, its weight, and its bit for the latest key.
        let mut tokens: Vec<(i64, f64, f64)> = ids.iter().zip(&*logits).map(token).collect();
        let total: f64 = tokens.iter().map(|token| token.1).sum();
        for &key in &self.config.keys {
            tokens.iter_mut().for_each(|(hash, _, bit)| *bit = self.bit(*hash, key).into());
            let losers =
                tokens.iter().map(|(_, weight, bit)| weight * (1.0 - bit)).sum::<f64>() / total;
            tokens.iter_mut().for_each(|(_, weight, bit)| *weight *= *bit + losers);
        }
        logits
            .iter_mut()
            .zip(tokens)
            .for_each(|(logit, token)| *logit = ((token.1 / total).ln() as f32).max(f32::MIN));
    }

    pub(super) fn detect(&self, tokens: &[u32]) -> Detection {
        let (width, keys, mut latest, mut hits) =
            (self.config.ngram_len - 1, &self.config.keys, HashMap::new(), 0);
        let evidence = |place: usize| {
            let earlier = latest.insert(&tokens[place.checked_sub(width)?..place], place);
            earlier
                .is_none_or(|earlier| place - earlier > self.config.context_history_size)
                .then_some(())?;
            let hash = hashed(self.context_hash(tokens, place), tokens[place].into());
            let bits: usize = keys.iter().map(|&key| self.bit(hash, key) as usize).sum();
            hits += bits;
            Some(bits as f64 / keys.len() as f64)
        };
        let found = Detection::of((0..tokens.len()).map(evidence).collect());
        Detection {
            hits: Some(hits),
            score: hits as f64 / (found.scored * keys.len()).max(1) as f64,
            ..found
        }
    }
}
