//! The running agent: sources read brokers, and their observations pass through one pipeline.
//!
//! ```text
//! MetadataRefresher ────┐
//! NotificationListener ─┼─ ShardOwner ─ Correlator ─ StoreWriter ─ SpanExporter
//! BrowseSampler ────────┤
//! TapReader, TapKeeper ─┤
//! LogReader ────────────┘
//! ```

mod browse_sampler;
mod correlator;
mod dlq_admin;
mod dlq_watcher;
mod handover;
mod intake;
mod log_reader;
mod membership;
mod metadata_refresher;
mod node_identifier;
mod notification_listener;
mod pipeline;
mod shard_owner;
mod sharing;
mod sources;
mod span_exporter;
mod steward;
mod store_writer;
mod stream_refresher;
mod supervisor;
mod tap_keeper;
mod tap_reader;
mod tap_site;
mod tap_store;
mod tap_watcher;
#[cfg(test)]
mod tests;
mod watched;

pub use self::dlq_admin::DlqAdmin;
pub use self::intake::Intake;
pub use self::pipeline::{LiveFeed, Pipeline};
pub use self::sharing::{Duty, Sharing};
pub use self::tap_store::resume_taps;
pub use self::watched::{NodeView, StreamView, WatchedBroker};

type Outcome<T = ()> = Result<T, ractor::ActorProcessingErr>;

/// Runs blocking work on a value that an actor owns, off the runtime's thread.
async fn off_thread<V, T>(
    value: &mut Option<V>,
    work: impl FnOnce(&mut V) -> T + Send + 'static,
) -> Outcome<T>
where
    V: Send + 'static,
    T: Send + 'static,
{
    let mut owned = value.take().ok_or("an earlier call did not return")?;
    let (result, owned) = tokio::task::spawn_blocking(move || (work(&mut owned), owned)).await?;
    *value = Some(owned);
    Ok(result)
}
