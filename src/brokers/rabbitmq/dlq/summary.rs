//! Makes letters of the messages of one pass through a queue.

use foldhash::HashMap;
use lapin::message::Delivery;
use lapin::types::AMQPValue;

use crate::brokers::Fault;
use crate::brokers::rabbitmq::headers::{Envelope, bytes_of, number_of};
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::routing::Exchange;
use crate::clock;
use crate::model::conventions::rabbitmq::{self as conventions, FailureInfo};
use crate::model::ids::{hash, mix};
use crate::model::moment::Moment;
use crate::model::observation::Presence;
use crate::model::repair::{MessageSummary, Origin};
use crate::model::route::CorrelationHeaders;
use crate::model::{Micros, Name};

/// An id is a hash of the message, then its number among equal ones. It fits a JSON number.
const HASH_BITS: u32 = 36;
const NUMBER_BITS: u32 = 17;
/// Each costs two management calls.
const MAX_EXCHANGES: usize = 50;
/// Some clients put milliseconds where seconds belong.
const LATEST_SECONDS: u64 = 100_000_000_000;

/// Whether the broker sets a header anew at each delivery.
pub fn is_per_delivery(header: &str) -> bool {
    matches!(header, "x-delivery-count" | "x-acquired-count")
}

pub fn duplicate_key(id: i64) -> i64 {
    id >> NUMBER_BITS
}

/// A message's twin key, and its identity.
pub fn fingerprint(delivery: &Delivery) -> (i64, u64) {
    let envelope = Envelope::of_message(&delivery.properties);
    let identity = envelope.content(&delivery.data);
    let headers =
        envelope.headers.into_iter().flatten().filter(|(name, _)| !is_per_delivery(name.as_str()));
    let whole = headers.fold(identity, |scope, (name, value)| {
        digest(hash(scope, name.as_str().as_bytes()), value)
    });
    let properties = &delivery.properties;
    let rest =
        [properties.kind(), properties.content_type(), properties.app_id()].into_iter().flatten();
    let whole = rest.fold(mix(whole, properties.timestamp().unwrap_or(0)), |scope, text| {
        hash(scope, text.as_str().as_bytes())
    });
    ((whole >> (u64::BITS - HASH_BITS)) as i64, identity)
}

fn digest(scope: u64, value: &AMQPValue) -> u64 {
    match (value, bytes_of(value), number_of(value)) {
        (AMQPValue::FieldArray(items), ..) => items.into_iter().fold(scope, digest),
        (AMQPValue::FieldTable(entries), ..) => {
            entries.into_iter().fold(scope, |scope, (name, value)| {
                digest(hash(scope, name.as_str().as_bytes()), value)
            })
        }
        (_, Some(bytes), _) => hash(scope, bytes),
        (_, _, Some(number)) => mix(scope, number as u64),
        (AMQPValue::Boolean(flag), ..) => mix(scope, (*flag).into()),
        (AMQPValue::Float(number), ..) => mix(scope, number.to_bits().into()),
        (AMQPValue::Double(number), ..) => mix(scope, number.to_bits()),
        (AMQPValue::DecimalValue(number), ..) => {
            mix(mix(scope, number.value.into()), number.scale.into())
        }
        _ => scope,
    }
}

pub fn sent_at(delivery: &Delivery) -> Option<Micros> {
    let stamp = delivery.properties.timestamp().filter(|stamp| *stamp > 0)?;
    let time = i64::try_from(stamp).ok()?;
    Some(if stamp > LATEST_SECONDS { Micros::millis(time) } else { Micros::seconds(time) })
}

pub struct Summaries<'a> {
    management: &'a Management,
    custom: &'a CorrelationHeaders,
    queue: &'a str,
    twins: HashMap<i64, i64>,
    exchanges: HashMap<Name, Exchange>,
}

impl<'a> Summaries<'a> {
    pub fn new(management: &'a Management, custom: &'a CorrelationHeaders, queue: &'a str) -> Self {
        Self { management, custom, queue, twins: HashMap::default(), exchanges: HashMap::default() }
    }

    /// Also returns when it died, if the broker says.
    pub async fn read(
        &mut self,
        delivery: &Delivery,
    ) -> Result<(MessageSummary, Option<Micros>), Fault> {
        let ((key, identity), envelope) =
            (fingerprint(delivery), Envelope::of_message(&delivery.properties));
        let number = self.twins.entry(key).and_modify(|number| *number += 1).or_default();
        let mut letter = MessageSummary {
            id: key << NUMBER_BITS | *number,
            identity: Some(identity),
            sent_at: sent_at(delivery),
            ..MessageSummary::default()
        };
        let Some(death) =
            envelope.headers.and_then(|headers| conventions::read(headers, self.queue))
        else {
            return Ok((letter, None));
        };
        let queue = self.failed_queue(&death).await?;
        letter.sent_at = letter.sent_at.or(death.at);
        letter.expired_at = death.at.filter(|_| death.is_expiry());
        letter.request = queue.clone().filter(|_| envelope.reply_to.is_some()).map(|queue| {
            let identity = mix(identity, envelope.replays() as u64);
            Box::new(envelope.sighting(
                queue,
                identity,
                Moment::seen_at(clock::now()),
                Presence::Queued,
                self.custom,
            ))
        });
        letter.origin = Origin { address: queue.clone(), queue, cause: Some(death.cause) };
        Ok((letter, death.at))
    }

    async fn failed_queue(&mut self, death: &FailureInfo) -> Result<Option<Name>, Fault> {
        let Some((exchange, key)) = &death.route else { return Ok(death.queue.clone()) };
        if !self.exchanges.contains_key(exchange)
            && self.exchanges.len() < MAX_EXCHANGES
            && exchange.len() <= u8::MAX.into()
        {
            self.exchanges
                .insert(exchange.clone(), Exchange::read(self.management, exchange).await?);
        }
        Ok(self.exchanges.get(exchange).and_then(|exchange| exchange.sole_queue(key)))
    }
}
