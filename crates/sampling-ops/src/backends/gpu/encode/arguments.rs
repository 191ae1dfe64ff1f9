//! The arguments of each op, as the kernel reads them.

use sampling_params::range::GREEDY_BELOW;

use super::super::LIST_CAPACITY;
use super::super::view::{self, Detail};
use super::{Blank, Code, Encoder, NO_ID, Purpose};
use crate::BLOCK;
use crate::noise::{DrawKey, Tournament};
use crate::program::op::{Cut, Edits, Op, Precision, Weight};
use crate::program::{Effect, Listing, Trial, Weighted, is_allowed};

/// The least weight of a draft's prefix that the kernel is given, so that it can divide by it.
const LEAST_WEIGHT: f32 = 1e-30;
/// The number of tokens that the kernel loads together.
const OCTET: usize = 8;

impl Encoder<'_> {
    /// Appends the arguments of `op`, and returns its code.
    pub(super) fn write_arguments(&mut self, op: Op<'_>) -> Code {
        match op {
            Op::Restart => unreachable!("`add` writes a restart itself"),
            Op::Repair => Code::Repair,
            Op::Force(token) => {
                let id = token.and_then(|id| self.in_window(id));
                self.with_words(Code::Force, &[id.unwrap_or(NO_ID)])
            }
            Op::Mask(allowed, bitmask) => self.write_mask(allowed, bitmask),
            Op::Edit(edits) => self.write_edits(edits),
            Op::ResolveInfinities { needs_token } => {
                self.with_words(Code::ResolveInfinities, &[needs_token.into()])
            }
            Op::Divide(temperature) => self.with_floats(Code::Divide, &[temperature]),
            Op::DivideByEntropy { min, max, exponent } => {
                self.with_floats(Code::DivideByEntropy, &[min, max, exponent, GREEDY_BELOW])
            }
            Op::Cubic { factor, curve } => self.with_floats(Code::MapCubic, &[factor, curve]),
            Op::Peak(target) => self.with_floats(Code::MapPeak, &[target]),
            Op::Normalize => Code::Normalize,
            Op::Keep(cut, min_keep) => self.write_cut(cut, min_keep),
            Op::RemoveLeaders { probability, min_keep, spared } => {
                let min_keep = self.count_word(min_keep);
                self.words.extend([min_keep, probability.to_bits(), spared.len() as u32]);
                self.with_words(Code::RemoveLeaders, spared)
            }
            Op::Effect(effect) if self.purpose == Purpose::Comparison => {
                effect.write_words(self.words);
                self.with_words(Code::Unknown, &[op.primitive() as u32])
            }
            Op::Effect(effect) => self.write_effect(effect),
            // The router gives the kernel no such op, so only a comparison has one.
            Op::Custom(_) => Code::Unknown,
            Op::ReportEntropy => {
                self.with_words(Code::ReportEntropy, &[self.places.entropy as u32])
            }
            Op::ListSurvivors { .. } => {
                self.with_words(Code::ListSurvivors, &[self.places.survivors as u32])
            }
            Op::UndoPeak => unreachable!("`ops_of` repeats the ops before the peak in its place"),
            Op::Measure(precision) => {
                let needs_mass = precision != Precision::None;
                self.with_words(Code::Measure, &[needs_mass.into()])
            }
            Op::Draw(key) => self.with_words(Code::Draw, &key.race_words()),
            Op::Try(key, trial) => self.write_trial(key, trial),
            Op::TakeFirst => Code::TakeFirst,
            Op::Take(token) => self.with_words(Code::Take, &[token]),
            Op::Stand => Code::Stand,
            Op::Report(slot) => self.with_words(Code::Report, &[slot as u32]),
            Op::List(Listing { top, named, .. }) => {
                self.words.extend([top as u32, named.len() as u32]);
                self.with_words(Code::List, named)
            }
            Op::KeepRow { .. } => unreachable!("the GPU kernel does not support keeping a row"),
            Op::WriteRow => Code::WriteRow,
        }
    }

    /// Appends an op's last arguments, and returns `code` for the op's header.
    fn with_words(&mut self, code: Code, arguments: &[u32]) -> Code {
        self.words.extend_from_slice(arguments);
        code
    }

    /// Appends the bits of an op's last arguments, and returns `code` for the op's header.
    fn with_floats(&mut self, code: Code, arguments: &[f32]) -> Code {
        self.words.extend(arguments.iter().map(|float| float.to_bits()));
        code
    }

    /// Appends a bitmask of the window's tokens that pass both masks. The kernel has no op for a
    /// list of allowed ids, so such a list becomes a bitmask too.
    fn write_mask(&mut self, allowed: Option<&[u32]>, bitmask: Option<&[u32]>) -> Code {
        if let (None, Some(bits)) = (allowed, bitmask) {
            let in_window = &bits[self.window.start / 32..self.window.end.div_ceil(32)];
            return self.with_words(Code::Bitmask, in_window);
        }
        let start = self.words.len();
        self.words.resize(start + self.window.len().div_ceil(32), 0);
        for &id in allowed.unwrap_or_default() {
            if is_allowed(bitmask, id)
                && let Some(id) = self.in_window(id)
            {
                self.words[start + id as usize / 32] |= 1 << (id % 32);
            }
        }
        Code::Bitmask
    }

    /// Appends the least number of tokens that a cut keeps, and then the cut's own parameters.
    fn write_cut(&mut self, cut: Cut, min_keep: usize) -> Code {
        self.words.push(self.count_word(min_keep));
        match cut {
            Cut::Count => Code::KeepCount,
            Cut::Mass(share) => self.with_floats(Code::KeepMass, &[share]),
            Cut::Typical(share) => self.with_floats(Code::KeepTypical, &[share]),
            Cut::Deviations(count) => self.with_floats(Code::KeepDeviations, &[count]),
            Cut::Entropy(share) => self.write_shape_cut(Code::KeepEntropy, share, false),
            Cut::Curvature(share) => self.write_shape_cut(Code::KeepCurvature, share, true),
            Cut::SurvivorCurvature(share) => {
                self.write_shape_cut(Code::KeepSurvivorCurvature, share, true)
            }
            Cut::Zipf(surprise) => self.write_shape_cut(Code::KeepZipf, surprise, false),
            Cut::Threshold(threshold) => {
                for Weight { scale, mass_power, mean_power } in threshold.weights {
                    let floats = [scale as f32, mass_power as f32, mean_power as f32];
                    self.words.extend(floats.map(f32::to_bits));
                }
                self.with_floats(Code::KeepThreshold, &[threshold.offset as f32])
            }
        }
    }

    /// Appends the value of a cut by the shape of the ranks, and the place of the scratch that it sorts in.
    /// Only a cut that `sorts_all` the survivors of a step needs any, and only if they may not fit the list.
    fn write_shape_cut(&mut self, code: Code, value: f32, sorts_all: bool) -> Code {
        self.words.push(value.to_bits());
        if sorts_all && self.purpose == Purpose::Step && self.most_survivors > LIST_CAPACITY {
            self.blanks.push(Blank::Scratch(self.words.len(), self.window.len()));
        }
        self.with_words(code, &[0])
    }

    /// Appends the arguments of a trial, as `kernel/trials.h` reads them.
    fn write_trial(&mut self, key: DrawKey, trial: Trial<'_>) -> Code {
        let Some(Weighted { token, probabilities, weight }) = trial.weighted() else {
            unreachable!("a standing has an op of its own");
        };
        let can_accept = matches!(trial, Trial::Rejection(..));
        let uniform = if can_accept { key.acceptance_uniform() as f32 } else { f32::INFINITY };
        let floats = [uniform, (weight as f32).max(LEAST_WEIGHT), Trial::SUM_TOLERANCE];
        self.words.extend(key.for_residual().race_words());
        self.words.push(token);
        self.words.extend(floats.map(f32::to_bits));
        self.words.push(self.places.excess as u32);
        if probabilities.is_some() {
            self.blanks.push(Blank::DraftView(self.words.len()));
            self.words.extend(view::blank(Detail::Sums));
        }
        if let Trial::Excess(_) = trial { Code::WeighExcess } else { Code::Reject }
    }

    /// Appends the arguments of an effect.
    fn write_effect(&mut self, effect: &Effect) -> Code {
        match effect {
            Effect::KeepRanges([first, second]) => self
                .with_words(Code::KeepRanges, &[first.start, first.end, second.start, second.end]),
            Effect::PreferFrom(first) => self.with_words(Code::PreferFrom, &[*first]),
            Effect::Favour { green, bias } => {
                self.words.push(bias.to_bits());
                let length = self.window.len().div_ceil(32);
                green.with_bitmask(|bitmask| self.with_words(Code::Favour, &bitmask[..length]))
            }
            Effect::Tournament { tournament, context_hash } => {
                self.write_tournament(tournament, *context_hash)
            }
            Effect::DrawKeyed(noise) => {
                self.words.extend(noise.words());
                Code::DrawKeyed
            }
            // Guidance is written with its restart. The router gives the kernel no effect that it lacks.
            _ => Code::Unknown,
        }
    }

    /// Appends the arguments of a tournament, as `kernel/watermarks.h` reads them.
    fn write_tournament(&mut self, tournament: &Tournament, context_hash: i64) -> Code {
        let is_list = self.most_survivors <= LIST_CAPACITY && self.window.len() > LIST_CAPACITY;
        let players =
            if is_list { LIST_CAPACITY } else { self.window.len().next_multiple_of(OCTET) };
        self.blanks.push(Blank::Scratch(self.words.len(), players));
        let halves = |value: i64| [value as u32, (value >> 32) as u32];
        let (table_size, table) = tournament.table();
        self.words.extend([0, table_size as u32]);
        self.words.extend(halves(context_hash));
        self.words.push(tournament.keys().len() as u32);
        self.words.extend(tournament.keys().iter().copied().flat_map(halves));
        self.with_words(Code::PlayTournament, table)
    }

    /// Appends the arguments of an edit, as `kernel/edits.h` reads them.
    ///
    /// Five words come first: the divisor, the factor, whether the edit can ban, whether it can raise a
    /// logit, and the base-2 logarithm of a bucket's length. An index follows, and then each token with
    /// its amount.
    ///
    /// The ids are divided into buckets, so that a thread searches only a few of the tokens. The
    /// index says where each bucket's tokens start among the arguments, and where the last
    /// bucket's end. A bucket has two to four edits on average, but is never shorter than a block.
    fn write_edits(&mut self, edits: Edits<'_>) -> Code {
        let ids_for_two_edits = 2 * self.window.len() / edits.len().max(1);
        let bucket_len = ids_for_two_edits.max(BLOCK).next_power_of_two();
        let bucket_bits = bucket_len.ilog2();
        let buckets = self.window.len().div_ceil(bucket_len);

        let arguments_start = self.words.len();
        self.words.extend(edits.factors().map(f32::to_bits));
        self.words.push(edits.can_ban().into());
        let can_raise_place = self.words.len();
        let mut can_raise = edits.factors().iter().any(|&factor| factor < 1.0);
        self.words.extend([0, bucket_bits]);
        let index_start = self.words.len();
        self.words.resize(index_start + buckets + 1, 0);

        // The ids ascend, so each bucket starts where the words end when the first token in it or
        // past it arrives. An empty bucket thus starts where the next one does.
        let mut next_bucket = 0;
        let mut start_buckets_through = |last: usize, words: &mut Vec<u32>| {
            let place = (words.len() - arguments_start) as u32;
            for bucket in next_bucket..last + 1 {
                words[index_start + bucket] = place;
            }
            next_bucket = last + 1;
        };
        edits.for_each(|id, amount| {
            let Some(id) = self.in_window(id) else { return };
            start_buckets_through(id as usize >> bucket_bits, self.words);
            self.words.extend([id, amount.to_bits()]);
            can_raise |= amount > 0.0;
        });
        self.words[can_raise_place] = can_raise.into();
        start_buckets_through(buckets, self.words);
        Code::Edit
    }
}
