//! Where thinking ends, when its marker or its last character does not line up with the tokens.

use sampling_engine::FinishReason;
use serde_json::json;

use crate::tiny_tokenizer::{TinyTokenizer, piece_of_byte};

#[test]
fn every_tokenisation_of_the_end_marker_wakes_the_grammar() {
    // A thought, the marker and the answer's first character. A token can span any of them.
    const TEXT: &str = "m</t>4";
    let mut words = Vec::new();
    for start in 0..TEXT.len() {
        for end in start + 2..=TEXT.len() {
            words.push(&TEXT[start..end]);
        }
    }
    let tiny = TinyTokenizer::literal(&words, &[]);

    // Bit `n` of `cuts` ends a token after byte `n`.
    for cuts in 0..1 << (TEXT.len() - 1) {
        let mut pieces = Vec::new();
        let mut start = 0;
        for end in 1..=TEXT.len() {
            if end == TEXT.len() || cuts >> (end - 1) & 1 == 1 {
                pieces.push(&TEXT[start..end]);
                start = end;
            }
        }
        let mut sequence = tiny.start(json!({"reasoning_end": "</t>", "regex": "42"}));
        tiny.write(&mut sequence, &pieces);
        let allowed = ["2", "4", "m"].map(|piece| tiny.allows(&sequence, piece));
        assert_eq!(allowed, [true, false, false], "{pieces:?}");
        assert_eq!(sequence.message().thinking, "m", "{pieces:?}");
    }
}

#[test]
fn a_spent_budget_finishes_the_character_under_way_and_starts_no_other() {
    const THOUGHT: &str = "aé語🦀z";
    let tiny = TinyTokenizer::literal(&[], &["</t>"]);
    for budget in 0..THOUGHT.len() {
        let mut sequence = tiny.start(json!({"reasoning_end": "</t>", "thinking_budget": budget}));
        for byte in THOUGHT.bytes() {
            let sample = tiny.offer(&mut sequence, &piece_of_byte(byte)).unwrap();
            if sample.token == tiny.id("</t>") {
                break;
            }
        }
        let kept = &THOUGHT[..THOUGHT.ceil_char_boundary(budget)];
        assert_eq!(sequence.text(), format!("{kept}</t>"), "a budget of {budget}");
    }
}

#[test]
fn a_token_that_ends_the_thinking_and_completes_the_grammar_ends_the_sequence() {
    let tiny = TinyTokenizer::literal(&["</t>42"], &[]);
    let mut sequence = tiny.start(json!({"reasoning_end": "</t>", "regex": "42"}));
    tiny.write(&mut sequence, &["m", "</t>42"]);
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::Grammar));
    let mut changed = sequence.clone();
    changed.set_params(sequence.params()).unwrap();
    assert_eq!(changed.finish_reason(), Some(&FinishReason::Grammar));
}
