//! Codecs, which do no I/O.

pub mod amqp10;
pub mod core;
pub mod rabbit_stream;
