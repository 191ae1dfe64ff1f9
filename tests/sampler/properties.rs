//! Seeded property tests. `PROPERTY_SEED` picks other cases, and `PROPERTY_SCALE` multiplies them.

use std::cell::Cell;

use candle_core::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};
use sampling_engine::{Generator, RowError, Sampler, SamplingPath, Sequence};

use crate::strategies::{Request, cases, dtypes, requests, widths};
use crate::{GONE, PATHS, real_logits, reference, samplers, tensor};

fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let setting = |name| std::env::var(name).map_or(1, |value| value.parse::<u32>().unwrap());
    let config = Config {
        cases: cases * setting("PROPERTY_SCALE"),
        rng_seed: RngSeed::Fixed(setting("PROPERTY_SEED").into()),
        failure_persistence: None,
        max_shrink_iters: 300,
        ..Config::default()
    };
    if let Err(failure) = TestRunner::new(config).run(&strategy, test) {
        panic!("{failure}");
    }
}

/// Holds a path against the reference, and counts the differences that a near-tie excused.
#[derive(Default)]
struct Judge {
    compared: Cell<u32>,
    excused: Cell<u32>,
}

impl Judge {
    fn compare(&self, path: SamplingPath, logits: &Tensor, request: &Request) -> TestCaseResult {
        self.compared.update(|count| count + 1);
        let sampler = Sampler::builder(logits.elem_count()).path(path).build();
        let sequence = request.sequence(&sampler);
        let sample = sampler.sample(logits, [&sequence])?.remove(0);

        let Request { params, prompt, output, seed, stream, attempt } = request;
        let position = (prompt.len() + output.len()) as u32;
        let noise = |purpose| {
            Generator::new(*seed, *stream, position, purpose).with_attempt(*attempt).unwrap()
        };
        let values = logits.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        let expected = match reference::sample(&values, params, prompt, output, noise) {
            Ok(expected) => expected,
            Err(message) => {
                prop_assert!(
                    sample.is_err_and(|error| error.to_string().starts_with(&message)),
                    "not: {message}"
                );
                return Ok(());
            }
        };

        let token = sample?.token;
        let filtered = sampler.filtered_logits(logits, [&sequence])?.remove(0)?.to_vec1::<f32>()?;
        prop_assert!(filtered[token as usize].is_finite(), "drew {token}, which was removed");
        let survivors: Vec<u32> =
            (0..).zip(&filtered).filter(|(_, z)| **z != GONE).map(|(id, _)| id).collect();
        if !survivors.iter().eq(expected.survivors.keys()) {
            let counts = (survivors.len(), expected.survivors.len());
            return self.excuse(
                expected.cut_is_near_tie,
                format!("other survivors; (kept, expected) = {counts:?}"),
            );
        }
        for (&id, z) in &expected.survivors {
            let got = f64::from(filtered[id as usize]);
            prop_assert!(
                (got - z).abs() <= 1e-6 * (1.0 + expected.magnitude),
                "token {id} has {got}, not {z}"
            );
        }
        if token != expected.token {
            return self.excuse(
                expected.draw_is_near_tie,
                format!("drew {token}, not {}", expected.token),
            );
        }
        Ok(())
    }

    fn excuse(&self, is_near_tie: bool, difference: String) -> TestCaseResult {
        prop_assert!(is_near_tie, "{difference}");
        self.excused.update(|count| count + 1);
        Ok(())
    }

    fn assert_excuses_are_rare(&self) {
        let (excused, compared) = (self.excused.get(), self.compared.get());
        println!("{excused} of {compared} cases differed at a near-tie");
        assert!(excused <= 1 + compared / 200);
    }
}

fn matches_the_reference(path: SamplingPath, count: u32) {
    let judge = Judge::default();
    let strategy =
        (widths(), dtypes()).prop_flat_map(|(width, dtype)| (Just(dtype), cases(width, dtype)));
    check(count, strategy, |(dtype, (row, request))| {
        judge.compare(path, &row.tensor(dtype), &request)
    });
    judge.assert_excuses_are_rare();
}

#[test]
fn the_fused_path_matches_the_reference() {
    matches_the_reference(SamplingPath::Fused, 6000);
}

#[test]
fn the_tensor_path_matches_the_reference() {
    matches_the_reference(SamplingPath::Tensor, 2000);
}

#[test]
fn both_paths_match_the_reference_on_real_logits() {
    let judge = Judge::default();
    for (name, fused_cases, tensor_cases) in [("smollm2", 200, 50), ("xlmr", 60, 12)] {
        let logits = real_logits(name);
        for (path, count) in PATHS.into_iter().zip([fused_cases, tensor_cases]) {
            let strategy = (0..logits.dims()[0])
                .prop_flat_map(|row| (Just(row), requests(&logits.get(row).unwrap())));
            check(count, strategy, |(row, request)| {
                judge.compare(path, &logits.get(row)?, &request)
            });
        }
    }
    judge.assert_excuses_are_rare();
}

fn tokens<'a>(
    sampler: &Sampler,
    logits: &Tensor,
    sequences: impl IntoIterator<Item = &'a Sequence>,
) -> Vec<Result<u32, RowError>> {
    let rows = sampler.sample(logits, sequences).unwrap();
    rows.into_iter().map(|row| row.map(|sample| sample.token)).collect()
}

#[test]
fn a_token_does_not_depend_on_its_neighbours_or_its_place() {
    let strategy = (widths(), dtypes(), 2..10usize).prop_flat_map(|(width, dtype, rows)| {
        let places = Just((0..rows).collect::<Vec<_>>()).prop_shuffle();
        (Just((width, dtype)), vec(cases(width, dtype), rows), places)
    });
    check(120, strategy, |((width, dtype), cases, places)| {
        let rows: Vec<Tensor> = cases.iter().map(|(row, _)| row.tensor(dtype)).collect();
        for sampler in samplers(width) {
            let sequences: Vec<Sequence> =
                cases.iter().map(|(_, request)| request.sequence(&sampler)).collect();
            let alone: Vec<_> =
                places.iter().flat_map(|&i| tokens(&sampler, &rows[i], [&sequences[i]])).collect();
            let logits = Tensor::stack(&places.iter().map(|&i| &rows[i]).collect::<Vec<_>>(), 0)?;
            prop_assert_eq!(
                tokens(&sampler, &logits, places.iter().map(|&i| &sequences[i])),
                alone
            );
        }
        Ok(())
    });
}

#[test]
fn a_token_does_not_depend_on_the_thread_count() {
    // Large enough to be spread over threads. Outside a rayon pool, candle's own pool is used.
    let (width, rows) = (20_000, 16);
    let pools = [1, 2, 5]
        .map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    check(6, vec(cases(width, DType::F32), rows), |cases| {
        let logits = Tensor::stack(
            &cases.iter().map(|(row, _)| row.tensor(DType::F32)).collect::<Vec<_>>(),
            0,
        )?;
        for sampler in samplers(width) {
            let sequences: Vec<Sequence> =
                cases.iter().map(|(_, request)| request.sequence(&sampler)).collect();
            let alone: Vec<_> = (0..rows)
                .flat_map(|i| tokens(&sampler, &logits.get(i).unwrap(), [&sequences[i]]))
                .collect();
            prop_assert_eq!(&tokens(&sampler, &logits, &sequences), &alone);
            for pool in &pools {
                prop_assert_eq!(&pool.install(|| tokens(&sampler, &logits, &sequences)), &alone);
            }
        }
        Ok(())
    });
}

#[test]
fn extreme_values_never_give_nan_or_an_empty_row() {
    let tiny = f32::from_bits(1);
    let signed =
        || select(vec![f32::MAX, f32::MIN, 2e38, -2e38, 1e20, -1e20, 1.0, -1.0, 0.0, tiny, -tiny]);
    let positive = || select(vec![f32::MAX, 1e20, 2.0, 1e-5, 1e-20, tiny]);
    let logits = prop_oneof![vec(signed(), 1..6), vec(signed(), 250..300)];
    let strategy = logits.prop_flat_map(|logits| {
        let request = requests(&tensor(logits.as_slice()));
        (Just(logits), request, (positive(), positive(), signed(), signed(), signed()))
    });
    check(
        1000,
        strategy,
        |(logits, mut request, (temperature, repetition, frequency, presence, bias))| {
            let params = &mut request.params;
            (params.temperature, params.repetition_penalty) = (Some(temperature), Some(repetition));
            (params.frequency_penalty, params.presence_penalty) = (Some(frequency), Some(presence));
            (params.allowed_token_ids, params.banned_token_ids) = (None, None);
            params.logit_bias = Some([(0, bias)].into());
            let is_truncated = params.is_greedy()
                || params.top_k.is_some()
                || params.top_p.or(params.min_p).is_some();

            for sampler in samplers(logits.len()) {
                let (row, sequence) = (tensor(logits.as_slice()), request.sequence(&sampler));
                let token = sampler.sample(&row, [&sequence])?.remove(0)?.token;
                let filtered =
                    sampler.filtered_logits(&row, [&sequence])?.remove(0)?.to_vec1::<f32>()?;
                prop_assert!(
                    filtered.iter().all(|&z| z.is_finite() || (is_truncated && z == GONE)),
                    "{filtered:?}"
                );
                // The noise spans less than e²⁶, so nothing further down can win.
                prop_assert!(
                    filtered.iter().all(|z| z - filtered[token as usize] < 60.0),
                    "{token} of {filtered:?}"
                );
            }
            Ok(())
        },
    );
}
