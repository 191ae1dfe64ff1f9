//! A grammar can spell one text in several ways.

use serde_json::json;

use crate::model::{Grammar, tagged};

#[test]
fn alternatives_can_have_the_same_text() {
    let text = |value: &str| json!({"type": "const_string", "value": value});
    let in_parts = json!({"type": "sequence", "elements": [text("y"), text("es")]});
    for settings in [
        json!({"grammar": r#"root ::= "yes" | "y" "es" | "no""#}),
        json!({"grammar": "root ::= \"yes\" | word | \"no\"\nword ::= [y] (\"e\" \"s\")"}),
        json!({"grammar": "start: A\nA: \"yes\" | \"y\" \"es\" | /ye(s)/ | \"no\""}),
        json!({"regex": "yes|(y)es|no"}),
        json!({"regex": "(yes){1}|no|[y]e(?:s)|no"}),
        json!({"choice": ["yes", "no", "yes"]}),
        tagged(json!({"type": "or", "elements": [text("yes"), in_parts, text("no")]})),
    ] {
        Grammar::new(settings).allows(&["yes", "no"]).refuses(&["ye", "yesno"]);
    }
}

#[test]
fn a_schema_can_have_the_same_text_twice() {
    for schema in [
        json!({"type": "string", "pattern": "^(yes|(y)es|no)$"}),
        json!({"anyOf": [{"enum": ["yes", "no", "yes"]}, {"type": "string", "pattern": "^y(es)$"}]}),
    ] {
        Grammar::of_schema(schema).allows(&[r#""yes""#, r#""no""#]).refuses(&[r#""ye""#]);
    }
}

#[test]
fn long_texts_that_are_cut_differently_are_the_same() {
    let long = "abcdefghij".repeat(8);
    for cut in [1, 15, 16, 31, 32, 33, 79] {
        let (first, rest) = long.split_at(cut);
        Grammar::new(json!({"regex": format!("{long}|({first}){rest}|no")})).allows(&[&long, "no"]);
    }
}
