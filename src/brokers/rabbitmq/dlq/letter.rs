//! What one delivered message says about its failure, and whether a job can copy it whole.

use lapin::BasicProperties;
use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable, ShortString};

use super::conversion::{self, NOT_WHOLE};
use crate::brokers::rabbitmq::contents;
use crate::model::Name;
use crate::model::conventions::dead_letters::envelopes::{self, Envelope};
use crate::model::conventions::dead_letters::{Declared, FailureInfo, Place, dramatiq, queues};
use crate::model::escaping::has_lost_bytes;

pub const BYTES_LOST: &str = "it has a long name, id or key that is not UTF-8, or headers that are nested very deeply, which the agent cannot copy; move it with a shovel";

#[derive(Default)]
pub struct Letter {
    pub failure: Option<FailureInfo>,
    /// If this message is a framework's envelope: the message that failed, or why that cannot be
    /// rebuilt.
    pub wrapped: Option<Result<Wrapped, Name>>,
}

pub struct Wrapped {
    pub properties: BasicProperties,
    pub body: Vec<u8>,
    /// False if the framework kept only the body.
    pub keeps_headers: bool,
}

impl Letter {
    pub fn of(declared: &[Declared], delivery: &Delivery, queue: &str) -> Self {
        let Delivery { properties, data, exchange, routing_key, .. } = delivery;
        let place = Place { queue, exchange: exchange.as_str(), key: routing_key.as_str() };
        Self::read(declared, properties, data, place)
    }

    /// An envelope that has itself failed somewhere is a dead letter like any other.
    pub fn read(
        declared: &[Declared],
        properties: &BasicProperties,
        body: &[u8],
        place: Place,
    ) -> Self {
        let no_headers = FieldTable::default();
        let headers = properties.headers().as_ref().unwrap_or(&no_headers);
        if let Some(failure) = queues::read(declared, headers, place) {
            return Self { failure: Some(dramatiq::add_exception(failure, body)), wrapped: None };
        }
        let kind = properties.kind().as_ref().map(ShortString::as_str);
        let Some(unwrapped) = envelopes::unwrap(&Envelope { headers, kind, body, place }) else {
            return Self::default();
        };
        let wrapped = unwrapped.original.map_err(Name::from).and_then(|message| {
            let unsendable = |cause| Name::from(format!("the message in it is unusable: {cause}"));
            Ok(Wrapped {
                properties: contents::properties(&message).map_err(unsendable)?,
                body: message.body_bytes().map_err(unsendable)?,
                keeps_headers: unwrapped.keeps_headers,
            })
        });
        Self { failure: Some(unwrapped.failure), wrapped: Some(wrapped) }
    }

    /// The properties and body of the message that failed, where `delivery` is this letter.
    pub fn original<'a>(
        &'a self,
        delivery: &'a Delivery,
    ) -> Result<(&'a BasicProperties, &'a [u8]), Name> {
        match &self.wrapped {
            None => Ok((&delivery.properties, &delivery.data)),
            Some(Ok(wrapped)) => Ok((&wrapped.properties, &wrapped.body)),
            Some(Err(reason)) => Err(reason.clone()),
        }
    }
}

/// Why neither a copy nor an archive would hold all of a message, if that is so.
pub fn why_incomplete(delivery: &Delivery) -> Option<&'static str> {
    let properties = &delivery.properties;
    let mut texts =
        contents::texts(properties).map(|(_, text)| text).chain([&delivery.routing_key]);
    if conversion::is_converted(properties) {
        Some(NOT_WHOLE)
    } else if texts.any(|text| has_lost_bytes(text.as_str()))
        || properties.headers().iter().any(table_has_lost_bytes)
    {
        Some(BYTES_LOST)
    } else {
        None
    }
}

fn table_has_lost_bytes(table: &FieldTable) -> bool {
    fn in_value(value: &AMQPValue) -> bool {
        match value {
            AMQPValue::FieldArray(items) => items.into_iter().any(in_value),
            AMQPValue::FieldTable(table) => table_has_lost_bytes(table),
            _ => false,
        }
    }
    table.into_iter().any(|(name, value)| has_lost_bytes(name.as_str()) || in_value(value))
}
