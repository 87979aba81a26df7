//! Artemis's Core protocol, at version 131 (brokers from 2.18 on).

pub mod framing;
pub mod java;
pub mod message;
pub mod packet;
pub mod traffic;
pub mod values;
pub mod wire;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CoreError {
    #[error("{0}")]
    Io(String),
    #[error("the peer closed the connection")]
    Closed,
    #[error("the broker is shutting down")]
    ShuttingDown,
    #[error("the peer did not answer in time")]
    Timeout,
    #[error("the peer sent {0}")]
    Malformed(&'static str),
    #[error("{text}")]
    Refused { code: i32, text: String },
    #[error("the broker closed our consumer")]
    ConsumerClosed,
    #[error("{0}")]
    Management(String),
    /// The web console does not take our login or our origin.
    #[error("{0}")]
    JolokiaRefused(String),
}

impl CoreError {
    pub fn has_code(&self, wanted: i32) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == wanted)
    }
}

impl From<std::io::Error> for CoreError {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            _ => Self::Io(error.to_string()),
        }
    }
}

pub type Result<T> = std::result::Result<T, CoreError>;
