//! For each setting, the costliest request that is known to pass the limits, or to come nearest.

use serde_json::{Map, Value, json};

/// Lower-case letters that depend on `number`.
pub fn word(number: usize, length: usize) -> String {
    let noise = sampling_engine::Generator::new(number as u64, 0, 0, 16);
    (0..length as u32).map(|at| char::from(b'a' + (noise.word(at) % 26) as u8)).collect()
}

fn joined(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

pub fn costliest(width: usize) -> Vec<(&'static str, Value)> {
    let most_ids: Vec<usize> = (1..width).collect();
    let biases: Map<String, Value> = (0..width).map(|id| (id.to_string(), json!(id % 7))).collect();
    let pairs: Vec<[usize; 2]> = (0..width).map(|id| [id % 2, id]).collect();
    let words =
        |count: usize, length: usize| Vec::from_iter((0..count).map(|number| word(number, length)));
    let optional: Map<String, Value> =
        (0..120).map(|at| (word(at, 9), json!({"type": "integer"}))).collect();
    let crowded = |alternatives: usize, uses: usize| {
        let (items, ways) = (
            joined(uses, " | ", |at| format!("x y{at}")),
            joined(alternatives, " | ", |at| format!("/[a-z]|x{at}/")),
        );
        format!(
            "start: item+\nitem: {items}\nx: {ways}\n{}",
            joined(uses, "\n", |at| format!("y{at}: \"{at};\" |"))
        )
    };
    let mut requests = vec![
        ("no setting", json!({})),
        ("n 128", json!({"n": 128, "max_tokens": 100})),
        (
            "beam_width 32, 1,900 stop tokens",
            json!({"beam_width": 32, "stop_token_ids": most_ids[..1900], "max_tokens": 50}),
        ),
        (
            "logprobs 256",
            json!({"logprobs": 256, "logprob_token_ids": most_ids[..256], "max_tokens": 200}),
        ),
        ("top_k of nearly all", json!({"top_k": width - 1, "temperature": 100})),
        ("top_p on a flat row", json!({"top_p": 0.999, "temperature": 100})),
        (
            "every stage, on a flat row",
            json!({
                "temperature": 100, "top_k": width - 1, "top_p": 0.9999, "typical_p": 0.9999, "tfs": 0.9999, "top_n_sigma": 9,
                "min_p": 1e-9, "top_a": 1e-9, "eta_cutoff": 1e-12, "epsilon_cutoff": 1e-12, "smoothing_factor": 0.01,
                "xtc_probability": 1, "adaptive_target": 0.5, "early_stop_window": 9999, "logprobs": 256,
                "logprobs_mode": "processed_logprobs"
            }),
        ),
        (
            "penalties, DRY and n-grams",
            json!({
                "repetition_penalty": 1.1, "dry_multiplier": 1, "dry_allowed_length": 1, "no_repeat_ngram_size": 2,
                "dry_sequence_breakers": words(256, 4)
            }),
        ),
        (
            "logit_bias for every token",
            json!({"logit_bias": biases, "min_tokens": 99_999, "stop_token_ids": [0]}),
        ),
        (
            "allowed and banned ids",
            json!({"allowed_token_ids": most_ids, "banned_token_ids": most_ids[..width / 2]}),
        ),
        (
            "stop_token_ids with min_tokens",
            json!({"stop_token_ids": most_ids, "min_tokens": 99_999}),
        ),
        ("bad_words_ids", json!({"bad_words_ids": pairs, "allowed_token_ids": [0, 1]})),
        ("bad_words", json!({"bad_words": words(4096, 63)})),
        ("stop", json!({"stop": words(800, 5), "min_tokens": 1})),
        ("choice", json!({"choice": words(5000, 50)})),
        ("regex of many states", json!({"regex": "[ab]*a[ab]{24}c", "banned_token_ids": [99]})),
        (
            "regex whose masks are costly",
            json!({"regex": "[a-z]*[a-m][a-z]{9}!", "banned_token_ids": [33]}),
        ),
        ("regex that counts", json!({"regex": "[a-z]{1,1000000}!", "banned_token_ids": [33]})),
        (
            "json_schema, a long string",
            json!({"json_schema": {"type": "string", "maxLength": 1_000_000}, "banned_token_ids": [92], "logit_bias": {"34": -60}}),
        ),
        (
            "json_schema, optional properties",
            json!({"json_schema": {"type": "array", "minItems": 999, "items": {"type": "object", "properties": optional, "additionalProperties": false}}}),
        ),
        ("grammar, crowded", json!({"grammar": crowded(120, 120)})),
        ("grammar, ambiguous", json!({"grammar": "start: x\nx: x x | \"a\""})),
        ("grammar, ambiguous and branching", json!({"grammar": "start: x\nx: x x | /[a-z]/"})),
        (
            "grammar, 60,000 alternatives",
            json!({"grammar": format!("start: {}\nx: \"a\"+", joined(60_000, "|", |_| "x x".into()))}),
        ),
    ];
    requests.iter_mut().for_each(|(_, body)| body["seed"] = json!(1));
    requests
}
