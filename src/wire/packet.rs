//! Takes the TCP segment out of an IP packet.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};

/// Not `Debug`, as a payload may hold a password.
#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub sequence: u32,
    pub acknowledged: Option<u32>,
    pub is_syn: bool,
    pub is_fin: bool,
    pub is_reset: bool,
    /// What was captured of it. If it was cut short, the stream has a hole.
    pub payload: &'a [u8],
}

impl<'a> Segment<'a> {
    /// Checksums are not checked: with offloading they are not set yet, and lengths may be 0.
    pub fn of(packet: &'a [u8]) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ip(packet).ok()?;
        let [source, destination]: [IpAddr; 2] = match packet.net? {
            LaxNetSlice::Ipv4(ip) => {
                [ip.header().source(), ip.header().destination()].map(Into::into)
            }
            LaxNetSlice::Ipv6(ip) => {
                [ip.header().source(), ip.header().destination()].map(Into::into)
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let TransportSlice::Tcp(tcp) = packet.transport? else { return None };
        Some(Self {
            source: SocketAddr::new(source, tcp.source_port()),
            destination: SocketAddr::new(destination, tcp.destination_port()),
            sequence: tcp.sequence_number(),
            acknowledged: tcp.ack().then(|| tcp.acknowledgment_number()),
            is_syn: tcp.syn(),
            is_fin: tcp.fin(),
            is_reset: tcp.rst(),
            payload: tcp.payload(),
        })
    }
}
