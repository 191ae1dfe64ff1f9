//! Compiles the GPU kernel for the CPU, with the `emulator` feature.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "emulator")]
    build_emulator();
}

/// Compiles the emulator, which includes the kernel's own source, and links it into the crate.
#[cfg(feature = "emulator")]
fn build_emulator() {
    println!("cargo::rerun-if-changed=src/backends/gpu/kernel");
    println!("cargo::rerun-if-changed=src/backends/gpu/platform");
    println!("cargo::rerun-if-env-changed=SAMPLING_EMULATOR_SANITIZE");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++14").opt_level(2).file("src/backends/gpu/platform/emulator.cpp");
    // The kernel reads floats from a buffer of words, which strict aliasing forbids.
    build.flag("-fno-strict-aliasing");
    // Fusing a product into a sum would round otherwise than the CPU kernel does.
    build.flag("-ffp-contract=off");
    let sanitizer = Sanitizer::from_environment();
    build.flags(sanitizer.flags).compile("sampling_emulator");
    for library in sanitizer.libraries {
        println!("cargo::rustc-link-lib={library}");
    }
}

/// The compiler flags that turn a sanitizer on, and the run-time libraries that it needs.
#[cfg(feature = "emulator")]
struct Sanitizer {
    flags: &'static [&'static str],
    libraries: &'static [&'static str],
}

#[cfg(feature = "emulator")]
impl Sanitizer {
    /// Reads `SAMPLING_EMULATOR_SANITIZE`. The value `thread` asks for ThreadSanitizer, and any
    /// other value for the address and undefined-behaviour sanitizers.
    fn from_environment() -> Self {
        match std::env::var("SAMPLING_EMULATOR_SANITIZE").as_deref() {
            Ok("thread") => Self { flags: &["-fsanitize=thread"], libraries: &["tsan"] },
            Ok(_) => Self {
                flags: &[
                    "-fsanitize=address,undefined,float-cast-overflow",
                    "-fno-sanitize-recover=all",
                ],
                libraries: &["asan", "ubsan"],
            },
            Err(_) => Self { flags: &[], libraries: &[] },
        }
    }
}
