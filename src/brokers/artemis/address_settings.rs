//! Caches the address settings that affect sampling and jobs, and records which addresses they name
//! as dead-letter or expiry addresses.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use serde::Deserialize;

use super::connection::Connection;
use crate::brokers::BrokerError;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::{TimeDelta, Timestamp};
use crate::{clock, lock};

const FRESH_FOR: TimeDelta = TimeDelta::minutes(1);
const MAX_CACHED: usize = 25_000;
/// An address that only the catch-all address setting matches.
const PLAIN_ADDRESS: &str = "brokerscope-defaults";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    #[serde(alias = "DLA")]
    dead_letter_address: Option<String>,
    pub expiry_address: Option<String>,
    pub auto_create_dead_letter_resources: Option<bool>,
    pub auto_create_expiry_resources: Option<bool>,
    expiry_delay: Option<i64>,
    min_expiry_delay: Option<i64>,
    max_expiry_delay: Option<i64>,
    no_expiry: Option<bool>,
    pub max_size_bytes: Option<i64>,
    pub max_size_messages: Option<i64>,
    pub page_size_bytes: Option<i64>,
    pub page_limit_bytes: Option<i64>,
    pub page_limit_messages: Option<i64>,
    pub management_browse_page_size: Option<i64>,
    pub address_full_message_policy: Option<String>,
    pub page_full_message_policy: Option<String>,
    disk_full_message_policy: Option<String>,
}

impl Settings {
    pub fn dead_letters_to(&self) -> Option<&str> {
        self.dead_letter_address.as_deref().filter(|name| !name.is_empty())
    }

    pub fn expires_to(&self) -> Option<&str> {
        self.expiry_address.as_deref().filter(|name| !name.is_empty())
    }

    /// Whether `wanted` is the policy for a full address, a full page store or a full disk.
    pub fn has_full_policy(&self, wanted: &str) -> bool {
        let policies = [
            &self.address_full_message_policy,
            &self.page_full_message_policy,
            &self.disk_full_message_policy,
        ];
        policies.into_iter().any(|policy| policy.as_deref() == Some(wanted))
    }

    /// The time to live that the broker gives a message that has none. No moved message has one.
    pub fn imposed_expiry(&self) -> Option<TimeDelta> {
        let delays = [self.expiry_delay, self.max_expiry_delay, self.min_expiry_delay];
        let delay = delays.into_iter().flatten().find(|millis| *millis >= 0)?;
        (self.no_expiry != Some(true)).then(|| TimeDelta::millis(delay))
    }

    /// Whether `max-size-messages` is set. Browsing a queued AMQP message permanently adds one to
    /// its address's count, so such an address would in time page or refuse messages while empty.
    pub fn limits_message_count(&self) -> bool {
        self.max_size_messages.is_some_and(|limit| limit > 0)
    }
}

#[derive(Default)]
struct Cache {
    /// By address: the number of the connection that read the settings, when, and the settings.
    settings: HashMap<String, (u64, Timestamp, Settings)>,
    dlq_addresses: HashMap<String, QueueKind>,
}

pub struct AddressSettings {
    connection: Arc<Connection>,
    /// Those of `[[broker.dlq]]`, which stay known when the cache is emptied.
    configured_dlqs: Vec<String>,
    cache: Mutex<Cache>,
}

impl AddressSettings {
    pub fn new(connection: Arc<Connection>, dead_letter_queues: &[String]) -> Self {
        let dlq_addresses =
            dead_letter_queues.iter().map(|name| (name.clone(), QueueKind::DeadLetter)).collect();
        Self {
            connection,
            configured_dlqs: dead_letter_queues.to_vec(),
            cache: Mutex::new(Cache { dlq_addresses, ..Cache::default() }),
        }
    }

    pub async fn read_defaults(&self) -> Result<(), BrokerError> {
        self.of(PLAIN_ADDRESS).await.map(drop)
    }

    pub async fn of(&self, address: &str) -> Result<Settings, BrokerError> {
        let link = self.connection.control()?;
        if let Some((number, read_at, settings)) = lock(&self.cache).settings.get(address)
            && *number == link.number
            && clock::now() - *read_at < FRESH_FOR
        {
            return Ok(settings.clone());
        }
        self.read(address).await
    }

    /// Reads the settings from the broker, bypassing the cache, and caches them.
    pub async fn read(&self, address: &str) -> Result<Settings, BrokerError> {
        let link = self.connection.control()?;
        let read = link.json("broker", "getAddressSettingsAsJSON", &[address.into()]).await;
        let settings: Settings = read
            .map_err(|error| self.connection.management_error(&error, "read address settings"))?;

        let mut cache = lock(&self.cache);
        if cache.settings.len() >= MAX_CACHED {
            let all = std::mem::take(&mut cache.settings).into_values();
            let named = all.flat_map(|(.., it)| [it.dead_letter_address, it.expiry_address]);
            let named: foldhash::HashSet<String> = named.flatten().collect();
            cache
                .dlq_addresses
                .retain(|name, _| named.contains(name) || self.configured_dlqs.contains(name));
        }
        cache.settings.insert(address.to_owned(), (link.number, clock::now(), settings.clone()));
        // An address that takes both dead letters and expired messages counts as an expiry address,
        // because an expired message can be recognised by its headers.
        let named = [
            (&settings.dead_letter_address, QueueKind::DeadLetter),
            (&settings.expiry_address, QueueKind::Expiry),
        ];
        for (name, kind) in named {
            if let Some(name) = name
                .clone()
                .filter(|name| !name.is_empty() && cache.dlq_addresses.len() < MAX_CACHED)
            {
                let known = cache.dlq_addresses.entry(name).or_insert(kind);
                if kind == QueueKind::Expiry {
                    *known = kind;
                }
            }
        }
        Ok(settings)
    }

    /// An address's settings as they were last read, however long ago.
    pub fn cached(&self, address: &str) -> Option<Settings> {
        lock(&self.cache).settings.get(address).map(|(.., settings)| settings.clone())
    }

    /// When an address's settings were last read.
    pub fn read_at(&self, address: &str) -> Option<Timestamp> {
        lock(&self.cache).settings.get(address).map(|(_, read_at, _)| *read_at)
    }

    /// Returns `None` unless `name` is known to receive dead letters or expired messages.
    pub fn dlq_kind(&self, name: &str) -> Option<QueueKind> {
        lock(&self.cache).dlq_addresses.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(json: serde_json::Value) -> Settings {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn each_of_the_three_full_policies_counts() {
        for key in ["addressFullMessagePolicy", "pageFullMessagePolicy", "diskFullMessagePolicy"] {
            assert!(settings(json!({key: "DROP"})).has_full_policy("DROP"), "{key}");
            assert!(!settings(json!({key: "FAIL"})).has_full_policy("DROP"), "{key}");
        }
    }

    #[test]
    fn the_imposed_expiry_is_the_delay_then_the_maximum_then_the_minimum() {
        let millis = |json| settings(json).imposed_expiry().map(|delay| delay.0 / 1_000);
        assert_eq!(millis(json!({"expiryDelay": 5, "maxExpiryDelay": 7})), Some(5));
        assert_eq!(
            millis(json!({"expiryDelay": -1, "minExpiryDelay": 3, "maxExpiryDelay": 7})),
            Some(7)
        );
        assert_eq!(millis(json!({"minExpiryDelay": 3, "maxExpiryDelay": -1})), Some(3));
        assert_eq!(millis(json!({"expiryDelay": 5, "noExpiry": true})), None);
        assert_eq!(millis(json!({"expiryDelay": -1})), None);
    }
}
