//! Java and .NET stack traces, as frameworks put them in a dead letter.

/// The class of a Java trace's innermost exception, if the outermost had a cause.
pub fn root_cause(trace: &str) -> Option<&str> {
    trace.lines().filter_map(|line| line.strip_prefix("Caused by: ")).next_back().map(class)
}

/// The text of a Java trace's innermost exception, if the outermost had a cause.
pub fn root_text(trace: &str) -> Option<&str> {
    let line = trace.rsplit_once("\nCaused by: ")?.1.lines().next()?;
    Some(line.split_once(": ").map_or("", |(_, text)| text))
}

/// The text of a .NET trace's innermost exception.
pub fn dotnet_root_text(trace: &str) -> Option<&str> {
    let innermost = trace.split("\n   at ").next()?.rsplit("---> ").next()?;
    Some(innermost.split_once(dotnet_root_cause(trace)?)?.1.split_once(": ")?.1)
}

/// The class of a Java trace's outermost exception.
pub fn class(trace: &str) -> &str {
    trace.split([':', '\r', '\n']).next().unwrap_or_default()
}

/// The type of a .NET trace's innermost exception. The inner exceptions come before the first
/// frame, each after an arrow. The trace may start with a time, in any locale's form.
pub fn dotnet_root_cause(trace: &str) -> Option<&str> {
    let heading = trace.split("\n   at ").next()?;
    let innermost = heading.rsplit("---> ").next()?;
    innermost.split_whitespace().map(|word| word.trim_end_matches([':', ','])).find(|word| {
        let is_identifier =
            |part: &str| part.starts_with(|it: char| it.is_alphabetic() || it == '_');
        word.contains('.') && word.split('.').all(is_identifier)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dotnet_trace_gives_its_innermost_type() {
        for trace in [
            "Shop.NoStock: none of a.b\r\n   at Shop.Handle() ---> x.y",
            "System.AggregateException: 5 unhandled exceptions (a.b)\n ---> A.B: c\n ---> Shop.NoStock: d\n   at e.f",
            "02.01.2027 4:05:06 p.m. +01:00: Shop.NoStock (0x80004005): none",
        ] {
            assert_eq!(dotnet_root_cause(trace), Some("Shop.NoStock"), "{trace}");
            assert!(dotnet_root_text(trace).unwrap().starts_with(['n', 'd']), "{trace}");
        }
        assert_eq!(dotnet_root_cause("Manually dead-lettered."), None);
    }
}
