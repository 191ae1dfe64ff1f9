//! Which mask wins over which.

use sampling_engine::{FinishReason, RowEdits, RowError, Sampler};

use crate::{GONE, params, samplers, tensor};

/// The survivors among five tokens, which both paths must agree on. `None` if there are none.
fn survivors(yaml: &str, prompt: &[u32], output: &[u32], edits: RowEdits<'_>) -> Option<Vec<u32>> {
    let [fused, tensor_path] = samplers(5).map(|sampler| {
        let mut sequence = sampler.sequence(&params(yaml), prompt).unwrap();
        output.iter().for_each(|&token| sequence.push(token).unwrap());
        let logits = tensor(&[1f32, 2.0, 3.0, 4.0, GONE]);
        let row = sampler.filtered_logits_with(&logits, [&sequence], &[edits]).unwrap().remove(0);
        assert!(matches!(row, Ok(_) | Err(RowError::NoToken)));
        let logits = row.ok()?.to_vec1::<f32>().unwrap();
        Some((0..5).filter(|&id| logits[id as usize] > GONE).collect())
    });
    assert_eq!(fused, tensor_path);
    fused
}

fn kept(yaml: &str, prompt: &[u32], output: &[u32]) -> Vec<u32> {
    survivors(yaml, prompt, output, RowEdits::new()).unwrap()
}

#[test]
fn bad_words_and_ngrams_match_across_the_end_of_the_prompt() {
    let words = "bad_words_ids: [[0], [2, 1, 3], [2, 2, 1, 2], [3, 1, 1]]";
    assert_eq!(kept(words, &[2], &[1]), [1, 2]);
    assert_eq!(kept(words, &[], &[]), [1, 2, 3]);
    assert_eq!(kept("no_repeat_ngram_size: 3", &[99, 1, 2, 1, 3, 99], &[1]), [0, 1, 3]);
    assert_eq!(kept("no_repeat_ngram_size: 1", &[99, 1], &[3]), [0, 2]);
}

#[test]
fn a_forced_token_overrides_the_soft_masks_and_the_model() {
    let soft = "stop_token_ids: [4]\nmin_tokens: 9\nbad_words_ids: [[4]]\nno_repeat_ngram_size: 1\nlogit_bias: {4: -.inf}";
    let forced = format!("{soft}\nforced_first_token_id: 4");
    assert_eq!(survivors(&forced, &[4], &[], RowEdits::new().bias(&[(4, GONE)])), Some(vec![4]));
    assert_eq!(kept(&forced, &[], &[0]), [1, 2, 3]);
}

#[test]
fn a_forced_token_does_not_override_the_hard_masks() {
    for hard in
        ["banned_token_ids: [1]", "allowed_token_ids: [2]", "stop_token_ids: [1]\nban_eos: true"]
    {
        assert_eq!(
            survivors(&format!("{hard}\nforced_first_token_id: 1"), &[], &[], RowEdits::new()),
            None
        );
    }
    assert_eq!(
        survivors("forced_first_token_id: 1", &[], &[], RowEdits::new().bitmask(&[0b1101])),
        None
    );
}

#[test]
fn the_last_token_is_forced_at_either_limit_and_beats_the_first() {
    let forced = "forced_first_token_id: 0\nforced_last_token_id: 1";
    assert_eq!(kept(&format!("{forced}\nmax_tokens: 1"), &[3], &[]), [1]);
    assert_eq!(kept(&format!("{forced}\nmax_total_tokens: 4"), &[3, 3], &[3]), [1]);
    assert_eq!(kept(&format!("{forced}\nmax_total_tokens: 5"), &[3, 3], &[3]), [0, 1, 2, 3]);
}

#[test]
fn stop_tokens_wait_for_the_minimum_unless_a_bitmask_allows_nothing_else() {
    for minimum in ["min_tokens: 2", "min_total_tokens: 3"] {
        let yaml = format!("stop_token_ids: [3]\n{minimum}");
        assert_eq!(kept(&yaml, &[0], &[0]), [0, 1, 2]);
        assert_eq!(kept(&yaml, &[0], &[0, 0]), [0, 1, 2, 3]);
        assert_eq!(survivors(&yaml, &[0], &[], RowEdits::new().bitmask(&[0b1010])), Some(vec![1]));
        assert_eq!(
            survivors(&yaml, &[0], &[], RowEdits::new().bitmask(&[0b1110_1000])),
            Some(vec![3])
        );
    }
}

#[test]
fn an_ignored_stop_token_is_drawn_and_a_banned_one_is_not() {
    let sampler = Sampler::new(2);
    let step = |yaml: &str| {
        let params = params(&format!("temperature: 0\nstop_token_ids: [1]\n{yaml}"));
        let mut sequence = sampler.sequence(&params, &[]).unwrap();
        let sample =
            sampler.step(&tensor(&[0f32, 1.0]), [&mut sequence]).unwrap().remove(0).unwrap();
        (sample.token, sample.finish_reason)
    };
    assert_eq!(step(""), (1, Some(FinishReason::StopToken(1))));
    assert_eq!(step("ignore_eos: true"), (1, None));
    assert_eq!(step("ban_eos: true"), (0, None));
}
