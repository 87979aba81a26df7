//! The telemetry that the agent exports: OTLP spans and Prometheus metrics.

mod labels;
pub mod metrics;
mod names;
mod operation_metrics;
pub mod otlp;
pub mod pace;
mod protobuf;
mod sampling;
pub mod spans;
#[cfg(test)]
mod tests;
