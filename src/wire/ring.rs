//! A `TPACKET_V3` ring, into which Linux copies packets. All of the wire's `unsafe` code is here.
//!
//! The kernel fills one block after another, and hands each over when it is full or has timed out.
//! A full ring loses the copies and never the packets, so the broker does not wait for the agent.

use std::io::{Error, Result};
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use caps::{CapSet, Capability};
use libc::{tpacket_block_desc, tpacket_hdr_v1, tpacket3_hdr};

use super::filter;
use super::survey::Ports;
use crate::model::Timestamp;

/// A block must hold the largest packet, which on loopback has 64 KiB.
const BLOCK_SIZE: usize = 256 << 10;
const BLOCKS: usize = 96;
/// The longest that the kernel keeps a block that is not full.
pub const BLOCK_TIMEOUT: Duration = Duration::from_millis(40);
const BLOCK_HEADER: usize = offset_of!(tpacket_block_desc, hdr);

/// A packet socket that takes no packets yet. Only its creation needs a capability.
#[derive(Debug)]
pub struct PacketSocket(OwnedFd);

/// Opens `count` sockets, and then gives up `CAP_NET_RAW` for good. A capability belongs to a
/// thread, so call this before any other thread is started.
pub fn open_sockets(count: usize) -> Result<Vec<PacketSocket>> {
    // A file capability is permitted without being effective. If this fails, so does the socket.
    let _ = caps::raise(None, CapSet::Effective, Capability::CAP_NET_RAW);
    let open = |_| {
        // SAFETY: `socket` takes no pointer, and nothing else owns the descriptor that it returns.
        unsafe {
            let socket = libc::socket(libc::AF_PACKET, libc::SOCK_DGRAM | libc::SOCK_CLOEXEC, 0);
            checked(socket).map(|socket| PacketSocket(OwnedFd::from_raw_fd(socket)))
        }
    };
    let sockets = (0..count).map(open).collect::<Result<_>>()?;
    for set in [CapSet::Effective, CapSet::Inheritable, CapSet::Permitted] {
        caps::drop(None, set, Capability::CAP_NET_RAW).map_err(Error::other)?;
    }
    Ok(sockets)
}

fn checked(result: i32) -> Result<i32> {
    if result < 0 { Err(Error::last_os_error()) } else { Ok(result) }
}

impl PacketSocket {
    fn set<T>(&self, level: i32, option: i32, value: &T) -> Result<()> {
        let (pointer, size) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
        // SAFETY: the kernel reads `size` bytes of `value`, and keeps no pointer.
        checked(unsafe { libc::setsockopt(self.0.as_raw_fd(), level, option, pointer, size) })
            .map(drop)
    }

    fn set_ports(&self, ports: &Ports) -> Result<()> {
        let mut program = filter::program(ports);
        let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        self.set(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &filter)
    }
}

pub struct Ring<'a> {
    socket: &'a PacketSocket,
    blocks: *mut u8,
    /// The block that the kernel hands over next.
    next: usize,
}

impl<'a> Ring<'a> {
    /// Starts to take the packets of `ports`, on every interface.
    pub fn open(socket: &'a PacketSocket, ports: &Ports) -> Result<Self> {
        let request = libc::tpacket_req3 {
            tp_block_size: BLOCK_SIZE as u32,
            tp_block_nr: BLOCKS as u32,
            tp_frame_size: BLOCK_SIZE as u32,
            tp_frame_nr: BLOCKS as u32,
            tp_retire_blk_tov: BLOCK_TIMEOUT.as_millis() as u32,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        socket.set_ports(ports)?;
        socket.set(
            libc::SOL_PACKET,
            libc::PACKET_VERSION,
            &(libc::tpacket_versions::TPACKET_V3 as i32),
        )?;
        socket.set(libc::SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        let descriptor = socket.0.as_raw_fd();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this makes a new mapping, of the size that the ring was asked for with.
        let blocks = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                BLOCK_SIZE * BLOCKS,
                access,
                libc::MAP_SHARED,
                descriptor,
                0,
            )
        };
        if blocks == libc::MAP_FAILED {
            return Err(Error::last_os_error());
        }
        let ring = Self { socket, blocks: blocks.cast(), next: 0 };

        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: 0,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let size = size_of_val(&address) as u32;
        // SAFETY: the kernel reads `size` bytes of `address`.
        checked(unsafe { libc::bind(descriptor, (&raw const address).cast(), size) })?;
        Ok(ring)
    }

    pub fn set_ports(&self, ports: &Ports) -> Result<()> {
        self.socket.set_ports(ports)
    }

    fn status(&self, ahead: usize) -> &AtomicU32 {
        let block = (self.next + ahead) % BLOCKS * BLOCK_SIZE;
        let offset = block + BLOCK_HEADER + offset_of!(tpacket_hdr_v1, block_status);
        // SAFETY: the field is aligned, lies within the mapping, and is how the kernel and the
        // reader hand a block to each other.
        unsafe { AtomicU32::from_ptr(self.blocks.add(offset).cast()) }
    }

    fn is_ready(&self, ahead: usize) -> bool {
        self.status(ahead).load(Ordering::Acquire) & libc::TP_STATUS_USER != 0
    }

    pub fn is_half_full(&self) -> bool {
        self.is_ready(BLOCKS / 2)
    }

    /// Waits up to `timeout` for a block, and gives `read` each of its packets from the IP header
    /// on, with its time by the system's clock. Returns false if no block came in that time.
    pub fn read_block(
        &mut self,
        timeout: Duration,
        mut read: impl FnMut(&[u8], Timestamp),
    ) -> bool {
        while !self.is_ready(0) {
            let mut wait =
                libc::pollfd { fd: self.socket.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: the kernel writes to the one structure that it is given.
            let outcome = unsafe { libc::poll(&raw mut wait, 1, timeout.as_millis() as i32) };
            if outcome == 0 && !self.is_ready(0) {
                return false;
            } else if wait.revents & libc::POLLERR != 0 {
                // An interface that goes down leaves an error, which would end every later wait.
                let _ = self.get::<i32, 1>(libc::SOL_SOCKET, libc::SO_ERROR);
            }
        }
        // SAFETY: the block lies within the mapping, and the kernel leaves it alone until its
        // status is set back.
        let block = unsafe {
            std::slice::from_raw_parts(self.blocks.add(self.next * BLOCK_SIZE), BLOCK_SIZE)
        };
        packets(block).for_each(|(packet, at)| read(packet, at));
        self.status(0).store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.next = (self.next + 1) % BLOCKS;
        true
    }

    fn get<T: Default + Copy + Into<i64>, const N: usize>(
        &self,
        level: i32,
        option: i32,
    ) -> Result<[T; N]> {
        let mut value = [T::default(); N];
        let mut size = size_of_val(&value) as u32;
        // SAFETY: the kernel writes at most `size` bytes, and any bytes are valid integers.
        checked(unsafe {
            libc::getsockopt(
                self.socket.0.as_raw_fd(),
                level,
                option,
                value.as_mut_ptr().cast(),
                &raw mut size,
            )
        })?;
        Ok(value)
    }

    /// Whether the ring has had no room for a packet since the last call.
    pub fn has_dropped(&self) -> bool {
        let counts = self.get::<u32, 3>(libc::SOL_PACKET, libc::PACKET_STATISTICS);
        !matches!(counts, Ok([_packets, 0, _freezes]))
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and no slice of it outlives `read_block`.
        unsafe { libc::munmap(self.blocks.cast(), BLOCK_SIZE * BLOCKS) };
    }
}

fn packets(block: &[u8]) -> impl Iterator<Item = (&[u8], Timestamp)> {
    let number = |bytes: &[u8], at: usize| {
        Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    let field = |offset| number(block, BLOCK_HEADER + offset).unwrap_or(0);
    let mut next = field(offset_of!(tpacket_hdr_v1, offset_to_first_pkt));
    (0..field(offset_of!(tpacket_hdr_v1, num_pkts))).map_while(move |_| {
        let frame = block.get(next..)?;
        next += number(frame, offset_of!(tpacket3_hdr, tp_next_offset))?;
        let start =
            u16::from_ne_bytes(*frame.get(offset_of!(tpacket3_hdr, tp_net)..)?.first_chunk()?);
        let packet = frame
            .get(start.into()..)?
            .get(..number(frame, offset_of!(tpacket3_hdr, tp_snaplen))?)?;
        let seconds = number(frame, offset_of!(tpacket3_hdr, tp_sec))? as i64;
        let nanoseconds = number(frame, offset_of!(tpacket3_hdr, tp_nsec))? as i64;
        Some((packet, Timestamp(seconds * 1_000_000 + nanoseconds / 1_000)))
    })
}
