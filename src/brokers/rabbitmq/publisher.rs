//! Puts messages on one queue, and says which of them the queue has.

use std::sync::Arc;
use std::time::Duration;

use lapin::options::BasicPublishOptions;
use lapin::types::ShortString;
use lapin::{BasicProperties, Channel, Confirmation};
use tokio::time::Instant;

use super::catalog;
use super::connection::{Connection, OnDemand};
use super::management::Management;
use super::session::{Session, answer, short};
use crate::brokers::Fault;

pub const REFUSED: &str = "its target is full or gone, so it stays where it is";
/// How long a full queue's consumers are given to make room.
const ROOM_PATIENCE: Duration = Duration::from_secs(2);
const ROOM_POLL: Duration = Duration::from_millis(20);

/// It has its own connection, because a resource alarm blocks all of one that publishes.
pub struct Publisher {
    connection: OnDemand,
    management: Arc<Management>,
}

pub struct Outgoing<'a> {
    pub properties: BasicProperties,
    pub body: &'a [u8],
}

pub struct Outlet {
    session: Arc<Session>,
    channel: Channel,
    queue: ShortString,
    max_length: Option<u64>,
    /// The limit, and the mean size of a message that the queue last reported.
    max_bytes: Option<(u64, u64)>,
}

impl Publisher {
    pub fn new(connection: Arc<Connection>, management: Arc<Management>) -> Self {
        Self { connection: OnDemand::new(connection, "publisher"), management }
    }

    /// Nothing if there is no such queue.
    pub async fn outlet(&self, queue: &str) -> Result<Option<Outlet>, Fault> {
        let management = &self.management;
        let Some(target) = catalog::describe(management, queue).await? else { return Ok(None) };
        let session = self.connection.session().await?;
        check_alarm(&session)?;
        let channel = session.channel().await?;
        session.ask("ask for confirms", channel.confirm_select(Default::default())).await?;
        let limit = |key| target.limit(key).filter(|_| !target.is_stream());
        let mut max_bytes = None;
        if let Some(limit) = limit("max-length-bytes") {
            let reported = catalog::reported(management, &target.name).await?;
            let waiting = reported.messages.saturating_sub(reported.messages_unacknowledged);
            max_bytes = Some((limit, reported.message_bytes_ready.div_ceil(waiting.max(1))));
        }
        Ok(Some(Outlet {
            session,
            channel,
            queue: short(&target.name)?,
            max_length: limit("max-length"),
            max_bytes,
        }))
    }
}

fn check_alarm(session: &Session) -> Result<(), Fault> {
    if session.amqp.status().blocked() {
        return Err(Fault::outage(
            "the broker takes no messages during its memory or disk alarm; see `rabbitmq-diagnostics alarms`",
        ));
    }
    Ok(())
}

impl Outlet {
    pub fn user(&self) -> &str {
        &self.session.user
    }

    /// For each message, whether the queue has it.
    pub async fn publish(&self, mut messages: Vec<Outgoing<'_>>) -> Result<Vec<bool>, Fault> {
        let (total, mut arrived) = (messages.len(), Vec::new());
        while !messages.is_empty() && !arrived.contains(&false) {
            match self.room(&messages).await? {
                0 => break,
                room => arrived.extend(self.confirmed(messages.drain(..room).collect()).await?),
            }
        }
        arrived.resize(total, false);
        Ok(arrived)
    }

    /// How many of these fit. A full queue would confirm each, and drop its oldest message for it.
    async fn room(&self, messages: &[Outgoing<'_>]) -> Result<usize, Fault> {
        if self.max_length.is_none() && self.max_bytes.is_none() {
            return Ok(messages.len());
        }
        // The broker does not say how many bytes are waiting just now.
        let own_size = messages
            .iter()
            .map(|message| message.body.len())
            .sum::<usize>()
            .div_ceil(messages.len());
        let mean_size = self.max_bytes.map_or(0, |(_, reported)| reported.max(own_size as u64));
        let give_up_at = Instant::now() + ROOM_PATIENCE;
        loop {
            let (waiting, consumers) =
                self.session.count(&self.channel, self.queue.as_str()).await?;
            let mut bytes = waiting.saturating_mul(mean_size);
            let fitting = (waiting + 1..).zip(messages).take_while(|(length, message)| {
                bytes = bytes.saturating_add(message.body.len() as u64);
                self.max_length.is_none_or(|most| *length <= most)
                    && self.max_bytes.is_none_or(|(most, _)| bytes <= most)
            });
            let room = fitting.count();
            if room > 0 || consumers == 0 || Instant::now() > give_up_at {
                return Ok(room);
            }
            tokio::time::sleep(ROOM_POLL).await;
        }
    }

    /// The default exchange reaches this queue alone. Without `mandatory` it would confirm a message for a queue that is gone.
    async fn confirmed(&self, messages: Vec<Outgoing<'_>>) -> Result<Vec<bool>, Fault> {
        let (action, mandatory) = (
            format!("publish to {}", self.queue),
            BasicPublishOptions { mandatory: true, ..Default::default() },
        );
        let publishes = messages.into_iter().map(|Outgoing { properties, body }| {
            self.channel.basic_publish(
                ShortString::default(),
                self.queue.clone(),
                mandatory,
                body,
                properties,
            )
        });
        let mut pending = Vec::new();
        for publish in publishes {
            pending.push(answer(publish).await);
            if pending.last().is_some_and(Result::is_err) {
                break;
            }
        }
        let mut confirmations = Vec::new();
        // The earliest failure has the broker's reason, and the later ones only say that the channel is closed.
        for confirm in pending {
            let confirm = confirm.map_err(|failure| self.session.fault(failure, &action))?;
            let confirmation = self.session.ask(&action, confirm).await;
            confirmations
                .push(confirmation.or_else(|fault| check_alarm(&self.session).and(Err(fault)))?);
        }
        // The library cannot tell which message a return is for.
        let has_return = confirmations
            .iter()
            .any(|it| matches!(it, Confirmation::Ack(Some(_)) | Confirmation::Nack(Some(_))));
        Ok(confirmations.iter().map(|confirmation| confirmation.is_ack() && !has_return).collect())
    }
}
