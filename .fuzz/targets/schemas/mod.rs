//! Making JSON Schemas from a fuzzer's bytes. Mutated text is seldom JSON, and these always are.

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use serde_json::{Map, Value, json};

const KEYS: &[&str] = &["a", "b", "ab", "", "other", "é\"", "a b", "</parameter>", "\n", "a/b"];
const TYPES: &[&str] = &["object", "array", "string", "integer", "number", "boolean", "null"];
const FORMATS: &[&str] = &["date", "time", "duration", "email", "ipv4", "uuid", "unknown"];
const REFERENCES: &[&str] = &["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/items", "#a"];
const COUNTS: &[u64] = &[0, 1, 2, 3, 5, 63, 64, 65, 1000, (1 << 31) - 2, 1 << 32, u64::MAX];
const FRACTIONS: &[f64] = &[0.5, 0.07, -1.5, -0.0, 1e-9, 1e-300, 1e15, 1e19, -1e300, 0.999];
#[rustfmt::skip]
const PATTERN_PARTS: &[&str] = &[
    "a", "b", "ab", "^", "$", "|", ".", "*", "+", "?", "{2}", "{0,3}", "{0}", "(a|b)", "(a*)", "()",
    r"\d", r"\W", r"\s", "[^a]", "[a&&b]", "é", "😀", "\"", r"\\", "/", r"\n", "(?i)",
];

/// Makes a schema whose subschemas nest at most `depth` levels deep.
pub fn schema(input: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
    if depth == 0 || input.ratio(1, 12)? && !input.is_empty() {
        return Ok(input.choose(&[json!({}), json!(false), json!({"type": "string"})])?.clone());
    }
    let mut keywords = Map::new();
    for _ in 0..input.int_in_range(0..=4)? {
        let (keyword, value) = keyword(input, depth - 1)?;
        keywords.insert(keyword.into(), value);
    }
    Ok(keywords.into())
}

fn keyword(input: &mut Unstructured<'_>, depth: u8) -> Result<(&'static str, Value)> {
    let (names, value): (&[&str], Value) = match input.int_in_range(0..=14)? {
        0 => (&["type"], one_of(input, TYPES)?),
        1 => (&["type"], list(input, |input| one_of(input, TYPES))?),
        2 => (&["properties", "$defs"], map(input, key, |input| schema(input, depth))?),
        3 => (&["patternProperties"], map(input, pattern, |input| schema(input, depth))?),
        4 => (&["required"], list(input, |input| one_of(input, KEYS))?),
        5 => (&["items", "additionalProperties", "additionalItems", "not"], schema(input, depth)?),
        6 => (
            &["anyOf", "allOf", "oneOf", "prefixItems", "items"],
            list(input, |input| schema(input, depth))?,
        ),
        7 => (&["$ref", "$ref", "$id"], one_of(input, REFERENCES)?),
        8 => (&["enum"], list(input, |input| value(input, 2))?),
        9 => (&["pattern"], pattern(input)?.into()),
        10 => (&["format"], one_of(input, FORMATS)?),
        11 => (&["minLength", "minItems", "minProperties"], one_of(input, COUNTS)?),
        12 => (&["maxLength", "maxItems", "maxProperties"], one_of(input, COUNTS)?),
        13 => (
            &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
            number(input)?,
        ),
        _ => (&["const", "nullable", "type", "properties", "items", "anyOf"], value(input, 2)?),
    };
    Ok((*input.choose(names)?, value))
}

fn value(input: &mut Unstructured<'_>, depth: u8) -> Result<Value> {
    match input.int_in_range(0..=if depth == 0 { 3 } else { 5 })? {
        0 => Ok(Value::Null),
        1 => Ok(input.arbitrary::<bool>()?.into()),
        2 => number(input),
        3 => one_of(input, KEYS),
        4 => list(input, |input| value(input, depth - 1)),
        _ => map(input, key, |input| value(input, depth - 1)),
    }
}

fn number(input: &mut Unstructured<'_>) -> Result<Value> {
    match input.int_in_range(0..=5)? {
        0 => one_of(input, COUNTS),
        1 => one_of(input, FRACTIONS),
        2 => Ok(input.arbitrary::<i8>()?.into()),
        3 => Ok((f64::from(input.arbitrary::<i16>()?) / 100.0).into()),
        4 => Ok(input.arbitrary::<i64>()?.into()),
        _ => Ok(input.arbitrary::<f64>()?.into()),
    }
}

fn key(input: &mut Unstructured<'_>) -> Result<String> {
    Ok((*input.choose(KEYS)?).into())
}

fn pattern(input: &mut Unstructured<'_>) -> Result<String> {
    (0..input.int_in_range(0..=6)?).map(|_| input.choose(PATTERN_PARTS).copied()).collect()
}

fn one_of<T: Copy + Into<Value>>(input: &mut Unstructured<'_>, options: &[T]) -> Result<Value> {
    Ok((*input.choose(options)?).into())
}

fn list(
    input: &mut Unstructured<'_>,
    item: impl Fn(&mut Unstructured<'_>) -> Result<Value>,
) -> Result<Value> {
    (0..input.int_in_range(0..=3)?).map(|_| item(input)).collect()
}

fn map(
    input: &mut Unstructured<'_>,
    key: impl Fn(&mut Unstructured<'_>) -> Result<String>,
    member: impl Fn(&mut Unstructured<'_>) -> Result<Value>,
) -> Result<Value> {
    (0..input.int_in_range(0..=3)?).map(|_| Ok((key(input)?, member(input)?))).collect()
}
