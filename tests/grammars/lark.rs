//! The library's compiler of Lark gives the masks that llguidance's own compiler gives.

use std::sync::{Arc, LazyLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::model::{Grammar, refusal};

static FACTORY: LazyLock<ParserFactory> = LazyLock::new(|| {
    let trie = ApproximateTokEnv::single_byte().tok_trie().clone();
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens).unwrap();
    factory.quiet();
    factory
});

fn their_matcher(lark: &str) -> Matcher {
    Matcher::new(FACTORY.create_parser(TopLevelGrammar::from_lark(lark.into())))
}

/// Walks through `lark` at random, and compares the two compilers' masks at each byte.
fn assert_same_masks(lark: &str, walk_count: usize, rng: &mut StdRng) {
    let ours = Grammar::new(json!({"grammar": lark}));
    let start = their_matcher(lark);
    for _ in 0..walk_count {
        let (mut theirs, mut text) = (start.deep_clone(), Vec::new());
        while text.len() < 16 {
            let mask = theirs.compute_mask_or_eos().unwrap();
            let bytes = Vec::from_iter((0..128u8).filter(|&byte| mask.is_allowed(byte.into())));
            let expected = (bytes.clone(), theirs.is_accepting().unwrap());
            assert_eq!(ours.after(&text), expected, "{lark}\nafter {:?}", str::from_utf8(&text));

            // The grammars are mostly of these letters, so a walk that favours them meets more of their edges.
            let weight = |byte: &u8| if b"abc".contains(byte) { 30 } else { 1 };
            let Ok(&byte) = bytes.choose_weighted(rng, weight) else { break };
            theirs.consume_token(byte.into()).unwrap();
            text.push(byte);
        }
    }
}

#[test]
fn each_form_of_the_syntax_means_what_it_means_to_llguidance() {
    let rng = &mut StdRng::seed_from_u64(1);
    for lark in [
        "start: \"a\" | \"b\" -> second\n  | [\"c\"] \"d\" // a comment\n# another\n",
        r#"?start: "a"{2} "b"{1,3} "c"{2,} "d"{,2} "e"~2 "f"~1..2"#,
        r#"start: "a".."c" "ab"i /[a-c]x/i /./s "\x41\n\u0042""#,
        "start: item+\nitem: \"(\" item* \")\" | _NAME\n_NAME: /[a-c]/",
        "start: A \";\"\nA: /[a-c]{1,3}/ & ~(\"ab\" | /c.*/)",
        "start: A \";\"\nA: (B | \"c\"){2,3}\nB: \"a\" \"b\"?",
        "%ignore \" \"\nstart: \"a\" \"b\"+",
        "%llguidance {\"allow_initial_skip\": true}\n%ignore / +/\nstart: \"a\" \"b\"",
        "start: text \"c\"\ntext[lazy]: /[a-c]*b/",
        "start: text \"c\"\ntext[suffix=\"ab\", capture]: /[a-c]*/",
        "start: A\nA: %regex {\"substring_words\": \"a bb c\"}",
        "start: A\nA: %regex {\"substring_chars\": \"abcab\"}",
        "start: A\nA: %regex {\"substring_chunks\": [\"ab\", \"c\", \"ab\", \"a\"]}",
        "start: \"a\" inner \"a\"\ninner: %lark {\n%ignore \" \"\nstart: \"b\" \"c\"+\n}",
        "start: set::0x0\nset::_: \"\" %if is_ones([0:2])\n | \"a\" set::set_bit(0) %if bit_clear(0)\n | \"b\" set::set_bit(1) %if bit_clear(1)",
        "start: list::0\nlist::_: \"a\" list::incr([0:3]) %if lt([0:3], 4)\n | \"b\" list::decr([0:3]) %if not(is_zeros(_))\n | \"c\" %if or(eq(_, 2), bit_count_ge(_, 2))",
    ] {
        assert_same_masks(lark, 20, rng);
    }
}

#[test]
fn the_common_terminals_are_those_of_llguidance() {
    let names = "DIGIT HEXDIGIT INT SIGNED_INT DECIMAL FLOAT SIGNED_FLOAT NUMBER SIGNED_NUMBER ESCAPED_STRING LCASE_LETTER \
        UCASE_LETTER LETTER WORD CNAME WS_INLINE WS CR LF NEWLINE SH_COMMENT CPP_COMMENT C_COMMENT SQL_COMMENT";
    let rng = &mut StdRng::seed_from_u64(2);
    for name in names.split_whitespace() {
        assert_same_masks(&format!("%import common.{name} -> IT\nstart: IT"), 10, rng);
    }
}

/// Generates the body of a rule, which is made of `atoms`.
fn body(rng: &mut StdRng, atoms: &[&str], depth: usize) -> String {
    if depth == 0 || rng.random_bool(0.2) {
        return atoms.choose(rng).unwrap().to_string();
    }
    let (left, right) = (body(rng, atoms, depth - 1), body(rng, atoms, depth - 1));
    match rng.random_range(0..3) {
        0 => format!("{left} {right}"),
        1 => format!("({left} | {right})"),
        _ => format!("({left}){}", ["?", "*", "+", "{2}", "{0,3}", "{2,13}"].choose(rng).unwrap()),
    }
}

#[test]
fn generated_grammars_have_the_same_masks() {
    let rng = &mut StdRng::seed_from_u64(3);
    for _ in 0..150 {
        let terminal = body(rng, &["\"a\"", "\"b\"", "/[bc]/"], 2);
        let inner = body(rng, &["\"a\"", "\"b\"", "T", "\"(\" start \")\""], 2);
        let start = body(rng, &["\"a\"", "\"c\"", "inner", "T"], 3);
        let lark = format!("start: {start} | \"!\"\ninner: {inner}\nT: \"<\" {terminal} \">\"");
        assert_same_masks(&lark, 3, rng);
    }
}

#[test]
fn a_fault_is_named_with_its_place() {
    for (lark, fault) in [
        ("start: \"a\"\nrest: (\"b\"", "expected ), at line 2, column 11"),
        ("start: myRule", "all in small letters, or all in capitals"),
        ("start: A\nA.2: \"a\"", "priorities and templates are not supported"),
        ("%import python.NAME", "only the module common"),
        ("start: missing", "missing is not defined"),
        ("start: \"a\"\nstart: \"b\"", "start is defined twice"),
        ("start: \"a\"{3,2}", "a range runs backwards"),
        ("start: text\ntext[temperature=0.5]: /a+/", "cannot have a temperature"),
        (&format!("start: {}\"a\"{}", "(".repeat(31), ")".repeat(31)), "the limit of 30"),
    ] {
        let message = refusal(json!({"grammar": lark}));
        assert!(message.contains(fault), "{message}");
    }
}

#[test]
fn a_schema_in_lark_follows_the_rules_of_any_other() {
    let lark = |schema: &str| json!({"grammar": format!("start: \"=\" %json {schema} \";\"")});
    Grammar::new(lark(r#"{"type": "string", "format": "path"}"#))
        .allows(&[r#"="\u00e9";"#])
        .refuses(&["=1;"]);
    assert!(refusal(lark(r#"{"uniqueItems": true}"#)).contains("uniqueItems cannot be enforced"));
}

#[test]
fn a_grammar_that_no_text_fits_says_so() {
    let grammar = Grammar::new(json!({"grammar": "start: T\nT: /a+/ & /b+/"}));
    assert!(grammar.first_error().contains("it allows no token here"));
}
