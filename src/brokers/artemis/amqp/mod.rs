//! AMQP 1.0, for the messages that the broker cannot show over Core, or cannot show exactly.
//!
//! `contents` reads and writes messages, and `links` opens the links that carry them.

pub mod contents;
mod links;
#[cfg(test)]
mod tests;
