//! What every foreign dialect does: take the keys that it knows, and judge the rest.

use super::deferred::UNLIMITED;
use crate::document::value::Value;
use crate::params::field::Field;
use crate::params::native::UNRELATED_EVERYWHERE;
use crate::{Layer, ParamsError, SamplingParams, Stage, Warning, require};

/// Features that are not implemented, each with the numbers that leave it off.
/// `false` and empty values always do.
pub(super) type Unsupported = [(&'static str, &'static [f32])];

/// Keys past this many get one warning together.
const MOST_WARNED_KEYS: usize = 256;
/// The most items of a list of samplers, each of which can give a warning.
const MOST_SAMPLERS: usize = 256;

/// A value, and its key as the user spelt it.
pub(super) struct Setting {
    pub(super) key: &'static str,
    pub(super) value: Value,
}

impl Setting {
    pub(super) fn read<T: Field>(&self) -> Result<T, ParamsError> {
        T::read(self.key, &self.value)
    }

    /// Another value under the same key.
    pub(super) fn with(&self, value: Value) -> Self {
        Self { key: self.key, value }
    }

    pub(super) fn invalid(&self, expected: &str) -> ParamsError {
        ParamsError::invalid(self.key, &self.value, expected)
    }

    fn agrees_with(&self, other: &Self) -> bool {
        self.value == other.value
            || self.read::<f32>().is_ok_and(|number| other.read() == Ok(number))
    }
}

pub(super) struct Reader {
    unread: Vec<(String, Value)>,
    pub(super) layer: Layer,
}

impl Reader {
    /// The order is given every stage, so that a layer above can turn on one that the engine lacks.
    pub(super) fn new(mut settings: Vec<(String, Value)>, order: &[Stage]) -> Self {
        settings.retain(|(_, value)| *value != Value::Null);
        let mut layer = Layer::default();
        layer.implied.order = Some(Stage::completing(order));
        Self { unread: settings, layer }
    }

    pub(super) fn take(&mut self, key: &'static str) -> Option<Setting> {
        self.layer.keys.used.push(key);
        let at = self.unread.iter().position(|(name, _)| name == key)?;
        Some(Setting { key, value: self.unread.remove(at).1 })
    }

    /// Whether the key is there, unread, and is switched on.
    pub(super) fn is_on(&self, key: &str, off_values: &[f32]) -> bool {
        self.unread.iter().any(|(name, value)| name == key && !is_off(value, off_values))
    }

    /// Drops keys that the engine itself does not read, and says so of each that is switched on.
    pub(super) fn ignore(&mut self, keys: &Unsupported, reason: &str) {
        for &(key, off_values) in keys {
            if self.is_on(key, off_values) {
                self.warn(Warning::no_effect(key, reason));
            }
            self.unread.retain(|(name, _)| name != key);
            self.layer.keys.warned.push(key);
        }
    }

    /// Puts `new` in the place of a number for which `is_meant`, as an engine does.
    pub(super) fn replace(&mut self, key: &str, is_meant: impl Fn(f32) -> bool, new: &Value) {
        for (_, value) in self.unread.iter_mut().filter(|(name, _)| name == key) {
            if f32::read(key, value).is_ok_and(|number| number.is_finite() && is_meant(number)) {
                value.clone_from(new);
            }
        }
    }

    /// The setting under any of `spellings`, which must agree.
    pub(super) fn take_any(
        &mut self,
        spellings: &[&'static str],
    ) -> Result<Option<Setting>, ParamsError> {
        let mut found = spellings.iter().filter_map(|key| self.take(key));
        let Some(first) = found.next() else { return Ok(None) };
        let Some(other) = found.find(|other| !other.agrees_with(&first)) else {
            return Ok(Some(first));
        };
        let [first, other] = [first, other].map(|Setting { key, value }| format!("{key} {value}"));
        Err(ParamsError::conflict(first, other, "they are names for one setting"))
    }

    /// For two spellings of which the engine itself prefers one.
    pub(super) fn take_preferring(
        &mut self,
        preferred: &'static str,
        other: &'static str,
    ) -> Option<Setting> {
        self.take_first(&[preferred, other])
    }

    /// The first of some spellings that is there, as the engine itself chooses.
    pub(super) fn take_first(&mut self, spellings: &[&'static str]) -> Option<Setting> {
        let mut found =
            Vec::from_iter(spellings.iter().filter_map(|key| self.take(key))).into_iter();
        let winner = found.next()?;
        for loser in found.filter(|loser| !winner.agrees_with(loser)) {
            self.warn(Warning::no_effect(loser.key, format!("{} replaces it", winner.key)));
        }
        Some(winner)
    }

    pub(super) fn read<T: Field>(
        &mut self,
        spellings: &[&'static str],
    ) -> Result<Option<T>, ParamsError> {
        self.take_any(spellings)?.map(|setting| setting.read()).transpose()
    }

    /// States the native parameter `name`. An error names the key that the user wrote.
    pub(super) fn state(&mut self, name: &str, setting: &Setting) -> Result<(), ParamsError> {
        let mut alone = SamplingParams::default();
        let is_native = alone
            .set(name, &setting.value)
            .and_then(|is_native| alone.validate_each().map(|()| is_native))
            .map_err(|error| error.renamed(name, setting.key))?;
        debug_assert!(is_native, "{name}");
        self.layer.stated = std::mem::take(&mut self.layer.stated).or(alone);
        Ok(())
    }

    /// Keys that mean what the native parameters of those names do.
    pub(super) fn copy(&mut self, names: &[&'static str]) -> Result<(), ParamsError> {
        names.iter().try_for_each(|&name| self.rename(name, &[name]))
    }

    /// Other spellings of the native parameter `name`.
    pub(super) fn rename(
        &mut self,
        name: &str,
        spellings: &[&'static str],
    ) -> Result<(), ParamsError> {
        self.take_any(spellings)?.map_or(Ok(()), |setting| self.state(name, &setting))
    }

    /// Raises a number that is below `least`, for engines that treat all such values alike.
    pub(super) fn raise(&mut self, key: &str, least: u8) {
        self.replace(key, |number| number < least.into(), &Value::Integer(least.into()));
    }

    /// A count of latest tokens, for which each of `whole_history` means all of them.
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

    /// `eta_cutoff` and `epsilon_cutoff`, in units of 0.0001.
    pub(super) fn cutoffs_in_ten_thousandths(&mut self) -> Result<(), ParamsError> {
        let probability = |setting: Setting| match setting.read::<f32>()? {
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

    /// Warns about each key that is left, unless it is `unrelated` to sampling or switched off.
    pub(super) fn finish(mut self, unrelated: &[&str], unsupported: &Unsupported) -> Layer {
        let warning = |(key, value): (String, Value)| {
            if UNRELATED_EVERYWHERE.contains(&key.as_str()) || unrelated.contains(&key.as_str()) {
                return None;
            }
            match unsupported.iter().find(|(name, _)| *name == key) {
                Some((_, off_values)) if is_off(&value, off_values) => None,
                Some(_) => Some(Warning::Unsupported(key)),
                None => Some(Warning::UnknownKey(key)),
            }
        };
        let mut warnings = self.unread.into_iter().filter_map(warning).map(Warning::shortened);
        self.layer.warnings.extend(warnings.by_ref().take(MOST_WARNED_KEYS));
        let more = warnings.count();
        self.layer
            .warnings
            .extend((more > 0).then(|| Warning::UnknownKey(format!("each of {more} more keys"))));
        self.layer.keys.warned.extend(unsupported.iter().map(|&(key, _)| key));
        self.layer
    }
}

fn is_off(value: &Value, off_values: &[f32]) -> bool {
    *value == Value::Bool(false)
        || value.is_empty()
        || f32::read("", value).is_ok_and(|number| off_values.contains(&number))
}

/// As [`list_items`], for the names of samplers.
pub(super) fn sampler_names(
    setting: &Setting,
    separators: &[char],
) -> Result<Vec<Value>, ParamsError> {
    check_sampler_count(
        setting,
        match &setting.value {
            Value::Text(text) => {
                text.split(separators).filter(|part| !part.trim().is_empty()).count()
            }
            Value::List(items) => items.len(),
            _ => 0,
        },
    )?;
    list_items(setting, separators)
}

pub(super) fn check_sampler_count(setting: &Setting, count: usize) -> Result<(), ParamsError> {
    require!(
        count <= MOST_SAMPLERS,
        setting.key,
        format_args!("a list of {count}"),
        "at most {MOST_SAMPLERS} samplers"
    );
    Ok(())
}

/// The items of a list, or the parts of a text between `separators`.
pub(super) fn list_items(
    setting: &Setting,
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
