//! Snapshots. The files in `tests/data/snapshots` are what users hold: never edit them.

use std::sync::Arc;

use crate::tiny_tokenizer::TinyTokenizer;
use sampling_engine::{
    FinishReason, Logits, Sampler, Sequence, Snapshot, SnapshotError, TokenizerVocabulary,
    Vocabulary,
};
use serde_json::{Value, json};

use crate::toy::{self, Pieces};
use crate::{GONE, params};

const JSON: &str = include_str!("../data/snapshots/v1.json");
const POSTCARD: &[u8] = include_bytes!("../data/snapshots/v1.postcard");
const SETTINGS: &str = "seed: 18446744073709551615\nlogit_bias: {9: -.inf}\nmirostat: 2\nfrequency_penalty: 0.5\n\
    stop: [a ca]\nlogprobs: 1\nearly_stop_window: 4\nmax_tokens: 20";

fn step(sampler: &Sampler, sequence: &mut Sequence) {
    let row = [2.0, 1.5, 1.0, 0.0, 0.5, 1.0, 0.0, -1.0, -2.0, 9.0];
    sampler.step_with(Logits::f32(&row, 10), [sequence], &[]).unwrap().remove(0).unwrap();
}

fn the_stored_sequence(sampler: &Sampler) -> Sequence {
    let mut sequence = sampler.sequence(&params(SETTINGS), &[1, 2]).unwrap().fork(3);
    step(sampler, &mut sequence);
    sequence.extend_prompt(&[4, 77]).unwrap();
    (0..3).for_each(|_| step(sampler, &mut sequence));
    sequence.push(0).unwrap();
    sequence.veto(1).unwrap();
    sequence
}

#[test]
fn version_1_opens_whole_in_both_formats() {
    let sampler = toy::sampler(10).build();
    for snapshot in
        [serde_json::from_str(JSON).unwrap(), postcard::from_bytes::<Snapshot>(POSTCARD).unwrap()]
    {
        let (mut restored, mut original) =
            (sampler.restore(&snapshot).unwrap(), the_stored_sequence(&sampler));
        assert_eq!(restored.params().logit_bias.as_ref().unwrap()[&9], GONE);
        assert_eq!((restored.seed(), restored.stream(), restored.attempt()), (u64::MAX, 3, 1));
        while original.finish_reason().is_none() {
            assert_eq!((restored.tokens(), restored.text()), (original.tokens(), original.text()));
            approx::assert_abs_diff_eq!(
                restored.mirostat_mu().unwrap(),
                original.mirostat_mu().unwrap(),
                epsilon = 1e-4
            );
            step(&sampler, &mut restored);
            step(&sampler, &mut original);
        }
        assert_eq!(restored.finish_reason(), original.finish_reason());
    }
}

/// Release fbf06a0 did not decode added tokens, so its checksum and its counts are of other bytes than today's.
#[test]
fn the_first_releases_spelling_of_an_added_token_opens_behind_any_wrapper() {
    let decoder = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    let tiny = TinyTokenizer::new(decoder, &["cat"], &["▁▁"]);
    let vocabulary =
        TokenizerVocabulary::from_json(tiny.tokenizer.to_string(false).unwrap()).unwrap();
    let wrapped: Arc<dyn Vocabulary> = Arc::new(vocabulary);
    let sampler = Sampler::builder(tiny.tokenizer.get_vocab_size(true)).vocabulary(wrapped).build();
    let mut sequence = sampler.sequence(&params("stop: catfish"), &[tiny.id("cat")]).unwrap();
    sequence.push(tiny.id("▁▁")).unwrap();
    sequence.push(tiny.id("cat")).unwrap();

    let stored_with = |text: &str| {
        let mut snapshot = serde_json::to_value(sequence.snapshot().unwrap()).unwrap();
        let mut state: Value = serde_json::from_str(snapshot["state"].as_str().unwrap()).unwrap();
        state["text_crc32"] = json!(crc32fast::hash(text.as_bytes()));
        // After either token, the added one had been sent, and "cat" was held back.
        for place in 0..2 {
            state["output"][place][4] = json!("▁▁".len());
        }
        snapshot["crc32"] = json!(crc32fast::hash(state.to_string().as_bytes()));
        snapshot["state"] = json!(state.to_string());
        serde_json::from_value::<Snapshot>(snapshot).unwrap()
    };
    let mut restored = sampler.restore(&stored_with("▁▁cat")).unwrap();
    assert_eq!(restored.text(), "  ");
    restored.push(tiny.id("▁▁")).unwrap();
    assert_eq!(restored.text(), "  cat  ");
    assert!(matches!(
        sampler.restore(&stored_with("▁▁dog")),
        Err(SnapshotError::OtherVocabulary { .. })
    ));
}

#[test]
fn no_flipped_bit_goes_unnoticed() {
    let sampler = toy::sampler(10).build();
    for bit in 0..8 * POSTCARD.len() {
        let mut bytes = POSTCARD.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let opened = postcard::from_bytes::<Snapshot>(&bytes)
            .ok()
            .map(|snapshot| sampler.restore(&snapshot));
        assert!(opened.is_none_or(|result| result.is_err()), "bit {bit}");
    }
}

#[test]
fn each_refusal_says_why() {
    let refusal = |sampler: Sampler, key: &str, value: Value| {
        let mut stored: Value = serde_json::from_str(JSON).unwrap();
        stored[key] = value;
        sampler.restore(&serde_json::from_value(stored).unwrap()).unwrap_err().to_string()
    };
    let unchanged =
        |builder: sampling_engine::SamplerBuilder| refusal(builder.build(), "version", json!(1));
    for (error, message) in [
        (
            refusal(Sampler::new(10), "version", json!(2)),
            "has version 2, but this release reads versions up to 1",
        ),
        (refusal(Sampler::new(10), "state", json!("{}")), "corrupt: its checksum does not match"),
        (unchanged(toy::sampler(11)), "it has 10 tokens, and the sampler 11"),
        (
            unchanged(Sampler::builder(10).vocabulary(Pieces(&[b"z"]))),
            "its output has other text here",
        ),
        (unchanged(Sampler::builder(10)), "stop holds text"),
        (unchanged(toy::sampler(10).max_logprobs(0)), "logprobs is 1, but must be at most 0"),
    ] {
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn closures_and_beams_cannot_be_stored() {
    let sampler = Sampler::new(4);
    let mut sequence = sampler.sequence(&params(""), &[]).unwrap();
    sequence.add_processor(|_, _, _| Ok(()));
    let group = sampler.group(&params("beam_width: 2"), &[1]).unwrap();
    for (sequence, word) in [(&sequence, "closure"), (group.running().next().unwrap(), "beam")] {
        assert!(
            matches!(sequence.snapshot(), Err(SnapshotError::NotStorable { reason, .. }) if reason.contains(word))
        );
    }
}

#[test]
fn a_worker_without_a_vocabulary_hands_over_its_first_token_and_a_hopeless_logprob() {
    let (prefill, decode) = (Sampler::new(10), toy::sampler(10).build());
    let mut sequence = prefill
        .sequence(&params("logprobs: 0\nforced_first_token_id: 2\nstop_token_ids: [3]"), &[1])
        .unwrap();
    prefill.step_with(Logits::f32(&[GONE; 10], 10), [&mut sequence], &[]).unwrap();
    let stored = serde_json::to_string(&sequence.snapshot().unwrap()).unwrap();
    let mut restored = decode.restore(&serde_json::from_str(&stored).unwrap()).unwrap();
    assert_eq!(restored.cumulative_logprob(), Some(f64::NEG_INFINITY));

    restored.push(3).unwrap();
    let finished = decode.restore(&restored.snapshot().unwrap()).unwrap();
    assert_eq!(
        (&*finished.text(), finished.finish_reason()),
        ("ab", Some(&FinishReason::StopToken(3)))
    );
}

#[test]
fn the_error_for_a_malformed_state_does_not_quote_a_watermark_key() {
    let state = json!("hashing_key: 987654321").to_string();
    let stored = json!({"version": 1, "crc32": crc32fast::hash(state.as_bytes()), "state": state});
    let error = Sampler::new(10).restore(&serde_json::from_value(stored).unwrap()).unwrap_err();
    assert!(error.to_string().contains("hashing_key: <number>"), "{error}");
}
