//! Any Lark, or JSON list of grammars, is refused, or takes again what was drawn under its masks.

#![no_main]

mod guided;
mod speller;

use sampling_engine::SamplingParams;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if !speller::mentions_panic(bytes) {
        let text = String::from_utf8_lossy(bytes);
        guided::compiled(SamplingParams::builder().grammar(text), bytes);
    }
});
