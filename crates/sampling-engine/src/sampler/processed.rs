//! Jobs whose rows are first changed as a whole: by guidance, by repair, or by the caller's processors.

use candle_core::{DType, Device, Tensor};
use sampling_ops::backend::{
    Drawn, Few, Goal, Job, Outcome, View, Wants, guided_row, log_softmax, repair_row, split,
};

use super::call::Call;
use crate::callbacks::contained;
use crate::sequence::Draws;
use crate::{Error, Logits, RowError, Sequence};

/// A task's job, or why it has none.
pub(super) struct Ready<'a> {
    pub(super) job: Result<Job<'a>, RowError>,
    pub(super) row: usize,
    pub(super) unconditional: Option<Unconditional<'a>>,
    /// The sequence, if its row has yet to be changed.
    pub(super) unprocessed: Option<&'a Sequence>,
    pub(super) only_scores: bool,
}

/// Where the logits after a negative prompt are.
#[derive(Clone, Copy)]
pub(super) enum Unconditional<'a> {
    Row(usize),
    Own(&'a Tensor),
}

impl Call<'_, '_> {
    /// Runs the jobs on processed copies of their rows.
    #[inline(never)]
    pub(super) fn execute_processed(
        &mut self,
        goal: Goal,
        mut ready: Few<Ready<'_>>,
    ) -> Result<Draws, Error> {
        let Some(wire) = &mut self.wire else { return self.execute_copies(goal, ready) };

        // The caller's closures see whole rows, and can fail on one rank alone.
        let (mut rows, count) = (Vec::new(), ready.len());
        for Ready { row, unconditional, .. } in &mut ready {
            let second =
                if let Some(Unconditional::Row(row)) = unconditional { Some(row) } else { None };
            for row in [row].into_iter().chain(second) {
                rows.push(std::mem::replace(row, rows.len()));
            }
        }
        let whole = wire.gather(&self.logits, &rows)?;
        let call = self.sampler.call(Logits::f32(&whole, self.sampler.vocab_size()), &[]);
        Ok(call.and_then(|call| call.execute_copies(goal, ready)).unwrap_or_else(|error| {
            wire.put_off(error);
            (0..count).map(|_| Err(RowError::NoToken)).collect()
        }))
    }

    fn execute_copies(&self, goal: Goal, ready: Few<Ready<'_>>) -> Result<Draws, Error> {
        split(
            ready,
            |ready| ready.only_scores,
            |&only_scores, ready| {
                if !only_scores {
                    return self.draw_from_copies(goal, ready);
                }
                let score = |Ready { job, row, .. }| match job {
                    Ok(job) => Ok(self.run_repaired(Job { row, ..job })?.map_err(RowError::from)),
                    Err(error) => Ok(Err(error)),
                };
                ready.into_iter().map(score).collect()
            },
        )
    }

    fn run_repaired(&self, job: Job<'_>) -> Result<Outcome, Error> {
        let mut values = self.values(job.row)?;
        repair_row(&mut values);
        let row = Logits::f32(&values, values.len()).checked(values.len())?;
        Ok(self.sampler.router.run(&row, &[Job { row: 0, ..job }], Goal::Token)?.remove(0))
    }

    fn values(&self, row: usize) -> Result<Vec<f32>, Error> {
        Ok(self.logits.gather(&[row], &Device::Cpu)?.flatten_all()?.to_vec1()?)
    }

    fn draw_from_copies(&self, goal: Goal, mut ready: Few<Ready<'_>>) -> Result<Draws, Error> {
        // Raw values are the model's own, so they come from the original rows.
        let raw_source = |ready: &Ready<'_>| {
            (ready.row, ready.unprocessed.is_some_and(|it| it.request.repairs_rows()))
        };
        let sources: Vec<(usize, bool)> = ready.iter().map(raw_source).collect();
        let raw_wants: Vec<Wants<'_>> = ready
            .iter()
            .map(|it| it.job.as_ref().map(|job| raw_part(job.wants)).unwrap_or_default())
            .collect();
        let processed = self.process(&mut ready)?;
        let draws = self.sampler.call((&processed).into(), &[])?.execute(goal, ready)?;

        let draws = draws.into_iter().zip(sources.into_iter().zip(raw_wants)).collect();
        #[expect(clippy::type_complexity, reason = "it is taken apart at once")]
        let route = |(draw, ((_, repairs), wants)): &(
            Result<Drawn, RowError>,
            ((usize, bool), Wants<'_>),
        )| {
            (goal == Goal::Token && draw.is_ok() && wants.is_any()).then_some(*repairs)
        };
        split(draws, route, |&repairs, draws| {
            let (draws, sources): (Draws, Vec<_>) = draws.into_iter().unzip();
            let jobs = Vec::from_iter(
                draws
                    .iter()
                    .flatten()
                    .zip(sources)
                    .map(|(drawn, ((row, _), wants))| Job::scoring(row, drawn.token, wants)),
            );
            let raw = match repairs {
                None => return Ok(draws),
                Some(true) => {
                    jobs.iter().map(|&job| self.run_repaired(job)).collect::<Result<_, _>>()?
                }
                Some(false) => self.sampler.router.run(&self.logits, &jobs, goal)?,
            };
            let amended =
                draws.into_iter().flatten().zip(raw).zip(jobs).map(|((drawn, raw), job)| {
                    let Drawn { raw_logprob, scores, entropy, .. } = raw?;
                    let entropy = job.wants.entropy.map_or(drawn.entropy, |_| entropy);
                    Ok(Drawn { raw_logprob, entropy, scores: scores.or(drawn.scores), ..drawn })
                });
            Ok(amended.collect())
        })
    }

    /// A task's row as the processors get it, on the host unless it needs no change there.
    fn first_copy(
        &self,
        ready: &Ready<'_>,
        sequence: &Sequence,
        device: &Device,
    ) -> Result<Tensor, Error> {
        let (own, vocab_size) = ((&self.logits, ready.row), self.sampler.vocab_size());
        let guidance =
            sequence.guidance_scale().zip(ready.unconditional).filter(|_| ready.job.is_ok());
        let mut values = match guidance {
            Some((scale, Unconditional::Row(row))) => {
                Some(guided_row(own, (&self.logits, row), scale)?)
            }
            Some((scale, Unconditional::Own(row))) => {
                Some(guided_row(own, (&Logits::from(row).checked(vocab_size)?, 0), scale)?)
            }
            None => sequence.request.repairs_rows().then(|| self.values(ready.row)).transpose()?,
        };
        values
            .iter_mut()
            .filter(|_| sequence.request.repairs_rows())
            .for_each(|values| repair_row(values));
        let copy = match values {
            Some(values) => {
                Tensor::from_vec(values, (1, vocab_size), &Device::Cpu)?.to_device(device)?
            }
            None => self.logits.gather(&[ready.row], device)?,
        };
        // Like the masks, a beam's processors act on its logprobs. Guidance has already made those.
        Ok(if sequence.request.is_beam() && guidance.is_none() {
            log_softmax(&copy)?
        } else {
            copy
        })
    }

    /// The processed copy of each row, at which the jobs then point. The closures run here, on
    /// the calling thread, as they must not on candle's pool.
    fn process(&self, ready: &mut [Ready<'_>]) -> Result<Vec<Tensor>, Error> {
        let (device, batch_processors) = (self.logits.device(), &self.sampler.processors);
        let sequences: Vec<&Sequence> =
            ready.iter_mut().flat_map(|it| it.unprocessed.take()).collect();
        let first_device = if batch_processors.is_empty() { &Device::Cpu } else { device };
        let copies = ready
            .iter()
            .zip(&sequences)
            .map(|(ready, sequence)| self.first_copy(ready, sequence, first_device));
        let mut copies: Vec<Tensor> = copies.collect::<Result<_, _>>()?;
        if !batch_processors.is_empty() {
            let mut batch = Tensor::cat(&copies, 0)?;
            for processor in batch_processors {
                let processed =
                    contained(|| Ok(processor.0(&batch, &sequences))).map_err(|panic| {
                        candle_core::Error::msg(format!("a batch processor failed: {panic}"))
                    })??;
                if processed.dims() != batch.dims() {
                    let (name, given) = ("a batch processor's result", batch.dims());
                    let expected = format!("{given:?}, as it was given");
                    return Err(Error::shape(name, processed.dims(), expected));
                }
                batch = processed.to_dtype(DType::F32)?;
            }
            copies = (0..ready.len()).map(|row| batch.get(row)).collect::<Result<_, _>>()?;
        }
        for (row, (copy, Ready { job, .. })) in copies.iter_mut().zip(ready).enumerate() {
            if sequences[row].has_processors() {
                // Reading back a view would copy all of its backing storage.
                let mut values = copy.force_contiguous()?.flatten_all()?.to_vec1()?;
                *job =
                    job.clone().and_then(|job| sequences[row].process(&mut values).map(|()| job));
                *copy = Tensor::new(values, &Device::Cpu)?;
            }
            *copy = copy.to_device(device)?;
            job.iter_mut().for_each(|job| (job.row, job.starts_normalized) = (row, false));
        }
        Ok(copies)
    }
}

/// What a job wants to know of the model's own row.
fn raw_part(wants: Wants<'_>) -> Wants<'_> {
    Wants {
        raw_logprob: wants.raw_logprob,
        listing: wants.listing.filter(|listing| listing.view != View::Processed),
        entropy: wants.entropy.filter(|&view| view != View::Processed),
        ..Wants::default()
    }
}
