//! A request's settings, compiled once and shared by its sequences.

pub(crate) mod policy;
mod wants;

use std::sync::Arc;

use sampling_ops::backend::TokenSets;
use sampling_params::plan::Plan;
use sampling_params::{Grammar, ParamsError, SamplingParams, Warning};

use crate::grammar::{CacheLimits, Compiler, Origin};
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
use crate::text::tools::{self, ToolFormat};
use crate::vocabulary::TokenTable;
use policy::Policy;

/// What a sampler compiles requests against.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) vocab_size: usize,
    pub(crate) table: Option<Arc<TokenTable>>,
    /// The compiler of grammars. A sampler has one exactly if it has a `table`.
    pub(crate) compiler: Option<Arc<Compiler>>,
    pub(crate) tool_format: Option<Arc<ToolFormat>>,
    /// The width of the model's logits with their padding, for callers whose logits do not show it.
    pub(crate) padded_size: Option<usize>,
    pub(crate) policy: Policy,
}

/// The compiled form of every setting of one request. Nothing in it changes as tokens arrive.
#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) setup: Setup,
    /// The parameters, with the sampler's own defaults and overrides applied.
    pub(crate) params: SamplingParams,
    pub(crate) plan: Plan,
    /// The settings that have needs or effects.
    pub(crate) settings: SettingsInForce,
    pub(crate) masks: MaskRules,
    pub(crate) window_shapes: WindowShapes,
    pub(crate) breakers: Breakers,
    pub(crate) banned_strings: BannedStrings,
    /// The prompt of the second row, if a setting needs such a row.
    pub(crate) negative_prompt: Option<NegativePrompt>,
    pub(crate) grammar: Option<Arc<dyn Origin>>,
    /// Whether `grammar` was made from the request's tools.
    pub(crate) has_tools: bool,
    pub(crate) reasoning: Reasoning,
    pub(crate) speller: Speller,
    pub(crate) stops: StopRules,
    pub(crate) stop_strings: StopStrings,
    pub(crate) warnings: Vec<Warning>,
    /// Whether its jobs find out nothing besides the token. It is kept so that a plain step need not work it out.
    pub(crate) wants_only_tokens: bool,
}

impl Request {
    /// Validates `params` and compiles them, for a prompt of `prompt_len` tokens.
    pub(crate) fn new(
        setup: &Setup,
        params: &SamplingParams,
        prompt_len: usize,
    ) -> Result<Arc<Self>, ParamsError> {
        let table = setup.table.as_deref();
        let mut warnings = Vec::new();
        let params = setup.policy.admit(params, setup.vocab_size, &mut warnings)?;
        let mut plan = Plan::compile(&params, setup.vocab_size)?;
        let stops = StopRules::new(&params, setup.policy.context_length);
        stops.check_prompt(prompt_len)?;
        let reasoning = Reasoning::new(&params, setup.table.as_ref(), setup.vocab_size)?;

        let tool_grammar = tools::grammar(&params, setup.tool_format.as_deref(), &mut warnings)?;
        let has_tools = tool_grammar.is_some();
        let grammar = if let Some(grammar) = tool_grammar {
            Some(setup.compile(grammar, None, &stops)?)
        } else if let Some(grammar) = params.grammars().next() {
            Some(setup.compile(grammar, params.grammar_triggers.as_deref(), &stops)?)
        } else {
            None
        };

        let masks = MaskRules::new(&params, table, reasoning.marker(), &mut plan)?;
        let has_longer_words = masks.has_longer_words();
        let settings =
            SettingsInForce::of(&Compiled { params: &params, plan: &plan, has_longer_words });
        let mut negative_prompt = None;
        if settings.iter().any(|setting| setting.has(Need::SecondRow)) {
            negative_prompt = Some(NegativePrompt::new(&params, table, prompt_len)?);
        }

        let mut speller = Speller::new(setup.table.clone());
        if params.skip_special_tokens == Some(true) {
            let format = setup.tool_format.as_deref().filter(|_| has_tools);
            let call_markers = format.into_iter().flat_map(ToolFormat::texts);
            speller.skip_special_tokens(call_markers.chain([&reasoning.start[..], &reasoning.end]));
        }

        let mut request = Self {
            setup: setup.clone(),
            window_shapes: WindowShapes::new(&params, &plan),
            breakers: Breakers::new(&params, &plan, table, &mut warnings),
            banned_strings: BannedStrings::new(&params, table.is_some())?,
            stop_strings: StopStrings::new(&params, table.is_some())?,
            params,
            plan,
            settings,
            masks,
            negative_prompt,
            grammar,
            has_tools,
            reasoning,
            speller,
            stops,
            warnings,
            wants_only_tokens: false,
        };
        request.wants_only_tokens = !request.wants().is_any() && !request.is_beam();
        Ok(Arc::new(request))
    }

    #[inline]
    pub(crate) fn repairs_rows(&self) -> bool {
        self.params.remove_invalid_values == Some(true)
    }

    /// The tokens that its steps single out in a sequence with this prompt, or `None` if there are none.
    pub(crate) fn token_sets(&self, prompt: &[u32]) -> Option<Arc<TokenSets>> {
        token_sets(&self.params, &self.plan, self.setup.table.as_deref(), self.masks.source(prompt))
    }

    /// Whether the two requests hold their sequences to the same grammar.
    pub(crate) fn has_grammar_of(&self, other: &Self) -> bool {
        let own = &self.params;
        let others = &other.params;
        let has_same_tools = own.tools == others.tools
            && own.tool_choice == others.tool_choice
            && own.parallel_tool_calls == others.parallel_tool_calls;
        let tools_matter = self.has_tools || other.has_tools;
        own.grammars().eq(others.grammars())
            && own.grammar_triggers == others.grammar_triggers
            && (has_same_tools || !tools_matter)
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

impl Setup {
    /// Starts compiling a grammar, or finds it in the cache. With `triggers`, the output is free until one matches.
    fn compile(
        &self,
        grammar: Grammar,
        triggers: Option<&[String]>,
        stops: &StopRules,
    ) -> Result<Arc<dyn Origin>, ParamsError> {
        let compiler = self.compiler.as_ref().ok_or(ParamsError::no_vocabulary(grammar.field()))?;
        let cache = CacheLimits {
            grammars: self.policy.grammar_cache,
            bytes: self.policy.grammar_cache_bytes,
        };
        compiler.origin(grammar, triggers, stops.ending_tokens(), self.policy.grammar_budget, cache)
    }
}
