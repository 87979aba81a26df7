//! What the pipeline answers to other members, and how it leaves them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::coordinator::Order;
use super::handoff::Inherit;
use crate::actors::WatchedBroker;
use crate::actors::correlator::Work;
use crate::actors::pipeline::Stages;
use crate::actors::shard_owner::Inbound;
use crate::actors::sources::tap_handle::{LocalTap, Taken, TapStep};
use crate::brokers::Fault;
use crate::cluster::{Cluster, Question};
use crate::model::cluster::Member;

const RESIGNING_TIME: Duration = Duration::from_secs(4);
const FAREWELL_PATIENCE: Duration = Duration::from_millis(1_500);

/// The answer comes behind the last thing that the member routes to the one that leaves.
#[derive(Serialize, Deserialize)]
struct Farewell;

impl Question for Farewell {
    const NAME: &str = "farewell";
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
            async move { owner.send(Inbound::Delivered(Box::new(delivery))).await }
        });
        self.cluster.serve(self, Self::release);
        self.cluster.serve(self, Self::inherit);
        self.cluster.serve(self, Self::take_tap_step);
    }

    async fn order(&self, order: fn(oneshot::Sender<()>) -> Order) {
        let (done, carried_out) = oneshot::channel();
        self.stages.steward.send(order(done)).await;
        let _ = carried_out.await;
        self.stages.owner.flush().await;
    }

    async fn release(self: Arc<Self>, member: Member, _: Farewell) {
        self.cluster.note_absence(&member, true);
        self.order(Order::Review).await;
    }

    async fn inherit(self: Arc<Self>, _: Member, Inherit { broker, estate }: Inherit) -> bool {
        let broker = self.brokers.iter().position(|it| it.config.name == broker);
        let Some(broker) = broker.filter(|_| !self.is_leaving.load(Ordering::Relaxed)) else {
            return false;
        };
        let (done, taken) = oneshot::channel();
        self.stages.correlator.send(Work::Inherit { broker, estate, done }).await;
        taken.await.is_ok()
    }

    async fn take_tap_step(self: Arc<Self>, _: Member, asked: TapStep) -> Result<Taken, Fault> {
        let is_meant = |tap: &&LocalTap| {
            tap.source.broker.config.name == asked.broker && tap.source.node.index == asked.index
        };
        self.taps
            .iter()
            .find(is_meant)
            .ok_or_else(|| Fault::outage("that member has no such node"))?
            .take(asked.step)
            .await
    }

    /// Gives up reading, has the others stop sending, and hands them the open flows.
    pub async fn leave(&self) {
        let _ = timeout(RESIGNING_TIME, self.order(Order::Resign)).await;
        self.cluster.ask_all(&Farewell, FAREWELL_PATIENCE).await;
        self.is_leaving.store(true, Ordering::Relaxed);
        self.stages.owner.flush().await;
        let (begun, has_begun) = oneshot::channel();
        self.stages.correlator.send(Work::HandOver(begun)).await;
        let _ = timeout(FAREWELL_PATIENCE, has_begun).await;
        for sharing in self.brokers.iter().filter_map(|broker| broker.sharing.as_ref()) {
            drop(sharing.handovers.write().await);
        }
    }
}
