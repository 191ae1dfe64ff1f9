//! Holding a path against the reference.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use candle_core::Tensor;
use proptest::prelude::*;
use proptest::test_runner::TestCaseResult;
use sampling_engine::{RowError, Sample, Sampler, SamplingPath, Stage};

use crate::coverage::Coverage;
use crate::definitions::{self, Expected, Failure, Memory};
use crate::{GONE, Request};

/// Counts the differences that a near-tie excused, and the cases in which each stage mattered.
#[derive(Default)]
pub struct Judge {
    compared: Cell<u32>,
    excused: Cell<u32>,
    effects: RefCell<HashMap<Stage, u32>>,
    /// The effects of the settings that are not stages, if the judge counts those.
    coverage: Option<RefCell<Coverage>>,
}

impl Judge {
    /// A judge that also counts the effects of the settings that only
    /// [full requests](crate::strategies::full_requests) have, which takes it longer.
    pub fn of_full_requests() -> Self {
        Self { coverage: Some(RefCell::default()), ..Self::default() }
    }

    /// Compares one step, or a few if a selector has state to carry.
    pub fn compare(
        &self,
        path: SamplingPath,
        logits: &Tensor,
        request: &Request,
    ) -> TestCaseResult {
        let sampler = Sampler::builder(logits.elem_count()).path(path).build();
        let values = crate::values(logits);
        let (mut request, mut sequence) = (request.clone(), request.sequence(&sampler));
        let mut memory = Memory::new(&request.params);
        let has_state =
            request.params.mirostat.is_some() || request.params.adaptive_target.is_some();

        for _ in 0..if has_state { 3 } else { 1 } {
            self.compared.update(|count| count + 1);
            let unconditional_tokens =
                sequence.unconditional_position().map(|_| sequence.unconditional_tokens_from(0));
            let filtered =
                sampler.filtered_logits_with(logits, [&sequence], &[request.edits()])?.remove(0);
            let sample = sampler.step_with(logits, [&mut sequence], &[request.edits()])?.remove(0);
            prop_assert_eq!(filtered.as_ref().err(), sample.as_ref().err());
            prop_assert_eq!(sampler.last_fallback(), None);
            let expected = match definitions::sample(&values, &request, memory) {
                Ok(expected) => expected,
                Err(Failure { message }) => {
                    let fits = |error: &RowError| error.to_string().starts_with(&message);
                    prop_assert!(sample.as_ref().is_err_and(fits), "{sample:?}, not: {message}");
                    return Ok(());
                }
            };
            for &stage in &expected.effective {
                *self.effects.borrow_mut().entry(stage).or_default() += 1;
            }
            if let Some(coverage) = &self.coverage {
                coverage.borrow_mut().count(&values, &request, memory, &expected);
            }
            prop_assert_eq!(&unconditional_tokens, &expected.unconditional_tokens);

            let (sample, filtered) = (sample?, filtered?.to_vec1::<f32>()?);
            prop_assert!(filtered[sample.token as usize].is_finite(), "drew a removed token");
            if let Some(difference) = difference(&filtered, &expected) {
                return self.excuse(expected.cut_is_near_tie, difference);
            }
            prop_assert_eq!(&sample.sampling_mask, &expected.sampling_mask);
            prop_assert_eq!(sample.entropy.is_some(), expected.entropy.is_some());
            if let Some(difference) = entropy_difference(&sample, &expected) {
                return self.excuse(expected.entropy.is_some_and(|it| it.is_near_tie), difference);
            }
            if sample.token != expected.token {
                return self.excuse(
                    expected.draw_is_near_tie,
                    format!("drew {}, not {}", sample.token, expected.token),
                );
            }
            memory = expected.memory;
            if let Some(mu) = sequence.mirostat_mu()
                && (f64::from(mu) - memory.mu).abs() > memory.mu_error
            {
                return self
                    .excuse(expected.cut_is_near_tie, format!("μ is {mu}, not {}", memory.mu));
            }
            if sample.finish_reason.is_some() {
                break;
            }
            request.output.push(sample.token);
            request.attempt = 0;
        }
        Ok(())
    }

    fn excuse(&self, is_near_tie: bool, difference: String) -> TestCaseResult {
        prop_assert!(is_near_tie, "{difference}");
        self.excused.update(|count| count + 1);
        Ok(())
    }

    /// Near-ties must not hide a fault.
    pub fn assert_excuses_are_rare(&self) {
        let (excused, compared) = (self.excused.get(), self.compared.get());
        println!("{excused} of {compared} steps differed at a near-tie");
        assert!(excused <= 1 + compared / 200);
    }

    /// The cases must have tested every stage.
    pub fn assert_every_stage_had_effect(&self) {
        let effects = self.effects.borrow();
        for stage in Stage::DEFAULT_ORDER {
            assert!(
                effects.get(stage) > Some(&(self.compared.get() / 100)),
                "{stage} in {effects:?}"
            );
        }
    }

    /// The cases must have tested every other setting that changes a row, the draw or a sample.
    ///
    /// # Panics
    ///
    /// A setting had too few effects, or the judge is not [one that counts them](Self::of_full_requests).
    pub fn assert_every_setting_had_effect(&self) {
        let coverage = self.coverage.as_ref().expect("this judge does not count settings");
        coverage.borrow().assert_is_complete(self.compared.get());
    }
}

fn entropy_difference(sample: &Sample, expected: &Expected) -> Option<String> {
    let got = f64::from(sample.entropy?);
    let wanted = expected.entropy?;
    let is_close = (got - wanted.value).abs() <= wanted.error;
    (!is_close).then(|| format!("the entropy is {got}, not {wanted:?}"))
}

fn difference(filtered: &[f32], expected: &Expected) -> Option<String> {
    let survivors: Vec<u32> =
        (0..).zip(filtered).filter(|(_, z)| **z != GONE).map(|(id, _)| id).collect();
    if !survivors.iter().eq(expected.survivors.keys()) {
        let counts = (survivors.len(), expected.survivors.len());
        return Some(format!("other survivors; (kept, expected) = {counts:?}"));
    }
    expected.survivors.iter().find_map(|(&id, range)| {
        let got = f64::from(filtered[id as usize]);
        (!range.contains(&got)).then(|| format!("token {id} has {got}, which is not in {range:?}"))
    })
}
