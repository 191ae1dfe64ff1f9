//! The definitions of docs/parameters.md in f64, by sorting, sharing no arithmetic with the library.
//!
//! Each logit carries a bound on what f32 rounding could have done to it. A decision inside those
//! bounds is a near-tie.

mod masks;
mod selectors;
mod stages;

use std::collections::BTreeMap;

use sampling_engine::{Generator, Stage};

use crate::Request;
pub use selectors::Memory;

/// The relative error of a few f32 operations.
const ROUNDING: f64 = 2.5e-7;
/// The relative error of a probability, even from exact logits.
const NEAR_TIE: f64 = 2e-6;

pub struct Expected {
    /// The final logits of the survivors, and their error bounds.
    pub survivors: BTreeMap<u32, (f64, f64)>,
    pub token: u32,
    pub cut_is_near_tie: bool,
    pub draw_is_near_tie: bool,
    /// The stages that changed the row.
    pub effective: Vec<Stage>,
    /// The selector's state once the token is committed.
    pub memory: Memory,
}

#[derive(Clone, Copy, PartialEq)]
struct Token {
    id: u32,
    z: f64,
    error: f64,
    /// The raw logit, the bias, the two counts and the repeat. Tokens equal in these always tie.
    origin: (f32, f64, bool, usize, usize),
}

/// The survivors, by rank.
struct Row {
    tokens: Vec<Token>,
    vocab_size: usize,
    near_tie: bool,
}

/// `Err` has the start of the row's error message.
pub fn sample(logits: &[f32], request: &Request, memory: Memory) -> Result<Expected, String> {
    if let Some(id) = logits.iter().position(|z| z.is_nan()) {
        return Err(format!("the logit of token {id} is NaN"));
    }
    let tokens = masks::apply(logits, request);
    let mut row = Row { tokens, vocab_size: logits.len(), near_tie: false };
    if row.tokens.is_empty() {
        return Err("no token".into());
    }
    row.rank();

    let params = &request.params;
    let is_greedy =
        params.temperature.unwrap_or(1.0) < 1e-5 && params.dynatemp_max.unwrap_or(0.0) == 0.0;
    let mut order = params.order.clone().unwrap_or(stages::DEFAULT_ORDER.to_vec());
    let is_listed = order.contains(&Stage::Temperature);
    let runs_last = if is_listed { params.temperature_last == Some(true) } else { is_greedy };
    if runs_last {
        order.retain(|&stage| stage != Stage::Temperature);
        order.push(Stage::Temperature);
    }

    let mut effective = Vec::new();
    for stage in order {
        let before: Vec<f64> = row.tokens.iter().map(|token| token.z).collect();
        row.apply(stage, request);
        row.rank();
        if !row.tokens.iter().map(|token| token.z).eq(before) {
            effective.push(stage);
        }
        // Greedy decoding reports the logit that it chose by.
        if is_greedy && stage == Stage::Temperature {
            break;
        }
    }

    let before = row.probabilities_by_id();
    row.select(params, memory);
    let (token, draw_is_near_tie) = row.draw(request);
    Ok(Expected {
        survivors: row.tokens.iter().map(|token| (token.id, (token.z, token.error))).collect(),
        token,
        cut_is_near_tie: row.near_tie,
        draw_is_near_tie,
        effective,
        memory: memory.after(params, before[&token], row.probabilities_by_id()[&token]),
    })
}

impl Row {
    fn rank(&mut self) {
        self.tokens.sort_by(|a, b| b.z.partial_cmp(&a.z).unwrap().then(a.id.cmp(&b.id)));
    }

    fn log_probabilities(&self) -> Vec<f64> {
        let depths = || self.tokens.iter().map(|token| token.z - self.tokens[0].z);
        let log_total = depths().skip(1).map(f64::exp).sum::<f64>().ln_1p();
        depths().map(|depth| depth - log_total).collect()
    }

    fn probabilities(&self) -> Vec<f64> {
        self.log_probabilities().into_iter().map(f64::exp).collect()
    }

    /// Each with its relative error.
    fn probabilities_by_id(&self) -> BTreeMap<u32, (f64, f64)> {
        let slack = self.slack();
        let entry = |(token, p): (&Token, f64)| (token.id, (p, slack + self.depth_error(token)));
        self.tokens.iter().zip(self.probabilities()).map(entry).collect()
    }

    fn entropy(&self) -> f64 {
        self.log_probabilities().into_iter().map(|log| -log * log.exp()).sum()
    }

    /// The error of z − max.
    fn depth_error(&self, token: &Token) -> f64 {
        let first = &self.tokens[0];
        if token.origin == first.origin {
            return 0.0;
        }
        token.error + first.error + ROUNDING * (first.z - token.z)
    }

    /// How far rounding can move a sum of probabilities, relative to itself.
    fn slack(&self) -> f64 {
        let errors = self.tokens.iter().zip(self.probabilities());
        NEAR_TIE + errors.map(|(token, p)| 2.0 * p * self.depth_error(token)).sum::<f64>()
    }

    fn keep(&mut self, count: usize) {
        if count >= self.tokens.len() {
            return;
        }
        let (kept, dropped) = self.tokens.split_at(count);
        let is_close =
            |a: &Token, b: &Token| a.origin != b.origin && (a.z - b.z).abs() <= a.error + b.error;
        self.near_tie |= kept.iter().any(|token| is_close(token, &dropped[0]))
            || dropped.iter().any(|token| is_close(token, &kept[count - 1]));
        self.tokens.truncate(count);
    }

    /// How many tokens have ln p of at least `least`, which may be off by `error`.
    fn count_from(&mut self, least: f64, error: f64) -> usize {
        let logs = self.log_probabilities();
        let is_close =
            |(token, log): (&Token, &f64)| (log - least).abs() <= error + self.depth_error(token);
        self.near_tie |= self.tokens.iter().zip(&logs).any(is_close);
        logs.iter().filter(|&&log| log >= least).count()
    }

    /// How many running sums of `terms` pass `is_within` the `limit`, which may be off by `error`.
    fn count_sums(
        &mut self,
        terms: &[f64],
        limit: f64,
        error: f64,
        is_within: fn(&f64, &f64) -> bool,
    ) -> usize {
        let (mut sum, mut count) = (0.0, 0);
        for term in terms {
            sum += term;
            self.near_tie |= (sum - limit).abs() <= error;
            count += usize::from(is_within(&sum, &limit));
        }
        count
    }

    fn draw(&self, request: &Request) -> (u32, bool) {
        let tokens = self.probabilities_by_id();
        let mut blocks = BTreeMap::new();
        for (id, (probability, _)) in &tokens {
            *blocks.entry(id / 256).or_insert(0.0) += probability;
        }
        let (block, block_margin) = race(blocks, request.noise(0));
        let in_block = tokens.range(block * 256..(block + 1) * 256).map(|(id, p)| (id % 256, p.0));
        let (place, token_margin) = race(in_block, request.noise(1));
        let token = block * 256 + place;
        (token, block_margin.min(token_margin) < 2.0 * tokens[&token].1)
    }
}

fn uniform(noise: Generator, index: u32) -> f64 {
    ((f64::from(noise.word(index)) + 0.5) / 2f64.powi(32)).min(1.0 - 2f64.powi(-24))
}

/// The winner, and its relative lead.
fn race(entrants: impl IntoIterator<Item = (u32, f64)>, noise: Generator) -> (u32, f64) {
    let score = |(index, mass): (u32, f64)| (index, mass / -(1.0 - uniform(noise, index)).ln());
    let mut scores: Vec<(u32, f64)> = entrants.into_iter().map(score).collect();
    scores.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    (scores[0].0, scores.get(1).map_or(1.0, |second| 1.0 - second.1 / scores[0].1))
}
