//! In a structural tag, the text after a JSON number can start as more of that number would.

use serde_json::{Value, json};

use crate::model::Grammar;

fn number_before(schema: Value, end: &str) -> Grammar {
    let content = json!({"type": "json_schema", "json_schema": schema});
    Grammar::of_format(json!({"type": "tag", "begin": "It is ", "content": content, "end": end}))
}

#[test]
fn a_full_stop_can_follow_a_number() {
    for schema in [json!({"type": "number"}), json!({}), json!({"type": ["number", "null"]})] {
        number_before(schema, ".").allows(&["It is 42.", "It is 4.2.", "It is -1e3."]).refuses(&[
            "It is 42..",
            "It is .",
            "It is 4.2",
        ]);
    }
}

#[test]
fn a_letter_or_a_digit_can_follow_a_number() {
    number_before(json!({"type": "number"}), "em").allows(&["It is 2em", "It is 2e1em"]);
    number_before(json!({"type": "integer"}), "0s").allows(&["It is 1990s"]).refuses(&["It is 0s"]);
}

#[test]
fn such_a_number_still_has_to_fit_its_schema() {
    number_before(json!({"type": "number", "minimum": 1, "maximum": 50}), ". ")
        .allows(&["It is 42. ", "It is 49.5. "])
        .refuses(&["It is 51. ", "It is 0.5. "]);
    number_before(json!({"enum": [1, 1.5, "a"]}), ".")
        .allows(&["It is 1.", "It is 1.5.", "It is \"a\"."])
        .refuses(&["It is 1.6."]);
}
