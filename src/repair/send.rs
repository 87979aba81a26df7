//! Sends messages to a queue, audited and verified.

use super::{BrokerHandle, JobManager, Outcome, RepairError, entry};
use crate::brokers::Node;
use crate::brokers::repair::count_arrivals;
use crate::model::Name;
use crate::model::explain::plural::{agreeing, counted};
use crate::model::message::{Message, Transport};
use crate::model::repair::{QueueState, obstacle};

const MAX_MESSAGES: usize = 1_000;

impl JobManager {
    /// Sends `messages`, and returns the node and the transport that were used. `sent` counts the
    /// messages that the broker has accepted, even if the rest fail.
    pub async fn send(
        &self,
        broker_handle: &BrokerHandle,
        queue: &str,
        messages: &[Message],
        actor: &str,
        sent: &mut usize,
    ) -> Outcome<(Name, Transport)> {
        if !(1..=MAX_MESSAGES).contains(&messages.len()) {
            return Err(RepairError::Invalid(format!(
                "send from 1 to {MAX_MESSAGES} messages at a time"
            )));
        }
        let record = |action, detail| {
            self.audit(entry(actor, action, &broker_handle.config.name, queue, detail))
        };
        let ids: Vec<&str> = messages
            .iter()
            .filter_map(|message| message.id.as_deref())
            .map(|id| &id[..id.floor_char_boundary(20)])
            .collect();
        let copies =
            if ids.is_empty() { String::new() } else { format!(", copies of {}", ids.join(", ")) };
        record("SEND_START", format!("{}{copies}", counted(messages.len(), "message"))).await?;

        let delivered = deliver(broker_handle, queue, messages, sent).await;
        match &delivered {
            Ok((node, transport)) => {
                record(
                    "SEND_DONE",
                    format!("{} to {node} over {transport}", counted(messages.len(), "message")),
                )
                .await
            }
            Err(refusal) => record("SEND_FAILED", refusal.to_string()).await,
        }
        .unwrap_or_else(|refusal| {
            tracing::error!("the outcome of a send was not recorded: {refusal}")
        });
        delivered
    }
}

async fn deliver(
    broker_handle: &BrokerHandle,
    name: &str,
    messages: &[Message],
    sent: &mut usize,
) -> Outcome<(Name, Transport)> {
    let found = broker_handle.locate(name, None).await?.found;
    let is_local =
        |(node, _): &&(Node, QueueState)| messages[0].node.as_deref() == Some(&*node.name);
    let (node, queue) = found.iter().find(is_local).unwrap_or(&found[0]);
    if let Some(obstacle) = obstacle(None, name, Some(queue)) {
        return Err(RepairError::Invalid(format!(
            "nothing was sent, as {obstacle}; choose another queue"
        )));
    }
    let transport = node.transports.choose(queue, 0)?;
    for (number, message) in (1..).zip(messages) {
        message.check().and_then(|()| transport.check(message)).map_err(|problem| {
            RepairError::Invalid(format!("message {number} cannot be sent: {problem}"))
        })?;
    }

    let _write = node.queue_reader.begin_own_write();
    for message in messages {
        transport.send(queue, message).await.map_err(|mut error| {
            if *sent > 0 {
                error.cause = format!(
                    "after {sent} sent: {}",
                    error.cause,
                    sent = agreeing(*sent, "message was", "messages were")
                );
            }
            error
        })?;
        *sent += 1;
    }

    if !queue.semantics.counts_throughput {
        return Ok((node.name.clone(), transport.kind()));
    }
    let expected = messages.len() as u64;
    let arrived = count_arrivals(queue, expected, || node.queue_reader.queue(name)).await;
    let arrived = arrived.map_err(|error| {
        RepairError::Unavailable(format!("the broker took the messages, but then: {error}"))
    })?;
    if arrived >= expected {
        return Ok((node.name.clone(), transport.kind()));
    }
    Err(RepairError::Conflict(format!(
        "the broker took {}, but only {arrived} reached {name}; check the queue's filter",
        counted(messages.len(), "message")
    )))
}
