//! Mirostat and adaptive-p, with their state.

use std::f64::consts::LN_2;

use sampling_engine::SamplingParams;

use super::stages::or;
use super::{NEAR_TIE, ROUNDING, Row};

#[derive(Clone, Copy)]
pub struct Memory {
    pub mu: f64,
    pub mu_error: f64,
    sum: f64,
    sum_error: f64,
    weight: f64,
}

impl Memory {
    pub fn new(params: &SamplingParams) -> Self {
        let weight = 1.0 / (1.0 - or(params.adaptive_decay, 0.9));
        let (mu, sum) =
            (2.0 * or(params.mirostat_tau, 5.0), or(params.adaptive_target, 0.0) * weight);
        Self { mu, mu_error: 0.0, sum, sum_error: 0.0, weight }
    }

    /// From the token's probability and its relative error, before the selector and after it.
    pub fn after(self, params: &SamplingParams, before: (f64, f64), after: (f64, f64)) -> Self {
        let (p, error) = if params.mirostat_renormalize == Some(true) { after } else { before };
        let (eta, decay) = (or(params.mirostat_eta, 0.1), or(params.adaptive_decay, 0.9));
        let mu = self.mu - eta * (-p.log2() - or(params.mirostat_tau, 5.0));
        Self {
            mu,
            mu_error: self.mu_error + 2.0 * eta * error + NEAR_TIE * (1.0 + mu.abs()),
            sum: before.0 + decay * self.sum,
            sum_error: self.sum_error + before.0 * before.1,
            weight: 1.0 + decay * self.weight,
        }
    }
}

impl Row {
    pub fn select(&mut self, params: &SamplingParams, memory: Memory) {
        match (params.mirostat, params.adaptive_target) {
            (Some(1), _) => self.mirostat_1(memory),
            (Some(2), _) => {
                let count = self.count_from(-memory.mu * LN_2, self.slack() + memory.mu_error);
                self.keep(count.max(1));
            }
            (_, Some(target)) => self.adaptive(target.into(), memory),
            _ => {}
        }
    }

    fn mirostat_1(&mut self, memory: Memory) {
        // The fit reads the logits of the first 100 ranks, however far down they are.
        self.near_tie |= self.tokens.iter().take(100).any(|token| token.is_far_down);
        let (mut products, mut squares, mut blur) = (0.0, 0.0, 0.0);
        for (pair, i) in self.tokens.windows(2).zip(1..100) {
            let t = (f64::from(i + 1) / f64::from(i)).ln();
            products += t * (pair[0].z - pair[1].z);
            squares += t * t;
            blur += t * (pair[0].error + pair[1].error);
        }
        if products == 0.0 {
            return;
        }
        let size = self.vocab_size as f64;
        let count = |s: f64, mu: f64| {
            let e = s - 1.0;
            let ratio = if e == 0.0 { size.ln().recip() } else { e / (1.0 - size.powf(-e)) };
            ((ratio * mu.exp2()).powf(s.recip()) as usize).clamp(1, self.tokens.len())
        };
        let s = products / squares;
        let (s_error, mu_error) = (blur / squares + NEAR_TIE * s, memory.mu_error + 4.0 * NEAR_TIE);
        let (kept, mut is_close) = (count(s, memory.mu), false);
        for (s_sign, mu_sign) in [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)] {
            is_close |= count(s + s_sign * s_error, memory.mu + mu_sign * mu_error) != kept;
        }
        self.near_tie |= is_close;
        self.keep(kept);
    }

    fn adaptive(&mut self, target: f64, memory: Memory) {
        let aim = (2.0 * target - memory.sum / memory.weight).clamp(0.0, 1.0);
        let probabilities = self.probabilities_by_id();
        for token in &mut self.tokens {
            let (p, error) = probabilities[&token.id];
            let d = (p - aim).abs() / 0.3;
            token.z = 5.0 - 10.0 * d * d / (1.0 + d);
            token.is_far_down = false;
            token.error = 34.0 * (p * error + memory.sum_error / memory.weight + 4.0 * ROUNDING);
        }
        self.rank();
    }
}
