//! Which module may use which, as `docs/architecture.md` lists it.

mod circles;
mod kinds;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Each may use those before it, less what [`FORBIDDEN`] takes away.
const LAYERS: [&[&str]; 11] = [
    &["model"],
    &["backoff", "clock", "crash_point", "http", "private_file", "protocols", "tls"],
    &["config", "store", "wire"],
    &["export"],
    &["brokers", "cluster"],
    &["repair"],
    &["actors"],
    &["query"],
    &["api"],
    &["console"],
    &["app", "cli"],
];

/// A module, and words that its code may not have.
const FORBIDDEN: [(&str, &[&str]); 6] = [
    ("model", &["async", "tokio", "std::fs", "std::io", "std::thread", "Instant::", "SystemTime"]),
    ("protocols", &["async", "tokio", "std::fs"]),
    ("brokers", &["crate::store", "crate::export", "rusqlite"]),
    ("cluster", &["crate::store", "rusqlite"]),
    ("cli", &["crate::actors", "rusqlite"]),
    ("actors", &["axum"]),
];

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Each file's module, path and code, without comments and what only tests are built with.
fn sources() -> Vec<(String, String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |path: PathBuf| {
        let name =
            path.strip_prefix(&root).unwrap().to_str().unwrap().strip_suffix(".rs")?.to_owned();
        let is_for_tests =
            ["tests", "testing", "simulation", "fuzzing"].iter().any(|it| name.contains(it));
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code =
            Vec::from_iter(code.filter(|line| !line.trim_start().starts_with("//"))).join("\n");
        let module = name.split('/').next().unwrap().to_owned();
        (!is_for_tests && !["lib", "main", "faults"].contains(&&*module))
            .then_some((module, name, code))
    };
    files_in(&root).into_iter().filter_map(read).collect()
}

/// The first names of its paths that start at `crate`.
fn used_by(code: &str) -> BTreeSet<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split_once('}').unwrap().0.split(',').map(str::trim).collect(),
        None => vec![rest],
    });
    paths
        .filter_map(|path| path.split(|it: char| !it.is_alphanumeric() && it != '_').next())
        .collect()
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

#[test]
fn a_module_uses_only_those_below_it() {
    let mut faults = Vec::new();
    for (module, path, code) in sources() {
        let own = layer(&module).unwrap_or_else(|| panic!("give {module} a layer"));
        for used in used_by(&code).into_iter().filter(|used| *used != module) {
            let is_allowed =
                (&*module, used) == ("cli", "app") || (own > 0 && layer(used) < Some(own));
            faults.extend((!is_allowed).then(|| format!("{path} uses {used}")));
        }
        // Decompressors offer only this trait, even for bytes in memory.
        let code = code.replace("use std::io::Read;", "");
        let words = FORBIDDEN.iter().filter(|it| it.0 == module).flat_map(|it| it.1);
        faults.extend(words.filter(|it| code.contains(**it)).map(|it| format!("{path} has {it}")));
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn only_the_clock_reads_the_time_and_only_calls_of_c_libraries_are_unsafe() {
    let rules = [
        ("SystemTime::now", &["clock"][..]),
        ("Timestamp::now", &["clock"]),
        ("unsafe ", &["brokers/kafka/native/", "cli/mod", "wire/ring"]),
    ];
    for (_, path, code) in sources() {
        for (words, homes) in rules {
            let is_at_home = homes.iter().any(|home| path.starts_with(home));
            assert!(!code.contains(words) || is_at_home, "{path} has {words}");
        }
    }
}
