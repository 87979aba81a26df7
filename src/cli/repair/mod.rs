//! `brokerscope messages`, `dlq` and `jobs`

pub mod arguments;
pub mod dlq;
pub mod jobs;
pub mod messages;
mod send;

use anyhow::{Result, bail};

use super::client::Client;
use crate::api::views::Brokers;

/// Returns a client and the broker's name: the one given with `--broker`, or the agent's only one.
pub async fn connect(place: arguments::Place) -> Result<(Client, String)> {
    let client = Client::new(place.agent)?;
    if let Some(name) = place.broker {
        return Ok((client, name));
    }
    let Brokers { brokers, .. } = client.get(&["brokers"], &[]).await?;
    let names: Vec<String> = brokers.into_iter().map(|broker| broker.name).collect();
    match &names[..] {
        [name] => Ok((client, name.clone())),
        _ => {
            bail!("this agent has several brokers; name one of {} with --broker", names.join(", "))
        }
    }
}
