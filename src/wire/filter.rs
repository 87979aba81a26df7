//! The classic BPF program by which the kernel copies only the packets of a broker's own ports.
//!
//! It takes a packet that comes to one of the ports or leaves from one, and so not those of the
//! broker's own connections to the same port on another host. Loopback shows each packet twice, and
//! only the incoming copy is taken. Offsets count from the IP header.

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX,
    BPF_MSH, BPF_RET, BPF_W, sock_filter,
};

use super::survey::{MAX_PORTS, Ports};

/// Enough for any IP and TCP headers, and a byte that shows that there is a payload.
const HEADERS_ONLY: u32 = 128;
const WHOLE: u32 = u32::MAX;
const TCP: u32 = libc::IPPROTO_TCP as u32;
const FRAGMENT_OFFSET: u32 = 0x1fff;

fn statement(code: u32, value: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k: value }
}

/// Loads a fact about the packet that is not in its bytes.
fn load_fact(which: i32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + which) as u32)
}

/// Runs `then` if the loaded value passes the test, and otherwise skips it.
fn when(test: u32, value: u32, then: &[sock_filter]) -> Vec<sock_filter> {
    let jump = sock_filter { jf: then.len() as u8, ..statement(BPF_JMP | test, value) };
    [&[jump], then].concat()
}

pub fn program(ports: &Ports) -> Vec<sock_filter> {
    let drop = statement(BPF_RET, 0);
    let byte_at = |offset| statement(BPF_LD | BPF_B | BPF_ABS, offset);
    let unless = |value| [sock_filter { jt: 1, ..statement(BPF_JMP | BPF_JEQ, value) }, drop];
    let is_loopback = |then: &[sock_filter]| {
        [vec![load_fact(libc::SKF_AD_HATYPE)], when(BPF_JEQ, libc::ARPHRD_LOOPBACK.into(), then)]
            .concat()
    };
    // The index register has the length of the IP header by then.
    let takes_port_at = |offset| {
        let tests = ports.iter().take(MAX_PORTS).flat_map(|(port, unreadable)| {
            let length = if unreadable.is_some() { HEADERS_ONLY } else { WHOLE };
            when(BPF_JEQ, (*port).into(), &[statement(BPF_RET, length)])
        });
        Vec::from_iter([statement(BPF_LD | BPF_H | BPF_IND, offset)].into_iter().chain(tests))
    };
    let (source, destination) = (takes_port_at(0), takes_port_at(2));

    let version_6 = [
        &unless(libc::ETH_P_IPV6 as u32)[..],
        &[statement(BPF_LDX | BPF_IMM, 40), byte_at(6)],
        // A segment of over 64 KiB has its length in a hop-by-hop option.
        &when(BPF_JEQ, 0, &[statement(BPF_LDX | BPF_IMM, 48), byte_at(40)]),
    ]
    .concat();
    let version_4 = [
        &[statement(BPF_LD | BPF_H | BPF_ABS, 6)][..],
        &when(BPF_JSET, FRAGMENT_OFFSET, &[drop]),
        &[statement(BPF_LDX | BPF_B | BPF_MSH, 0), byte_at(9)],
        &[statement(BPF_JMP | BPF_JA, version_6.len() as u32)],
    ]
    .concat();
    let outgoing = [&is_loopback(&[drop])[..], &source, &[drop]].concat();
    [
        &[load_fact(libc::SKF_AD_PROTOCOL)][..],
        &when(BPF_JEQ, libc::ETH_P_IP as u32, &version_4),
        &version_6,
        &unless(TCP),
        &[load_fact(libc::SKF_AD_PKTTYPE)],
        &when(BPF_JEQ, libc::PACKET_OUTGOING.into(), &outgoing),
        &unless(libc::PACKET_HOST.into()),
        &destination,
        &is_loopback(&source),
        &[drop],
    ]
    .concat()
}
