//! The primitives that stages are made of, on a row in either of its two forms.

use fearless_simd::Level;

use super::blocks::{BlockScratch, Blocks};
use super::candidates::{Candidates, Rank};
use super::formulas::Scale;
use super::source::Source;
use super::{nucleus, race, simd};
use crate::batch::RowFault;
use crate::random::DrawKey;

/// Buffers that are kept from row to row.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    blocks: BlockScratch,
    list: Candidates,
    words: Vec<u32>,
    weights: Vec<f32>,
}

/// After [`Row::finish_masks`], a row always has a survivor, and all its survivors are finite.
pub(super) struct Row<'a> {
    level: Level,
    /// The row until it is first truncated. From then on, `list` is the row.
    blocks: Option<Blocks<'a>>,
    list: &'a mut Candidates,
    words: &'a mut Vec<u32>,
    weights: &'a mut Vec<f32>,
}

impl<'a> Row<'a> {
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut Scratch,
    ) -> Result<Self, RowFault> {
        Ok(Self {
            level,
            blocks: Some(Blocks::scan(level, source, &mut scratch.blocks)?),
            list: &mut scratch.list,
            words: &mut scratch.words,
            weights: &mut scratch.weights,
        })
    }

    fn max(&self) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.max(),
            None => simd::max(self.level, self.list.logits()),
        }
    }

    /// Keeps only `ids`, which ascend. This comes straight after the scan.
    pub(super) fn allow_only(&mut self, ids: &[u32]) {
        let Some(blocks) = self.blocks.take() else {
            unreachable!("the allowed list is applied before any truncation");
        };
        self.list.clear();
        for &id in ids {
            let logit = blocks.unedited(id);
            if logit > f32::NEG_INFINITY {
                self.list.push(id, logit);
            }
        }
    }

    /// Applies `change` to the tokens of `edits`, whose ids ascend.
    pub(super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)>,
        change: impl Fn(f32, E) -> f32,
    ) {
        match &mut self.blocks {
            Some(blocks) => blocks.edit(edits, change),
            None => self.list.edit(edits, change),
        }
    }

    /// Fails if nothing is left, and gives the whole row to its +∞ tokens if it has any.
    pub(super) fn finish_masks(&mut self) -> Result<(), RowFault> {
        match self.max() {
            f32::NEG_INFINITY => return Err(RowFault::NoToken),
            f32::INFINITY => {
                self.keep_from(f32::INFINITY, 1);
                self.list.logits_mut().fill(0.0);
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn divide(&mut self, temperature: f32) {
        let scale = Scale::new(temperature, self.max());
        match &mut self.blocks {
            Some(blocks) => blocks.scale(scale),
            None => simd::scale(self.level, self.list.logits_mut(), scale),
        }
    }

    /// Keeps the first `k` ranks; `k` is at least 1.
    pub(super) fn keep_ranks(&mut self, k: usize) {
        if let Some(mut blocks) = self.blocks.take() {
            blocks.collect_ranks(k, self.list);
        }
        let last = self.list.kth_rank(k);
        self.list.keep_through(last);
    }

    /// Keeps the shortest prefix of ranks that has `mass` of the probability.
    pub(super) fn keep_mass(&mut self, mass: f32, min_keep: usize) {
        let last = match &self.blocks {
            Some(blocks) => nucleus::last_rank(self.level, blocks, mass, self.list, self.weights),
            None => {
                let total = self.list.weigh(self.level, self.max());
                self.list.prefix_reaching(nucleus::target(mass, total)).0
            }
        };
        self.keep_through(last, min_keep);
    }

    /// Keeps the logits that are at least the maximum plus `offset`, which is not positive.
    pub(super) fn keep_near_max(&mut self, offset: f64, min_keep: usize) {
        let exact = f64::from(self.max()) + offset;
        let rounded = exact as f32;
        let floor = if f64::from(rounded) < exact { rounded.next_up() } else { rounded };
        self.keep_from(floor, min_keep);
    }

    fn keep_from(&mut self, floor: f32, min_keep: usize) {
        if let Some(blocks) = &self.blocks {
            blocks.collect(floor, self.list);
        }
        self.keep_through(Rank::last_with(floor), min_keep);
    }

    /// Keeps the ranks up to `last`, all of which are in the list, or else the first `min_keep`.
    fn keep_through(&mut self, last: Rank, min_keep: usize) {
        if min_keep > 1 && self.list.count_through(last) < min_keep {
            return self.keep_ranks(min_keep);
        }
        self.blocks = None;
        self.list.keep_through(last);
    }

    pub(super) fn draw(self, key: DrawKey) -> u32 {
        match &self.blocks {
            Some(blocks) => race::among_blocks(self.level, blocks, key, self.words, self.weights),
            None => race::among_candidates(self.level, self.list, key),
        }
    }

    pub(super) fn write_survivors(self, output: &mut [f32]) {
        if let Some(blocks) = &self.blocks {
            blocks.collect(f32::MIN, self.list);
        }
        for (&id, &logit) in self.list.ids().iter().zip(self.list.logits()) {
            output[id as usize] = logit;
        }
    }
}
