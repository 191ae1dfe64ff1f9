//! A small example for each parameter that otherwise only the random tests reach.

use approx::assert_abs_diff_eq;
use sampling_engine::{RowEdits, Sampler, Sequence};

use crate::{GONE, filtered, params, samplers, tensor};

const ROW: [f32; 4] = [2.0, 1.0, -1.0, -2.0];

fn sequence(sampler: &Sampler, settings: &str, prompt: &[u32], output: &[u32]) -> Sequence {
    let mut sequence = sampler.sequence(&params(&format!("seed: 1\n{settings}")), prompt).unwrap();
    for &token in output {
        sequence.push(token).unwrap();
    }
    sequence
}

/// Asserts what `settings` make of [`ROW`] on both paths.
#[track_caller]
fn assert_row(settings: &str, prompt: &[u32], output: &[u32], wanted: [f32; 4]) {
    for sampler in samplers(ROW.len()) {
        let sequence = sequence(&sampler, settings, prompt, output);
        let got = filtered(&sampler, &tensor(&ROW), &sequence, RowEdits::new());
        let is_close = |(&got, wanted): (&f32, f32)| got == wanted || (got - wanted).abs() < 1e-5;
        assert!(got.iter().zip(wanted).all(is_close), "{got:?}, not {wanted:?}: {settings}");
    }
}

#[test]
fn the_last_token_is_forced_only_at_the_limit() {
    assert_row("forced_last_token_id: 3\nmax_tokens: 2", &[], &[], ROW);
    assert_row("forced_last_token_id: 3\nmax_tokens: 2", &[], &[0], [GONE, GONE, GONE, 0.0]);
}

#[test]
fn sequence_biases_add_up_but_for_those_of_equal_lists() {
    let biases = "sequence_bias: [[[1, 0], 9], [[1, 0], 1], [[0], 0.5], [[2, 3], 7]]";
    assert_row(biases, &[1], &[], [3.5, 1.0, -1.0, -2.0]);
}

#[test]
fn the_source_is_the_prompt_unless_an_encoders_input_is_given() {
    let penalty = "encoder_repetition_penalty: 2";
    assert_row(penalty, &[0, 2], &[1], [4.0, 1.0, -0.5, -2.0]);
    assert_row(&format!("{penalty}\nencoder_input_ids: [1]"), &[0], &[], [2.0, 2.0, -1.0, -2.0]);
    assert_row("encoder_no_repeat_ngram_size: 2", &[0, 2], &[0, 1, 0], [2.0, 1.0, GONE, -2.0]);
}

#[test]
fn the_prompt_counts_towards_presence_only_on_request() {
    assert_row("presence_penalty: 1", &[0], &[1], [2.0, 0.0, -1.0, -2.0]);
    assert_row("presence_penalty: 1\npenalize_prompt: true", &[0], &[1], [1.0, 0.0, -1.0, -2.0]);
}

#[test]
fn a_slope_softens_the_penalty_in_the_older_half_of_the_window() {
    let settings = "repetition_penalty: 3\npenalty_last_n: 2\npenalty_slope: 0.5";
    assert_row(settings, &[0, 3, 2], &[], [2.0, 1.0, -3.0, -4.0]);
}

#[test]
fn dry_heeds_its_allowed_length_and_its_window() {
    let history = [1, 2, 0, 1, 2];
    let dry = |more: &str| format!("dry_multiplier: 1\ndry_base: 3\n{more}");
    assert_row(&dry(""), &history, &[], [1.0, 1.0, -1.0, -2.0]);
    assert_row(&dry("dry_allowed_length: 1"), &history, &[], [-1.0, 1.0, -1.0, -2.0]);
    assert_row(&dry("dry_last_n: 4"), &history, &[], ROW);
}

#[test]
fn a_smoothing_curve_of_three_is_a_cube() {
    assert_row("smoothing_factor: 0.5\nsmoothing_curve: 3", &[], &[], [2.0, 1.5, -11.5, -30.0]);
}

#[test]
fn temperature_last_lets_a_truncation_see_the_unscaled_row() {
    let settings = "temperature: 4\nmin_p: 0.2";
    assert_row(settings, &[], &[], [0.5, 0.25, -0.25, -0.5]);
    assert_row(&format!("{settings}\ntemperature_last: true"), &[], &[], [0.5, 0.25, GONE, GONE]);
}

#[test]
fn xtc_does_nothing_where_it_would_remove_a_spared_token() {
    let xtc = |more: &str| format!("xtc_probability: 1\nstop_token_ids: [0]\n{more}");
    assert_row(&xtc("xtc_spared_ids: [1]"), &[], &[], [GONE, 1.0, -1.0, -2.0]);
    assert_row(&xtc("xtc_spared_ids: [0]"), &[], &[], ROW);
    assert_row(&xtc("xtc_spares_ends: true"), &[], &[], ROW);
}

#[test]
fn mirostat_learns_from_the_cut_row_only_on_request() {
    // With μ at 1 bit, only the first token passes. Its surprise is 1/2 bit before the cut, and 0 after.
    let first = 0.5f32.sqrt();
    let row = tensor(&[first.ln(), (1.0 - first).ln()]);
    let mirostat = "mirostat: 2\nmirostat_tau: 0.5\nmirostat_eta: 1";
    for sampler in samplers(2) {
        for (renormalizes, mu) in [(false, 1.0), (true, 1.5)] {
            let settings = format!("{mirostat}\nmirostat_renormalize: {renormalizes}");
            let mut sequence = sequence(&sampler, &settings, &[], &[]);
            sampler.step(&row, [&mut sequence]).unwrap().remove(0).unwrap();
            assert_abs_diff_eq!(sequence.mirostat_mu().unwrap(), mu, epsilon = 1e-5);
        }
    }
}

#[test]
fn adaptive_p_corrects_less_for_one_token_the_longer_it_remembers() {
    // Both tokens have p = 0.5. After one of them the mean is 0.5 with no memory, and 0.45 with a
    // decay of 0.5. The aim is then 0.3 or 0.35, which is d = 2/3 or 1/2 away.
    let row = tensor(&[0f32; 2]);
    for sampler in samplers(2) {
        for (decay, d) in [(0.0, 2f32 / 3.0), (0.5, 0.5)] {
            let settings = format!("adaptive_target: 0.4\nadaptive_decay: {decay}");
            let mut sequence = sequence(&sampler, &settings, &[], &[]);
            sampler.step(&row, [&mut sequence]).unwrap().remove(0).unwrap();
            let got = filtered(&sampler, &row, &sequence, RowEdits::new());
            assert_abs_diff_eq!(got[0], 5.0 - 10.0 * d * d / (1.0 + d), epsilon = 1e-4);
        }
    }
}
