//! Guidance and repair, and how they go with logprobs, beams and the caller's processors.

use std::sync::{Arc, Mutex};

use approx::assert_abs_diff_eq;
use sampling_engine::{Batch, RowEdits, RowError, Sample, Sampler, Sequence};
use serde_json::json;

use crate::logprobs::compare;
use crate::tiny_tokenizer::TinyTokenizer;
use crate::toy::{self, log_softmax};
use crate::{GONE, filtered, params, samplers, tensor};

const CONDITIONAL: [f32; 4] = [1.0, 2.0, 0.5, -1.0];
const UNCONDITIONAL: [f32; 4] = [2.0, 0.0, 1.0, -6.0];
const DAMAGED: [f32; 4] = [f32::NAN, 2.0, GONE, -1.0];
const REPAIRED: [f32; 4] = [0.0, 2.0, f32::MIN, -1.0];

/// The definition of guidance, for finite rows and a scale of 3.
fn guided(conditional: &[f32], unconditional: &[f32]) -> Vec<f32> {
    let logs = log_softmax(conditional).into_iter().zip(log_softmax(unconditional));
    logs.map(|(c, u)| (u + 3.0 * (c - u)) as f32).collect()
}

fn started(sampler: &Sampler, settings: &str) -> Sequence {
    sampler.sequence(&params(&format!("seed: 1\n{settings}")), &[0]).unwrap()
}

/// One step with [`UNCONDITIONAL`] as the second row, which a sequence without guidance ignores.
fn step(sampler: &Sampler, sequence: &mut Sequence, row: &[f32]) -> Result<Sample, RowError> {
    let unconditional = tensor(&UNCONDITIONAL);
    let edits = [RowEdits::new().unconditional(&unconditional)];
    sampler.step_with(&tensor(row), [sequence], &edits).unwrap().remove(0)
}

#[test]
fn the_second_row_follows_the_negative_prompt_and_then_the_output() {
    let tiny = TinyTokenizer::literal(&[], &[]);
    for (mut settings, negative_prompt) in [
        (json!({"negative_prompt": "no"}), vec![tiny.id("n"), tiny.id("o")]),
        (json!({"negative_prompt_ids": [9, 8, 7]}), vec![9, 8, 7]),
        (json!({}), vec![tiny.id("b")]),
    ] {
        settings["guidance_scale"] = json!(2);
        let mut sequence = tiny.start_after(&["a", "b"], settings);
        sequence.push(tiny.id("c")).unwrap();
        let wanted = [negative_prompt, vec![tiny.id("c")]].concat();
        assert_eq!(sequence.unconditional_position(), Some(wanted.len()));
        for start in 0..=wanted.len() {
            assert_eq!(sequence.unconditional_tokens_from(start), wanted[start..]);
        }
    }
    assert_eq!(tiny.start(json!({"negative_prompt": "no"})).unconditional_position(), None);
}

#[test]
fn guidance_with_no_tokens_for_its_second_row_is_refused() {
    for (settings, named) in [
        ("guidance_scale: 2\nnegative_prompt: text", "vocabulary"),
        ("guidance_scale: 2", "negative_prompt_ids"),
    ] {
        let error = Sampler::new(4).sequence(&params(settings), &[]).unwrap_err().to_string();
        assert!(error.contains("negative_prompt") && error.contains(named), "{error}");
    }
}

#[test]
fn raw_logprobs_come_before_guidance_and_after_repair() {
    let guided = guided(&CONDITIONAL, &UNCONDITIONAL);
    let guidance = "guidance_scale: 3";
    let repair = "remove_invalid_values: true";
    let both = format!("{guidance}\n{repair}");
    let cases = [
        (guidance, &CONDITIONAL, &CONDITIONAL[..], &guided[..]),
        (repair, &DAMAGED, &REPAIRED, &REPAIRED),
        // One NaN spoils the whole guided row, which repair then makes flat.
        (&both, &DAMAGED, &REPAIRED, &[0.0; 4]),
    ];
    for sampler in samplers(4) {
        for (settings, row, raw, processed) in cases {
            for (mode, seen) in [
                ("raw_logprobs", raw),
                ("raw_logits", raw),
                ("processed_logprobs", processed),
                ("processed_logits", processed),
            ] {
                let settings = format!("{settings}\nlogprobs: 4\nlogprobs_mode: {mode}");
                let mut sequence = started(&sampler, &settings);
                let sample = step(&sampler, &mut sequence, row).unwrap();
                compare(&sample.logprobs.unwrap(), seen, mode.ends_with("logprobs"), 4).unwrap();
                let own = log_softmax(raw)[sample.token as usize];
                approx::assert_relative_eq!(
                    sequence.cumulative_logprob().unwrap(),
                    own,
                    max_relative = 1e-5
                );
            }
        }
    }
}

#[test]
fn prompt_logprobs_come_from_repaired_rows() {
    for sampler in samplers(4) {
        let settings = params("remove_invalid_values: true\nprompt_logprobs: 4");
        let sequence = sampler.sequence(&settings, &[1, 0]).unwrap();
        let mut batch = Batch::new();
        batch.push(&sequence, 0..2).unwrap();
        let rows = sampler.sample_batch(&tensor(&[DAMAGED; 2]), &batch, [&sequence], &[]).unwrap();
        compare(&rows[0].as_ref().unwrap().prompt_logprobs[0].1, &REPAIRED, true, 4).unwrap();
    }
}

#[test]
fn a_processor_sees_the_guided_or_repaired_row_and_the_masks_follow_it() {
    for sampler in samplers(4) {
        for (settings, row, wanted) in [
            ("guidance_scale: 3", CONDITIONAL, guided(&CONDITIONAL, &UNCONDITIONAL)),
            ("remove_invalid_values: true", DAMAGED, REPAIRED.to_vec()),
        ] {
            let mut sequence = started(&sampler, &format!("{settings}\nbanned_token_ids: [3]"));
            let seen = Arc::new(Mutex::new(Vec::new()));
            let log = Arc::clone(&seen);
            sequence.add_processor(move |_, _, logits| {
                *log.lock().unwrap() = logits.to_vec();
                logits[2] = 50.0;
                logits[3] = 99.0;
                Ok(())
            });
            assert_eq!(step(&sampler, &mut sequence, &row).unwrap().token, 2);
            assert_abs_diff_eq!(seen.lock().unwrap()[..], wanted[..], epsilon = 1e-5);
        }
    }
}

#[test]
fn a_batch_processor_follows_guidance_and_repair() {
    let unconditional = tensor(&UNCONDITIONAL);
    for path in crate::paths() {
        let halving =
            Sampler::builder(4).path(path).batch_processor(|logits, _| logits * 0.5).build();
        for (settings, row, before) in [
            ("guidance_scale: 3", CONDITIONAL, guided(&CONDITIONAL, &UNCONDITIONAL)),
            ("remove_invalid_values: true", DAMAGED, REPAIRED.to_vec()),
        ] {
            let edits = RowEdits::new().unconditional(&unconditional);
            let got = filtered(&halving, &tensor(&row), &started(&halving, settings), edits);
            let wanted: Vec<f32> = before.iter().map(|logit| logit / 2.0).collect();
            assert_abs_diff_eq!(got[..], wanted[..], epsilon = 1e-5);
        }
    }
}

#[test]
fn a_processor_can_replace_a_nan_in_a_beams_row() {
    for sampler in samplers(4) {
        let mut group = sampler.group(&params("beam_width: 2\nn: 2\nmax_tokens: 1"), &[0]).unwrap();
        group.running_mut().next().unwrap().add_processor(|_, _, logits| {
            assert!(logits[1].is_nan());
            logits[1] = GONE;
            Ok(())
        });
        toy::run_group(&sampler, &mut group, |_| vec![1.0, f32::NAN, 5.0, 0.0]);
        let outputs =
            Vec::from_iter(group.completions().iter().map(|beam| beam.sequence().output()));
        assert_eq!(outputs, [[2], [0]]);
    }
}

#[test]
fn without_guidance_the_negative_prompt_is_still_the_one_given() {
    let sequence = started(&Sampler::new(5), "negative_prompt_ids: [3, 4]");
    assert_eq!(sequence.unconditional_position(), None);
    assert_eq!(sequence.unconditional_tokens_from(0), [3, 4]);
}

#[test]
fn repair_leaves_what_a_processor_writes() {
    for sampler in samplers(4) {
        let mut sequence = started(&sampler, "remove_invalid_values: true");
        sequence.add_processor(|_, _, logits| {
            logits[1] = f32::NAN;
            Ok(())
        });
        let row = step(&sampler, &mut sequence, &DAMAGED);
        assert!(matches!(row, Err(RowError::NaN { token: 1, .. })), "{row:?}");
    }
}

/// Holds a search that is wide enough to try every output of two tokens against `scores`, which
/// gives the value of each token after an output.
fn assert_exhaustive_search(
    settings: &str,
    model: impl Fn(&[u32]) -> Vec<f32>,
    scores: impl Fn(&[u32]) -> Vec<f64>,
) {
    let mut wanted = Vec::new();
    for (first, first_score) in (0..).zip(scores(&[])) {
        for (second, second_score) in (0..).zip(scores(&[first])) {
            wanted.push(([first, second], first_score + second_score));
        }
    }
    wanted.sort_by(|a, b| b.1.total_cmp(&a.1));

    let search = "beam_width: 4\nn: 4\nmax_tokens: 2\nlength_penalty: 0";
    for sampler in samplers(4) {
        let mut group = sampler.group(&params(&format!("{search}\n{settings}")), &[0]).unwrap();
        toy::run_group(&sampler, &mut group, &model);
        assert_eq!(group.completions().len(), 4);
        for (got, (output, score)) in group.completions().iter().zip(&wanted) {
            assert_eq!(got.sequence().output(), output, "{settings}");
            assert_abs_diff_eq!(got.score().unwrap(), *score, epsilon = 1e-4);
        }
    }
}

#[test]
fn beams_add_up_guided_logprobs_and_normalise_them_only_on_request() {
    let model = |history: &[u32]| toy::logits(history, 4);
    let row = |output: &[u32]| {
        guided(&model(&[&[0], output].concat()), &model(&[&[3, 2], output].concat()))
    };
    let guidance = "guidance_scale: 3\nnegative_prompt_ids: [3, 2]";
    assert_exhaustive_search(guidance, model, |output| {
        row(output).into_iter().map(f64::from).collect()
    });
    let renormalized = format!("{guidance}\nrenormalize_logits: true");
    assert_exhaustive_search(&renormalized, model, |output| log_softmax(&row(output)));
}

#[test]
fn beams_add_up_the_logprobs_of_repaired_rows() {
    let with = |nan: f32, gone: f32, history: &[u32]| {
        let mut row = toy::logits(history, 4);
        row[history.len()] = nan;
        row[3] = gone;
        row
    };
    assert_exhaustive_search(
        "remove_invalid_values: true",
        |history| with(f32::NAN, GONE, history),
        |output| log_softmax(&with(0.0, f32::MIN, &[&[0], output].concat())),
    );
}

#[test]
fn the_negative_prompt_and_the_output_fit_the_context_too() {
    let sampler = toy::sampler(7).context_length(10).build();
    let settings = |length: usize| {
        params(&format!("guidance_scale: 2\nnegative_prompt_ids: {:?}", vec![1; length]))
    };
    let error = sampler.sequence(&settings(10), &[0]).unwrap_err().to_string();
    assert!(error.contains("negative_prompt_ids is 10") && error.contains("context"), "{error}");

    for (negative_len, output_len) in [(7, 3), (1, 8)] {
        let mut sequence = sampler.sequence(&settings(negative_len), &[0, 0]).unwrap();
        assert_eq!(toy::finish(&sampler, &mut sequence).len(), output_len);
        assert_eq!(sequence.finish_reason(), Some(&sampling_engine::FinishReason::ContextLength));
    }
}
