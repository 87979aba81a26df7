//! The tags and permissions that the agent needs, and the commands that make a user with them.
//!
//! `set_permissions` and `set_user_tags` replace what a user has. So they are printed only for a
//! new user, behind an `add_user` that fails if the name is taken.

use std::collections::BTreeSet;

use lapin::options::{ExchangeDeleteOptions, ExchangeUnbindOptions};
use lapin::types::{FieldTable, ShortString};

use super::names::replay_exchange;
use super::session::{ACCESS_REFUSED, Failure, Session, answer, short};
use crate::brokers::BrokerError;
use crate::config::RabbitConfig;
use crate::model::Name;
use crate::model::flow::Capture;
use crate::model::text::printable;

pub const REMEDY: &str = "add that to the user's permissions, or make a user for the agent as `brokerscope doctor --offline` shows";
const OWN: &str = r"^brokerscope\.";

/// Quotes text as one word for a POSIX shell.
pub fn quoted(text: &str) -> String {
    let is_plain =
        |character: char| character.is_ascii_alphanumeric() || "_-./@".contains(character);
    if !text.is_empty() && text.chars().all(is_plain) {
        text.to_owned()
    } else {
        format!("'{}'", printable(text).replace('\'', r"'\''"))
    }
}

/// A pattern that matches this name alone.
fn exactly(name: &str) -> String {
    format!("^{}$", fancy_regex::escape(name))
}

/// The queues that repairs take messages from, and those that they send messages to.
#[derive(Default)]
pub struct RepairQueues {
    pub sources: BTreeSet<Name>,
    pub targets: BTreeSet<Name>,
}

pub fn for_capture(cluster: &RabbitConfig, capture: Capture) -> String {
    for_repairs(cluster, capture, &RepairQueues::default())
}

pub fn for_repairs(cluster: &RabbitConfig, capture: Capture, queues: &RepairQueues) -> String {
    let logins = [&cluster.nodes[0].login, &cluster.management[0].1];
    let is_taken = |name: &str| logins.iter().any(|login| login.user().as_deref() == Some(name));
    let user = ["brokerscope", "brokerscope2"].into_iter().find(|name| !is_taken(name));
    let user = user.unwrap_or("brokerscope3");
    let (tag, exchanges) = match capture {
        Capture::Sample | Capture::Wire => ("monitoring", "event"),
        Capture::Tap => ("administrator", "(event|trace)"),
    };
    let permissions = |vhost: &str, queues: &RepairQueues| {
        let with = |pattern: String, names: &BTreeSet<Name>| {
            quoted(&names.iter().fold(pattern, |pattern, name| pattern + "|" + &exactly(name)))
        };
        format!(
            "rabbitmqctl set_permissions -p {} {user} '{OWN}' {} {}",
            quoted(vhost),
            with(OWN.to_owned(), &queues.targets),
            with(format!(r"{OWN}|^amq\.rabbitmq\.{exchanges}$"), &queues.sources)
        )
    };
    let mut commands = vec![
        format!("rabbitmqctl add_user {user}"),
        format!("rabbitmqctl set_user_tags {user} {tag}"),
        permissions(&cluster.vhost, queues),
    ];
    if cluster.vhost != "/" {
        commands.push(permissions("/", &RepairQueues::default()));
    }
    let mut text = commands.join(" &&\n");
    text +=
        &format!("\n# The first command asks for a password. Then let the agent log in as {user}.");
    if queues.sources.is_empty() {
        text += "\n# For repairs, add each dead-letter queue to the last pattern (read), and each target to the one before (write).";
    }
    text
}

/// Checks that the user may declare the exchange that leads to `target`, bind it and publish to it.
/// The probes remove bindings and an exchange that do not exist. That changes nothing, but the
/// broker checks permissions first.
pub async fn check_repair(
    session: &Session,
    source: &str,
    target: &str,
) -> Result<(), BrokerError> {
    let channel = session.channel().await?;
    let exchange = short(&replay_exchange(target))?;
    let queue = short(target)?;
    let unused = uuid::Uuid::new_v4().simple().to_string();
    let key = ShortString::from(unused.as_str());
    let absent = short(&replay_exchange(&unused))?;
    let probes = async {
        channel.queue_unbind(queue, exchange.clone(), key.clone(), FieldTable::default()).await?;
        let options = ExchangeUnbindOptions::default();
        channel
            .exchange_unbind(exchange.clone(), exchange, key, options, FieldTable::default())
            .await?;
        channel.exchange_delete(absent, ExchangeDeleteOptions::default()).await
    };
    match answer(probes).await {
        Err(Failure::Refused { code: ACCESS_REFUSED, .. }) => {
            Err(lacks_repair(&session.user, source, target))
        }
        // Any other refusal, as for an exclusive queue, is reported with its own reason elsewhere.
        Ok(()) | Err(Failure::Refused { .. }) => Ok(()),
        Err(failure) => Err(session.error(failure, "check its permissions")),
    }
}

fn lacks_repair(user: &str, source: &str, target: &str) -> BrokerError {
    BrokerError::config(format!("user {user:?} may not send messages from {} to {}, which needs configure on {}, write on {} and read on {}", printable(source), printable(target), quoted(OWN), quoted(&format!("{OWN}|{}", exactly(target))), quoted(&format!("{OWN}|{}", exactly(source))))).with_remedy(format!("add these to the patterns that `rabbitmqctl list_user_permissions {}` shows, or make a user for the agent as `brokerscope doctor` shows", quoted(user)))
}
