//! The presets of text-generation-webui and SillyTavern.

use std::collections::HashSet;

use super::bias::{self, ids_in_text};
use super::deferred::{Adaptive, Dynatemp, Reordering};
use super::outputs;
use super::priority::PriorityEntry;
use super::reader::{KeyReader, KeyedValue, OffValues, list_items, sampler_names};
use crate::Stage::{self, *};
use crate::document::json::read_json;
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, Warning, range, redact};

/// The default order of text-generation-webui.
#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, TopNSigma, Temperature, Smoothing, TopH, TopK, TopP, TypicalP, EpsilonCutoff,
    EtaCutoff, Tfs, TopA, MinP, Xtc,
];

/// The keys that pass silently. Among them, `max_length` is SillyTavern's context size, and
/// `sampler_order`, `samplers` and `samplers_priorities` are its orders for other back ends.
#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "add_bos_token", "auto_max_new_tokens", "enable_thinking", "extensions", "include_reasoning",
    "json_schema_allow_empty", "max_length", "max_tokens_second", "name",
    "preset", "prompt_lookup_num_tokens", "reasoning_effort", "sampler_order", "samplers",
    "samplers_priorities", "spaces_between_special_tokens",
    "speculative_ngram", "static_cache", "streaming", "truncation_length",
];

/// The features of these presets that are not implemented.
const UNSUPPORTED: &OffValues = &[
    ("penalty_alpha", &[0.0]),
    ("rep_pen_decay", &[0.0]),
    ("rep_pen_size", &[0.0]),
    ("rep_pen_slope", &[0.0, 1.0]),
    ("skew", &[0.0]),
];

pub(super) fn read(mut settings: NamedValues) -> Result<Layer, ParamsError> {
    // SillyTavern's "Master Export" has the settings under `preset`, beside its prompt formats.
    if let Some(at) =
        settings.iter().position(|(key, value)| key == "preset" && matches!(value, Value::Map(_)))
    {
        settings = settings.swap_remove(at).1.into_settings()?;
    }
    settings.retain(|(_, value)| !value.is_empty());
    let mut reader = KeyReader::new(settings, ORDER);
    reader.layer.keys.used.push("preset");
    reader.layer.implied.xtc_spares_ends = Some(true);
    reader.layer.implied.penalize_prompt = Some(true);
    reader.layer.implied.mirostat_renormalize = Some(true);
    reader.layer.deferred.samples_by_default = Some(true);

    read_stages(&mut reader)?;
    reader.layer.take_switches_from_values();
    let do_sample = reader.read(&["do_sample"])?;
    reader.layer.deferred.do_sample = do_sample.or(reader.layer.deferred.do_sample);
    read_dynamic_temperature(&mut reader)?;
    read_adaptive_p(&mut reader)?;
    read_masks(&mut reader)?;
    read_outputs(&mut reader)?;
    if let Some(setting) = reader.take("sampler_priority") {
        let priority = sampler_priority(&setting, &mut reader)?;
        let engine_order = Stage::completing(ORDER);
        reader.layer.deferred.reordering = Some(Reordering { engine_order, priority });
    }
    Ok(reader.finish(UNRELATED, UNSUPPORTED))
}

/// Reads the stages' parameters, mirostat, the seed and classifier-free guidance.
fn read_stages(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.raise("min_keep", 1);
    #[rustfmt::skip]
    reader.copy(&[
        "dynatemp_exponent", "min_keep", "min_p", "mirostat_eta", "mirostat_tau",
        "seed", "temperature_last", "tfs", "top_a", "top_k", "top_p",
        "typical_p", "xtc_probability", "xtc_threshold",
    ])?;
    read_dry(reader)?;
    read_smoothing(reader)?;
    // The first of each pair is also the native name.
    for spellings in [
        ["temperature", "temp"],
        ["repetition_penalty", "rep_pen"],
        ["frequency_penalty", "freq_pen"],
        ["presence_penalty", "presence_pen"],
        ["top_n_sigma", "nsigma"],
        ["mirostat", "mirostat_mode"],
        ["encoder_repetition_penalty", "encoder_rep_pen"],
    ] {
        reader.rename(spellings[0], &spellings)?;
    }
    reader.cutoffs_in_ten_thousandths()?;
    reader.layer.stated.penalty_last_n =
        reader.window(&["repetition_penalty_range", "rep_pen_range"], &[0, -1])?;
    reader.layer.stated.dry_last_n = reader.window(&["dry_penalty_last_n"], &[0, -1])?;
    reader.copy(&["guidance_scale"])?;
    // Presets keep their negative prompt while guidance is off. It is then skipped, so that it gives
    // no warning.
    if let Some(text) = reader.take("negative_prompt")
        && reader.layer.stated.filled().guidance_scale != 1.0
    {
        reader.state(text.key, &text)?;
    }
    Ok(())
}

/// Reads DRY's keys, apart from its window. The `kobold` dialect calls this too.
pub(super) fn read_dry(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.copy(&["dry_multiplier", "dry_base"])?;
    if let Some(setting) = reader.take("dry_allowed_length") {
        if setting.value.as_integer() == Some(0) {
            // The native length must be at least 1. Every repeat has at least one token, so a length
            // of 0 gives the same penalties as a length of 1 with one more factor of the base.
            reader.state(setting.key, &setting.with(Value::Integer(1)))?;
            let base = reader.layer.stated.filled().dry_base;
            if let Some(multiplier) = &mut reader.layer.stated.dry_multiplier {
                *multiplier = (*multiplier * base).min(f32::MAX);
            }
        } else {
            reader.state(setting.key, &setting)?;
        }
    }
    if let Some(setting) = reader.take("dry_sequence_breakers") {
        reader.state(setting.key, &setting.with(texts(&setting)?))?;
    }
    Ok(())
}

/// Reads the two keys of smoothing. The `kobold` dialect calls this too.
pub(super) fn read_smoothing(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.copy(&["smoothing_factor"])?;
    // Presets often zero every slider of a sampler that they turn off.
    if reader.layer.stated.smoothing_factor == Some(0.0) {
        reader.raise("smoothing_curve", 1);
    }
    reader.copy(&["smoothing_curve"])
}

/// Returns a setting's list of texts. The list may be written as JSON inside a text, with or
/// without its brackets.
fn texts(setting: &KeyedValue) -> Result<Value, ParamsError> {
    let list = match &setting.value {
        Value::Text(text) if text.trim_start().starts_with('[') => read_json(text),
        Value::Text(text) => read_json(&format!("[{text}]")),
        list => Ok(list.clone()),
    };
    list.map_err(|_| setting.invalid(r#"a JSON list of texts, such as ["\n", ":"]"#))
}

fn read_dynamic_temperature(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.layer.deferred.dynatemp_low = read_temperature(reader, &["dynatemp_low", "min_temp"])?;
    reader.layer.deferred.dynatemp_high = read_temperature(reader, &["dynatemp_high", "max_temp"])?;
    reader.layer.deferred.dynatemp =
        reader.read(&["dynamic_temperature", "dynatemp"])?.map(Dynatemp::Switched);
    Ok(())
}

/// Reads one end of the dynamic temperature's range, and checks that it is a valid temperature.
fn read_temperature(
    reader: &mut KeyReader,
    spellings: &[&'static str],
) -> Result<Option<f32>, ParamsError> {
    let Some(setting) = reader.take_any(spellings)? else {
        return Ok(None);
    };
    let temperature = setting.read()?;
    range::NON_NEGATIVE.check(setting.key, temperature)?;
    Ok(Some(temperature))
}

/// Reads adaptive-p. The web UI turns it off with a target of 0, and SillyTavern with a negative one.
fn read_adaptive_p(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.copy(&["adaptive_decay"])?;
    if let Some(setting) = reader.take("adaptive_target") {
        if setting.read::<f32>()? <= 0.0 {
            reader.layer.deferred.adaptive = Some(Adaptive::Off);
        } else {
            reader.state(setting.key, &setting)?;
            reader.layer.deferred.adaptive = Some(Adaptive::On);
        }
    }
    Ok(())
}

/// Reads the biases, the bans and the limits on length.
fn read_masks(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.copy(&["no_repeat_ngram_size"])?;
    reader.rename("max_tokens", &["max_new_tokens", "genamt", "max_tokens"])?;
    reader.rename("ban_eos", &["ban_eos_token"])?;
    reader.rename("ignore_eos", &["ignore_eos_token", "ignore_eos"])?;
    reader.layer.deferred.min_length = reader.read(&["min_length"])?;
    bias::read(reader)?;

    if let Some(setting) = reader.take("custom_token_bans") {
        let ids = Value::List(list_items(&setting, &[','])?);
        reader.state("banned_token_ids", &setting.with(ids))?;
    }
    read_ban_lists(reader)
}

/// Reads SillyTavern's two lists of bans, unless `send_banned_tokens` switches them off. Each line of
/// a list is a list of ids, a banned string in double quotes, or a bad word.
fn read_ban_lists(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let own: String = reader.read(&["banned_tokens"])?.unwrap_or_default();
    let global: String = reader.read(&["global_banned_tokens"])?.unwrap_or_default();
    if reader.read(&["send_banned_tokens"])? == Some(false) {
        return Ok(());
    }
    let stated = &mut reader.layer.stated;
    let mut seen = HashSet::new();
    for line in own.lines().chain(global.lines()) {
        if line.trim().is_empty() || !seen.insert(line) {
            continue;
        }
        if let Some(text) = line.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            if !text.is_empty() {
                stated.banned_strings.get_or_insert_default().push(text.into());
            }
        } else if let Some(ids) = ids_in_text(line) {
            stated.banned_token_ids.get_or_insert_default().extend(ids);
        } else {
            stated.bad_words.get_or_insert_default().push(line.into());
        }
    }
    Ok(())
}

/// Reads the keys for beams, grammars, stop strings and the output's text.
fn read_outputs(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.copy(&[
        "early_stopping",
        "json_schema",
        "length_penalty",
        "n",
        "skip_special_tokens",
    ])?;
    reader.rename("grammar", &["grammar_string"])?;
    reader.rename("beam_width", &["num_beams"])?;
    if let Some(setting) = reader.take("custom_stopping_strings") {
        reader.state("stop", &setting.with(texts(&setting)?))?;
    }
    outputs::stop_strings(reader, "stopping_strings")?;
    outputs::stop_strings(reader, "stop")
}

/// Reads the samplers that `sampler_priority` names. An unknown name gives a warning.
fn sampler_priority(
    setting: &KeyedValue,
    reader: &mut KeyReader,
) -> Result<Vec<PriorityEntry>, ParamsError> {
    let mut samplers = Vec::new();
    for name in sampler_names(setting, &['\n', ','])? {
        let name: String = setting.with(name).read()?;
        let sampler = match name.as_str() {
            "repetition_penalty" => Some(PriorityEntry::Repetition),
            "presence_penalty" => Some(PriorityEntry::Presence),
            "frequency_penalty" => Some(PriorityEntry::Frequency),
            "temperature" => Some(PriorityEntry::FixedTemperature),
            "dynamic_temperature" => Some(PriorityEntry::DynamicTemperature),
            "quadratic_sampling" => Some(PriorityEntry::Other(Smoothing)),
            // These samplers are not stages here, so their places are fixed.
            "adaptive_p" | "encoder_repetition_penalty" | "mirostat" | "no_repeat_ngram" => {
                continue;
            }
            native => native.parse().ok().map(PriorityEntry::Other),
        };
        match sampler {
            Some(sampler) => samplers.push(sampler),
            None => {
                let name = redact::in_name(&name);
                reader.warn(Warning::Unsupported(format!("{name} in {}", setting.key)));
            }
        }
    }
    Ok(samplers)
}
