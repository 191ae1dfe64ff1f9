//! The logprobs of a token and of its alternatives, as plain values and as tensors.

use candle_core::{Device, Tensor};
use sampling_ops::backend::{Scores, upload};
use serde::{Serialize, Serializer};

use crate::Error;

/// The value that is written for −∞, which JSON cannot hold.
const WRITTEN_NEG_INFINITY: f32 = -9999.0;

/// The id that pads a row of [`LogprobTensors::ids`].
const PADDING_ID: i64 = -1;

/// One position's values, in the request's [`LogprobsMode`](crate::LogprobsMode).
///
/// A token that was removed has −∞. With serde, −∞ is written as −9999 and +∞ as `f32::MAX`, so
/// that JSON stays valid.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token at this position.
    pub token: u32,
    /// The value of `token`, which is a logprob or a logit according to the mode.
    #[serde(serialize_with = "write_value")]
    pub logprob: f32,
    /// How many tokens have a value of at least `logprob`. The sole favourite has rank 1.
    pub rank: u32,
    /// The likeliest tokens that were not removed, best first. Ties go to the lower id.
    #[serde(serialize_with = "write_pairs")]
    pub top: Vec<(u32, f32)>,
    /// The tokens of `logprob_token_ids` with their values, in the order of that list.
    #[serde(serialize_with = "write_pairs")]
    pub named: Vec<(u32, f32)>,
}

/// The [`Logprobs`] of several positions, with a row for each.
///
/// Column 0 is the position's own token. Then come its top tokens, and then its named tokens.
/// Each of those two parts is as wide as its longest row, and is padded with id −1 and value −∞.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogprobTensors {
    /// The token ids, as `[rows, columns]` in i64.
    pub ids: Tensor,
    /// The value of each token in `ids`, as `[rows, columns]` in f32.
    pub values: Tensor,
    /// The rank of each position's own token, as `[rows]` in u32.
    pub ranks: Tensor,
}

impl Logprobs {
    pub(crate) fn new(token: u32, Scores { value, rank, top, named }: Scores) -> Self {
        Self { token, logprob: value, rank, top, named }
    }
}

impl LogprobTensors {
    /// Lays out `rows` on `device`.
    ///
    /// # Errors
    ///
    /// Returns an error if the tensors cannot be made on `device`.
    pub fn new<'a>(
        rows: impl IntoIterator<Item = &'a Logprobs>,
        device: &Device,
    ) -> Result<Self, Error> {
        let rows: Vec<&Logprobs> = rows.into_iter().collect();
        let top_width = rows.iter().map(|row| row.top.len()).max().unwrap_or(0);
        let named_width = rows.iter().map(|row| row.named.len()).max().unwrap_or(0);

        let mut ids = Vec::new();
        let mut values = Vec::new();
        let mut append_padded = |pairs: &[(u32, f32)], width: usize| {
            let end = ids.len() + width;
            ids.extend(pairs.iter().map(|&(id, _)| i64::from(id)));
            ids.resize(end, PADDING_ID);
            values.extend(pairs.iter().map(|&(_, value)| value));
            values.resize(end, f32::NEG_INFINITY);
        };
        for row in &rows {
            append_padded(&[(row.token, row.logprob)], 1);
            append_padded(&row.top, top_width);
            append_padded(&row.named, named_width);
        }
        let ranks = rows.iter().map(|row| row.rank).collect();

        let shape = (rows.len(), 1 + top_width + named_width);
        Ok(Self {
            ids: upload(ids, shape, device)?,
            values: upload(values, shape, device)?,
            ranks: upload(ranks, rows.len(), device)?,
        })
    }
}

/// Replaces an infinite value with a finite one that JSON can hold.
pub(crate) fn finite(value: f32) -> f32 {
    if value == f32::NEG_INFINITY { WRITTEN_NEG_INFINITY } else { value.min(f32::MAX) }
}

/// Serialises a value in its [`finite`] form.
fn write_value<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f32(finite(*value))
}

/// Serialises token ids with their values, each value in its [`finite`] form.
fn write_pairs<S: Serializer>(pairs: &[(u32, f32)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(pairs.iter().map(|&(id, value)| (id, finite(value))))
}
