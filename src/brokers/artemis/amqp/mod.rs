//! AMQP 1.0, for the messages that the broker cannot show over Core, or cannot show exactly.
//!
//! `value`, `message` and `contents` read and write messages, and do no I/O. `client` runs one link,
//! and `links` opens them.

pub mod client;
pub mod contents;
mod links;
pub mod message;
#[cfg(test)]
mod tests;
pub mod value;
