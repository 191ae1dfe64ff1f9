//! The CPU kernel: one row of logits, read in place, to one token.
//!
//! One pass takes the maximum of each block of 256 tokens ([`blocks`]). A block holds no logit above
//! its maximum, and weighs at most 256 times what that does, so later work can rule out most blocks
//! without reading them again. A truncation leaves a short list ([`candidates`]), on which the
//! remaining stages run. [`row`] hides which of the two forms a row has, [`race`] draws from either,
//! and [`machine`] runs a job's program on it. [`bounded`] makes that row from hidden states.

pub(crate) mod amend;
mod blocks;
mod bounded;
mod candidates;
mod machine;
mod nucleus;
mod race;
mod rank;
mod row;
mod sorted;

use candle_core::Device;

use crate::program::{Backend, Drawn, Few, Goal, Job, Outcome};
use crate::{Error, Logits, threads};

/// With fewer logits than this in the batch, waking another thread takes longer than the work.
const PARALLEL_FROM_LOGITS: usize = 1 << 18;

/// The CPU kernel. The rows that it needs from another device are copied over first.
#[derive(Clone, Copy, Debug)]
pub struct Cpu;

impl Backend for Cpu {
    #[inline]
    fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        if !(logits.device().is_cpu() && logits.is_dense()) {
            return on_copy(logits, jobs, goal);
        }
        let run = |job: &Job<'_>| logits.with_row(job.row, |row| machine::run(row, job, goal));
        Ok(match jobs {
            [job] => Few::from_buf([run(job)]),
            _ => in_parallel(jobs, logits.vocab_size(), &run).into(),
        })
    }
}

#[inline(never)]
fn on_copy(logits: &Logits<'_>, jobs: &[Job<'_>], goal: Goal) -> Result<Few<Outcome>, Error> {
    if let Some((head, hidden)) = logits.as_head().filter(|_| logits.device().is_cpu()) {
        return bounded::run(head, hidden, logits.vocab_size(), jobs, goal);
    }
    let (rows, jobs) = Job::on_copied_rows(jobs);
    let copy = logits.copy(&rows)?.to_device(&Device::Cpu)?;
    let mut outcomes = Cpu.run(&Logits::from(&copy).checked(logits.vocab_size())?, &jobs, goal)?;
    for row in outcomes.iter_mut().flatten().flat_map(|drawn| &mut drawn.row) {
        *row = row.to_device(logits.device())?;
    }
    Ok(outcomes)
}

#[inline(never)]
fn in_parallel(
    jobs: &[Job<'_>],
    columns: usize,
    run: &(dyn Fn(&Job<'_>) -> Outcome + Sync),
) -> Vec<Outcome> {
    // A stage of the caller's may use candle, whose pool cannot be entered from one of its own jobs.
    let has_custom = jobs.iter().any(|job| !job.custom.is_empty());
    if has_custom || jobs.len().saturating_mul(columns) < PARALLEL_FROM_LOGITS {
        return jobs.iter().map(run).collect();
    }
    let mut outcomes = vec![Ok(Drawn::default()); jobs.len()];
    threads::for_each(jobs.iter().zip(&mut outcomes), |(job, outcome)| *outcome = run(job));
    outcomes
}
