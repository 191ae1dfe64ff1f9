//! The vocabulary, the prompt and the row that the costliest requests run on, in the benchmark and in the tests.

use anyhow::Result;
use candle_core::{DType, Tensor};
use sampling_engine::{
    Batch, BoxError, Dialect, Generator, Group, Sampler, SamplingParams, ToolFormat, Vocabulary,
};

pub const WIDTH: usize = 131_072;
pub const PROMPT: usize = 32_768;

/// Lower-case letters that depend on `number`.
pub fn word(number: usize, length: usize) -> String {
    let noise = Generator::new(number as u64, 0, 0, 16);
    (0..length as u32).map(|at| char::from(b'a' + (noise.word(at) % 26) as u8)).collect()
}

/// Every byte, every string of eight `a` and `b`, and then words.
pub struct Words(Vec<Vec<u8>>);

impl Words {
    pub fn new() -> Self {
        let bits = (0..256)
            .map(|bits| format!("{bits:08b}").replace('0', "a").replace('1', "b").into_bytes());
        let words = (0..).map(|number| word(number, 2 + number % 7).into_bytes());
        Self((0..=u8::MAX).map(|byte| vec![byte]).chain(bits).chain(words).take(WIDTH).collect())
    }
}

impl Vocabulary for Words {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.get(id as usize).map(Vec::as_slice)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, BoxError> {
        Ok(text.bytes().map(u32::from).collect())
    }
}

/// A sampler with the untrusted limits that caches no grammar, and has already indexed its vocabulary.
pub fn sampler() -> Result<Sampler> {
    let sampler = Sampler::builder(WIDTH)
        .vocabulary(Words::new())
        .tool_format(ToolFormat::HERMES)
        .untrusted_limits()
        .grammar_cache(0)
        .build();
    let params = SamplingParams::builder().regex("a").reasoning_end("ab").build()?;
    let mut sequence = sampler.sequence(&params, &[])?;
    sequence.wait_for_grammar()?;
    sequence.push(b'a'.into())?;
    sampler.sample(&row()?, [&sequence])?.remove(0)?;
    Ok(sampler)
}

/// Every other token is 1, as is the last, so each repeats the end of the history. The rest are 8,192 different ones.
pub fn prompt() -> Vec<u32> {
    (0..PROMPT as u32).map(|at| if at % 2 == 1 { 1 } else { at / 2 % 8192 * 16 }).collect()
}

/// The start of a real row of XLM-RoBERTa's.
pub fn row() -> Result<Tensor> {
    let real = runner::logits_file::read("tests/data/logits/xlmr.safetensors".as_ref())?;
    Ok(real.get(0)?.narrow(0, 0, WIDTH)?.to_dtype(DType::F32)?.force_contiguous()?)
}

/// Reads a request's body as a server would, and waits for its grammars.
pub fn admit(sampler: &Sampler, body: &str, prompt: &[u32]) -> Result<Group> {
    let group =
        sampler.group(&SamplingParams::parse_body(body, Dialect::Native)?.params, prompt)?;
    group.running().try_for_each(|sequence| sequence.wait_for_grammar())?;
    Ok(group)
}

/// Takes a step in which every sequence gets the same row.
pub fn step(sampler: &Sampler, group: &mut Group, row: &Tensor) -> Result<()> {
    let mut batch = Batch::new();
    for sequence in group.running() {
        batch.push(sequence, sequence.position() - 1..sequence.position())?;
        if let Some(end) = sequence.unconditional_position() {
            batch.push_unconditional(sequence, end - 1..end)?;
        }
    }
    let logits = row.broadcast_as((batch.tokens(), WIDTH))?;
    Ok(sampler.step_groups(&logits, &batch, [group], &[])?.remove(0).map(drop)?)
}
