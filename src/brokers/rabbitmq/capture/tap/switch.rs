//! Turns a virtual host's tracing on and off. Each node has to be switched separately.
//!
//! Before a node is turned on, its name is written to a global parameter on the broker, called the
//! note here. So any agent can turn those nodes off after a crash, and no agent turns off tracing
//! that somebody else turned on. Except in `force_off`, tracing stays on while another agent's tap
//! queue exists.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::balancer::Balanced;
use super::vhost::{self, Vhost};
use crate::brokers::BrokerError;
use crate::brokers::error::most_actionable;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::catalog::Page;
use crate::brokers::rabbitmq::management::{Management, ManagementApi};
use crate::brokers::rabbitmq::permissions::quoted;
use crate::lock;
use crate::model::Name;
use crate::model::ids::hash;
use crate::model::text::printable;
use crate::model::version::Version;

/// On these versions, tracing a direct reply crashes the responder's channel, which closes the
/// responder's connection.
const CRASH_RESPONDERS: RangeInclusive<Version> = Version([3, 13, 0])..=Version([3, 13, 4]);
/// Turning tracing off waits no longer than this for the virtual host's definitions.
const DEFINITIONS_TIMEOUT: Duration = Duration::from_secs(2);

/// A running node.
pub struct Node {
    pub name: Name,
    /// An API that leads to this node alone.
    management_api: Arc<ManagementApi>,
    version: Option<Version>,
    vhost: Vhost,
}

impl Node {
    pub fn is_tracing(&self) -> bool {
        self.vhost.tracing
    }
}

/// The nodes that answered, by name, and the errors of the APIs that did not.
struct Answers {
    nodes: BTreeMap<Name, Node>,
    errors: Vec<BrokerError>,
}

impl Answers {
    /// The nodes that any of the answers lists as running.
    fn running(&self) -> BTreeSet<Name> {
        let states = self.nodes.values().flat_map(|node| &node.vhost.cluster_state);
        states.filter(|(_, state)| *state == "running").map(|(name, _)| name.clone()).collect()
    }
}

pub struct Switch {
    management: Arc<Management>,
    balanced: Balanced,
    /// The nodes that this agent turned on, in case another agent removes the note meanwhile.
    turned_on: Mutex<BTreeSet<Name>>,
    /// Whether the virtual host inherited its default queue type when that was last read.
    inherits_queue_type: AtomicBool,
}

impl Switch {
    pub fn new(management: Arc<Management>) -> Self {
        Self {
            management,
            balanced: Balanced::default(),
            turned_on: Mutex::default(),
            inherits_queue_type: false.into(),
        }
    }

    pub fn may_be_on(&self) -> bool {
        !lock(&self.turned_on).is_empty()
    }

    async fn ask(&self, management_api: &Arc<ManagementApi>) -> Result<Node, BrokerError> {
        let facts = management_api.facts().await?;
        let version = facts.version();
        let name = facts.node.ok_or_else(|| self.lacks_tag())?;
        let vhost = Vhost::read(management_api, &self.management.vhost).await?;
        let missing = || {
            BrokerError::config(format!(
                "{} has no virtual host {:?}",
                printable(&name),
                self.management.vhost
            ))
            .with_remedy("check `management_urls`")
        };
        Ok(Node {
            vhost: vhost.ok_or_else(missing)?,
            name,
            management_api: management_api.clone(),
            version,
        })
    }

    fn lacks_tag(&self) -> BrokerError {
        BrokerError::config(
            "only a user with the tag administrator may turn the firehose on and off",
        )
        .with_remedy(self.management.tag_remedy("administrator"))
    }

    async fn ask_all(&self, management_apis: &[Arc<ManagementApi>]) -> Answers {
        let mut answers = Answers { nodes: BTreeMap::new(), errors: Vec::new() };
        for answer in join_all(management_apis.iter().map(|it| self.ask(it))).await {
            match answer {
                Ok(node) => drop(answers.nodes.entry(node.name.clone()).or_insert(node)),
                Err(error) => answers.errors.push(error),
            }
        }
        answers
    }

    /// The running nodes that `management_urls` lead to, and an error for each other running node.
    async fn reach(&self) -> Result<(Vec<Node>, BTreeMap<Name, BrokerError>), BrokerError> {
        let mut answers = self.ask_all(&self.management.management_apis).await;
        let running = answers.running();
        // If every URL answers and yet a node is missing, a URL may be that of a load balancer.
        if answers.errors.is_empty() && running.iter().any(|it| !answers.nodes.contains_key(it)) {
            let connections = self.balanced.connections(&self.management, &running).await?;
            if !connections.is_empty() {
                answers = self.ask_all(&connections).await;
            }
        }
        if answers.nodes.is_empty() {
            return Err(most_actionable(answers.errors));
        }
        let unreached = answers.running().into_iter().filter(|name| !answers.nodes.contains_key(name)).map(|name| {
            let unlisted = || BrokerError::config(format!("tracing is switched on each node by itself, and none of `management_urls` leads to {}", printable(&name))).with_remedy("list each node's own there, or a TCP load balancer that is not sticky");
            let error = answers.errors.first().cloned().unwrap_or_else(unlisted);
            (name, error)
        });
        let unreached = unreached.collect();
        Ok((answers.nodes.into_values().collect(), unreached))
    }

    /// Returns every running node, or an error unless each is tracing or can be turned on.
    pub async fn look(&self) -> Result<Vec<Node>, BrokerError> {
        let (nodes, mut unreached) = self.reach().await?;
        if let Some((_, error)) = unreached.pop_first() {
            return Err(error);
        }
        self.management.check_version()?;
        for node in &nodes {
            if let Some(version) = node.version.filter(|it| CRASH_RESPONDERS.contains(it)) {
                return Err(BrokerError::config(format!("{} is RabbitMQ {version}, where tracing crashes every responder that uses direct reply-to", printable(&node.name))).with_remedy("upgrade each node to 3.13.5 or later"));
            }
        }
        if nodes.iter().all(Node::is_tracing) {
            return Ok(nodes);
        }
        if !self.management.facts().await?.is_administrator() {
            return Err(self.lacks_tag());
        }
        if self.read_inheritance(&nodes).await?
            && let Some(node) = nodes.iter().find(|node| !vhost::keeps_inheritance(node.version))
        {
            return Err(node.vhost.inheritance_error());
        }
        Ok(nodes)
    }

    /// Turns tracing on, and returns whether it was already on for all nodes.
    pub async fn turn_on(&self, nodes: &[Node]) -> Result<bool, BrokerError> {
        let off: Vec<&Node> = nodes.iter().filter(|node| !node.is_tracing()).collect();
        if off.is_empty() {
            return Ok(true);
        }
        let mut noted = self.noted().await?;
        noted.extend(off.iter().map(|node| node.name.clone()));
        let note = json!({"name": self.note_name(), "value": {"vhost": self.management.vhost, "nodes": noted}});
        self.call_on_note(Method::PUT, Some(&note)).await?;
        for node in off {
            lock(&self.turned_on).insert(node.name.clone());
            self.set(node, true).await?;
        }
        Ok(false)
    }

    async fn set(&self, node: &Node, tracing: bool) -> Result<(), BrokerError> {
        let inherits = self.inherits_queue_type.load(Ordering::Relaxed);
        let body = node.vhost.update(node.version, inherits, tracing);
        node.management_api
            .call::<Json>(Method::PUT, &["vhosts", &node.vhost.name], &[], Some(&body))
            .await?;
        Ok(())
    }

    /// Reads whether the virtual host inherits its default queue type, on versions where switching
    /// tracing would overwrite that type.
    async fn read_inheritance(&self, nodes: &[Node]) -> Result<bool, BrokerError> {
        let needs_it = nodes.iter().any(|node| vhost::overwrites_queue_type(node.version));
        let inherits = needs_it && vhost::inherits_queue_type(&self.management).await?;
        self.inherits_queue_type.store(inherits, Ordering::Relaxed);
        Ok(inherits)
    }

    fn note_name(&self) -> String {
        format!("{OWN_PREFIX}tracing.{:016x}", hash(0, self.management.vhost.as_bytes()))
    }

    async fn call_on_note(
        &self,
        method: Method,
        body: Option<&Json>,
    ) -> Result<Option<Json>, BrokerError> {
        self.management.call(method, &["global-parameters", &self.note_name()], &[], body).await
    }

    pub async fn noted(&self) -> Result<BTreeSet<Name>, BrokerError> {
        let note = self.call_on_note(Method::GET, None).await?.unwrap_or_default();
        let mut nodes: BTreeSet<Name> =
            Deserialize::deserialize(&note["value"]["nodes"]).unwrap_or_default();
        nodes.extend(lock(&self.turned_on).iter().cloned());
        Ok(nodes)
    }

    pub async fn has_other_reader(&self, own_queue: Option<&str>) -> Result<bool, BrokerError> {
        let prefix = format!("{OWN_PREFIX}tap.");
        let query =
            [("page", "1"), ("name", &prefix), ("disable_stats", "true"), ("columns", "name")];
        let page: Option<Page> =
            self.management.find(&["queues", &self.management.vhost], &query).await?;
        let mut names = page.iter().flat_map(|page| &page.items).map(|queue| &*queue.name);
        Ok(names.any(|name| {
            name.starts_with(&prefix) && !name.ends_with(".shed") && Some(name) != own_queue
        }))
    }

    /// Returns the nodes that were turned off, or `None` if a running agent still needs tracing.
    async fn turn_off(&self, own_queue: Option<&str>) -> Result<Option<Vec<Name>>, BrokerError> {
        let noted = self.noted().await?;
        if noted.is_empty() {
            return Ok(Some(Vec::new()));
        }
        if self.has_other_reader(own_queue).await? {
            return Ok(None);
        }
        self.turn_off_nodes(&noted).await.map(Some)
    }

    /// Turns off the tracing that any agent turned on, even if another agent is reading the
    /// firehose.
    pub async fn force_off(&self) -> Result<(), BrokerError> {
        if self.may_be_on() || self.management.facts().await?.is_administrator() {
            self.turn_off_nodes(&self.noted().await?).await?;
        }
        Ok(())
    }

    /// Turns off the noted nodes and deletes the note. Returns the nodes that were tracing.
    async fn turn_off_nodes(&self, noted: &BTreeSet<Name>) -> Result<Vec<Name>, BrokerError> {
        let (nodes, unreached) = self.reach().await?;
        // If this read fails, the value read when tracing was turned on is used.
        let _ = tokio::time::timeout(DEFINITIONS_TIMEOUT, self.read_inheritance(&nodes)).await;
        let mut turned_off = Vec::new();
        for node in nodes.iter().filter(|node| node.is_tracing() && noted.contains(&node.name)) {
            self.set(node, false).await?;
            turned_off.push(node.name.clone());
        }
        if let Some((name, error)) = unreached.into_iter().find(|(name, _)| noted.contains(name)) {
            let command = format!(
                "rabbitmqctl -n {} trace_off -p {}",
                quoted(&name),
                quoted(&self.management.vhost)
            );
            let remedy = error.remedy.map(|remedy| format!("{remedy}, or ")).unwrap_or_default();
            let cause = format!("tracing may still be on, as {}", error.cause);
            return Err(BrokerError::new(error.kind, cause)
                .with_remedy(format!("{remedy}restart that node, or run `{command}`")));
        }
        self.call_on_note(Method::DELETE, None).await?;
        lock(&self.turned_on).clear();
        Ok(turned_off)
    }

    /// Turns tracing off unless another agent needs it. Returns whether nothing is left to do.
    pub async fn restore(&self, own_queue: Option<&str>) -> Result<bool, BrokerError> {
        if !self.may_be_on() && !self.management.facts().await?.is_administrator() {
            return Ok(true);
        }
        Ok(self.turn_off(own_queue).await?.is_some())
    }

    /// Turns off tracing that agents left on, and returns a line of the cleanup report for each
    /// thing found. Our queues need no cleanup, as they are deleted with their connections.
    pub async fn sweep(&self) -> Result<Vec<String>, BrokerError> {
        if !self.management.facts().await?.is_administrator() {
            let is_off = self.reach().await?.0.iter().all(|node| !node.is_tracing());
            return if is_off { Ok(Vec::new()) } else { Err(self.lacks_tag()) };
        }
        Ok(match self.turn_off(None).await? {
            Some(nodes) => {
                nodes.iter().map(|node| format!("turned tracing off on {node}")).collect()
            }
            None => vec!["left tracing on, as a running agent is reading it".to_owned()],
        })
    }
}
