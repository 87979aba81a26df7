//! The two ways to read and send whole messages, and the choice between them.

mod over_core;
mod over_jolokia;

use std::sync::Arc;

pub use self::over_core::OverCore;
pub use self::over_jolokia::OverJolokia;
use super::connection::Connection;
use crate::brokers::Fault;
use crate::brokers::repair::{MessageTransport, Transports};

/// Core has to deliver every message ahead of a page, where Jolokia skips them on the broker.
const DEEPEST_OVER_CORE: usize = 200;

impl Transports for Arc<Connection> {
    fn choose(&self, offset: usize) -> Result<Arc<dyn MessageTransport>, Fault> {
        let core = self.link().map(|link| OverCore::new(self.clone(), link));
        match (core, self.jolokia.is_some()) {
            (Ok(core), true) if offset >= DEEPEST_OVER_CORE => {
                Ok(Arc::new(OverJolokia::new(self.clone(), Some(core))))
            }
            (Ok(core), _) => Ok(Arc::new(core)),
            (Err(_), true) => Ok(Arc::new(OverJolokia::new(self.clone(), None))),
            (Err(fault), false) => Err(fault),
        }
    }
}
