//! The tap: reads the firehose, which records every publish and every delivery of a virtual host.
//!
//! Tracing is costly for the broker, so the tap keeps these rules:
//!
//! - The feed's queue is bound before tracing is turned on.
//! - A round has caught up only when the pipeline has reached that round's marker.
//! - `unbroken_since` moves forward whenever records may have been lost: tracing was off, the set
//!   of nodes changed, the feed shed messages, or records were skipped as the agent's own reads.
//! - At a resource alarm, or after `MAX_LATE_ROUNDS` late rounds in a row, the tap turns tracing
//!   off and does not start again until it has been removed.

mod balancer;
mod copies;
mod dead_letter_bindings;
mod own_reads;
mod records;
mod switch;
#[cfg(test)]
mod tests;
mod unread;
mod vhost;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use lapin::message::Delivery;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use self::copies::{Adapter, Records};
use self::dead_letter_bindings::{BoundExchanges, DeadLetterBindings};
pub use self::own_reads::{OwnRead, OwnReads};
use self::records::{RECORDING_TIME, RecordReader};
pub use self::switch::Switch;
use super::feed::{Entry, Feed, Source};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::rabbitmq::connection::Connection;
use crate::brokers::rabbitmq::session::TAP;
use crate::brokers::rabbitmq::stats::StatsReader;
use crate::brokers::rabbitmq::view::FIREHOSE;
use crate::brokers::{BrokerError, CaptureSource, Copies, StatsSource, TapControl};
use crate::config::BrokerConfig;
use crate::model::capture::profile::SourceProfile;
use crate::model::capture::tap::{InstalledTap, TapPlan, UnreadTap};
use crate::model::conventions::Interpreter;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::flow::Capture;
use crate::model::{Name, Observation, TimeDelta, Timestamp};
use crate::{clock, lock};

const TRACE: Source = Source { purpose: TAP, exchange: "amq.rabbitmq.trace", keys: &["#"] };
/// Firehose records carry no time, so markers at this interval bound the time of each record.
const MARKER_PERIOD: Duration = Duration::from_millis(100);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// The broker sends records to our queue with no flow control, so markers that stay late can mean
/// that its memory is filling. One or two late rounds are a busy machine, or an agent that paused.
const MAX_LATE_ROUNDS: u32 = 3;

fn alarm() -> BrokerError {
    BrokerError::config("the broker has a memory or disk alarm, and tracing adds to its load")
        .with_remedy("see the nodes in the management UI, or `rabbitmq-diagnostics alarms`, and tap again when the alarm has cleared")
}

fn fell_behind() -> BrokerError {
    BrokerError::config("the tap's queue stayed more than 10 s behind the firehose, which can fill the broker's memory").with_remedy("tap again when there is less traffic, or give the broker and the agent more CPU")
}

/// Turning tracing off takes a login, so that is done at least this long before the last token
/// expires.
const TOKEN_MARGIN: TimeDelta = TimeDelta::seconds(30);

fn token_runs_out() -> BrokerError {
    BrokerError::config("the tap is paused, as the token has not been renewed, and tracing could not be turned off once it has expired").with_remedy("check the token's issuer or file; the tap goes on when there is a new token")
}

/// How many dead-letter exchanges are read before a tap starts.
const FIRST_EXCHANGES: usize = 4;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often to try again to turn tracing off while it is left on for another agent, which may be
/// dead.
const SWEEP_PERIOD: Duration = Duration::from_secs(15);

struct Open {
    feed: Arc<Feed>,
    dead_letter_bindings: DeadLetterBindings,
    /// The time of the last marker that the pipeline has reached.
    read_through: watch::Receiver<Timestamp>,
}

#[derive(Default)]
struct State {
    open: Option<Open>,
    /// The nodes that were tracing in the last round, unless anything has failed since.
    tracing: Option<Vec<Name>>,
    unbroken_since: Timestamp,
    /// When to next try to turn tracing off. `None` once nothing of ours is left on the broker.
    next_sweep: Option<Instant>,
    /// Our last queue, which the broker may still list after we have closed it.
    own_queue: Option<String>,
    /// How many rounds in a row have timed out waiting for their marker.
    late_rounds: u32,
    /// Tracing is to be turned off even if another agent reads it.
    is_emergency: bool,
}

impl State {
    async fn close(&mut self, open: Open) {
        self.own_queue = Some(open.feed.name.to_string());
        self.late_rounds = 0;
        open.feed.close().await;
    }
}

pub struct Firehose {
    pub switch: Switch,
    pub own_reads: Arc<OwnReads>,
    connection: Arc<Connection>,
    stats: Arc<StatsReader>,
    interpreter: Interpreter,
    health: HealthSlot,
    round_period: TimeDelta,
    state: tokio::sync::Mutex<State>,
    end_reason: Mutex<Option<BrokerError>>,
    /// The records of a newly opened feed until `copies` takes them, and the signal that wakes
    /// `copies`.
    unread: (Mutex<Option<Records>>, tokio::sync::Notify),
}

const IDLE: PartHealth = PartHealth::Standby(String::new());

impl Firehose {
    pub fn new(
        connection: Arc<Connection>,
        stats: Arc<StatsReader>,
        config: &BrokerConfig,
        health: HealthSlot,
    ) -> Self {
        if config.capture != Capture::Tap {
            health.set(IDLE);
        }
        let state = State { next_sweep: Some(Instant::now()), ..State::default() }.into();
        let switch = Switch::new(stats.management.clone());
        let interpreter = config.interpreter.clone();
        Self {
            switch,
            own_reads: Arc::default(),
            connection,
            stats,
            interpreter,
            health,
            round_period: config.sample_interval,
            state,
            end_reason: Mutex::default(),
            unread: Default::default(),
        }
    }

    /// Returns `None` while no tap is wanted.
    pub fn health(&self) -> Option<PartHealth> {
        Some(self.health.get()).filter(|health| *health != IDLE)
    }

    /// Reads the firehose, whether or not anything is traced into it.
    pub async fn open_feed(
        &self,
    ) -> Result<(Feed, mpsc::Receiver<Entry<Observation>>), BrokerError> {
        self.open_feed_for(Arc::default()).await
    }

    async fn open_feed_for(
        &self,
        bound: Arc<BoundExchanges>,
    ) -> Result<(Feed, mpsc::Receiver<Entry<Observation>>), BrokerError> {
        let traces_direct_replies = self.stats.management.facts().await?.is_at_least([4, 2]);
        let session = self.connection.open(TRACE.purpose, &self.connection.cluster.vhost).await?;
        let stats = self.stats.clone();
        let own_reads = self.own_reads.clone();
        let mut decoder = RecordReader::new(
            self.interpreter.clone(),
            traces_direct_replies,
            uuid::Uuid::new_v4().as_u64_pair().0,
        );
        let mut context = Adapter { stats, own_reads, bound };
        let decode = move |record: &Delivery, arrival, found: &mut Vec<_>| {
            if record.exchange.as_str() != TRACE.exchange {
                found.extend(decoder.read_dead_letter(record, arrival, &context));
            } else if let Some(headers) = record.properties.headers() {
                decoder.read(
                    record.routing_key.as_str(),
                    headers,
                    &record.data,
                    arrival,
                    &mut context,
                    found,
                );
            }
        };
        Feed::open(session.clone(), &TRACE, decode)
            .await
            .map_err(|failure| session.error(failure, "read the firehose"))
    }

    async fn start(&self, state: &mut State) -> Result<(), BrokerError> {
        if let Some(reason) = self.end_reason() {
            return Err(reason);
        }
        if state.open.as_ref().is_some_and(|open| open.feed.is_blocked()) {
            return Err(self.end(state, alarm()).await);
        }

        if self.stats.management.login_may_end_within(TOKEN_MARGIN + self.round_period) {
            return Err(token_runs_out());
        }

        // Check the nodes first, so that a tap that cannot work leaves nothing on the broker.
        let nodes = self.switch.look().await?;
        if state.open.as_ref().is_none_or(|open| !open.feed.is_alive()) {
            if self.stats.management.has_alarm().await? {
                let has_begun = state.open.is_some() || self.switch.may_be_on();
                return Err(if has_begun { self.end(state, alarm()).await } else { alarm() });
            }
            state.open = None;
            state.tracing = None;
            // A tap that starts with the agent would otherwise know no dead-letter queue yet.
            if self.stats.snapshot().await.is_ok() {
                let _ = self.stats.discovery.learn(FIRST_EXCHANGES).await;
            }
            let bound = Arc::<BoundExchanges>::default();
            let (feed, entries) = self.open_feed_for(bound.clone()).await?;
            let feed = Arc::new(feed);
            let (read, read_through) = watch::channel(Timestamp::MIN);
            tokio::spawn(keep_marking(Arc::downgrade(&feed)));
            let dead_letter_bindings = DeadLetterBindings::new(bound);
            state.open = Some(Open { feed, dead_letter_bindings, read_through });
            *lock(&self.unread.0) = Some(Records::new(entries, read));
            self.unread.1.notify_one();
        }

        if let Some(open) = &mut state.open
            && let Err(error) = open.dead_letter_bindings.update(&open.feed, &self.stats).await
            && let Some(open) = state.open.take()
        {
            // Bindings that may be out of date must not stay, and they go with the queue.
            state.close(open).await;
            return Err(error);
        }
        // Flows do without the names of their services.
        let _ = self.stats.services.refresh(&self.stats.management).await;

        state.next_sweep = Some(Instant::now());
        state.is_emergency = false;
        let was_on = self.switch.turn_on(&nodes).await?;
        let names: Vec<Name> = nodes.into_iter().map(|node| node.name).collect();
        // A node that stops may take records with it.
        if !was_on || state.tracing.as_ref() != Some(&names) {
            state.unbroken_since = clock::now();
            // Wait, so that a request sent after the tap is reported as in place is known to be
            // later than `unbroken_since`.
            tokio::time::sleep(RECORDING_TIME.as_duration()).await;
        }
        state.tracing = Some(names);
        Ok(())
    }

    async fn read_to_now(&self, state: &mut State) -> Result<(), BrokerError> {
        let open = state.open.as_mut().ok_or_else(not_in_place)?;
        let marked_at = open.feed.mark().await?;
        match tokio::time::timeout(
            CATCH_UP_TIMEOUT,
            open.read_through.wait_for(|through| *through >= marked_at),
        )
        .await
        .map(|read| read.is_ok())
        {
            Ok(true) => {}
            Ok(false) => {
                return Err(BrokerError::transient("the firehose was cut off, as it is by a node that stops, or by a name that is over 247 bytes").with_remedy("opening it again"));
            }
            Err(_) => {
                return Err(BrokerError::transient("the tap has fallen behind the firehose")
                    .with_remedy("give the agent more CPU, or stop the tap"));
            }
        }
        if open.feed.has_shed().await? || self.own_reads.take_skipped_records() {
            state.unbroken_since = clock::now();
        }
        Ok(())
    }

    /// Reads up to now, and ends the tap if that shows it to be a danger to the broker.
    async fn read_or_end(&self, state: &mut State) -> Result<(), BrokerError> {
        let feed = state.open.as_ref().ok_or_else(not_in_place)?.feed.clone();
        let outcome = tokio::select! {
            biased;
            () = until_blocked(&feed) => None,
            outcome = self.read_to_now(state) => Some(outcome),
        };
        let Some(outcome) = outcome else { return Err(self.end(state, alarm()).await) };
        if outcome.is_ok() {
            state.late_rounds = 0;
        } else if feed.is_alive() && feed.session.is_alive() {
            state.late_rounds += 1;
        }
        if state.late_rounds >= MAX_LATE_ROUNDS {
            return Err(self.end(state, fell_behind()).await);
        }
        outcome
    }

    /// Turns tracing off at once. If that fails, each later `stop` tries again.
    async fn end(&self, state: &mut State, reason: BrokerError) -> BrokerError {
        *lock(&self.end_reason) = Some(reason.clone());
        state.is_emergency = self.switch.force_off().await.is_err();
        if let Some(open) = state.open.take() {
            state.close(open).await;
        }
        reason
    }

    async fn stop(&self, state: &mut State) -> Result<(), BrokerError> {
        if state.is_emergency {
            self.switch.force_off().await?;
            state.is_emergency = false;
        }
        if state.open.is_some() {
            // Read the records that have been traced so far before closing the feed.
            let _ = tokio::time::timeout(Duration::from_secs(1), self.read_to_now(state)).await;
        }
        if let Some(open) = state.open.take() {
            state.close(open).await;
        }
        state.tracing = None;
        if state.next_sweep.is_some_and(|due| due <= Instant::now()) {
            let is_clean = self.switch.restore(state.own_queue.as_deref()).await?;
            state.next_sweep = (!is_clean).then(|| Instant::now() + SWEEP_PERIOD);
        }
        Ok(())
    }

    pub async fn close(&self) {
        // With tracing off there is nothing to undo: our queues are deleted with their connection.
        if !self.switch.may_be_on() {
            return;
        }
        let removed = tokio::time::timeout(CLOSE_TIMEOUT, self.remove()).await;
        if !matches!(removed, Ok(Ok(()))) && self.switch.may_be_on() {
            tracing::warn!(
                "tracing may still be on; run `brokerscope cleanup`, or `rabbitmqctl trace_off` on each node"
            );
        }
    }
}

fn not_in_place() -> BrokerError {
    BrokerError::transient("the tap is not in place")
}

async fn until_blocked(feed: &Feed) {
    while !feed.is_blocked() {
        tokio::time::sleep(MARKER_PERIOD).await;
    }
}

async fn keep_marking(feed: std::sync::Weak<Feed>) {
    while let Some(feed) = feed.upgrade().filter(|feed| feed.is_alive()) {
        if !feed.is_blocked() {
            let _ = feed.mark().await;
        }
        drop(feed);
        tokio::time::sleep(MARKER_PERIOD).await;
    }
}

#[async_trait]
impl CaptureSource for Firehose {
    fn profile(&self) -> SourceProfile {
        FIREHOSE
    }

    async fn copies(&self) -> Box<dyn Copies> {
        loop {
            if let Some(records) = lock(&self.unread.0).take() {
                return Box::new(records);
            }
            self.unread.1.notified().await;
        }
    }

    async fn catch_up(&self) -> Result<(), BrokerError> {
        let mut state = self.state.lock().await;
        let outcome = self.read_or_end(&mut state).await;
        state.tracing.take_if(|_| outcome.is_err());
        self.health.record(outcome)
    }

    async fn unbroken_since(&self) -> Result<Timestamp, BrokerError> {
        Ok(self.state.lock().await.unbroken_since)
    }
}

#[async_trait]
impl TapControl for Firehose {
    async fn place(&self, _: &TapPlan) -> Result<InstalledTap, BrokerError> {
        let mut state = self.state.lock().await;
        if let Err(error) = self.start(&mut state).await {
            state.tracing = None;
            // Do not leave tracing on, at a cost to the broker, for a tap that cannot work.
            if error.is_permanent() {
                let _ = self.stop(&mut state).await;
            }
            return self.health.record(Err(error));
        }
        Ok(InstalledTap::default())
    }

    async fn remove(&self) -> Result<(), BrokerError> {
        *lock(&self.end_reason) = None;
        match self.stop(&mut *self.state.lock().await).await {
            Err(error) if self.switch.may_be_on() => self.health.record(Err(error)),
            // Only the check for an earlier run's leftovers can have failed here. The health of the
            // other parts already says why the broker cannot be asked.
            _ => {
                self.health.set(IDLE);
                Ok(())
            }
        }
    }

    fn end_reason(&self) -> Option<BrokerError> {
        lock(&self.end_reason).clone()
    }

    async fn unread_taps(&self) -> Result<Vec<UnreadTap>, BrokerError> {
        // Tracing that this agent turned on, and cannot read or turn off, is reported in the tap's
        // health instead.
        if self.switch.may_be_on() {
            return Ok(Vec::new());
        }
        Ok(Vec::from_iter(unread::find(&self.stats.management, &self.switch).await?))
    }

    fn cost(&self) -> Note {
        Note::new(
            NoteKind::TapCost,
            "RabbitMQ's tap is the firehose: it copies every message of the virtual host twice, bodies included, whichever route is named. \
             The broker then spends three to four times the CPU on each message, and its peak throughput falls to about a third",
            "keep it short, and do not tap a broker that is near its limit",
        )
    }
}
