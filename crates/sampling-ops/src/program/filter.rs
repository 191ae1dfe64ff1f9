//! A call of the filters, as a program for each row.
//!
//! A filter runs the [primitives](Op) of a step, but differs from a step in four ways:
//!
//! - Its result stays on the device, so nothing can fail. A NaN counts as a removed token, and is put
//!   back in the result. A row with no survivor goes through unchanged.
//! - +∞ need not be resolved first. The tokens that have it then weigh 1 each, and the others 0.
//! - Its ops can come in any order and any number of times, but for the few that [`FilterOp`] says
//!   must come first.
//! - What it knows of a history is in *tables*, which are tensors on the device with an *entry* for
//!   each token. The host never sees their contents, so their edits are primitives of their own.

use candle_core::{Context, Result, Tensor};
use smallvec::SmallVec;

use super::op::Op;
use crate::Error;
use crate::device::is_capturing;
use crate::noise::DrawKey;
use crate::simd::saturate;

/// One primitive of a filter's program.
#[derive(Clone, Copy)]
pub(crate) enum FilterOp<'a> {
    /// Runs a primitive that steps have too. It must change the row or measure it. [`Op::Repair`] can
    /// follow only a [`Guide`](Self::Guide), and [`Op::Mask`] only those two.
    Shared(Op<'a>),
    /// Does what [`Effect::Guide`](super::Effect::Guide) does, with a table as the second row. It must
    /// be the program's first op.
    Guide { unconditional: Table, scale: f32 },
    /// Changes each token's logit by its entry.
    EditByTable(Table, TableRule),
    /// Applies a repetition penalty to each token that is among the first `length` entries of `ids`.
    PenalizeIds { ids: Table, length: usize, penalty: f32 },
    /// Does what [`Op::RemoveLeaders`] does, and spares the tokens whose entries are not 0.
    RemoveLeaders { probability: f32, min_keep: usize, spared: Table },
    /// Plays one round of SynthID's tournament on a row of logprobs, with each token's bit as its entry.
    /// Only the CPU kernel has it.
    PlayRound(Table),
}

/// How a token's entry changes its logit. `kernel/tables.h` has the same rules.
#[derive(Clone, Copy)]
pub(crate) enum TableRule {
    /// An entry of 0 removes the token. Under every other rule, an entry of 0 changes nothing.
    Allow,
    /// Any other entry removes the token.
    Ban,
    /// The entry is added, and −∞ removes the token.
    Bias,
    /// A positive logit is divided by this penalty, and any other is multiplied by it.
    Repetition(f32),
    /// A positive logit is multiplied by this factor, and any other is divided by it.
    Favour(f32),
    /// The entry is a count, and the logit loses `frequency` · count + `presence`.
    Counts { frequency: f32, presence: f32 },
    /// The entry is the length of a repeat, which DRY penalises.
    Repeats { multiplier: f32, base: f32, allowed: f32 },
    /// With this growth g, the logit z becomes z + |z| · (g − 1).
    Grow(f32),
}

impl TableRule {
    /// Whether the rule can remove a token.
    pub(crate) fn can_remove(self) -> bool {
        matches!(self, Self::Allow | Self::Ban | Self::Bias)
    }

    /// Returns the logit of a token with this entry. Only a removal changes an infinite logit, or makes a
    /// finite one infinite.
    #[inline(always)]
    pub(crate) fn apply(self, logit: f32, entry: f32) -> f32 {
        let is_removed = match self {
            Self::Allow => entry == 0.0,
            Self::Ban => entry != 0.0,
            _ => entry == f32::NEG_INFINITY,
        };
        let edited = match self {
            Self::Allow | Self::Ban => logit,
            Self::Bias => logit + entry,
            Self::Repetition(penalty) if logit > 0.0 => logit / penalty,
            Self::Repetition(penalty) => logit * penalty,
            Self::Favour(factor) if logit > 0.0 => logit * factor,
            Self::Favour(factor) => logit / factor,
            Self::Counts { frequency, presence } => logit - (frequency * entry + presence),
            Self::Repeats { allowed, .. } if entry < allowed => logit,
            Self::Repeats { multiplier, base, allowed } => {
                logit - saturate(multiplier * saturate(base.powf(entry - allowed)))
            }
            Self::Grow(growth) => logit + logit.abs() * (growth - 1.0),
        };
        // `&` in place of `&&` leaves no branch, so a loop over this function becomes vector code.
        let kept = if (entry != 0.0) & logit.is_finite() { saturate(edited) } else { logit };
        if is_removed { f32::NEG_INFINITY } else { kept }
    }
}

/// One row of a table. Its entries lie side by side.
#[derive(Clone, Copy)]
pub(crate) struct Table {
    /// The index of the table's tensor in [`FilterCall::tables`].
    pub(crate) tensor: usize,
    /// The index of the row's first entry in that tensor's storage.
    pub(crate) start: usize,
}

/// A table's row for each row of logits.
#[derive(Clone, Copy)]
pub(crate) struct TableRows {
    first: Table,
    /// The distance between two rows, in entries. It is 0 if one row serves all rows of logits.
    stride: usize,
}

impl TableRows {
    pub(crate) fn of_row(self, row: usize) -> Table {
        Table { start: self.first.start + row * self.stride, ..self.first }
    }
}

/// What a call makes of each row, once the row's ops have run.
#[derive(Clone, Copy)]
pub(crate) enum Output<'a> {
    /// The row's logits.
    Logits,
    /// The row's softmax.
    Probabilities,
    /// A token that is drawn with the row's own key, or `NO_TOKEN` for a row with a NaN or no survivor.
    Token(&'a [DrawKey]),
    /// The ids and the logits of this many first ranks, in order.
    Ranks(usize),
    /// The logprobs of the tokens in the first `count` entries of `ids`.
    Logprobs { ids: TableRows, count: usize },
}

impl Output<'_> {
    /// Returns how many floats, and how many ids, the output has for each row.
    pub(crate) fn lengths(self, vocab_size: usize) -> (usize, usize) {
        match self {
            Self::Logits | Self::Probabilities => (vocab_size, 0),
            Self::Token(_) => (0, 1),
            Self::Ranks(count) => (count, count),
            Self::Logprobs { count, .. } => (count, 0),
        }
    }
}

/// The outputs of all the rows, end to end, on the logits' device. A part that the [`Output`] does not
/// have is `None`.
pub(crate) struct Outputs {
    pub(crate) floats: Option<Tensor>,
    pub(crate) ids: Option<Tensor>,
}

impl Outputs {
    /// Returns the floats in `shape`. It fails if the output has none.
    pub(crate) fn floats(&self, shape: &[usize]) -> Result<Tensor> {
        self.floats.as_ref().context("the filter has written no floats")?.reshape(shape)
    }

    /// Returns the ids in `shape`. It fails if the output has none.
    pub(crate) fn ids(&self, shape: &[usize]) -> Result<Tensor> {
        self.ids.as_ref().context("the filter has written no ids")?.reshape(shape)
    }
}

/// The ops of one row.
pub(crate) type FilterProgram<'a> = SmallVec<[FilterOp<'a>; 4]>;

/// The rows of one call, with their programs.
///
/// The kernels check no bounds. So every table must have been checked against the logits, for its
/// shape, dtype and device, before it is [added](Self::add_table).
pub(crate) struct FilterCall<'a> {
    /// A `[rows, vocab]` matrix with at least one row, whose rows are dense.
    pub(crate) logits: Tensor,
    pub(crate) tables: Vec<Tensor>,
    pub(crate) programs: Vec<FilterProgram<'a>>,
}

impl<'a> FilterCall<'a> {
    /// Starts a call on a checked matrix of logits, with an empty program for each row.
    pub(crate) fn new(logits: &Tensor) -> std::result::Result<Self, Error> {
        let programs = vec![FilterProgram::new(); logits.dim(0)?];
        Ok(Self { logits: with_dense_rows("logits", logits)?, tables: Vec::new(), programs })
    }

    /// Returns the index at which a row starts in the storage of the logits.
    pub(crate) fn start_of_row(&self, row: usize) -> usize {
        self.logits.layout().start_offset() + row * self.logits.stride()[0]
    }

    /// Adds a table that is a vector, or a matrix with one row or with one for each row of logits.
    pub(crate) fn add_table(&mut self, table: &Tensor) -> std::result::Result<TableRows, Error> {
        let table = with_dense_rows("a table", table)?;
        let has_own_rows = table.rank() == 2 && table.dim(0)? > 1;
        let stride = if has_own_rows { table.stride()[0] } else { 0 };
        let first = Table { tensor: self.tables.len(), start: table.layout().start_offset() };
        self.tables.push(table);
        Ok(TableRows { first, stride })
    }

    /// Appends to each row's program the op that `op_of_row` gives for that row, if it gives one.
    pub(crate) fn push(&mut self, op_of_row: impl Fn(usize) -> Option<FilterOp<'a>>) {
        for (row, program) in self.programs.iter_mut().enumerate() {
            program.extend(op_of_row(row));
        }
    }
}

/// Returns `tensor` itself if the values of each row lie side by side, and otherwise a copy in which
/// they do. Errors call the tensor `name`.
fn with_dense_rows(name: &'static str, tensor: &Tensor) -> std::result::Result<Tensor, Error> {
    let is_dense = tensor.stride().last() == Some(&1) || tensor.dims().last() == Some(&1);
    if is_dense {
        return Ok(tensor.clone());
    }
    // candle's copy uploads its strides, which a graph would read again from freed memory.
    if is_capturing(tensor.device())? {
        let expected = "contiguous in its last dimension while a CUDA graph is captured".to_owned();
        return Err(Error::shape(name, tensor.dims(), expected));
    }
    Ok(tensor.force_contiguous()?)
}

/// A kernel that runs filters.
pub(crate) trait FilterKernel {
    /// Whether the kernel has [`FilterOp::PlayRound`].
    fn plays_rounds(&self) -> bool {
        true
    }

    /// Whether `call` can take one more filter, of up to two ops, and with a table if `adds_table`.
    fn has_room(&self, _call: &FilterCall<'_>, _adds_table: bool) -> bool {
        true
    }

    /// Runs each row's program, and does not wait for a device.
    fn filter(&self, call: &FilterCall<'_>, output: Output<'_>) -> Result<Outputs>;
}
