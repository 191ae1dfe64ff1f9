//! Where thinking starts and ends, how it is cut short, and the settings of the answer after it.

use sampling_engine::{FinishReason, Sequence};
use serde_json::{Value, json};

use crate::family::{FAMILIES, HERMES};
use crate::model::{Model, STOP};
use crate::{brew, calls_of, with_tea};

/// Takes steps in which the model only wants to write `byte`, and returns the sequence's text.
fn insist(model: &Model, sequence: &mut Sequence, byte: u8, steps: usize) -> String {
    for _ in 0..steps {
        model.offer(sequence, byte.into()).unwrap();
    }
    sequence.text().into()
}

fn thinking_and_answer(model: &Model, prompt: &str, request: Value, text: &str) -> [String; 2] {
    let message = model.message(&model.try_start(prompt, request).unwrap(), text);
    [message.thinking, message.answer]
}

#[test]
fn the_prompt_says_whether_the_output_starts_as_thinking() {
    let model = Model::new(HERMES.tokens(), |builder| builder);
    let end_only = json!({"reasoning_end": "</think>"});
    let by_ids = json!({"reasoning_end_token_ids": model.tokens.ids("</think>")});
    let both = json!({"reasoning_start": "<think>", "reasoning_end": "</think>"});
    for (request, prompt, is_open) in [
        (&end_only, "Tea?", true),
        (&end_only, "Tea?<think></think>\n\n", false),
        (&by_ids, "Tea?", true),
        (&by_ids, "Tea?</think>\n", false),
        (&both, "Tea?", false),
        (&both, "Tea?<think>\n", true),
        (&both, "What is <think>?<|mark|>", false),
    ] {
        let expected = if is_open { ["Yes.", ""] } else { ["", "Yes."] };
        assert_eq!(
            thinking_and_answer(&model, prompt, request.clone(), "Yes."),
            expected,
            "{prompt}"
        );
    }
}

#[test]
fn an_end_marker_given_as_tokens_is_not_found_in_other_tokens() {
    let model = HERMES.model();
    let request = json!({"reasoning_end_token_ids": model.tokens.ids("</think>")});
    let parts = thinking_and_answer(&model, STOP, request, "a<‸/think>b</think>c");
    assert_eq!(parts, ["a</think>b", "c"]);
}

#[test]
fn the_token_that_opens_a_call_ends_the_thinking_but_its_text_does_not() {
    let model = HERMES.model();
    let start = model.start(with_tea(json!({})));
    let call = HERMES.calls(&[brew()]);
    let message = model.message(&start, &format!("<think>Hm.{call}"));
    assert_eq!((calls_of(&message), &*message.thinking), (vec![brew()], "Hm."));

    let spelt = call.replace("<tool_call>", "<‸tool_call>");
    let message = model.message(&start, &format!("<think>{spelt}</think>No."));
    assert_eq!((message.thinking, message.tool_calls), (call, vec![]));
}

#[test]
fn a_spent_budget_forces_the_closing_message_and_then_the_end_marker() {
    for family in FAMILIES {
        let model = family.model();
        let (opening, end) = family.thinking;
        let budget = model.tokens.ids(opening).len() + 3;
        // One message ends as the marker starts, and one repeats what the model was writing.
        for message in ["", " Time is up.", "mm", &end[..1]] {
            let request = json!({"thinking_budget": budget, "thinking_budget_message": message});
            let mut sequence = model.write(&model.start(request), opening);
            let steps = 3 + message.len() + model.tokens.ids(end).len() + 2;
            let text = insist(&model, &mut sequence, b'm', steps);
            assert_eq!(text, format!("{opening}mmm{message}{end}mm"));
            let found = sequence.message();
            assert_eq!([found.thinking, found.answer], [format!("mmm{message}"), "mm".into()]);
        }
    }
}

#[test]
fn the_closing_goes_on_after_a_restore_or_a_truncation() {
    let model = HERMES.model();
    let request = json!({"thinking_budget": 2, "thinking_budget_message": "Done"});
    let mut whole = model.write(&model.start(request), "<think>");
    insist(&model, &mut whole, b'm', 7);
    for length in 1..whole.output().len() {
        let mut cut = whole.clone();
        cut.truncate(length);
        let restored = model.sampler.restore(&cut.snapshot().unwrap()).unwrap();
        for mut sequence in [cut, restored] {
            assert_eq!(insist(&model, &mut sequence, b'm', 8 - length), "<think>mDone</think>m");
        }
    }
}

#[test]
fn the_budget_counts_every_block_of_thinking_and_nothing_else() {
    let model = HERMES.model();
    let start = model.start(with_tea(json!({"thinking_budget": 7})));
    let mut sequence = model.write(&start, "<think>ab</think>A long answer.<think>");
    assert!(insist(&model, &mut sequence, b'm', 4).ends_with("<think>mm</think>m"));
    assert_eq!(sequence.message().thinking, "abmm");

    let text = format!("<think>ab{}", HERMES.calls(&[brew()]));
    assert_eq!(calls_of(&model.message(&start, &text)), [brew()]);
}

#[test]
fn a_loop_ends_the_thinking_and_only_a_loop_in_the_answer_ends_the_output() {
    let model = HERMES.model();
    let request = json!({
        "repetition_detection": {"max_pattern_size": 1, "min_count": 4},
        "thinking_budget_message": "!",
    });
    let mut sequence = model.write(&model.start(request), "<think>");
    assert_eq!(insist(&model, &mut sequence, b'm', 9), "<think>mmmm!</think>mmm");
    assert_eq!(sequence.finish_reason(), None);
    insist(&model, &mut sequence, b'm', 1);
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::Repetition));
}

#[test]
fn the_answer_has_its_own_settings() {
    let model = HERMES.model();
    let mut logits = vec![f32::NEG_INFINITY; model.sampler.vocab_size()];
    logits[usize::from(b'a')] = 0.1;
    logits[usize::from(b'b')] = 0.0;
    let letters = |sequence: &Sequence| {
        let mut sequence = sequence.clone();
        let draw = |_| model.step(&mut sequence, logits.clone()).unwrap().token as u8 as char;
        String::from_iter(std::collections::BTreeSet::from_iter((0..40).map(draw)))
    };
    let watermark = json!({"key": 5, "context_width": 1});
    for (request, in_thinking, in_answer) in [
        (json!({"answer_settings": {"temperature": 0}}), "ab", "a"),
        (json!({"answer_settings": {"top_k": 1}}), "ab", "a"),
        (json!({"temperature": 0, "answer_settings": {"temperature": 1}}), "a", "ab"),
        (json!({"temperature": 0, "answer_settings": {"frequency_penalty": 1}}), "a", "ab"),
        (json!({"watermark_config": watermark, "answer_settings": {"temperature": 0}}), "ab", "a"),
    ] {
        let mut request = request;
        request["seed"] = json!(1);
        let start = model.start(request.clone());
        assert_eq!(letters(&model.write(&start, "<think>")), in_thinking, "{request}");
        assert_eq!(letters(&model.write(&start, "<think>x</think>")), in_answer, "{request}");
        assert_eq!(letters(&model.write(&start, "x")), in_answer, "{request}");

        let mut back = model.write(&start, "<think>x</think>");
        back.truncate(2);
        assert_eq!(letters(&back), in_thinking, "{request}");
    }
}

#[test]
fn a_demanded_call_or_answer_cannot_be_skipped_by_stopping_in_the_thinking() {
    let model = HERMES.model();
    for (request, can_stop) in [
        (with_tea(json!({})), true),
        (with_tea(json!({"tool_choice": "required"})), false),
        (json!({"regex": "yes"}), false),
    ] {
        assert_eq!(model.accepts(&model.start(request), "<think>Hm."), can_stop);
    }
}
