//! ActiveMQ Artemis, against the real broker.

mod access;
mod core_client;
mod doctor;
pub mod full_capture;
mod outages;
mod reading;
mod repair;
mod sampling;
mod tap;
mod versions;
