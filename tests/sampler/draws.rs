//! The draw: its distribution, and the tokens that a seed must keep giving.

use candle_core::Tensor;
use sampling_engine::{Generator, Sampler, SamplingParams, Sequence};
use statrs::distribution::{ChiSquared, ContinuousCDF};

use crate::{GONE, params, real_logits, samplers, tensor};

/// The chance of a fit at least this bad, if `counts` were drawn from `probabilities`.
pub fn p_value(counts: &[u32], probabilities: &[f64]) -> f64 {
    let total = f64::from(counts.iter().sum::<u32>());
    let term = |(&count, p): (&u32, &f64)| (f64::from(count) - p * total).powi(2) / (p * total);
    ChiSquared::new(counts.len() as f64 - 1.0).unwrap().sf(counts
        .iter()
        .zip(probabilities)
        .map(term)
        .sum())
}

/// Blocks with one, several and no likely tokens; ids 0, 256 and 768 share a noise word.
const TOKENS: [(u32, f64); 8] = [
    (0, 0.3),
    (1, 0.02),
    (255, 0.13),
    (256, 0.2),
    (768, 0.1),
    (769, 0.005),
    (770, 0.095),
    (1029, 0.15),
];
const WIDTH: usize = 1030;
const DRAWS: u32 = 20_000;

fn counts(sampler: &Sampler, sequences: &[Sequence]) -> Vec<u32> {
    let mut logits = vec![GONE; WIDTH];
    TOKENS.iter().for_each(|&(id, p)| logits[id as usize] = p.ln() as f32);
    let logits = tensor(logits);
    let mut counts = vec![0; TOKENS.len()];
    for batch in sequences.chunks(500) {
        for sample in sampler.sample(&logits.broadcast_left(batch.len()).unwrap(), batch).unwrap() {
            let token = sample.unwrap().token;
            counts[TOKENS.iter().position(|&(id, _)| id == token).unwrap()] += 1;
        }
    }
    counts
}

fn assert_draws_fit(nth_sequence: impl Fn(&Sampler, SamplingParams, u32) -> Sequence) {
    let [fused, tensor] = samplers(WIDTH);
    // A min-p that removes nothing makes the fused path draw from a list, and not from blocks.
    for (sampler, settings) in
        [(&fused, "seed: 1"), (&fused, "seed: 2\nmin_p: 1e-6"), (&tensor, "seed: 3")]
    {
        let params = params(settings);
        let sequences: Vec<Sequence> =
            (0..DRAWS).map(|n| nth_sequence(sampler, params.clone(), n)).collect();
        let counts = counts(sampler, &sequences);
        assert!(p_value(&counts, &TOKENS.map(|(_, p)| p)) > 1e-3, "{settings}: {counts:?}");

        let mut slightly_off = TOKENS.map(|(_, p)| p);
        (slightly_off[0], slightly_off[3]) = (0.28, 0.22);
        assert!(p_value(&counts, &slightly_off) < 1e-3, "the test cannot see an error of 0.02");
    }
}

#[test]
fn draws_fit_the_distribution_over_seeds() {
    for shift in [0, 32] {
        assert_draws_fit(|sampler, mut params, n| {
            params.seed = Some((u64::from(n) << shift).into());
            sampler.sequence(&params, &[]).unwrap()
        });
    }
}

#[test]
fn draws_fit_the_distribution_over_streams() {
    assert_draws_fit(|sampler, params, n| {
        let mut sequence = sampler.sequence(&params, &[]).unwrap();
        sequence.set_stream(n);
        sequence
    });
}

#[test]
fn draws_fit_the_distribution_over_attempts() {
    assert_draws_fit(|sampler, params, n| {
        let mut sequence = sampler.sequence(&params, &[]).unwrap();
        sequence.set_attempt(n).unwrap();
        sequence
    });
}

#[test]
fn successive_positions_are_independent_draws() {
    let probabilities = [0.5, 0.3, 0.2];
    let logits = tensor(&probabilities.map(|p: f64| p.ln() as f32));
    let pair_probabilities: Vec<f64> =
        probabilities.iter().flat_map(|a| probabilities.map(|b| a * b)).collect();
    for sampler in samplers(3) {
        let mut sequence = sampler.sequence(&params("seed: 5"), &[]).unwrap();
        for _ in 0..DRAWS {
            sampler.step(&logits, [&mut sequence]).unwrap().remove(0).unwrap();
        }
        let mut pairs = [0; 9];
        sequence.output().chunks(2).for_each(|pair| pairs[(3 * pair[0] + pair[1]) as usize] += 1);
        assert!(p_value(&pairs, &pair_probabilities) > 1e-3, "{pairs:?}");
    }
}

#[test]
fn the_generator_is_uniform_along_each_input() {
    let axes: [fn(u32) -> f64; 5] = [
        |n| Generator::new(n.into(), 0, 0, 16).uniform(0),
        |n| Generator::new(0, n, 0, 16).uniform(0),
        |n| Generator::new(0, 0, n, 16).uniform(0),
        |n| Generator::new(0, 0, 0, n as u8).uniform(n / 256),
        |n| Generator::new(Generator::new(0, 0, 0, 16).child_seed(n), 0, 0, 16).uniform(0),
    ];
    for axis in axes {
        let mut counts = [0; 64];
        (0..100_000).for_each(|n| counts[(axis(n) * 64.0) as usize] += 1);
        assert!(p_value(&counts, &[1.0 / 64.0; 64]) > 1e-3, "{counts:?}");
    }
}

fn generate(sampler: &Sampler, logits: &Tensor, params: &SamplingParams) -> Sequence {
    let mut sequence = sampler.sequence(params, &[1, 2, 3]).unwrap();
    for _ in 0..8 {
        sampler.step(logits, [&mut sequence]).unwrap().remove(0).unwrap();
    }
    sequence
}

/// The stability promise. These tokens must never change.
#[test]
fn a_seed_keeps_its_tokens() {
    let logits = real_logits("smollm2").get(7).unwrap();
    for sampler in samplers(logits.elem_count()) {
        let output = |settings| generate(&sampler, &logits, &params(settings)).output().to_vec();
        assert_eq!(output("seed: 7"), [452, 389, 20561, 14986, 47162, 378, 11256, 11641]);
        assert_eq!(
            output("seed: 18446744073709551615\ntemperature: 0.8\ntop_k: 40"),
            [41130, 389, 4332, 41130, 3052, 389, 492, 340]
        );
        for (settings, tokens) in [
            ("seed: 1\nmirostat: 1", [22732, 7970, 3052, 6374, 334, 3052, 389, 3052]),
            (
                "seed: 2\nmirostat: 2\nmirostat_renormalize: true",
                [3395, 450, 378, 6374, 20014, 5899, 22109, 422],
            ),
            (
                "seed: 3\nadaptive_target: 0.2\nmin_p: 0.05",
                [22732, 3361, 422, 9275, 2250, 1691, 378, 450],
            ),
            (
                "seed: 4\nxtc_probability: 0.5\nxtc_threshold: 0.01\ntop_n_sigma: 1",
                [22732, 340, 340, 3361, 37100, 22732, 2438, 3511],
            ),
        ] {
            assert_eq!(output(settings), tokens, "{settings}");
        }
    }
}

#[test]
fn an_unseeded_request_reports_a_seed_that_repeats_it() {
    let (sampler, logits) = (Sampler::new(1000), tensor(&[0f32; 1000]));
    let [first, second] =
        ["", "seed: -1"].map(|settings| generate(&sampler, &logits, &params(settings)));
    assert_ne!(first.output(), second.output());
    let repeated = generate(&sampler, &logits, &params(&format!("seed: {}", first.seed())));
    assert_eq!(repeated.output(), first.output());
}
