//! Where drafts come from.

use anyhow::Result;
use runner::llama::KvCache;
use runner::model::Model;
use runner::serving::PROMPT_CHUNK;
use sampling_engine::speculation::{Acceptance, Draft, Drafter, NgramDrafter};
use sampling_engine::{Sampler, Sequence};

pub struct Drafting<'a> {
    /// Without one, drafts are looked up in the sequence.
    model: Option<&'a Model>,
    pub cache: KvCache,
    length: usize,
    acceptance: Acceptance,
}

impl<'a> Drafting<'a> {
    pub fn new(model: Option<&'a Model>, length: usize, acceptance: Acceptance) -> Self {
        Self { model, cache: KvCache::default(), length, acceptance }
    }

    /// A draft of at most `room` tokens.
    pub fn draft(&mut self, sampler: &Sampler, sequence: &Sequence, room: usize) -> Result<Draft> {
        let length = self.length.min(room);
        let draft = match self.model {
            Some(model) => self.draw(model, sampler, sequence, length)?,
            None => NgramDrafter::new(2, 4)?.draft(sequence, length),
        };
        Ok(draft.acceptance(self.acceptance))
    }

    fn draw(
        &mut self,
        model: &Model,
        sampler: &Sampler,
        sequence: &Sequence,
        length: usize,
    ) -> Result<Draft> {
        let mut drafter = match self.acceptance {
            Acceptance::Rejection => Drafter::new(sequence).with_probabilities(),
            Acceptance::Block => Drafter::new(sequence).for_block_verification(),
            _ => Drafter::new(sequence),
        };
        for _ in 0..length.min(model.llama()?.context_length().saturating_sub(sequence.position()))
        {
            let mut last = None;
            for chunk in drafter.sequence().tokens_from(self.cache.tokens()).chunks(PROMPT_CHUNK) {
                last = Some(
                    model
                        .llama()?
                        .forward(&mut [(chunk, &mut self.cache)])?
                        .get(chunk.len() - 1)?,
                );
            }
            let Some(last) = last else { break };
            let logits = sampler.project(&last, model.llama()?.head(), None)?;
            // A fault in the draft model only shortens the draft.
            if !sampler
                .draft(&logits, [&mut drafter])?
                .remove(0)
                .is_ok_and(|sample| sample.finish_reason.is_none())
            {
                break;
            }
        }
        Ok(drafter.into_draft())
    }
}
