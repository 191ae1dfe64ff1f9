//! Sampling from hidden states, beside sampling from the whole product.

use candle_core::{DType, Device, Tensor};
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::{Head, Logits, RowError, Sampler, Sequence};
use sampling_ops::backend::set_thread_simd_level;
use sampling_reference::strategies::full_requests;
use sampling_reference::{Request, check, every_simd_level};

use crate::{params, uploaded};

const COLUMNS: usize = 3001;
const WIDTH: usize = 37;
const SETTINGS: [&str; 17] = [
    "temperature: 0",
    "temperature: 0.8",
    "temperature: 3",
    "top_k: 40\ntop_p: 0.95",
    "top_p: 0.9",
    "min_p: 0.05",
    "top_k: 9\nrepetition_penalty: 1.5\npresence_penalty: -2",
    "typical_p: 0.8",
    "top_n_sigma: 1",
    "mirostat: 2",
    "xtc_probability: 1\nxtc_threshold: 0.05",
    "temperature: 0\nlogprobs: 3",
    "top_k: 5\nlogit_bias: {7: 9, 2999: 12}",
    "allowed_token_ids: [5, 600, 2000]",
    "epsilon_cutoff: 0.01",
    "top_a: 0.2\nno_repeat_ngram_size: 1",
    "top_k: 20\ntfs: 0.9",
];

fn random(rng: &mut StdRng, rows: usize, value: impl Fn(usize, usize, f32) -> f32) -> Tensor {
    let values =
        (0..rows * WIDTH).map(|at| value(at / WIDTH, at % WIDTH, rng.random_range(-1.0..1.0)));
    Tensor::from_vec(values.collect(), (rows, WIDTH), &Device::Cpu).unwrap()
}

/// The weights and five states. The shapes are plain, outliers, equal and zero rows, and far scales.
fn model(rng: &mut StdRng, shape: usize) -> (Tensor, Tensor) {
    let weights = random(rng, COLUMNS, |row, column, x| match shape {
        1 if column == 3 => x / 200.0 + 0.01,
        1 if (row + column) % 997 == 0 => 8.0 * x,
        2 if row % 3 == 0 => 0.0,
        2 if row % 3 == 1 => (column % 5) as f32 / 4.0,
        3 => x * 1e-3,
        4 => x * 1e3,
        _ => x,
    });
    let states = random(rng, 5, |_, column, x| match shape {
        1 if column == 3 => 300.0 + x,
        3 => x * 2e3,
        4 => x * 2e-3,
        _ => 2.0 * x,
    });
    (weights, states)
}

#[test]
fn tokens_are_those_of_the_whole_product_at_every_level() {
    // `set_thread_simd_level` acts on one thread, so a pool of one thread keeps all the rows at the chosen level.
    rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(compare_at_every_level);
}

fn compare_at_every_level() {
    let (mut rng, sampler) = (StdRng::seed_from_u64(1), Sampler::new(COLUMNS - 1));
    for level in every_simd_level() {
        set_thread_simd_level(level);
        for case in 0..15 {
            let (weights, states) = model(&mut rng, case % 5);
            let weights =
                weights.to_dtype([DType::F32, DType::BF16, DType::F16][case % 3]).unwrap();
            let mut whole =
                states.matmul(&weights.to_dtype(DType::F32).unwrap().t().unwrap()).unwrap();
            let mut head = Head::new(&weights, None).unwrap();
            if case % 2 == 1 {
                let bias = random(&mut rng, COLUMNS, |_, _, x| x).sum(1).unwrap();
                whole = (whole.broadcast_add(&bias).unwrap() * (0.75 / 30.0))
                    .unwrap()
                    .tanh()
                    .unwrap()
                    .affine(30.0, 0.0)
                    .unwrap();
                head = Head::new(&weights, Some(&bias))
                    .unwrap()
                    .with_scale(0.75)
                    .unwrap()
                    .with_soft_cap(30.0)
                    .unwrap();
            }
            for settings in SETTINGS {
                let first = sampler
                    .sequence(&params(&format!("seed: {case}\n{settings}")), &[1, 2])
                    .unwrap();
                let mut sequences: Vec<Sequence> =
                    (0..5).map(|stream| first.fork(stream)).collect();
                for _ in 0..2 {
                    let ours = sampler
                        .sample_with(head.logits(&states).unwrap(), &sequences, &[])
                        .unwrap();
                    for (ours, plain) in
                        ours.into_iter().zip(sampler.step(&whole, &mut sequences).unwrap())
                    {
                        let (ours, plain) = (ours.unwrap(), plain.unwrap());
                        assert_eq!(ours.token, plain.token, "{level:?}, case {case}, {settings}");
                        if let Some((ours, plain)) = ours.logprobs.zip(plain.logprobs) {
                            approx::assert_abs_diff_eq!(
                                ours.logprob,
                                plain.logprob,
                                epsilon = 1e-3
                            );
                        }
                    }
                }
            }
        }
    }
}

/// Checks that a request gets the same token, or the same error, from a head's logits as from the `whole` product.
pub fn check_same_token(
    sampler: &Sampler,
    request: &Request,
    of_head: Logits<'_>,
    whole: &Tensor,
) -> Result<(), TestCaseError> {
    let sequence = request.sequence(sampler);
    let ours = sampler.sample_with(of_head, [&sequence], &[request.edits()])?;
    let plain = sampler.sample_with(whole, [&sequence], &[request.edits()])?;
    let [ours, plain] = [ours, plain].map(|mut rows| rows.remove(0).map(|sample| sample.token));
    prop_assert_eq!(ours, plain);
    Ok(())
}

#[test]
fn any_request_gets_the_token_of_the_whole_product() {
    let (weights, states) = model(&mut StdRng::seed_from_u64(4), 0);
    let state = states.narrow(0, 0, 1).unwrap();
    let whole = uploaded(&state.matmul(&weights.t().unwrap()).unwrap());
    let state = uploaded(&state);
    let head = Head::new(&uploaded(&weights), None).unwrap();
    // The last column is padding, which a green list counts.
    let sampler = Sampler::new(COLUMNS - 1);
    let row = whole.get(0).unwrap().narrow(0, 0, COLUMNS - 1).unwrap();
    check(400, full_requests(&row), |request| {
        check_same_token(&sampler, &request, head.logits(&state)?, &whole)
    });
}

#[test]
fn few_logits_are_computed_and_a_bad_state_fails_alone() {
    let (weights, states) = model(&mut StdRng::seed_from_u64(2), 1);
    let (head, sampler) = (Head::new(&weights, None).unwrap(), Sampler::new(COLUMNS));
    let sequence = sampler.sequence(&params("temperature: 0"), &[]).unwrap();
    sampler.sample_with(head.logits(&states).unwrap(), [&sequence; 5], &[]).unwrap();
    assert!(
        head.counts().rows == 5 && head.counts().logits < COLUMNS as u64 / 2,
        "{:?}",
        head.counts()
    );

    let first = states.get(0).unwrap();
    let states = Tensor::stack(&[(&first * f64::NAN).unwrap(), first], 0).unwrap();
    let rows = sampler.sample_with(head.logits(&states).unwrap(), [&sequence; 2], &[]).unwrap();
    assert!(matches!(rows[..], [Err(RowError::NaN { .. }), Ok(_)]));
    assert!(head.logits(&states.narrow(1, 0, 5).unwrap()).is_err());
    assert!(Head::new(&(weights * f64::INFINITY).unwrap(), None).is_err());
}

#[test]
fn a_head_on_the_test_device_gives_the_tokens_of_the_cpus_product() {
    let mut rng = StdRng::seed_from_u64(3);
    let (weights, states) = model(&mut rng, 0);
    let bias = random(&mut rng, COLUMNS, |_, _, x| x).sum(1).unwrap();
    let whole = states.matmul(&weights.t().unwrap()).unwrap().broadcast_add(&bias).unwrap();
    let head = Head::new(&uploaded(&weights), Some(&uploaded(&bias))).unwrap();
    let sampler = Sampler::builder(COLUMNS - 1).strict_gpu(true).build();
    // A GPU multiplies one state and several with different kernels.
    for rows in [1, 5] {
        let states = uploaded(&states.narrow(0, 0, rows).unwrap());
        let whole = whole.narrow(0, 0, rows).unwrap();
        for settings in SETTINGS {
            let first =
                sampler.sequence(&params(&format!("seed: 1\n{settings}")), &[1, 2]).unwrap();
            let sequences: Vec<Sequence> =
                (0..rows as u32).map(|stream| first.fork(stream)).collect();
            let [ours, plain] = [head.logits(&states).unwrap(), (&whole).into()].map(|logits| {
                let rows = sampler.sample_with(logits, &sequences, &[]).unwrap();
                Vec::from_iter(rows.into_iter().map(|row| row.unwrap().token))
            });
            assert_eq!(ours, plain, "{settings}");
        }
    }
}
