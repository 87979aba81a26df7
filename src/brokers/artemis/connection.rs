//! Keeps one node connected, for ever. Other parts ask for the live link each time they need it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::control::{Channel, Control};
use super::core::client::Client;
use super::core::management::{self, Management};
use super::core::packet::Outgoing;
use super::core::session::Session;
use super::core::{CoreError, code};
use super::jolokia::Jolokia;
use crate::brokers::Fault;
use crate::brokers::health::HealthSlot;
use crate::brokers::tether::{Dial, Tether};
use crate::config::{BrokerConfig, Endpoint, Login, NodeConfig};
use crate::lock;
use crate::model::Micros;
use crate::model::text::printable;

const OLDEST_VERSION: [u32; 2] = [2, 18];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Contacts over Jolokia are numbered from here, apart from those over Core.
const FIRST_CONSOLE_CONTACT: u64 = 1 << 32;
/// A start time is computed from the uptime, so it wavers a little.
const START_TOLERANCE: Micros = Micros::seconds(3);

/// One live Core connection.
pub struct Link {
    pub control: Arc<Control>,
    pub client: Client,
    /// For reading headers. Its consumers never hold a large body.
    pub browsing: Session,
    pub with_bodies: Session,
}

impl std::ops::Deref for Link {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

pub struct Connection {
    pub endpoint: Endpoint,
    pub login: Login,
    /// Set by the topology part, which can tell a standby from a node that is down.
    pub health: HealthSlot,
    pub tether: Arc<Tether<Link>>,
    pub jolokia: Option<Jolokia>,
    /// The last contact with the console, unless that failed.
    console: Mutex<Option<Arc<Control>>>,
    console_contacts: AtomicU64,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    limiter: Arc<DefaultDirectRateLimiter>,
    last_node_id: Mutex<Option<String>>,
}

impl Dial for Connection {
    type Link = Link;

    async fn connect(&self, number: u64) -> Result<Link, Fault> {
        let client = self.open_socket(Duration::ZERO).await?;
        let link = self.log_in(&client, number).await;
        let link = link.inspect_err(|_| client.fail(CoreError::Closed))?;
        *lock(&self.last_node_id) = Some(link.node_id.clone());
        Ok(link)
    }

    async fn hold(&self, link: &Link) -> Fault {
        let error = link.client.failed().await;
        Fault::outage(format!("lost the connection to {}: {error}; reconnecting", self.endpoint))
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
            console: Mutex::default(),
            console_contacts: AtomicU64::new(FIRST_CONSOLE_CONTACT),
            endpoint,
            login: node.login.clone(),
            health,
            limiter: Arc::new(RateLimiter::direct(Quota::per_second(broker.management_rate))),
            tether: Tether::new(),
            last_node_id: Mutex::default(),
        })
    }

    pub fn link(&self) -> Result<Arc<Link>, Fault> {
        self.tether.link_now()
    }

    /// Core while it is connected, and else the console if it answered last time.
    pub fn control(&self) -> Result<Arc<Control>, Fault> {
        self.link()
            .map(|link| link.control.clone())
            .or_else(|fault| lock(&self.console).clone().ok_or(fault))
    }

    /// Makes sure of the console, and makes a new contact if the node has restarted.
    pub async fn reach_console(&self) -> Result<Arc<Control>, Fault> {
        let Some(jolokia) = &self.jolokia else {
            return Err(Fault::setup("no `management_urls` are set"));
        };
        let known = lock(&self.console).clone();
        let reached = async {
            if let Some(known) = known
                && (known.read_start().await? - known.started_at).0.abs() < START_TOLERANCE.0
            {
                return Ok(known);
            }
            let (number, channel) = (
                self.console_contacts.fetch_add(1, Ordering::Relaxed),
                Channel::Jolokia(jolokia.console().await?),
            );
            Control::open(number, channel, self.limiter.clone()).await.map(Arc::new)
        };
        let reached = reached.await;
        // Over Core, an older broker refuses the session by itself.
        if reached.as_ref().is_ok_and(|control| !control.is_at_least(OLDEST_VERSION)) {
            *lock(&self.console) = None;
            return Err(self.too_old());
        }
        *lock(&self.console) = reached.clone().ok();
        reached.map_err(|error| self.management_fault(&error, "use the console"))
    }

    /// The id that the node had when it was last reached.
    pub fn last_node_id(&self) -> Option<String> {
        lock(&self.last_node_id).clone()
    }

    /// Closes the sessions first, so that the broker logs no failed client.
    pub async fn close(&self) {
        let Some(link) = self.tether.close() else { return };
        for session in [&link.browsing, &link.with_bodies] {
            let _ = timeout(CLOSE_TIMEOUT, session.ask(Outgoing::CloseSession)).await;
        }
        link.client.fail(CoreError::Closed);
    }

    /// See [`Client::start`] for `pause`.
    pub async fn open_socket(&self, pause: Duration) -> Result<Client, Fault> {
        let endpoint = &self.endpoint;
        let unreachable = |cause: &dyn std::fmt::Display| {
            Fault::outage(format!(
                "cannot reach {endpoint}: {cause}; waiting for the broker to come up"
            ))
        };
        let connecting =
            timeout(CONNECT_TIMEOUT, TcpStream::connect((endpoint.host.as_str(), endpoint.port)));
        let stream = connecting
            .await
            .map_err(|_| unreachable(&"no answer"))?
            .map_err(|error| unreachable(&error))?;
        stream.set_nodelay(true).map_err(|error| unreachable(&error))?;
        let Some((connector, name)) = &self.tls else {
            return Ok(Client::start(stream, pause));
        };
        match timeout(CONNECT_TIMEOUT, connector.connect(name.clone(), stream)).await {
            Ok(Ok(stream)) => Ok(Client::start(stream, pause)),
            Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                Err(Fault::setup(format!(
                    "TLS with {endpoint} failed: {error}; check that this port uses TLS, that `tls.ca_file` holds \
                 the broker's authority, and that the URL has the host name in its certificate"
                )))
            }
            _ => Err(Fault::outage(format!(
                "{endpoint} did not complete a TLS handshake; if this port has no TLS, use tcp://"
            ))),
        }
    }

    async fn log_in(&self, client: &Client, number: u64) -> Result<Link, Fault> {
        let session = Session::open(client, &self.login, true)
            .await
            .map_err(|error| self.login_fault(error))?;
        let management = Management::open(session.clone()).await.map_err(|error| {
            let rights = "createAddress, createNonDurableQueue, consume and send";
            self.fault(
                &error,
                "make its management reply queue",
                &format!("{rights} on {}#", management::REPLY_PREFIX),
            )
        })?;
        let described = async {
            let browsing = Session::open(client, &self.login, false).await?;
            let control =
                Control::open(number, Channel::Core(management), self.limiter.clone()).await?;
            client.follow_cluster().await;
            Ok(Link {
                control: Arc::new(control),
                client: client.clone(),
                browsing,
                with_bodies: session,
            })
        };
        described.await.map_err(|error| self.management_fault(&error, "read the broker's counters"))
    }

    fn too_old(&self) -> Fault {
        let [major, minor] = OLDEST_VERSION;
        Fault::setup(format!(
            "{} is too old: brokerscope needs Artemis {major}.{minor} or later; upgrade the broker",
            self.endpoint
        ))
    }

    fn login_fault(&self, error: CoreError) -> Fault {
        let endpoint = &self.endpoint;
        let other_port = "give the port of an acceptor whose `protocols` include CORE (usually 61616), with ssl:// if it uses TLS";
        match (&error, &self.login.user) {
            (CoreError::Refused { code: code::SECURITY, .. }, Some(user)) => Fault::setup(format!(
                "{endpoint} refused the login of user {user:?}; check the user and password"
            )),
            (CoreError::Refused { code: code::SECURITY, .. }, None) => Fault::setup(format!(
                "{endpoint} needs a login; give one, as in tcp://user:password@{endpoint}"
            )),
            (CoreError::Refused { code: code::INCOMPATIBLE_VERSION, .. }, _) => self.too_old(),
            (CoreError::Malformed(_), _) => Fault::setup(format!(
                "{endpoint} does not speak Artemis's Core protocol; {other_port}"
            )),
            (CoreError::Io(cause), _) if cause.contains("alert") => Fault::setup(format!(
                "TLS with {endpoint} failed: {cause}; give a client certificate that it trusts in `tls.cert_file` and `tls.key_file`"
            )),
            // A proxy in front of a broker that is still starting does the same.
            (CoreError::Closed | CoreError::Timeout, _) => Fault::outage(format!(
                "{endpoint} took the connection but did not answer a Core login; if the broker is up, {other_port}"
            )),
            _ => self.fault(&error, "log in", "a role"),
        }
    }

    pub fn management_fault(&self, error: &CoreError, action: &str) -> Fault {
        self.fault(error, action, &format!("manage on {}", management::ADDRESS))
    }

    /// Describes a failure to do `action`, which needs the permissions `rights`.
    pub fn fault(&self, error: &CoreError, action: &str, rights: &str) -> Fault {
        let (endpoint, user) = (&self.endpoint, self.login.user.as_deref().unwrap_or("anonymous"));
        let says = |words| matches!(error, CoreError::Management(text) if text.contains(words));
        if let CoreError::ConsoleRefused(what) = error {
            Fault::setup(format!(
                "the console of {endpoint} refused {}; check `management_user` and its password, its role in management.xml, and that jolokia-access.xml allows the URL's host",
                printable(what)
            ))
        } else if error.has_code(code::BAD_FILTER) || says("AMQ229020") {
            Fault::input(
                "the broker cannot parse the filter; write it as a JMS selector, such as region = 'eu' AND retries > 2",
            )
        } else if says("does not have permission") {
            Fault::setup(format!(
                "{endpoint} does not let user {user:?} {action}: {}; grant that in broker.xml's <security-settings>",
                printable(&error.to_string())
            ))
        } else if error.has_code(code::SECURITY) {
            let remedy =
                format!("give one of its roles {rights} in broker.xml's <security-settings>");
            Fault::setup(format!("{endpoint} does not let user {user:?} {action}; {remedy}"))
        } else {
            Fault::outage(format!(
                "cannot {action} on {endpoint}: {}",
                printable(&error.to_string())
            ))
        }
    }
}
