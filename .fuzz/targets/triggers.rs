//! Any `grammar_triggers` are refused, or wake the grammar where a search with Rust's `regex` crate says.
//!
//! An input is a text and then the patterns, with `~` between them. The grammar refuses only `!`, so
//! a token is refused just if it brings a `!` after the place where the grammar starts.

#![no_main]

mod guided;
mod speller;

use regex_automata::Input;
use regex_automata::meta::Regex;
use sampling_engine::SamplingParams;

/// A longer text only makes each run slower.
const MOST_BYTES: usize = 60;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        run(bytes);
    }
});

fn run(bytes: &[u8]) -> Option<()> {
    let (text, patterns) = str::from_utf8(bytes).ok()?.split_once('~')?;
    let patterns = Vec::from_iter(patterns.split('~'));
    let settings = SamplingParams::builder().regex("[^!]*").grammar_triggers(patterns.clone());
    let mut sequence = guided::compiled(settings, bytes)?;
    // A special token has no text for a trigger to match.
    if !text.is_ascii() || text.len() > MOST_BYTES || text.contains('<') {
        return None;
    }

    let regex = Regex::new_many(&patterns).ok()?;
    let mut start = None;
    let mut end = 0;
    for token in guided::SPELLER.ids(text.as_bytes()) {
        end += guided::SPELLER.pieces[token as usize].len();
        start = start.or_else(|| start_of_grammar(&regex, &text[..end]));
        let is_allowed = start.is_none_or(|start| !text[start..end].contains('!'));
        let is_taken = guided::takes(&mut sequence, token)?;
        assert_eq!(is_taken, is_allowed, "{patterns:?} on {:?}", &text[..end]);
        if !is_taken {
            break;
        }
    }
    Some(())
}

/// The start of the match that ends first, or of its first group that is not empty.
fn start_of_grammar(regex: &Regex, text: &str) -> Option<usize> {
    let mut groups = regex.create_captures();
    let end = (0..=text.len()).find(|&end| regex.is_match(Input::new(text).range(..end)))?;
    regex.captures(Input::new(text).range(..end), &mut groups);
    let first_group = groups.iter().skip(1).flatten().find(|span| !span.is_empty());
    Some(first_group.or(groups.get_group(0))?.start)
}
