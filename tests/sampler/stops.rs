//! Stop strings, streamed text, the loop stopper and the context limit.

use proptest::collection::vec;
use proptest::prelude::*;
use sampling_engine::{
    FinishReason, Progress, RowError, Sampler, SamplingParams, Sequence, Stopper,
};
use sampling_reference::check;

use crate::toy::Pieces;
use crate::{GONE, params, samplers, tensor};

const PIECES: &[&[u8]] =
    &[b"ok <", b"EN", b"D> tail", b"x", b"\xf0\x9f", b"\x98", b"\x80!", b"</s>"];

/// The text of each sample, when the model insists on `tokens`.
fn stream(
    pieces: &'static [&'static [u8]],
    params: &SamplingParams,
    tokens: &[u32],
) -> (Vec<String>, Sequence) {
    let sampler = Sampler::builder(pieces.len()).vocabulary(Pieces(pieces)).build();
    let (mut sequence, mut texts) = (sampler.sequence(params, &[0, 1]).unwrap(), Vec::new());
    for &token in tokens {
        let row: Vec<f32> =
            (0..pieces.len() as u32).map(|id| if id == token { 0.0 } else { GONE }).collect();
        let Ok(sample) = sampler.step(&tensor(row), [&mut sequence]).unwrap().remove(0) else {
            break;
        };
        texts.push(sample.text);
        assert_eq!(texts.concat(), sequence.text());
    }
    (texts, sequence)
}

fn texts(yaml: &str, tokens: &[u32]) -> Vec<String> {
    stream(PIECES, &params(yaml), tokens).0
}

#[test]
fn a_stop_string_split_over_three_tokens_leaks_nothing() {
    let (sent, sequence) = stream(PIECES, &params("stop: <END>"), &[0, 1, 2, 3]);
    assert_eq!(sent, ["ok ", "", ""]);
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::StopString("<END>".into())));
    assert_eq!(
        texts("stop: <END>\ninclude_stop_str_in_output: true", &[0, 1, 2]),
        ["ok ", "", "<END>"]
    );
}

#[test]
fn text_that_was_held_back_comes_out_when_it_cannot_be_a_stop() {
    assert_eq!(texts("stop: <END>", &[0, 1, 3]), ["ok ", "", "<ENx"]);
    assert_eq!(texts("stop: <END>\nmax_tokens: 2", &[0, 1]), ["ok ", "<EN"]);
    assert_eq!(texts("stop: <END>\nstop_token_ids: [7]", &[0, 7]), ["ok ", "<"]);
}

#[test]
fn the_prompt_and_the_minimum_length_are_not_searched() {
    assert_eq!(texts("stop: <END>", &[2, 3]), ["D> tail", "x"]);
    assert_eq!(texts("stop: x\nmin_tokens: 2", &[3, 3, 3, 3]), ["x", "x", ""]);
}

#[test]
fn a_character_split_over_tokens_streams_whole() {
    assert_eq!(texts("", &[3, 4, 5, 6]), ["x", "", "", "😀!"]);
    assert_eq!(texts("stop: 😀", &[3, 4, 5, 6, 3]), ["x", "", "", ""]);
    assert_eq!(texts("max_tokens: 3", &[4, 3, 4]), ["", "\u{fffd}x", "\u{fffd}"]);
}

#[test]
fn any_tokenisation_stops_where_a_byte_by_byte_reader_would() {
    const SMALL: &[&[u8]] = &[b"a", b"b", b"ab", b"baa", b"", b"\xc3", b"\xa9", b"\xa9a\xc3"];
    check(
        3000,
        (vec("[abé]{1,4}", 1..4), vec(0..8u32, 1..14), any::<bool>()),
        |(stops, tokens, is_included)| {
            let params =
                SamplingParams::builder().stop(&stops).include_stop_str_in_output(is_included);
            let (_, sequence) = stream(SMALL, &params.max_tokens(tokens.len()).build()?, &tokens);

            let bytes: Vec<u8> =
                tokens.iter().flat_map(|&id| SMALL[id as usize]).copied().collect();
            let stop_at = |end: usize| {
                let stop = stops
                    .iter()
                    .filter(|stop| bytes[..end].ends_with(stop.as_bytes()))
                    .max_by_key(|stop| stop.len())?;
                Some((
                    if is_included { end } else { end - stop.len() },
                    FinishReason::StopString(stop.clone()),
                ))
            };
            let (end, reason) = (1..=bytes.len())
                .find_map(stop_at)
                .unwrap_or((bytes.len(), FinishReason::MaxTokens));
            prop_assert_eq!(
                (sequence.text(), sequence.finish_reason()),
                (String::from_utf8_lossy(&bytes[..end]), Some(&reason))
            );
            Ok(())
        },
    );
}

#[test]
fn stop_strings_need_a_vocabulary() {
    let error = Sampler::new(3).sequence(&params("stop: [x]"), &[]).unwrap_err();
    assert!(error.to_string().starts_with("stop holds text, but the sampler has no vocabulary"));
}

#[test]
fn the_loop_stopper_needs_an_unbroken_run_of_certainty_before_truncation() {
    let (sure, unsure) = (tensor(&[9f32, 0.0]), tensor(&[2f32, 0.0]));
    for sampler in samplers(2) {
        let length = |more: &str, rows: &[&candle_core::Tensor]| {
            let mut sequence = sampler
                .sequence(&params(&format!("early_stop_window: 3\ntop_k: 1\n{more}")), &[])
                .unwrap();
            rows.iter().for_each(|row| drop(sampler.step(row, [&mut sequence]).unwrap()));
            (sequence.finish_reason() == Some(&FinishReason::Loop))
                .then_some(sequence.output().len())
        };
        assert_eq!(length("", &[&sure, &sure, &unsure, &sure, &sure, &sure, &sure]), Some(6));
        assert_eq!(length("temperature: 0", &[&unsure; 5]), None);
        assert_eq!(length("temperature: 0.1\ntemperature_last: true", &[&unsure; 5]), Some(3));
        assert_eq!(length("early_stop_threshold: 0.8", &[&unsure; 5]), Some(3));
        assert_eq!(length("frequency_penalty: 3", &[&sure; 3]), None);
    }
}

#[test]
fn a_stopper_that_panics_fails_its_row_alone() {
    struct Broken;
    impl Stopper for Broken {
        fn check(&self, _: &Progress<'_>) -> Option<FinishReason> {
            panic!("oops")
        }
    }
    let sampler = Sampler::new(2);
    let mut sequences = vec![sampler.sequence(&params(""), &[]).unwrap(); 2];
    sequences[0].add_stopper(Broken);
    let rows = sampler.step(&tensor(&[[0f32; 2]; 2]), &mut sequences).unwrap();
    assert!(
        matches!(&rows[..], [Err(RowError::Stopper { message, .. }), Ok(_)] if message.contains("oops"))
    );
    assert_eq!((sequences[0].output().len(), sequences[1].output().len()), (0, 1));
}

#[test]
fn the_context_ends_a_sequence_and_refuses_a_full_prompt() {
    let sampler = Sampler::builder(9).context_length(4).build();
    let mut sequence = sampler.sequence(&params("max_tokens: 50"), &[1, 2]).unwrap();
    assert_eq!(crate::toy::finish(&sampler, &mut sequence).len(), 2);
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::ContextLength));
    let message = "the number of tokens in prompt is 4, but must be below the context length, 4";
    assert_eq!(sampler.sequence(&params(""), &[0; 4]).unwrap_err().to_string(), message);
    assert_eq!(sequence.extend_prompt(&[]).unwrap_err().to_string(), message);
}
