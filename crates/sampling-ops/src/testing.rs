//! The device on which the workspace's tests and benchmarks run.

use std::sync::LazyLock;

use candle_core::{Device, utils};

/// Returns the GPU that the build is for, or the CPU if the build is for no GPU.
///
/// # Panics
///
/// Panics if the build is for a GPU that cannot be opened, so that no test of a GPU build passes
/// without having used one.
pub fn test_device() -> Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| {
        let opened = if utils::cuda_is_available() {
            Device::new_cuda(0)
        } else {
            Device::metal_if_available(0)
        };
        opened.unwrap_or_else(|error| panic!("this build is for a GPU, and found none: {error}"))
    });
    DEVICE.clone()
}

/// Returns whether the test device is one of the stand-ins in `tests/stand-ins`, which are far
/// slower than a GPU.
///
/// # Panics
///
/// Panics if the build is for a GPU that cannot be opened.
pub fn is_stand_in() -> bool {
    let name: Option<String> = match test_device() {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => device.cuda_stream().context().name().ok(),
        #[cfg(feature = "metal")]
        Device::Metal(device) => Some(device.architecture_name()),
        _ => None,
    };
    name.as_deref() == Some("stand-in")
}

/// Runs `test` on a thread that reads and writes subnormal numbers as 0, as Metal does.
#[cfg(all(test, target_arch = "x86_64"))]
#[allow(unsafe_code)]
pub(crate) fn flushing_subnormals(test: impl FnOnce() + Send) {
    /// The default of the SSE control register, with flush-to-zero and denormals-are-zero.
    const CONTROL: u32 = 0x1f80 | 0x8040;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: Rust assumes the default mode, so results with subnormals may be either
            // mode's. Only this thread is affected, it ends with the test, and no unsafe code in it
            // depends on such a result.
            unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &CONTROL) };
            assert_eq!((std::hint::black_box(f32::MIN_POSITIVE) / 2.0).to_bits(), 0);
            test();
        });
    });
}
