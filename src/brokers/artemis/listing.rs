//! The broker's paged listings of queues and consumers.

use std::fmt;

use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::control::Control;
use crate::model::Name;
use crate::model::repair::QueueState;
use crate::model::stats::queue_snapshot::{Counters, MAX_QUEUES, QueueKind};
use crate::protocols::core;

const PAGE_SIZE: usize = 1_000;
const MAX_CONSUMERS: usize = 2_000;
pub const EVERYTHING: &str = r#"{"field":"","operation":"","value":""}"#;

#[derive(Deserialize)]
struct Page<T> {
    data: Vec<T>,
    count: usize,
}

pub struct Listing<T> {
    pub rows: Vec<T>,
    /// The listing is known to have missed no row.
    pub is_exhaustive: bool,
    /// How many rows the broker has.
    pub count: usize,
}

/// A number or a flag. Listings give each as a string.
#[derive(Default)]
pub struct Cell(pub u64);

impl<'de> Deserialize<'de> for Cell {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl Visitor<'_> for Cell {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a number or a flag")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(text.parse().unwrap_or(u64::from(text == "true"))))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self, E> {
        Ok(Self(number.try_into().unwrap_or(0)))
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Self, E> {
        Ok(Self(flag.into()))
    }
}

/// A row of `listQueues`. The counters that proofs rest on have no default, so that a broker that
/// lacks one does not read as idle.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct QueueRow {
    pub id: Cell,
    pub name: Name,
    pub address: Name,
    pub routing_type: String,
    #[serde(default)]
    pub filter: String,
    pub temporary: Cell,
    pub purge_on_no_consumers: Cell,
    messages_added: Cell,
    messages_acked: Cell,
    message_count: Cell,
    delivering_count: Cell,
    consumer_count: Cell,
    #[serde(default)]
    scheduled_count: Cell,
    #[serde(default)]
    messages_expired: Cell,
    #[serde(default)]
    messages_killed: Cell,
    #[serde(default)]
    pub internal_queue: Cell,
    enabled: Option<Cell>,
    #[serde(default)]
    pub ring_size: Cell,
    #[serde(default)]
    last_value: Cell,
    /// A queue with a last-value key keeps only last values, whatever `last_value` says.
    last_value_key: Option<String>,
}

impl QueueRow {
    fn keeps_last_values(&self) -> bool {
        self.last_value.0 != 0 || self.last_value_key.as_ref().is_some_and(|key| !key.is_empty())
    }

    pub fn counters(&self) -> Counters {
        Counters {
            added: self.messages_added.0,
            acknowledged: self.messages_acked.0,
            expired: self.messages_expired.0,
            dead_lettered: self.messages_killed.0,
            depth: self.message_count.0,
            in_delivery: self.delivering_count.0,
            scheduled: self.scheduled_count.0,
            consumers: self.consumer_count.0,
        }
    }

    /// The queue's state, with the first hazard that its attributes pose to a message sent there.
    pub fn state(&self) -> QueueState {
        let hazards = [
            (
                self.enabled.as_ref().is_some_and(|it| it.0 == 0),
                "is disabled, and would discard it",
            ),
            (
                self.purge_on_no_consumers.0 != 0 && self.consumer_count.0 == 0,
                "has no consumer, and is set to discard messages then",
            ),
            (
                self.ring_size.0 != 0,
                "is a ring, which discards its oldest message for each new one when full",
            ),
            (self.keeps_last_values(), "keeps only last values, so it could replace a newer one"),
        ];
        QueueState {
            semantics: super::view::QUEUE,
            holding_queue: None,
            counters: self.counters(),
            hazard: hazards.into_iter().find_map(|(holds, hazard)| holds.then_some(hazard)),
            kind: if self.temporary.0 != 0 { QueueKind::Temporary } else { QueueKind::Regular },
            caveat: None,
            name: self.name.clone(),
            address: self.address.clone(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ConsumerRow {
    pub session: String,
    pub queue: Name,
    pub user: String,
    pub validated_user: String,
    pub remote_address: String,
    pub protocol: String,
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub messages_in_transit: Option<Cell>,
}

/// Lists all queues. Above `MAX_QUEUES` it reads only the first page, because the broker sorts all
/// queues again for each page.
pub async fn all_queues(link: &Control) -> core::Result<Listing<QueueRow>> {
    list(link, "listQueues", EVERYTHING, MAX_QUEUES, PAGE_SIZE).await
}

pub async fn non_temporary_queues(link: &Control) -> core::Result<Listing<QueueRow>> {
    list(link, "listQueues", &equals("temporary", "false"), MAX_QUEUES, MAX_QUEUES).await
}

pub async fn consumers(link: &Control) -> core::Result<Vec<ConsumerRow>> {
    Ok(list(link, "listConsumers", EVERYTHING, MAX_CONSUMERS, MAX_CONSUMERS).await?.rows)
}

pub async fn queues_where(link: &Control, field: &str, value: &str) -> core::Result<Vec<QueueRow>> {
    Ok(list(link, "listQueues", &equals(field, value), PAGE_SIZE, PAGE_SIZE).await?.rows)
}

pub fn contains(field: &str, text: &str) -> String {
    json!({"field": field, "operation": "CONTAINS", "value": text}).to_string()
}

fn equals(field: &str, value: &str) -> String {
    json!({"field": field, "operation": "EQUALS", "value": value}).to_string()
}

/// The counters of the queues on one address, ours included.
pub async fn queues_on(link: &Control, address: &str) -> core::Result<Vec<(Name, Counters)>> {
    let rows = queues_where(link, "address", address).await?;
    Ok(rows.iter().map(|row| (row.name.clone(), row.counters())).collect())
}

pub async fn queues_containing(link: &Control, text: &str) -> core::Result<Vec<QueueRow>> {
    Ok(list(link, "listQueues", &contains("name", text), PAGE_SIZE, PAGE_SIZE).await?.rows)
}

pub async fn row_named(link: &Control, name: &str) -> core::Result<Option<QueueRow>> {
    Ok(queues_where(link, "name", name).await?.into_iter().find(|row| *row.name == *name))
}

/// All of a node's queues, or `None` if it has more than `most`.
pub async fn few_queues(link: &Control, most: usize) -> core::Result<Option<Vec<QueueRow>>> {
    let arguments = [json!(EVERYTHING), json!(1), json!(most)];
    let page: Page<QueueRow> = link.json("broker", "listQueues", &arguments).await?;
    Ok((page.count == page.data.len()).then_some(page.data))
}

/// Reads all rows if there are at most `most`, and otherwise the first `part` rows.
pub async fn list<T: DeserializeOwned>(
    link: &Control,
    operation: &str,
    condition: &str,
    most: usize,
    part: usize,
) -> core::Result<Listing<T>> {
    let mut rows = Vec::new();
    let mut counts = Vec::new();
    for number in 1.. {
        let page: Page<T> = link
            .json("broker", operation, &[json!(condition), json!(number), json!(PAGE_SIZE)])
            .await?;
        rows.extend(page.data);
        counts.push(page.count);
        if number * PAGE_SIZE >= if page.count > most { part } else { page.count } {
            break;
        }
    }
    Ok(Listing {
        is_exhaustive: counts.iter().all(|count| *count == rows.len()),
        count: counts.into_iter().max().unwrap_or(0),
        rows,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_is_read_whether_or_not_it_is_quoted() {
        let cells = r#"["7", 7, "true", true, "false", false, "-1", -1]"#;
        let cells: Vec<Cell> = serde_json::from_str(cells).unwrap();
        assert_eq!(Vec::from_iter(cells.iter().map(|it| it.0)), [7, 7, 1, 1, 0, 0, 0, 0]);
    }
}
