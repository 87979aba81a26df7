//! The sources of observations on Artemis: sampling, notifications, the tap and the wire.

pub mod browse;
pub mod notifications;
pub mod queue_head;
pub mod tap;
pub mod wire;
