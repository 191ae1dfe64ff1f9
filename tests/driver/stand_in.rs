//! The stand-in driver's own calls.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::LazyLock;

use candle_core::cuda::cudarc::driver::sys::CUresult;
use libloading::Library;

/// What this thread has asked of the driver. The order is that of `Count` in the driver's report.h.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub calls: Calls,
    pub uploaded_bytes: u64,
    /// The bytes of the largest upload.
    pub largest_upload: u64,
    pub downloaded_bytes: u64,
    /// The groups of first launches.
    pub groups: u64,
    /// The logits that kernels have loaded while this thread waited for them.
    pub loads: u64,
}

#[derive(Debug, Default, PartialEq)]
#[repr(C)]
pub struct Calls {
    pub launches: u64,
    pub candles_launches: u64,
    pub uploads: u64,
    pub downloads: u64,
    pub copies: u64,
    pub allocations: u64,
    pub pinned_allocations: u64,
    pub waits: u64,
    pub modules: u64,
}

/// One of the functions that only the stand-in has.
///
/// # Safety
///
/// `Function` is its signature in tests/stand-ins/cuda/driver.
unsafe fn function<Function: Copy>(name: &str) -> Function {
    // SAFETY: the program has loaded this library already, so no code of it runs here.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    // SAFETY: the caller vouches for the signature.
    *unsafe { DRIVER.get::<Function>(name.as_bytes()) }.unwrap()
}

/// The counts since the last call.
pub fn take_counts() -> Counts {
    let mut counts = Counts::default();
    // SAFETY: this is the signature in report.cpp, which writes one u64 for each field.
    unsafe { function::<extern "C" fn(&mut Counts)>("stand_in_take_counts")(&mut counts) };
    counts
}

/// Whether this thread's allocations on a card fail from now on.
pub fn set_out_of_memory(is_out: bool) {
    // SAFETY: this is the signature in memory.cpp.
    unsafe { function::<extern "C" fn(bool)>("stand_in_set_out_of_memory")(is_out) }
}

/// What this thread's loads of modules return from now on.
pub fn set_result_of_loads(result: CUresult) {
    // SAFETY: this is the signature in modules.cpp.
    unsafe { function::<extern "C" fn(CUresult)>("stand_in_set_result_of_loads")(result) }
}

/// For [`set_newest_ptx`]: a driver that reads the PTX of whichever NVRTC the machine has.
pub const ANY_PTX: i32 = i32::MAX;

/// The newest version of PTX that the driver reads, as 10 × major + minor.
pub fn set_newest_ptx(version: i32) {
    // SAFETY: this is the signature in modules.cpp.
    unsafe { function::<extern "C" fn(i32)>("stand_in_set_newest_ptx")(version) }
}

/// Gives a card another compute capability, such as 90 for 9.0.
pub fn set_architecture(card: i32, architecture: i32) {
    // SAFETY: this is the signature in card.cpp.
    unsafe { function::<extern "C" fn(i32, i32)>("stand_in_set_architecture")(card, architecture) }
}

/// Runs the calling test again in a process of its own, and returns whether this is that process.
///
/// A card's compiled kernel, its workspaces and its first error all last as long as the process. So a test that
/// counts or breaks any of them starts with `if !is_alone(|| ()) { return; }`. The closure's type names the test.
pub fn is_alone<Marker: Fn()>(_: Marker) -> bool {
    const IS_ALONE: &str = "STAND_IN_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        return true;
    }
    let path = std::any::type_name::<Marker>().trim_end_matches("::{{closure}}");
    let (_crate, test) = path.split_once("::").unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args([test, "--exact", "--ignored"]).env(IS_ALONE, "1").output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
    false
}
