//! The agent as its users meet it: a real process and, behind a feature, real brokers.

mod backup;
mod cluster_admission;
mod compatibility;
mod findings;
mod imports;
mod leaks;
#[cfg(target_os = "linux")]
mod limits;
mod manual;
mod sign_in;
mod startup;
// Which helpers are used depends on the features.
#[allow(dead_code)]
mod support;

#[cfg(feature = "broker-tests")]
mod api;
#[cfg(feature = "broker-tests")]
mod artemis;
#[cfg(feature = "broker-tests")]
mod cluster;
#[cfg(feature = "broker-tests")]
mod conformance;
#[cfg(all(feature = "broker-tests", target_os = "linux"))]
mod conservation;
#[cfg(feature = "broker-tests")]
mod console;
#[cfg(feature = "broker-tests")]
mod export;
#[cfg(all(feature = "broker-tests", target_os = "linux"))]
mod frameworks;
#[cfg(feature = "broker-tests")]
mod https;
#[cfg(feature = "broker-tests")]
mod jaeger;
#[cfg(feature = "broker-tests")]
mod jobs;
#[cfg(feature = "broker-tests")]
mod kafka;
#[cfg(feature = "broker-tests")]
mod logins;
#[cfg(feature = "broker-tests")]
mod rabbitmq;
#[cfg(feature = "broker-tests")]
mod sidecar;
#[cfg(all(feature = "internals", target_os = "linux"))]
mod simulated;
#[cfg(feature = "broker-tests")]
mod soak;
#[cfg(all(feature = "broker-tests", target_os = "linux"))]
mod wire;
