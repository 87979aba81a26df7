//! The error of every adapter.

use serde::{Deserialize, Serialize};

/// Why something could not be done: one line with the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct BrokerError {
    pub message: String,
    /// Waiting will not help: a setting, a password or a permission is wrong.
    pub needs_a_person: bool,
    /// What is wrong is in the request that a person made.
    pub is_bad_input: bool,
}

impl BrokerError {
    pub fn outage(message: impl Into<String>) -> Self {
        Self { message: message.into(), needs_a_person: false, is_bad_input: false }
    }

    pub fn setup(message: impl Into<String>) -> Self {
        Self { needs_a_person: true, ..Self::outage(message) }
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self { is_bad_input: true, ..Self::setup(message) }
    }
}
