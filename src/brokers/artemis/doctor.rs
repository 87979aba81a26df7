//! The `doctor` checks for one node: tries what the agent would do, and says how to fix what fails.

use std::time::Duration;

use super::capture::tap::{self, ForeignDiverts, TapName};
use super::cluster::Cluster;
use super::connection::Link;
use super::conversion::Conversion;
use super::core::browser::Browser;
use super::core::code;
use super::permissions::{self, Permissions};
use super::{Parts, mirror};
use crate::brokers::checks::{Check, DoctorReport, Grade};
use crate::brokers::health::PartHealth;
use crate::brokers::{BrokerError, ErrorKind, NodeStatus, Notifications, StatsSource, TapControl};
use crate::config::BrokerConfig;
use crate::model::explain::plural::counted;
use crate::model::flow::Capture;
use crate::model::stats::queue_snapshot::{QueueKind, QueueStats};
use crate::model::{Name, QueueSnapshot};
use crate::protocols::core;

/// Limits the addresses that are checked, because each costs a management call.
const MAX_ADDRESSES_TRIED: usize = 100;
const NAMES_SHOWN: usize = 5;
const PLUGIN: &str =
    "org.apache.activemq.artemis.core.server.plugin.impl.NotificationActiveMQServerPlugin";
const ADD_PERMISSIONS: &str = "give the user the role brokerscope, and merge this into <security-settings> in \
    broker.xml. Only the closest match applies, so repeat in a new one what other roles need there";

pub async fn run_checks(node: &Parts, cluster: &Cluster, config: &BrokerConfig) -> DoctorReport {
    let mut checks = Vec::new();
    let node_status = node.stats.snapshot().await;
    let link = node.connection.link().ok();
    match (node_status, &link) {
        (Ok(NodeStatus::Active { snapshot, .. }), Some(link)) => {
            let user = node.connection.login.user().unwrap_or("anonymous".into());
            let count = snapshot.queues().count();
            checks.push(Check::ok(
                "connection",
                format!(
                    "logged in as {user}, and may manage: {count} listed",
                    count = counted(count, "queue")
                ),
            ));
            let checker = NodeCheck { node, link, snapshot: &snapshot, config };
            if !cluster.unlisted_peers(link).is_empty() {
                checks.push(Check::limited(
                    "cluster",
                    "the cluster has a node that is not listed, so silence proves nothing",
                    "list every node in `urls`",
                ));
            }
            checks.extend([checker.notifications().await, checker.browsing().await]);
            if config.capture != Capture::Wire {
                checks.push(checker.tap().await);
            }
            checks.push(checker.amqp().await);
            match checker.settings().await {
                Ok(more) => checks.extend(more),
                Err(error) => checks.push(Check::failed(
                    "settings",
                    &node.connection.management_error(&error, "read its settings"),
                )),
            }
        }
        (Ok(NodeStatus::Active { .. }), None) => {
            if let Err(failure) = node.connection.link() {
                checks.push(lacking(
                    "connection",
                    &failure,
                    &[permissions::MANAGE, permissions::MANAGEMENT_REPLIES],
                ));
            }
        }
        (Err(failure), _) => checks.push(lacking(
            "connection",
            &failure,
            &[permissions::MANAGE, permissions::MANAGEMENT_REPLIES],
        )),
        _ => {
            let why =
                node.connection.health.get().problem().map(|it| it.to_string()).unwrap_or_default();
            checks.push(Check::ok("connection", format!("on standby: {why}")));
        }
    }

    if node.connection.jolokia.is_some()
        && !matches!(node.connection.health.get(), PartHealth::Standby(_))
    {
        checks.push(match node.connection.reach_jolokia().await {
            Ok(_) => Check::ok("console", "serves counters, messages and jobs when Core is down"),
            Err(failure) => Check { grade: Grade::Limited, ..Check::failed("console", &failure) },
        });
    }

    let version = link.map(|link| link.version.clone());
    DoctorReport { node: node.connection.endpoint.to_string(), version, checks }
}

/// A failed check. For a permission error, it includes the XML that grants `permissions`.
fn lacking(name: &'static str, failure: &BrokerError, permissions: &[Permissions]) -> Check {
    let check = Check::failed(name, failure);
    if failure.kind == ErrorKind::Permission {
        Check { remedy: Some(ADD_PERMISSIONS.to_owned()), ..check }
            .with_lines(permissions::as_xml(permissions))
    } else {
        check
    }
}

fn listed<T: std::fmt::Display>(names: &[T]) -> String {
    let mut shown: Vec<String> = names.iter().take(NAMES_SHOWN).map(T::to_string).collect();
    if names.len() > NAMES_SHOWN {
        shown.push(format!("{} more", names.len() - NAMES_SHOWN));
    }
    shown.join(", ")
}

struct NodeCheck<'a> {
    node: &'a Parts,
    link: &'a Link,
    snapshot: &'a QueueSnapshot,
    config: &'a BrokerConfig,
}

impl NodeCheck<'_> {
    /// The non-temporary queues that the agent may browse.
    fn queues(&self) -> impl Iterator<Item = (&Name, &QueueStats)> {
        let rules = self.config.routes.get();
        let is_traced = move |address: &str| {
            rules.may_trace(address) || rules.replying_to(address).next().is_some()
        };
        let queues = self.snapshot.queues().filter(move |(address, queue)| match queue.kind {
            QueueKind::Regular => is_traced(address),
            kind => kind.is_dlq(),
        });
        queues.take(MAX_ADDRESSES_TRIED)
    }

    async fn notifications(&self) -> Check {
        match self.node.notifications.subscribe(&self.config.routes.get()).await {
            Ok(_) => Check::ok("notifications", "sees responders come and go"),
            Err(failure) => lacking("notifications", &failure, &[permissions::NOTIFICATIONS]),
        }
    }

    async fn browsing(&self) -> Check {
        let mut tried = 0;
        let mut refused = Vec::new();
        for (address, queue) in self.queues().filter(|(_, queue)| !queue.is_unsafe_to_browse) {
            // The browser is granted no credit, so no message is read.
            let name = format!("{address}::{}", queue.name);
            match Browser::open(&self.link.browsing, &name, &Conversion::None.over_core()).await {
                Err(error) if error.has_code(code::SECURITY) => refused.push(&queue.name),
                outcome => tried += usize::from(outcome.is_ok()),
            }
        }

        if !refused.is_empty() {
            let message = format!(
                "may not browse {}, so it cannot see the requests that wait there",
                listed(&refused)
            );
            let check = Check::limited("browsing", message, ADD_PERMISSIONS)
                .with_lines(permissions::as_xml(&[permissions::BROWSE]));
            Check { grade: Grade::Failed, ..check }
        } else if tried == 0 {
            Check::limited(
                "browsing",
                "no queue to try it on exists yet",
                "run this again once the applications are up",
            )
        } else {
            Check::ok(
                "browsing",
                format!(
                    "may browse the {tried} tried, so it sees requests that linger",
                    tried = counted(tried, "queue")
                ),
            )
        }
    }

    async fn amqp(&self) -> Check {
        match self.node.connection.open_amqp(Duration::ZERO).await {
            Ok(_) => Check::ok("amqp", "reads, archives and taps AMQP messages as they were sent"),
            Err(failure) => Check { grade: Grade::Limited, ..Check::failed("amqp", &failure) },
        }
    }

    async fn mirrors(&self) -> core::Result<Option<Check>> {
        let names: Vec<_> = mirror::list(self.link).await?.into_iter().map(|it| it.0).collect();
        if names.is_empty() {
            return Ok(None);
        }
        let message = format!(
            "the mirror {} also carries the notifications that the agent reads and a tap's copies, \
             unless its address filter leaves them out",
            listed(&names)
        );
        let remedy = "upgrade to 2.54, or add this to its <mirror> in broker.xml";
        Ok(Some(Check::limited("mirror", message, remedy).with_lines(mirror::ADDRESS_FILTER)))
    }

    async fn tap(&self) -> Check {
        match (self.node.tap.try_install(self.link).await, self.config.capture) {
            (Ok(()), Capture::Tap) => Check::ok("tap", "may tap, so it sees every request"),
            (Ok(()), _) => Check::limited(
                "tap",
                "may tap, but is set to sample, which misses most healthy requests",
                "run `brokerscope tap ROUTE --for 10m` when needed, or add this to [[broker]], or capture = \"wire\" on the broker's own host",
            )
            .with_lines(r#"capture = "tap""#),
            (Err(failure), Capture::Tap) => lacking("tap", &failure, &[permissions::TAP]),
            (Err(failure), _) => {
                Check { grade: Grade::Limited, ..lacking("tap", &failure, &[permissions::TAP]) }
            }
        }
    }

    async fn settings(&self) -> core::Result<Vec<Check>> {
        let mut checks = Vec::new();
        if self.config.capture != Capture::Wire {
            checks.extend([self.temporary_queues().await?, self.plugin().await?]);
        }
        checks.extend(self.unsampled().await);
        checks.extend(self.exclusive_diverts().await?);
        checks.extend(self.mirrors().await?);
        checks.push(Check::limited(
            "global limit",
            "global-max-messages cannot be read, and each AMQP message that is sampled counts towards it until the broker restarts",
            "if broker.xml sets it and any client speaks AMQP, limit by <global-max-size> instead and set",
        ).with_lines("<global-max-messages>-1</global-max-messages>"));

        let taps = tap::list_taps(self.link).await?;
        let unread: Vec<_> =
            taps.iter().filter(|(_, is_in_use)| !is_in_use).map(|(tap, _)| tap.owner()).collect();
        if !unread.is_empty() {
            let message = format!(
                "agents that are gone have left taps, which still cost a copy of each message: {}",
                listed(&unread)
            );
            checks.push(Check::limited("leftovers", message, "run `brokerscope cleanup`"));
        }
        Ok(checks)
    }

    async fn temporary_queues(&self) -> core::Result<Check> {
        const NAME: &str = "temporary queues";
        let is_temporary = |(_, queue): &(&Name, &QueueStats)| {
            queue.kind == QueueKind::Temporary && !queue.is_subscription
        };
        let temporary = self.snapshot.queues().filter(is_temporary).map(|(address, _)| address);
        let odd: Vec<_> =
            temporary.filter(|address| !crate::model::ids::is_generated_name(address)).collect();
        Ok(if let Some(note) = self.node.tap.obstacle() {
            Check::limited(NAME, note.message, note.remedy)
                .with_lines("tap_temporary_queues = true")
        } else if !self.link.attribute::<bool>("broker", "wildcardRoutingEnabled").await? {
            Check::limited(
                NAME,
                "wildcard routing is off, so a tap cannot copy replies to them",
                "set in broker.xml",
            )
            .with_lines(
                "<wildcard-addresses><routing-enabled>true</routing-enabled></wildcard-addresses>",
            )
        } else if !odd.is_empty() {
            let message = format!(
                "a tap cannot tell these for reply queues by their names: {}",
                listed(&odd)
            );
            Check::limited(
                NAME,
                message,
                "if replies go there, give the route a `reply` pattern that starts with their first word",
            )
        } else {
            Check::ok(NAME, "a tap copies replies to them")
        })
    }

    async fn plugin(&self) -> core::Result<Check> {
        let plugins: Vec<String> =
            match self.link.attribute("broker", "brokerPluginClassNames").await {
                Err(core::CoreError::Management(text)) if text.contains("retrieving attribute") => {
                    return Ok(Check::limited(
                        "plugin",
                        "this version does not say whether the notification plugin is loaded",
                        format!("check that <broker-plugins> in broker.xml has {PLUGIN}"),
                    ));
                }
                listed => listed?,
            };

        if plugins.iter().any(|name| name == PLUGIN) {
            return Ok(Check::ok(
                "plugin",
                "the notification plugin is loaded; its flags cannot be read",
            ));
        }
        let message = "without the bundled notification plugin, sampling misses replies to temporary queues, \
                       and sees an expiry only in an expiry queue";
        Ok(Check::limited(
            "plugin",
            message,
            "a tap needs none; else add this to <broker-plugins> in broker.xml, and restart",
        )
        .with_lines(format!(
            r#"<broker-plugin class-name="{PLUGIN}">
  <property key="SEND_DELIVERED_NOTIFICATIONS" value="true"/>
  <property key="SEND_EXPIRED_NOTIFICATIONS" value="true"/>
</broker-plugin>"#
        )))
    }

    async fn unsampled(&self) -> Option<Check> {
        let mut names = Vec::new();
        for (address, queue) in self.queues() {
            let settings = self.node.settings.of(address).await;
            if queue.is_unsafe_to_browse || settings.is_ok_and(|it| it.limits_message_count()) {
                names.push(address);
            }
        }
        let message = format!(
            "{} will not be browsed, as max-size-messages or purge-on-no-consumers makes that unsafe",
            listed(&names)
        );
        (!names.is_empty()).then(|| {
            Check::limited(
                "sampling",
                message,
                "tap them, or limit them with max-size-bytes instead",
            )
        })
    }

    async fn exclusive_diverts(&self) -> core::Result<Option<Check>> {
        let names: Vec<String> = self.link.attribute("broker", "divertNames").await?;
        let mut diverts = ForeignDiverts::default();
        diverts
            .update(
                self.link,
                names.into_iter().filter(|name| TapName::of(name).is_none()).collect(),
            )
            .await?;
        let found: Vec<_> = diverts
            .exclusive()
            .map(|(name, source)| format!("{} (by {name})", source.pattern()))
            .collect();
        let message = format!(
            "exclusive diverts take messages before a tap sees them, from {}",
            listed(&found)
        );
        Ok((!found.is_empty()).then(|| {
            Check::limited("diverts", message, "trace the addresses that they forward to")
        }))
    }
}
