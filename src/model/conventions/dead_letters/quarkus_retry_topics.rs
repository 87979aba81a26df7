//! Quarkus and SmallRye on Kafka, with `failure-strategy=delayed-retry-topic`.

use super::holders::has_retry_name;
use super::{Convention, FailureInfo, Order, OriginKind, Place, quarkus};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention = Convention {
    read,
    adds: quarkus::ADDED,
    holders: &[],
    origin: OriginKind::Topic {
        markers: &["delayed-retry-topic"],
        order: Order::Prepends,
        integers: &[],
        reset: |_| Vec::new(),
    },
};

/// The last of each header is from the first failure, in the topic that the application knows.
fn read(headers: &dyn Headers, _: Place) -> Option<FailureInfo> {
    let failure = quarkus::read(|field| headers.get(&format!("delayed-retry-{field}")))?;
    let origin = failure.origin.clone().filter(|topic| !has_retry_name(topic));
    Some(FailureInfo { origin, ..failure })
}
