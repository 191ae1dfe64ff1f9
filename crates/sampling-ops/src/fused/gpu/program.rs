//! Lowering a job to a program for the kernel.
//!
//! A program is u32 words. Each op is its code, its number of arguments, and those arguments, with
//! floats as their bits. It acts on one row, one token, and one [normaliser](crate::packed::Normalizer).

use sampling_params::plan::{self, Step};
use sampling_params::range::GREEDY_BELOW;

use crate::batch::{Choice, Job, Masks, is_allowed};
use crate::fused::cpu::formulas;
use crate::report::{Listing, View};

/// As in `kernel/program.h`.
#[derive(Clone, Copy)]
enum Op {
    End,
    Restart,
    Bitmask,
    Force,
    Edit,
    ResolveInfinities,
    NeedToken,
    Temperature,
    DynamicTemperature,
    Cut,
    Smooth,
    Xtc,
    AdaptiveP,
    /// Sets the normaliser: from the row, or to none.
    Measure,
    Normalize,
    Draw,
    TakeFirst,
    Take,
    /// Writes the token's normalised logit to a place in the record's header.
    Report,
    List,
    WriteRow,
}

/// As in `kernel/cuts.h`.
#[derive(Clone, Copy)]
enum Rule {
    Ranks,
    TopNSigma,
    TopH,
    TopP,
    TopA,
    MinP,
    TailFree,
    Eta,
    Epsilon,
    Typical,
    Mirostat1,
    Mirostat2,
}

/// Places in a record's header.
const LEARNT: u32 = 2;
const RAW_LOGPROB: u32 = 3;
const UNTRUNCATED_LOGPROB: u32 = 4;

/// The tokens that the kernel can hold in order.
const LIST_CAPACITY: usize = 1024;

/// Whether the kernel might hand the job back: tail-free needs every survivor in order.
pub(super) fn may_need_host(job: &Job<'_>, vocab_size: usize) -> bool {
    let is_short = |step: &Step| matches!(*step, Step::Greedy | Step::TopK(..=LIST_CAPACITY));
    let mut on_wide_row = job.steps.iter().take_while(|step| !is_short(step));
    vocab_size > LIST_CAPACITY
        && on_wide_row.any(|step| matches!(step, Step::Cut { rule: plan::Rule::Tfs, .. }))
}

pub(super) struct Program<'a> {
    pub(super) words: &'a mut Vec<u32>,
    pub(super) job: &'a Job<'a>,
    pub(super) vocab_size: usize,
}

impl Program<'_> {
    /// Writes the logits that the job draws from.
    pub(super) fn filter(mut self) {
        self.run(self.job.steps.iter().copied());
        self.select();
        self.op(Op::WriteRow, []);
        self.op(Op::End, []);
    }

    /// Draws the job's token, and finds out what it wants.
    pub(super) fn draw(mut self) {
        let job = self.job;
        let steps = job.steps.iter().copied();
        let processed = job.wants.listing.filter(|listing| listing.view == View::Processed);
        match job.steps_before_greedy() {
            Some(before) => {
                self.run(before.iter().copied());
                self.take_or(|program| program.op(Op::TakeFirst, []));
                processed.into_iter().for_each(|listing| self.list(listing));
                if job.choice != Choice::Plain {
                    self.step(Step::Greedy);
                    self.report(LEARNT);
                }
            }
            None => {
                self.run(steps.clone());
                self.choose(processed);
            }
        }
        if job.wants.untruncated_logprob {
            self.run(steps.filter(|step| step.precedes_truncation()));
            self.report(UNTRUNCATED_LOGPROB);
        }
        self.report_raw();
        self.op(Op::End, []);
    }

    fn choose(&mut self, processed: Option<Listing<'_>>) {
        let job = self.job;
        if let Choice::Mirostat { renormalize: false, .. } = job.choice {
            self.op(Op::Measure, [1]);
        }
        self.select();
        self.take_or(|program| program.op(Op::Draw, job.key.race_words()));
        match job.choice {
            Choice::Mirostat { renormalize: false, .. } => self.op(Op::Report, [LEARNT]),
            Choice::Mirostat { .. } => self.report(LEARNT),
            _ => {}
        }
        processed.into_iter().for_each(|listing| self.list(listing));
        // Reshaping has lost the probability that adaptive-p learns from.
        if let Choice::Adaptive(_) = job.choice {
            self.run(job.steps.iter().copied());
            self.report(LEARNT);
        }
    }

    fn report_raw(&mut self) {
        let wants = self.job.wants;
        if let Some(listing) = wants.listing
            && let View::Raw { temperature, top_p } = listing.view
        {
            self.op(Op::Restart, []);
            if listing.is_normalized {
                self.op(Op::ResolveInfinities, []);
                self.step(Step::Temperature(temperature));
                if top_p < 1.0 {
                    self.cut(Rule::TopP, top_p, 1);
                }
            }
            self.list(listing);
            if listing.is_normalized && listing.view == View::RAW {
                return self.op(Op::Report, [RAW_LOGPROB]);
            }
        }
        if wants.raw_logprob {
            self.op(Op::Restart, []);
            self.op(Op::ResolveInfinities, []);
            self.report(RAW_LOGPROB);
        }
    }

    /// From the model's own logits, through the masks and then `steps`.
    fn run(&mut self, steps: impl Iterator<Item = Step>) {
        self.op(Op::Restart, []);
        if self.job.starts_normalized {
            self.op(Op::ResolveInfinities, []);
            self.op(Op::Measure, [1]);
            self.op(Op::Normalize, []);
        }
        match self.job.masks {
            Masks::Forced(token) => self.op(Op::Force, [token.unwrap_or(u32::MAX)]),
            Masks::Edits { allowed, bitmask, bias } => {
                self.mask(allowed, bitmask);
                self.edit(1.0, true, bias.iter().copied());
            }
        }
        self.op(Op::ResolveInfinities, []);
        self.op(Op::NeedToken, []);
        steps.for_each(|step| self.step(step));
    }

    fn mask(&mut self, allowed: Option<&[u32]>, bitmask: Option<&[u32]>) {
        let length = self.vocab_size.div_ceil(32);
        match (allowed, bitmask) {
            (None, None) => {}
            (None, Some(words)) => self.op(Op::Bitmask, words[..length].iter().copied()),
            (Some(ids), _) => {
                let mut words = vec![0; length];
                for &id in ids.iter().filter(|&&id| is_allowed(bitmask, id)) {
                    words[id as usize / 32] |= 1 << (id % 32);
                }
                self.op(Op::Bitmask, words);
            }
        }
    }

    fn step(&mut self, step: Step) {
        let job = self.job;
        match step {
            Step::Penalties(penalties) => {
                let amounts = job
                    .counts
                    .iter()
                    .map(|count| (count.id, -formulas::count_penalty(count.counted, &penalties)));
                self.edit(penalties.repetition, false, amounts);
            }
            Step::Dry(dry) => {
                let amounts = job
                    .repeats
                    .iter()
                    .map(|&(id, length)| (id, -formulas::repeat_penalty(length, &dry)));
                self.edit(1.0, false, amounts);
            }
            Step::Temperature(temperature) => self.op(Op::Temperature, [temperature.to_bits()]),
            Step::DynamicTemperature { min, max, exponent } => {
                self.op(
                    Op::DynamicTemperature,
                    [min, max, exponent, GREEDY_BELOW].map(f32::to_bits),
                );
            }
            Step::Greedy => self.cut(Rule::Ranks, 0.0, 1),
            Step::TopK(k) => self.cut(Rule::Ranks, 0.0, k),
            Step::Cut { rule, value, min_keep } => self.cut(rule.into(), value, min_keep),
            Step::Smoothing { factor, curve } => {
                self.op(Op::Smooth, [factor, curve].map(f32::to_bits))
            }
            Step::Xtc { probability, threshold, min_keep } => {
                if job.key.xtc_fires(probability) {
                    self.op(
                        Op::Xtc,
                        [threshold.to_bits(), min_keep.min(self.vocab_size + 1) as u32],
                    );
                }
            }
        }
    }

    fn select(&mut self) {
        match self.job.choice {
            Choice::Plain => {}
            Choice::Mirostat { version: 1, mu, .. } => self.cut(Rule::Mirostat1, mu, 1),
            Choice::Mirostat { mu, .. } => self.cut(Rule::Mirostat2, mu, 1),
            Choice::Adaptive(target) => self.op(Op::AdaptiveP, [target.to_bits()]),
        }
    }

    fn take_or(&mut self, otherwise: impl FnOnce(&mut Self)) {
        match self.job.given {
            Some(token) => self.op(Op::Take, [token]),
            None => otherwise(self),
        }
    }

    fn cut(&mut self, rule: Rule, value: f32, min_keep: usize) {
        self.op(Op::Cut, [rule as u32, value.to_bits(), min_keep.min(self.vocab_size) as u32]);
    }

    fn edit(
        &mut self,
        repetition: f32,
        can_ban: bool,
        amounts: impl ExactSizeIterator<Item = (u32, f32)>,
    ) {
        if amounts.len() > 0 {
            let head = [repetition.to_bits(), can_ban.into(), amounts.len() as u32];
            self.op(
                Op::Edit,
                head.into_iter().chain(amounts.flat_map(|(id, amount)| [id, amount.to_bits()])),
            );
        }
    }

    fn report(&mut self, place: u32) {
        self.op(Op::Measure, [1]);
        self.op(Op::Report, [place]);
    }

    fn list(&mut self, Listing { is_normalized, top, named, .. }: Listing<'_>) {
        self.op(Op::Measure, [is_normalized.into()]);
        self.op(
            Op::List,
            [top as u32, named.len() as u32].into_iter().chain(named.iter().copied()),
        );
    }

    fn op(&mut self, op: Op, arguments: impl IntoIterator<Item = u32>) {
        self.words.extend([op as u32, 0]);
        let start = self.words.len();
        self.words.extend(arguments);
        self.words[start - 1] = (self.words.len() - start) as u32;
    }
}

impl From<plan::Rule> for Rule {
    fn from(rule: plan::Rule) -> Self {
        match rule {
            plan::Rule::TopNSigma => Self::TopNSigma,
            plan::Rule::TopH => Self::TopH,
            plan::Rule::TopP => Self::TopP,
            plan::Rule::TopA => Self::TopA,
            plan::Rule::MinP => Self::MinP,
            plan::Rule::Tfs => Self::TailFree,
            plan::Rule::EtaCutoff => Self::Eta,
            plan::Rule::EpsilonCutoff => Self::Epsilon,
            plan::Rule::TypicalP => Self::Typical,
        }
    }
}
