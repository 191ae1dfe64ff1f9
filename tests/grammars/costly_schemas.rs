//! Schemas that are short for what they would cost are refused before the cost is paid.

use serde_json::{Map, Value, json};

use crate::model::{Grammar, refusal};

/// An object with `count` properties, whose schemas `property` makes from their numbers.
fn object(count: usize, property: impl Fn(usize) -> Value) -> Value {
    let properties = Map::from_iter((0..count).map(|at| (format!("p{at}"), property(at))));
    json!({"type": "object", "properties": properties})
}

#[track_caller]
fn assert_refused(schema: Value, reason: &str) {
    let message = refusal(json!({"json_schema": schema.to_string()}));
    assert!(message.contains(reason), "{message}");
}

#[test]
fn patterns_are_charged_for_what_they_expand_to() {
    for schema in [
        json!({"pattern": r"\p{L}".repeat(1000)}),
        json!({"pattern": "(?i)".to_owned() + &r"[\x00-\x{10ffff}]".repeat(100)}),
        json!({"pattern": "^((a{100}){100}){100}$", "enum": ["a"]}),
        json!({"pattern": "a[ab]{3000}c", "enum": ["ab".repeat(20_000)]}),
        json!({"patternProperties": {"^((a{100}){100}){100}$": {}}, "required": ["a"]}),
    ] {
        assert_refused(schema, "limit on work");
    }
    assert_refused(json!({"pattern": "a".repeat(40_000)}), "longer than 32 KiB");
    let spaces = json!({"whitespace_pattern": r"\pL".repeat(1000)});
    assert_refused(json!({"x-guidance": spaces}), "at most 100 bytes");
}

#[test]
fn ordinary_patterns_with_unicode_classes_still_work() {
    let word = json!({"type": "string", "pattern": r"^[\p{L}\p{N} ]+$"});
    Grammar::of_schema(object(100, |_| word.clone())).allows(&[r#"{"p7":"é1"}"#]);
    Grammar::of_schema(json!({"type": "string", "pattern": "(?i)^[a-c]+$", "enum": ["Ab", "d"]}))
        .allows(&[r#""Ab""#])
        .refuses(&[r#""d""#]);
}

#[test]
fn lists_that_multiply_are_charged_for_each_pair() {
    let numbers = Vec::from_iter(0..10_000);
    for schema in [
        json!({"items": {"enum": numbers}, "enum": [vec![9_999; 10_000]]}),
        json!({"type": vec!["null"; 5000], "anyOf": vec![json!({}); 5000]}),
    ] {
        assert_refused(schema, "limit on work");
    }
    assert_refused(json!({"examples": vec![json!([[[[]]]]); 10_000]}), "its lists and maps");
}

#[test]
fn a_grammar_that_would_be_too_large_is_not_compiled() {
    let letters = |at: usize| format!(r"^[\p{{L}}\x{{{:x}}}]$", 0xe000 + at);
    let mut many_classes = object(150, |at| json!({"type": "string", "pattern": letters(at)}));
    many_classes["description"] = "to buy work with ".repeat(1000).into();
    assert_refused(many_classes, "too large");
    // These have more symbols than llguidance can number.
    let long_arrays = object(2000, |at| json!({"maxItems": 2_000_000_000 - at}));
    assert_refused(long_arrays, "past the limit of 65000");
    let constants = Vec::from_iter((0..40_000).map(|at| json!({"a": at})));
    assert_refused(json!({"enum": constants}), "past the limit of 65000");
}

#[test]
fn references_to_one_definition_share_its_rules() {
    let reference = |to: usize| json!({"$ref": format!("#/$defs/d{to}"), "title": "a part"});
    let definition = |own: usize| object(10, |at| reference((7 * own + 13 * at + 1) % 300));
    let definitions = Map::from_iter((0..300).map(|own| (format!("d{own}"), definition(own))));
    Grammar::of_schema(json!({"$defs": definitions, "$ref": "#/$defs/d0"}))
        .allows(&[r#"{"p1":{"p9":{}}}"#])
        .refuses(&[r#"{"p1":{"p9":1}}"#]);
}

#[test]
fn an_object_can_have_hundreds_of_optional_properties() {
    Grammar::of_schema(object(600, |_| json!({"type": "string"})))
        .allows(&[r#"{"p0":"a","p1":"b","p599":""}"#]);
}
