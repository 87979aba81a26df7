//! The services that connections are named after, for the `requester` and `responder` of a flow.
//!
//! The firehose gives only a connection's addresses. Its name comes from the broker's event when it
//! opens, and from a listing if it is older than the agent or there are no events.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::or_default;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::recent::Recent;
use crate::lock;
use crate::model::Name;
use crate::model::ids::hash;

const LISTING_PAUSE: Duration = Duration::from_secs(5);
const MAX_PAGES: u32 = 10;
const LONGEST_NAME: usize = 200;

#[derive(Deserialize)]
struct Page {
    items: Vec<Connection>,
    page_count: u32,
}

#[derive(Deserialize)]
struct Connection {
    name: String,
    #[serde(default, deserialize_with = "or_default")]
    user_provided_name: Option<String>,
}

#[derive(Default)]
pub struct Services {
    by_connection: Mutex<Recent<Option<Name>>>,
    has_unknown: AtomicBool,
    next_listing: Mutex<Option<Instant>>,
}

impl Services {
    /// `connection` is the hash of the broker's name for the connection.
    pub fn of(&self, connection: u64) -> Option<Name> {
        let mut known = lock(&self.by_connection);
        self.has_unknown.fetch_or(!known.contains(connection), Ordering::Relaxed);
        known.entry(connection).clone()
    }

    pub fn add(&self, connection: &str, given_name: Option<&str>) {
        *lock(&self.by_connection).entry(hash(0, connection.as_bytes())) =
            given_name.and_then(service);
    }

    /// Lists the connections the first time, and again after an unknown one has been seen.
    pub async fn refresh(&self, management: &Management) -> Result<(), BrokerError> {
        let began = Instant::now();
        let is_wanted = |due| due <= began && self.has_unknown.swap(false, Ordering::Relaxed);
        if !lock(&self.next_listing).is_none_or(is_wanted) {
            return Ok(());
        }
        let listed = self.list(management).await;
        *lock(&self.next_listing) = Some(began + LISTING_PAUSE.max(began.elapsed() * 20));
        listed
    }

    async fn list(&self, management: &Management) -> Result<(), BrokerError> {
        for number in 1..=MAX_PAGES {
            let page = number.to_string();
            let query =
                [("page", &*page), ("page_size", "500"), ("columns", "name,user_provided_name")];
            let path = ["vhosts", &management.vhost, "connections"];
            let Some(Page { items, page_count }) = management.find(&path, &query).await? else {
                break;
            };
            for connection in items {
                self.add(&connection.name, connection.user_provided_name.as_deref());
            }
            if number >= page_count {
                break;
            }
        }
        Ok(())
    }
}

/// Leaves out what changes at each start: oslo.messaging appends ":pid:uuid" to the program's name.
/// Spring's default, "beanName#hash:number", names no service at all.
pub fn service(given_name: &str) -> Option<Name> {
    let name = given_name.split(':').next()?.trim();
    (!name.is_empty() && !name.contains('#') && name.len() <= LONGEST_NAME).then(|| name.into())
}
