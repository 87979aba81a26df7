//! Tells whether a replay's messages are consumed, and how many of them fail again.
//!
//! The monitor watches the dead-letter queues and delay queues that the copies can reach. When a
//! dead-letter queue's total changes, the monitor reads the queue and recognises the replay's
//! messages by their headers. If the queue cannot be read, its growth counts as failures.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::consumption::TrialWatch;
use super::copy::{REPLAY_ID, REPLAYED_AT, Routing};
use super::letter::Letter;
use super::target::Follower;
use super::unacked_read::{MAX_HELD, UnackedRead};
use super::{RabbitDlq, fanout, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::names;
use crate::brokers::repair::ReplayMonitor;
use crate::clock;
use crate::model::conventions::dead_letters::holders;
use crate::model::repair::{Action, Consumption, Item, ScanEnd};
use crate::model::{Name, Timestamp};
use crate::protocols::amqp091::fields;

/// The most dead-letter queues to watch, and the most delay queues for one target.
const MOST_WATCHED: usize = 32;

/// A queue where the replay's messages may land if they fail again.
struct DeadLetterQueue {
    queue: Arc<Queue>,
    /// The queue's ready messages plus those that jobs had removed: before the replay, and at the
    /// last read.
    first_total: u64,
    read_total: u64,
    /// How many messages the queue has gained, if it cannot be read.
    unread_gain: u64,
}

#[derive(Default)]
struct Target {
    sent: u64,
    /// The handles whose routes have been followed.
    followed: HashSet<Option<String>>,
    /// Each delay queue with its depth before the trial, or 0 once the depth has risen above that.
    delay_queues: BTreeMap<Name, (Arc<Queue>, u64)>,
    watch: Option<TrialWatch>,
    /// At the last poll, a delay queue may have held some of the trial's messages.
    was_delayed: bool,
}

pub struct Monitor {
    dlq: RabbitDlq,
    source: Name,
    started_at: Timestamp,
    /// The target of each message, by its id.
    sent: HashMap<i64, Name>,
    died: HashSet<i64>,
    targets: BTreeMap<Name, Target>,
    latest_target: Option<Name>,
    dead_letter_queues: BTreeMap<Name, DeadLetterQueue>,
}

impl Monitor {
    pub fn new(dlq: &RabbitDlq, source: &Name) -> Self {
        Self {
            dlq: dlq.clone(),
            source: source.clone(),
            started_at: clock::now(),
            sent: HashMap::default(),
            died: HashSet::default(),
            targets: BTreeMap::new(),
            latest_target: None,
            dead_letter_queues: BTreeMap::new(),
        }
    }

    /// A total that rises by one for each message that arrives, whatever jobs remove meanwhile.
    async fn total(&self, queue: &Queue) -> Result<u64, BrokerError> {
        let count = self.dlq.counter.observe(queue).await?.unwrap_or_default();
        Ok(count.ready + self.dlq.removed(&queue.name))
    }

    async fn watch_dead_letters(&mut self, name: &Name) -> Result<(), BrokerError> {
        if self.dead_letter_queues.len() >= MOST_WATCHED
            || self.dead_letter_queues.contains_key(name)
        {
            return Ok(());
        }
        if let Some(queue) = self.dlq.lookup.queue(name).await? {
            let total = self.total(&queue).await?;
            let watched =
                DeadLetterQueue { queue, first_total: total, read_total: total, unread_gain: 0 };
            self.dead_letter_queues.insert(name.clone(), watched);
        }
        Ok(())
    }

    async fn watch_delays(&mut self, target: &Name, name: &Name) -> Result<(), BrokerError> {
        let delay_queues = &mut self.targets.entry(target.clone()).or_default().delay_queues;
        if delay_queues.len() >= MOST_WATCHED
            || delay_queues.contains_key(name)
            || self.dead_letter_queues.contains_key(name)
        {
            return Ok(());
        }
        if let Some(queue) = self.dlq.lookup.queue(name).await? {
            let depth = self.dlq.counter.observe(&queue).await?.unwrap_or_default().ready;
            delay_queues.insert(name.clone(), (queue, depth));
        }
        Ok(())
    }

    /// Starts to watch the queues that copies with these handles may pass or land in, after they
    /// are sent to `queue`. That is `target`, or another queue that gets the same messages.
    async fn follow(
        &mut self,
        target: &Name,
        queue: &Name,
        handles: Vec<Option<String>>,
    ) -> Result<(), BrokerError> {
        let follower = Follower::open(&self.dlq, Action::Replay, &self.source, queue).await?;
        let Some(mut follower) = follower else { return Ok(()) };
        for handle in handles {
            let Some(next_hop) = follower.next_hop_by_handle(handle.as_deref()).await? else {
                continue;
            };
            for name in &next_hop.dead_letter_queues {
                self.watch_dead_letters(name).await?;
            }
            for name in &next_hop.delay_queues {
                self.watch_delays(target, name).await?;
            }
        }

        // A framework republishes its failures and retries itself, so watch its usual queues too.
        let known = self.dlq.discovery.queues();
        let parked_from = self.source.strip_prefix(names::HOLDING_PREFIX);
        let is_usual = |name: &&Name| {
            holders::is_named_after(name, queue)
                || holders::is_error_queue(&self.dlq.declared, name)
                || parked_from == Some(name)
        };
        let mut usual: Vec<Name> = known.iter().filter(is_usual).cloned().collect();
        usual.sort_by_key(|name| !holders::is_named_after(name, queue));
        for name in &usual {
            self.watch_dead_letters(name).await?;
        }
        for feeder in self.dlq.discovery.feeders(queue) {
            if !feeder.has_consumers && feeder.name != *queue {
                self.watch_delays(target, &feeder.name).await?;
            }
        }
        Ok(())
    }

    /// Notes the replay's own messages in a queue. Returns whether the whole queue was read, or
    /// `None` if a framework has dropped the headers by which they would be known.
    async fn read_dead_letters(&mut self, name: &str) -> Result<Option<bool>, BrokerError> {
        let mut read = UnackedRead::open(&self.dlq, name).await?;
        let since = self.started_at.0 / 1_000;
        let mut keeps_headers = true;
        while read.end().is_none() {
            for delivery in read.next(usize::MAX).await? {
                let letter = Letter::of(&self.dlq.declared, &delivery, name);
                keeps_headers &=
                    letter.wrapped.iter().all(|it| it.as_ref().is_ok_and(|it| it.keeps_headers));
                let Ok((properties, _)) = letter.original(&delivery) else { continue };
                let headers = properties.headers().as_ref();
                let id = headers
                    .filter(|headers| fields::number(headers, REPLAYED_AT) >= Some(since))
                    .and_then(|headers| fields::text(headers, REPLAY_ID)?.parse::<i64>().ok());
                self.died.extend(id.filter(|id| self.sent.contains_key(id)));
            }
        }
        let is_complete = read.end() == Some(&ScanEnd::Complete);
        read.release().await.map(|_| keeps_headers.then_some(is_complete))
    }
}

#[async_trait]
impl ReplayMonitor for Monitor {
    async fn expect(&mut self, items: &[Item]) -> Result<(), BrokerError> {
        self.watch_dead_letters(&self.source.clone()).await?;
        let mut unfollowed = BTreeMap::<(&Name, Name), Vec<Option<String>>>::new();
        for item in items {
            let Some(name) = &item.target else { continue };
            let target = self.targets.entry(name.clone()).or_default();
            target.watch = None;
            target.sent += u64::from(self.sent.insert(item.id, name.clone()).is_none());
            if !target.followed.contains(&item.handle) {
                target.followed.insert(item.handle.clone());
                let routing = Routing::from_handle(item.handle.as_deref()).unwrap_or_default();
                for queue in fanout::queues(Action::Replay, name, &routing) {
                    unfollowed.entry((name, queue)).or_default().push(item.handle.clone());
                }
            }
        }
        self.latest_target = items.last().and_then(|item| item.target.clone());
        for ((target, queue), handles) in unfollowed {
            self.follow(target, &queue, handles).await?;
        }
        Ok(())
    }

    async fn consumption(&mut self, name: &str, sent: u64) -> Result<Consumption, BrokerError> {
        let dlq = &self.dlq;
        let target = self.targets.entry(name.into()).or_default();
        if target.watch.is_none() {
            let Some(queue) = dlq.lookup.queue(name).await? else {
                return Ok(Consumption::Consumed);
            };
            if queue.is_stream() {
                return Ok(Consumption::Unknown(
                    "a stream keeps what has been consumed".to_owned(),
                ));
            }
            target.watch = Some(TrialWatch::new(queue, Instant::now()));
        }

        let Some(watch) = &mut target.watch else { return Ok(Consumption::Waiting) };
        let is_consumed = watch.poll(dlq, sent).await?;

        // Count the delay queues after the target, as a message that has left the target is in one
        // of them by now.
        let mut is_delayed = false;
        for (queue, others) in target.delay_queues.values_mut() {
            let depth = dlq.counter.observe(queue).await?.unwrap_or_default().ready;
            *others = if depth > *others { 0 } else { depth };
            is_delayed |= depth > *others;
        }
        if std::mem::replace(&mut target.was_delayed, is_delayed) || is_delayed {
            // Delayed messages return to the target, which must then be seen to consume them again.
            *watch = TrialWatch::new(watch.queue.clone(), Instant::now());
            return Ok(Consumption::Waiting);
        }
        // A message may have been in transit between the target and a delay queue, so the next poll
        // checks again.
        watch.is_consumed &= target.delay_queues.is_empty();
        Ok(if is_consumed { Consumption::Consumed } else { Consumption::Waiting })
    }

    async fn count_dead_lettered(&mut self) -> Result<Vec<(Name, u64)>, BrokerError> {
        for name in Vec::from_iter(self.dead_letter_queues.keys().cloned()) {
            let queue = self.dead_letter_queues[&name].queue.clone();
            let count = self.dlq.counter.observe(&queue).await?.unwrap_or_default();
            let total = count.ready + self.dlq.removed(&name);
            if total == self.dead_letter_queues[&name].read_total {
                continue;
            }
            // A queue with consumers of its own is a live one, which a read would disturb.
            let is_readable = read_safety::holding_queue(&queue).is_none()
                && count.ready <= MAX_HELD
                && (name == self.source || count.consumers == 0);
            let read = match is_readable {
                true => self.read_dead_letters(&name).await.ok().flatten(),
                false => None,
            };
            let Some(watched) = self.dead_letter_queues.get_mut(&name) else { continue };
            watched.unread_gain = 0;
            match read {
                Some(true) => watched.read_total = total,
                // Another client held part of the queue, so it is read again at the next count.
                Some(false) => {}
                None => watched.unread_gain = total.saturating_sub(watched.first_total),
            }
        }

        let mut deaths = BTreeMap::<&Name, u64>::new();
        for id in &self.died {
            *deaths.entry(&self.sent[id]).or_default() += 1;
        }
        // One dead letter may reach several queues, so take the largest gain. A gain does not tell
        // which target the messages failed in, so the latest target is charged first.
        let gain = self.dead_letter_queues.values().map(|watched| watched.unread_gain).max();
        let mut unexplained = gain.unwrap_or(0).saturating_sub(self.died.len() as u64);
        for name in self.latest_target.iter().chain(self.targets.keys()) {
            let died = deaths.entry(name).or_default();
            let share = unexplained.min(self.targets[name].sent.saturating_sub(*died));
            *died += share;
            unexplained -= share;
        }
        Ok(deaths.into_iter().map(|(name, died)| (name.clone(), died)).collect())
    }
}
