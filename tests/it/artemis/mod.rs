//! ActiveMQ Artemis, against the real broker.

mod access;
mod core_client;
mod doctor;
mod outages;
mod reading;
mod repair;
mod sampling;
mod tap;
mod versions;
