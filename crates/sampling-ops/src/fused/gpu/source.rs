//! The kernel's source, as each platform compiles it at run time. `.ci/gpu` reads this file.

macro_rules! source {
    ($platform:literal) => {
        concat!(
            include_str!(concat!("platform/", $platform, ".h")),
            include_str!("kernel/numbers.h"),
            include_str!("kernel/group.h"),
            include_str!("kernel/row.h"),
            include_str!("kernel/select.h"),
            include_str!("kernel/changes.h"),
            include_str!("kernel/cuts.h"),
            include_str!("kernel/draw.h"),
            include_str!("kernel/program.h"),
            include_str!(concat!("platform/", $platform, "_entry.h")),
        )
    };
}

/// For NVRTC.
#[cfg(feature = "cuda")]
pub(super) const CUDA_SOURCE: &str = source!("cuda");

/// Fusing a product into a sum would round otherwise than the CPU kernel does.
#[cfg(feature = "cuda")]
pub(super) const CUDA_OPTIONS: [&str; 2] = ["--std=c++14", "--fmad=false"];

/// For Metal's compiler.
#[cfg(any(feature = "metal", all(test, feature = "emulator")))]
pub(super) const METAL_SOURCE: &str = source!("metal");
