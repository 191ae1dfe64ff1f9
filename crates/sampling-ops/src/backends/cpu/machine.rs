//! Running a job's program on a row.

use std::cell::Cell;

use candle_core::{Device, Tensor};

use super::row::{Row, Scratch};
use crate::program::op::{self, Op, Precision, Slot};
use crate::program::{Drawn, Goal, Job, Listing, Normalizer, Outcome, RowFault, Scores};
use crate::simd::{self, Source};

thread_local! {
    /// Per thread, so that memory grows with the threads and not with the batch. It is taken out
    /// while in use, so a stage of the caller's can sample too.
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

struct Machine<'a> {
    row: Row<'a>,
    normalizer: Normalizer,
    drawn: Drawn,
    /// The row's mass, if the last op found it.
    known_mass: Option<f64>,
    /// A forced token's own row may have no survivor, and then there is nothing to cut.
    is_empty: bool,
    fault: Option<RowFault>,
}

pub(super) fn run(source: Source<'_>, job: &Job<'_>, goal: Goal) -> Outcome {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let outcome = Row::scan(simd::level::current(), source, &mut scratch).and_then(|row| {
        let (normalizer, drawn, known_mass, is_empty, fault) = Default::default();
        let mut machine = Machine { row, normalizer, drawn, known_mass, is_empty, fault };
        job.lower(goal, &mut |op| machine.run(op));
        machine.fault.map_or(Ok(machine.drawn), Err)
    });
    SCRATCH.set(Some(scratch));
    outcome
}

/// What makes a row's logits into logprobs, and whether its +∞ tokens have all of its mass.
pub(super) fn measure(source: Source<'_>) -> Result<(Normalizer, bool), RowFault> {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let measured = Row::scan(simd::level::current(), source, &mut scratch).map(|mut row| {
        let has_infinity = row.max() == f32::INFINITY;
        (Normalizer::new(row.resolve_infinities(), || row.quick_mass()), has_infinity)
    });
    SCRATCH.set(Some(scratch));
    measured
}

impl<'a> Machine<'a> {
    #[inline(never)]
    fn run(&mut self, op: Op<'a>) {
        let (row, known_mass) = (&mut self.row, self.known_mass.take());
        match op {
            _ if self.fault.is_some() => {}
            Op::Restart => row.restart(),
            Op::Force(token) => row.force(token),
            Op::Mask(allowed, bitmask) => row.allow_only(allowed, bitmask),
            Op::Edit(edits) => row.edit(edits),
            Op::ResolveInfinities { needs_token } => {
                self.is_empty = row.resolve_infinities() == f32::NEG_INFINITY;
                self.fault = (self.is_empty && needs_token).then_some(RowFault::NoToken);
            }
            Op::Divide(_) | Op::Keep(..) | Op::ReportEntropy if self.is_empty => {}
            Op::Divide(temperature) => row.divide(temperature),
            Op::DivideByEntropy { min, max, exponent } => {
                row.divide_by_entropy(min.into(), max.into(), exponent.into());
            }
            Op::Cubic { factor, curve } => {
                let max = row.max();
                row.map(move |logit| op::cubic(logit, max, factor, curve));
            }
            Op::Peak(target) => row.reshape(move |probability| op::peak(probability, target)),
            Op::UndoPeak => self.known_mass = Some(row.undo_reshape()),
            Op::Normalize => {
                let normalizer = self.normalizer;
                row.map(move |logit| normalizer.apply(logit));
            }
            Op::Keep(cut, min_keep) => row.keep(cut, min_keep, known_mass),
            Op::RemoveLeaders { probability, min_keep, spared } => {
                row.remove_leaders(probability, min_keep, spared)
            }
            Op::Custom(stage) => self.fault = row.hand_to(&stage.change).err(),
            Op::Measure(Precision::None) => self.normalizer = Normalizer::default(),
            Op::Measure(Precision::Quick) => {
                self.normalizer = Normalizer::new(row.max(), || row.quick_mass())
            }
            Op::Measure(Precision::Exact) => {
                let mass = *self.known_mass.insert(known_mass.unwrap_or_else(|| row.mass()));
                self.normalizer = Normalizer::new(row.max(), || mass);
            }
            Op::Draw(key) => self.drawn.token = row.draw(key),
            Op::DrawKeyed(noise) => {
                let list = row.list_all();
                self.drawn.token = noise.winner(&list.ids, &list.logits);
            }
            Op::ReportEntropy => self.drawn.entropy = row.entropy() as f32,
            Op::ListSurvivors { only_token: true } => {
                self.drawn.survivors = Some(vec![self.drawn.token])
            }
            Op::ListSurvivors { .. } => self.drawn.survivors = Some(row.list_all().ids.clone()),
            Op::Reject(..) | Op::Stand => unreachable!("the router weighs drafts on written rows"),
            Op::TakeFirst => self.drawn.token = row.leader(),
            Op::Take(token) => self.drawn.token = token,
            Op::Report(slot) => {
                let logprob = self.normalizer.apply(row.logit(self.drawn.token));
                match slot {
                    Slot::Learnt => self.drawn.log_probability = logprob,
                    Slot::Raw => self.drawn.raw_logprob = logprob,
                    Slot::Untruncated => self.drawn.untruncated_logprob = logprob,
                }
            }
            Op::List(listing) => self.list(listing),
            Op::WriteRow => self.write_row(),
        }
    }

    #[inline(never)]
    fn list(&mut self, Listing { top, named, .. }: Listing<'_>) {
        let (row, value) = (&self.row, self.row.logit(self.drawn.token));
        let named = named.iter().map(|&id| (id, row.logit(id))).collect();
        let scores =
            Scores { value, rank: row.rank_of(value) as u32, named, top: self.row.leaders(top) };
        self.drawn.scores = Some(scores.finish(self.normalizer));
    }

    #[inline(never)]
    fn write_row(&mut self) {
        let mut logits = vec![f32::NEG_INFINITY; self.row.vocab_size];
        let list = self.row.list_all();
        list.ids.iter().zip(&list.logits).for_each(|(&id, &logit)| logits[id as usize] = logit);
        // Making a tensor of a vector on the CPU cannot fail.
        self.drawn.row = Tensor::new(logits, &Device::Cpu).ok();
    }
}
