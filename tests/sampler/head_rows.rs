//! A head computes each row once in a call, however often the call reads it.

use candle_core::Tensor;
use sampling_engine::speculation::{Acceptance, Draft, Drafter};
use sampling_engine::{Batch, Head, Sampler, SamplingPath};

use crate::{FUSED, params, tensor};

const COLUMNS: usize = 600;
const WIDTH: usize = 16;

fn matrix(rows: usize, columns: usize) -> Tensor {
    let values = (0..rows * columns).map(|at| ((at * at % 1009) as f32 * 2.0).sin());
    tensor(Vec::from_iter(values)).reshape((rows, columns)).unwrap()
}

/// Gives `call` a new sampler and a new head on each path. It returns how many rows of logits it asked for.
fn assert_each_row_once(name: &str, call: impl Fn(&Sampler, &Head) -> usize) {
    for path in [FUSED, SamplingPath::Host, SamplingPath::Tensor] {
        let head = Head::new(&matrix(COLUMNS, WIDTH), None).unwrap();
        let rows = call(&Sampler::builder(COLUMNS).path(path).build(), &head) as u64;
        let counts = head.counts();
        assert_eq!(counts.rows, rows, "{name} on {path:?}");
        // A row that starts on bounds may compute up to half of its logits before it gives up on those.
        assert!(2 * counts.logits <= 3 * rows * COLUMNS as u64, "{name} on {path:?}: {counts:?}");
    }
}

#[test]
fn in_a_step_with_logprobs() {
    for settings in [
        "remove_invalid_values: true",
        "guidance_scale: 2",
        "guidance_scale: 2\nremove_invalid_values: true\nearly_stop_window: 3",
        "watermarking_config: {hashing_key: 5}\nreturn_entropy: true",
        "n: 3",
        "beam_width: 3",
        "beam_width: 3\nguidance_scale: 2",
    ] {
        for has_processor in [false, true] {
            assert_each_row_once(settings, |sampler, head| {
                let mut group =
                    sampler.group(&params(&format!("logprobs: 3\n{settings}")), &[1]).unwrap();
                let sequence = group.running_mut().next().unwrap();
                if has_processor {
                    sequence.add_processor(|_, _, _| Ok(()));
                }
                let mut batch = Batch::new();
                batch.push(sequence, 0..1).unwrap();
                if sequence.unconditional_position().is_some() {
                    batch.push_unconditional(sequence, 0..1).unwrap();
                }
                let hidden = matrix(batch.tokens(), WIDTH);
                let steps =
                    sampler.step_groups(head.logits(&hidden).unwrap(), &batch, [&mut group], &[]);
                steps.unwrap().remove(0).unwrap();
                batch.tokens()
            });
        }
    }
}

#[test]
fn when_drafting_with_probabilities() {
    assert_each_row_once("a draft", |sampler, head| {
        let sequence = sampler.sequence(&params("top_k: 9"), &[1]).unwrap();
        let mut drafter = Drafter::new(&sequence).with_probabilities();
        let hidden = matrix(1, WIDTH);
        sampler.draft(head.logits(&hidden).unwrap(), [&mut drafter]).unwrap().remove(0).unwrap();
        1
    });
}

#[test]
fn when_a_draft_is_weighed() {
    for acceptance in [Acceptance::Rejection, Acceptance::Block, Acceptance::All] {
        assert_each_row_once(&format!("{acceptance:?}"), |sampler, head| {
            // Only the drafted token is allowed, so every rule accepts it and reads both rows.
            let mut sequence = sampler.sequence(&params("allowed_token_ids: [7]"), &[1]).unwrap();
            let draft = Draft::new([7]).acceptance(acceptance);
            let mut batch = Batch::new();
            batch.push_draft(&sequence, 0..1, &draft).unwrap();
            let hidden = matrix(2, WIDTH);
            sampler
                .verify(head.logits(&hidden).unwrap(), &batch, [&mut sequence], &[draft])
                .unwrap();
            assert_eq!(sequence.output(), [7, 7]);
            2
        });
    }
}
