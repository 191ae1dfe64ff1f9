//! Where drafts come from.

use anyhow::Result;
use runner::llama::KvCache;
use runner::model::Model;
use runner::serving::PROMPT_CHUNK;
use sampling_engine::speculation::{Acceptance, Draft, Drafter};
use sampling_engine::{Sampler, Sequence};

/// The lengths of the endings to look for, in turn.
const NGRAM_SIZES: [usize; 3] = [4, 3, 2];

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
            None => Draft::new(look_up(&sequence.tokens()).iter().copied().take(length)),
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
        let mut drafter = Drafter::new(sequence);
        if self.acceptance == Acceptance::Rejection {
            drafter = drafter.with_probabilities();
        }
        for _ in 0..length.min(model.llama.context_length().saturating_sub(sequence.position())) {
            let mut last = None;
            for chunk in drafter.sequence().tokens_from(self.cache.tokens()).chunks(PROMPT_CHUNK) {
                last = Some(
                    model.llama.forward(&mut [(chunk, &mut self.cache)])?.get(chunk.len() - 1)?,
                );
            }
            let Some(last) = last else { break };
            let logits = sampler.project(&last, model.llama.head(), None)?;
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

/// What followed the latest earlier occurrence of the tokens' ending.
pub fn look_up(tokens: &[u32]) -> &[u32] {
    let after = |size: usize| {
        let ending = &tokens[tokens.len().checked_sub(size)?..];
        Some(
            &tokens[tokens[..tokens.len() - 1]
                .windows(size)
                .rposition(|window| window == ending)?
                + size..],
        )
    };
    NGRAM_SIZES.into_iter().find_map(after).unwrap_or_default()
}
