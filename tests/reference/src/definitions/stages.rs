//! The stages, on a row that is sorted by rank.

use sampling_engine::Stage::{self, *};

use super::{NEAR_TIE, ROUNDING, Row, Token, saturated, uniform};
use crate::Request;

#[rustfmt::skip]
pub const DEFAULT_ORDER: [Stage; 15] = [
    Penalties, Dry, Temperature, TopNSigma, TopH, TopK, TopP, TopA, MinP, Tfs, EtaCutoff,
    EpsilonCutoff, TypicalP, Smoothing, Xtc,
];

pub fn or(value: Option<f32>, default: f32) -> f64 {
    value.unwrap_or(default).into()
}

impl Row {
    pub fn apply(&mut self, stage: Stage, request: &Request) {
        let params = &request.params;
        let min_keep = params.min_keep.unwrap_or(1);
        let on =
            |value: Option<f32>, off: &[f32]| value.filter(|v| !off.contains(v)).map(f64::from);
        let (first, slack) = (self.log_probabilities()[0], self.slack());
        let count = match stage {
            Penalties => return self.penalize(request),
            Dry => return self.dry(request),
            Temperature => return self.temperature(request),
            TopK => return self.keep(params.top_k.filter(|&k| k > 0).unwrap_or(usize::MAX)),
            TypicalP => {
                return on(params.typical_p, &[1.0])
                    .into_iter()
                    .for_each(|mass| self.typical(mass, min_keep));
            }
            Smoothing => {
                return self
                    .smooth(or(params.smoothing_factor, 0.0), or(params.smoothing_curve, 1.0));
            }
            Xtc => return self.xtc(request, min_keep),
            TopNSigma => on(params.top_n_sigma, &[0.0]).map(|n| self.top_n_sigma(n)),
            TopH => on(params.top_h, &[0.0, 1.0]).map(|h| self.top_h(h)),
            TopP => on(params.top_p, &[1.0])
                .map(|mass| 1 + self.count_sums(&self.probabilities(), mass, slack, f64::lt)),
            TopA => on(params.top_a, &[0.0]).map(|a| self.count_from(a.ln() + 2.0 * first, slack)),
            MinP => {
                on(params.min_p, &[0.0]).map(|ratio| self.count_from(ratio.ln() + first, NEAR_TIE))
            }
            Tfs => on(params.tfs, &[1.0]).map(|share| {
                if params.tfs_over_survivors == Some(true) {
                    self.survivor_tail_free(share)
                } else {
                    self.tail_free(share)
                }
            }),
            EtaCutoff => on(params.eta_cutoff, &[0.0]).map(|eta| {
                let entropy = self.entropy();
                self.count_from(eta.ln().min(eta.sqrt().ln() - entropy), slack * (1.0 + entropy))
            }),
            EpsilonCutoff => {
                on(params.epsilon_cutoff, &[0.0]).map(|least| self.count_from(least.ln(), slack))
            }
            other => panic!("the reference lacks {other}"),
        };
        self.keep(count.unwrap_or(usize::MAX).max(min_keep));
    }

    fn penalize(&mut self, request: &Request) {
        let (params, history) = (&request.params, request.history());
        let start = history.len().saturating_sub(params.penalty_last_n.unwrap_or(usize::MAX));
        let counted_from = if params.penalize_prompt == Some(true) {
            start
        } else {
            start.max(request.prompt.len())
        };
        let repetition = or(params.repetition_penalty, 1.0);
        let (frequency, presence) =
            (or(params.frequency_penalty, 0.0), or(params.presence_penalty, 0.0));
        if (repetition, frequency, presence) == (1.0, 0.0, 0.0) {
            return;
        }
        let slope = or(params.penalty_slope, 1.0);
        let newer_length = params.penalty_last_n.map_or(usize::MAX, |window| window / 2);
        let newer_half = &history[history.len().saturating_sub(newer_length)..];
        for token in self.tokens.iter_mut().filter(|token| history[start..].contains(&token.id)) {
            let is_sloped = slope < 1.0 && !newer_half.contains(&token.id);
            let repetition = if is_sloped { 1.0 + (repetition - 1.0) * slope } else { repetition };
            let count = history[counted_from..].iter().filter(|&&id| id == token.id).count();
            token.z = if token.z > 0.0 { token.z / repetition } else { token.z * repetition };
            let sizes = token.z.abs() + frequency.abs() * count as f64 + presence.abs();
            token.error = token.error * repetition.max(repetition.recip()) + ROUNDING * sizes;
            if is_sloped {
                // The sloped factor is itself rounded.
                token.error += ROUNDING * token.z.abs();
            }
            // The product saturates before anything is subtracted from it.
            token.z = saturated(token.z);
            if count > 0 {
                token.z -= frequency * count as f64 + presence;
            }
            token.origin.repetition = repetition;
            token.origin.count = count;
        }
    }

    fn dry(&mut self, request: &Request) {
        let (params, history) = (&request.params, request.history());
        let window =
            &history[history.len().saturating_sub(params.dry_last_n.unwrap_or(usize::MAX))..];
        let (multiplier, allowed) =
            (or(params.dry_multiplier, 0.0), params.dry_allowed_length.unwrap_or(2));
        let is_breaker =
            |id: &u32| params.dry_breaker_ids.iter().flatten().any(|breaker| breaker == id);
        for token in
            self.tokens.iter_mut().filter(|token| multiplier > 0.0 && window.contains(&token.id))
        {
            let repeats = |length: &usize| {
                let extended = [&window[window.len() - length..], &[token.id]].concat();
                window.windows(length + 1).any(|run| run == extended && !run.iter().any(is_breaker))
            };
            if let Some(length) = (allowed..window.len()).rev().find(repeats) {
                let exponent = (length - allowed) as f64 * or(params.dry_base, 1.75).ln();
                let penalty = multiplier * exponent.exp();
                token.error += ROUNDING * (token.z.abs() + penalty * (2.0 + exponent));
                token.z -= penalty;
                token.origin.repeat_length = length;
            }
        }
    }

    fn temperature(&mut self, request: &Request) {
        let params = &request.params;
        let (min, max) = (or(params.dynatemp_min, 0.0), or(params.dynatemp_max, 0.0));
        let (mut temperature, mut error) = (or(params.temperature, 1.0), 0.0);
        if max > 0.0 {
            if self.tokens.len() == 1 {
                return;
            }
            let at = |entropy: f64| {
                let flatness = (entropy / (self.tokens.len() as f64).ln()).clamp(0.0, 1.0);
                min + (max - min) * flatness.powf(or(params.dynatemp_exponent, 1.0))
            };
            let entropy = self.entropy();
            let blur = self.slack() * (0.1 + 2.0 * entropy);
            temperature = at(entropy);
            error = at(entropy + blur) - at(entropy - blur) + 4.0 * ROUNDING * temperature;
            self.near_tie |= (temperature - 1e-5).abs() <= error;
        }
        if temperature < f64::from(1e-5f32) {
            return self.keep(1);
        }
        let first = self.tokens[0];
        if (first.z / temperature).abs() > f32::MAX.into() {
            let shifted = |token: &Token| Token {
                z: token.z - first.z,
                error: self.depth_error(token),
                ..*token
            };
            self.tokens = self.tokens.iter().map(shifted).collect();
        }
        for token in self.tokens.iter_mut().filter(|_| temperature != 1.0 || max > 0.0) {
            token.z /= temperature;
            token.error =
                (token.error + token.z.abs() * error) / temperature + ROUNDING * token.z.abs();
        }
    }

    fn top_n_sigma(&mut self, n: f64) -> usize {
        let mean = |value: &dyn Fn(&Token) -> f64| {
            self.tokens.iter().map(value).sum::<f64>() / self.tokens.len() as f64
        };
        let centre = mean(&|token| token.z - self.tokens[0].z);
        let deviation = mean(&|token| (token.z - self.tokens[0].z - centre).powi(2)).sqrt();
        let error = mean(&|token| self.depth_error(token).powi(2)).sqrt() + NEAR_TIE * deviation;
        self.count_from(self.log_probabilities()[0] - n * deviation, n * error)
    }

    fn top_h(&mut self, h: f64) -> usize {
        let leading = Row { tokens: self.tokens.iter().take(100).copied().collect(), ..*self };
        let Some(second) = leading.tokens.get(1) else {
            return 1;
        };
        // In units of the second rank's probability, as even f64 underflows.
        let logs = leading.log_probabilities();
        let mut terms: Vec<f64> = logs.iter().map(|log| -log * (log - logs[1]).exp()).collect();
        if logs[1] < -100.0 {
            terms[0] = logs[1..].iter().map(|log| (log - logs[1]).exp()).sum();
        }
        let entropy: f64 = terms.iter().sum();
        let error = entropy * (leading.slack() + 4.0 * leading.depth_error(second));
        self.count_sums(&terms, h * entropy, error, f64::le)
    }

    fn tail_free(&mut self, share: f64) -> usize {
        self.count_bends(self.vocab_size, share).map_or(usize::MAX, |within| 1 + within)
    }

    /// KoboldCpp's rule keeps k ranks, for the least k ≥ 1 whose running sum number k + 1 is past
    /// the share. It keeps all if there is no such sum.
    fn survivor_tail_free(&mut self, share: f64) -> usize {
        let sums = self.tokens.len().saturating_sub(2);
        let least = self.count_bends(self.tokens.len(), share).map(|within| within.max(1));
        least.filter(|&k| k < sums).unwrap_or(usize::MAX)
    }

    /// Over this many ranks, how many running sums of the second differences of p are within
    /// `share` of their total. There is no count if the total is 0.
    fn count_bends(&mut self, ranks: usize, share: f64) -> Option<usize> {
        let mut p = self.probabilities();
        let blur: f64 = self.tokens.iter().zip(&p).map(|(token, p)| 8.0 * p * token.error).sum();
        let error = blur + NEAR_TIE * p[0];
        p.resize(ranks, 0.0);
        let bends: Vec<f64> = p.windows(3).map(|p| (p[0] - 2.0 * p[1] + p[2]).abs()).collect();
        let total: f64 = bends.iter().sum();
        if total == 0.0 {
            return None;
        }
        Some(self.count_sums(&bends, share * total, error, f64::le))
    }

    fn typical(&mut self, mass: f64, min_keep: usize) {
        let (entropy, slack) = (self.entropy(), self.slack());
        let by_rank = self.tokens.clone();
        let mut order: Vec<(Token, f64)> =
            by_rank.iter().copied().zip(self.log_probabilities()).collect();
        for (token, log) in &mut order {
            token.error = self.depth_error(token) + slack * (1.0 + entropy);
            token.z = -(-*log - entropy).abs();
        }
        order.sort_by(|(a, _), (b, _)| b.z.partial_cmp(&a.z).unwrap().then(a.id.cmp(&b.id)));
        let probabilities: Vec<f64> = order.iter().map(|(_, log)| log.exp()).collect();
        let count = 1 + self.count_sums(&probabilities, mass, slack, f64::lt);
        self.tokens = order.into_iter().map(|(token, _)| token).collect();
        self.keep(count.max(min_keep));

        let kept: std::collections::HashSet<u32> =
            self.tokens.iter().map(|token| token.id).collect();
        self.tokens = by_rank.into_iter().filter(|token| kept.contains(&token.id)).collect();
    }

    fn smooth(&mut self, factor: f64, curve: f64) {
        let (square, cube) = (factor * (3.0 - curve) / 2.0, factor * (curve - 1.0) / 2.0);
        let first = self.tokens[0];
        let smoothed = |token: &Token| {
            let d = (token.z - first.z).max(-1e12);
            let z = first.z - square * d * d + cube * d * d * d;
            // Rounding cannot move a depth that is well past the floor.
            let is_floored = token.z - first.z + self.depth_error(token) < d;
            let blur = if is_floored { 0.0 } else { self.depth_error(token) };
            let reach = d.abs() + blur;
            let slope = 2.0 * square.abs() * reach + 3.0 * cube * reach * reach;
            Token {
                z,
                error: first.error + slope * (blur + ROUNDING * reach) + ROUNDING * z.abs(),
                ..*token
            }
        };
        if factor > 0.0 {
            self.tokens = self.tokens.iter().map(smoothed).collect();
        }
    }

    fn xtc(&mut self, request: &Request, min_keep: usize) {
        let threshold = or(request.params.xtc_threshold, 0.1);
        if uniform(request.noise(2), 0) >= or(request.params.xtc_probability, 0.0)
            || threshold > 0.5
        {
            return;
        }
        let removed = self.count_from(threshold.ln(), self.slack()).saturating_sub(1);
        if removed == 0 || self.tokens.len() - removed < min_keep {
            return;
        }
        // The cut finds a near-tie at its border, which also decides whether a spared token is in it.
        let all = self.tokens.clone();
        self.keep(removed);
        let is_spared = |token: &Token| {
            request.params.xtc_spared_ids.iter().flatten().any(|&id| id == token.id)
                || (request.params.xtc_spares_ends == Some(true) && request.is_stop_token(token.id))
        };
        let start = if self.tokens.iter().any(is_spared) { 0 } else { removed };
        self.tokens = all[start..].to_vec();
    }
}
