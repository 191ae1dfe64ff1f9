//! The green list, SynthID and the keyed Gumbel draw.

use sampling_engine::watermark::{
    ContextScope, GreenList, KeyedGumbel, SynthId, WatermarkingConfig,
};

use super::generators::{mersenne_twister, philox};
use super::{FAR_DOWN, NEAR_TIE, ROUNDING, Row, Token};
use crate::Request;

impl Row {
    /// Applies the request's green list or SynthID, if it has one.
    pub fn mark(&mut self, request: &Request) {
        match &request.params.watermarking_config {
            None => return,
            Some(WatermarkingConfig::GreenList(config)) => {
                self.favour_green(config, &request.history());
            }
            Some(WatermarkingConfig::SynthId(config)) => self.synth_id(config, &request.output),
            Some(other) => panic!("the reference lacks {other:?}"),
        }
        self.rank();
    }

    fn favour_green(&mut self, config: &GreenList, history: &[u32]) {
        if history.len() < config.context_width {
            return;
        }
        let product = u128::from(config.hashing_key) * u128::from(history[history.len() - 1]);
        let seed = (product % u128::from(u64::MAX)) as u64;
        let width = self.vocab_size;
        let size = (width as f64 * config.greenlist_ratio).floor() as usize;
        let mut ids: Vec<u32> = (0..width as u32).collect();
        for (place, word) in (0..size).zip(mersenne_twister(seed)) {
            ids.swap(place, place + word as usize % (width - place));
        }
        let green = &mut ids[..size];
        green.sort_unstable();
        for token in self.tokens.iter_mut().filter(|token| green.binary_search(&token.id).is_ok()) {
            token.z += f64::from(config.bias);
            token.error += ROUNDING * token.z.abs();
            token.origin.mark_bits = 1;
        }
    }

    fn synth_id(&mut self, config: &SynthId, output: &[u32]) {
        let width = config.ngram_len - 1;
        let padded = [&vec![0; width], output].concat();
        let context_at = |position: usize| &padded[position..position + width];
        let now = output.len();
        let first_marked = if config.skip_first_ngram_calls { width } else { 0 };
        let mut remembered = (first_marked..now).rev().take(config.context_history_size);
        if now < first_marked || remembered.any(|earlier| context_at(earlier) == context_at(now)) {
            return;
        }

        let table: Vec<u32> =
            mersenne_twister(config.sampling_table_seed).take(config.sampling_table_size).collect();
        let bit = |id: u32, key: i64| {
            let values = context_at(now).iter().map(|&id| i64::from(id)).chain([id.into(), key]);
            let hash = values.fold(1i64, |hash, value| {
                hash.wrapping_add(value).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1)
            });
            table[hash.rem_euclid(table.len() as i64) as usize] % 2 == 1
        };

        // From here on z is ln p, and an error leaves out what all tokens have in common.
        let errors: Vec<f64> = self.tokens.iter().map(|token| self.depth_error(token)).collect();
        let logs = self.log_probabilities();
        for ((token, log), error) in self.tokens.iter_mut().zip(logs).zip(errors) {
            token.z = log;
            token.error = error + ROUNDING * log.abs();
        }
        for &key in &config.keys {
            for token in &mut self.tokens {
                let own = u128::from(bit(token.id, key));
                token.origin.mark_bits = token.origin.mark_bits << 1 | own;
            }
            play_round(&mut self.tokens);
        }
        let normalizer_error = NEAR_TIE + mass_and_error(self.tokens.iter()).1;
        for token in &mut self.tokens {
            token.error += normalizer_error;
            token.is_far_down = token.z < FAR_DOWN;
        }
    }

    /// The token of the keyed draw and whether it is a near-tie, unless the draw is a plain one.
    pub fn keyed_draw(&self, request: &Request) -> Option<(u32, bool)> {
        let config = request.params.watermark_config.as_ref()?;
        if request.params.watermarking == Some(false) || request.attempt > 0 {
            return None;
        }
        let context = &request.output[request.output.len().checked_sub(config.context_width)?..];
        if is_repeat(config, context, request) {
            return None;
        }

        let uniform = keyed_uniforms(config.key, context);
        let entrant = |token: &Token| {
            let noise = -(-uniform(token.id).ln()).ln();
            let error = token.error + NEAR_TIE + ROUNDING * (token.z.abs() + noise.abs());
            Token { z: token.z - self.tokens[0].z + noise, error, ..*token }
        };
        let mut race = Row { tokens: self.tokens.iter().map(entrant).collect(), ..*self };
        race.rank();
        let winner = race.tokens[0];
        let is_close = |other: &Token| winner.z - other.z <= winner.error + other.error;
        Some((winner.id, race.tokens[1..].iter().any(is_close)))
    }
}

/// One key's round of SynthID: ln p gains ln(g + m), where g is the token's newest bit and m is
/// the mass of the tokens whose bit is 0.
///
/// If the logs of those tokens are off by a on average, and the others' by b, then ln m is off by
/// (1 − m) · (a − b). A token takes the share m / (g + m) of that.
fn play_round(tokens: &mut [Token]) {
    let has_won = |token: &Token| token.origin.mark_bits % 2 == 1;
    let (mass, losers_error) = mass_and_error(tokens.iter().filter(|token| !has_won(token)));
    let (winners_mass, winners_error) =
        mass_and_error(tokens.iter().filter(|token| has_won(token)));
    let mass_error = winners_mass * (losers_error + winners_error) + NEAR_TIE;
    for token in tokens {
        let factor = if has_won(token) { 1.0 + mass } else { mass };
        let share = if has_won(token) { mass / factor } else { 1.0 };
        token.z = (token.z + factor.ln()).max(f32::MIN.into());
        token.error += share * mass_error + ROUNDING * (1.0 + token.z.abs());
    }
}

/// The total probability of tokens whose z is ln p, and their mean error under it.
fn mass_and_error<'a>(tokens: impl Iterator<Item = &'a Token>) -> (f64, f64) {
    let mut mass = 0.0;
    let mut weighted_errors = 0.0;
    for token in tokens {
        mass += token.z.exp();
        weighted_errors += token.z.exp() * token.error;
    }
    (mass, if mass > 0.0 { weighted_errors / mass } else { 0.0 })
}

/// Whether `context` also stands before one of the scope's latest tokens.
fn is_repeat(config: &KeyedGumbel, context: &[u32], request: &Request) -> bool {
    let scope = match config.deduplicate_contexts {
        ContextScope::None => Vec::new(),
        ContextScope::SingleTurn => request.output.clone(),
        ContextScope::All => request.history(),
        other => panic!("the reference lacks {other:?}"),
    };
    let searched = config.deduplicate_contexts_max_history.unwrap_or(usize::MAX);
    (0..scope.len()).rev().take(searched).any(|position| scope[..position].ends_with(context))
}

/// Each token's U after `context`, by the token's id.
fn keyed_uniforms(key: u64, context: &[u32]) -> impl Fn(u32) -> f64 {
    let low = key as u32;
    let high = (key >> 32) as u32;
    let mut state = [0x574D_4358, context.len() as u32, 0, 0];
    for offset in (0..context.len()).step_by(4) {
        for (lane, word) in state.iter_mut().enumerate() {
            *word ^= context.get(offset + lane).copied().unwrap_or(u32::MAX - lane as u32);
        }
        state = philox(state, [low ^ offset as u32, high]);
    }
    move |id| {
        let counter = [id / 4, state[0], state[1], state[2]];
        let word = philox(counter, [low ^ state[3], high ^ 0x574D_544B])[id as usize % 4];
        let uniform = f64::from((word >> 8) + 1) / (2f64.powi(24) + 1.0);
        f64::from(uniform as f32)
    }
}
