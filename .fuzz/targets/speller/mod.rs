//! A vocabulary that can spell any text, and a walk through whatever a sequence's masks allow.

use std::fmt::Display;

use candle_core::{Device, Tensor};
use sampling_engine::{BoxError, Sampler, Sequence, Vocabulary};

/// The special token that ends every request. The ids below it are the bytes.
pub const STOP: u32 = 256;

/// The tokens are the 256 bytes, [`STOP`], the other special tokens, and then the ordinary words.
#[derive(Clone)]
pub struct Speller {
    pub pieces: Vec<Vec<u8>>,
    special_end: u32,
}

impl Speller {
    pub fn new(special: &[&str], words: &[&[u8]]) -> Self {
        let mut pieces = Vec::from_iter((0..=u8::MAX).map(|byte| vec![byte]));
        pieces.extend(["<|stop|>"].iter().chain(special).map(|text| text.as_bytes().to_vec()));
        let special_end = pieces.len() as u32;
        pieces.extend(words.iter().map(|word| word.to_vec()));
        Self { pieces, special_end }
    }

    /// Spells `bytes` with the longest token that fits at each place.
    pub fn ids(&self, mut bytes: &[u8]) -> Vec<u32> {
        let mut ids = Vec::new();
        while let Some(&byte) = bytes.first() {
            let len = |&id: &usize| self.pieces[id].len();
            let longer = (STOP as usize..self.pieces.len())
                .filter(|id| len(id) > 0 && bytes.starts_with(&self.pieces[*id]));
            let id = longer.max_by_key(len).unwrap_or(byte.into());
            bytes = &bytes[len(&id)..];
            ids.push(id as u32);
        }
        ids
    }
}

impl Vocabulary for Speller {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.pieces.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(self.ids(text.as_bytes()))
    }

    fn is_special(&self, id: u32) -> bool {
        (STOP..self.special_end).contains(&id)
    }
}

/// Whether an error could quote the word "panic" from this input, and so be taken for a panic.
pub fn mentions_panic(input: &[u8]) -> bool {
    input.windows(5).any(|word| word == b"panic")
}

/// Returns the value of `result`, if it has one. An error is fine, unless it reports a panic that
/// the library or llguidance has contained.
pub fn unless_refused<T>(result: Result<T, impl Display>) -> Option<T> {
    match result {
        Ok(value) => Some(value),
        Err(error) => {
            assert!(!error.to_string().contains("panic"), "{error}");
            None
        }
    }
}

/// Draws at most `steps` tokens, and stops at the first error. Punctuation and markers are favoured,
/// so that the walk meets many edges and often ends.
pub fn walk(sampler: &Sampler, sequence: &mut Sequence, steps: usize) {
    let logit = |id: usize| match u8::try_from(id) {
        Ok(b'"' | b'}' | b']' | b')' | b'>') | Err(_) => 4f32,
        Ok(b',' | b':' | b'{' | b'[' | b'<' | b'\\') => 2.0,
        Ok(b'!'..=b'~') => 0.0,
        Ok(_) => -3.0,
    };
    let logits = Tensor::from_iter((0..sampler.vocab_size()).map(logit), &Device::Cpu).unwrap();
    for _ in 0..steps {
        if sequence.finish_reason().is_some() {
            return;
        }
        let sample = sampler.step(&logits, [&mut *sequence]).unwrap().remove(0);
        if unless_refused(sample).is_none() {
            return;
        }
    }
}
