//! RabbitMQ's Stream protocol, and the messages that a stream holds.

pub mod message;
pub mod wire;
