//! The AMQP 1.0 type system and message format.

pub mod message;
pub mod traffic;
pub mod value;
