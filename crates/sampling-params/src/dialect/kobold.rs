//! KoboldCpp's requests, and SillyTavern's presets for it.

use super::deferred::UNLIMITED;
use super::reader::{Reader, Setting, list_items, sampler_names};
use super::{llama_cpp, openai, outputs, textgen};
use crate::Stage::{self, *};
use crate::document::value::Value;
use crate::{Layer, ParamsError, Seed, Warning};

const ORDER: &[Stage] =
    &[Dry, Penalties, TopK, TopA, Tfs, TypicalP, TopP, MinP, Temperature, Smoothing, Xtc];

/// What each number in `sampler_order` runs.
const SAMPLERS: [&[Stage]; 7] =
    [&[TopK], &[TopA], &[TopP, MinP], &[Tfs], &[TypicalP], &[Temperature, Smoothing], &[Penalties]];

#[rustfmt::skip]
const UNRELATED: &[&str] = &[
    "api_server", "can_abort", "genkey", "grammar_retain_state", "gui_settings", "images",
    "max_context_length", "memory", "quiet", "render_special", "singleline", "streaming",
    "streaming_kobold", "trim_stop", "use_world_info",
];

pub(super) fn read(mut settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    settings.retain(|(_, value)| !value.is_empty());
    let mut reader = Reader::new(settings, ORDER);
    let Layer { implied, deferred, .. } = &mut reader.layer;
    (implied.temperature, implied.top_k, implied.top_p) = (Some(0.7), Some(100), Some(0.92));
    (implied.penalty_last_n, implied.penalize_prompt) = (Some(320), Some(true));
    (implied.dry_last_n, implied.dry_sequence_breakers) = (Some(320), Some(Vec::new()));
    (implied.xtc_threshold, implied.mirostat_renormalize) = (Some(0.2), Some(true));
    implied.tfs_over_survivors = Some(true);
    (deferred.samples_by_default, deferred.greedy_needs_place) = (Some(true), true);
    let reason = "with mirostat, KoboldCpp runs only DRY, the penalties, temperature and smoothing";
    deferred.with_mirostat = Some((&[Dry, Penalties, Temperature, Smoothing], reason));

    read_stages(&mut reader)?;
    read_penalties(&mut reader)?;
    reader.layer.take_switches_from_values();
    llama_cpp::read_dynatemp_range(&mut reader)?;
    read_masks_and_outputs(&mut reader)?;
    if let Some(setting) = reader.take("sampler_order") {
        reader.layer.stated.order = Some(sampler_order(&setting, &mut reader)?);
    }
    Ok(reader.finish(UNRELATED, &[]))
}

fn read_stages(reader: &mut Reader) -> Result<(), ParamsError> {
    ["temperature", "temp"].into_iter().for_each(|key| reader.raise(key, 0));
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

fn read_penalties(reader: &mut Reader) -> Result<(), ParamsError> {
    for key in ["rep_pen", "repeat_penalty", "repetition_penalty"] {
        let earlier = reader.layer.stated.repetition_penalty.take();
        reader.raise(key, 1);
        reader.rename("repetition_penalty", &[key])?;
        let stated = &mut reader.layer.stated.repetition_penalty;
        *stated = stated.iter().copied().chain(earlier).reduce(f32::max);
    }
    reader.raise("rep_pen_range", 1);
    reader.rename("penalty_last_n", &["rep_pen_range"])?;
    reader.replace("rep_pen_slope", |slope| slope <= 0.0 || slope > 1.0, &Value::Integer(1));
    reader.rename("penalty_slope", &["rep_pen_slope"])?;
    reader.ignore(&[("frequency_penalty", &[0.0])], "KoboldCpp ignores it");
    reader.copy(&["presence_penalty"])
}

fn read_masks_and_outputs(reader: &mut Reader) -> Result<(), ParamsError> {
    reader.copy(&["grammar", "logit_bias"])?;
    openai::limit_biases(&mut reader.layer.stated);
    reader.rename("ignore_eos", &["bypass_eos"])?;
    outputs::stop_strings(reader, "stop_sequence")?;
    // A preset has both of each pair, and its `max_length` is the context's.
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
        reader
            .state("banned_token_ids", &setting.with(Value::List(list_items(&setting, &[','])?)))?;
    }
    if let Some(setting) = reader.take("sampler_seed") {
        let is_random =
            setting.value.as_integer().is_some_and(|seed| seed <= 0 || seed == u32::MAX.into());
        reader.layer.stated.seed = Some(if is_random { Seed::Random } else { setting.read()? });
    }
    Ok(())
}

/// Samplers that are left out do not run.
fn sampler_order(setting: &Setting, reader: &mut Reader) -> Result<Vec<Stage>, ParamsError> {
    let mut order = vec![Dry];
    for item in sampler_names(setting, &[','])? {
        let stages =
            item.as_integer().and_then(|number| SAMPLERS.get(usize::try_from(number).ok()?));
        match stages {
            None => {
                return Err(ParamsError::invalid(
                    "an entry in sampler_order",
                    item,
                    "a number from 0 to 6",
                ));
            }
            Some(stages) if order.contains(&stages[0]) => {
                reader.warn(Warning::Unsupported(format!("a second {item} in sampler_order")));
            }
            Some(stages) => order.extend(*stages),
        }
    }
    order.push(Xtc);
    Ok(order)
}
