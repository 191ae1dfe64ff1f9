//! The tokens that a seed gives under guidance, repair, the watermarks, timestamps and the length decay.
//!
//! Users rely on a seed giving the same text after an upgrade, and detectors on the same marks. A
//! change to these tokens is a breaking one: do not record them again to make the test pass.

use sampling_engine::{RowEdits, Sampler};

use crate::{GONE, params, samplers, tensor};

/// The row spans three blocks of the draw, and ends inside one.
const WIDTH: u32 = 600;
const PROMPT: [u32; 3] = [5, 300, 17];
const STEPS: usize = 10;

/// Distinct logits from −6 to 4, which follow the last token and the length. Each is exact in f32.
fn logits(tokens: &[u32]) -> Vec<f32> {
    let offset = 31 * tokens[tokens.len() - 1] + 97 * tokens.len() as u32;
    (0..WIDTH).map(|id| ((263 * id + offset) % 641) as f32 / 64.0 - 6.0).collect()
}

/// Logits that need repair at every step, and that hold +∞ at every fourth.
fn damaged_logits(tokens: &[u32]) -> Vec<f32> {
    let mut row: Vec<f32> = logits(tokens).iter().map(|logit| logit - 4.0).collect();
    for id in (0..row.len()).step_by(9) {
        row[id] = f32::NAN;
        row[id + 1] = GONE;
    }
    if tokens.len().is_multiple_of(4) {
        row[tokens.len()] = f32::INFINITY;
        row[400] = f32::INFINITY;
    }
    row
}

fn output(sampler: &Sampler, settings: &str, model: fn(&[u32]) -> Vec<f32>) -> Vec<u32> {
    let settings = params(&format!("seed: 7\nmax_tokens: {STEPS}\n{settings}"));
    let mut sequence = sampler.sequence(&settings, &PROMPT).unwrap();
    while sequence.finish_reason().is_none() {
        let mut edits = RowEdits::new();
        let unconditional;
        if sequence.unconditional_position().is_some() {
            unconditional = tensor(model(&sequence.unconditional_tokens_from(0)));
            edits = edits.unconditional(&unconditional);
        }
        let row = tensor(model(&sequence.tokens()));
        sampler.step_with(&row, [&mut sequence], &[edits]).unwrap().remove(0).unwrap();
    }
    sequence.output().to_vec()
}

#[track_caller]
fn assert_output_of(model: fn(&[u32]) -> Vec<f32>, settings: &str, wanted: &[u32]) {
    for sampler in samplers(WIDTH as usize) {
        assert_eq!(output(&sampler, settings, model), wanted, "{:?}: {settings}", sampler.path());
    }
}

#[track_caller]
fn assert_output(settings: &str, wanted: &[u32]) {
    assert_output_of(logits, settings, wanted);
}

#[test]
fn a_plain_draw_keeps_its_tokens() {
    assert_output("", &[267, 530, 6, 543, 21, 506, 239, 258, 353, 463]);
}

#[test]
fn guidance_keeps_its_tokens() {
    assert_output("guidance_scale: 0.5", &[267, 530, 163, 578, 103, 309, 306, 377, 353, 463]);
    let truncated =
        "guidance_scale: 3\nnegative_prompt_ids: [9, 2]\ntop_k: 40\nrepetition_penalty: 1.3";
    assert_output(truncated, &[438, 539, 210, 575, 144, 309, 277, 278, 353, 395]);
}

#[test]
fn repair_keeps_its_tokens() {
    assert_output_of(
        damaged_logits,
        "remove_invalid_values: true",
        &[267, 400, 108, 526, 45, 400, 189, 320, 353, 400],
    );
    let guided = "remove_invalid_values: true\nguidance_scale: 2";
    assert_output_of(damaged_logits, guided, &[453, 530, 12, 526, 150, 301, 509, 320, 353, 463]);
}

#[test]
fn the_green_list_keeps_its_tokens() {
    let mark = "watermarking_config: {hashing_key: 18446744073709551557, bias: 3}";
    assert_output(mark, &[452, 530, 108, 538, 536, 506, 227, 435, 353, 463]);
    assert_output(
        &format!("{mark}\ntemperature: 0"),
        &[31, 514, 425, 596, 283, 573, 575, 260, 53, 467],
    );
}

#[test]
fn synth_id_keeps_its_tokens() {
    let keys: Vec<i64> = (0..30).map(|index| 977 * index - 5000).collect();
    let mark = format!("watermarking_config: {{ngram_len: 5, keys: {keys:?}}}");
    assert_output(&mark, &[477, 276, 199, 586, 55, 563, 96, 421, 502, 314]);
    assert_output(
        &format!("{mark}\ntemperature: 0"),
        &[477, 276, 199, 586, 55, 105, 235, 417, 478, 356],
    );
    let short = "watermarking_config: {ngram_len: 2, keys: [1, 2, 3], sampling_table_size: 1000}";
    assert_output(
        &format!("{short}\ntop_k: 20"),
        &[438, 544, 12, 574, 561, 528, 495, 440, 295, 458],
    );
}

#[test]
fn the_keyed_draw_keeps_its_tokens() {
    assert_output("watermark_config: {key: 42}", &[267, 530, 6, 543, 584, 33, 178, 46, 256, 311]);
    let truncated = "watermark_config: {key: 9223372036854775815, context_width: 1}\ntop_p: 0.8";
    assert_output(truncated, &[438, 444, 365, 542, 516, 404, 300, 280, 521, 229]);
}

#[test]
fn timestamps_keep_their_tokens() {
    let rules = "return_timestamps: true\nno_timestamps_token_id: 560\nstop_token_ids: [550]\n\
                 max_initial_timestamp_index: 5\nignore_eos: true";
    assert_output(rules, &[562, 144, 578, 595, 132, 342, 495, 596, 598, 463]);
    assert_output(
        &format!("{rules}\ntemperature: 0"),
        &[562, 215, 587, 589, 452, 592, 597, 545, 56, 318],
    );
}

#[test]
fn the_length_decay_keeps_its_tokens() {
    let stop = "stop_token_ids: [3]\nexponential_decay_length_penalty: [2, 1.5]";
    assert_output(stop, &[267, 530, 6, 543, 21, 506, 3]);
    assert_output(
        &format!("{stop}\nignore_eos: true\npresence_penalty: 1"),
        &[267, 530, 6, 543, 21, 506, 3, 3, 3, 3],
    );
}
