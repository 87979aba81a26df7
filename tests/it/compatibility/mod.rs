//! The two promises: programs written against a release keep working, and its databases keep opening.

mod databases;
mod names;
#[cfg(feature = "broker-tests")]
mod series;

use std::collections::BTreeSet;
use std::path::PathBuf;

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests", "it", "compatibility", "fixtures", name].iter().collect()
}

/// A snapshot has one fact a line. `BROKERSCOPE_PROMISE=1` adds new facts to it, and never removes one.
#[track_caller]
fn assert_kept(snapshot: &str, facts: impl IntoIterator<Item = String>) {
    let (path, facts) = (fixture(snapshot), BTreeSet::from_iter(facts));
    let promised: BTreeSet<String> =
        std::fs::read_to_string(&path).unwrap().lines().map(str::to_owned).collect();
    let broken = Vec::from_iter(promised.difference(&facts));
    assert!(broken.is_empty(), "programs may rely on these, so they must stay: {broken:#?}");
    if std::env::var_os("BROKERSCOPE_PROMISE").is_some() {
        std::fs::write(path, facts.iter().map(|fact| format!("{fact}\n")).collect::<String>())
            .unwrap();
    } else {
        let new = Vec::from_iter(facts.difference(&promised));
        assert!(new.is_empty(), "to promise these too, run with BROKERSCOPE_PROMISE=1: {new:#?}");
    }
}
