//! Codecs, which do no I/O.

pub mod amqp10;
