//! Codecs, which do no I/O.

pub mod amqp091;
pub mod amqp10;
pub mod connection;
pub mod core;
#[cfg(feature = "kafka")]
pub mod kafka_record;
pub mod openwire;
pub mod rabbit_stream;
pub mod traffic;
