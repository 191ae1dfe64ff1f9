//! Top-p, from Holtzman et al., ["The curious case of neural text
//! degeneration"](https://arxiv.org/abs/1904.09751) (2019).

use candle_core::Tensor;

use super::prefix::shortest_prefix;
use super::rows::{blocked_sum, filter_rows, weights};
use super::top_k::keep_at_least;
use super::{PerRow, kind};
use crate::Error;

/// Keeps the shortest prefix of ranks whose probabilities add up to at least `mass`. It always
/// keeps one token, or `min_keep` if that is given.
///
/// # Errors
///
/// Fails if `logits` is not a `[vocab]` or `[rows, vocab]` tensor of f32, bf16 or f16 with 1 to 2²⁴
/// columns. It also fails if `mass` or `min_keep` is on another device, or has neither one value
/// nor one for each row.
pub fn top_p(
    logits: &Tensor,
    mass: &PerRow<kind::TopP>,
    min_keep: Option<&PerRow<kind::MinKeep>>,
) -> Result<Tensor, Error> {
    filter_rows(logits, |logits| {
        let mass = mass.column(logits)?;
        let weights = weights(logits)?;
        // The first rank weighs 1, so a target of at least 1 keeps it even for a mass of 0.
        let target = (&mass * blocked_sum(&weights)?)?.maximum(1f32)?;
        let nucleus = shortest_prefix(logits, &weights, &target)?;
        // A mass of 1 keeps every token, even one whose probability underflows.
        let is_off = mass.ge(1f32)?;
        keep_at_least(logits, nucleus.broadcast_maximum(&is_off)?, min_keep)
    })
}

#[cfg(test)]
mod tests {
    use super::super::worked::*;
    use super::*;

    #[test]
    fn the_token_that_crosses_the_mass_is_kept() {
        let kept = kept(top_p(&four_tokens(3), &per_row(&[0.0, 0.6, 0.75]), None));
        assert_eq!(kept, [vec![1], vec![1, 3], vec![0, 1, 3]]);
    }

    #[test]
    fn min_keep_widens_the_nucleus() {
        assert_eq!(kept(top_p(&four_tokens(1), &per_row(&[0.1]), Some(&per_row(&[2])))), [[1, 3]]);
    }

    #[test]
    fn one_is_off() {
        assert_eq!(kept(top_p(&tensor(&[[0.0, -999.0]]), &per_row(&[1.0]), None)), [[0, 1]]);
    }
}
