//! The simulation's requests, which between them set every parameter, and its vocabulary.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use sampling_engine::LogprobsMode::*;
use sampling_engine::{BoxError, Sampler, SamplingParams, ToolFormat, Vocabulary};
use sampling_reference::strategies::full_requests;
use serde_json::{Value, json};

use crate::{FUSED, tensor, toy};

pub const WIDTH: usize = 300;
const REGEXES: [&str; 3] = ["(a|b|é| c)*", "[abc ]{9}", "[abc é]*a[abc é]{12}"];

/// The toy model's likeliest tokens. They also fill the ids that have no other text.
const PIECES: [&[u8]; 7] = [b"a", b"b", b"ab", b"\xc3", b"\xa9", b" c", b"ca"];
const SPECIAL: u32 = 7;
/// From this id on, each ASCII character has a token, so that any grammar can be followed.
const FIRST_ASCII: u32 = 8;

struct PiecesAndAscii([u8; 128]);

impl Vocabulary for PiecesAndAscii {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        if id == SPECIAL {
            return Some(b"<|special|>");
        }
        let character = id.checked_sub(FIRST_ASCII).and_then(|code| self.0.get(code as usize));
        Some(character.map_or(PIECES[id as usize % PIECES.len()], std::slice::from_ref))
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        let token = |byte: u8| match PIECES.iter().position(|&piece| piece == [byte]) {
            Some(id) => id as u32,
            None => FIRST_ASCII + u32::from(byte),
        };
        Ok(text.bytes().map(token).collect())
    }

    fn is_special(&self, id: u32) -> bool {
        id == SPECIAL
    }
}

pub fn sampler() -> Sampler {
    Sampler::builder(WIDTH)
        .path(FUSED)
        .strict_gpu(true)
        .vocabulary(PiecesAndAscii(std::array::from_fn(|code| code as u8)))
        .tool_format(ToolFormat::MISTRAL_ARGS)
        .untrusted_limits()
        .build()
}

/// What a client sends.
pub struct Submission {
    pub params: SamplingParams,
    pub prompt: Vec<u32>,
}

pub fn random_submissions(count: usize, rng: &mut StdRng) -> Vec<Submission> {
    let strategy = full_requests(&tensor(toy::logits(&[], WIDTH)));
    let mut runner = TestRunner::deterministic();
    let mut submissions = Vec::new();
    for _ in 0..count {
        let request = strategy.new_tree(&mut runner).unwrap().current();
        let prompt = [&[1], &request.prompt[..]].concat();
        let mut params = request.params;
        add_logprobs(&mut params, rng);
        add_stops(&mut params, prompt.len(), rng);
        add_texts(&mut params, rng);
        add_thinking(&mut params, rng);
        add_grammar(&mut params, rng);
        add_group(&mut params, rng);
        submissions.push(Submission { params, prompt });
    }
    submissions
}

/// Lays `settings`, by their native names, over `params`.
fn set(params: &mut SamplingParams, settings: Value) {
    let mut all = json!(params);
    for (name, value) in settings.as_object().unwrap() {
        all[name] = value.clone();
    }
    *params = serde_json::from_value(all).unwrap();
}

fn add_logprobs(p: &mut SamplingParams, rng: &mut StdRng) {
    p.logprobs = rng.random_bool(0.6).then(|| rng.random_range(0..6).into());
    p.prompt_logprobs = rng.random_bool(0.3).then(|| rng.random_range(0..3).into());
    p.logprob_token_ids = rng.random_bool(0.1).then(|| vec![2, WIDTH as u32 - 1]);
    p.logprobs_mode =
        [RawLogprobs, RawLogits, ProcessedLogprobs, ProcessedLogits].choose(rng).copied();
    p.temp_scaled_logprobs = Some(rng.random());
    p.top_p_normalized_logprobs = Some(rng.random());
}

fn add_stops(p: &mut SamplingParams, prompt_length: usize, rng: &mut StdRng) {
    p.max_tokens = Some(rng.random_range(1..25));
    p.max_total_tokens = rng.random_bool(0.1).then(|| prompt_length + rng.random_range(1..25));
    p.early_stop_window = Some(rng.random_range(0..6));
    p.early_stop_threshold = Some(0.5);
    if rng.random_bool(0.3) {
        set(p, json!({"stop": ["bab", "é"], "include_stop_str_in_output": rng.random::<bool>()}));
    }
    if rng.random_bool(0.1) {
        set(p, json!({"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}));
    }
}

/// Adds the settings that need a vocabulary, but for stop strings, thinking and grammars.
fn add_texts(p: &mut SamplingParams, rng: &mut StdRng) {
    if p.guidance_scale.is_some() && p.negative_prompt_ids.is_none() && rng.random() {
        p.negative_prompt = Some("a cab".into());
    }
    if rng.random_bool(0.1) {
        set(
            p,
            json!({"bad_words": ["ba", "aab"], "bad_words_in_output_only": rng.random::<bool>()}),
        );
    }
    if rng.random_bool(0.1) {
        set(p, json!({"banned_strings": ["AAB", "ba"]}));
    }
    if p.dry_multiplier.is_some() && rng.random_bool(0.3) {
        set(p, json!({"dry_sequence_breakers": ["b"]}));
    }
    p.skip_special_tokens = rng.random_bool(0.2).then_some(true);
}

fn add_thinking(p: &mut SamplingParams, rng: &mut StdRng) {
    match rng.random_range(0..30) {
        0 => set(p, json!({"reasoning_end_token_ids": [1, 0]})),
        1 => set(p, json!({"reasoning_end": "bb"})),
        2 => set(p, json!({"reasoning_start": "a", "reasoning_end": "bb"})),
        _ => return,
    }
    p.thinking_budget = rng.random_bool(0.7).then(|| rng.random_range(0..8));
    p.thinking_budget_message = rng.random_bool(0.4).then(|| "ca".into());
    if rng.random_bool(0.4) {
        set(p, json!({"answer_settings": {"top_k": 3, "presence_penalty": 0.5}}));
    }
}

/// Adds a grammar of any kind, or now and then a setting that is meant to be too costly.
fn add_grammar(p: &mut SamplingParams, rng: &mut StdRng) {
    let schema = json!({"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 2});
    match rng.random_range(0..100) {
        0..18 => set(p, json!({"regex": REGEXES.choose(rng)})),
        18..20 => set(p, json!({"regex": "b[abc]{4}", "grammar_triggers": ["b"]})),
        20..22 => set(p, json!({"json_schema": schema})),
        22..24 => set(p, json!({"choice": ["abba", "ab cab", "é"]})),
        24 => set(p, json!({"grammar": "root ::= (\"a\" | \"b\")+ \" c\""})),
        25 => set(p, json!({"grammar": "start: x\nx: x x | /[a-c]/"})),
        26..28 => {
            let structure = json!({"begin": "b:", "schema": schema, "end": ";"});
            set(p, json!({"structural_tag": {"structures": [structure], "triggers": ["b"]}}));
        }
        28..32 => add_tools(p, rng),
        32 => p.grammar = Some(format!("start: {}\nx: /a+/", ["x x"; 3000].join("|"))),
        33 => p.regex = Some("(".repeat(10_000)),
        34 => p.bad_words_ids = Some(vec![vec![5]; 100_000]),
        _ => {}
    }
}

fn add_tools(p: &mut SamplingParams, rng: &mut StdRng) {
    let arguments = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let tool =
        |name| json!({"type": "function", "function": {"name": name, "parameters": arguments}});
    let named = json!({"type": "function", "function": {"name": "fan"}});
    let choices = [json!("auto"), json!("required"), json!("none"), named];
    let settings = json!({
        "tools": [tool("lamp"), tool("fan")],
        "tool_choice": choices.choose(rng),
        "parallel_tool_calls": rng.random::<bool>(),
        "closed_objects": rng.random::<bool>(),
        // A call needs room, which white space would use up, and its forced characters would look like a loop.
        "max_tokens": 50,
        "bad_words_ids": Vec::from_iter(" \t\n\r".bytes().map(|byte| [FIRST_ASCII + u32::from(byte)])),
        "early_stop_window": 0,
    });
    set(p, settings);
}

fn add_group(p: &mut SamplingParams, rng: &mut StdRng) {
    match rng.random_range(0..10) {
        0 => set(p, json!({"n": 3})),
        1 => set(p, json!({"n": 2, "best_of": 4})),
        2 => make_beam_search(p, rng),
        _ => {}
    }
}

fn make_beam_search(p: &mut SamplingParams, rng: &mut StdRng) {
    // A beam search refuses these.
    p.mirostat = None;
    p.adaptive_target = None;
    p.logprobs_mode = None;
    p.watermarking_config = None;
    p.watermark_config = None;
    p.banned_strings = None;
    p.answer_settings = None;
    p.return_entropy = None;
    p.return_sampling_mask = None;

    let rules = [json!(false), json!(true), json!("never")];
    let settings = json!({
        "beam_width": 3,
        "length_penalty": rng.random_range(-1.0..2.0),
        "early_stopping": rules.choose(rng),
        "renormalize_logits": rng.random::<bool>(),
    });
    set(p, settings);
}
