//! A consumer or browser: credit, acknowledgements, and large messages.
//!
//! A marker is the broker's answer to a forced delivery, and shows that a delivery pass has ended.
//! A pass also ends when the socket is full, so each marker says whether other traffic on the
//! connection may have cut its pass short.

use crate::protocols::core::packet::TemporaryQueue;
use bytes::BytesMut;

use super::client::{Delivery, Inbox};
use super::session::{FIRST_CONSUMER_ID, Session};
use crate::model::Timestamp;
use crate::protocols::core::message::{Kind, MAX_BODY, Message, OBJECT_START};
use crate::protocols::core::packet::{Outgoing, Part};
use crate::protocols::core::{CoreError, Result};

/// Other traffic of this size may have filled the socket. The broker delivers nothing while its
/// socket is full, which lasts until under 32 KiB wait, and its own overhead for small frames can
/// be half of that.
const CROWDING_BYTES: u64 = 16 << 10;

#[derive(Debug)]
pub struct Arrival {
    pub message: Message,
    pub at: Timestamp,
    /// The size of the message's first frame.
    pub size: usize,
}

#[derive(Debug)]
pub enum Received {
    Message(Arrival),
    /// The broker has made a delivery pass since [`Consumer::request_marker`].
    Marker {
        /// Other traffic on the connection may have cut the pass short, even to nothing.
        was_crowded: bool,
    },
}

#[derive(Debug)]
struct LargeMessage {
    arrival: Arrival,
    /// Missing when only headers are wanted, or the body is too large to hold.
    body: Option<BytesMut>,
    kept: Kept,
}

/// How much of a large message's body a consumer keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kept {
    /// The message is handed over as soon as its headers arrive.
    Nothing,
    Start,
    /// All of the body, or nothing if it has more than so many bytes.
    UpTo(usize),
}

#[derive(Debug)]
pub struct Consumer {
    session: Session,
    id: i64,
    inbox: Inbox,
    owned_queue: Option<String>,
    is_attached: bool,
    /// Credit used since it was last returned.
    spent: usize,
    /// The newest message that has arrived in full and is not acknowledged.
    unacknowledged: Option<i64>,
    large: Option<LargeMessage>,
    /// See [`Self::limit_large_bodies`].
    body_limit: Option<usize>,
    markers_due: usize,
    /// The offset that the next frame would have if only this consumer's frames had arrived since
    /// the last marker request.
    offset_if_alone: u64,
}

impl Consumer {
    pub(super) fn new(session: &Session, owned_queue: Option<&str>) -> Self {
        let id = FIRST_CONSUMER_ID + session.client().next_id();
        Self {
            session: session.clone(),
            id,
            inbox: session.client().open_inbox(id),
            owned_queue: owned_queue.map(str::to_owned),
            is_attached: false,
            spent: 0,
            unacknowledged: None,
            large: None,
            body_limit: None,
            markers_due: 0,
            offset_if_alone: 0,
        }
    }

    pub(super) async fn attach(
        &mut self,
        queue: &str,
        filter: Option<&str>,
        browse_only: bool,
    ) -> Result<()> {
        // Set before the request, so that `drop` closes the consumer even if this is cancelled.
        self.is_attached = true;
        let created = self
            .session
            .ask(Outgoing::CreateConsumer { id: self.id, queue, filter, browse_only })
            .await;
        self.is_attached = created.is_ok();
        created
    }

    pub fn grant(&self, bytes: usize) {
        // Zero would reset the balance.
        if bytes > 0 {
            self.session.tell(Outgoing::Credit {
                consumer: self.id,
                bytes: i32::try_from(bytes).unwrap_or(i32::MAX),
            });
        }
    }

    /// From now on, keeps only the start of a large object message, and no other large body of over
    /// `limit` bytes.
    pub fn limit_large_bodies(&mut self, limit: usize) {
        self.body_limit = Some(limit);
    }

    fn kept_of(&self, large: &Message) -> Kept {
        match self.body_limit {
            _ if !self.session.wants_bodies() => Kept::Nothing,
            None => Kept::UpTo(MAX_BODY),
            Some(_) if large.kind() == Some(Kind::Object) => Kept::Start,
            Some(0) => Kept::Nothing,
            Some(limit) => Kept::UpTo(limit),
        }
    }

    pub fn revoke_credit(&self) {
        self.session.tell(Outgoing::Credit { consumer: self.id, bytes: 0 });
    }

    pub fn take_spent(&mut self) -> usize {
        std::mem::take(&mut self.spent)
    }

    /// Acknowledges all that has been received, and returns the credit that it used.
    pub fn settle(&mut self) {
        if let Some(message) = self.unacknowledged.take() {
            self.session.tell(Outgoing::Acknowledge { consumer: self.id, message });
        }
        let spent = self.take_spent();
        self.grant(spent);
    }

    pub fn request_marker(&mut self) {
        self.markers_due += 1;
        self.offset_if_alone = self.session.client().received();
        self.session.tell(Outgoing::ForceDelivery { consumer: self.id, sequence: 0 });
    }

    pub fn is_within_large_message(&self) -> bool {
        self.large.is_some()
    }

    /// Waits for the next message or marker. Nothing is lost if the wait is cancelled.
    pub async fn next(&mut self) -> Result<Received> {
        loop {
            if let Some(received) = self.next_frame().await? {
                return Ok(received);
            }
        }
    }

    /// The next message or marker that has already arrived.
    pub fn try_next(&mut self) -> Result<Option<Received>> {
        while let Ok(delivery) = self.inbox.deliveries.try_recv() {
            if let Some(received) = self.accept(delivery)? {
                return Ok(Some(received));
            }
        }
        Ok(None)
    }

    /// Waits for the next frame, which may be only a part of a large message.
    pub async fn next_frame(&mut self) -> Result<Option<Received>> {
        match self.inbox.deliveries.recv().await {
            Some(delivery) => self.accept(delivery),
            None => Err(self.session.client().failed().await),
        }
    }

    /// Like [`Self::next`], with a timeout. For when the broker owes us a marker or a reply.
    pub async fn next_in_time(&mut self) -> Result<Received> {
        self.session.client().clone().in_time(self.next()).await?
    }

    fn accept(&mut self, delivery: Delivery) -> Result<Option<Received>> {
        self.inbox.mark_read(&delivery);
        let Delivery { part, cost, arrived_at: at, offset } = delivery;
        let crowding = offset.checked_sub(self.offset_if_alone);
        self.offset_if_alone += crowding.map_or(0, |_| cost as u64);

        let to_hand_over = match part {
            Part::ConsumerClosed => return Err(CoreError::ConsumerClosed),
            Part::Whole(message) if self.markers_due > 0 && is_marker(&message) => {
                self.markers_due -= 1;
                let was_crowded = crowding.is_none_or(|bytes| bytes >= CROWDING_BYTES);
                return Ok(Some(Received::Marker { was_crowded }));
            }
            Part::Whole(message) => {
                self.unacknowledged = Some(message.headers()?.message_id);
                Some(Arrival { message, at, size: cost })
            }
            Part::LargeStart(message) => {
                let kept = self.kept_of(&message);
                let headers_only = (kept == Kept::Nothing).then(|| Arrival {
                    message: message.clone(),
                    at,
                    size: cost,
                });
                let body = (kept != Kept::Nothing).then(BytesMut::new);
                let arrival = Arrival { message, at, size: cost };
                self.large = Some(LargeMessage { arrival, body, kept });
                headers_only
            }
            Part::Chunk { bytes, is_last } => {
                let large =
                    self.large.as_mut().ok_or(CoreError::Malformed("a chunk of no message"))?;
                large.add(&bytes);
                match self.large.take_if(|_| is_last) {
                    Some(LargeMessage { mut arrival, body, kept }) => {
                        self.unacknowledged = Some(arrival.message.headers()?.message_id);
                        arrival.message.body = body.map(BytesMut::freeze);
                        (kept != Kept::Nothing).then_some(arrival)
                    }
                    None => None,
                }
            }
        };
        self.spent += cost;
        Ok(to_hand_over.map(Received::Message))
    }
}

impl LargeMessage {
    fn add(&mut self, chunk: &[u8]) {
        let Some(body) = &mut self.body else { return };
        match self.kept {
            Kept::UpTo(limit) if body.len() + chunk.len() > limit => self.body = None,
            Kept::Start if body.len() >= OBJECT_START => {}
            _ => body.extend_from_slice(chunk),
        }
    }
}

fn is_marker(message: &Message) -> bool {
    message.property("_hornetq.forced.delivery.seq").is_some()
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.session.client().close_inbox(self.id);
        if self.is_attached {
            drop(self.session.ask(Outgoing::CloseConsumer { id: self.id }));
        }
        if let Some(name) = &self.owned_queue {
            drop(self.session.ask(Outgoing::DeleteQueue { name }));
        }
    }
}

impl Session {
    /// Makes a queue and consumes from it. The queue is deleted when the consumer is dropped.
    pub async fn subscribe(&self, queue: TemporaryQueue<'_>, window: usize) -> Result<Consumer> {
        let mut consumer = Consumer::new(self, Some(queue.name));
        self.ask(Outgoing::CreateQueue(queue)).await?;
        consumer.attach(queue.name, None, false).await?;
        consumer.grant(window);
        Ok(consumer)
    }
}
