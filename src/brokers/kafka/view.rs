//! Turns records into events, by the routes as they are now.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::config::BrokerConfig;
use crate::lock;
use crate::model::call::Role;
use crate::model::capture::profile::{Proof, SourceProfile, Visibility};
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::Declared;
use crate::model::conventions::dead_letters::names::topic_name;
use crate::model::event::Stage;
use crate::model::ids::{hash, mix};
use crate::model::repair::QueueSemantics;
use crate::model::route::RouteRules;
use crate::model::time_bounds::{Clock, TimeBounds};
use crate::model::{BrokerMessageKey, MessageEvent, Name, Timestamp};
use crate::protocols::kafka_record::{Record, RecordView};

pub const LOG: SourceProfile = SourceProfile {
    clock: Clock::Record,
    proof: Some(Proof::Offsets),
    ..SourceProfile::new(Visibility::AllAddresses)
};

pub const TOPIC: QueueSemantics = QueueSemantics {
    retains_consumed: true,
    counts_throughput: false,
    moves_atomically: false,
    has_keys: true,
    has_selectors: false,
    expires_on_request: false,
};

/// The routes and their interpreter. Both stay fixed while a batch is read.
#[derive(Clone, Debug, Default)]
pub struct Conventions {
    pub rules: RouteRules,
    interpreter: Interpreter,
    pub dead_letters: Arc<[Declared]>,
}

/// The conventions of the routes as they are now.
pub struct LiveConventions(Mutex<(watch::Receiver<Arc<RouteRules>>, Arc<Conventions>)>);

impl LiveConventions {
    pub fn new(config: &BrokerConfig) -> Self {
        let mut changes = config.routes.subscribe();
        changes.mark_changed();
        let dead_letters = config.dead_letter_conventions.clone();
        Self(Mutex::new((changes, Conventions { dead_letters, ..Default::default() }.into())))
    }

    pub fn get(&self) -> Arc<Conventions> {
        let (changes, conventions) = &mut *lock(&self.0);
        let rules = changes.borrow_and_update();
        if rules.has_changed() {
            let dead_letters = conventions.dead_letters.clone();
            *conventions = Conventions { dead_letters, ..Conventions::new(&rules) }.into();
        }
        conventions.clone()
    }
}

/// The topic that a record is read as being on.
#[derive(Clone, Debug)]
pub struct TopicContext {
    pub topic: Name,
    /// The reply topic for requests that name none: the route's reply topic, if it has exactly one.
    reply_topic: Option<Name>,
}

impl Conventions {
    pub fn new(rules: &RouteRules) -> Self {
        Self { rules: rules.clone(), interpreter: Interpreter::new(rules), ..Self::default() }
    }

    pub fn topic_context(&self, topic: &Name) -> TopicContext {
        let reply_topic = self.rules.rule_for(topic).and_then(|rule| match &rule.replies[..] {
            [only] => topic_name(only.literal()?.as_bytes()).map(Name::from),
            _ => None,
        });
        TopicContext { topic: topic.clone(), reply_topic }
    }

    pub fn shown_id(&self, record: &Record) -> Option<String> {
        let view = RecordView { record, declared_reply_topic: None };
        self.interpreter.read(&view, "").correlation_id.as_deref().map(str::to_owned)
    }

    /// The partition and offset are those that the record has in the topic, or had there before it
    /// was dead-lettered. Returns `None` for a record that can be neither a request nor a reply.
    pub fn event(
        &self,
        topic_context: &TopicContext,
        (partition, offset): (i32, i64),
        record: &Record,
        sent: TimeBounds,
    ) -> Option<MessageEvent> {
        let TopicContext { topic, reply_topic } = topic_context;
        let view = RecordView { record, declared_reply_topic: reply_topic.as_ref() };
        let call = self.interpreter.read(&view, topic);
        if call.role == Role::OneWay {
            return None;
        } else if call.reply_to.is_none() && call.echoes.is_empty() {
            // Spring Kafka discards a reply that has no id. Other callers may not.
            record.value.filter(|_| self.interpreter.has_custom_correlation())?;
        }
        // The id is part of the key, because a topic that is created again uses the same offsets.
        let id = self.interpreter.first_id_hash(&view);
        let position = hash(mix(partition as u64, offset as u64), topic.as_bytes());
        let key = BrokerMessageKey(mix(position, id));
        let event = MessageEvent::with_broker_id(LOG, topic.clone(), key, Stage::Published, sent);
        Some(MessageEvent { call, partition: Some(partition), ..event })
    }
}

/// The time bounds of a record that is read `now`, and was not yet written at `earliest`.
pub fn time_bounds(record: &Record, earliest: Option<Timestamp>, now: Timestamp) -> TimeBounds {
    let broker = record.stamped_by.and_then(|broker| u32::try_from(broker).ok());
    TimeBounds {
        earliest,
        latest: now,
        sender_clock: record.timestamp,
        broker_clock: broker.zip(record.timestamp),
        clock: LOG.clock,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::flow::MatchedBy;
    use crate::model::glob::Glob;
    use crate::model::route::RouteRule;

    const CORRELATION_ID: &str = "kafka_correlationId";
    const REPLY_TOPIC: &str = "kafka_replyTopic";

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
        assert_eq!(request.call.correlation_id.as_deref(), Some(text));
        let echo = |id: &[u8]| see(&spring, "b", &[(CORRELATION_ID, id)]).unwrap().call.echoes[0];
        assert_eq!(echo(&[0xab; 16]), request.call.answers_to[0].hash);
        assert_ne!(echo(text.as_bytes()), request.call.answers_to[0].hash);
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
        let rule = RouteRule { correlation_header: Some("x-id".into()), ..rule };
        let own = Conventions::new(&RouteRules::new(vec![rule]));
        let request = see(&own, "a", &[("x-id", b"7")]).unwrap();
        assert_eq!(&*request.call.reply_to.unwrap().address, "answers");
        assert_eq!(request.call.answers_to[0].kind, MatchedBy::Header);
        assert_eq!(see(&own, "a", &[]).unwrap().call.reply_to, None);
    }
}
