//! Random schemas, and random values that come close to fitting them.
//!
//! Every subschema names a start of [`NAMED_KEYS`], and every value has its keys in that order with the others after
//! them. So a value is in the schema's order however the subschemas combine.

use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::{Map, Value, json};

const NAMED_KEYS: [&str; 3] = ["a", "b", "c"];
const OTHER_KEYS: [&str; 3] = ["x", "xy", "y"];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const TEXTS: [&str; 10] = ["", "a", "ab", "abc", "ba", "12", "é", "😀a", "a\n\"", "aaaa"];
const PATTERNS: [&str; 7] = ["^a", "b$", "^[a-c]*$", "^(ab)+$", r"\d", "^.{2}$", "^[^a]"];
const KEY_PATTERNS: [&str; 5] = ["^x", "y$", "^[ax]$", "^a$", ""];
/// These are exact in binary, as boon divides in f64.
const STEPS: [f64; 9] = [0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0];

fn pick<T: Copy>(rng: &mut StdRng, options: &[T]) -> T {
    *options.choose(rng).unwrap()
}

/// A schema with a definition that any part of it can refer to, the definition included.
pub fn document(rng: &mut StdRng) -> Value {
    let mut document = keywords(rng, 2, true);
    document["$defs"] = json!({"shared": keywords(rng, 1, false)});
    document
}

fn subschema(rng: &mut StdRng, depth: usize, can_refer: bool) -> Value {
    match rng.random_range(0..14) {
        0 => false.into(),
        1 => true.into(),
        2 if can_refer => json!({"$ref": "#/$defs/shared"}),
        _ => keywords(rng, depth, can_refer),
    }
}

/// A schema object. `can_refer` is false where a reference would be a circle with no value in between.
fn keywords(rng: &mut StdRng, depth: usize, can_refer: bool) -> Value {
    let mut schema = json!({});
    let kind = if depth == 0 { pick(rng, &TYPES[..5]) } else { pick(rng, &TYPES[2..]) };
    let kind = if depth > 0 && rng.random_bool(0.3) { "object" } else { kind };
    match rng.random_range(0..8) {
        0 => {}
        1 if kind != "null" => schema["type"] = json!([kind, "null"]),
        _ => schema["type"] = kind.into(),
    }
    match kind {
        "integer" | "number" => add_number_keywords(rng, &mut schema),
        "string" => {
            add_lengths(rng, &mut schema, ["minLength", "maxLength"]);
            if rng.random_bool(0.5) {
                schema["pattern"] = pick(rng, &PATTERNS).into();
            }
        }
        "array" => add_array_keywords(rng, &mut schema, depth - 1),
        "object" => add_object_keywords(rng, &mut schema, depth - 1),
        _ => {}
    }
    match rng.random_range(0..12) {
        0 => schema["enum"] = (0..4).map(|_| value_near(rng, &schema, &Value::Null, 1)).collect(),
        1 => schema["const"] = value_near(rng, &schema, &Value::Null, 1),
        2..=5 if depth > 0 => {
            if rng.random_bool(0.5) {
                schema = json!({});
            }
            let options = (0..2).map(|_| subschema(rng, depth - 1, can_refer)).collect();
            schema[pick(rng, &["anyOf", "anyOf", "allOf", "oneOf"])] = options;
        }
        _ => {}
    }
    schema
}

fn add_lengths(rng: &mut StdRng, schema: &mut Value, [fewest, most]: [&str; 2]) {
    if rng.random_bool(0.3) {
        schema[fewest] = rng.random_range(0..4).into();
    }
    if rng.random_bool(0.3) {
        schema[most] = rng.random_range(0..5).into();
    }
}

fn add_number_keywords(rng: &mut StdRng, schema: &mut Value) {
    for keyword in ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"] {
        if rng.random_bool(0.3) {
            schema[keyword] = number(rng);
        }
    }
    if rng.random_bool(0.4) {
        schema["multipleOf"] = pick(rng, &STEPS).into();
    }
}

fn add_array_keywords(rng: &mut StdRng, schema: &mut Value, depth: usize) {
    add_lengths(rng, schema, ["minItems", "maxItems"]);
    if rng.random_bool(0.4) {
        let count = rng.random_range(1..3);
        schema["prefixItems"] = (0..count).map(|_| subschema(rng, depth, true)).collect();
    }
    if rng.random_bool(0.8) {
        schema["items"] = subschema(rng, depth, true);
    }
}

fn add_object_keywords(rng: &mut StdRng, schema: &mut Value, depth: usize) {
    add_lengths(rng, schema, ["minProperties", "maxProperties"]);
    let keys = &NAMED_KEYS[..rng.random_range(0..=NAMED_KEYS.len())];
    schema["properties"] = keys.iter().map(|&key| (key, subschema(rng, depth, true))).collect();
    schema["required"] = keys.iter().copied().filter(|_| rng.random_bool(0.4)).collect();
    if rng.random_bool(0.3) {
        let patterned = |_| (pick(rng, &KEY_PATTERNS), subschema(rng, depth, true));
        schema["patternProperties"] = (0..2).map(patterned).collect();
    }
    match rng.random_range(0..3) {
        0 => schema["additionalProperties"] = false.into(),
        1 => schema["additionalProperties"] = subschema(rng, depth, true),
        _ => {}
    }
}

/// A small number in quarters. A whole one has no fraction, which is how the grammars write an integer.
fn number(rng: &mut StdRng) -> Value {
    let quarters = rng.random_range(-12..=12) * pick(rng, &[1, 2, 4, 4]);
    if quarters % 4 == 0 { (quarters / 4).into() } else { (f64::from(quarters) / 4.0).into() }
}

/// A value that mostly follows the types and the structure of `schema`, and leaves the rest to chance.
pub fn value_near(rng: &mut StdRng, schema: &Value, document: &Value, depth: usize) -> Value {
    if rng.random_bool(0.9) {
        let list = |keyword: &str| schema[keyword].as_array();
        if let Some(listed) = list("enum").and_then(|it| it.choose(rng)).or(schema.get("const")) {
            return listed.clone();
        }
        if let Some(options) = list("anyOf").or(list("oneOf")).or(list("allOf")) {
            let option = options.choose(rng).unwrap();
            if schema["type"].is_null() {
                return value_near(rng, option, document, depth);
            }
        }
        if schema.get("$ref").is_some() {
            return value_near(rng, &document["$defs"]["shared"], document, depth);
        }
    }
    let own_kind = schema["type"].as_str().or(schema["type"][0].as_str());
    match own_kind.filter(|_| rng.random_bool(0.9)).unwrap_or_else(|| pick(rng, &TYPES)) {
        "boolean" => rng.random_bool(0.5).into(),
        "integer" | "number" => number(rng),
        "string" => pick(rng, &TEXTS).into(),
        "array" if depth > 0 => {
            let item = |at: usize| schema["prefixItems"].get(at).unwrap_or(&schema["items"]);
            let count = rng.random_range(0..4);
            (0..count).map(|at| value_near(rng, item(at), document, depth - 1)).collect()
        }
        "object" if depth > 0 => {
            let mut members = Map::new();
            for key in NAMED_KEYS.into_iter().chain(OTHER_KEYS) {
                let own = schema["properties"].get(key);
                if rng.random_bool(if own.is_some() { 0.7 } else { 0.15 }) {
                    let inner = own.unwrap_or(&schema["additionalProperties"]);
                    members.insert(key.into(), value_near(rng, inner, document, depth - 1));
                }
            }
            members.into()
        }
        _ => Value::Null,
    }
}
