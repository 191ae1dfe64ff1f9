//! Schemas in the shapes that pydantic and zod write.

use serde_json::json;

use crate::judge::walked;
use crate::model::Grammar;

#[test]
fn a_model_in_the_shape_of_pydantics_is_enforced() {
    let pet = |kind: &str, key: &str| {
        let properties = json!({"kind": {"const": kind, "title": "Kind", "type": "string"}, key: {"type": "integer", "exclusiveMinimum": 0}});
        json!({"type": "object", "title": kind, "properties": properties, "required": ["kind", key]})
    };
    let decimal = json!({"anyOf": [{"type": "number", "minimum": 0.0, "multipleOf": 0.01}, {"type": "string"}]});
    let schema = json!({
        "$defs": {"Cat": pet("cat", "lives"), "Dog": pet("dog", "tricks"), "Size": {"enum": ["s", "m"], "type": "string"}},
        "type": "object",
        "properties": {
            "pet": {
                "discriminator": {"propertyName": "kind", "mapping": {"cat": "#/$defs/Cat", "dog": "#/$defs/Dog"}},
                "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
            },
            "size": {"allOf": [{"$ref": "#/$defs/Size"}], "default": "s"},
            "born": {"anyOf": [{"type": "string", "format": "date-time"}, {"type": "null"}], "default": null},
            "site": {"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083},
            "place": {"type": "array", "prefixItems": [{"type": "number"}, {"type": "number"}], "minItems": 2, "maxItems": 2},
            "price": decimal,
        },
        "required": ["pet"],
    });
    let full = r#"{"pet": {"kind": "dog", "tricks": 3}, "size": "m", "born": null, "site": "https://a.example/b", "place": [1.5, -2], "price": 9.5}"#;
    Grammar::of_schema(schema).allows(&[full]).refuses(&[
        r#"{"pet": {"kind": "dog", "lives": 3}}"#,
        r#"{"pet": {"kind": "cat", "lives": 9}, "price": 9.999}"#,
    ]);
}

#[test]
fn an_object_in_the_shape_of_zods_is_enforced() {
    let safe = (1i64 << 53) - 1;
    let uuid = "^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}|00000000-0000-0000-0000-000000000000)$";
    let schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "id": {"type": "string", "format": "uuid", "pattern": uuid},
            "count": {"type": "integer", "minimum": -safe, "maximum": safe, "multipleOf": 5},
            "again": {"$ref": "#/properties/count"},
            "note": {"anyOf": [{"not": {}}, {"type": ["string", "null"], "maxLength": 500}]},
            "name": {"type": "string", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*c$"}]},
            "scores": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
        },
        "required": ["count"],
        "additionalProperties": false,
    });
    walked(schema)
        .allows(&[r#"{"id":"123e4567-e89b-12d3-a456-426614174000","count":-15,"again":0,"note":null,"name":"abc","scores":{"x":1}}"#])
        .refuses(&[r#"{"count":4}"#, r#"{"count":5,"name":"ab"}"#, r#"{"count":5,"other":1}"#]);
}
