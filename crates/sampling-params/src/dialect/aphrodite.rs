//! The two dialects of aphrodite-engine: its classic sampler, and the sampler of version 0.6.

use super::openai;
use super::reader::{KeyReader, KeyedValue, OffValues, sampler_names};
use crate::Stage::{self, *};
use crate::document::value::{NamedValues, Value};
use crate::{Layer, ParamsError, Warning};

/// The order of the classic sampler. Top-p comes before top-k, because the engine measures the
/// nucleus on the whole row.
#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, Temperature, TopNSigma, TopH, TopP, TopK, TopA, MinP, Tfs, EtaCutoff,
    EpsilonCutoff, TypicalP, Smoothing, Xtc,
];

/// The default order of version 0.6.
#[rustfmt::skip]
const ORDER_0_6: &[Stage] = &[
    Dry, Penalties, Temperature, TopNSigma, TopH, TopK, TopP, TopA, MinP, Tfs, EtaCutoff,
    EpsilonCutoff, TypicalP, Smoothing, Xtc,
];

/// The keys that turn on features which the classic sampler lacks. Each is off at 0.
const LATER_KEYS: [&str; 6] = [
    "nsigma",
    "dry_multiplier",
    "xtc_probability",
    "sampler_priority",
    "temperature_last",
    "no_repeat_ngram_size",
];

/// The names that `sampler_priority` can list, each with the stages that it runs. The list can also
/// give a sampler by its index here.
const SAMPLERS: [(&str, &[Stage]); 14] = [
    ("top_p_top_k", &[TopP, TopK]),
    ("top_a", &[TopA]),
    ("min_p", &[MinP]),
    ("tfs", &[Tfs]),
    ("typical_p", &[TypicalP]),
    ("temperature", &[Temperature]),
    ("penalties", &[Penalties]),
    ("dry", &[Dry]),
    ("no_repeat_ngram", &[]),
    ("top_nsigma", &[TopNSigma]),
    ("eta_cutoff", &[EtaCutoff]),
    ("epsilon_cutoff", &[EpsilonCutoff]),
    ("quadratic", &[Smoothing]),
    ("xtc", &[Xtc]),
];

/// Aphrodite's own features that are not implemented. Its caps on DRY's search give no warning at
/// their defaults.
const UNSUPPORTED: &OffValues = &[
    ("dry_early_exit_match_len", &[0.0, 8.0]),
    ("dry_max_ngram", &[0.0, 12.0]),
    ("dry_max_occurrences", &[0.0, 8.0]),
    ("skew", &[0.0]),
    ("token_ban_ranges", &[]),
];

/// Reads a request to the classic sampler.
pub(super) fn read(settings: NamedValues) -> Result<Layer, ParamsError> {
    let mut reader = KeyReader::new(settings, ORDER);
    for key in LATER_KEYS {
        if reader.is_on(key, &[0.0]) {
            reader.warn(Warning::LaterVersion { key: key.into(), dialect: "aphrodite-0.6" });
        }
    }
    reader.cutoffs_in_ten_thousandths()?;
    reader.rename("mirostat", &["mirostat_mode", "mirostat"])?;
    reader.layer.stated.dry_last_n = reader.window(&["dry_range", "dry_last_n"], &[0])?;
    if let Some(setting) = reader.take_first(&["sampler_priority", "order"]) {
        if setting.key == "order" {
            reader.state("order", &setting)?;
        } else if !setting.value.is_empty() {
            reader.layer.stated.order = Some(sampler_priority(&setting)?);
        }
    }
    finish(reader)
}

/// Reads a request to version 0.6.
pub(super) fn read_0_6(settings: NamedValues) -> Result<Layer, ParamsError> {
    let mut reader = KeyReader::new(settings, ORDER_0_6);
    reader.ignore(&[("mirostat_mode", &[0.0]), ("mirostat", &[0.0])], "aphrodite 0.6 ignores it");
    reader.layer.stated.dry_last_n =
        reader.window(&["dry_range", "dry_penalty_last_n", "dry_last_n"], &[0])?;
    let priority = reader.take_any(&["sampler_priority", "sampler_order"])?;
    if let Some(setting) = priority.filter(|setting| !setting.value.is_empty()) {
        let mut order = sampler_priority(&setting)?;
        // `top_p_top_k` has put top-k right after top-p, but this version runs top-k first.
        if let Some(at) = order.iter().position(|&stage| stage == TopP) {
            order.swap(at, at + 1);
        }
        reader.layer.stated.order = Some(order);
        reader.ignore(
            &[("temperature_last", &[])],
            "aphrodite 0.6 ignores it beside a sampler_priority",
        );
    }
    finish(reader)
}

/// Reads the keys that both versions treat alike, and warns about the rest.
fn finish(mut reader: KeyReader) -> Result<Layer, ParamsError> {
    reader.rename("top_n_sigma", &["nsigma", "top_n_sigma"])?;
    reader.rename("banned_token_ids", &["custom_token_bans", "banned_token_ids"])?;
    reader.rename("dry_breaker_ids", &["dry_sequence_breaker_ids", "dry_breaker_ids"])?;
    openai::read_shared_keys(&mut reader)?;
    Ok(reader.finish(openai::UNRELATED, &[openai::UNSUPPORTED, UNSUPPORTED].concat()))
}

/// Reads `sampler_priority` as an order. The samplers that it leaves out do not run.
fn sampler_priority(setting: &KeyedValue) -> Result<Vec<Stage>, ParamsError> {
    let mut order = Vec::new();
    for item in sampler_names(setting, &[','])? {
        let sampler = match &item {
            Value::Text(text) => SAMPLERS.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)),
            _ => item.as_integer().and_then(|number| SAMPLERS.get(usize::try_from(number).ok()?)),
        };
        let Some(&(name, stages)) = sampler else {
            let names = SAMPLERS.map(|(name, _)| name).join(", ");
            let expected = format!("a number from 0 to 13, or one of {names}");
            return Err(ParamsError::invalid("an entry in sampler_priority", item, expected));
        };
        if stages.iter().any(|stage| order.contains(stage)) {
            return Err(ParamsError::repeated(setting.key, name));
        }
        order.extend(stages);
    }
    Ok(order)
}
