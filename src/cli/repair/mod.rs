//! `brokerscope messages`, `dlq` and `jobs`

pub mod arguments;
pub mod dlq;
mod download;
mod edit;
pub mod jobs;
mod message_file;
pub mod messages;
mod send;

use anyhow::{Result, bail};

use super::client::Client;
use crate::api::views::Brokers;
use crate::model::repair::Select;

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

/// A selection as a URL's parameters, followed by `further` ones.
fn parameters(
    select: &Select,
    further: impl IntoIterator<Item = (&'static str, Option<String>)>,
) -> Vec<(&'static str, Option<String>)> {
    let conditions = select.conditions().map(|(name, value)| (name, Some(value.to_owned())));
    conditions.chain([("node", select.node.clone())]).chain(further).collect()
}

fn borrowed<'a>(
    parameters: &'a [(&'static str, Option<String>)],
) -> Vec<(&'a str, &'a Option<String>)> {
    parameters.iter().map(|(name, value)| (*name, value)).collect()
}
