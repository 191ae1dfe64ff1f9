//! The yardstick: the least that any sampler must do.

use std::hint::black_box;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::timing::Contestant;

pub fn contestant(row: &[f32]) -> Contestant<'_> {
    Box::new(move || {
        black_box(maximum(black_box(row)));
        Ok(())
    })
}

/// One vectorised pass over the row.
pub fn maximum(row: &[f32]) -> f32 {
    dispatch!(Level::new(), simd => kernel(simd, row))
}

#[inline(always)]
fn kernel<S: Simd>(simd: S, row: &[f32]) -> f32 {
    // Enough independent chains that only memory limits the loop.
    const CHAINS: usize = 8;
    let groups = row.chunks_exact(CHAINS * S::f32s::LEN);
    let rest = groups.remainder().iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut highest = [S::f32s::splat(simd, rest); CHAINS];
    for group in groups {
        for (chain, chunk) in highest.iter_mut().zip(group.chunks_exact(S::f32s::LEN)) {
            *chain = chain.max(S::f32s::from_slice(simd, chunk));
        }
    }
    let mut maximum = rest;
    for chain in highest {
        maximum = maximum.max(chain.reduce_max());
    }
    maximum
}
