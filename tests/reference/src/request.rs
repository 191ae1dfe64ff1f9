//! Everything that decides one row's token, but its logits.

use sampling_engine::{Generator, RowEdits, Sampler, SamplingParams, Sequence};

/// Settings, a history, the noise, and the caller's edits.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Its settings.
    pub params: SamplingParams,
    /// Its prompt.
    pub prompt: Vec<u32>,
    /// The tokens so far, which do not finish it.
    pub output: Vec<u32>,
    /// The seed in `params`.
    pub seed: u64,
    /// Which sample it is.
    pub stream: u32,
    /// Which draw at this position it is.
    pub attempt: u32,
    /// The caller's own mask.
    pub bitmask: Option<Bitmask>,
    /// The caller's own bias.
    pub bias: Vec<(u32, f32)>,
}

/// Words that print briefly.
#[derive(Clone)]
pub struct Bitmask(pub Vec<u32>);

impl std::fmt::Debug for Bitmask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x?}…", &self.0[..self.0.len().min(8)])
    }
}

impl Request {
    /// Its sequence, ready for the next draw.
    pub fn sequence(&self, sampler: &Sampler) -> Sequence {
        let mut sequence = sampler.sequence(&self.params, &self.prompt).unwrap();
        self.output.iter().for_each(|&token| sequence.push(token).unwrap());
        sequence.set_stream(self.stream);
        sequence.set_attempt(self.attempt).unwrap();
        sequence
    }

    /// The caller's mask and bias.
    pub fn edits(&self) -> RowEdits<'_> {
        let edits = RowEdits::new().bias(&self.bias);
        self.bitmask.as_ref().map_or(edits, |words| edits.bitmask(&words.0))
    }

    /// The prompt and the output.
    pub fn history(&self) -> Vec<u32> {
        [self.prompt.as_slice(), &self.output].concat()
    }

    /// The noise of the next draw.
    pub fn noise(&self, purpose: u8) -> Generator {
        let position = self.history().len() as u32;
        Generator::new(self.seed, self.stream, position, purpose)
            .with_attempt(self.attempt)
            .unwrap()
    }
}
