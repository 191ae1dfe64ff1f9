//! The whole program, on a tiny model with random weights and one letter for each token.

use serde_json::Value;

use super::*;

const TINY_LLAMA: &str = "tests/data/tiny-llama";

fn speculate(arguments: &[&str]) -> Result<(Value, Totals)> {
    let start =
        ["speculate", "--json", "--model", TINY_LLAMA, "--prompt", "b c b c b", "--seed", "1"];
    let mut out = Vec::new();
    let totals = run(&Flags::try_parse_from([&start, arguments].concat())?, &mut out)?;
    Ok((serde_json::from_slice::<Value>(&out)?["choices"][0]["tokens"].take(), totals))
}

#[test]
fn any_drafts_give_the_tokens_of_plain_decoding() {
    let with = |more: &[&str]| {
        speculate(&[&["--temperature", "1", "--regex", "[bcd]{40}"], more].concat()).unwrap()
    };
    let (plain, totals) = with(&["--ngram", "--draft-tokens", "0"]);
    assert_eq!((plain.as_array().unwrap().len(), totals.passes), (40, 40));

    let (tokens, totals) = with(&["--ngram"]);
    assert_eq!(tokens, plain);
    assert!(0 < totals.accepted && totals.accepted < totals.drafted);

    // A model that drafts for itself shares its own noise.
    let (tokens, totals) = with(&["--draft-model", TINY_LLAMA]);
    assert_eq!((tokens, totals.accepted, totals.passes), (plain.clone(), 32, 8));
    let (tokens, totals) = with(&["--draft-model", TINY_LLAMA, "--acceptance", "never"]);
    assert_eq!((tokens, totals.accepted), (plain, 0));
    assert_eq!(with(&["--draft-model", TINY_LLAMA, "--acceptance", "rejection"]).1.accepted, 32);
}

#[test]
fn several_sequences_are_refused_by_name() {
    let error = speculate(&["--ngram", "--beam-width", "2"]).err().unwrap();
    assert!(error.to_string().starts_with("beam_width is 2, but must be 1 here"), "{error}");
}
