//! The sources of observations on RabbitMQ: the event exchange and the firehose.

pub mod feed;
pub mod notifications;
mod recent;
pub mod services;
pub mod tap;
