//! The running agent: sources read brokers, and their observations pass through one pipeline.
//!
//! ```text
//! MetadataRefresher ────┐
//! NotificationListener ─┼─ ShardOwner ─ Correlator ─ StoreWriter ─ SpanExporter
//! BrowseSampler ────────┤
//! TapReader, TapKeeper ─┤
//! LogReader ────────────┘
//! ```

pub mod cluster;
mod correlator;
mod dlq_admin;
mod observation_sender;
mod pipeline;
mod shard_owner;
mod sources;
mod span_exporter;
mod store_writer;
mod supervisor;
#[cfg(test)]
mod tests;
mod watched;

pub use self::cluster::state::{ClusterState, RoleState};
pub use self::dlq_admin::DlqAdmin;
pub use self::observation_sender::ObservationSender;
pub use self::pipeline::{LiveFeed, Pipeline};
pub use self::sources::tap_store::resume_taps;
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
