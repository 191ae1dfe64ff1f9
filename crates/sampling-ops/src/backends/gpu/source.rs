//! The kernel's source, which each platform compiles at run time.
//!
//! `.ci/stages/compilers` and `benches/gpu/machine-code` read this file as text. They take the list
//! of files from the lines that start with a quoted path, and `machine-code` takes whatever looks
//! like a compiler's option for one of NVRTC's.

use std::path::Path;

/// A source file's path under this folder, and its text.
type File = (&'static str, &'static str);

/// Lists the files of one platform's kernel, in the order in which they are joined. The files do
/// not include each other, so each must come after those whose definitions it uses.
/// `platform/emulator.cpp` includes the `kernel/` files in the same order.
macro_rules! files {
    ($platform:literal) => {
        files![
            concat!("platform/", $platform, ".h"),
            "platform/shuffles.h",
            "kernel/codes.h",
            "kernel/numbers.h",
            "kernel/source.h",
            "kernel/edits.h",
            "kernel/tables.h",
            "kernel/state.h",
            "kernel/group.h",
            "kernel/notes.h",
            "kernel/summary.h",
            "kernel/changes.h",
            "kernel/ending.h",
            "kernel/row.h",
            "kernel/walk.h",
            "kernel/rescan.h",
            "kernel/restart.h",
            "kernel/statistics.h",
            "kernel/list.h",
            "kernel/revise.h",
            "kernel/guess.h",
            "kernel/bins.h",
            "kernel/search.h",
            "kernel/prefix.h",
            "kernel/sorted.h",
            "kernel/long_list.h",
            "kernel/cuts.h",
            "kernel/noise.h",
            "kernel/draw.h",
            "kernel/records.h",
            "kernel/trials.h",
            "kernel/watermarks.h",
            "kernel/filters.h",
            "kernel/program.h",
            "kernel/write.h",
            concat!("platform/", $platform, "_entry.h"),
        ]
    };
    ($($path:expr,)*) => {
        &[$(($path, include_str!($path))),*]
    };
}

/// The files that NVRTC compiles.
#[cfg(feature = "cuda")]
pub(super) const CUDA: &[File] = files!("cuda");

/// NVRTC's options. Fused multiply-adds are turned off, because they would round otherwise than the
/// CPU kernel does.
#[cfg(feature = "cuda")]
pub(super) const CUDA_OPTIONS: [&str; 2] = ["--std=c++14", "--fmad=false"];

/// The files that Metal's compiler compiles.
#[cfg(any(feature = "metal", test))]
pub(super) const METAL: &[File] = files!("metal");

/// Which of the kernel's two builds to make. `kernel/numbers.h` says why there are two.
#[derive(Clone, Copy)]
pub(super) enum Build {
    Steps,
    #[cfg_attr(not(any(feature = "cuda", feature = "metal")), allow(dead_code))]
    Filters,
}

/// Joins the files into the text of one build.
///
/// With the `tuning` feature, `SAMPLING_KERNEL_SOURCE` can name a folder to read them from, so that
/// the kernel can be changed on a machine that has no Rust.
pub(super) fn read(files: &[File], build: Build) -> Result<String, String> {
    let macros = match build {
        Build::Steps => "#define FOR_STEPS 1\n#define FOR_FILTERS 0\n",
        Build::Filters => "#define FOR_STEPS 0\n#define FOR_FILTERS 1\n",
    };
    if cfg!(feature = "tuning")
        && let Some(folder) = std::env::var_os("SAMPLING_KERNEL_SOURCE")
    {
        return Ok(macros.to_owned() + &read_from(folder.as_ref(), files)?);
    }
    Ok([macros].into_iter().chain(files.iter().map(|&(_, text)| text)).collect())
}

/// Joins the files as they are under `folder`, and ignores their built-in text.
fn read_from(folder: &Path, files: &[File]) -> Result<String, String> {
    let read = |&(path, _): &File| {
        let path = folder.join(path);
        std::fs::read_to_string(&path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))
    };
    files.iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_can_replace_the_built_in_files() {
        let own = read_from("src/backends/gpu".as_ref(), &[("kernel/draw.h", "built in")]).unwrap();
        assert!(own.contains("FN u32 draw("));
        let error = read_from("nowhere".as_ref(), METAL).unwrap_err();
        assert!(error.starts_with("cannot read nowhere/platform/metal.h"), "{error}");
    }

    #[test]
    fn the_shader_forbids_fused_products_before_any_code() {
        let source = read(METAL, Build::Steps).unwrap();
        let is_code =
            |line: &&str| !["", "//", "#define"].contains(&line.split(' ').next().unwrap());
        let first = source.lines().find(is_code);
        assert_eq!(first, Some("#pragma METAL fp contract(off)"));
    }
}
