//! A job's program as u32 words: the form that the kernel runs, and that sharded ranks compare.
//!
//! Each op is its code, its number of arguments, and those arguments, with floats as their bits.

use std::ops::{Range, RangeInclusive};

use sampling_params::range::GREEDY_BELOW;

use super::view::{self, DETAIL, Detail, FORESEEN, TEMPERATURE, VIEW_WORDS};
use crate::program::op::{Cut, Edits, Op, Precision};
use crate::program::record::{HEADER, LISTING_HEADER};
use crate::program::survey::{Part, Question};
use crate::program::{Goal, Job, Listing, Trial, is_allowed};

include!("kernel/codes.h");

/// The temperatures at which the first launch can weigh a block without overflow.
const SUMMARY_TEMPERATURES: RangeInclusive<f32> = 1e-5..=1e5;
/// A rejection's noise, token, u and tolerance come before its draft's view.
const REJECTION_WORDS: usize = 8;

/// Appends the program of `job` to `words`.
pub fn encode(job: &Job<'_>, goal: Goal, vocab_size: usize, words: &mut Vec<u32>) {
    let (start, mut peak) = (words.len(), 0);
    let mut encoder = Encoder { words, window: 0..vocab_size, open_view: None };
    job.lower(goal, &mut |op| match op {
        // The kernel keeps no copy of the row, so it runs all that came before the peak again.
        Op::UndoPeak => encoder.words.extend_from_within(start..peak),
        _ => {
            peak = if let Op::Peak(_) = op { encoder.words.len() } else { peak };
            encoder.add(op);
        }
    });
    encoder.write(Code::End, &[], &[]);
}

/// Appends the program that answers a question. It counts ids from the start of `window`, a block border.
/// Its record is a header, a listing, and then the masses.
pub(super) fn encode_survey(
    part: &Part<'_>,
    question: &Question,
    window: Range<usize>,
    words: &mut Vec<u32>,
) {
    let Question { wants_masses, leaders, named, least } = question;
    let mut encoder = Encoder { words, window, open_view: None };
    [Op::Restart].iter().chain(&part.ops).for_each(|&op| encoder.add(op));
    if *wants_masses {
        encoder.close_view(Detail::Masses);
        let place = HEADER + LISTING_HEADER + named.len() + 2 * leaders;
        encoder.write(Code::WriteMasses, &[place as u32], &[]);
    }
    let counts =
        [least.unwrap_or(f32::NEG_INFINITY).to_bits(), *leaders as u32, named.len() as u32];
    let named = named.iter().map(|&id| encoder.in_window(id).unwrap_or(u32::MAX));
    let arguments: Vec<u32> = counts.into_iter().chain(named).collect();
    encoder.write(Code::Survey, &arguments, &[]);
    encoder.write(Code::End, &[], &[]);
}

/// Where each view is, in the program that starts at `start` and ends the words.
pub(super) fn views(words: &[u32], start: usize) -> impl Iterator<Item = usize> {
    let next =
        |&at: &usize| Some(at + 2 + words[at + 1] as usize).filter(|&next| next < words.len());
    std::iter::successors(Some(start), next).filter_map(|at| {
        let has_draft =
            words[at] == Code::Reject as u32 && words[at + 1] as usize > REJECTION_WORDS;
        has_draft
            .then_some(at + 2 + REJECTION_WORDS)
            .or((words[at] == Code::Restart as u32).then_some(at + 2))
    })
}

struct Encoder<'w> {
    words: &'w mut Vec<u32>,
    /// The tokens that the kernel sees.
    window: Range<usize>,
    /// The latest view, until an op shows what it must note, and whether its row has been divided.
    open_view: Option<(usize, bool)>,
}

impl Encoder<'_> {
    fn add(&mut self, op: Op<'_>) {
        let at = self.words.len();
        self.words.extend([0, 0]);
        self.words[at] = self.arguments(op) as u32;
        self.words[at + 1] = (self.words.len() - at - 2) as u32;
        self.plan_view(op, at + 2);
    }

    fn write(&mut self, code: Code, integers: &[u32], floats: &[f32]) {
        self.words.extend([code as u32, (integers.len() + floats.len()) as u32]);
        self.words
            .extend(integers.iter().copied().chain(floats.iter().map(|float| float.to_bits())));
    }

    /// Has the first launch do all that it can for the op whose arguments start at `start`.
    fn plan_view(&mut self, op: Op<'_>, start: usize) {
        match (op, self.open_view) {
            (Op::Restart, _) => self.open_view = Some((start, false)),
            (Op::Mask(..) | Op::Edit(_), Some((view, false))) => {
                self.words[view + FORESEEN] = (self.words.len() - view - VIEW_WORDS) as u32;
            }
            (Op::Divide(temperature), Some((view, false)))
                if SUMMARY_TEMPERATURES.contains(&temperature) =>
            {
                self.words[view + TEMPERATURE] = temperature.to_bits();
                self.open_view = Some((view, true));
            }
            (Op::ResolveInfinities { .. } | Op::TakeFirst | Op::Take(_), _) => {}
            _ => self.close_view(detail_for(op)),
        }
    }

    fn close_view(&mut self, detail: Detail) {
        self.open_view.take().inspect(|(view, _)| self.words[view + DETAIL] = detail as u32);
    }

    fn in_window(&self, id: u32) -> Option<u32> {
        self.window.contains(&(id as usize)).then(|| id - self.window.start as u32)
    }

    fn arguments(&mut self, op: Op<'_>) -> Code {
        // Any count past the vocabulary does the same.
        let most = self.window.len() + 1;
        let count = |count: usize| count.min(most) as u32;
        let (code, integers, floats): (Code, &[u32], &[f32]) = match op {
            Op::Restart => (Code::Restart, &view::blank(Detail::Maxima), &[]),
            Op::Force(token) => {
                (Code::Force, &[token.and_then(|id| self.in_window(id)).unwrap_or(u32::MAX)], &[])
            }
            Op::Mask(None, Some(bits)) => {
                (Code::Bitmask, &bits[self.window.start / 32..self.window.end.div_ceil(32)], &[])
            }
            Op::Mask(ids, bitmask) => {
                let start = self.words.len();
                self.words.resize(start + self.window.len().div_ceil(32), 0);
                for &id in ids.into_iter().flatten().filter(|&&id| is_allowed(bitmask, id)) {
                    self.in_window(id)
                        .inspect(|id| self.words[start + *id as usize / 32] |= 1 << (id % 32));
                }
                return Code::Bitmask;
            }
            Op::Edit(edits) => return self.edits(edits),
            Op::ResolveInfinities { needs_token } => {
                (Code::ResolveInfinities, &[needs_token.into()], &[])
            }
            Op::Divide(temperature) => (Code::Divide, &[], &[temperature]),
            Op::DivideByEntropy { min, max, exponent } => {
                (Code::DivideByEntropy, &[], &[min, max, exponent, GREEDY_BELOW])
            }
            Op::Cubic { factor, curve } => (Code::MapCubic, &[], &[factor, curve]),
            Op::Peak(target) => (Code::MapPeak, &[], &[target]),
            Op::Normalize => (Code::Normalize, &[], &[]),
            Op::Keep(cut, min_keep) => {
                self.words.push(count(min_keep));
                match cut {
                    Cut::Count => (Code::KeepCount, &[], &[]),
                    Cut::Mass(share) => (Code::KeepMass, &[], &[share]),
                    Cut::Typical(share) => (Code::KeepTypical, &[], &[share]),
                    Cut::Deviations(count) => (Code::KeepDeviations, &[], &[count]),
                    Cut::Entropy(share) => (Code::KeepEntropy, &[], &[share]),
                    Cut::Curvature(share) => (Code::KeepCurvature, &[], &[share]),
                    Cut::SurvivorCurvature(share) => (Code::KeepSurvivorCurvature, &[], &[share]),
                    Cut::Zipf(surprise) => (Code::KeepZipf, &[], &[surprise]),
                    Cut::Threshold(threshold) => {
                        let weights = threshold.weights.iter().flat_map(|weight| {
                            [
                                weight.scale as f32,
                                weight.mass_power as f32,
                                weight.mean_power as f32,
                            ]
                        });
                        self.words.extend(weights.map(f32::to_bits));
                        (Code::KeepThreshold, &[], &[threshold.offset as f32])
                    }
                }
            }
            Op::RemoveLeaders { probability, min_keep, spared } => {
                self.words.extend([count(min_keep), probability.to_bits(), spared.len() as u32]);
                (Code::RemoveLeaders, spared, &[])
            }
            // The router gives the kernel none of these, so only the ranks' agreement reads their words.
            Op::Effect(effect) => {
                effect.write_words(self.words);
                (Code::HandBack, &[op.primitive() as u32], &[])
            }
            Op::Repair | Op::Custom(_) | Op::ReportEntropy | Op::ListSurvivors { .. } => {
                (Code::HandBack, &[op.primitive() as u32], &[])
            }
            Op::UndoPeak => unreachable!("`encode` repeats the ops before the peak in its place"),
            Op::Measure(precision) => {
                (Code::Measure, &[(precision != Precision::None).into()], &[])
            }
            Op::Draw(key) => (Code::Draw, &key.race_words(), &[]),
            Op::Reject(key, token, draft) => {
                let floats =
                    [key.acceptance_uniform() as f32, Trial::SUM_TOLERANCE].map(f32::to_bits);
                self.words.extend(
                    key.for_residual().race_words().into_iter().chain([token]).chain(floats),
                );
                self.words.extend(draft.iter().flat_map(|_| view::blank(Detail::Sums)));
                return Code::Reject;
            }
            Op::TakeFirst => (Code::TakeFirst, &[], &[]),
            Op::Take(token) => (Code::Take, &[token], &[]),
            Op::Stand => (Code::Stand, &[], &[]),
            Op::Report(slot) => (Code::Report, &[slot as u32], &[]),
            Op::List(Listing { top, named, .. }) => {
                self.words.extend([top as u32, named.len() as u32]);
                (Code::List, named, &[])
            }
            Op::WriteRow => (Code::WriteRow, &[], &[]),
        };
        self.words
            .extend(integers.iter().copied().chain(floats.iter().map(|float| float.to_bits())));
        code
    }

    /// As `kernel/edits.h` reads them. There is a bucket for every two to four edits, or for every block.
    fn edits(&mut self, edits: Edits<'_>) -> Code {
        let bucket_len =
            (2 * self.window.len() / edits.len().max(1)).max(crate::BLOCK).next_power_of_two();
        let (start, bits) = (self.words.len(), bucket_len.ilog2());
        self.words.extend(edits.factors().map(f32::to_bits));
        self.words.extend([edits.can_ban().into(), bits]);
        let (index, buckets) = (self.words.len(), self.window.len().div_ceil(bucket_len));
        self.words.resize(index + buckets + 1, 0);
        let mut started = 0;
        let mut start_buckets_to = |bucket: usize, words: &mut Vec<u32>| {
            let place = (words.len() - start) as u32;
            (started..=bucket).for_each(|bucket| words[index + bucket] = place);
            started = bucket + 1;
        };
        edits.for_each(|id, amount| {
            let Some(id) = self.in_window(id) else { return };
            start_buckets_to(id as usize >> bits, self.words);
            self.words.extend([id, amount.to_bits()]);
        });
        start_buckets_to(buckets, self.words);
        Code::Edit
    }
}

/// What spares an op a pass of its own over a row that is still as it was viewed.
fn detail_for(op: Op<'_>) -> Detail {
    match op {
        Op::Keep(Cut::Typical(_), _) | Op::DivideByEntropy { .. } => Detail::Moments,
        Op::Keep(Cut::Threshold(threshold), _) if threshold.needs_mean_depth() => Detail::Moments,
        Op::Keep(Cut::Threshold(threshold), _) if threshold.needs_mass() => Detail::Masses,
        Op::Keep(Cut::Mass(_), _) | Op::Measure(Precision::Quick | Precision::Exact) => {
            Detail::Masses
        }
        Op::Peak(_) | Op::RemoveLeaders { .. } | Op::Draw(_) | Op::Reject(..) | Op::Stand => {
            Detail::Masses
        }
        _ => Detail::Maxima,
    }
}
