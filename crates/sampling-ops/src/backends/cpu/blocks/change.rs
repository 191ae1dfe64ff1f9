//! Changes to a row of blocks. Each keeps the maxima exact.

use std::mem::{replace, take};

use super::super::candidates::Candidates;
use super::{BlockScratch, Blocks};
use crate::program::op::Edits;
use crate::simd::{Block, Scale};
use crate::{BLOCK, simd};

impl<'a> Blocks<'a> {
    /// Removes the tokens whose bits are not set. This comes before any edit.
    pub(crate) fn mask(&mut self, bitmask: &'a [u32]) {
        self.save_for_restart();
        self.bitmask = Some(bitmask);
        for (block, words) in bitmask.chunks(BLOCK / 32).take(self.maxima().len()).enumerate() {
            let (any, all) =
                words.iter().fold((0, u32::MAX), |(any, all), word| (any | word, all & word));
            let source = self.source().block(block);
            if any == 0 || self.maxima()[block] == f32::NEG_INFINITY {
                self.scratch.maxima[block] = f32::NEG_INFINITY;
            } else if source.len() < BLOCK || words.len() < BLOCK / 32 {
                self.scratch.stale_blocks.push(block);
            } else if all != u32::MAX {
                self.scratch.maxima[block] = source.masked_max(self.level, words);
            }
        }
        self.rescan_stale_blocks();
    }

    /// Applies `change` to every survivor of the blocks that reach `floor`, and removes the rest.
    pub(crate) fn rewrite(&mut self, floor: f32, change: impl Fn(f32) -> f32 + Copy) {
        let level = self.level;
        self.rewrite_blocks(floor, |_, logits, output| {
            simd::map_survivors(level, logits, output, change);
        });
    }

    /// Replaces each survivor's logit with `change` of it and of the same token's logit in `other`.
    /// `change` also gets the −∞ of the removed tokens, and must return that.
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

    /// Applies `change` to every token, including those whose logit is NaN or −∞. `change` never gives NaN.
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

    /// The whole row in one slice, with −∞ for the tokens that have been removed.
    pub(crate) fn flatten(&mut self) -> &[f32] {
        self.save_for_restart();
        let mut output = self.take_spare_copy();
        for (block, output) in output.as_chunks_mut().0.iter_mut().enumerate() {
            self.write_block(block, output);
        }
        self.adopt(output);
        &self.scratch.copy
    }

    fn take_spare_copy(&mut self) -> Vec<f32> {
        let BlockScratch { maxima, copy, spare_copy, .. } = &mut *self.scratch;
        let mut spare = take(if self.is_rewritten { spare_copy } else { copy });
        spare.resize(maxima.len() * BLOCK, 0.0);
        spare
    }

    /// From now on `output` is the row, with every change so far in it.
    fn adopt(&mut self, output: Vec<f32>) {
        let earlier_copy = replace(&mut self.scratch.copy, output);
        if self.is_rewritten {
            self.scratch.spare_copy = earlier_copy;
        }
        self.scratch.patches.clear();
        (self.is_rewritten, self.bitmask, self.scale) = (true, None, None);
    }

    /// Removes the ranks after that of token `id` with `logit`, from a row that has just been flattened.
    pub(crate) fn cut_after(&mut self, id: usize, logit: f32) {
        let BlockScratch { maxima, copy, .. } = &mut *self.scratch;
        for (block, (max, logits)) in maxima.iter_mut().zip(copy.chunks_mut(BLOCK)).enumerate() {
            // Ties go to the lower id.
            let (through, after) =
                logits.split_at_mut((id + 1).saturating_sub(block * BLOCK).min(BLOCK));
            if *max < logit || (*max == logit && through.is_empty()) {
                *max = f32::NEG_INFINITY;
            } else {
                simd::remove_below(self.level, through, logit);
                simd::remove_below(self.level, after, logit.next_up());
            }
        }
    }

    pub(crate) fn edit(&mut self, edits: Edits<'_>) {
        self.save_for_restart();
        // Separate short loops run much faster than one that does it all.
        let (mut before, mut after) = take(&mut self.scratch.edited);
        after.clear();
        before.fill(self.level, self.source(), |ids| {
            edits.for_each(|id, amount| {
                ids.push(id);
                after.push(amount);
            });
        });
        self.bring_up_to_date(&mut before);
        simd::combine(self.level, &before.logits, &mut after, edits.change());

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
        self.scratch.edited = (before, after);
        self.rescan_stale_blocks();
    }

    /// Turns the source's logits of some tokens into their current ones.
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

    fn rescan_stale_blocks(&mut self) {
        let mut buffer = [0.0; BLOCK];
        while let Some(block) = self.scratch.stale_blocks.pop() {
            self.scratch.maxima[block] = simd::max(self.level, self.open(block, &mut buffer));
        }
    }

    /// A plan has one temperature at most, so one pending scale is enough.
    pub(crate) fn scale(&mut self, scale: Scale) {
        debug_assert!(self.scale.is_none());
        self.save_for_restart();
        self.scale = Some(scale);
        simd::scale(self.level, &mut self.scratch.maxima, scale);
        self.scratch.patches.scale(scale);
    }
}
