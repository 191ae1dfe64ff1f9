//! The CPU kernel's primitives, on a row in either of its two forms.
//!
//! A row starts as [`Blocks`], which reads the caller's logits in place. Once few tokens survive,
//! or a primitive needs them all side by side, it becomes a list of [`Candidates`].
//!
//! This file has the primitives that read or change logits. [`truncate`] has those that remove
//! tokens, [`statistics`] has those that sum over them, [`effects`] has those of the settings that
//! are no stage, and [`tables`] has those that read a filter's table.

mod effects;
mod statistics;
mod tables;
mod truncate;

use std::mem::MaybeUninit;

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

/// The buffers that a [`Row`] borrows. They are kept from row to row, so that their memory is
/// reused.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    blocks: BlockScratch,
    list: Candidates,
    race: RaceScratch,
    edited: Vec<(u32, f32)>,
    floats: Vec<f32>,
}

/// One job's row, as its program has left it so far.
///
/// A row that is to be drawn from has had its infinities resolved, and has at least one survivor.
pub(super) struct Row<'a> {
    level: Level,
    /// The row in the form of blocks. It is `None` while `list` is the row.
    blocks: Option<Blocks<'a>>,
    /// The blocks while `list` is the row. They are kept in case the row is restarted.
    set_aside: Option<Blocks<'a>>,
    pub(super) vocab_size: usize,
    /// The survivors by ascending id, while `blocks` is `None`. At other times it is only a buffer.
    list: &'a mut Candidates,
    race: &'a mut RaceScratch,
    /// A buffer for the tokens that an edit changes, each with its amount or its table's entry.
    edited: &'a mut Vec<(u32, f32)>,
    /// A buffer that any primitive may overwrite. From [`reshape`](Self::reshape) until
    /// [`undo_reshape`](Self::undo_reshape), it holds the former logits.
    floats: &'a mut Vec<f32>,
    /// The mass that the row had before [`reshape`](Self::reshape).
    former_mass: f64,
}

impl<'a> Row<'a> {
    /// Makes a row by reading `source` once. It also returns the first token whose logit is NaN, if
    /// there is one.
    pub(super) fn scan(
        level: Level,
        source: Source<'a>,
        scratch: &'a mut Scratch,
    ) -> (Self, Option<u32>) {
        let Scratch { blocks, list, race, edited, floats } = scratch;
        let (blocks, first_nan) = Blocks::scan(level, source, blocks);
        let row = Self {
            level,
            blocks: Some(blocks),
            set_aside: None,
            vocab_size: source.len(),
            list,
            race,
            edited,
            floats,
            former_mass: 0.0,
        };
        (row, first_nan)
    }

    /// Goes back to the model's own logits, without reading them again.
    pub(super) fn restart(&mut self) {
        self.blocks = self.blocks.take().or(self.set_aside.take());
        if let Some(blocks) = &mut self.blocks {
            blocks.restart();
        }
    }

    /// Makes `list` the row from now on. Filling the list is up to the caller.
    fn become_list(&mut self) {
        self.set_aside = self.blocks.take().or(self.set_aside.take());
    }

    /// Returns the largest logit, or −∞ if the row has no survivor.
    pub(super) fn max(&self) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.max(),
            None => simd::max(self.level, &self.list.logits),
        }
    }

    /// Returns a token's current logit, or −∞ if the token has been removed.
    pub(super) fn logit(&self, id: u32) -> f32 {
        match &self.blocks {
            Some(blocks) => blocks.logit(id),
            None => self.list.index_of(id).map_or(f32::NEG_INFINITY, |at| self.list.logits[at]),
        }
    }

    /// Returns the ids and logits of the first `k` ranks, by ascending id. If fewer tokens survive,
    /// it returns them all.
    pub(super) fn leaders(&mut self, k: usize) -> Vec<(u32, f32)> {
        if k == 0 {
            return Vec::new();
        }
        if let Some(blocks) = &self.blocks {
            blocks.collect_ranks(k, self.list);
        }
        let last = self.list.kth_rank(self.level, Key::Logit, k);
        let listed = self.list.ids.iter().copied().zip(self.list.logits.iter().copied());
        let mut leaders = Vec::with_capacity(k.min(self.list.len()));
        leaders.extend(listed.filter(|&(id, logit)| Key::Logit.rank(id, logit) >= last));
        leaders
    }

    /// Returns the id of the first rank. The row must have a survivor.
    pub(super) fn leader(&self) -> u32 {
        let max = self.max();
        let first_max_in = |logits: &[f32]| search::nth(self.level, logits, max, 0);
        let Some(blocks) = &self.blocks else {
            return self.list.ids[first_max_in(&self.list.logits)];
        };
        let block = first_max_in(blocks.maxima());
        let place = first_max_in(blocks.open(block, &mut [0.0; BLOCK]));
        (block * BLOCK + place) as u32
    }

    /// Visits blocks of logits that together hold every survivor from `floor` up. Each block has a
    /// survivor, and may also hold lower logits and −∞. A place in a block says nothing of a
    /// token's id.
    #[inline(always)]
    fn for_each_block(&self, floor: f32, mut visit: impl FnMut(&Block)) {
        if let Some(blocks) = &self.blocks {
            return blocks.visit_from(floor, |_, logits| visit(logits));
        }
        let (whole, rest) = self.list.logits.as_chunks::<BLOCK>();
        for block in whole {
            visit(block);
        }
        if !rest.is_empty() {
            let mut last = [f32::NEG_INFINITY; BLOCK];
            last[..rest.len()].copy_from_slice(rest);
            visit(&last);
        }
    }

    /// Turns the row into a list of all its survivors, however many they are.
    pub(super) fn list_all(&mut self) -> &Candidates {
        if let Some(blocks) = &self.blocks {
            blocks.collect(f32::MIN, self.list);
        }
        self.become_list();
        self.list
    }

    /// Writes every token's logit to `output`, with −∞ for the removed tokens, and returns it
    /// initialised.
    #[allow(unsafe_code)]
    pub(super) fn write_to<'o>(&self, output: &'o mut [MaybeUninit<f32>]) -> &'o mut [f32] {
        if let Some(blocks) = &self.blocks {
            let mut buffer = [0.0; BLOCK];
            for (block, output) in output.chunks_mut(BLOCK).enumerate() {
                if blocks.maxima()[block] == f32::NEG_INFINITY {
                    simd::fill_removed(self.level, output);
                } else {
                    output.write_copy_of_slice(&blocks.open(block, &mut buffer)[..output.len()]);
                }
            }
        } else {
            simd::fill_removed(self.level, output);
            for (&id, &logit) in self.list.ids.iter().zip(&self.list.logits) {
                output[id as usize].write(logit);
            }
        }
        // SAFETY: both branches have written every element.
        unsafe { output.assume_init_mut() }
    }

    /// Returns every token's logit, with −∞ for the removed tokens.
    #[allow(unsafe_code)]
    pub(super) fn to_vec(&self) -> Vec<f32> {
        let mut logits = Vec::with_capacity(self.vocab_size);
        self.write_to(&mut logits.spare_capacity_mut()[..self.vocab_size]);
        // SAFETY: `write_to` has initialised that many elements.
        unsafe { logits.set_len(self.vocab_size) };
        logits
    }

    /// Returns the survivors, if the row has the form of a list.
    pub(super) fn as_list(&self) -> Option<&Candidates> {
        if self.blocks.is_none() { Some(self.list) } else { None }
    }

    /// Makes `token` the only survivor, with a logit of 0. With `None`, no token survives.
    pub(super) fn force(&mut self, token: Option<u32>) {
        self.become_list();
        self.list.clear();
        if let Some(id) = token {
            self.list.push(id, 0.0);
        }
    }

    /// Keeps only the tokens that are both among `ids`, which must ascend, and in `bitmask`. It
    /// must be called before any edit or cut.
    pub(super) fn allow_only(&mut self, ids: Option<&[u32]>, bitmask: Option<&'a [u32]>) {
        let Some(blocks) = &mut self.blocks else {
            unreachable!("the masks are applied before any truncation");
        };
        let Some(ids) = ids else {
            if let Some(words) = bitmask {
                blocks.mask(words);
            }
            return;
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

    /// Lets a stage of the caller's change the survivors' logits. The row fails if the stage does,
    /// or if it leaves a NaN.
    pub(super) fn hand_to(
        &mut self,
        stage: &impl Fn(&[u32], &mut [f32]) -> Result<(), RowFault>,
    ) -> Result<(), RowFault> {
        self.list_all();
        stage(&self.list.ids, &mut self.list.logits)?;
        if let Some(at) = self.list.logits.iter().position(|logit| logit.is_nan()) {
            return Err(RowFault::NaN(self.list.ids[at]));
        }
        // The list holds only survivors, so the tokens that the stage set to −∞ are dropped.
        self.list.keep_through(self.level, Key::Logit, Rank::last_with(f32::MIN));
        Ok(())
    }

    /// Gives the whole row to its +∞ tokens, if it has any: they get a logit of 0, and the others
    /// are removed. Returns the row's maximum afterwards.
    pub(super) fn resolve_infinities(&mut self) -> f32 {
        let max = self.max();
        if max != f32::INFINITY {
            return max;
        }
        if let Some(blocks) = &mut self.blocks {
            blocks.rewrite(f32::INFINITY, |logit| {
                if logit == f32::INFINITY { 0.0 } else { f32::NEG_INFINITY }
            });
        } else {
            self.keep_from(f32::INFINITY, 1);
            self.map(|_| 0.0);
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

    /// Applies a dynamic temperature, which goes from `min` for a row with one certain token to
    /// `max` for a flat row. A temperature near 0 keeps only the first rank.
    pub(super) fn divide_by_entropy(&mut self, min: f64, max: f64, exponent: f64) {
        let survivors = self.survivors();
        if survivors == 1 {
            return;
        }
        let flatness = (self.entropy() / (survivors as f64).ln()).clamp(0.0, 1.0);
        let temperature = (min + (max - min) * flatness.powf(exponent)) as f32;
        if temperature < GREEDY_BELOW {
            self.keep_ranks(1);
        } else {
            self.divide(temperature);
        }
    }

    /// Replaces each survivor's logit with `change` of it, which must be above −∞.
    pub(super) fn map(&mut self, change: impl Fn(f32) -> f32 + Copy) {
        match &mut self.blocks {
            Some(blocks) => blocks.rewrite(f32::MIN, change),
            None => {
                self.list.logits.clone_into(self.floats);
                simd::map_survivors(self.level, self.floats, &mut self.list.logits, change);
            }
        }
    }

    /// Replaces each survivor's logit with `logit_of` its probability. +∞ stays.
    pub(super) fn reshape(&mut self, logit_of: impl Fn(f32) -> f32 + Copy) {
        self.list_all();
        let max = self.max();
        let mass = self.list.weigh(self.level, max);
        self.floats.resize(self.list.len(), 0.0);
        let logit_of_weight = move |weight: f32| logit_of(weight / mass as f32);
        simd::map_survivors(self.level, &self.list.weights, self.floats, logit_of_weight);
        // The swap leaves the former logits in `floats`, where `undo_reshape` finds them.
        std::mem::swap(self.floats, &mut self.list.logits);
        self.former_mass = mass;
        if max == f32::INFINITY {
            simd::combine(self.level, self.floats, &mut self.list.logits, |former, reshaped| {
                if former == max { former } else { reshaped }
            });
        }
    }

    /// Brings back the logits from before [`reshape`](Self::reshape), and returns their mass.
    pub(super) fn undo_reshape(&mut self) -> f64 {
        std::mem::swap(self.floats, &mut self.list.logits);
        self.former_mass
    }

    /// Draws a token with the noise of `key`. The row must have a survivor.
    pub(super) fn draw(&mut self, key: DrawKey) -> u32 {
        match &self.blocks {
            Some(blocks) => race::among_blocks(self.level, blocks, key, self.race),
            None => race::among_candidates(self.level, self.list, key),
        }
    }
}
