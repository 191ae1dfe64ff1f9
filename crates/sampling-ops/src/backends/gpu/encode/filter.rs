//! A filter's program for one row, as words. `kernel/filters.h` and `kernel/tables.h` read the ops that
//! only a filter has.

use super::super::LIST_CAPACITY;
use super::super::view::{ADDRESS, BITS, DTYPE, Detail};
use super::{Blank, Blanks, Code, Encoder, NO_ID, OnNan, Purpose};
use crate::program::filter::{FilterOp, Output, Table, TableRule};
use crate::program::op::{Cut, Op, Precision};

/// The most changes that the kernel can keep for one row. `kernel/group.h` has the same number.
pub(crate) const MOST_CHANGES: usize = 64;
/// The size of a change, in words.
const CHANGE_WORDS: usize = 8;
/// The words of a handover that come before its list or its changes.
const HANDED_WORDS: usize = 6;
/// The words that name a table, which are its address and its dtype. They are filled in later.
const BLANK_TABLE: [u32; DTYPE + 1] = [0; DTYPE + 1];

/// What the launch must know of a program that has been appended to its words.
pub(crate) struct EncodedFilter {
    pub(crate) blanks: Blanks,
    /// The place of the arguments of the program's HandOver op, if the third launch is to write the row.
    pub(crate) handover: Option<usize>,
}

/// Appends the program that runs `ops` on row number `row`, and makes its `output`.
pub(crate) fn encode_filter(
    ops: &[FilterOp<'_>],
    output: Output<'_>,
    row: usize,
    vocab_size: usize,
    words: &mut Vec<u32>,
) -> EncodedFilter {
    let mut filter = FilterEncoder {
        encoder: Encoder::new(words, Purpose::Filter, 0..vocab_size),
        handover: None,
        has_resolved: false,
    };
    let later_ops = filter.start(ops, output);
    for &op in later_ops {
        filter.add(op);
    }
    filter.end(output, row);
    EncodedFilter { blanks: filter.encoder.blanks, handover: filter.handover }
}

struct FilterEncoder<'w> {
    encoder: Encoder<'w>,
    /// The place of the arguments of the HandOver op, once the program has one.
    handover: Option<usize>,
    /// Whether the program has resolved its infinities. That op needs the maximum of the row as it is then,
    /// so the first launch must not [apply early](view) a later edit that could remove a token at +∞.
    has_resolved: bool,
}

impl FilterEncoder<'_> {
    /// Opens the row, and applies guidance if the ops begin with it. Returns the ops that are left.
    fn start<'o, 'a>(&mut self, ops: &'o [FilterOp<'a>], output: Output<'_>) -> &'o [FilterOp<'a>] {
        // A draw from a row with a NaN fails, as in a step.
        let on_nan = if let Output::Token(_) = output { OnNan::Fail } else { OnNan::GoOn };
        let [FilterOp::Guide { unconditional, scale }, later_ops @ ..] = ops else {
            self.encoder.restart_own_row(on_nan);
            return ops;
        };
        let second_view = self.encoder.restart_with_guidance(on_nan, *scale);
        self.encoder.blanks.push(Blank::TableView(second_view, *unconditional));
        later_ops
    }

    /// Appends an op that needs no notes, and returns the place of its arguments.
    fn write(&mut self, code: Code, arguments: &[u32]) -> usize {
        self.encoder.write(code, Detail::Nothing, arguments)
    }

    fn add(&mut self, op: FilterOp<'_>) {
        match op {
            FilterOp::Shared(op) => {
                self.has_resolved |= matches!(op, Op::ResolveInfinities { .. });
                self.encoder.add(op);
            }
            FilterOp::EditByTable(table, rule) => self.edit_by_table(table, rule),
            FilterOp::PenalizeIds { ids, length, penalty } => {
                // The op first marks the ids in a bitmask, which is then the table of an ordinary edit.
                let mut edit = edit_words(TableRule::Repetition(penalty));
                edit[DTYPE] = BITS;
                let arguments = [&edit[..], &BLANK_TABLE, &[length as u32]].concat();
                let start = self.write(Code::PenalizeIds, &arguments);
                let bitmask_words = self.encoder.window.len().div_ceil(32);
                self.encoder.blanks.push(Blank::Scratch(start + ADDRESS, bitmask_words));
                self.encoder.blanks.push(Blank::Table(start + edit.len(), ids));
            }
            FilterOp::RemoveLeaders { probability, min_keep, spared } => {
                // `NO_ID` in place of the number of spared tokens says that a table follows.
                let leading = [self.encoder.count_word(min_keep), probability.to_bits(), NO_ID];
                let arguments = [&leading[..], &BLANK_TABLE].concat();
                let start = self.encoder.write(Code::RemoveLeaders, Detail::Masses, &arguments);
                self.encoder.blanks.push(Blank::Table(start + leading.len(), spared));
            }
            FilterOp::Guide { .. } => unreachable!("guidance is only ever a program's first op"),
            FilterOp::PlayRound(_) => unreachable!("the kernel has said that it plays no rounds"),
        }
    }

    /// Appends an edit by a table, which the first launch foresees if it can.
    fn edit_by_table(&mut self, table: Table, rule: TableRule) {
        let is_foreseeable = !(self.has_resolved && rule.can_remove());
        let view = self.encoder.open_view.filter(|view| is_foreseeable && !view.is_divided);
        let start = self.write(Code::EditByTable, &edit_words(rule));
        self.encoder.blanks.push(Blank::Table(start, table));
        if let Some(view) = view {
            self.encoder.foresee_edit(view.start);
            self.encoder.open_view = Some(view);
        }
    }

    /// Appends the ops that make the output of row number `row`, and ends the program.
    fn end(&mut self, output: Output<'_>, row: usize) {
        match output {
            Output::Logits => self.hand_over(false),
            Output::Probabilities => {
                self.encoder.add(Op::Measure(Precision::Exact));
                self.hand_over(true);
            }
            Output::Token(keys) => {
                self.encoder.add(Op::ResolveInfinities { needs_token: true });
                self.encoder.add(Op::Draw(keys[row]));
            }
            Output::Ranks(count) => {
                self.encoder.add(Op::Keep(Cut::Count, count));
                self.write(Code::WriteRanks, &[count as u32]);
            }
            Output::Logprobs { ids, count } => {
                self.encoder.measure_for_logprobs();
                let start =
                    self.write(Code::WriteLogprobs, &[&[count as u32][..], &BLANK_TABLE].concat());
                self.encoder.blanks.push(Blank::Table(start + 1, ids.of_row(row)));
            }
        }
        self.write(Code::End, &[]);
    }

    /// Appends the op that leaves the row to the third launch.
    fn hand_over(&mut self, wants_softmax: bool) {
        let start = self.write(Code::HandOver, &[0, wants_softmax.into()]);
        let list_words = 2 * self.encoder.window.len().min(LIST_CAPACITY);
        let length = HANDED_WORDS + list_words.max(MOST_CHANGES * CHANGE_WORDS);
        self.encoder.blanks.push(Blank::Scratch(start, length));
        self.handover = Some(start);
    }
}

/// Returns the arguments of an edit by a table: a blank table, the rule's number, and its three values.
fn edit_words(rule: TableRule) -> [u32; 7] {
    let (number, values) = match rule {
        TableRule::Allow => (0, [0.0; 3]),
        TableRule::Ban => (1, [0.0; 3]),
        TableRule::Bias => (2, [0.0; 3]),
        TableRule::Repetition(penalty) => (3, [penalty, 0.0, 0.0]),
        TableRule::Favour(factor) => (4, [factor, 0.0, 0.0]),
        TableRule::Counts { frequency, presence } => (5, [frequency, presence, 0.0]),
        TableRule::Repeats { multiplier, base, allowed } => (6, [multiplier, base, allowed]),
        TableRule::Grow(growth) => (7, [growth, 0.0, 0.0]),
    };
    let [first, second, third] = values.map(f32::to_bits);
    [0, 0, 0, number, first, second, third]
}
