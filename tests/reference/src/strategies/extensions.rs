//! The settings that a full request has beyond masks, stages and selectors.
//!
//! Each extension also sets what it needs in order to have an effect, and drops what it excludes.

use std::ops::Range;

use candle_core::{DType, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::watermark::{ContextScope, GreenList, KeyedGumbel, SynthId};
use sampling_engine::{LogprobsMode, Stage};

use super::{Row, leaders};
use crate::{GONE, Request};

/// Adds some related settings to a request.
type Extension = fn(&mut Dice<'_>, &mut Request);

/// Each extension, after the share of the full requests that have it. They apply in this order.
const EXTENSIONS: [(f64, Extension); 17] = [
    (0.08, timestamps),
    (0.08, guidance),
    (0.04, repair),
    (0.07, sequence_bias),
    (0.06, source_ngrams),
    (0.06, source_penalty),
    (0.06, penalty_slope),
    (0.07, length_decay),
    (0.06, survivor_tail_free),
    (0.05, xtc_spared_ids),
    (0.05, xtc_spares_ends),
    (0.05, min_total_tokens),
    (0.06, green_list),
    (0.07, synth_id),
    (0.1, keyed_draw),
    (0.1, entropy),
    (0.06, sampling_mask),
];
/// The place of `repair` in [`EXTENSIONS`].
const REPAIR: usize = 2;

/// How many extensions there are.
pub const EXTENSION_COUNT: usize = EXTENSIONS.len();

/// Extends requests for one row of logits.
#[derive(Clone, Debug)]
pub struct Extender {
    logits: Tensor,
    /// The ids of the row's first ranks, which edits favour.
    leaders: Vec<u32>,
    has_invalid_values: bool,
}

impl Extender {
    /// An extender for this row.
    pub fn new(logits: &Tensor) -> Self {
        let values = crate::values(logits);
        Self {
            logits: logits.clone(),
            leaders: leaders(&values),
            has_invalid_values: values.iter().any(|value| !value.is_finite()),
        }
    }

    /// The share of the requests that should have the extension with this index.
    pub(super) fn chance(&self, index: usize) -> f64 {
        // Repair does nothing to most rows, so it is likelier on the others.
        if index == REPAIR && self.has_invalid_values { 0.25 } else { EXTENSIONS[index].0 }
    }

    /// Gives `request` each extension that has a seed. There are [`EXTENSION_COUNT`] places.
    pub fn extend(&self, mut request: Request, seeds: &[Option<u64>]) -> Request {
        let room = request.params.max_tokens.map(|most| most - request.output.len());
        for ((_, extension), &seed) in EXTENSIONS.iter().zip(seeds) {
            if let Some(seed) = seed {
                extension(&mut Dice { rng: StdRng::seed_from_u64(seed), row: self }, &mut request);
            }
        }
        request.keep_running(room);
        avoid_disputed_corners(&mut request);
        request
    }
}

/// Keeps out the combinations in which the library departs from the definitions' order of steps.
fn avoid_disputed_corners(request: &mut Request) {
    let p = &mut request.params;
    let has_timestamps = p.return_timestamps == Some(true);
    // By the definitions, the length decay and the timestamp rules directly follow `penalties`. The
    // library runs them after a leading `dry` too, and before a `penalties` that does not lead.
    if has_timestamps || p.exponential_decay_length_penalty.is_some() {
        p.dry_multiplier = None;
        if let Some(order) = &mut p.order {
            order.sort_by_key(|&stage| stage != Stage::Penalties);
        }
    }
    // By the definitions, the timestamp rules can remove a forced token. The library skips them.
    if has_timestamps {
        p.forced_first_token_id = None;
        p.forced_last_token_id = None;
    }
}

/// The random choices of one extension.
struct Dice<'a> {
    rng: StdRng,
    row: &'a Extender,
}

impl Dice<'_> {
    fn width(&self) -> u32 {
        self.row.logits.elem_count() as u32
    }

    fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
        *values.choose(&mut self.rng).unwrap()
    }

    /// Mostly in `usual`, and sometimes one of the `ends`.
    fn number(&mut self, usual: Range<f32>, ends: &[f32]) -> f32 {
        if self.chance(0.85) { self.rng.random_range(usual) } else { self.one_of(ends) }
    }

    /// Mostly one of the first three ranks, which histories are full of.
    fn id(&mut self) -> u32 {
        let leaders = &self.row.leaders;
        match self.rng.random_range(0..10) {
            0..6 => self.one_of(&leaders[..3]),
            6..9 => self.one_of(leaders),
            _ => self.rng.random_range(0..self.width()),
        }
    }

    fn ids(&mut self, lengths: Range<usize>) -> Vec<u32> {
        (0..self.rng.random_range(lengths)).map(|_| self.id()).collect()
    }

    fn ensure_stop_token(&mut self, request: &mut Request) {
        if request.params.stop_token_ids.is_none() {
            request.params.stop_token_ids = Some(vec![self.id()]);
        }
    }

    fn perhaps_set_source(&mut self, request: &mut Request) {
        if self.chance(0.6) {
            request.params.encoder_input_ids = Some(self.ids(0..20));
        }
    }

    /// Turns XTC on, with a threshold that several tokens are likely to reach.
    fn ensure_xtc(&mut self, request: &mut Request) {
        request.params.xtc_probability = Some(1.0);
        request.params.xtc_threshold = Some(self.number(0.0..0.03, &[0.0]));
    }
}

fn timestamps(dice: &mut Dice<'_>, request: &mut Request) {
    let width = dice.width();
    // With few timestamps, their sum is often below the best other token.
    let most_timestamps = dice.one_of(&[width, width.min(20)]);
    let no_timestamps = width - 1 - dice.rng.random_range(0..most_timestamps);
    let timestamp_count = width - 1 - no_timestamps;
    let p = &mut request.params;
    p.return_timestamps = Some(dice.chance(0.95));
    p.no_timestamps_token_id = Some(no_timestamps);
    p.stop_token_ids = Some(vec![dice.rng.random_range(0..=no_timestamps)]);
    if dice.chance(0.8) {
        p.max_initial_timestamp_index =
            Some(dice.rng.random_range(0..=timestamp_count as usize / 2));
    }

    request.output.clear();
    for _ in 0..dice.one_of(&[0, 0, 0, 1, 2, 2, 3, 5]) {
        let is_timestamp = timestamp_count > 0 && dice.chance(0.5);
        let ids = if is_timestamp { no_timestamps + 1..width } else { 0..no_timestamps + 1 };
        request.output.push(dice.rng.random_range(ids));
    }
}

fn guidance(dice: &mut Dice<'_>, request: &mut Request) {
    request.params.guidance_scale = Some(dice.number(-1.0..4.0, &[0.0, 1.0, 10.0]));
    if request.prompt.is_empty() || dice.chance(0.4) {
        request.params.negative_prompt_ids = Some(dice.ids(1..4));
    }
    let row = Row::random(dice.width() as usize, &mut dice.rng);
    let dtype = dice.one_of(&[dice.row.logits.dtype(), DType::F32]);
    request.unconditional = Some(row.tensor(dtype));
    // Repair must also meet a NaN that only the second row has.
    if dice.chance(0.15) {
        request.params.remove_invalid_values = Some(true);
    }
}

fn repair(dice: &mut Dice<'_>, request: &mut Request) {
    request.params.remove_invalid_values = Some(dice.chance(0.95));
}

fn sequence_bias(dice: &mut Dice<'_>, request: &mut Request) {
    // The whole history can be a match, unless it has an id that is past the vocabulary.
    let history = request.history();
    let mut entries: Vec<(Vec<u32>, f32)> = Vec::new();
    for _ in 0..dice.rng.random_range(1..6) {
        let ending = &history[history.len().saturating_sub(dice.rng.random_range(1..4))..];
        let ids = match (dice.rng.random_range(0..4), entries.last()) {
            (0, Some((earlier, _))) => earlier.clone(),
            (1, _) if ending.iter().all(|&id| id < dice.width()) => [ending, &[dice.id()]].concat(),
            _ => dice.ids(1..4),
        };
        entries.push((ids, dice.number(-8.0..8.0, &[GONE])));
    }
    request.params.sequence_bias = Some(entries);
}

fn source_ngrams(dice: &mut Dice<'_>, request: &mut Request) {
    request.params.encoder_no_repeat_ngram_size = Some(dice.one_of(&[0, 1, 1, 2, 2, 2, 3, 4]));
    dice.perhaps_set_source(request);
}

fn source_penalty(dice: &mut Dice<'_>, request: &mut Request) {
    request.params.encoder_repetition_penalty = Some(dice.number(0.5..2.5, &[1.0]));
    dice.perhaps_set_source(request);
}

fn penalty_slope(dice: &mut Dice<'_>, request: &mut Request) {
    let length = request.history().len();
    let p = &mut request.params;
    p.penalty_slope = Some(dice.number(0.0..1.0, &[0.0, 1.0]));
    p.repetition_penalty = Some(dice.rng.random_range(0.5..2.5));
    if dice.chance(0.8) {
        p.penalty_last_n = Some(dice.rng.random_range(1..length + 4));
    }
}

fn length_decay(dice: &mut Dice<'_>, request: &mut Request) {
    dice.ensure_stop_token(request);
    let start = dice.rng.random_range(0..=request.output.len() / 2);
    let factor = dice.number(0.8..1.4, &[1.0, 0.1, 2.0]);
    request.params.exponential_decay_length_penalty = Some((start, factor));
}

fn survivor_tail_free(dice: &mut Dice<'_>, request: &mut Request) {
    request.params.tfs_over_survivors = Some(dice.chance(0.95));
    request.params.tfs = Some(dice.number(0.5..1.0, &[0.0, 1.0, 0.2]));
}

fn xtc_spared_ids(dice: &mut Dice<'_>, request: &mut Request) {
    dice.ensure_xtc(request);
    request.params.xtc_spared_ids = Some(dice.ids(1..3));
}

fn xtc_spares_ends(dice: &mut Dice<'_>, request: &mut Request) {
    dice.ensure_xtc(request);
    dice.ensure_stop_token(request);
    request.params.xtc_spares_ends = Some(dice.chance(0.95));
    request.params.min_tokens = None;
}

fn min_total_tokens(dice: &mut Dice<'_>, request: &mut Request) {
    dice.ensure_stop_token(request);
    request.keep_running(None);
    let more = dice.one_of(&[0, 1, 1, 2, 9]);
    request.params.min_total_tokens = Some(request.history().len() + more);
}

fn green_list(dice: &mut Dice<'_>, request: &mut Request) {
    let any_key = dice.rng.random();
    let mut config = GreenList::new(dice.one_of(&[any_key, any_key, 15_485_863, u64::MAX]));
    let any_ratio = dice.rng.random_range(0.001..0.999);
    config.greenlist_ratio = dice.one_of(&[any_ratio, 0.25, 0.7]);
    config.bias = dice.number(-2.0..6.0, &[0.0]);
    config.context_width = dice.one_of(&[1, 1, 2, 20]);
    request.params.watermarking_config = Some(config.into());
}

fn synth_id(dice: &mut Dice<'_>, request: &mut Request) {
    // The bound on the rounding error grows with each key, and says little after many more.
    let keys: Vec<i64> = (0..dice.rng.random_range(1..9)).map(|_| dice.rng.random()).collect();
    let mut config = SynthId::new(dice.rng.random_range(2..6), keys);
    config.sampling_table_size = dice.one_of(&[1, 7, 1000, 1024, 65_536]);
    config.sampling_table_seed = dice.rng.random();
    config.context_history_size = dice.one_of(&[0, 1, 2, 5, 1024]);
    config.skip_first_ngram_calls = dice.chance(0.3);
    request.params.watermarking_config = Some(config.into());
}

fn keyed_draw(dice: &mut Dice<'_>, request: &mut Request) {
    let mut config = KeyedGumbel::new(dice.rng.random());
    config.context_width = dice.one_of(&[1, 1, 2, 2, 3, 4, 5, 9]);
    config.deduplicate_contexts =
        dice.one_of(&[ContextScope::None, ContextScope::SingleTurn, ContextScope::All]);
    config.deduplicate_contexts_max_history = dice.one_of(&[None, Some(1), Some(2), Some(5)]);
    let p = &mut request.params;
    p.watermark_config = Some(config);
    p.watermarking = dice.one_of(&[None, None, Some(true), Some(false), Some(false)]);
    if p.watermarking != Some(false) {
        p.watermarking_config = None;
        p.mirostat = None;
        p.adaptive_target = None;
    }
    if dice.chance(0.8) {
        request.attempt = 0;
    }
}

fn entropy(dice: &mut Dice<'_>, request: &mut Request) {
    use LogprobsMode::*;
    let p = &mut request.params;
    p.return_entropy = Some(true);
    let modes =
        [RawLogprobs, RawLogprobs, RawLogprobs, RawLogits, ProcessedLogprobs, ProcessedLogits];
    p.logprobs_mode = Some(dice.one_of(&modes));
    p.temp_scaled_logprobs = Some(dice.chance(0.7));
    p.top_p_normalized_logprobs = Some(dice.chance(0.5));
    if p.top_p_normalized_logprobs == Some(true) {
        p.top_p = Some(dice.number(0.3..1.0, &[0.0, 1.0]));
    }
}

fn sampling_mask(_: &mut Dice<'_>, request: &mut Request) {
    request.params.return_sampling_mask = Some(true);
}
