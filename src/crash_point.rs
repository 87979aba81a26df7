//! Lets tests end the process at a named step, which they could not time from outside.

/// If `BROKERSCOPE_CRASH_AT` names this step, ends the process as `kill -9` would once the step has
/// been passed `passes` times. A step that is given as `panic:STEP` panics instead.
#[cfg(feature = "internals")]
pub fn crash_point(step: &str, passes: u64) {
    use std::sync::atomic::{AtomicU64, Ordering};
    static PASSED: AtomicU64 = AtomicU64::new(0);
    let Ok(wanted) = std::env::var("BROKERSCOPE_CRASH_AT") else { return };
    if wanted.trim_start_matches("panic:") == step
        && PASSED.fetch_add(1, Ordering::Relaxed) == passes
    {
        assert!(wanted == step, "told to panic");
        std::process::exit(137);
    }
}

#[cfg(not(feature = "internals"))]
pub fn crash_point(_: &str, _: u64) {}
