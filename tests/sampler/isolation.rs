//! What a costly request, a panic or an odd order of calls does to itself, and to nothing else.

use sampling_engine::speculation::Drafter;
use sampling_engine::{
    BoxError, FinishReason, Progress, RowError, Sampler, SamplerBuilder, Sequence, Stopper,
    Vocabulary,
};
use serde_json::{Value, json};

use crate::{FUSED, params, tensor, toy};

const BYTES: usize = 256;
/// Each byte, and then each text of six letters from `a` and `b`.
const WIDTH: usize = BYTES + 64;
/// Its lexer has a state for each of the last 20 letters' spellings.
const MANY_STATES: &str = "[ab]*a[ab]{19}c";

struct Words(Vec<Vec<u8>>);

impl Vocabulary for Words {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        assert_ne!(text, "boom");
        Ok(text.bytes().map(u32::from).collect())
    }
}

fn builder() -> SamplerBuilder {
    let word = |bits: u8| (0..6).map(|bit| b'a' + (bits >> bit & 1)).collect();
    let words = (0..=u8::MAX).map(|byte| vec![byte]).chain((0..64).map(word));
    Sampler::builder(WIDTH).path(FUSED).vocabulary(Words(words.collect())).untrusted_limits()
}

fn start(sampler: &Sampler, mut settings: Value) -> Sequence {
    settings["seed"] = json!(5);
    sampler.sequence(&params(&settings.to_string()), &[1]).unwrap()
}

fn push(sequence: &mut Sequence, text: &[u8]) {
    text.iter().for_each(|&byte| sequence.push(byte.into()).unwrap());
}

fn step(sampler: &Sampler, sequence: &mut Sequence) -> Result<u32, RowError> {
    Ok(sampler.step(&tensor(&[0f32; WIDTH]), [sequence]).unwrap().remove(0)?.token)
}

fn only(byte: u8) -> candle_core::Tensor {
    tensor(
        (0..WIDTH).map(|id| if id == usize::from(byte) { 90f32 } else { 0.0 }).collect::<Vec<_>>(),
    )
}

/// The error of `odd` when it is beside a plain request, whose tokens must not change.
fn error_beside_a_plain_request(sampler: &Sampler, mut odd: Sequence) -> RowError {
    let (mut plain, mut alone) = (start(sampler, json!({})), start(sampler, json!({})));
    for _ in 0..500 {
        let logits = tensor(&[[0f32; WIDTH]; 2]);
        let mut rows = sampler.step(&logits, [&mut plain, &mut odd]).unwrap();
        assert_eq!(rows.remove(0).map(|sample| sample.token), step(sampler, &mut alone));
        if let Err(error) = rows.remove(0) {
            return error;
        }
    }
    panic!("it never failed")
}

#[test]
fn a_grammar_past_its_budget_fails_alone_and_says_so() {
    let sampler = builder().build();
    let joined = |item: fn(usize) -> String, by| (0..700).map(item).collect::<Vec<_>>().join(by);
    let crowded = format!(
        "start: part+\npart: {}\nhead: {}\n{}",
        joined(|i| format!("head tail{i}"), "|"),
        joined(|i| format!("/[a-z]|q{i}/"), "|"),
        joined(|i| format!("tail{i}: \"{i}.\" |"), "\n")
    );
    for grammar in [crowded.as_str(), "start: tree\ntree: tree tree | \"a\""] {
        let error =
            error_beside_a_plain_request(&sampler, start(&sampler, json!({"grammar": grammar})));
        assert!(matches!(error, RowError::Constraint { .. }), "{error}");
        let again =
            error_beside_a_plain_request(&sampler, start(&sampler, json!({"grammar": grammar})));
        assert_eq!(error, again);
        assert!(error.to_string().len() < 2000);
    }
}

#[test]
fn untrusted_limits_refuse_by_name_what_the_defaults_take() {
    let (untrusted, trusting) = (builder().build(), toy::sampler(WIDTH).build());
    for (name, value) in [
        ("n", json!(129)),
        ("best_of", json!(129)),
        ("beam_width", json!(33)),
        ("logprobs", json!(257)),
        ("stop", json!(["x".repeat(4097)])),
        ("regex", json!("a".repeat((1 << 18) + 1))),
        ("banned_token_ids", json!(vec![1; (1 << 18) + 1])),
    ] {
        let params = params(&json!({name: value, "max_tokens": 1}).to_string());
        let error = untrusted.group(&params, &[1]).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains("this sampler's limit"), "{error}");
        assert!(name == "regex" || trusting.group(&params, &[1]).is_ok(), "{name}");
    }
}

#[test]
fn masks_after_truncating_are_those_of_a_new_sequence() {
    let sampler = builder().build();
    let settings = json!({"grammar": "start: \"(\" RUN \")\" | \"[\" RUN \"]\"\nRUN: /z+/"});
    let mut sequence = start(&sampler, settings);
    for (open, close) in [(b'(', b')'), (b'[', b']'), (b'(', b')')] {
        sequence.truncate(0);
        push(&mut sequence, &[open, b'z']);
        let row = crate::filtered(&sampler, &tensor(&[0f32; WIDTH]), &sequence, Default::default());
        let allowed: Vec<u8> =
            (0..=u8::MAX).filter(|&id| row[usize::from(id)].is_finite()).collect();
        assert_eq!(allowed, [close, b'z']);
    }
}

#[test]
fn forks_and_drafters_use_up_nothing_of_their_parents() {
    let sampler = builder().build();
    let new = || start(&sampler, json!({"regex": MANY_STATES, "banned_token_ids": [b'c']}));
    let (mut alone, mut parent) = (new(), new());
    for position in 0..60 {
        let (mut fork, mut drafter) = (parent.fork(position + 1), Drafter::new(&parent));
        for _ in 0..4 {
            step(&sampler, &mut fork).unwrap();
            sampler.draft(&tensor(toy::logits(&[position], WIDTH)), [&mut drafter]).unwrap();
        }
        assert_eq!(step(&sampler, &mut parent).unwrap(), step(&sampler, &mut alone).unwrap());
    }
}

#[test]
fn a_counted_string_can_grow_long() {
    let sampler = builder().build();
    let mut sequence =
        start(&sampler, json!({"json_schema": {"type": "string", "maxLength": 70_000}}));
    push(&mut sequence, b"\"");
    (0..4_000).for_each(|index| sequence.push((BYTES + index % 64) as u32).unwrap());
    sampler.step(&only(b'"'), [&mut sequence]).unwrap().remove(0).unwrap();
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::Grammar));
}

#[test]
fn raising_a_limit_keeps_characters_and_stop_strings_whole() {
    let sampler = builder().build();
    for cut in 1..=4 {
        let mut sequence = start(&sampler, json!({"stop": ["€!"], "max_tokens": cut}));
        let (before, after) = "x€!".as_bytes().split_at(cut);
        push(&mut sequence, before);
        sequence.set_params(&params("stop: ['€!']\nmax_tokens: 9")).unwrap();
        push(&mut sequence, after);
        assert!(matches!(sequence.finish_reason(), Some(FinishReason::StopString(_))), "{cut}");
        // What a limit has let out cannot be taken back.
        assert_eq!(sequence.text(), if cut == 4 { "x€" } else { "x" });
    }
}

#[test]
fn a_sample_commits_only_after_the_tokens_that_it_was_drawn_after() {
    let sampler = builder().build();
    let mut sequence = start(&sampler, json!({}));
    push(&mut sequence, b"ab");
    let sample = sampler.sample(&only(b'c'), [&sequence]).unwrap().remove(0).unwrap();
    for (history, result) in [(b"bb", Err(RowError::StaleSample)), (b"ab", Ok(()))] {
        sequence.truncate(0);
        push(&mut sequence, history);
        assert_eq!(sequence.commit(&sample).map(drop), result);
    }
}

#[test]
fn a_panic_in_the_callers_code_is_an_error() {
    struct Faulty(bool);
    impl Stopper for Faulty {
        fn check(&self, _: &Progress<'_>) -> Option<FinishReason> {
            panic!("in check")
        }

        fn reads_probabilities(&self) -> bool {
            assert!(self.0, "in reads_probabilities");
            false
        }
    }
    let sampler = builder().build();
    for answers in [false, true] {
        let mut sequence = start(&sampler, json!({}));
        sequence.add_stopper(Faulty(answers));
        assert!(matches!(
            error_beside_a_plain_request(&sampler, sequence),
            RowError::Stopper { .. }
        ));
    }
    assert!(sampler.sequence(&params("bad_words: [boom]"), &[1]).is_err());

    let faulty = builder().batch_processor(|_, _| panic!("in a batch processor")).build();
    let error = faulty.step(&only(7), [&mut start(&faulty, json!({}))]).unwrap_err();
    assert!(error.to_string().contains("in a batch processor"), "{error}");
}
