//! Arrays and objects.

use serde_json::{Value, json};

use crate::judge::walked;
use crate::model::Grammar;

#[test]
fn an_array_has_its_first_items_and_then_the_rest() {
    let first = json!([{"type": "integer"}, {"type": "null"}]);
    let rest = json!({"type": "boolean"});
    for schema in [
        json!({"type": "array", "prefixItems": first, "items": rest, "minItems": 1, "maxItems": 3}),
        json!({"type": "array", "items": first, "additionalItems": rest, "minItems": 1, "maxItems": 3}),
    ] {
        Grammar::of_schema(schema).allows(&["[1]", "[1,null]", "[1,null,true]"]).refuses(&[
            "[]",
            "[null]",
            "[1,true]",
            "[1,null,1]",
            "[1,null,true,true]",
            "[1,]",
        ]);
    }
}

#[test]
fn large_counts_of_items_are_exact() {
    let array = |count: usize| json!(vec![1; count]).to_string();
    Grammar::of_schema(
        json!({"type": "array", "items": {"const": 1}, "minItems": 37, "maxItems": 150}),
    )
    .allows(&[&array(37), &array(150)])
    .refuses(&[&array(36), &array(151)]);
    Grammar::of_schema(json!({"type": "array", "maxItems": 1_000_000_000})).allows(&[&array(20)]);
}

#[test]
fn named_properties_come_once_in_their_order_and_before_the_others() {
    walked(json!({"type": "object", "properties": {"b": {"type": "null"}, "a": {"type": "integer"}}, "required": ["a"]}))
        .allows(&[r#"{"a":1}"#, r#"{"b":null,"a":1,"ab":[]}"#])
        .refuses(&["{}", r#"{"a":1,"b":null}"#, r#"{"a":1,"a":2}"#, r#"{"a":1,"\u0061":"x"}"#]);
}

#[test]
fn a_key_that_matches_several_patterns_fits_all_their_schemas() {
    let patterns = json!({"^a": {"type": "integer"}, "b$": {"minimum": 5}});
    walked(json!({"type": "object", "patternProperties": patterns, "additionalProperties": false}))
        .allows(&[r#"{"a":1,"b":"x","ab":5}"#])
        .refuses(&[r#"{"ab":4}"#, r#"{"ab":"x"}"#, r#"{"c":1}"#]);
}

#[test]
fn a_comma_is_not_offered_when_every_key_of_a_pattern_is_named() {
    walked(json!({"type": "object", "properties": {"a": {}}, "patternProperties": {"^a$": {"type": "null"}}, "additionalProperties": false}))
        .allows(&[r#"{"a":null}"#])
        .refuses(&[r#"{"a":null,"a":null}"#, r#"{"a":1}"#]);
}

#[test]
fn named_and_other_properties_are_counted_together() {
    walked(json!({"type": "object", "properties": {"a": {}, "b": {}}, "required": ["b"], "minProperties": 2, "maxProperties": 3}))
        .allows(&[r#"{"a":1,"b":1}"#, r#"{"b":1,"x":1,"y":1}"#])
        .refuses(&[r#"{"b":1}"#, r#"{"a":1,"b":1,"x":1,"y":1}"#]);
}

#[test]
fn an_object_can_have_hundreds_of_optional_properties() {
    let properties: Value =
        (0..400).map(|at| (format!("p{at}"), json!({"type": "integer"}))).collect();
    Grammar::of_schema(
        json!({"type": "object", "properties": properties, "additionalProperties": false}),
    )
    .allows(&[r#"{"p0":1,"p200":2,"p399":3}"#])
    .refuses(&[r#"{"p399":1,"p0":2}"#]);
}

#[test]
fn closed_objects_have_no_other_properties_unless_their_schema_allows_them() {
    let properties = json!({"a": {"properties": {"b": {}}}, "free": {"type": "object"}, "open": {"properties": {}, "additionalProperties": true}});
    let schema =
        json!({"type": "object", "properties": properties, "patternProperties": {"^x": {}}});
    let format = json!({"type": "json_schema", "json_schema": schema});
    let with_others = [r#"{"z":1}"#, r#"{"a":{"z":1}}"#];
    for mut settings in
        [json!({"json_schema": schema}), json!({"structural_tag": {"format": format}})]
    {
        Grammar::new(settings.clone()).allows(&with_others);
        settings["closed_objects"] = true.into();
        Grammar::new(settings)
            .allows(&[r#"{"a":{"b":1},"free":{"z":1},"open":{"z":1},"x1":1}"#])
            .refuses(&with_others);
    }
}

#[test]
fn listed_arrays_and_objects_allow_only_themselves() {
    walked(json!({"enum": [[], [1, [true]], {}, {"a": {"b": null}}]}))
        .allows(&["[]", "[ 1, [true] ]", "{ }", r#"{"a": {"b": null}}"#])
        .refuses(&["[1]", r#"{"a":{}}"#]);
}

#[test]
fn an_object_can_have_dozens_of_patterns() {
    let patterns: Value =
        (0..30).map(|at| (format!("^p{at}_[a-z]+$"), json!({"const": at}))).collect();
    Grammar::of_schema(json!({"patternProperties": patterns}))
        .allows(&[r#"{"p3_a":3,"p29_b":29,"q":0}"#])
        .refuses(&[r#"{"p3_a":4}"#]);
}
