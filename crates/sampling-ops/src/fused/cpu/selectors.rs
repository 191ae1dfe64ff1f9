//! Mirostat's cuts and adaptive-p's reshaping, and the probability that they learn from.

use std::f64::consts::LN_2;

use super::row::Row;
use super::{formulas, sorted};
use crate::batch::{Choice, Drawn, Job};
use crate::filters::LEADING_RANKS;

/// How to find the probability that the drawn token had.
pub(super) enum Lesson {
    None,
    /// From its logit, which has not changed, and the row's total weight at the time.
    FromLogit {
        mass: f64,
    },
    /// From the weight that it had in the list before that was reshaped.
    FromWeight {
        mass: f64,
    },
}

impl Lesson {
    pub(super) fn about(self, token: u32, row: &Row<'_>) -> Drawn {
        let log_probability = match self {
            Self::None => 0.0,
            Self::FromLogit { mass } => f64::from(row.logit(token) - row.max()) - mass.ln(),
            Self::FromWeight { mass } => {
                (f64::from(row.weight_before_reshaping(token)) / mass).ln()
            }
        };
        Drawn { token, log_probability: log_probability as f32, ..Drawn::default() }
    }
}

pub(super) fn apply(row: &mut Row<'_>, job: &Job<'_>) -> Lesson {
    match job.choice {
        Choice::Plain => Lesson::None,
        Choice::Mirostat { version: 1, mu, renormalize } => {
            let (before, vocab_size) = ((!renormalize).then(|| row.mass()), row.vocab_size);
            let count = sorted::mirostat(row.first_ranks(LEADING_RANKS), mu.into(), vocab_size);
            if count < vocab_size {
                row.keep_listed_ranks(count);
            }
            Lesson::FromLogit { mass: before.unwrap_or_else(|| row.mass()) }
        }
        Choice::Mirostat { mu, renormalize, .. } => {
            let before = row.mass();
            row.keep_near_max(before.ln() - f64::from(mu) * LN_2, 1);
            Lesson::FromLogit { mass: if renormalize { row.mass() } else { before } }
        }
        Choice::Adaptive(target) => Lesson::FromWeight {
            mass: row.reshape(move |probability| formulas::peak_at(probability, target)),
        },
    }
}
