//! Gathers changes into transactions, and announces them once they are committed.

use std::sync::Arc;
use std::time::Duration;

use ractor::{Actor, ActorRef};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::observation_sender::Ticket;
use super::{LiveFeed, Outcome, Sharing, WatchedBroker, off_thread};
use crate::config::Config;
use crate::export::metrics::Metrics;
use crate::export::pace::Pace;
use crate::export::spans::SpanEncoder;
use crate::model::bounds::Bound;
use crate::model::{Change, Flow, Micros, Name};
use crate::store::{self, BrokerNames, Database, Parcel, Reclaimed, Retention, SpanSink, Writer};
use crate::{clock, lock};

/// A commit is made after this long, or this many changes.
const COMMIT_DELAY: Duration = Duration::from_millis(100);
const COMMIT_SIZE: usize = 1_000;
/// While the database cannot be written, changes beyond this many are dropped, and counted.
const MAX_PENDING: usize = 200_000;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const TIDY_PERIOD: Duration = Duration::from_secs(1);
const MOST_WRITTEN_UNTIDIED: usize = 4_000;
/// An idle agent commits this often, so that after a crash the gap starts at about the right time.
const HEARTBEAT: Duration = Duration::from_secs(5);

pub enum Write {
    Changes { broker: usize, changes: Vec<Change>, ticket: Ticket },
    Restore(oneshot::Sender<store::Result<store::Resumption>>),
    Commit,
    Tidy,
}

#[derive(Clone)]
pub struct StoreWriter {
    pub config: Arc<Config>,
    pub brokers: Arc<[Arc<WatchedBroker>]>,
    pub database: Database,
    pub metrics: Arc<Metrics>,
    pub live: LiveFeed,
    pub spans_stored: Arc<Notify>,
    pub pace: Arc<Pace>,
}

/// The part of the state that goes to the blocking thread.
struct Books {
    writer: Writer,
    spans: Option<Spans>,
    pending: Vec<(usize, Change)>,
}

/// Gives spans a cluster's coverage, of which this database shows only a part.
struct Spans(SpanEncoder, Arc<[Arc<WatchedBroker>]>);

impl SpanSink for Spans {
    fn add(
        &mut self,
        broker: usize,
        flow: &Flow,
        is_amendment: bool,
        coverage: Option<f64>,
        now: Micros,
    ) -> bool {
        let of_whole = |sharing: &Arc<Sharing>| {
            lock(&sharing.coverage).get(flow.request_address.as_ref()?).copied()
        };
        let coverage = self.1[broker].sharing.as_ref().map_or(coverage, of_whole);
        self.0.add(broker, flow, is_amendment, coverage, now)
    }

    fn take(&mut self) -> Vec<Parcel> {
        self.0.take()
    }
}

pub struct State {
    books: Option<Books>,
    broker_names: Vec<Name>,
    tickets: Vec<Ticket>,
    is_commit_planned: bool,
    last_attempt: Instant,
    is_failing: bool,
    written_since_tidied: usize,
}

impl Actor for StoreWriter {
    type Msg = Write;
    type State = State;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Write>, (): ()) -> Outcome<State> {
        let Config { agent, otlp, brokers, .. } = &*self.config;
        let names = brokers.iter().map(|broker| BrokerNames {
            broker: broker.name.clone(),
            nodes: broker.nodes.iter().map(|node| node.endpoint.to_string()).collect(),
        });
        let retention = Retention { age: agent.retention, max_bytes: agent.max_database_size };
        let writer = Writer::open(&self.database, names.collect(), retention)?;
        let spans = otlp.as_ref().map(|otlp| {
            Spans(SpanEncoder::new(&self.config, otlp, self.pace.clone()), self.brokers.clone())
        });
        myself.send_after(TIDY_PERIOD, || Write::Tidy);
        Ok(State {
            books: Some(Books { writer, spans, pending: Vec::new() }),
            broker_names: brokers.iter().map(|broker| broker.name.clone()).collect(),
            tickets: Vec::new(),
            is_commit_planned: false,
            last_attempt: Instant::now(),
            is_failing: false,
            written_since_tidied: 0,
        })
    }

    async fn handle(&self, myself: ActorRef<Write>, message: Write, state: &mut State) -> Outcome {
        match message {
            Write::Changes { broker, changes, ticket } => {
                let pending = &mut state.books.as_mut().ok_or("the writer is gone")?.pending;
                if pending.len() >= MAX_PENDING {
                    // Dropping the ticket records the gap.
                    self.metrics.count_overflow(Bound::PendingChanges, changes.len() as u64);
                    return Ok(());
                }
                pending.extend(changes.into_iter().map(|change| (broker, change)));
                state.tickets.push(ticket);
                if pending.len() >= COMMIT_SIZE && !state.is_failing {
                    self.commit(state).await?;
                }
                // Deleting must keep up with a backlog of changes, behind which `Tidy` waits.
                if state.written_since_tidied >= MOST_WRITTEN_UNTIDIED {
                    self.tidy(state).await?;
                }
            }
            Write::Restore(reply) => {
                if !state.tickets.is_empty() {
                    self.commit(state).await?;
                }
                // With changes still unwritten, the answer would hand out their rows a second time.
                if state.tickets.is_empty() {
                    let _ = reply
                        .send(off_thread(&mut state.books, |books| books.writer.saved()).await?);
                }
            }
            Write::Commit => {
                state.is_commit_planned = false;
                if !state.tickets.is_empty() {
                    self.commit(state).await?;
                }
            }
            Write::Tidy => {
                if state.last_attempt.elapsed() >= HEARTBEAT {
                    self.commit(state).await?;
                }
                let has_more = self.tidy(state).await?;
                myself.send_after(if has_more { Duration::ZERO } else { TIDY_PERIOD }, || {
                    Write::Tidy
                });
            }
        }
        if !state.tickets.is_empty() && !std::mem::replace(&mut state.is_commit_planned, true) {
            myself.send_after(if state.is_failing { RETRY_PAUSE } else { COMMIT_DELAY }, || {
                Write::Commit
            });
        }
        Ok(())
    }

    async fn post_stop(&self, _: ActorRef<Write>, state: &mut State) -> Outcome {
        self.commit(state).await
    }
}

impl StoreWriter {
    /// A failure keeps the changes for the next try, and their tickets hold the sources back.
    async fn commit(&self, state: &mut State) -> Outcome {
        let committed = off_thread(&mut state.books, |Books { writer, spans, pending }| {
            if pending.iter().any(|(_, change)| matches!(change, Change::Route(_))) {
                spans.iter_mut().for_each(|spans| spans.0.forget_routes());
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
                state.written_since_tidied += written;
                if was_failing {
                    tracing::info!("the database can be written again");
                }
                state.tickets.drain(..).for_each(Ticket::settle);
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

    /// Returns whether there is more to do. A fault here also fails the next commit, which reports it.
    async fn tidy(&self, state: &mut State) -> Outcome<bool> {
        let written = std::mem::take(&mut state.written_since_tidied);
        let tidied =
            off_thread(&mut state.books, move |books| books.writer.tidy(clock::now(), written));
        let Reclaimed { has_more, successes, failures, spans, .. } =
            tidied.await?.unwrap_or_default();
        self.metrics.count_overflow(Bound::StoredSuccesses, successes);
        self.metrics.count_overflow(Bound::StoredFailures, failures);
        self.metrics.count_overflow(Bound::StoredSpans, spans);
        Ok(has_more)
    }
}
