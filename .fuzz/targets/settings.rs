//! Any text, in every dialect, is refused or gives parameters that can be stored and sampled with.

#![no_main]

mod exercise;

use sampling_engine::Dialect::*;
use sampling_engine::SamplingParams;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for dialect in
        [Native, OpenAi, Aphrodite, Hf, LlamaCpp, Ollama, Textgen, Kobold, LmStudio, Aphrodite06]
    {
        let Ok(parsed) = SamplingParams::parse(text, dialect) else { continue };
        let stored = serde_json::to_string(&parsed.params).unwrap();
        assert_eq!(serde_json::from_str::<SamplingParams>(&stored).unwrap(), parsed.params);
        for sampler in &*exercise::SAMPLERS {
            if let Ok(sequence) = sampler.sequence(&parsed.params, &[1, 2, 1, 77]) {
                exercise::run(sampler, sequence);
            }
        }
    }
});
