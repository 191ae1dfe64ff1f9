//! A row that is too long to list. It consists of the caller's logits, the changes to them, and the
//! maximum of each block.
//!
//! The maxima let a search or a sum skip the blocks that cannot matter, so most blocks are read
//! only once, by the first scan. Usually nothing is copied either. Edited tokens are kept in a side
//! list of *patches*, and the bitmask and the temperature are applied only when a block is opened.
//! Any other change to the whole row *rewrites* it into a copy.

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

/// The buffers that [`Blocks`] borrows. They are kept from row to row, so that their memory is
/// reused.
#[derive(Debug, Default)]
pub(super) struct BlockScratch {
    /// The exact maximum of each block's current logits.
    maxima: Vec<f32>,
    /// The maxima of the caller's own logits, saved for a restart. It is empty until the row's
    /// first change.
    scanned_maxima: Vec<f32>,
    patches: Patches,
    edit: EditScratch,
    /// The blocks whose maxima must be found again. It is empty between changes.
    stale_blocks: Vec<usize>,
    /// The buffer in which a rewrite builds the new maxima, while it still reads the old ones.
    spare_maxima: Vec<f32>,
    /// The row's logits once it has been rewritten, padded to whole blocks. A block whose maximum
    /// is −∞ may hold leftovers, and must not be read.
    copy: Vec<f32>,
    /// The buffer that a further rewrite writes to, while it reads `copy`.
    spare_copy: Vec<f32>,
}

/// The buffers of one call of [`Blocks::edit`].
#[derive(Debug, Default)]
struct EditScratch {
    /// The edited tokens, with their logits before the edit.
    before: Candidates,
    /// Each edited token's amount at first, and then its logit after the edit.
    after: Vec<f32>,
}

/// A row in the form of blocks. A token's current logit is its patch if it has one. Otherwise it is
/// the source's logit, after `scale` and `bitmask`.
pub(super) struct Blocks<'a> {
    level: Level,
    /// The caller's logits, which are never written to.
    original: Source<'a>,
    /// Whether the scratch's `copy` has taken the place of `original` as the source.
    is_rewritten: bool,
    /// A bitmask that the maxima already reflect, but the source does not.
    bitmask: Option<&'a [u32]>,
    /// A temperature that the maxima and the patches already reflect, but the source does not.
    scale: Option<Scale>,
    scratch: &'a mut BlockScratch,
}

impl<'a> Blocks<'a> {
    /// Makes a row by finding the maximum of each block of `source`. It also returns the first
    /// token whose logit is NaN, if there is one. A row with a NaN has no true maxima, and is fit
    /// only for [`rewrite_every_token`](Self::rewrite_every_token).
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut BlockScratch,
    ) -> (Self, Option<u32>) {
        let first_nan = source.block_maxima(level, &mut scratch.maxima).err();
        if first_nan.is_some() {
            // A rewrite skips the blocks whose maximum is −∞, so every block is given a finite one.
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
        self.is_rewritten = false;
        self.bitmask = None;
        self.scale = None;
    }

    /// Saves the scan's maxima, unless they have been saved already. Every change must call this
    /// before it touches the maxima.
    fn save_for_restart(&mut self) {
        let BlockScratch { maxima, scanned_maxima, .. } = &mut *self.scratch;
        if scanned_maxima.is_empty() {
            scanned_maxima.extend_from_slice(maxima);
        }
    }

    /// Returns the logits to which the patches, the bitmask and the scale apply.
    fn source(&self) -> Source<'_> {
        if self.is_rewritten { Source::F32(&self.scratch.copy) } else { self.original }
    }

    pub(super) fn maxima(&self) -> &[f32] {
        &self.scratch.maxima
    }

    pub(super) fn max(&self) -> f32 {
        simd::max(self.level, self.maxima())
    }

    /// Returns a token's current logit, or −∞ if the token has been removed.
    pub(super) fn logit(&self, id: u32) -> f32 {
        self.scratch.patches.logit(id).unwrap_or_else(|| self.unedited(id))
    }

    /// Returns the current logit of a token that has no patch.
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

    /// Returns the current logits of a block, which must have a survivor. They are lent in place if
    /// that is possible, and are otherwise written to `buffer`.
    #[inline]
    pub(super) fn open<'b>(&'b self, block: usize, buffer: &'b mut Block) -> &'b Block {
        let is_unchanged = self.scale.is_none()
            && self.bitmask.is_none()
            && self.scratch.patches.in_block(block).is_empty();
        if is_unchanged && let Some(logits) = self.source().block(block).in_place() {
            return logits;
        }
        self.copy_block(block, buffer)
    }

    /// Writes a block's current logits to `buffer`, with −∞ past the end of the row.
    fn copy_block<'b>(&self, block: usize, buffer: &'b mut Block) -> &'b Block {
        let source = self.source().block(block);
        let patches = self.scratch.patches.in_block(block);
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

    /// Returns, in ascending order, the blocks that have a survivor and whose maximum is from
    /// `floor` to `ceiling`.
    #[inline]
    pub(super) fn within(&self, floor: f32, ceiling: f32) -> impl Iterator<Item = usize> {
        search::within(self.level, self.maxima(), floor.max(f32::MIN), ceiling)
    }

    /// Visits each block that has a survivor and whose maximum is at least `floor`, with its index
    /// and its current logits.
    #[inline(always)]
    pub(super) fn visit_from(&self, floor: f32, mut visit: impl FnMut(usize, &Block)) {
        let mut buffer = [0.0; BLOCK];
        let blocks = self.within(floor, f32::INFINITY);
        // `for_each` runs this iterator as two plain nested loops, which `for` would not.
        blocks.for_each(|block| visit(block, self.open(block, &mut buffer)));
    }
}
