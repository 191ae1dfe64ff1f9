//! The primitives, on a row in either of its two forms.
//! Here are those that read or change logits; [`truncate`] has those that remove tokens,
//! [`statistics`] those that sum over them, and [`effects`] those of the settings that are no stage.

mod effects;
mod statistics;
mod truncate;

use fearless_simd::Level;
use sampling_params::range::GREEDY_BELOW;

use super::blocks::{BlockScratch, Blocks};
use super::candidates::Candidates;
use super::race::{self, RaceScratch};
use super::rank::{Key, Rank};
use crate::BLOCK;
use crate::noise::DrawKey;
use crate::program::op::Edits;
use crate::program::{RowFault, is_allowed};
use crate::simd::{self, Block, Scale, Source, search};

/// Buffers that are kept from row to row.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    blocks: BlockScratch,
    list: Candidates,
    race: RaceScratch,
    bans: Vec<(u32, f32)>,
    floats: Vec<f32>,
}

/// After its masks, a row always has a survivor, and all its survivors are finite.
pub(super) struct Row<'a> {
    level: Level,
    /// The row until it is truncated to few enough tokens. From then on, `list` is the row.
    blocks: Option<Blocks<'a>>,
    /// Where the blocks wait once the row is a list, in case it is restarted.
    set_aside: Option<Blocks<'a>>,
    pub(super) vocab_size: usize,
    list: &'a mut Candidates,
    race: &'a mut RaceScratch,
    bans: &'a mut Vec<(u32, f32)>,
    floats: &'a mut Vec<f32>,
    /// The mass before [`reshape`](Self::reshape).
    former_mass: f64,
}

impl<'a> Row<'a> {
    /// Reads the row once. Also returns the first token whose logit is NaN, if there is one.
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut Scratch,
    ) -> (Self, Option<u32>) {
        let Scratch { blocks, list, race, bans, floats } = scratch;
        let (blocks, first_nan) = Blocks::scan(level, source, blocks);
        let row = Self {
            level,
            blocks: Some(blocks),
            set_aside: None,
            vocab_size: source.len(),
            list,
            race,
            bans,
            floats,
            former_mass: 0.0,
        };
        (row, first_nan)
    }

    /// Goes back to the model's own logits, without reading them again.
    pub(super) fn restart(&mut self) {
        self.blocks = self.blocks.take().or(self.set_aside.take());
        self.blocks.iter_mut().for_each(Blocks::restart);
    }

    /// From now on, the list is the row.
    fn become_list(&mut self) {
        self.set_aside = self.blocks.take().or(self.set_aside.take());
    }

    pub(super) fn max(&self) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.max(),
            None => simd::max(self.level, &self.list.logits),
        }
    }

    /// −∞ for a removed token.
    pub(super) fn logit(&self, id: u32) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.logit(id),
            None => self.list.index_of(id).map_or(f32::NEG_INFINITY, |at| self.list.logits[at]),
        }
    }

    /// The first `k` ranks, or all survivors, by ascending id.
    pub(super) fn leaders(&mut self, k: usize) -> Vec<(u32, f32)> {
        if k == 0 {
            return Vec::new();
        }
        self.blocks.iter().for_each(|blocks| blocks.collect_ranks(k, self.list));
        let last = self.list.kth_rank(self.level, Key::Logit, k);
        let listed = self.list.ids.iter().copied().zip(self.list.logits.iter().copied());
        let mut leaders = Vec::with_capacity(k.min(self.list.len()));
        leaders.extend(listed.filter(|&(id, logit)| Key::Logit.rank(id, logit) >= last));
        leaders
    }

    /// The first rank. The row has a survivor.
    pub(super) fn leader(&self) -> u32 {
        let max = self.max();
        let first = |logits: &[f32]| search::nth(self.level, logits, max, 0);
        let Some(blocks) = &self.blocks else { return self.list.ids[first(&self.list.logits)] };
        let block = first(blocks.maxima());
        (block * BLOCK + first(blocks.open(block, &mut [0.0; BLOCK]))) as u32
    }

    /// Visits every survivor from `floor` up, among other logits, in blocks that are not empty.
    #[inline(always)]
    fn for_each_block(&self, floor: f32, mut visit: impl FnMut(&Block)) {
        if let Some(blocks) = &self.blocks {
            return blocks.visit_from(floor, |_, logits| visit(logits));
        }
        let (whole, rest) = self.list.logits.as_chunks::<BLOCK>();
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

    pub(super) fn edit(&mut self, edits: Edits<'_>) {
        match &mut self.blocks {
            Some(blocks) => blocks.edit(edits),
            None => self.list.edit(self.level, edits),
        }
    }

    /// Lets a stage of the caller's change the survivors' logits, to anything but NaN.
    pub(super) fn hand_to(
        &mut self,
        stage: &impl Fn(&[u32], &mut [f32]) -> Result<(), RowFault>,
    ) -> Result<(), RowFault> {
        self.list_all();
        stage(&self.list.ids, &mut self.list.logits)?;
        if let Some(at) = self.list.logits.iter().position(|logit| logit.is_nan()) {
            return Err(RowFault::NaN(self.list.ids[at]));
        }
        self.list.keep_through(self.level, Key::Logit, Rank::last_with(f32::MIN));
        Ok(())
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
            None => simd::scale(self.level, &mut self.list.logits, scale),
        }
    }

    pub(super) fn divide_by_entropy(&mut self, min: f64, max: f64, exponent: f64) {
        let survivors = self.survivors();
        if survivors == 1 {
            return;
        }
        let flatness = (self.entropy() / (survivors as f64).ln()).clamp(0.0, 1.0);
        match (min + (max - min) * flatness.powf(exponent)) as f32 {
            ..GREEDY_BELOW => self.keep_ranks(1),
            temperature => self.divide(temperature),
        }
    }

    /// Gives each survivor a new finite logit.
    pub(super) fn map(&mut self, change: impl Fn(f32) -> f32 + Copy) {
        match &mut self.blocks {
            Some(blocks) => blocks.rewrite(f32::MIN, change),
            None => {
                self.list.logits.clone_into(self.floats);
                simd::map_survivors(self.level, self.floats, &mut self.list.logits, change);
            }
        }
    }

    /// Gives each survivor a new logit from its probability.
    pub(super) fn reshape(&mut self, logit: impl Fn(f32) -> f32 + Copy) {
        self.list_all();
        let mass = self.list.weigh(self.level, self.max());
        self.floats.resize(self.list.len(), 0.0);
        let logit = move |weight: f32| logit(weight / mass as f32);
        simd::map_survivors(self.level, &self.list.weights, self.floats, logit);
        std::mem::swap(self.floats, &mut self.list.logits);
        self.former_mass = mass;
    }

    /// Brings back the logits from before [`reshape`](Self::reshape), and returns their mass.
    pub(super) fn undo_reshape(&mut self) -> f64 {
        std::mem::swap(self.floats, &mut self.list.logits);
        self.former_mass
    }

    pub(super) fn draw(&mut self, key: DrawKey) -> u32 {
        match &self.blocks {
            Some(blocks) => race::among_blocks(self.level, blocks, key, self.race),
            None => race::among_candidates(self.level, self.list, key),
        }
    }
}
