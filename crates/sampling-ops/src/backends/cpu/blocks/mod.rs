//! A row that is too long to list: the caller's logits, the changes to them, and each block's maximum.
//!
//! As a rule nothing is copied. Edited tokens are kept in a side list, and the bitmask and the
//! temperature are applied when a block is opened. Only other changes to the whole row rewrite it.

mod change;
mod collect;
mod patches;
pub(super) mod rough;

use std::mem::swap;

use fearless_simd::Level;

use super::candidates::Candidates;
use crate::BLOCK;
use crate::program::is_allowed;
use crate::simd::{self, Block, Scale, Source, search};
use patches::Patches;

#[derive(Debug, Default)]
pub(super) struct BlockScratch {
    /// The exact maximum of each block's current logits.
    maxima: Vec<f32>,
    /// The maxima of the caller's own logits, once they have changed. Until then it is empty.
    scanned_maxima: Vec<f32>,
    patches: Patches,
    /// The tokens of an edit with their logits before it, and their logits after it.
    edited: (Candidates, Vec<f32>),
    stale_blocks: Vec<usize>,
    spare_maxima: Vec<f32>,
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
    /// Takes each block's maximum. Also returns the first token whose logit is NaN, if there is one. Such a row has
    /// no true maxima, and is fit only for [`rewrite_every_token`](Self::rewrite_every_token).
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut BlockScratch,
    ) -> (Self, Option<u32>) {
        let first_nan = source.block_maxima(level, &mut scratch.maxima).err();
        if first_nan.is_some() {
            // Any finite maximum has the block read when the row is rewritten.
            scratch.maxima.clear();
            scratch.maxima.resize(source.len().div_ceil(BLOCK), 0.0);
        }
        scratch.scanned_maxima.clear();
        scratch.patches.clear();
        let blocks = Self {
            level,
            original: source,
            is_rewritten: false,
            bitmask: None,
            scale: None,
            scratch,
        };
        (blocks, first_nan)
    }

    /// Forgets every change since the scan.
    pub(super) fn restart(&mut self) {
        let BlockScratch { maxima, scanned_maxima, patches, .. } = &mut *self.scratch;
        if !scanned_maxima.is_empty() {
            swap(maxima, scanned_maxima);
            scanned_maxima.clear();
        }
        patches.clear();
        (self.is_rewritten, self.bitmask, self.scale) = (false, None, None);
    }

    /// Every change starts with this.
    fn save_for_restart(&mut self) {
        let BlockScratch { maxima, scanned_maxima, .. } = &mut *self.scratch;
        if scanned_maxima.is_empty() {
            scanned_maxima.extend_from_slice(maxima);
        }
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
        self.scratch.patches.logit(id).unwrap_or_else(|| self.unedited(id))
    }

    /// The logit of a token that has no patch.
    #[inline]
    pub(super) fn unedited(&self, id: u32) -> f32 {
        if self.is_masked(id) {
            return f32::NEG_INFINITY;
        }
        let logit = self.source().get(id);
        self.scale.map_or(logit, |scale| scale.apply(logit))
    }

    /// Whether the token is removed, whatever the source holds for it.
    #[inline]
    fn is_masked(&self, id: u32) -> bool {
        self.maxima()[id as usize / BLOCK] == f32::NEG_INFINITY || !is_allowed(self.bitmask, id)
    }

    /// The current logits of a block that has a survivor: in place if possible, else in `buffer`.
    #[inline]
    pub(super) fn open<'b>(&'b self, block: usize, buffer: &'b mut Block) -> &'b Block {
        let is_unchanged = self.scale.is_none()
            && self.bitmask.is_none()
            && self.scratch.patches.in_block(block).is_empty();
        let in_place = self.source().block(block).in_place().filter(|_| is_unchanged);
        in_place.unwrap_or_else(|| self.copy_block(block, buffer))
    }

    fn copy_block<'b>(&self, block: usize, buffer: &'b mut Block) -> &'b Block {
        let (source, patches) = (self.source().block(block), self.scratch.patches.in_block(block));
        let (tokens, padding) = buffer.split_at_mut(source.len());
        source.copy_to(self.level, tokens);
        padding.fill(f32::NEG_INFINITY);
        if let Some(scale) = self.scale {
            simd::scale(self.level, tokens, scale);
        }
        if let Some(words) = self.bitmask {
            simd::apply_bitmask(self.level, buffer, &words[block * BLOCK / 32..]);
        }
        for &(id, logit) in patches {
            buffer[id as usize % BLOCK] = logit;
        }
        buffer
    }

    /// The blocks that have a survivor, and whose maximum is from `floor` to `ceiling`.
    #[inline]
    pub(super) fn within(&self, floor: f32, ceiling: f32) -> impl Iterator<Item = usize> {
        search::within(self.level, self.maxima(), floor.max(f32::MIN), ceiling)
    }

    /// Visits each block whose maximum is at least `floor`.
    #[inline(always)]
    pub(super) fn visit_from(&self, floor: f32, mut visit: impl FnMut(usize, &Block)) {
        let mut buffer = [0.0; BLOCK];
        let blocks = self.within(floor, f32::INFINITY);
        blocks.for_each(|block| visit(block, self.open(block, &mut buffer)));
    }
}
