//! A request's settings, compiled once and shared by its sequences.

use std::sync::Arc;

use sampling_ops::backend::{Listing, View, Wants};
use sampling_params::plan::Plan;
use sampling_params::{Grammar, LogprobsMode, ParamsError, SamplingParams, TopCount, Warning};

use crate::breakers::Breakers;
use crate::guide::{Compiler, Origin};
use crate::masks::MaskRules;
use crate::policy::Policy;
use crate::reasoning::Reasoning;
use crate::stopping::{LoopStopper, StopRules, StopStrings};
use crate::vocabulary::lexicon::Lexicon;

/// What a sampler compiles requests against.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) vocab_size: usize,
    pub(crate) lexicon: Option<Arc<Lexicon>>,
    /// There is one with every lexicon.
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
    pub(crate) grammar: Option<Arc<dyn Origin>>,
    pub(crate) reasoning: Reasoning,
    pub(crate) breakers: Breakers,
    pub(crate) stops: StopRules,
    pub(crate) stop_strings: StopStrings,
    pub(crate) loop_stopper: Option<LoopStopper>,
    pub(crate) warnings: Vec<Warning>,
}

impl Request {
    pub(crate) fn new(
        setup: &Setup,
        params: &SamplingParams,
        prompt_len: usize,
    ) -> Result<Arc<Self>, ParamsError> {
        let (lexicon, mut warnings) = (setup.lexicon.as_deref(), Vec::new());
        let params = setup.policy.admit(params, setup.vocab_size, &mut warnings)?;
        let plan = Plan::compile(&params, setup.vocab_size)?;
        let stops = StopRules::new(&params, setup.policy.context_length);
        stops.check_prompt(prompt_len)?;
        let reasoning = Reasoning::new(&params, lexicon, setup.vocab_size)?;
        let compile = |grammar: Grammar| {
            let compiler =
                setup.compiler.as_ref().ok_or(ParamsError::no_vocabulary(grammar.field()))?;
            compiler.origin(grammar, stops.ending_tokens(), setup.policy.grammar_cache)
        };
        let grammar = params.grammars().next().map(compile).transpose()?;
        Ok(Arc::new(Self {
            setup: setup.clone(),
            masks: MaskRules::new(&params, lexicon, reasoning.marker())?,
            breakers: Breakers::new(&params, &plan, lexicon, &mut warnings),
            stop_strings: StopStrings::new(&params, lexicon.is_some())?,
            loop_stopper: LoopStopper::new(&params),
            grammar,
            reasoning,
            params,
            plan,
            stops,
            warnings,
        }))
    }

    /// Empty if there is no vocabulary.
    pub(crate) fn bytes_of(&self, token: u32) -> &[u8] {
        self.setup.lexicon.as_ref().map_or(&[], |lexicon| lexicon.bytes_of(token))
    }

    pub(crate) fn is_beam(&self) -> bool {
        self.params.beams().is_some()
    }

    /// How many extensions a beam search weighs: enough for its width to go on after all that stop.
    pub(crate) fn beam_candidates(&self) -> Option<usize> {
        Some(self.params.beams()?.saturating_mul(1 + self.stops.tokens().len().max(1)))
    }

    /// Whether its samples are chosen among by their logprobs.
    pub(crate) fn is_ranked(&self) -> bool {
        self.params.best_of.unwrap_or(1) > self.params.n.unwrap_or(1)
    }

    /// What the request wants to know about each output token.
    pub(crate) fn wants(&self) -> Wants<'_> {
        let params = &self.params;
        let mode = params.logprobs_mode.unwrap_or_default();
        let view = match mode {
            LogprobsMode::RawLogprobs => {
                let when =
                    |flag: Option<bool>, value: f32| if flag == Some(true) { value } else { 1.0 };
                View::Raw {
                    temperature: when(params.temp_scaled_logprobs, self.plan.temperature()),
                    top_p: when(params.top_p_normalized_logprobs, params.top_p.unwrap_or(1.0)),
                }
            }
            LogprobsMode::RawLogits => View::RAW,
            _ => View::Processed,
        };
        let is_normalized =
            matches!(mode, LogprobsMode::RawLogprobs | LogprobsMode::ProcessedLogprobs);
        let listing =
            params.wants_logprobs().then(|| self.listing(view, is_normalized, params.logprobs));
        Wants {
            raw_logprob: listing.is_some() || self.is_ranked(),
            untruncated_logprob: self.loop_stopper.is_some() && !self.is_beam(),
            listing,
        }
    }

    /// What it wants to know about each prompt token, if anything.
    pub(crate) fn prompt_wants(&self) -> Option<Wants<'_>> {
        let listing = self.listing(View::RAW, true, Some(self.params.prompt_logprobs?));
        Some(Wants { listing: Some(listing), ..Wants::default() })
    }

    fn listing(&self, view: View, is_normalized: bool, top: Option<TopCount>) -> Listing<'_> {
        Listing {
            view,
            is_normalized,
            top: top.map_or(0, |top| top.within(self.plan.vocab_size)),
            named: self.params.logprob_token_ids.as_deref().unwrap_or_default(),
        }
    }
}
