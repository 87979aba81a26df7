//! Keeps one connection to the cluster, reconnecting for ever, and opens further connections for
//! parts that need their own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use rustls::ClientConfig;

use super::login::Credentials;
use super::management::Management;
use super::session::Session;
use crate::brokers::BrokerError;
use crate::brokers::error::most_actionable;
use crate::brokers::health::HealthSlot;
use crate::brokers::reconnect::{Connect, Reconnector};
use crate::config::{NodeConfig, RabbitConfig};
use crate::lock;
use crate::model::Name;
use crate::tls::TlsFiles;

const LIVENESS_PERIOD: Duration = Duration::from_millis(200);

/// The main connection. It never publishes, so a resource alarm does not block it.
pub struct Link {
    pub session: Arc<Session>,
    /// Rises with each new connection.
    pub number: u64,
    /// The cluster's name and the virtual host, once they have been asked for.
    pub identity: OnceLock<Name>,
}

pub struct Connection {
    pub cluster: Arc<RabbitConfig>,
    pub tls: Option<Arc<ClientConfig>>,
    pub health: HealthSlot,
    pub reconnector: Arc<Reconnector<Link>>,
    management: Arc<Management>,
    /// The index of the URL that worked last.
    preferred: AtomicUsize,
    sessions: Mutex<Vec<Weak<Session>>>,
}

impl Connect for Connection {
    type Link = Link;

    async fn connect(&self, number: u64) -> Result<Link, BrokerError> {
        let session = self.dial("observer", &self.cluster.vhost).await?;
        // Every other part waits for this link, so nothing is made on a broker that is too old.
        self.management.refresh_versions().await;
        if let Err(error) = self.management.check_version() {
            session.close().await;
            return Err(error);
        }
        Ok(Link { session, number, identity: OnceLock::new() })
    }

    async fn hold(&self, Link { session, .. }: &Link) -> BrokerError {
        while session.is_alive() {
            // The management API may have answered only after the link was made.
            if let Err(error) = self.management.check_version() {
                self.close_sessions().await;
                return error;
            }
            tokio::time::sleep(LIVENESS_PERIOD).await;
        }
        BrokerError::transient(format!("the connection to {} was lost", session.endpoint))
            .with_remedy("connecting again")
    }

    fn health(&self) -> Option<&HealthSlot> {
        Some(&self.health)
    }
}

impl Connection {
    pub fn new(
        cluster: Arc<RabbitConfig>,
        tls: &TlsFiles,
        management: Arc<Management>,
        health: HealthSlot,
    ) -> anyhow::Result<Self> {
        let uses_tls =
            cluster.nodes.iter().chain(&cluster.streams).any(|node| node.endpoint.uses_tls);
        let tls = uses_tls.then(|| tls.client_config().map(Arc::new)).transpose().context("tls")?;
        Ok(Self {
            cluster,
            tls,
            health,
            reconnector: Reconnector::new(),
            management,
            preferred: AtomicUsize::default(),
            sessions: Mutex::default(),
        })
    }

    pub async fn link(&self) -> Result<Arc<Link>, BrokerError> {
        self.reconnector.link().await
    }

    /// What a new connection to `node` logs in with, in any protocol.
    pub async fn credentials(&self, node: &NodeConfig) -> Result<Credentials, BrokerError> {
        self.management.logins.credentials(&node.login).await
    }

    /// Opens a further connection. Fails without trying while the main connection is down.
    pub async fn open(&self, purpose: &str, vhost: &str) -> Result<Arc<Session>, BrokerError> {
        self.link().await?;
        self.dial(purpose, vhost).await
    }

    async fn dial(&self, purpose: &str, vhost: &str) -> Result<Arc<Session>, BrokerError> {
        let nodes = &self.cluster.nodes;
        let first = self.preferred.load(Ordering::Relaxed);
        let mut errors = Vec::new();
        for index in (first..nodes.len()).chain(0..first) {
            let node = &nodes[index];
            let credentials = self.credentials(node).await?;
            match Session::open(&node.endpoint, credentials, vhost, self.tls.clone(), purpose).await
            {
                Ok(session) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    let mut sessions = lock(&self.sessions);
                    sessions.retain(|other| other.strong_count() > 0);
                    sessions.push(Arc::downgrade(&session));
                    return Ok(session);
                }
                Err(error) => errors.push(error),
            }
        }
        Err(most_actionable(errors))
    }

    /// Closes the further connections too, which spares the broker's log a warning for each.
    pub async fn close(&self) {
        // The link is held so that its session is closed, and not just dropped.
        let _link = self.reconnector.close();
        self.close_sessions().await;
    }

    async fn close_sessions(&self) {
        let sessions: Vec<_> = lock(&self.sessions).iter().filter_map(Weak::upgrade).collect();
        join_all(sessions.iter().map(|session| session.close())).await;
    }
}

/// A further connection that is made when it is first needed, and again after it is lost.
pub struct OnDemand {
    connection: Arc<Connection>,
    purpose: &'static str,
    session: tokio::sync::Mutex<Option<Arc<Session>>>,
}

impl OnDemand {
    pub fn new(connection: Arc<Connection>, purpose: &'static str) -> Self {
        Self { connection, purpose, session: Default::default() }
    }

    pub async fn session(&self) -> Result<Arc<Session>, BrokerError> {
        let mut kept = self.session.lock().await;
        if let Some(session) = kept.as_ref().filter(|session| session.is_alive()) {
            return Ok(session.clone());
        }
        let session = self.connection.open(self.purpose, &self.connection.cluster.vhost).await?;
        Ok(kept.insert(session).clone())
    }
}
