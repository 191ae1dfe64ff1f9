//! A request's settings, compiled once and shared by its sequences.

pub(crate) mod policy;

use std::sync::Arc;

use sampling_ops::backend::{Listing, TokenSets, View, Wants};
use sampling_params::plan::{Plan, Step};
use sampling_params::{
    Grammar, LogprobsMode, ParamsError, SamplingParams, TopCount, Warning, require,
};

use crate::grammar::{CacheLimits, Compiler, Origin};
use crate::masks::MaskRules;
use crate::masks::breakers::Breakers;
use crate::masks::counts::Window;
use crate::masks::reasoning::Reasoning;
use crate::masks::timestamps::Timestamps;
use crate::stopping::{BannedStrings, StopRules, StopStrings};
use crate::tools::{self, ToolFormat};
use crate::vocabulary::TokenTable;
use crate::watermark::Mark;
use policy::Policy;

/// What a sampler compiles requests against.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub(crate) vocab_size: usize,
    pub(crate) table: Option<Arc<TokenTable>>,
    /// There is one with every table.
    pub(crate) compiler: Option<Arc<Compiler>>,
    pub(crate) tool_format: Option<Arc<ToolFormat>>,
    /// The width of the model's logits, where a call cannot tell.
    pub(crate) padded_size: Option<usize>,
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
    /// Whether that grammar is its tools'.
    pub(crate) has_tools: bool,
    pub(crate) reasoning: Reasoning,
    pub(crate) timestamps: Option<Timestamps>,
    pub(crate) mark: Option<Mark>,
    pub(crate) banned_strings: BannedStrings,
    /// Unless it is the prompt's last token.
    pub(crate) negative_prompt: Option<Vec<u32>>,
    /// Whether a row is changed as a whole before its job starts.
    pub(crate) amends_rows: bool,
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
        let reasoning = Reasoning::new(&params, setup.table.as_ref(), setup.vocab_size)?;
        let calls = tools::grammar(&params, setup.tool_format.as_deref(), &mut warnings)?;
        let (has_tools, triggers) =
            (calls.is_some(), params.grammar_triggers.as_deref().filter(|_| calls.is_none()));
        let compile = |grammar: Grammar| {
            let compiler =
                setup.compiler.as_ref().ok_or(ParamsError::no_vocabulary(grammar.field()))?;
            let cache = CacheLimits {
                grammars: setup.policy.grammar_cache,
                bytes: setup.policy.grammar_cache_bytes,
            };
            compiler.origin(
                grammar,
                triggers,
                stops.ending_tokens(),
                setup.policy.grammar_budget,
                cache,
            )
        };
        let grammar = calls.or_else(|| params.grammars().next()).map(compile).transpose()?;
        let is_guided = params.filled().guidance_scale != 1.0;
        let negative_prompt = match params.negative_prompt.as_ref().filter(|_| is_guided) {
            Some(text) => Some(
                table
                    .ok_or(ParamsError::no_vocabulary("negative_prompt"))?
                    .encode("negative_prompt", text)?,
            ),
            None => params.negative_prompt_ids.clone(),
        };
        let has_start = !is_guided || negative_prompt.is_some() || prompt_len > 0;
        require!(
            has_start,
            "negative_prompt_ids",
            "not set",
            "set for a guidance_scale with an empty prompt"
        );
        let mut request = Self {
            has_tools,
            negative_prompt,
            amends_rows: is_guided || params.remove_invalid_values == Some(true),
            timestamps: Timestamps::new(&params),
            mark: Mark::new(&params),
            banned_strings: BannedStrings::new(&params, table.is_some())?,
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
        request.wants_only_tokens = !(request.wants().is_any() || request.is_beam());
        Ok(Arc::new(request))
    }

    /// Empty if there is no vocabulary.
    pub(crate) fn bytes_of(&self, token: u32) -> &[u8] {
        self.setup.table.as_ref().map_or(&[], |table| table.bytes_of(token))
    }

    /// Whether the token is left out of the text. Markers stay, so that the text can be taken apart.
    #[inline]
    pub(crate) fn skips(&self, token: u32) -> bool {
        let Some(table) =
            self.setup.table.as_ref().filter(|_| self.params.skip_special_tokens == Some(true))
        else {
            return false;
        };
        let calls = self
            .setup
            .tool_format
            .iter()
            .filter(|_| self.has_tools)
            .flat_map(|format| format.texts());
        let mut markers = calls.chain([self.reasoning.start.as_str(), &self.reasoning.end]);
        table.is_special(token)
            && !markers.any(|marker| {
                memchr::memmem::find(marker.as_bytes(), table.bytes_of(token)).is_some()
            })
    }

    pub(crate) fn repairs_rows(&self) -> bool {
        self.params.remove_invalid_values == Some(true)
    }

    /// The tokens that its steps single out, unless none does.
    pub(crate) fn token_sets(&self, prompt: &[u32]) -> Option<Arc<TokenSets>> {
        let mut sets = TokenSets::default();
        for step in &self.plan.steps {
            match step {
                Step::SourcePenalty(_) => sets.source = self.masks.source(prompt).to_vec(),
                Step::LengthDecay => sets.stops = self.stops.tokens().to_vec(),
                Step::Xtc { .. } => {
                    sets.spared = self.params.xtc_spared_ids.clone().unwrap_or_default();
                    if self.params.xtc_spares_ends == Some(true) {
                        let newline = self
                            .setup
                            .table
                            .as_ref()
                            .and_then(|table| table.encode("a newline", "\n").ok()?.pop());
                        sets.spared.extend(self.stops.tokens().iter().copied().chain(newline));
                    }
                }
                _ => {}
            }
        }
        let mut has_any = false;
        for ids in [&mut sets.source, &mut sets.stops, &mut sets.spared] {
            ids.retain(|&id| (id as usize) < self.plan.vocab_size);
            ids.sort_unstable();
            ids.dedup();
            has_any |= !ids.is_empty();
        }
        has_any.then(|| sets.into())
    }

    /// Whether the two hold their sequences to the same grammar.
    pub(crate) fn has_grammar_of(&self, other: &Self) -> bool {
        let (own, others) = (&self.params, &other.params);
        let tools = |it: &SamplingParams| {
            (it.tools.clone(), it.tool_choice.clone(), it.parallel_tool_calls)
        };
        own.grammars().eq(others.grammars())
            && own.grammar_triggers == others.grammar_triggers
            && (!(self.has_tools || other.has_tools) || tools(own) == tools(others))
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
            entropy: (params.return_entropy == Some(true)).then(|| self.output_listing().view),
            survivors: params.return_sampling_mask == Some(true),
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
