//! brokerscope runs beside a message broker and shows which requests were answered, how fast, and
//! which were not and why.
//!
//! It is a program. Its stable interfaces are the command line, the configuration, the HTTP API,
//! the metrics, the spans and the SQLite views; this library offers only [`main`].

#![cfg_attr(not(feature = "kafka"), allow(dead_code, unused_imports))]

mod actors;
mod api;
mod app;
mod backoff;
mod brokers;
mod cli;
mod clock;
mod cluster;
mod config;
mod console;
mod crash_point;
mod export;
#[cfg(feature = "internals")]
mod faults;
#[cfg(feature = "internals")]
mod fuzzing;
mod http;
mod model;
mod private_file;
mod protocols;
mod query;
mod repair;
mod store;
mod tls;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cli::main;

/// For this crate's own tests and benchmarks. Anything here may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::actors::{Pipeline, WatchedBroker};
    pub use crate::brokers::artemis::{core, view};
    pub use crate::brokers::idle::IdleBroker;
    pub use crate::cli::limit_malloc_arenas;
    pub use crate::clock::now;
    pub use crate::cluster::Cluster;
    pub use crate::config::{Config, Login, Overrides, Secret};
    pub use crate::export::metrics::{Gauges, Metrics};
    pub use crate::export::otlp::{OtlpClient, Outcome, TraceStore};
    pub use crate::fuzzing::{PARSERS, Parser};
    pub use crate::model::observation::Observation;
    pub use crate::protocols::core as core_codec;
    pub use crate::store::{BrokerNames, Database, Reader, Retention, Writer};
    pub use crate::wire::{Ring, open_sockets};

    pub mod model {
        pub use crate::model::*;
    }
}

const USER_AGENT: &str = concat!("brokerscope/", env!("CARGO_PKG_VERSION"));

/// An actor that panics is restarted, so a lock that it held must stay usable.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
