//! The settings of the three watermarks. No error and no `Debug` output shows a key.

use std::fmt;

use super::field::Field;
use super::range::{self, check_positive_count};
use super::records::{Record, map};
use crate::document::value::Value;
use crate::{ParamsError, refuse, require};

/// Each of SynthID's keys is a pass over the survivors, and each token of a context is hashed.
const MOST_KEYS: usize = 128;
const LONGEST_CONTEXT: usize = 1024;
const LARGEST_TABLE: usize = 1 << 24;

/// One of transformers' watermarks. A map with `ngram_len` is SynthID.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum WatermarkingConfig {
    /// A green list.
    GreenList(GreenList),
    /// SynthID.
    SynthId(SynthId),
}

/// Favours a share of the vocabulary that the last token and a key choose.
#[derive(Clone, PartialEq)]
#[non_exhaustive]
pub struct GreenList {
    /// The share: strictly between 0 and 1, and 0.25 by default.
    pub greenlist_ratio: f64,
    /// What is added to their logits; 2 by default.
    pub bias: f32,
    /// The secret.
    pub hashing_key: u64,
    /// Nothing is marked while the history is shorter; 1 by default.
    pub context_width: usize,
}

/// Shifts probability towards tokens that win a keyed tournament.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SynthId {
    /// One more than the tokens of a context. From 2 to 1,024.
    pub ngram_len: usize,
    /// The secret: from 1 to 128 keys.
    pub keys: Vec<i64>,
    /// From 1 to 2²⁴; 65,536 by default.
    pub sampling_table_size: usize,
    /// The seed of that table; 0 by default.
    pub sampling_table_seed: u64,
    /// A context is not marked again within this many tokens; 1,024 by default.
    pub context_history_size: usize,
    /// The first tokens, which have no whole context, are not marked.
    pub skip_first_ngram_calls: bool,
}

/// Draws with noise that a key and the last tokens choose.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyedGumbel {
    /// The secret.
    pub key: u64,
    /// The tokens of a context. From 1 to 1,024; 4 by default.
    pub context_width: usize,
    /// Where a context counts as a repeat, after which the draw is a plain one.
    pub deduplicate_contexts: ContextScope,
    /// How many of the latest tokens are searched for it; 8,192 by default. `None` is all.
    pub deduplicate_contexts_max_history: Option<usize>,
}

/// The tokens in which the keyed draw looks for a repeat of its context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ContextScope {
    /// No tokens.
    None,
    /// The output.
    #[default]
    SingleTurn,
    /// The prompt and the output.
    All,
}

impl GreenList {
    /// With transformers' defaults.
    pub fn new(hashing_key: u64) -> Self {
        Self { greenlist_ratio: 0.25, bias: 2.0, hashing_key, context_width: 1 }
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        const TRANSFORMERS_KEY: u64 = 15_485_863;
        let keys = ["greenlist_ratio", "bias", "hashing_key", "context_width", "seeding_scheme"];
        let (record, default) = (Record::new(name, value, &keys)?, Self::new(TRANSFORMERS_KEY));
        record.require("seeding_scheme", Value::Text("lefthash".into()))?;
        Ok(Self {
            greenlist_ratio: match record.get("greenlist_ratio") {
                None => default.greenlist_ratio,
                Some(&Value::Float(ratio)) => ratio,
                Some(other) => {
                    refuse!(&record.field("greenlist_ratio"), other, "above 0 and below 1")
                }
            },
            bias: record.read_or("bias", default.bias)?,
            hashing_key: secret_or(&record, "hashing_key", Some(default.hashing_key))?,
            context_width: record.read_or("context_width", default.context_width)?,
        })
    }
}

impl SynthId {
    /// With transformers' defaults.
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
        let (field, default) = (record.field("keys"), Self::new(0, []));
        let Some(Value::List(keys)) = record.get("keys") else {
            refuse!(&field, "not a list", "a list of whole numbers")
        };
        Ok(Self {
            ngram_len: record.read_or("ngram_len", 0)?,
            keys: keys
                .iter()
                .map(|key| secret(&field, key, "a signed"))
                .collect::<Result<_, _>>()?,
            sampling_table_size: record
                .read_or("sampling_table_size", default.sampling_table_size)?,
            sampling_table_seed: secret_or(&record, "sampling_table_seed", Some(0))?,
            context_history_size: record
                .read_or("context_history_size", default.context_history_size)?,
            skip_first_ngram_calls: record.read_or("skip_first_ngram_calls", false)?,
        })
    }
}

impl Field for WatermarkingConfig {
    fn validate(&self) -> Result<(), ParamsError> {
        let within = |key: &str, count: usize, least: usize, most: usize| {
            require!(
                (least..=most).contains(&count),
                &format!("watermarking_config.{key}"),
                count,
                "from {least} to {most}"
            );
            Ok(())
        };
        match self {
            &Self::GreenList(GreenList { greenlist_ratio: ratio, bias, context_width, .. }) => {
                require!(
                    ratio > 0.0 && ratio < 1.0,
                    "watermarking_config.greenlist_ratio",
                    ratio,
                    "above 0 and below 1"
                );
                range::FINITE.check("watermarking_config.bias", bias)?;
                check_positive_count("watermarking_config.context_width", context_width)
            }
            Self::SynthId(config) => {
                within("ngram_len", config.ngram_len, 2, LONGEST_CONTEXT)?;
                within("keys' length", config.keys.len(), 1, MOST_KEYS)?;
                within("sampling_table_size", config.sampling_table_size, 1, LARGEST_TABLE)
            }
        }
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        match value.get("ngram_len") {
            Some(_) => SynthId::read(name, value).map(Self::SynthId),
            None => GreenList::read(name, value).map(Self::GreenList),
        }
    }

    fn write(&self) -> Value {
        match self {
            Self::GreenList(config) => map([
                ("greenlist_ratio", Value::Float(config.greenlist_ratio)),
                ("bias", config.bias.write()),
                ("hashing_key", Value::Integer(config.hashing_key.into())),
                ("context_width", config.context_width.write()),
            ]),
            Self::SynthId(config) => map([
                ("ngram_len", config.ngram_len.write()),
                (
                    "keys",
                    Value::List(
                        config.keys.iter().map(|&key| Value::Integer(key.into())).collect(),
                    ),
                ),
                ("sampling_table_size", config.sampling_table_size.write()),
                ("sampling_table_seed", Value::Integer(config.sampling_table_seed.into())),
                ("context_history_size", config.context_history_size.write()),
                ("skip_first_ngram_calls", config.skip_first_ngram_calls.write()),
            ]),
        }
    }
}

impl KeyedGumbel {
    const HISTORY: &str = "deduplicate_contexts_max_history";

    /// With vLLM's defaults.
    pub fn new(key: u64) -> Self {
        let deduplicate_contexts = ContextScope::SingleTurn;
        Self {
            key,
            context_width: 4,
            deduplicate_contexts,
            deduplicate_contexts_max_history: Some(8192),
        }
    }
}

impl Field for KeyedGumbel {
    fn validate(&self) -> Result<(), ParamsError> {
        let width = self.context_width;
        require!(
            (1..=LONGEST_CONTEXT).contains(&width),
            "watermark_config.context_width",
            width,
            "from 1 to {LONGEST_CONTEXT}"
        );
        let history = self.deduplicate_contexts_max_history.unwrap_or(1);
        check_positive_count(&format!("watermark_config.{}", Self::HISTORY), history)
    }

    fn read(name: &str, value: &Value) -> Result<Self, ParamsError> {
        let keys =
            ["key", "context_width", "deduplicate_contexts", Self::HISTORY, "algorithm", "prf"];
        let (record, default) = (Record::new(name, value, &keys)?, Self::new(0));
        record.require("algorithm", Value::Text("gumbel".into()))?;
        record.require("prf", Value::Text("philox".into()))?;
        Ok(Self {
            key: secret_or(&record, "key", None)?,
            context_width: record.read_or("context_width", default.context_width)?,
            deduplicate_contexts: record
                .read_or("deduplicate_contexts", default.deduplicate_contexts)?,
            deduplicate_contexts_max_history: match value.get(Self::HISTORY) {
                None => default.deduplicate_contexts_max_history,
                Some(Value::Null) => None,
                Some(count) => Some(usize::read(&record.field(Self::HISTORY), count)?),
            },
        })
    }

    fn write(&self) -> Value {
        map([
            ("key", Value::Integer(self.key.into())),
            ("context_width", self.context_width.write()),
            ("deduplicate_contexts", self.deduplicate_contexts.write()),
            (
                Self::HISTORY,
                self.deduplicate_contexts_max_history.map_or(Value::Null, |count| count.write()),
            ),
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
        Value::Text(
            match self {
                Self::None => "none",
                Self::SingleTurn => "single_turn",
                Self::All => "all",
            }
            .into(),
        )
    }
}

fn secret<T: TryFrom<i128>>(field: &str, value: &Value, sign: &str) -> Result<T, ParamsError> {
    let key = value.as_integer().and_then(|key| key.try_into().ok());
    key.ok_or_else(|| {
        ParamsError::invalid(field, "something else", format!("{sign} whole number of 64 bits"))
    })
}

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

macro_rules! debug_only {
    ($type:ident: $($field:ident),*) => {
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type))$(.field(stringify!($field), &self.$field))*.finish_non_exhaustive()
            }
        }
    };
}

debug_only!(GreenList: greenlist_ratio, bias, context_width);
debug_only!(SynthId: ngram_len, sampling_table_size, context_history_size, skip_first_ngram_calls);
debug_only!(KeyedGumbel: context_width, deduplicate_contexts, deduplicate_contexts_max_history);
