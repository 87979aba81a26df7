//! Java stack traces, as frameworks put them in a dead letter's headers.

/// The class of the innermost exception, if the outermost had a cause.
pub fn root_cause(trace: &str) -> Option<&str> {
    trace.lines().filter_map(|line| line.strip_prefix("Caused by: ")).next_back().map(class)
}

/// The class of the outermost exception.
pub fn class(trace: &str) -> &str {
    trace.split([':', '\r', '\n']).next().unwrap_or_default()
}
