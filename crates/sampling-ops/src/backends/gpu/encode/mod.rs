//! A job's program as u32 words. The GPU kernel runs these words, and the ranks of a sharded
//! sampler compare them.
//!
//! Each op is its code, its number of arguments, the [detail](Detail) that it needs of the row, and
//! then its arguments, with floats as their bits. `kernel/program.h` reads them.
//!
//! The arguments of a restart are a [view] of the row, which tells the first launch what to note
//! about each block. The best notes depend on the ops that follow. So the encoder keeps the latest
//! view *open*, and fills it in as it meets those ops.

mod arguments;
pub(super) mod filter;
mod step;

use std::ops::{Range, RangeInclusive};

use smallvec::SmallVec;

use super::record::Places;
use super::view::{self, DETAIL, Detail, EDITS_LENGTH, FORESEEN_LENGTH, TEMPERATURE, VIEW_WORDS};
use crate::program::Effect;
use crate::program::filter::Table;
use crate::program::op::{Cut, Op, Precision};
pub use step::encode_for_comparison;
pub(super) use step::{encode_job, encode_survey};

include!("../kernel/codes.h");

/// The temperatures at which the first launch can weigh a block without overflow.
const SUMMARY_TEMPERATURES: RangeInclusive<f32> = 1e-5..=1e5;
/// The words that come before an op's arguments, which are its code, its number of arguments and the
/// detail that it needs.
const OP_HEADER: usize = 3;
/// The largest top-k whose tokens the kernel is sure to be quicker at listing than at leaving in a wide row.
const MOST_SURELY_LISTED: usize = 128;
/// The word for a token that is absent, or outside the window.
const NO_ID: u32 = u32::MAX;

/// A place in a program that only the launch can fill in.
#[derive(Clone, Copy)]
pub(crate) enum Blank {
    /// A view of the job's own row.
    OwnView(usize),
    /// A view of a step's second row.
    SecondView(usize),
    /// A view of a draft's probabilities.
    DraftView(usize),
    /// A view of a filter's table of logits.
    TableView(usize, Table),
    /// The address and the dtype of a filter's table.
    Table(usize, Table),
    /// The start of this many words of scratch.
    Scratch(usize, usize),
}

/// The blanks of one program.
pub(crate) type Blanks = SmallVec<[Blank; 4]>;

/// What a program's words are for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Step,
    Filter,
    /// The words are only compared with another rank's, so a watermark's are its few settings.
    Comparison,
}

/// What a NaN in a row does to its job.
#[derive(Clone, Copy)]
enum OnNan {
    Fail,
    /// The job goes on, with the token removed until a repair or a filter's output brings it back.
    GoOn,
}

/// Appends the ops of one program to a buffer of words.
struct Encoder<'w> {
    words: &'w mut Vec<u32>,
    purpose: Purpose,
    /// The tokens that the kernel sees. The kernel counts ids from the start of this range.
    window: Range<usize>,
    /// Where the job's record has the answers that come after its listing.
    places: Places,
    /// The latest view. It becomes `None` once an op has shown what the view's summary must note.
    open_view: Option<OpenView>,
    /// The most survivors that the row can have by now.
    most_survivors: usize,
    blanks: Blanks,
}

/// A view that later ops can still add to.
#[derive(Clone, Copy)]
struct OpenView {
    /// The view's place in the words.
    start: usize,
    /// Whether the view has been given its temperature. No mask or edit can be foreseen after that.
    is_divided: bool,
}

impl<'w> Encoder<'w> {
    fn new(words: &'w mut Vec<u32>, purpose: Purpose, window: Range<usize>) -> Self {
        let most_survivors = window.len();
        let (places, blanks) = (Places::default(), Blanks::new());
        Self { words, purpose, window, places, open_view: None, most_survivors, blanks }
    }

    /// Appends a restart with an open view, and returns the view's place.
    fn restart(&mut self, on_nan: OnNan) -> usize {
        let code = match on_nan {
            OnNan::Fail => Code::Restart,
            OnNan::GoOn => Code::RestartBesideNan,
        };
        let start = self.write(code, Detail::Nothing, &view::blank(Detail::Maxima));
        self.open_view = Some(OpenView { start, is_divided: false });
        self.most_survivors = self.window.len();
        start
    }

    /// Appends a restart on the job's own row.
    fn restart_own_row(&mut self, on_nan: OnNan) {
        let view = self.restart(on_nan);
        self.blanks.push(Blank::OwnView(view));
    }

    /// Appends the ops that set the normalizer which turns the row into logprobs.
    fn measure_for_logprobs(&mut self) {
        self.add(Op::ResolveInfinities { needs_token: false });
        self.add(Op::Measure(Precision::Quick));
    }

    /// Appends a restart on the job's own row, and guides that row. It returns the place of the second
    /// row's view.
    ///
    /// Guidance needs the logprobs of both rows. The kernel holds one row at a time, so it first opens
    /// the second row only to measure it, and remembers that row's maximum and mass.
    fn restart_with_guidance(&mut self, on_nan: OnNan, scale: f32) -> usize {
        let second_view = self.restart(on_nan);
        self.measure_for_logprobs();
        self.write(Code::Remember, Detail::Nothing, &[]);

        self.restart_own_row(on_nan);
        self.measure_for_logprobs();
        self.add(Op::Normalize);
        self.write(Code::Guide, Detail::Nothing, &[second_view as u32, scale.to_bits()]);
        second_view
    }

    /// Appends an op, and brings the open view up to date with it.
    fn add(&mut self, op: Op<'_>) {
        match op {
            Op::Restart => return self.restart_own_row(OnNan::Fail),
            Op::Force(_) => self.most_survivors = 1,
            Op::Keep(Cut::Count, count) => self.most_survivors = self.most_survivors.min(count),
            _ => {}
        }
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
    /// A restart opens a view. The first launch can apply the repair, masks and edits that follow it, and
    /// then one division. Resolving the infinities, or taking a token without a draw, leaves the
    /// view open. Any other op closes it, with the detail that this op needs.
    fn plan_view(&mut self, op: Op<'_>, op_start: usize) {
        let Some(view) = self.open_view else { return };
        let foreseen = self.words[view.start + FORESEEN_LENGTH] as usize;
        let is_next = op_start == view.start + VIEW_WORDS + foreseen;
        let can_change = is_next && !view.is_divided;
        match op {
            Op::Mask(..) | Op::Edit(_) if can_change => self.foresee_edit(view.start),
            // A filter's row keeps its NaNs until their repair, so that the third launch can put them back.
            Op::Repair if can_change && self.purpose == Purpose::Step => {
                self.foresee_edit(view.start)
            }
            Op::Divide(temperature)
                if can_change && SUMMARY_TEMPERATURES.contains(&temperature) =>
            {
                self.words[view.start + TEMPERATURE] = temperature.to_bits();
                self.open_view = Some(OpenView { is_divided: true, ..view });
                self.foresee(view.start);
            }
            Op::ResolveInfinities { .. } if is_next => self.foresee(view.start),
            Op::ResolveInfinities { .. } | Op::TakeFirst | Op::Take(_) => {}
            // So many tokens may stay a wide row, from which a draw needs the masses.
            Op::Keep(Cut::Count, count) if count > MOST_SURELY_LISTED => {
                self.close_view(Detail::Masses)
            }
            _ => self.close_view(detail_for(op)),
        }
    }

    /// Makes the latest op one of the foreseen ops of the view at `words[view]`.
    fn foresee(&mut self, view: usize) {
        self.words[view + FORESEEN_LENGTH] = (self.words.len() - view - VIEW_WORDS) as u32;
    }

    /// Has the first launch apply the latest op, a repair, a mask or an edit, to the view at `words[view]`.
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
}

/// Returns what the notes on the blocks of a wide row must tell for `op` to run. With more than
/// `MassBounds`, a row that is a list must be sorted.
fn detail_for(op: Op<'_>) -> Detail {
    match op {
        Op::Keep(Cut::Deviations(_), _) => Detail::Spreads,
        Op::Keep(Cut::Typical(_), _) | Op::DivideByEntropy { .. } => Detail::Moments,
        Op::Keep(Cut::Threshold(threshold), _) if threshold.needs_mean_depth() => Detail::Moments,
        Op::Keep(Cut::Threshold(threshold), _) if threshold.needs_mass() => Detail::Masses,
        Op::Keep(Cut::Mass(_), _) | Op::Measure(Precision::Quick | Precision::Exact) => {
            Detail::Masses
        }
        Op::Peak(_) | Op::RemoveLeaders { .. } | Op::Try(..) | Op::Stand => Detail::Masses,
        // A tournament reads no notes, but its sums need a list to be sorted, as masses do.
        Op::Effect(Effect::PreferFrom(_) | Effect::Tournament { .. }) => Detail::Masses,
        Op::Effect(Effect::KeepRanges(_) | Effect::Favour { .. }) => Detail::Nothing,
        Op::ReportEntropy => Detail::Moments,
        Op::Draw(_) => Detail::MassBounds,
        Op::Restart | Op::Force(_) | Op::Mask(..) | Op::Edit(_) | Op::Repair => Detail::Nothing,
        Op::Take(_)
        | Op::Report(_)
        | Op::ListSurvivors { .. }
        | Op::KeepRow { .. }
        | Op::WriteRow => Detail::Nothing,
        _ => Detail::Maxima,
    }
}
