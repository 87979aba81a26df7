//! Reads one node's counters at every interval, and reports the times when that cannot be done.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::actors::polling::Poller;
use crate::actors::sources::source::Source;
use crate::actors::{NodeView, Outcome};
use crate::brokers::NodeStatus;
use crate::clock;
use crate::model::cluster::node_key;
use crate::model::stats::findings::Finding;
use crate::model::stats::trends::Trends;
use crate::model::{Gap, GapCause, Interval, Name, Observation, Timestamp};

#[derive(Clone)]
pub struct MetadataRefresher {
    pub source: Source,
    /// The `TapWatcher`'s findings, which are shown with the findings from the counters.
    pub tap_findings: watch::Receiver<Vec<Finding>>,
}

/// How the last round went.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeContact {
    Starting,
    Active { connection: u64 },
    Passive { since: Timestamp },
    Lost,
}

pub struct State {
    connection_changed: watch::Receiver<()>,
    trends: Trends,
    contact: NodeContact,
    /// When the node's condition was last known.
    known_at: Timestamp,
    unwatched_since: Option<Timestamp>,
}

impl Poller for MetadataRefresher {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        let connection_changed = self.source.node.connection_changed.clone();
        Ok(State {
            connection_changed,
            trends: Trends::default(),
            contact: NodeContact::Starting,
            known_at: clock::now(),
            unwatched_since: None,
        })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        let source = &self.source;
        let began = Instant::now();
        state.connection_changed.mark_unchanged();
        let node_status = source.node.stats.snapshot().await.ok();
        let (observations, mut view) = state.receive(node_status, source, clock::now());
        if let Some(view) = &mut view {
            view.assessment.findings.extend_from_slice(&self.tap_findings.borrow());
        }
        let pause =
            view.as_ref().map(|view| view.snapshot.period().as_duration()).unwrap_or_default();
        // The counters go first, so that a request is counted before it is seen.
        source.sender.send(observations).await;
        source.view().send_replace(view.map(Arc::new));
        let _ = tokio::time::timeout_at(
            began + pause.max(source.interval()),
            state.connection_changed.changed(),
        )
        .await;
        Ok(())
    }
}

impl State {
    fn receive(
        &mut self,
        node_status: Option<NodeStatus>,
        source: &Source,
        now: Timestamp,
    ) -> (Vec<Observation>, Option<NodeView>) {
        let node = source.node.index;
        let gap = |cause, from| {
            Observation::Gap(Gap {
                node: Some(node),
                ..Gap::everywhere(cause, Interval::new(from, now))
            })
        };
        let contact = match (&node_status, self.contact) {
            (Some(NodeStatus::Active { snapshot, .. }), _) => {
                NodeContact::Active { connection: snapshot.connection }
            }
            (Some(NodeStatus::Passive), passive @ NodeContact::Passive { .. }) => passive,
            (Some(NodeStatus::Passive), _) => NodeContact::Passive { since: now },
            (None, _) => NodeContact::Lost,
        };

        let mut observations = Vec::new();
        let previous = std::mem::replace(&mut self.contact, contact);
        if contact == NodeContact::Lost
            || (contact != previous && previous != NodeContact::Starting)
        {
            observations.push(gap(GapCause::BrokerUnreachable, self.known_at));
        }
        if contact != NodeContact::Lost {
            self.known_at = now;
        }
        if let NodeContact::Passive { since } = contact {
            observations.push(Observation::Passive { node, period: Interval::new(since, now) });
        }

        let Some(NodeStatus::Active { snapshot, consumers, unlisted_peers }) = node_status else {
            self.unwatched_since = None;
            return (observations, None);
        };

        let assignment =
            source.broker.cluster_state.as_ref().map(|cluster_state| cluster_state.assignment());
        let has_reader = |peer: &Name| {
            assignment.as_ref().is_some_and(|it| it.roles.readers.contains_key(&node_key(peer)))
        };
        let has_unwatched_peer = !unlisted_peers.iter().all(has_reader);
        // A peer may have joined at any time since the round before.
        let joined_after = snapshot.asked_at - source.broker.config.sample_interval;
        self.unwatched_since =
            has_unwatched_peer.then(|| self.unwatched_since.unwrap_or(joined_after));
        if let Some(since) = self.unwatched_since {
            observations.push(gap(GapCause::UnwatchedNode, since));
        }

        let assessment = self.trends.assess(&snapshot, &source.broker.config.routes.get());
        let snapshot = Arc::new(snapshot);
        observations.push(Observation::Counters(snapshot.clone()));
        (observations, Some(NodeView { snapshot, consumers, assessment }))
    }
}
