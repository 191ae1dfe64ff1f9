//! KoboldCpp's requests, and SillyTavern's presets for it.

use super::deferred::{MirostatStages, UNLIMITED};
use super::reader::{KeyReader, KeyedValue, list_items, sampler_names};
use super::{llama_cpp, openai, outputs, textgen};
use crate::Stage::{self, *};
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, Seed, Warning, refuse};

/// The order that KoboldCpp uses when there is no `sampler_order`.
const ORDER: &[Stage] =
    &[Dry, Penalties, TopK, TopA, Tfs, TypicalP, TopP, MinP, Temperature, Smoothing, Xtc];

/// The stages that each number in `sampler_order` runs, indexed by that number.
const SAMPLERS: [&[Stage]; 7] =
    [&[TopK], &[TopA], &[TopP, MinP], &[Tfs], &[TypicalP], &[Temperature, Smoothing], &[Penalties]];

/// KoboldCpp's keys that are not about sampling, and that pass silently.
#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "api_server", "can_abort", "genkey", "grammar_retain_state", "gui_settings", "images",
    "max_context_length", "memory", "quiet", "render_special", "singleline", "streaming",
    "streaming_kobold", "trim_stop", "use_world_info",
];

pub(super) fn read(mut settings: NamedValues) -> Result<Layer, ParamsError> {
    settings.retain(|(_, value)| !value.is_empty());
    let mut reader = KeyReader::new(settings, ORDER);
    set_defaults(&mut reader.layer);
    read_stages(&mut reader)?;
    read_penalties(&mut reader)?;
    reader.layer.take_switches_from_values();
    llama_cpp::read_dynatemp_range(&mut reader)?;
    read_masks_and_outputs(&mut reader)?;
    read_seed(&mut reader)?;
    if let Some(setting) = reader.take("sampler_order") {
        reader.layer.stated.order = Some(sampler_order(&setting, &mut reader)?);
    }
    Ok(reader.finish(UNRELATED, &[]))
}

/// Gives the layer KoboldCpp's default values, and its rules for greedy decoding and mirostat.
fn set_defaults(layer: &mut Layer) {
    let Layer { implied, deferred, .. } = layer;
    implied.temperature = Some(0.7);
    implied.top_k = Some(100);
    implied.top_p = Some(0.92);
    implied.penalty_last_n = Some(320);
    implied.penalize_prompt = Some(true);
    implied.dry_last_n = Some(320);
    implied.dry_sequence_breakers = Some(Vec::new());
    implied.xtc_threshold = Some(0.2);
    implied.mirostat_renormalize = Some(true);
    implied.tfs_over_survivors = Some(true);
    deferred.samples_by_default = Some(true);
    deferred.greedy_needs_place = true;
    deferred.with_mirostat = Some(MirostatStages {
        order: &[Dry, Penalties, Temperature, Smoothing],
        reason: "with mirostat, KoboldCpp runs only DRY, the penalties, temperature and smoothing",
    });
}

/// Reads mirostat, and every stage but the penalties and the range of the dynamic temperature.
fn read_stages(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.raise("temperature", 0);
    reader.raise("temp", 0);
    reader.replace("top_k", |count| count < 1.0, &Value::Integer(0));
    reader.rename("temperature", &["temperature", "temp"])?;
    reader.rename("typical_p", &["typical", "typical_p"])?;
    #[rustfmt::skip]
    reader.copy(&[
        "dynatemp_exponent", "min_p", "mirostat", "mirostat_eta", "mirostat_tau", "tfs", "top_a", "top_k",
        "top_p", "xtc_probability", "xtc_threshold",
    ])?;
    textgen::read_smoothing(reader)?;
    textgen::read_dry(reader)?;
    reader.raise("dry_penalty_last_n", 0);
    let window = reader.read(&["dry_penalty_last_n"])?;
    reader.layer.stated.dry_last_n =
        window.map(|tokens| if tokens == 0 { UNLIMITED } else { tokens });
    Ok(())
}

fn read_penalties(reader: &mut KeyReader) -> Result<(), ParamsError> {
    // The repetition penalty has three spellings, of which KoboldCpp uses the highest.
    for key in ["rep_pen", "repeat_penalty", "repetition_penalty"] {
        let earlier = reader.layer.stated.repetition_penalty.take();
        reader.raise(key, 1);
        reader.rename("repetition_penalty", &[key])?;
        if earlier > reader.layer.stated.repetition_penalty {
            reader.layer.stated.repetition_penalty = earlier;
        }
    }
    reader.raise("rep_pen_range", 1);
    reader.rename("penalty_last_n", &["rep_pen_range"])?;
    reader.replace("rep_pen_slope", |slope| slope <= 0.0 || slope > 1.0, &Value::Integer(1));
    reader.rename("penalty_slope", &["rep_pen_slope"])?;
    reader.ignore(&[("frequency_penalty", &[0.0])], "KoboldCpp ignores it");
    reader.copy(&["presence_penalty"])
}

fn read_masks_and_outputs(reader: &mut KeyReader) -> Result<(), ParamsError> {
    reader.copy(&["grammar", "logit_bias"])?;
    openai::limit_biases(&mut reader.layer.stated);
    reader.rename("ignore_eos", &["bypass_eos"])?;
    outputs::stop_strings(reader, "stop_sequence")?;
    // A preset can have both keys of a pair, and then the first wins without a warning. In a preset
    // `max_length` is the size of the context, so it limits the output only if there is no `genamt`.
    for (name, [first, second]) in [
        ("ban_eos", ["ban_eos_token", "use_default_badwordsids"]),
        ("banned_strings", ["banned_tokens", "banned_strings"]),
        ("max_tokens", ["genamt", "max_length"]),
    ] {
        if let Some(mut setting) = reader.take(first).or(reader.take(second)) {
            if let Value::List(texts) = &mut setting.value {
                texts.retain(|text| !text.is_empty());
            }
            reader.state(name, &setting)?;
        }
    }
    if let Some(setting) = reader.take("custom_token_bans") {
        let ids = Value::List(list_items(&setting, &[','])?);
        reader.state("banned_token_ids", &setting.with(ids))?;
    }
    Ok(())
}

fn read_seed(reader: &mut KeyReader) -> Result<(), ParamsError> {
    if let Some(setting) = reader.take("sampler_seed") {
        let is_random =
            setting.value.as_integer().is_some_and(|seed| seed <= 0 || seed == u32::MAX.into());
        reader.layer.stated.seed = Some(if is_random { Seed::Random } else { setting.read()? });
    }
    Ok(())
}

/// Reads `sampler_order` as an order. DRY always runs first and XTC last, and any other sampler
/// that the list leaves out does not run.
fn sampler_order(setting: &KeyedValue, reader: &mut KeyReader) -> Result<Vec<Stage>, ParamsError> {
    let mut order = vec![Dry];
    for item in sampler_names(setting, &[','])? {
        let number = item.as_integer().and_then(|number| usize::try_from(number).ok());
        let Some(&stages) = number.and_then(|number| SAMPLERS.get(number)) else {
            refuse!("an entry in sampler_order", item, "a number from 0 to 6")
        };
        if order.contains(&stages[0]) {
            reader.warn(Warning::Unsupported(format!("a second {item} in sampler_order")));
        } else {
            order.extend(stages);
        }
    }
    order.push(Xtc);
    Ok(order)
}
