//! OpenAI's requests, with vLLM's extensions and the native names.

use super::deferred::UNLIMITED;
use super::reader::{Reader, Unsupported};
use super::{formats, outputs};
use crate::Stage::{self, *};
use crate::document::value::Value;
use crate::{Layer, ParamsError, SamplingParams, Warning};

#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, Temperature, TopNSigma, TopH, MinP, TopK, TopP, TopA, Tfs, EtaCutoff,
    EpsilonCutoff, TypicalP, Smoothing, Xtc,
];

const LARGEST_BIAS: f32 = 100.0;

#[rustfmt::skip]
pub(super) const UNRELATED: &[&str] = &[
    "add_generation_prompt", "add_special_tokens", "audio", "cache_salt", "chat_template",
    "chat_template_kwargs", "continue_final_message", "custom_id", "detokenize", "documents",
    "background", "max_tool_calls", "previous_response_id", "reasoning", "truncation",
    "include_reasoning", "input", "instructions",
    "kv_transfer_params", "metadata", "mm_processor_kwargs", "modalities", "output_kind",
    "prediction", "priority", "prompt_cache_key", "prompt_cache_retention",
    "prompt_embeds", "reasoning_effort", "request_id", "return_token_ids",
    "return_tokens_as_token_ids", "safety_identifier", "service_tier",
    "spaces_between_special_tokens", "store", "stream_options", "suffix",
    "truncate_prompt_tokens", "user", "verbosity", "web_search_options",
];

pub(super) const UNSUPPORTED: &Unsupported = &[("logits_processors", &[])];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    let mut reader = Reader::new(settings, ORDER);
    read_shared_keys(&mut reader)?;
    Ok(reader.finish(UNRELATED, UNSUPPORTED))
}

/// What Aphrodite reads as this dialect does.
pub(super) fn read_shared_keys(reader: &mut Reader) -> Result<(), ParamsError> {
    reader.layer.implied.bad_words_in_output_only = Some(true);
    reader.layer.deferred.echoes = reader.read(&["echo"])? == Some(true);
    let limit = reader.take_preferring("max_completion_tokens", "max_tokens");
    if let Some(limit) = reader.take("max_output_tokens").or(limit) {
        let only_scores = reader.layer.deferred.echoes && limit.value.as_integer() == Some(0);
        reader.state(
            "max_tokens",
            &if only_scores { limit.with(Value::Integer(1)) } else { limit },
        )?;
    }
    reader.layer.deferred.added_stop_tokens = reader.read(&["stop_token_ids"])?;
    reader.layer.deferred.use_beam_search = reader.read(&["use_beam_search"])?;
    outputs::stop_strings(reader, "stop")?;
    read_logprobs(reader)?;
    reader.replace(
        "thinking_token_budget",
        |budget| budget == -1.0,
        &Value::Integer(UNLIMITED as i128),
    );
    reader.rename("thinking_budget", &["thinking_token_budget", "thinking_budget"])?;
    formats::tools(reader)?;
    reader.copy(SamplingParams::NAMES)?;
    formats::response_format(reader)?;
    formats::text_format(reader)?;
    formats::structured_outputs(reader)?;
    limit_biases(&mut reader.layer.stated);
    reader.layer.take_switches_from_values();
    Ok(())
}

/// The API's biases go from −100, which it describes as a ban, to 100.
pub(super) fn limit_biases(params: &mut SamplingParams) {
    for bias in params.logit_bias.iter_mut().flat_map(|biases| biases.values_mut()) {
        *bias = if *bias <= -LARGEST_BIAS { f32::NEG_INFINITY } else { bias.min(LARGEST_BIAS) };
    }
}

/// A request to the Responses API, which has an `input`, switches them on with `include`.
fn read_logprobs(reader: &mut Reader) -> Result<(), ParamsError> {
    const SWITCH: &str = "message.output_text.logprobs";
    let included: Vec<String> = reader.read(&["include"])?.unwrap_or_default();
    let needs_switch = reader.is_on("input", &[]) && !reader.is_on("logprobs", &[]);
    outputs::logprobs(reader)?;
    if included.iter().any(|part| part == SWITCH) {
        reader.layer.deferred.has_logprobs = Some(true);
    } else if needs_switch && reader.layer.stated.logprobs.take().is_some() {
        reader.warn(Warning::no_effect("top_logprobs", format!("include does not list {SWITCH}")));
    }
    Ok(())
}
