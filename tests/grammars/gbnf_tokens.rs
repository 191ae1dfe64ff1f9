//! Tokens in GBNF: `<name>`, `<[id]>`, and `!` before either.

use serde_json::json;

use crate::model::{Grammar, encode, id, refusal};

/// Calls `check` with a special and an added token, each by its name and by its id. It is given the grammar of `rules`
/// with that reference for each `@`, and the token's text.
fn for_each_reference(rules: &str, check: impl Fn(Grammar, &str)) {
    for name in ["<|a|>", "</think>"] {
        for reference in [name.to_owned(), format!("<[{}]>", id(name))] {
            check(Grammar::new(json!({"grammar": rules.replace('@', &reference)})), name);
        }
    }
}

/// Asserts which outputs some rules allow and refuse. An `@` in either stands for the token.
#[track_caller]
fn assert_outputs(rules: &str, allowed: &[&str], refused: &[&str]) {
    for_each_reference(rules, |grammar, name| {
        for output in allowed {
            grammar.allows(&[&output.replace('@', name)]);
        }
        for output in refused {
            grammar.refuses(&[&output.replace('@', name)]);
        }
    });
}

#[test]
fn a_reference_matches_its_token_and_not_the_same_text_in_others() {
    for_each_reference("root ::= @", |grammar, name| {
        grammar.allows(&[name]).refuses(&["", "<|b|>", "<think>"]);
        assert!(!grammar.takes_tokens(&Vec::from_iter(name.bytes().map(u32::from))));
    });
}

#[test]
fn a_negated_reference_matches_any_one_other_token() {
    assert_outputs("root ::= !@", &["a", "\":", "<|b|>", "<think>"], &["", "@", "ab"]);
}

#[test]
fn the_same_text_in_other_tokens_does_not_end_a_negated_loop() {
    for_each_reference("root ::= !@* @ \".\"", |grammar, name| {
        let spelt = Vec::from_iter(name.bytes().map(u32::from));
        assert!(grammar.takes_tokens(&[spelt.clone(), encode(&format!("a{name}."))].concat()));
        assert!(!grammar.takes_tokens(&[spelt, encode(".")].concat()));
    });
}

#[test]
fn repetition_marks_count_tokens() {
    assert_outputs("root ::= @{2} @? \".\"", &["@@.", "@@@."], &["@.", "@@@@."]);
    assert_outputs("root ::= !@* @ \"go\"", &["@go", "a<|b|><think>@go"], &["a@b@go", "ago"]);
    assert_outputs("root ::= !@+ @", &["a@"], &["@"]);
    assert_outputs("root ::= !@? @", &["@", "\":@"], &["ab@"]);
    assert_outputs("root ::= !@{2,3} @", &["ab@", "a\":<|b|>@"], &["\":@", "abcd@"]);
    assert_outputs("root ::= (!@* @)+", &["a@@b@"], &["a@b"]);
}

#[test]
fn text_can_follow_a_negated_loop() {
    let allowed = ["go", "good <|b|> to go"];
    assert_outputs("root ::= !@* \"go\"", &allowed, &["a", "@go", "go@"]);
    assert_outputs("root ::= other* \"go\"\nother ::= !@", &allowed, &["a", "@go"]);
    assert_outputs("root ::= !@+ ([0-9] | @)", &["a1", "11", "a1@"], &["1", "a", "a@1"]);
    assert_outputs(
        "root ::= \"(\" !@* \"go\" list\nlist ::= \"[\" list? \"]\"",
        &["(go[]", "(go[ <|b|>go[[]]"],
        &["(go", "(@go[]"],
    );
}

#[test]
fn a_negated_reference_does_not_stand_for_the_stop_token() {
    assert_outputs("root ::= \"a\" !@", &["ab"], &["a"]);
    assert_outputs("root ::= !@* <|stop|>", &["", "ab"], &["@"]);
}

#[test]
fn sets_that_overlap_all_stay_open() {
    assert_outputs(
        "root ::= !@ \"1\" | !<|b|> \"2\" | <think> \"3\"",
        &["a1", "a2", "@2", "<|b|>1", "<think>1", "<think>2", "<think>3"],
        &["@1", "<|b|>2", "a3"],
    );
}

#[test]
fn a_grammar_in_a_structural_tag_can_have_tokens() {
    let content = json!({"type": "grammar", "grammar": "root ::= !<|a|>* <|a|>"});
    Grammar::of_format(json!({"type": "tag", "begin": "(", "content": content, "end": ")"}))
        .allows(&["(a)<|a|>)"])
        .refuses(&["(a)"]);
}

#[test]
fn a_faulty_reference_is_refused_with_its_place() {
    for (reference, cause) in [
        ("!<missing>", "<missing> is not the text of one token"),
        ("<[9999]>", "not below the vocabulary size"),
        ("!<[x]>", "expected a token's id"),
        ("!<|a|", "expected a token and >"),
        ("!\"a\"", "expected a text"),
    ] {
        let message = refusal(json!({"grammar": format!("root ::= {reference}")}));
        assert!(message.contains(cause) && message.contains("line 1, column 10"), "{message}");
    }
}
