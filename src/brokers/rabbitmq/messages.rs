//! Browses and sends whole messages: over AMQP for a queue, and over the Stream protocol for a stream.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::OnceCell;

use super::contents::{self, LARGEST_BODY};
use super::dlq::{READING_NOTE, RabbitDlq, copy};
use super::publisher::{Outgoing, Outlet, Publisher};
use super::stream::{Locator, OverStream};
use crate::brokers::Fault;
use crate::brokers::repair::{Browsed, MessageTransport, Page, Transports};
use crate::model::Name;
use crate::model::message::{Message, Transport};
use crate::model::repair::QueueState;
use crate::model::survey::QueueKind;
use crate::model::text::printable;

pub struct Messages {
    pub node: Name,
    pub queues: Arc<RabbitDlq>,
    pub publisher: Arc<Publisher>,
    pub streams: Arc<Locator>,
}

impl Transports for Messages {
    fn choose(&self, queue: &QueueState, _: usize) -> Result<Arc<dyn MessageTransport>, Fault> {
        Ok(match queue.kind {
            QueueKind::Stream => Arc::new(OverStream::new(self.node.clone(), self.streams.clone())),
            _ => Arc::new(OverAmqp {
                node: self.node.clone(),
                queues: self.queues.clone(),
                publisher: self.publisher.clone(),
                outlet: OnceCell::new(),
            }),
        })
    }

    fn read_cost(&self) -> Option<&'static str> {
        Some(READING_NOTE)
    }
}

struct OverAmqp {
    node: Name,
    queues: Arc<RabbitDlq>,
    publisher: Arc<Publisher>,
    /// For all the messages of one request.
    outlet: OnceCell<Option<Outlet>>,
}

impl OverAmqp {
    fn describe(
        &self,
        delivery: &lapin::message::Delivery,
        id: i64,
        largest_body: usize,
    ) -> Message {
        Message {
            node: Some(self.node.to_string()),
            ..contents::describe(delivery, id, largest_body)
        }
    }
}

#[async_trait]
impl MessageTransport for OverAmqp {
    fn kind(&self) -> Transport {
        Transport::Amqp
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, Fault> {
        let (mut browsed, mut to_skip) = (Vec::new(), page.offset);
        let read = self.queues.read(
            queue,
            page.filter.as_deref(),
            page.offset.saturating_add(page.limit),
            |delivery, letter| {
                match to_skip.checked_sub(1) {
                    Some(rest) => to_skip = rest,
                    None => {
                        browsed.push((self.describe(delivery, letter.id, LARGEST_BODY), letter))
                    }
                }
                if browsed.len() < page.limit {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            },
        );
        read.await.map(|()| browsed)
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        contents::properties(message).map(drop)
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, Fault> {
        let mut found = None;
        let read = self.queues.read(queue, None, 0, |delivery, letter| {
            found = (letter.id == id).then(|| (self.describe(delivery, id, usize::MAX), letter));
            if found.is_none() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        read.await.map(|()| found)
    }

    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), Fault> {
        let (properties, body) = (
            contents::properties(message).map_err(Fault::input)?,
            message.body_bytes().map_err(Fault::input)?,
        );
        if let Some(outlet) =
            self.outlet.get_or_try_init(|| self.publisher.outlet(&queue.name)).await?
        {
            let properties = copy::for_one_queue(&properties, outlet.user());
            if outlet.publish(vec![Outgoing { properties, body: &body }]).await? == [true] {
                return Ok(());
            }
        }
        Err(Fault::outage(format!(
            "{} is full or gone, and did not take the message; make room in it",
            printable(&queue.name)
        )))
    }
}
