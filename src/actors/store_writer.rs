//! Gathers changes into transactions, and announces them once they are committed.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{LiveFeed, Outcome, off_thread};
use crate::actors::batch::BatchGuard;
use crate::actors::messages::WriterMessage;
use crate::clock;
use crate::config::Config;
use crate::export::metrics::Metrics;
use crate::export::pace::Pace;
use crate::export::spans::SpanEncoder;
use crate::model::bounds::Bound;
use crate::model::{Change, Flow, Name, Timestamp};
use crate::store::{
    self, BrokerNames, Database, Reclaimed, Retention, SpanBatch, SpanSink, Writer,
};
use foldhash::HashMap;

/// A commit is made after this long, or this many changes.
const COMMIT_DELAY: Duration = Duration::from_millis(100);
const COMMIT_SIZE: usize = 1_000;
/// While the database cannot be written, changes beyond this many are dropped, and counted.
const MAX_PENDING: usize = 200_000;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(1);
const HOUSEKEEPING_AFTER_WRITES: usize = 4_000;
/// An idle agent commits this often, so that after a crash the gap starts at about the right time.
const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct StoreWriter {
    pub config: Arc<Config>,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub live: LiveFeed,
    pub spans_stored: Arc<Notify>,
    pub pace: Arc<Pace>,
}

/// The part of the state that goes to the blocking thread.
struct StoreState {
    writer: Writer,
    spans: Option<Spans>,
    pending: Vec<(usize, Change)>,
}

struct Spans {
    encoder: SpanEncoder,
    /// In a cluster, where this database shows only a part of each route: the coverage by broker.
    cluster_coverage: Option<Vec<HashMap<Name, f64>>>,
}

impl SpanSink for Spans {
    fn add(
        &mut self,
        broker: usize,
        flow: &Flow,
        is_amendment: bool,
        coverage: Option<f64>,
        now: Timestamp,
    ) -> bool {
        let coverage = match &self.cluster_coverage {
            Some(by_broker) => flow
                .request_address
                .as_ref()
                .and_then(|route| by_broker.get(broker)?.get(route).copied()),
            None => coverage,
        };
        self.encoder.add(broker, flow, is_amendment, coverage, now)
    }

    fn take(&mut self) -> Vec<SpanBatch> {
        self.encoder.take()
    }
}

pub struct State {
    store: Option<StoreState>,
    broker_names: Vec<Name>,
    guards: Vec<BatchGuard>,
    is_commit_planned: bool,
    last_attempt: Instant,
    is_failing: bool,
    written_since_housekeeping: usize,
}

impl Actor for StoreWriter {
    type Msg = WriterMessage;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<WriterMessage>, (): ()) -> Outcome<State> {
        let Config { agent, otlp, brokers, .. } = &*self.config;
        let names = brokers.iter().map(|broker| BrokerNames {
            broker: broker.name.clone(),
            nodes: broker.nodes.iter().map(|node| node.endpoint.to_string()).collect(),
        });
        let retention = Retention { age: agent.retention, max_bytes: agent.max_database_size };
        let writer = Writer::open(&self.database, names.collect(), retention)?;
        let spans = otlp.as_ref().map(|otlp| Spans {
            encoder: SpanEncoder::new(&self.config, otlp, self.pace.clone()),
            cluster_coverage: self.config.cluster.as_ref().map(|_| Vec::new()),
        });
        myself.send_after(HOUSEKEEPING_PERIOD, || WriterMessage::Housekeeping);
        Ok(State {
            store: Some(StoreState { writer, spans, pending: Vec::new() }),
            broker_names: brokers.iter().map(|broker| broker.name.clone()).collect(),
            guards: Vec::new(),
            is_commit_planned: false,
            last_attempt: Instant::now(),
            is_failing: false,
            written_since_housekeeping: 0,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<WriterMessage>,
        message: WriterMessage,
        state: &mut State,
    ) -> Outcome {
        match message {
            WriterMessage::Changes { broker, changes, guard } => {
                let pending = &mut state.store.as_mut().ok_or("the writer is gone")?.pending;
                if pending.len() >= MAX_PENDING {
                    // Dropping the guard records the gap.
                    self.metrics.count_overflow(Bound::PendingChanges, changes.len() as u64);
                    return Ok(());
                }
                pending.extend(changes.into_iter().map(|change| (broker, change)));
                state.guards.push(guard);
                if pending.len() >= COMMIT_SIZE && !state.is_failing {
                    self.commit(state).await?;
                }
                // `Housekeeping` waits behind a backlog of changes, and deleting must keep up with
                // that backlog.
                if state.written_since_housekeeping >= HOUSEKEEPING_AFTER_WRITES {
                    self.do_housekeeping(state).await?;
                }
            }
            WriterMessage::Restore(reply) => {
                if !state.guards.is_empty() {
                    self.commit(state).await?;
                }
                // With changes still unwritten, the restored correlator would reuse their row
                // numbers.
                if state.guards.is_empty() {
                    let _ = reply
                        .send(off_thread(&mut state.store, |store| store.writer.saved()).await?);
                }
            }
            WriterMessage::ClusterCoverage(coverage) => {
                if let Some(spans) = state.store.as_mut().and_then(|store| store.spans.as_mut()) {
                    spans.cluster_coverage = Some(coverage);
                }
            }
            WriterMessage::Commit => {
                state.is_commit_planned = false;
                if !state.guards.is_empty() {
                    self.commit(state).await?;
                }
            }
            WriterMessage::Housekeeping => {
                if state.last_attempt.elapsed() >= HEARTBEAT {
                    self.commit(state).await?;
                }
                let has_more = self.do_housekeeping(state).await?;
                myself.send_after(
                    if has_more { Duration::ZERO } else { HOUSEKEEPING_PERIOD },
                    || WriterMessage::Housekeeping,
                );
            }
        }
        if !state.guards.is_empty() && !std::mem::replace(&mut state.is_commit_planned, true) {
            myself.send_after(if state.is_failing { RETRY_PAUSE } else { COMMIT_DELAY }, || {
                WriterMessage::Commit
            });
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<WriterMessage>, state: &mut State) -> Outcome {
        self.commit(state).await
    }
}

impl StoreWriter {
    /// Commits the pending changes. After a failure they are kept for the next try, and their
    /// guards keep backpressure on the sources.
    async fn commit(&self, state: &mut State) -> Outcome {
        let committed = off_thread(&mut state.store, |StoreState { writer, spans, pending }| {
            if pending.iter().any(|(_, change)| matches!(change, Change::Route(_)))
                && let Some(spans) = spans.as_mut()
            {
                spans.encoder.forget_routes();
            }
            let spans = spans.as_mut().map(|spans| spans as &mut dyn SpanSink);
            let transitions = writer.commit(pending, clock::now(), spans)?;
            let written = pending.len();
            let forgotten = pending.drain(..).filter_map(|(broker, change)| match change {
                Change::RouteForgotten(route) => Some((broker, route)),
                _ => None,
            });
            store::Result::Ok((transitions, written, forgotten.collect::<Vec<_>>()))
        });
        let committed = committed.await?;

        state.last_attempt = Instant::now();
        let was_failing = std::mem::replace(&mut state.is_failing, committed.is_err());
        match committed {
            Ok((transitions, written, forgotten)) => {
                state.written_since_housekeeping += written;
                if was_failing {
                    tracing::info!("the database can be written again");
                }
                for guard in state.guards.drain(..) {
                    guard.settle();
                }
                if !transitions.is_empty() {
                    self.metrics.count_transitions(&transitions, &state.broker_names);
                    self.spans_stored.notify_one();
                    let _ = self.live.send(transitions.into());
                }
                for (broker, route) in forgotten {
                    self.metrics.forget_route(&state.broker_names[broker], &route);
                }
            }
            Err(_) if was_failing => {}
            Err(error) => tracing::error!(
                "cannot write to the database: {error}; check the disk's free space, and that no other \
                 program holds a write lock on it. Retrying"
            ),
        }
        Ok(())
    }

    /// Returns whether there is more to do. An error here also fails the next commit, which reports
    /// it.
    async fn do_housekeeping(&self, state: &mut State) -> Outcome<bool> {
        let written = std::mem::take(&mut state.written_since_housekeeping);
        let tidied = off_thread(&mut state.store, move |store| {
            store.writer.do_housekeeping(clock::now(), written)
        });
        let Reclaimed { has_more, successes, errors, failures, spans, .. } =
            tidied.await?.unwrap_or_default();
        self.metrics.count_overflow(Bound::StoredSuccesses, successes);
        self.metrics.count_overflow(Bound::StoredErrors, errors);
        self.metrics.count_overflow(Bound::StoredFailures, failures);
        self.metrics.count_overflow(Bound::StoredSpans, spans);
        Ok(has_more)
    }
}
