//! The entropy that a sample can report.

use candle_core::{Result, Tensor};

use super::rows::blocked_sum;
use super::softmax::Softmax;

/// Each row's entropy in nats, as a column. A row with no survivor has 0.
pub(crate) fn entropy(logits: &Tensor) -> Result<Tensor> {
    let softmax = Softmax::of(logits)?;
    // As ln p = depth − ln(total), the entropy −Σ p ln p is ln(total) − Σ p · depth.
    let mean_depth = blocked_sum(&(softmax.probabilities()? * &softmax.depths)?)?;
    (softmax.log_total()? - mean_depth)?.maximum(0f32)
}
