//! The edited tokens of a row, with an index by block.

use std::hint::select_unpredictable;
use std::mem::swap;

use crate::BLOCK;
use crate::simd::Scale;

/// A token's id and its current logit.
pub(super) type Patch = (u32, f32);

/// The tokens whose logits differ from the source's because of an edit. Keeping them here saves
/// copying the row to change a few tokens.
#[derive(Debug, Default)]
pub(super) struct Patches {
    /// The patches by ascending id, with at most one for each token.
    list: Vec<Patch>,
    /// For each block, the start and the end of its patches in `list`. It is empty until the first
    /// merge.
    spans: Vec<(u32, u32)>,
    /// The list as it was before the last merge. It is kept only so that its memory is reused.
    earlier: Vec<Patch>,
}

impl Patches {
    pub(super) fn clear(&mut self) {
        self.list.clear();
        self.spans.clear();
    }

    /// Adds the patches of `newer`, whose ids must ascend. A newer patch replaces an earlier one
    /// for the same token. `blocks` is the number of blocks in the row.
    pub(super) fn merge(&mut self, blocks: usize, newer: impl Iterator<Item = Patch>) {
        let Self { list, earlier, .. } = self;
        let mut newer = newer.peekable();
        swap(list, earlier);
        list.clear();
        for &(id, logit) in &*earlier {
            while let Some(patch) = newer.next_if(|&(newer_id, _)| newer_id < id) {
                list.push(patch);
            }
            let replacement = newer.next_if(|&(newer_id, _)| newer_id == id);
            list.push(replacement.unwrap_or((id, logit)));
        }
        list.extend(newer);
        self.index(blocks);
    }

    /// Rebuilds `spans` from `list`.
    fn index(&mut self, blocks: usize) {
        self.spans.clear();
        self.spans.resize(blocks, (0, 0));
        let spans = self.spans.as_mut_slice();
        let mut current_block = 0;
        let mut start = 0;
        // Every patch writes its block's span, and the block's last patch leaves the right one.
        // That avoids a branch at each change of block, which could not be predicted.
        for (&(id, _), at) in self.list.iter().zip(0..) {
            let block = id as usize / BLOCK;
            start = select_unpredictable(block == current_block, start, at);
            current_block = block;
            spans[block] = (start, at + 1);
        }
    }

    /// Returns every patch, by ascending id.
    pub(super) fn all(&self) -> &[Patch] {
        &self.list
    }

    /// Returns the patches of one block, by ascending id.
    #[inline]
    pub(super) fn in_block(&self, block: usize) -> &[Patch] {
        let (start, end) = self.spans.get(block).copied().unwrap_or_default();
        &self.list[start as usize..end as usize]
    }

    /// Returns the current logit of token `id`, or `None` if the token has no patch.
    pub(super) fn logit(&self, id: u32) -> Option<f32> {
        let patches = self.in_block(id as usize / BLOCK);
        let at = patches.binary_search_by_key(&id, |&(id, _)| id).ok()?;
        let (_, logit) = patches[at];
        Some(logit)
    }

    /// Applies a temperature to the patches at once. Unlike the source's logits, they are not
    /// scaled when they are read.
    pub(super) fn scale(&mut self, scale: Scale) {
        for (_, logit) in &mut self.list {
            *logit = scale.apply(*logit);
        }
    }
}
