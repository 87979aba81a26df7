//! One node's tap: diverts copy messages to an address that drops them unless the agent reads.
//!
//! A tap must never harm the applications. Its address drops copies when full, and its settings are
//! read back on every reconciliation. A node is not tapped if those settings are overridden, or if
//! a mirror would carry the copies to another broker.
//!
//! The settings, address and diverts outlast the agent's connection (`broker_objects`), so
//! `cleanup` removes those of agents that are gone. The queues of copies are temporary
//! (`consumer`). The broker drops copies silently, so `markers` and `open` work out since when none
//! has been lost.

mod broker_objects;
mod cleanup;
mod consumer;
mod diverts;
mod markers;
mod names;
mod open;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::time::timeout;

use self::broker_objects::BrokerObjects;
pub use self::broker_objects::ForeignDiverts;
pub use self::cleanup::{list_taps, sweep};
use self::consumer::{Decoding, Feed};
use self::diverts::Abilities;
pub use self::names::{Owner, TapName};
use self::open::{Losses, Open};
use crate::brokers::artemis::address_settings::AddressSettings;
use crate::brokers::artemis::connection::{Connection, Link};
use crate::brokers::artemis::conversion::Conversion;
use crate::brokers::artemis::core::session::Session;
use crate::brokers::artemis::view::TAP;
use crate::brokers::artemis::{mirror, permissions};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::{BrokerError, CaptureSource, Copies, TapControl};
use crate::config::BrokerConfig;
use crate::model::capture::profile::SourceProfile;
use crate::model::capture::tap::{InstalledTap, TapPlan, UnreadTap};
use crate::model::conventions::Interpreter;
use crate::model::explain::diagnostics::{Note, NoteKind};
use crate::model::flow::Capture;
use crate::model::text::printable;
use crate::model::{NodeIndex, TimeDelta, Timestamp};
use crate::protocols::core::{self, CoreError};
use crate::{clock, lock};

/// The first version whose address settings can be written as JSON.
const OLDEST: [u32; 2] = [2, 32];
/// Before this version, a wildcard divert leaks about 1.3 kB of heap for each deleted address that
/// it matched.
const LEAK_FIXED: [u32; 2] = [2, 43];
/// Before this version, an AMQP copy gets the broker's clock stamp only by conversion to Core.
const STAMPS_AMQP: [u32; 2] = [2, 40];
/// How long a detected mirror is remembered, because detecting one sends messages into it.
const MIRROR_MEMORY: TimeDelta = TimeDelta::minutes(10);

#[derive(Default)]
struct State {
    open: Option<Open>,
    /// The number of the connection over which the node was found to have none of our tap's
    /// objects.
    clean_over: Option<u64>,
    /// Some of our tap's objects may exist on the node.
    has_placed: bool,
    same_name_taps: cleanup::SameNameTaps,
}

pub struct Tapper {
    node: NodeIndex,
    connection: Arc<Connection>,
    settings: Arc<AddressSettings>,
    owner: Owner,
    interpreter: Interpreter,
    wants_temporary: Option<bool>,
    state: tokio::sync::Mutex<State>,
    new_feed: (Mutex<Option<Feed>>, Notify),
    /// Standby while no tap is wanted.
    health: HealthSlot,
    /// The number of the connection that `health` describes.
    checked_over: AtomicU64,
    has_failed_conversion: AtomicBool,
    has_unread_copies: AtomicBool,
    /// The error for a detected mirror, after the connection's number and the time of detection.
    mirror_error: Mutex<Option<(u64, Timestamp, BrokerError)>>,
}

impl Tapper {
    pub fn new(
        node: NodeIndex,
        connection: Arc<Connection>,
        settings: Arc<AddressSettings>,
        owner: Owner,
        config: &BrokerConfig,
        health: HealthSlot,
    ) -> Self {
        if config.capture != Capture::Tap {
            health.set(PartHealth::Standby(String::new()));
        }
        Self {
            node,
            connection,
            settings,
            owner,
            interpreter: config.interpreter.clone(),
            wants_temporary: config.tap_temporary_queues,
            state: Default::default(),
            new_feed: Default::default(),
            checked_over: AtomicU64::new(0),
            has_failed_conversion: AtomicBool::new(false),
            has_unread_copies: AtomicBool::new(false),
            mirror_error: Mutex::default(),
            health,
        }
    }

    pub fn health(&self) -> Option<PartHealth> {
        let is_current = |link: Arc<Link>| link.number == self.checked_over.load(Ordering::Relaxed);
        match self.health.get() {
            PartHealth::Standby(_) => None,
            PartHealth::Working if !self.connection.link().is_ok_and(is_current) => {
                Some(PartHealth::Starting)
            }
            health => Some(health),
        }
    }

    fn copies_temporary(&self, link: &Link) -> bool {
        self.wants_temporary.unwrap_or(link.is_at_least(LEAK_FIXED))
    }

    fn error(&self, error: &CoreError) -> BrokerError {
        self.connection.management_error(error, "manage the tap")
    }

    /// Installs and removes a tap with no diverts, which no application can notice.
    pub async fn try_install(&self, link: &Link) -> Result<(), BrokerError> {
        let tap = &Owner::new("doctor", uuid::Uuid::new_v4().as_u64_pair().1).tap_on(link);
        let broker_objects = BrokerObjects { link, tap };
        let opened = self.open(&broker_objects).await;
        if let Ok((open, _feed)) = &opened {
            open.close().await;
        }
        let removed = broker_objects.remove().await.map_err(|error| self.error(&error));
        opened.and(removed).map(drop)
    }

    /// Sets up everything but the diverts: the settings, the address and the feed of copies.
    async fn open(&self, broker_objects: &BrokerObjects<'_>) -> Result<(Open, Feed), BrokerError> {
        let link = broker_objects.link;
        let connection = &self.connection;
        if !link.is_at_least(OLDEST) {
            return Err(BrokerError::config(format!(
                "{} is Artemis {}, and a tap needs 2.32 or later",
                connection.endpoint, link.version
            ))
            .with_remedy("upgrade it, or keep to sampling"));
        }

        if let Some((number, at, failure)) = &*lock(&self.mirror_error)
            && *number == link.number
            && clock::now() - *at < MIRROR_MEMORY
        {
            return Err(failure.clone());
        }

        let written = async {
            let byte_limit =
                broker_objects::byte_limit(link.attribute("broker", "globalMaxSize").await?);
            broker_objects.write_settings(byte_limit).await?;
            Ok((byte_limit, link.attribute("broker", "wildcardRoutingEnabled").await?))
        };
        let (byte_limit, wildcards) = written.await.map_err(|error| self.error(&error))?;
        self.verify_settings(broker_objects, byte_limit).await?;
        broker_objects.add_address().await.map_err(|error| self.error(&error))?;
        self.refuse_mirrors(broker_objects).await?;

        let open_amqp = || connection.open_amqp(consumer::BATCH_PAUSE);
        let amqp = match open_amqp().await {
            Err(failure) if failure.is_permanent() => None,
            first => Some([first?, open_amqp().await?]),
        };
        let conversion = match &amqp {
            _ if self.has_failed_conversion.load(Ordering::Relaxed) => Conversion::None,
            Some(_) if link.is_at_least(STAMPS_AMQP) => Conversion::None,
            Some(_) => Conversion::Jms,
            None => Conversion::AllSmall,
        };

        let client = connection.open_socket(consumer::BATCH_PAUSE).await?;
        let node = self.node;
        let node_hash = link.node_hash;
        let decoding = Decoding {
            node,
            node_hash,
            interpreter: self.interpreter.clone(),
            settings: self.settings.clone(),
            naming: connection.naming.clone(),
        };
        let subscribed = async {
            let session = Session::open(&client, &connection.login.current(), true).await?;
            let address = broker_objects.tap.address();
            Feed::open(session, amqp, conversion, address, byte_limit as usize, decoding).await
        };
        let feed = subscribed.await.map_err(|error| {
            client.fail(CoreError::Closed);
            connection.error(&error, "read its tap", &permissions::TAP.in_words())
        })?;

        let abilities =
            Abilities { wildcards, temporary: wildcards && self.copies_temporary(link) };
        Ok((Open::new(link, &feed, byte_limit, abilities), feed))
    }

    /// Fails if a mirror takes the tap's address. The mirror would hold every copy, with its body,
    /// in a queue that our limits do not cover.
    async fn refuse_mirrors(&self, broker_objects: &BrokerObjects<'_>) -> Result<(), BrokerError> {
        let mirrors = mirror::taking(broker_objects.link, &broker_objects.tap.address()).await;
        let mirrors = mirrors.map_err(|error| {
            self.connection.error(&error, "read its tap", &permissions::TAP.in_words())
        })?;
        let Some(name) = mirrors.first() else { return Ok(()) };
        let failure = BrokerError::config(format!(
            "{} is not tapped, as its mirror {} would carry every copy to the other broker",
            self.connection.endpoint,
            printable(name)
        ))
        .with_remedy(format!(
            "add {} to its \
             <mirror> in broker.xml, or upgrade to 2.54",
            mirror::ADDRESS_FILTER
        ));
        *lock(&self.mirror_error) =
            Some((broker_objects.link.number, clock::now(), failure.clone()));
        Err(failure)
    }

    async fn verify_settings(
        &self,
        broker_objects: &BrokerObjects<'_>,
        byte_limit: i64,
    ) -> Result<(), BrokerError> {
        let differing = broker_objects.differing_setting(byte_limit).await;
        differing.map_err(|error| self.error(&error))?.map_or(Ok(()), |setting| {
            Err(BrokerError::config(format!(
                "{} is not tapped, as that could harm producers: on {}, {}",
                self.connection.endpoint,
                broker_objects.tap.address(),
                printable(&setting)
            ))
            .with_remedy(
                "remove the address setting \
                 that overrides ours, and keep the broker's default wildcard characters",
            ))
        })
    }

    async fn reconcile(
        &self,
        broker_objects: &BrokerObjects<'_>,
        plan: &TapPlan,
        state: &mut State,
    ) -> Result<InstalledTap, BrokerError> {
        if let Some(dead) = state.open.take_if(|open| !open.is_alive_on(broker_objects.link)) {
            self.has_failed_conversion.fetch_or(dead.was_closed(), Ordering::Relaxed);
            dead.close().await;
        }

        let open = match &mut state.open {
            Some(open) => {
                self.verify_settings(broker_objects, open.byte_limit).await?;
                open
            }
            None => {
                state.clean_over = None;
                state.has_placed = true;
                let (open, feed) = self.open(broker_objects).await?;
                *lock(&self.new_feed.0) = Some(feed);
                self.new_feed.1.notify_one();
                state.open.insert(open)
            }
        };
        open.apply_plan(broker_objects, plan).await.map_err(|error| self.error(&error))
    }

    async fn clear(
        &self,
        broker_objects: &BrokerObjects<'_>,
        state: &mut State,
    ) -> core::Result<()> {
        if state.has_placed
            || broker_objects::all_taps(broker_objects.link).await?.contains(broker_objects.tap)
            || broker_objects.has_settings().await?
        {
            state.has_placed = true;
            broker_objects.remove_diverts().await?;
            if let Some(open) = state.open.take() {
                open.close().await;
            }
            broker_objects.remove().await?;
        }
        state.clean_over = Some(broker_objects.link.number);
        state.has_placed = false;
        Ok(())
    }

    /// Removes the tap if this process has installed one, and logs a warning if that fails.
    pub async fn close(&self) {
        const REMOVE_TIMEOUT: Duration = Duration::from_secs(60);
        if !self.state.lock().await.has_placed {
            return;
        }
        let removed = timeout(REMOVE_TIMEOUT, self.remove()).await;
        if let Err(failure) = removed.unwrap_or(Err(BrokerError::transient("it took too long"))) {
            tracing::warn!(
                "the tap on {} was not removed ({failure}). It is harmless; the next start or `brokerscope cleanup` removes it",
                self.connection.endpoint
            );
        }
    }

    async fn wait_for_copies(&self) -> Result<(), BrokerError> {
        let state = self.state.lock().await;
        match state.open.as_ref().ok_or_else(not_placed)?.catch_up().await {
            Ok(true) => Ok(()),
            Ok(false) => Err(BrokerError::transient(format!(
                "the tap on {} has fallen behind, and the broker sheds copies",
                self.connection.endpoint
            ))
            .with_remedy(
                "give brokerscope \
                 more CPU or a faster disk, or tap fewer routes",
            )),
            Err(error) => {
                Err(self.connection.error(&error, "read its tap", &permissions::TAP.in_words()))
            }
        }
    }

    async fn look_for_losses(&self) -> Result<Timestamp, BrokerError> {
        let link = self.connection.link()?;
        let mut state = self.state.lock().await;
        let broker_objects = BrokerObjects { link: &link, tap: &self.owner.tap_on(&link) };
        let open = state.open.as_mut().ok_or_else(not_placed)?;
        let losses = open.losses(&broker_objects).await;
        self.has_unread_copies.store(open.has_unread(), Ordering::Relaxed);
        self.checked_over.store(link.number, Ordering::Relaxed);

        let endpoint = &self.connection.endpoint;
        match losses.map_err(|error| self.error(&error))? {
            Losses::NoneSince(since) => Ok(since),
            Losses::MemoryFull => Err(BrokerError::transient(format!(
                "{endpoint} is near its global-max-size, where it drops a tap's copies"
            ))
            .with_remedy("drain its queues, or raise that")),
            Losses::OnAnotherNode => {
                Err(BrokerError::transient(format!("the tap's queues are not on {endpoint}"))
                    .with_remedy("if that is a load balancer, list each node in `urls`"))
            }
        }
    }
}

fn not_placed() -> BrokerError {
    BrokerError::transient("the tap is not in place")
}

#[async_trait]
impl CaptureSource for Tapper {
    fn profile(&self) -> SourceProfile {
        TAP
    }

    async fn copies(&self) -> Box<dyn Copies> {
        loop {
            if let Some(feed) = lock(&self.new_feed.0).take() {
                return Box::new(feed);
            }
            self.new_feed.1.notified().await;
        }
    }

    async fn catch_up(&self) -> Result<(), BrokerError> {
        self.wait_for_copies().await.or_else(|failure| self.health.record(Err(failure)))
    }

    async fn unbroken_since(&self) -> Result<Timestamp, BrokerError> {
        self.health.record(self.look_for_losses().await)
    }
}

#[async_trait]
impl TapControl for Tapper {
    async fn place(&self, plan: &TapPlan) -> Result<InstalledTap, BrokerError> {
        if self.health().is_none_or(|health| health == PartHealth::Starting) {
            self.health.set(PartHealth::Starting);
        }
        // A node on standby may be another name for a node that is tapped already.
        if let PartHealth::Standby(why) = self.connection.health.get() {
            return Err(BrokerError::transient(why));
        }

        let link = self.connection.link()?;
        let mut state = self.state.lock().await;
        let broker_objects = BrokerObjects { link: &link, tap: &self.owner.tap_on(&link) };
        state.same_name_taps.sweep(&link, &self.owner).await;
        let placed = self.reconcile(&broker_objects, plan, &mut state).await;
        if let Err(failure) = &placed {
            if failure.is_permanent() {
                // If the removal fails, the next call or the shutdown retries it.
                let _ = self.clear(&broker_objects, &mut state).await;
            }
            self.health.set(PartHealth::Failing(failure.clone()));
        }
        placed
    }

    fn cost(&self) -> Note {
        Note::new(
            NoteKind::TapCost,
            "the tap has the broker copy each request and reply of the route, which about doubles its CPU for those messages. \
             Copies that are not read in time are dropped, so no sender is held up",
            "do not tap a busy route on a broker that is near its limit",
        )
    }

    async fn remove(&self) -> Result<(), BrokerError> {
        let link = self.connection.link()?;
        let mut state = self.state.lock().await;
        if state.clean_over != Some(link.number) {
            let broker_objects = BrokerObjects { link: &link, tap: &self.owner.tap_on(&link) };
            if let Err(error) = self.clear(&broker_objects, &mut state).await {
                let failure = self.connection.management_error(&error, "remove the tap");
                return if state.has_placed {
                    self.health.record(Err(failure))
                } else {
                    Err(failure)
                };
            }
        }
        self.health.set(PartHealth::Standby(String::new()));
        state.same_name_taps.sweep(&link, &self.owner).await;
        Ok(())
    }

    async fn unread_taps(&self) -> Result<Vec<UnreadTap>, BrokerError> {
        let link = self.connection.link()?;
        let unread = cleanup::unread(&link, &self.owner).await;
        unread.map_err(|error| self.connection.management_error(&error, "list the taps"))
    }

    fn obstacle(&self) -> Option<Note> {
        if self.has_unread_copies.load(Ordering::Relaxed) {
            return Some(Note::new(
                NoteKind::NotTapped,
                "some AMQP messages are not tapped, because the acceptor takes no AMQP from the agent, \
                 and the broker cannot safely convert them to Core",
                "add AMQP to the acceptor's `protocols`; `brokerscope doctor` checks that",
            ));
        }
        let link = self.connection.link().ok().filter(|link| !self.copies_temporary(link))?;
        let (cause, remedy) = match self.wants_temporary {
            Some(_) => {
                ("`tap_temporary_queues` is false".to_owned(), "set tap_temporary_queues = true")
            }
            None => (
                format!(
                    "on Artemis {} the divert for them leaks about 1.3 kB of heap a queue",
                    link.version
                ),
                "upgrade to 2.43, or set tap_temporary_queues = true: brokerscope then frees that memory as \
                 it goes, but after a kill the leak goes on until it starts again or `brokerscope cleanup` runs",
            ),
        };
        let message = format!("replies to temporary queues are not tapped, because {cause}");
        Some(Note::new(NoteKind::NotTapped, message, remedy))
    }
}
