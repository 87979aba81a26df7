//! Cuts a stream of bytes into Core packets, in bounded memory.
//!
//! The broker can deliver a message of any size in one frame. So the decoder discards an oversized
//! body as it arrives, and yields the message with its headers only. The limit on a body depends on
//! the channel (see [`wants_bodies`]). Any other oversized frame is an error.

use bytes::{Buf, BytesMut};

use super::message::MAX_BODY;
use super::packet::{self, Incoming, RECEIVE};
use super::wire::Reader;
use super::{CoreError, Result};

/// The size of a frame's header: a length, a type and a channel.
const HEADER: usize = 13;
/// The size limit of a frame, not counting the body of a delivered message.
const MAX_FRAME: usize = 4 << 20;
/// Where only headers are wanted, a body over this is discarded as it arrives. Large AMQP messages
/// come as one frame, however large they are.
const LARGEST_UNWANTED_BODY: usize = 32 << 10;

const NOT_CORE: CoreError = CoreError::Malformed("bytes that are not the Core protocol");

/// Sessions on odd channels do not want bodies. A frame names its consumer only at its end, so the
/// decoder has only the channel to decide by.
pub fn wants_bodies(channel: i64) -> bool {
    channel % 2 == 0
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub channel: i64,
    /// The frame's size on the wire, which is what it costs in consumer credit.
    pub size: usize,
    pub packet: Incoming,
}

/// A delivery whose body is being discarded.
#[derive(Clone, Copy, Debug)]
struct Skipping {
    channel: i64,
    size: usize,
    to_discard: usize,
    after_body: usize,
}

#[derive(Debug, Default)]
pub struct Decoder {
    skipping: Option<Skipping>,
}

impl Decoder {
    /// Takes the next frame off `buffer`, if all of it is there. After an error the stream cannot
    /// be decoded further.
    pub fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame>> {
        if let Some(skipping) = self.skipping.take() {
            return self.skip(skipping, buffer);
        }
        let mut reader = Reader(buffer);
        // Check the first five bytes without waiting for a whole header, since a TLS alert or a
        // one-word refusal is shorter than that.
        let (Ok(length), Ok(kind)) = (reader.i32(), reader.i8()) else { return Ok(None) };
        let size = usize::try_from(length).map_err(|_| NOT_CORE)? + 4;
        if size < HEADER || (size > MAX_FRAME && kind != RECEIVE) {
            return Err(NOT_CORE);
        }

        let Ok(channel) = reader.i64() else { return Ok(None) };
        if kind == RECEIVE && size > LARGEST_UNWANTED_BODY {
            if reader.0.len() < 4 {
                return Ok(None);
            }
            let body = packet::body_length(&mut reader)?;
            let to_discard = HEADER + 4 + body;
            let after_body =
                size.checked_sub(to_discard).filter(|rest| *rest <= MAX_FRAME).ok_or(NOT_CORE)?;
            if body > if wants_bodies(channel) { MAX_BODY } else { LARGEST_UNWANTED_BODY } {
                return self.skip(Skipping { channel, size, to_discard, after_body }, buffer);
            }
        }

        if buffer.len() < size {
            return Ok(None);
        }
        buffer.advance(HEADER);
        let packet = Incoming::decode(kind, buffer.split_to(size - HEADER).freeze())?;
        Ok(Some(Frame { channel, size, packet }))
    }

    fn skip(&mut self, mut skipping: Skipping, buffer: &mut BytesMut) -> Result<Option<Frame>> {
        let discarded = skipping.to_discard.min(buffer.len());
        buffer.advance(discarded);
        skipping.to_discard -= discarded;
        let Skipping { channel, size, to_discard, after_body } = skipping;
        if to_discard > 0 || buffer.len() < after_body {
            self.skipping = Some(skipping);
            return Ok(None);
        }
        let packet = Incoming::message_after_body(None, buffer.split_to(after_body).freeze())?;
        Ok(Some(Frame { channel, size, packet }))
    }
}
