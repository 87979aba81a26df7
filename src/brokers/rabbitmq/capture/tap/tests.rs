use std::collections::BTreeMap;

use lapin::types::{AMQPValue, FieldTable};

use super::records::{RecordReader, TapContext};
use crate::brokers::rabbitmq::capture::decoder::QueueContext;
use crate::brokers::rabbitmq::capture::feed::Arrival;
use crate::model::{MessageEvent, Name, Observation, Timestamp};

struct Plain;

impl TapContext for Plain {
    fn may_be_own_read(&mut self, _: &str, _: &str, _: Timestamp) -> bool {
        false
    }

    fn service(&mut self, _: u64) -> Option<Name> {
        None
    }

    fn dead_letter_queue(&self, _: &str, _: &str, _: &FieldTable) -> Option<Name> {
        None
    }
}

impl QueueContext for Plain {
    fn count_publish(&mut self, _: &Name, _: Timestamp) {}

    fn is_dead_letter_queue(&self, _: &str) -> bool {
        false
    }

    fn is_stream(&self, queue: &str) -> bool {
        queue == "log"
    }

    fn hides_rejection(&self, _: &str, _: &str) -> bool {
        false
    }
}

/// `route` is the exchange, the key and the queue.
fn read(
    decoder: &mut RecordReader,
    is_publish: bool,
    route: [&str; 3],
    properties: &[(&str, &str)],
) -> Vec<MessageEvent> {
    let text = |text: &str| AMQPValue::LongString(text.into());
    let list = |item| AMQPValue::FieldArray(vec![text(item)].into());
    let properties: BTreeMap<_, _> =
        properties.iter().map(|(key, value)| ((*key).into(), text(value))).collect();
    let mut fields = FieldTable::default();
    fields.insert("properties".into(), AMQPValue::FieldTable(properties.into()));
    fields
        .insert("exchange_name".into(), text(route[0]))
        .insert("routing_keys".into(), list(route[1]));
    if is_publish {
        fields.insert("routed_queues".into(), list(route[2]));
    }
    let topic =
        if is_publish { format!("publish.{}", route[0]) } else { format!("deliver.{}", route[2]) };
    let arrival = Arrival { after: Timestamp(1), at: Timestamp(2) };
    let mut found = Vec::new();
    decoder.read(&topic, &fields, b"body", arrival, &mut Plain, &mut found);
    found
        .into_iter()
        .map(|it| if let Observation::Message(event) = it { *event } else { panic!("{it:?}") })
        .collect()
}

fn decoder() -> RecordReader {
    RecordReader::new(Default::default(), true, 7)
}

fn addresses(events: &[MessageEvent]) -> Vec<&str> {
    events.iter().map(|it| &*it.address).collect()
}

#[test]
fn a_reply_is_found_on_whatever_its_request_gave_as_reply_to() {
    let reply = [("correlation_id", "1")];
    let route = ["replies", "shop", "inbox"];
    for reply_to in ["inbox", "shop", "replies/shop", "replies"] {
        let mut decoder = decoder();
        assert!(
            addresses(&read(&mut decoder, true, route, &reply)).contains(&reply_to),
            "before its request"
        );
        read(
            &mut decoder,
            true,
            ["", "work", "work"],
            &[("reply_to", reply_to), ("correlation_id", "2")],
        );
        assert_eq!(
            addresses(&read(&mut decoder, true, route, &[("correlation_id", "2")])),
            [reply_to]
        );
    }
}

#[test]
fn equal_requests_are_told_apart_and_each_gets_its_own_delivery() {
    let mut decoder = decoder();
    let request = [("reply_to", "inbox")];
    let mut next =
        |is_publish| read(&mut decoder, is_publish, ["", "work", "work"], &request).remove(0);
    let [first, second, first_delivery, second_delivery] =
        [true, true, false, false].map(&mut next);
    assert_ne!(first.identity, second.identity);
    assert_eq!(
        [first.identity, second.identity],
        [first_delivery.identity, second_delivery.identity]
    );
    assert_eq!([first, second].map(|event| event.source.sees_deliveries), [true, false]);
}

#[test]
fn nothing_is_claimed_of_deliveries_that_are_not_traced() {
    let direct = "amq.rabbitmq.reply-to.g1";
    let sees_deliveries = |decoder: &mut RecordReader, queue| {
        read(decoder, true, ["", queue, queue], &[]).remove(0).source.sees_deliveries
    };
    assert!(sees_deliveries(&mut decoder(), direct));
    assert!(!sees_deliveries(&mut RecordReader::new(Default::default(), false, 7), direct));
    assert!(!sees_deliveries(&mut decoder(), "log"));
}
