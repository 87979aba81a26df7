//! Artemis's side of reading the wire: one node's acceptors, connections and messages.

pub mod content;
mod survey;
mod translator;
mod undelivered;

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;

use self::survey::Surveyor;
use self::translator::ArtemisTranslator;
use crate::brokers::BrokerError;
use crate::brokers::artemis::address_settings::AddressSettings;
use crate::brokers::artemis::connection::Connection;
use crate::brokers::health::HealthSlot;
use crate::brokers::wire::{Wire, not_on_this_host};
use crate::config::BrokerConfig;
use crate::wire::survey::is_local;
use crate::wire::{Survey, Translator};

pub struct ArtemisWire {
    pub health: HealthSlot,
    config: BrokerConfig,
    connection: Arc<Connection>,
    settings: Arc<AddressSettings>,
    surveyor: tokio::sync::Mutex<Surveyor>,
}

impl ArtemisWire {
    pub fn new(
        config: &BrokerConfig,
        connection: Arc<Connection>,
        settings: Arc<AddressSettings>,
        health: HealthSlot,
    ) -> Self {
        Self { health, config: config.clone(), connection, settings, surveyor: Default::default() }
    }
}

#[async_trait]
impl Wire for ArtemisWire {
    async fn survey(&self, lacking_links: &[SocketAddr]) -> Result<Option<Survey>, BrokerError> {
        let endpoint = &self.connection.endpoint;
        if !is_local(&endpoint.host).await {
            for other in self.config.endpoints() {
                if is_local(&other.host).await {
                    return Ok(None);
                }
            }
            return Err(not_on_this_host());
        }
        // Waits for the first attempt to connect.
        let _ = self.connection.reconnector.link().await;
        let control = self.connection.control()?;
        let survey = self.surveyor.lock().await.take(&control, endpoint, lacking_links).await;
        survey
            .map(Some)
            .map_err(|error| self.connection.management_error(&error, "list connections"))
    }

    fn translator(&self, _: bool) -> Box<dyn Translator> {
        let interpreter = self.config.interpreter.clone();
        Box::new(ArtemisTranslator::new(
            interpreter,
            self.connection.clone(),
            self.settings.clone(),
        ))
    }

    fn health(&self) -> &HealthSlot {
        &self.health
    }
}
