//! The `TapController`'s handle on one node's tap, whether this agent or another member reads the
//! node.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::actors::cluster::state::RoleState;
use crate::actors::sources::source::Source;
use crate::actors::{ObservationSender, WatchedBroker};
use crate::brokers::{BrokerError, NodeStatus, Tap};
use crate::cluster::{Cluster, Rpc};
use crate::lock;
use crate::model::capture::tap::{CopyCounts, InstalledTap, TapPlan};
use crate::model::cluster::Member;
use crate::model::{Name, NodeIndex, Observation, QueueSnapshot, Timestamp};

/// A large plan takes many management calls.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum TapCommand {
    Place(TapPlan),
    Remove,
    TakeCounts,
    Snapshot,
    CatchUp,
    UnbrokenSince,
    /// Claims go by way of the node's reader, so that they cannot overtake its copies.
    ClaimComplete(Vec<Observation>),
    EndReason,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum TapReply {
    Done,
    Placed(InstalledTap),
    Counts(CopyCounts),
    /// `None` for a passive node.
    Snapshot(Option<QueueSnapshot>),
    UnbrokenSince(Timestamp),
    EndReason(Option<BrokerError>),
}

#[derive(Serialize, Deserialize)]
pub struct TapRpc {
    pub broker: Name,
    /// The node's position in the `urls` of the member that is asked.
    pub index: NodeIndex,
    pub command: TapCommand,
}

impl Rpc for TapRpc {
    const NAME: &str = "tap command";
    type Answer = Result<TapReply, BrokerError>;
}

#[derive(Clone)]
pub struct LocalTap {
    pub source: Source,
    pub tap: Tap,
    pub counts: Arc<Mutex<CopyCounts>>,
}

impl LocalTap {
    pub fn all_of(broker: &Arc<WatchedBroker>, sender: &ObservationSender) -> Vec<Self> {
        let taps = broker.adapter.nodes().into_iter().filter_map(|node| {
            Some(Self {
                tap: node.tap.clone()?,
                source: Source::new(broker, node, sender),
                counts: Arc::default(),
            })
        });
        taps.collect()
    }

    pub fn is_assigned(&self) -> bool {
        let Source { broker, node, .. } = &self.source;
        broker.cluster_state.as_ref().is_none_or(|it| {
            it.assignment().roles.node_roles[node.index as usize].state == RoleState::On
        })
    }

    pub async fn take(&self, command: TapCommand) -> Result<TapReply, BrokerError> {
        let Source { node, sender, .. } = &self.source;
        Ok(match command {
            TapCommand::Remove => match self.tap.control.remove().await {
                Err(_) if matches!(node.stats.snapshot().await, Ok(NodeStatus::Passive)) => {
                    TapReply::Done
                }
                removed => removed.map(|()| TapReply::Done)?,
            },
            _ if !self.is_assigned() => {
                return Err(BrokerError::transient(format!(
                    "{} is changing its reader",
                    node.name
                )));
            }
            TapCommand::Place(plan) => TapReply::Placed(self.tap.control.place(&plan).await?),
            TapCommand::TakeCounts => TapReply::Counts(std::mem::take(&mut *lock(&self.counts))),
            TapCommand::Snapshot => TapReply::Snapshot(match node.stats.snapshot().await? {
                NodeStatus::Active { snapshot, .. } => Some(snapshot),
                NodeStatus::Passive => None,
            }),
            TapCommand::CatchUp => self.tap.capture.catch_up().await.map(|()| TapReply::Done)?,
            TapCommand::UnbrokenSince => {
                TapReply::UnbrokenSince(self.tap.capture.unbroken_since().await?)
            }
            TapCommand::EndReason => TapReply::EndReason(self.tap.control.end_reason()),
            TapCommand::ClaimComplete(claims) => {
                sender.send(claims).await;
                TapReply::Done
            }
        })
    }
}

pub struct TapHandle<'a> {
    /// The number that the tracker knows the node by.
    pub node: NodeIndex,
    pub location: TapLocation<'a>,
}

pub enum TapLocation<'a> {
    Local(&'a LocalTap),
    Remote { cluster: &'a Cluster, member: Member, broker: Name, index: NodeIndex },
}

/// Runs a command, and unwraps the one kind of reply that fits it.
macro_rules! take {
    ($handle:expr, $command:expr, $answer:pat => $value:expr) => {
        match $handle.take($command).await? {
            $answer => Ok($value),
            _ => Err(BrokerError::transient(
                "a member's answer does not fit the command that it was sent",
            )),
        }
    };
}

impl TapHandle<'_> {
    pub async fn take(&self, command: TapCommand) -> Result<TapReply, BrokerError> {
        match &self.location {
            TapLocation::Local(tap) => tap.take(command).await,
            TapLocation::Remote { cluster, member, broker, index } => {
                let rpc = TapRpc { broker: broker.clone(), index: *index, command };
                cluster.ask(member, &rpc, COMMAND_TIMEOUT).await.map_err(BrokerError::transient)?
            }
        }
    }

    pub async fn place(&self, plan: &TapPlan) -> Result<InstalledTap, BrokerError> {
        take!(self, TapCommand::Place(plan.clone()), TapReply::Placed(placement) => placement)
    }

    pub async fn take_counts(&self) -> Result<CopyCounts, BrokerError> {
        take!(self, TapCommand::TakeCounts, TapReply::Counts(counts) => counts)
    }

    pub async fn snapshot(&self) -> Result<Option<QueueSnapshot>, BrokerError> {
        take!(self, TapCommand::Snapshot, TapReply::Snapshot(snapshot) => snapshot.map(|it| QueueSnapshot { node: self.node, ..it }))
    }

    pub async fn end_reason(&self) -> Result<Option<BrokerError>, BrokerError> {
        take!(self, TapCommand::EndReason, TapReply::EndReason(reason) => reason)
    }

    pub async fn unbroken_since(&self) -> Result<Timestamp, BrokerError> {
        take!(self, TapCommand::UnbrokenSince, TapReply::UnbrokenSince(since) => since)
    }
}
