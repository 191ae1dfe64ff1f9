//! Trials of drafted tokens, for the back ends that do not run them: the row is written out, and
//! weighed on the host.

use std::num::NonZeroU32;

use candle_core::{DType, Tensor};

use crate::noise::DrawKey;
use crate::program::{
    Backend, Drawn, Few, Goal, Job, Outcome, Primitive, RowFault, Standing, Trial, split,
};
use crate::{Error, Logits};

/// A back end that takes jobs with trials too.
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

#[inline(never)]
fn run_trials(
    backend: &dyn Backend,
    logits: &Logits<'_>,
    jobs: &[Job<'_>],
) -> Result<Few<Outcome>, Error> {
    let on_trial: Vec<Job<'_>> = jobs.iter().filter(|job| job.trial.is_some()).copied().collect();
    let mut rows = backend.run(logits, &on_trial, Goal::Row)?.into_iter();
    let mut settled = Few::new();
    for job in jobs {
        let row = job.trial.and_then(|_| rows.next()).transpose();
        settled.push(match row.map(|drawn| drawn.and_then(|drawn| drawn.row)) {
            Ok(Some(row)) => Target::new(&row)?.settle(job, backend)?,
            Ok(None) => Ok((*job, None)),
            Err(fault) => Err(fault),
        });
    }
    split(settled, Result::is_ok, |&is_ok, settled| {
        if !is_ok {
            return Ok(settled.into_iter().filter_map(|it| it.err().map(Err)).collect());
        }
        let (jobs, standings): (Vec<Job<'_>>, Vec<_>) = settled.into_iter().flatten().unzip();
        let outcomes = backend.run(logits, &jobs, Goal::Token)?.into_iter().zip(standings);
        Ok(outcomes.map(|(outcome, standing)| Ok(Drawn { standing, ..outcome? })).collect())
    })
}

/// A job with no trial left in it, and its token's standing.
type Settled<'a> = Result<(Job<'a>, Option<Standing>), RowFault>;

/// The distribution that a job would draw from.
struct Target {
    logits: Vec<f32>,
    max: f32,
    mass: f64,
}

impl Target {
    /// `row` has a survivor.
    fn new(row: &Tensor) -> Result<Self, Error> {
        let logits: Vec<f32> = row.force_contiguous()?.to_vec1()?;
        let mut target =
            Self { max: logits.iter().copied().fold(f32::MIN, f32::max), logits, mass: 1.0 };
        target.mass = target.logits.iter().map(|&logit| target.probability_of(logit)).sum();
        Ok(target)
    }

    fn settle<'a>(&self, job: &Job<'a>, backend: &dyn Backend) -> Result<Settled<'a>, Error> {
        let plain = Job { trial: None, ..*job };
        let Some(Trial::Rejection(token, draft)) = job.trial else {
            return Ok(Ok((plain, job.given.and_then(|token| self.standing(token)))));
        };
        let draft = match draft.map(draft_probabilities).transpose()?.transpose() {
            Ok(draft) => draft,
            Err(fault) => return Ok(Err(fault)),
        };
        let q = |id: u32| draft.as_ref().map_or(f32::from(id == token), |draft| draft[id as usize]);
        let bar = || job.key.acceptance_uniform() * f64::from(q(token));
        let is_accepted =
            self.survivor(token).is_some_and(|logit| bar() < self.probability_of(logit));
        let key = job.key.for_residual();
        let given = if is_accepted { Some(token) } else { self.draw_residual(q, key, backend)? };
        Ok(Ok((Job { given, key, ..plain }, None)))
    }

    fn probability_of(&self, logit: f32) -> f64 {
        // Most of a row has as a rule been removed.
        if logit == f32::NEG_INFINITY {
            0.0
        } else {
            f64::from((logit - self.max).exp()) / self.mass
        }
    }

    fn survivor(&self, token: u32) -> Option<f32> {
        self.logits.get(token as usize).copied().filter(|logit| logit.is_finite())
    }

    fn standing(&self, token: u32) -> Option<Standing> {
        let own = self.survivor(token)?;
        let ahead = (0..)
            .zip(&self.logits)
            .filter(|&(id, &logit)| logit > own || (logit == own && id < token));
        let (rank, share) = ahead.fold((NonZeroU32::MIN, 0.0), |(rank, share), (_, &logit)| {
            (rank.saturating_add(1), share + self.probability_of(logit))
        });
        Some(Standing { rank, share_before: share as f32 })
    }

    /// A draw from max(p − q, 0), unless that has no mass.
    fn draw_residual(
        &self,
        q: impl Fn(u32) -> f32,
        key: DrawKey,
        backend: &dyn Backend,
    ) -> Result<Option<u32>, Error> {
        let left = |(id, &logit): (u32, &f32)| {
            let excess = self.probability_of(logit) - f64::from(q(id));
            if excess > 0.0 { (excess as f32).ln() } else { f32::NEG_INFINITY }
        };
        let logits: Vec<f32> = (0..).zip(&self.logits).map(left).collect();
        draw_from(&logits, key, backend)
    }
}

/// What block verification needs of one position: max(w · p − q, 0) for each token, where p is the model's
/// distribution, q is the draft's, and w is the weight of the drafted tokens before the position.
pub struct Excess {
    of_tokens: Vec<f64>,
    /// The sum over all the tokens.
    pub total: f64,
    /// p / q of the drafted token. `None` if the model cannot draw that token.
    pub ratio: Option<f64>,
}

impl Excess {
    /// `row` has the logits that the model would draw from. Without the [probabilities](draft_probabilities) of the
    /// `draft`, all of q is on `token`.
    pub fn new(
        row: &Tensor,
        draft: Option<&[f32]>,
        token: u32,
        weight: f64,
    ) -> Result<Self, Error> {
        let target = Target::new(row)?;
        let q =
            |id: u32| f64::from(draft.map_or(f32::from(id == token), |draft| draft[id as usize]));
        let excess_of = |(id, &logit)| (weight * target.probability_of(logit) - q(id)).max(0.0);
        let of_tokens: Vec<f64> = (0..).zip(&target.logits).map(excess_of).collect();
        let p = target.survivor(token).map_or(0.0, |logit| target.probability_of(logit));
        Ok(Self {
            total: of_tokens.iter().sum(),
            of_tokens,
            ratio: (p > 0.0).then(|| p / q(token)),
        })
    }

    /// Draws a token in proportion to its excess. `None` if no token has any.
    pub fn draw(&self, key: DrawKey, backend: &dyn Backend) -> Result<Option<u32>, Error> {
        let total = self.total.max(f64::MIN_POSITIVE);
        let logits: Vec<f32> =
            self.of_tokens.iter().map(|excess| (excess / total).ln() as f32).collect();
        draw_from(&logits, key, backend)
    }
}

/// A plain draw from one row. `None` if the row has no survivor.
fn draw_from(logits: &[f32], key: DrawKey, backend: &dyn Backend) -> Result<Option<u32>, Error> {
    let rows = Logits::f32(logits, logits.len()).checked(logits.len())?;
    let outcome = backend.run(&rows, &[Job::plain(0, &[], key)], Goal::Token)?.remove(0);
    Ok(outcome.ok().map(|drawn| drawn.token))
}

/// A draft's probabilities on the host, scaled to add up to 1, or the fault if they are no distribution.
///
/// A draft model may give its padding a share, so the sum is over the whole row.
pub fn draft_probabilities(draft: &Tensor) -> Result<Result<Vec<f32>, RowFault>, Error> {
    let on_host = draft.force_contiguous()?.to_device(&candle_core::Device::Cpu)?;
    let values: Vec<f32> = on_host.to_dtype(DType::F32)?.to_vec1()?;
    let sum: f64 =
        values.iter().map(|&value| if value >= 0.0 { f64::from(value) } else { f64::NAN }).sum();
    if sum.is_nan() || (sum - 1.0).abs() > f64::from(Trial::SUM_TOLERANCE) {
        return Ok(Err(RowFault::bad_draft(sum as f32)));
    }
    Ok(Ok(values.into_iter().map(|value| (f64::from(value) / sum) as f32).collect()))
}
