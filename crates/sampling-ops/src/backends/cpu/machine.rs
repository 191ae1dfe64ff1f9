//! Running a job's program on a row.

use std::cell::Cell;

use candle_core::{Device, Tensor};

use super::row::{Row, Scratch};
use crate::program::op::{self, Op, Precision, Slot};
use crate::program::{
    Drawn, Effect, Goal, Job, KeptRow, Listing, Normalizer, Outcome, Phase, RowFault, Scores,
};
use crate::simd::{self, Source};

thread_local! {
    /// Each thread has its own buffers, so that memory grows with the threads and not with the batch. They are taken
    /// out while in use, so that a stage of the caller's can sample too.
    pub(super) static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
    /// The buffers for a job's second row.
    pub(super) static SECOND_SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
}

/// The state on which the primitives act.
pub(super) struct Machine<'a> {
    pub(super) row: Row<'a>,
    /// The logits of the job's second row, if it has one.
    second_row: Option<Source<'a>>,
    /// The first token whose logit is NaN in the model's own row.
    scanned_nan: Option<u32>,
    /// A token whose logit is NaN in the row as it now stands. It fails the job unless a repair comes next.
    unrepaired_nan: Option<u32>,
    pub(super) normalizer: Normalizer,
    /// The answers so far.
    drawn: Drawn,
    /// The row's mass, if the last primitive found it.
    known_mass: Option<f64>,
    /// Whether the row has no survivor, and so nothing to cut. The raw row of a forced token can be empty.
    is_empty: bool,
    /// Once this is set, the rest of the program is skipped.
    fault: Option<RowFault>,
}

/// Runs `job` on the row `source`. `second_row` has the logits of the job's second row, if it names one.
pub(super) fn run(
    source: Source<'_>,
    second_row: Option<Source<'_>>,
    job: &Job<'_>,
    goal: Goal,
) -> Outcome {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let (row, scanned_nan) = Row::scan(simd::level::current(), source, &mut scratch);
    let mut machine = Machine { second_row, scanned_nan, ..Machine::new(row) };
    job.lower(goal, &mut |op| machine.run(op));
    let outcome = machine.fault.map_or(Ok(machine.drawn), Err);
    SCRATCH.set(Some(scratch));
    outcome
}

impl<'a> Machine<'a> {
    /// Returns a machine for a row that has no NaN and no second row.
    #[inline(always)]
    pub(super) fn new(row: Row<'a>) -> Self {
        Self {
            row,
            second_row: None,
            scanned_nan: None,
            unrepaired_nan: None,
            normalizer: Normalizer::default(),
            drawn: Drawn::default(),
            known_mass: None,
            is_empty: false,
            fault: None,
        }
    }

    /// Lends the row for a change that is no [`Op`], and forgets the mass that the change outdates.
    pub(super) fn row_to_change(&mut self) -> &mut Row<'a> {
        self.known_mass = None;
        &mut self.row
    }

    #[inline(never)]
    pub(super) fn run(&mut self, op: Op<'a>) {
        if let Some(token) = self.unrepaired_nan
            && !op.accepts_nan()
        {
            self.fault.get_or_insert(RowFault::NaN(token));
        }
        if self.fault.is_some() {
            return;
        }
        let row = &mut self.row;
        let known_mass = self.known_mass.take();
        match op {
            Op::Restart => {
                row.restart();
                self.unrepaired_nan = self.scanned_nan;
            }
            Op::Repair => {
                row.repair();
                self.unrepaired_nan = None;
            }
            Op::Effect(effect) => self.apply(effect),
            Op::Force(token) => row.force(token),
            Op::Mask(allowed, bitmask) => row.allow_only(allowed, bitmask),
            Op::Edit(edits) => row.edit(edits),
            Op::ResolveInfinities { needs_token } => {
                self.is_empty = row.resolve_infinities() == f32::NEG_INFINITY;
                if self.is_empty && needs_token {
                    self.fault = Some(RowFault::NoToken);
                }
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
                row.remove_leaders(probability, min_keep, &|id| spared.binary_search(&id).is_ok());
            }
            Op::Custom(stage) => self.fault = row.hand_to(&stage.change).err(),
            Op::Measure(Precision::None) => self.normalizer = Normalizer::default(),
            Op::Measure(Precision::Quick) => {
                self.normalizer = Normalizer::new(row.max(), || row.quick_mass())
            }
            Op::Measure(Precision::Exact) => {
                let mass = known_mass.unwrap_or_else(|| row.mass());
                self.known_mass = Some(mass);
                self.normalizer = Normalizer::new(row.max(), || mass);
            }
            Op::Draw(key) => self.drawn.token = row.draw(key),
            Op::ReportEntropy => self.drawn.entropy = row.entropy() as f32,
            Op::ListSurvivors { only_token: true } => {
                self.drawn.survivors = Some(vec![self.drawn.token])
            }
            Op::ListSurvivors { .. } => self.drawn.survivors = Some(row.list_all().ids.clone()),
            Op::Try(..) | Op::Stand => unreachable!("the router weighs drafts on written rows"),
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
            Op::KeepRow { only_token } => self.keep_row(only_token),
            Op::WriteRow => self.write_row(),
        }
    }

    #[inline(never)]
    fn apply(&mut self, effect: &Effect) {
        if effect.phase() == Phase::Start {
            self.apply_at_start(effect);
        } else if let Some(token) = self.row.apply(effect, None) {
            self.drawn.token = token;
        }
    }

    /// Applies an effect to the model's own row, which may hold a NaN, beside the second row if there is one.
    fn apply_at_start(&mut self, effect: &Effect) {
        let mut scratch = SECOND_SCRATCH.take().unwrap_or_default();
        let mut second_row = None;
        if let Some(source) = self.second_row {
            let (row, nan) = Row::scan(simd::level::current(), source, &mut scratch);
            second_row = Some(row);
            self.unrepaired_nan = self.unrepaired_nan.or(nan);
        }
        if self.unrepaired_nan.is_some() {
            // An effect of the phase `Start` takes a softmax, which one NaN makes NaN throughout. So the row gets the
            // zeros that a repair would make of that, and fails if no repair follows.
            self.row.map_every_token(|_| 0.0);
        } else {
            self.row.apply(effect, second_row.as_mut());
        }
        SECOND_SCRATCH.set(Some(scratch));
    }

    #[inline(never)]
    fn list(&mut self, Listing { top, named, .. }: Listing<'_>) {
        let value = self.row.logit(self.drawn.token);
        let scores = Scores {
            value,
            rank: self.row.rank_of(value) as u32,
            named: named.iter().map(|&id| (id, self.row.logit(id))).collect(),
            top: self.row.leaders(top),
        };
        self.drawn.scores = Some(scores.finish(self.normalizer));
    }

    #[inline(never)]
    fn keep_row(&mut self, only_token: bool) {
        let vocab_size = self.row.vocab_size;
        self.drawn.kept_row = Some(match self.row.as_list() {
            _ if only_token => KeptRow::listed(vec![self.drawn.token], vec![0.0], vocab_size),
            Some(list) => KeptRow::listed(list.ids.clone(), list.logits.clone(), vocab_size),
            None => KeptRow::whole(self.row.to_vec()),
        });
    }

    #[inline(never)]
    fn write_row(&mut self) {
        let logits = self.row.to_vec();
        // Making a tensor of a vector on the CPU cannot fail.
        self.drawn.row = Tensor::from_vec(logits, self.row.vocab_size, &Device::Cpu).ok();
    }
}
