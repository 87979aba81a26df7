//! Which actors read a broker.

pub mod browse_sampler;
pub mod dlq_watcher;
pub mod log_reader;
pub mod metadata_refresher;
pub mod notification_listener;
pub mod tap_controller;
pub mod tap_handle;
pub mod tap_reader;
pub mod tap_store;
pub mod tap_watcher;
pub mod topology_refresher;

use std::sync::Arc;

use ractor::Actor;
use tokio::sync::watch;

use self::browse_sampler::BrowseSampler;
use self::dlq_watcher::DlqWatcher;
use self::log_reader::LogReader;
use self::metadata_refresher::MetadataRefresher;
use self::notification_listener::NotificationListener;
use self::tap_controller::TapController;
use self::tap_handle::LocalTap;
use self::tap_reader::TapReader;
use self::tap_watcher::TapWatcher;
use self::topology_refresher::TopologyRefresher;
use super::cluster::node_identifier::NodeIdentifier;
use super::observation_sender::Origin;
use super::supervisor::{Address, Child, Ending};
use super::watched::Source;
use super::{ObservationSender, WatchedBroker};
use crate::export::metrics::Metrics;
use crate::model::cluster::PartitionAssignment;
use crate::store::Database;

fn child<A: Actor<Arguments = ()> + Clone>(name: &'static str, actor: A) -> Child {
    Child::new(name, Ending::Kill, actor, Address::default())
}

/// Those that run for as long as the agent does. In a cluster, the steward starts the others.
pub fn lasting(
    broker: &Arc<WatchedBroker>,
    sender: &ObservationSender,
    taps: &[LocalTap],
    database: &Database,
    metrics: &Arc<Metrics>,
) -> Vec<Child> {
    let mut children: Vec<Child> =
        taps.iter().map(|tap| child("tap_reader", TapReader(tap.clone()))).collect();
    for node in broker.adapter.nodes() {
        let source = Source::new(broker, node, sender);
        if broker.cluster_state.is_some() {
            children.push(child("node_identifier", NodeIdentifier(source)));
        } else {
            children.extend(of_node(&source, database));
        }
    }
    if broker.cluster_state.is_none() {
        children.extend(of_log(broker, sender, database, None));
    }
    let controller = TapController {
        broker: broker.clone(),
        taps: taps.to_vec(),
        sender: sender.clone(),
        metrics: metrics.clone(),
        database: database.clone(),
    };
    children.extend((!taps.is_empty()).then(|| child("tap_controller", controller)));
    children
}

pub fn of_node(source: &Source, database: &Database) -> Vec<Child> {
    let (node, broker, database) = (source.node.clone(), source.broker.clone(), database.clone());
    let (findings, tap_findings) = watch::channel(Vec::new());
    let children = [
        node.tap.map(|tap| child("tap_watcher", TapWatcher { tap, findings })),
        node.notifications
            .map(|it| child("notification_listener", NotificationListener(source.clone(), it))),
        node.browser.map(|it| child("browse_sampler", BrowseSampler(source.clone(), it))),
        node.streams.map(|streams| {
            child("topology_refresher", TopologyRefresher { broker, streams, database })
        }),
        Some(child("dlq_watcher", DlqWatcher(source.clone()))),
        Some(child(
            "metadata_refresher",
            MetadataRefresher { source: source.clone(), tap_findings },
        )),
    ];
    children.into_iter().flatten().collect()
}

pub fn of_log(
    broker: &Arc<WatchedBroker>,
    sender: &ObservationSender,
    database: &Database,
    assignment: Option<&PartitionAssignment>,
) -> Vec<Child> {
    let readers = broker.adapter.nodes().into_iter().filter_map(|node| node.log).map(|log| {
        let (broker, sender, database) =
            (broker.clone(), sender.from(Origin::Log), database.clone());
        child(
            "log_reader",
            LogReader { broker, sender, log, database, assignment: assignment.cloned() },
        )
    });
    readers.collect()
}
