//! The many ways in which llama.cpp and SillyTavern write a logit bias.

use std::collections::BTreeMap;

use super::reader::KeyReader;
use crate::document::json::read_json;
use crate::document::value::Value;
use crate::params::field::{Field, token_key};
use crate::{ParamsError, Warning, range};

const KEY: &str = "logit_bias";

/// Reads `logit_bias`, which is a map, or a list of pairs or of objects. A bias of `false` bans its
/// token, and several biases for one token add up.
pub(super) fn read(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let Some(setting) = reader.take(KEY) else {
        return Ok(());
    };
    let pairs: Vec<(&Value, &Value)> = match &setting.value {
        Value::Map(entries) => entries.iter().map(|(token, bias)| (token, bias)).collect(),
        Value::List(entries) => entries.iter().map(pair).collect::<Result<_, _>>()?,
        _ => return Err(setting.invalid("a map, or a list of [token id, bias] pairs")),
    };
    let mut biases: BTreeMap<u32, f32> = BTreeMap::new();
    for (token, bias) in pairs {
        let Some(ids) = token_ids(token)? else {
            reader.warn(Warning::Unsupported(format!("{KEY} for the text {token}")));
            continue;
        };
        for id in ids {
            let bias = match bias {
                Value::Bool(false) => f32::NEG_INFINITY,
                number => f32::read(&format!("{KEY}[{id}]"), number)?,
            };
            range::check_bias(id, bias)?;
            *biases.entry(id).or_default() += bias;
        }
    }
    reader.layer.stated.logit_bias = Some(biases);
    Ok(())
}

/// Returns the token and the bias of an entry in a list. The entry is `[token, bias]`, `{token,
/// bias}` or `{text, value}`.
fn pair(entry: &Value) -> Result<(&Value, &Value), ParamsError> {
    if let Value::List(items) = entry
        && let [token, bias] = items.as_slice()
    {
        return Ok((token, bias));
    }
    let under_keys = |token: &str, bias: &str| entry.get(token).zip(entry.get(bias));
    let pair = under_keys("token", "bias").or_else(|| under_keys("text", "value"));
    pair.ok_or_else(|| {
        ParamsError::invalid("an entry in logit_bias", entry, "a [token id, bias] pair")
    })
}

/// Returns the ids that a bias is for. They are given as one id, or as a list of ids inside a text.
/// Returns `None` for any other text, which would have to be tokenised.
fn token_ids(token: &Value) -> Result<Option<Vec<u32>>, ParamsError> {
    match token {
        Value::Text(text) if text.trim().parse::<i128>().is_err() => Ok(ids_in_text(text)),
        _ => Ok(Some(vec![token_key(KEY, token)?])),
    }
}

/// Reads a list of ids inside a text, such as SillyTavern's `"[420, 69]"`.
pub(super) fn ids_in_text(text: &str) -> Option<Vec<u32>> {
    let list = read_json(text).ok()?;
    Field::read("", &list).ok()
}
