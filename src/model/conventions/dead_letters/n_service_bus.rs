//! NServiceBus, which sends failed messages to one error queue.

use super::names::queue_name;
use super::{Convention, FAILED, FailureInfo, Holder, OriginKind, Place};
use crate::model::Timestamp;
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &[
        "NServiceBus.FailedQ",
        "NServiceBus.TimeOfFailure",
        "NServiceBus.Retries",
        "NServiceBus.Retries.Timestamp",
        "NServiceBus.FLRetries",
        "NServiceBus.ExceptionInfo.*",
    ],
    holders: &[Holder::Named("error")],
    origin: OriginKind::Queue,
};

fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let queue = headers.text("NServiceBus.FailedQ")?;
    let cause = headers.text("NServiceBus.ExceptionInfo.ExceptionType").unwrap_or(FAILED);
    let text = headers.text("NServiceBus.ExceptionInfo.Message");
    Some(FailureInfo {
        failed_at: headers.text("NServiceBus.TimeOfFailure").and_then(time),
        ..FailureInfo::new(queue_name(Some(queue)), Some(cause)).with_text(text)
    })
}

/// Reads a time such as `2027-01-02 10:00:00:123456 Z`.
fn time(text: &str) -> Option<Timestamp> {
    let time = jiff::civil::DateTime::strptime("%Y-%m-%d %H:%M:%S:%f Z", text).ok()?;
    Some(Timestamp(jiff::tz::TimeZone::UTC.to_timestamp(time).ok()?.as_microsecond()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_time_of_failure_has_a_form_of_its_own() {
        let read = super::time("2027-01-02 10:00:00:123456 Z").unwrap();
        assert_eq!(read.to_iso(), "2027-01-02T10:00:00.123Z");
    }
}
