//! Reads and sends messages over Jolokia, which truncates long values and knows fewer types.

use std::sync::Arc;

use async_trait::async_trait;
use base64::Engine;
use serde_json::{Map, Value as Json, json};

use super::OverCore;
use crate::brokers::BrokerError;
use crate::brokers::artemis::connection::Connection;
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::core::contents;
use crate::brokers::artemis::dlq::summary;
use crate::brokers::artemis::rows::{self, Row};
use crate::brokers::repair::{Browsed, MessageTransport, Page, SendOutcome, send_in_turn};
use crate::config::Secret;
use crate::model::conventions::Interpreter;
use crate::model::message::{BodyType, Message, Transport, Typed};
use crate::model::repair::QueueState;

const SEND: &str = "sendMessage(java.util.Map,int,java.lang.String,boolean,java.lang.String,java.lang.String,boolean)";
const SEARCH_PAGE: usize = 500;

pub struct OverJolokia {
    connection: Arc<Connection>,
    /// Serves a page if Jolokia does not answer.
    fallback: Option<OverCore>,
}

impl OverJolokia {
    pub fn new(connection: Arc<Connection>, fallback: Option<OverCore>) -> Self {
        Self { connection, fallback }
    }

    /// Reads the page with index `number`, counted from 0.
    async fn page(
        &self,
        control: &Control,
        queue: &str,
        filter: Option<&str>,
        number: usize,
        size: usize,
    ) -> Result<Vec<Browsed>, BrokerError> {
        let read = async {
            let rows = rows::page(control, queue, filter, number, size).await?;
            let address = rows.first().map_or(queue, |row| row.text("address"));
            let settings: Json =
                control.json("broker", "getAddressSettingsAsJSON", &[address.into()]).await?;
            let limit = settings["managementMessageAttributeSizeLimit"].as_i64().unwrap_or(256);
            Ok(rows.iter().map(|row| self.describe(row, limit, control.node_hash)).collect())
        };
        read.await
            .map_err(|error| self.connection.management_error(&error, &format!("browse {queue:?}")))
    }

    fn describe(&self, row: &Row, value_limit: i64, node_hash: u64) -> Browsed {
        let fields = row.fields(&Interpreter::default());
        let message = Message {
            id: Some(row.id().to_string()),
            node: Some(self.connection.endpoint.to_string()),
            transport: Some(Transport::Jolokia),
            message_id: fields.own_id().map(|id| id.shown().to_string()),
            ..row.describe(value_limit)
        };
        (message, summary::of(fields, node_hash))
    }

    async fn send_one(&self, queue: &QueueState, message: &Message) -> Result<(), BrokerError> {
        let needs_core = |what: &str| {
            BrokerError::input(format!("Core is not connected, and Jolokia cannot send {what}"))
                .with_remedy("send it when Core is back")
        };

        let mut headers = Map::new();
        for (name, value) in contents::headers_to_send(message).map_err(BrokerError::input)? {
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

        let bytes = message.body_bytes().map_err(BrokerError::input)?;
        let body = if is_text {
            message.body.clone()
        } else {
            Some(base64::prelude::BASE64_STANDARD.encode(bytes))
        };

        let login = self.connection.login.current();
        let with_id = true;
        let kind = contents::type_code(message.kind());
        let password = login.password.as_ref().map(Secret::expose);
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
            self.connection.management_error(&error, &format!("send to {:?}", queue.name))
        })
    }
}

#[async_trait]
impl MessageTransport for OverJolokia {
    fn kind(&self) -> Transport {
        Transport::Jolokia
    }

    async fn browse(&self, queue: &str, page: &Page) -> Result<Vec<Browsed>, BrokerError> {
        let control = match (self.connection.reach_jolokia().await, &self.fallback) {
            (Err(_), Some(core)) => return core.browse(queue, page).await,
            (control, _) => control?,
        };
        let Page { filter, offset, limit } = page;
        let mut found = Vec::new();
        for number in offset / limit..(offset + limit).div_ceil(*limit) {
            found.extend(self.page(&control, queue, filter.as_deref(), number, *limit).await?);
        }
        Ok(found.into_iter().skip(offset % limit).take(*limit).collect())
    }

    fn check(&self, message: &Message) -> Result<(), String> {
        if message.amqp.is_some() {
            return Err("Core is not connected, and Jolokia cannot send an AMQP message; send it when Core is back".to_owned());
        }
        super::check(message)
    }

    async fn detail(&self, queue: &str, id: i64) -> Result<Option<Browsed>, BrokerError> {
        let control = self.connection.reach_jolokia().await?;
        let mut number = 0;
        loop {
            let page = self.page(&control, queue, None, number, SEARCH_PAGE).await?;
            let is_last = page.len() < SEARCH_PAGE;
            let found = page.into_iter().find(|(_, summary)| summary.id == id);
            if found.is_some() || is_last {
                return Ok(found);
            }
            number += 1;
        }
    }

    async fn send_all(&self, queue: &QueueState, messages: &[Message]) -> Vec<SendOutcome> {
        send_in_turn(messages, |message| self.send_one(queue, message)).await
    }
}
