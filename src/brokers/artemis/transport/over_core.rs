//! Messages over Core: exact, and with their types.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use crate::brokers::Fault;
use crate::brokers::artemis::connection::{Connection, Link};
use crate::brokers::artemis::core::session::Session;
use crate::brokers::artemis::core::{self, contents, message};
use crate::brokers::artemis::dlq::summary;
use crate::brokers::artemis::headers::{CorrelationHeaders, Fields};
use crate::brokers::repair::{Browsed, MessageTransport, Page};
use crate::clock;
use crate::model::message::{Message, Transport};
use crate::model::repair::QueueState;

/// In a list.
const LARGEST_BODY: usize = 32 << 10;
const LEFT_OUT: &str = "a large body is left out of a list; ask for this message by its id";
const TOO_LARGE: &str = "the body is over 32 MiB or cannot be inflated, so brokerscope does not hold it; use a client of the broker";
/// Newer brokers refuse a frame of over 128 KiB, and drop the connection.
const LARGEST_ENVELOPE: usize = 100 << 10;

pub struct OverCore {
    connection: Arc<Connection>,
    link: Arc<Link>,
    /// A session can have only one large message under way.
    sending: OnceCell<Session>,
}

impl OverCore {
    pub fn new(connection: Arc<Connection>, link: Arc<Link>) -> Self {
        Self { connection, link, sending: OnceCell::new() }
    }

    pub async fn scan(
        &self,
        queue: &str,
        filter: Option<&str>,
        with_bodies: bool,
        mut visit: impl FnMut(&message::Message, Fields) -> core::Result<ControlFlow<()>>,
    ) -> Result<(), Fault> {
        let session = if with_bodies { &self.link.with_bodies } else { &self.link.browsing };
        let (custom, mut outcome) = (CorrelationHeaders::default(), Ok(()));
        let scanned = session.scan(queue, filter, |arrival| {
            let flow = Fields::from_message(&arrival.message, &custom)
                .and_then(|fields| visit(&arrival.message, fields));
            flow.unwrap_or_else(|error| {
                outcome = Err(error);
                ControlFlow::Break(())
            })
        });
        let scanned = scanned.await.and(outcome);
        scanned.map_err(|error| {
            self.connection.fault(&error, &format!("browse {queue:?}"), "browse on its address")
        })
    }

    pub fn describe(
        &self,
        source: &message::Message,
        fields: Fields,
        is_listed: bool,
    ) -> core::Result<Browsed> {
        let mut message = contents::read(source)?;
        message.node = Some(self.connection.endpoint.to_string());
        message.transport = Some(Transport::Core);
        message.message_id = fields.own_id().map(|id| id.shown().to_string());
        match source.plain_body() {
            Ok(body) if !is_listed || body.len() <= LARGEST_BODY => {
                contents::set_body(&mut message, &body)
            }
            _ => message.note_truncation(if is_listed { LEFT_OUT } else { TOO_LARGE }),
        }
        Ok((message, summary::of(fields, self.link.node_hash)))
    }
}

#[async_trait]
impl MessageTransport for OverCore {
    fn kind(&self) -> Transport {
        Transport::Core
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, Fault> {
        let (mut found, mut to_skip) = (Vec::new(), page.offset);
        let scanned = self.scan(queue, page.filter.as_deref(), false, |source, fields| {
            match to_skip.checked_sub(1) {
                Some(rest) => to_skip = rest,
                None => found.push(self.describe(source, fields, true)?),
            }
            Ok(if found.len() < page.limit {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            })
        });
        scanned.await.map(|()| found)
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        super::check(message)
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, Fault> {
        let mut found = None;
        let scanned = self.scan(queue, None, true, |source, fields| {
            if fields.broker_id != id {
                return Ok(ControlFlow::Continue(()));
            }
            found = Some(self.describe(source, fields, false)?);
            Ok(ControlFlow::Break(()))
        });
        scanned.await.map(|()| found)
    }

    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), Fault> {
        let address = format!("{}::{}", queue.address, queue.name);
        let (envelope, body) =
            contents::write(message, &address, clock::now()).map_err(Fault::input)?;
        if envelope.len() > LARGEST_ENVELOPE {
            return Err(Fault::input("the headers take over 100 KiB; put long values in the body"));
        }
        let sent = async {
            let session = self.sending.get_or_try_init(|| {
                Session::open(&self.link.client, &self.connection.login, false)
            });
            session.await?.send(&envelope, &body).await
        };
        sent.await.map_err(|error| {
            self.connection.fault(
                &error,
                &format!("send to {:?}", queue.name),
                "send on its address",
            )
        })
    }
}
