//! Counting the work of a request's masks, which only shows once they are made.
//!
//! A grammar's budgets bound one mask. The meter bounds all that a request's samples make for one step.

use std::sync::{Mutex, PoisonError};

use sampling_params::SamplingParams;

use super::samples_of;

/// A step asks the meter at most this often for each sample: for a mask in advance, for the mask, and for the token.
/// A caller can prepare the masks once more.
const READINGS_IN_A_STEP: usize = 4;

/// The meter of one request, which its samples share.
#[derive(Debug)]
pub(crate) struct Meter {
    /// The work that the masks of one step can take. `u64::MAX` is no limit.
    allowance: u64,
    sample_count: usize,
    /// `None` outside the steps of a group. A sample that is stepped alone has the whole allowance for each mask.
    step: Mutex<Option<StepSoFar>>,
}

#[derive(Debug, Default)]
struct StepSoFar {
    /// The work that the request's grammars had done before the step. It is known from the first reading on.
    earlier_grammar_work: Option<u64>,
    /// The work on the markup of thinking and calls, which the grammars do not count.
    markup_work: u64,
    readings: usize,
}

impl Meter {
    pub(crate) fn new(allowance: u64, params: &SamplingParams) -> Self {
        Self { allowance, sample_count: samples_of(params).1, step: Mutex::new(None) }
    }

    /// Whether the samples have to share the allowance. A request of one sample has all of it for each mask.
    fn is_shared(&self) -> bool {
        self.allowance < u64::MAX && self.sample_count > 1
    }

    /// Starts to count for a new step of the request's group.
    #[inline]
    pub(crate) fn start_step(&self) {
        if self.is_shared() {
            *self.step.lock().unwrap_or_else(PoisonError::into_inner) = Some(StepSoFar::default());
        }
    }

    /// Returns the work that is left for this step, and fails if there is none. `grammar_work` gives all that the
    /// request's grammars have ever done.
    pub(crate) fn work_left(&self, grammar_work: impl FnOnce() -> u64) -> Result<u64, String> {
        if !self.is_shared() {
            return Ok(self.allowance);
        }
        let grammar_work = grammar_work();
        let mut step = self.step.lock().unwrap_or_else(PoisonError::into_inner);
        // Nothing tells the meter that a group's step is over, but readings past these cannot belong to it.
        step.take_if(|step| step.readings >= READINGS_IN_A_STEP * self.sample_count);
        let Some(step) = &mut *step else { return Ok(self.allowance) };
        step.readings += 1;
        let earlier = *step.earlier_grammar_work.get_or_insert(grammar_work);
        let spent = grammar_work.saturating_sub(earlier) + step.markup_work;
        self.allowance.checked_sub(spent).ok_or_else(|| self.refusal())
    }

    pub(crate) fn add_markup_work(&self, work: u64) {
        if self.is_shared()
            && let Some(step) = &mut *self.step.lock().unwrap_or_else(PoisonError::into_inner)
        {
            step.markup_work += work;
        }
    }

    /// The message for a step that is past the allowance.
    pub(crate) fn refusal(&self) -> String {
        let Self { allowance, sample_count, .. } = self;
        format!(
            "it is too costly: the masks of the request's {sample_count} sample(s) take more than the {allowance} units of work that are left for a step"
        )
    }
}
