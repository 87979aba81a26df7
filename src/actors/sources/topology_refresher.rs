//! Reads which nodes hold a broker's streams, records changes, and checks the streams' clients.
//!
//! This is separate from the `MetadataRefresher`, so that a slow listing of queues cannot delay the
//! report of a leader election.

use std::sync::Arc;
use std::time::Duration;

use crate::actors::polling::Poller;
use crate::actors::watched::StreamView;
use crate::actors::{Outcome, WatchedBroker};
use crate::brokers::Topology;
use crate::clock;
use crate::model::text::printable;
use crate::model::topology::{Change, PlacementChecker};
use crate::store::Database;

const PERIOD: Duration = Duration::from_secs(1);
/// Limits the log lines of one round, since every stream changes at once when a node stops.
const CHANGES_LOGGED: usize = 10;

#[derive(Clone)]
pub struct TopologyRefresher {
    pub broker: Arc<WatchedBroker>,
    pub streams: Arc<dyn Topology>,
    pub database: Database,
}

impl Poller for TopologyRefresher {
    type State = PlacementChecker;

    async fn start(&self) -> Outcome<PlacementChecker> {
        Ok(PlacementChecker::default())
    }

    async fn poll(&self, checker: &mut PlacementChecker) -> Outcome {
        let mut view = None;
        // The adapter reports its own errors.
        if let Ok(layout) = self.streams.layout().await {
            let read_at = clock::now();
            self.record(checker.changes(&layout, read_at)).await;
            let findings = checker.findings(&layout, read_at);
            view = Some(Arc::new(StreamView { layout, read_at, findings }));
        }
        self.broker.streams.send_replace(view);
        tokio::time::sleep(PERIOD).await;
        Ok(())
    }
}

impl TopologyRefresher {
    async fn record(&self, changes: Vec<Change>) {
        if changes.is_empty() {
            return;
        }
        let database = self.database.clone();
        let broker = self.broker.config.name.clone();
        for Change { stream, what, .. } in changes.iter().take(CHANGES_LOGGED) {
            tracing::info!("broker {broker}: {}", printable(&format!("{stream}: {what}")));
        }
        let recorded =
            tokio::task::spawn_blocking(move || database.record_stream_changes(&broker, &changes));
        if let Ok(Err(error)) = recorded.await {
            tracing::warn!("changes to streams were not recorded: {error}");
        }
    }
}
