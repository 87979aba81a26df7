//! A WebSocket that carries whole messages between two members, encrypted with Noise.
//!
//! The pattern is `NNpsk0`, with a key from the cluster's secret. The dialer speaks first, so a
//! client without the secret is sent nothing. Both sides use ephemeral keys, so a secret that leaks
//! later does not decrypt a recording.

use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::keys::Keys;
use super::refusals::Refusal;
use snow::StatelessTransportState;
use std::sync::Arc;

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// Noise's own limit. A longer message takes several frames.
pub const MAX_FRAME: usize = 65_535;
const TAG_LENGTH: usize = 16;
pub const MAX_MESSAGE: usize = 64 << 20;
/// The last byte of a frame's plaintext has this value if the message continues in the next frame.
const GOES_ON: u8 = 1;

type Socket = WebSocketStream<TcpStream>;

/// Why a link ended.
#[derive(Debug)]
pub enum LinkError {
    Lost(String),
    /// The peer is responsive, but acknowledges no dispatch.
    Stall,
    /// The peer is refused, for this reason.
    Refused(Refusal),
}

impl LinkError {
    pub fn malformed(what: &str) -> Self {
        Self::Refused(Refusal::not_an_agent(format!("it sent a malformed frame ({what})")))
    }

    fn oversized(what: &str, limit: usize) -> Self {
        Self::Refused(Refusal::not_an_agent(format!(
            "it sent an oversized {what}, of more than {limit} bytes"
        )))
    }
}

impl From<Error> for LinkError {
    fn from(error: Error) -> Self {
        match error {
            Error::Capacity(_) => Self::oversized("frame", MAX_FRAME),
            // `HandshakeIncomplete` is what a probe of the port looks like.
            Error::Protocol(
                ProtocolError::ResetWithoutClosingHandshake | ProtocolError::HandshakeIncomplete,
            )
            | Error::Io(_)
            | Error::ConnectionClosed
            | Error::AlreadyClosed => Self::Lost("the connection was closed".to_owned()),
            _ => Self::malformed("not as WebSocket has it"),
        }
    }
}

impl From<snow::Error> for LinkError {
    fn from(error: snow::Error) -> Self {
        Self::Lost(format!("encryption failed: {error}"))
    }
}

pub struct Sender {
    sink: SplitSink<Socket, Message>,
    noise: Arc<StatelessTransportState>,
    /// Counts frames, so that one that is repeated, left out or out of order fails to decrypt.
    nonce: u64,
}

pub struct Receiver {
    stream: SplitStream<Socket>,
    noise: Arc<StatelessTransportState>,
    nonce: u64,
}

pub async fn open(
    stream: TcpStream,
    is_dialer: bool,
    keys: &Keys,
) -> Result<(Sender, Receiver), LinkError> {
    let _ = stream.set_nodelay(true);
    let limits = WebSocketConfig::default()
        .read_buffer_size(32 << 10)
        .max_frame_size(Some(MAX_FRAME))
        .max_message_size(Some(MAX_FRAME))
        .max_write_buffer_size(16 * MAX_FRAME);
    let socket = if is_dialer {
        tokio_tungstenite::client_async_with_config("ws://member/", stream, Some(limits)).await?.0
    } else {
        tokio_tungstenite::accept_async_with_config(stream, Some(limits)).await?
    };
    let (mut sink, mut stream) = socket.split();

    let key =
        keys.for_links().map_err(|_| LinkError::Lost("no key could be derived".to_owned()))?;
    let builder = snow::Builder::new(PATTERN.parse()?).psk(0, &key)?;
    let mut noise =
        if is_dialer { builder.build_initiator()? } else { builder.build_responder()? };
    let mut buffer = [0; 128];
    while !noise.is_handshake_finished() {
        if noise.is_my_turn() {
            let length = noise.write_message(&[], &mut buffer)?;
            sink.send(Message::binary(buffer[..length].to_vec())).await?;
        } else {
            let frame = next_frame(&mut stream).await?;
            noise.read_message(&frame, &mut buffer).map_err(|error| match error {
                snow::Error::Decrypt => LinkError::Refused(Refusal::wrong_secret()),
                _ => LinkError::malformed("not a handshake"),
            })?;
        }
    }
    let noise = Arc::new(noise.into_stateless_transport_mode()?);
    Ok((Sender { sink, noise: noise.clone(), nonce: 0 }, Receiver { stream, noise, nonce: 0 }))
}

async fn next_frame(stream: &mut SplitStream<Socket>) -> Result<Vec<u8>, LinkError> {
    match stream.next().await.transpose()? {
        Some(Message::Binary(frame)) => Ok(frame.into()),
        Some(Message::Close(_)) | None => Err(Error::ConnectionClosed.into()),
        Some(_) => Err(LinkError::malformed("not binary")),
    }
}

impl Sender {
    /// Encrypts and sends a message, which may wait in a buffer until [`Self::flush`].
    pub async fn feed(&mut self, mut message: &[u8]) -> Result<(), LinkError> {
        loop {
            let (chunk, rest) = message.split_at(message.len().min(MAX_FRAME - TAG_LENGTH - 1));
            let plain = [chunk, &[if rest.is_empty() { 0 } else { GOES_ON }]].concat();
            let mut frame = vec![0; plain.len() + TAG_LENGTH];
            self.noise.write_message(self.nonce, &plain, &mut frame)?;
            self.nonce += 1;
            self.sink.feed(Message::binary(frame)).await?;
            if rest.is_empty() {
                return Ok(());
            }
            message = rest;
        }
    }

    pub async fn flush(&mut self) -> Result<(), LinkError> {
        Ok(self.sink.flush().await?)
    }
}

impl Receiver {
    pub async fn next(&mut self) -> Result<Vec<u8>, LinkError> {
        let mut message = Vec::new();
        loop {
            let frame = next_frame(&mut self.stream).await?;
            let start = message.len();
            message.resize(start + frame.len(), 0);
            let decrypted = self.noise.read_message(self.nonce, &frame, &mut message[start..]);
            let length = decrypted.map_err(|_| LinkError::malformed("it cannot be decrypted"))?;
            self.nonce += 1;
            message.truncate(start + length);
            let flag = message
                .pop()
                .filter(|_| length > 0)
                .ok_or_else(|| LinkError::malformed("empty"))?;
            if message.len() > MAX_MESSAGE {
                return Err(LinkError::oversized("message", MAX_MESSAGE));
            }
            if flag != GOES_ON {
                return Ok(message);
            }
        }
    }
}
