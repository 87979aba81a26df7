//! Finds the messages that a job must leave alone, because AMQP 0-9-1 does not show them whole.
//!
//! A preview reads the queue a second time, over AMQP 1.0. Where that is not possible, the
//! protocols of the broker's clients tell whether such messages are to be expected.

use std::time::Duration;

use foldhash::HashSet;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use tokio::time::timeout;

use super::conversion::{self, NOT_WHOLE, ReplyAddresses};
use super::taker::Taker;
use super::{RabbitDlq, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::amqp10::{CLIENT_ID_PREFIX, Client, Error, Receiver};
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::session::{CONNECT_TIMEOUT, Session, open_socket};
use crate::brokers::rabbitmq::stats::Attached;
use crate::model::Name;
use crate::model::repair::Item;
use crate::model::text::printable;
use crate::protocols::amqp10::message::Message;

/// After this much silence, check whether another client has taken the remaining messages.
const SILENCE: Duration = Duration::from_millis(250);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);
const RETURN_TIMEOUT: Duration = Duration::from_secs(5);
const UNCHECKED: &str = "it may have been sent over AMQP 1.0, with parts that a copy over AMQP 0-9-1 could lose, and it could not be read over AMQP 1.0 to check that; plan the job again, or move it with an AMQP 1.0 shovel";

/// The identities of the messages that were read.
#[derive(Default)]
struct Findings {
    whole: HashSet<u64>,
    lacking: HashSet<u64>,
}

impl RabbitDlq {
    /// The preview's items that must stay in the queue, each with the reason. Call this after the
    /// preview's scan, whose extent it uses.
    pub(super) async fn find_lossy(
        &self,
        name: &Name,
        items: &[&Item],
    ) -> Result<Vec<(i64, Name)>, BrokerError> {
        if items.is_empty() || !self.lookup.management.facts().await?.is_at_least([4, 0]) {
            return Ok(Vec::new());
        }

        let _turn = self.lock_queue(name).await;
        let queue = self.admit(name).await?;
        let mut findings = Findings::default();
        // An AMQP 1.0 reader is a consumer: it would delete an auto-delete queue by leaving, or
        // take the place of a single active consumer.
        let may_consume = !queue.auto_delete && !read_safety::has_single_consumer(&queue);
        if let Some(extent) = self.last_scan(name).filter(|it| may_consume && !it.breaks_conversion)
        {
            let session = self.reader.session().await?;
            let _own = self.own_reads.begin(name, &session.user);
            let taker = Taker::open(session.clone(), self.counter.clone(), queue.clone()).await?;
            self.read_again(&session, &taker, extent.count, &mut findings).await?;
        }

        let Findings { whole, lacking } = findings;
        let is_in =
            |set: &HashSet<u64>, item: &Item| item.identity.is_some_and(|it| set.contains(&it));
        let has_unchecked = items.iter().any(|item| !is_in(&whole, item));
        let reason = match has_unchecked {
            _ if !lacking.is_empty() => Name::from(NOT_WHOLE),
            true if self.expects_amqp10(&queue).await? => Name::from(UNCHECKED),
            _ => return Ok(Vec::new()),
        };
        let staying = items.iter().filter(|item| is_in(&lacking, item) || !is_in(&whole, item));
        Ok(staying.map(|item| (item.id, reason.clone())).collect())
    }

    /// Reads the first `count` messages over AMQP 1.0, as far as the broker allows, and requeues
    /// them.
    async fn read_again(
        &self,
        session: &Session,
        taker: &Taker,
        count: u64,
        findings: &mut Findings,
    ) -> Result<(), BrokerError> {
        let addresses = match self.lookup.management.facts().await?.is_at_least([4, 2]) {
            true => ReplyAddresses::Translated,
            false => ReplyAddresses::Unchanged,
        };
        let before = taker.count().await?;
        let count = count.min(before.ready);
        let outcome = match timeout(CONNECT_TIMEOUT, self.attach(session, &taker.queue.name)).await
        {
            Ok(Ok(receiver)) => receive(receiver, taker, count, addresses, findings).await,
            Ok(Err(error)) => Err(error),
            Err(_) => Err(Error::Timeout),
        };
        if let Err(error) = outcome {
            let name = printable(&taker.queue.name);
            let error = printable(&error.to_string());
            tracing::warn!("cannot read {name} over AMQP 1.0: {error}");
        }
        // The broker requeues the messages as it drops the consumer.
        taker.await_count(RETURN_TIMEOUT, |count| count.consumers <= before.consumers).await?;
        taker.close().await
    }

    async fn attach(&self, session: &Session, queue: &str) -> Result<Receiver, Error> {
        let cluster = &self.connection.cluster;
        let node = cluster.nodes.iter().find(|node| node.endpoint == session.endpoint);
        let credentials = self.connection.credentials(node.ok_or(Error::Closed)?).await;
        let login = &credentials.map_err(|error| Error::Broken(error.to_string()))?.login;
        let socket = open_socket(&session.endpoint, self.connection.tls.clone()).await;
        let socket = socket.map_err(|error| Error::Broken(error.to_string()))?;
        let hostname = Some(format!("vhost:{}", cluster.vhost));
        let client = Client::open(socket, login, hostname, Duration::ZERO).await?;
        let address = format!("/queues/{}", utf8_percent_encode(queue, NON_ALPHANUMERIC));
        client.ok_or(Error::Closed)?.receive_unsettled(&address).await
    }

    /// Whether an application on this virtual host uses AMQP 1.0, and could be a consumer of this
    /// queue's messages.
    pub(super) async fn expects_amqp10(&self, queue: &Queue) -> Result<bool, BrokerError> {
        let management = &self.lookup.management;
        if !management.facts().await?.is_at_least([4, 0]) {
            return Ok(false);
        }
        let path = ["vhosts", &management.vhost, "connections"];
        let connections: Option<Vec<Json>> =
            management.find(&path, &[("columns", "protocol,container_id")]).await?;
        let speaks_amqp10 = |connection: &Json| {
            let text = |key: &str| connection[key].as_str().unwrap_or_default();
            text("protocol").ends_with("AMQP 1-0")
                && !text("container_id").starts_with(CLIENT_ID_PREFIX)
        };
        if !connections.iter().flatten().any(speaks_amqp10) {
            return Ok(false);
        }
        // The broker lists only AMQP 0-9-1 consumers, which never see a message's AMQP 1.0 parts.
        // So look for an origin that has an unlisted consumer, or no consumer.
        let listed: Vec<Attached> =
            management.list("consumers", &[("columns", "queue.name")]).await.unwrap_or_default();
        let origins = self.discovery.feeders(&queue.name);
        for origin in &origins {
            let Some(origin) = self.lookup.queue(&origin.name).await? else { continue };
            let consumers = self.counter.observe(&origin).await?.unwrap_or_default().consumers;
            let listed = listed.iter().filter(|it| it.queue.name == origin.name).count() as u64;
            if consumers == 0 || listed < consumers {
                return Ok(true);
            }
        }
        Ok(origins.is_empty())
    }
}

async fn receive(
    mut receiver: Receiver,
    taker: &Taker,
    count: u64,
    addresses: ReplyAddresses,
    findings: &mut Findings,
) -> Result<(), Error> {
    receiver.set_credit(count as u32);
    let mut received = 0;
    let mut silence = Duration::ZERO;
    while received < count {
        let Ok(frame) = timeout(SILENCE, receiver.next_frame()).await else {
            silence += SILENCE;
            let is_empty = taker.count().await.is_ok_and(|count| count.ready == 0);
            match silence {
                _ if silence >= SILENCE_TIMEOUT => return Err(Error::Timeout),
                // Messages that have left the queue may still be on their way.
                _ if is_empty && silence >= SILENCE * 8 => break,
                _ => continue,
            }
        };
        silence = Duration::ZERO;
        if let Some(delivery) = frame? {
            received += 1;
            let message = Message::read(&delivery.bytes);
            let is_whole = conversion::survives_round_trip(&message, addresses);
            let found = if is_whole { &mut findings.whole } else { &mut findings.lacking };
            found.insert(conversion::identity(&message, addresses));
        }
    }
    Ok(())
}
