//! Requests and replies, by Spring Kafka's headers or by those that the routes name.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use tokio::sync::watch;

use super::record::{Record, topic_name};
use crate::config::Live;
use crate::lock;
use crate::model::flow::{MatchedBy, ReplyKind, ReplyTo};
use crate::model::ids::{hash, mix};
use crate::model::observation::{JoinKey, Presence};
use crate::model::route::RouteRules;
use crate::model::text::show_binary;
use crate::model::time_bounds::TimeBounds;
use crate::model::trace_context::{Carrier, Carriers, TraceContext};
use crate::model::{BrokerMessageKey, MessageEvent, Name, Timestamp};

const CORRELATION_ID: &str = "kafka_correlationId";
const REPLY_TOPIC: &str = "kafka_replyTopic";
const LONGEST_SHOWN_ID: usize = 256;
const LONGEST_TRACE_HEADER: usize = 1_024;

#[derive(Clone, Debug, Default)]
pub struct Conventions {
    pub rules: RouteRules,
    /// Besides Spring Kafka's.
    correlation_headers: Vec<String>,
    reply_headers: Vec<String>,
}

/// The conventions of the routes as they are now.
pub struct LiveConventions(Mutex<(watch::Receiver<Arc<RouteRules>>, Arc<Conventions>)>);

impl LiveConventions {
    pub fn new(routes: &Live<RouteRules>) -> Self {
        let mut changes = routes.subscribe();
        changes.mark_changed();
        Self(Mutex::new((changes, Arc::default())))
    }

    pub fn get(&self) -> Arc<Conventions> {
        let (changes, conventions) = &mut *lock(&self.0);
        let rules = changes.borrow_and_update();
        if rules.has_changed() {
            *conventions = Conventions::new(&rules).into();
        }
        conventions.clone()
    }
}

/// The topic that a record is read as being on.
#[derive(Clone, Debug)]
pub struct TopicContext {
    pub topic: Name,
    /// Where its requests are answered if they do not say: the one reply topic of its route.
    reply_topic: Option<Name>,
}

impl Conventions {
    pub fn new(rules: &RouteRules) -> Self {
        let mut correlation_headers = rules.correlation_headers();
        correlation_headers.retain(|name| name != CORRELATION_ID);
        let reply_headers = rules.0.iter().filter_map(|rule| rule.reply_header.clone()).collect();
        Self { rules: rules.clone(), correlation_headers, reply_headers }
    }

    pub fn topic_context(&self, topic: &Name) -> TopicContext {
        let reply_topic = self.rules.rule_for(topic).and_then(|rule| match &rule.replies[..] {
            [only] => topic_name(only.literal()?.as_bytes()).map(Name::from),
            _ => None,
        });
        TopicContext { topic: topic.clone(), reply_topic }
    }

    /// Each with the scope in which its value joins.
    fn ids<'a>(&self, record: &'a Record) -> SmallVec<[(u64, &'a [u8]); 2]> {
        let own = self.correlation_headers.iter().map(|name| (hash(0, name.as_bytes()), &**name));
        let named = own.chain([(0, CORRELATION_ID)]);
        let found = named.filter_map(|(scope, name)| Some((scope, record.header(name)?)));
        found.filter(|(_, id)| !id.is_empty()).collect()
    }

    pub fn shown_id(&self, record: &Record) -> Option<String> {
        self.ids(record).first().map(|(_, id)| show_binary(&id[..id.len().min(LONGEST_SHOWN_ID)]))
    }

    /// The same for a request and for a dead letter that names its place. The id is part of it
    /// because a topic that is made again uses the same offsets.
    pub fn locator(
        &self,
        topic: &str,
        (partition, offset): (i32, i64),
        record: &Record,
    ) -> BrokerMessageKey {
        let id = self.ids(record).first().map_or(0, |(_, id)| hash(0, id));
        BrokerMessageKey(mix(hash(mix(partition as u64, offset as u64), topic.as_bytes()), id))
    }

    /// Nothing for a record that can be neither a request nor a reply.
    pub fn event(
        &self,
        topic_context: &TopicContext,
        place: (i32, i64),
        record: &Record,
        sent: TimeBounds,
    ) -> Option<MessageEvent> {
        let ids = self.ids(record);
        let mut names = self.reply_headers.iter().map(String::as_str).chain([REPLY_TOPIC]);
        let named = names.find_map(|name| topic_name(record.header(name)?)).map(Name::from);
        let reply_topic =
            named.or_else(|| topic_context.reply_topic.clone().filter(|_| !ids.is_empty()));
        // Spring Kafka discards a reply that has no id. Other callers may not.
        let may_be_bare_reply = record.value.is_some() && !self.correlation_headers.is_empty();
        if reply_topic.is_none() && ids.is_empty() && !may_be_bare_reply {
            return None;
        }
        let locator = self.locator(&topic_context.topic, place, record);
        let mut event =
            MessageEvent::bare(topic_context.topic.clone(), locator, sent, Presence::Routed);
        event.correlation_id = self.shown_id(record).map(Name::from);
        event.echoes = ids.iter().map(|(scope, id)| hash(*scope, id)).collect();
        event.trace = trace(record);
        if let Some(address) = reply_topic {
            event.reply_to = Some(ReplyTo { kind: ReplyKind::Topic, address });
            let key = |(scope, id): &(u64, &[u8])| JoinKey {
                hash: hash(*scope, id),
                kind: if *scope == 0 { MatchedBy::CorrelationId } else { MatchedBy::Header },
            };
            event.answers_to = ids.iter().map(key).collect();
        }
        Some(event)
    }
}

/// For a record that is read `now`, and was not yet written at `earliest`.
pub fn moment(record: &Record, earliest: Option<Timestamp>, now: Timestamp) -> TimeBounds {
    let stamper = record.stamped_by.and_then(|broker| u32::try_from(broker).ok());
    TimeBounds {
        earliest,
        latest: now,
        sender_clock: record.timestamp,
        broker_clock: stamper.zip(record.timestamp),
        is_from_log: true,
    }
}

fn trace(record: &Record) -> Option<TraceContext> {
    let mut carriers = Carriers::default();
    for (name, value) in record.headers.iter().rev() {
        if name.first().is_some_and(|letter| Carrier::may_start_with(*letter))
            && let Some(carrier) = std::str::from_utf8(name).ok().and_then(Carrier::named)
            && let Some(value) = value.filter(|value| value.len() <= LONGEST_TRACE_HEADER)
        {
            carriers.add(carrier, String::from_utf8_lossy(value));
        }
    }
    carriers.context()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::glob::Glob;
    use crate::model::route::RouteRule;

    fn see(
        conventions: &Conventions,
        topic: &str,
        headers: &[(&str, &[u8])],
    ) -> Option<MessageEvent> {
        let record = Record::with_headers(headers);
        conventions.event(
            &conventions.topic_context(&topic.into()),
            (0, 0),
            &record,
            TimeBounds::seen_at(Timestamp(1)),
        )
    }

    #[test]
    fn a_binary_uuid_shows_as_text_but_joins_only_as_bytes() {
        let (spring, text) = (Conventions::default(), "abababab-abab-abab-abab-abababababab");
        let request =
            see(&spring, "a", &[(CORRELATION_ID, &[0xab; 16]), (REPLY_TOPIC, b"b")]).unwrap();
        assert_eq!(request.correlation_id.as_deref(), Some(text));
        let echo = |id: &[u8]| see(&spring, "b", &[(CORRELATION_ID, id)]).unwrap().echoes[0];
        assert_eq!(echo(&[0xab; 16]), request.answers_to[0].hash);
        assert_ne!(echo(text.as_bytes()), request.answers_to[0].hash);
    }

    #[test]
    fn a_header_cannot_send_the_reader_to_what_is_no_application_topic() {
        for name in [&b"__consumer_offsets"[..], b"", b"a b", b"a\0b", b"\xff", &[b'a'; 250]] {
            assert_eq!(see(&Conventions::default(), "a", &[(REPLY_TOPIC, name)]), None);
        }
    }

    #[test]
    fn the_one_reply_topic_of_a_route_stands_in_for_the_header() {
        let rule = RouteRule { replies: vec![Glob::new("answers")], ..RouteRule::new("a") };
        let own = Conventions {
            rules: RouteRules(vec![rule]),
            correlation_headers: vec!["x-id".into()],
            reply_headers: Vec::new(),
        };
        let request = see(&own, "a", &[("x-id", b"7")]).unwrap();
        assert_eq!(&*request.reply_to.unwrap().address, "answers");
        assert_eq!(request.answers_to[0].kind, MatchedBy::Header);
        assert_eq!(see(&own, "a", &[]).unwrap().reply_to, None);
    }
}
