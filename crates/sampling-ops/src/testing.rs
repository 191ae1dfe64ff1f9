//! Where the workspace's tests and benchmarks run.

use std::io::Write;
use std::sync::LazyLock;

use candle_core::{Device, utils};

/// The GPU that the build is for, if the machine has one, and otherwise the CPU.
pub fn test_device() -> Device {
    static DEVICE: LazyLock<Device> = LazyLock::new(|| {
        // Without a driver or a card, the device libraries can panic.
        let open = || {
            if utils::cuda_is_available() {
                Device::new_cuda(0)
            } else {
                Device::metal_if_available(0)
            }
        };
        std::panic::catch_unwind(open).ok().and_then(Result::ok).unwrap_or_else(|| {
            // The test harness would hide what `eprintln` prints.
            drop(writeln!(
                std::io::stderr(),
                "SKIPPED on the GPU, as none was found: this runs on the CPU"
            ));
            Device::Cpu
        })
    });
    DEVICE.clone()
}
