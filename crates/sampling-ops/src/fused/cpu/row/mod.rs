//! The primitives that stages are made of, on a row in either of its two forms.
//! Here are those that read or change logits; [`truncate`] has those that remove tokens.

mod truncate;

use fearless_simd::Level;

use super::blocks::{BlockScratch, Blocks};
use super::candidates::Candidates;
use super::formulas::Scale;
use super::race::{self, RaceScratch};
use super::rank::Key;
use super::simd::{self, Block};
use super::source::Source;
use crate::batch::{BLOCK, RowFault, is_allowed};
use crate::random::DrawKey;

/// Buffers that are kept from row to row.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    blocks: BlockScratch,
    list: Candidates,
    race: RaceScratch,
    ids: Vec<u32>,
    floats: Vec<f32>,
}

/// After its masks, a row always has a survivor, and all its survivors are finite.
pub(super) struct Row<'a> {
    pub(super) level: Level,
    /// The row until it is truncated to few enough tokens. From then on, `list` is the row.
    blocks: Option<Blocks<'a>>,
    /// Where the blocks wait once the row is a list, in case it is restarted.
    set_aside: Option<Blocks<'a>>,
    pub(super) vocab_size: usize,
    list: &'a mut Candidates,
    race: &'a mut RaceScratch,
    ids: &'a mut Vec<u32>,
    floats: &'a mut Vec<f32>,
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
            set_aside: None,
            vocab_size: source.len(),
            list: &mut scratch.list,
            race: &mut scratch.race,
            ids: &mut scratch.ids,
            floats: &mut scratch.floats,
        })
    }

    /// Goes back to the model's own logits, without reading them again.
    pub(super) fn restart(&mut self) {
        self.blocks = self.blocks.take().or(self.set_aside.take());
        self.blocks.iter_mut().for_each(Blocks::restart);
    }

    /// The row, unless it is a list.
    pub(super) fn blocks(&self) -> Option<&Blocks<'a>> {
        self.blocks.as_ref()
    }

    /// From now on, the list is the row.
    fn become_list(&mut self) {
        self.set_aside = self.blocks.take().or(self.set_aside.take());
    }

    pub(super) fn max(&self) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.max(),
            None => simd::max(self.level, self.list.logits()),
        }
    }

    /// −∞ for a removed token.
    pub(super) fn logit(&self, id: u32) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.logit(id),
            None => self.list.index_of(id).map_or(f32::NEG_INFINITY, |at| self.list.logits()[at]),
        }
    }

    /// The first `k` ranks, or all survivors, by ascending id; `k` is at least 1.
    pub(super) fn leaders(&mut self, k: usize) -> impl Iterator<Item = (u32, f32)> {
        if let Some(blocks) = &self.blocks {
            blocks.collect_ranks(k, self.list);
        }
        let last = self.list.kth_rank(self.level, Key::Logit, k);
        let listed = self.list.ids().iter().copied().zip(self.list.logits().iter().copied());
        listed.filter(move |&(id, logit)| Key::Logit.rank(id, logit) >= last)
    }

    /// The first rank.
    pub(super) fn leader(&mut self) -> u32 {
        let Some((id, _)) = self.leaders(1).next() else {
            unreachable!("a row has a survivor after its masks");
        };
        id
    }

    /// Visits every survivor from `floor` up, among other logits, in blocks that are not empty.
    #[inline(always)]
    pub(super) fn for_each_block(&self, floor: f32, mut visit: impl FnMut(&Block)) {
        if let Some(blocks) = &self.blocks {
            return blocks.visit_from(floor, |_, logits| visit(logits));
        }
        let (whole, rest) = self.list.logits().as_chunks::<BLOCK>();
        whole.iter().for_each(&mut visit);
        if !rest.is_empty() {
            let mut last = [f32::NEG_INFINITY; BLOCK];
            last[..rest.len()].copy_from_slice(rest);
            visit(&last);
        }
    }

    /// Turns the row into a list, however long.
    pub(super) fn list_all(&mut self) -> &Candidates {
        if let Some(blocks) = &self.blocks {
            blocks.collect(f32::MIN, self.list);
        }
        self.become_list();
        self.list
    }

    pub(super) fn force(&mut self, token: Option<u32>) {
        self.become_list();
        self.list.clear();
        token.into_iter().for_each(|id| self.list.push(id, 0.0));
    }

    /// Keeps only the tokens that pass both masks; `ids` ascend. This comes before any edit.
    pub(super) fn allow_only(&mut self, ids: Option<&[u32]>, bitmask: Option<&'a [u32]>) {
        let Some(blocks) = &mut self.blocks else {
            unreachable!("the masks are applied before any truncation");
        };
        let Some(ids) = ids else {
            return bitmask.into_iter().for_each(|words| blocks.mask(words));
        };
        self.list.clear();
        for &id in ids.iter().filter(|&&id| is_allowed(bitmask, id)) {
            let logit = blocks.unedited(id);
            if logit > f32::NEG_INFINITY {
                self.list.push(id, logit);
            }
        }
        self.become_list();
    }

    /// Applies `change` to the tokens of `edits`, whose ids ascend.
    pub(super) fn edit<E>(
        &mut self,
        edits: impl Iterator<Item = (u32, E)> + Clone,
        change: impl Fn(f32, E) -> f32,
    ) {
        match &mut self.blocks {
            Some(blocks) => blocks.edit(edits, change),
            None => self.list.edit(self.level, edits, change),
        }
    }

    /// Gives the whole row to its +∞ tokens, if it has any. Returns the maximum after that.
    pub(super) fn resolve_infinities(&mut self) -> f32 {
        match (self.max(), &mut self.blocks) {
            (f32::INFINITY, Some(blocks)) => blocks.rewrite(f32::INFINITY, |logit| {
                if logit == f32::INFINITY { 0.0 } else { f32::NEG_INFINITY }
            }),
            (f32::INFINITY, None) => {
                self.keep_from(f32::INFINITY, 1);
                self.map(|_| 0.0);
            }
            (max, _) => return max,
        }
        0.0
    }

    pub(super) fn divide(&mut self, temperature: f32) {
        let scale = Scale::new(temperature, self.max());
        match &mut self.blocks {
            Some(blocks) => blocks.scale(scale),
            None => simd::scale(self.level, self.list.logits_mut(), scale),
        }
    }

    /// Gives each survivor a new finite logit.
    pub(super) fn map(&mut self, change: impl Fn(f32) -> f32 + Copy) {
        match &mut self.blocks {
            Some(blocks) => blocks.rewrite(f32::MIN, change),
            None => {
                self.list.logits().clone_into(self.floats);
                simd::map_survivors(self.level, self.floats, self.list.logits_mut(), change);
            }
        }
    }

    /// Gives each survivor a new logit from its probability. Returns the total weight before that.
    pub(super) fn reshape(&mut self, logit: impl Fn(f32) -> f32 + Copy) -> f64 {
        self.list_all();
        let mass = self.list.weigh(self.level, self.max());
        self.list.weights().clone_into(self.floats);
        let logit = move |weight: f32| logit(weight / mass as f32);
        simd::map_survivors(self.level, self.floats, self.list.logits_mut(), logit);
        mass
    }

    /// Valid after [`Self::reshape`] and the draw.
    pub(super) fn weight_before_reshaping(&self, id: u32) -> f32 {
        self.list.index_of(id).map_or(0.0, |at| self.floats[at])
    }

    pub(super) fn draw(&mut self, key: DrawKey) -> u32 {
        match &self.blocks {
            Some(blocks) => race::among_blocks(self.level, blocks, key, self.race),
            None => race::among_candidates(self.level, self.list, key),
        }
    }
}
