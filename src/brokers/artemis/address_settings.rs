//! The address settings that bear on sampling, cached, and the dead-letter addresses that they name.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use serde::Deserialize;

use super::connection::Connection;
use crate::brokers::Fault;
use crate::model::Micros;
use crate::model::survey::QueueKind;
use crate::{clock, lock};

const FRESH_FOR: Micros = Micros::minutes(1);
const MAX_CACHED: usize = 25_000;
/// No setting but the catch-all matches this.
const PLAIN_ADDRESS: &str = "brokerscope-defaults";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    #[serde(alias = "DLA")]
    dead_letter_address: Option<String>,
    pub expiry_address: Option<String>,
    max_size_messages: Option<i64>,
    pub management_browse_page_size: Option<i64>,
    pub address_full_message_policy: Option<String>,
    pub page_full_message_policy: Option<String>,
}

impl Settings {
    /// Looking at a queued AMQP message adds one to its address's count for good, so an address
    /// with this limit would in time page or refuse messages while it is empty.
    pub fn limits_message_count(&self) -> bool {
        self.max_size_messages.is_some_and(|limit| limit > 0)
    }
}

#[derive(Default)]
struct Cache {
    /// With the connection that each was read over, and when.
    settings: HashMap<String, (u64, Micros, Settings)>,
    graveyards: HashMap<String, QueueKind>,
}

pub struct AddressSettings {
    connection: Arc<Connection>,
    cache: Mutex<Cache>,
}

impl AddressSettings {
    pub fn new(connection: Arc<Connection>, dead_letter_queues: &[String]) -> Self {
        let graveyards =
            dead_letter_queues.iter().map(|name| (name.clone(), QueueKind::DeadLetter)).collect();
        Self { connection, cache: Mutex::new(Cache { graveyards, ..Cache::default() }) }
    }

    pub async fn read_defaults(&self) -> Result<(), Fault> {
        self.of(PLAIN_ADDRESS).await.map(drop)
    }

    pub async fn of(&self, address: &str) -> Result<Settings, Fault> {
        let link = self.connection.control()?;
        if let Some((number, read_at, settings)) = lock(&self.cache).settings.get(address)
            && *number == link.number
            && clock::now() - *read_at < FRESH_FOR
        {
            return Ok(settings.clone());
        }
        let read = link.json("broker", "getAddressSettingsAsJSON", &[address.into()]).await;
        let settings: Settings = read
            .map_err(|error| self.connection.management_fault(&error, "read address settings"))?;

        let mut cache = lock(&self.cache);
        if cache.settings.len() >= MAX_CACHED {
            cache.settings.clear();
        }
        cache.settings.insert(address.to_owned(), (link.number, clock::now(), settings.clone()));
        // An address that takes both kinds counts as one for expired messages, which say what they are.
        let named = [
            (&settings.dead_letter_address, QueueKind::DeadLetter),
            (&settings.expiry_address, QueueKind::Expiry),
        ];
        for (name, kind) in named {
            if let Some(name) =
                name.clone().filter(|name| !name.is_empty() && cache.graveyards.len() < MAX_CACHED)
            {
                let known = cache.graveyards.entry(name).or_insert(kind);
                *known = if kind == QueueKind::Expiry { kind } else { *known };
            }
        }
        Ok(settings)
    }

    /// When an address's settings were last read.
    pub fn read_at(&self, address: &str) -> Option<Micros> {
        lock(&self.cache).settings.get(address).map(|(_, read_at, _)| *read_at)
    }

    /// Whether some address sends its dead letters or expired messages to `name`.
    pub fn graveyard(&self, name: &str) -> Option<QueueKind> {
        lock(&self.cache).graveyards.get(name).copied()
    }
}
