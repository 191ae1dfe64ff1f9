//! A vocabulary of bytes and markers, and ways to make a sequence write a given text.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use sampling_engine::{
    BoxError, Message, ParamsError, RowError, Sample, Sampler, SamplerBuilder, Sequence, Vocabulary,
};
use serde_json::{Value, json};

/// The special token that ends every request, and is every prompt unless a test gives one.
pub const STOP: &str = "<|stop|>";
/// A special token with no role.
pub const MARK: &str = "<|mark|>";
/// In a test's text, this character ends a token and is itself left out.
pub const CUT: char = '‸';

/// The tokens are the 256 bytes, then the special markers, the other markers, and the words.
#[derive(Clone)]
pub struct Tokens {
    pub pieces: Vec<Vec<u8>>,
    special_end: u32,
    markers_end: u32,
}

impl Tokens {
    pub fn new(special: &[&str], added: &[&str]) -> Self {
        let mut pieces = Vec::from_iter((0..=u8::MAX).map(|byte| vec![byte]));
        pieces.extend([STOP, MARK].iter().chain(special).map(|text| text.as_bytes().to_vec()));
        let special_end = pieces.len() as u32;
        pieces.extend(added.iter().map(|text| text.as_bytes().to_vec()));
        Self { special_end, markers_end: pieces.len() as u32, pieces }
    }

    /// Returns the id of an ordinary token with these bytes, which is added if there is none.
    pub fn word(&mut self, bytes: &[u8]) -> u32 {
        let mut ordinary = (0..256).chain(self.markers_end..self.pieces.len() as u32);
        ordinary.find(|&id| self.pieces[id as usize] == bytes).unwrap_or_else(|| {
            self.pieces.push(bytes.to_vec());
            self.pieces.len() as u32 - 1
        })
    }

    pub fn is_marker(&self, id: u32) -> bool {
        (256..self.markers_end).contains(&id)
    }

    /// Each marker in `text` becomes its token, and all else becomes bytes.
    pub fn ids(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        for mut rest in text.split(CUT).map(str::as_bytes) {
            while let Some(&byte) = rest.first() {
                let marker =
                    (256..self.markers_end).find(|&id| rest.starts_with(&self.pieces[id as usize]));
                let id = marker.unwrap_or(byte.into());
                rest = &rest[self.pieces[id as usize].len()..];
                ids.push(id);
            }
        }
        ids
    }

    /// The tokens' texts with a [`CUT`] between them, for a failure's message.
    pub fn show(&self, ids: &[u32]) -> String {
        let texts = ids.iter().map(|&id| String::from_utf8_lossy(&self.pieces[id as usize]));
        format!("{:?}", Vec::from_iter(texts).join(&CUT.to_string()))
    }
}

impl Vocabulary for Tokens {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.pieces.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(self.ids(text))
    }

    fn is_special(&self, id: u32) -> bool {
        (256..self.special_end).contains(&id)
    }
}

pub struct Model {
    pub tokens: Arc<Tokens>,
    pub sampler: Sampler,
    /// The stop tokens of a request that names none.
    pub stop_tokens: Vec<u32>,
}

impl Model {
    pub fn new(tokens: Tokens, set_up: impl FnOnce(SamplerBuilder) -> SamplerBuilder) -> Self {
        let tokens = Arc::new(tokens);
        let builder = Sampler::builder(tokens.pieces.len()).vocabulary(tokens.clone());
        Self { stop_tokens: tokens.ids(STOP), sampler: set_up(builder).build(), tokens }
    }

    /// `request` has the native names.
    pub fn try_start(&self, prompt: &str, mut request: Value) -> Result<Sequence, ParamsError> {
        if request.get("stop_token_ids").is_none() {
            request["stop_token_ids"] = json!(self.stop_tokens);
        }
        let dialect = sampling_engine::Dialect::Native;
        let params = sampling_engine::SamplingParams::parse(&request.to_string(), dialect)?.params;
        let sequence = self.sampler.sequence(&params, &self.tokens.ids(prompt))?;
        sequence.wait_for_grammar().unwrap();
        Ok(sequence)
    }

    pub fn start(&self, request: Value) -> Sequence {
        self.try_start(STOP, request).unwrap()
    }

    pub fn step(&self, sequence: &mut Sequence, logits: Vec<f32>) -> Result<Sample, RowError> {
        let logits = Tensor::new(logits, &Device::Cpu).unwrap();
        self.sampler.step(&logits, [sequence]).unwrap().remove(0)
    }

    /// Takes a step in which only `token` has a chance, and returns the token that was drawn, if any was. A forced token
    /// can take its place.
    pub fn offer(&self, sequence: &mut Sequence, token: u32) -> Option<Sample> {
        let mut logits = vec![f32::NEG_INFINITY; self.sampler.vocab_size()];
        logits[token as usize] = 0.0;
        match self.step(sequence, logits) {
            Ok(sample) => Some(sample),
            Err(RowError::NoToken) => None,
            Err(error) => panic!("after {}: {error}", self.tokens.show(sequence.output())),
        }
    }

    /// Draws each of `ids`, and returns whether the sequence took them all.
    pub fn draw(&self, sequence: &mut Sequence, ids: &[u32]) -> bool {
        ids.iter().all(|&id| {
            sequence.finish_reason().is_none()
                && self.offer(sequence, id).is_some_and(|sample| sample.token == id)
        })
    }

    /// Returns the sequence after `text`, which it has to allow.
    #[track_caller]
    pub fn write(&self, start: &Sequence, text: &str) -> Sequence {
        let mut sequence = start.clone();
        let is_taken = self.draw(&mut sequence, &self.tokens.ids(text));
        assert!(is_taken, "{text:?} is refused after {:?}", sequence.text());
        sequence
    }

    /// Returns the finished sequence, if `text` can be its whole output.
    pub fn finished(&self, start: &Sequence, text: &str) -> Option<Sequence> {
        let mut sequence = start.clone();
        let is_whole = self.draw(&mut sequence, &self.tokens.ids(text))
            && (sequence.finish_reason().is_some()
                || self.draw(&mut sequence, &self.tokens.ids(STOP)));
        is_whole.then_some(sequence)
    }

    pub fn accepts(&self, start: &Sequence, text: &str) -> bool {
        self.finished(start, text).is_some()
    }

    /// Returns the message of the whole output `text`, which has to be allowed.
    #[track_caller]
    pub fn message(&self, start: &Sequence, text: &str) -> Message {
        self.write(start, text);
        let finished = self.finished(start, text);
        finished.unwrap_or_else(|| panic!("the output cannot end after {text:?}")).message()
    }

    /// Whether `text` is refused, or is an output with no call.
    pub fn finds_no_call(&self, start: &Sequence, text: &str) -> bool {
        self.finished(start, text).is_none_or(|sequence| sequence.message().tool_calls.is_empty())
    }
}
