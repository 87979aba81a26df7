//! What the headers of brokers and frameworks mean.

pub mod kafka_failures;
pub mod rabbitmq;
pub mod record_view;
pub mod stack_trace;
