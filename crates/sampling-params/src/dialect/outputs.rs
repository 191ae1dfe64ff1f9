//! Stop strings and logprobs, as servers' requests write them.

use super::reader::{KeyReader, KeyedValue};
use crate::document::value::Value;
use crate::{ParamsError, TopCount, Warning};

/// Adds the text, or the list of texts, under `key` to `stop`. Empty texts are skipped as servers
/// skip them, because clients send them for unused slots.
pub(super) fn stop_strings(reader: &mut KeyReader, key: &'static str) -> Result<(), ParamsError> {
    let Some(setting) = reader.take(key) else {
        return Ok(());
    };
    reader.layer.stated.stop.get_or_insert_default().extend(setting.nonempty_texts()?);
    Ok(())
}

/// Reads `logprobs`, which is either a count, or a switch for the count in `top_logprobs`.
pub(super) fn logprobs(reader: &mut KeyReader) -> Result<(), ParamsError> {
    let top: Option<TopCount> = reader.read(&["top_logprobs"])?;
    let nonzero_top = top.filter(|&top| top != TopCount::First(0));
    let (switch, count) = match reader.take("logprobs") {
        None => (None, nonzero_top),
        Some(KeyedValue { value: Value::Bool(true), .. }) => (Some(true), top),
        Some(KeyedValue { value: Value::Bool(false), .. }) => (Some(false), None),
        Some(setting) => (None, Some(setting.read()?)),
    };
    if nonzero_top.is_some() && count != nonzero_top {
        reader.warn(Warning::no_effect("top_logprobs", "logprobs is not true"));
    }
    if nonzero_top.is_some() && count == nonzero_top {
        reader.layer.spellings.note("logprobs", "top_logprobs");
    }
    reader.layer.deferred.has_logprobs = switch;
    reader.layer.stated.logprobs = count;
    Ok(())
}
