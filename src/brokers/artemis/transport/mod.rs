//! The two ways to read and send whole messages, and the choice between them.

mod over_core;
mod over_jolokia;

use std::sync::Arc;

use self::over_core::OverCore;
use self::over_jolokia::OverJolokia;
use super::connection::Connection;
use crate::brokers::BrokerError;
use crate::brokers::repair::{MessageTransport, Transports};
use crate::model::message::{BodyType, HeaderType, Message, Transport};
use crate::model::repair::QueueState;

/// The broker counts pages in 32 bits.
const MAX_OFFSET: usize = 100_000_000;
/// Core has to deliver every message ahead of a page, where Jolokia skips them on the broker.
const DEEPEST_OVER_CORE: usize = 200;

impl Transports for Arc<Connection> {
    fn choose(
        &self,
        _: &QueueState,
        offset: usize,
    ) -> Result<Arc<dyn MessageTransport>, BrokerError> {
        if offset > MAX_OFFSET {
            return Err(BrokerError::input("the offset is too large")
                .with_remedy(format!("give {MAX_OFFSET} at most")));
        }
        let core = self.link().map(|link| OverCore::new(self.clone(), link));
        match (core, self.jolokia.is_some()) {
            (Ok(core), true) if offset >= DEEPEST_OVER_CORE => {
                Ok(Arc::new(OverJolokia::new(self.clone(), Some(core))))
            }
            (Ok(core), _) => Ok(Arc::new(core)),
            (Err(_), true) => Ok(Arc::new(OverJolokia::new(self.clone(), None))),
            (Err(error), false) => Err(error),
        }
    }
}

fn check(message: &Message) -> Result<(), String> {
    if message.priority > Some(9) {
        return Err("its priority is above 9; give one from 0 to 9".to_owned());
    }
    let is_structured = matches!(message.kind(), BodyType::Map | BodyType::Stream);
    if is_structured && message.transport == Some(Transport::Amqp) {
        return Err("its body only shows an AMQP map or list; send it with its `amqp` field, or without `bodyType`".to_owned());
    }
    if let Some(name) = message.properties.keys().next() {
        return Err(format!("Artemis has no property {name:?}; leave it out, or make it a header"));
    }
    match message.headers.iter().find(|header| header.r#type > HeaderType::Null) {
        Some(header) => Err(format!(
            "Artemis has no headers of type {}; change the `type` of {:?}",
            header.r#type, header.name
        )),
        None => Ok(()),
    }
}
