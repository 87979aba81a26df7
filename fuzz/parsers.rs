//! Fuzzes the parser that `FUZZ_PARSER` names. `testbed/fuzz` runs it.

#![no_main]

use std::sync::LazyLock;

use brokerscope::internals::{PARSERS, Parser};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_PARSER").unwrap_or_default();
    let found = PARSERS.into_iter().find(|(name, _)| *name == wanted);
    found.expect("set FUZZ_PARSER to the name of a folder in fuzz/inputs").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));
