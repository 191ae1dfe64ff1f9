//! The first and cheap half of compiling a request, which is enough to tell what the rest would cost.

use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams, Warning};

use super::marking::Marking;
use super::setup::Setup;
use crate::cost::{Cost, Estimate, Workload};
use crate::rules::stops::StopRules;

/// A request whose parameters are valid, and are each within the sampler's limits.
pub(crate) struct Admitted {
    /// The parameters, with the sampler's own defaults and overrides applied, but without its watermark.
    pub(super) params: SamplingParams,
    /// The same with the sampler's watermark, if it has one.
    pub(super) marked_params: Option<SamplingParams>,
    pub(super) plan: Plan,
    pub(super) answer: Option<Box<AnswerPlan>>,
    pub(super) stops: StopRules,
    pub(super) warnings: Vec<Warning>,
}

/// A request's parameters with its `answer_settings` in place, and their plan. Only the plan's stages are used, as the
/// masks are those of the whole request.
#[derive(Debug)]
pub(super) struct AnswerPlan {
    pub(super) params: SamplingParams,
    pub(super) plan: Plan,
}

impl Admitted {
    pub(crate) fn new(
        setup: &Setup,
        params: &SamplingParams,
        prompt_len: usize,
    ) -> Result<Self, ParamsError> {
        let mut warnings = Vec::new();
        let mut params = setup.policy.admit(params, setup.vocab_size, &mut warnings)?;
        let mut marked_params = None;
        if let Some(marking) = &setup.marking {
            Marking::remove_own(&mut params, &mut warnings);
            marked_params = Some(marking.added_to(&params)?);
        }
        let plan = Plan::compile(&params, setup.vocab_size)?;
        let stops = StopRules::new(&params, setup.policy.context_length);
        stops.check_prompt(prompt_len)?;
        let answer = match params.for_answer() {
            Some(params) => Some(Box::new(AnswerPlan {
                plan: Plan::compile(&params, setup.vocab_size)?,
                params,
            })),
            None => None,
        };
        Ok(Self { params, marked_params, plan, answer, stops, warnings })
    }

    pub(crate) fn estimate(&self, setup: &Setup, prompt: &[u32]) -> Estimate {
        let params = self.marked_params.as_ref().unwrap_or(&self.params);
        let answer_plan = self.answer.iter().map(|answer| &answer.plan);
        let has_own_markers =
            params.reasoning_end.is_some() || params.reasoning_end_token_ids.is_some();
        Estimate::of(&Workload {
            params,
            plans: &Vec::from_iter([&self.plan].into_iter().chain(answer_plan)),
            prompt,
            longest_output: self.stops.longest_output(prompt.len()),
            has_markup: has_own_markers
                || setup.thinking_markers.is_some()
                || setup.tool_format.is_some(),
            has_operators_mark: self.marked_params.is_some(),
        })
    }

    /// Refuses a request that is past the sampler's budget after this prompt. Otherwise it returns the work that is left
    /// for the masks of each step.
    pub(crate) fn check_cost(&self, setup: &Setup, prompt: &[u32]) -> Result<u64, ParamsError> {
        let budget = setup.policy.max_cost;
        if budget == Cost::UNLIMITED {
            return Ok(u64::MAX);
        }
        self.estimate(setup, prompt).check(budget)
    }
}
