//! The broker's management operations, called by message.

use std::sync::atomic::{AtomicI64, Ordering};

use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tokio::sync::Mutex;

use super::consumer::{Consumer, Received};
use super::session::Session;
use crate::protocols::core::message::{self, Message, Value};
use crate::protocols::core::packet::{Outgoing, TemporaryQueue};
use crate::protocols::core::{CoreError, Result};

pub const ADDRESS: &str = "activemq.management";
/// Addresses under the management address are exempt from paging and from being full.
pub const REPLY_PREFIX: &str = "activemq.management.brokerscope.";
/// The credit window. It exceeds the largest reply that we hold, so a chunked reply never stalls.
const WINDOW: usize = message::MAX_BODY * 2;
/// Error texts are cut to this length, as Java stack traces and echoed arguments can be long.
const LONGEST_ERROR: usize = 300;

#[derive(Debug)]
pub struct Management {
    session: Session,
    reply_address: String,
    replies: Mutex<Consumer>,
    last_reply_id: AtomicI64,
}

impl Management {
    pub async fn open(session: Session) -> Result<Self> {
        let name = &format!("{REPLY_PREFIX}{}", uuid::Uuid::new_v4());
        let address = name;
        let queue =
            TemporaryQueue { address, name, filter: None, is_multicast: false, ring_size: 16 };
        let replies = Mutex::new(session.subscribe(queue, WINDOW).await?);
        // A reply to the bare address would also reach every subscriber of `#`, and some replies
        // hold the broker's secrets.
        let reply_address = format!("{address}::{name}");
        Ok(Self { session, reply_address, replies, last_reply_id: AtomicI64::new(0) })
    }

    /// The broker's own id of the last reply.
    pub fn last_reply_id(&self) -> i64 {
        self.last_reply_id.load(Ordering::Relaxed)
    }

    /// `resource` is `broker`, or `queue.`, `address.` or `divert.` and a name.
    pub async fn attribute<T: DeserializeOwned>(&self, resource: &str, name: &str) -> Result<T> {
        self.call(resource, ("_AMQ_Attribute", name), &[]).await
    }

    pub async fn operation<T: DeserializeOwned>(
        &self,
        resource: &str,
        name: &str,
        arguments: &[Json],
    ) -> Result<T> {
        self.call(resource, ("_AMQ_OperationName", name), arguments).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        resource: &str,
        method: (&str, &str),
        arguments: &[Json],
    ) -> Result<T> {
        let mut replies = self.replies.lock().await;
        let client = self.session.client();
        let id = client.next_id().to_string();

        let properties = [
            ("_AMQ_ResourceName", resource),
            method,
            ("JMSReplyTo", &self.reply_address),
            ("JMSCorrelationID", &id),
        ];
        let message =
            message::encode_text(ADDRESS, &Json::from(arguments).to_string(), &properties);
        self.session.ask(Outgoing::Send { message: &message }).await?;

        loop {
            // Without this consumer the connection is of no use.
            let received =
                replies.next_in_time().await.inspect_err(|error| client.fail(error.clone()))?;
            replies.settle();
            // A reply with another id answers a call whose caller stopped waiting.
            if let Received::Message(reply) = received
                && reply
                    .message
                    .property("JMSCorrelationID")
                    .and_then(Value::text)
                    .is_none_or(|echo| echo == id)
            {
                self.last_reply_id.store(reply.message.headers()?.message_id, Ordering::Relaxed);
                return outcome(&reply.message);
            }
        }
    }
}

fn outcome<T: DeserializeOwned>(reply: &Message) -> Result<T> {
    let text = reply.text()?.unwrap_or_else(|| "[null]".to_owned());
    if reply.property("_AMQ_OperationSucceeded") != Some(Value::Boolean(true)) {
        let said = serde_json::from_str::<(String,)>(&text).map_or(text, |(said,)| said);
        return Err(CoreError::Management(said.chars().take(LONGEST_ERROR).collect()));
    }
    parse::<(T,)>(&text).map(|(result,)| result)
}

/// Parses a result. A result that is itself JSON comes as a string, and is parsed a second time.
pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        CoreError::Management(format!(
            "an answer of an unknown form ({:?} error at column {})",
            error.classify(),
            error.column()
        ))
    })
}
