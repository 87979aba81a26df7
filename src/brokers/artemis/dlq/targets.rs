//! Checks the queue that a replay or a move would put messages on: how the messages get there, and
//! whether the broker could discard them.

use std::ops::ControlFlow;

use foldhash::HashSet;
use serde_json::json;

use super::ArtemisDlq;
use super::next_hop::{self, Disposal, NextHop};
use super::node::{NodeClient, takes};
use super::routes::{self, Remote, TargetPath};
use crate::brokers::BrokerError;
use crate::brokers::repair::Transfer;
use crate::lock;
use crate::model::Name;
use crate::model::repair::{Action, MessageSummary, ScanEnd, TargetCheck};
use crate::model::stats::queue_snapshot::QueueKind;

/// The most target checks that are kept, which is more than any job has targets.
const MAX_CHECKED: usize = 10_000;
const DUPLICATE: &str = "it has a duplicate-detection id, for which the consumer's node could discard it; \
    turn on use-duplicate-detection in the cluster connection, or attach a consumer to this node";

/// The notes for the preview, or why no message may be sent.
pub type TargetDecision = Result<Vec<String>, String>;

/// The results of a target's check that are needed to send to the target and to monitor it.
#[derive(Clone)]
pub struct CheckedTarget {
    pub address: Name,
    pub route: TargetPath,
    /// The target refuses messages when it is full, so a move to it can fail partway.
    pub may_refuse: bool,
}

impl ArtemisDlq {
    pub(super) async fn check(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, BrokerError> {
        let target = transfer.target;
        let key = format!("{} {} {}", transfer.action, target.counters.consumers > 0, target.name);
        let (mut route, verdict) = self.0.verdicts.get_or(&key, self.judge(transfer)).await?;
        let mut check = TargetCheck {
            has_consumers: !matches!(route, TargetPath::Local { has_consumers: false }),
            ..TargetCheck::default()
        };
        match verdict {
            Ok(notes) => check.warnings = notes,
            Err(reason) if transfer.action == Action::Move => {
                return Err(
                    BrokerError::input(reason.to_string()).with_remedy("choose another target")
                );
            }
            Err(reason) => {
                let reason = Name::from(reason);
                check.skipped = transfer.items.iter().map(|it| (it.id, reason.clone())).collect();
                route = TargetPath::Blocked(reason);
            }
        }
        if matches!(&route, TargetPath::Remote(remote) if remote.rejects_duplicate_ids) {
            check.skipped = self.with_duplicate_ids(transfer).await?;
        }

        let may_refuse = target.caveat.is_some() && matches!(route, TargetPath::Local { .. });
        let mut checked = lock(&self.0.checked);
        if checked.len() >= MAX_CHECKED {
            checked.clear();
        }
        let address = target.address.clone();
        let key = format!("{} {}", transfer.action, target.name);
        checked.insert(key, CheckedTarget { address, route, may_refuse });
        Ok(check)
    }

    /// What the last check of a target found.
    pub(super) fn checked(&self, action: Action, target: &str) -> Option<CheckedTarget> {
        lock(&self.0.checked).get(&format!("{action} {target}")).cloned()
    }

    async fn judge(
        &self,
        transfer: &Transfer<'_>,
    ) -> Result<(TargetPath, TargetDecision), BrokerError> {
        let Transfer { action, target, consumers_elsewhere, .. } = *transfer;
        let has_consumers = target.counters.consumers > 0;
        let route = match action {
            Action::Replay => {
                routes::find(self.node(), &self.0.listed, target, consumers_elsewhere).await?
            }
            _ => TargetPath::Local { has_consumers },
        };

        let here = next_hop(self.node(), &target.address).await?;
        let mut verdict = match &route {
            TargetPath::Local { .. } => {
                next_hop::judge(&target.name, &here, action, has_consumers, None)
            }
            TargetPath::Remote(remote) => self.judge_remote(&target.name, remote, &here).await?,
            TargetPath::Blocked(reason) => Err(reason.to_string()),
        };
        if let Ok(notes) = &mut verdict {
            if target.kind == QueueKind::Temporary {
                notes.push(format!(
                    "the queue {} is temporary, and goes with its messages when its client disconnects",
                    target.name
                ));
            }
            if action == Action::Move && !has_consumers && consumers_elsewhere > 0 {
                notes.push(format!(
                    "the queue {} has consumers only on other nodes; a move leaves the messages on this node, unless the broker redistributes them",
                    target.name
                ));
            }
        }
        Ok((route, verdict))
    }

    async fn judge_remote(
        &self,
        name: &str,
        remote: &Remote,
        here: &NextHop,
    ) -> Result<TargetDecision, BrokerError> {
        if let Some(hazard) = remote.bridge.hazard {
            return Ok(Err(format!("the cluster's queue {} {hazard}", remote.bridge.name)));
        }
        // This node's settings apply while a message waits for the bridge.
        let mut notes = match next_hop::judge(name, here, Action::Replay, true, None) {
            Ok(notes) => notes,
            refusal => return Ok(refusal),
        };
        let Some(node) = &remote.node else {
            notes.push(format!(
                "the consumer of {name} is on the node {}, which this agent does not list or reach: the messages go there, \
                 but the agent sees neither that node's settings nor whether they fail again; add the node to `urls`",
                remote.node_id
            ));
            return Ok(Ok(notes));
        };

        let place = format!("{name} on {}", node.connection.endpoint);
        let (Some(own), Some(other)) = (self.node().row(name).await?, node.row(name).await?) else {
            return Err(BrokerError::transient(format!("the queue {place} has just been deleted")));
        };
        if own.routing_type != other.routing_type {
            return Ok(Err(format!(
                "the queue {place} has another routing type, and would discard it"
            )));
        }
        let queue = node.state_of(&other).await?;
        if let Some(hazard) = queue.hazard {
            return Ok(Err(format!("the queue {place} {hazard}")));
        }
        notes.push(format!(
            "the consumer of {name} is on {}, so the messages go there",
            node.connection.endpoint
        ));
        let there = next_hop(node, &queue.address).await?;
        let verdict = next_hop::judge(&place, &there, Action::Replay, true, Some(&here.when_dead));
        Ok(verdict.map(|more| [notes, more].concat()))
    }

    async fn with_duplicate_ids(
        &self,
        transfer: &Transfer<'_>,
    ) -> Result<Vec<(i64, Name)>, BrokerError> {
        let wanted: HashSet<i64> = transfer.items.iter().map(|item| item.id).collect();
        let reason = Name::from(DUPLICATE);
        let mut skipped = Vec::new();
        let mut visit = |summary: MessageSummary| {
            if wanted.contains(&summary.id) {
                skipped.push((summary.id, reason.clone()));
            }
            ControlFlow::Continue(())
        };
        let filter = Some("_AMQ_DUPL_ID IS NOT NULL");
        match self.node().scanner.summaries(&transfer.source.name, filter, &mut visit).await? {
            ScanEnd::Complete => Ok(skipped),
            // A message that the scan missed would be sent, and the other node could discard it.
            ScanEnd::Partial(why) => Err(BrokerError::transient(format!(
                "not every message could be checked for a duplicate id: {why}"
            ))
            .with_remedy("try again, or turn on the bridge's duplicate detection")),
        }
    }
}

async fn next_hop(node: &NodeClient, address: &str) -> Result<NextHop, BrokerError> {
    let settings = node.settings_of(address).await?;
    let creates = settings.auto_create_dead_letter_resources;
    let when_dead = disposal(node, address, settings.dead_letters_to(), creates).await?;
    // The broker expires nothing from the expiry address itself.
    let when_expired = match settings.imposed_expiry() {
        Some(time_to_live) if settings.expires_to() != Some(address) => {
            let creates = settings.auto_create_expiry_resources;
            Some((time_to_live, disposal(node, address, settings.expires_to(), creates).await?))
        }
        _ => None,
    };
    Ok(NextHop { when_dead, when_expired })
}

async fn disposal(
    node: &NodeClient,
    origin: &str,
    address: Option<&str>,
    creates_queue: Option<bool>,
) -> Result<Disposal, BrokerError> {
    let Some(address) = address else { return Ok(Disposal::NoAddress) };
    if creates_queue == Some(true)
        || node.recent_rows_on(address).await?.iter().any(|queue| takes(queue, origin))
    {
        return Ok(Disposal::Kept);
    }
    let control = node.connection.control()?;
    let bindings = control.operation("broker", "listBindingsForAddress", &[json!(address)]).await;
    let bindings: String = bindings.map_err(|error| node.error(&error, "list bindings"))?;
    let leads_elsewhere =
        bindings.contains("DivertBinding") || bindings.contains("RemoteQueueBinding");
    Ok(if leads_elsewhere { Disposal::Kept } else { Disposal::NoQueue(address.to_owned()) })
}
