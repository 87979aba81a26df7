//! Takes the place of `ring.rs` on systems that have no packet ring. No socket can be made here.

use std::io::{ErrorKind, Result};
use std::time::Duration;

use super::survey::Ports;
use crate::model::Timestamp;

pub const BLOCK_TIMEOUT: Duration = Duration::ZERO;

#[derive(Debug)]
pub enum PacketSocket {}

pub fn open_sockets(_: usize) -> Result<Vec<PacketSocket>> {
    Err(ErrorKind::Unsupported.into())
}

pub struct Ring<'a>(&'a PacketSocket);

impl<'a> Ring<'a> {
    pub fn open(socket: &'a PacketSocket, _: &Ports) -> Result<Self> {
        Ok(Self(socket))
    }

    pub fn set_ports(&self, _: &Ports) -> Result<()> {
        match *self.0 {}
    }

    pub fn is_half_full(&self) -> bool {
        match *self.0 {}
    }

    pub fn read_block(&mut self, _: Duration, _: impl FnMut(&[u8], Timestamp)) -> bool {
        match *self.0 {}
    }

    pub fn has_dropped(&self) -> bool {
        match *self.0 {}
    }
}
