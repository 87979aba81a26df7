//! The actors that read a broker, and the functions that choose which of them to start.

pub mod browse_sampler;
pub mod dlq_watcher;
pub mod log_reader;
pub mod metadata_refresher;
pub mod notification_listener;
pub mod source;
pub mod tap_controller;
pub mod tap_handle;
pub mod tap_reader;
pub mod tap_store;
pub mod tap_watcher;
pub mod topology_refresher;
pub mod wire_reader;
pub mod wire_surveyor;

use std::sync::Arc;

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
use self::wire_reader::WireReader;
use self::wire_surveyor::WireSurveyor;
use super::cluster::node_identifier::NodeIdentifier;
use super::polling::Poller;
use super::supervisor::Child;
use super::{ObservationSender, WatchedBroker};
use crate::actors::batch::Origin;
use crate::actors::sources::source::Source;
use crate::export::metrics::Metrics;
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::store::Database;

/// The actors that run for as long as the agent does. In a cluster, the coordinator starts those of
/// [`of_node`] and [`of_log`] instead, while this member is a reader.
pub fn lasting(
    broker: &Arc<WatchedBroker>,
    sender: &ObservationSender,
    taps: &[LocalTap],
    database: &Database,
    metrics: &Arc<Metrics>,
) -> Vec<Child> {
    let mut children: Vec<Child> =
        taps.iter().map(|tap| TapReader(tap.clone()).into_child("tap_reader")).collect();
    for node in broker.adapter.nodes() {
        let source = Source::new(broker, node, sender);
        children.extend(of_wire(&source));
        if broker.cluster_state.is_some() {
            children.push(NodeIdentifier(source).into_child("node_identifier"));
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
    if !taps.is_empty() {
        children.push(controller.into_child("tap_controller"));
    }
    children
}

pub fn of_node(source: &Source, database: &Database) -> Vec<Child> {
    let node = source.node.clone();
    let broker = source.broker.clone();
    let database = database.clone();
    let (findings, tap_findings) = watch::channel(Vec::new());
    let children = [
        node.tap.map(|tap| TapWatcher { tap, findings }.into_child("tap_watcher")),
        node.notifications
            .map(|it| NotificationListener(source.clone(), it).into_child("notification_listener")),
        node.browser.map(|it| BrowseSampler(source.clone(), it).into_child("browse_sampler")),
        node.topology.map(|streams| {
            TopologyRefresher { broker, streams, database }.into_child("topology_refresher")
        }),
        Some(DlqWatcher(source.clone()).into_child("dlq_watcher")),
        Some(
            MetadataRefresher { source: source.clone(), tap_findings }
                .into_child("metadata_refresher"),
        ),
    ];
    children.into_iter().flatten().collect()
}

fn of_wire(source: &Source) -> Vec<Child> {
    let capture = source.broker.nodes[source.node.index as usize].capture.get().cloned();
    let Some((wire, capture)) = source.node.wire.clone().zip(capture) else { return Vec::new() };
    let source =
        Source { sender: source.sender.from(Origin::Wire(source.node.index)), ..source.clone() };
    vec![
        WireReader(source.clone(), capture.clone()).into_child("wire_reader"),
        WireSurveyor { source, wire, capture }.into_child("wire_surveyor"),
    ]
}

pub fn of_log(
    broker: &Arc<WatchedBroker>,
    sender: &ObservationSender,
    database: &Database,
    assignment: Option<&PartitionAssignment>,
) -> Vec<Child> {
    let readers = broker.adapter.nodes().into_iter().filter_map(|node| node.log).map(|log| {
        let broker = broker.clone();
        let sender = sender.from(Origin::Log);
        let database = database.clone();
        LogReader { broker, sender, log, database, assignment: assignment.cloned() }
            .into_child("log_reader")
    });
    readers.collect()
}
