//! A tap that is being read: its diverts, and the losses that only the broker's counters show.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::timeout;

use super::broker_objects::{BrokerObjects, ForeignDiverts};
use super::consumer::{self, Feed, HALF_RING, LARGE_SUFFIX, UNREAD_SUFFIX};
use super::diverts::{self, Abilities, Divert};
use super::{LEAK_FIXED, markers};
use crate::brokers::artemis::connection::Link;
use crate::brokers::artemis::listing;
use crate::model::capture::tap::{InstalledTap, TapPlan, matches_any};
use crate::model::{TimeDelta, Timestamp};
use crate::protocols::core::packet::Outgoing;
use crate::protocols::core::{self, CoreError};
use crate::{clock, lock};

/// How often wildcard diverts are recreated on brokers that leak. Temporary queues that never get a
/// message leak too, and we cannot count those.
const RENEWAL_PERIOD: TimeDelta = TimeDelta::minutes(60);
/// Near the limit for all addresses, the broker drops copies however few are waiting.
const MEMORY_FULL_PERCENT: u32 = 95;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const TEMPORARY_NAME: &str = "00000000-0000-0000-0000-000000000000";

pub enum Losses {
    NoneSince(Timestamp),
    MemoryFull,
    OnAnotherNode,
}

/// The state of an installed tap, valid for one connection.
pub struct Open {
    link_number: u64,
    feed: Arc<consumer::Shared>,
    pub byte_limit: i64,
    abilities: Abilities,
    placed: BTreeSet<String>,
    foreign: ForeignDiverts,
    renewed_at: Timestamp,
    /// Copies that have expired while they waited for us.
    expired: u64,
    /// AMQP copies that could not be read.
    unread: u64,
    /// The last time that copies may have been lost in a way that the feed cannot notice.
    broken_at: Timestamp,
}

impl Open {
    pub fn new(link: &Link, feed: &Feed, byte_limit: i64, abilities: Abilities) -> Self {
        Self {
            link_number: link.number,
            feed: feed.shared.clone(),
            byte_limit,
            abilities,
            placed: BTreeSet::new(),
            foreign: ForeignDiverts::default(),
            renewed_at: clock::now(),
            expired: 0,
            unread: 0,
            broken_at: Timestamp::MIN,
        }
    }

    pub fn is_alive_on(&self, link: &Link) -> bool {
        self.link_number == link.number && self.feed.session.client().failure().is_none()
    }

    /// Whether the broker closed one of the feed's Core consumers, as it does if a conversion
    /// fails.
    pub fn was_closed(&self) -> bool {
        self.feed.was_closed.load(Ordering::Relaxed)
    }

    pub fn has_unread(&self) -> bool {
        self.unread > 0
    }

    pub async fn apply_plan(
        &mut self,
        broker_objects: &BrokerObjects<'_>,
        plan: &TapPlan,
    ) -> core::Result<InstalledTap> {
        let (wanted, mut installed) = diverts::arrange(broker_objects.tap, plan, self.abilities);
        self.set_diverts(broker_objects, &wanted).await?;
        installed.bypassed = self.foreign.exclusive().map(|(_, source)| source.clone()).collect();
        installed.temporary &= !matches_any(&installed.bypassed, TEMPORARY_NAME);
        Ok(installed)
    }

    async fn set_diverts(
        &mut self,
        broker_objects: &BrokerObjects<'_>,
        wanted: &BTreeMap<String, Divert>,
    ) -> core::Result<()> {
        let (mut own, foreign) = broker_objects.diverts().await?;
        self.foreign.update(broker_objects.link, foreign).await?;

        let is_old = self.abilities.temporary && clock::now() - self.renewed_at > RENEWAL_PERIOD;
        let is_crowded = lock(&self.feed.matched).len() >= consumer::MAX_MATCHED;
        let renews = (is_old || is_crowded) && !broker_objects.link.is_at_least(LEAK_FIXED);
        if renews {
            // Remove first: a replacement that is created earlier would take over the leaked
            // memory.
            for (name, _) in wanted.iter().filter(|(_, divert)| divert.is_wildcard()) {
                if own.remove(name) {
                    broker_objects.remove_divert(name).await?;
                }
            }
            lock(&self.feed.matched).clear();
            self.renewed_at = clock::now();
        }

        let missing: Vec<_> = wanted.iter().filter(|(name, _)| !own.contains(*name)).collect();
        let was_interrupted = missing.iter().any(|(name, _)| self.placed.contains(*name));
        for (name, divert) in &missing {
            broker_objects.add_divert(name, divert).await?;
        }
        if was_interrupted {
            self.broken_at = clock::now();
        }

        let surplus: Vec<_> = own.iter().filter(|name| !wanted.contains_key(*name)).collect();
        for name in &surplus {
            broker_objects.remove_divert(name).await?;
        }
        self.placed = wanted.keys().cloned().collect();
        let has_changed = !missing.is_empty() || !surplus.is_empty();
        if has_changed && broker_objects.diverts().await?.0 != self.placed {
            return Err(CoreError::Management(
                "the broker's diverts are not those that were just made".into(),
            ));
        }
        Ok(())
    }

    /// Waits for all copies made so far. Returns false if they are not read before the timeout.
    pub async fn catch_up(&self) -> core::Result<bool> {
        let asked_at = clock::now();
        let mut progress = self.feed.progress.subscribe();
        self.feed.wanted.send_replace(asked_at);
        let caught_up = async { progress.wait_for(|it| it.caught_up_to >= asked_at).await.is_ok() };
        tokio::select! {
        outcome = timeout(markers::MARKER_TIMEOUT.as_duration(), caught_up) => Ok(outcome == Ok(true)),
        error = self.feed.session.client().failed() => Err(error),
        }
    }

    pub async fn losses(&mut self, broker_objects: &BrokerObjects<'_>) -> core::Result<Losses> {
        let queues = listing::queues_on(broker_objects.link, &broker_objects.tap.address()).await?;
        let used: u32 =
            broker_objects.link.attribute("broker", "addressMemoryUsagePercentage").await?;

        let expired = queues.iter().fold(0u64, |sum, (_, queue)| sum.saturating_add(queue.expired));
        let has_expired = std::mem::replace(&mut self.expired, expired) != expired;
        let is_ring_filling = queues
            .iter()
            .any(|(name, queue)| name.ends_with(LARGE_SUFFIX) && queue.depth >= HALF_RING as u64);
        let unread = queues.iter().find(|(name, _)| name.ends_with(UNREAD_SUFFIX));
        let unread = unread.map_or(0, |(_, queue)| queue.added);
        let has_unread = std::mem::replace(&mut self.unread, unread) != unread;
        if has_expired || is_ring_filling || has_unread {
            self.broken_at = clock::now();
        }

        let since = self.feed.progress.borrow().unbroken_since.max(self.broken_at);
        Ok(match used {
            _ if queues.is_empty() => Losses::OnAnotherNode,
            MEMORY_FULL_PERCENT.. => Losses::MemoryFull,
            _ => Losses::NoneSince(since),
        })
    }

    /// Closes the session first, so that the broker logs no failed client.
    pub async fn close(&self) {
        let _ = timeout(CLOSE_TIMEOUT, self.feed.session.ask(Outgoing::CloseSession)).await;
        self.feed.session.client().fail(CoreError::Closed);
    }
}
