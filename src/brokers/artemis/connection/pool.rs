//! Core connections that each serve one scan at a time. The module `core::browser` says why.

use std::sync::{Arc, Mutex};

use crate::brokers::BrokerError;
use crate::brokers::artemis::connection::{Connection, Link, NODE_ATTEMPTS};
use crate::lock;

/// One each for sampling, dead-letter monitoring and a user's request.
const MAX_IDLE: usize = 3;

#[derive(Default)]
pub struct Pool {
    idle: Mutex<Vec<Lease>>,
}

/// A connection for one scan. Dropping the lease, instead of giving it back, closes the connection.
pub struct Lease(Arc<Link>);

impl std::ops::Deref for Lease {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let link = self.0.clone();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { link.close().await });
        }
    }
}

impl Pool {
    /// A connection to the same node as `main`.
    pub async fn take(&self, connection: &Connection, main: &Link) -> Result<Lease, BrokerError> {
        while let Some(lease) = self.take_idle() {
            if lease.number == main.number && lease.client.failure().is_none() {
                return Ok(lease);
            }
        }
        for _ in 0..NODE_ATTEMPTS {
            let lease = Lease(Arc::new(connection.open_link(main.number).await?));
            if lease.node_id == main.node_id {
                return Ok(lease);
            }
        }
        Err(connection.other_node_error())
    }

    fn take_idle(&self) -> Option<Lease> {
        lock(&self.idle).pop()
    }

    /// Returns a connection to the pool. No browse or call may be in progress on it.
    pub fn give_back(&self, lease: Lease) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE {
            idle.push(lease);
        }
    }

    pub async fn close(&self) {
        while let Some(lease) = self.take_idle() {
            lease.close().await;
        }
    }
}
