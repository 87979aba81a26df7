//! A logged-in session: temporary queues, consumers and sending.

use std::sync::Arc;

use super::client::Client;
use crate::config::{Login, Secret};
use crate::protocols::core::Result;
use crate::protocols::core::message::BODY_OFFSET;
use crate::protocols::core::packet::{self, Outgoing};
use crate::protocols::core::wire::Writer;

/// Our consumers' ids start here, so that a filter can tell our deliveries from an application's.
pub const FIRST_CONSUMER_ID: i64 = 0x6273 << 48;
/// Newer brokers refuse a frame of over 128 KiB.
const SEND_CHUNK: usize = 100 << 10;

#[derive(Debug)]
struct Channel {
    client: Client,
    id: i64,
    with_bodies: bool,
}

impl Drop for Channel {
    fn drop(&mut self) {
        drop(self.client.ask(self.id, Outgoing::CloseSession));
    }
}

/// A session, which closes when its last clone and its last consumer are dropped.
#[derive(Clone, Debug)]
pub struct Session(Arc<Channel>);

impl Session {
    /// Logs in. Without `with_bodies`, consumers get only the headers of large messages.
    pub async fn open(client: &Client, login: &Login, with_bodies: bool) -> Result<Self> {
        let password = login.password.as_ref().map(Secret::expose);
        let id = client.create_session(login.user.as_deref(), password, with_bodies).await?;
        client.tell(id, Outgoing::Start);
        Ok(Self(Arc::new(Channel { client: client.clone(), id, with_bodies })))
    }

    pub fn client(&self) -> &Client {
        &self.0.client
    }

    pub fn wants_bodies(&self) -> bool {
        self.0.with_bodies
    }

    pub fn tell(&self, packet: Outgoing) {
        self.0.client.tell(self.0.id, packet);
    }

    pub fn ask(&self, packet: Outgoing) -> impl Future<Output = Result<()>> + use<> {
        self.0.client.ask(self.0.id, packet)
    }

    /// What the acceptor strips from the start of `name`, by its `anycastPrefix` or
    /// `multicastPrefix`. Asked about a queue that does not exist, the broker answers with the name
    /// that it looked up.
    pub async fn stripped_prefix(&self, name: &str) -> Result<String> {
        let absent = format!("{name}{}", uuid::Uuid::new_v4());
        let answer = self.client().query(self.0.id, Outgoing::QueryQueue { name: &absent }).await?;
        let looked_up = packet::queried_name(&answer)?;
        let prefix = looked_up.and_then(|looked_up| absent.strip_suffix(&looked_up));
        Ok(prefix.filter(|prefix| name.starts_with(prefix)).unwrap_or_default().to_owned())
    }

    /// Sends a message at once. The future completes when the broker has stored it. Nothing else may
    /// be sending on this session.
    pub fn send(&self, envelope: &[u8], body: &[u8]) -> impl Future<Output = Result<()>> + use<> {
        if envelope.len() + body.len() <= SEND_CHUNK || body.is_empty() {
            let message =
                Writer::default().length(body.len() + BODY_OFFSET).raw(body).raw(envelope);
            return self.ask(Outgoing::Send { message: &message.0 });
        }

        let (first, last) = body.split_at((body.len() - 1) / SEND_CHUNK * SEND_CHUNK);
        self.tell(Outgoing::SendLarge { envelope });
        for bytes in first.chunks(SEND_CHUNK) {
            self.tell(Outgoing::SendChunk { bytes, total: None });
        }
        self.ask(Outgoing::SendChunk { bytes: last, total: Some(body.len()) })
    }
}
