//! Reads a reply address in the forms that clients write.

use crate::brokers::artemis::naming::mqtt_address;
use crate::model::flow::{ReplyKind, ReplyTo};

/// Longer than any address that a broker would route to.
const LONGEST_ADDRESS: usize = 1_024;

/// Reads a JMS, AMQP or STOMP reply-to.
pub fn reply_to(text: &str) -> Option<ReplyTo> {
    let parts =
        text.split_once(':').and_then(|(scheme, rest)| Some((scheme, rest.strip_prefix("//")?)));
    match parts {
        Some(("queue", name)) => checked(ReplyKind::Queue, name),
        Some(("topic", name)) => checked(ReplyKind::Topic, name),
        Some(("temp-queue" | "temp-topic", name)) => checked(ReplyKind::Temporary, name),
        _ if text.starts_with("jms.temp") => checked(ReplyKind::Temporary, text),
        _ => checked(ReplyKind::Queue, text),
    }
}

pub fn of_mqtt_topic(topic: &str) -> Option<ReplyTo> {
    checked(ReplyKind::Topic, &mqtt_address(topic))
}

fn checked(kind: ReplyKind, name: &str) -> Option<ReplyTo> {
    let address = without_queue(name);
    (1..=LONGEST_ADDRESS)
        .contains(&address.len())
        .then(|| ReplyTo { kind, address: address.into() })
}

pub fn without_queue(name: &str) -> &str {
    // Looking for one character is far quicker than preparing to look for two.
    let parts = name.contains(':').then(|| name.split_once("::"));
    parts.flatten().map_or(name, |(address, _)| address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reply_addresses_lose_their_scheme_and_queue() {
        let read = |text| reply_to(text).map(|to| (to.kind, to.address.to_string()));
        assert_eq!(
            read("temp-queue://ID:host-1:1:1"),
            Some((ReplyKind::Temporary, "ID:host-1:1:1".into()))
        );
        assert_eq!(read("queue://replies::mine"), Some((ReplyKind::Queue, "replies".into())));
        assert_eq!(read("jms.queue.replies"), Some((ReplyKind::Queue, "jms.queue.replies".into())));
        assert_eq!(read("queue://"), None);
    }
}
