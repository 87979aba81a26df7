//! What the headers of brokers and frameworks mean.

pub mod rabbitmq;
pub mod stack_trace;
