//! Queues as the management API describes them.

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value as Json};

use super::management::Management;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::settings::Settings;
use crate::model::Name;

const PAGE_SIZE: &str = "500";
const MAX_PAGES: u32 = 100;
const COLUMNS: &str = "name,type,state,exclusive,auto_delete,arguments,effective_policy_definition,consumers,messages,\
    messages_unacknowledged,message_stats.publish,message_stats.ack,message_stats.deliver_no_ack,\
    message_stats.get_no_ack,message_stats.redeliver,leader,members,online";
const REPORTED_COLUMNS: &str = "delivery_limit,consumers,messages,messages_unacknowledged,\
    messages_ready_returned,message_bytes_ready,message_stats.ack,message_stats.deliver_no_ack,\
    message_stats.get_no_ack";

pub type Definition = Map<String, Json>;

/// Deserializes a value, or else its default. The API writes an unknown value as null, `[]`, `""`
/// or "unknown".
pub fn or_default<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned + Default>(
    source: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(Json::deserialize(source)?).unwrap_or_default())
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub publish: u64,
    pub ack: u64,
    pub deliver_no_ack: u64,
    pub get_no_ack: u64,
    pub redeliver: u64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub name: Name,
    #[serde(deserialize_with = "or_default")]
    pub r#type: String,
    #[serde(deserialize_with = "or_default")]
    pub state: String,
    #[serde(deserialize_with = "or_default")]
    pub exclusive: bool,
    #[serde(deserialize_with = "or_default")]
    pub auto_delete: bool,
    #[serde(deserialize_with = "or_default")]
    pub arguments: Definition,
    #[serde(deserialize_with = "or_default")]
    pub effective_policy_definition: Definition,
    /// Missing until the queue has first reported its counters.
    #[serde(deserialize_with = "or_default")]
    pub consumers: Option<u64>,
    #[serde(deserialize_with = "or_default")]
    pub messages: u64,
    #[serde(deserialize_with = "or_default")]
    pub messages_unacknowledged: u64,
    #[serde(deserialize_with = "or_default")]
    pub message_bytes_ready: u64,
    /// How many of a quorum queue's ready messages were requeued. Reported from RabbitMQ 4.0.
    #[serde(deserialize_with = "or_default")]
    pub messages_ready_returned: Option<u64>,
    #[serde(deserialize_with = "or_default")]
    pub message_stats: Totals,
    #[serde(deserialize_with = "or_default")]
    pub leader: Option<Name>,
    #[serde(deserialize_with = "or_default")]
    pub members: Vec<Name>,
    #[serde(deserialize_with = "or_default")]
    pub online: Vec<Name>,
    pub delivery_limit: Json,
    #[serde(deserialize_with = "or_default")]
    pub policy: Option<String>,
    #[serde(deserialize_with = "or_default")]
    pub operator_policy: Option<String>,
    /// The effective settings. Only `Lookup` fills these in.
    #[serde(skip)]
    pub settings: Settings,
}

impl Queue {
    pub fn is_stream(&self) -> bool {
        self.r#type == "stream"
    }

    pub fn is_classic(&self) -> bool {
        self.r#type == "classic"
    }

    pub fn ready(&self) -> u64 {
        self.messages.saturating_sub(self.messages_unacknowledged)
    }

    pub fn argument(&self, key: &str) -> Option<&Json> {
        self.arguments
            .iter()
            .find(|(name, _)| name.strip_prefix("x-") == Some(key))
            .map(|(_, value)| value)
    }

    /// A text setting of a queue from a listing. An argument wins over a policy.
    pub fn text_setting(&self, key: &str) -> Option<&str> {
        self.argument(key).or(self.effective_policy_definition.get(key))?.as_str()
    }

    /// A limit of a queue from a listing: the lower of the argument and the policy.
    pub fn limit(&self, key: &str) -> Option<u64> {
        self.argument(key)
            .into_iter()
            .chain(self.effective_policy_definition.get(key))
            .filter_map(Json::as_u64)
            .min()
    }
}

#[derive(Debug, Deserialize)]
pub struct Page {
    pub items: Vec<Queue>,
    page_count: u32,
    total_count: usize,
}

fn page_query(number: &str) -> [(&str, &str); 3] {
    [("page", number), ("page_size", PAGE_SIZE), ("columns", COLUMNS)]
}

/// Visits the queues a page at a time. Returns whether the pages are consistent: a queue that is
/// created or deleted meanwhile shifts the others.
pub async fn visit_all(
    management: &Management,
    mut visit: impl FnMut(Vec<Queue>),
) -> Result<bool, BrokerError> {
    let Page { items, page_count, total_count } =
        management.list("queues", &page_query("1")).await?;
    let mut is_whole = true;
    let mut listed = items.len();
    visit(items);
    for number in 2..=page_count.min(MAX_PAGES) {
        let number = number.to_string();
        let Some(page) =
            management.find::<Page>(&["queues", &management.vhost], &page_query(&number)).await?
        else {
            break;
        };
        is_whole &= page.total_count == total_count;
        listed += page.items.len();
        visit(page.items);
    }
    Ok(is_whole && listed == total_count)
}

/// A queue's current arguments, and a classic queue's current totals too. Statistics are disabled
/// in the query, as the answer would otherwise be as old as the statistics.
pub async fn describe(management: &Management, name: &str) -> Result<Option<Queue>, BrokerError> {
    let query = [("disable_stats", "true"), ("enable_queue_totals", "true")];
    // RabbitMQ 4.1 repeats some of a quorum queue's fields, which a struct would refuse.
    let found: Option<Json> = management.find(&["queues", &management.vhost, name], &query).await?;
    found.map(serde_json::from_value).transpose().map_err(|error| {
        BrokerError::config(format!(
            "the management API's description of a queue cannot be read: {error}"
        ))
    })
}

/// The statistics that a queue last reported, which may be seconds old.
pub async fn reported(management: &Management, name: &str) -> Result<Queue, BrokerError> {
    let query = [("columns", REPORTED_COLUMNS)];
    Ok(management.find(&["queues", &management.vhost, name], &query).await?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_api_does_not_know_reads_as_nothing_and_the_lower_limit_holds() {
        let text = r#"{"name":"q","exclusive":null,"consumers":"unknown","online":null,"message_stats":[],
            "arguments":{"x-max-length":9,"x-dead-letter-exchange":"own"},
            "effective_policy_definition":{"max-length":5,"dead-letter-exchange":"policy"}}"#;
        let queue: Queue = serde_json::from_str(text).unwrap();
        assert_eq!(
            (queue.consumers, queue.limit("max-length"), queue.limit("expires")),
            (None, Some(5), None)
        );
        assert_eq!(queue.text_setting("dead-letter-exchange"), Some("own"));
    }
}
