//! What the headers of brokers and frameworks mean.
//!
//! A codec shows a message through [`MessageView`]. The [`Interpreter`] reads the fields of a call
//! from that view by the conventions in [`calls`], and [`dead_letters`] reads where a dead letter came from and why. Neither knows
//! the protocol or the source that the message came by.

pub mod body;
pub mod calls;
pub mod dead_letters;
pub mod direct_reply;
mod interpreter;
pub mod trace_headers;
mod view;

pub use self::interpreter::Interpreter;
pub use self::view::{Broker, HeaderValue, Headers, IdHashes, MessageView, ViewedId};
