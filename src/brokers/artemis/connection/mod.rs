//! Keeps one node connected, and turns its protocol errors into errors with a remedy.
//!
//! A [`Link`] is one Core connection, and is replaced on every reconnect. Other parts therefore ask
//! for the current link each time, and use its number to tell whether cached state still applies.
//! While Core is down, management calls can go over Jolokia, if that is configured.
//!
//! Scans and the tap open extra connections. All management calls to a node share one rate limit.

pub mod pool;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use foldhash::HashMap;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use self::pool::Pool;
use super::control::{Channel, Control};
use super::conversion::Conversion;
use super::core::client::Client;
use super::core::code;
use super::core::management::{self, Management};
use super::core::session::Session;
use super::jolokia::Jolokia;
use super::naming::Naming;
use crate::brokers::health::HealthSlot;
use crate::brokers::reconnect::{Connect, Reconnector};
use crate::brokers::socket::Stream;
use crate::brokers::{BrokerError, ErrorKind};
use crate::config::{BrokerConfig, Endpoint, Live, Login, NodeConfig};
use crate::lock;
use crate::model::text::printable;
use crate::model::{TimeDelta, Timestamp};
use crate::protocols::core::CoreError;
use crate::protocols::core::packet::Outgoing;

const OLDEST_VERSION: [u32; 2] = [2, 18];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Jolokia contacts are numbered from here, so that they never share a number with a Core link.
const FIRST_JOLOKIA_CONTACT: u64 = 1 << 32;
/// A node's start time is computed from its uptime, so two readings can differ by this much.
const START_TOLERANCE: TimeDelta = TimeDelta::seconds(3);
/// How many times an extra connection is tried, if a load balancer leads it to another node.
pub const NODE_ATTEMPTS: usize = 8;
const MAX_FAILED_CONVERSIONS: usize = 10_000;

/// One live Core connection.
pub struct Link {
    pub control: Arc<Control>,
    pub client: Client,
    /// The session for reading headers. Its consumers never hold a large body.
    pub browsing: Session,
    pub with_bodies: Session,
    /// When the acceptor last refused an AMQP connection, and why.
    pub amqp_refusal: Mutex<Option<(Timestamp, BrokerError)>>,
}

impl Link {
    /// Closes the sessions first, so that the broker logs no failed client.
    pub async fn close(&self) {
        for session in [&self.browsing, &self.with_bodies] {
            let _ = timeout(CLOSE_TIMEOUT, session.ask(Outgoing::CloseSession)).await;
        }
        self.client.fail(CoreError::Closed);
    }
}

impl std::ops::Deref for Link {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

struct FailOnDrop<'a>(Option<&'a Client>);

impl Drop for FailOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(client) = self.0 {
            client.fail(CoreError::Closed);
        }
    }
}

pub struct Connection {
    pub endpoint: Endpoint,
    pub login: Live<Login>,
    /// Set by the `StatsReader`, which can tell a standby from a node that is down.
    pub health: HealthSlot,
    pub reconnector: Arc<Reconnector<Link>>,
    pub jolokia: Option<Jolokia>,
    pub scan_pool: Pool,
    /// Set by the `StatsReader`, at each snapshot.
    pub naming: Live<Naming>,
    /// The queues in which the broker has failed to convert a message, with the conversion still
    /// allowed in each.
    conversion_limits: Mutex<HashMap<String, Conversion>>,
    /// The last contact over Jolokia, or `None` if that failed.
    jolokia_endpoint: Mutex<Option<Arc<Control>>>,
    jolokia_contacts: AtomicU64,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    limiter: Arc<DefaultDirectRateLimiter>,
    last_node_id: Mutex<Option<String>>,
}

impl Connect for Connection {
    type Link = Link;

    async fn connect(&self, number: u64) -> Result<Link, BrokerError> {
        let link = self.open_link(number).await?;
        link.client.follow_cluster().await;
        *lock(&self.last_node_id) = Some(link.node_id.clone());
        Ok(link)
    }

    async fn hold(&self, link: &Link) -> BrokerError {
        let error = link.client.failed().await;
        BrokerError::transient(format!("lost the connection to {}: {error}", self.endpoint))
            .with_remedy("reconnecting")
    }

    fn health(&self) -> Option<&HealthSlot> {
        None
    }
}

impl Connection {
    pub fn new(
        broker: &BrokerConfig,
        node: &NodeConfig,
        health: HealthSlot,
    ) -> anyhow::Result<Self> {
        let endpoint = node.endpoint.clone();
        let tls = endpoint.uses_tls.then(|| {
            let connector =
                TlsConnector::from(Arc::new(broker.tls.client_config().context("tls")?));
            anyhow::Ok((connector, ServerName::try_from(endpoint.host.clone())?))
        });
        Ok(Self {
            tls: tls.transpose()?,
            jolokia: node
                .management
                .as_ref()
                .map(|(url, login)| Jolokia::new(url, login, &broker.tls))
                .transpose()?,
            scan_pool: Pool::default(),
            naming: Naming::default().into(),
            conversion_limits: Mutex::default(),
            jolokia_endpoint: Mutex::default(),
            jolokia_contacts: AtomicU64::new(FIRST_JOLOKIA_CONTACT),
            endpoint,
            login: node.login.clone(),
            health,
            limiter: Arc::new(RateLimiter::direct(Quota::per_second(broker.management_rate))),
            reconnector: Reconnector::new(),
            last_node_id: Mutex::default(),
        })
    }

    pub fn link(&self) -> Result<Arc<Link>, BrokerError> {
        self.reconnector.link_now()
    }

    /// The management channel: Core while it is connected, or else Jolokia if it last answered.
    pub fn control(&self) -> Result<Arc<Control>, BrokerError> {
        self.link()
            .map(|link| link.control.clone())
            .or_else(|error| lock(&self.jolokia_endpoint).clone().ok_or(error))
    }

    /// Checks that Jolokia answers, and makes a new contact if the node has restarted.
    pub async fn reach_jolokia(&self) -> Result<Arc<Control>, BrokerError> {
        let Some(jolokia) = &self.jolokia else {
            return Err(BrokerError::config("no `management_urls` are set"));
        };

        let known = lock(&self.jolokia_endpoint).clone();
        let reached = async {
            if let Some(known) = known
                && (known.read_start().await? - known.started_at).0.abs() < START_TOLERANCE.0
            {
                return Ok(known);
            }
            let number = self.jolokia_contacts.fetch_add(1, Ordering::Relaxed);
            let channel = Channel::Jolokia(jolokia.jolokia_endpoint().await?);
            Control::open(number, channel, self.limiter.clone()).await.map(Arc::new)
        };
        let reached = reached.await;

        // Over Core, an older broker refuses the session by itself.
        if reached.as_ref().is_ok_and(|control| !control.is_at_least(OLDEST_VERSION)) {
            *lock(&self.jolokia_endpoint) = None;
            return Err(self.too_old());
        }
        *lock(&self.jolokia_endpoint) = reached.clone().ok();
        reached.map_err(|error| self.management_error(&error, "use the console"))
    }

    /// The id that the node had when it was last reached.
    pub fn last_node_id(&self) -> Option<String> {
        lock(&self.last_node_id).clone()
    }

    /// The most that the broker may be asked to convert in a queue.
    pub fn conversion_limit(&self, queue: &str) -> Conversion {
        lock(&self.conversion_limits).get(queue).copied().unwrap_or(Conversion::AllSmall)
    }

    pub fn note_failed_conversion(&self, queue: &str, tried: Conversion) {
        let mut limits = lock(&self.conversion_limits);
        if limits.len() >= MAX_FAILED_CONVERSIONS {
            limits.clear();
        }
        let limit = limits.entry(queue.to_owned()).or_insert(tried);
        *limit = tried.stricter().min(*limit);
    }

    /// What the acceptor strips from the start of an address's or a queue's name.
    pub async fn stripped_prefix(&self, name: &str) -> Result<String, BrokerError> {
        let prefix = self.link()?.browsing.stripped_prefix(name).await;
        prefix.map_err(|error| self.error(&error, &format!("look up {name:?}"), "a role"))
    }

    pub async fn close(&self) {
        let link = self.reconnector.close();
        self.scan_pool.close().await;
        if let Some(link) = link {
            link.close().await;
        }
    }

    pub async fn open_link(&self, number: u64) -> Result<Link, BrokerError> {
        let client = self.open_socket(Duration::ZERO).await?;
        // The socket's task would outlive a caller that fails or stops waiting.
        let mut unfinished = FailOnDrop(Some(&client));
        let link = self.log_in(&client, number).await?;
        unfinished.0 = None;
        Ok(link)
    }

    /// See [`Client::start`] for `pause`.
    pub async fn open_socket(&self, pause: Duration) -> Result<Client, BrokerError> {
        Ok(Client::start(self.open_stream().await?, pause))
    }

    pub async fn open_stream(&self) -> Result<Stream, BrokerError> {
        let endpoint = &self.endpoint;
        let unreachable = |cause: &dyn std::fmt::Display| {
            BrokerError::transient(format!("cannot reach {endpoint}: {cause}"))
                .with_remedy("waiting for the broker to come up")
        };

        let connecting =
            timeout(CONNECT_TIMEOUT, TcpStream::connect((endpoint.host.as_str(), endpoint.port)));
        let stream = connecting
            .await
            .map_err(|_| unreachable(&"no answer"))?
            .map_err(|error| unreachable(&error))?;
        stream.set_nodelay(true).map_err(|error| unreachable(&error))?;

        let Some((connector, name)) = &self.tls else {
            return Ok(Box::new(stream));
        };
        match timeout(CONNECT_TIMEOUT, connector.connect(name.clone(), stream)).await {
            Ok(Ok(stream)) => Ok(Box::new(stream)),
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                Err(BrokerError::config(format!("TLS with {endpoint} failed: {error}"))
                    .with_remedy(
                        "check that this port uses TLS, that `tls.ca_file` holds \
                 the broker's authority, and that the URL has the host name in its certificate",
                    ))
            }
            _ => {
                Err(BrokerError::transient(format!("{endpoint} did not complete a TLS handshake"))
                    .with_remedy("if this port has no TLS, use tcp://"))
            }
        }
    }

    async fn log_in(&self, client: &Client, number: u64) -> Result<Link, BrokerError> {
        let session = Session::open(client, &self.login.current(), true)
            .await
            .map_err(|error| self.login_error(error))?;
        let management = Management::open(session.clone()).await.map_err(|error| {
            let permissions = "createAddress, createNonDurableQueue, consume and send";
            self.error(
                &error,
                "make its management reply queue",
                &format!("{permissions} on {}#", management::REPLY_PREFIX),
            )
        })?;

        let described = async {
            let browsing = Session::open(client, &self.login.current(), false).await?;
            let control =
                Control::open(number, Channel::Core(Box::new(management)), self.limiter.clone())
                    .await?;
            Ok(Link {
                control: Arc::new(control),
                client: client.clone(),
                browsing,
                with_bodies: session,
                amqp_refusal: Mutex::default(),
            })
        };
        described.await.map_err(|error| self.management_error(&error, "read the broker's counters"))
    }

    fn too_old(&self) -> BrokerError {
        let [major, minor] = OLDEST_VERSION;
        BrokerError::config(format!(
            "{} is too old: brokerscope needs Artemis {major}.{minor} or later",
            self.endpoint
        ))
        .with_remedy("upgrade the broker")
    }

    fn login_error(&self, error: CoreError) -> BrokerError {
        let endpoint = &self.endpoint;
        let other_port = "give the port of an acceptor whose `protocols` include CORE (usually 61616), with ssl:// if it uses TLS";
        match (&error, &self.login.user()) {
            (CoreError::Refused { code: code::SECURITY, .. }, Some(user)) => {
                BrokerError::config(format!("{endpoint} refused the login of user {user:?}"))
                    .with_remedy("check the user and password")
            }
            (CoreError::Refused { code: code::SECURITY, .. }, None) => {
                BrokerError::config(format!("{endpoint} needs a login"))
                    .with_remedy(format!("give one, as in tcp://user:password@{endpoint}"))
            }
            (CoreError::Refused { code: code::INCOMPATIBLE_VERSION, .. }, _) => self.too_old(),
            (CoreError::Malformed(_), _) => {
                BrokerError::config(format!("{endpoint} does not speak Artemis's Core protocol"))
                    .with_remedy(other_port)
            }
            (CoreError::Io(cause), _) if cause.contains("alert") => BrokerError::config(format!(
                "TLS with {endpoint} failed: {cause}"
            ))
            .with_remedy(
                "give a client certificate that it trusts in `tls.cert_file` and `tls.key_file`",
            ),
            // A proxy in front of a broker that is still starting also closes or stays silent.
            (CoreError::Closed | CoreError::Timeout, _) => BrokerError::transient(format!(
                "{endpoint} took the connection but did not answer a Core login"
            ))
            .with_remedy(format!("if the broker is up, {other_port}")),
            _ => self.error(&error, "log in", "a role"),
        }
    }

    pub fn other_node_error(&self) -> BrokerError {
        BrokerError::transient(format!(
            "further connections to {} reach another node",
            self.endpoint
        ))
        .with_remedy("if that is a load balancer, list each node in `urls`")
    }

    pub fn browse_error(&self, error: &CoreError, queue: &str) -> BrokerError {
        self.error(error, &format!("browse {queue:?}"), "browse on its address")
    }

    pub fn send_error(&self, error: &CoreError, queue: &str) -> BrokerError {
        self.error(error, &format!("send to {queue:?}"), "send on its address")
    }

    pub fn management_error(&self, error: &CoreError, action: &str) -> BrokerError {
        self.error(error, action, &format!("manage on {}", management::ADDRESS))
    }

    /// Describes a failure to do `action`. `permissions` names what the action needs, for the
    /// remedy.
    pub fn error(&self, error: &CoreError, action: &str, permissions: &str) -> BrokerError {
        let endpoint = &self.endpoint;
        let user = self.login.user().unwrap_or("anonymous".into());
        let says = |words| matches!(error, CoreError::Management(text) if text.contains(words));
        if let CoreError::JolokiaRefused(what) = error {
            BrokerError::config(format!("the console of {endpoint} refused {}", printable(what))).with_remedy("check `management_user` and its password, its role in management.xml, and that jolokia-access.xml allows the URL's host")
        } else if error.has_code(code::BAD_FILTER) || says("AMQ229020") {
            BrokerError::input("the broker cannot parse the filter")
                .with_remedy("write it as a JMS selector, such as region = 'eu' AND retries > 2")
        } else if says("does not have permission") {
            BrokerError::new(
                ErrorKind::Permission,
                format!(
                    "{endpoint} does not let user {user:?} {action}: {}",
                    printable(&error.to_string())
                ),
            )
            .with_remedy("grant that in broker.xml's <security-settings>")
        } else if error.has_code(code::SECURITY) {
            let remedy =
                format!("give one of its roles {permissions} in broker.xml's <security-settings>");
            BrokerError::new(
                ErrorKind::Permission,
                format!("{endpoint} does not let user {user:?} {action}"),
            )
            .with_remedy(remedy)
        } else {
            BrokerError::transient(format!(
                "cannot {action} on {endpoint}: {}",
                printable(&error.to_string())
            ))
        }
    }
}
