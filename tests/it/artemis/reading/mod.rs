//! Looking at Artemis's messages shows them all, and hurts nothing.

mod harm;
mod native_amqp;

use fe2o3_amqp::types::messaging::{AmqpValue, ApplicationProperties, Body, Data, Header};
use fe2o3_amqp::types::messaging::{Message, Properties};
use fe2o3_amqp::types::primitives::{Binary, OrderedMap, SimpleValue, Value};
use serde_json::Value as Json;

use crate::support::agent::{Agent, config};
use crate::support::amqp::AmqpMessage;
use crate::support::artemis::Artemis;
use crate::support::workload::encoded;

fn as_admin(broker: &Artemis, rest: &str) -> Agent {
    Agent::with_config(&config(&[broker.url("admin")], rest)).with_status("OBSERVING")
}

fn path(queue: &str) -> String {
    format!("brokers/main/queues/{}/messages", encoded(queue))
}

fn page(agent: &Agent, queue: &str, query: &str) -> Vec<Json> {
    agent.get(&format!("{}?{query}", path(queue)))["messages"].as_array().unwrap().clone()
}

fn bodies(page: &[Json]) -> Vec<&str> {
    page.iter().map(|message| message["body"].as_str().unwrap_or("(none)")).collect()
}

/// Durable, with no id, as most clients but JMS's send it.
fn message(body: Body<Value>) -> AmqpMessage {
    let header = Header::builder().durable(true).build();
    Message::builder().header(header).body(body).build()
}

fn value(body: impl Into<Value>) -> AmqpMessage {
    message(Body::Value(AmqpValue(body.into())))
}

fn data(sections: impl IntoIterator<Item = Vec<u8>>) -> AmqpMessage {
    let sections: Vec<_> = sections.into_iter().map(|bytes| Data(Binary::from(bytes))).collect();
    message(Body::Data(sections.into()))
}

/// `{"a":{"b":INNER}}`
fn nested(inner: impl Into<Value>) -> AmqpMessage {
    let map = |key: &str, value| Value::Map(OrderedMap::from_iter([(Value::from(key), value)]));
    value(map("a", map("b", inner.into())))
}

fn with_property(message: AmqpMessage, name: &str, value: impl Into<SimpleValue>) -> AmqpMessage {
    let properties = ApplicationProperties::builder().insert(name, value).build();
    Message { application_properties: Some(properties), ..message }
}

fn as_request(message: AmqpMessage, correlation: &str, reply_to: &str) -> AmqpMessage {
    let properties = Properties::builder().correlation_id(correlation.to_owned());
    Message { properties: Some(properties.reply_to(reply_to).build()), ..message }
}

fn as_reply(message: AmqpMessage, correlation: &str) -> AmqpMessage {
    let properties = Properties::builder().correlation_id(correlation.to_owned()).build();
    Message { properties: Some(properties), ..message }
}

/// How often the broker has logged that it could not convert a message on this address.
fn failed_conversions(broker: &Artemis, address: &str) -> usize {
    let is_failure = |line: &&str| line.contains("AMQ224046") || line.contains("AMQ222151");
    let address = format!("address={address}");
    broker.log().lines().filter(is_failure).filter(|line| line.contains(&address)).count()
}
