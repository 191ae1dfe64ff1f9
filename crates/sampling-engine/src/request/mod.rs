//! A request's settings, compiled once and shared by its sequences.

pub(crate) mod policy;

use std::sync::Arc;

use sampling_ops::backend::{Listing, View, Wants};
use sampling_params::plan::Plan;
use sampling_params::{Grammar, LogprobsMode, ParamsError, SamplingParams, TopCount, Warning};

use crate::grammar::{CacheLimits, Compiler, Origin};
use crate::masks::MaskRules;
use crate::masks::breakers::Breakers;
use crate::masks::counts::Window;
use crate::masks::reasoning::Reasoning;
use crate::stopping::{StopRules, StopStrings};
use crate::vocabulary::TokenTable;
use policy::Policy;

/// What a sampler compiles requests against.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) vocab_size: usize,
    pub(crate) table: Option<Arc<TokenTable>>,
    /// There is one with every table.
    pub(crate) compiler: Option<Arc<Compiler>>,
    pub(crate) policy: Policy,
}

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) setup: Setup,
    /// As the policy left them.
    pub(crate) params: SamplingParams,
    pub(crate) plan: Plan,
    pub(crate) masks: MaskRules,
    pub(crate) penalty_window: Option<Window>,
    /// The tokens that may not come again, if none may.
    pub(crate) unique_window: Option<Window>,
    pub(crate) grammar: Option<Arc<dyn Origin>>,
    pub(crate) reasoning: Reasoning,
    pub(crate) breakers: Breakers,
    pub(crate) stops: StopRules,
    pub(crate) stop_strings: StopStrings,
    pub(crate) warnings: Vec<Warning>,
    /// Whether its jobs find out nothing besides the token.
    pub(crate) wants_only_tokens: bool,
}

impl Request {
    pub(crate) fn new(
        setup: &Setup,
        params: &SamplingParams,
        prompt_len: usize,
    ) -> Result<Arc<Self>, ParamsError> {
        let (table, mut warnings) = (setup.table.as_deref(), Vec::new());
        let params = setup.policy.admit(params, setup.vocab_size, &mut warnings)?;
        let mut plan = Plan::compile(&params, setup.vocab_size)?;
        let stops = StopRules::new(&params, setup.policy.context_length);
        stops.check_prompt(prompt_len)?;
        let reasoning = Reasoning::new(&params, table, setup.vocab_size)?;
        let compile = |grammar: Grammar| {
            let compiler =
                setup.compiler.as_ref().ok_or(ParamsError::no_vocabulary(grammar.field()))?;
            let cache = CacheLimits {
                grammars: setup.policy.grammar_cache,
                bytes: setup.policy.grammar_cache_bytes,
            };
            compiler.origin(grammar, stops.ending_tokens(), setup.policy.grammar_budget, cache)
        };
        let grammar = params.grammars().next().map(compile).transpose()?;
        let mut request = Self {
            setup: setup.clone(),
            masks: MaskRules::new(&params, table, reasoning.marker(), &mut plan)?,
            penalty_window: Window::of_penalties(&plan),
            unique_window: (params.no_repeat_ngram_size == Some(1))
                .then(|| Window::whole(setup.vocab_size)),
            breakers: Breakers::new(&params, &plan, table, &mut warnings),
            stop_strings: StopStrings::new(&params, table.is_some())?,
            grammar,
            reasoning,
            params,
            plan,
            stops,
            warnings,
            wants_only_tokens: false,
        };
        let Wants { raw_logprob, untruncated_logprob, .. } = request.wants();
        request.wants_only_tokens = !(raw_logprob || untruncated_logprob || request.is_beam());
        Ok(Arc::new(request))
    }

    /// Empty if there is no vocabulary.
    pub(crate) fn bytes_of(&self, token: u32) -> &[u8] {
        self.setup.table.as_ref().map_or(&[], |table| table.bytes_of(token))
    }

    pub(crate) fn is_beam(&self) -> bool {
        self.params.beam_width > Some(1)
    }

    /// How many extensions a beam search weighs: enough for its width to go on after all that stop.
    pub(crate) fn beam_candidates(&self) -> Option<usize> {
        Some(self.params.beams()?.saturating_mul(1 + self.stops.tokens().len().max(1)))
    }

    /// How many of those can come from one beam: its stop tokens, the width that goes on, and as many again that
    /// end otherwise.
    pub(crate) fn candidates_of_each_beam(&self) -> Option<usize> {
        let own = self.params.beams()?.saturating_mul(2).saturating_add(self.stops.tokens().len());
        Some(own.min(self.beam_candidates()?))
    }

    /// Whether its samples are chosen among by their logprobs.
    pub(crate) fn is_ranked(&self) -> bool {
        self.params.best_of.is_some_and(|best_of| best_of > self.params.filled().n)
    }

    /// What the request wants to know about each output token.
    pub(crate) fn wants(&self) -> Wants<'_> {
        let params = &self.params;
        let listing = params.wants_logprobs().then(|| self.output_listing());
        Wants {
            raw_logprob: listing.is_some() || self.is_ranked(),
            untruncated_logprob: self.stops.watches_for_loops() && !self.is_beam(),
            listing,
        }
    }

    fn output_listing(&self) -> Listing<'_> {
        let params = &self.params;
        let mode = params.logprobs_mode.unwrap_or_default();
        let view = match mode {
            LogprobsMode::RawLogprobs => {
                let when =
                    |flag: Option<bool>, value: f32| if flag == Some(true) { value } else { 1.0 };
                View::Raw {
                    temperature: when(params.temp_scaled_logprobs, self.plan.temperature()),
                    top_p: when(params.top_p_normalized_logprobs, params.filled().top_p),
                }
            }
            LogprobsMode::RawLogits => View::RAW,
            _ => View::Processed,
        };
        let is_normalized =
            matches!(mode, LogprobsMode::RawLogprobs | LogprobsMode::ProcessedLogprobs);
        self.listing(view, is_normalized, params.logprobs)
    }

    /// What it wants to know about each prompt token, if anything.
    pub(crate) fn prompt_wants(&self) -> Option<Wants<'_>> {
        let listing = self.listing(View::RAW, true, Some(self.params.prompt_logprobs?));
        Some(Wants { listing: Some(listing), ..Wants::default() })
    }

    fn listing(&self, view: View, is_normalized: bool, top: Option<TopCount>) -> Listing<'_> {
        let top = top.map_or(0, |top| top.within(self.plan.vocab_size));
        let named = self.params.logprob_token_ids.as_deref().unwrap_or_default();
        Listing { view, is_normalized, top, named }
    }
}
