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
    let tags = |count: usize| {
        let triggers = Vec::from_iter((0..count).map(|at| format!("<{at}>")));
        let content = json!({"type": "const_string", "value": "a"});
        let tag = |begin: &String| json!({"begin": begin, "content": content, "end": "x"});
        let tags = Vec::from_iter(triggers.iter().map(tag));
        json!({"format": {"type": "triggered_tags", "triggers": triggers, "tags": tags}})
    };
    let tool = |at: usize| {
        let properties = (0..5).map(|place| (word(5 * at + place, 8), json!({"type": "string"})));
        json!({"name": word(at, 9), "parameters": {"properties": Map::from_iter(properties)}})
    };
    let terminals = |count: usize, body: &dyn Fn(usize) -> String| {
        let names = joined(count, " ", |at| format!("T{at}"));
        format!("start: {names}\n{}", joined(count, "\n", |at| format!("T{at}: {}", body(at))))
    };
    let all_but_a_word = |at: usize| format!("/[ -~]+/ & ~/.*{}.*/", word(at, 9));
    let grammars = [
        ("grammar, 1,900 intersections", json!({"grammar": terminals(1900, &all_but_a_word)})),
        (
            "grammar, an intersection that is hard to decide",
            json!({"grammar": "start: T\nT: /[ab]*a[ab]{30}/ & ~/[ab]*a[ab]{29}[abc]/"}),
        ),
        ("choice of 25,000", json!({"choice": words(25_000, 10)})),
        ("choice of 8,000", json!({"choice": words(8_000, 30)})),
        ("structural_tag, 300 triggers", json!({"structural_tag": tags(300)})),
        ("structural_tag, 2,500 triggers", json!({"structural_tag": tags(2500)})),
        (
            "grammar_triggers that most tokens complete",
            json!({"grammar": "root ::= [^!]+ \"!\"", "grammar_triggers": ["^[^!]{200,}[a-z]"], "banned_token_ids": [33]}),
        ),
        (
            "grammar_triggers of many states",
            json!({"regex": "[a-z]*!", "grammar_triggers": ["[a-m][a-z]{200}!"], "banned_token_ids": [33]}),
        ),
        (
            "500 tools",
            json!({"tools": Value::from_iter((0..500).map(tool)), "tool_choice": "required"}),
        ),
        (
            "a marker that many tokens start with",
            json!({"regex": ".*", "reasoning_start": "a", "reasoning_end": "</think>"}),
        ),
        (
            "grammar, a rule for each letter",
            json!({"grammar": "start: letter+\nletter: /[a-m]/ | /[n-z]/"}),
        ),
        (
            "grammar, rules for a third of the letters",
            json!({"grammar": "start: letter+\nletter: /[a-d]/ | /[e-i]/"}),
        ),
        ("regex of 58 KB", json!({"regex": r"\w".repeat(29_000)})),
        ("choice of 5,000", json!({"choice": words(5000, 50)})),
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
        requests.push((name, body.clone()));
        // Each sample's memory grows with its output, so these stop where the estimate of a request's cost does.
        body["n"] = json!(32);
        body["max_tokens"] = json!(512);
        requests.push((name, body));
    }
    requests
}
