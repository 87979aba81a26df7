//! Dramatiq, which rejects a task and has the last failure's traceback in the task's body.

use serde::Deserialize;

use super::FailureInfo;

#[derive(Deserialize)]
struct Task {
    options: Options,
}

#[derive(Deserialize)]
struct Options {
    traceback: String,
}

/// Replaces the broker's reason with the exception, if `body` is a task that has been retried.
pub fn add_exception(failure: FailureInfo, body: &[u8]) -> FailureInfo {
    let is_task =
        failure.cause.as_deref() == Some("rejected") && body.starts_with(br#"{"queue_name":"#);
    let task = is_task.then(|| serde_json::from_slice::<Task>(body).ok()).flatten();
    let Some(Task { options: Options { traceback } }) = task else { return failure };
    // The exception is the first line after the frames, which are indented.
    let last = traceback.rsplit("Traceback (most recent call last):").next().unwrap_or_default();
    let Some(line) = last.lines().find(|it| !it.is_empty() && !it.starts_with(' ')) else {
        return failure;
    };
    let (class, text) = line.split_once(": ").unwrap_or((line, ""));
    let cause = FailureInfo::new(None, Some(class)).cause;
    FailureInfo { cause, ..failure }.with_text(Some(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejected_task_names_its_exception() {
        let body = br#"{"queue_name":"default","options":{"retries":1,"traceback":"Traceback (most recent call last):\n  File \"a.py\", line 1\n    pay()\nKeyError: 'iban'\n"}}"#;
        let failure = add_exception(FailureInfo::new(None, Some("rejected")), body);
        assert_eq!((failure.cause, failure.text), (Some("KeyError".into()), Some("'iban'".into())));
    }
}
