//! The API's JSON. Fields may be added, but none is renamed or removed. Times are RFC 3339, in UTC.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::brokers::BrokerError;
use crate::brokers::health::Status;
use crate::model::explain::diagnostics::Note;
use crate::model::flow::{
    Capture, DeadlineSource, DlqLocation, EventKind, LatencySource, MatchedBy, ReplyKind,
};
use crate::model::repair::Action;
use crate::model::stats::findings::{FindingKind, Severity};
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::topology::{LayoutKind, LayoutSource, Role};
use crate::model::{self, Reason, State, Timestamp};
pub use crate::query::PartialResult;
use crate::store;

/// Gives each struct the same derives, in camel case.
macro_rules! json {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

pub(super) use json;

json! {
    pub struct Cluster {
        pub members: Vec<Member>,
        pub notes: Vec<Note>,
    }

    pub struct Member {
        pub name: String,
        /// Null for an agent that is in no cluster.
        pub address: Option<String>,
        /// How many shards the member owns. If that differs between brokers, the highest number.
        pub shards: usize,
        /// Whether this member answered the request.
        pub is_self: bool,
        pub is_linked: bool,
        pub forwarding: bool,
        pub reads: Vec<Reading>,
    }

    pub struct Reading {
        pub broker: String,
        pub node: String,
    }

    pub struct Brokers {
        pub brokers: Vec<Broker>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct Broker {
        pub name: String,
        pub kind: String,
        pub status: Status,
        pub capture: Capture,
        /// What a tap would cost the broker. Null where every request is seen without one.
        pub tap_cost: Option<String>,
        /// The side effect of browsing a queue, other than a stream, on its messages.
        pub read_cost: Option<String>,
        /// A message stays after it has been consumed or replayed, as in a log.
        pub retains_consumed: bool,
        /// A message can have a key.
        pub has_keys: bool,
        /// The actions that a job can have.
        #[serde(default)]
        pub actions: Vec<Action>,
        /// How many servers the broker is known to have. A RabbitMQ or Kafka cluster is one of `nodes`.
        #[serde(default)]
        pub servers: usize,
        /// Each part of the adapter, over all nodes.
        pub parts: BTreeMap<String, Part>,
        pub nodes: Vec<Node>,
    }

    pub struct Node {
        pub name: String,
        pub status: Status,
        pub version: Option<String>,
        /// In a cluster, the member that reads it.
        pub reader: Option<String>,
        pub parts: BTreeMap<String, Part>,
    }

    pub struct Part {
        pub status: Status,
        pub detail: Option<String>,
        /// The error that `detail` describes. Not part of the JSON.
        #[serde(skip)]
        pub problem: Option<BrokerError>,
    }

    pub struct Queues {
        pub queues: Vec<Queue>,
        /// False if a node could not be read, or has more queues than are listed.
        pub exact: bool,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct Queue {
        pub name: String,
        pub address: String,
        pub broker: String,
        pub node: String,
        pub kind: QueueKind,
        #[serde(flatten)]
        pub load: Load,
        pub scheduled: u64,
        /// This and the next three count from the broker's start.
        pub added: u64,
        pub acknowledged: u64,
        /// This and `deadLettered` are null where the broker does not count them.
        pub expired: Option<u64>,
        pub dead_lettered: Option<u64>,
        pub consumed_by: Vec<Consumer>,
        pub read_at: String,
    }

    /// A queue's state now. Rates are over the last 10 to 20 seconds, and unknown until it has been read twice.
    #[derive(Default)]
    pub struct Load {
        pub in_per_second: Option<f64>,
        pub out_per_second: Option<f64>,
        pub depth: u64,
        pub in_delivery: u64,
        pub consumers: u64,
    }

    pub struct Consumer {
        pub user: Option<String>,
        pub remote_address: String,
        pub protocol: String,
        pub client_id: Option<String>,
    }

    pub struct Findings {
        pub findings: Vec<Finding>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct Finding {
        pub kind: FindingKind,
        pub severity: Severity,
        pub broker: String,
        pub node: String,
        /// The name of a queue or a stream, or for `LEADER_SKEW` of a node.
        pub subject: String,
        /// The connection that the finding is about, if any.
        pub client: Option<String>,
        pub since: String,
        pub message: String,
        pub remedy: String,
    }

    #[derive(Default)]
    pub struct Topology {
        pub nodes: Vec<StreamNode>,
        /// On Kafka, partitions: `orders-0`.
        pub streams: Vec<Stream>,
        pub groups: Vec<ConsumerGroup>,
        /// Null until the topology has been read, and while it cannot be read.
        pub source: Option<LayoutSource>,
        /// What `streams` lists. Null when `source` is.
        pub kind: Option<LayoutKind>,
        pub read_at: Option<String>,
        /// Newest first.
        pub changes: Vec<StreamChange>,
        /// Why there is less to show than there should be.
        pub notes: Vec<Note>,
    }

    pub struct StreamNode {
        pub name: String,
        /// The host and port that it tells stream clients to use.
        pub address: Option<String>,
        /// How many streams it leads.
        pub leaders: usize,
        pub replicas: usize,
    }

    pub struct Stream {
        pub name: String,
        /// Null during an election.
        pub leader: Option<String>,
        /// The replicas that are running and in sync, without the leader.
        pub replicas: Vec<String>,
        pub offline: Vec<String>,
        pub clients: Vec<StreamClient>,
    }

    /// The producers or the consumers of one connection.
    pub struct StreamClient {
        pub name: String,
        pub role: Role,
        pub node: String,
        pub count: u64,
    }

    /// One Kafka consumer group on one topic.
    pub struct ConsumerGroup {
        pub name: String,
        pub topic: String,
        /// How many members have a partition of the topic.
        pub members: usize,
        /// An upper bound, over the partitions with a committed offset. Null if there are none.
        pub lag: Option<u64>,
        pub read_at: String,
    }

    pub struct StreamChange {
        pub at: String,
        pub stream: String,
        pub change: String,
    }

    pub struct Stats {
        pub from: String,
        pub to: String,
        pub routes: Vec<RouteStats>,
        /// The busiest addresses that are not routes, because no request has been seen on them.
        pub untraced: Vec<Untraced>,
        /// About the agent and its brokers as a whole.
        pub notes: Vec<Note>,
        /// The counts above come from totals, which go further back than this.
        #[serde(default)]
        pub history: History,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    /// How far back single flows can be looked up.
    #[derive(Default)]
    pub struct History {
        /// Also for `UNKNOWN` flows. Null while no flow has been stored.
        pub successes_since: Option<String>,
        pub failures_since: Option<String>,
        /// For `ERROR_REPLY` flows, which are deleted before other failures.
        pub errors_since: Option<String>,
        /// `max_database_size` has had flows deleted that `retention` would have kept.
        pub limited_by_size: bool,
    }

    pub struct RouteStats {
        pub broker: String,
        /// Null for orphan replies that fit several routes.
        pub request_address: Option<String>,
        /// Flows first seen in the window, by their present state.
        pub counts: BTreeMap<State, u64>,
        /// Of the answered flows in `counts`, so only as representative as the coverage.
        pub latency: Latency,
        pub coverage: Coverage,
        /// Null while no node with this address is being read.
        pub queue: Option<Load>,
        pub notes: Vec<Note>,
        /// Busiest first. Past the first 100, one entry named `(other)` sums the rest.
        #[serde(default)]
        pub operations: Vec<OperationStats>,
    }

    pub struct OperationStats {
        pub operation: String,
        pub counts: BTreeMap<State, u64>,
        pub latency: Latency,
    }

    pub struct Latency {
        pub p50_ms: Option<f64>,
        pub p95_ms: Option<f64>,
        pub p99_ms: Option<f64>,
        pub samples: u64,
    }

    pub struct Coverage {
        /// Null when the broker counted nothing, or a member of the cluster is missing.
        pub ratio: Option<f64>,
        pub seen: u64,
        pub total: u64,
        /// False if the broker's counter could not be read for part of the window.
        pub exact: bool,
    }

    pub struct Untraced {
        pub broker: String,
        pub address: String,
        pub queue: Load,
    }

    pub struct Series {
        pub from: String,
        pub to: String,
        pub step_seconds: u64,
        pub routes: Vec<RouteSeries>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct RouteSeries {
        pub broker: String,
        pub request_address: String,
        /// Nothing was observed of the route before this.
        pub traced_since: String,
        /// One for each step, oldest first. The first and the last hold only what lies in the window.
        pub points: Vec<Point>,
        /// The latencies of the whole window.
        pub histogram: Vec<Band>,
        /// Gaps may overlap.
        pub gaps: Vec<Gap>,
    }

    pub struct Point {
        /// When its step starts.
        pub at: String,
        pub counts: BTreeMap<State, u64>,
        pub latency: Latency,
        /// The requests that were seen, of the `total` that the broker counted.
        pub seen: u64,
        pub total: u64,
    }

    pub struct Band {
        pub from_ms: f64,
        pub to_ms: f64,
        pub count: u64,
    }

    pub struct Gap {
        pub from: String,
        pub to: String,
        pub reason: Reason,
    }

    pub struct Diagnostics {
        pub routes: Vec<RouteDiagnostics>,
        pub notes: Vec<Note>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct RouteDiagnostics {
        pub broker: String,
        pub request_address: Option<String>,
        pub coverage: Coverage,
        pub findings: Vec<Finding>,
        pub notes: Vec<Note>,
    }

    pub struct Flows {
        /// Newest first.
        pub flows: Vec<Flow>,
        /// Pass it as `cursor` for the next page. Null on the last.
        pub next_cursor: Option<String>,
        #[serde(default)]
        pub history: History,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct Flow {
        pub id: String,
        pub broker: String,
        pub request_address: Option<String>,
        pub reply_address: String,
        pub reply_kind: ReplyKind,
        pub state: State,
        pub reason: Option<Reason>,
        pub correlation_id: Option<String>,
        pub request_message_id: Option<String>,
        pub requested_at: Option<String>,
        pub replied_at: Option<String>,
        pub deadline_at: Option<String>,
        pub deadline_source: Option<DeadlineSource>,
        pub latency_ms: Option<f64>,
        /// The true latency is within this much of `latencyMs`.
        pub latency_error_ms: Option<f64>,
        pub latency_source: Option<LatencySource>,
        pub matched_by: Option<MatchedBy>,
        pub reply_count: u32,
        pub capture: Capture,
        /// The trace that holds its spans.
        pub trace_id: String,
        /// The caller's trace, when that was not sampled and is only linked to.
        pub linked_trace_id: Option<String>,
        /// The framework that was recognised.
        pub convention: Option<String>,
        /// The method, task or pattern, where the convention has one.
        pub operation: Option<String>,
        /// The exception's class or the error's code, if the reply names one.
        pub error_type: Option<String>,
        /// The service on each side, as far as it is known.
        pub requester: Option<String>,
        pub responder: Option<String>,
        /// The client that sent the request: its user, address and connection name.
        pub producer: Option<String>,
        /// The client that the request was first delivered to.
        pub consumer: Option<String>,
        /// How many times the request was seen to be delivered again.
        pub redeliveries: u32,
    }

    pub struct FlowDetail {
        #[serde(flatten)]
        pub flow: Flow,
        /// The reason, as a sentence.
        pub explanation: Option<String>,
        /// From the request to its delivery, where both were seen.
        pub queued_ms: Option<f64>,
        /// From that delivery to the reply.
        pub responder_ms: Option<f64>,
        pub timeline: Vec<Event>,
        /// Where the request was found as a dead letter. It may have been moved since.
        pub dead_letter: Option<DlqLocation>,
    }

    pub struct Event {
        pub at: String,
        pub kind: EventKind,
        pub detail: Option<String>,
    }

    pub struct Why {
        pub routes: Vec<RouteExplanation>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct RouteExplanation {
        pub broker: String,
        pub request_address: String,
        /// For people: the wording may change.
        pub sentences: Vec<String>,
        /// The remedy for the commonest failure.
        pub remedy: Option<String>,
        /// The traces of the latest failures.
        pub trace_ids: Vec<String>,
        /// What could not be seen.
        pub notes: Vec<Note>,
    }

    #[serde(deny_unknown_fields)]
    pub struct TapRequest {
        /// A request address, a pattern, or `*` for every route.
        pub route: String,
        /// How long, such as `10m`.
        pub r#for: String,
        /// Needed only if the route could be on several brokers.
        pub broker: Option<String>,
    }

    #[derive(Default)]
    pub struct Taps {
        pub taps: Vec<Tap>,
        pub notes: Vec<Note>,
    }

    pub struct Tap {
        pub broker: String,
        pub route: String,
        pub since: String,
        /// Null for a configured tap with no end.
        pub until: Option<String>,
        /// Whether every serving node is copying.
        pub in_place: bool,
    }

    pub struct Audit {
        /// Newest first.
        pub entries: Vec<AuditEntry>,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    pub struct AuditEntry {
        pub at: String,
        /// The credential that was used, and the address that the call came from.
        pub actor: String,
        pub action: String,
        pub broker: String,
        pub subject: String,
        pub detail: Option<String>,
        /// The id of the job that the entry is about.
        pub job: Option<String>,
    }

    /// One message of the live feed.
    #[serde(tag = "type")]
    pub enum LiveEvent {
        /// A flow is new, or in a new state.
        Flow { flow: Box<Flow> },
        /// The client read too slowly, and missed the flows of this many commits.
        Lagged { commits: u64 },
    }
}

impl History {
    pub fn new(stored: &store::History, retained_since: Timestamp) -> Self {
        let cut_at = stored.successes_cut_at.max(stored.errors_cut_at).max(stored.failures_cut_at);
        Self {
            successes_since: stored.successes_since().map(Timestamp::to_iso),
            failures_since: stored.failures_since().map(Timestamp::to_iso),
            errors_since: stored.errors_since().map(Timestamp::to_iso),
            limited_by_size: cut_at > Some(retained_since),
        }
    }
}

impl Finding {
    /// Whether the finding is about a queue, not the placement of streams, partitions or clients.
    pub fn is_of_queue(&self) -> bool {
        use FindingKind::{BacklogGrowing, NoConsumer, RedeliveryLoop, Stalled};
        matches!(self.kind, NoConsumer | Stalled | BacklogGrowing | RedeliveryLoop)
            && self.client.is_none()
    }

    pub fn is_of_topology(&self) -> bool {
        !self.is_of_queue() && self.kind != FindingKind::AbandonedTap
    }
}

impl Flow {
    pub fn new(broker: &str, flow: &model::Flow) -> Self {
        let text = |name: &Option<model::Name>| name.as_deref().map(str::to_owned);
        Self {
            id: flow.id.to_string(),
            broker: broker.to_owned(),
            request_address: text(&flow.request_address),
            reply_address: flow.reply_to.address.to_string(),
            reply_kind: flow.reply_to.kind,
            state: flow.state,
            reason: flow.reason,
            correlation_id: text(&flow.correlation_id),
            request_message_id: text(&flow.request_message_id),
            requested_at: flow.deadline.map(|_| flow.started_at.to_iso()),
            replied_at: flow.replied_at.map(Timestamp::to_iso),
            deadline_at: flow.deadline.map(|deadline| deadline.at.to_iso()),
            deadline_source: flow.deadline.map(|deadline| deadline.source),
            latency_ms: flow.latency.map(|latency| latency.value.as_millis_f64()),
            latency_error_ms: flow.latency.map(|latency| latency.error.as_millis_f64()),
            latency_source: flow.latency.map(|latency| latency.source),
            matched_by: flow.matched_by,
            reply_count: flow.reply_count,
            capture: flow.capture,
            trace_id: const_hex::encode(flow.trace_id()),
            linked_trace_id: flow
                .trace
                .as_ref()
                .filter(|caller| !caller.sampled)
                .map(|caller| const_hex::encode(caller.trace_id)),
            convention: text(&flow.labels.convention),
            operation: text(&flow.labels.operation),
            error_type: text(&flow.labels.error_type),
            requester: text(&flow.labels.requester),
            responder: text(&flow.labels.responder),
            producer: text(&flow.producer),
            consumer: flow.consumer().map(ToString::to_string),
            redeliveries: flow.redeliveries,
        }
    }
}

impl History {
    /// Says how far back the stored flows go, or returns `None` if no flow has been stored. `time`
    /// formats an ISO time.
    pub fn describe(&self, time: impl Fn(&str) -> String) -> Option<String> {
        let successes = time(self.successes_since.as_ref()?);
        let reach = match self.failures_since.as_deref().map(&time).filter(|it| *it != successes) {
            Some(failures) => {
                format!("Stored successes go back to {successes}, and failures to {failures}.")
            }
            None => format!("Stored flows go back to {successes}."),
        };
        let errors =
            self.errors_since.as_ref().filter(|it| self.failures_since.as_ref() != Some(it));
        let errors = errors.map(|since| format!(" Error replies go back to {}.", time(since)));
        let reach = reach + &errors.unwrap_or_default();
        let cause =
            " Older ones were deleted to keep within max_database_size; raise that to keep more.";
        Some(reach + if self.limited_by_size { cause } else { "" })
    }
}
