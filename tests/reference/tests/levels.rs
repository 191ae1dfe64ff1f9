//! The whole CPU kernel against the reference, at every SIMD level that the machine has.

use proptest::prelude::*;
use sampling_engine::SamplingPath;
use sampling_ops::backend::set_thread_simd_level;
use sampling_reference::strategies::{dtypes, full_cases, widths};
use sampling_reference::{Judge, check, every_simd_level};

#[test]
fn the_kernel_matches_the_reference_at_every_level() {
    for level in every_simd_level() {
        println!("{level:?}");
        set_thread_simd_level(level);
        let judge = Judge::of_full_requests();
        let strategy = (widths(), dtypes())
            .prop_flat_map(|(width, dtype)| (Just(dtype), full_cases(width, dtype)));
        check(1500, strategy, |(dtype, (row, request))| {
            judge.compare(SamplingPath::Host, &row.tensor(dtype), &request)
        });
        judge.assert_excuses_are_rare();
        judge.assert_every_stage_had_effect();
        judge.assert_every_setting_had_effect();
    }
}
