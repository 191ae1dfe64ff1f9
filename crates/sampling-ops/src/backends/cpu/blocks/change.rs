//! The changes to a row of blocks. Every change keeps each block's maximum exact.

use std::mem::{replace, take};

use super::super::candidates::Candidates;
use super::{BlockScratch, Blocks, EditScratch};
use crate::program::op::Edits;
use crate::simd::{Block, Scale};
use crate::{BLOCK, simd};

/// How many words of a bitmask cover one block.
const WORDS_PER_BLOCK: usize = BLOCK / 32;

impl<'a> Blocks<'a> {
    /// Removes the tokens whose bits are not set. It must be called before any edit or division,
    /// because it finds the new maxima from the source's logits.
    pub(crate) fn mask(&mut self, bitmask: &'a [u32]) {
        self.save_for_restart();
        self.bitmask = Some(bitmask);
        let words_of_blocks = bitmask.chunks(WORDS_PER_BLOCK).take(self.maxima().len());
        for (block, words) in words_of_blocks.enumerate() {
            let mut set_in_any = 0;
            let mut set_in_all = u32::MAX;
            for word in words {
                set_in_any |= word;
                set_in_all &= word;
            }
            let source = self.source().block(block);
            if set_in_any == 0 || self.maxima()[block] == f32::NEG_INFINITY {
                self.scratch.maxima[block] = f32::NEG_INFINITY;
            } else if source.len() < BLOCK || words.len() < WORDS_PER_BLOCK {
                // `masked_max` takes only a whole block, so a short last block is opened instead.
                self.scratch.stale_blocks.push(block);
            } else if set_in_all != u32::MAX {
                self.scratch.maxima[block] = source.masked_max(self.level, words);
            }
        }
        self.rescan_stale_blocks();
    }

    /// Applies `change` to every survivor of the blocks whose maximum reaches `floor`, and removes
    /// the other blocks.
    pub(crate) fn rewrite(&mut self, floor: f32, change: impl Fn(f32) -> f32 + Copy) {
        let level = self.level;
        self.rewrite_blocks(floor, |_, logits, output| {
            simd::map_survivors(level, logits, output, change);
        });
    }

    /// Replaces each survivor's logit with `change` of that logit and of the same token's logit in
    /// `other`. `change` is also given the −∞ of removed tokens, for which it must return −∞.
    pub(crate) fn combine(&mut self, other: &Blocks<'_>, change: impl Fn(f32, f32) -> f32 + Copy) {
        let level = self.level;
        self.rewrite_blocks(f32::MIN, |block, logits, output| {
            other.write_block(block, output);
            simd::combine(level, logits, output, change);
        });
    }

    /// Has `write` make the new logits of each block that reaches `floor`, from the block's index and its current
    /// logits. The other blocks are removed.
    #[inline(always)]
    pub(crate) fn rewrite_blocks(&mut self, floor: f32, write: impl Fn(usize, &Block, &mut Block)) {
        self.save_for_restart();
        let mut output = self.take_spare_copy();
        let mut maxima = take(&mut self.scratch.spare_maxima);
        maxima.clear();
        maxima.resize(self.maxima().len(), f32::NEG_INFINITY);
        let output_blocks = output.as_chunks_mut().0;
        self.visit_from(floor, |block, logits| {
            write(block, logits, &mut output_blocks[block]);
            maxima[block] = simd::max(self.level, &output_blocks[block]);
        });
        self.scratch.spare_maxima = replace(&mut self.scratch.maxima, maxima);
        self.adopt(output);
    }

    /// Applies `change` to every token, including those whose logit is NaN or −∞. `change` must not
    /// return NaN.
    pub(crate) fn rewrite_every_token(&mut self, change: impl Fn(f32) -> f32) {
        self.flatten();
        let BlockScratch { maxima, copy, .. } = &mut *self.scratch;
        let tokens = &mut copy[..self.original.len()];
        for (max, logits) in maxima.iter_mut().zip(tokens.chunks_mut(BLOCK)) {
            simd::map(self.level, logits, &change);
            *max = simd::max(self.level, logits);
        }
    }

    /// Writes the current logits of any block, even one with no survivor.
    fn write_block(&self, block: usize, output: &mut Block) {
        if self.maxima()[block] == f32::NEG_INFINITY {
            output.fill(f32::NEG_INFINITY);
        } else {
            self.copy_block(block, output);
        }
    }

    /// Rewrites the row, and returns all of it as one slice of whole blocks. The removed tokens and
    /// the padding are −∞.
    pub(crate) fn flatten(&mut self) -> &[f32] {
        self.save_for_restart();
        let mut output = self.take_spare_copy();
        for (block, output) in output.as_chunks_mut().0.iter_mut().enumerate() {
            self.write_block(block, output);
        }
        self.adopt(output);
        &self.scratch.copy
    }

    /// Takes a buffer of the row's size that the row is not being read from. The buffer holds
    /// leftovers.
    fn take_spare_copy(&mut self) -> Vec<f32> {
        let BlockScratch { maxima, copy, spare_copy, .. } = &mut *self.scratch;
        let mut spare = take(if self.is_rewritten { spare_copy } else { copy });
        spare.resize(maxima.len() * BLOCK, 0.0);
        spare
    }

    /// Makes `output` the row's source. `output` must have every change so far in it, because the
    /// patches, the bitmask and the scale are dropped.
    fn adopt(&mut self, output: Vec<f32>) {
        let earlier_copy = replace(&mut self.scratch.copy, output);
        if self.is_rewritten {
            self.scratch.spare_copy = earlier_copy;
        }
        self.scratch.patches.clear();
        self.is_rewritten = true;
        self.bitmask = None;
        self.scale = None;
    }

    /// Removes the tokens that rank after token `id`, whose logit is `logit`. The row must have
    /// just been [flattened](Self::flatten).
    pub(crate) fn cut_after(&mut self, id: usize, logit: f32) {
        let BlockScratch { maxima, copy, .. } = &mut *self.scratch;
        for (block, (max, logits)) in maxima.iter_mut().zip(copy.chunks_mut(BLOCK)).enumerate() {
            // Ties go to the lower id, so a logit that equals `logit` stays in `through`, which has
            // the block's tokens up to `id`, and is removed from `after`.
            let through_len = (id + 1).saturating_sub(block * BLOCK).min(BLOCK);
            let (through, after) = logits.split_at_mut(through_len);
            if *max < logit || (*max == logit && through.is_empty()) {
                *max = f32::NEG_INFINITY;
            } else {
                simd::remove_below(self.level, through, logit);
                simd::remove_below(self.level, after, logit.next_up());
            }
        }
    }

    /// Applies `edits`, and stores the results as patches.
    pub(crate) fn edit(&mut self, edits: Edits<'_>) {
        let list = |ids: &mut Vec<u32>, amounts: &mut Vec<f32>| {
            edits.for_each(|id, amount| {
                ids.push(id);
                amounts.push(amount);
            });
        };
        self.edit_listed(list, edits.change());
    }

    /// Edits the tokens whose ids `list` appends in ascending order, each with an amount. `change`
    /// takes a token's logit and its amount to its new logit.
    ///
    /// A logit that reaches its block's maximum becomes the new maximum. A block is scanned again
    /// only if the token that held its maximum has been lowered.
    #[inline(always)]
    pub(crate) fn edit_listed(
        &mut self,
        list: impl FnOnce(&mut Vec<u32>, &mut Vec<f32>),
        change: impl Fn(f32, f32) -> f32,
    ) {
        self.save_for_restart();
        // The work is split into several short loops, which run much faster than one long one.
        let EditScratch { mut before, mut after } = take(&mut self.scratch.edit);
        after.clear();
        before.fill(self.level, self.source(), |ids| list(ids, &mut after));
        self.bring_up_to_date(&mut before);
        simd::combine(self.level, &before.logits, &mut after, change);

        let BlockScratch { maxima, patches, stale_blocks, .. } = &mut *self.scratch;
        for ((&id, &before), &after) in before.ids.iter().zip(&before.logits).zip(&after) {
            let block = id as usize / BLOCK;
            if after >= maxima[block] {
                maxima[block] = after;
            } else if before == maxima[block] && stale_blocks.last() != Some(&block) {
                stale_blocks.push(block);
            }
        }
        patches.merge(maxima.len(), before.ids.iter().copied().zip(after.iter().copied()));
        self.scratch.edit = EditScratch { before, after };
        self.rescan_stale_blocks();
    }

    /// Replaces the logits of `tokens`, which were read from the source, with their current logits.
    fn bring_up_to_date(&self, tokens: &mut Candidates) {
        let Candidates { ids, logits, .. } = tokens;
        if let Some(scale) = self.scale {
            simd::scale(self.level, logits, scale);
        }
        let patches = &self.scratch.patches;
        if self.is_rewritten || self.bitmask.is_some() || !patches.all().is_empty() {
            for (&id, logit) in ids.iter().zip(logits) {
                let unedited = if self.is_masked(id) { f32::NEG_INFINITY } else { *logit };
                *logit = patches.logit(id).unwrap_or(unedited);
            }
        }
    }

    /// Finds the maximum of each stale block again, from its current logits.
    fn rescan_stale_blocks(&mut self) {
        let mut buffer = [0.0; BLOCK];
        while let Some(block) = self.scratch.stale_blocks.pop() {
            self.scratch.maxima[block] = simd::max(self.level, self.open(block, &mut buffer));
        }
    }

    /// Applies a temperature. The maxima and the patches are scaled now, and the source's logits
    /// when they are read.
    pub(crate) fn scale(&mut self, scale: Scale) {
        if self.scale.is_some() {
            // Only one scale can be pending, and only a chain of filters has a second.
            self.flatten();
        }
        self.save_for_restart();
        self.scale = Some(scale);
        simd::scale(self.level, &mut self.scratch.maxima, scale);
        self.scratch.patches.scale(scale);
    }
}
