//! Spring Cloud Stream on RabbitMQ, which publishes a failed message to `<queue>.dlq`.
//!
//! It writes Spring AMQP's headers, but the exchange and key in them lead to every group's queue.
//! The queue that failed is the dead letter's own routing key.

use super::names::queue_name;
use super::{Convention, FailureInfo, OriginKind, Place, spring_amqp};
use crate::model::conventions::Headers;

pub const CONVENTION: Convention =
    Convention { read, adds: spring_amqp::ADDED, holders: &[], origin: OriginKind::Queue };

fn read(headers: &dyn Headers, place: Place) -> Option<FailureInfo> {
    let queue = place.queue.strip_suffix(".dlq").filter(|queue| *queue == place.key)?;
    let failure = spring_amqp::read(headers)?;
    let (destination, _) = failure.route.as_ref()?;
    // By default the dead-letter exchange is `<prefix>DLX`, and a queue is `<destination>.<group>`.
    let is_group = queue.strip_prefix(&**destination).is_some_and(|rest| rest.starts_with('.'));
    (is_group || place.exchange.ends_with("DLX")).then(|| FailureInfo {
        origin: queue_name(Some(queue)),
        route: None,
        ..failure
    })
}
