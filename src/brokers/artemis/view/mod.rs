//! Reads what a flow needs from a message.
//!
//! A message can reach the agent over Core, over AMQP or in a management listing, and each spells
//! its headers differently. All three are read into [`Fields`], so that one message gives the same
//! ids however it was seen. An id that a listing has truncated is never used for joining.

mod content;
mod event;
mod from_amqp;
mod from_openwire;
mod reply_to;

use serde_json::{Map, Value as Json};
use smallvec::SmallVec;

use self::content::Content;
pub use self::event::EventContext;
use self::reply_to::{reply_to, without_queue};
use super::ids::{self, Id};
use super::naming::{self, Naming};
use super::service_name::service_name;
use crate::model::call::Peer;
use crate::model::capture::profile::{Proof, SourceProfile, Visibility};
use crate::model::conventions::Interpreter;
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::ids::mix;
use crate::model::repair::QueueSemantics;
use crate::model::{BrokerMessageKey, Name};
use crate::protocols::core;
use crate::protocols::core::message::{Message, Value};
use crate::protocols::openwire::marshalled_message_id;

/// Sampling: browsing queues, beside the broker's notifications of consumers.
pub const SAMPLING: SourceProfile = SourceProfile {
    proof: Some(Proof::Counters),
    sees_consumers: true,
    sees_replies_without_id: true,
    ..SourceProfile::new(Visibility::Browsed)
};
pub const TAP: SourceProfile =
    SourceProfile { visibility: Visibility::ChosenAddresses, ..SAMPLING };
pub const NOTIFICATIONS: SourceProfile =
    SourceProfile { visibility: Visibility::Announced, proof: None, ..SAMPLING };

pub const QUEUE: QueueSemantics = QueueSemantics {
    retains_consumed: false,
    counts_throughput: true,
    moves_atomically: true,
    has_keys: false,
    has_selectors: true,
    expires_on_request: true,
};

/// Listings cut binary values to this length, and do not say so.
const LISTED_BYTES: usize = 256;

/// The property in which OpenWire clients give the cause of a failed delivery.
const FAILURE_CAUSE: &str = "dlqDeliveryFailureCause";
/// The property in which the broker keeps the id of an OpenWire message.
const OPENWIRE_ID: &str = "__HDR_MESSAGE_ID";
/// The properties in which the broker keeps the fields of an MQTT 5 message.
const MQTT_CORRELATION_DATA: &str = "mqtt.correlation.data";
const MQTT_RESPONSE_TOPIC: &str = "mqtt.response.topic";
const MQTT_CONTENT_TYPE: &str = "mqtt.content.type";
/// A user property's name comes after this, a number and a dot.
const MQTT_USER_PROPERTY: &str = "mqtt.ordered.user.property.";
/// The sender's client id, or else a UUID. Core JMS clients set this, and the broker does for MQTT
/// and OpenWire.
const CLIENT_ID: &str = "__AMQ_CID";
/// The sender's user, if the broker has `populate-validated-user`.
const VALIDATED_USER: &str = "_AMQ_VALIDATED_USER";
/// The property in which the broker notes what it stripped from a STOMP message's destination.
const STRIPPED_PREFIX: &str = "_AMQ_PREFIX";

/// Strips the queue from `address::queue`, which a message sent to that name keeps as its address.
pub fn bare_address(name: Name) -> Name {
    let address = without_queue(&name);
    if address.len() == name.len() { name } else { address.into() }
}

/// The broker shows no connection with a message, so clients are known only by name.
pub fn peer(service: Name) -> Peer {
    Peer { connection: 0, channel: 0, service: Some(service) }
}

pub fn message_key(node_hash: u64, broker_id: i64) -> BrokerMessageKey {
    BrokerMessageKey(mix(node_hash, broker_id as u64))
}

/// Where the broker copied a message from.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub address: Option<Name>,
    pub broker_id: Option<i64>,
    pub expired_at: Option<i64>,
    pub queue: Option<Name>,
    /// The cause that a client gave when it rejected the message.
    pub failure: Option<Name>,
}

/// The headers that matter, in one form for every protocol.
#[derive(Debug, Default)]
pub struct Fields {
    pub broker_id: i64,
    pub origin: Origin,
    /// The address that the message was sent to. Only browses read it.
    pub address: Option<Name>,
    pub timestamp: i64,
    pub expiration: i64,
    /// The message came back from a dead-letter or expiry queue, and so is a new attempt.
    pub is_replay: bool,
    /// The broker's clock when it took the message, if the address is set to note that.
    pub ingress_at: Option<i64>,
    /// Stands in for a message id. Only scans set it, as it costs a pass over the message.
    pub content_hash: Option<u64>,
    pub content: Content,
    /// Another node of the cluster has passed the message on.
    pub is_bridged: bool,
    scheduled_for: i64,
    is_amqp: bool,
    is_mqtt: bool,
    /// The sender's service, by its client id.
    service: Option<Name>,
    user: Option<Name>,
    /// The id in the sender's own protocol, where that is not Core.
    native_id: Option<Id>,
    user_id: Option<[u8; 16]>,
    correlation_id: Option<Id>,
    /// An id was cut short by the listing that showed it.
    has_cut_id: bool,
    reply_to: Option<ReplyTo>,
    /// `reply_to` was converted from an MQTT topic.
    has_response_topic: bool,
    stripped_prefix: Option<Name>,
    /// Only the properties that the interpreter reads, as the message itself is not kept.
    properties: SmallVec<[(Box<str>, Id); 1]>,
}

impl Fields {
    pub fn with_id(broker_id: i64) -> Self {
        Self { broker_id, ..Self::default() }
    }

    /// This is the hot path: keys are compared undecoded, and the body is not decoded.
    pub fn from_message(message: &Message, interpreter: &Interpreter) -> core::Result<Self> {
        let headers = message.headers()?;
        let mut fields = Self {
            broker_id: headers.message_id,
            user_id: headers.user_id,
            timestamp: headers.timestamp,
            expiration: headers.expiration,
            content: Content::of_core(message, &headers, interpreter),
            ..Self::default()
        };
        for property in headers.properties {
            let (key, value) = property?;
            let as_name = || match value {
                Value::Text(text) => Some(text.with(|text| Name::from(text))),
                _ => None,
            };
            match (key.first_byte(), value) {
                (b'J', _) if key.is("JMSCorrelationID") => fields.correlation_id = id_of(value),
                (b'J', Value::Text(text)) if key.is("JMSReplyTo") => {
                    fields.reply_to = text.with(reply_to);
                    fields.has_response_topic = false;
                }
                // An AMQP dead letter that was restored from an archive has only its annotations.
                (b'J', _) if key.is("JMS_AMQP_MA_x-opt-ORIG-ADDRESS") => {
                    fields.origin.address =
                        fields.origin.address.take().or(as_name().map(bare_address))
                }
                (b'J', _) if key.is("JMS_AMQP_MA_x-opt-ORIG-QUEUE") => {
                    fields.origin.queue = fields.origin.queue.take().or(as_name())
                }
                (b'J', _) if key.starts_with("JMS_AMQP_") => {
                    fields.is_amqp = true;
                    if key.is("JMS_AMQP_ContentType") {
                        fields.content.content_type = as_name();
                    } else if key.is("JMS_AMQP_ContentEncoding") {
                        fields.content.content_encoding = as_name();
                    }
                }
                (b'N', _) if key.is("NATIVE_MESSAGE_ID") => {
                    fields.is_amqp = true;
                    fields.native_id = id_of(value);
                }
                (b'_', _) if key.is(OPENWIRE_ID) => {
                    fields.native_id = id_of(value).and_then(openwire_id)
                }
                (b'_', _) if key.is("_AMQ_ORIG_ADDRESS") => {
                    fields.origin.address = as_name().map(bare_address)
                }
                (b'_', _) if key.is("_AMQ_ORIG_QUEUE") => fields.origin.queue = as_name(),
                (b'd', _) if key.is(FAILURE_CAUSE) => fields.origin.failure = as_name(),
                (b'_', _) if key.is("_AMQ_ORIG_MESSAGE_ID") => {
                    fields.origin.broker_id = value.integer()
                }
                (b'_', _) if key.is("_AMQ_ACTUAL_EXPIRY") => {
                    fields.origin.expired_at = value.integer()
                }
                (b'_', Value::Integer(at)) if key.is("_AMQ_INGRESS_TIMESTAMP") => {
                    fields.ingress_at = Some(at)
                }
                (b'_', Value::Integer(at)) if key.is("_AMQ_SCHED_DELIVERY") => {
                    fields.scheduled_for = at
                }
                (b'_', _) if key.starts_with("_AMQ_ROUTE_TO") => fields.is_bridged = true,
                (b'_', _) if key.is(STRIPPED_PREFIX) => fields.stripped_prefix = as_name(),
                (b'_', _) if key.is("_AMQ_CONTENT_TYPE") => fields.content.content_type = as_name(),
                (b'_', _) if key.is(VALIDATED_USER) => fields.user = as_name(),
                (b'_', Value::Text(id)) if key.is(CLIENT_ID) && !id.has_uuid_form() => {
                    fields.service = id.with(|id| service_name(Some(id), None))
                }
                (b'm', _) if key.len() <= 256 && key.starts_with("mqtt.") => key.with(|key| {
                    fields.add_application_property(key, interpreter, || header_of(value))
                }),
                (first, _) if key.len() <= 256 && interpreter.may_read(first) => {
                    key.with(|key| {
                        fields.add_application_property(key, interpreter, || header_of(value))
                    });
                }
                _ => {}
            }
        }
        Ok(fields)
    }

    /// Reads one element of a message listing, such as `listDeliveringMessagesAsJSON`. Returns
    /// `None` if the element has no id, or if the listing truncated its reply-to.
    pub fn from_listing(element: &Map<String, Json>, interpreter: &Interpreter) -> Option<Self> {
        let text =
            |key: &str| element.get(key).and_then(Json::as_str).filter(|text| !text.is_empty());
        let number = |key: &str| element.get(key).and_then(Json::as_i64);
        let listed_id = text("userID").and_then(|id| id.strip_prefix("ID:"));
        let user_id = listed_id.and_then(|id| Id::from_listing(id).uuid());
        // Properties and headers share one object, so an application's `type` must not mislead.
        let is_core = number("type").is_some()
            && listed_id.is_some() == user_id.is_some()
            && number("creationTime").is_none();
        let is_amqp = !is_core && text("JMSReplyTo").is_none();

        let (correlation_key, reply_key) =
            if is_amqp { ("correlationId", "replyTo") } else { ("JMSCorrelationID", "JMSReplyTo") };
        if text(reply_key).or(text(MQTT_RESPONSE_TOPIC)).is_some_and(is_cut_text) {
            return None;
        }
        let correlation = element.get(correlation_key).or(element.get(MQTT_CORRELATION_DATA));
        let (origin_address, origin_queue) = match text("_AMQ_ORIG_ADDRESS") {
            None => (text("x-opt-ORIG-ADDRESS"), text("x-opt-ORIG-QUEUE")),
            address => (address, text("_AMQ_ORIG_QUEUE")),
        };

        let mut fields = Self {
            broker_id: number("messageID")?,
            origin: Origin {
                address: origin_address.map(Name::from).map(bare_address),
                queue: origin_queue.map(Name::from),
                failure: text(FAILURE_CAUSE).map(Name::from),
                broker_id: number("_AMQ_ORIG_MESSAGE_ID"),
                expired_at: number("_AMQ_ACTUAL_EXPIRY"),
            },
            address: text("address").map(Name::from).map(bare_address),
            timestamp: number("timestamp").unwrap_or(0),
            expiration: number("expiration").unwrap_or(0),
            scheduled_for: number("_AMQ_SCHED_DELIVERY")
                .or(number("x-opt-delivery-time"))
                .unwrap_or(0),
            is_amqp,
            native_id: if is_amqp {
                listed_id.map(Id::from_listing)
            } else {
                element.get(OPENWIRE_ID).and_then(|id| openwire_id(listed_id_of(id, false)?))
            },
            user_id,
            correlation_id: correlation.and_then(|value| listed_id_of(value, is_amqp)),
            has_cut_id: correlation.is_some_and(is_cut),
            reply_to: text(reply_key).and_then(reply_to),
            stripped_prefix: text(STRIPPED_PREFIX).map(Name::from),
            content: Content::of_listing(number("type").filter(|_| !is_amqp), text("contentType")),
            service: service_name(text(CLIENT_ID), None),
            user: text(VALIDATED_USER).map(Name::from),
            ..Self::default()
        };

        fields.set_reply_kind(number("x-opt-jms-reply-to"));
        for (key, value) in element {
            fields.has_cut_id |= is_cut(value) && interpreter.correlates_by(key);
            fields.add_application_property(key, interpreter, || listed_header_of(value));
        }
        Some(fields)
    }

    /// `code` is the annotation by which an AMQP client tells the kind of its reply address.
    fn set_reply_kind(&mut self, code: Option<i64>) {
        match (&mut self.reply_to, code) {
            (Some(reply_to), Some(1)) => reply_to.kind = ReplyKind::Topic,
            (Some(reply_to), Some(2 | 3)) => reply_to.kind = ReplyKind::Temporary,
            _ => {}
        }
    }

    /// Replaces the name that the sender gave for its replies with the node's own.
    pub fn resolve_reply_to(&mut self, naming: &Naming) {
        let Some(ReplyTo { address, .. }) = &mut self.reply_to else { return };
        if self.has_response_topic && naming.leaves_topics_unescaped {
            *address = naming::unescaped(address).into();
        }
        if let Some(stripped) = naming.stripped(address, self.stripped_prefix.as_deref()) {
            *address = stripped.into();
        }
    }

    fn add_application_property(
        &mut self,
        key: &str,
        interpreter: &Interpreter,
        value: impl Fn() -> Option<Id>,
    ) {
        let key = if key.starts_with("mqtt.") { self.add_mqtt_field(key, &value) } else { key };
        if interpreter.reads(key)
            && let Some(value) = value()
        {
            self.properties.push((key.into(), value));
        }
    }

    /// Reads a property that stands for a field of MQTT, and returns its name as a header. An AMQP
    /// client that serves or calls MQTT clients sets these properties too.
    fn add_mqtt_field<'a>(&mut self, key: &'a str, value: impl Fn() -> Option<Id>) -> &'a str {
        let text = || if let Some(Id::Text(text)) = value() { Some(text) } else { None };
        self.is_mqtt = true;
        match key {
            MQTT_CORRELATION_DATA if self.correlation_id.is_none() => {
                self.correlation_id = value().filter(|id| !id.is_empty())
            }
            // A sender that also has a JMS or AMQP reply-to is no MQTT client.
            MQTT_RESPONSE_TOPIC if self.reply_to.is_none() => {
                self.reply_to = text().and_then(|topic| reply_to::of_mqtt_topic(&topic));
                self.has_response_topic = true;
            }
            MQTT_CONTENT_TYPE => self.content.content_type = text(),
            _ => {}
        }
        let numbered = key.strip_prefix(MQTT_USER_PROPERTY).and_then(|it| it.split_once('.'));
        numbered.map_or(key, |(_, name)| name)
    }

    /// The id by which the sender knows the message.
    pub fn own_id(&self) -> Option<Id> {
        self.native_id.clone().or(self.user_id.filter(|_| !self.is_amqp).map(ids::jms_message_id))
    }

    /// The message's `AMQUserID` for a filter. Returns `None` unless that id is unique.
    pub fn filter_id(&self) -> Option<Name> {
        let id =
            if self.is_amqp { self.native_id.clone()? } else { ids::jms_message_id(self.user_id?) };
        let shown = id.identity().map(|_| id.shown())?;
        let bare = shown.trim_start_matches("ID:AMQP_UUID:");
        Some(if bare.starts_with("ID:") { bare.into() } else { format!("ID:{bare}").into() })
    }

    pub fn correlation_id(&self) -> Option<&Id> {
        self.correlation_id.as_ref()
    }

    pub fn reply_address(&self) -> Option<&Name> {
        self.reply_to.as_ref().map(|reply_to| &reply_to.address)
    }

    pub fn is_amqp(&self) -> bool {
        self.is_amqp
    }

    pub fn is_request(&self) -> bool {
        self.reply_to.is_some()
    }
}

fn id_of(value: Value) -> Option<Id> {
    match value {
        Value::Text(text) if !text.is_empty() => Some(text.with(Id::from_text)),
        Value::Bytes(bytes) if !bytes.is_empty() => Some(Id::Binary(bytes.to_vec())),
        Value::Integer(number) => Some(Id::from_text(&number.to_string())),
        _ => None,
    }
}

/// Before 2.21, the broker keeps the id of an OpenWire message as it was marshalled.
fn openwire_id(kept: Id) -> Option<Id> {
    match kept {
        Id::Binary(bytes) => marshalled_message_id(&bytes).map(Id::Text),
        text => Some(text),
    }
}

/// A flag or a number is kept as its text, which is how conventions compare it.
fn header_of(value: Value) -> Option<Id> {
    match value {
        Value::Text(text) => Some(text.with(Id::from_text)),
        Value::Bytes(bytes) => Some(Id::Binary(bytes.to_vec())),
        Value::Boolean(flag) => Some(Id::from_text(&flag.to_string())),
        Value::Float(number) => Some(Id::from_text(&number.to_string())),
        Value::Integer(_) | Value::Null => id_of(value),
    }
}

fn listed_header_of(value: &Json) -> Option<Id> {
    match value {
        Json::Bool(flag) => Some(Id::from_text(&flag.to_string())),
        Json::String(text) if text.is_empty() => Some(Id::from_text("")),
        _ => listed_id_of(value, false),
    }
}

fn listed_id_of(value: &Json, is_amqp: bool) -> Option<Id> {
    match value {
        _ if is_cut(value) => None,
        Json::String(text) if text.is_empty() => None,
        Json::String(text) => {
            Some(if is_amqp { Id::from_listing(text) } else { Id::from_text(text) })
        }
        Json::Array(bytes) => bytes
            .iter()
            .map(|byte| Some(byte.as_i64()? as u8))
            .collect::<Option<_>>()
            .map(Id::Binary),
        // An AMQP ulong is listed as a float.
        Json::Number(number) if is_amqp => {
            Some(Id::from_listing(&format!("{:.0}", number.as_f64()?)))
        }
        Json::Number(number) => Some(Id::from_text(&number.to_string())),
        _ => None,
    }
}

fn is_cut(value: &Json) -> bool {
    match value {
        Json::String(text) => is_cut_text(text),
        Json::Array(bytes) => bytes.len() == LISTED_BYTES,
        Json::Number(number) => number.is_f64() && number.as_f64() > Some(2f64.powi(53)),
        _ => false,
    }
}

/// Whether a listing truncated `text`, which it marks with an ending such as `, + 12 more`.
pub fn is_cut_text(text: &str) -> bool {
    let count = text.strip_suffix(" more").and_then(|rest| rest.rsplit_once(", + "));
    count.is_some_and(|(_, count)| count.parse::<u64>().is_ok())
}

#[cfg(test)]
mod tests {
    use crate::model::MessageEvent;
    use crate::model::Timestamp;
    use serde_json::json;

    use super::*;

    fn seen_on(address: &str) -> EventContext {
        EventContext::published(address.into(), 1, Timestamp::from_seconds(9))
    }

    fn listed(element: Json) -> Option<MessageEvent> {
        let fields = Fields::from_listing(element.as_object().unwrap(), &Interpreter::default())?;
        Some(fields.into_event(seen_on("orders"), &Interpreter::default()))
    }

    #[test]
    fn a_listed_mqtt_request_has_its_own_id_and_reply_address() {
        let request = listed(json!({
            "messageID": 5, "type": 4, MQTT_RESPONSE_TOPIC: "replies/v1.2", MQTT_CORRELATION_DATA: [55, 56],
            "mqtt.ordered.user.property.0.traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        }));
        let call = request.unwrap().call;
        assert_eq!(call.correlation_id.as_deref(), Some("78"));
        assert_eq!(&*call.request.unwrap().convention, "mqtt");
        assert!(call.trace.is_some());
        assert_eq!(&*call.reply_to.unwrap().address, r"replies.v1\.2");
    }

    #[test]
    fn an_id_that_a_listing_cut_is_not_joined_on() {
        let cut = format!("{}, + 44 more", "x".repeat(256));
        let request = listed(
            json!({"messageID": 5, "type": 3, "JMSReplyTo": "queue://r", "JMSCorrelationID": cut}),
        )
        .unwrap();
        assert!(
            request.call.has_hidden_id
                && request.call.echoes.is_empty()
                && request.call.correlation_id.is_none()
        );
        assert_eq!(listed(json!({"messageID": 5, "type": 3, "JMSReplyTo": cut})), None);
    }

    #[test]
    fn requests_that_share_a_message_id_stay_apart_and_so_does_a_replay() {
        let numbered = |broker_id| {
            listed(json!({"messageID": broker_id, "userID": "ID:1", "replyTo": "r"})).unwrap()
        };
        assert_ne!(numbered(5).identity, numbered(6).identity);

        let id = "ID:5f0c9d2e-7b1a-1c3d-9e8f-0a1b2c3d4e5f";
        let first = json!({"messageID": 5, "type": 3, "userID": id, "JMSReplyTo": "r"});
        let moved = json!({"messageID": 6, "type": 3, "userID": id, "JMSReplyTo": "r"});
        let mut replay =
            Fields::from_listing(moved.as_object().unwrap(), &Interpreter::default()).unwrap();
        replay.is_replay = true;
        let replay = replay.into_event(seen_on("q"), &Interpreter::default()).identity;
        let [first, moved] = [first, moved].map(|element| listed(element).unwrap().identity);
        assert!(first == moved && first != replay);
    }
}
