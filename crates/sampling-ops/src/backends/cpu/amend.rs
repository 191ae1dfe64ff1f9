//! What happens to a whole row before its job starts: guidance, and the repair of invalid values.

use candle_core::Device;

use super::machine::measure;
use crate::program::{Normalizer, RowFault};
use crate::simd::{self, Source, saturate};
use crate::{BLOCK, Error, Logits};

/// u + scale · (c − u), where c and u are the logprobs of two rows of checked logits. It is c where either is −∞.
pub fn guided_row(
    conditional: (&Logits<'_>, usize),
    unconditional: (&Logits<'_>, usize),
    scale: f32,
) -> Result<Vec<f32>, Error> {
    on_host(conditional, |own| on_host(unconditional, |other| guide(own, other, scale)))?
}

/// Turns NaN into 0, and an infinity into the nearest finite number.
pub fn repair_row(logits: &mut [f32]) {
    logits
        .iter_mut()
        .for_each(|logit| *logit = if logit.is_nan() { 0.0 } else { saturate(*logit) });
}

fn on_host<T>(
    (logits, row): (&Logits<'_>, usize),
    read: impl FnOnce(Source<'_>) -> T,
) -> Result<T, Error> {
    if logits.device().is_cpu() && logits.is_dense() {
        return Ok(logits.with_row(row, read));
    }
    let copy = logits.copy(&[row])?.to_device(&Device::Cpu)?;
    Ok(Logits::from(&copy).checked(logits.vocab_size())?.with_row(0, read))
}

fn guide(conditional: Source<'_>, unconditional: Source<'_>, scale: f32) -> Vec<f32> {
    let (level, length) = (simd::level::current(), conditional.len());
    let (own, other) = match (measure(conditional), measure(unconditional)) {
        (Ok(own), Ok(other)) => (own, other),
        // The row's job then reports that token.
        (Err(RowFault::NaN(id)), _) | (_, Err(RowFault::NaN(id))) => {
            return (0..length).map(|at| if at == id as usize { f32::NAN } else { 0.0 }).collect();
        }
        _ => unreachable!("only a NaN fails a scan"),
    };
    let (mut guided, mut buffers) = (Vec::with_capacity(length), [[0.0; 4 * BLOCK]; 2]);
    for start in (0..length).step_by(4 * BLOCK) {
        let range = start..length.min(start + 4 * BLOCK);
        let [first, second] = buffers.each_mut().map(|buffer| &mut buffer[..range.len()]);
        for (source, (_, has_infinity), logits) in
            [(conditional, own, &mut *first), (unconditional, other, &mut *second)]
        {
            source.slice(range.clone()).copy_to(level, logits);
            if has_infinity {
                logits.iter_mut().for_each(|logit| {
                    *logit = if *logit == f32::INFINITY { 0.0 } else { f32::NEG_INFINITY }
                });
            }
        }
        simd::combine(level, second, first, move |u, c| mix(own.0, other.0, c, u, scale));
        guided.extend_from_slice(first);
    }
    guided
}

#[inline(always)]
fn mix(own: Normalizer, other: Normalizer, c: f32, u: f32, scale: f32) -> f32 {
    let (c, u) = (own.apply(c), other.apply(u));
    let mixed = saturate(u + scale * (c - u));
    if (c == f32::NEG_INFINITY) | (u == f32::NEG_INFINITY) { c } else { mixed }
}
