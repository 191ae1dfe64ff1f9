//! The orders in which a truncation can take tokens.

/// The value by which tokens are ordered. The token with the largest value comes first.
#[derive(Clone, Copy, Debug)]
pub(super) enum Key {
    /// Orders tokens from the likeliest down.
    Logit,
    /// Orders tokens from the most typical down. The key is minus the distance between a token's
    /// depth, z − max, and the mean depth.
    Closeness {
        /// The row's largest logit.
        max: f32,
        /// The mean of z − max under the row's distribution.
        mean_depth: f32,
    },
}

impl Key {
    /// Returns the key of a surviving token with this logit.
    #[inline(always)]
    pub(super) fn of(self, logit: f32) -> f32 {
        match self {
            Self::Logit => logit,
            Self::Closeness { max, mean_depth } => {
                let depth = if logit == max { 0.0 } else { logit - max };
                // The key stays finite even if the distance overflows, as −∞ means removed.
                (-(depth - mean_depth).abs()).max(f32::MIN)
            }
        }
    }

    /// Returns the place of a surviving token in this order.
    #[inline(always)]
    pub(super) fn rank(self, id: u32, logit: f32) -> Rank {
        Rank::new(id, self.of(logit))
    }
}

/// A token's place in an order. The token that comes first compares greatest: the one with the
/// larger key, or with the lower id if the keys tie.
///
/// The upper 32 bits hold the key, encoded so that integer order is float order. The lower 32 bits
/// hold the complement of the id. So one integer comparison compares two tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(u64);

impl Rank {
    #[inline(always)]
    pub(super) fn new(id: u32, key: f32) -> Self {
        // Adding zero makes −0 equal to +0.
        let bits = (key + 0.0).to_bits();
        // Setting the top bit lifts positive keys above negative ones, and complementing a negative
        // key puts the larger magnitudes lower.
        let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
        Self(u64::from(ordered) << 32 | u64::from(!id))
    }

    /// Returns the last rank that has this key. A token's rank is at least this one exactly when
    /// its key is at least `key`.
    pub(super) fn last_with(key: f32) -> Self {
        Self::new(u32::MAX, key)
    }

    pub(super) fn id(self) -> u32 {
        !(self.0 as u32)
    }

    pub(super) fn key(self) -> f32 {
        let ordered = (self.0 >> 32) as u32;
        f32::from_bits(if ordered >> 31 == 1 { ordered ^ 1 << 31 } else { !ordered })
    }
}
