//! One AMQP connection: how it is made, and what its failures mean to a person.

use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use lapin::tcp::{AsyncTcpStream, RustlsConnector};
use lapin::types::{FieldTable, ShortString};
use lapin::uri::{AMQPAuthority, AMQPQueryString, AMQPUri, AMQPUserInfo, SASLMechanism};
use lapin::{Channel, ConnectionProperties, ErrorKind};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::login::Credentials;
use super::socket::{self, EscapingSocket, Offered};
use crate::brokers::BrokerError;
use crate::brokers::socket::Stream;
use crate::config::Endpoint;
use crate::lock;
use crate::model::text::printable;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The name of each of our connections starts with this.
pub const CONNECTION_PREFIX: &str = "brokerscope ";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const ABORT_POLL: Duration = Duration::from_millis(10);
/// Short, so that the broker soon drops our queues and frees what we hold if we freeze.
const HEARTBEAT_SECONDS: u16 = 10;

/// The purpose of the connection that publishes copies.
pub const PUBLISHER: &str = "publisher";
/// The purpose of the connection that reads the firehose, and publishes markers.
pub const TAP: &str = "tap";

const SUCCESS: u16 = 200;
pub const ACCESS_REFUSED: u16 = 403;
pub const NOT_FOUND: u16 = 404;
const NOT_ALLOWED: u16 = 530;

#[derive(Debug)]
pub enum Failure {
    Refused {
        code: u16,
        text: String,
    },
    Unreadable,
    /// The peer is not trusted, or does not trust us.
    Tls(String),
    Lost(String),
}

impl From<lapin::Error> for Failure {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(error) => Self::Refused {
                code: error.get_id(),
                text: printable(error.get_message().as_str()),
            },
            ErrorKind::ParsingError(_) | ErrorKind::InvalidProtocolVersion(_) => Self::Unreadable,
            ErrorKind::IOError(cause)
                if cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) =>
            {
                Self::Tls(cause.to_string())
            }
            ErrorKind::IOError(cause) => Self::Lost(cause.to_string()),
            _ => Self::Lost(error.to_string()),
        }
    }
}

/// Waits for the broker's answer, but not for ever.
pub async fn answer<T>(call: impl Future<Output = lapin::Result<T>>) -> Result<T, Failure> {
    Ok(timeout(ANSWER_TIMEOUT, call).await.map_err(|_| Failure::Lost("no answer".to_owned()))??)
}

pub fn short(name: &str) -> Result<ShortString, BrokerError> {
    ShortString::try_new(name).map_err(|_| {
        BrokerError::input("a name in AMQP has at most 255 bytes").with_remedy("check it")
    })
}

/// An AMQP connection, which closes once the session and its channels are all dropped.
pub struct Session {
    pub amqp: lapin::Connection,
    pub endpoint: Endpoint,
    /// Empty if the broker takes the name from a token or a certificate, by rules of its own.
    pub user: String,
    /// The login, as errors name it.
    pub who: String,
    /// A second handle on the socket of the publisher or the tap, for `abort`.
    socket: Arc<Mutex<Option<TcpStream>>>,
    _renewal: DropGuard,
}

impl Session {
    pub async fn open(
        endpoint: &Endpoint,
        credentials: Credentials,
        vhost: &str,
        tls: Option<Arc<ClientConfig>>,
        purpose: &str,
    ) -> Result<Arc<Self>, BrokerError> {
        let endpoint = endpoint.clone();
        let user = credentials.user().to_owned();
        let who = credentials.who();
        let password = credentials.password().to_owned();
        let uri = AMQPUri {
            authority: AMQPAuthority {
                userinfo: AMQPUserInfo { username: user.clone(), password },
                host: endpoint.host.clone(),
                port: endpoint.port,
            },
            vhost: vhost.to_owned(),
            query: AMQPQueryString {
                heartbeat: Some(HEARTBEAT_SECONDS),
                connection_timeout: Some(CONNECT_TIMEOUT.as_millis() as u64),
                auth_mechanism: credentials.is_certificate().then_some(SASLMechanism::External),
                ..Default::default()
            },
            ..Default::default()
        };

        let tls = tls.filter(|_| endpoint.uses_tls).map(RustlsConnector::from);
        let socket = Arc::new(Mutex::new(None));
        let kept_socket = [PUBLISHER, TAP].contains(&purpose).then(|| socket.clone());
        let offered = Offered::default();
        let connecting = async {
            let offered = offered.clone();
            let addresses: Vec<_> =
                tokio::net::lookup_host((endpoint.host.as_str(), endpoint.port)).await?.collect();
            let runtime = lapin::runtime::default_runtime()?;
            let connect = async move |uri: AMQPUri, _| {
                let stream = AsyncTcpStream::connect(&runtime, addresses.clone()).await?;
                if let (Some(kept), AsyncTcpStream::Plain(plain)) = (&kept_socket, &stream) {
                    plain.get_ref().set_zero_linger()?;
                    *lock(kept) = Some(plain.get_ref().as_fd().try_clone_to_owned()?.into());
                }
                let stream = match &tls {
                    Some(connector) => stream.into_rustls(connector, &uri.authority.host).await?,
                    None => stream,
                };
                // Frames are rewritten above TLS, so to `lapin` every stream is a plain one.
                Ok(AsyncTcpStream::Plain(EscapingSocket::new(stream, Some(offered.clone()))))
            };
            let properties = ConnectionProperties::default()
                .with_connection_name(format!("{CONNECTION_PREFIX}{purpose}").into());
            lapin::Connection::connector(uri, socket::runtime(), connect, properties).await
        };
        let failure = match timeout(CONNECT_TIMEOUT, connecting).await {
            Ok(Ok(amqp)) => {
                let dropped = CancellationToken::new();
                let _renewal = dropped.clone().drop_guard();
                let session = Arc::new(Self { amqp, endpoint, user, who, socket, _renewal });
                let renewing = renew_tokens(Arc::downgrade(&session), credentials);
                tokio::spawn(dropped.run_until_cancelled_owned(renewing));
                return Ok(session);
            }
            Ok(Err(error)) => error.into(),
            Err(_) => Failure::Lost("no answer".to_owned()),
        };

        if let Some(offered) = offered.get() {
            credentials.check_mechanism(&endpoint, offered)?;
        }
        let other_port = "give the AMQP port, usually 5672 with amqp:// or 5671 with amqps://";
        Err(match failure {
            Failure::Refused { code: ACCESS_REFUSED, .. } => credentials.refusal(&endpoint),
            Failure::Refused { code: NOT_ALLOWED, text } if text.contains("not found") => {
                BrokerError::config(format!("{endpoint} has no virtual host {vhost:?}")).with_remedy("end the URL with one that the management UI or `rabbitmqctl list_vhosts` shows, writing \"/\" as %2f")
            }
            Failure::Refused { code: NOT_ALLOWED, text } if text.contains("refused for user") => {
                credentials.report_refusal();
                BrokerError::config(format!("{endpoint} does not let {who} into virtual host {vhost:?}")).with_remedy(super::permissions::REMEDY)
            }
            Failure::Refused { text, .. } => {
                BrokerError::transient(format!("{endpoint} turned the connection away: {text}"))
            }
            Failure::Tls(cause) => tls_error(&endpoint, &cause),
            Failure::Unreadable => BrokerError::config(format!("{endpoint} does not speak AMQP 0-9-1")).with_remedy(format!("{other_port}, or tcp:// for Artemis")),
            Failure::Lost(cause) => BrokerError::transient(format!("cannot reach {endpoint}: {cause}")).with_remedy(format!("if the broker is up, {other_port}")),
        })
    }

    pub fn is_alive(&self) -> bool {
        self.amqp.status().connected()
    }

    /// Makes a call that is part of doing `action`.
    pub async fn ask<T>(
        &self,
        action: &str,
        call: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T, BrokerError> {
        answer(call).await.map_err(|failure| self.error(failure, action))
    }

    pub async fn channel(&self) -> Result<Channel, BrokerError> {
        self.ask("open a channel", self.amqp.create_channel()).await
    }

    /// A queue's waiting messages and its consumers, just now.
    pub async fn count(&self, channel: &Channel, queue: &str) -> Result<(u64, u64), BrokerError> {
        let passively = QueueDeclareOptions { passive: true, ..Default::default() };
        let declare = channel.queue_declare(short(queue)?, passively, FieldTable::default());
        let found = self.ask(&format!("count the messages of {queue}"), declare).await?;
        Ok((found.message_count().into(), found.consumer_count().into()))
    }

    pub fn error(&self, failure: Failure, action: &str) -> BrokerError {
        let endpoint = &self.endpoint;
        let who = &self.who;
        let action = printable(action);
        match failure {
            Failure::Refused { code: ACCESS_REFUSED, text } if text.contains("for user") => {
                BrokerError::config(format!("{endpoint} does not let {who} {action}: {text}")).with_remedy(super::permissions::REMEDY)
            }
            Failure::Unreadable => BrokerError::config(format!("cannot {action}: the broker sent a message that cannot be parsed, which stays where it is")).with_remedy("move it with a shovel"),
            Failure::Refused { text: cause, .. } | Failure::Tls(cause) | Failure::Lost(cause) => {
                BrokerError::transient(format!("cannot {action} on {endpoint}: {cause}"))
            }
        }
    }

    /// Ends the connection and discards what it has not sent. A broker that has blocked
    /// a connection does not read its close.
    pub async fn abort(&self) {
        let Some(socket) = lock(&self.socket).take() else { return };
        let _ = socket.shutdown(Shutdown::Both);
        let ended = async {
            while self.is_alive() {
                tokio::time::sleep(ABORT_POLL).await;
            }
        };
        let _ = timeout(CLOSE_TIMEOUT, ended).await;
    }

    pub async fn close(&self) {
        let _ = timeout(CLOSE_TIMEOUT, self.amqp.close(SUCCESS, ShortString::default())).await;
    }
}

/// Passes each new token to the broker, and closes the connection if it is refused or the token
/// expires. The broker may keep such a connection open and refuse each call, as if a permission
/// were missing. The next login names the true cause.
async fn renew_tokens(session: Weak<Session>, mut credentials: Credentials) {
    loop {
        let has_new_token = credentials.await_new_token().await;
        let Some(session) = session.upgrade() else { return };
        if !has_new_token {
            return session.close().await;
        }
        // Silence is no refusal: a blocked connection's frames are read once the alarm clears.
        let renewal = session.amqp.update_secret(credentials.password().into(), "renewal".into());
        if let Err(Failure::Refused { .. }) = answer(renewal).await {
            return session.close().await;
        }
    }
}

/// Opens a TCP or TLS socket, for the protocols other than AMQP 0-9-1.
pub async fn open_socket(
    endpoint: &Endpoint,
    tls: Option<Arc<ClientConfig>>,
) -> std::io::Result<Stream> {
    let socket = tokio::net::TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?;
    socket.set_nodelay(true)?;
    let Some(tls) = tls.filter(|_| endpoint.uses_tls) else { return Ok(Box::new(socket)) };
    let name = ServerName::try_from(endpoint.host.clone()).map_err(std::io::Error::other)?;
    Ok(Box::new(tokio_rustls::TlsConnector::from(tls).connect(name, socket).await?))
}

pub async fn close_channel(channel: &Channel) -> Result<(), Failure> {
    answer(channel.close(SUCCESS, ShortString::default())).await
}

pub fn tls_error(place: &dyn std::fmt::Display, cause: &str) -> BrokerError {
    BrokerError::config(format!("TLS with {place} failed: {cause}")).with_remedy(
        "check that this port uses TLS, that `tls.ca_file` holds the broker's authority, \
         that the URL has the host name in its certificate, and whether it wants `tls.cert_file`",
    )
}
