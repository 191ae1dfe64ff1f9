//! The formats of a structural tag, and the refusal of what is not supported.

use serde_json::{Value, json};

use crate::model::{Grammar, id, refusal, tagged};

pub fn text(value: &str) -> Value {
    json!({"type": "const_string", "value": value})
}

pub fn tag(begin: impl Into<Value>, content: Value, end: impl Into<Value>) -> Value {
    json!({"type": "tag", "begin": begin.into(), "content": content, "end": end.into()})
}

pub fn sequence(elements: &[Value]) -> Value {
    json!({"type": "sequence", "elements": elements})
}

pub fn token(text: &str) -> Value {
    json!({"type": "token", "token": text})
}

pub fn integer() -> Value {
    json!({"type": "json_schema", "json_schema": {"type": "integer"}})
}

#[test]
fn texts_expressions_and_grammars_combine_in_sequences_and_choices() {
    let regex = json!({"type": "regex", "pattern": "[ab]+"});
    let grammar =
        json!({"type": "grammar", "grammar": r#"root ::= "(" root? ")""#, "syntax": "ebnf"});
    let either = json!({"type": "or", "elements": [grammar, integer()]});
    Grammar::of_format(sequence(&[regex, text("b:"), either, text("")]))
        .allows(&["abb:(())", "bb:12"])
        .refuses(&["b:12", "ab:(()", "ab:"]);
}

#[test]
fn each_repetition_has_its_counts() {
    for (mut format, counts) in [
        (json!({"type": "optional"}), 0..=1),
        (json!({"type": "star"}), 0..=4),
        (json!({"type": "plus"}), 1..=4),
        (json!({"type": "repeat", "min": 2, "max": 3}), 2..=3),
        (json!({"type": "repeat", "min": 2, "max": -1}), 2..=4),
        (json!({"type": "repeat", "min": 0, "max": 0}), 0..=0),
    ] {
        for (content, once) in [(text("ab"), "ab"), (tag("(", integer(), ")"), "(1)")] {
            format["content"] = content;
            let grammar = Grammar::of_format(sequence(&[format.clone(), text(".")]));
            for count in 0..=4 {
                let output = once.repeat(count) + ".";
                assert_eq!(grammar.takes(&output), counts.contains(&count), "{format}: {output}");
            }
        }
    }
}

#[test]
fn free_text_ends_at_the_first_end_of_its_tag() {
    Grammar::of_format(tag(
        "<x>",
        json!({"type": "any_text", "excludes": ["no"]}),
        json!(["</x>", "!"]),
    ))
    .allows(&["<x></x>", "<x>a</y\n<</x>", "<x>n!"])
    .refuses(&["<x>a", "<x>a!b</x>", "<x>nno!"]);
}

#[test]
fn max_chars_counts_characters() {
    Grammar::of_format(tag("(", json!({"type": "any_text", "max_chars": 2}), ")"))
        .allows(&["()", "(é😀)"])
        .refuses(&["(abc)"]);
}

#[test]
fn free_text_can_come_before_any_format() {
    let free = json!({"type": "any_text", "excludes": ["<x>"]});
    let call = tag("<x>", integer(), "</x>");
    Grammar::of_format(sequence(&[free.clone(), json!({"type": "optional", "content": call})]))
        .allows(&["a <b", "a <<x>1</x>"])
        .refuses(&["a<x>b</x>", "<x>1</x>a"]);
    Grammar::of_format(sequence(&[free, integer()])).allows(&["a1b-12"]).refuses(&["a1b", "<x>1"]);
}

#[test]
fn tags_with_a_separator_obey_their_flags() {
    let outputs = ["", "(1)", "(1), [a], (2)"];
    for (at_least_one, stop_after_first) in
        [(false, false), (false, true), (true, false), (true, true)]
    {
        let tags = [tag("(", integer(), ")"), tag("[", text("a"), "]")];
        let grammar = Grammar::of_format(
            json!({"type": "tags_with_separator", "tags": tags, "separator": ", ", "at_least_one": at_least_one, "stop_after_first": stop_after_first}),
        );
        assert_eq!(outputs.map(|it| grammar.takes(it)), [!at_least_one, true, !stop_after_first]);
        grammar.refuses(&["(1), ", "(1)(2)", "x(1)"]);
    }
}

#[test]
fn a_token_is_given_by_its_id_or_its_text_and_cannot_be_spelt() {
    for name in ["<|a|>", "<think>"] {
        let spelt: Vec<u32> = name.bytes().map(u32::from).collect();
        for given in [json!(name), json!(id(name))] {
            let grammar = Grammar::of_format(json!({"type": "token", "token": given}));
            grammar.allows(&[name]).refuses(&["", "<|b|>", "</think>", "a"]);
            assert!(!grammar.takes_tokens(&spelt));
        }
    }
}

#[test]
fn any_token_can_come_that_is_not_excluded() {
    let excluded = json!(["<|a|>", id("<think>"), "x"]);
    Grammar::of_format(json!({"type": "exclude_token", "exclude_tokens": excluded}))
        .allows(&["a", "<|b|>", "</think>"])
        .refuses(&["", "<|a|>", "<think>", "x", "ab"]);
    Grammar::of_format(json!({"type": "any_tokens", "exclude_tokens": excluded, "max_tokens": 2}))
        .allows(&["", "a<|b|>", "</think></think>"])
        .refuses(&["abc", "ax"]);
}

#[test]
fn any_tokens_end_with_their_tag_whether_that_ends_with_a_token_or_a_text() {
    let any = json!({"type": "any_tokens"});
    Grammar::of_format(tag(token("<think>"), any.clone(), token("</think>")))
        .allows(&["<think>a<|a|><think></think>"])
        .refuses(&["<think>a", "<think></think></think>"]);
    Grammar::of_format(tag("<x>", any, "</x>"))
        .allows(&["<x></x>", "<x>a<|a|>b</x>"])
        .refuses(&["<x>a"]);
}

#[test]
fn a_fixed_text_has_its_special_tokens_as_tokens() {
    let grammar = Grammar::of_format(tag("a<|a|>", json!({"type": "any_text"}), "<|b|>"));
    grammar.allows(&["a<|a|>hello<|b|>"]);
    assert!(!grammar.takes_tokens(&Vec::from_iter("a<|a|><|b|>".bytes().map(u32::from))));
}

#[test]
fn an_unknown_key_is_refused_by_its_path_in_every_format() {
    let inner = tag("a", text("b"), "c");
    let by_token = tag(token("<|a|>"), text("b"), "c");
    for mut format in [
        text("a"),
        integer(),
        token("a"),
        inner.clone(),
        sequence(&[text("a")]),
        json!({"type": "qwen_xml_parameter", "json_schema": {}}),
        json!({"type": "any_text"}),
        json!({"type": "regex", "pattern": "a"}),
        json!({"type": "grammar", "grammar": "root ::= \"a\""}),
        json!({"type": "exclude_token"}),
        json!({"type": "any_tokens"}),
        json!({"type": "or", "elements": [inner]}),
        json!({"type": "optional", "content": inner}),
        json!({"type": "star", "content": inner}),
        json!({"type": "plus", "content": inner}),
        json!({"type": "repeat", "content": inner, "min": 1, "max": 2}),
        json!({"type": "tags_with_separator", "tags": [inner], "separator": ""}),
        json!({"type": "triggered_tags", "tags": [inner], "triggers": ["a"]}),
        json!({"type": "token_triggered_tags", "tags": [by_token], "trigger_tokens": ["<|a|>"]}),
        json!({"type": "dispatch", "rules": [["a", inner]]}),
        json!({"type": "token_dispatch", "rules": [["a", inner]]}),
    ] {
        // xgrammar writes an unused key as null.
        format["colour"] = Value::Null;
        Grammar::of_format(format.clone());
        format["colour"] = "red".into();
        let message = refusal(tagged(tag("(", format, ")")));
        assert!(message.contains("format.content.colour: it is not supported"), "{message}");
    }
}

#[test]
fn a_faulty_or_unsupported_value_is_refused_by_its_path() {
    let mistyped = json!({"type": "regex", "begin": "a", "content": text("b"), "end": "c"});
    for (format, path) in [
        (json!({"type": "colour"}), "format: the type colour"),
        (json!([]), "format.type"),
        (json!({"type": "const_string", "value": 1}), "format.value"),
        (json!({"type": "sequence", "elements": []}), "format.elements"),
        (json!({"type": "any_text", "max_chars": -1}), "format.max_chars"),
        (json!({"type": "any_text", "max_tokens": 3}), "format.max_tokens"),
        (json!({"type": "token", "token": 9999}), "format.token"),
        (token("<|missing|>"), "format.token"),
        (json!({"type": "regex", "pattern": "("}), "format: "),
        (json!({"type": "grammar", "grammar": "start: \"a\"", "syntax": "lark"}), "format.syntax"),
        (
            json!({"type": "repeat", "content": text("a"), "min": 2, "max": 1}),
            "format: expected a min",
        ),
        (json!({"type": "json_schema", "json_schema": {}, "style": "cohere_xml"}), "format.style"),
        (json!({"type": "json_schema", "json_schema": {}, "excludes": [""]}), "format.excludes"),
        (
            json!({"type": "json_schema", "json_schema": {"const": "ab"}, "excludes": ["a"]}),
            "one of the excludes",
        ),
        (
            json!({"type": "json_schema", "json_schema": {"contains": {}}}),
            "format.json_schema: contains",
        ),
        (tag(text("a"), text("b"), "c"), "format.begin.type"),
        (tag("a", text("b"), json!([])), "format.end"),
        (
            json!({"type": "tags_with_separator", "tags": [mistyped], "separator": ""}),
            "format.tags[0].type",
        ),
        (
            json!({"type": "triggered_tags", "tags": [tag("a", text("b"), "c")], "triggers": ["x"]}),
            "format.tags[0]",
        ),
        (json!({"type": "dispatch", "rules": [["", text("a")]]}), "format.rules[0][0]"),
        (json!({"type": "dispatch", "rules": [["a"]]}), "format.rules[0]"),
    ] {
        let message = refusal(tagged(format));
        assert!(message.contains(path), "{path}: {message}");
    }
}
