//! AMQP 0-9-1, on the types of the `lapin` client.

pub mod fields;
pub mod header_frame;
mod properties;
mod rewriter;
pub mod traffic;

pub use self::properties::Properties;
pub use self::rewriter::Rewriter;
