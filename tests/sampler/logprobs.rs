//! Logprobs, against f64 arithmetic on rows that the other property tests vouch for.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use candle_core::{DType, Tensor};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestCaseResult;
use sampling_engine::LogprobsMode::*;
use sampling_engine::{
    FinishReason, LogprobTensors, Logprobs, Progress, Sampler, Stage, Stopper, TopCount,
};
use sampling_reference::strategies::{dtypes, full_cases, widths};
use sampling_reference::{Request, check};
use serde_json::json;

use crate::toy::log_softmax;
use crate::{GONE, params, real_logits, samplers, tensor};

/// All removed if the row has no token.
fn filtered(sampler: &Sampler, logits: &Tensor, request: &Request) -> Vec<f32> {
    crate::filtered(sampler, logits, &request.sequence(sampler), request.edits())
}

/// The request with only these stages, and no selector or greedy choice.
fn with_stages(request: &Request, keep: impl Fn(Stage) -> bool) -> Request {
    let mut request = request.clone();
    let p = &mut request.params;
    let is_greedy = p.is_greedy();
    let stages = p
        .stages()
        .into_iter()
        .filter(|&stage| keep(stage) && !(is_greedy && stage == Stage::Temperature));
    (p.order, p.mirostat, p.adaptive_target) = (Some(stages.collect()), None, None);
    p.temperature = p.temperature.filter(|_| !is_greedy);
    request
}

/// The request without any setting but `remove_invalid_values`, which raw logprobs come after.
fn only_repair(request: &Request) -> Request {
    let mut raw = Request::default();
    raw.params.remove_invalid_values = request.params.remove_invalid_values;
    raw
}

fn listed_logits(sampler: &Sampler, logits: &Tensor, request: &Request) -> Vec<f32> {
    let p = &request.params;
    match p.logprobs_mode.unwrap() {
        RawLogits if p.remove_invalid_values != Some(true) => sampling_reference::values(logits),
        RawLogits => filtered(sampler, logits, &only_repair(request)),
        RawLogprobs => {
            let is_scaled = p.temp_scaled_logprobs == Some(true)
                && !p.is_greedy()
                && p.dynatemp_max.unwrap_or(0.0) == 0.0
                && p.stages().contains(&Stage::Temperature);
            let mut rescaling = only_repair(request);
            rescaling.params.temperature = p.temperature.filter(|_| is_scaled);
            rescaling.params.top_p = p.top_p.filter(|_| p.top_p_normalized_logprobs == Some(true));
            filtered(sampler, logits, &rescaling)
        }
        _ if p.is_greedy() => filtered(sampler, logits, &with_stages(request, |_| true)),
        _ => filtered(sampler, logits, request),
    }
}

fn is_close(got: f32, wanted: f64) -> bool {
    // A survivor's logprob saturates, as in a repaired row that had both infinities.
    let wanted = if wanted.is_finite() { wanted.max(f32::MIN.into()) } else { wanted };
    let error = (f64::from(got) - wanted).abs();
    f64::from(got) == wanted || (wanted.is_finite() && error <= 1e-5 + 5e-7 * wanted.abs())
}

pub fn compare(got: &Logprobs, row: &[f32], is_normalized: bool, top: usize) -> TestCaseResult {
    let values =
        if is_normalized { log_softmax(row) } else { row.iter().map(|&z| z.into()).collect() };
    let own = (got.token, got.logprob);
    for &(id, value) in got.top.iter().chain(&got.named).chain([&own]) {
        prop_assert!(
            is_close(value, values[id as usize]),
            "{id}: {value}, not {}",
            values[id as usize]
        );
    }
    prop_assert_eq!(
        got.rank as usize,
        row.iter().filter(|&&z| z >= row[got.token as usize]).count()
    );
    let first_ranks = runner::report::first_ranks(row, top).into_iter().map(|(id, _)| id);
    prop_assert!(got.top.iter().map(|&(id, _)| id).eq(first_ranks), "{:?}", got.top);
    Ok(())
}

struct Witness(Arc<Mutex<Option<f32>>>);

impl Stopper for Witness {
    fn check(&self, progress: &Progress<'_>) -> Option<FinishReason> {
        *self.0.lock().unwrap() = progress.probabilities().next().unwrap();
        None
    }
}

#[test]
fn every_mode_matches_its_definition_and_leaves_the_token_alone() {
    let strategy = (widths(), dtypes()).prop_flat_map(|(width, dtype)| {
        let modes =
            select(vec![RawLogprobs, RawLogprobs, RawLogits, ProcessedLogprobs, ProcessedLogits]);
        let top =
            prop_oneof![4 => (0..30usize).prop_map(TopCount::First), 1 => Just(TopCount::All)];
        let asked = (modes, top, vec(0..width as u32, 0..4), any::<[bool; 2]>());
        (Just((width, dtype)), full_cases(width, dtype), asked)
    });
    let compared = Cell::new(0);
    check(900, strategy, |((width, dtype), (row, plain), (mode, top, named, rescalings))| {
        let (logits, mut request) = (row.tensor(dtype), plain.clone());
        let p = &mut request.params;
        (p.logprobs, p.logprobs_mode, p.logprob_token_ids) =
            (Some(top), Some(mode), Some(named.clone()));
        [p.temp_scaled_logprobs, p.top_p_normalized_logprobs] = rescalings.map(Some);

        for sampler in samplers(width) {
            let without =
                sampler.sample_with(&logits, [&plain.sequence(&sampler)], &[plain.edits()])?;
            let (mut sequence, seen) = (request.sequence(&sampler), Arc::default());
            sequence.add_stopper(Witness(Arc::clone(&seen)));
            let with = sampler.step_with(&logits, [&mut sequence], &[request.edits()])?.remove(0);
            prop_assert_eq!(with.as_ref().map(|s| s.token), without[0].as_ref().map(|s| s.token));
            let Ok(sample) = with else { continue };
            compared.update(|count| count + 1);

            let (got, token) = (sample.logprobs.unwrap(), sample.token as usize);
            prop_assert!(got.named.iter().map(|pair| &pair.0).eq(&named));
            let is_normalized = matches!(mode, RawLogprobs | ProcessedLogprobs);
            compare(
                &got,
                &listed_logits(&sampler, &logits, &request),
                is_normalized,
                top.within(width),
            )?;

            if request.output.is_empty() {
                let raw = log_softmax(&filtered(&sampler, &logits, &only_repair(&request)))[token];
                prop_assert!(is_close(sequence.cumulative_logprob().unwrap() as f32, raw));
            }
            if let Some(probability) = *seen.lock().unwrap() {
                let early =
                    |stage| matches!(stage, Stage::Penalties | Stage::Dry | Stage::Temperature);
                let mut untruncated = with_stages(&request, early);
                untruncated.params.watermarking_config = None;
                untruncated.params.return_timestamps = None;
                let wanted = log_softmax(&filtered(&sampler, &logits, &untruncated))[token];
                prop_assert!(
                    is_close(probability, wanted.exp()),
                    "{probability}, not {}",
                    wanted.exp()
                );
            } else {
                prop_assert!(matches!(sample.finish_reason, Some(FinishReason::StopToken(_))));
            }
        }
        Ok(())
    });
    assert!(compared.get() > sampling_reference::scaled(1400));
}

#[test]
fn real_rows_get_their_logprobs_in_a_mixed_batch() {
    for name in ["smollm2", "xlmr"] {
        let logits = real_logits(name);
        let rows =
            crate::downloaded(&logits).to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap();
        for sampler in samplers(rows[0].len()) {
            let top = |row: usize| [Some(5), None, Some(0), Some(20)][row % 4];
            let settings = |row| {
                params(&json!({"temperature": 1.5, "seed": row, "logprobs": top(row)}).to_string())
            };
            let sequences: Vec<_> =
                (0..rows.len()).map(|row| sampler.sequence(&settings(row), &[]).unwrap()).collect();
            for (row, sample) in
                sampler.sample(&logits, &sequences).unwrap().into_iter().enumerate()
            {
                let logprobs = sample.unwrap().logprobs;
                assert_eq!(logprobs.is_some(), top(row).is_some());
                logprobs
                    .iter()
                    .for_each(|got| compare(got, &rows[row], true, top(row).unwrap()).unwrap());
            }
        }
    }
}

#[test]
fn raw_logprobs_come_before_the_callers_processors() {
    let row = [2f32, 1.0, 0.0];
    for path in crate::paths() {
        let negated =
            Sampler::builder(3).path(path).batch_processor(|logits, _| logits.neg()).build();
        for (mode, seen) in [("raw_logprobs", row), ("processed_logprobs", [-2.0, 9.0, 0.0])] {
            let settings = params(&format!("temperature: 0\nlogprobs: 3\nlogprobs_mode: {mode}"));
            let mut sequence = negated.sequence(&settings, &[]).unwrap();
            sequence.add_processor(|_, _, logits| {
                logits[1] = 9.0;
                Ok(())
            });
            let sample = negated.step(&tensor(&row), [&mut sequence]).unwrap().remove(0).unwrap();
            compare(&sample.logprobs.unwrap(), &seen, true, 3).unwrap();
            assert!(is_close(sequence.cumulative_logprob().unwrap() as f32, log_softmax(&row)[1]));
        }
    }
}

fn logprobs_of(row: &[f32], settings: &str) -> [Logprobs; 2] {
    samplers(row.len()).map(|sampler| {
        let sequence = sampler.sequence(&params(settings), &[]).unwrap();
        sampler.sample(&tensor(row), [&sequence]).unwrap().remove(0).unwrap().logprobs.unwrap()
    })
}

#[test]
fn infinities_serialise_as_valid_json() {
    let settings = "logprobs: 2\nlogprob_token_ids: [1]\nlogprobs_mode: raw_logits";
    for logprobs in logprobs_of(&[f32::INFINITY, GONE, 1.0], settings) {
        let pairs = json!([[0, f32::MAX], [2, 1.0]]);
        let wanted = json!({"token": 0, "logprob": f32::MAX, "rank": 1, "top": pairs, "named": [[1, -9999.0]]});
        assert_eq!(json!(logprobs), wanted);
    }
}

#[test]
fn a_token_forced_from_an_empty_row_has_no_chance_and_the_last_rank() {
    for logprobs in logprobs_of(&[GONE; 3], "logprobs: 2\nforced_first_token_id: 1") {
        assert_eq!(
            (logprobs.token, logprobs.logprob, logprobs.rank, logprobs.top),
            (1, GONE, 3, vec![])
        );
    }
}

#[test]
fn tensors_pad_each_part_of_a_row() {
    let of = |more| {
        logprobs_of(&[1.0, 3.0, 2.0], &format!("logprobs_mode: raw_logits\n{more}"))[0].clone()
    };
    let rows = [of("top_k: 1\nlogprobs: 2"), of("allowed_token_ids: [0]\nlogprob_token_ids: [2]")];
    let tensors = LogprobTensors::new(&rows, &crate::test_device()).unwrap();
    assert_eq!(tensors.ids.to_vec2::<i64>().unwrap(), [[1, 1, 2, -1], [0, -1, -1, 2]]);
    assert_eq!(
        tensors.values.to_vec2::<f32>().unwrap(),
        [[3.0, 3.0, 2.0, GONE], [1.0, GONE, GONE, 2.0]]
    );
    assert_eq!(tensors.ranks.to_vec1::<u32>().unwrap(), [1, 3]);
}
