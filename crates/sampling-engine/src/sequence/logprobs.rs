//! How likely a token was, and its rivals.

use candle_core::{Device, Tensor};
use sampling_ops::backend::{Scores, upload};
use serde::{Serialize, Serializer};

use crate::Error;

/// One position's values, in the request's [`LogprobsMode`](crate::LogprobsMode).
///
/// A token that was removed has −∞. With serde, −∞ is written as −9999 and +∞ as `f32::MAX`, so
/// that JSON stays valid.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token at this position.
    pub token: u32,
    /// Its value.
    #[serde(serialize_with = "write_value")]
    pub logprob: f32,
    /// How many tokens have at least that value: 1 for the sole favourite.
    pub rank: u32,
    /// The likeliest tokens that were not removed, best first. Ties go to the lower id.
    #[serde(serialize_with = "write_pairs")]
    pub top: Vec<(u32, f32)>,
    /// The tokens of `logprob_token_ids`, in that order.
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
    /// `[rows, columns]` in i64.
    pub ids: Tensor,
    /// `[rows, columns]` in f32.
    pub values: Tensor,
    /// `[rows]` in u32: the rank of each position's own token.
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
    /// The device fails.
    pub fn new<'a>(
        rows: impl IntoIterator<Item = &'a Logprobs>,
        device: &Device,
    ) -> Result<Self, Error> {
        let rows: Vec<&Logprobs> = rows.into_iter().collect();
        let top = rows.iter().map(|row| row.top.len()).max().unwrap_or(0);
        let named = rows.iter().map(|row| row.named.len()).max().unwrap_or(0);
        let (mut ids, mut values) = (Vec::new(), Vec::new());
        for row in &rows {
            for (pairs, width) in
                [(&[(row.token, row.logprob)][..], 1), (&row.top, top), (&row.named, named)]
            {
                let end = ids.len() + width;
                ids.extend(pairs.iter().map(|&(id, _)| i64::from(id)));
                values.extend(pairs.iter().map(|&(_, value)| value));
                ids.resize(end, -1);
                values.resize(end, f32::NEG_INFINITY);
            }
        }
        let shape = (rows.len(), 1 + top + named);
        Ok(Self {
            ids: upload(ids, shape, device)?,
            values: upload(values, shape, device)?,
            ranks: upload(rows.iter().map(|row| row.rank).collect(), rows.len(), device)?,
        })
    }
}

pub(crate) fn finite(value: f32) -> f32 {
    if value == f32::NEG_INFINITY { -9999.0 } else { value.min(f32::MAX) }
}

fn write_value<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f32(finite(*value))
}

fn write_pairs<S: Serializer>(pairs: &[(u32, f32)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(pairs.iter().map(|&(id, value)| (id, finite(value))))
}
