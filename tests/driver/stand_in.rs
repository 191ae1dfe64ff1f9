//! The stand-in driver's own calls.
#![allow(unsafe_code)]

use std::sync::LazyLock;

use candle_core::cuda::cudarc::driver::sys::CUresult;
use libloading::Library;

/// What this thread has asked of the driver.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub calls: Calls,
    pub downloaded_bytes: u64,
    /// Of first launches.
    pub groups: u64,
    /// The logits that kernels have loaded while this thread waited for them.
    pub loads: u64,
}

#[derive(Debug, Default, PartialEq)]
#[repr(C)]
pub struct Calls {
    pub launches: u64,
    pub uploads: u64,
    pub downloads: u64,
    pub copies: u64,
    pub allocations: u64,
    pub pinned_allocations: u64,
    pub waits: u64,
    pub modules: u64,
}

// SAFETY: the program has loaded this library already, so no code of it runs here.
static DRIVER: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// The counts since the last call.
pub fn take_counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: this is the signature in driver.cpp, which writes one u64 for each field.
    unsafe {
        DRIVER.get::<extern "C" fn(&mut Counts)>(b"stand_in_take_counts").unwrap()(&mut counts)
    };
    counts
}

/// What this thread's allocations and module loads return from now on.
pub fn set_results(of_allocations: CUresult, of_module_loads: CUresult) {
    // SAFETY: this is the signature in driver.cpp.
    let set = unsafe { DRIVER.get::<extern "C" fn(CUresult, CUresult)>(b"stand_in_set_results") };
    set.unwrap()(of_allocations, of_module_loads);
}
