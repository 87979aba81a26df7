//! Reads queues for people and for jobs, and carries jobs out.

pub mod copy;
mod discovery;
mod gate;
mod hold;
pub mod summary;

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use lapin::message::Delivery;

pub use self::discovery::{Discovery, Profile};
use self::hold::Hold;
use self::summary::Summaries;
use super::catalog::{self, Queue};
use super::connection::{Connection, OnDemand};
use super::consumer::{OwnRead, OwnReads};
use super::publisher::{Outgoing, Publisher, REFUSED};
use super::topology::{Surveyor, kind_of};
use super::{OWN_PREFIX, contents, headers};
use crate::brokers::Fault;
use crate::brokers::bridge::{Acted, DeadLetters, Fate, Scope};
use crate::brokers::filter::Filter;
use crate::brokers::repair::{Limits, Visitor};
use crate::config::BrokerConfig;
use crate::model::ids::hash;
use crate::model::message::Message;
use crate::model::observation::Departure;
use crate::model::plural::counted;
use crate::model::repair::{Action, Item};
use crate::model::repair::{MessageSummary, QueueState};
use crate::model::route::CorrelationHeaders;
use crate::model::survey::{Counters, QueueKind};
use crate::model::text::printable;
use crate::model::{Micros, Observation, Survey};
use crate::{clock, lock};

pub const READING_NOTE: &str = "on RabbitMQ, to read a message is to take it and give it back: it is hidden from consumers meanwhile, and marked as redelivered afterwards";
const MANY: u64 = 1_000;
const MAX_NOTICED: usize = 10_000;
/// An older request is no longer followed.
const NOTICED_AGE: Micros = Micros::minutes(15);

pub struct RabbitDlq {
    connection: Arc<Connection>,
    /// Its own connection, because a message that cannot be parsed ends that.
    reader: OnDemand,
    topology: Arc<Surveyor>,
    publisher: Arc<Publisher>,
    own_reads: Arc<OwnReads>,
    custom: CorrelationHeaders,
    /// Two reads of one queue would each see a part of it. Queues share these by their hashes.
    turns: [tokio::sync::Mutex<()>; 32],
    noticed: Mutex<Vec<Observation>>,
}

/// A hold, with what must last as long as it does.
struct Reading<'a> {
    hold: Hold,
    _own: OwnRead,
    _turn: tokio::sync::MutexGuard<'a, ()>,
}

/// The messages of a batch that have not been come upon yet. Twins are taken in order.
struct Wanted {
    ids: HashMap<(i64, Option<u64>), VecDeque<i64>>,
    count: usize,
    /// How many others have been come upon.
    passed_over: usize,
}

impl Wanted {
    fn new(batch: &[Item]) -> Self {
        let mut ids = HashMap::<_, VecDeque<i64>>::default();
        for item in batch {
            ids.entry((summary::duplicate_key(item.id), item.identity))
                .or_default()
                .push_back(item.id);
        }
        Self { ids, count: batch.len(), passed_over: 0 }
    }

    /// Those of the next chunk, or nothing at the end.
    async fn next(&mut self, hold: &mut Hold) -> Result<Option<Vec<(i64, Delivery)>>, Fault> {
        let chunk =
            hold.next(if self.count == 0 { 0 } else { self.count.max(self.passed_over) }).await?;
        let length = chunk.len();
        let found = chunk.into_iter().filter_map(|delivery| {
            let (key, identity) = summary::fingerprint(&delivery);
            Some((self.ids.get_mut(&(key, Some(identity)))?.pop_front()?, delivery))
        });
        let found: Vec<_> = found.collect();
        (self.count, self.passed_over) =
            (self.count - found.len(), self.passed_over + length - found.len());
        Ok((length > 0).then_some(found))
    }
}

impl RabbitDlq {
    pub fn new(
        connection: Arc<Connection>,
        topology: Arc<Surveyor>,
        publisher: Arc<Publisher>,
        own_reads: Arc<OwnReads>,
        config: &BrokerConfig,
    ) -> Self {
        let (reader, custom) =
            (OnDemand::new(connection.clone(), "reader"), CorrelationHeaders::of(&config.routes));
        Self {
            connection,
            reader,
            topology,
            publisher,
            own_reads,
            custom,
            turns: Default::default(),
            noticed: Mutex::default(),
        }
    }

    async fn describe(&self, name: &str) -> Result<Option<Queue>, Fault> {
        if name.starts_with(OWN_PREFIX) || name.len() > u8::MAX.into() {
            return Ok(None);
        }
        catalog::describe(&self.topology.management, name).await
    }

    async fn existing(&self, name: &str) -> Result<Queue, Fault> {
        self.describe(name)
            .await?
            .ok_or_else(|| Fault::input(format!("the queue {} no longer exists", printable(name))))
    }

    async fn counters(&self, queue: &Queue) -> Result<Counters, Fault> {
        // To count an exclusive queue is refused, and to count one that expires would keep it alive.
        if queue.exclusive || queue.is_stream() || queue.limit("expires").is_some() {
            let reported = catalog::reported(&self.topology.management, &queue.name).await?;
            return Ok(Counters {
                depth: reported.messages,
                in_delivery: reported.messages_unacknowledged,
                consumers: reported.consumers.unwrap_or(0),
                ..Counters::default()
            });
        }
        let session = self.connection.link().await?.session.clone();
        let (waiting, consumers) = session.count(&session.channel().await?, &queue.name).await?;
        // That figure is seconds old, and may be of our own last read.
        let in_delivery = if consumers > 0 { queue.messages_unacknowledged } else { 0 };
        Ok(Counters {
            depth: waiting.saturating_add(in_delivery),
            in_delivery,
            consumers,
            ..Counters::default()
        })
    }

    /// Why a queue cannot be read, if it cannot.
    pub async fn admit(&self, name: &str) -> Result<Queue, Fault> {
        let queue = self.existing(name).await?;
        let count = if queue.is_classic() || queue.is_stream() {
            0
        } else {
            self.counters(&queue).await?.depth
        };
        gate::check(&self.topology.management, &queue, count).await.map(|()| queue)
    }

    /// The only way to a queue's messages.
    async fn open(&self, name: &str) -> Result<Reading<'_>, Fault> {
        let _turn = self.turns[hash(0, name.as_bytes()) as usize % self.turns.len()].lock().await;
        let (queue, session) = (self.admit(name).await?, self.reader.session().await?);
        let _own = self.own_reads.begin(&queue.name, &session.user);
        Ok(Reading { hold: Hold::open(session, &queue).await?, _own, _turn })
    }

    /// Goes through the messages that match. `expected` is how many are likely to be needed.
    pub async fn read(
        &self,
        name: &str,
        filter: Option<&str>,
        expected: usize,
        mut visit: impl FnMut(&Delivery, MessageSummary) -> ControlFlow<()>,
    ) -> Result<(), Fault> {
        let (filter, mut reading) = (Filter::parse(filter)?, self.open(name).await?);
        let (mut letters, mut seen) =
            (Summaries::new(&self.topology.management, &self.custom, name), 0);
        'queue: loop {
            let chunk = reading
                .hold
                .next(if seen < expected { expected - seen } else { usize::MAX })
                .await?;
            for delivery in &chunk {
                let (letter, died_at) = letters.read(delivery).await?;
                self.notice(name, &letter, died_at);
                if filter.matches(|name| contents::value_of(&delivery.properties, name))
                    && visit(delivery, letter).is_break()
                {
                    break 'queue;
                }
            }
            seen += chunk.len();
            if chunk.is_empty() {
                break;
            }
        }
        reading.hold.release().await
    }

    fn notice(&self, queue: &str, letter: &MessageSummary, died_at: Option<Micros>) {
        let Some(request) = &letter.request else { return };
        let (now, mut noticed) = (clock::now(), lock(&self.noticed));
        let at = died_at.unwrap_or(now).min(now);
        if now - at < NOTICED_AGE && noticed.len() < MAX_NOTICED && *request.address != *queue {
            let departure = match letter.expired_at {
                Some(_) => Departure::Expired { at },
                None => Departure::DeadLettered {
                    at,
                    queue: queue.into(),
                    message_id: Some(letter.id.to_string().into()),
                },
            };
            noticed.push(Observation::Departed(request.locator, departure));
        }
    }
}

#[async_trait]
impl DeadLetters for RabbitDlq {
    async fn learn(&self, _: &Survey, most: usize) -> Result<bool, Fault> {
        self.topology.discovery.learn(most).await
    }

    fn take_noticed(&self) -> Vec<Observation> {
        std::mem::take(&mut lock(&self.noticed))
    }

    async fn queue(&self, name: &str) -> Result<Option<QueueState>, Fault> {
        let Some(queue) = self.describe(name).await? else { return Ok(None) };
        let is_dead_letter_queue = self.topology.discovery.queues().contains(name);
        let (time_to_live, has_outlet) =
            (queue.limit("message-ttl"), queue.text_setting("dead-letter-exchange").is_some());
        let caveat = if time_to_live.is_some() && !has_outlet {
            Some(
                "has a message-ttl and no dead-letter exchange, so it discards what is not consumed in time",
            )
        } else if queue.exclusive || queue.auto_delete || queue.limit("expires").is_some() {
            Some("is deleted, with its messages, once it is not in use")
        } else {
            queue
                .limit("max-length")
                .or(queue.limit("max-length-bytes"))
                .filter(|_| !queue.is_stream())
                .map(|_| "has a length limit, and is sent only what it has room for")
        };
        Ok(Some(QueueState {
            name: queue.name.clone(),
            address: queue.name.clone(),
            kind: if is_dead_letter_queue { QueueKind::DeadLetter } else { kind_of(&queue) },
            counters: self.counters(&queue).await?,
            hazard: (time_to_live == Some(0) && !has_outlet)
                .then_some("discards a message that no consumer takes at once"),
            caveat,
            lacks_totals: true,
            ..QueueState::default()
        }))
    }

    async fn scan(
        &self,
        queue: &str,
        scope: Scope<'_>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<(), Fault> {
        let is_in_scope = |delivery: &Delivery| {
            let Scope::Replayed { since, .. } = scope else { return true };
            let headers = delivery.properties.headers().as_ref();
            headers.and_then(|headers| headers::number(headers, copy::REPLAYED_AT))
                >= Some(since.0 / 1_000)
        };
        self.read(queue, scope.filter(), 0, |delivery, letter| {
            if is_in_scope(delivery) { visit(letter) } else { ControlFlow::Continue(()) }
        })
        .await
    }

    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault> {
        if action == Action::Expire {
            return Err(Fault::input(
                "RabbitMQ cannot be told to expire a message; move or delete it instead",
            ));
        }
        let mut warnings = vec![READING_NOTE.to_owned()];
        let described = self.existing(&queue.name).await?;
        if !described.is_classic() && described.argument("delivery-limit").is_none() {
            warnings.push("keep the policy that lifts this queue's delivery limit: reads are still counted, and would count against a later limit".to_owned());
        }
        if passed_over >= MANY {
            warnings.push(format!("each batch reads again up to {passed_over} that the job leaves, so a low rate makes much work for the broker", passed_over = counted(passed_over, "message")));
        }
        if !action.may_destroy() {
            warnings.push("a message leaves the queue only once its copy is confirmed, so a crash between the two leaves it in both".to_owned());
        }
        Ok(Limits { warnings, can_archive: true })
    }

    fn duplicate_key(&self, id: i64) -> i64 {
        summary::duplicate_key(id)
    }

    fn batch_length(&self, items: &[Item]) -> usize {
        items.len()
    }

    async fn read_whole(
        &self,
        queue: &str,
        batch: &[Item],
        visit: Visitor<'_, (i64, Message)>,
    ) -> Result<(), Fault> {
        let (mut reading, mut wanted) = (self.open(queue).await?, Wanted::new(batch));
        while let Some(found) = wanted.next(&mut reading.hold).await? {
            if found
                .iter()
                .try_for_each(|(id, delivery)| {
                    visit((*id, contents::describe(delivery, *id, usize::MAX)))
                })
                .is_break()
            {
                break;
            }
        }
        reading.hold.release().await
    }

    async fn act(
        &self,
        queue: &QueueState,
        action: Action,
        batch: &[Item],
    ) -> Result<Acted, Fault> {
        // After a refusal the rest is not tried.
        let outcome = |done: HashSet<i64>, is_refused: bool| {
            let fates = batch.iter().filter_map(|item| match done.contains(&item.id) {
                true => Some((item.id, Fate::Done)),
                false => is_refused.then(|| (item.id, Fate::Left(REFUSED.into()))),
            });
            Acted::Each(fates.collect())
        };
        let mut outlet = None;
        if let Some(target) = batch.first().and_then(|item| item.target.as_ref()) {
            outlet = self.publisher.outlet(target).await?;
            if outlet.is_none() {
                return Ok(outcome(HashSet::default(), true));
            }
        }
        let (mut reading, mut wanted) = (self.open(&queue.name).await?, Wanted::new(batch));
        let (mut done, mut is_refused) = (HashSet::default(), false);
        while let Some(mut found) = wanted.next(&mut reading.hold).await? {
            if let Some(outlet) = &outlet {
                let copies = found.iter().map(|(id, Delivery { properties, data, .. })| Outgoing {
                    properties: match action {
                        Action::Replay => {
                            copy::for_replay(properties, outlet.user(), *id, clock::now())
                        }
                        _ => copy::for_one_queue(properties, outlet.user()),
                    },
                    body: data,
                });
                let arrived = outlet.publish(copies.collect()).await?;
                is_refused = arrived.contains(&false);
                found = found
                    .into_iter()
                    .zip(arrived)
                    .filter_map(|(message, has_arrived)| has_arrived.then_some(message))
                    .collect();
            }
            reading
                .hold
                .acknowledge(
                    &found.iter().map(|(_, delivery)| delivery.delivery_tag).collect::<Vec<_>>(),
                )
                .await?;
            done.extend(found.iter().map(|(id, _)| *id));
            if is_refused {
                break;
            }
        }
        reading.hold.release().await.map(|()| outcome(done, is_refused))
    }
}
