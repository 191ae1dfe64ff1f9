//! The definitions of docs/parameters.md in f64, by sorting, sharing no arithmetic with the library.
//!
//! Each logit carries a bound on what f32 rounding could have done to it. A decision inside those
//! bounds is a near-tie.

mod amendments;
mod entropy;
mod generators;
mod masks;
mod processors;
mod selectors;
mod stages;
mod watermarks;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use sampling_engine::{Generator, SamplingParams, Stage};

use crate::Request;
use entropy::Entropy;
pub use selectors::Memory;

/// The relative error of a few f32 operations.
const ROUNDING: f64 = 2.5e-7;
/// The relative error of a probability, even from exact logits.
const NEAR_TIE: f64 = 2e-6;
/// After SynthID, f32 can lose a probability whose log is below this. Such a token must only
/// survive and be far down.
const FAR_DOWN: f64 = -60.0;

pub struct Expected {
    /// The range that each survivor's final logit must be in.
    pub survivors: BTreeMap<u32, RangeInclusive<f64>>,
    pub token: u32,
    pub entropy: Option<Entropy>,
    pub sampling_mask: Option<Vec<u32>>,
    /// With guidance, the tokens that the model reads for the second row.
    pub unconditional_tokens: Option<Vec<u32>>,
    pub cut_is_near_tie: bool,
    pub draw_is_near_tie: bool,
    /// The stages that changed the row.
    pub effective: Vec<Stage>,
    /// The selector's state once the token is committed.
    pub memory: Memory,
    /// The survivors' final logits by rank, with no bounds.
    logits: Vec<(u32, f64)>,
}

impl Expected {
    /// Whether a caller would see the same in both.
    pub fn has_results_of(&self, other: &Self) -> bool {
        self.logits == other.logits
            && self.token == other.token
            && self.entropy.map(|it| it.value) == other.entropy.map(|it| it.value)
            && self.sampling_mask == other.sampling_mask
            && self.unconditional_tokens == other.unconditional_tokens
    }
}

/// A row that has no token to draw.
pub struct Failure {
    /// The start of the row's error message.
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
struct Token {
    id: u32,
    z: f64,
    /// A bound on how far the library's z can be from this one.
    error: f64,
    /// Whether SynthID left it below [`FAR_DOWN`], where `error` does not bound z from below.
    is_far_down: bool,
    origin: Origin,
}

impl Token {
    fn range(&self) -> RangeInclusive<f64> {
        if self.is_far_down {
            return f32::MIN.into()..=FAR_DOWN.max(self.z + self.error);
        }
        self.z - self.error..=self.z + self.error
    }
}

/// All that a token's logit was computed from. Tokens that are equal in this always tie.
#[derive(Clone, Copy, Default, PartialEq)]
struct Origin {
    raw: f32,
    /// Its logprob in the unconditional row.
    unconditional: f64,
    bias: f64,
    is_in_source: bool,
    /// The factor of the repetition penalty, or 0 if it is not in the penalties' window.
    repetition: f64,
    /// The count of the frequency and presence penalties.
    count: usize,
    /// The length of the repeat that DRY penalised.
    repeat_length: usize,
    is_raised_stop: bool,
    /// Whether it is green, or its bit for each of SynthID's keys.
    mark_bits: u128,
}

/// The survivors, by rank.
#[derive(Clone)]
struct Row {
    tokens: Vec<Token>,
    vocab_size: usize,
    near_tie: bool,
}

/// Every change to a logit stops at the largest finite f32.
fn saturated(z: f64) -> f64 {
    z.clamp(f32::MIN.into(), f32::MAX.into())
}

fn is_greedy(params: &SamplingParams) -> bool {
    params.temperature.unwrap_or(1.0) < 1e-5 && params.dynatemp_max.unwrap_or(0.0) == 0.0
}

/// The stages in their order. Those of a greedy request end before `temperature`.
fn order(params: &SamplingParams) -> Vec<Stage> {
    let mut order = params.order.clone().unwrap_or(stages::DEFAULT_ORDER.to_vec());
    if params.temperature_last == Some(true) && order.contains(&Stage::Temperature) {
        order.retain(|&stage| stage != Stage::Temperature);
        order.push(Stage::Temperature);
    }
    let runs = |&stage: &Stage| !(is_greedy(params) && stage == Stage::Temperature);
    order.into_iter().take_while(runs).collect()
}

/// What one step of `request` must give.
pub fn sample(logits: &[f32], request: &Request, memory: Memory) -> Result<Expected, Failure> {
    let params = &request.params;
    let mut row = masked(logits, request)?;
    let mut effective = Vec::new();

    let order = order(params);
    let after_penalties =
        order.iter().position(|&stage| stage == Stage::Penalties).map_or(0, |place| place + 1);
    row.favour_source(request);
    row.run(&order[..after_penalties], request, &mut effective);
    row.raise_stop_tokens(request);
    row.place_timestamps(request);
    row.check_has_token()?;
    row.run(&order[after_penalties..], request, &mut effective);
    row.mark(request);

    let mut before_greedy_choice = None;
    if is_greedy(params) {
        before_greedy_choice = Some(row.clone());
        row.run(&[Stage::Temperature], request, &mut effective);
    }
    let before = row.probabilities_by_id();
    let is_blurred = row.is_blurred();
    row.select(params, memory);
    let (token, draw_is_near_tie) = row.keyed_draw(request).unwrap_or_else(|| row.draw(request));

    let survivors: BTreeMap<_, _> =
        row.tokens.iter().map(|token| (token.id, token.range())).collect();
    let wants_mask = params.return_sampling_mask == Some(true);
    Ok(Expected {
        token,
        entropy: entropy::reported(logits, before_greedy_choice.as_ref().unwrap_or(&row), params),
        sampling_mask: wants_mask.then(|| survivors.keys().copied().collect()),
        survivors,
        unconditional_tokens: request.guidance_scale().map(|_| unconditional_tokens(request)),
        cut_is_near_tie: row.near_tie,
        draw_is_near_tie: draw_is_near_tie || is_blurred,
        effective,
        memory: memory.after(params, before[&token], row.probabilities_by_id()[&token]),
        logits: row.tokens.iter().map(|token| (token.id, token.z)).collect(),
    })
}

/// The row after guidance, repair, the masks and the bias.
fn masked(logits: &[f32], request: &Request) -> Result<Row, Failure> {
    let tokens = amendments::apply(logits, request);
    if let Some(id) = tokens.iter().position(|token| token.z.is_nan()) {
        // A guided row is NaN as a whole, so its error can name any token.
        let rest =
            if request.guidance_scale().is_some() { String::new() } else { format!("{id} is NaN") };
        return Err(Failure { message: format!("the logit of token {rest}") });
    }
    let row = Row::new(masks::apply(&tokens, request), logits.len());
    row.check_has_token()?;
    Ok(row)
}

/// The negative prompt, which by default is the prompt's last token, and then the output.
fn unconditional_tokens(request: &Request) -> Vec<u32> {
    let last_of_prompt = Vec::from_iter(request.prompt.last().copied());
    let negative_prompt = request.params.negative_prompt_ids.clone().unwrap_or(last_of_prompt);
    [negative_prompt, request.output.clone()].concat()
}

impl Row {
    fn new(tokens: Vec<Token>, vocab_size: usize) -> Self {
        let mut row = Self { tokens, vocab_size, near_tie: false };
        row.rank();
        row
    }

    fn check_has_token(&self) -> Result<(), Failure> {
        if self.tokens.is_empty() { Err(Failure { message: "no token".into() }) } else { Ok(()) }
    }

    /// Applies `stages`, and adds those that changed the row to `effective`.
    fn run(&mut self, stages: &[Stage], request: &Request, effective: &mut Vec<Stage>) {
        for &stage in stages {
            let before: Vec<f64> = self.tokens.iter().map(|token| token.z).collect();
            self.apply(stage, request);
            self.rank();
            self.near_tie |= self.is_blurred();
            if !self.tokens.iter().map(|token| token.z).eq(before) {
                effective.push(stage);
            }
        }
    }

    /// Saturates the logits, and sorts the tokens. It follows every change to the logits.
    fn rank(&mut self) {
        for token in &mut self.tokens {
            token.z = saturated(token.z);
        }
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

    /// Whether rounding can move a token by whole nats, up to where it has a real chance. That happens
    /// near `f32::MAX`, where repair puts +∞, and the other bounds assume small errors.
    fn is_blurred(&self) -> bool {
        const NEGLIGIBLE_DEPTH: f64 = 30.0;
        self.tokens.iter().any(|token| {
            let error = self.depth_error(token);
            error > 1.0 && self.tokens[0].z - token.z - error < NEGLIGIBLE_DEPTH
        })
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
