//! The error of every adapter.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Displays as one line: the cause and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerError {
    pub kind: ErrorKind,
    pub cause: String,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// The same call may succeed later, with nothing changed.
    Transient,
    /// A setting or a password is wrong, on the agent or on the broker.
    Config,
    /// The login lacks a permission that `doctor` can print the grant for.
    Permission,
    /// What a person asked for is wrong.
    Input,
}

impl BrokerError {
    pub fn new(kind: ErrorKind, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), remedy: None }
    }

    pub fn transient(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Transient, cause)
    }

    pub fn config(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, cause)
    }

    pub fn input(cause: impl Into<String>) -> Self {
        Self::new(ErrorKind::Input, cause)
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// Whether a retry is pointless until a person changes something.
    pub fn is_permanent(&self) -> bool {
        self.kind != ErrorKind::Transient
    }
}

impl fmt::Display for BrokerError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.remedy {
            Some(remedy) => write!(formatter, "{}; {remedy}", self.cause),
            None => formatter.write_str(&self.cause),
        }
    }
}

impl std::error::Error for BrokerError {}

/// Picks one error to report when several addresses of a cluster have failed: the first that a
/// person can fix, or else the first of all.
pub fn most_actionable(errors: Vec<BrokerError>) -> BrokerError {
    let best = errors.into_iter().min_by_key(|error| !error.is_permanent());
    best.unwrap_or_else(|| BrokerError::transient("no address is known"))
}
