//! Messages as the management operation `browse` lists them.
//!
//! A row covers a message of any protocol and size, has the broker's own id, and needs no
//! conversion to Core. But the operation truncates long values, and knows fewer types than Core.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value as Json, json};

use super::control::Control;
use super::conversion::{Conversion, JMS_TYPE};
use super::core::contents;
use super::selector;
use super::view::{Fields, is_cut_text};
use crate::model::conventions::Interpreter;
use crate::model::ids::is_uuid;
use crate::model::message::{BodyType, Header, HeaderType, Message};
use crate::protocols::core::{self, CoreError, java};

const BROWSE: &str = "browse(int,int,java.lang.String)";
/// Over Core, the rows come under this key, each serialized by Java.
const SERIALIZED: &str = "javax.management.openmbean.CompositeData";
const CUT: &str = "Jolokia cuts values at the address setting management-message-attribute-size-limit; set that to -1, or read the message by its id over Core";
const NOT_SHOWN: &str = "Jolokia shows no large or compressed body and no exact AMQP one, whatever management-message-attribute-size-limit is; \
    read the message by its id over Core";
const PROPERTY_TABLES: [(&str, HeaderType); 8] = [
    ("StringProperties", HeaderType::String),
    ("BooleanProperties", HeaderType::Boolean),
    ("ByteProperties", HeaderType::Byte),
    ("ShortProperties", HeaderType::Short),
    ("IntProperties", HeaderType::Int),
    ("LongProperties", HeaderType::Long),
    ("FloatProperties", HeaderType::Float),
    ("DoubleProperties", HeaderType::Double),
];
/// The broker puts one of these before the name of each of an AMQP message's properties.
const AMQP_SECTIONS: [&str; 4] =
    ["extraProperties.", "applicationProperties.", "properties.", "messageAnnotations."];

pub struct Row(Json);

/// A page of the messages that match. `number` counts from 0. The broker goes through the queue
/// from its head to the end of the page, and holds its management lock meanwhile.
pub async fn page(
    control: &Control,
    queue: &str,
    filter: Option<&str>,
    number: usize,
    size: usize,
) -> core::Result<Vec<Row>> {
    if !control.lists_amqp() && control.is_over_core() {
        let rows = head_rows(control, queue, filter).await?;
        return Ok(rows.into_iter().skip(number.saturating_mul(size)).take(size).collect());
    }

    let not_large = (!control.lists_amqp()).then(|| Conversion::AllSmall.over_core());
    let filter = selector::narrowed(filter, not_large);
    let arguments = [json!(number + 1), json!(size), json!(filter.unwrap_or_default())];
    let answer: Json = control.operation(&format!("queue.{queue}"), BROWSE, &arguments).await?;

    let unknown = || CoreError::Malformed("a list of messages of an unknown form");
    let decode = |row: &Json| {
        let text = row.as_str().ok_or_else(unknown)?.replace('\n', "");
        java::read(&BASE64_STANDARD.decode(text).map_err(|_| unknown())?)
    };
    let rows: Vec<Json> = match answer {
        Json::Array(rows) => rows,
        _ => {
            let rows = answer[SERIALIZED].as_array().ok_or_else(unknown)?;
            rows.iter().map(decode).collect::<core::Result<_>>()?
        }
    };

    let checked = |row: Row| if row.id() > 0 { Ok(row) } else { Err(unknown()) };
    rows.into_iter().map(Row).map(checked).collect()
}

/// The matches among a queue's first 200 messages, for a broker whose `browse` would convert them.
async fn head_rows(control: &Control, queue: &str, filter: Option<&str>) -> core::Result<Vec<Row>> {
    let arguments = [filter.unwrap_or_default().into()];
    let elements: Vec<Map<String, Json>> =
        control.json(&format!("queue.{queue}"), "listMessagesAsJSON", &arguments).await?;
    let row = |mut element: Map<String, Json>| {
        let is_core = element.get("type").is_some_and(Json::is_number);
        let mut row = json!({"protocol": if is_core { "CORE" } else { "AMQP" }});
        row["messageID"] = element.remove("messageID").map(|id| id.to_string()).into();
        for key in ["address", "durable", "expiration", "priority", "timestamp", "type"] {
            row[key] = element.remove(key).unwrap_or_default();
        }
        let sender_id = element.remove("userID").unwrap_or_default();
        row["userID"] = sender_id.as_str().map(|id| id.replacen("ID:ID:", "ID:", 1)).into();
        for (name, value) in element {
            let table = match &value {
                Json::String(_) => "StringProperties",
                Json::Bool(_) => "BooleanProperties",
                Json::Number(number) if number.is_i64() => "LongProperties",
                Json::Number(_) => "DoubleProperties",
                _ => continue,
            };
            row[table][if is_core { name } else { format!("{}{name}", AMQP_SECTIONS[1]) }] = value;
        }
        Row(row)
    };
    Ok(elements.into_iter().map(row).collect())
}

impl Row {
    pub fn id(&self) -> i64 {
        self.0["messageID"].as_str().and_then(|id| id.parse().ok()).unwrap_or(0)
    }

    pub fn number(&self, key: &str) -> i64 {
        self.0[key].as_i64().unwrap_or(0)
    }

    pub fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    pub fn is_amqp(&self) -> bool {
        self.0["protocol"] == "AMQP"
    }

    pub fn is_large(&self) -> bool {
        self.0["largeMessage"] == true
    }

    /// An AMQP message's annotation, if it is a whole number.
    pub fn annotation(&self, name: &str) -> Option<i64> {
        let key = format!("messageAnnotations.{name}");
        PROPERTY_TABLES.iter().find_map(|(table, _)| self.0[table][&key].as_i64())
    }

    pub fn jms_type(&self) -> Option<i64> {
        self.annotation(JMS_TYPE)
    }

    pub fn properties(&self) -> impl Iterator<Item = (&String, HeaderType, &Json)> {
        PROPERTY_TABLES.iter().flat_map(|(table, kind)| {
            let entries = self.0[table].as_object().into_iter().flatten();
            entries.map(|(name, value)| (name, *kind, value))
        })
    }

    pub fn fields(&self, interpreter: &Interpreter) -> Fields {
        Fields::from_listing(&self.as_listing(), interpreter)
            .unwrap_or_else(|| Fields::with_id(self.id()))
    }

    /// The row in the form of `listDeliveringMessagesAsJSON`, which `Fields::from_listing` reads.
    fn as_listing(&self) -> Map<String, Json> {
        let is_amqp = self.is_amqp();
        let bare = |name: &str| {
            let stripped = AMQP_SECTIONS.iter().find_map(|section| name.strip_prefix(section));
            stripped.filter(|_| is_amqp).unwrap_or(name).to_owned()
        };
        let mut listing: Map<String, Json> =
            self.properties().map(|(name, _, value)| (bare(name), value.clone())).collect();
        for key in ["address", "timestamp", "expiration", "userID", "type"] {
            listing.insert(key.to_owned(), self.0[key].clone());
        }
        listing.insert("messageID".to_owned(), self.id().into());
        if is_amqp {
            listing.remove("type");
            let id = self.text("userID");
            if id.len() >= 23 && !id.get(3..).is_some_and(is_uuid) {
                listing.insert("userID".to_owned(), format!("ID:{id}").into());
            }
        }
        listing
    }

    /// `value_limit` is the address's `management-message-attribute-size-limit`.
    pub fn describe(&self, value_limit: i64) -> Message {
        let headers = self.properties().map(|(name, r#type, value)| Header {
            name: name.clone(),
            r#type,
            value: value.clone(),
        });
        let mut message = Message {
            timestamp: contents::time(self.number("timestamp")),
            expires_at: contents::time(self.number("expiration")),
            durable: self.0["durable"].as_bool(),
            priority: u8::try_from(self.number("priority")).ok(),
            body_type: Some(contents::body_type(self.number("type"))),
            headers: headers.collect(),
            ..Message::default()
        };
        self.set_body(&mut message, value_limit);
        contents::complete(&mut message);
        message
    }

    fn set_body(&self, message: &mut Message, value_limit: i64) {
        let is_compressed =
            message.headers.iter().any(|header| header.name == "_AMQ_LARGE_COMPRESSED");
        match (&self.0["text"], &self.0["BodyPreview"]) {
            _ if self.is_large() || is_compressed => message.note_truncation(NOT_SHOWN),
            // This is the body as Java prints it, which can be displayed but not resent.
            (text, _) if self.is_amqp() => {
                if message.body_type != Some(BodyType::Bytes) {
                    message.set_text(text.as_str().map(str::to_owned));
                }
                message.note_truncation(NOT_SHOWN);
            }
            (Json::String(text), _) if value_limit >= 0 && is_cut_text(text) => {
                message.set_text(text.rsplit_once(", + ").map(|(kept, _)| kept.to_owned()));
                message.note_truncation(CUT);
            }
            (Json::String(text), _) => message.set_text(Some(text.clone())),
            (_, Json::Array(bytes)) => {
                let bytes = bytes.iter().map(|byte| byte.as_i64().unwrap_or(0) as u8);
                let bytes: Vec<u8> = bytes.collect();
                message.set_bytes(&bytes);
                // The broker does not say whether it truncated a body of exactly this length.
                if bytes.len() as i64 == value_limit {
                    message.note_truncation(CUT);
                }
            }
            _ => message.set_text(None),
        }
    }
}
