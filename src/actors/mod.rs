//! The running agent: sources read brokers, and their observations pass through one pipeline.
//!
//! ```text
//! MetadataRefresher ────┐
//! NotificationListener ─┼─ ShardOwner ─ Correlator ─ StoreWriter ─ SpanExporter
//! BrowseSampler ────────┤
//! TapReader, DlqWatcher ┤
//! LogReader ────────────┘
//! ```
//!
//! Each piece of state has one actor that may change it. Others send that actor one of the
//! [`messages`], or read the latest value that it has published on a `watch` channel.

mod batch;
pub mod cluster;
mod correlator;
mod dlq_admin;
mod messages;
mod observation_sender;
mod pipeline;
mod polling;
mod shard_owner;
mod sources;
mod span_exporter;
mod store_writer;
mod supervisor;
mod tap_scheduler;
#[cfg(test)]
mod tests;
mod watched;

pub use self::cluster::state::RoleState;
pub use self::dlq_admin::DlqAdmin;
pub use self::messages::LiveFeed;
pub use self::observation_sender::ObservationSender;
pub use self::pipeline::Pipeline;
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
