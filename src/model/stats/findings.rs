//! A problem that holds now on a queue, a consumer group, a stream, a partition or a tap.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::glob::Glob;
use crate::model::{Name, Timestamp};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    ToSchema,
    strum::Display,
    strum::EnumIter,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum FindingKind {
    NoConsumer,
    Stalled,
    ProducerOffLeader,
    ConsumerOnLeader,
    NoReplica,
    MemberOffline,
    LeaderSkew,
    PartitionOffline,
    UnderReplicated,
    AbandonedTap,
    BacklogGrowing,
    RedeliveryLoop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Severity {
    Note,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub severity: Severity,
    pub address: Name,
    pub queue: Name,
    /// The node concerned, if that is not the node whose counters showed the problem.
    pub node: Option<Name>,
    pub client: Option<Name>,
    pub since: Timestamp,
    pub message: String,
    pub remedy: std::borrow::Cow<'static, str>,
}

impl Finding {
    /// Whether one of `patterns` names the finding's queue or address, or the group that it is about.
    /// A tap that was left on is ours to report, whatever its name.
    pub fn is_ignored(&self, patterns: &[Glob]) -> bool {
        let names = || [&self.queue, &self.address].into_iter().chain(&self.client);
        self.kind != FindingKind::AbandonedTap
            && patterns.iter().any(|pattern| names().any(|name| pattern.matches(name)))
    }

    /// A warning about `queue`, which is its own address.
    pub fn warning(
        kind: FindingKind,
        queue: &Name,
        since: Timestamp,
        message: String,
        remedy: &'static str,
    ) -> Self {
        Self {
            kind,
            severity: Severity::Warning,
            address: queue.clone(),
            queue: queue.clone(),
            node: None,
            client: None,
            since,
            message,
            remedy: remedy.into(),
        }
    }
}
