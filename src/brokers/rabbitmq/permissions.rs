//! The tags and permissions that the agent needs, and the commands that make a user with them.
//!
//! `set_permissions` and `set_user_tags` replace what a user has. So they are printed only for a
//! new user, behind an `add_user` that fails if the name is taken. A managed broker has no shell,
//! so the same settings are also given for the management UI.

use std::collections::BTreeSet;

use lapin::options::{ExchangeDeleteOptions, ExchangeUnbindOptions};
use lapin::types::{FieldTable, ShortString};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::names::replay_exchange;
use super::session::{ACCESS_REFUSED, Failure, Session, answer, short};
use crate::brokers::BrokerError;
use crate::config::{LoginMethod, RabbitConfig};
use crate::model::Name;
use crate::model::flow::Capture;
use crate::model::text::printable;

pub const REMEDY: &str = "add that to the user's permissions or the token's scopes, or make a login for the agent as `brokerscope doctor --offline` shows";
const OWN: &str = r"^brokerscope\.";

/// What a scope must escape: its separators, and the wildcard.
const ESCAPED_IN_SCOPE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

pub fn enable_plugins(names: &str) -> String {
    format!(
        "run `rabbitmq-plugins enable {names}`, or on a managed broker use the provider's console, if it offers that"
    )
}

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
    let tag = if capture == Capture::Tap { "administrator" } else { "monitoring" };
    let no_queues = RepairQueues::default();
    let mut grants = vec![Grant { vhost: &cluster.vhost, capture, queues }];
    if cluster.vhost != "/" {
        // The event exchange is there.
        grants.push(Grant { vhost: "/", capture, queues: &no_queues });
    }
    let methods = [&cluster.nodes[0].login, &cluster.management[0].1].map(|it| it.get().method);
    let mut parts = Vec::new();
    if methods != [LoginMethod::Token; 2] {
        parts.push(new_user(cluster, tag, &grants));
    }
    if methods.contains(&LoginMethod::Certificate) {
        parts.push("# A certificate logs in as the user that its subject names, so give that user these permissions.".to_owned());
    }
    if methods.contains(&LoginMethod::Token) {
        parts.push("# Have the identity provider put these scopes in the agent's token, with the broker's resource_server_id for \"rabbitmq\".".to_owned());
        parts.push(format!("rabbitmq.tag:{tag}"));
        parts.extend(grants.iter().flat_map(Grant::scopes));
    }
    if queues.sources.is_empty() {
        parts.push(
            "# For repairs, add read on each dead-letter queue, and write on each target."
                .to_owned(),
        );
    }
    parts.join("\n")
}

/// What the agent needs in one virtual host.
struct Grant<'a> {
    vhost: &'a str,
    capture: Capture,
    queues: &'a RepairQueues,
}

impl Grant<'_> {
    /// The patterns for configure, write and read.
    fn patterns(&self) -> [String; 3] {
        let exchanges = if self.capture == Capture::Tap { "(event|trace)" } else { "event" };
        let with = |pattern: String, names: &BTreeSet<Name>| {
            names.iter().fold(pattern, |pattern, name| pattern + "|" + &exactly(name))
        };
        [
            OWN.to_owned(),
            with(OWN.to_owned(), &self.queues.targets),
            with(format!(r"{OWN}|^amq\.rabbitmq\.{exchanges}$"), &self.queues.sources),
        ]
    }

    fn scopes(&self) -> Vec<String> {
        let escaped = |name: &str| utf8_percent_encode(name, ESCAPED_IN_SCOPE).to_string();
        let own = ["configure", "write", "read"].map(|right| (right, "brokerscope.*".to_owned()));
        let trace = (self.capture == Capture::Tap).then_some("amq.rabbitmq.trace");
        let sources = self.queues.sources.iter().map(|name| &**name);
        let read = ["amq.rabbitmq.event"].into_iter().chain(trace).chain(sources);
        let rights = own
            .into_iter()
            .chain(read.map(|name| ("read", escaped(name))))
            .chain(self.queues.targets.iter().map(|name| ("write", escaped(name))));
        let vhost = escaped(self.vhost);
        // The last part is the routing key, without which a topic exchange refuses every binding.
        rights.map(|(right, name)| format!("rabbitmq.{right}:{vhost}/{name}/*")).collect()
    }
}

fn new_user(cluster: &RabbitConfig, tag: &str, grants: &[Grant]) -> String {
    let logins = [&cluster.nodes[0].login, &cluster.management[0].1];
    let is_taken = |name: &str| logins.iter().any(|login| login.user().as_deref() == Some(name));
    let user = ["brokerscope", "brokerscope2"].into_iter().find(|name| !is_taken(name));
    let user = user.unwrap_or("brokerscope3");

    let mut commands = vec![
        format!("rabbitmqctl add_user {user}"),
        format!("rabbitmqctl set_user_tags {user} {tag}"),
    ];
    let mut comments = vec![
        format!("# The first command asks for a password. Then let the agent log in as {user}."),
        format!(
            "# With no shell on the broker, use the management UI's Admin page: add a user whose name is not taken, with the tag {tag} and these permissions."
        ),
    ];
    for grant in grants {
        let patterns = grant.patterns();
        let words = patterns.each_ref().map(|pattern| quoted(pattern)).join(" ");
        commands
            .push(format!("rabbitmqctl set_permissions -p {} {user} {words}", quoted(grant.vhost)));
        let [configure, write, read] = patterns;
        comments.push(printable(&format!(
            "#   in {}  configure {configure}  write {write}  read {read}",
            grant.vhost
        )));
    }
    format!("{}\n{}", commands.join(" &&\n"), comments.join("\n"))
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
            Err(lacks_repair(&session.who, source, target))
        }
        // Any other refusal, as for an exclusive queue, is reported with its own reason elsewhere.
        Ok(()) | Err(Failure::Refused { .. }) => Ok(()),
        Err(failure) => Err(session.error(failure, "check its permissions")),
    }
}

fn lacks_repair(who: &str, source: &str, target: &str) -> BrokerError {
    BrokerError::config(format!("{who} may not send messages from {} to {}, which needs configure on {}, write on {} and read on {}", printable(source), printable(target), quoted(OWN), quoted(&format!("{OWN}|{}", exactly(target))), quoted(&format!("{OWN}|{}", exactly(source))))).with_remedy("add these to its permissions in the management UI or to its token's scopes, or make a login for the agent as `brokerscope doctor` shows")
}
