//! OpenWire, as Artemis speaks it: with a size prefix, and with no marshalling cache.

mod command;
pub mod message;
mod reader;
pub mod traffic;

pub use reader::marshalled_message_id;
