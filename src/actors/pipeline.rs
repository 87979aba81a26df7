//! Builds the supervision tree.

use std::sync::{Arc, Mutex};

use ractor::{Actor, ActorRef};
use tokio::sync::Notify;

use super::cluster::coordinator::ClusterCoordinator;
use super::cluster::coverage_refresher;
use super::cluster::membership::Membership;
use super::correlator::Correlator;
use super::polling::Poller;
use super::shard_owner::ShardOwner;
use super::sources::tap_handle::LocalTap;
use super::span_exporter::SpanExporter;
use super::store_writer::StoreWriter;
use super::supervisor::{Address, Child, Ending, Restart, Supervisor};
use super::{ObservationSender, WatchedBroker, sources};
use crate::actors::batch::LossTracker;
use crate::actors::cluster::coverage_refresher::CoverageRefresher;
use crate::actors::messages::{LiveFeed, Stages};
use crate::actors::tap_scheduler::TapScheduler;
use crate::config::Config;
use crate::export::metrics::Metrics;
use crate::export::otlp::TraceStore;
use crate::export::pace::Pace;
use crate::model::Interval;
use crate::model::correlate::tracker::UNSTORED_TIME;
use crate::store::{Database, Reader};
use crate::{clock, lock};

/// A listener that falls this many commits behind misses some, and is told so.
const LIVE_BACKLOG: usize = 32;

pub struct Pipeline {
    pub live: LiveFeed,
    /// One for each broker.
    #[cfg(any(test, feature = "internals"))]
    pub senders: Vec<ObservationSender>,
    #[cfg(test)]
    pub(super) stages: Stages,
    membership: Option<Arc<Membership>>,
    brokers: Arc<[Arc<WatchedBroker>]>,
    clock_step: Arc<Mutex<Option<Interval>>>,
    supervisor: Supervisor,
    root: ActorRef<Restart>,
}

impl Pipeline {
    pub async fn start(
        config: &Arc<Config>,
        brokers: &Arc<[Arc<WatchedBroker>]>,
        database: &Database,
        exporter: Option<Arc<dyn TraceStore>>,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let stages = Stages::default();
        let losses = Arc::new(LossTracker::default());
        let spans_stored = Arc::new(Notify::new());
        let alive_at = Reader::open(database)?.alive_at()?;
        if alive_at.is_some() {
            for broker in brokers.iter() {
                broker.note_interruption();
            }
        }
        let live = LiveFeed::new(LIVE_BACKLOG);
        let cluster =
            brokers.iter().find_map(|broker| Some(broker.cluster_state.as_ref()?.cluster.clone()));
        let per_second = config.otlp.as_ref().map_or(0, |it| it.max_successes_per_second);
        let peers = cluster.clone();
        let pace = Arc::new(Pace::new(per_second, move || {
            1 + peers.as_ref().map_or(0, |it| it.peers().len())
        }));

        // Children end in reverse order, so each stage drains into one that is still running.
        let mut children = Vec::new();
        if let Some(client) = exporter {
            let database = database.clone();
            let metrics = metrics.clone();
            let spans_stored = spans_stored.clone();
            let exporter =
                SpanExporter { client, pace: pace.clone(), database, metrics, spans_stored };
            children.push(Child::new("span_exporter", Ending::Drain, exporter, Address::default()));
        }

        let writer = StoreWriter {
            config: config.clone(),
            database: database.clone(),
            metrics: metrics.clone(),
            live: live.clone(),
            spans_stored,
            pace,
        };
        let clock_step = Arc::<Mutex<_>>::default();
        let correlator = Correlator {
            clock_step: clock_step.clone(),
            brokers: brokers.clone(),
            address: stages.correlator.clone(),
            writer: stages.writer.clone(),
            losses: losses.clone(),
            metrics: metrics.clone(),
            last_tick: Arc::default(),
        };
        let owner = ShardOwner {
            brokers: brokers.clone(),
            correlator: stages.correlator.clone(),
            database: database.clone(),
            losses: losses.clone(),
            metrics: metrics.clone(),
            has_run_before: Arc::default(),
        };
        for broker in brokers.iter() {
            let scheduler = TapScheduler(broker.clone());
            children.push(Child::new(
                "tap_scheduler",
                Ending::Drain,
                scheduler,
                broker.tap_scheduler.clone(),
            ));
        }
        children.push(Child::new("store_writer", Ending::Drain, writer, stages.writer.clone()));
        children.push(Child::new(
            "correlator",
            Ending::Drain,
            correlator,
            stages.correlator.clone(),
        ));
        children.push(Child::new("shard_owner", Ending::Drain, owner, stages.owner.clone()));

        let senders: Vec<ObservationSender> = (0..brokers.len())
            .map(|broker| ObservationSender::new(broker, losses.clone(), stages.owner.clone()))
            .collect();
        let mut all_taps = Vec::new();
        for (broker, sender) in brokers.iter().zip(&senders) {
            let taps = LocalTap::all_of(broker, sender);
            let subtree = Supervisor {
                children: sources::lasting(broker, sender, &taps, database, metrics).into(),
                metrics: metrics.clone(),
            };
            children.push(Child::new(
                "broker_supervisor",
                Ending::Drain,
                subtree,
                Address::default(),
            ));
            all_taps.extend(taps);
        }

        if let Some(cluster) = &cluster {
            let coordinator = ClusterCoordinator {
                cluster: cluster.clone(),
                brokers: brokers.clone(),
                senders: senders.clone(),
                owner: stages.owner.clone(),
                database: database.clone(),
                metrics: metrics.clone(),
                alive_at: alive_at.map(|at| at - UNSTORED_TIME),
            };
            children.push(Child::new(
                "cluster_coordinator",
                Ending::Kill,
                coordinator,
                stages.coordinator.clone(),
            ));
            coverage_refresher::serve(cluster, database);
            if config.otlp.is_some() {
                let refresher = CoverageRefresher {
                    cluster: cluster.clone(),
                    broker_names: brokers.iter().map(|broker| broker.config.name.clone()).collect(),
                    database: database.clone(),
                    writer: stages.writer.clone(),
                };
                children.push(refresher.into_child("coverage_refresher"));
            }
        }

        let membership = cluster.map(|cluster| {
            let brokers = brokers.clone();
            let stages = stages.clone();
            let is_leaving = false.into();
            Arc::new(Membership { cluster, brokers, stages, taps: all_taps, is_leaving })
        });
        if let Some(membership) = &membership {
            membership.serve();
        }

        let supervisor = Supervisor { children: children.into(), metrics: metrics.clone() };
        let (root, _) = Actor::spawn(None, supervisor.clone(), ()).await?;
        Ok(Self {
            live,
            #[cfg(any(test, feature = "internals"))]
            senders,
            #[cfg(test)]
            stages,
            membership,
            brokers: brokers.clone(),
            clock_step,
            supervisor,
            root,
        })
    }

    /// Restarts every actor after each step of the system's clock, so that no actor holds times
    /// from both sides of the step. Returns only if the actors cannot be started.
    pub async fn follow_clock(&mut self) -> anyhow::Error {
        loop {
            clock::stepped().await;
            let _ = self.root.stop_and_wait(None, None).await;
            let (before, after) = clock::follow();
            let (length, way) =
                if after > before { (after - before, "forward") } else { (before - after, "back") };
            tracing::warn!(
                "the system's clock stepped {way} by {}; requests that were open get no failure verdict. If this goes on, have NTP slew the clock",
                length.to_words()
            );
            *lock(&self.clock_step) = Some(Interval::new(before.min(after), after));
            for broker in self.brokers.iter() {
                broker.shift_times(after - before);
            }
            match Actor::spawn(None, self.supervisor.clone(), ()).await {
                Ok((root, _)) => self.root = root,
                Err(error) => return error.into(),
            }
        }
    }

    /// In a cluster, hands this agent's work to the others.
    pub async fn leave(&self) {
        if let Some(membership) = &self.membership {
            membership.leave().await;
        }
    }

    pub async fn stop(self) {
        let _ = self.root.stop_and_wait(None, None).await;
    }
}
