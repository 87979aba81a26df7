//! Records as people and jobs see them, and messages as records to send.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::dlq::candidate::Candidate;
use super::dlq::headers;
use super::publisher::Outgoing;
use super::view::{self, Conventions};
use crate::clock;
use crate::model::body::{Body, Contents, is_encoding_header};
use crate::model::conventions::Headers;
use crate::model::conventions::dead_letters::{Declared, topics};
use crate::model::message::{BodyType, Header, Message, Transport, Typed};
use crate::model::repair::{Changes, MessageSummary, Origin};
use crate::model::text::{as_plain_text, show_binary};
use crate::model::{Name, Timestamp};
use crate::protocols::kafka_record::Record;

/// The most bytes of a body that a page shows. A message that is asked for by its id is whole.
pub const LARGEST_BODY: usize = 64 * 1_024;
const CONTENT_TYPE: &str = "content-type";

fn typed(name: &str, value: Option<&[u8]>) -> Typed {
    let Some(value) = value else { return Typed::Null };
    let text = || as_plain_text(value).map(|text| Typed::String(text.to_owned()));
    topics::integer(name, value).or_else(text).unwrap_or_else(|| Typed::Bytes(value.to_vec()))
}

pub fn describe(
    record: &Record,
    node: &str,
    largest_body: usize,
    conventions: &Conventions,
) -> Message {
    let mut message = Message {
        id: Some(record.id().to_string()),
        node: Some(node.to_owned()),
        transport: Some(Transport::Kafka),
        timestamp: record.timestamp.map(Timestamp::to_iso),
        content_type: record.text(CONTENT_TYPE).map(str::to_owned),
        body_type: Some(BodyType::Bytes),
        ..Message::default()
    };
    let mut properties = vec![
        ("partition".to_owned(), record.partition.to_string()),
        ("offset".to_owned(), record.offset.to_string()),
    ];
    properties.extend(record.key.map(|key| match as_plain_text(key) {
        Some(text) => ("key".to_owned(), text.to_owned()),
        None => ("key_base64".to_owned(), BASE64_STANDARD.encode(key)),
    }));
    properties.extend(conventions.shown_id(record).map(|id| ("correlation_id".to_owned(), id)));
    for (index, (raw_name, value)) in record.headers.iter().enumerate() {
        let name = String::from_utf8_lossy(raw_name);
        if name.as_bytes() != *raw_name {
            properties
                .push((format!("header_{index}_name_base64"), BASE64_STANDARD.encode(raw_name)));
        }
        message.headers.push(Header::new(&*name, typed(&name, *value)));
    }
    message.properties = properties.into_iter().collect();

    match record.value {
        Some(value) if value.len() > largest_body => {
            let start = &value[..largest_body];
            let text = start.utf8_chunks().next().map(|chunk| chunk.valid().as_bytes());
            message.set_bytes(text.filter(|text| text.len() + 4 > start.len()).unwrap_or(start));
            message.note_truncation("ask for this message by its id to get all of it");
        }
        Some(value) => message.set_bytes(value),
        None => {}
    }
    message
}

/// A record that a scan is passing.
pub struct Scanned<'a, 'r> {
    pub record: &'a Record<'r>,
    pub node: &'a str,
    pub conventions: &'a Conventions,
}

impl Contents for Scanned<'_, '_> {
    fn body(&self) -> Option<Body<'_>> {
        let Record { headers, value, .. } = self.record;
        let encoding = headers.iter().find(|(name, _)| is_encoding_header(name));
        Some(Body {
            bytes: value.unwrap_or_default().into(),
            content_type: self.record.text(CONTENT_TYPE),
            content_encoding: encoding.and_then(|(_, value)| as_plain_text((*value)?)),
            is_text: false,
        })
    }

    fn value_of(&self, name: &str) -> Option<String> {
        let record = self.record;
        let header = record.header(name).map(|value| match typed(name, Some(value)) {
            Typed::Bytes(bytes) => show_binary(&bytes),
            other => Header::new(name, other).text(),
        });
        header.or_else(|| match name {
            "key" => record.key.map(show_binary),
            "partition" => Some(record.partition.to_string()),
            "correlation_id" => self.conventions.shown_id(record),
            _ => None,
        })
    }

    fn to_message(&self) -> Message {
        describe(self.record, self.node, usize::MAX, self.conventions)
    }
}

pub fn summary(record: &Record, conventions: &Conventions) -> MessageSummary {
    let failure = topics::read(&conventions.dead_letters, record).unwrap_or_default();
    let sent_at = headers::first_timestamp(record, &failure);
    let request = |origin: &Name| {
        let mut sent = view::time_bounds(record, None, clock::now());
        sent.sender_clock = sent_at;
        let request = conventions.event(
            &conventions.topic_context(origin),
            failure.partition.zip(failure.offset)?,
            record,
            sent,
        )?;
        request.asks_for_reply().is_some().then(|| Box::new(request))
    };
    let candidate = Candidate::with_failure(record, &failure);
    let place = failure.origin.clone();
    let mut origin = Origin { address: place.clone(), queue: place, ..Origin::default() };
    origin.set_cause(failure.cause.as_ref(), failure.text.as_ref());
    MessageSummary {
        id: record.id(),
        handle: candidate.to_handle(),
        identity: Some(candidate.identity),
        request: failure.origin.as_ref().and_then(request),
        origin,
        sent_at,
        died_at: headers::died_at(record, &failure),
        error_text: failure.text,
        ..MessageSummary::default()
    }
}

/// Applies an edit to a copy.
pub fn edited(mut copy: Outgoing, changes: &Changes) -> Result<Outgoing, String> {
    let added = outgoing(&Message { headers: changes.headers.clone(), ..Message::default() })?;
    copy.headers.retain(|(name, _)| !changes.drops(name.as_bytes()));
    copy.headers.extend(added.headers);
    Ok(Outgoing { value: changes.body.clone().or(copy.value), ..copy })
}

/// Returns a dead letter's copy, with no partition yet, or why it cannot be copied. A copy for the
/// topic on which the record failed is a fresh attempt. A copy for any other topic keeps its
/// dead-letter headers.
pub fn copy(
    declared: &[Declared],
    record: &Record,
    is_for_origin: bool,
) -> Result<Outgoing, &'static str> {
    let headers = match is_for_origin {
        true => headers::for_replay(declared, record),
        false => headers::for_move(declared, record),
    };
    let named =
        headers.into_iter().map(|(name, value)| Some((String::from_utf8(name).ok()?, value)));
    Ok(Outgoing {
        partition: None,
        key: record.key.map(<[u8]>::to_vec),
        value: record.value.map(<[u8]>::to_vec),
        headers: named
            .collect::<Option<_>>()
            .ok_or("it has a header whose name is not UTF-8, which cannot be sent as it is")?,
    })
}

/// As `outgoing`. A dead letter that is sent back, as from an archive, also keeps its times.
pub fn to_send(declared: &[Declared], message: &Message) -> Result<Outgoing, String> {
    let plain = outgoing(message)?;
    let stamped = message.timestamp.as_deref().and_then(|it| it.parse::<jiff::Timestamp>().ok());
    let record = Record {
        timestamp: stamped.map(|it| Timestamp(it.as_microsecond())),
        headers: plain
            .headers
            .iter()
            .map(|(name, value)| (name.as_bytes(), value.as_deref()))
            .collect(),
        ..Record::default()
    };
    if stamped.is_none() || topics::read(declared, &record).is_none() {
        drop(record);
        return Ok(plain);
    }
    let headers = copy(declared, &record, false)?.headers;
    drop(record);
    Ok(Outgoing { headers, ..plain })
}

pub fn outgoing(message: &Message) -> Result<Outgoing, String> {
    let property = |name: &str| message.properties.get(name);
    let partition = property("partition").map(|text| {
        let number = text.trim().parse().ok().filter(|number| *number >= 0);
        number.ok_or(format!(
            "the partition {text:?} is not a number from 0 up; correct it, or leave it out"
        ))
    });
    let binary_key = property("key_base64").map(|text| {
        BASE64_STANDARD
            .decode(text)
            .map_err(|_| "key_base64 is not base64; encode it, or give `key` as text".to_owned())
    });

    let mut headers = Vec::new();
    for header in &message.headers {
        let value = match header.typed()? {
            Typed::Null => None,
            Typed::String(text) => Some(text.into_bytes()),
            Typed::Bytes(bytes) | Typed::RawString(bytes) => Some(bytes),
            Typed::Int(number) => Some(number.to_be_bytes().to_vec()),
            Typed::Long(number) => Some(number.to_be_bytes().to_vec()),
            _ => {
                return Err(format!(
                    "Kafka's headers are bytes, and {:?} is a {}; make it a STRING, BYTES, INT, LONG or NULL",
                    header.name, header.r#type
                ));
            }
        };
        headers.push((header.name.clone(), value));
    }
    if headers.iter().all(|(name, _)| name != CONTENT_TYPE) {
        headers.extend(
            message.content_type.clone().map(|it| (CONTENT_TYPE.to_owned(), Some(it.into_bytes()))),
        );
    }
    Ok(Outgoing {
        partition: partition.transpose()?,
        key: binary_key.transpose()?.or(property("key").map(|key| key.clone().into_bytes())),
        value: message.body.is_some().then(|| message.body_bytes()).transpose()?,
        headers,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn an_archived_record_is_sent_again_as_it_was(
            key: Option<Vec<u8>>,
            value: Option<Vec<u8>>,
            headers in prop::collection::vec(
                (
                    prop::sample::select(vec!["", "a", CONTENT_TYPE, "kafka_dlt-original-offset", "kafka_replyPartition"]),
                    prop::option::of(prop::collection::vec(0..200u8, 0..9)),
                ),
                0..6,
            ),
        ) {
            let record = Record {
                partition: 3,
                key: key.as_deref(),
                value: value.as_deref(),
                headers: headers.iter().map(|(name, value)| (name.as_bytes(), value.as_deref())).collect(),
                ..Record::default()
            };
            let archived = serde_json::to_string(&describe(&record, "node", usize::MAX, &Conventions::default())).unwrap();
            let headers = headers.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
            let original = Outgoing { partition: Some(3), key: key.clone(), value: value.clone(), headers };
            prop_assert_eq!(outgoing(&serde_json::from_str(&archived).unwrap()), Ok(original));
        }
    }
}
