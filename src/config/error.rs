//! Errors that name the key at fault.
//!
//! A [`Key`] is an error's outermost context, so the error prints as `key: cause`. Callers use it
//! to put the key under its section, or to name the flag or variable that set the key.

use std::fmt;

#[derive(Debug)]
pub struct Key(pub String);

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub fn key(path: impl Into<String>) -> Key {
    Key(path.into())
}

/// Builds an error about a key. The remaining arguments are those of `format!`.
macro_rules! invalid {
    ($key:expr, $($cause:tt)+) => {
        anyhow::anyhow!($($cause)+).context($crate::config::error::key($key))
    };
}

/// Returns early with an error about a key, unless the condition holds.
macro_rules! require {
    ($condition:expr, $key:expr, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::config::error::invalid!($key, $($cause)+));
        }
    };
}

pub(super) use {invalid, require};
