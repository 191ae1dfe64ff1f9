//! Heads that are wide enough for their bounds to pay: the tokens that the bounds give, and when a head gives them up.

use std::sync::{Arc, Mutex};
use std::thread;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::{Head, Logits, Place, Sampler, Sequence};
use sampling_reference::check;
use sampling_reference::strategies::full_requests;

use crate::head::check_same_token;
use crate::params;

const COLUMNS: usize = 2100;
const WIDTH: usize = 256;
#[rustfmt::skip]
const GGUF_TYPES: [GgmlDType; 15] = {
    use GgmlDType::*;
    [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K]
};

/// Weights whose rows fall into families, as a real head's do. A state near one row then has several likely tokens.
fn weights(rng: &mut StdRng) -> Tensor {
    const FAMILIES: usize = 47;
    let families: Vec<f32> = (0..FAMILIES * WIDTH).map(|_| rng.random_range(-1.0..1.0)).collect();
    let weight = |at: usize| families[at % families.len()] + rng.random_range(-0.5..0.5);
    let weights = Tensor::from_iter((0..COLUMNS * WIDTH).map(weight), &Device::Cpu).unwrap();
    weights.reshape((COLUMNS, WIDTH)).unwrap()
}

/// A state that is halfway between two rows, at a size that gives their families logits of about `lead`.
fn state(rng: &mut StdRng, weights: &Tensor, lead: f64) -> Tensor {
    let mut row = || weights.narrow(0, rng.random_range(0..COLUMNS), 1).unwrap();
    ((row() + row()).unwrap() * (3.0 * lead / WIDTH as f64)).unwrap()
}

fn token(sampler: &Sampler, logits: Logits<'_>, sequence: &Sequence) -> u32 {
    sampler.sample_with(logits, [sequence], &[]).unwrap().remove(0).unwrap().token
}

/// Settings with any of the cuts that a draw can be raced before.
fn random_settings(rng: &mut StdRng) -> String {
    let mut settings = format!("seed: {}\n", rng.random::<u32>());
    let choices: [(&str, &[f32]); 6] = [
        ("temperature", &[0.0, 0.3, 0.8, 0.8, 1.5]),
        ("top_k", &[1.0, 3.0, 40.0, 70.0]),
        ("top_p", &[0.3, 0.9, 0.95, 0.999]),
        ("min_p", &[0.01, 0.2]),
        ("min_keep", &[2.0, 12.0]),
        ("repetition_penalty", &[1.3]),
    ];
    for (name, values) in choices {
        if rng.random_bool(0.45) {
            settings += &format!("{name}: {}\n", values[rng.random_range(0..values.len())]);
        }
    }
    settings
}

#[test]
fn each_type_gives_the_tokens_of_its_dequantised_weights() {
    const DRAWS: usize = 150;
    let mut rng = StdRng::seed_from_u64(1);
    let sampler = Sampler::new(COLUMNS - 3);
    for dtype in GGUF_TYPES {
        let quantized = Arc::new(QTensor::quantize(&weights(&mut rng), dtype).unwrap());
        let floats = quantized.dequantize(&Device::Cpu).unwrap();
        let heads = [Head::from_quantized(quantized, None), Head::new(&floats, None)];
        for head in heads.map(Result::unwrap) {
            let mut bounded = 0;
            for _ in 0..DRAWS {
                let lead = rng.random_range(14.0..30.0);
                let state = state(&mut rng, &floats, lead);
                let whole = state.matmul(&floats.t().unwrap()).unwrap();
                let settings = random_settings(&mut rng);
                let prompt = Vec::from_iter((0..300).map(|_| rng.random_range(0..2000)));
                let sequence = sampler.sequence(&params(&settings), &prompt).unwrap();

                let before = head.counts().logits;
                assert_eq!(
                    token(&sampler, head.logits(&state).unwrap(), &sequence),
                    token(&sampler, (&whole).into(), &sequence),
                    "{dtype:?}, {settings}"
                );
                bounded += usize::from(head.counts().logits - before < COLUMNS as u64 / 2);
            }
            assert!(bounded > DRAWS * 2 / 3, "{dtype:?}: only {bounded} draws were from bounds");
        }
    }
}

#[test]
fn any_request_on_a_quantised_head_gets_the_token_of_the_whole_product() {
    let mut rng = StdRng::seed_from_u64(2);
    let quantized = Arc::new(QTensor::quantize(&weights(&mut rng), GgmlDType::Q6K).unwrap());
    let floats = quantized.dequantize(&Device::Cpu).unwrap();
    let state = state(&mut rng, &floats, 20.0);
    let whole = state.matmul(&floats.t().unwrap()).unwrap();
    let sampler = Sampler::new(COLUMNS);
    check(300, full_requests(&whole.get(0).unwrap()), |request| {
        // A new head has no debts, so it tries its bounds.
        let head = Head::from_quantized(quantized.clone(), None)?;
        check_same_token(&sampler, &request, head.logits(&state)?, &whole)
    });
}

#[test]
fn a_batch_that_is_spread_over_threads_gets_the_tokens_of_the_whole_product() {
    const ROWS: usize = 6;
    const CALLS: u64 = 30;
    let mut rng = StdRng::seed_from_u64(4);
    let weights = weights(&mut rng);
    let (head, sampler) = (Head::new(&weights, None).unwrap(), Sampler::new(COLUMNS));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    for call in 0..CALLS {
        let states = [(); ROWS].map(|()| state(&mut rng, &weights, 20.0));
        let states = Tensor::cat(&states, 0).unwrap();
        let sequences = [(); ROWS]
            .map(|()| sampler.sequence(&params(&random_settings(&mut rng)), &[7]).unwrap());
        let sample =
            || sampler.sample_with(head.logits(&states).unwrap(), &sequences, &[]).unwrap();
        let ours = if call % 2 == 0 { sample() } else { pool.install(sample) };
        let whole = states.matmul(&weights.t().unwrap()).unwrap();
        assert_eq!(ours, sampler.sample(&whole, &sequences).unwrap());
    }
    let all_logits = CALLS * (ROWS * COLUMNS) as u64;
    assert!(head.counts().logits < all_logits / 4, "{:?}", head.counts());
}

#[test]
fn rows_that_overrun_their_shared_budget_all_take_the_whole_product() {
    const ROWS: usize = 8;
    let mut rng = StdRng::seed_from_u64(6);
    let weights = weights(&mut rng);
    let (head, sampler) = (Head::new(&weights, None).unwrap(), Sampler::new(COLUMNS));
    // A zero state needs every logit, and the others need few.
    let lead_of = |row: usize| if row < ROWS / 2 { 20.0 } else { 0.0 };
    let states = Vec::from_iter((0..ROWS).map(|row| state(&mut rng, &weights, lead_of(row))));
    let states = Tensor::cat(&states, 0).unwrap();
    let sequence = sampler.sequence(&params("temperature: 0"), &[]).unwrap();

    let ours = sampler.sample_with(head.logits(&states).unwrap(), [&sequence; ROWS], &[]).unwrap();
    let whole = states.matmul(&weights.t().unwrap()).unwrap();
    assert_eq!(ours, sampler.sample(&whole, [&sequence; ROWS]).unwrap());
    assert!(head.counts().logits > (ROWS * COLUMNS) as u64, "{:?}", head.counts());
}

#[test]
fn the_callers_stages_run_on_the_calling_thread() {
    const ROWS: usize = 32;
    let mut rng = StdRng::seed_from_u64(5);
    let weights = weights(&mut rng);
    let (head, sampler) = (Head::new(&weights, None).unwrap(), Sampler::new(COLUMNS));
    let threads = Arc::new(Mutex::new(Vec::new()));
    let mut sequence = sampler.sequence(&params("top_k: 5"), &[]).unwrap();
    let noted = threads.clone();
    sequence.add_stage(Place::Last, move |_| {
        noted.lock().unwrap().push(thread::current().id());
        Ok(())
    });

    let states = Tensor::cat(&[(); ROWS].map(|()| state(&mut rng, &weights, 20.0)), 0).unwrap();
    sampler.sample_with(head.logits(&states).unwrap(), [&sequence; ROWS], &[]).unwrap();
    assert_eq!(*threads.lock().unwrap(), [thread::current().id(); ROWS]);
    assert!(head.counts().logits < (ROWS * COLUMNS / 4) as u64, "{:?}", head.counts());
}

#[test]
fn a_head_gives_up_bounds_that_do_not_pay_and_takes_them_up_again() {
    const CALLS: u64 = 200;
    let mut rng = StdRng::seed_from_u64(3);
    let weights = weights(&mut rng);
    let (head, sampler) = (Head::new(&weights, None).unwrap(), Sampler::new(COLUMNS));
    let mut rows_computed = |settings: &str, lead: f64| {
        let first = sampler.sequence(&params(settings), &[]).unwrap();
        let before = head.counts().logits;
        for stream in 0..CALLS as u32 {
            let state = state(&mut rng, &weights, lead);
            token(&sampler, head.logits(&state).unwrap(), &first.fork(stream));
        }
        (head.counts().logits - before) as f64 / (CALLS * COLUMNS as u64) as f64
    };
    // Every logit of a zero state is equal, so no bound rules out any of them.
    let flat = rows_computed("seed: 1\ntop_k: 40", 0.0);
    assert!((1.0..1.05).contains(&flat), "{flat}");
    let peaked = rows_computed("seed: 1\ntop_k: 40", 20.0);
    assert!(peaked < 0.25, "{peaked}");
    assert_eq!(rows_computed("temperature: 0\nlogprobs: 2", 20.0), 1.0);
}
