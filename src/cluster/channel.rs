//! A WebSocket that carries whole messages, sealed, between two members.
//!
//! Each side first sends a fresh X25519 key. The keys of the two directions come from that exchange
//! and the secret together, so a stranger can open nothing, and a secret that leaks later opens no
//! recording. The dialer proves itself first.

use aws_lc_rs::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::rand::SystemRandom;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::keys::{Key, Keys, TAG_LENGTH};
use super::refusals::WRONG_SECRET;

/// A longer message takes several frames, so a stranger can make us hold no more than this.
pub const MAX_FRAME: usize = 256 << 10;
pub const MAX_MESSAGE: usize = 64 << 20;
/// The last byte of a frame's text says whether the message goes on.
const GOES_ON: u8 = 1;

type Socket = WebSocketStream<TcpStream>;

/// Why a link ended.
#[derive(Debug)]
pub enum Break {
    Lost(String),
    /// The other side answers, but takes nothing in.
    Stall,
    /// The other side is at fault, and this says how.
    Refused(String),
}

impl Break {
    pub fn malformed(what: &str) -> Self {
        Self::Refused(format!(
            "it sent a malformed frame ({what}); check that only brokerscope agents reach this port"
        ))
    }

    fn oversized(what: &str, limit: usize) -> Self {
        Self::Refused(format!(
            "it sent an oversized {what}, of more than {limit} bytes; check that only brokerscope agents reach this port"
        ))
    }
}

impl From<Error> for Break {
    fn from(error: Error) -> Self {
        match error {
            Error::Capacity(_) => Self::oversized("frame", MAX_FRAME),
            // The second is what a probe of the port looks like.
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

pub struct Sender {
    sink: SplitSink<Socket, Message>,
    key: Key,
}

pub struct Receiver {
    stream: SplitStream<Socket>,
    key: Key,
    has_opened_one: bool,
}

pub async fn open(
    stream: TcpStream,
    is_dialer: bool,
    keys: &Keys,
) -> Result<(Sender, Receiver), Break> {
    let _ = stream.set_nodelay(true);
    let limits = WebSocketConfig::default()
        .read_buffer_size(32 << 10)
        .max_frame_size(Some(MAX_FRAME))
        .max_message_size(Some(MAX_FRAME))
        .max_write_buffer_size(4 * MAX_FRAME);
    let socket = if is_dialer {
        tokio_tungstenite::client_async_with_config("ws://member/", stream, Some(limits)).await?.0
    } else {
        tokio_tungstenite::accept_async_with_config(stream, Some(limits)).await?
    };
    let (mut sink, mut stream) = socket.split();
    let failed = || Break::Lost("no key could be made".to_owned());
    let private =
        EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).map_err(|_| failed())?;
    let own = private.compute_public_key().map_err(|_| failed())?.as_ref().to_vec();
    sink.send(Message::binary(own.clone())).await?;
    let theirs = next_frame(&mut stream).await?;
    let (their_key, bad_key) =
        (UnparsedPublicKey::new(&X25519, &theirs), Break::malformed("not a key"));
    let (sealing, opening) = agreement::agree_ephemeral(private, their_key, bad_key, |shared| {
        let direction = |from: &[u8], to: &[u8], is_from_dialer: bool| {
            keys.derive(shared, &[b"link", &[is_from_dialer.into()], from, to])
        };
        direction(&own, &theirs, is_dialer)
            .zip(direction(&theirs, &own, !is_dialer))
            .ok_or_else(failed)
    })?;
    Ok((Sender { sink, key: sealing }, Receiver { stream, key: opening, has_opened_one: false }))
}

async fn next_frame(stream: &mut SplitStream<Socket>) -> Result<Vec<u8>, Break> {
    match stream.next().await.transpose()? {
        Some(Message::Binary(frame)) => Ok(frame.into()),
        Some(Message::Close(_)) | None => Err(Error::ConnectionClosed.into()),
        Some(_) => Err(Break::malformed("not binary")),
    }
}

impl Sender {
    /// It may wait in a buffer until [`Self::flush`].
    pub async fn feed(&mut self, message: Vec<u8>) -> Result<(), Break> {
        let longest = MAX_FRAME - TAG_LENGTH - 1;
        if message.len() <= longest {
            return self.feed_frame(message, false).await;
        }
        let mut chunks = message.chunks(longest).peekable();
        while let Some(chunk) = chunks.next() {
            self.feed_frame(chunk.to_vec(), chunks.peek().is_some()).await?;
        }
        Ok(())
    }

    async fn feed_frame(&mut self, mut frame: Vec<u8>, goes_on: bool) -> Result<(), Break> {
        frame.push(if goes_on { GOES_ON } else { 0 });
        let sealed = self.key.seal_next(&mut frame);
        sealed.ok_or_else(|| Break::Lost("a frame could not be sealed".to_owned()))?;
        Ok(self.sink.feed(Message::binary(frame)).await?)
    }

    pub async fn flush(&mut self) -> Result<(), Break> {
        Ok(self.sink.flush().await?)
    }
}

impl Receiver {
    pub async fn next(&mut self) -> Result<Vec<u8>, Break> {
        let mut message = Vec::new();
        loop {
            let mut frame = next_frame(&mut self.stream).await?;
            let (&flag, text) = match self.key.open_next(&mut frame) {
                Some(plain) => plain.split_last().ok_or_else(|| Break::malformed("empty"))?,
                None if self.has_opened_one => return Err(Break::malformed("its seal is broken")),
                None => return Err(Break::Refused(WRONG_SECRET.to_owned())),
            };
            self.has_opened_one = true;
            if message.len() + text.len() > MAX_MESSAGE {
                return Err(Break::oversized("message", MAX_MESSAGE));
            }
            let length = text.len();
            frame.truncate(length);
            if message.is_empty() {
                message = frame;
            } else {
                message.extend(frame);
            }
            if flag != GOES_ON {
                return Ok(message);
            }
        }
    }
}
