//! OpenAI's requests, with vLLM's extensions and the native names.

use super::deferred::UNLIMITED;
use super::reader::{KeyReader, OffValues};
use super::{formats, outputs, tools};
use crate::Stage::{self, *};
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, SamplingParams, Seed, Warning};

/// The order of vLLM, which is the native order with min-p before top-k.
#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, Temperature, TopNSigma, TopH, MinP, TopK, TopP, TopA, Tfs, EtaCutoff,
    EpsilonCutoff, TypicalP, Smoothing, Xtc,
];

/// The largest magnitude of a bias in OpenAI's API.
const LARGEST_BIAS: f32 = 100.0;

/// The keys of OpenAI and vLLM that are not about sampling, and that pass silently.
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

/// The features of vLLM that are not implemented.
pub(super) const UNSUPPORTED: &OffValues = &[("logits_processors", &[])];

pub(super) fn read(settings: NamedValues) -> Result<Layer, ParamsError> {
    let mut reader = KeyReader::new(settings, ORDER);
    read_shared_keys(&mut reader)?;
    Ok(reader.finish(UNRELATED, UNSUPPORTED))
}

/// Reads the keys of an OpenAI request. The Aphrodite dialects call this too, after taking their
/// own keys.
pub(super) fn read_shared_keys(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.layer.implied.bad_words_in_output_only = Some(true);
    reader.layer.implied.skip_special_tokens = Some(true);
    reader.layer.deferred.echoes = reader.read(&["echo"])? == Some(true);
    read_token_limit(reader)?;
    read_seed(reader)?;
    reader.layer.deferred.added_stop_tokens = reader.read(&["stop_token_ids"])?;
    reader.layer.deferred.use_beam_search = reader.read(&["use_beam_search"])?;
    outputs::stop_strings(reader, "stop")?;
    read_logprobs(reader)?;
    let unlimited = Value::Integer(UNLIMITED as i128);
    reader.replace("thinking_token_budget", |budget| budget == -1.0, &unlimited);
    reader.rename("thinking_budget", &["thinking_token_budget", "thinking_budget"])?;
    tools::read(reader)?;
    // Every native name works too. The keys that mean something else here have been taken by now.
    reader.copy(SamplingParams::NAMES)?;
    note_source_of_beam_width(&mut reader.layer);
    formats::response_format(reader)?;
    formats::text_format(reader)?;
    formats::structured_outputs(reader)?;
    limit_biases(&mut reader.layer.stated);
    reader.layer.take_switches_from_values();
    Ok(())
}

/// Records the key that a beam search takes its width from, if the request has no `beam_width`.
fn note_source_of_beam_width(layer: &mut Layer) {
    if layer.deferred.use_beam_search == Some(true) && layer.stated.beam_width.is_none() {
        let key = if layer.stated.best_of.is_some() { "best_of" } else { "n" };
        layer.spellings.note("beam_width", key);
    }
}

/// Reads the limit on the output's length from the newest of its three spellings. `echo` must have
/// been read already.
fn read_token_limit(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let older_limit = reader.take_first(&["max_completion_tokens", "max_tokens"]);
    let Some(mut limit) = reader.take("max_output_tokens").or(older_limit) else {
        return Ok(());
    };
    // With `echo`, a limit of 0 asks only for the prompt's logprobs. The native limit cannot be 0.
    if reader.layer.deferred.echoes && limit.value.as_integer() == Some(0) {
        limit.value = Value::Integer(1);
        reader.layer.only_echoes = true;
    }
    reader.state("max_tokens", &limit)
}

/// Reads `seed`, which is a signed 64-bit integer in vLLM. A negative seed keeps its bits, except that
/// -1 is random. The larger seeds of the native range work too.
fn read_seed(reader: &mut KeyReader) -> Result<(), ParamsError> {
    const LOWEST: i128 = i64::MIN as i128;
    const HIGHEST: i128 = u64::MAX as i128;
    let Some(setting) = reader.take("seed") else {
        return Ok(());
    };
    reader.layer.stated.seed = Some(match setting.value.as_integer() {
        Some(-1) => Seed::Random,
        Some(whole @ LOWEST..=HIGHEST) => Seed::Fixed(whole as u64),
        _ => return Err(setting.invalid(&format!("a whole number from {LOWEST} to {HIGHEST}"))),
    });
    Ok(())
}

/// Limits the biases to the API's range, which goes from −100, described as a ban, to 100.
pub(super) fn limit_biases(params: &mut SamplingParams) {
    for bias in params.logit_bias.iter_mut().flat_map(|biases| biases.values_mut()) {
        *bias = if *bias <= -LARGEST_BIAS { f32::NEG_INFINITY } else { bias.min(LARGEST_BIAS) };
    }
}

/// Reads the keys for logprobs. A request to the Responses API, which is one that has an `input`,
/// switches logprobs on with an entry in `include`.
fn read_logprobs(reader: &mut KeyReader) -> Result<(), ParamsError> {
    const SWITCH: &str = "message.output_text.logprobs";
    let included: Vec<String> = reader.read(&["include"])?.unwrap_or_default();
    let needs_switch = reader.is_on("input", &[]) && !reader.is_on("logprobs", &[]);
    outputs::logprobs(reader)?;
    if included.iter().any(|part| part == SWITCH) {
        reader.layer.deferred.has_logprobs = Some(true);
    } else if needs_switch && reader.layer.stated.logprobs.is_some() {
        reader.layer.stated.logprobs = None;
        reader.warn(Warning::no_effect("top_logprobs", format!("include does not list {SWITCH}")));
    }
    Ok(())
}
