//! The edited tokens of a row, with an index by block.

use super::super::formulas::Scale;
use crate::batch::BLOCK;

/// A token and its current logit.
pub(super) type Patch = (u32, f32);

#[derive(Debug, Default)]
pub(super) struct Patches {
    /// By ascending id.
    list: Vec<Patch>,
    /// For each block, where its patches end and how many it has. Empty if the list is.
    spans: Vec<(u32, u32)>,
}

impl Patches {
    pub(super) fn clear(&mut self) {
        self.list.clear();
        self.spans.clear();
    }

    /// Sets the patches to those that `write` appends, by ascending id.
    #[inline(always)]
    pub(super) fn fill(&mut self, blocks: usize, write: impl FnOnce(&mut Vec<Patch>)) {
        self.clear();
        write(&mut self.list);
        self.spans.resize(blocks, (0, 0));
        for (&(id, _), end) in self.list.iter().zip(1..) {
            let span = &mut self.spans[id as usize / BLOCK];
            *span = (end, span.1 + 1);
        }
    }

    pub(super) fn all(&self) -> &[Patch] {
        &self.list
    }

    #[inline]
    pub(super) fn in_block(&self, block: usize) -> &[Patch] {
        let (end, count) = self.spans.get(block).copied().unwrap_or_default();
        &self.list[(end - count) as usize..end as usize]
    }

    pub(super) fn logit(&self, id: u32) -> Option<f32> {
        let patches = self.in_block(id as usize / BLOCK);
        patches.binary_search_by_key(&id, |&(id, _)| id).ok().map(|at| patches[at].1)
    }

    pub(super) fn scale(&mut self, scale: Scale) {
        self.list.iter_mut().for_each(|(_, logit)| *logit = scale.apply(*logit));
    }
}
