//! Guidance, banned strings, repeating patterns, and what a trainer asks for.

use approx::assert_abs_diff_eq;
use sampling_engine::{FinishReason, RowEdits};

use crate::{GONE, filtered, params, samplers, tensor, toy};

#[test]
fn guidance_moves_away_from_the_unconditional_row() {
    let (row, other) = ([1f32, 2.0, 0.5], [2f32, 0.0, 1.0]);
    for sampler in samplers(3) {
        let (sequence, unconditional) =
            (sampler.sequence(&params("guidance_scale: 3"), &[0]).unwrap(), tensor(&other));
        let guided = filtered(
            &sampler,
            &tensor(&row),
            &sequence,
            RowEdits::new().unconditional(&unconditional),
        );
        let expected: Vec<f32> = row.iter().zip(other).map(|(z, u)| u + 3.0 * (z - u)).collect();
        assert_abs_diff_eq!(
            &toy::log_softmax(&guided)[..],
            &toy::log_softmax(&expected)[..],
            epsilon = 1e-4
        );
        assert!(sampler.sample(&tensor(&row), [&sequence]).unwrap()[0].is_err());
    }
}

#[test]
fn a_banned_string_is_never_sent() {
    let sampler = toy::sampler(7).build();
    let mut rewinds = 0;
    for seed in 0..20 {
        let mut sequence = sampler
            .sequence(
                &params(&format!(
                    "seed: {seed}\nmax_tokens: 20\ntemperature: 2\nbanned_strings: [aab]"
                )),
                &[0],
            )
            .unwrap();
        let samples = toy::finish(&sampler, &mut sequence);
        let text: String = samples.iter().map(|sample| sample.text.as_str()).collect();
        assert!(text == sequence.text() && !text.contains("aab"), "{text}");
        rewinds += samples.iter().filter(|sample| sample.rewind.is_some()).count();
    }
    assert!(rewinds > 10, "{rewinds}");
}

#[test]
fn a_repeating_pattern_ends_the_output() {
    let settings = params("repetition_detection: {max_pattern_size: 2, min_count: 3}");
    let mut sequence = toy::sampler(7).build().sequence(&settings, &[0]).unwrap();
    [5, 0, 1, 0, 1, 0, 1].into_iter().for_each(|token| sequence.push(token).unwrap());
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::Repetition));
}

#[test]
fn a_sample_has_its_entropy_and_kept_set_on_request() {
    for sampler in samplers(4) {
        let sequence = sampler
            .sequence(&params("min_p: 0.5\nreturn_entropy: true\nreturn_sampling_mask: true"), &[0])
            .unwrap();
        let sample = sampler
            .sample(&tensor(&[-60.0, 1.0, GONE, 1.0]), [&sequence])
            .unwrap()
            .remove(0)
            .unwrap();
        assert_abs_diff_eq!(sample.entropy.unwrap(), 2f32.ln(), epsilon = 1e-5);
        assert_eq!(sample.sampling_mask, Some(vec![1, 3]));
    }
}
