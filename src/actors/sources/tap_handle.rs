//! One node's tap as its keeper sees it, whether this agent reads the node or another member does.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::actors::cluster::state::Duty;
use crate::actors::watched::Source;
use crate::actors::{Intake, WatchedBroker};
use crate::brokers::{Fault, Standing, Tap};
use crate::cluster::{Cluster, Question};
use crate::lock;
use crate::model::capture::tap::{CopyCounts, Placement, TapPlan};
use crate::model::cluster::Member;
use crate::model::{Micros, Name, NodeIndex, Observation, Survey};

/// A large plan takes many management calls.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Place(TapPlan),
    Remove,
    TakeCounts,
    Survey,
    CatchUp,
    UnbrokenSince,
    /// Claims go by way of the node's reader, so that they cannot overtake its copies.
    Vouch(Vec<Observation>),
    EndReason,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Taken {
    Done,
    Placed(Placement),
    Counts(CopyCounts),
    /// Nothing for a node that is passive.
    Surveyed(Option<Survey>),
    UnbrokenSince(Micros),
    EndReason(Option<String>),
}

#[derive(Serialize, Deserialize)]
pub struct TapStep {
    pub broker: Name,
    /// In the `urls` of the member that is asked.
    pub index: NodeIndex,
    pub step: Step,
}

impl Question for TapStep {
    const NAME: &str = "tap step";
    type Answer = Result<Taken, Fault>;
}

#[derive(Clone)]
pub struct LocalTap {
    pub source: Source,
    pub tap: Arc<dyn Tap>,
    pub counts: Arc<Mutex<CopyCounts>>,
}

impl LocalTap {
    pub fn all_of(broker: &Arc<WatchedBroker>, intake: &Intake) -> Vec<Self> {
        let taps = broker.adapter.nodes().into_iter().filter_map(|node| {
            Some(Self {
                tap: node.tap.clone()?,
                source: Source::new(broker, node, intake),
                counts: Arc::default(),
            })
        });
        taps.collect()
    }

    pub fn is_on_duty(&self) -> bool {
        let Source { broker, node, .. } = &self.source;
        broker
            .sharing
            .as_ref()
            .is_none_or(|it| it.share().roles.posts[node.index as usize].duty == Duty::On)
    }

    pub async fn take(&self, step: Step) -> Result<Taken, Fault> {
        let Source { node, intake, .. } = &self.source;
        Ok(match step {
            Step::Remove => match self.tap.remove().await {
                Err(_) if matches!(node.topology.survey().await, Ok(Standing::Passive)) => {
                    Taken::Done
                }
                removed => removed.map(|()| Taken::Done)?,
            },
            _ if !self.is_on_duty() => {
                return Err(Fault::outage(format!("{} is changing its reader", node.name)));
            }
            Step::Place(plan) => Taken::Placed(self.tap.place(&plan).await?),
            Step::TakeCounts => Taken::Counts(std::mem::take(&mut *lock(&self.counts))),
            Step::Survey => Taken::Surveyed(match node.topology.survey().await? {
                Standing::Active { survey, .. } => Some(survey),
                Standing::Passive => None,
            }),
            Step::CatchUp => self.tap.catch_up().await.map(|()| Taken::Done)?,
            Step::UnbrokenSince => Taken::UnbrokenSince(self.tap.unbroken_since().await?),
            Step::EndReason => Taken::EndReason(self.tap.end_reason()),
            Step::Vouch(claims) => {
                intake.send(claims).await;
                Taken::Done
            }
        })
    }
}

pub struct TapSite<'a> {
    /// The number that the tracker knows the node by.
    pub node: NodeIndex,
    pub reach: Reach<'a>,
}

pub enum Reach<'a> {
    Here(&'a LocalTap),
    Through { cluster: &'a Cluster, member: Member, broker: Name, index: NodeIndex },
}

/// Takes a step, and unwraps the one answer that fits it.
macro_rules! take {
    ($site:expr, $step:expr, $answer:pat => $value:expr) => {
        match $site.take($step).await? {
            $answer => Ok($value),
            _ => Err(Fault::outage("a member answered another question than it was asked")),
        }
    };
}

impl TapSite<'_> {
    pub async fn take(&self, step: Step) -> Result<Taken, Fault> {
        match &self.reach {
            Reach::Here(tap) => tap.take(step).await,
            Reach::Through { cluster, member, broker, index } => {
                let question = TapStep { broker: broker.clone(), index: *index, step };
                cluster.ask(member, &question, PATIENCE).await.map_err(Fault::outage)?
            }
        }
    }

    pub async fn place(&self, plan: &TapPlan) -> Result<Placement, Fault> {
        take!(self, Step::Place(plan.clone()), Taken::Placed(placement) => placement)
    }

    pub async fn take_counts(&self) -> Result<CopyCounts, Fault> {
        take!(self, Step::TakeCounts, Taken::Counts(counts) => counts)
    }

    pub async fn survey(&self) -> Result<Option<Survey>, Fault> {
        take!(self, Step::Survey, Taken::Surveyed(survey) => survey.map(|it| Survey { node: self.node, ..it }))
    }

    pub async fn end_reason(&self) -> Result<Option<String>, Fault> {
        take!(self, Step::EndReason, Taken::EndReason(reason) => reason)
    }

    pub async fn unbroken_since(&self) -> Result<Micros, Fault> {
        take!(self, Step::UnbrokenSince, Taken::UnbrokenSince(since) => since)
    }
}
