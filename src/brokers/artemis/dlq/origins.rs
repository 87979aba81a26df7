//! Scans a queue, and corrects each message's origin where its headers mislead.
//!
//! The broker never clears the time of an expiry, so a message that expired once still has it after
//! a later death of another kind. And a message that expires on its way to another node names the
//! cluster's store-and-forward queue as its origin.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use foldhash::HashMap;

use super::node::NodeClient;
use crate::brokers::BrokerError;
use crate::brokers::artemis::OWN_PREFIX;
use crate::brokers::artemis::address_settings::Settings;
use crate::brokers::artemis::dlq::node::bridged_node;
use crate::brokers::artemis::listing::QueueRow;
use crate::brokers::repair::{Browsed, Scan, ScanVisitor};
use crate::lock;
use crate::model::Name;
use crate::model::body::Contents;
use crate::model::repair::{MessageSummary, ScanEnd};
use crate::model::stats::queue_snapshot::QueueKind;

/// The most origin addresses that one scan asks the broker about.
const MAX_LOOKUPS: usize = 200;
/// How many messages are searched for further addresses to ask about, once one has been met.
const LOOK_AHEAD: usize = 20_000;

/// What the broker has said of one origin address.
struct Lookup {
    /// Whether the address's messages may also reach the scanned queue by expiry.
    may_have_expired: bool,
    /// The queue that the address's messages were on their way to, if that can be told.
    queue: Option<Name>,
}

struct Origins<'a> {
    node: &'a NodeClient,
    /// The address of the scanned queue.
    address: Name,
    is_dlq: bool,
    lookups: HashMap<Name, Lookup>,
}

/// Visits each message once, with its origin corrected. A visitor cannot await the broker, so a
/// scan that meets an address to look up stops, and starts again once the answer has come.
pub async fn scan(
    node: &NodeClient,
    scan: Scan<'_>,
    visit: ScanVisitor<'_>,
) -> Result<ScanEnd, BrokerError> {
    let mut origins = Origins::of(node, scan.queue).await?;
    let mut visited: Vec<i64> = Vec::new();
    loop {
        visited.sort_unstable();
        let already_visited = visited.len();
        let mut unknown = BTreeSet::new();
        let mut looked_ahead = 0;
        let mut each = |mut summary: MessageSummary, contents: &dyn Contents| {
            if visited[..already_visited].binary_search(&summary.id).is_ok() {
                return ControlFlow::Continue(());
            }
            unknown.extend(origins.address_to_look_up(&summary));
            if unknown.is_empty() {
                visited.push(summary.id);
                origins.correct(&mut summary);
                return visit(summary, contents);
            }
            looked_ahead += 1;
            if looked_ahead < LOOK_AHEAD && origins.lookups.len() + unknown.len() < MAX_LOOKUPS {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        let end = node.scanner.scan(scan, &mut each).await?;
        if unknown.is_empty() {
            return Ok(end);
        }
        for address in unknown {
            origins.look_up(address).await?;
        }
    }
}

pub async fn complete(
    node: &NodeClient,
    queue: &str,
    browsed: &mut [Browsed],
) -> Result<(), BrokerError> {
    if browsed.iter().all(|(_, summary)| summary.origin.address.is_none()) {
        return Ok(());
    }
    let mut origins = Origins::of(node, queue).await?;
    for (_, summary) in browsed {
        if let Some(address) = origins.address_to_look_up(summary) {
            origins.look_up(address).await?;
        }
        origins.correct(summary);
    }
    Ok(())
}

fn was_bridged(summary: &MessageSummary) -> bool {
    summary.origin.queue.as_deref().and_then(bridged_node).is_some()
}

impl<'a> Origins<'a> {
    async fn of(node: &'a NodeClient, queue: &str) -> Result<Self, BrokerError> {
        let address = node.row(queue).await?.map_or_else(|| queue.into(), |row| row.address);
        let is_dlq = node.settings.dlq_kind(&address).or(node.settings.dlq_kind(queue)).is_some();
        Ok(Self { node, address, is_dlq, lookups: HashMap::default() })
    }

    fn address_to_look_up(&self, summary: &MessageSummary) -> Option<Name> {
        let address = summary.origin.address.as_ref()?;
        let is_doubtful = was_bridged(summary)
            || self.is_from_dlq(summary)
            || (summary.expired_at.is_some()
                && self.node.settings.dlq_kind(&self.address) == Some(QueueKind::DeadLetter));
        let may_ask = self.lookups.len() < MAX_LOOKUPS;
        (is_doubtful && may_ask && !self.lookups.contains_key(address)).then(|| address.clone())
    }

    async fn look_up(&mut self, address: Name) -> Result<(), BrokerError> {
        let settings = self.node.settings.of(&address).await?;
        let queue = if self.node.may_be_clustered() {
            intended_queue(&address, &self.node.recent_rows_on(&address).await?)
        } else {
            Some(address.clone())
        };
        let may_have_expired = may_expire_to(&settings, &self.address);
        self.lookups.insert(address, Lookup { may_have_expired, queue });
        // Only an origin's settings show that the scanned queue gets dead letters, and the
        // background reader may not have come to them yet.
        self.is_dlq |= self.node.settings.dlq_kind(&self.address).is_some();
        Ok(())
    }

    /// Whether the message was moved from a dead-letter queue to an ordinary one.
    fn is_from_dlq(&self, summary: &MessageSummary) -> bool {
        let origin = [&summary.origin.address, &summary.origin.queue];
        !self.is_dlq
            && origin.into_iter().flatten().any(|it| self.node.settings.dlq_kind(it).is_some())
    }

    fn correct(&self, summary: &mut MessageSummary) {
        let Some(address) = summary.origin.address.clone() else { return };
        let lookup = self.lookups.get(&address);
        if was_bridged(summary) {
            summary.origin.queue = lookup.and_then(|lookup| lookup.queue.clone());
        }
        summary.is_from_dlq = self.is_from_dlq(summary);
        summary.died_at = lock(&self.node.death_times).of(summary.id);
        if summary.expired_at.is_none() {
            return;
        }
        let by_cache = || {
            let settings = self.node.settings.cached(&address);
            settings.is_none_or(|settings| may_expire_to(&settings, &self.address))
        };
        if lookup.map_or_else(by_cache, |lookup| lookup.may_have_expired) {
            summary.origin.cause = Some("EXPIRED".into());
            summary.died_at = summary.expired_at;
        } else {
            summary.expired_at = None;
        }
    }
}

/// False if an origin with these settings sends only its dead letters to `address`.
fn may_expire_to(origin: &Settings, address: &str) -> bool {
    origin.expires_to() == Some(address) || origin.dead_letters_to() != Some(address)
}

/// The queue that a message for `address` was meant for. Any anycast queue of an address may get
/// its messages. Returns `None` for a multicast address, since the broker does not record which
/// subscriptions a message had yet to reach.
fn intended_queue(address: &Name, rows: &[QueueRow]) -> Option<Name> {
    let rows: Vec<_> = rows.iter().filter(|row| !row.name.starts_with(OWN_PREFIX)).collect();
    if rows.iter().any(|row| row.routing_type != "ANYCAST") {
        return None;
    }
    let row = rows.iter().find(|row| row.name == *address).or(rows.first());
    Some(row.map_or(address, |row| &row.name).clone())
}
