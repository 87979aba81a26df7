//! The sources of observations on Artemis: sampling, notifications and the tap.

pub mod browse;
pub mod notifications;
pub mod queue_head;
pub mod tap;
