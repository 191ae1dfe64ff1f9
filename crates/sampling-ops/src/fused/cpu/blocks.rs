//! A row that is too long to list: the caller's logits, the changes to them, and each block's maximum.
//!
//! As a rule nothing is copied. Edited tokens are kept in a side list, and the bitmask and the
//! temperature are applied when a block is opened. Only other changes to the whole row rewrite it.

use std::mem::{replace, swap, take};

use fearless_simd::Level;

use super::candidates::Candidates;
use super::formulas::Scale;
use super::simd::{self, Block};
use super::source::Source;
use crate::batch::{BLOCK, RowFault, is_allowed};

#[derive(Debug, Default)]
pub(super) struct BlockScratch {
    /// The exact maximum of each block's current logits.
    maxima: Vec<f32>,
    /// The maxima of the caller's own logits.
    scanned_maxima: Vec<f32>,
    /// The current logits of edited tokens, by ascending id.
    patches: Vec<(u32, f32)>,
    earlier_patches: Vec<(u32, f32)>,
    stale_blocks: Vec<usize>,
    reordered_maxima: Vec<f32>,
    /// The row once it is rewritten. Blocks whose maximum is −∞ hold leftovers.
    copy: Vec<f32>,
    spare_copy: Vec<f32>,
}

pub(super) struct Blocks<'a> {
    level: Level,
    original: Source<'a>,
    is_rewritten: bool,
    bitmask: Option<&'a [u32]>,
    scale: Option<Scale>,
    scratch: &'a mut BlockScratch,
}

impl<'a> Blocks<'a> {
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut BlockScratch,
    ) -> Result<Self, RowFault> {
        source.block_maxima(level, &mut scratch.scanned_maxima).map_err(RowFault::NaN)?;
        let mut blocks = Self {
            level,
            original: source,
            is_rewritten: false,
            bitmask: None,
            scale: None,
            scratch,
        };
        blocks.restart();
        Ok(blocks)
    }

    /// Forgets every change since the scan.
    pub(super) fn restart(&mut self) {
        self.scratch.maxima.clone_from(&self.scratch.scanned_maxima);
        self.scratch.patches.clear();
        (self.is_rewritten, self.bitmask, self.scale) = (false, None, None);
    }

    fn source(&self) -> Source<'_> {
        if self.is_rewritten { Source::F32(&self.scratch.copy) } else { self.original }
    }

    pub(super) fn maxima(&self) -> &[f32] {
        &self.scratch.maxima
    }

    pub(super) fn max(&self) -> f32 {
        simd::max(self.level, self.maxima())
    }

    pub(super) fn logit(&self, id: u32) -> f32 {
        let patches = &self.scratch.patches;
        let patch = patches.binary_search_by_key(&id, |&(id, _)| id);
        patch.map_or_else(|_| self.unedited(id), |at| patches[at].1)
    }

    /// The logit of a token that has no patch.
    pub(super) fn unedited(&self, id: u32) -> f32 {
        if self.maxima()[id as usize / BLOCK] == f32::NEG_INFINITY || !is_allowed(self.bitmask, id)
        {
            return f32::NEG_INFINITY;
        }
        let logit = self.source().get(id);
        self.scale.map_or(logit, |scale| scale.apply(logit))
    }

    /// The current logits of a block that has a survivor: in place if possible, else in `buffer`.
    #[inline]
    pub(super) fn open<'b>(&'b self, block: usize, buffer: &'b mut Block) -> &'b Block {
        let start = block * BLOCK;
        let patches = &self.scratch.patches;
        let patches = &patches[patches.partition_point(|&(id, _)| (id as usize) < start)..];
        let in_block = |&&(id, _): &&(u32, f32)| (id as usize) < start + BLOCK;
        if self.scale.is_none()
            && self.bitmask.is_none()
            && patches.first().filter(in_block).is_none()
            && let Some(logits) = self.source().block_in_place(start)
        {
            return logits;
        }

        let end = self.source().len().min(start + BLOCK);
        let (tokens, padding) = buffer.split_at_mut(end - start);
        self.source().slice(start..end).copy_to(self.level, tokens);
        padding.fill(f32::NEG_INFINITY);
        if let Some(scale) = self.scale {
            simd::scale(self.level, tokens, scale);
        }
        if let Some(words) = self.bitmask {
            simd::apply_bitmask(self.level, buffer, &words[start / 32..]);
        }
        for &(id, logit) in patches.iter().take_while(in_block) {
            buffer[id as usize - start] = logit;
        }
        buffer
    }

    /// Visits each block whose maximum is at least `floor`, for as long as `visit` returns true.
    #[inline(always)]
    pub(super) fn visit_from(
        &self,
        floor: f32,
        mut visit: impl FnMut(usize, &Block) -> bool,
    ) -> bool {
        let mut buffer = [0.0; BLOCK];
        let floor = floor.max(f32::MIN);
        let mut blocks = self.maxima().iter().enumerate().filter(|&(_, &max)| max >= floor);
        blocks.all(|(block, _)| visit(block, self.open(block, &mut buffer)))
    }

    /// Removes the tokens whose bits are not set. This comes before any edit.
    pub(super) fn mask(&mut self, bitmask: &'a [u32]) {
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
    pub(super) fn rewrite(&mut self, floor: f32, change: impl Fn(f32) -> f32 + Copy) {
        let BlockScratch { copy, spare_copy, reordered_maxima, .. } = &mut *self.scratch;
        let mut output = take(if self.is_rewritten { spare_copy } else { copy });
        let mut maxima = take(reordered_maxima);
        maxima.clear();
        maxima.resize(self.maxima().len(), f32::NEG_INFINITY);
        output.resize(maxima.len() * BLOCK, 0.0);
        self.visit_from(floor, |block, logits| {
            let output = &mut output[block * BLOCK..][..BLOCK];
            simd::map_survivors(self.level, logits, output, change);
            maxima[block] = simd::max(self.level, output);
            true
        });

        let scratch = &mut *self.scratch;
        scratch.reordered_maxima = replace(&mut scratch.maxima, maxima);
        let earlier_copy = replace(&mut scratch.copy, output);
        if self.is_rewritten {
            scratch.spare_copy = earlier_copy;
        }
        scratch.patches.clear();
        (self.is_rewritten, self.bitmask, self.scale) = (true, None, None);
    }

    /// Applies `change` to the tokens of `edits`, whose ids ascend.
    pub(super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)>,
        change: impl Fn(f32, E) -> f32,
    ) {
        swap(&mut self.scratch.patches, &mut self.scratch.earlier_patches);
        self.scratch.patches.clear();
        let mut merged = 0;
        for (id, edit) in edits {
            let mut patched = None;
            while let Some(&patch) =
                self.scratch.earlier_patches.get(merged).filter(|patch| patch.0 <= id)
            {
                merged += 1;
                if patch.0 == id {
                    patched = Some(patch.1);
                } else {
                    self.scratch.patches.push(patch);
                }
            }
            let before = patched.unwrap_or_else(|| self.unedited(id));
            self.patch(id, before, change(before, edit));
        }
        self.scratch.patches.extend_from_slice(&self.scratch.earlier_patches[merged..]);
        self.rescan_stale_blocks();
    }

    fn patch(&mut self, id: u32, before: f32, after: f32) {
        let BlockScratch { maxima, patches, stale_blocks, .. } = &mut *self.scratch;
        let block = id as usize / BLOCK;
        patches.push((id, after));
        if after >= maxima[block] {
            maxima[block] = after;
        } else if before == maxima[block] && stale_blocks.last() != Some(&block) {
            stale_blocks.push(block);
        }
    }

    fn rescan_stale_blocks(&mut self) {
        let mut buffer = [0.0; BLOCK];
        while let Some(block) = self.scratch.stale_blocks.pop() {
            self.scratch.maxima[block] = simd::max(self.level, self.open(block, &mut buffer));
        }
    }

    /// A plan has one temperature at most, so one pending scale is enough.
    pub(super) fn scale(&mut self, scale: Scale) {
        debug_assert!(self.scale.is_none());
        self.scale = Some(scale);
        simd::scale(self.level, &mut self.scratch.maxima, scale);
        for (_, logit) in &mut self.scratch.patches {
            *logit = scale.apply(*logit);
        }
    }

    /// Sets `list` to the survivors whose logit is at least `floor`.
    pub(super) fn collect(&self, floor: f32, list: &mut Candidates) {
        self.collect_at_most(floor, usize::MAX, list);
    }

    /// As [`Self::collect`], but gives up, and returns false, once the list is past `limit`.
    pub(super) fn collect_at_most(&self, floor: f32, limit: usize, list: &mut Candidates) -> bool {
        let floor = floor.max(f32::MIN);
        list.clear();
        self.visit_from(floor, |block, logits| {
            simd::for_each_reaching(self.level, logits, floor, |index| {
                list.push((block * BLOCK + index) as u32, logits[index]);
            });
            list.len() <= limit
        })
    }

    /// Sets `list` to the first `k` ranks or more.
    pub(super) fn collect_ranks(&mut self, k: usize, list: &mut Candidates) {
        let max = self.max();
        if k > self.maxima().len() {
            for depth in [7.0, 11.0, 15.0, 20.0, 26.0, f32::INFINITY] {
                self.collect(max - depth, list);
                if list.len() >= k {
                    break;
                }
            }
            return;
        }
        // If k blocks reach a logit, so do k tokens.
        let floor = match k {
            1 => max,
            _ => {
                let BlockScratch { maxima, reordered_maxima, .. } = &mut *self.scratch;
                reordered_maxima.clone_from(maxima);
                *reordered_maxima.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
            }
        };
        // When all candidates tie, as in a flat row, the lowest ids are the first ranks.
        self.collect_at_most(floor, if floor == max { k - 1 } else { usize::MAX }, list);
    }
}
