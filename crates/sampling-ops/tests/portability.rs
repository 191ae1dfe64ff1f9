//! The tensor path must run on CUDA and Metal as it is, so its source may not name what fails there.

use std::fs;
use std::path::{Path, PathBuf};

/// Starts of names, and why each is banned.
const BANNED: [(&str, &str); 19] = [
    ("scatter", "it is one thread for each row on a GPU"),
    ("index_add", "it is one thread for each row on a GPU"),
    ("pow", "fast maths has no logarithm of 0"),
    ("cumsum", "it builds a vocab × vocab matrix"),
    ("arg_sort", "it fails past 1,024 columns on Metal"),
    ("sort_last_dim", "it fails past 1,024 columns on Metal"),
    ("argmax", "ties differ between devices"),
    ("argmin", "ties differ between devices"),
    ("f64", "Metal has none"),
    ("F64", "Metal has none"),
    ("to_vec0", "it reads back"),
    ("to_vec1", "it reads back"),
    ("to_vec2", "it reads back"),
    ("to_vec3", "it reads back"),
    ("to_scalar", "it reads back"),
    ("to_device", "it can read back"),
    ("storage_and_layout", "it reads back"),
    ("apply_op", "a custom op needs a kernel for each device"),
    ("Cpu", "tensors belong on the logits' device"),
];

/// The one read-back, which only the back end's entry point may make.
const READ_BACK: &str = "record::read";

/// This one walks a history, and not the vocabulary.
const SHORT_SCATTER: &str = "counts.scatter_add(&columns, &ids.ones_like()?, 1)";

fn faults(source: &str) -> Vec<String> {
    let code = source.split("#[cfg(test)]").next().unwrap();
    let mut faults = Vec::new();
    for (line, number) in code.lines().zip(1..) {
        let line = line.split("//").next().unwrap();
        let names = line.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        for name in names.map(|name| {
            name.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '_')
        }) {
            let banned = BANNED
                .iter()
                .filter(|(start, _)| name.starts_with(start) && !["powi", "power"].contains(&name));
            faults
                .extend(banned.map(|(start, reason)| format!("line {number}: {start}: {reason}")));
        }
        // Without a suffix, a literal that becomes a tensor is an f64.
        for call in ["Tensor::new(", "Tensor::full(", "Tensor::arange("] {
            let argument = line.split_once(call).and_then(|(_, rest)| rest.split(',').next());
            let literal = argument.map(|text| text.trim_matches(['&', '[', ']']));
            if literal.is_some_and(|text| text.contains('.') && text.parse::<f32>().is_ok()) {
                faults.push(format!("line {number}: a literal that is an f64"));
            }
        }
    }
    faults
}

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn the_tensor_path_uses_only_portable_ops() {
    let root = Path::new("src");
    let files = [sources(&root.join("plain")), sources(&root.join("backends/tensor"))].concat();
    assert!(files.len() > 25);
    // This one searches a history on the host.
    for file in files.into_iter().filter(|file| !file.ends_with("repeats.rs")) {
        let source = fs::read_to_string(&file).unwrap().replace(SHORT_SCATTER, "");
        assert_eq!(faults(&source), [""; 0], "{}", file.display());
        let read_backs = if file.ends_with("tensor/mod.rs") { 1 } else { 0 };
        assert_eq!(source.matches(READ_BACK).count(), read_backs, "{}", file.display());
    }
}

#[test]
fn the_check_finds_each_kind_of_fault() {
    for line in [
        "let sums = weights.cumsum(1)?;",
        "logits.arg_sort_last_dim(false)",
        "marks.scatter_add(&places, &ids, 1)",
        "logits.to_dtype(DType::F64)",
        "Tensor::from_vec(vec![0f64; 4], 4, device)",
        "Tensor::full(1.0, 4, device)",
        "Tensor::new(&[-0.5], device)",
        "if total.to_scalar::<f32>()? > 0.0 {",
        "let row = logits.to_vec1()?;",
    ] {
        assert_eq!(faults(line).len(), 1, "{line}");
    }
    let harmless =
        "first_argmax(x) // not cumsum\nTensor::full(1f32, 4, device)\n#[cfg(test)]\nx.to_vec1()";
    assert_eq!(faults(harmless), [""; 0]);
}
