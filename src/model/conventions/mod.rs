//! What the headers of brokers and frameworks mean.

pub mod stack_trace;
