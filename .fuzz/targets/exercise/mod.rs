//! What a server would do with a sequence that it was handed. Errors are fine; panics are not.

use std::sync::LazyLock;

use candle_core::{Device, Tensor};
use sampling_engine::{BoxError, Sampler, Sequence, Snapshot, Vocabulary};

const TOKENS: [&[u8]; 10] = [b"", b"a", b" c", b"at", b" ", b"\n", b"\xc3", b"\xa9", b":", b"the"];

struct Toy;

impl Vocabulary for Toy {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        TOKENS.get(id as usize).copied()
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(text.bytes().map(|byte| u32::from(byte) % TOKENS.len() as u32).collect())
    }
}

/// Without text, and with it.
pub static SAMPLERS: LazyLock<[Sampler; 2]> = LazyLock::new(|| {
    [Sampler::new(TOKENS.len()), Sampler::builder(TOKENS.len()).vocabulary(Toy).build()]
});

pub fn run(sampler: &Sampler, mut sequence: Sequence) {
    let logits = Tensor::new(&[1f32, 3.0, 2.5, 2.5, -4.0, 0.0, 2.0, 2.0, -30.0, 1.5], &Device::Cpu);
    let logits = logits.unwrap();
    let next = |sequence: &Sequence| {
        sampler.sample(&logits, [sequence]).unwrap().remove(0).map(|sample| sample.token)
    };
    for step in 0..6 {
        let stored = serde_json::to_string(&sequence.snapshot().unwrap()).unwrap();
        let snapshot: Snapshot = serde_json::from_str(&stored).unwrap();
        assert_eq!(next(&sampler.restore(&snapshot).unwrap()), next(&sequence));

        if let Ok(sample) = sampler.step(&logits, [&mut sequence]).unwrap().remove(0) {
            assert!((sample.token as usize) < TOKENS.len());
        }
        drop((sequence.text(), sequence.cumulative_logprob()));
        if step % 3 == 2 {
            sequence.truncate(sequence.output().len() / 2);
        }
    }
}
