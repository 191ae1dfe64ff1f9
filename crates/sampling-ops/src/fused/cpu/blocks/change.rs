//! Changes to a row of blocks. Each keeps the maxima exact.

use std::mem::{replace, swap, take};

use super::super::formulas::Scale;
use super::super::simd;
use super::{BlockScratch, Blocks};
use crate::batch::{BLOCK, is_allowed};

impl<'a> Blocks<'a> {
    /// Removes the tokens whose bits are not set. This comes before any edit.
    pub(in super::super) fn mask(&mut self, bitmask: &'a [u32]) {
        self.bitmask = Some(bitmask);
        for (block, words) in bitmask.chunks(BLOCK / 32).take(self.maxima().len()).enumerate() {
            if words.iter().all(|&word| word == 0) {
                self.scratch.maxima[block] = f32::NEG_INFINITY;
            } else if words.iter().any(|&word| word != u32::MAX) {
                self.scratch.stale_blocks.push(block);
            }
        }
        self.rescan_stale_blocks();
    }

    /// Applies `change` to every survivor of the blocks that reach `floor`, and removes the rest.
    pub(in super::super) fn rewrite(&mut self, floor: f32, change: impl Fn(f32) -> f32 + Copy) {
        let BlockScratch { copy, spare_copy, spare_maxima, .. } = &mut *self.scratch;
        let mut output = take(if self.is_rewritten { spare_copy } else { copy });
        let mut maxima = take(spare_maxima);
        maxima.clear();
        maxima.resize(self.maxima().len(), f32::NEG_INFINITY);
        output.resize(maxima.len() * BLOCK, 0.0);
        self.visit_from(floor, |block, logits| {
            let output = &mut output[block * BLOCK..][..BLOCK];
            simd::map_survivors(self.level, logits, output, change);
            maxima[block] = simd::max(self.level, output);
        });

        let scratch = &mut *self.scratch;
        scratch.spare_maxima = replace(&mut scratch.maxima, maxima);
        let earlier_copy = replace(&mut scratch.copy, output);
        if self.is_rewritten {
            scratch.spare_copy = earlier_copy;
        }
        scratch.patches.clear();
        (self.is_rewritten, self.bitmask, self.scale) = (true, None, None);
    }

    /// Applies `change` to the tokens of `edits`, whose ids ascend.
    pub(in super::super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)> + Clone,
        change: impl Fn(f32, E) -> f32,
    ) {
        if edits.clone().next().is_none() {
            return;
        }
        // Reading all the logits first lets their cache misses overlap.
        let mut unedited = take(&mut self.scratch.unedited);
        unedited.fill(self.level, self.source(), |ids| ids.extend(edits.clone().map(|(id, _)| id)));
        if let Some(scale) = self.scale {
            simd::scale(self.level, unedited.logits_mut(), scale);
        }

        let BlockScratch { maxima, patches, earlier_patches, stale_blocks, .. } =
            &mut *self.scratch;
        swap(patches, earlier_patches);
        let (maxima, bitmask) = (maxima.as_mut_slice(), self.bitmask);
        patches.fill(maxima.len(), |patches| {
            let mut earlier = earlier_patches.all();
            for ((id, edit), &logit) in edits.zip(unedited.logits()) {
                let block = id as usize / BLOCK;
                let is_alive = maxima[block] > f32::NEG_INFINITY && is_allowed(bitmask, id);
                let mut before = if is_alive { logit } else { f32::NEG_INFINITY };
                while let [patch, later @ ..] = earlier
                    && patch.0 <= id
                {
                    if patch.0 == id {
                        before = patch.1;
                    } else {
                        patches.push(*patch);
                    }
                    earlier = later;
                }
                let after = change(before, edit);
                patches.push((id, after));
                if after >= maxima[block] {
                    maxima[block] = after;
                } else if before == maxima[block] && stale_blocks.last() != Some(&block) {
                    stale_blocks.push(block);
                }
            }
            patches.extend_from_slice(earlier);
        });
        self.scratch.unedited = unedited;
        self.rescan_stale_blocks();
    }

    fn rescan_stale_blocks(&mut self) {
        let mut buffer = [0.0; BLOCK];
        while let Some(block) = self.scratch.stale_blocks.pop() {
            self.scratch.maxima[block] = simd::max(self.level, self.open(block, &mut buffer));
        }
    }

    /// A plan has one temperature at most, so one pending scale is enough.
    pub(in super::super) fn scale(&mut self, scale: Scale) {
        debug_assert!(self.scale.is_none());
        self.scale = Some(scale);
        simd::scale(self.level, &mut self.scratch.maxima, scale);
        self.scratch.patches.scale(scale);
    }
}
