//! The parts of a tap that outlast our connection: settings, address and diverts.
//!
//! These objects are created in that order, and the diverts are removed first, because a divert
//! whose address or settings are missing can fail the applications' sends.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value as Json, json};

use super::diverts::Divert;
use super::names::TapName;
use crate::brokers::artemis::connection::Link;
use crate::brokers::artemis::listing;
use crate::model::glob::Glob;
use crate::protocols::core::{self, CoreError};

/// The tap address's expiry delay: some 300 years, in milliseconds. The broker adds it to its clock
/// to give an expiration to each copy that has none, which tells us when it routed the message.
pub const CLOCK_OFFSET: i64 = 10_000_000_000_000;
const MAX_BYTES: i64 = 64 << 20;
pub const MAX_MESSAGES: usize = 100_000;

/// The memory that waiting copies may use, given the broker's `global-max-size`.
pub fn byte_limit(global_max_size: i64) -> i64 {
    if global_max_size > 0 { (global_max_size / 4).clamp(1 << 20, MAX_BYTES) } else { MAX_BYTES }
}

fn settings(byte_limit: i64) -> Json {
    json!({
        // Any other policy fails the producer, fills the disk or blocks everyone.
        "addressFullMessagePolicy": "DROP",
        "maxSizeBytes": byte_limit,
        "maxSizeMessages": MAX_MESSAGES,
        "pageSizeBytes": byte_limit / 8,
        // A duplicate-detection id that was seen here before would roll back the producer's send.
        "idCacheSize": 0,
        // No copy may reach a dead-letter or expiry queue.
        "sendToDLAOnNoRoute": false,
        "deadLetterAddress": "",
        "expiryAddress": "",
        "autoCreateDeadLetterResources": false,
        "autoCreateExpiryResources": false,
        "maxDeliveryAttempts": -1,
        "expiryDelay": CLOCK_OFFSET,
        "minExpiryDelay": -1,
        "maxExpiryDelay": -1,
        "slowConsumerThreshold": -1,
        "autoDeleteAddresses": false,
        "configDeleteAddresses": "OFF",
        "retroactiveMessageCount": 0,
    })
}

pub struct BrokerObjects<'a> {
    pub link: &'a Link,
    pub tap: &'a TapName,
}

impl BrokerObjects<'_> {
    async fn run(&self, operation: &str, arguments: &[Json]) -> core::Result<()> {
        self.link.operation::<Json>("broker", operation, arguments).await.map(drop)
    }

    async fn read_settings(&self) -> core::Result<Map<String, Json>> {
        self.link.json("broker", "getAddressSettingsAsJSON", &[self.tap.address().into()]).await
    }

    pub async fn write_settings(&self, byte_limit: i64) -> core::Result<()> {
        let arguments = [self.tap.settings_match(), settings(byte_limit).to_string()];
        self.run("addAddressSettings", &arguments.map(Json::from)).await
    }

    /// Describes the first setting whose effective value is not the one that we wrote.
    pub async fn differing_setting(&self, byte_limit: i64) -> core::Result<Option<String>> {
        let found = self.read_settings().await?;
        let wanted = settings(byte_limit);
        let mut wanted = wanted.as_object().into_iter().flatten();
        Ok(wanted.find_map(|(key, wanted)| {
            let found = found.get(key).unwrap_or(&Json::Null);
            let is_same = found == wanted || (found.is_null() && wanted == "");
            (!is_same).then(|| format!("{key} is {found}, not {wanted}"))
        }))
    }

    pub async fn has_settings(&self) -> core::Result<bool> {
        Ok(self.read_settings().await?.get("expiryDelay") == Some(&CLOCK_OFFSET.into()))
    }

    async fn has_address(&self) -> core::Result<bool> {
        let names: Vec<String> = self.link.attribute("broker", "addressNames").await?;
        Ok(names.contains(&self.tap.address()))
    }

    /// Creates the address explicitly. One that was created with our queue would vanish with it.
    pub async fn add_address(&self) -> core::Result<()> {
        if self.has_address().await? {
            return Ok(());
        }
        self.run("createAddress", &[self.tap.address().into(), "MULTICAST".into()]).await
    }

    pub async fn add_divert(&self, name: &str, divert: &Divert) -> core::Result<()> {
        // Bindings that share a routing name take turns, so a shared name would steal messages.
        let routing_name = name;
        let is_exclusive = false;
        let transformer = Json::Null;
        let source = &divert.source;
        let address = self.tap.address();
        let filter = &divert.filter;
        let arguments = json!([
            name,
            routing_name,
            source,
            address,
            is_exclusive,
            filter,
            transformer,
            "MULTICAST"
        ]);
        self.run("createDivert", arguments.as_array().map_or(&[], Vec::as_slice)).await
    }

    pub async fn remove_divert(&self, name: &str) -> core::Result<()> {
        self.run("destroyDivert", &[name.into()]).await
    }

    /// The names of this tap's diverts, and the names of the diverts that belong to no tap.
    pub async fn diverts(&self) -> core::Result<(BTreeSet<String>, BTreeSet<String>)> {
        let names: Vec<String> = self.link.attribute("broker", "divertNames").await?;
        let of = |tap: Option<&TapName>| {
            names.iter().filter(|name| TapName::of(name).as_ref() == tap).cloned().collect()
        };
        Ok((of(Some(self.tap)), of(None)))
    }

    /// Removes this tap's diverts, and returns how many there were.
    pub async fn remove_diverts(&self) -> core::Result<usize> {
        let (own, _) = self.diverts().await?;
        for name in &own {
            self.remove_divert(name).await?;
        }
        Ok(own.len())
    }

    /// Whether an agent is reading this tap.
    pub async fn is_in_use(&self) -> core::Result<bool> {
        let queues = listing::queues_on(self.link, &self.tap.address()).await?;
        Ok(queues.iter().any(|(_, queue)| queue.consumers > 0))
    }

    /// Removes the whole tap, and returns how many diverts it had. The address goes last: settings
    /// cannot be listed, so only the address would lead a later cleanup to them.
    pub async fn remove(&self) -> core::Result<usize> {
        let removed = self.remove_diverts().await?;
        if !self.diverts().await?.0.is_empty() {
            return Err(CoreError::Management(
                "another agent is making diverts for this tap".into(),
            ));
        }
        self.run("removeAddressSettings", &[self.tap.settings_match().into()]).await?;
        if self.has_address().await? {
            let with_its_queues = true;
            self.run("deleteAddress", &[self.tap.address().into(), with_its_queues.into()]).await?;
        }
        Ok(removed)
    }
}

/// Every agent's taps on a node.
pub async fn all_taps(link: &Link) -> core::Result<BTreeSet<TapName>> {
    let mut taps = BTreeSet::new();
    for attribute in ["divertNames", "addressNames"] {
        let names: Vec<String> = link.attribute("broker", attribute).await?;
        taps.extend(names.iter().filter_map(|name| TapName::of(name)));
    }
    Ok(taps)
}

/// The diverts that belong to no tap, by name, each with its source if it is exclusive. An
/// exclusive divert takes a message before our diverts see it.
#[derive(Debug, Default)]
pub struct ForeignDiverts(BTreeMap<String, Option<Glob>>);

impl ForeignDiverts {
    pub async fn update(&mut self, link: &Link, names: BTreeSet<String>) -> core::Result<()> {
        self.0.retain(|name, _| names.contains(name));
        for name in names {
            let resource = format!("divert.{name}");
            if let Entry::Vacant(entry) = self.0.entry(name) {
                let is_exclusive: bool = link.attribute(&resource, "exclusive").await?;
                let source: String = link.attribute(&resource, "address").await?;
                entry.insert(is_exclusive.then(|| Glob::new(&source)));
            }
        }
        Ok(())
    }

    pub fn exclusive(&self) -> impl Iterator<Item = (&String, &Glob)> {
        self.0.iter().filter_map(|(name, source)| Some((name, source.as_ref()?)))
    }
}
