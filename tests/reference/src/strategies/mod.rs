//! Random rows and settings.
//!
//! [`requests`] and [`cases`] have masks, stages and selectors. [`full_requests`] and
//! [`full_cases`] add every other setting that changes a row or the draw. Some of those take a row
//! off the GPU kernel, or need a second row of logits.

mod extensions;

use candle_core::{DType, Device, Tensor};
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use sampling_engine::{SamplingParams, Stage};
use serde_json::{Map, Value, json};

use crate::{Bitmask, GONE, Request};
pub use extensions::{EXTENSION_COUNT, Extender};

/// Mostly at the borders of SIMD lanes and blocks.
pub fn widths() -> impl Strategy<Value = usize> {
    prop_oneof![
        select(vec![
            1, 2, 3, 7, 8, 9, 15, 16, 17, 63, 65, 255, 256, 257, 511, 512, 513, 1024, 1025
        ]),
        1..600usize,
        2_000..14_000usize,
    ]
}

/// Those that logits can have.
pub fn dtypes() -> impl Strategy<Value = DType> {
    select(vec![DType::F32, DType::BF16, DType::F16])
}

#[derive(Clone, Copy, Debug)]
enum Shape {
    Bell,
    Peaked,
    Flat,
    Ascending,
    FewValues,
    MostlyRemoved,
}

/// The common shapes are listed twice.
const SHAPES: [Shape; 8] = {
    use Shape::*;
    [Bell, Bell, Peaked, Peaked, Flat, Ascending, FewValues, MostlyRemoved]
};
/// Adding −0 keeps the sign of a zero, so that rows hold both zeros.
const CENTRES: [f32; 4] = [-0.0, -0.0, 20.0, -40.0];
const SPECIALS: [f32; 3] = [f32::NAN, f32::INFINITY, GONE];

/// A recipe, so that a failure prints a line and not thousands of logits.
#[derive(Clone, Debug)]
pub struct Row {
    width: usize,
    shape: Shape,
    centre: f32,
    /// Written over a few logits.
    special: Option<f32>,
    seed: u64,
}

impl Row {
    /// A row of any shape, which has special values more often than one from [`rows`].
    fn random(width: usize, rng: &mut StdRng) -> Self {
        Self {
            width,
            shape: *SHAPES.choose(rng).unwrap(),
            centre: *CENTRES.choose(rng).unwrap(),
            special: SPECIALS.choose(rng).copied().filter(|_| rng.random_bool(0.25)),
            seed: rng.random(),
        }
    }

    /// The logits, on the test device.
    pub fn tensor(&self, dtype: DType) -> Tensor {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let mut logit = |id: usize| {
            let bell = (0..4).map(|_| rng.random_range(-2.5..2.5)).sum::<f32>();
            match self.shape {
                Shape::Bell => bell,
                Shape::Peaked => bell - 3.0 * rng.random_range(1e-9..1f32).ln(),
                Shape::Flat => 0.0,
                Shape::Ascending => 12.0 * id as f32 / self.width as f32,
                Shape::FewValues => (bell / 3.0).round(),
                Shape::MostlyRemoved if rng.random_bool(0.9) => GONE,
                Shape::MostlyRemoved => bell,
            }
        };
        let mut logits: Vec<f32> = (0..self.width).map(|id| logit(id) + self.centre).collect();
        for special in self.special.into_iter().cycle().take(3) {
            logits[rng.random_range(0..self.width)] = special;
        }
        let logits = Tensor::new(logits, &Device::Cpu).unwrap().to_dtype(dtype).unwrap();
        logits.to_device(&sampling_ops::test_device()).unwrap()
    }
}

/// Rows of every shape.
pub fn rows(width: usize) -> impl Strategy<Value = Row> {
    let shapes = select(SHAPES.to_vec());
    let centres = select(CENTRES.to_vec());
    let specials = weighted(0.1, select(SPECIALS.to_vec()));
    (shapes, centres, specials, any::<u64>()).prop_map(move |(shape, centre, special, seed)| Row {
        width,
        shape,
        centre,
        special,
        seed,
    })
}

/// Whole blocks are empty, full, sparse or half set.
fn bitmasks(width: u32) -> impl Strategy<Value = Bitmask> {
    any::<u64>().prop_map(move |seed| {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut words = vec![0; width.div_ceil(32) as usize + rng.random_range(0..3)];
        for block in words.chunks_mut(8) {
            let kind = rng.random_range(0..6);
            block.fill_with(|| match kind {
                0 => 0,
                1 => u32::MAX,
                2 => 1 << rng.random_range(0..32),
                _ => rng.random(),
            });
        }
        Bitmask(words)
    })
}

/// Each parameter is set with its own chance.
macro_rules! settings {
    ($($name:ident $chance:literal: $values:expr,)*) => {
        vec![$(weighted($chance, $values.prop_map(|value| (stringify!($name), json!(value)))).boxed()),*]
            .prop_map(|settings| {
                settings.into_iter().flatten().map(|(name, value)| (name.to_owned(), value)).collect::<Map<_, _>>()
            })
    };
}

/// Mostly in `usual`, and sometimes one of the `ends`.
fn number(usual: std::ops::Range<f32>, ends: &[f32]) -> impl Strategy<Value = f32> + use<> {
    prop_oneof![5 => usual, 1 => select(ends.to_vec())]
}

fn mask_settings(
    ids: &BoxedStrategy<u32>,
    common: &BoxedStrategy<u32>,
) -> impl Strategy<Value = Map<String, Value>> + use<> {
    let biases =
        prop_oneof![5 => (-8f32..8.0).prop_map(|bias| json!(bias)), 1 => Just(json!("-inf"))];
    settings! {
        allowed_token_ids 0.1: vec(ids.clone(), 1..60),
        banned_token_ids 0.2: vec(ids.clone(), 0..6),
        logit_bias 0.2: proptest::collection::btree_map(ids.clone(), biases, 0..6),
        bad_words_ids 0.15: vec(vec(common.clone(), 1..4), 0..5),
        no_repeat_ngram_size 0.15: 0..5usize,
        begin_banned_token_ids 0.2: vec(common.clone(), 0..3),
        forced_first_token_id 0.1: common.clone(),
        forced_last_token_id 0.1: common.clone(),
        stop_token_ids 0.3: vec(ids.clone(), 1..3),
        ignore_eos 0.3: any::<bool>(),
        ban_eos 0.2: any::<bool>(),
        min_tokens 0.5: 0..30usize,
        max_tokens 0.3: 1..4usize,
    }
}

fn stage_settings(
    common: &BoxedStrategy<u32>,
    width: usize,
) -> impl Strategy<Value = Map<String, Value>> + use<> {
    let names: Vec<&str> = Stage::DEFAULT_ORDER.iter().map(|stage| stage.name()).collect();
    settings! {
        repetition_penalty 0.3: 0.5f32..2.5,
        frequency_penalty 0.2: -0.5f32..1.5,
        presence_penalty 0.2: -1f32..2.0,
        penalty_last_n 0.3: 0..40usize,
        penalize_prompt 0.3: any::<bool>(),
        dry_multiplier 0.35: number(0.1..3.0, &[0.0]),
        dry_base 0.5: number(1.0..2.0, &[1.0]),
        dry_allowed_length 0.6: 1..3usize,
        dry_last_n 0.3: 0..40usize,
        dry_breaker_ids 0.3: vec(common.clone(), 0..2),
        temperature 0.6: number(0.2..5.0, &[0.0, 9e-6, 1.0, 0.02]),
        dynatemp_min 0.7: number(0.0..1.0, &[0.0]),
        dynatemp_max 0.15: number(1.0..4.0, &[0.0]),
        dynatemp_exponent 0.5: number(0.3..3.0, &[0.0]),
        top_n_sigma 0.15: number(0.3..5.0, &[0.0]),
        top_h 0.12: number(0.0..1.0, &[0.0, 1.0]),
        top_k 0.2: prop_oneof![3 => 0..12usize, 2 => 12..70usize, 2 => 0..width + 9],
        top_p 0.2: number(0.0..1.0, &[0.0, 1.0, 0.99]),
        top_a 0.12: number(0.0..1.0, &[0.0, 40.0, 1e-4]),
        min_p 0.2: number(0.0..0.5, &[0.0, 1.0, 1e-6]),
        tfs 0.12: number(0.5..1.0, &[0.0, 1.0, 0.2]),
        eta_cutoff 0.12: number(0.0..0.02, &[0.0, 1.0, 1e-6]),
        epsilon_cutoff 0.12: number(0.0..0.01, &[0.0, 1.0, 1e-6]),
        typical_p 0.15: number(0.0..1.0, &[0.0, 1.0, 0.99]),
        smoothing_factor 0.15: number(0.02..2.0, &[0.0]),
        smoothing_curve 0.6: number(1.0..5.0, &[3.0, 10.0]),
        xtc_probability 0.2: number(0.5..1.0, &[0.0, 1.0]),
        xtc_threshold 0.7: number(0.0..0.1, &[0.0, 0.4, 0.6]),
        min_keep 0.25: prop_oneof![5 => 1..20usize, 1 => 1..width + 9],
        order 0.6: subsequence(names, 12..=15).prop_shuffle(),
        temperature_last 0.2: any::<bool>(),
        mirostat 0.2: 1..3u8,
        mirostat_tau 0.7: number(0.5..8.0, &[0.0]),
        mirostat_eta 0.5: 0f32..1.0,
        mirostat_renormalize 0.5: any::<bool>(),
        adaptive_target 0.1: number(0.0..1.0, &[0.0, 1.0]),
        adaptive_decay 0.5: number(0.0..0.99, &[0.0, 0.99]),
    }
}

/// The ids of the first twelve ranks, and then of the row's ends. There are at least three.
fn leaders(logits: &[f32]) -> Vec<u32> {
    let width = logits.len() as u32;
    let mut leaders: Vec<u32> = (0..width).filter(|&id| logits[id as usize] > GONE).collect();
    leaders.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
    leaders.truncate(12);
    leaders.extend([0, width - 1, 0]);
    leaders
}

/// Requests with masks, stages and selectors. Edits matter most where they hit the leading tokens,
/// so ids favour those.
pub fn requests(logits: &Tensor) -> impl Strategy<Value = Request> + use<> {
    let logits = crate::values(logits);
    let width = logits.len() as u32;
    let leaders = leaders(&logits);
    // With so few tokens, histories repeat themselves.
    let common = select(leaders[..3].to_vec()).boxed();
    let ids = prop_oneof![select(leaders), 0..width].boxed();
    let history = prop_oneof![
        1 => Just(vec![]),
        6 => vec(prop_oneof![6 => common.clone(), 3 => ids.clone(), 1 => width..width + 2], 0..30),
    ];
    let settings = (mask_settings(&ids, &common), stage_settings(&common, logits.len()));
    let noise =
        (any::<u64>(), prop_oneof![Just(0), any::<u32>()], prop_oneof![Just(0), 0..1u32 << 24]);
    let bias = vec((ids, prop_oneof![5 => -8f32..8.0, 1 => Just(GONE)]), 1..5);
    let edits = (weighted(0.15, bitmasks(width)), weighted(0.15, bias));

    (settings, noise, edits, history.clone(), history).prop_map(
        |((masks, stages), (seed, stream, attempt), (bitmask, bias), prompt, output)| {
            let settings = masks.into_iter().chain(stages).chain([("seed".into(), json!(seed))]);
            let mut params: SamplingParams = serde_json::from_value(settings.collect()).unwrap();
            params.adaptive_target.take_if(|_| params.mirostat.is_some());
            let room = params.max_tokens;
            let mut request = Request {
                params,
                prompt,
                output,
                seed,
                stream,
                attempt,
                bitmask,
                bias: bias.unwrap_or_default(),
                unconditional: None,
            };
            request.keep_running(room);
            request
        },
    )
}

/// A row, and a request that suits it.
pub fn cases(width: usize, dtype: DType) -> impl Strategy<Value = (Row, Request)> {
    rows(width).prop_flat_map(move |row| (Just(row.clone()), requests(&row.tensor(dtype))))
}

/// Requests with every setting that changes a row or the draw, and with what a trainer asks for.
pub fn full_requests(logits: &Tensor) -> impl Strategy<Value = Request> + use<> {
    let extender = Extender::new(logits);
    let seed = |index| weighted(extender.chance(index), any::<u64>().no_shrink());
    let seeds: Vec<_> = (0..EXTENSION_COUNT).map(seed).collect();
    (requests(logits), seeds).prop_map(move |(request, seeds)| extender.extend(request, &seeds))
}

/// A row, and a [full request](full_requests) that suits it.
pub fn full_cases(width: usize, dtype: DType) -> impl Strategy<Value = (Row, Request)> {
    rows(width).prop_flat_map(move |row| (Just(row.clone()), full_requests(&row.tensor(dtype))))
}
