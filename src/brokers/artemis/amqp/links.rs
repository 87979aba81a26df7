//! Opens AMQP links to a node, on the port and with the login of its Core connection.
//!
//! A permanent error means that AMQP is unavailable, and that the caller should do without it.

use std::time::Duration;

use crate::brokers::BrokerError;
use crate::brokers::amqp10::{Client, Error, Receiver, Sender};
use crate::brokers::artemis::connection::{Connection, NODE_ATTEMPTS};
use crate::brokers::artemis::core::code;
use crate::model::TimeDelta;
use crate::model::ids::is_uuid;
use crate::model::text::printable;
use crate::protocols::core::CoreError;
use crate::{clock, lock};

/// How long a refusal is cached, because the broker logs each refused attempt.
const REFUSAL_MEMORY: TimeDelta = TimeDelta::minutes(10);

impl From<Error> for CoreError {
    fn from(error: Error) -> Self {
        match error {
            Error::Broken(_) => Self::Io(error.to_string()),
            Error::Closed => Self::Closed,
            Error::Timeout => Self::Timeout,
            Error::Refused { is_unauthorized, text } => {
                Self::Refused { code: if is_unauthorized { code::SECURITY } else { 0 }, text }
            }
        }
    }
}

impl Connection {
    /// See [`Client::open`] for `pause`.
    pub async fn open_amqp(&self, pause: Duration) -> Result<Client, BrokerError> {
        let link = self.link()?;
        let endpoint = &self.endpoint;
        if let Some((at, failure)) = &*lock(&link.amqp_refusal)
            && clock::now() - *at < REFUSAL_MEMORY
        {
            return Err(failure.clone());
        }

        for _ in 0..NODE_ATTEMPTS {
            let failure = match Client::open(
                self.open_stream().await?,
                &self.login.current(),
                None,
                pause,
            )
            .await
            {
                Ok(Some(client))
                    if is_uuid(&client.container_id) && client.container_id != link.node_id =>
                {
                    continue;
                }
                Ok(Some(client)) => return Ok(client),
                Ok(None) => {
                    // A broker that is stopping does not answer either, so check that it is up.
                    let is_up = link.read_start().await;
                    is_up.map_err(|error| self.management_error(&error, "connect over AMQP"))?;
                    BrokerError::config(format!("{endpoint} does not speak AMQP, the only exact way to read or send an AMQP message")).with_remedy("add AMQP to that acceptor's `protocols`")
                }
                Err(Error::Refused { text, .. }) => BrokerError::config(format!(
                    "{endpoint} takes no AMQP login, as {}",
                    printable(&text)
                ))
                .with_remedy("let that acceptor take the agent's login over AMQP"),
                Err(error) => return Err(self.error(&error.into(), "connect over AMQP", "a role")),
            };
            *lock(&link.amqp_refusal) = Some((clock::now(), failure.clone()));
            return Err(failure);
        }
        Err(self.other_node_error())
    }

    /// Opens an AMQP browser, which keeps only the start of a message larger than `largest` bytes.
    pub async fn browse_over_amqp(
        &self,
        address: &str,
        queue: &str,
        filter: &str,
        largest: usize,
    ) -> Result<Receiver, BrokerError> {
        let address_prefix = self.stripped_prefix(address).await?;
        let queue_prefix = self.stripped_prefix(queue).await?;
        // The broker parses what follows a `?` as options, and looks a queue up again by its bare
        // name.
        let source = match (&*address_prefix, &*queue_prefix) {
            _ if address.contains('?') || queue.contains('?') => None,
            ("", "") => Some(format!("{address}::{queue}")),
            (prefix, _) => (address == queue).then(|| format!("{prefix}{queue}")),
        };

        let source = source.ok_or_else(|| {
            BrokerError::config(format!(
                "over AMQP the broker would take the name {queue:?} for another queue's"
            ))
            .with_remedy("move the message to a queue with a plain name")
        })?;

        let browser = self.open_amqp(Duration::ZERO).await?.browse(&source, filter, largest).await;
        browser.map_err(|error| match error {
            Error::Refused { is_unauthorized: false, text } => BrokerError::config(format!(
                "{} refused to browse {queue:?} over AMQP ({})",
                self.endpoint,
                printable(&text)
            ))
            .with_remedy("use a client of the broker"),
            error => self.browse_error(&error.into(), queue),
        })
    }

    pub async fn send_over_amqp(&self, target: &str, queue: &str) -> Result<Sender, BrokerError> {
        let sender = self.open_amqp(Duration::ZERO).await?.sender(target).await;
        sender.map_err(|error| self.send_error(&error.into(), queue))
    }
}
