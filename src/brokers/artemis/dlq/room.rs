//! How much can be moved to an address whose full policy is `FAIL`.
//!
//! The broker breaks off a move that fills such an address, does not say how far it got, and may
//! hide the call's messages until it restarts. So no call is given more than is sure to fit.

use super::node::NodeClient;
use crate::brokers::BrokerError;
use crate::model::message::Message;

/// The broker's estimate of a message's memory is below this, plus `BYTES_PER_CHARACTER` for each
/// character.
const MESSAGE_OVERHEAD: i64 = 2_048;
const BYTES_PER_CHARACTER: i64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    bytes: i64,
    messages: i64,
}

impl Room {
    pub const UNLIMITED: Self = Self { bytes: i64::MAX, messages: i64::MAX };

    pub async fn read(node: &NodeClient, address: &str) -> Result<Self, BrokerError> {
        let settings = node.settings_of(address).await?;
        let resource = &format!("address.{address}");
        let is_fail = |policy: &Option<String>| policy.as_deref() == Some("FAIL");
        let given = |limit: Option<i64>| limit.filter(|limit| *limit > 0);
        let mut room = Self::UNLIMITED;
        let mut most_messages = None;
        if is_fail(&settings.address_full_message_policy) {
            most_messages = given(settings.max_size_messages);
            if let Some(limit) = given(settings.max_size_bytes) {
                room.bytes = free(limit, node.attribute(resource, "addressSize").await?);
            }
            if let Some(limit) = given(node.attribute("broker", "globalMaxSize").await?) {
                let used = node.attribute("broker", "addressMemoryUsage").await?;
                room.bytes = room.bytes.min(free(limit, used));
            }
        } else if is_fail(&settings.page_full_message_policy) {
            most_messages = given(settings.page_limit_messages);
            if let Some(limit) = given(settings.page_limit_bytes) {
                let pages: i64 = node.attribute(resource, "numberOfPages").await?;
                room.bytes =
                    free(limit, pages.saturating_mul(settings.page_size_bytes.unwrap_or(0)));
            }
        }
        if let Some(limit) = most_messages {
            room.messages = free(limit, node.attribute(resource, "messageCount").await?);
        }
        Ok(room)
    }

    /// The broker takes a message of any size while the address is not yet full.
    pub fn is_left(self) -> bool {
        self.bytes > 0 && self.messages > 0
    }

    /// A message whose size is not known may take all of the room.
    pub fn take(&mut self, message: Option<&Message>) {
        self.messages -= 1;
        if self.bytes != i64::MAX {
            let size = message.filter(|message| !message.body_truncated).map(size);
            self.bytes -= size.unwrap_or(self.bytes);
        }
    }
}

/// A tenth of the limit is left to live traffic.
fn free(limit: i64, used: i64) -> i64 {
    (limit - limit / 10).saturating_sub(used)
}

fn size(message: &Message) -> i64 {
    let headers = message.headers.iter().map(|header| header.name.len() + header.text().len());
    let encoded = [&message.body, &message.amqp].into_iter().flatten().map(String::len);
    MESSAGE_OVERHEAD + BYTES_PER_CHARACTER * headers.chain(encoded).sum::<usize>() as i64
}
