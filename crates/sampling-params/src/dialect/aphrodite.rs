//! The classic sampler of aphrodite-engine.

use super::openai;
use super::reader::{Reader, Setting, Unsupported, sampler_names};
use crate::Stage::{self, *};
use crate::document::value::Value;
use crate::{Layer, ParamsError};

/// Top-p comes first, as the engine measures the nucleus on the whole row.
#[rustfmt::skip]
const ORDER: &[Stage] = &[
    Penalties, Dry, Temperature, TopNSigma, TopH, TopP, TopK, TopA, MinP, Tfs, EtaCutoff,
    EpsilonCutoff, TypicalP, Smoothing, Xtc,
];

/// The names in `sampler_priority`, each at the index that is its number there.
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

const UNSUPPORTED: &Unsupported = &[
    ("dry_early_exit_match_len", &[0.0]),
    ("dry_max_ngram", &[0.0]),
    ("dry_max_occurrences", &[0.0]),
    ("skew", &[0.0]),
    ("token_ban_ranges", &[]),
];

pub(super) fn read(settings: Vec<(String, Value)>) -> Result<Layer, ParamsError> {
    let mut reader = Reader::new(settings, ORDER);
    reader.cutoffs_in_ten_thousandths()?;
    reader.rename("top_n_sigma", &["nsigma", "top_n_sigma"])?;
    reader.rename("mirostat", &["mirostat_mode", "mirostat"])?;
    reader.rename("banned_token_ids", &["custom_token_bans", "banned_token_ids"])?;
    reader.rename("dry_breaker_ids", &["dry_sequence_breaker_ids", "dry_breaker_ids"])?;
    reader.layer.stated.dry_last_n = reader.window(&["dry_range", "dry_last_n"], &[0])?;
    if let Some(setting) = reader.take_preferring("sampler_priority", "order") {
        match setting.key {
            "order" => reader.state("order", &setting)?,
            _ if setting.value.is_empty() => {}
            _ => reader.layer.stated.order = Some(sampler_priority(&setting)?),
        }
    }
    openai::read_shared_keys(&mut reader)?;
    Ok(reader.finish(openai::UNRELATED, &[openai::UNSUPPORTED, UNSUPPORTED].concat()))
}

/// Samplers that are left out do not run.
fn sampler_priority(setting: &Setting) -> Result<Vec<Stage>, ParamsError> {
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
