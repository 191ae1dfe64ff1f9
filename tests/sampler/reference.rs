//! The definitions of docs/parameters.md in f64, by sorting, sharing no arithmetic with the library.

use std::collections::BTreeMap;

use sampling_engine::{Generator, SamplingParams, Stage};

/// A decision this close, relative to the numbers compared, can go either way in f32.
const NEAR_TIE: f64 = 2e-6;

pub struct Expected {
    /// The final logits of the survivors.
    pub survivors: BTreeMap<u32, f64>,
    pub token: u32,
    /// The largest magnitude that a logit went through, which bounds its rounding.
    pub magnitude: f64,
    pub cut_is_near_tie: bool,
    pub draw_is_near_tie: bool,
}

#[derive(Clone, Copy)]
struct Token {
    id: u32,
    z: f64,
    /// The raw logit, the bias, and the two counts. Tokens equal in these tie in any precision.
    origin: (f32, f32, bool, usize),
}

struct Row {
    tokens: Vec<Token>,
    magnitude: f64,
    near_tie: bool,
}

/// `Err` has the start of the row's error message.
pub fn sample(
    logits: &[f32],
    params: &SamplingParams,
    prompt: &[u32],
    output: &[u32],
    noise: impl Fn(u8) -> Generator,
) -> Result<Expected, String> {
    if let Some(id) = logits.iter().position(|z| z.is_nan()) {
        return Err(format!("the logit of token {id} is NaN"));
    }
    let mut row = Row { tokens: masked(logits, params), magnitude: 0.0, near_tie: false };
    if row.tokens.is_empty() {
        return Err("no token".into());
    }

    let temperature = f64::from(params.temperature.unwrap_or(1.0));
    let is_greedy = temperature < f64::from(1e-5f32);
    let default_order =
        vec![Stage::Penalties, Stage::Temperature, Stage::TopK, Stage::TopP, Stage::MinP];
    let mut order = params.order.clone().unwrap_or(default_order);
    let is_listed = order.contains(&Stage::Temperature);
    let runs_last = if is_listed { params.temperature_last == Some(true) } else { is_greedy };
    if runs_last {
        order.retain(|&stage| stage != Stage::Temperature);
        order.push(Stage::Temperature);
    }

    let min_keep = params.min_keep.unwrap_or(1);
    let mut greedy_choice = None;
    for stage in order {
        row.rank();
        match stage {
            Stage::Penalties => row.penalize(params, prompt, output),
            Stage::Temperature if is_greedy => {
                row.keep(1);
                greedy_choice = Some(row.tokens.clone());
            }
            Stage::Temperature => row.divide(temperature),
            Stage::TopK => row.keep(params.top_k.filter(|&k| k > 0).unwrap_or(usize::MAX)),
            Stage::TopP => row.top_p(params.top_p.unwrap_or(1.0).into(), min_keep),
            Stage::MinP => row.min_p(params.min_p.unwrap_or(0.0).into(), min_keep),
            _ => {}
        }
    }
    // Greedy decoding reports the logit that it chose by.
    row.tokens = greedy_choice.unwrap_or(row.tokens);
    row.rank();
    let (token, draw_is_near_tie) = row.draw(noise);
    Ok(Expected {
        survivors: row.tokens.iter().map(|token| (token.id, token.z)).collect(),
        token,
        magnitude: row.magnitude,
        cut_is_near_tie: row.near_tie,
        draw_is_near_tie,
    })
}

fn masked(logits: &[f32], params: &SamplingParams) -> Vec<Token> {
    let mut tokens = Vec::new();
    for (id, &raw) in (0..).zip(logits) {
        let bias =
            params.logit_bias.as_ref().and_then(|bias| bias.get(&id)).copied().unwrap_or(0.0);
        let is_allowed = params.allowed_token_ids.as_ref().is_none_or(|ids| ids.contains(&id));
        let is_banned = params.banned_token_ids.as_ref().is_some_and(|ids| ids.contains(&id));
        if is_allowed && !is_banned && raw != f32::NEG_INFINITY && bias != f32::NEG_INFINITY {
            tokens.push(Token {
                id,
                z: f64::from(raw) + f64::from(bias),
                origin: (raw, bias, false, 0),
            });
        }
    }
    if tokens.iter().any(|token| token.z == f64::INFINITY) {
        tokens.retain(|token| token.z == f64::INFINITY);
        tokens.iter_mut().for_each(|token| (token.z, token.origin.1) = (0.0, 0.0));
    }
    tokens
}

impl Row {
    fn rank(&mut self) {
        self.tokens.sort_by(|a, b| b.z.partial_cmp(&a.z).unwrap().then(a.id.cmp(&b.id)));
        self.magnitude =
            self.tokens.iter().map(|token| token.z.abs()).fold(self.magnitude, f64::max);
    }

    /// How far rounding can move a logit, or a probability relative to itself.
    fn slack(&self) -> f64 {
        NEAR_TIE * (1.0 + self.magnitude / 8.0)
    }

    fn probabilities(&self) -> Vec<f64> {
        let weights: Vec<f64> =
            self.tokens.iter().map(|token| (token.z - self.tokens[0].z).exp()).collect();
        let total: f64 = weights.iter().sum();
        weights.iter().map(|weight| weight / total).collect()
    }

    fn penalize(&mut self, params: &SamplingParams, prompt: &[u32], output: &[u32]) {
        let history = [prompt, output].concat();
        let start = history.len().saturating_sub(params.penalty_last_n.unwrap_or(usize::MAX));
        let counted_from =
            if params.penalize_prompt == Some(true) { start } else { start.max(prompt.len()) };
        let repetition = f64::from(params.repetition_penalty.unwrap_or(1.0));
        for token in self.tokens.iter_mut().filter(|token| history[start..].contains(&token.id)) {
            let count = history[counted_from..].iter().filter(|&&id| id == token.id).count();
            token.z = if token.z > 0.0 { token.z / repetition } else { token.z * repetition };
            self.magnitude = self.magnitude.max(token.z.abs());
            if count > 0 {
                token.z -= f64::from(params.frequency_penalty.unwrap_or(0.0)) * count as f64;
                token.z -= f64::from(params.presence_penalty.unwrap_or(0.0));
            }
            (token.origin.2, token.origin.3) = (true, count);
        }
    }

    fn divide(&mut self, temperature: f64) {
        self.tokens.iter_mut().for_each(|token| token.z /= temperature);
        self.magnitude /= temperature;
    }

    fn keep(&mut self, count: usize) {
        if count >= self.tokens.len() {
            return;
        }
        let (kept, dropped) = self.tokens.split_at(count);
        let is_close =
            |a: &Token, b: &Token| a.origin != b.origin && (a.z - b.z).abs() < self.slack();
        self.near_tie |= kept.iter().any(|token| is_close(token, &dropped[0]))
            || dropped.iter().any(|token| is_close(token, &kept[count - 1]));
        self.tokens.truncate(count);
    }

    fn top_p(&mut self, mass: f64, min_keep: usize) {
        if mass >= 1.0 {
            return;
        }
        let (mut count, mut sum) = (0, 0.0);
        for probability in self.probabilities() {
            count += 1;
            sum += probability;
            self.near_tie |= (sum - mass).abs() < self.slack();
            if sum >= mass {
                break;
            }
        }
        self.keep(count.max(min_keep));
    }

    fn min_p(&mut self, ratio: f64, min_keep: usize) {
        let (first, floor) = (self.tokens[0], self.tokens[0].z + ratio.ln());
        let is_close =
            |token: &Token| token.origin != first.origin && (token.z - floor).abs() < self.slack();
        self.near_tie |= self.tokens.iter().any(is_close);
        let probabilities = self.probabilities();
        self.keep(
            probabilities.iter().filter(|&&p| p >= ratio * probabilities[0]).count().max(min_keep),
        );
    }

    fn draw(&self, noise: impl Fn(u8) -> Generator) -> (u32, bool) {
        let tokens: BTreeMap<u32, f64> =
            self.tokens.iter().map(|token| token.id).zip(self.probabilities()).collect();
        let mut blocks = BTreeMap::new();
        for (id, probability) in &tokens {
            *blocks.entry(id / 256).or_insert(0.0) += probability;
        }
        let (block, block_margin) = race(blocks, noise(0));
        let in_block = tokens.range(block * 256..(block + 1) * 256).map(|(id, &p)| (id % 256, p));
        let (place, token_margin) = race(in_block, noise(1));
        (block * 256 + place, block_margin.min(token_margin) < self.slack())
    }
}

/// The winner, and its relative lead.
fn race(entrants: impl IntoIterator<Item = (u32, f64)>, noise: Generator) -> (u32, f64) {
    let score = |(index, mass): (u32, f64)| {
        let u = ((f64::from(noise.word(index)) + 0.5) / 2f64.powi(32)).min(1.0 - 2f64.powi(-24));
        (index, mass / -(1.0 - u).ln())
    };
    let mut scores: Vec<(u32, f64)> = entrants.into_iter().map(score).collect();
    scores.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    (scores[0].0, scores.get(1).map_or(1.0, |second| 1.0 - second.1 / scores[0].1))
}
