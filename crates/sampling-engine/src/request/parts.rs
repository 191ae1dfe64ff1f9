//! Compiling what a request says about the parts of its output: its thinking, its answer's grammar, and its calls.

use std::sync::Arc;

use sampling_params::{Grammar, ParamsError, SamplingParams, Warning, refuse, require};

use super::setup::Setup;
use crate::grammar::{CacheLimits, Origin, Source, SourceKind};
use crate::reading::{Ingredients, Layout};
use crate::rules::reasoning::Reasoning;
use crate::rules::stops::StopRules;
use crate::tools::offer::{Demand, Offer, demands_a_call};

/// The compiled form of the settings that shape the parts of an output.
#[derive(Debug)]
pub(crate) struct Parts {
    /// `None` if all of any output is the answer.
    pub(crate) layout: Option<Arc<Layout>>,
    /// The grammar of the answer.
    pub(crate) answer_grammar: Option<Arc<dyn Origin>>,
    /// The grammar of the arguments of all the tools, if calls can be made and are masked.
    pub(crate) arguments_grammar: Option<Arc<dyn Origin>>,
}

impl Parts {
    pub(super) fn new(
        setup: &Setup,
        params: &SamplingParams,
        reasoning: &Reasoning,
        stops: &StopRules,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self, ParamsError> {
        let mut grammar = params.grammars().next();
        let mut offer = read_offer(setup, params, warnings)?;
        let are_calls_masked = setup.tool_format.as_ref().is_some_and(|format| !format.is_unmasked);
        match (offer.as_ref().map(|offer| offer.demand), &grammar) {
            (None, _) | (_, None) => {}
            (Some(Demand::NoCall), Some(_)) => offer = None,
            (Some(_), Some(own)) if !are_calls_masked => {
                warnings.push(Warning::no_effect(
                    "tools",
                    format!(
                        "{} applies to all the answer, as the tool format masks nothing",
                        own.field()
                    ),
                ));
                offer = None;
            }
            (Some(Demand::Required), Some(own)) => {
                warnings.push(Warning::no_effect(own.field(), "tool_choice demands a call"));
                grammar = None;
            }
            (Some(Demand::Optional), Some(own)) => check_grammar_beside_calls(own, params)?,
        }

        let has_calls = offer.as_ref().is_some_and(|offer| offer.demand != Demand::NoCall);
        let layout = Layout::new(Ingredients {
            table: setup.table.as_ref(),
            thinking: &reasoning.markers,
            format: setup.tool_format.as_deref(),
            offer,
            has_grammar: grammar.is_some(),
            can_stop: !stops.ending_tokens().is_empty(),
        })?;

        let compile = |kind: SourceKind, triggers: Option<&[String]>| {
            setup.compile(
                Source { kind, closes_objects: params.closed_objects == Some(true) },
                triggers,
                stops,
            )
        };
        let mut parts =
            Self { layout: layout.map(Arc::new), answer_grammar: None, arguments_grammar: None };
        if let Some(grammar) = grammar {
            let kind = SourceKind::Answer { grammar, takes_leading_space: has_calls };
            parts.answer_grammar = Some(compile(kind, params.grammar_triggers.as_deref())?);
        }
        if let Some(calls) = parts.layout.as_ref().and_then(|layout| layout.calls.as_ref())
            && let Some(tools) = params.tools.clone().filter(|_| has_calls && are_calls_masked)
        {
            let kind = SourceKind::Arguments { tools, notation: calls.notation.clone() };
            parts.arguments_grammar = Some(compile(kind, None)?);
        }
        Ok(parts)
    }

    /// Whether the request offers tools that the sampler reads.
    pub(crate) fn has_calls(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| layout.calls.is_some())
    }
}

/// Reads the request's tools, and warns of each setting for them that this sampler cannot honour.
fn read_offer(
    setup: &Setup,
    params: &SamplingParams,
    warnings: &mut Vec<Warning>,
) -> Result<Option<Offer>, ParamsError> {
    let Some(format) = &setup.tool_format else {
        let reason = "the sampler has not been given the model's tool format";
        if demands_a_call(params) {
            warnings.push(Warning::no_effect("tool_choice", reason));
        } else if params.tools.is_some() {
            warnings.push(Warning::no_effect("tools", reason));
        }
        return Ok(None);
    };
    let Some(offer) = Offer::new(params, warnings)? else { return Ok(None) };
    if setup.table.is_none() {
        return Err(ParamsError::no_vocabulary("tools"));
    }
    for (field, needs_masks) in [
        ("tool_choice", offer.demand == Demand::Required),
        ("parallel_tool_calls", params.parallel_tool_calls == Some(false)),
    ] {
        if format.is_unmasked && needs_masks {
            let reason = "the tool format masks nothing, so the model decides how often to call";
            warnings.push(Warning::no_effect(field, reason));
        }
    }
    Ok(Some(offer))
}

/// Checks a grammar for an answer that the model can give in place of calls. Only JSON is sure to be told from a call
/// by its start.
fn check_grammar_beside_calls(
    grammar: &Grammar,
    params: &SamplingParams,
) -> Result<(), ParamsError> {
    const EXPECTED: &str = "unset beside tools that the model may call";
    if !matches!(grammar, Grammar::Json(_)) {
        refuse!(grammar.field(), "set", "{EXPECTED}; only json_schema can be set there");
    }
    require!(params.grammar_triggers.is_none(), "grammar_triggers", "set", "{EXPECTED}");
    Ok(())
}

impl Setup {
    /// Starts compiling a grammar, or finds it in the cache. With `triggers`, the output is free until one matches.
    fn compile(
        &self,
        source: Source,
        triggers: Option<&[String]>,
        stops: &StopRules,
    ) -> Result<Arc<dyn Origin>, ParamsError> {
        let compiler = self.compiler.as_ref().ok_or(ParamsError::no_vocabulary(source.field()))?;
        let cache = CacheLimits {
            grammars: self.policy.grammar_cache,
            bytes: self.policy.grammar_cache_bytes,
        };
        compiler.origin(source, triggers, stops.ending_tokens(), self.policy.grammar_budget, cache)
    }
}
