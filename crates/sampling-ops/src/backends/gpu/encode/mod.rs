//! A job's program as u32 words. The GPU kernel runs these words, and the ranks of a sharded
//! sampler compare them.
//!
//! Each op is its code, its number of arguments, the [detail](Detail) of the notes that it needs on a
//! wide row, and then its arguments, with floats as their bits. `kernel/program.h` reads them.
//!
//! The arguments of a restart are a [view] of the row, which tells the first launch what to note
//! about each block. The best notes depend on the ops that follow. So the encoder keeps the latest
//! view *open*, and fills it in as it meets those ops.

pub(super) mod filter;

use std::ops::{Range, RangeInclusive};

use sampling_params::range::GREEDY_BELOW;
use smallvec::SmallVec;

use super::LIST_CAPACITY;
use super::view::{self, DETAIL, Detail, EDITS_LENGTH, FORESEEN_LENGTH, TEMPERATURE, VIEW_WORDS};
use crate::BLOCK;
use crate::noise::DrawKey;
use crate::program::op::{Cut, Edits, Op, Precision, Weight};
use crate::program::record::{HEADER, LISTING_HEADER};
use crate::program::survey::{Part, Question};
use crate::program::{Goal, Job, Listing, Trial, is_allowed};

include!("../kernel/codes.h");

/// The temperatures at which the first launch can weigh a block without overflow.
const SUMMARY_TEMPERATURES: RangeInclusive<f32> = 1e-5..=1e5;
/// The words that come before an op's arguments, which are its code, its number of arguments and the
/// detail that it needs.
const OP_HEADER: usize = 3;
/// The arguments of a rejection that come before its draft's view: five words of noise, the
/// drafted token, the uniform number and the tolerance.
const REJECTION_WORDS: usize = 8;
/// The word for a token that is absent, or outside the window.
const NO_ID: u32 = u32::MAX;

/// Appends the program of `job` to `words`.
pub fn encode(job: &Job<'_>, goal: Goal, vocab_size: usize, words: &mut Vec<u32>) {
    let mut ops: SmallVec<[Op<'_>; 16]> = SmallVec::new();
    let mut peak = 0;
    job.lower(goal, &mut |op| match op {
        // The kernel keeps no copy of the row, so it runs all that came before the peak again.
        Op::UndoPeak => (0..peak).for_each(|earlier| ops.push(ops[earlier])),
        Op::Peak(_) => {
            peak = ops.len();
            ops.push(op);
        }
        _ => ops.push(op),
    });
    drop_needless_restarts(&mut ops);

    let mut encoder = Encoder { words, window: 0..vocab_size, open_view: None };
    for op in ops {
        encoder.add(op);
    }
    encoder.write(Code::End, Detail::Nothing, &[]);
}

/// Removes each restart after which the row would be just as it already is, once its infinities have been
/// resolved again. Logprobs at a temperature of 1 then take the row that the token was drawn from.
fn drop_needless_restarts(ops: &mut SmallVec<[Op<'_>; 16]>) {
    let is_restart =
        |ops: &[Op<'_>]| matches!(ops, [Op::Restart, Op::ResolveInfinities { .. }, ..]);
    // An op that needs moments does not count, as only a view of its own gives it those cheaply.
    let only_reads = |op: &Op<'_>| {
        matches!(op, Op::Draw(_) | Op::Reject(..) | Op::Take(_) | Op::Stand)
            || matches!(op, Op::TakeFirst | Op::Measure(_) | Op::Report(_) | Op::List(_))
    };
    while is_restart(ops) {
        let Some(next) = (2..ops.len()).find(|&at| !only_reads(&ops[at])) else { return };
        if !is_restart(&ops[next..]) || !ops.get(next + 2).is_some_and(only_reads) {
            return;
        }
        ops.drain(next..next + 2);
    }
}

/// Appends the program that answers `question` about `part`.
///
/// The program counts ids from the start of `window`, which must be the start of a block. Its
/// record is a header, a listing, and then the blocks' masses if the question wants them.
pub(super) fn encode_survey(
    part: &Part<'_>,
    question: &Question,
    window: Range<usize>,
    words: &mut Vec<u32>,
) {
    let Question { wants_masses, leaders, named, least } = question;
    let mut encoder = Encoder { words, window, open_view: None };
    encoder.add(Op::Restart);
    for &op in &part.ops {
        encoder.add(op);
    }
    if *wants_masses {
        let place_in_record = HEADER + LISTING_HEADER + named.len() + 2 * leaders;
        encoder.write(Code::WriteMasses, Detail::Masses, &[place_in_record as u32]);
    }
    let least = least.unwrap_or(f32::NEG_INFINITY);
    let leading = [least.to_bits(), *leaders as u32, named.len() as u32];
    let named = named.iter().map(|&id| encoder.in_window(id).unwrap_or(NO_ID));
    let arguments: Vec<u32> = leading.into_iter().chain(named).collect();
    encoder.write(Code::Survey, Detail::Maxima, &arguments);
    encoder.write(Code::End, Detail::Nothing, &[]);
}

/// Returns the place in `words` of each view of a program. The program starts at `start`, and must
/// be the last thing in `words`.
pub(super) fn views(words: &[u32], start: usize) -> impl Iterator<Item = usize> {
    let next_op = |&op_start: &usize| {
        let next = op_start + OP_HEADER + argument_count(words, op_start);
        if next < words.len() { Some(next) } else { None }
    };
    let op_starts = std::iter::successors(Some(start), next_op);
    op_starts.filter_map(|op_start| view_of_op(words, op_start))
}

/// Returns the number of arguments of the op at `op_start`.
fn argument_count(words: &[u32], op_start: usize) -> usize {
    words[op_start + 1] as usize
}

/// Returns the place of the view among the arguments of the op at `op_start`. Only a restart has a
/// view, and a rejection whose draft has probabilities.
fn view_of_op(words: &[u32], op_start: usize) -> Option<usize> {
    let code = words[op_start];
    let arguments = op_start + OP_HEADER;
    if code == Code::Restart as u32 {
        Some(arguments)
    } else if code == Code::Reject as u32 && argument_count(words, op_start) > REJECTION_WORDS {
        Some(arguments + REJECTION_WORDS)
    } else {
        None
    }
}

/// Appends the ops of one program to a buffer of words.
struct Encoder<'w> {
    words: &'w mut Vec<u32>,
    /// The tokens that the kernel sees. The kernel counts ids from the start of this range.
    window: Range<usize>,
    /// The latest view. It becomes `None` once an op has shown what the view's summary must note.
    open_view: Option<OpenView>,
}

/// A view that later ops can still add to.
#[derive(Clone, Copy)]
struct OpenView {
    /// The view's place in the words.
    start: usize,
    /// Whether the view has been given its temperature. No mask or edit can be foreseen after that.
    is_divided: bool,
}

impl Encoder<'_> {
    /// Appends an op, and brings the open view up to date with it.
    fn add(&mut self, op: Op<'_>) {
        // The header is filled in last, because only the arguments show how many they are.
        let op_start = self.words.len();
        self.words.extend([0; OP_HEADER]);
        let arguments_start = self.words.len();
        let code = self.write_arguments(op);
        let length = self.words.len() - arguments_start;
        let header = [code as u32, length as u32, detail_for(op) as u32];
        self.words[op_start..arguments_start].copy_from_slice(&header);
        self.plan_view(op, op_start);
    }

    /// Appends an op that only the kernel has, and for which there is no [`Op`]. It closes the open view
    /// with the detail that the op `needs`, and returns the place of the op's arguments.
    fn write(&mut self, code: Code, needs: Detail, arguments: &[u32]) -> usize {
        self.close_view(needs);
        self.words.extend([code as u32, arguments.len() as u32, needs as u32]);
        let start = self.words.len();
        self.words.extend_from_slice(arguments);
        start
    }

    /// Has the first launch do all that it can for `op`, which has just been appended.
    ///
    /// A restart opens a view. The first launch can apply the masks and edits that follow it, and
    /// then one division. Resolving the infinities, or taking a token without a draw, leaves the
    /// view open. Any other op closes it, with the detail that this op needs.
    fn plan_view(&mut self, op: Op<'_>, op_start: usize) {
        if let Op::Restart = op {
            self.open_view = Some(OpenView { start: op_start + OP_HEADER, is_divided: false });
        }
        let Some(view) = self.open_view else { return };
        let foreseen = self.words[view.start + FORESEEN_LENGTH] as usize;
        let is_next = op_start == view.start + VIEW_WORDS + foreseen;
        let can_change = is_next && !view.is_divided;
        match op {
            Op::Mask(..) | Op::Edit(_) if can_change => self.foresee_edit(view.start),
            Op::Divide(temperature)
                if can_change && SUMMARY_TEMPERATURES.contains(&temperature) =>
            {
                self.words[view.start + TEMPERATURE] = temperature.to_bits();
                self.open_view = Some(OpenView { is_divided: true, ..view });
                self.foresee(view.start);
            }
            Op::ResolveInfinities { .. } if is_next => self.foresee(view.start),
            Op::Restart | Op::ResolveInfinities { .. } | Op::TakeFirst | Op::Take(_) => {}
            // So many tokens stay a wide row, from which a draw needs the masses.
            Op::Keep(Cut::Count, count) if count > LIST_CAPACITY => self.close_view(Detail::Masses),
            _ => self.close_view(detail_for(op)),
        }
    }

    /// Makes the latest op one of the foreseen ops of the view at `words[view]`.
    fn foresee(&mut self, view: usize) {
        self.words[view + FORESEEN_LENGTH] = (self.words.len() - view - VIEW_WORDS) as u32;
    }

    /// Has the first launch apply the latest op, a mask or an edit, to the view at `words[view]`.
    fn foresee_edit(&mut self, view: usize) {
        self.foresee(view);
        self.words[view + EDITS_LENGTH] = self.words[view + FORESEEN_LENGTH];
    }

    /// Closes the open view, if there is one, and has its summary note `detail`.
    fn close_view(&mut self, detail: Detail) {
        if let Some(view) = self.open_view.take() {
            self.words[view.start + DETAIL] = detail.in_summary() as u32;
        }
    }

    /// Returns the id by which the kernel knows a token, or `None` if it is outside the window.
    fn in_window(&self, id: u32) -> Option<u32> {
        if self.window.contains(&(id as usize)) {
            Some(id - self.window.start as u32)
        } else {
            None
        }
    }

    /// Returns a number of tokens to keep as a word. Every count past the window's length has the
    /// same effect, so the count is capped to fit.
    fn count_word(&self, count: usize) -> u32 {
        count.min(self.window.len() + 1) as u32
    }

    /// Appends the arguments of `op`, and returns its code.
    fn write_arguments(&mut self, op: Op<'_>) -> Code {
        match op {
            Op::Restart => self.with_words(Code::Restart, &view::blank(Detail::Maxima)),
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
            // The router gives the kernel no op that it would hand back. The words of such an op
            // are read only by sharded ranks, to check that they all have the same job.
            Op::Effect(effect) => {
                effect.write_words(self.words);
                self.with_words(Code::HandBack, &[op.primitive() as u32])
            }
            Op::Repair | Op::Custom(_) | Op::ReportEntropy | Op::ListSurvivors { .. } => {
                self.with_words(Code::HandBack, &[op.primitive() as u32])
            }
            Op::UndoPeak => unreachable!("`encode` repeats the ops before the peak in its place"),
            Op::Measure(precision) => {
                let needs_mass = precision != Precision::None;
                self.with_words(Code::Measure, &[needs_mass.into()])
            }
            Op::Draw(key) => self.with_words(Code::Draw, &key.race_words()),
            Op::Reject(key, token, draft) => self.write_rejection(key, token, draft.is_some()),
            Op::TakeFirst => Code::TakeFirst,
            Op::Take(token) => self.with_words(Code::Take, &[token]),
            Op::Stand => Code::Stand,
            Op::Report(slot) => self.with_words(Code::Report, &[slot as u32]),
            Op::List(Listing { top, named, .. }) => {
                self.words.extend([top as u32, named.len() as u32]);
                self.with_words(Code::List, named)
            }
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
            Cut::Entropy(share) => self.with_floats(Code::KeepEntropy, &[share]),
            Cut::Curvature(share) => self.with_floats(Code::KeepCurvature, &[share]),
            Cut::SurvivorCurvature(share) => {
                self.with_floats(Code::KeepSurvivorCurvature, &[share])
            }
            Cut::Zipf(surprise) => self.with_floats(Code::KeepZipf, &[surprise]),
            Cut::Threshold(threshold) => {
                for Weight { scale, mass_power, mean_power } in threshold.weights {
                    let floats = [scale as f32, mass_power as f32, mean_power as f32];
                    self.words.extend(floats.map(f32::to_bits));
                }
                self.with_floats(Code::KeepThreshold, &[threshold.offset as f32])
            }
        }
    }

    /// Appends the [`REJECTION_WORDS`] of a rejection. If the draft has probabilities, a blank view
    /// of them follows.
    fn write_rejection(&mut self, key: DrawKey, token: u32, has_probabilities: bool) -> Code {
        let uniform = key.acceptance_uniform() as f32;
        self.words.extend(key.for_residual().race_words());
        self.words.extend([token, uniform.to_bits(), Trial::SUM_TOLERANCE.to_bits()]);
        if has_probabilities {
            self.words.extend(view::blank(Detail::Sums));
        }
        Code::Reject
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

/// Returns what the notes on the blocks of a wide row must tell for `op` to run.
fn detail_for(op: Op<'_>) -> Detail {
    match op {
        Op::Keep(Cut::Deviations(_), _) => Detail::Spreads,
        Op::Keep(Cut::Typical(_), _) | Op::DivideByEntropy { .. } => Detail::Moments,
        Op::Keep(Cut::Threshold(threshold), _) if threshold.needs_mean_depth() => Detail::Moments,
        Op::Keep(Cut::Threshold(threshold), _) if threshold.needs_mass() => Detail::Masses,
        Op::Keep(Cut::Mass(_), _) | Op::Measure(Precision::Quick | Precision::Exact) => {
            Detail::Masses
        }
        Op::Peak(_) | Op::RemoveLeaders { .. } | Op::Reject(..) | Op::Stand => Detail::Masses,
        Op::Draw(_) => Detail::MassBounds,
        Op::Restart | Op::Force(_) | Op::Mask(..) | Op::Edit(_) | Op::Repair => Detail::Nothing,
        Op::Take(_) | Op::Report(_) | Op::WriteRow => Detail::Nothing,
        _ => Detail::Maxima,
    }
}
