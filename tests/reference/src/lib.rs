//! What the sampler is held against, in its tests and its fuzz targets. It needs no C code, so
//! it can be built for another architecture and run under an emulator.

mod coverage;
mod definitions;
mod judge;
mod request;
pub mod strategies;

use candle_core::{DType, Device, Tensor};
use fearless_simd::Level;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

pub use judge::Judge;
pub use request::{Bitmask, Request};

const GONE: f32 = f32::NEG_INFINITY;

/// A row on any device, as f32. It is cast on the host, so that the reference owes nothing to the device.
pub fn values(row: &Tensor) -> Vec<f32> {
    let copy = row.force_contiguous().unwrap().to_device(&Device::Cpu).unwrap();
    copy.to_dtype(DType::F32).unwrap().to_vec1().unwrap()
}

/// The scalar fallback, and each SIMD level that this machine has.
pub fn every_simd_level() -> Vec<Level> {
    [vec![Level::fallback()], sampling_ops::backend::simd_levels()].concat()
}

fn setting(name: &str) -> f32 {
    std::env::var(name).map_or(1.0, |value| value.parse().unwrap())
}

/// A number of cases, or of what they must cover between them, times `PROPERTY_SCALE`.
pub fn scaled(count: usize) -> usize {
    (count as f32 * setting("PROPERTY_SCALE")).ceil() as usize
}

/// Runs a seeded property test. `PROPERTY_SEED` picks other cases, and `PROPERTY_SCALE` multiplies them.
pub fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let config = Config {
        cases: scaled(cases as usize) as u32,
        rng_seed: RngSeed::Fixed(setting("PROPERTY_SEED") as u64),
        failure_persistence: None,
        max_shrink_iters: 600,
        // When shrinking gives up, proptest uses up all of these. Its million would look like a hang.
        max_flat_map_regens: 200,
        ..Config::default()
    };
    if let Err(failure) = TestRunner::new(config).run(&strategy, test) {
        panic!("{failure}");
    }
}
