//! The choice of the SIMD level at which the CPU kernel runs.

use std::cell::Cell;

use fearless_simd::Level;

thread_local! {
    /// The level that a test has chosen for this thread. `None` means the machine's best.
    static CHOSEN: Cell<Option<Level>> = const { Cell::new(None) };
}

/// Returns the best level of this machine, unless a test has chosen another for this thread.
#[inline]
pub(crate) fn current() -> Level {
    CHOSEN.get().unwrap_or_else(Level::new)
}

/// Makes the rows that this thread runs use `level`, so that a test can cover every level.
pub fn set_thread_simd_level(level: Level) {
    CHOSEN.set(Some(level));
}

/// Returns the SIMD levels that this machine can run, from the lowest to the best.
///
/// The scalar fallback is not added, because only a build of this crate's unit tests has it.
pub fn simd_levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    let lower = [
        best.as_sse2().map(Level::Sse2),
        best.as_sse4_2().map(Level::Sse4_2),
        best.as_avx2().map(Level::Avx2),
    ];
    #[cfg(not(any(target_arch = "x86", target_arch = "x86_64")))]
    let lower = [None];
    let mut levels: Vec<Level> = lower.into_iter().flatten().chain([best]).collect();
    // The best level may also be the last of the lower ones.
    levels.dedup_by_key(|level| std::mem::discriminant(level));
    levels
}
