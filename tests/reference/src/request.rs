//! Everything that decides one row's token, but its logits.

use candle_core::Tensor;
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
    /// The row after the negative prompt, which a `guidance_scale` needs.
    pub unconditional: Option<Tensor>,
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

    /// The caller's mask, bias and unconditional row.
    pub fn edits(&self) -> RowEdits<'_> {
        let mut edits = RowEdits::new().bias(&self.bias);
        if let Some(words) = &self.bitmask {
            edits = edits.bitmask(&words.0);
        }
        if let Some(row) = &self.unconditional {
            edits = edits.unconditional(row);
        }
        edits
    }

    /// The scale of guidance, unless guidance is off.
    pub(crate) fn guidance_scale(&self) -> Option<f32> {
        self.params.guidance_scale.filter(|&scale| scale != 1.0)
    }

    /// The tokens that the two `encoder_` settings read.
    pub(crate) fn source(&self) -> &[u32] {
        self.params.encoder_input_ids.as_ref().unwrap_or(&self.prompt)
    }

    pub(crate) fn is_stop_token(&self, id: u32) -> bool {
        self.params.stop_token_ids.as_ref().is_some_and(|ids| ids.contains(&id))
    }

    /// Takes out of the output the stop tokens that would have ended it, and sets `max_tokens` to
    /// leave `room` for more tokens.
    pub(crate) fn keep_running(&mut self, room: Option<usize>) {
        if self.params.ignore_eos != Some(true) {
            let stop_tokens = self.params.stop_token_ids.as_deref().unwrap_or_default();
            self.output.retain(|id| !stop_tokens.contains(id));
        }
        self.params.max_tokens = room.map(|room| self.output.len() + room);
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
