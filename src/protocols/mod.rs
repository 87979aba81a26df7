//! Codecs, which do no I/O.

pub mod amqp091;
pub mod amqp10;
pub mod core;
#[cfg(feature = "kafka")]
pub mod kafka_record;
pub mod rabbit_stream;
