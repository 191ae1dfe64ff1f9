//! The costliest grammars that are known. What a grammar costs depends on its text, so no search of settings finds these.

use serde_json::{Map, Value, json};

use crate::workload::word;

fn joined(count: usize, separator: &str, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect::<Vec<_>>().join(separator)
}

/// Returns each grammar's request twice: with one sample, and with many.
pub fn costliest() -> Vec<(&'static str, Value)> {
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
    let grammars = [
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
    let mut requests = Vec::new();
    for (name, mut body) in grammars {
        body["seed"] = json!(1);
        for count in [1, 32] {
            body["n"] = json!(count);
            requests.push((name, body.clone()));
        }
    }
    requests
}
