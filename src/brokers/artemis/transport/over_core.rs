//! Messages over the broker's own port: exact, and with their types. AMQP messages go over AMQP.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::{TryFutureExt, join_all};
use tokio::sync::{Mutex, OnceCell};

use crate::brokers::BrokerError;
use crate::brokers::artemis::connection::{Connection, Link};
use crate::brokers::artemis::core::contents;
use crate::brokers::artemis::core::session::Session;
use crate::brokers::artemis::scan::Scanner;
use crate::brokers::artemis::{amqp, listing};
use crate::brokers::repair::{Browsed, MessageTransport, Page, SendOutcome};
use crate::clock;
use crate::model::message::{Message, Transport};
use crate::model::repair::QueueState;

/// Newer brokers refuse a frame of over 128 KiB, and drop the connection.
const LARGEST_ENVELOPE: usize = 100 << 10;

/// The most sends that wait for an answer, and so the most that a failure leaves in doubt.
const MAX_UNANSWERED: usize = 30;

pub struct OverCore {
    connection: Arc<Connection>,
    link: Arc<Link>,
    /// A session can have only one large message under way.
    sending: OnceCell<Session>,
    amqp_target: Mutex<Option<AmqpTarget>>,
}

struct AmqpTarget {
    address: String,
    is_multicast: bool,
    sender: crate::brokers::amqp10::Sender,
}

impl OverCore {
    pub fn new(connection: Arc<Connection>, link: Arc<Link>) -> Self {
        Self { connection, link, sending: OnceCell::new(), amqp_target: Mutex::default() }
    }

    /// Sends a message at once, and returns the wait for the broker's answer.
    fn send_core(
        &self,
        session: &Session,
        target: &str,
        queue: &str,
        message: &Message,
    ) -> Result<impl Future<Output = Result<(), BrokerError>>, BrokerError> {
        let (envelope, body) =
            contents::write(message, target, clock::now()).map_err(BrokerError::input)?;
        if envelope.len() > LARGEST_ENVELOPE {
            return Err(BrokerError::input("the headers take over 100 KiB")
                .with_remedy("put long values in the body"));
        }
        let stored = session.send(&envelope, &body);
        Ok(stored.map_err(move |error| self.connection.send_error(&error, queue)))
    }

    async fn sending_session(&self, queue: &str) -> Result<&Session, BrokerError> {
        let session = self.sending.get_or_try_init(async || {
            Session::open(&self.link.client, &self.connection.login.current(), false).await
        });
        session.await.map_err(|error| self.connection.send_error(&error, queue))
    }

    /// Sends one AMQP message, or some Core messages without waiting for each answer in turn. The
    /// broker takes them in order.
    async fn send_run(
        &self,
        target: &str,
        queue: &str,
        run: &[Message],
    ) -> Vec<Result<(), BrokerError>> {
        if run[0].amqp.is_some() {
            return vec![self.send_amqp(target.to_owned(), queue, &run[0]).await];
        }
        match self.sending_session(queue).await {
            Ok(session) => {
                let sent =
                    Vec::from_iter(run.iter().map(|it| self.send_core(session, target, queue, it)));
                join_all(sent.into_iter().map(|stored| async move { stored?.await })).await
            }
            Err(error) => vec![Err(error)],
        }
    }

    async fn send_amqp(
        &self,
        address: String,
        queue: &str,
        message: &Message,
    ) -> Result<(), BrokerError> {
        let failure = |error| self.connection.send_error(&error, queue);
        let mut slot = self.amqp_target.lock().await;
        let mut target = match slot.take().filter(|known| known.address == address) {
            Some(known) => known,
            None => {
                let row = listing::row_named(&self.link, queue).await.map_err(failure)?;
                AmqpTarget {
                    is_multicast: row.is_some_and(|it| it.routing_type == "MULTICAST"),
                    sender: self.connection.send_over_amqp(&address, queue).await?,
                    address,
                }
            }
        };

        let message = amqp::contents::routable(message, target.is_multicast);
        let bytes = amqp::contents::write(&message, clock::now()).map_err(BrokerError::input)?;
        target.sender.send(bytes.into()).await.map_err(|error| failure(error.into()))?;
        *slot = Some(target);
        Ok(())
    }
}

#[async_trait]
impl MessageTransport for OverCore {
    fn kind(&self) -> Transport {
        let has_sent_amqp = self.amqp_target.try_lock().is_ok_and(|target| target.is_some());
        if has_sent_amqp { Transport::Amqp } else { Transport::Core }
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError> {
        Scanner::new(self.connection.clone()).page(queue, page).await
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        match &message.amqp {
            Some(_) => amqp::contents::write(message, clock::now()).map(drop),
            None => super::check(message),
        }
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, BrokerError> {
        Scanner::new(self.connection.clone()).message(queue, id).await
    }

    async fn send_all(&self, queue: &QueueState, messages: &[Message]) -> Vec<SendOutcome> {
        // The acceptor strips a prefix once, so an address that really has it needs it twice.
        let target = match self.connection.stripped_prefix(&queue.address).await {
            Ok(prefix) => format!("{prefix}{}::{}", queue.address, queue.name),
            Err(error) => return vec![Err(error)],
        };
        let mut outcomes = Vec::new();
        for run in messages.chunk_by(|left, right| left.amqp.is_none() && right.amqp.is_none()) {
            for run in run.chunks(MAX_UNANSWERED) {
                let sent = self.send_run(&target, &queue.name, run).await;
                let has_failed = sent.iter().any(Result::is_err);
                outcomes.extend(sent.into_iter().map(|outcome| outcome.map(|()| None)));
                if has_failed {
                    return outcomes;
                }
            }
        }
        outcomes
    }
}
