//! The SQLite store: one writer of flows, any number of readers, the jobs, and the outbox of spans.
//! Every call here blocks.

mod audit;
mod backup;
mod calls;
mod columns;
mod flows;
mod jobs;
mod lookup;
mod names;
mod offsets;
mod open;
mod operations;
mod outbox;
mod query;
mod replays;
mod restore;
mod retention;
mod rollups;
mod sign_outs;
mod size_limit;
mod stats;
mod streams;
mod taps;
#[cfg(test)]
mod tests;
mod writer;

pub use self::audit::AuditEntry;
pub use self::backup::back_up;
pub use self::calls::Calls;
pub use self::jobs::{ItemCounts, Job, JobFilter, JobStore};
pub use self::names::BrokerNames;
pub use self::open::Database;
pub use self::operations::{OperationTotals, RouteOperations};
pub use self::outbox::SpanClass;
pub use self::outbox::{Backlog, ExportRequest, Outbox, SentThrough, SpanBatch};
pub use self::query::{Cursor, FlowFilter, Reader, StoredFlow};
pub use self::retention::{History, Reclaimed, Retention};
pub use self::stats::{RouteName, RouteSeries, RouteTotals, StoredGap, Window};
pub use self::taps::StoredTaps;
pub use self::writer::{Resumption, SpanSink, Transition, Writer};

pub type Result<T> = rusqlite::Result<T>;
