//! RabbitMQ's direct reply-to, whose address the broker completes between publish and delivery.

/// What a caller writes. The responder is given this with a suffix that stands for the caller.
const AS_PUBLISHED: &str = "amq.rabbitmq.reply-to";

/// A reply address as its caller wrote it.
pub fn as_published(address: &str) -> &str {
    let suffix = address.strip_prefix(AS_PUBLISHED);
    if suffix.is_some_and(|suffix| suffix.starts_with('.')) { AS_PUBLISHED } else { address }
}

/// Whether the broker has yet to say where replies to `address` go.
pub fn is_incomplete(address: &str) -> bool {
    address == AS_PUBLISHED
}
