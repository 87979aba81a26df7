//! One AMQP 1.0 connection with one link, which browses, consumes or sends.
//!
//! The client uses the frames of `fe2o3_amqp` and not its `Receiver`. That type holds each message
//! whole however large it is, and returns only decoded values, from which the sender's bytes cannot
//! be recovered.
//!
//! A spawned task owns the socket and sends the heartbeats. Memory is bounded in two ways: the task
//! stops reading while too many frames are unread, and an oversized message is truncated as it
//! arrives.

use std::time::Duration;

use bytes::Bytes;
use fe2o3_amqp::frames::amqp::{Frame, FrameBody};
use fe2o3_amqp::frames::sasl;
use fe2o3_amqp::transport::Transport;
use fe2o3_amqp::transport::protocol_header::ProtocolHeaderCodec;
use fe2o3_amqp::types::definitions::{self, Handle, Role, SenderSettleMode};
use fe2o3_amqp::types::messaging::{DeliveryState, DistributionMode, Source, Target};
use fe2o3_amqp::types::performatives::{Attach, Begin, Close, Flow, Open, Transfer};
use fe2o3_amqp::types::primitives::{Symbol, Value};
use fe2o3_amqp::types::sasl::{SaslCode, SaslInit};
use fe2o3_amqp::types::states::ConnectionState;
use futures_util::{FutureExt, SinkExt, StreamExt};
use serde_amqp::described::Described;
use serde_amqp::descriptor::Descriptor;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, FramedWrite};

use super::socket::Stream;
use crate::clock;
use crate::config::{Login, Secret};
use crate::model::Timestamp;

/// The start of the client id of each of our connections.
pub const CLIENT_ID_PREFIX: &str = "brokerscope-";
const MAX_FRAME: u32 = 128 << 10;
/// With this many frames unread, reading stops and the socket fills, which applies backpressure to
/// the broker.
const MAX_UNREAD_FRAMES: usize = 64;
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// So large that the link's credit is the only flow control.
const SESSION_WINDOW: u32 = i32::MAX as u32;
const SELECTOR_FILTER: u64 = 0x0000_468c_0000_0004;
/// How many leading bytes of an oversized message are kept, for its headers.
const KEPT_START: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("AMQP: {0}")]
    Broken(String),
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer did not answer in time")]
    Timeout,
    #[error("{text}")]
    Refused { is_unauthorized: bool, text: String },
}

type Result<T> = std::result::Result<T, Error>;

/// A connection whose session has begun. Dropping the client closes the connection.
pub struct Client {
    /// What the broker calls itself, which on most versions is its node id.
    pub container_id: String,
    outgoing: mpsc::UnboundedSender<FrameBody>,
    incoming: mpsc::Receiver<(FrameBody, Timestamp)>,
    next_incoming_id: u32,
}

fn broken(error: impl std::fmt::Display) -> Error {
    Error::Broken(error.to_string())
}

fn refusal(error: Option<definitions::Error>) -> Error {
    let Some(error) = error else { return Error::Closed };
    let is_unauthorized = error.condition == definitions::AmqpError::UnauthorizedAccess.into();
    let text = error.description.unwrap_or_else(|| format!("{:?}", error.condition));
    Error::Refused { is_unauthorized, text }
}

impl Client {
    /// Logs in and begins a session. Returns `None` if the peer does not speak AMQP.
    ///
    /// Whenever no frame is ready, reading waits for `pause`, so that a busy stream is read in a
    /// few large pieces.
    pub async fn open(
        stream: Stream,
        login: &Login,
        hostname: Option<String>,
        pause: Duration,
    ) -> Result<Option<Self>> {
        let (reader, writer) = tokio::io::split(stream);
        let greeting = Transport::negotiate_sasl_header(
            FramedWrite::new(writer, ProtocolHeaderCodec::new()),
            FramedRead::new(reader, ProtocolHeaderCodec::new()),
        );
        let Ok(Ok(transport)) = timeout(GREETING_TIMEOUT, greeting).await else { return Ok(None) };
        let opened = timeout(ANSWER_TIMEOUT, Self::begin(transport, login, hostname, pause)).await;
        opened.map_err(|_| Error::Timeout)?.map(Some)
    }

    async fn begin(
        transport: Transport<Stream, sasl::Frame>,
        login: &Login,
        hostname: Option<String>,
        pause: Duration,
    ) -> Result<Self> {
        // The library holds a login to the protocol's 512 bytes, which a token exceeds. RabbitMQ
        // takes more for that reason.
        let (mut writer, reader) = transport.into_framed_codec();
        writer.encoder_mut().set_max_frame_length(MAX_FRAME as usize);
        let mut transport = Transport::bind_to_framed_codec(writer, reader, None);
        log_in(&mut transport, login).await?;
        let (writer, reader) = transport.into_framed_codec();
        let mut transport = Transport::negotiate_amqp_header(
            writer.map_encoder(|_| ProtocolHeaderCodec::new()),
            reader.map_decoder(|_| ProtocolHeaderCodec::new()),
            &mut ConnectionState::Start,
            None,
        )
        .await
        .map_err(broken)?;
        transport.set_decoder_max_frame_size(MAX_FRAME as usize);

        let open = Open {
            container_id: format!("{CLIENT_ID_PREFIX}{}", uuid::Uuid::new_v4()),
            hostname,
            max_frame_size: MAX_FRAME.into(),
            channel_max: Default::default(),
            idle_time_out: Some(IDLE_TIMEOUT.as_millis() as u32),
            outgoing_locales: None,
            incoming_locales: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        transport.send(Frame::new(0u16, FrameBody::Open(open))).await.map_err(broken)?;
        let FrameBody::Open(peer) =
            transport.next().await.ok_or(Error::Closed)?.map_err(broken)?.body
        else {
            return Err(broken("the peer sent a frame before its open"));
        };
        transport.set_encoder_max_frame_size(peer.max_frame_size.0.min(MAX_FRAME) as usize);

        let (outgoing, to_write) = mpsc::unbounded_channel();
        let (was_read, incoming) = mpsc::channel(MAX_UNREAD_FRAMES);
        tokio::spawn(drive(transport, to_write, was_read, pause));
        let mut client =
            Self { container_id: peer.container_id, outgoing, incoming, next_incoming_id: 0 };
        client.tell(FrameBody::Begin(Begin {
            remote_channel: None,
            next_outgoing_id: 0,
            incoming_window: SESSION_WINDOW,
            outgoing_window: SESSION_WINDOW,
            handle_max: Default::default(),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        }));
        loop {
            if let (FrameBody::Begin(begin), _) = client.next_frame().await? {
                client.next_incoming_id = begin.next_outgoing_id;
                return Ok(client);
            }
        }
    }

    fn tell(&self, frame: FrameBody) {
        let _ = self.outgoing.send(frame);
    }

    /// Returns the next frame and its arrival time. The end of the link, the session or the
    /// connection is an error.
    async fn next_frame(&mut self) -> Result<(FrameBody, Timestamp)> {
        match self.incoming.recv().await.ok_or(Error::Closed)? {
            (FrameBody::Detach(detach), _) => Err(refusal(detach.error)),
            (FrameBody::End(end), _) => Err(refusal(end.error)),
            (FrameBody::Close(close), _) => Err(refusal(close.error)),
            frame => Ok(frame),
        }
    }

    async fn next_frame_in_time(&mut self) -> Result<FrameBody> {
        let frame = timeout(ANSWER_TIMEOUT, self.next_frame()).await;
        Ok(frame.map_err(|_| Error::Timeout)??.0)
    }

    /// Attaches the link, and returns the broker's initial delivery count.
    async fn attach(
        &mut self,
        role: Role,
        snd_settle_mode: SenderSettleMode,
        source: Source,
        target: Target,
    ) -> Result<u32> {
        let is_sender = role == Role::Sender;
        self.tell(FrameBody::Attach(Attach {
            name: "brokerscope".to_owned(),
            handle: Handle(0),
            role,
            snd_settle_mode,
            rcv_settle_mode: Default::default(),
            source: Some(Box::new(source)),
            target: Some(Box::new(target.into())),
            unsettled: None,
            incomplete_unsettled: false,
            initial_delivery_count: is_sender.then_some(0),
            max_message_size: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        }));
        loop {
            // The broker refuses a link with an attach that lacks its own terminus, followed by a
            // detach.
            if let FrameBody::Attach(attach) = self.next_frame_in_time().await?
                && (if is_sender { attach.target.is_some() } else { attach.source.is_some() })
            {
                return Ok(attach.initial_delivery_count.unwrap_or(0));
            }
        }
    }

    /// Reads a queue and leaves its messages in it. `source` is `address::queue`.
    pub async fn browse(self, source: &str, filter: &str, largest: usize) -> Result<Receiver> {
        let selector = Described {
            descriptor: Descriptor::Code(SELECTOR_FILTER),
            value: Value::String(filter.to_owned()),
        };
        let filters = [(Symbol::from("jms-selector"), Value::Described(Box::new(selector)))];
        let source = Source {
            distribution_mode: Some(DistributionMode::Copy),
            filter: Some(filters.into_iter().collect()),
            ..queue_source(source)
        };
        // Nothing is ever acknowledged, so no message is lost even if the peer ignores the copy
        // mode.
        self.receive(source, SenderSettleMode::Unsettled, largest).await
    }

    /// Takes messages from a queue of our own. The broker removes each as it sends it.
    pub async fn consume(self, source: &str, largest: usize) -> Result<Receiver> {
        self.receive(queue_source(source), SenderSettleMode::Settled, largest).await
    }

    /// Receives messages and acknowledges none, so that the broker requeues them when the receiver
    /// is dropped.
    pub async fn receive_unsettled(self, address: &str) -> Result<Receiver> {
        self.receive(Source::from(address), SenderSettleMode::Unsettled, usize::MAX).await
    }

    async fn receive(
        mut self,
        source: Source,
        mode: SenderSettleMode,
        largest: usize,
    ) -> Result<Receiver> {
        let delivery_count = self.attach(Role::Receiver, mode, source, Target::default()).await?;
        Ok(Receiver {
            client: self,
            largest,
            delivery_count,
            credit_end: delivery_count,
            partial: None,
        })
    }

    pub async fn sender(mut self, address: &str) -> Result<Sender> {
        let target = Target::from(address);
        self.attach(Role::Sender, SenderSettleMode::Unsettled, Source::default(), target).await?;
        Ok(Sender { client: self, sent: 0, limit: 0 })
    }
}

/// A source with the `queue` capability. Without it, the broker would compare our selector with a
/// multicast queue's own filter.
fn queue_source(address: &str) -> Source {
    Source::builder().address(address).capabilities(vec![Symbol::from("queue")]).build()
}

async fn log_in(transport: &mut Transport<Stream, sasl::Frame>, login: &Login) -> Result<()> {
    let Some(Ok(sasl::Frame::Mechanisms(offered))) = transport.next().await else {
        return Err(Error::Closed);
    };
    let usable: &[&str] =
        if login.user.is_some() { &["PLAIN"] } else { &["EXTERNAL", "ANONYMOUS"] };
    let is_offered = |name: &&&str| offered.sasl_server_mechanisms.iter().any(|it| it.0 == **name);
    let refused = |text: String| Error::Refused { is_unauthorized: true, text };
    let mechanism = usable.iter().find(is_offered).ok_or_else(|| {
        refused(format!("its `saslMechanisms` do not include {}", usable.join(" or ")))
    })?;

    let password = login.password.as_ref().map(Secret::expose).unwrap_or_default();
    let response = login.user.as_ref().map(|user| format!("\0{user}\0{password}"));
    let init = SaslInit {
        mechanism: Symbol::from(*mechanism),
        initial_response: Some(response.unwrap_or_default().into_bytes().into()),
        hostname: None,
    };
    transport.send(sasl::Frame::Init(init)).await.map_err(broken)?;
    match transport.next().await {
        Some(Ok(sasl::Frame::Outcome(outcome))) if outcome.code == SaslCode::Ok => Ok(()),
        Some(Ok(_)) => Err(refused("it refused the login".to_owned())),
        _ => Err(Error::Closed),
    }
}

/// Runs the socket until it fails, or until its client is dropped and the broker has been told.
async fn drive(
    transport: Transport<Stream, Frame>,
    mut to_write: mpsc::UnboundedReceiver<FrameBody>,
    was_read: mpsc::Sender<(FrameBody, Timestamp)>,
    pause: Duration,
) {
    let (mut writer, mut reader) = transport.split();
    let write = async {
        while let Some(frame) =
            timeout(HEARTBEAT_PERIOD, to_write.recv()).await.unwrap_or(Some(FrameBody::Empty))
        {
            writer.send(Frame::new(0u16, frame)).await.ok()?;
        }
        writer.send(Frame::new(0u16, FrameBody::Close(Close { error: None }))).await.ok()?;
        tokio::time::sleep(CLOSE_TIMEOUT).await;
        Some(())
    };

    let read = async {
        loop {
            let frame = match reader.next().now_or_never() {
                Some(frame) => frame,
                None => {
                    if !pause.is_zero() {
                        tokio::time::sleep(pause).await;
                    }
                    timeout(IDLE_TIMEOUT * 2, reader.next()).await.ok()?
                }
            };
            let body = frame?.ok()?.body;
            let is_last = matches!(body, FrameBody::Close(_));
            if !matches!(body, FrameBody::Empty) {
                let _ = was_read.send((body, clock::now())).await;
            }
            if is_last {
                return Some(());
            }
        }
    };

    tokio::select! {
        _ = write => {}
        _ = read => {}
    }
}

#[derive(Debug)]
pub struct Delivery {
    /// The encoded message, or only its start if the message is over the receiver's size limit.
    pub bytes: Vec<u8>,
    pub size: usize,
    pub at: Timestamp,
}

impl Delivery {
    pub fn is_whole(&self) -> bool {
        self.bytes.len() == self.size
    }
}

pub struct Receiver {
    client: Client,
    largest: usize,
    delivery_count: u32,
    /// The delivery count at which the credit runs out.
    credit_end: u32,
    partial: Option<Delivery>,
}

impl Receiver {
    /// Lets the broker send this many messages beyond those that have been received.
    pub fn set_credit(&mut self, messages: u32) {
        self.credit_end = self.delivery_count.wrapping_add(messages);
        self.client.tell(FrameBody::Flow(Flow {
            next_incoming_id: Some(self.client.next_incoming_id),
            incoming_window: SESSION_WINDOW,
            next_outgoing_id: 0,
            outgoing_window: SESSION_WINDOW,
            handle: Some(Handle(0)),
            delivery_count: Some(self.delivery_count),
            link_credit: Some(messages),
            available: None,
            drain: false,
            echo: false,
            properties: None,
        }));
    }

    /// Changes the size over which only the start of a message is kept.
    pub fn set_largest(&mut self, largest: usize) {
        self.largest = largest;
    }

    /// Sets the credit to `window` again once half of it is used.
    pub fn top_up_credit(&mut self, window: u32) {
        if self.credit_end.wrapping_sub(self.delivery_count) <= window / 2 {
            self.set_credit(window);
        }
    }

    /// Waits for the next frame, which may be only a part of a message. Nothing is lost if the wait
    /// is cancelled.
    pub async fn next_frame(&mut self) -> Result<Option<Delivery>> {
        let (FrameBody::Transfer { performative, payload }, at) = self.client.next_frame().await?
        else {
            return Ok(None);
        };
        self.client.next_incoming_id = self.client.next_incoming_id.wrapping_add(1);
        let delivery = self.partial.get_or_insert(Delivery { bytes: Vec::new(), size: 0, at });
        let was_whole = delivery.is_whole();
        delivery.size += payload.len();
        if was_whole {
            delivery.bytes.extend_from_slice(&payload);
            if delivery.size > self.largest.max(KEPT_START) {
                delivery.bytes.truncate(KEPT_START);
                delivery.bytes.shrink_to_fit();
            }
        }

        if performative.more && !performative.aborted {
            return Ok(None);
        }
        self.delivery_count = self.delivery_count.wrapping_add(1);
        Ok(self.partial.take().filter(|_| !performative.aborted))
    }

    /// Returns the next message that has already arrived, without waiting.
    pub fn try_next(&mut self) -> Result<Option<Delivery>> {
        while let Some(frame) = tokio::task::unconstrained(self.next_frame()).now_or_never() {
            if let Some(delivery) = frame? {
                return Ok(Some(delivery));
            }
        }
        Ok(None)
    }
}

pub struct Sender {
    client: Client,
    sent: u32,
    /// How many messages the broker has allowed in all.
    limit: u32,
}

impl Sender {
    /// Returns once the broker has stored the message.
    pub async fn send(&mut self, message: Bytes) -> Result<()> {
        while self.sent >= self.limit {
            self.next_outcome().await?;
        }

        let performative = Transfer {
            handle: Handle(0),
            delivery_id: Some(self.sent),
            delivery_tag: Some(self.sent.to_be_bytes().to_vec().into()),
            message_format: Some(0),
            settled: Some(false),
            more: false,
            rcv_settle_mode: None,
            state: None,
            resume: false,
            aborted: false,
            batchable: false,
        };
        self.client.tell(FrameBody::Transfer { performative, payload: message });
        self.sent += 1;
        loop {
            match self.next_outcome().await? {
                Some(DeliveryState::Accepted(_)) => return Ok(()),
                Some(DeliveryState::Rejected(rejected)) if rejected.error.is_some() => {
                    return Err(refusal(rejected.error));
                }
                Some(DeliveryState::Received(_)) | None => {}
                Some(_) => return Err(broken("the broker did not accept the message")),
            }
        }
    }

    async fn next_outcome(&mut self) -> Result<Option<DeliveryState>> {
        match self.client.next_frame_in_time().await? {
            FrameBody::Disposition(disposition) => return Ok(disposition.state),
            FrameBody::Flow(Flow { delivery_count, link_credit: Some(credit), .. }) => {
                self.limit = delivery_count.unwrap_or(0).saturating_add(credit);
            }
            _ => {}
        }
        Ok(None)
    }
}
