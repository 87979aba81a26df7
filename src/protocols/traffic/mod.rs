//! What the codecs of other clients' connections have in common.
//!
//! A codec is given both directions of one connection, and reports what the frames do as
//! [`Action`](action::Action)s. It never decodes a password, and no error or action has raw bytes
//! from a frame that is not a message.

pub mod action;
pub mod assembly;
pub mod boundary;
pub mod framer;
