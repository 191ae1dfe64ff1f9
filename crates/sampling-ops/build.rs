//! Compiles the GPU kernel for the CPU, with the `emulator` feature.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "emulator")]
    build_emulator();
}

#[cfg(feature = "emulator")]
fn build_emulator() {
    println!("cargo::rerun-if-changed=src/fused/gpu/kernel");
    println!("cargo::rerun-if-changed=src/fused/gpu/platform");
    println!("cargo::rerun-if-env-changed=SAMPLING_EMULATOR_SANITIZE");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++14").opt_level(2).file("src/fused/gpu/platform/emulator.cpp");
    // The kernel reads floats from a buffer of words, and must round each product.
    build.flag("-fno-strict-aliasing").flag("-ffp-contract=off");
    let is_sanitized = std::env::var_os("SAMPLING_EMULATOR_SANITIZE").is_some();
    if is_sanitized {
        build
            .flag("-fsanitize=address,undefined,float-cast-overflow")
            .flag("-fno-sanitize-recover=all");
    }
    build.compile("sampling_emulator");
    if is_sanitized {
        println!("cargo::rustc-link-lib=asan\ncargo::rustc-link-lib=ubsan");
    }
}
