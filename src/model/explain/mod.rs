//! Sentences for an operator about a route or a broker.

pub mod diagnostics;
pub mod plural;
pub mod why;
