//! A grammar that nests too deeply to compile is refused, and never overflows the stack.

use serde_json::{Value, json};

use crate::guided::{allowed, builder, ids, start};

/// Rules numbered from 0, each written by `link` from its own number and the next one.
fn chain(length: usize, link: impl Fn(usize, usize) -> String) -> String {
    (0..length).map(|number| link(number, number + 1) + "\n").collect()
}

fn gbnf_chain(length: usize, marks: &str) -> String {
    let rules = chain(length, |own, next| format!("r{own}::=r{next}{marks}"));
    format!("root ::= r0\n{rules}r{length} ::= \"x\"")
}

fn lark_chain(name: char, length: usize, brackets: usize) -> String {
    let (open, close) = ("(".repeat(brackets), ")".repeat(brackets));
    let rules = chain(length, |own, next| format!("{name}{own}:{open}{name}{next}{close}"));
    format!("start: {name}0\n{rules}{name}{length}: \"x\"")
}

fn refusal(settings: Value) -> String {
    start(&builder().build(), settings).wait_for_grammar().unwrap_err().to_string()
}

fn assert_only_x_is_allowed(grammar: String) {
    let sampler = builder().build();
    let sequence = start(&sampler, json!({"grammar": grammar}));
    assert_eq!(allowed(&sampler, &sequence).unwrap(), ids("x"));
}

#[test]
fn too_many_repetitions_after_one_term_are_refused_with_their_place() {
    for mark in ["?", "*", "+", "{1}"] {
        let error = refusal(json!({"grammar": format!("root ::= \"x\"{}", mark.repeat(160_000))}));
        assert!(error.contains("past the limit of 200, at line 1"), "{error}");
    }
    assert_only_x_is_allowed(format!("root ::= \"x\"{}", "{1}".repeat(200)));
}

#[test]
fn rules_that_nest_too_deeply_are_refused_in_every_form() {
    let marked = gbnf_chain(400, &"?".repeat(200));
    let circle = lark_chain('r', 60_000, 0) + " | \"(\" r0 \")\"";
    let with_json = chain(11_000, |own, next| format!("r{own}: %json {{\"const\":true}} r{next}"));
    for settings in [
        json!({"grammar": marked}),
        json!({"structural_tag": {"format": {"type": "grammar", "grammar": marked}}}),
        json!({"grammar": lark_chain('r', 60_000, 0)}),
        json!({"grammar": lark_chain('T', 60_000, 0)}),
        json!({"grammar": lark_chain('r', 500, 25).replace(')', ")?")}),
        json!({"grammar": circle}),
        json!({"grammar": format!("start: r0\n{with_json}r11000: \"x\"")}),
        json!({"grammar": format!("start: %lark {{\n{}\n}}", lark_chain('r', 60_000, 0))}),
        json!({"grammar": json!({"grammars": [{"lark_grammar": lark_chain('r', 60_000, 0)}]}).to_string()}),
    ] {
        let error = refusal(settings);
        assert!(error.contains("levels deep, and the limit is 10000"), "{error}");
    }
}

#[test]
fn the_deepest_grammars_that_are_allowed_compile() {
    assert_only_x_is_allowed(gbnf_chain(9990, ""));
    assert_only_x_is_allowed(lark_chain('r', 9990, 0));
    assert_only_x_is_allowed(lark_chain('T', 9990, 0));
    assert_only_x_is_allowed(lark_chain('r', 9000, 25));
}

#[test]
fn many_rules_side_by_side_are_not_deep() {
    // Names in texts, regular expressions and comments are no uses.
    let rules = chain(12_000, |own, next| format!("r{own}: \"r{next}\" /r{next}/ // r{next}"));
    assert_only_x_is_allowed(format!("start: \"x\"\n{rules}"));
    assert_only_x_is_allowed(format!(
        "root ::= \"x\"\n{}",
        chain(12_000, |own, _| format!("r{own} ::= root"))
    ));
}
