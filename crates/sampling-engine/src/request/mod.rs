//! A request's settings, compiled once and shared by its sequences.

pub(crate) mod admitted;
pub(crate) mod marking;
mod parts;
pub(crate) mod policy;
mod setup;
mod wants;

use std::sync::Arc;

use sampling_ops::backend::TokenSets;
use sampling_params::plan::Plan;
use sampling_params::{ParamsError, SamplingParams, Warning};

use crate::cost::Cost;
use crate::cost::meter::Meter;
use crate::rules::SettingsInForce;
use crate::rules::banned_strings::BannedStrings;
use crate::rules::dry::Breakers;
use crate::rules::guidance::NegativePrompt;
use crate::rules::masks::MaskRules;
use crate::rules::needs::{Compiled, Need};
use crate::rules::penalties::{WindowShapes, token_sets};
use crate::rules::reasoning::Reasoning;
use crate::rules::stops::StopRules;
use crate::text::speller::Speller;
use crate::text::stop_strings::StopStrings;
use admitted::{Admitted, AnswerPlan};
use parts::Parts;
pub(crate) use setup::Setup;

/// The compiled form of every setting of one request. Nothing in it but its meter changes as tokens arrive.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) setup: Setup,
    /// The parameters, with the sampler's own defaults and overrides applied, but without its watermark.
    pub(crate) params: SamplingParams,
    pub(crate) plan: Plan,
    /// The settings outside the thinking, if the request has `answer_settings`.
    answer: Option<Box<AnswerPlan>>,
    /// The settings that have needs or effects.
    pub(crate) settings: SettingsInForce,
    pub(crate) masks: MaskRules,
    pub(crate) window_shapes: WindowShapes,
    pub(crate) breakers: Breakers,
    pub(crate) banned_strings: Option<BannedStrings>,
    /// The prompt of the second row, if a setting needs such a row.
    pub(crate) negative_prompt: Option<NegativePrompt>,
    pub(crate) parts: Parts,
    /// The count of the work that the masks of the request's samples take in one step.
    pub(crate) meter: Meter,
    pub(crate) reasoning: Reasoning,
    pub(crate) speller: Speller,
    pub(crate) stops: StopRules,
    pub(crate) stop_strings: StopStrings,
    pub(crate) warnings: Vec<Warning>,
    /// Whether its jobs find out nothing besides the token. It is kept so that a plain step need not work it out.
    pub(crate) wants_only_tokens: bool,
}

impl Request {
    /// Validates `params` for a sequence with this prompt, checks their cost, and compiles them.
    pub(crate) fn new(
        setup: &Setup,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Result<Arc<Self>, ParamsError> {
        let admitted = Admitted::new(setup, params, prompt.len())?;
        let work_for_masks = admitted.check_cost(setup, prompt)?;
        Self::compile(setup, admitted, prompt.len(), work_for_masks)
    }

    /// As [`new`](Self::new), for the one sequence of a snapshot. Its request was paid for when it began, so it is not
    /// refused for what its other samples cost.
    pub(crate) fn restored(
        setup: &Setup,
        params: &SamplingParams,
        prompt_len: usize,
    ) -> Result<Arc<Self>, ParamsError> {
        let admitted = Admitted::new(setup, params, prompt_len)?;
        Self::compile(setup, admitted, prompt_len, setup.policy.max_cost.work)
    }

    /// Refuses another prompt, after which the request would cost more than the sampler's limits allow.
    pub(crate) fn check_cost_after(&self, prompt: &[u32]) -> Result<(), ParamsError> {
        if self.setup.policy.max_cost != Cost::UNLIMITED {
            Admitted::new(&self.setup, &self.params, prompt.len())?
                .check_cost(&self.setup, prompt)?;
        }
        Ok(())
    }

    fn compile(
        setup: &Setup,
        admitted: Admitted,
        prompt_len: usize,
        work_for_masks: u64,
    ) -> Result<Arc<Self>, ParamsError> {
        let Admitted { params, marked_params, mut plan, answer, mut stops, mut warnings } =
            admitted;
        let table = setup.table.as_deref();
        let format_markers = setup.tool_format.as_ref().and_then(|format| format.thinking.as_ref());
        let default_markers = format_markers.or(setup.thinking_markers.as_deref());
        let reasoning = Reasoning::new(
            &params,
            default_markers,
            setup.table.as_ref(),
            setup.vocab_size,
            &mut warnings,
        )?;
        let parts = Parts::new(setup, &params, &reasoning, &stops, &mut warnings)?;

        let masks = MaskRules::new(&params, table, reasoning.closing(), &mut plan)?;
        let compiled = Compiled {
            params: marked_params.as_ref().unwrap_or(&params),
            plan: &plan,
            answer_plan: answer.as_ref().map(|answer| &answer.plan),
            has_longer_words: masks.has_longer_words(),
        };
        let settings = SettingsInForce::of(&compiled);
        let mut negative_prompt = None;
        if settings.iter().any(|setting| setting.has(Need::SecondRow)) {
            let own = NegativePrompt::new(&params, table, prompt_len)?;
            if let NegativePrompt::Given(ids) = &own {
                let is_text = params.negative_prompt.is_some();
                let field = if is_text { "negative_prompt" } else { "negative_prompt_ids" };
                stops.share_context_with(field, ids.len())?;
            }
            negative_prompt = Some(own);
        }

        let mut speller = Speller::new(setup.table.clone());
        if params.skip_special_tokens == Some(true) {
            let marker_tokens = parts.layout.iter().flat_map(|layout| layout.marker_tokens());
            speller.skip_special_tokens(marker_tokens, params.stop.as_deref().unwrap_or_default());
        }

        let mut request = Self {
            setup: setup.clone(),
            meter: Meter::new(work_for_masks, &params),
            window_shapes: WindowShapes::new(&compiled),
            breakers: Breakers::new(&compiled, table, &mut warnings),
            banned_strings: BannedStrings::new(&params, table.is_some())?,
            stop_strings: StopStrings::new(&params, table.is_some())?,
            params,
            plan,
            answer,
            settings,
            masks,
            negative_prompt,
            parts,
            reasoning,
            speller,
            stops,
            warnings,
            wants_only_tokens: false,
        };
        request.wants_only_tokens = !request.wants(false).is_any() && !request.is_beam();
        Ok(Arc::new(request))
    }

    pub(crate) fn has_answer_settings(&self) -> bool {
        self.answer.is_some()
    }

    /// The parameters and the plan whose stages run in the answer, or else in the thinking.
    #[inline]
    pub(crate) fn stages(&self, is_answer: bool) -> (&SamplingParams, &Plan) {
        match &self.answer {
            Some(answer) if is_answer => (&answer.params, &answer.plan),
            _ => (&self.params, &self.plan),
        }
    }

    #[inline]
    pub(crate) fn repairs_rows(&self) -> bool {
        self.params.remove_invalid_values == Some(true)
    }

    /// The tokens that its steps single out in a sequence with this prompt, or `None` if there are none.
    pub(crate) fn token_sets(&self, prompt: &[u32]) -> Option<Arc<TokenSets>> {
        token_sets(
            &self.params,
            &[&self.plan, self.stages(true).1],
            self.setup.table.as_deref(),
            self.masks.source(prompt),
        )
    }

    /// Whether the two requests hold their sequences to the same grammar.
    pub(crate) fn has_grammar_of(&self, other: &Self) -> bool {
        let own = &self.params;
        let others = &other.params;
        let has_same_tools = own.tools == others.tools
            && own.tool_choice == others.tool_choice
            && own.parallel_tool_calls == others.parallel_tool_calls;
        let tools_matter = self.parts.has_calls() || other.parts.has_calls();
        own.grammars().eq(others.grammars())
            && own.grammar_triggers == others.grammar_triggers
            && (has_same_tools || !tools_matter)
            && (own.closed_objects == others.closed_objects
                || (own.json_schema.is_none() && own.structural_tag.is_none() && !tools_matter))
    }

    /// Whether the two requests take every output apart in the same way.
    pub(crate) fn has_layout_of(&self, other: &Self) -> bool {
        self.reasoning.markers == other.reasoning.markers
            && self.has_grammar_of(other)
            && self.stops.ending_tokens().is_empty() == other.stops.ending_tokens().is_empty()
            && self.params.repetition_detection == other.params.repetition_detection
    }

    #[inline]
    pub(crate) fn is_beam(&self) -> bool {
        self.params.beam_width > Some(1)
    }

    /// How many extensions a beam search weighs: enough for its width to go on after all that stop.
    pub(crate) fn beam_candidates(&self) -> Option<usize> {
        Some(self.params.beams()?.saturating_mul(1 + self.stops.tokens().len().max(1)))
    }

    /// How many of a search's candidates can come from one beam: its stop tokens, the width that goes on, and as many again that
    /// end otherwise.
    pub(crate) fn candidates_of_each_beam(&self) -> Option<usize> {
        let own = self.params.beams()?.saturating_mul(2).saturating_add(self.stops.tokens().len());
        Some(own.min(self.beam_candidates()?))
    }

    /// Whether its samples are chosen among by their logprobs.
    pub(crate) fn is_ranked(&self) -> bool {
        self.params.best_of.is_some_and(|best_of| best_of > self.params.filled().n)
    }
}
