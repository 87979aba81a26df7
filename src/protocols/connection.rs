//! Decodes another client's connection: tells its protocol, and keeps each direction on a frame
//! boundary.

use super::traffic::action::{Action, ListedLink, Side};
use super::traffic::boundary::Search;
use super::traffic::framer::{Codec, Fault, Fields, Framer, Parsed, Sink};
use super::{amqp10, amqp091, core, openwire};

/// So many bytes are enough to tell any protocol, with a PROXY header before them.
const LONGEST_OPENING: usize = 1_024;
const PROXY_V1: &[u8] = b"PROXY ";
const PROXY_V2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Amqp091,
    Amqp10,
    Core,
    OpenWire,
}

/// What a client's first bytes show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// The protocol, and how many bytes come before its first frame.
    Decoded(Protocol, usize),
    Tls,
    Other,
}

impl Opening {
    /// Returns `None` until there are enough bytes to tell.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match Self::read(bytes) {
            Ok(opening) => Some(opening),
            Err(Fault::Short) if bytes.len() < LONGEST_OPENING => None,
            Err(_) => Some(Self::Other),
        }
    }

    fn read(all: &[u8]) -> Parsed<Self> {
        let mut bytes = all;
        if bytes.starts_with(PROXY_V1) {
            bytes.next_bytes(bytes.iter().position(|it| *it == b'\n').ok_or(Fault::Short)? + 1)?;
        } else if bytes.starts_with(&PROXY_V2[..5]) {
            bytes.next_bytes(PROXY_V2.len() + 2)?;
            let length = bytes.next_u16()?;
            bytes.next_bytes(length.into())?;
        }
        let skipped = all.len() - bytes.len();
        Ok(match bytes.next_array::<7>()? {
            [b'A', b'M', b'Q', b'P', 0 | 3, 1, 0] => Self::Decoded(Protocol::Amqp10, skipped),
            // The second form is that of 0-8, which the broker takes for 0-9-1 too.
            [b'A', b'M', b'Q', b'P', 0, 0, 9] | [b'A', b'M', b'Q', b'P', 1, 1, _] => {
                Self::Decoded(Protocol::Amqp091, skipped)
            }
            start if start == core::packet::HANDSHAKE => {
                Self::Decoded(Protocol::Core, skipped + start.len())
            }
            [0, 0, _, _, 1, b'A', b'c'] => Self::Decoded(Protocol::OpenWire, skipped),
            [0x16, 0x03, ..] => Self::Tls,
            _ => Self::Other,
        })
    }
}

enum Position {
    OnBoundary(Framer),
    Searching(Search),
}

pub struct Decoder {
    codec: Box<dyn Codec>,
    /// By [`Side`].
    positions: [Position; 2],
}

impl Decoder {
    /// For a connection that is seen from its first frame.
    pub fn from_start(protocol: Protocol) -> Self {
        let codec: Box<dyn Codec> = match protocol {
            Protocol::Amqp091 => Box::<amqp091::traffic::Traffic>::default(),
            Protocol::Amqp10 => Box::<amqp10::traffic::Traffic>::default(),
            Protocol::Core => Box::<core::traffic::Traffic>::default(),
            Protocol::OpenWire => Box::<openwire::traffic::Traffic>::default(),
        };
        Self { codec, positions: std::array::from_fn(|_| Position::OnBoundary(Framer::default())) }
    }

    pub fn joining(protocol: Protocol) -> Self {
        let mut decoder = Self::from_start(protocol);
        decoder.restart();
        decoder
    }

    /// Forgets all that has passed. Bytes that were lost may have changed any of it.
    pub fn restart(&mut self) {
        self.codec = self.codec.joining();
        self.positions = std::array::from_fn(|_| Position::Searching(Search::default()));
    }

    /// Takes the next bytes that `side` has sent. They should be one whole segment.
    pub fn feed(&mut self, side: Side, bytes: &[u8], sink: &mut Sink) {
        match &mut self.positions[side as usize] {
            Position::OnBoundary(framer) => {
                if framer.feed(&mut *self.codec, side, bytes, sink).is_err() {
                    self.restart();
                    (sink.act)(Action::Missed);
                }
            }
            Position::Searching(search) => {
                let found = search.feed(&*self.codec, side, bytes);
                if found.as_ref().is_none_or(|found| found.len() != bytes.len()) {
                    (sink.act)(Action::Missed);
                }
                if let Some(found) = found {
                    self.positions[side as usize] = Position::OnBoundary(Framer::default());
                    self.feed(side, &found, sink);
                }
            }
        }
    }

    pub fn buffered(&self) -> usize {
        let held = self.positions.iter().map(|position| match position {
            Position::OnBoundary(framer) => framer.buffered(),
            Position::Searching(search) => search.buffered(),
        });
        held.sum::<usize>() + self.codec.buffered()
    }

    pub fn lacks_links(&self) -> bool {
        self.codec.lacks_links()
    }

    pub fn add_links(&mut self, links: &[ListedLink]) {
        self.codec.add_links(links);
    }
}
