//! Builds the supervision tree.

use std::sync::Arc;

use ractor::{Actor, ActorRef};
use tokio::sync::{Notify, broadcast};

use super::browse_sampler::BrowseSampler;
use super::correlator::{Correlator, Work};
use super::dlq_admin::DlqAdmin;
use super::intake::{Batch, Losses};
use super::log_reader::LogReader;
use super::metadata_refresher::MetadataRefresher;
use super::notification_listener::NotificationListener;
use super::shard_owner::ShardOwner;
use super::span_exporter::SpanExporter;
use super::store_writer::{StoreWriter, Write};
use super::stream_refresher::StreamRefresher;
use super::supervisor::{Address, Child, Ending, Restart, Supervisor};
use super::tap_keeper::TapKeeper;
use super::tap_reader::TapReader;
use super::watched::Source;
use super::{Intake, WatchedBroker};
use crate::config::Config;
use crate::export::metrics::Metrics;
use crate::export::otlp::OtlpClient;
use crate::store::{Database, Transition};

/// A listener that falls this many commits behind misses some, and is told so.
const LIVE_BACKLOG: usize = 32;

/// Each commit's new flows and new states.
pub type LiveFeed = broadcast::Sender<Arc<[Transition]>>;

#[derive(Clone, Default)]
pub(super) struct Stages {
    pub owner: Address<Batch>,
    pub correlator: Address<Work>,
    pub writer: Address<Write>,
}

pub struct Pipeline {
    pub live: LiveFeed,
    /// One for each broker.
    #[cfg(any(test, feature = "internals"))]
    pub intakes: Vec<Intake>,
    #[cfg(test)]
    pub(super) stages: Stages,
    root: ActorRef<Restart>,
}

impl Pipeline {
    pub async fn start(
        config: &Arc<Config>,
        brokers: &Arc<[Arc<WatchedBroker>]>,
        database: &Database,
        exporter: Option<OtlpClient>,
        metrics: &Arc<Metrics>,
    ) -> anyhow::Result<Self> {
        let (stages, losses, spans_stored) =
            (Stages::default(), Arc::new(Losses::default()), Arc::new(Notify::new()));
        let live = LiveFeed::new(LIVE_BACKLOG);
        // Children end in reverse order, so each stage drains into one that is still running.
        let mut children = Vec::new();
        if let Some(client) = exporter {
            let (database, metrics, spans_stored) =
                (database.clone(), metrics.clone(), spans_stored.clone());
            let exporter = SpanExporter { client, database, metrics, spans_stored };
            children.push(Child::new("span_exporter", Ending::Drain, exporter, Address::default()));
        }
        let writer = StoreWriter {
            config: config.clone(),
            database: database.clone(),
            metrics: metrics.clone(),
            live: live.clone(),
            spans_stored,
        };
        let correlator = Correlator {
            brokers: brokers.clone(),
            writer: stages.writer.clone(),
            losses: losses.clone(),
            metrics: metrics.clone(),
            has_run_before: Arc::default(),
        };
        let owner = ShardOwner { correlator: stages.correlator.clone() };
        children.push(Child::new("store_writer", Ending::Drain, writer, stages.writer.clone()));
        children.push(Child::new(
            "correlator",
            Ending::Drain,
            correlator,
            stages.correlator.clone(),
        ));
        children.push(Child::new("shard_owner", Ending::Drain, owner, stages.owner.clone()));

        let intakes: Vec<Intake> = (0..brokers.len())
            .map(|broker| Intake::new(broker, losses.clone(), stages.owner.clone()))
            .collect();
        for (broker, intake) in brokers.iter().zip(&intakes) {
            let subtree = Supervisor {
                children: sources(broker, intake, database, metrics).into(),
                metrics: metrics.clone(),
            };
            children.push(Child::new(
                "broker_supervisor",
                Ending::Drain,
                subtree,
                Address::default(),
            ));
        }
        let (root, _) = Actor::spawn(
            None,
            Supervisor { children: children.into(), metrics: metrics.clone() },
            (),
        )
        .await?;
        Ok(Self {
            live,
            #[cfg(any(test, feature = "internals"))]
            intakes,
            #[cfg(test)]
            stages,
            root,
        })
    }

    pub async fn stop(self) {
        let _ = self.root.stop_and_wait(None, None).await;
    }
}

fn sources(
    broker: &Arc<WatchedBroker>,
    intake: &Intake,
    database: &Database,
    metrics: &Arc<Metrics>,
) -> Vec<Child> {
    fn child<A: Actor<Arguments = ()> + Clone>(name: &'static str, actor: A) -> Child {
        Child::new(name, Ending::Kill, actor, Address::default())
    }
    let mut children = Vec::new();
    let mut keeper = TapKeeper {
        broker: broker.clone(),
        nodes: Vec::new(),
        intake: intake.clone(),
        counts: Arc::default(),
        metrics: metrics.clone(),
    };
    for node in broker.adapter.nodes() {
        if let Some(tap) = node.tap.clone() {
            keeper.nodes.push((tap.clone(), node.topology.clone()));
            children.push(child(
                "tap_reader",
                TapReader { tap, intake: intake.clone(), counts: keeper.counts.clone() },
            ));
        }
        let source = Source { broker: broker.clone(), node: node.clone(), intake: intake.clone() };
        children
            .extend(node.notifications.map(|it| {
                child("notification_listener", NotificationListener(source.clone(), it))
            }));
        children.extend(
            node.browser.map(|it| child("browse_sampler", BrowseSampler(source.clone(), it))),
        );
        children.extend(node.streams.map(|streams| {
            let (broker, database) = (broker.clone(), database.clone());
            child("stream_refresher", StreamRefresher { broker, streams, database })
        }));
        children.extend(node.log.map(|log| {
            child(
                "log_reader",
                LogReader { source: source.clone(), log, database: database.clone() },
            )
        }));
        children.push(child("dlq_admin", DlqAdmin(source.clone())));
        children.push(child("metadata_refresher", MetadataRefresher(source)));
    }
    children.extend((!keeper.nodes.is_empty()).then(|| child("tap_keeper", keeper)));
    children
}
