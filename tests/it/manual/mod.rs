//! The README and every page of `docs/`, held against the program that they describe.

mod guarantees;
mod links;
mod mentions;
mod pages;
mod permissions;
mod views;

#[cfg(feature = "broker-tests")]
mod commands;
#[cfg(feature = "broker-tests")]
mod configs;
#[cfg(feature = "broker-tests")]
mod queries;
#[cfg(feature = "broker-tests")]
mod stage;
#[cfg(feature = "broker-tests")]
mod terminal;

/// Shows every fault at once, so that one run is enough to mend a page.
#[track_caller]
fn assert_faultless(outcomes: Vec<Result<(), String>>) {
    assert!(!outcomes.is_empty(), "the manual has nothing of this kind to check");
    let faults: Vec<String> = outcomes.into_iter().filter_map(Result::err).collect();
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}

fn check(is_well: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if is_well { Ok(()) } else { Err(fault()) }
}
