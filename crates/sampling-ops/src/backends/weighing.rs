//! Trials of drafted tokens, for the back ends that do not run them.
//!
//! The back end first writes out the row that a job on trial would draw from. The host weighs the
//! drafted token against that row, which *settles* the job into one with no trial. The back end
//! then runs the settled job, to find whatever else it wants to know about its token.
//!
//! Throughout, p is the distribution that the job would draw from, and q is the draft's.

use std::num::NonZeroU32;

use candle_core::{DType, Device, Tensor};

use crate::noise::DrawKey;
use crate::program::{
    Backend, Drawn, Excess, Few, Goal, Job, Outcome, Primitive, RowFault, Standing, Trial,
    Weighted, split,
};
use crate::simd::{self, exp};
use crate::{Error, Logits};

/// A wrapper that lets the back end `B` take jobs with trials too.
pub(crate) struct Weighing<B>(pub(crate) B);

impl<B: Backend> Backend for Weighing<B> {
    fn supports(&self, primitive: Primitive) -> bool {
        self.0.supports(primitive)
    }

    #[inline]
    fn run(
        &self,
        logits: &Logits<'_>,
        jobs: &[Job<'_>],
        goal: Goal,
    ) -> Result<Few<Outcome>, Error> {
        if goal == Goal::Row || jobs.iter().all(|job| job.trial.is_none()) {
            return self.0.run(logits, jobs, goal);
        }
        run_trials(&self.0, logits, jobs)
    }
}

/// Runs a batch in which at least one job has a trial.
#[inline(never)]
fn run_trials(
    backend: &dyn Backend,
    logits: &Logits<'_>,
    jobs: &[Job<'_>],
) -> Result<Few<Outcome>, Error> {
    let on_trial: Vec<Job<'_>> = jobs.iter().filter(|job| job.trial.is_some()).copied().collect();
    let mut written_rows = backend.run(logits, &on_trial, Goal::Row)?.into_iter();
    let mut settled = Few::new();
    for job in jobs {
        let written = if job.trial.is_some() { written_rows.next() } else { None };
        settled.push(match written {
            Some(Ok(Drawn { row: Some(row), .. })) => Target::new(&row)?.settle(job, backend)?,
            Some(Err(fault)) => Err(fault),
            _ => Ok(Settled::new(*job)),
        });
    }
    split(settled, Result::is_ok, |&is_ok, settled| {
        if !is_ok {
            return Ok(settled.into_iter().filter_map(Result::err).map(Err).collect());
        }
        let settled: Vec<Settled<'_>> = settled.into_iter().flatten().collect();
        let jobs: Vec<Job<'_>> = settled.iter().map(|settled| settled.job).collect();
        let outcomes = backend.run(logits, &jobs, Goal::Token)?.into_iter().zip(settled);
        let answered = |(outcome, Settled { standing, excess, .. }): (Outcome, Settled<'_>)| {
            Ok(Drawn { standing, excess, ..outcome? })
        };
        Ok(outcomes.map(answered).collect())
    })
}

/// A job with no trial left in it.
struct Settled<'a> {
    job: Job<'a>,
    /// The standing of the job's token, if its trial asked for that and the token survives.
    standing: Option<Standing>,
    /// The excess over the draft, if the trial asked for that.
    excess: Option<Excess>,
}

impl<'a> Settled<'a> {
    fn new(job: Job<'a>) -> Self {
        Self { job: Job { trial: None, ..job }, standing: None, excess: None }
    }
}

/// The distribution p that a job would draw from.
struct Target {
    /// The job's written row, with −∞ for the removed tokens.
    logits: Vec<f32>,
    /// For each token, the exponential of its logit less the row's maximum.
    weights: Vec<f32>,
    /// The sum of `weights`.
    mass: f64,
}

impl Target {
    /// Reads a written row back to the host. The row must have a survivor.
    fn new(row: &Tensor) -> Result<Self, Error> {
        let level = simd::level::current();
        let logits = values_on_host(row)?;
        let mut weights = Vec::new();
        exp::weights(level, &logits, simd::max(level, &logits), &mut weights);
        Ok(Self { mass: simd::sum(level, &weights), logits, weights })
    }

    /// Runs the job's trial. The inner error is the fault of this job alone, whose draft is not a
    /// distribution.
    ///
    /// Rejection sampling accepts the drafted token if u · q < p for a uniform number u. Otherwise
    /// it draws from the excess, as the trial of a residual always does. The settled job is given the
    /// token that results. If no token has any excess, the job is given none, and so draws from p itself.
    fn settle<'a>(
        &self,
        job: &Job<'a>,
        backend: &dyn Backend,
    ) -> Result<Result<Settled<'a>, RowFault>, Error> {
        let Some(Weighted { token, probabilities, weight }) = job.trial.and_then(Trial::weighted)
        else {
            let standing = job.given.and_then(|token| self.standing(token));
            return Ok(Ok(Settled { standing, ..Settled::new(*job) }));
        };
        let draft = match probabilities.map(DraftValues::read).transpose()? {
            Some(Ok(values)) => Some(values),
            Some(Err(fault)) => return Ok(Err(fault)),
            None => None,
        };
        let q = |id: u32| {
            draft.as_ref().map_or(f64::from(id == token), |draft| draft.probability_of(id))
        };
        // Most of a row has usually been removed, and a token with no weight has no excess.
        let excess_of = |(id, &own_weight): (u32, &f32)| {
            if own_weight == 0.0 {
                0.0
            } else {
                (weight * self.probability_of(id) - q(id)).max(0.0)
            }
        };
        let excesses = (0..).zip(&self.weights).map(excess_of);
        // A token that is no survivor may be past the end of the draft, so its q is never read.
        let (own_p, own_q) =
            self.survivor(token).map_or((0.0, 1.0), |_| (self.probability_of(token), q(token)));

        if let Some(Trial::Excess(_)) = job.trial {
            let excess = Some(Excess::new(excesses.sum(), own_p, own_q));
            return Ok(Ok(Settled { excess, ..Settled::new(*job) }));
        }
        let is_accepted = matches!(job.trial, Some(Trial::Rejection(..)))
            && job.key.acceptance_uniform() * own_q < own_p;
        let key = job.key.for_residual();
        let given = if is_accepted {
            Some(token)
        } else {
            // Dividing by the weight keeps a small excess within the range of an f32.
            let logit_of = |excess: f64| {
                if excess > 0.0 { ((excess / weight) as f32).ln() } else { f32::NEG_INFINITY }
            };
            draw_from(&excesses.map(logit_of).collect::<Vec<f32>>(), key, backend)?
        };
        Ok(Ok(Settled::new(Job { given, key, ..*job })))
    }

    fn probability_of(&self, id: u32) -> f64 {
        f64::from(self.weights[id as usize]) / self.mass
    }

    /// Returns a token's logit, or `None` if the token has been removed or is past the vocabulary.
    fn survivor(&self, token: u32) -> Option<f32> {
        self.logits.get(token as usize).copied().filter(|logit| logit.is_finite())
    }

    /// Returns a token's rank and the probability of the ranks before it, or `None` if the token
    /// does not survive.
    fn standing(&self, token: u32) -> Option<Standing> {
        let own = self.survivor(token)?;
        let mut rank = NonZeroU32::MIN;
        let mut share = 0.0;
        for (id, &logit) in (0..).zip(&self.logits) {
            if logit > own || (logit == own && id < token) {
                rank = rank.saturating_add(1);
                share += self.probability_of(id);
            }
        }
        Some(Standing { rank, share_before: share as f32 })
    }
}

/// Draws from one row with no masks or stages. It returns `None` if the row has no survivor.
fn draw_from(logits: &[f32], key: DrawKey, backend: &dyn Backend) -> Result<Option<u32>, Error> {
    let rows = Logits::f32(logits, logits.len()).checked(logits.len())?;
    let outcome = backend.run(&rows, &[Job::plain(0, &[], key)], Goal::Token)?.remove(0);
    Ok(outcome.ok().map(|drawn| drawn.token))
}

/// Copies a vector to the host, in f32.
fn values_on_host(row: &Tensor) -> Result<Vec<f32>, Error> {
    // Reading back a view of a GPU's tensor would copy all of its backing storage.
    let on_host = if row.device().is_cpu() {
        row.clone()
    } else {
        row.force_contiguous()?.to_device(&Device::Cpu)?
    };
    Ok(on_host.to_dtype(DType::F32)?.to_vec1()?)
}

/// A draft's distribution q, on the host.
struct DraftValues {
    /// The probabilities as they were given, which add up to nearly 1.
    values: Vec<f32>,
    /// The sum of `values`. A draft model may give its padding a share, so this is over the whole row.
    sum: f64,
}

impl DraftValues {
    /// Copies a draft's probabilities to the host.
    ///
    /// The outer result fails if `draft` is not a vector, or cannot be read back from its device. The
    /// inner result is the fault of the draft's own row: a probability is negative or NaN, or the sum
    /// is too far from 1.
    fn read(draft: &Tensor) -> Result<Result<Self, RowFault>, Error> {
        let values = values_on_host(draft)?;
        // Unlike `any`, this fold has no early exit, and so runs on vectors.
        let has_negative = values.iter().fold(false, |found, &value| found | (value < 0.0));
        let sum = if has_negative { f64::NAN } else { simd::sum(simd::level::current(), &values) };
        if sum.is_nan() || (sum - 1.0).abs() > f64::from(Trial::SUM_TOLERANCE) {
            return Ok(Err(RowFault::bad_draft(sum as f32)));
        }
        Ok(Ok(Self { values, sum }))
    }

    fn probability_of(&self, id: u32) -> f64 {
        f64::from(self.values[id as usize]) / self.sum
    }
}
