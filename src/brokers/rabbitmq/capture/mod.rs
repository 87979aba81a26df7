//! The sources of observations on RabbitMQ: the event exchange, the firehose and the wire.

mod decoder;
pub mod feed;
pub mod notifications;
pub mod services;
pub mod tap;
pub mod wire;
