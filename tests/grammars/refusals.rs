//! The schemas that are refused, and what their errors say.

use serde_json::{Value, json};

use crate::judge::walked;
use crate::model::{Grammar, refusal};

fn refusal_of(schema: Value) -> String {
    refusal(json!({"json_schema": schema}))
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named() {
    for (keyword, value) in [
        ("not", json!({"type": "null"})),
        ("if", json!({"type": "null"})),
        ("$dynamicRef", json!("#a")),
        ("$recursiveRef", json!("#")),
        ("$ref", json!("other.json")),
        ("$ref", json!("#/$defs/missing")),
        ("uniqueItems", json!(true)),
        ("contains", json!({})),
        ("unevaluatedItems", json!(false)),
        ("propertyNames", json!({"maxLength": 2})),
        ("dependencies", json!({"a": ["b"]})),
        ("dependentRequired", json!({"a": ["b"]})),
        ("dependentSchemas", json!({"a": false})),
        ("unevaluatedProperties", json!(false)),
        ("oneOf", json!([{"type": "integer"}, {"minimum": 0}])),
        ("multipleOf", json!(1_234_567_891)),
        ("pattern", json!("(?=a)")),
        ("pattern", json!(r"\ba")),
        ("pattern", json!(r"(a)\1")),
        ("pattern", json!("a{4000000000}")),
        ("patternProperties", json!({"(?!a)": {}})),
    ] {
        let message = refusal_of(json!({"properties": {"inner": {keyword: value}}}));
        assert!(message.contains(&format!("{keyword} cannot be enforced")), "{message}");
    }
}

#[test]
fn a_step_whose_masks_could_pass_their_budget_is_refused_at_the_start() {
    let days =
        |most: u32| json!({"type": "integer", "multipleOf": 86_400, "minimum": 1, "maximum": most});
    assert!(refusal_of(days(1_000_000_000)).contains("multipleOf cannot be enforced"));
    walked(days(1_000_000)).allows(&["172800"]).refuses(&["0", "1036800"]);
}

#[test]
fn every_such_keyword_is_named_at_once() {
    let message = refusal_of(json!({"uniqueItems": true, "dependentRequired": {"a": ["b"]}}));
    assert!(message.contains("uniqueItems") && message.contains("dependentRequired"), "{message}");
}

#[test]
fn a_keyword_with_a_value_of_the_wrong_kind_is_named() {
    for (keyword, value) in [
        ("type", json!("text")),
        ("enum", json!(1)),
        ("minimum", json!("1")),
        ("maximum", json!(true)),
        ("multipleOf", json!(0)),
        ("minLength", json!(-1)),
        ("maxItems", json!(1.5)),
        ("prefixItems", json!({})),
        ("pattern", json!(1)),
        ("properties", json!([])),
        ("required", json!([1])),
        ("anyOf", json!({})),
    ] {
        let message = refusal_of(json!({keyword: value}));
        assert!(message.contains(&format!("{keyword} cannot be enforced")), "{message}");
    }
}

#[test]
fn a_keyword_that_rules_nothing_out_is_no_reason_to_refuse() {
    walked(json!({"uniqueItems": false, "propertyNames": {"type": "string"}, "unevaluatedProperties": true, "not": false}))
        .allows(&["[1,1]", r#"{"a":1}"#]);
    walked(json!({"type": "string", "uniqueItems": true})).allows(&[r#""a""#]);
    Grammar::of_schema(
        json!({"type": "array", "items": null, "anyOf": null, "$ref": null, "maxItems": null}),
    )
    .allows(&["[1]"]);
}

#[test]
fn a_schema_that_no_value_fits_is_refused() {
    for schema in [
        json!({"not": {}}),
        json!({"enum": []}),
        json!({"$ref": "#"}),
        json!({"type": "string", "const": 1}),
        json!({"type": "string", "pattern": "^a$", "minLength": 2}),
        json!({"type": "integer", "minimum": 0.1, "maximum": 0.9}),
        json!({"type": "integer", "multipleOf": 1.5, "minimum": 1, "maximum": 2}),
        json!({"type": "array", "items": false, "minItems": 1}),
        json!({"type": "object", "required": ["a"], "additionalProperties": false}),
    ] {
        let message = refusal_of(schema);
        assert!(message.contains("no value fits"), "{message}");
    }
}

#[test]
fn options_that_multiply_without_end_are_refused() {
    let parts = vec![json!({"anyOf": [{"minimum": 1}, {"maximum": 2}]}); 40];
    assert!(refusal_of(json!({"allOf": parts})).contains("limit on work"));
    let patterns: Value = (0..40).map(|at| (format!("k{at}-"), json!({}))).collect();
    assert!(refusal_of(json!({"patternProperties": patterns})).contains("limit on work"));
}
