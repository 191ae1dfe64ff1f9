//! The crates' modules import each other in one direction.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// The code of each module, by its path from `crate`.
type Modules = BTreeMap<String, String>;
type Edges = BTreeSet<(String, String)>;

fn read(folder: &Path, module: &str, modules: &mut Modules) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let inner = match path.file_stem().unwrap().to_str().unwrap() {
            "mod" | "lib" => module.to_owned(),
            name => format!("{module}::{name}"),
        };
        if path.is_dir() {
            modules.entry(inner.clone()).or_default();
            read(&path, &inner, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.split("#[cfg(test)]").next().unwrap().lines();
            let code = lines.map(|line| line.split("//").next().unwrap());
            modules.insert(inner, code.collect::<Vec<_>>().join(" "));
        }
    }
}

fn modules_of(name: &str) -> Modules {
    let mut modules = Modules::new();
    read(&Path::new("crates").join(name).join("src"), "crate", &mut modules);
    modules
}

/// Every path with `::` in some code, with the braces of `use` expanded.
fn paths(code: &str) -> Vec<String> {
    let (mut paths, mut prefixes, mut word) = (Vec::new(), vec![String::new()], String::new());
    for letter in code.chars() {
        if letter.is_alphanumeric() || "_:".contains(letter) {
            word.push(letter);
            continue;
        }
        let path = format!("{}{}", prefixes.last().unwrap(), std::mem::take(&mut word));
        match letter {
            '{' if path.ends_with("::") => prefixes.push(path.clone()),
            '{' => prefixes.push(String::new()),
            // A message can have the word "use" too, and what follows it need not balance.
            '}' if prefixes.len() > 1 => drop(prefixes.pop()),
            _ => {}
        }
        paths.extend(Some(path).filter(|path| path.contains("::") && !path.ends_with("::")));
    }
    paths
}

/// The module that defines what `path` names in `module`, through any re-exports.
fn home(modules: &Modules, module: &str, path: &str) -> Option<String> {
    let mut at = module.to_owned();
    for (index, name) in path.split("::").enumerate() {
        match name {
            "crate" => at = name.to_owned(),
            "super" => at.truncate(at.rfind("::")?),
            _ if modules.contains_key(&format!("{at}::{name}")) => at = format!("{at}::{name}"),
            _ if index == 0 => return None,
            _ => {
                let uses =
                    modules[&at].split(" use ").skip(1).map(|rest| rest.split(';').next().unwrap());
                let mut imports = uses.flat_map(|import| paths(&format!("{import};")));
                let import = imports.find(|import| import.ends_with(&format!("::{name}")));
                return import.map_or(Some(at.clone()), |import| home(modules, &at, &import));
            }
        }
    }
    Some(at)
}

/// Each import, as an edge between the two siblings that it crosses. A module and its own
/// children are one unit.
fn edges(modules: &Modules) -> Edges {
    let mut edges = Edges::new();
    for (module, code) in modules {
        for target in paths(code).iter().filter_map(|path| home(modules, module, path)) {
            let [from, to] = [module, &target].map(|path| path.split("::").collect::<Vec<_>>());
            let fork = from.iter().zip(&to).position(|(from, to)| from != to);
            edges.extend(fork.map(|at| (from[..=at].join("::"), to[..=at].join("::"))));
        }
    }
    edges
}

/// What is left once modules that import nothing have been taken away, again and again.
fn circles(mut edges: Edges) -> Edges {
    loop {
        let (before, importers): (_, BTreeSet<String>) =
            (edges.len(), edges.iter().map(|edge| edge.0.clone()).collect());
        edges.retain(|(_, to)| importers.contains(to));
        if edges.len() == before {
            return edges;
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    for name in ["sampling-params", "sampling-ops", "sampling-engine"] {
        let edges = edges(&modules_of(name));
        assert!(edges.len() > 20, "{name}");
        assert_eq!(circles(edges), Edges::new(), "{name}");
    }
}

#[test]
fn a_circle_through_a_re_export_is_found() {
    let modules = [
        ("crate", "pub use a::{A, B};"),
        ("crate::a", "use super::b::C;"),
        ("crate::b", "use crate::{B};"),
    ];
    assert_eq!(
        circles(edges(&modules.map(|(path, code)| (path.into(), code.into())).into())).len(),
        2
    );
}

#[test]
fn the_engine_imports_only_downwards() {
    let layers = [
        "compat needs openai stateless",
        "sampler",
        "group speculation sharded",
        "batch sequence",
        "request watermark",
        "cost",
        "rules",
        "grammar message",
        "reading text",
        "tools",
        "schema",
        "history vocabulary callbacks chunked",
    ];
    let layer = |module: &str| {
        let has_it = |layer: &&str| layer.split(' ').any(|name| module == format!("crate::{name}"));
        layers.iter().position(has_it).unwrap_or_else(|| panic!("{module} has no layer"))
    };
    for (from, to) in edges(&modules_of("sampling-engine")) {
        assert!(
            from.matches("::").count() > 1 || layer(&from) <= layer(&to),
            "{from} imports {to}"
        );
    }
}

#[test]
fn back_ends_know_neither_each_other_nor_the_stages() {
    let modules = modules_of("sampling-ops");
    for (from, to) in edges(&modules) {
        let is_back_end = from.rsplit_once("::").unwrap().0 == "crate::backends";
        assert!(!is_back_end || from.ends_with("router"), "{from} imports {to}");
    }
    // The tensor path is the stages' definition, and the probe makes up requests to try a kernel on.
    let runs_primitives = |module: &str| {
        module.starts_with("crate::backends")
            && !module.contains("tensor")
            && !module.contains("probe")
    };
    for (module, code) in modules.iter().filter(|(module, _)| runs_primitives(module)) {
        assert!(!code.contains("sampling_params::plan"), "{module}");
    }
}
