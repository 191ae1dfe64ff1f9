//! Any `regex` is refused, or allows exactly the texts that Rust's `regex` crate matches with it as a whole.
//!
//! An input is a text, a `~`, and the expression.

#![no_main]

mod guided;
mod speller;

use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, Look};
use sampling_engine::SamplingParams;
use speller::STOP;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        run(bytes);
    }
});

fn run(bytes: &[u8]) -> Option<()> {
    let (text, pattern) = str::from_utf8(bytes).ok()?.split_once('~')?;
    let mut sequence = guided::compiled(SamplingParams::builder().regex(pattern), bytes)?;
    let mut is_allowed = true;
    for byte in text.bytes() {
        is_allowed = is_allowed
            && sequence.finish_reason().is_none()
            && guided::takes(&mut sequence, byte.into())?;
    }
    if is_allowed && sequence.finish_reason().is_none() {
        is_allowed = guided::takes(&mut sequence, STOP)?;
    }

    let expression = regex_syntax::parse(pattern).unwrap();
    let whole = Hir::concat(vec![Hir::look(Look::Start), expression, Hir::look(Look::End)]);
    let limit = Regex::config().nfa_size_limit(Some(1 << 18));
    let regex = Regex::builder().configure(limit).build_from_hir(&whole).ok()?;
    assert_eq!(is_allowed, regex.is_match(text), "{pattern:?} on {text:?}");
    Some(())
}
