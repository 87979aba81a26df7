//! One connection over the Stream protocol, with one request in progress at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use rustls::ClientConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::login::Credentials;
use crate::brokers::rabbitmq::permissions;
use crate::brokers::rabbitmq::session::{open_socket, tls_error};
use crate::brokers::socket::Stream;
use crate::config::Endpoint;
use crate::model::Name;
use crate::model::topology::{Advertised, Members};
use crate::protocols::rabbit_stream::wire::{self, MAX_FRAME, Malformed, OK, put_bytes, put_text};

pub const CONNECTION_NAME: &str = "brokerscope streams";
/// The timeout for connecting and for metadata. Short, so that a frozen node does not hide an
/// election.
const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
const LONG_TIMEOUT: Duration = Duration::from_secs(10);
/// None of these connections is idle for this long.
const HEARTBEAT_SECONDS: u32 = 60;
const STREAMS_AT_ONCE: usize = 500;
const ANSWER: u16 = 0x8000;
/// The id of our only publisher, or of our only subscription.
const ID: u8 = 0;
const AT_OFFSET: u16 = 4;

mod key {
    pub const DECLARE_PUBLISHER: u16 = 1;
    pub const PUBLISH: u16 = 2;
    pub const CONFIRM: u16 = 3;
    pub const PUBLISH_ERROR: u16 = 4;
    pub const SUBSCRIBE: u16 = 7;
    pub const DELIVER: u16 = 8;
    pub const CREDIT: u16 = 9;
    pub const METADATA: u16 = 15;
    pub const METADATA_UPDATE: u16 = 16;
    pub const PEER_PROPERTIES: u16 = 17;
    pub const SASL_HANDSHAKE: u16 = 18;
    pub const AUTHENTICATE: u16 = 19;
    pub const TUNE: u16 = 20;
    pub const OPEN: u16 = 21;
    pub const CLOSE: u16 = 22;
    pub const STATISTICS: u16 = 28;
}

#[derive(Debug)]
enum StreamError {
    Malformed,
    Refused(u16),
    Lost(String),
}

impl From<Malformed> for StreamError {
    fn from(_: Malformed) -> Self {
        Self::Malformed
    }
}

impl From<bytes::TryGetError> for StreamError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Malformed
    }
}

impl From<std::io::Error> for StreamError {
    fn from(error: std::io::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

/// A logged-in connection, which cannot be used again after an error.
pub struct Client {
    /// The address that the connected node advertises for itself.
    pub node: Option<Advertised>,
    socket: Stream,
    endpoint: Endpoint,
    credentials: Credentials,
    largest_frame: usize,
    sequence: u32,
}

async fn within<T>(
    max_wait: Duration,
    work: impl Future<Output = Result<T, StreamError>>,
) -> Result<T, StreamError> {
    timeout(max_wait, work).await.unwrap_or_else(|_| Err(StreamError::Lost("no answer".to_owned())))
}

impl Client {
    pub async fn open(
        endpoint: &Endpoint,
        credentials: Credentials,
        vhost: &str,
        tls: Option<Arc<ClientConfig>>,
    ) -> Result<Self, BrokerError> {
        let endpoint = endpoint.clone();
        let socket = match timeout(SHORT_TIMEOUT, open_socket(&endpoint, tls))
            .await
            .unwrap_or(Err(std::io::ErrorKind::TimedOut.into()))
        {
            Ok(socket) => socket,
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                return Err(tls_error(&endpoint, &error.to_string()));
            }
            Err(error) => {
                return Err(BrokerError::transient(format!(
                    "cannot reach the stream port {endpoint}: {error}"
                ))
                .with_remedy("if the broker is up, check `stream_urls`"));
            }
        };
        let mut client =
            Self { node: None, socket, endpoint, credentials, largest_frame: 0, sequence: 0 };
        let opened = within(SHORT_TIMEOUT * 2, client.log_in(vhost)).await;
        client.explain(opened, "log in").map(|()| client)
    }

    async fn log_in(&mut self, vhost: &str) -> Result<(), StreamError> {
        let mut properties = 2u32.to_be_bytes().to_vec();
        for text in ["product", "brokerscope", "connection_name", CONNECTION_NAME] {
            put_text(&mut properties, text);
        }
        self.command(key::PEER_PROPERTIES, &properties).await?;

        self.command(key::SASL_HANDSHAKE, &[]).await?;
        self.authenticate().await?;

        let largest = self.wait_for(&[key::TUNE]).await?.1.try_get_u32()?;
        self.largest_frame = if largest == 0 { MAX_FRAME } else { largest as usize };
        self.write(key::TUNE, &[largest.to_be_bytes(), HEARTBEAT_SECONDS.to_be_bytes()].concat())
            .await?;

        let mut opened = self.command(key::OPEN, &named(vhost)).await?;
        let said: BTreeMap<Name, Name> =
            wire::list(&mut opened, |bytes| Ok((wire::text(bytes)?, wire::text(bytes)?)))?;
        let port = said.get("advertised_port").and_then(|port| port.parse().ok());
        self.node = said
            .get("advertised_host")
            .cloned()
            .zip(port)
            .map(|(host, port)| Advertised { host, port });
        Ok(())
    }

    /// Logs in. On an open connection, this replaces the token.
    async fn authenticate(&mut self) -> Result<(), StreamError> {
        let credentials = &self.credentials;
        let response = match credentials.is_certificate() {
            true => String::new(),
            false => format!("\0{}\0{}", credentials.user(), credentials.password()),
        };
        let mut login = named(credentials.mechanism());
        put_bytes(&mut login, response.as_bytes());
        self.command(key::AUTHENTICATE, &login).await.map(drop)
    }

    fn explain<T>(&self, outcome: Result<T, StreamError>, action: &str) -> Result<T, BrokerError> {
        let Self { endpoint, credentials, .. } = self;
        outcome.map_err(|error| match error {
            StreamError::Malformed => {
                BrokerError::config(format!("{endpoint} does not speak the Stream protocol"))
                    .with_remedy(
                        "check `stream_urls`, whose port is usually 5552, or 5551 with TLS",
                    )
            }
            StreamError::Refused(7..=11) => {
                credentials.refusal(&format!("the stream port {endpoint}"))
            }
            StreamError::Refused(12 | 16) => BrokerError::config(format!(
                "the stream port {endpoint} does not let {} {action}",
                credentials.who()
            ))
            .with_remedy(permissions::REMEDY),
            StreamError::Refused(2 | 6) => BrokerError::transient(format!(
                "cannot {action} on {endpoint}: the stream is not running there just now"
            ))
            .with_remedy("try again"),
            StreamError::Refused(code) => BrokerError::transient(format!(
                "cannot {action} on {endpoint}: the Stream protocol answered with code {code}"
            )),
            StreamError::Lost(cause) => BrokerError::transient(format!(
                "cannot {action} on the stream port {endpoint}: {cause}"
            ))
            .with_remedy("if this lasts, check `stream_urls`"),
        })
    }

    async fn write(&mut self, key: u16, content: &[u8]) -> Result<(), StreamError> {
        let mut frame = Vec::new();
        put_bytes(&mut frame, &[&key.to_be_bytes()[..], &1u16.to_be_bytes(), content].concat());
        self.socket.write_all(&frame).await?;
        Ok(self.socket.flush().await?)
    }

    async fn wait_for(&mut self, keys: &[u16]) -> Result<(u16, Bytes), StreamError> {
        loop {
            let size = self.socket.read_u32().await? as usize;
            if size > MAX_FRAME {
                return Err(StreamError::Malformed);
            }
            let mut frame = vec![0; size];
            self.socket.read_exact(&mut frame).await?;
            let mut frame = Bytes::from(frame);
            match (frame.try_get_u16()?, frame.try_get_u16()?) {
                (key, _) if keys.contains(&key) => return Ok((key, frame)),
                (key::METADATA_UPDATE, _) => {
                    return Err(StreamError::Refused(frame.try_get_u16()?));
                }
                (key::CLOSE, _) => {
                    return Err(StreamError::Lost("the broker closed the connection".to_owned()));
                }
                _ => {}
            }
        }
    }

    async fn request(&mut self, key: u16, content: &[u8]) -> Result<Bytes, StreamError> {
        self.sequence = self.sequence.wrapping_add(1);
        self.write(key, &[&self.sequence.to_be_bytes(), content].concat()).await?;
        let (_, mut answer) = self.wait_for(&[key | ANSWER]).await?;
        if answer.try_get_u32()? == self.sequence {
            Ok(answer)
        } else {
            Err(StreamError::Malformed)
        }
    }

    /// A request whose answer starts with a code.
    async fn command(&mut self, key: u16, content: &[u8]) -> Result<Bytes, StreamError> {
        let mut answer = self.request(key, content).await?;
        match answer.try_get_u16()? {
            OK => Ok(answer),
            code => Err(StreamError::Refused(code)),
        }
    }

    pub async fn metadata(
        &mut self,
        streams: &[&Name],
    ) -> Result<BTreeMap<Name, Members<Advertised>>, BrokerError> {
        // Only the connection that polls the metadata is open for long enough to need this.
        if self.credentials.take_new_token() {
            let renewed = within(SHORT_TIMEOUT * 2, self.authenticate()).await;
            self.explain(renewed, "renew its token")?;
        }
        let mut all = BTreeMap::new();
        for streams in streams.chunks(STREAMS_AT_ONCE) {
            let mut content = (streams.len() as u32).to_be_bytes().to_vec();
            for stream in streams {
                put_text(&mut content, stream);
            }
            let max_wait = SHORT_TIMEOUT + Duration::from_millis(10) * streams.len() as u32;
            let read = within(max_wait, async {
                Ok(wire::metadata(&mut self.request(key::METADATA, &content).await?)?)
            })
            .await;
            all.extend(self.explain(read, "ask where the streams are")?);
        }
        Ok(all)
    }

    /// Goes through a stream from `offset` to its present end, until `visit` returns false.
    pub async fn read(
        &mut self,
        stream: &str,
        offset: u64,
        mut visit: impl FnMut(u64, i64, Option<Bytes>) -> bool,
    ) -> Result<(), BrokerError> {
        let reading = async {
            let mut answer =
                within(LONG_TIMEOUT, self.command(key::STATISTICS, &named(stream))).await?;
            let statistics: BTreeMap<Name, i64> =
                wire::list(&mut answer, |bytes| Ok((wire::text(bytes)?, bytes.try_get_i64()?)))?;
            let Some(last_chunk) =
                statistics.get("committed_chunk_id").and_then(|id| u64::try_from(*id).ok())
            else {
                return Ok(());
            };

            let mut subscription = [&[ID], &named(stream)[..]].concat();
            subscription.put_u16(AT_OFFSET);
            subscription.put_u64(offset.min(last_chunk));
            subscription.put_u16(1);
            within(LONG_TIMEOUT, self.command(key::SUBSCRIBE, &subscription)).await?;

            let mut wants_more = true;
            // The last chunk may hold only consumers' offsets, and is then not sent.
            while let Ok(delivered) = timeout(SHORT_TIMEOUT, self.wait_for(&[key::DELIVER])).await {
                let first = wire::chunk(delivered?.1, |at, written_at, message| {
                    wants_more = at < offset || visit(at, written_at, message);
                    wants_more
                });
                if first? >= last_chunk || !wants_more {
                    break;
                }
                self.write(key::CREDIT, &[ID, 0, 1]).await?;
            }
            Ok(())
        };
        let read = reading.await;
        self.explain(read, "read the stream")
    }

    pub async fn declare_publisher(&mut self, stream: &str) -> Result<(), BrokerError> {
        let declared = within(
            LONG_TIMEOUT,
            self.command(key::DECLARE_PUBLISHER, &[vec![ID], named(""), named(stream)].concat()),
        )
        .await;
        self.explain(declared.map(drop), "write to the stream")
    }

    /// Publishes a message, and returns once the stream has confirmed it.
    pub async fn publish(&mut self, message: &[u8]) -> Result<(), BrokerError> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut content = vec![ID, 0, 0, 0, 1];
        content.put_u64(self.sequence.into());
        put_bytes(&mut content, message);
        if content.len() + 8 > self.largest_frame {
            return Err(BrokerError::input(format!(
                "a message for a stream must be under {} bytes, the broker's stream.frame_max",
                self.largest_frame
            ))
            .with_remedy("shorten it"));
        }
        let publishing = async {
            self.write(key::PUBLISH, &content).await?;
            match self.wait_for(&[key::CONFIRM, key::PUBLISH_ERROR]).await? {
                (key::CONFIRM, _) => Ok(()),
                (_, mut error) => Err(StreamError::Refused(
                    wire::take(&mut error, 13).and(error.try_get_u16().map_err(Malformed::from))?,
                )),
            }
        };
        let published = within(LONG_TIMEOUT, publishing).await;
        self.explain(published, "write to the stream")
    }

    /// Closes the connection properly, which spares the broker's log a warning.
    pub async fn close(mut self) {
        let _ = within(
            SHORT_TIMEOUT,
            self.request(key::CLOSE, &[OK.to_be_bytes().to_vec(), named("")].concat()),
        )
        .await;
    }
}

fn named(name: &str) -> Vec<u8> {
    let mut content = Vec::new();
    put_text(&mut content, name);
    content
}
