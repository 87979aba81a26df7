//! Prometheus metrics: the counters that build up, and the gauges that are read at each scrape.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use foldhash::{HashMap, HashSet};
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use super::labels::{Labels, LatencyFamily, labels, latency_family, registered};
use super::operation_metrics::OperationMetrics;
use crate::model::bounds::Bound;
use crate::model::{Name, State, TimeDelta, Timestamp};
use crate::store::Transition;
use crate::{clock, lock};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PREFIX: &str = "brokerscope";

/// Members beyond this many share one series, because pods may keep coming back under new names.
const MAX_PEERS: usize = 500;
/// A limit that is reached again after this long is logged again.
const OVERFLOW_EPISODE: TimeDelta = TimeDelta::minutes(24 * 60);

pub struct Metrics {
    registry: Registry,
    flows: Family<Labels, Counter>,
    amendments: Family<Labels, Counter>,
    latency: LatencyFamily,
    operations: OperationMetrics,
    dropped: Family<Labels, Counter>,
    /// When each limit was last reached.
    overflowed_at: Mutex<HashMap<Bound, Timestamp>>,
    restarts: Family<Labels, Counter>,
    pub spans_exported: Counter,
    /// The cluster's metrics, whose names have no prefix.
    cluster_registry: Registry,
    forwarded: Family<Labels, Counter>,
    member_events: Family<Labels, Counter>,
    peers: Mutex<HashSet<String>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix(PREFIX);
        let mut counters = |name, help| registered(&mut registry, name, help, Family::default());
        let flows = counters("flows", "Flows, by their first verdict");
        let amendments =
            counters("flow_amendments", "Verdicts that replaced an earlier one, by the new state");
        let dropped = counters("dropped", "Things that were shed or lost");
        let restarts = counters("actor_restarts", "Restarts of a crashed actor");
        let latency = registered(
            &mut registry,
            "flow_latency_seconds",
            "Latency of the answered flows that were seen",
            latency_family(),
        );
        let operations = OperationMetrics::new(&mut registry);
        let spans_exported = registered(
            &mut registry,
            "spans_exported",
            "Spans that the trace store accepted",
            Counter::default(),
        );

        let mut cluster_registry = Registry::default();
        let mut counters =
            |name, help| registered(&mut cluster_registry, name, help, Family::default());
        let forwarded = counters(
            "shard_forwarding",
            "Messages for another member's shards, by what became of them",
        );
        let member_events =
            counters("memberlist_events", "Members that joined, left, failed or were refused");

        let peers = Mutex::default();
        Self {
            registry,
            flows,
            amendments,
            latency,
            operations,
            dropped,
            overflowed_at: Mutex::default(),
            restarts,
            spans_exported,
            cluster_registry,
            forwarded,
            member_events,
            peers,
        }
    }
}

impl Metrics {
    pub fn count_transitions(&self, transitions: &[Transition], brokers: &[Name]) {
        self.operations.count(transitions, brokers);
        // Looking a series up costs far more than counting, so it is done once for each batch.
        let mut series = HashMap::<_, (Counter, Option<Histogram>)>::default();
        for Transition { broker, flow, is_amendment } in
            transitions.iter().filter(|it| it.flow.state != State::AwaitingReply)
        {
            let route = flow.request_address.as_deref().unwrap_or_default();
            let (counter, histogram) =
                series.entry((*broker, route, flow.state, *is_amendment)).or_insert_with(|| {
                    let all = [
                        ("broker", &*brokers[*broker]),
                        ("route", route),
                        ("state", flow.state.into()),
                    ];
                    let family = if *is_amendment { &self.amendments } else { &self.flows };
                    let histogram = flow
                        .state
                        .is_answered()
                        .then(|| self.latency.get_or_create_owned(&labels(&all[..2])));
                    (family.get_or_create_owned(&labels(&all)), histogram)
                });
            counter.inc();
            if let Some((histogram, latency)) = histogram.as_ref().zip(flow.latency) {
                histogram.observe(latency.value.as_seconds_f64());
            }
        }
    }

    /// Drops the series of a route that is no longer traced.
    pub fn forget_route(&self, broker: &str, route: &str) {
        self.operations.forget_route(broker, route);
        self.latency.remove(&labels(&[("broker", broker), ("route", route)]));
        for state in State::iter() {
            let labels = labels(&[("broker", broker), ("route", route), ("state", state.into())]);
            self.flows.remove(&labels);
            self.amendments.remove(&labels);
        }
    }

    /// Counts what was shed at a limit. Logs a warning the first time, and again if the limit has
    /// not been reached for `OVERFLOW_EPISODE`.
    pub fn count_overflow(&self, bound: Bound, count: u64) {
        if count == 0 {
            return;
        }
        if let Some((stage, reason)) = bound.labels() {
            self.count_dropped(stage, reason, count);
        }
        let now = clock::now();
        if lock(&self.overflowed_at)
            .insert(bound, now)
            .is_none_or(|last| now - last > OVERFLOW_EPISODE)
        {
            tracing::warn!("{}", bound.explain());
        }
    }

    /// Counts a loss. For a loss at one of the agent's own limits, use [`Self::count_overflow`].
    pub fn count_dropped(&self, stage: &str, reason: &str, count: u64) {
        if count > 0 {
            self.dropped
                .get_or_create(&labels(&[("stage", stage), ("reason", reason)]))
                .inc_by(count);
        }
    }

    pub fn count_forwarded(&self, from: &str, to: &str, result: &str, count: u64) {
        if count == 0 {
            return;
        }
        let mut peers = lock(&self.peers);
        let has_room =
            peers.contains(to) || (peers.len() < MAX_PEERS && peers.insert(to.to_owned()));
        let labels = labels(&[
            ("from_node", from),
            ("to_node", if has_room { to } else { "" }),
            ("result", result),
        ]);
        self.forwarded.get_or_create(&labels).inc_by(count);
    }

    pub fn count_member_event(&self, event: &str) {
        self.member_events.get_or_create(&labels(&[("event", event)])).inc();
    }

    pub fn count_restart(&self, actor: &str) {
        self.restarts.get_or_create(&labels(&[("actor", actor)])).inc();
    }

    pub fn render(&self, gauges: &Gauges) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &self.cluster_registry)?;
        encode_registry(&mut text, &gauges.0)?;
        encode_eof(&mut text)?;
        Ok(text)
    }
}

/// The gauges of one scrape. They are rebuilt each time, so a deleted queue leaves no series
/// behind.
#[derive(Default)]
pub struct Gauges(Registry);

pub struct GaugeFamily(Family<Labels, Gauge<f64, AtomicU64>>);

impl Gauges {
    pub fn family(&mut self, name: &str, help: &str) -> GaugeFamily {
        self.unprefixed(&format!("{PREFIX}_{name}"), help)
    }

    pub fn unprefixed(&mut self, name: &str, help: &str) -> GaugeFamily {
        GaugeFamily(registered(&mut self.0, name, help, Family::default()))
    }
}

impl GaugeFamily {
    pub fn add(&self, pairs: &[(&'static str, &str)], value: f64) {
        self.0.get_or_create(&labels(pairs)).inc_by(value);
    }
}
