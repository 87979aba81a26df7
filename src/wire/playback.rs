//! Plays a recorded connection to the reader as segments, for its tests and for the fuzzer.
//!
//! A recording is a series of pieces: a byte that is odd for the broker, a length in two bytes, and
//! that many bytes. `fuzz/inputs/wire-*` has recordings of the testbed's clients.

use std::net::{Ipv4Addr, SocketAddr};

use super::connections::Connections;
use super::packet::Segment;
use super::survey::{ListedConnection, Survey};
use super::translator::{Output, Passage, Translator};
use crate::model::capture::profile::SourceProfile;
use crate::model::event::{MessageRef, Stage};
use crate::model::ids::hash;
use crate::model::time_bounds::TimeBounds;
use crate::model::{GapCause, MessageEvent, Name, Observation, TimeDelta, Timestamp};
use crate::protocols::connection::Protocol;
use crate::protocols::traffic::action::{Login, Message, Side};
use crate::protocols::traffic::framer::BodyLimit;

const PORT: u16 = 5672;
const START: Timestamp = Timestamp::from_seconds(1_800_000_000);

/// Bytes of one side, with their position and how many of the other side's came before them.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub side: Side,
    pub bytes: &'a [u8],
    pub position: usize,
    pub acknowledged: usize,
}

/// Ends with an empty piece from each side, which acknowledges everything.
pub fn pieces(mut recording: &[u8]) -> Vec<Piece<'_>> {
    let (mut pieces, mut sent) = (Vec::new(), [0; 2]);
    let mut add = |side: Side, bytes| {
        let [position, acknowledged] = [side, side.other()].map(|side| sent[side as usize]);
        pieces.push(Piece { side, bytes, position, acknowledged });
        sent[side as usize] += <[u8]>::len(bytes);
    };
    while let [side, high, low, rest @ ..] = recording {
        let bytes;
        (bytes, recording) =
            rest.split_at(rest.len().min(u16::from_be_bytes([*high, *low]).into()));
        add(if side % 2 == 0 { Side::Client } else { Side::Broker }, bytes);
    }
    add(Side::Client, &[]);
    add(Side::Broker, &[]);
    pieces
}

/// Reports each message as a request whose identity is a hash of all that was decoded of it.
#[derive(Clone, Copy)]
pub struct Fingerprints {
    pub limit: BodyLimit,
    /// This is given each message.
    pub inspect: fn(&Message),
}

impl Translator for Fingerprints {
    fn body_limit(&self) -> BodyLimit {
        self.limit
    }

    fn is_irrelevant(&self, _: &Login) -> bool {
        false
    }

    fn service(&self, login: &Login) -> Option<Name> {
        Some(format!("{login:?}").into())
    }

    fn fingerprint(&self, message: &Message) -> Option<u64> {
        let Message { format, headers, body, omitted } = message;
        let parts = [&**headers, body, &format!("{format:?}").into_bytes()];
        Some(parts.iter().fold(*omitted as u64, |sum, part| hash(sum, part)))
    }

    fn read(
        &mut self,
        message: &Message,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef> {
        (self.inspect)(message);
        let (address, sent) =
            (passage.link.clone().unwrap_or_default(), TimeBounds::seen_at(passage.at));
        let identity = self.fingerprint(message)?;
        let mut event =
            MessageEvent::new(SourceProfile::WIRE, address, identity, Stage::Published, sent);
        passage.stamp(&mut event);
        let reference = event.reference();
        output.observations.push(event.into());
        Some(reference)
    }

    fn poll(&mut self, _: Timestamp, _: &mut Output) -> Option<Timestamp> {
        None
    }
}

pub struct Playback {
    pub connections: Connections,
    /// The sequence number of each side's first byte.
    first_sequence: u32,
    now: Timestamp,
}

impl Playback {
    /// With a protocol the connection is older than the capture.
    pub fn new(listed_as: Option<Protocol>, first_sequence: u32, translator: Fingerprints) -> Self {
        let connections = Connections::new(Box::new(translator), 0);
        let mut playback = Self { connections, first_sequence, now: START };
        let client = ends(Side::Client)[0];
        let listed = listed_as.map(|protocol| ListedConnection {
            server: 0,
            ends: Some((client, PORT)),
            is_described: true,
            protocol: Some(protocol),
            is_irrelevant: false,
            login: Login::default(),
            links: None,
        });
        let (ports, connections) = ([(PORT, None)].into(), listed.into_iter().collect());
        playback.connections.add_survey(&Survey {
            asked_at: START,
            ports,
            connections,
            ..Survey::default()
        });
        for side in [Side::Client, Side::Broker].into_iter().filter(|_| listed_as.is_none()) {
            let empty = playback.segment(Piece { side, bytes: &[], position: 0, acknowledged: 0 });
            let sequence = first_sequence.wrapping_sub(1);
            playback.connections.add_segment(
                &Segment { is_syn: true, sequence, acknowledged: None, ..empty },
                START,
            );
        }
        playback
    }

    fn segment<'a>(&self, piece: Piece<'a>) -> Segment<'a> {
        let [source, destination] = ends(piece.side);
        Segment {
            source,
            destination,
            sequence: self.first_sequence.wrapping_add(piece.position as u32),
            acknowledged: Some(self.first_sequence.wrapping_add(piece.acknowledged as u32)),
            is_syn: false,
            is_fin: false,
            is_reset: false,
            payload: piece.bytes,
        }
    }

    pub fn play<'a>(&mut self, pieces: impl IntoIterator<Item = Piece<'a>>) {
        for piece in pieces {
            self.now = self.now + TimeDelta(1);
            self.connections.add_segment(&self.segment(piece), self.now);
        }
    }

    /// Lets all that is held back fall due. Returns the events, and the causes of the gaps.
    pub fn finish(mut self) -> (Vec<MessageEvent>, Vec<GapCause>) {
        for seconds in [1, 10] {
            self.connections.poll(self.now + TimeDelta::seconds(seconds));
        }
        let shared = self.connections.shared;
        let events = shared.transfers.output.observations.into_iter().filter_map(|it| match it {
            Observation::Message(event) => Some(*event),
            _ => None,
        });
        (events.collect(), shared.unread.causes().collect())
    }
}

/// The source and the destination of what `side` sends.
fn ends(side: Side) -> [SocketAddr; 2] {
    let ports = if side == Side::Client { [40_000, PORT] } else { [PORT, 40_000] };
    ports.map(|port| (Ipv4Addr::LOCALHOST, port).into())
}
