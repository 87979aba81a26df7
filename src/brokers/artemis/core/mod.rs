//! A client for Artemis's own Core protocol, at version 131 (brokers from 2.18 on).
//!
//! The codec is in `protocols::core`. `client` runs one socket, and `session`, `consumer`,
//! `browser` and `management` are what can be done over it.

pub mod browser;
pub mod client;
pub mod consumer;
pub mod contents;
pub mod management;
pub mod session;
#[cfg(test)]
mod tests;

/// The broker's exception codes that we act on.
pub mod code {
    pub const NO_SUCH_QUEUE: i32 = 100;
    pub const BAD_FILTER: i32 = 103;
    pub const SECURITY: i32 = 105;
    pub const INCOMPATIBLE_VERSION: i32 = 108;
}
