//! Any snapshot is refused or gives a sequence that works.

#![no_main]

mod exercise;

use sampling_engine::Snapshot;
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // The text is also tried as a state under a true checksum, which no fuzzer would guess.
    let sealed = json!({"version": 1, "crc32": crc32fast::hash(text.as_bytes()), "state": text});
    let snapshots = [serde_json::from_str::<Snapshot>(text), serde_json::from_value(sealed)];
    for snapshot in snapshots.iter().flatten() {
        for sampler in &*exercise::SAMPLERS {
            if let Ok(sequence) = sampler.restore(snapshot) {
                exercise::run(sampler, sequence);
            }
        }
    }
});
