//! MassTransit, which moves a message to `<queue>_error` or `<queue>_skipped`.

use super::names::queue_name;
use super::{Convention, FailureInfo, Holder, OriginKind, Place, values};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: &["MT-Reason", "MT-Redelivery-Count", "MT-Fault-*"],
    holders: &[Holder::AfterOrigin("_error"), Holder::AfterOrigin("_skipped")],
    origin: OriginKind::Queue,
};

fn read(headers: &dyn Headers, Place { queue: holder, .. }: Place) -> Option<FailureInfo> {
    let reason = match headers.text("MT-Reason")? {
        "dead-letter" => "skipped",
        reason => reason,
    };
    let cause = headers.text("MT-Fault-ExceptionType").unwrap_or(reason);
    let in_address = headers
        .text("MT-Fault-InputAddress")
        .and_then(|address| address.split('?').next()?.rsplit('/').next())
        .map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
    let by_holder = || holder.strip_suffix("_error").or(holder.strip_suffix("_skipped"));
    let origin = queue_name(in_address.as_deref().or_else(by_holder));
    Some(FailureInfo {
        failed_at: headers.get("MT-Fault-Timestamp").and_then(values::time),
        ..FailureInfo::new(origin, Some(cause)).with_text(headers.text("MT-Fault-Message"))
    })
}
