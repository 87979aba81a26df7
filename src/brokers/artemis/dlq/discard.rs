//! A queue that keeps nothing. The broker's filtered removal takes no count, but its move does, so
//! a job removes messages by moving them to this queue.

use std::sync::Mutex;

use serde_json::{Value as Json, json};

use crate::brokers::BrokerError;
use crate::brokers::artemis::OWN_PREFIX;
use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::core::management::REPLY_PREFIX;
use crate::lock;
use crate::model::Name;
use crate::protocols::core::packet::{Outgoing, TemporaryQueue};

pub struct DiscardQueue {
    pub name: Name,
    is_temporary: bool,
}

/// The temporary queue of a node's Core connection, with that connection's number.
#[derive(Default)]
pub struct DiscardQueues(Mutex<Option<(u64, Name)>>);

impl DiscardQueues {
    /// Returns a discard queue, creating it if needed. Over Core the queue is temporary, so that a
    /// killed agent leaves nothing behind. Over Jolokia the queue lasts until it is released.
    pub async fn get(&self, connection: &Connection) -> Result<DiscardQueue, BrokerError> {
        let failure = |error| connection.management_error(&error, "create a queue");
        let Ok(link) = connection.link() else {
            let name = format!("{OWN_PREFIX}discard.{}", uuid::Uuid::new_v4());
            let settings = json!({
                "name": name,
                "address": name,
                "routing-type": "ANYCAST",
                "durable": false,
                "purge-on-no-consumers": true,
                "auto-create-address": true,
            });
            let control = connection.control()?;
            let arguments = [settings.to_string().into()];
            let created =
                control.operation::<Json>("broker", "createQueue(java.lang.String)", &arguments);
            created.await.map_err(failure)?;
            return Ok(DiscardQueue { name: name.into(), is_temporary: false });
        };

        if let Some((_, name)) = lock(&self.0).clone().filter(|(number, _)| *number == link.number)
        {
            return Ok(DiscardQueue { name, is_temporary: true });
        }
        let name = Name::from(format!("{REPLY_PREFIX}discard.{}", uuid::Uuid::new_v4()));
        let queue = TemporaryQueue {
            address: &name,
            name: &name,
            filter: None,
            is_multicast: false,
            ring_size: 1,
        };
        link.browsing.ask(Outgoing::CreateQueue(queue)).await.map_err(failure)?;
        *lock(&self.0) = Some((link.number, name.clone()));
        Ok(DiscardQueue { name, is_temporary: true })
    }
}

impl DiscardQueue {
    pub async fn release(self, connection: &Connection) {
        const DELETE: &str = "deleteAddress(java.lang.String,boolean)";
        let (false, Ok(control)) = (self.is_temporary, connection.control()) else { return };
        let with_queues = true;
        let arguments = [json!(self.name), json!(with_queues)];
        if let Err(error) = control.operation::<Json>("broker", DELETE, &arguments).await {
            let action = format!("delete the empty queue {}", self.name);
            tracing::warn!("{}", connection.management_error(&error, &action));
        }
    }
}
