//! The products of a few hidden states with one token's weights.

use candle_core::quantized::GgmlDType;
use fearless_simd::f32x16;
use fearless_simd::prelude::*;

use super::blocks::{self, LANES};
use crate::simd::element::Element;

/// `N` hidden states, cut into vectors and padded with zeros. The states' vectors for the same columns lie together.
pub(super) struct States<const N: usize>(Vec<Vectors<N>>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Vectors<const N: usize>([[f32; LANES]; N]);

impl<const N: usize> States<N> {
    /// Takes from 1 to `N` states of one length. Any others are zero.
    pub(super) fn new(states: &[impl AsRef<[f32]>]) -> Self {
        let mut packed = vec![Vectors([[0.0; LANES]; N]); states[0].as_ref().len().div_ceil(LANES)];
        for (at, state) in states.iter().enumerate() {
            for (Vectors(vectors), values) in packed.iter_mut().zip(state.as_ref().chunks(LANES)) {
                vectors[at][..values.len()].copy_from_slice(values);
            }
        }
        Self(packed)
    }

    /// Returns each state's product with a row of floats.
    #[inline(always)]
    pub(super) fn times_floats<S: Simd, E: Element>(&self, simd: S, row: &[E]) -> [f32; N] {
        let mut sums = Sums::new(simd);
        let (whole, rest) = row.as_chunks::<LANES>();
        for (weights, states) in whole.iter().zip(&self.0) {
            sums.add(blocks::widened(simd, weights), states);
        }
        if let Some(states) = self.0.get(whole.len()) {
            sums.add(
                f32x16::from_fn(simd, |lane| rest.get(lane).map_or(0.0, |weight| weight.value())),
                states,
            );
        }
        sums.totals()
    }

    /// Returns each state's product with a row of blocks, without writing its weights out.
    #[inline(always)]
    pub(super) fn times_blocks<S: Simd>(
        &self,
        simd: S,
        dtype: GgmlDType,
        bytes: &[u8],
    ) -> [f32; N] {
        let mut sums = Sums::new(simd);
        let mut states = self.0.iter();
        blocks::for_each_vector(
            simd,
            dtype,
            bytes,
            #[inline(always)]
            |weights| {
                if let Some(states) = states.next() {
                    sums.add(weights, states);
                }
            },
        );
        sums.totals()
    }
}

/// Two vectors of partial sums for each state. They take turns, so that an addition need not wait for the last one.
struct Sums<S: Simd, const N: usize> {
    simd: S,
    vectors: [[f32x16<S>; 2]; N],
}

impl<S: Simd, const N: usize> Sums<S, N> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { simd, vectors: [[f32x16::splat(simd, 0.0); 2]; N] }
    }

    #[inline(always)]
    fn add(&mut self, weights: f32x16<S>, Vectors(states): &Vectors<N>) {
        for (sums, state) in self.vectors.iter_mut().zip(states) {
            *sums = [sums[1], weights.mul_add(f32x16::load_array_ref(self.simd, state), sums[0])];
        }
    }

    #[inline(always)]
    fn totals(self) -> [f32; N] {
        let mut totals = [0.0; N];
        for (total, [first, second]) in totals.iter_mut().zip(self.vectors) {
            *total = (first + second).reduce_sum();
        }
        totals
    }
}
