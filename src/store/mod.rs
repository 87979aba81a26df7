//! SQLite: one writer, any number of readers, and the outbox of spans. Every call here blocks.

mod audit;
mod columns;
mod flows;
mod jobs;
mod log;
mod lookup;
mod open;
mod outbox;
mod query;
mod replays;
mod restore;
mod retention;
mod rollups;
mod stats;
mod streams;
#[cfg(test)]
mod tests;
mod writer;

pub use self::audit::AuditEntry;
pub use self::jobs::{ItemCounts, Job, JobStore};
pub use self::open::Database;
pub use self::outbox::{Consignment, Outbox, Parcel};
pub use self::query::{Cursor, FlowFilter, Reader, StoredFlow};
pub use self::retention::Retention;
pub use self::stats::{RouteSeries, RouteTotals, StoredGap, Window};
pub use self::writer::{BrokerNames, Resumption, SpanSink, Transition, Writer};

pub type Result<T> = rusqlite::Result<T>;
