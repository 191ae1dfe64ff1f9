//! Random rows and settings.

use candle_core::{DType, Tensor};
use proptest::collection::{btree_map, vec};
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::{Sampler, SamplingParams, Sequence, Stage};

use crate::{GONE, tensor};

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
        tensor(logits).to_dtype(dtype).unwrap()
    }
}

pub fn rows(width: usize) -> impl Strategy<Value = Row> {
    use Shape::*;
    let shapes =
        select(vec![Bell, Bell, Peaked, Peaked, Flat, Ascending, FewValues, MostlyRemoved]);
    // Adding −0 keeps the sign of a zero, so that rows hold both zeros.
    let centres = select(vec![-0.0, -0.0, 20.0, -40.0]);
    let specials = weighted(0.1, select(vec![f32::NAN, f32::INFINITY, GONE]));
    (shapes, centres, specials, any::<u64>()).prop_map(move |(shape, centre, special, seed)| Row {
        width,
        shape,
        centre,
        special,
        seed,
    })
}

#[derive(Clone, Debug)]
pub struct Request {
    pub params: SamplingParams,
    pub prompt: Vec<u32>,
    pub output: Vec<u32>,
    pub seed: u64,
    pub stream: u32,
    pub attempt: u32,
}

impl Request {
    pub fn sequence(&self, sampler: &Sampler) -> Sequence {
        let mut sequence = sampler.sequence(&self.params, &self.prompt).unwrap();
        self.output.iter().for_each(|&token| sequence.push(token).unwrap());
        sequence.set_stream(self.stream);
        sequence.set_attempt(self.attempt).unwrap();
        sequence
    }
}

/// Edits matter most where they hit the leading tokens, so ids favour those.
pub fn requests(logits: &Tensor) -> impl Strategy<Value = Request> + use<> {
    let logits = logits.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap();
    let width = logits.len() as u32;
    let leaders = runner::report::first_ranks(&logits, 12)
        .into_iter()
        .map(|(id, _)| id)
        .chain([0, width - 1]);
    let ids = prop_oneof![select(leaders.collect::<Vec<_>>()), 0..width].boxed();
    let history = vec(prop_oneof![9 => ids.clone(), 1 => width..width + 3], 0..30);

    let masks = (
        weighted(0.15, vec(ids.clone(), 1..60)),
        weighted(0.3, vec(ids.clone(), 0..6)),
        weighted(0.3, btree_map(ids, prop_oneof![5 => -8f32..8.0, 1 => Just(GONE)], 0..6)),
    );
    let penalties = (
        weighted(0.4, 0.5f32..2.5),
        weighted(0.3, -0.5f32..1.5),
        weighted(0.3, -1f32..2.0),
        weighted(0.3, 0..40usize),
        weighted(0.3, any::<bool>()),
    );
    let stages = (
        weighted(0.7, prop_oneof![1 => select(vec![0.0, 9e-6, 1.0, 0.02]), 5 => 0.2f32..5.0]),
        weighted(0.4, prop_oneof![3 => 0..12usize, 2 => 12..70usize, 1 => 0..width as usize + 9]),
        weighted(0.4, prop_oneof![1 => select(vec![0.0, 1.0, 0.99]), 4 => 0f32..1.0]),
        weighted(0.4, prop_oneof![1 => select(vec![0.0, 1.0, 1e-6]), 4 => 0f32..0.5]),
        weighted(0.2, 1..20usize),
    );
    let names = vec![
        Stage::Penalties,
        Stage::Temperature,
        Stage::TopK,
        Stage::TopP,
        Stage::MinP,
        Stage::Xtc,
    ];
    let order =
        (weighted(0.6, subsequence(names, 4..=6).prop_shuffle()), weighted(0.2, any::<bool>()));
    let noise =
        (any::<u64>(), prop_oneof![Just(0), any::<u32>()], prop_oneof![Just(0), 0..1u32 << 24]);

    (masks, penalties, stages, order, noise, history.clone(), history).prop_map(
        |(masks, penalties, stages, order, (seed, stream, attempt), prompt, output)| {
            let mut p = SamplingParams::builder().seed(seed).build().unwrap();
            (p.allowed_token_ids, p.banned_token_ids, p.logit_bias) = masks;
            (
                p.repetition_penalty,
                p.frequency_penalty,
                p.presence_penalty,
                p.penalty_last_n,
                p.penalize_prompt,
            ) = penalties;
            (p.temperature, p.top_k, p.top_p, p.min_p, p.min_keep) = stages;
            (p.order, p.temperature_last) = order;
            Request { params: p, prompt, output, seed, stream, attempt }
        },
    )
}

pub fn cases(width: usize, dtype: DType) -> impl Strategy<Value = (Row, Request)> {
    rows(width).prop_flat_map(move |row| (Just(row.clone()), requests(&row.tensor(dtype))))
}
