//! A user's own convention, from `[convention.dead_letter]` in the configuration.

use serde::Deserialize;

use super::names::{queue_name, routing_key, topic_name};
use super::{FAILED, FailureInfo, is_listed, values};
use crate::model::conventions::calls::OneOrMany;
use crate::model::conventions::{Broker, HeaderValue, Headers};
use crate::model::glob::Glob;
use crate::model::{Name, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Declared {
    /// The name of the `[[convention]]` that this belongs to.
    #[serde(skip)]
    pub name: Name,
    /// The queues or topics that hold such dead letters.
    queues: OneOrMany<Glob>,
    queue_header: Option<String>,
    exchange_header: Option<String>,
    routing_key_header: Option<String>,
    topic_header: Option<String>,
    partition_header: Option<String>,
    offset_header: Option<String>,
    error_type_header: Option<String>,
    error_text_header: Option<String>,
    time_header: Option<String>,
    /// What a replay drops besides the headers above. A name that ends in `*` is a prefix.
    drop_headers: OneOrMany<String>,
}

impl Declared {
    /// Fails with the key at fault, and what is wrong with it.
    pub fn check(&self) -> Result<(), (&'static str, &'static str)> {
        let is_blank = |text: &str| text.trim().is_empty();
        if let Some((key, _)) = self.named().find(|(_, name)| is_blank(name) || name.contains('*'))
        {
            return Err((key, "give the whole name of one header"));
        }
        let has_origin = [&self.queue_header, &self.exchange_header, &self.topic_header]
            .map(|header| usize::from(header.is_some()));
        let is_bad_drop = |pattern: &String| {
            let stem = pattern.strip_suffix('*').unwrap_or(pattern);
            is_blank(stem) || stem.contains('*')
        };
        let is_bad_queue = |glob: &Glob| is_blank(&glob.pattern().replace(['*', '?'], ""));
        let is_for_topics = self.is_for_topics();
        let faults = [
            (
                has_origin.iter().sum::<usize>() != 1,
                "queue_header",
                "give exactly one of queue_header, exchange_header and topic_header, to say where a message failed",
            ),
            (
                self.exchange_header.is_some() && self.routing_key_header.is_none(),
                "routing_key_header",
                "exchange_header needs this too, to find the queue that failed",
            ),
            (
                is_for_topics && self.routing_key_header.is_some(),
                "routing_key_header",
                "a topic has no routing key: remove this, or topic_header",
            ),
            (
                !is_for_topics && self.partition_header.is_some(),
                "partition_header",
                "a queue has no partitions: remove this, or give topic_header",
            ),
            (
                self.offset_header.is_some() && self.partition_header.is_none(),
                "offset_header",
                "an offset needs partition_header too",
            ),
            (
                self.drop_headers.iter().any(is_bad_drop),
                "drop_headers",
                "give names, or prefixes such as \"x-acme-*\"",
            ),
            (
                self.queues.iter().any(is_bad_queue),
                "queues",
                "this would list every work queue as a dead-letter queue: give patterns such as \"*.failed\"",
            ),
        ];
        faults.into_iter().find(|it| it.0).map_or(Ok(()), |(_, key, fault)| Err((key, fault)))
    }

    /// The one kind of broker whose dead letters this can describe.
    pub fn broker(&self) -> Broker {
        if self.is_for_topics() { Broker::Kafka } else { Broker::RabbitMq }
    }

    /// The patterns of the queues or topics that hold such dead letters.
    pub fn holders(&self) -> impl Iterator<Item = &str> {
        self.queues.iter().map(Glob::pattern)
    }

    /// Each key that names a header, with that header.
    fn named(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let keys = [
            ("queue_header", &self.queue_header),
            ("exchange_header", &self.exchange_header),
            ("routing_key_header", &self.routing_key_header),
            ("topic_header", &self.topic_header),
            ("partition_header", &self.partition_header),
            ("offset_header", &self.offset_header),
            ("error_type_header", &self.error_type_header),
            ("error_text_header", &self.error_text_header),
            ("time_header", &self.time_header),
        ];
        keys.into_iter().filter_map(|(key, header)| Some((key, header.as_deref()?)))
    }

    pub(super) fn is_for_topics(&self) -> bool {
        self.topic_header.is_some()
    }

    pub(super) fn is_holder(&self, name: &str) -> bool {
        self.queues.iter().any(|glob| glob.matches(name))
    }

    pub(super) fn reads(&self, header: &[u8]) -> bool {
        self.named().any(|(_, name)| name.as_bytes() == header)
    }

    /// Whether a failure adds this header, so that a replay drops it.
    pub(super) fn adds(&self, header: &[u8]) -> bool {
        self.reads(header) || is_listed(&self.drop_headers, header)
    }

    pub(super) fn read_in_queue(&self, headers: &dyn Headers) -> Option<FailureInfo> {
        let origin =
            value(headers, &self.queue_header).or(value(headers, &self.exchange_header))?;
        let key = routing_key(value(headers, &self.routing_key_header));
        let cause = Some(self.cause(headers));
        let located = match self.queue_header {
            Some(_) => FailureInfo::new(queue_name(origin.text()), cause),
            None => FailureInfo::of_route(origin.text(), key.clone(), cause),
        };
        let located = located.with_text(self.error_text(headers));
        Some(FailureInfo { routing_key: key, failed_at: self.time(headers), ..located })
    }

    pub(super) fn read_in_topic(&self, headers: &dyn Headers) -> Option<FailureInfo> {
        let topic = topic_name(value(headers, &self.topic_header)?.bytes()?).map(Name::from);
        Some(FailureInfo {
            partition: value(headers, &self.partition_header).and_then(values::partition),
            offset: value(headers, &self.offset_header).and_then(values::number),
            failed_at: self.time(headers),
            ..FailureInfo::new(topic, Some(self.cause(headers))).with_text(self.error_text(headers))
        })
    }

    fn cause<'a>(&self, headers: &'a dyn Headers) -> &'a str {
        let text = |name| values::first_line(value(headers, name)?.text()?);
        text(&self.error_type_header).or_else(|| text(&self.error_text_header)).unwrap_or(FAILED)
    }

    fn error_text<'a>(&self, headers: &'a dyn Headers) -> Option<&'a str> {
        value(headers, &self.error_text_header)?.text()
    }

    fn time(&self, headers: &dyn Headers) -> Option<Timestamp> {
        value(headers, &self.time_header).and_then(values::time)
    }
}

fn value<'a>(headers: &'a dyn Headers, name: &Option<String>) -> Option<HeaderValue<'a>> {
    headers.get(name.as_ref()?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::model::conventions::dead_letters::{Place, queues, topics};

    fn declared(keys: Json) -> [Declared; 1] {
        [serde_json::from_value(keys).unwrap()]
    }

    #[test]
    fn each_fault_names_its_key() {
        for (keys, key) in [
            (json!({}), "queue_header"),
            (json!({"queue_header": "q", "topic_header": "t"}), "queue_header"),
            (json!({"queue_header": "q", "time_header": " "}), "time_header"),
            (json!({"exchange_header": "e"}), "routing_key_header"),
            (json!({"topic_header": "t", "routing_key_header": "k"}), "routing_key_header"),
            (json!({"queue_header": "q", "partition_header": "p"}), "partition_header"),
            (json!({"topic_header": "t", "offset_header": "o"}), "offset_header"),
            (json!({"queue_header": "q", "drop_headers": ["*"]}), "drop_headers"),
            (json!({"queue_header": "q", "queues": ["#"]}), "queues"),
        ] {
            assert_eq!(declared(keys.clone())[0].check().unwrap_err().0, key, "{keys}");
        }
        assert!(serde_json::from_value::<Declared>(json!({"queue": "q"})).is_err());
    }

    #[test]
    fn a_users_convention_counts_before_a_framework_and_only_on_its_kind_of_broker() {
        let keys = json!({"exchange_header": "e", "routing_key_header": "k", "error_text_header": "why", "drop_headers": ["try-*"]});
        let own = declared(keys);
        assert_eq!(own[0].check(), Ok(()));
        let headers = json!({"e": "shop", "k": "made", "why": "no price", "MT-Reason": "fault"});
        let failure = queues::read(&own, &headers, Place::in_queue("a_error")).unwrap();
        assert_eq!(failure.route, Some(("shop".into(), "made".into())));
        assert_eq!((failure.origin, failure.cause), (None, Some("no price".into())));
        let dropped = ["why", "try-2", "tenant"].map(|it| queues::describes_failure(&own, it));
        assert_eq!(dropped, [true, true, false]);
        assert_eq!(topics::read(&own, &headers), None);
    }
}
