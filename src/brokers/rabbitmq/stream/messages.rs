//! Reads a stream by offset, which changes nothing in it, and appends to one.

use std::sync::Arc;

use async_trait::async_trait;

use super::StreamTopology;
use super::client::Client;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::contents::{LARGEST_BODY, set_body};
use crate::brokers::repair::{Browsed, MessageTransport, Page, SendOutcome, send_in_turn};
use crate::model::message::{Message, Transport};
use crate::model::repair::{MessageSummary, QueueState};
use crate::model::topology::Role;
use crate::model::{Name, Timestamp};
use crate::protocols::rabbit_stream::message;

const NOT_INFLATED: &str = "its batch is compressed otherwise than with gzip, or is over 32 MiB; read it with a stream client";

pub struct OverStream {
    node: Name,
    stream_topology: Arc<StreamTopology>,
    /// The connection that is reused for all the messages of one request.
    producer: tokio::sync::Mutex<Option<Client>>,
}

impl OverStream {
    pub fn new(node: Name, stream_topology: Arc<StreamTopology>) -> Self {
        Self { node, stream_topology, producer: Default::default() }
    }

    async fn read(
        &self,
        stream: &str,
        offset: u64,
        limit: usize,
        largest_body: usize,
    ) -> Result<Vec<Browsed>, BrokerError> {
        let mut client = self.stream_topology.connect(stream, Role::Consumer).await?;
        let mut browsed = Vec::new();
        let read = client.read(stream, offset, |offset, written_at, bytes| {
            let mut message = Message::default();
            match bytes {
                Some(bytes) => {
                    // A client may put any bytes in a stream.
                    let body;
                    (message, body) =
                        message::decode(bytes.clone()).unwrap_or((message, bytes.to_vec()));
                    set_body(&mut message, &body, largest_body);
                }
                None => message.note_truncation(NOT_INFLATED),
            }
            message.timestamp.get_or_insert_with(|| Timestamp::from_millis(written_at).to_iso());
            let id = Some(offset.to_string());
            let node = Some(self.node.to_string());
            let transport = Some(Transport::Stream);
            browsed.push((
                Message { id, node, transport, ..message },
                MessageSummary { id: offset as i64, ..MessageSummary::default() },
            ));
            browsed.len() < limit
        });
        read.await?;
        client.close().await;
        Ok(browsed)
    }

    async fn send_one(&self, queue: &QueueState, message: &Message) -> Result<(), BrokerError> {
        let bytes = message::encode(message).map_err(BrokerError::input)?;
        let mut kept = self.producer.lock().await;
        let mut client = match kept.take() {
            Some(client) => client,
            None => {
                let mut client = self.stream_topology.connect(&queue.name, Role::Producer).await?;
                client.declare_publisher(&queue.name).await.map(|()| client)?
            }
        };
        client.publish(&bytes).await.map(|()| *kept = Some(client))
    }
}

impl Drop for OverStream {
    fn drop(&mut self) {
        if let Some(client) = self.producer.get_mut().take() {
            tokio::spawn(client.close());
        }
    }
}

#[async_trait]
impl MessageTransport for OverStream {
    fn kind(&self) -> Transport {
        Transport::Stream
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError> {
        self.read(queue, page.offset as u64, page.limit, LARGEST_BODY).await
    }

    fn next_offset(&self, _: &Page, last: &MessageSummary) -> usize {
        (last.id as usize).saturating_add(1)
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        message::encode(message).map(drop)
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, BrokerError> {
        let Ok(offset) = u64::try_from(id) else { return Ok(None) };
        Ok(self
            .read(queue, offset, 1, usize::MAX)
            .await?
            .pop()
            .filter(|(_, summary)| summary.id == id))
    }

    async fn send_all(&self, queue: &QueueState, messages: &[Message]) -> Vec<SendOutcome> {
        send_in_turn(messages, |message| self.send_one(queue, message)).await
    }
}
