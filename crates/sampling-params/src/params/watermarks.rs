//! The settings of the three watermarks. No error and no `Debug` output shows a key.

use std::fmt;

use super::field::Field;
use super::range::{self, check_positive_count};
use super::records::{Record, map};
use crate::document::value::Value;
use crate::{ParamsError, redact, refuse, require};

/// The most keys that SynthID can have. Each key costs a pass over the survivors at every step.
const MOST_KEYS: usize = 128;
/// The most tokens in a context. Each of them is hashed at every step.
const LONGEST_CONTEXT: usize = 1024;
/// The most entries in SynthID's sampling table.
const LARGEST_TABLE: usize = 1 << 24;

/// One of the two watermarks of transformers. In a document, a map that has `ngram_len` is SynthID,
/// and any other map is a green list.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum WatermarkingConfig {
    /// The text is marked with a green list.
    GreenList(GreenList),
    /// The text is marked with SynthID.
    SynthId(SynthId),
}

/// A watermark that favours a share of the vocabulary, which the last token and a key choose.
///
/// The scheme is from [A Watermark for Large Language Models](https://arxiv.org/abs/2301.10226).
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct GreenList {
    /// The share of the vocabulary that is green. It is strictly between 0 and 1, and 0.25 by
    /// default.
    pub greenlist_ratio: f64,
    /// The amount that is added to the logits of the green tokens. It is 2 by default.
    pub bias: f32,
    /// The secret key, which detection needs too.
    pub hashing_key: u64,
    /// Nothing is marked while the history has fewer tokens than this. It is 1 by default.
    pub context_width: usize,
}

/// A watermark that shifts probability towards the tokens that win a keyed tournament.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SynthId {
    /// The number of tokens that are hashed together: a context and the candidate after it. It is
    /// from 2 to 1,024.
    pub ngram_len: usize,
    /// The secret keys, of which there are from 1 to 128.
    pub keys: Vec<i64>,
    /// The number of entries in the table of random bits that the hashes index. It is from 1 to
    /// 2²⁴, and 65,536 by default.
    pub sampling_table_size: usize,
    /// The seed from which the sampling table is filled. It is 0 by default.
    pub sampling_table_seed: u64,
    /// A context is not marked again within this many tokens. It is 1,024 by default.
    pub context_history_size: usize,
    /// If this is true, the first tokens, which have no whole context, are not marked.
    pub skip_first_ngram_calls: bool,
}

/// A watermark that draws each token with noise that a key and the last tokens choose.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyedGumbel {
    /// The secret key, which detection needs too.
    pub key: u64,
    /// The number of the last tokens that make up a context. It is from 1 to 1,024, and 4 by
    /// default.
    pub context_width: usize,
    /// The tokens that are searched for an earlier copy of the context. After a repeated context,
    /// the draw is a plain one.
    pub deduplicate_contexts: ContextScope,
    /// The number of the latest tokens that are searched for a repeated context. It is 8,192 by
    /// default, and `None` searches them all.
    pub deduplicate_contexts_max_history: Option<usize>,
}

/// The tokens in which the keyed draw looks for a repeat of its context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContextScope {
    /// No tokens are searched, so no context counts as a repeat.
    None,
    /// Only the output is searched.
    #[default]
    SingleTurn,
    /// The prompt and the output are searched.
    All,
}

impl GreenList {
    /// Makes a green list with this key and the defaults of transformers.
    pub fn new(hashing_key: u64) -> Self {
        Self { greenlist_ratio: 0.25, bias: 2.0, hashing_key, context_width: 1 }
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        /// The key that transformers uses when a document gives none.
        const TRANSFORMERS_KEY: u64 = 15_485_863;
        let keys = ["greenlist_ratio", "bias", "hashing_key", "context_width", "seeding_scheme"];
        let record = Record::new(name, value, &keys)?;
        record.require("seeding_scheme", Value::Text("lefthash".into()))?;
        let default = Self::new(TRANSFORMERS_KEY);
        let greenlist_ratio = match record.get("greenlist_ratio") {
            None => default.greenlist_ratio,
            Some(&Value::Float(ratio)) => ratio,
            Some(other) => refuse!(&record.field("greenlist_ratio"), other, "above 0 and below 1"),
        };
        Ok(Self {
            greenlist_ratio,
            bias: record.read_or("bias", default.bias)?,
            hashing_key: secret_or(&record, "hashing_key", Some(default.hashing_key))?,
            context_width: record.read_or("context_width", default.context_width)?,
        })
    }

    fn write(&self) -> Value {
        map([
            ("greenlist_ratio", Value::Float(self.greenlist_ratio)),
            ("bias", self.bias.write()),
            ("hashing_key", Value::Integer(self.hashing_key.into())),
            ("context_width", self.context_width.write()),
        ])
    }

    fn validate(&self) -> Result<(), ParamsError> {
        let ratio = self.greenlist_ratio;
        require!(
            ratio > 0.0 && ratio < 1.0,
            "watermarking_config.greenlist_ratio",
            ratio,
            "above 0 and below 1"
        );
        range::FINITE.check("watermarking_config.bias", self.bias)?;
        check_positive_count("watermarking_config.context_width", self.context_width)
    }
}

impl SynthId {
    /// Makes a SynthID watermark with these keys and the defaults of transformers.
    pub fn new(ngram_len: usize, keys: impl IntoIterator<Item = i64>) -> Self {
        Self {
            ngram_len,
            keys: keys.into_iter().collect(),
            sampling_table_size: 1 << 16,
            sampling_table_seed: 0,
            context_history_size: 1024,
            skip_first_ngram_calls: false,
        }
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        #[rustfmt::skip]
        let record = Record::new(name, value, &[
            "ngram_len", "keys", "sampling_table_size", "sampling_table_seed", "context_history_size",
            "skip_first_ngram_calls", "debug_mode",
        ])?;
        record.require("debug_mode", Value::Bool(false))?;
        let keys_field = record.field("keys");
        let Some(Value::List(keys)) = record.get("keys") else {
            refuse!(&keys_field, "not a list", "a list of whole numbers")
        };
        let ngram_len = record.read_or("ngram_len", 0)?;
        let keys = keys.iter().map(|key| secret(&keys_field, key, "a signed"));
        let keys = keys.collect::<Result<_, _>>()?;
        let default = Self::new(0, []);
        Ok(Self {
            ngram_len,
            keys,
            sampling_table_size: record
                .read_or("sampling_table_size", default.sampling_table_size)?,
            sampling_table_seed: secret_or(&record, "sampling_table_seed", Some(0))?,
            context_history_size: record
                .read_or("context_history_size", default.context_history_size)?,
            skip_first_ngram_calls: record.read_or("skip_first_ngram_calls", false)?,
        })
    }

    fn write(&self) -> Value {
        let keys = self.keys.iter().map(|&key| Value::Integer(key.into())).collect();
        map([
            ("ngram_len", self.ngram_len.write()),
            ("keys", Value::List(keys)),
            ("sampling_table_size", self.sampling_table_size.write()),
            ("sampling_table_seed", Value::Integer(self.sampling_table_seed.into())),
            ("context_history_size", self.context_history_size.write()),
            ("skip_first_ngram_calls", self.skip_first_ngram_calls.write()),
        ])
    }

    fn validate(&self) -> Result<(), ParamsError> {
        check_within("watermarking_config.ngram_len", self.ngram_len, 2, LONGEST_CONTEXT)?;
        check_within("watermarking_config.keys' length", self.keys.len(), 1, MOST_KEYS)?;
        let table_size = self.sampling_table_size;
        check_within("watermarking_config.sampling_table_size", table_size, 1, LARGEST_TABLE)
    }
}

impl Field for WatermarkingConfig {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let config = if value.get("ngram_len").is_some() {
            SynthId::read(name, value).map(Self::SynthId)
        } else {
            GreenList::read(name, value).map(Self::GreenList)
        };
        config.map_err(without_misplaced_key)
    }

    fn write(&self) -> Value {
        match self {
            Self::GreenList(config) => config.write(),
            Self::SynthId(config) => config.write(),
        }
    }

    fn validate(&self) -> Result<(), ParamsError> {
        match self {
            Self::GreenList(config) => config.validate().map_err(without_misplaced_key),
            Self::SynthId(config) => config.validate().map_err(without_misplaced_key),
        }
    }
}

impl KeyedGumbel {
    const HISTORY: &str = "deduplicate_contexts_max_history";

    /// Makes a keyed draw with this key and vLLM's defaults.
    pub fn new(key: u64) -> Self {
        Self {
            key,
            context_width: 4,
            deduplicate_contexts: ContextScope::SingleTurn,
            deduplicate_contexts_max_history: Some(8192),
        }
    }

    fn check_ranges(&self) -> Result<(), ParamsError> {
        check_within("watermark_config.context_width", self.context_width, 1, LONGEST_CONTEXT)?;
        let history = self.deduplicate_contexts_max_history.unwrap_or(1);
        check_positive_count(&format!("watermark_config.{}", Self::HISTORY), history)
    }

    fn read_record(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let keys =
            ["key", "context_width", "deduplicate_contexts", Self::HISTORY, "algorithm", "prf"];
        let record = Record::new(name, value, &keys)?;
        let default = Self::new(0);
        record.require("algorithm", Value::Text("gumbel".into()))?;
        record.require("prf", Value::Text("philox".into()))?;
        Ok(Self {
            key: secret_or(&record, "key", None)?,
            context_width: record.read_or("context_width", default.context_width)?,
            deduplicate_contexts: record
                .read_or("deduplicate_contexts", default.deduplicate_contexts)?,
            // Under this key, null means "no limit" and not "use the default".
            deduplicate_contexts_max_history: match value.get(Self::HISTORY) {
                None => default.deduplicate_contexts_max_history,
                Some(Value::Null) => None,
                Some(count) => Some(usize::read(&record.field(Self::HISTORY), count)?),
            },
        })
    }
}

impl Field for KeyedGumbel {
    fn validate(&self) -> Result<(), ParamsError> {
        self.check_ranges().map_err(without_misplaced_key)
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        Self::read_record(name, value).map_err(without_misplaced_key)
    }

    fn write(&self) -> Value {
        let history = self.deduplicate_contexts_max_history;
        map([
            ("key", Value::Integer(self.key.into())),
            ("context_width", self.context_width.write()),
            ("deduplicate_contexts", self.deduplicate_contexts.write()),
            (Self::HISTORY, history.map_or(Value::Null, |count| count.write())),
        ])
    }
}

impl Field for ContextScope {
    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let scope = [Self::None, Self::SingleTurn, Self::All]
            .into_iter()
            .find(|scope| scope.write() == *value);
        scope.ok_or_else(|| ParamsError::invalid(name, value, "none, single_turn or all"))
    }

    fn write(&self) -> Value {
        let name = match self {
            Self::None => "none",
            Self::SingleTurn => "single_turn",
            Self::All => "all",
        };
        Value::Text(name.into())
    }
}

/// Hides the numbers in the value that an error about a watermark quotes, as the value may be a key
/// under the wrong name. A small number stays, since it is far more likely to be meant for that name.
fn without_misplaced_key(mut error: ParamsError) -> ParamsError {
    const LEAST_HIDDEN: f64 = 10_000.0;
    if let ParamsError::Invalid { value, .. } = &mut error {
        match value.parse::<f64>() {
            Ok(number) if number.abs() < LEAST_HIDDEN || !number.is_finite() => {}
            Ok(_) => *value = redact::HIDDEN.into(),
            // These words give the length of a list or a map, and none of its contents.
            Err(_) if value.starts_with("a list of") || value.starts_with("a map of") => {}
            Err(_) => *value = redact::everywhere(value),
        }
    }
    error
}

fn check_within(field: &str, count: usize, least: usize, most: usize) -> Result<(), ParamsError> {
    require!((least..=most).contains(&count), field, count, "from {least} to {most}");
    Ok(())
}

/// Reads a secret key. The error does not quote the value, which could be a mistyped key. `sign` is
/// "a signed" or "an unsigned", to match `T`.
fn secret<T: TryFrom<i128>>(field: &str, value: &Value, sign: &str) -> Result<T, ParamsError> {
    let key = value.as_integer().and_then(|key| key.try_into().ok());
    key.ok_or_else(|| {
        ParamsError::invalid(field, "something else", format!("{sign} whole number of 64 bits"))
    })
}

/// Reads the unsigned secret under `key`. A missing one is `default`, or an error if that is
/// `None`.
fn secret_or(record: &Record<'_>, key: &str, default: Option<u64>) -> Result<u64, ParamsError> {
    match record.get(key) {
        Some(value) => secret(&record.field(key), value, "an unsigned"),
        None => default.ok_or_else(|| ParamsError::invalid(&record.field(key), "missing", "set")),
    }
}

impl From<GreenList> for WatermarkingConfig {
    fn from(config: GreenList) -> Self {
        Self::GreenList(config)
    }
}

impl From<SynthId> for WatermarkingConfig {
    fn from(config: SynthId) -> Self {
        Self::SynthId(config)
    }
}

/// Implements `Debug` with only the listed fields, so that a secret key never reaches a log.
macro_rules! debug_only {
    ($type:ident: $($field:ident),*) => {
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    };
}

debug_only!(GreenList: greenlist_ratio, bias, context_width);
debug_only!(SynthId: ngram_len, sampling_table_size, context_history_size, skip_first_ngram_calls);
debug_only!(KeyedGumbel: context_width, deduplicate_contexts, deduplicate_contexts_max_history);
