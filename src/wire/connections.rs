//! The connections on a broker's ports, each with its two streams and its decoder.
//!
//! Every byte that passes is either decoded, or known to be irrelevant, or recorded as [`Unread`].
//! A connection that is older than the capture is decoded once the broker has listed its protocol.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use foldhash::HashMap;

use super::packet::Segment;
use super::stream::Stream;
use super::survey::{ListedConnection, Ports, Survey};
use super::transfers::{Client, Transfers};
use super::translator::Translator;
use crate::model::capture::responders::consumer_name;
use crate::model::capture::wire::audit::Unread;
use crate::model::ids::{hash, mix};
use crate::model::time::least;
use crate::model::time_bounds::Host;
use crate::model::{GapCause, Interval, TimeDelta, Timestamp};
use crate::protocols::connection::{Decoder, Opening};
use crate::protocols::traffic::action::{Action, Login, Side};
use crate::protocols::traffic::framer::Sink;

/// The traffic of further connections is a gap.
const MAX_CONNECTIONS: usize = 30_000;
/// The memory for the unfinished frames, early segments and unsettled messages of all connections.
const MAX_BUFFERED: usize = 32 << 20;
/// How long a connection is remembered after its end, so that a repeated segment starts no new one.
const LINGER: TimeDelta = TimeDelta::seconds(2);
/// A connection that the broker does not list is forgotten after this long with no packet.
const LONGEST_SILENCE: TimeDelta = TimeDelta::seconds(30);
/// A receiver may wait this long before it acknowledges, and so shows a hole.
const ACKNOWLEDGEMENT_DELAY: TimeDelta = TimeDelta::millis(200);
const LONGEST_NAME: usize = 200;

enum Reading {
    /// The client's first bytes, which are too few to tell the protocol.
    Opening(Vec<u8>),
    /// Older than the capture, and not listed by the broker yet.
    Unlisted,
    Decoded(Decoder),
    Unreadable(GapCause),
    Irrelevant,
}

struct Connection {
    /// By [`Side`].
    streams: [Stream; 2],
    content: Content,
    /// The sequence number of the client's SYN.
    opened_with: Option<u32>,
    /// Set once the broker has listed the connection.
    server: Option<u64>,
    /// The last time that it had a packet, or was listed.
    alive_at: Timestamp,
    is_closed: bool,
    buffered: usize,
}

/// What is made of a connection's bytes.
struct Content {
    address: SocketAddr,
    reading: Reading,
    login: Login,
    client: Client,
}

/// What all connections write to.
pub struct Shared {
    pub transfers: Transfers,
    pub unread: Unread,
}

pub struct Connections {
    pub shared: Shared,
    /// The servers whose packets are known to be the ones that are read.
    pub captured: BTreeSet<u64>,
    /// By the client's address and the broker's port.
    all: HashMap<(SocketAddr, u16), Box<Connection>>,
    ports: Ports,
    buffered: usize,
}

impl Connections {
    pub fn new(translator: Box<dyn Translator>, host: Host) -> Self {
        let shared =
            Shared { transfers: Transfers::new(translator, host), unread: Unread::default() };
        let (captured, all, ports, buffered) = Default::default();
        Self { shared, captured, all, ports, buffered }
    }

    pub fn add_segment(&mut self, segment: &Segment, at: Timestamp) {
        let (side, key) = match self.ports.contains_key(&segment.destination.port()) {
            true => (Side::Client, (segment.source, segment.destination.port())),
            false => (Side::Broker, (segment.destination, segment.source.port())),
        };
        let is_opening = segment.is_syn && side == Side::Client;
        if is_opening
            && self.all.get(&key).is_none_or(|it| it.opened_with != Some(segment.sequence))
        {
            self.open(key, Reading::Opening(Vec::new()), at);
        }
        let connection = match self.all.get_mut(&key) {
            Some(connection) => connection,
            None if segment.payload.is_empty() => return,
            None => match self.open(key, Reading::Unlisted, at) {
                true => return self.add_segment(segment, at),
                false => {
                    return self.shared.unread.add(
                        GapCause::ObservationsShed,
                        None,
                        Interval::instant(at),
                    );
                }
            },
        };
        if let Some(server) = connection.server.take() {
            self.captured.insert(server);
        }
        connection.add_segment(side, segment, at, &mut self.shared);

        self.buffered -= connection.buffered;
        connection.buffered = connection.size();
        if self.buffered + connection.buffered > MAX_BUFFERED {
            // Acknowledgements are worth less than messages.
            connection.content.client.unsettled.clear();
            if self.buffered + connection.size() > MAX_BUFFERED {
                connection.streams = Default::default();
                connection.content.restart(
                    GapCause::ObservationsShed,
                    Interval::instant(at),
                    &mut self.shared,
                );
            }
            connection.buffered = connection.size();
        }
        self.buffered += connection.buffered;
    }

    /// Returns false if there is no room.
    fn open(&mut self, key: (SocketAddr, u16), reading: Reading, at: Timestamp) -> bool {
        if let Some(old) = self.all.remove(&key) {
            self.buffered -= old.buffered;
            self.shared.transfers.forget(old.content.client.connection);
        } else if self.all.len() >= MAX_CONNECTIONS {
            return false;
        }
        let address = key.0;
        let label = address.to_string();
        let client = Client {
            connection: mix(hash(key.1.into(), label.as_bytes()), at.0 as u64),
            label: label.into(),
            service: None,
            unsettled: Default::default(),
        };
        let reading =
            self.ports.get(&key.1).copied().flatten().map_or(reading, Reading::Unreadable);
        let connection = Connection {
            streams: Default::default(),
            content: Content { address, reading, login: Login::default(), client },
            opened_with: None,
            server: None,
            alive_at: at,
            is_closed: false,
            buffered: 0,
        };
        self.all.insert(key, Box::new(connection));
        true
    }

    pub fn add_survey(&mut self, survey: &Survey) {
        self.ports.clone_from(&survey.ports);
        self.captured.retain(|server| survey.servers.contains(server));
        self.captured.extend(&survey.local_servers);
        for listed in &survey.connections {
            let Some(key) = listed.ends.filter(|(_, port)| self.ports.contains_key(port)) else {
                continue;
            };
            if !self.all.contains_key(&key) {
                self.open(key, Reading::Unlisted, survey.asked_at);
            }
            if let Some(connection) = self.all.get_mut(&key).filter(|it| !it.is_closed) {
                connection.alive_at = connection.alive_at.max(survey.asked_at);
                connection.server = Some(listed.server);
                connection.content.add_listed(listed, &*self.shared.transfers.translator);
            }
        }
        // Only a listing shows that a silent connection is gone.
        self.forget(|it| survey.asked_at - it.alive_at > LONGEST_SILENCE);
    }

    fn forget(&mut self, is_gone: impl Fn(&Connection) -> bool) {
        for (_, connection) in self.all.extract_if(|_, connection| is_gone(connection)) {
            self.buffered -= connection.buffered;
            self.shared.transfers.forget(connection.content.client.connection);
        }
    }

    #[cfg(test)]
    pub fn buffered(&self) -> usize {
        self.buffered
    }

    /// The clients whose links the broker should be asked for.
    pub fn lacking_links(&self) -> Vec<SocketAddr> {
        let lacks = |it: &Connection| match &it.content.reading {
            Reading::Decoded(decoder) => decoder.lacks_links(),
            reading => matches!(reading, Reading::Unlisted),
        };
        let lacking = self.all.values().filter(|it| !it.is_closed && lacks(it));
        lacking.map(|it| it.content.address).collect()
    }

    /// Call this several times a second, once the packets up to `now` have been added. Returns the
    /// time up to which all that passed has been reported, or recorded as unread.
    pub fn poll(&mut self, now: Timestamp) -> Timestamp {
        let mut oldest = None;
        for connection in self.all.values_mut() {
            for side in [Side::Client, Side::Broker] {
                connection.skip_holes(side, now, &mut self.shared);
                oldest = least(oldest, connection.streams[side as usize].in_doubt_since());
            }
        }
        self.forget(|it| it.is_closed && now - it.alive_at > LINGER);
        oldest = least(oldest, self.shared.transfers.poll(now));
        self.shared.note_missed(None, now);
        oldest.map_or(now, |oldest| oldest.min(now)) - ACKNOWLEDGEMENT_DELAY
    }
}

impl Shared {
    fn note_missed(&mut self, client: Option<SocketAddr>, now: Timestamp) {
        if let Some(at) = self.transfers.output.missed_at.take() {
            self.unread.add(GapCause::ConnectionJoined, client, Interval::new(at, now));
        }
        if let Some(at) = self.transfers.output.shed_at.take() {
            self.unread.add(GapCause::ObservationsShed, client, Interval::new(at, now));
        }
    }
}

impl Connection {
    fn size(&self) -> usize {
        let decoding = match &self.content.reading {
            Reading::Decoded(decoder) => decoder.buffered(),
            _ => 0,
        };
        decoding
            + self.content.client.unsettled.size()
            + self.streams.iter().map(Stream::buffered).sum::<usize>()
    }

    fn add_segment(&mut self, side: Side, segment: &Segment, at: Timestamp, shared: &mut Shared) {
        let Segment { payload, is_syn, .. } = *segment;
        let sequence = segment.sequence.wrapping_add(is_syn.into());
        let stream = &mut self.streams[side as usize];
        self.alive_at = at;
        if is_syn {
            stream.start_at(sequence);
            self.opened_with =
                self.opened_with.or((side == Side::Client).then_some(segment.sequence));
        }
        let is_ordered = matches!(self.content.reading, Reading::Opening(_) | Reading::Decoded(_));
        match payload {
            [] => {}
            _ if is_ordered => stream
                .add(sequence, payload, &mut |bytes| self.content.read(side, bytes, at, shared)),
            _ => self.content.read(side, payload, at, shared),
        }
        if segment.is_fin {
            stream.end_at(sequence.wrapping_add(payload.len() as u32));
        }
        self.is_closed |= segment.is_reset || self.streams.iter().all(Stream::has_ended);
        if let Some(acknowledged) = segment.acknowledged.filter(|_| is_ordered && !segment.is_reset)
        {
            self.streams[side.other() as usize].note_acknowledged(acknowledged, at);
        }
        self.skip_holes(side, at, shared);
    }

    fn skip_holes(&mut self, side: Side, now: Timestamp, shared: &mut Shared) {
        let stream = &mut self.streams[side as usize];
        while stream.has_hole(now) {
            if !matches!(self.content.reading, Reading::Opening(_) | Reading::Decoded(_)) {
                return *stream = Stream::default();
            }
            let from = stream.in_doubt_since().unwrap_or(now) - ACKNOWLEDGEMENT_DELAY;
            self.content.restart(GapCause::PacketsMissing, Interval::new(from, now), shared);
            stream.skip_hole(&mut |bytes| self.content.read(side, bytes, now, shared));
        }
    }
}

impl Content {
    /// Records that bytes were lost in `period`, and forgets what they may have changed.
    fn restart(&mut self, cause: GapCause, period: Interval, shared: &mut Shared) {
        match &mut self.reading {
            Reading::Decoded(decoder) => decoder.restart(),
            Reading::Opening(_) => self.reading = Reading::Unlisted,
            _ => {}
        }
        self.client.unsettled.clear();
        shared.transfers.forget(self.client.connection);
        shared.unread.add(cause, Some(self.address), period);
    }

    fn read(&mut self, side: Side, bytes: &[u8], at: Timestamp, shared: &mut Shared) {
        let Self { address, reading, login, client } = self;
        let cause = match reading {
            Reading::Irrelevant => return,
            Reading::Unlisted => GapCause::ConnectionJoined,
            Reading::Unreadable(cause) => *cause,
            // In every protocol that is decoded, the client speaks first.
            Reading::Opening(_) if side == Side::Broker => {
                *reading = Reading::Unlisted;
                GapCause::ConnectionJoined
            }
            Reading::Opening(first) => {
                first.extend_from_slice(bytes);
                let Some(opening) = Opening::of(first) else { return };
                let first = std::mem::take(first);
                let (next, skipped) = match opening {
                    Opening::Decoded(protocol, skipped) => {
                        (Reading::Decoded(Decoder::from_start(protocol)), skipped)
                    }
                    Opening::Tls => (Reading::Unreadable(GapCause::TlsTraffic), 0),
                    Opening::Other => (Reading::Unreadable(GapCause::UndecodedProtocol), 0),
                };
                *reading = next;
                return self.read(side, &first[skipped..], at, shared);
            }
            Reading::Decoded(decoder) => {
                let transfers = &mut shared.transfers;
                let mut is_irrelevant = false;
                let limit = transfers.translator.body_limit();
                let mut act = |action: Action| match action {
                    _ if is_irrelevant => {}
                    Action::Publish(publish) => transfers.publish(client, publish, at),
                    Action::Deliver(delivery) => transfers.deliver(client, delivery, at),
                    Action::Settle(settlement) => transfers.settle(client, &settlement, at),
                    Action::EndTransaction { id, is_committed } => {
                        transfers.end_transaction(client, id, is_committed, at);
                    }
                    Action::Rebind(exchange) => transfers.translator.note_rebind(&exchange, at),
                    Action::Missed => transfers.output.miss(at),
                    Action::Login(more) => {
                        login.complete(&more);
                        is_irrelevant = transfers.translator.is_irrelevant(login);
                        describe(client, login, *address, &*transfers.translator);
                    }
                };
                decoder.feed(side, bytes, &mut Sink { limit, act: &mut act });
                if is_irrelevant {
                    *reading = Reading::Irrelevant;
                }
                return shared.note_missed(Some(*address), at);
            }
        };
        shared.unread.add(cause, Some(*address), Interval::instant(at));
    }

    fn add_listed(&mut self, listed: &ListedConnection, translator: &dyn Translator) {
        if listed.is_irrelevant {
            self.reading = Reading::Irrelevant;
        } else if listed.is_described && matches!(self.reading, Reading::Unlisted) {
            self.reading = match listed.protocol {
                Some(protocol) => Reading::Decoded(Decoder::joining(protocol)),
                None => Reading::Unreadable(GapCause::UndecodedProtocol),
            };
        }
        if let Reading::Decoded(decoder) = &mut self.reading {
            if let Some(links) = &listed.links {
                decoder.add_links(links);
            }
            let known = self.login.clone();
            self.login.complete(&listed.login);
            if self.login != known {
                describe(&mut self.client, &self.login, self.address, translator);
            }
        }
    }
}

fn describe(client: &mut Client, login: &Login, address: SocketAddr, translator: &dyn Translator) {
    fn shortened(name: &str) -> &str {
        &name[..name.floor_char_boundary(LONGEST_NAME)]
    }
    let label = consumer_name(login.user.as_deref().map(shortened), &address.to_string());
    client.label = match login.name.as_deref().map(shortened) {
        Some(name) => format!("{label} ({name})").into(),
        None => label.into(),
    };
    client.service = translator.service(login);
}
