//! Grammars, the caller's own constraints, and thinking.

use std::sync::{Arc, Mutex};

use sampling_engine::{
    BoxError, Constraint, FinishReason, RowEdits, RowError, Sampler, SamplerBuilder, Sequence,
    Vocabulary,
};
use serde_json::{Value, json};

use crate::{params, paths, tensor, toy};

pub const WIDTH: usize = 100;
pub const END: u32 = 99;

/// The printable ASCII characters, three longer tokens, and two special ones.
struct Ascii(Vec<Vec<u8>>);

impl Vocabulary for Ascii {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(ids(text))
    }

    fn is_special(&self, id: u32) -> bool {
        id >= 98
    }
}

pub fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(|byte| u32::from(byte - b' ')).collect()
}

pub fn builder() -> SamplerBuilder {
    let longer = ["ab", "\":", "true", "<s>", "</s>"].map(|piece| piece.as_bytes().to_vec());
    Sampler::builder(WIDTH)
        .vocabulary(Ascii((b' '..=b'~').map(|byte| vec![byte]).chain(longer).collect()))
}

pub fn start(sampler: &Sampler, mut settings: Value) -> Sequence {
    for (key, value) in
        [("stop_token_ids", json!([END])), ("max_tokens", json!(200)), ("seed", json!(1))]
    {
        settings.as_object_mut().unwrap().entry(key).or_insert(value);
    }
    sampler.sequence(&params(&settings.to_string()), &[98]).unwrap()
}

pub fn allowed(sampler: &Sampler, sequence: &Sequence) -> Result<Vec<u32>, RowError> {
    let row = sampler.filtered_logits(&tensor(&[0f32; WIDTH]), [sequence]).unwrap().remove(0)?;
    Ok((0..)
        .zip(row.to_vec1::<f32>().unwrap())
        .filter(|(_, z)| z.is_finite())
        .map(|(id, _)| id)
        .collect())
}

pub fn push(sequence: &mut Sequence, text: &str) {
    ids(text).into_iter().for_each(|token| sequence.push(token).unwrap());
}

#[test]
fn every_kind_of_grammar_holds_on_both_paths() {
    let is_pair =
        |text: &str| serde_json::from_str::<(bool, u8)>(text).is_ok_and(|pair| pair.1 <= 9);
    let pair = json!({"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}], "items": false, "minItems": 2});
    let kinds = [
        ("json_schema", pair, &is_pair as &dyn Fn(&str) -> bool),
        ("json_schema", json!({}), &|text| {
            serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
        }),
        ("regex", json!("(ab){1,3}/\\d"), &|text| {
            text.starts_with("ab") && text.trim_start_matches("ab").len() == 2
        }),
        ("choice", json!(["a\"b", "a", "x|y\\"]), &|text| ["a\"b", "a", "x|y\\"].contains(&text)),
        ("grammar", json!("start: \"(\" start \")\" | \"x\""), &|text| {
            text.find('x') == Some(text.len() / 2)
        }),
    ];
    for sampler in paths().map(|path| builder().path(path).build()) {
        for (key, grammar, fits) in &kinds {
            let first = start(&sampler, json!({*key: grammar, "temperature": 3}));
            let mut texts = std::collections::HashSet::new();
            for mut sequence in (0..20).map(|stream| first.fork(stream)) {
                toy::finish(&sampler, &mut sequence);
                assert!(
                    sequence.output().len() == 200 || fits(&sequence.text()),
                    "{grammar}: {}",
                    sequence.text()
                );
                texts.insert(sequence.text().into_owned());
            }
            assert!(texts.len() >= 3, "{texts:?}");
        }
    }
}

#[test]
fn properties_come_in_the_schemas_order_and_special_tokens_are_not_text() {
    let sampler = builder().build();
    let schema = r#"{"type": "object", "properties": {"z": {"type": "string"}, "a": true}, "required": ["z", "a"]}"#;
    let mut sequence = sampler.sequence(&params(&format!("json_schema: {schema}")), &[]).unwrap();
    push(&mut sequence, "{\"");
    assert_eq!(allowed(&sampler, &sequence), Ok(ids("z")));
    push(&mut sequence, "z\":\"");
    assert_eq!(allowed(&sampler, &sequence), Ok((0..96).chain([97]).collect()));
}

#[test]
fn the_mask_comes_before_a_top_k_whose_favourite_is_forbidden() {
    let mut row = [0f32; WIDTH];
    (row[ids("x")[0] as usize], row[ids("n")[0] as usize]) = (50.0, 1.0);
    for sampler in paths().map(|path| builder().path(path).build()) {
        let sequence = start(&sampler, json!({"choice": ["yes", "no"], "top_k": 1}));
        let token = |edits| {
            sampler
                .sample_with(&tensor(&row), [&sequence], &[edits])
                .unwrap()
                .remove(0)
                .unwrap()
                .token
        };
        assert_eq!([token(RowEdits::new())], *ids("n"));
        assert_eq!([token(RowEdits::new().bitmask(&[!0, !0, 0xffff_0000, !0]))], *ids("y"));
    }
}

#[test]
fn a_finished_grammar_ends_the_output_with_min_tokens_outstanding() {
    let sampler = builder().build();
    let mut sequence = start(&sampler, json!({"regex": "xy", "min_tokens": 50}));
    toy::finish(&sampler, &mut sequence);
    assert_eq!((&*sequence.text(), sequence.finish_reason()), ("xy", Some(&FinishReason::Grammar)));
    assert_eq!(
        allowed(&sampler, &start(&sampler, json!({"regex": "", "min_tokens": 50}))),
        Ok(vec![END])
    );

    // One that could go on has to.
    let mut sequence = start(&sampler, json!({"regex": "x+", "min_tokens": 2}));
    for wanted in [ids("x"), ids("x"), [ids("x"), vec![END]].concat()] {
        assert_eq!(allowed(&sampler, &sequence), Ok(wanted));
        push(&mut sequence, "x");
    }
}

#[test]
fn a_stop_token_is_allowed_only_where_the_output_is_complete() {
    let sampler = builder().build();
    let mut sequence = start(&sampler, json!({"regex": "[xy]z+", "stop_token_ids": ids("y")}));
    assert_eq!(allowed(&sampler, &sequence), Ok(ids("x")));
    assert!(matches!(sequence.push(ids("y")[0]), Err(RowError::Constraint { .. })));
    push(&mut sequence, "xz");
    assert_eq!(allowed(&sampler, &sequence), Ok(ids("yz")));

    let mut ignoring = start(&sampler, json!({"regex": "z+", "ignore_eos": true}));
    push(&mut ignoring, "z");
    assert_eq!(allowed(&sampler, &ignoring), Ok(ids("z")));
}

#[test]
fn a_bad_grammar_fails_its_own_request_every_time() {
    let sampler = builder().build();
    let chain: String = (0..300).map(|n| format!("R{n}: R{}\n", n + 1)).collect();
    for (key, grammar) in [
        ("json_schema", json!({"type": "object", "properties": {"a": {"type": "text"}}})),
        ("json_schema", json!({"type": "array", "uniqueItems": true})),
        ("json_schema", json!({"$ref": "#/$defs/missing"})),
        ("regex", json!("(")),
        ("regex", json!("(".repeat(100_000))),
        ("grammar", json!("root ::= missing")),
        ("grammar", json!(format!("start: {}", "(".repeat(100_000)))),
        ("grammar", json!(format!("start: R0\n{chain}"))),
    ] {
        let mut sequences =
            [start(&sampler, json!({key: grammar})), start(&sampler, json!({"regex": "x+"}))];
        for _ in 0..2 {
            let rows = sampler.step(&tensor(&[[0f32; WIDTH]; 2]), &mut sequences).unwrap();
            let message = rows[0].as_ref().unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("the grammar failed: {key} is invalid")),
                "{message}"
            );
            assert!(
                message.len() < 2000 && rows[1].is_ok() && sequences[0].output().is_empty(),
                "{}",
                message.len()
            );
        }
    }
    let refusal =
        |sampler: Sampler| sampler.sequence(&params("regex: abc"), &[]).unwrap_err().to_string();
    assert!(refusal(Sampler::new(9)).starts_with("regex holds text"));
    assert!(
        refusal(builder().max_grammar_bytes(2).build())
            .starts_with("the number of bytes in regex is 3")
    );
}

#[test]
fn a_refused_token_leaves_the_grammar_on() {
    let sampler = builder().build();
    let mut sequence = start(&sampler, json!({"regex": "xyz"}));
    sequence.wait_for_grammar().unwrap();
    push(&mut sequence, "x");
    for token in [ids("q")[0], 98, END, 100, u32::MAX] {
        assert!(matches!(sequence.push(token), Err(RowError::Constraint { .. })));
        assert_eq!(
            (sequence.output(), allowed(&sampler, &sequence)),
            (&ids("x")[..], Ok(ids("y")))
        );
    }
}

#[test]
fn tokens_from_a_snapshot_are_replayed_into_a_fresh_compilation() {
    let mut sequence = start(&builder().build(), json!({}));
    push(&mut sequence, "free ");
    sequence.set_params(&params("regex: xy+z")).unwrap();
    push(&mut sequence, "xy");

    let worker = builder().path(paths()[1]).build();
    let mut restored = worker.restore(&sequence.snapshot().unwrap()).unwrap();
    assert_eq!(allowed(&worker, &restored), Ok(ids("yz")));
    restored.set_params(&params("regex: xy+z\ntemperature: 2")).unwrap();
    push(&mut restored, "z");
    let mut restored = worker.restore(&restored.snapshot().unwrap()).unwrap();
    assert_eq!(restored.finish_reason(), Some(&FinishReason::Grammar));

    restored.truncate(6);
    assert_eq!(allowed(&worker, &restored), Ok(ids("y")));
    push(&mut restored, "yz");
    restored.set_params(&params("")).unwrap();
    assert_eq!(allowed(&worker, &restored).map(|ids| ids.len()), Ok(WIDTH));
}

#[test]
fn only_a_step_waits_for_the_compiler_and_tokens_pushed_meanwhile_are_replayed() {
    /// The compiler asks which tokens are special, and has to wait for the lock.
    struct Slow(Arc<Mutex<()>>);
    impl Vocabulary for Slow {
        fn token_bytes(&self, id: u32) -> Option<&[u8]> {
            b"xyz.".chunks(1).nth(id as usize)
        }
        fn encode(&self, _: &str) -> Result<Vec<u32>, BoxError> {
            Ok(vec![])
        }
        fn is_special(&self, _: u32) -> bool {
            self.0.lock().is_err()
        }
    }
    let gate = Arc::new(Mutex::new(()));
    let (sampler, closed) =
        (Sampler::builder(WIDTH).vocabulary(Slow(gate.clone())).build(), gate.lock());
    let sequences = [&[0][..], &[0, 1], &[2]].map(|tokens| {
        let mut sequence = start(&sampler, json!({"regex": "xy"}));
        tokens.iter().for_each(|&token| sequence.push(token).unwrap());
        sequence
    });
    sampler.prepare_masks(&sequences);
    assert!(!sequences.iter().any(Sequence::is_ready));
    assert!(allowed(&sampler, &start(&sampler, json!({}))).is_ok());

    drop(closed);
    let [unfinished, finished, refused] = sequences.map(|sequence| allowed(&sampler, &sequence));
    assert_eq!((unfinished, finished), (Ok(vec![1]), Ok(vec![END])));
    assert!(refused.unwrap_err().to_string().contains("token 2 is refused after 0 token(s)"));
}

#[test]
fn the_grammar_sleeps_until_a_marker_of_several_tokens() {
    let sampler = builder().build();
    let mut sequence = start(&sampler, json!({"regex": "xy", "reasoning_end": "<<>"}));
    push(&mut sequence, "a<>b<<<");
    assert_eq!(allowed(&sampler, &sequence), Ok((0..END).collect()), "all but the stop token");
    push(&mut sequence, ">");
    assert_eq!(allowed(&sampler, &sequence), Ok(ids("x")));
    sequence.truncate(7);
    assert_eq!(allowed(&sampler, &sequence).map(|ids| ids.len()), Ok(99));
    push(&mut sequence, ">xy");
    sequence.wait_for_grammar().unwrap();
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::Grammar));
    sequence.extend_prompt(&[1]).unwrap();
    assert_eq!(allowed(&sampler, &sequence).map(|ids| ids.len()), Ok(99));
}

#[test]
fn a_marker_that_the_model_cannot_draw_is_refused() {
    let sampler = Sampler::builder(10).vocabulary(Ascii(vec![])).build();
    let error = sampler.sequence(&params("reasoning_end: z"), &[]).unwrap_err().to_string();
    assert!(error.starts_with("reasoning_end has token id 90"), "{error}");
}

#[test]
fn a_spent_budget_forces_the_rest_of_the_marker() {
    for sampler in paths().map(|path| builder().path(path).build()) {
        for (thought, budget, wanted) in
            [("", 0, "<<>xy"), ("abc", 3, "abc<<>xy"), ("ab<", 3, "ab<<>xy"), ("<<>", 3, "<<>xy")]
        {
            let settings = json!({"regex": "xy", "reasoning_end_token_ids": ids("<<>"), "thinking_budget": budget, "no_repeat_ngram_size": 1});
            let mut sequence = start(&sampler, settings);
            push(&mut sequence, thought);
            toy::finish(&sampler, &mut sequence);
            assert_eq!(sequence.text(), wanted);
        }
    }
}

/// Ids that rise, up to 5. It cannot roll back, and panics at 4 if it is `fragile`.
#[derive(Clone, Default)]
struct Rising {
    next: u32,
    fragile: bool,
}

impl Constraint for Rising {
    fn fill_mask(&mut self, words: &mut [u32]) -> Result<(), BoxError> {
        words[0] = 0b11_1111 >> self.next << self.next;
        Ok(())
    }

    fn accept(&mut self, token: u32) -> Result<(), BoxError> {
        assert!(!(self.fragile && token == 4), "oops");
        self.next = Some(token + 1).filter(|&next| next > self.next).ok_or("too low")?;
        Ok(())
    }

    fn roll_back(&mut self, _: usize) -> Result<(), BoxError> {
        Err("cannot".into())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn is_finished(&self) -> bool {
        self.next == 6
    }
}

#[test]
fn a_constraint_is_attached_forked_replayed_and_detached() {
    let sampler = builder().build();
    let mut sequence = start(&sampler, json!({"regex": "[ -$x]+"}));
    push(&mut sequence, "x");
    sequence.attach_constraint(Rising { next: 1, fragile: true });
    sampler.prepare_masks([&sequence]);
    assert_eq!(allowed(&sampler, &sequence), Ok(vec![1, 2, 3, 4]));

    let fork = sequence.fork(1);
    sequence.push(2).unwrap();
    assert!(sequence.push(4).unwrap_err().to_string().contains("oops"));
    assert_eq!(
        (allowed(&sampler, &sequence), allowed(&sampler, &fork)),
        (Ok(vec![3, 4]), Ok(vec![1, 2, 3, 4]))
    );
    sequence.truncate(1);
    assert_eq!(allowed(&sampler, &sequence), Ok(vec![1, 2, 3, 4]));
    assert!(sequence.snapshot().is_err());

    sequence.set_params(&params("")).unwrap();
    sequence.push(5).unwrap();
    assert_eq!(sequence.finish_reason(), Some(&FinishReason::Grammar));
    sequence.detach_constraint();
    assert_eq!(allowed(&sampler, &sequence).map(|ids| ids.len()), Ok(WIDTH));
}

#[test]
fn samples_and_beams_each_keep_their_own_place_in_the_grammar() {
    let sampler = builder().build();
    for more in ["n: 6\ntemperature: 5", "beam_width: 6\nn: 6"] {
        let mut group = sampler
            .group(&params(&format!("regex: 'x[0-9]x|y[a-c]y'\nseed: 1\n{more}")), &[98])
            .unwrap();
        toy::run_group(&sampler, &mut group, |history| toy::logits(history, WIDTH));
        assert_eq!(group.completions().len(), 6);
        for text in group.completions().iter().map(|completion| completion.sequence().text()) {
            assert!(
                matches!(text.as_bytes(), [b'x', b'0'..=b'9', b'x'] | [b'y', b'a'..=b'c', b'y']),
                "{text}"
            );
        }
    }
}
