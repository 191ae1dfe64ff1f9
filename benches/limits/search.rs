//! A seeded search for the combinations of settings that cost the most within the untrusted limits.
//!
//! The search counts the sampler's own estimate of work and memory, and never time, so it finds the same requests on
//! any machine. The benchmark times them, and the tests check what they allocate.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::{Cost, Dialect, Layer, Sampler, SamplingParams};
use serde_json::{Map, Value, json};

use super::workload::{PROMPT, WIDTH, prompt, word};

/// The budget of `untrusted_limits()`, as the manual gives it.
pub const MOST_WORK: u64 = 45_000_000;
pub const MOST_BYTES: u64 = 60 << 20;

/// How many combinations are tried with each setting as the first.
const TRIES: usize = 6;

/// A setting at a sixteenth of its limit, at a quarter, and at the limit.
pub struct Knob {
    pub name: &'static str,
    pub levels: Vec<Value>,
}

/// A request that the search has found.
#[derive(Clone)]
pub struct Found {
    /// The names of its knobs, starting with the one that it was built around.
    pub name: String,
    pub params: SamplingParams,
    pub cost: Cost,
}

/// `settings` is given the size for each level.
fn sized(name: &'static str, limit: usize, settings: impl Fn(usize) -> Value) -> Knob {
    Knob { name, levels: [limit / 16, limit / 4, limit].map(|size| settings(size.max(1))).into() }
}

fn switch(name: &'static str, settings: Value) -> Knob {
    Knob { name, levels: vec![settings] }
}

/// Each setting that has a cost, with the values that make it costliest. No token in them can end the output.
pub fn knobs() -> Vec<Knob> {
    // The lists leave out the bytes and the runs of `a` and `b`, which other settings keep the output to.
    let ids = |count: usize| Vec::from_iter(512..512 + count);
    let words = |count: usize, length: usize| Vec::from_iter((0..count).map(|at| word(at, length)));
    let most_ids = WIDTH - 512;
    let mut knobs = vec![
        switch("no setting", json!({})),
        sized("top_k", WIDTH - 1, |count| json!({"top_k": count})),
        sized("min_keep", WIDTH - 1, |count| json!({"min_p": 0.999, "min_keep": count})),
        switch("dynatemp_max", json!({"dynatemp_min": 90, "dynatemp_max": 110})),
        switch("mirostat", json!({"mirostat": 2, "mirostat_tau": 20})),
        switch(
            "answer_settings",
            json!({"reasoning_start": "<think>", "reasoning_end": "</think>", "answer_settings": {"typical_p": 0.999}}),
        ),
        switch(
            "penalties",
            json!({"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "penalty_slope": 0.5}),
        ),
        switch(
            "dry_multiplier",
            json!({"dry_multiplier": 1, "dry_allowed_length": 1, "dry_sequence_breakers": words(256, 4)}),
        ),
        switch(
            "guidance_scale",
            json!({"guidance_scale": 2, "negative_prompt_ids": ids(PROMPT), "remove_invalid_values": true}),
        ),
        switch(
            "return_timestamps",
            json!({"return_timestamps": true, "no_timestamps_token_id": 60_000, "stop_token_ids": [59_999], "ignore_eos": true}),
        ),
        switch("a green list", json!({"watermarking_config": {"greenlist_ratio": 0.99}})),
        switch(
            "the keyed draw",
            json!({"watermark_config": {"key": 5, "context_width": 1, "deduplicate_contexts": "all"}}),
        ),
        sized(
            "SynthID",
            128,
            |count| json!({"watermarking_config": {"ngram_len": 5, "keys": ids(count), "sampling_table_size": (1 << 24) - 1}}),
        ),
        sized("logit_bias", WIDTH, |count| {
            let biases = (0..count).map(|id| (id.to_string(), json!(id % 3)));
            json!({"logit_bias": Map::from_iter(biases), "min_tokens": 500, "stop_token_ids": [0]})
        }),
        sized(
            "allowed_token_ids",
            most_ids,
            |count| json!({"allowed_token_ids": Vec::from_iter(0..count)}),
        ),
        sized(
            "banned_token_ids",
            most_ids,
            |count| json!({"banned_token_ids": ids(count), "begin_banned_token_ids": ids(count)}),
        ),
        sized(
            "stop_token_ids",
            most_ids,
            |count| json!({"stop_token_ids": ids(count), "min_tokens": 500, "exponential_decay_length_penalty": [0, 1.001]}),
        ),
        sized(
            "xtc_spared_ids",
            most_ids,
            |count| json!({"xtc_probability": 1, "xtc_threshold": 1e-6, "xtc_spared_ids": ids(count)}),
        ),
        sized(
            "encoder_input_ids",
            most_ids,
            |count| json!({"encoder_input_ids": ids(count), "encoder_repetition_penalty": 1.1, "encoder_no_repeat_ngram_size": 2}),
        ),
        // The prompt ends with token 1, and these keep the output to it, so that every word is completed at every step.
        sized(
            "bad_words_ids",
            most_ids,
            |count| json!({"bad_words_ids": Vec::from_iter(ids(count).iter().map(|&id| [1, id])), "allowed_token_ids": [1]}),
        ),
        sized(
            "sequence_bias",
            most_ids,
            |count| json!({"sequence_bias": Value::from_iter(ids(count).iter().map(|&id| json!([[1, id], 0.5]))), "allowed_token_ids": [1]}),
        ),
        sized("bad_words", 4096, |count| json!({"bad_words": words(count, 63)})),
        sized("stop", 400, |count| json!({"stop": words(count, 10)})),
        // Token 256 is "aaaaaaaa", so the text keeps nearly matching.
        sized(
            "a long stop string",
            4096,
            |len| json!({"stop": ["a".repeat(len - 1) + "!"], "allowed_token_ids": [256]}),
        ),
        sized(
            "banned_strings",
            1 << 16,
            |len| json!({"banned_strings": ["a".repeat(len - 1) + "!"], "allowed_token_ids": [256]}),
        ),
        sized(
            "logprobs",
            256,
            |count| json!({"logprobs": count, "logprob_token_ids": ids(count), "top_p_normalized_logprobs": true, "top_p": 0.999}),
        ),
        switch(
            "json_schema",
            json!({"json_schema": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{9,90}$"}, "minItems": 999}}),
        ),
        switch("regex", json!({"regex": "[a-z]*[a-m][a-z]{9}!", "banned_token_ids": [33]})),
        switch("grammar", json!({"grammar": "start: x\nx: x x | /[a-z]/"})),
        switch("grammar_triggers", json!({"regex": "[a-z]*!", "grammar_triggers": ["[a-z]{20}"]})),
        switch(
            "reasoning_end",
            json!({"reasoning_end": "a", "regex": "[a-z]*!", "thinking_budget": 400}),
        ),
        sized("tools", 500, |count| {
            let tool = |at: usize| {
                let properties =
                    (0..5).map(|place| (word(5 * at + place, 8), json!({"type": "string"})));
                json!({"name": word(at, 9), "parameters": {"properties": Map::from_iter(properties)}})
            };
            json!({"tools": Value::from_iter((0..count).map(tool)), "tool_choice": "required"})
        }),
    ];
    for (name, value) in [
        ("top_p", json!(0.999)),
        ("typical_p", json!(0.999)),
        ("tfs", json!(0.9999)),
        ("top_n_sigma", json!(9)),
        ("top_h", json!(0.99)),
        ("top_a", json!(1e-9)),
        ("eta_cutoff", json!(1e-12)),
        ("epsilon_cutoff", json!(1e-12)),
        ("smoothing_factor", json!(0.01)),
        ("adaptive_target", json!(0.5)),
        ("no_repeat_ngram_size", json!(2)),
        ("early_stop_window", json!(9999)),
        ("repetition_detection", json!({"max_pattern_size": 9999, "min_count": 9999})),
        ("return_entropy", json!(true)),
        ("return_sampling_mask", json!(true)),
    ] {
        knobs.push(switch(name, json!({name: value})));
    }
    knobs
}

fn layer_of(settings: &Value) -> Layer {
    Layer::from_body(settings, Dialect::Native).expect("each knob's settings are valid")
}

/// Gives `params` as many samples as the budget allows. The result is `None` if even the fewest are too costly.
fn with_most_samples(
    sampler: &Sampler,
    mut params: SamplingParams,
    is_beam_search: bool,
    prompt: &[u32],
) -> Option<(SamplingParams, Cost)> {
    let mut cost_with = |count: usize| {
        *if is_beam_search { &mut params.beam_width } else { &mut params.n } = Some(count);
        let cost = sampler.cost(&params, prompt).ok()?;
        (cost.work <= MOST_WORK && cost.bytes <= MOST_BYTES).then_some(cost)
    };
    cost_with(if is_beam_search { 2 } else { 1 })?;
    let counts = Vec::from_iter(1..=if is_beam_search { 32 } else { 128 });
    let most = counts.partition_point(|&count| cost_with(count).is_some());
    let cost = cost_with(most)?;
    Some((params, cost))
}

/// How near a cost comes to both halves of the budget.
fn nearness(cost: Cost) -> f64 {
    cost.work as f64 / MOST_WORK as f64 + cost.bytes as f64 / MOST_BYTES as f64
}

/// Returns two requests for each setting, with that setting at its highest level that fits, and as many samples as fit.
/// The first has it alone. The second is the costliest of several tries with up to four other settings, at random levels.
pub fn costliest(sampler: &Sampler, seed: u64) -> Vec<Found> {
    let mut rng = StdRng::seed_from_u64(seed);
    let prompt = prompt();
    let knobs = knobs();
    let layers =
        Vec::from_iter(knobs.iter().map(|knob| Vec::from_iter(knob.levels.iter().map(layer_of))));
    // A flat row leaves every stage the most to do.
    let base = layer_of(&json!({"temperature": 100, "seed": 1, "max_tokens": 512}));

    let mut found = Vec::new();
    for (knob, levels) in knobs.iter().zip(&layers) {
        let mut tried = Vec::new();
        for attempt in 0..TRIES {
            let mut others = base.clone();
            let mut names = vec![knob.name];
            for _ in 0..if attempt == 0 { 0 } else { rng.random_range(1..=4) } {
                let other = rng.random_range(0..knobs.len());
                let level = rng.random_range(0..layers[other].len());
                others = layers[other][level].clone().over(&others);
                names.push(knobs[other].name);
            }
            let is_beam_search = attempt > 0 && rng.random_bool(0.15);
            names.extend(is_beam_search.then_some("beams"));
            // Settings that exclude each other do not resolve, and so are no request.
            tried.extend(levels.iter().rev().find_map(|level| {
                let params = level.clone().over(&others).resolve().ok()?.params;
                let (params, cost) = with_most_samples(sampler, params, is_beam_search, &prompt)?;
                Some(Found { name: names.join(" + "), params, cost })
            }));
        }
        let mut tried = tried.into_iter();
        found.extend(tried.next());
        found.extend(
            tried.max_by(|left, right| nearness(left.cost).total_cmp(&nearness(right.cost))),
        );
    }
    found
}
