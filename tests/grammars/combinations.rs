//! `$ref`, `allOf`, `anyOf` and `oneOf`.

use serde_json::{Value, json};

use crate::judge::walked;
use crate::model::{Grammar, refusal};

#[test]
fn a_schema_can_refer_to_itself() {
    walked(json!({"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}, "required": ["next"], "additionalProperties": false}))
        .allows(&[r#"{"next":{"next":{"next":null}}}"#])
        .refuses(&[r#"{"next":{}}"#]);
}

#[test]
fn a_value_that_could_never_end_is_not_offered() {
    let endless = json!({"type": "array", "items": {"$ref": "#/$defs/endless"}, "minItems": 1});
    walked(json!({"$defs": {"endless": endless}, "anyOf": [{"$ref": "#/$defs/endless"}, {"type": "null"}]}))
        .allows(&["null"])
        .refuses(&["[[]]"]);
}

#[test]
fn a_reference_can_be_a_pointer_an_anchor_or_an_id() {
    let definitions = json!({"a/b c": {"const": 1}, "second": {"$anchor": "two", "const": 2}, "third": {"$id": "three.json", "const": 3}});
    let references = ["#/$defs/a~1b%20c", "#two", "three.json", "#/prefixItems/0"];
    let items = references.map(|reference| json!({"$ref": reference}));
    Grammar::of_schema(json!({"$defs": definitions, "type": "array", "prefixItems": items}))
        .allows(&["[1,2,3,1]"])
        .refuses(&["[2]", "[1,1]", "[1,2,2]", "[1,2,3,3]"]);
}

#[test]
fn a_pointer_inside_a_subschema_with_an_id_starts_from_that_subschema() {
    let inner = json!({"$id": "urn:test:inner", "$defs": {"item": {"const": 2}}, "type": "array", "items": {"$ref": "#/$defs/item"}});
    walked(json!({"$defs": {"item": {"const": 1}, "inner": inner}, "$ref": "urn:test:inner"}))
        .allows(&["[2]"])
        .refuses(&["[1]"]);
}

#[test]
fn the_keywords_beside_a_reference_apply_too() {
    walked(json!({"$defs": {"small": {"type": "integer", "maximum": 5}}, "$ref": "#/$defs/small", "minimum": 4}))
        .allows(&["4", "5"])
        .refuses(&["3", "6"]);
}

#[test]
fn all_of_joins_properties_in_the_order_of_the_document() {
    let parts = json!([{"properties": {"b": {"type": "integer"}}, "required": ["b"]}, {"properties": {"a": {}, "b": {"minimum": 2}}}]);
    walked(json!({"type": "object", "allOf": parts})).allows(&[r#"{"b":2,"a":1}"#]).refuses(&[
        r#"{"b":1}"#,
        r#"{"a":1}"#,
        r#"{"a":1,"b":2}"#,
    ]);
}

#[test]
fn options_that_start_alike_all_stay_open() {
    let options = json!([{"multipleOf": 7}, {"minimum": 100}, {"const": 1.5}]);
    walked(json!({"type": "array", "items": {"type": "number", "anyOf": options}}))
        .allows(&["[14,141,1.5,7]"])
        .refuses(&["[15]", "[1]"]);
}

#[test]
fn a_one_of_can_list_a_thousand_constants() {
    let options: Value =
        (0..1000).map(|at| json!({"const": format!("c{at}"), "title": "A choice"})).collect();
    Grammar::of_schema(json!({"oneOf": options})).allows(&[r#""c999""#]).refuses(&[r#""c1000""#]);
}

#[test]
fn a_deep_constant_is_checked_once_against_each_option() {
    // Without a memory of its answers, the check would try 2^60 ways.
    let array = json!({"type": "array", "items": {"$ref": "#/$defs/nested"}});
    let deep = (0..60).fold(json!(1), |inner, _| json!([inner]));
    let schema = json!({"$defs": {"nested": {"anyOf": [array, array]}}, "$ref": "#/$defs/nested", "const": deep});
    assert!(refusal(json!({"json_schema": schema})).contains("no value fits"));
}
