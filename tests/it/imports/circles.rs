//! No two files import each other, directly or by way of others. A module and its own submodules
//! are one unit, and may.

use std::collections::{BTreeMap, BTreeSet};

use fancy_regex::Regex;

use super::sources;

type Path = Vec<String>;

struct Import {
    path: Path,
    is_reexport: bool,
}

/// `a::{b, c::d}` gives `a::b` and `a::c::d`. The project's imports have no nested braces.
fn imports_of(module: &Path, code: &str) -> Vec<Import> {
    let pattern = r"(?m)^\s*(pub(?:\(\w+\))? )?use ((?:crate|super|self)[\w:]*)(?:\{([^}]*)\})?";
    let mut imports = Vec::new();
    for found in Regex::new(pattern).unwrap().captures_iter(code).map(Result::unwrap) {
        for item in found.get(3).map_or("", |group| group.as_str()).split(',') {
            let mut path = module.clone();
            let item = item.split_whitespace().next().unwrap_or_default();
            for word in format!("{}{item}", &found[2]).split("::") {
                match word {
                    "crate" => path.clear(),
                    "super" => drop(path.pop()),
                    "self" | "" => {}
                    name => path.push(name.to_owned()),
                }
            }
            imports.push(Import { path, is_reexport: found.get(1).is_some() });
        }
    }
    imports
}

/// The module that defines what `path` names.
fn definer(path: &[String], modules: &BTreeMap<Path, Vec<Import>>) -> Option<Path> {
    let length = (1..=path.len()).rev().find(|length| modules.contains_key(&path[..*length]))?;
    let (module, rest) = path.split_at(length);
    let mut reexports = modules[module].iter().filter(|import| import.is_reexport);
    match reexports.find(|import| import.path.last() == rest.first() && import.path != path) {
        Some(import) => definer(&import.path, modules),
        None => Some(module.to_vec()),
    }
}

/// The modules that are part of a circle.
fn in_circles<'a>(files: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let modules = BTreeMap::from_iter(files.map(|(path, code)| {
        let module: Path = path.split('/').filter(|it| *it != "mod").map(str::to_owned).collect();
        (module.clone(), imports_of(&module, code))
    }));
    let used_by = BTreeMap::from_iter(modules.iter().map(|(module, imports)| {
        let used = imports.iter().filter_map(|import| definer(&import.path, &modules));
        (
            module,
            BTreeSet::from_iter(
                used.filter(|it| !it.starts_with(module) && !module.starts_with(it)),
            ),
        )
    }));
    let reaches_itself = |start: &&Path| {
        let mut reached = BTreeSet::new();
        let mut to_visit = Vec::from_iter(&used_by[start]);
        while let Some(module) = to_visit.pop() {
            if reached.insert(module) {
                to_visit.extend(&used_by[module]);
            }
        }
        reached.contains(start)
    };
    modules.keys().filter(reaches_itself).map(|module| module.join("::")).collect()
}

#[test]
fn no_files_import_each_other() {
    let sources = sources();
    assert_eq!(in_circles(sources.iter().map(|(_, path, code)| (&**path, &**code))), [""; 0]);
}

#[test]
fn a_circle_is_found_through_a_reexport() {
    let files = [
        ("a/mod", "pub use self::one::One;"),
        ("a/one", "use super::two::{self, Two};"),
        ("a/two", "use crate::b::B;"),
        ("b", "use crate::a::{One};"),
        ("c", "use crate::b::B;"),
    ];
    assert_eq!(in_circles(files.into_iter()), ["a::one", "a::two", "b"]);
}
