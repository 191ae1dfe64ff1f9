//! A model and a vocabulary that cost nothing, and loops that run them.

use std::hash::{DefaultHasher, Hash, Hasher};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sampling_engine::{
    Batch, BoxError, Group, RowEdits, RowError, Sample, Sampler, SamplerBuilder, Sequence,
    Vocabulary,
};

use crate::tensor;

/// Logits that depend on every token before them.
pub fn logits(history: &[u32], width: usize) -> Vec<f32> {
    let mut hasher = DefaultHasher::new();
    history.hash(&mut hasher);
    let mut rng = StdRng::seed_from_u64(hasher.finish());
    // Low ids are likelier, so that outputs repeat themselves and meet their stops.
    (0..width).map(|id| rng.random_range(-2.0..2.0) - 2.0 * (1.0 + id as f32).ln()).collect()
}

pub fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total: f64 = logits.iter().map(|&z| (f64::from(z) - max).exp()).sum();
    logits.iter().map(|&z| f64::from(z) - max - total.max(1.0).ln()).collect()
}

/// Token `id` is piece `id`, counting round and round.
pub struct Pieces(pub &'static [&'static [u8]]);

impl Vocabulary for Pieces {
    fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        Some(self.0[id as usize % self.0.len()])
    }

    fn encode(&self, _: &str) -> Result<Vec<u32>, BoxError> {
        Err("not needed".into())
    }
}

pub fn sampler(width: usize) -> SamplerBuilder {
    Sampler::builder(width)
        .path(crate::FUSED)
        .vocabulary(Pieces(&[b"a", b"b", b"ab", b"\xc3", b"\xa9", b" c", b"ca"]))
}

/// One step of the toy model, which also gives the unconditional row if the sequence has guidance.
pub fn try_step(sampler: &Sampler, sequence: &mut Sequence) -> Result<Sample, RowError> {
    let row = |tokens: &[u32]| tensor(logits(tokens, sampler.vocab_size()));
    let unconditional =
        sequence.unconditional_position().map(|_| row(&sequence.unconditional_tokens_from(0)));
    let mut edits = RowEdits::new();
    if let Some(unconditional) = &unconditional {
        edits = edits.unconditional(unconditional);
    }
    sampler.step_with(&row(&sequence.tokens()), [sequence], &[edits]).unwrap().remove(0)
}

pub fn step(sampler: &Sampler, sequence: &mut Sequence) -> Sample {
    try_step(sampler, sequence).unwrap()
}

/// The samples until the sequence ends.
pub fn finish(sampler: &Sampler, sequence: &mut Sequence) -> Vec<Sample> {
    std::iter::from_fn(|| sequence.finish_reason().is_none().then(|| step(sampler, sequence)))
        .collect()
}

/// All that a client could see of a finished group: each completion's tokens, text, and the tokens of its logprobs.
pub fn answers(group: &Group) -> Vec<(Vec<u32>, String, Vec<u32>)> {
    assert!(group.is_finished());
    let answer = |completion: &sampling_engine::Completion| {
        let sequence = completion.sequence();
        let scored = completion.logprobs().map(|logprobs| logprobs.token).collect();
        (sequence.output().to_vec(), sequence.text().into_owned(), scored)
    };
    group.completions().iter().map(answer).collect()
}

/// Runs a group as a runner would, with a "cache" of the tokens read that follows the parents.
pub fn run_group(sampler: &Sampler, group: &mut Group, model: impl Fn(&[u32]) -> Vec<f32>) {
    let (mut caches, mut batch) = (vec![Vec::new(); group.running().len()], Batch::new());
    while !group.is_finished() {
        batch.clear();
        let mut rows = Vec::new();
        assert_eq!(caches.len(), group.running().len());
        for (sequence, cache) in group.running().zip(&mut caches) {
            if sequence.params().banned_strings.is_some() {
                cache.truncate(sequence.position() - 1);
            }
            batch.push(sequence, cache.len()..sequence.position()).unwrap();
            cache.extend_from_slice(&sequence.tokens_from(cache.len()));
            assert_eq!(*cache, *sequence.tokens());
            rows.push(model(cache));
            if let Some(end) = sequence.unconditional_position() {
                batch.push_unconditional(sequence, end - 1..end).unwrap();
                rows.push(model(&sequence.unconditional_tokens_from(0)));
            }
        }
        let logits = &tensor(rows);
        let step =
            sampler.step_groups(logits, &batch, [&mut *group], &[]).unwrap().remove(0).unwrap();
        caches = step.parents.iter().map(|&parent| caches[parent].clone()).collect();
    }
}
