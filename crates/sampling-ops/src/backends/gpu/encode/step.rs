//! The program of a step's job, or of a question about a shard, as words.

use std::ops::Range;

use smallvec::SmallVec;

use super::super::record::Places;
use super::super::view::Detail;
use super::{Blank, Blanks, Code, Encoder, NO_ID, OnNan, Purpose};
use crate::program::op::Op;
use crate::program::record::{HEADER, LISTING_HEADER};
use crate::program::survey::{Part, Question};
use crate::program::{Effect, Goal, Job};

type Ops<'a> = SmallVec<[Op<'a>; 16]>;

/// Appends the program of `job` to `words`. `places` are those in the job's record.
pub(in super::super) fn encode_job(
    job: &Job<'_>,
    goal: Goal,
    vocab_size: usize,
    places: Places,
    words: &mut Vec<u32>,
) -> Blanks {
    let mut encoder = Encoder { places, ..Encoder::new(words, Purpose::Step, 0..vocab_size) };
    let mut ops = ops_of(job, goal);
    drop_needless_restarts(&mut ops);
    let mut rest = &ops[..];
    loop {
        rest = match rest {
            [] => break,
            [Op::Restart, Op::Effect(Effect::Guide { scale }), later @ ..] => {
                let on_nan = if job.repairs { OnNan::GoOn } else { OnNan::Fail };
                if !job.repairs {
                    // Where both rows have a NaN, the error is to name the one in the job's own row.
                    encoder.restart_own_row(on_nan);
                }
                let second_view = encoder.restart_with_guidance(on_nan, *scale);
                encoder.blanks.push(Blank::SecondView(second_view));
                later
            }
            // The record of such a job has no place for survivors, as its token is the only one.
            [Op::ListSurvivors { only_token: true }, later @ ..] => later,
            [op, later @ ..] => {
                encoder.add(*op);
                later
            }
        };
    }
    encoder.write(Code::End, Detail::Nothing, &[]);
    encoder.blanks
}

/// Appends words that are equal for jobs which do the same to their rows. The ranks of a sharded sampler
/// compare them.
pub fn encode_for_comparison(job: &Job<'_>, goal: Goal, vocab_size: usize, words: &mut Vec<u32>) {
    let mut encoder = Encoder::new(words, Purpose::Comparison, 0..vocab_size);
    for op in ops_of(job, goal) {
        encoder.add(op);
    }
}

/// Lists the ops of a job's program, in the form that the kernel can run.
fn ops_of<'a>(job: &Job<'a>, goal: Goal) -> Ops<'a> {
    let mut ops = Ops::new();
    let mut before_peak = 0;
    job.lower(goal, &mut |op| match op {
        // The kernel keeps no copy of the row, so it runs all that came before the peak again.
        Op::UndoPeak => {
            for earlier in 0..before_peak {
                ops.push(ops[earlier]);
            }
        }
        Op::Peak(_) => {
            before_peak = ops.len();
            ops.push(op);
        }
        _ => ops.push(op),
    });
    ops
}

/// Removes each restart after which the row would be just as it already is, once its infinities have been
/// resolved again. Logprobs at a temperature of 1 then take the row that the token was drawn from.
fn drop_needless_restarts(ops: &mut Ops<'_>) {
    let is_restart =
        |ops: &[Op<'_>]| matches!(ops, [Op::Restart, Op::ResolveInfinities { .. }, ..]);
    // An op that needs moments does not count, as only a view of its own gives it those cheaply.
    let only_reads = |op: &Op<'_>| {
        matches!(op, Op::Draw(_) | Op::Try(..) | Op::Take(_) | Op::Stand)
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
pub(in super::super) fn encode_survey(
    part: &Part<'_>,
    question: &Question,
    window: Range<usize>,
    words: &mut Vec<u32>,
) -> Blanks {
    let Question { wants_masses, leaders, named, least } = question;
    let mut encoder = Encoder::new(words, Purpose::Step, window);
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
    encoder.blanks
}
