//! White space, and the options under `x-guidance`.

use serde_json::{Value, json};

use crate::model::{Grammar, refusal};

fn with_options(options: Value) -> Grammar {
    Grammar::of_schema(json!({"x-guidance": options}))
}

#[test]
fn white_space_between_tokens_is_bounded() {
    let grammar = Grammar::of_schema(json!({}));
    grammar.allows(&["{\r\n\t\"a\" : [ 1 , 2 ]\n}"]).refuses(&[" 1", "1 ", "[1\u{a0}]"]);
    for template in ["[_]", "{_}", "[_1]", "[1_]", "[1_,2]", "[1,_2]", r#"{"a"_:1}"#, r#"{"a":_1}"#]
    {
        grammar
            .allows(&[&template.replace('_', &" ".repeat(100))])
            .refuses(&[&template.replace('_', &" ".repeat(101))]);
    }
}

#[test]
fn white_space_can_be_turned_off_or_given_as_a_pattern() {
    with_options(json!({"whitespace_flexible": false}))
        .allows(&[r#"{"a":[1,2]}"#])
        .refuses(&[r#"{"a": 1}"#, "[ ]"]);
    with_options(json!({"whitespace_pattern": r"\n{1,2}"})).allows(&["[\n\n1,\n2]"]).refuses(&[
        "[ 1]",
        "[\n\n\n1]",
        "[\n\n\n]",
    ]);
}

#[test]
fn the_separators_can_be_set() {
    with_options(
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ?"}),
    )
    .allows(&[r#"{"a": [1, 2], "b":3}"#])
    .refuses(&["[1,2]", r#"{"a":  1}"#]);
}

#[test]
fn the_escapes_can_be_narrowed() {
    with_options(json!({"json_allowed_escapes": "n\""}))
        .allows(&[r#""\n\"é""#])
        .refuses(&[r#""\t""#, r#""\u00e9""#]);
}

#[test]
fn a_lenient_schema_keeps_what_can_be_enforced() {
    Grammar::of_schema(json!({"type": "array", "maxItems": 2, "uniqueItems": true, "x-guidance": {"lenient": true}}))
        .allows(&["[1,1]"])
        .refuses(&["[1,2,3]"]);
}

#[test]
fn coerce_one_of_excuses_only_one_of() {
    let mut schema = json!({"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": true}});
    Grammar::of_schema(schema.clone()).allows(&["1", "1.5"]).refuses(&["null"]);
    schema["not"] = json!({"const": 1});
    assert!(refusal(json!({"json_schema": schema})).contains("not cannot be enforced"));
}

#[test]
fn a_faulty_option_is_refused() {
    for options in [
        json!({"colour": 1}),
        json!({"whitespace_pattern": "("}),
        json!({"json_allowed_escapes": "q"}),
        json!(5),
    ] {
        assert!(refusal(json!({"json_schema": {"x-guidance": options}})).contains("x-guidance"));
    }
}
