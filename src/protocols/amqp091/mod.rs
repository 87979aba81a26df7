//! AMQP 0-9-1, on the types of the `lapin` client.

pub mod fields;
mod properties;
mod rewriter;

pub use self::properties::Properties;
pub use self::rewriter::Rewriter;
