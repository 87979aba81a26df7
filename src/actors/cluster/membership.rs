//! Serves other members' deliveries and RPCs to the pipeline, and leaves the cluster in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::handoff::{HANDOFF_TIMEOUT, ImportShards};
use crate::actors::WatchedBroker;
use crate::actors::messages::{CoordinatorMessage, CorrelatorMessage, OwnerMessage, Stages};
use crate::actors::sources::tap_handle::{LocalTap, TapReply, TapRpc};
use crate::brokers::BrokerError;
use crate::cluster::{Cluster, Rpc};
use crate::model::cluster::Member;

const LEAVE_TIMEOUT: Duration = Duration::from_secs(4);
const LEAVE_RPC_TIMEOUT: Duration = Duration::from_millis(1_500);

/// Announces that the sender is leaving. A member answers only after the last observation that it
/// routes to the sender.
#[derive(Serialize, Deserialize)]
struct Leave;

impl Rpc for Leave {
    const NAME: &str = "leave";
    type Answer = ();
}

pub struct Membership {
    pub cluster: Arc<Cluster>,
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub stages: Stages,
    pub taps: Vec<LocalTap>,
    pub is_leaving: AtomicBool,
}

impl Membership {
    pub fn serve(self: &Arc<Self>) {
        let owner = self.stages.owner.clone();
        self.cluster.on_delivery(move |delivery| {
            let owner = owner.clone();
            async move { owner.send(OwnerMessage::Delivered(Box::new(delivery))).await }
        });
        self.cluster.serve(self, Self::release);
        self.cluster.serve(self, Self::import_shards);
        self.cluster.serve(self, Self::run_tap_command);
    }

    async fn request(&self, request: fn(oneshot::Sender<()>) -> CoordinatorMessage) {
        let (done, carried_out) = oneshot::channel();
        self.stages.coordinator.send(request(done)).await;
        let _ = carried_out.await;
        self.stages.owner.flush().await;
    }

    async fn release(self: Arc<Self>, member: Member, _: Leave) {
        self.cluster.note_absence(&member, true);
        self.request(CoordinatorMessage::Review).await;
    }

    async fn import_shards(
        self: Arc<Self>,
        _: Member,
        ImportShards { broker, shard_state }: ImportShards,
    ) -> bool {
        let broker = self.brokers.iter().position(|it| it.config.name == broker);
        let Some(broker) = broker.filter(|_| !self.is_leaving.load(Ordering::Relaxed)) else {
            return false;
        };
        let (done, taken) = oneshot::channel();
        self.stages
            .correlator
            .send(CorrelatorMessage::ImportShards { broker, shard_state, done })
            .await;
        taken.await.is_ok()
    }

    async fn run_tap_command(
        self: Arc<Self>,
        _: Member,
        asked: TapRpc,
    ) -> Result<TapReply, BrokerError> {
        let is_meant = |tap: &&LocalTap| {
            tap.source.broker.config.name == asked.broker && tap.source.node.index == asked.index
        };
        self.taps
            .iter()
            .find(is_meant)
            .ok_or_else(|| BrokerError::transient("that member has no such node"))?
            .take(asked.command)
            .await
    }

    /// Stops reading, tells the other members to stop sending, and hands them the open flows.
    pub async fn leave(&self) {
        let _ = timeout(LEAVE_TIMEOUT, self.request(CoordinatorMessage::Leave)).await;
        self.cluster.ask_all(&Leave, LEAVE_RPC_TIMEOUT).await;
        self.is_leaving.store(true, Ordering::Relaxed);
        self.stages.owner.flush().await;
        let (done, handed_off) = oneshot::channel();
        self.stages.correlator.send(CorrelatorMessage::HandOff(done)).await;
        let _ = timeout(LEAVE_RPC_TIMEOUT + HANDOFF_TIMEOUT, handed_off).await;
    }
}
