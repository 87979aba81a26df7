//! Messages over the web console, which cuts long values and knows fewer types.

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use serde_json::{Map, Value as Json, json};

use super::OverCore;
use crate::brokers::Fault;
use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::core::contents;
use crate::brokers::artemis::dlq::summary;
use crate::brokers::artemis::headers::{CorrelationHeaders, Fields, is_cut_text};
use crate::brokers::repair::{Browsed, MessageTransport, Page};
use crate::config::Secret;
use crate::model::ids::is_uuid;
use crate::model::message::{BodyType, Header, HeaderType, Message, Transport, Typed};
use crate::model::repair::QueueState;

const BROWSE: &str = "browse(int,int,java.lang.String)";
const SEND: &str = "sendMessage(java.util.Map,int,java.lang.String,boolean,java.lang.String,java.lang.String,boolean)";
const SCAN_PAGE: usize = 500;
const CUT: &str = "Jolokia cuts values at the address setting management-message-attribute-size-limit; set that to -1, or read the message by its id over Core";
const NOT_SHOWN: &str = "Jolokia shows no large, compressed or AMQP binary body, whatever management-message-attribute-size-limit is; \
    raise the acceptor's or client's minLargeMessageSize, or read the message by its id over Core";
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
/// The console puts one of these before the name of each of an AMQP message's properties.
const AMQP_SECTIONS: [&str; 4] =
    ["extraProperties.", "applicationProperties.", "properties.", "messageAnnotations."];

pub struct OverJolokia {
    connection: Arc<Connection>,
    /// Serves a page if the console does not answer.
    fallback: Option<OverCore>,
}

impl OverJolokia {
    pub fn new(connection: Arc<Connection>, fallback: Option<OverCore>) -> Self {
        Self { connection, fallback }
    }

    /// `number` counts from 0.
    async fn page(
        &self,
        console: &Control,
        queue: &str,
        filter: Option<&str>,
        number: usize,
        size: usize,
    ) -> Result<Vec<Browsed>, Fault> {
        let read = async {
            let arguments = [json!(number + 1), json!(size), json!(filter.unwrap_or_default())];
            let rows: Vec<Json> =
                console.operation(&format!("queue.{queue}"), BROWSE, &arguments).await?;
            let address = rows.first().and_then(|row| row["address"].as_str()).unwrap_or(queue);
            let settings: Json =
                console.json("broker", "getAddressSettingsAsJSON", &[address.into()]).await?;
            let limit = settings["managementMessageAttributeSizeLimit"].as_i64().unwrap_or(256);
            Ok(rows.iter().map(|row| self.describe(row, limit, console.node_hash)).collect())
        };
        read.await
            .map_err(|error| self.connection.management_fault(&error, &format!("browse {queue:?}")))
    }

    pub async fn scan(
        &self,
        queue: &str,
        filter: Option<&str>,
        mut visit: impl FnMut(Browsed) -> ControlFlow<()>,
    ) -> Result<(), Fault> {
        let console = self.connection.reach_console().await?;
        // An arrival of higher priority pushes messages from one page on to the next.
        let mut previous = Vec::new();
        for number in 0.. {
            let page = self.page(&console, queue, filter, number, SCAN_PAGE).await?;
            let ids: Vec<i64> = page.iter().map(|(_, letter)| letter.id).collect();
            let mut new = page.into_iter().filter(|(_, letter)| !previous.contains(&letter.id));
            if new.try_for_each(&mut visit).is_break() || ids.len() < SCAN_PAGE || ids == previous {
                break;
            }
            previous = ids;
        }
        Ok(())
    }

    fn describe(&self, row: &Json, value_limit: i64, node_hash: u64) -> Browsed {
        let tables = PROPERTY_TABLES
            .iter()
            .filter_map(|(table, kind)| Some((row[table].as_object()?, *kind)));
        let headers = tables.flat_map(|(table, r#type)| {
            table.iter().map(move |(name, value)| Header {
                name: name.clone(),
                r#type,
                value: value.clone(),
            })
        });
        let number = |key: &str| row[key].as_i64().unwrap_or(0);
        let mut message = Message {
            id: row["messageID"].as_str().map(str::to_owned),
            node: Some(self.connection.endpoint.to_string()),
            transport: Some(Transport::Jolokia),
            timestamp: contents::time(number("timestamp")),
            expires_at: contents::time(number("expiration")),
            durable: row["durable"].as_bool(),
            priority: u8::try_from(number("priority")).ok(),
            body_type: Some(contents::body_type(number("type"))),
            headers: headers.collect(),
            ..Message::default()
        };
        set_body(&mut message, row, value_limit);
        contents::complete(&mut message);
        let listing = as_listing(row, &message.headers);
        let fields = Fields::from_listing(&listing, &CorrelationHeaders::default());
        let broker_id = listing["messageID"].as_i64().unwrap_or_default();
        let fields = fields.unwrap_or_else(|| Fields::with_id(broker_id));
        message.message_id = fields.own_id().map(|id| id.shown().to_string());
        (message, summary::of(fields, node_hash))
    }
}

fn set_body(message: &mut Message, row: &Json, value_limit: i64) {
    let is_compressed = message.headers.iter().any(|header| header.name == "_AMQ_LARGE_COMPRESSED");
    let is_foreign_binary = row["protocol"] == "AMQP" && message.body_type != Some(BodyType::Text);
    match (&row["text"], &row["BodyPreview"]) {
        _ if row["largeMessage"] == true || is_compressed || is_foreign_binary => {
            message.note_truncation(NOT_SHOWN)
        }
        (Json::String(text), _) if value_limit >= 0 && is_cut_text(text) => {
            message.set_text(text.rsplit_once(", + ").map(|(kept, _)| kept.to_owned()));
            message.note_truncation(CUT);
        }
        (Json::String(text), _) => message.set_text(Some(text.clone())),
        (_, Json::Array(bytes)) => {
            message.set_bytes(
                &bytes.iter().map(|byte| byte.as_i64().unwrap_or(0) as u8).collect::<Vec<_>>(),
            );
            // It does not say whether it has cut a body of just this length.
            if bytes.len() as i64 == value_limit {
                message.note_truncation(CUT);
            }
        }
        _ => message.set_text(None),
    }
}

/// A row in the form that the broker lists messages in delivery in.
fn as_listing(row: &Json, headers: &[Header]) -> Map<String, Json> {
    let is_amqp = row["protocol"] == "AMQP";
    let bare = |name: &str| {
        let stripped = AMQP_SECTIONS.iter().find_map(|section| name.strip_prefix(section));
        stripped.filter(|_| is_amqp).unwrap_or(name).to_owned()
    };
    let mut listing: Map<String, Json> =
        headers.iter().map(|header| (bare(&header.name), header.value.clone())).collect();
    listing.extend(
        ["timestamp", "expiration", "userID", "type"].map(|key| (key.to_owned(), row[key].clone())),
    );
    listing.insert(
        "messageID".to_owned(),
        row["messageID"].as_str().and_then(|id| id.parse::<i64>().ok()).into(),
    );
    if is_amqp {
        listing.remove("type");
        if let Some(id) =
            row["userID"].as_str().filter(|id| id.len() >= 23 && !id.get(3..).is_some_and(is_uuid))
        {
            listing.insert("userID".to_owned(), format!("ID:{id}").into());
        }
    }
    listing
}

#[async_trait]
impl MessageTransport for OverJolokia {
    fn kind(&self) -> Transport {
        Transport::Jolokia
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, Fault> {
        let console = match (self.connection.reach_console().await, &self.fallback) {
            (Err(_), Some(core)) => return core.browse(queue, page).await,
            (console, _) => console?,
        };
        let (Page { filter, offset, limit }, mut found) = (page, Vec::new());
        for number in offset / limit..(offset + limit).div_ceil(*limit) {
            found.extend(self.page(&console, queue, filter.as_deref(), number, *limit).await?);
        }
        Ok(found.into_iter().skip(offset % limit).take(*limit).collect())
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        super::check(message)
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, Fault> {
        let mut found = None;
        let scanned = self.scan(queue, None, |browsed| {
            found = Some(browsed).filter(|(_, letter)| letter.id == id);
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        scanned.await.map(|()| found)
    }

    async fn send(&self, queue: &QueueState, message: &Message) -> Result<(), Fault> {
        let needs_core = |what: &str| {
            Fault::input(format!(
                "Core is not connected, and Jolokia cannot send {what}; send it when Core is back"
            ))
        };
        let mut headers = Map::new();
        for (name, value) in contents::headers_to_send(message).map_err(Fault::input)? {
            let Typed::String(text) = value else {
                return Err(needs_core(&format!("header {name:?} as anything but a STRING")));
            };
            headers.insert(name.to_owned(), text.into());
        }
        let is_text = message.kind() == BodyType::Text;
        if message.priority.is_some_and(|priority| priority != 4)
            || message.expires_at.is_some()
            || (is_text && message.is_base64())
        {
            return Err(needs_core("a priority, an expiry or raw text"));
        }
        let bytes = message.body_bytes().map_err(Fault::input)?;
        let body = if is_text {
            message.body.clone()
        } else {
            Some(base64::prelude::BASE64_STANDARD.encode(bytes))
        };
        let (login, with_id) = (&self.connection.login, true);
        let (kind, password) =
            (contents::type_code(message.kind()), login.password.as_ref().map(Secret::expose));
        let arguments = [
            json!(headers),
            json!(kind),
            json!(body),
            json!(message.durable.unwrap_or(true)),
            json!(login.user),
            json!(password),
            json!(with_id),
        ];
        let sent = self
            .connection
            .control()?
            .operation::<Json>(&format!("queue.{}", queue.name), SEND, &arguments)
            .await;
        sent.map(drop).map_err(|error| {
            self.connection.management_fault(&error, &format!("send to {:?}", queue.name))
        })
    }
}
