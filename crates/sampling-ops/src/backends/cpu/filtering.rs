//! Running a [call of the filters](crate::program::filter) on the CPU kernel.

use std::mem::MaybeUninit;

use candle_core::{Device, Result, Tensor, WithDType};

use super::entries::Entries;
use super::machine::{Machine, SCRATCH, SECOND_SCRATCH};
use super::row::Row;
use super::{Cpu, PARALLEL_FROM_LOGITS};
use crate::plain::NO_TOKEN;
use crate::program::by_rank;
use crate::program::filter::{FilterCall, FilterKernel, FilterOp, Output, Outputs, Table};
use crate::program::op::{Op, Precision};
use crate::simd::{self, Source, exp};
use crate::threads;

impl FilterKernel for Cpu {
    #[allow(unsafe_code)]
    fn filter(&self, call: &FilterCall<'_>, output: Output<'_>) -> Result<Outputs> {
        let (rows, vocab_size) = call.logits.dims2()?;
        let (storage, _) = call.logits.storage_and_layout();
        let logits = Entries::of(&storage)?;
        let storages: Vec<_> =
            call.tables.iter().map(|table| table.storage_and_layout().0).collect();
        let tables: Vec<Entries<'_>> =
            storages.iter().map(|storage| Entries::of(storage)).collect::<Result<_>>()?;

        // The floats can be as large as the logits, so clearing them first would cost a further write.
        let (floats_per_row, ids_per_row) = output.lengths(vocab_size);
        let mut floats = Vec::with_capacity(rows * floats_per_row);
        let mut ids = vec![NO_TOKEN; rows * ids_per_row];
        let mut later_floats = &mut floats.spare_capacity_mut()[..rows * floats_per_row];
        let mut later_ids = &mut ids[..];
        let tasks = (0..rows).map(|row| RowOutput {
            row,
            floats: later_floats.split_off_mut(..floats_per_row).unwrap_or_default(),
            ids: later_ids.split_off_mut(..ids_per_row).unwrap_or_default(),
        });
        let run = |task: RowOutput<'_>| {
            let source = logits.slice(call.start_of_row(task.row), vocab_size).as_logits();
            filter_row(source, &tables, &call.programs[task.row], output, task);
        };
        if rows > 1 && rows * vocab_size >= PARALLEL_FROM_LOGITS {
            threads::for_each(tasks, run);
        } else {
            tasks.for_each(run);
        }
        // SAFETY: each row's task has run, and `RowFilter::write` writes all of the task's floats.
        unsafe { floats.set_len(rows * floats_per_row) };

        Ok(Outputs { floats: into_output(floats)?, ids: into_output(ids)? })
    }
}

/// Moves an output into a tensor, or returns `None` if it is empty. `Tensor::new` would copy it.
fn into_output<T: WithDType>(values: Vec<T>) -> Result<Option<Tensor>> {
    let length = values.len();
    (length > 0).then(|| Tensor::from_vec(values, length, &Device::Cpu)).transpose()
}

/// One row's share of a call's outputs.
struct RowOutput<'a> {
    row: usize,
    floats: &'a mut [MaybeUninit<f32>],
    /// The row's ids, which start as [`NO_TOKEN`].
    ids: &'a mut [u32],
}

/// Where a row's result has NaNs. The row itself has removed tokens in their place.
#[derive(Clone, Copy, PartialEq)]
enum Nans {
    Nowhere,
    /// The result has a NaN wherever the caller's logits do.
    AsInSource,
    /// Guidance has met a NaN, which leaves no logprob defined.
    Everywhere,
}

/// A row on its way through a filter's program.
struct RowFilter<'a> {
    machine: Machine<'a>,
    /// The caller's logits.
    source: Source<'a>,
    /// The whole storage of each of the call's tables.
    tables: &'a [Entries<'a>],
    nans: Nans,
}

fn filter_row(
    source: Source<'_>,
    tables: &[Entries<'_>],
    program: &[FilterOp<'_>],
    output: Output<'_>,
    place: RowOutput<'_>,
) {
    let mut scratch = SCRATCH.take().unwrap_or_default();
    let (mut row, first_nan) = Row::scan(simd::level::current(), source, &mut scratch);
    let mut nans = Nans::Nowhere;
    // A repair has to see the NaNs, and takes them away itself.
    let repairs_first = matches!(program, [FilterOp::Shared(Op::Repair), ..]);
    if first_nan.is_some() && !repairs_first {
        row.map_every_token(|logit| if logit.is_nan() { f32::NEG_INFINITY } else { logit });
        nans = Nans::AsInSource;
    }
    let mut filter = RowFilter { machine: Machine::new(row), source, tables, nans };
    for &op in program {
        filter.run(op);
    }
    filter.write(output, place);
    SCRATCH.set(Some(scratch));
}

impl<'a> RowFilter<'a> {
    /// Returns the first `length` entries of a table's row.
    fn entries(&self, table: Table, length: usize) -> Entries<'a> {
        self.tables[table.tensor].slice(table.start, length)
    }

    fn has_survivor(&self) -> bool {
        self.machine.row.max() > f32::NEG_INFINITY
    }

    fn run(&mut self, op: FilterOp<'a>) {
        let vocab_size = self.source.len();
        match op {
            FilterOp::Guide { unconditional, scale } => {
                self.guide(self.entries(unconditional, vocab_size).as_logits(), scale);
            }
            FilterOp::Shared(Op::Repair) => {
                if self.nans == Nans::Everywhere {
                    self.machine.row.map_every_token(|_| 0.0);
                }
                self.machine.row.repair();
                self.nans = Nans::Nowhere;
            }
            _ if !self.has_survivor() => {}
            FilterOp::Shared(op) => self.machine.run(op),
            FilterOp::EditByTable(table, rule) => {
                let entries = self.entries(table, vocab_size);
                self.machine.row_to_change().edit_by_table(entries, rule);
            }
            FilterOp::PenalizeIds { ids, length, penalty } => {
                let ids = self.entries(ids, length);
                self.machine.row_to_change().penalize_ids(ids, length, penalty);
            }
            FilterOp::RemoveLeaders { probability, min_keep, spared } => {
                let spared = self.entries(spared, vocab_size);
                let is_spared = |id: u32| spared.get(id) != 0.0;
                self.machine.row_to_change().remove_leaders(probability, min_keep, &is_spared);
            }
            FilterOp::PlayRound(bits) => {
                let bits = self.entries(bits, vocab_size);
                self.machine.row_to_change().play_round(bits);
            }
        }
    }

    fn guide(&mut self, unconditional: Source<'_>, scale: f32) {
        let mut scratch = SECOND_SCRATCH.take().unwrap_or_default();
        let (mut second, first_nan) =
            Row::scan(simd::level::current(), unconditional, &mut scratch);
        if first_nan.is_some() || self.nans != Nans::Nowhere {
            self.nans = Nans::Everywhere;
        } else {
            self.machine.row.guide(&mut second, scale);
        }
        SECOND_SCRATCH.set(Some(scratch));
    }

    /// Whether the result has a NaN for this token.
    fn is_nan(&self, id: u32) -> bool {
        match self.nans {
            Nans::Nowhere => false,
            Nans::AsInSource => self.source.get(id).is_nan(),
            Nans::Everywhere => true,
        }
    }

    /// Writes the row's output. Every arm writes all of `floats`, which the caller's safety relies on.
    fn write(&mut self, output: Output<'_>, RowOutput { row, floats, ids }: RowOutput<'_>) {
        match output {
            Output::Logits => self.put_nans_back(self.machine.row.write_to(floats)),
            Output::Probabilities => {
                let values = self.machine.row.write_to(floats);
                exp::softmax(simd::level::current(), values, self.machine.row.max());
                self.put_nans_back(values);
            }
            Output::Token(keys) => {
                if self.nans == Nans::Nowhere && self.has_survivor() {
                    self.machine.row.resolve_infinities();
                    ids[0] = self.machine.row.draw(keys[row]);
                }
            }
            Output::Ranks(count) => {
                floats.fill(MaybeUninit::new(f32::NEG_INFINITY));
                let mut leaders = self.machine.row.leaders(count);
                leaders.sort_unstable_by(by_rank);
                for (place, (id, logit)) in leaders.into_iter().enumerate() {
                    ids[place] = id;
                    floats[place].write(logit);
                }
            }
            Output::Logprobs { ids, count } => {
                self.machine.row.resolve_infinities();
                self.machine.run(Op::Measure(Precision::Quick));
                let chosen = self.entries(ids.of_row(row), count);
                for (at, logprob) in floats.iter_mut().enumerate() {
                    logprob.write(match chosen.token(at, self.source.len()) {
                        None => f32::NEG_INFINITY,
                        Some(id) if self.is_nan(id) => f32::NAN,
                        Some(id) => self.machine.normalizer.apply(self.machine.row.logit(id)),
                    });
                }
            }
        }
    }

    fn put_nans_back(&self, values: &mut [f32]) {
        if self.nans == Nans::Nowhere {
            return;
        }
        for (value, id) in values.iter_mut().zip(0..) {
            if self.is_nan(id) {
                *value = f32::NAN;
            }
        }
    }
}
