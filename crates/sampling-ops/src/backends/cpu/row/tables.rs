//! The primitives that read a filter's table, on a row in either of its two forms.

use super::super::entries::Entries;
use super::super::rank::{Key, Rank};
use super::Row;
use crate::BLOCK;
use crate::program::filter::TableRule;
use crate::program::op::Edits;
use crate::simd::{self, saturate};

/// If a table has more entries than this for each block on average that are not 0, rewriting the
/// row is quicker than patching those tokens.
const PATCHED_PER_BLOCK: usize = 8;

impl Row<'_> {
    /// Changes each token's logit by its entry in a table of the row's length.
    pub(crate) fn edit_by_table(&mut self, entries: Entries<'_>, rule: TableRule) {
        let level = self.level;
        let Some(blocks) = &mut self.blocks else {
            for (&id, logit) in self.list.ids.iter().zip(&mut self.list.logits) {
                *logit = rule.apply(*logit, entries.get(id));
            }
            self.list.keep_through(level, Key::Logit, Rank::last_with(f32::MIN));
            return;
        };

        let limit = blocks.maxima().len() * PATCHED_PER_BLOCK;
        let is_neutral_at_zero = !matches!(rule, TableRule::Allow);
        if is_neutral_at_zero && entries.list_nonzero(level, limit, self.edited) {
            let list = |ids: &mut Vec<u32>, amounts: &mut Vec<f32>| {
                ids.extend(self.edited.iter().map(|&(id, _)| id));
                amounts.extend(self.edited.iter().map(|&(_, entry)| entry));
            };
            blocks.edit_listed(list, |logit, entry| rule.apply(logit, entry));
            return;
        }

        let vocab_size = self.vocab_size;
        blocks.rewrite_blocks(f32::MIN, |block, logits, output| {
            let length = BLOCK.min(vocab_size - block * BLOCK);
            let (tokens, padding) = output.split_at_mut(length);
            entries.slice(block * BLOCK, length).copy_to(level, tokens);
            padding.fill(f32::NEG_INFINITY);
            // These three rules often cover much of a row. Naming each lets the compiler make a loop
            // of its own for it, with no branch.
            match rule {
                TableRule::Allow => simd::combine(level, logits, tokens, |logit, entry| {
                    TableRule::Allow.apply(logit, entry)
                }),
                TableRule::Ban => simd::combine(level, logits, tokens, |logit, entry| {
                    TableRule::Ban.apply(logit, entry)
                }),
                TableRule::Bias => simd::combine(level, logits, tokens, |logit, entry| {
                    TableRule::Bias.apply(logit, entry)
                }),
                _ => simd::combine(level, logits, tokens, |logit, entry| rule.apply(logit, entry)),
            }
        });
    }

    /// Applies a repetition penalty once to each token among the first `length` of `ids`.
    pub(crate) fn penalize_ids(&mut self, ids: Entries<'_>, length: usize, penalty: f32) {
        let mut tokens: Vec<u32> =
            (0..length).filter_map(|at| ids.token(at, self.vocab_size)).collect();
        tokens.sort_unstable();
        tokens.dedup();
        self.edit(Edits::Scaled(&tokens, [penalty; 2]));
    }

    /// Multiplies each token's probability by its bit plus the probability of all the tokens whose
    /// bit is 0. The row must hold logprobs, and does so afterwards.
    pub(crate) fn play_round(&mut self, bits: Entries<'_>) {
        self.list_all();
        let mass = self.list.weigh(self.level, self.max());
        self.floats.clear();
        self.floats.extend(self.list.ids.iter().map(|&id| bits.get(id)));
        simd::combine(self.level, self.floats, &mut self.list.weights, |bit, weight| {
            weight * (1.0 - bit)
        });
        let losing_share = simd::sum(self.level, &self.list.weights) / mass;
        let if_losing = losing_share.ln() as f32;
        let if_winning = losing_share.ln_1p() as f32;
        // A token whose probability has reached 0 stays a survivor.
        simd::combine(self.level, self.floats, &mut self.list.logits, |bit, logprob| {
            saturate(logprob + if bit == 0.0 { if_losing } else { if_winning })
        });
    }
}
