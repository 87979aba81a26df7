//! Reads a broker's traffic from the packets on its ports, and never sends one.
//!
//! One thread for each node takes packets from the `ring`, puts each connection's `stream`s in
//! order, and gives them to the connection's codec. `transfers` keeps track of transactions and
//! acknowledgements. The adapter's [`Translator`] turns the messages into observations, and its
//! [`Survey`] says which ports to read and what older connections are.

mod capture;
mod connections;
mod doubtful_settlements;
#[cfg(target_os = "linux")]
mod filter;
mod packet;
#[cfg(any(test, feature = "internals"))]
pub mod playback;
#[cfg_attr(not(target_os = "linux"), path = "no_ring.rs")]
mod ring;
mod stream;
pub mod survey;
#[cfg(test)]
mod tests;
mod transfers;
pub mod translator;
mod unsettled;

pub use self::capture::{PacketCapture, Report};
#[cfg(feature = "internals")]
pub use self::ring::Ring;
pub use self::ring::{PacketSocket, open_sockets};
pub use self::survey::Survey;
pub use self::translator::Translator;
