//! Cuts one direction of a connection into frames, in bounded memory.
//!
//! A frame that lies within one segment is read where it is. Of a frame that spans segments, only
//! the headers and the wanted start of the body are copied. Nothing is reserved for the length that
//! a frame claims.

use std::ops::Range;

use super::action::{Action, ListedLink, Side};

/// The most that a frame may have besides its body.
pub const MAX_HEADERS: usize = 1 << 20;
/// No broker takes a longer frame.
pub const MAX_FRAME: usize = 1 << 30;
/// How much of a body's start decides whether more of it is wanted.
pub const BODY_PREFIX: usize = 8;
/// The least by which an incomplete frame header is extended at a time.
const SMALLEST_STEP: usize = 256;

/// Why bytes give no frame, or no part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// More bytes may complete them.
    Short,
    Invalid,
}

pub type Parsed<T> = Result<T, Fault>;

/// Says from a body's first bytes how much of the body is wanted.
#[derive(Clone, Copy)]
pub struct BodyLimit(pub fn(&[u8]) -> usize);

impl BodyLimit {
    /// `start` is what has arrived of a body of `length` bytes, and may go on beyond the body.
    pub fn of(self, start: &[u8], length: usize) -> Parsed<usize> {
        Ok(self.0(start.get(..length.min(BODY_PREFIX)).ok_or(Fault::Short)?))
    }

    pub fn cut(self, start: &[u8], length: usize) -> &[u8] {
        &start[..self.of(start, length).unwrap_or(0).min(start.len())]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub length: usize,
    pub body: Range<usize>,
    /// How much of the body to keep, if the frame has to be copied.
    pub wanted: usize,
}

impl Layout {
    pub fn whole(length: usize) -> Self {
        Self { length, body: length..length, wanted: 0 }
    }

    /// For a frame of which only the first `head` bytes matter.
    pub fn skipping(head: usize, length: usize) -> Self {
        Self { length, body: head.min(length)..length, wanted: 0 }
    }

    fn is_valid(&self) -> bool {
        (1..=MAX_FRAME).contains(&self.length)
            && self.body.start <= self.body.end
            && self.body.end <= self.length
            && self.length - self.body.len() <= MAX_HEADERS
    }

    fn split<'a>(&self, frame: &'a [u8]) -> Frame<'a> {
        let (head, rest) = frame.split_at(self.body.start);
        let (body, tail) = rest.split_at(rest.len() - (self.length - self.body.end));
        Frame { head, body, body_length: self.body.len(), tail }
    }
}

/// Not `Debug`, as a frame may hold a password.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub head: &'a [u8],
    /// At least the wanted start of the body.
    pub body: &'a [u8],
    pub body_length: usize,
    pub tail: &'a [u8],
}

/// Where a codec's results go.
pub struct Sink<'a> {
    pub limit: BodyLimit,
    pub act: &'a mut dyn FnMut(Action),
}

/// One protocol, on both directions of one connection.
pub trait Codec: Send {
    /// The layout of the frame that `bytes` start with.
    fn layout(&self, side: Side, bytes: &[u8], limit: BodyLimit) -> Parsed<Layout>;

    fn read(&mut self, side: Side, frame: Frame, sink: &mut Sink) -> Parsed<()>;

    /// The length of the frame that `bytes` may start with. This is for the search for a frame
    /// boundary, and so accepts only the kinds of frame that `side` is known to send.
    fn plausible_length(&self, side: Side, bytes: &[u8]) -> Parsed<usize>;

    /// A codec of the same protocol that knows nothing of what has passed.
    fn joining(&self) -> Box<dyn Codec>;

    /// The bytes that are held of messages that span frames.
    fn buffered(&self) -> usize {
        0
    }

    /// Whether the broker should be asked for the connection's links.
    fn lacks_links(&self) -> bool {
        false
    }

    fn add_links(&mut self, _links: &[ListedLink]) {}
}

/// Reads one frame that is all there.
pub fn read_whole(codec: &mut dyn Codec, side: Side, bytes: &[u8], sink: &mut Sink) -> Parsed<()> {
    let layout = codec.layout(side, bytes, sink.limit)?;
    if !layout.is_valid() || layout.length != bytes.len() {
        return Err(Fault::Invalid);
    }
    codec.read(side, layout.split(bytes), sink)
}

#[derive(Default)]
pub struct Framer {
    /// What is kept of the current frame.
    buffer: Vec<u8>,
    /// The current frame's layout, once that is known, and how much of the frame has passed.
    current: Option<(Layout, usize)>,
}

impl Framer {
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// After an error the frame boundary is lost.
    pub fn feed(
        &mut self,
        codec: &mut dyn Codec,
        side: Side,
        mut bytes: &[u8],
        sink: &mut Sink,
    ) -> Parsed<()> {
        while !bytes.is_empty() {
            if let Some((layout, passed)) = &mut self.current {
                let (piece, rest) = bytes.split_at(bytes.len().min(layout.length - *passed));
                let kept_until = layout.body.start + layout.wanted.min(layout.body.len());
                let within = |position: usize| position.saturating_sub(*passed).min(piece.len());
                self.buffer.extend_from_slice(&piece[..within(kept_until)]);
                self.buffer.extend_from_slice(&piece[within(layout.body.end)..]);
                *passed += piece.len();
                bytes = rest;
                if *passed == layout.length {
                    codec.read(side, layout.split(&std::mem::take(&mut self.buffer)), sink)?;
                    self.current = None;
                }
            } else if !self.buffer.is_empty() {
                // Doubling keeps the cost of parsing a long header again and again linear.
                let step = bytes.len().min(self.buffer.len().max(SMALLEST_STEP));
                let mut start = std::mem::take(&mut self.buffer);
                start.extend_from_slice(&bytes[..step]);
                bytes = &bytes[step..];
                self.feed(codec, side, &start, sink)?;
            } else {
                match codec.layout(side, bytes, sink.limit) {
                    Ok(layout) if !layout.is_valid() => return Err(Fault::Invalid),
                    Ok(layout) if layout.length <= bytes.len() => {
                        let (frame, rest) = bytes.split_at(layout.length);
                        codec.read(side, layout.split(frame), sink)?;
                        bytes = rest;
                    }
                    Ok(layout) => self.current = Some((layout, 0)),
                    Err(Fault::Short) if bytes.len() <= MAX_HEADERS + BODY_PREFIX => {
                        self.buffer = std::mem::take(&mut bytes).to_vec();
                    }
                    Err(_) => return Err(Fault::Invalid),
                }
            }
        }
        Ok(())
    }
}

/// Big-endian fields, read off the front of some bytes.
pub trait Fields<'a> {
    fn next_bytes(&mut self, length: usize) -> Parsed<&'a [u8]>;

    fn next_array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.next_bytes(N)?.try_into().map_err(|_| Fault::Short)
    }

    fn next_u8(&mut self) -> Parsed<u8> {
        self.next_array().map(u8::from_be_bytes)
    }

    fn next_u16(&mut self) -> Parsed<u16> {
        self.next_array().map(u16::from_be_bytes)
    }

    fn next_u32(&mut self) -> Parsed<u32> {
        self.next_array().map(u32::from_be_bytes)
    }

    fn next_u64(&mut self) -> Parsed<u64> {
        self.next_array().map(u64::from_be_bytes)
    }

    /// A length of four bytes, and then that many bytes.
    fn next_sized(&mut self) -> Parsed<&'a [u8]> {
        let length = self.next_u32()?;
        self.next_bytes(length as usize)
    }
}

impl<'a> Fields<'a> for &'a [u8] {
    fn next_bytes(&mut self, length: usize) -> Parsed<&'a [u8]> {
        self.split_off(..length).ok_or(Fault::Short)
    }
}

/// The user in a SASL PLAIN response. The password comes after the user, and is not looked at.
pub fn plain_user(response: &[u8]) -> Option<crate::model::Name> {
    let mut parts = response.splitn(3, |byte| *byte == 0);
    let user = parts.nth(1)?;
    parts.next().map(|_| String::from_utf8_lossy(user).into())
}
