//! A row before any truncation: the caller's logits, the changes to them, and each block's maximum.
//!
//! Nothing is copied. Edited tokens are kept in a side list, and the temperature is applied when a
//! block is opened.

use fearless_simd::Level;

use super::candidates::Candidates;
use super::formulas::Scale;
use super::simd;
use super::source::Source;
use crate::batch::{BLOCK, RowFault};

#[derive(Debug, Default)]
pub(super) struct BlockScratch {
    /// The exact maximum of each block's current logits.
    maxima: Vec<f32>,
    /// The current logits of edited tokens, by ascending id.
    patches: Vec<(u32, f32)>,
    earlier_patches: Vec<(u32, f32)>,
    stale_blocks: Vec<usize>,
    reordered_maxima: Vec<f32>,
}

pub(super) struct Blocks<'a> {
    level: Level,
    source: Source<'a>,
    scale: Option<Scale>,
    scratch: &'a mut BlockScratch,
}

impl<'a> Blocks<'a> {
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut BlockScratch,
    ) -> Result<Self, RowFault> {
        source.block_maxima(level, &mut scratch.maxima).map_err(RowFault::NaN)?;
        scratch.patches.clear();
        Ok(Self { level, source, scale: None, scratch })
    }

    pub(super) fn maxima(&self) -> &[f32] {
        &self.scratch.maxima
    }

    pub(super) fn max(&self) -> f32 {
        simd::max(self.level, self.maxima())
    }

    /// The logit of a token that has no patch.
    pub(super) fn unedited(&self, id: u32) -> f32 {
        let logit = self.source.get(id);
        self.scale.map_or(logit, |scale| scale.apply(logit))
    }

    /// Writes a block's current logits, with −∞ past the end of the row.
    pub(super) fn open(&self, block: usize, logits: &mut [f32; BLOCK]) {
        let start = block * BLOCK;
        let end = self.source.len().min(start + BLOCK);
        let (tokens, padding) = logits.split_at_mut(end - start);
        self.source.slice(start..end).copy_to(self.level, tokens);
        padding.fill(f32::NEG_INFINITY);
        if let Some(scale) = self.scale {
            simd::scale(self.level, tokens, scale);
        }
        let patches = &self.scratch.patches;
        let first = patches.partition_point(|&(id, _)| (id as usize) < start);
        for &(id, logit) in patches[first..].iter().take_while(|&&(id, _)| (id as usize) < end) {
            tokens[id as usize - start] = logit;
        }
    }

    /// Applies `change` to the tokens of `edits`, whose ids ascend.
    pub(super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)>,
        change: impl Fn(f32, E) -> f32,
    ) {
        std::mem::swap(&mut self.scratch.patches, &mut self.scratch.earlier_patches);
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
        let mut logits = [0.0; BLOCK];
        while let Some(block) = self.scratch.stale_blocks.pop() {
            self.open(block, &mut logits);
            self.scratch.maxima[block] = simd::max(self.level, &logits);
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
        self.collect_until(floor, list, |_| false);
    }

    /// Sets `list` to a prefix of the survivors at or above `floor`, ending once it is `enough`.
    fn collect_until(
        &self,
        floor: f32,
        list: &mut Candidates,
        enough: impl Fn(&Candidates) -> bool,
    ) {
        let floor = floor.max(f32::MIN);
        let mut logits = [0.0; BLOCK];
        list.clear();
        for (block, _) in self.maxima().iter().enumerate().filter(|&(_, &max)| max >= floor) {
            self.open(block, &mut logits);
            simd::for_each_reaching(self.level, &logits, floor, |index| {
                list.push((block * BLOCK + index) as u32, logits[index]);
            });
            if enough(list) {
                break;
            }
        }
    }

    /// Sets `list` to some survivors that include the first `k` ranks.
    pub(super) fn collect_ranks(&mut self, k: usize, list: &mut Candidates) {
        // If k blocks reach a logit, so do k tokens.
        let max = self.max();
        let floor = match k {
            1 => max,
            _ if k > self.maxima().len() => f32::MIN,
            _ => {
                let BlockScratch { maxima, reordered_maxima, .. } = &mut *self.scratch;
                reordered_maxima.clone_from(maxima);
                *reordered_maxima.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
            }
        };
        // When all candidates tie, as in a flat row, the lowest ids are the first ranks.
        self.collect_until(floor, list, |list| floor == max && list.len() >= k);
    }
}
