//! The tools that every dialect but the native one is written with.
//!
//! A dialect's `read` function takes each key that it knows out of a [`KeyReader`], and stores its
//! meaning in the reader's layer. [`KeyReader::finish`] then warns about the keys that are left.

use super::deferred::UNLIMITED;
use crate::document::value::{NamedValues, Value};
use crate::params::field::Field;
use crate::params::native::UNRELATED_EVERYWHERE;
use crate::{Layer, ParamsError, SamplingParams, Stage, Warning, redact, require};

/// A list of keys that have no effect here, each with the numbers that leave its feature off.
/// `false` and empty values always leave a feature off. A key gives a warning only if it is on.
pub(super) type OffValues = [(&'static str, &'static [f32])];

/// The most leftover keys that each get a warning. Any further keys share one warning.
const MOST_WARNED_KEYS: usize = 256;
/// The most items in a list of samplers. The list needs a limit because each item can give a
/// warning.
const MOST_SAMPLERS: usize = 256;

/// A value, and its key as the user spelt it.
pub(super) struct KeyedValue {
    pub(super) key: &'static str,
    pub(super) value: Value,
}

impl KeyedValue {
    pub(super) fn read<T: Field>(&self) -> Result<T, ParamsError> {
        T::read(self.key, &self.value)
    }

    /// Reads one text or a list of texts, and leaves out the empty ones.
    pub(super) fn nonempty_texts(&self) -> Result<Vec<String>, ParamsError> {
        let mut texts: Vec<String> = match &self.value {
            Value::Text(text) => vec![text.clone()],
            _ => self.read()?,
        };
        texts.retain(|text| !text.is_empty());
        Ok(texts)
    }

    /// Returns a setting with another value under the same key.
    pub(super) fn with(&self, value: Value) -> Self {
        Self { key: self.key, value }
    }

    /// Makes an error that says that this setting's value must be `expected`.
    pub(super) fn invalid(&self, expected: &str) -> ParamsError {
        ParamsError::invalid(self.key, &self.value, expected)
    }

    /// Returns whether two settings have the same value. Numbers are compared as f32, so `1` agrees
    /// with `1.0`.
    fn agrees_with(&self, other: &Self) -> bool {
        if self.value == other.value {
            return true;
        }
        self.read::<f32>().is_ok_and(|number| other.read() == Ok(number))
    }
}

/// A document that is being translated, key by key, into a [`Layer`].
pub(super) struct KeyReader {
    /// The entries that no call has taken yet. None of them is null.
    unread: NamedValues,
    /// The translation so far.
    pub(super) layer: Layer,
}

impl KeyReader {
    /// Starts to read `settings` for an engine that runs its stages in `order`.
    ///
    /// The order is completed with the stages that the engine lacks, so that a layer above can turn
    /// one of them on.
    pub(super) fn new(mut settings: NamedValues, order: &[Stage]) -> Self {
        settings.retain(|(_, value)| *value != Value::Null);
        let mut layer = Layer::default();
        layer.implied.order = Some(Stage::completing(order));
        Self { unread: settings, layer }
    }

    /// Removes the setting under `key` and returns it. The key is recorded as one that the dialect
    /// uses, whether or not the document has it.
    pub(super) fn take(&mut self, key: &'static str) -> Option<KeyedValue> {
        self.layer.keys.used.push(key);
        let at = self.unread.iter().position(|(name, _)| name == key)?;
        Some(KeyedValue { key, value: self.unread.remove(at).1 })
    }

    /// Returns whether `key` is still unread and has a value that switches its feature on.
    pub(super) fn is_on(&self, key: &str, off_values: &[f32]) -> bool {
        self.unread.iter().any(|(name, value)| name == key && !is_off(value, off_values))
    }

    /// Drops keys that the engine itself does not read. Each one that is switched on gives a
    /// warning with `reason`.
    pub(super) fn ignore(&mut self, keys: &OffValues, reason: &str) {
        for &(key, off_values) in keys {
            if self.is_on(key, off_values) {
                self.warn(Warning::no_effect(key, reason));
            }
            self.unread.retain(|(name, _)| name != key);
            self.layer.keys.warned.push(key);
        }
    }

    /// Replaces the unread value under `key` with `new`, if it is a finite number for which
    /// `is_meant` is true. This copies an engine that replaces such numbers where the native check
    /// would refuse them.
    pub(super) fn replace(&mut self, key: &str, is_meant: impl Fn(f32) -> bool, new: &Value) {
        for (_, value) in self.unread.iter_mut().filter(|(name, _)| name == key) {
            if f32::read(key, value).is_ok_and(|number| number.is_finite() && is_meant(number)) {
                value.clone_from(new);
            }
        }
    }

    /// Takes the setting under any of `spellings`. It is an error for two of them to have different
    /// values.
    pub(super) fn take_any(
        &mut self,
        spellings: &[&'static str],
    ) -> Result<Option<KeyedValue>, ParamsError> {
        let mut found = spellings.iter().filter_map(|key| self.take(key));
        let Some(first) = found.next() else { return Ok(None) };
        let Some(other) = found.find(|other| !other.agrees_with(&first)) else {
            return Ok(Some(first));
        };
        let first = format!("{} {}", first.key, first.value);
        let other = format!("{} {}", other.key, other.value);
        Err(ParamsError::conflict(first, other, "they are names for one setting"))
    }

    /// Takes all of `spellings` and returns the first that is there, for an engine that prefers one
    /// spelling to another. A later one with a different value gives a warning.
    pub(super) fn take_first(&mut self, spellings: &[&'static str]) -> Option<KeyedValue> {
        let found: Vec<KeyedValue> = spellings.iter().filter_map(|key| self.take(key)).collect();
        let mut found = found.into_iter();
        let winner = found.next()?;
        for loser in found {
            if !winner.agrees_with(&loser) {
                self.warn(Warning::no_effect(loser.key, format!("{} replaces it", winner.key)));
            }
        }
        Some(winner)
    }

    /// Takes the setting under any of `spellings`, and reads it as a `T`.
    pub(super) fn read<T: Field>(
        &mut self,
        spellings: &[&'static str],
    ) -> Result<Option<T>, ParamsError> {
        self.take_any(spellings)?.map(|setting| setting.read()).transpose()
    }

    /// Checks a setting, and stores it as the native parameter `name` unless that is set already.
    /// An error names the key that the user wrote.
    pub(super) fn state(&mut self, name: &str, setting: &KeyedValue) -> Result<(), ParamsError> {
        // The value is checked by itself, so that any error is certain to be about this key.
        let mut alone = SamplingParams::default();
        let with_users_key = |error: ParamsError| error.renamed(name, setting.key);
        let is_native = alone.set(name, &setting.value).map_err(with_users_key)?;
        debug_assert!(is_native, "{name}");
        alone.validate_each().map_err(with_users_key)?;
        self.layer.spellings.note(name, setting.key);
        self.layer.stated = std::mem::take(&mut self.layer.stated).or(alone);
        Ok(())
    }

    /// Reads keys that have the same name and meaning as native parameters.
    pub(super) fn copy(&mut self, names: &[&'static str]) -> Result<(), ParamsError> {
        for &name in names {
            self.rename(name, &[name])?;
        }
        Ok(())
    }

    /// Reads any of `spellings` as the native parameter `name`.
    pub(super) fn rename(
        &mut self,
        name: &str,
        spellings: &[&'static str],
    ) -> Result<(), ParamsError> {
        if let Some(setting) = self.take_any(spellings)? {
            self.state(name, &setting)?;
        }
        Ok(())
    }

    /// Raises the unread number under `key` to `least` if it is lower, for an engine that treats
    /// all such values alike.
    pub(super) fn raise(&mut self, key: &str, least: u8) {
        self.replace(key, |number| number < least.into(), &Value::Integer(least.into()));
    }

    /// Reads the size of a window over the latest tokens. Each number in `whole_history` means all
    /// of them, and is returned as [`UNLIMITED`].
    pub(super) fn window(
        &mut self,
        spellings: &[&'static str],
        whole_history: &[i128],
    ) -> Result<Option<usize>, ParamsError> {
        let Some(setting) = self.take_any(spellings)? else {
            return Ok(None);
        };
        if setting.value.as_integer().is_some_and(|count| whole_history.contains(&count)) {
            return Ok(Some(UNLIMITED));
        }
        let expected = format!("a number of tokens, or {} for all", whole_history[0]);
        setting.read().map(Some).map_err(|_| setting.invalid(&expected))
    }

    /// Reads `eta_cutoff` and `epsilon_cutoff` for an engine that gives them in units of 0.0001.
    pub(super) fn cutoffs_in_ten_thousandths(&mut self) -> Result<(), ParamsError> {
        let probability = |setting: KeyedValue| match setting.read::<f32>()? {
            units @ 0.0..=10_000.0 => Ok(units / 10_000.0),
            _ => Err(setting.invalid("from 0 to 10000, as its unit is 0.0001")),
        };
        self.layer.stated.eta_cutoff = self.take("eta_cutoff").map(probability).transpose()?;
        self.layer.stated.epsilon_cutoff =
            self.take("epsilon_cutoff").map(probability).transpose()?;
        Ok(())
    }

    pub(super) fn warn(&mut self, warning: Warning) {
        self.layer.warnings.push(warning.shortened());
    }

    /// Returns the layer, with a warning for each key that is left unread. A key gives no warning
    /// if it is `unrelated` to sampling, or is `unsupported` but switched off.
    pub(super) fn finish(mut self, unrelated: &[&str], unsupported: &OffValues) -> Layer {
        let mut warnings = self.unread.into_iter().filter_map(|(key, value)| {
            warning_for_leftover(key, &value, unrelated, unsupported).map(Warning::shortened)
        });
        self.layer.warnings.extend(warnings.by_ref().take(MOST_WARNED_KEYS));
        let more = warnings.count();
        if more > 0 {
            self.layer.warnings.push(Warning::UnknownKey(format!("each of {more} more keys")));
        }
        self.layer.keys.warned.extend(unsupported.iter().map(|&(key, _)| key));
        self.layer
    }
}

/// Returns the warning, if any, for a key that the dialect did not take.
fn warning_for_leftover(
    key: String,
    value: &Value,
    unrelated: &[&str],
    unsupported: &OffValues,
) -> Option<Warning> {
    if UNRELATED_EVERYWHERE.contains(&key.as_str()) || unrelated.contains(&key.as_str()) {
        return None;
    }
    match unsupported.iter().find(|(name, _)| *name == key) {
        Some((_, off_values)) if is_off(value, off_values) => None,
        Some(_) => Some(Warning::Unsupported(key)),
        None => Some(Warning::UnknownKey(redact::in_name(&key))),
    }
}

/// Returns whether a value leaves its feature off: it is `false`, empty, or one of `off_values`.
fn is_off(value: &Value, off_values: &[f32]) -> bool {
    *value == Value::Bool(false)
        || value.is_empty()
        || f32::read("", value).is_ok_and(|number| off_values.contains(&number))
}

/// Returns the items of a list of samplers, which may be one text with `separators` between them.
/// It refuses more than [`MOST_SAMPLERS`].
pub(super) fn sampler_names(
    setting: &KeyedValue,
    separators: &[char],
) -> Result<Vec<Value>, ParamsError> {
    // The names are counted before they are copied, so that a huge list costs no memory.
    let count = match &setting.value {
        Value::Text(text) => text.split(separators).filter(|part| !part.trim().is_empty()).count(),
        Value::List(items) => items.len(),
        _ => 0,
    };
    check_sampler_count(setting, count)?;
    let mut names = list_items(setting, separators)?;
    // A number that is cut out of a text could be one of a watermark's keys, and an error would show
    // it. No sampler has so large an id.
    if matches!(setting.value, Value::Text(_)) {
        for name in &mut names {
            if name.as_integer().is_some_and(|id| !(0..100).contains(&id)) {
                *name = Value::Text(redact::HIDDEN.into());
            }
        }
    }
    Ok(names)
}

/// Refuses a list of more than [`MOST_SAMPLERS`] samplers.
pub(super) fn check_sampler_count(setting: &KeyedValue, count: usize) -> Result<(), ParamsError> {
    require!(
        count <= MOST_SAMPLERS,
        setting.key,
        format_args!("a list of {count}"),
        "at most {MOST_SAMPLERS} samplers"
    );
    Ok(())
}

/// Returns the items of a list, or the parts of a text between `separators`. A part that is a whole
/// number becomes an integer.
pub(super) fn list_items(
    setting: &KeyedValue,
    separators: &[char],
) -> Result<Vec<Value>, ParamsError> {
    let item = |part: &str| part.parse().map_or_else(|_| Value::Text(part.into()), Value::Integer);
    match &setting.value {
        Value::List(items) => Ok(items.clone()),
        Value::Text(text) => {
            let parts = text.split(separators).map(str::trim);
            Ok(parts.filter(|part| !part.is_empty()).map(item).collect())
        }
        _ => Err(setting.invalid("a list")),
    }
}
