//! Messages over the broker's own port: exact, and with their types. AMQP messages go over AMQP.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, OnceCell};

use crate::brokers::BrokerError;
use crate::brokers::artemis::connection::{Connection, Link};
use crate::brokers::artemis::core::contents;
use crate::brokers::artemis::core::session::Session;
use crate::brokers::artemis::scan::Scanner;
use crate::brokers::artemis::{amqp, listing};
use crate::brokers::repair::{Browsed, MessageTransport, Page};
use crate::clock;
use crate::model::message::{Message, Transport};
use crate::model::repair::QueueState;

/// Newer brokers refuse a frame of over 128 KiB, and drop the connection.
const LARGEST_ENVELOPE: usize = 100 << 10;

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

    async fn send_core(
        &self,
        target: &str,
        queue: &str,
        message: &Message,
    ) -> Result<(), BrokerError> {
        let (envelope, body) =
            contents::write(message, target, clock::now()).map_err(BrokerError::input)?;
        if envelope.len() > LARGEST_ENVELOPE {
            return Err(BrokerError::input("the headers take over 100 KiB")
                .with_remedy("put long values in the body"));
        }
        let sent = async {
            let session = self.sending.get_or_try_init(async || {
                Session::open(&self.link.client, &self.connection.login.current(), false).await
            });
            session.await?.send(&envelope, &body).await
        };
        sent.await.map_err(|error| self.connection.send_error(&error, queue))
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

    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), BrokerError> {
        // The acceptor strips a prefix once, so an address that really has it needs it twice.
        let prefix = self.connection.stripped_prefix(&queue.address).await?;
        let target = format!("{prefix}{}::{}", queue.address, queue.name);
        match message.amqp {
            Some(_) => self.send_amqp(target, &queue.name, message).await,
            None => self.send_core(&target, &queue.name, message).await,
        }
    }
}
