//! Puts one direction of a TCP connection in order, drops its repeats, and finds its holes.
//!
//! Bytes that are missing may yet be sent again, and then the receiver waits for them too. They are
//! a hole only once the receiver has acknowledged them, which shows that the capture missed them.

use std::collections::BTreeMap;

use crate::model::{TimeDelta, Timestamp};

/// The most that waits for earlier bytes. Linux's receive window grows to about this.
const MAX_EARLY: usize = 6 << 20;
/// The same, for earlier bytes that have been acknowledged already.
const MAX_EARLY_AT_HOLE: usize = 256 << 10;
/// What keeping a segment costs besides its bytes.
const OVERHEAD: usize = 64;
/// An acknowledgement may overtake its bytes by this much, where two cores capture them.
const REORDERING_TIME: TimeDelta = TimeDelta::millis(20);

/// Positions count bytes, and unlike sequence numbers do not wrap. Their lowest 32 bits are the
/// sequence number.
#[derive(Default)]
pub struct Stream {
    /// The position of the next byte, once any is known.
    next: Option<u64>,
    /// The segments that came before their turn.
    early: BTreeMap<u64, Vec<u8>>,
    early_size: usize,
    /// How far the receiver has acknowledged, and since when that has been beyond `next`.
    unseen: Option<(u64, Timestamp)>,
    /// The position of the FIN, which is acknowledged like a byte.
    end: Option<u64>,
}

impl Stream {
    /// The position that is nearest to `next`. The first that is asked for becomes `next`.
    fn position(&mut self, sequence: u32) -> u64 {
        let next = *self.next.get_or_insert(1 << 32 | u64::from(sequence));
        next.wrapping_add_signed((sequence.wrapping_sub(next as u32) as i32).into())
    }

    pub fn start_at(&mut self, sequence: u32) {
        self.position(sequence);
    }

    pub fn end_at(&mut self, sequence: u32) {
        self.end = Some(self.position(sequence));
        self.drain(&mut |_| {});
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// Gives `read` the bytes that are next in order, one segment at a time.
    pub fn add(&mut self, sequence: u32, payload: &[u8], read: &mut impl FnMut(&[u8])) {
        let position = self.position(sequence);
        if Some(position) <= self.next {
            self.pass_on(position, payload, read);
            self.drain(read);
        } else if self.early.get(&position).is_none_or(|known| known.len() < payload.len()) {
            let replaced = self.early.insert(position, payload.to_vec());
            self.early_size += payload.len() + OVERHEAD;
            self.early_size -= replaced.map_or(0, |replaced| replaced.len() + OVERHEAD);
        }
    }

    fn pass_on(&mut self, position: u64, payload: &[u8], read: &mut impl FnMut(&[u8])) {
        let Some(next) = &mut self.next else { return };
        if let Some(new @ [_, ..]) = payload.get((*next - position) as usize..) {
            *next += new.len() as u64;
            read(new);
        }
    }

    fn drain(&mut self, read: &mut impl FnMut(&[u8])) {
        while let Some(entry) = self.early.first_entry()
            && Some(*entry.key()) <= self.next
        {
            let (position, payload) = entry.remove_entry();
            self.early_size -= payload.len() + OVERHEAD;
            self.pass_on(position, &payload, read);
        }
        self.unseen = self.unseen.filter(|(position, _)| self.is_unseen(*position));
    }

    fn is_unseen(&self, acknowledged: u64) -> bool {
        Some(acknowledged) > self.next && (self.end.is_none() || self.end > self.next)
    }

    pub fn note_acknowledged(&mut self, sequence: u32, at: Timestamp) {
        let position = self.position(sequence);
        if self.is_unseen(position) {
            let (known, _) = self.unseen.get_or_insert((position, at));
            *known = position.max(*known);
        }
    }

    /// Since when the stream may have a hole.
    pub fn in_doubt_since(&self) -> Option<Timestamp> {
        self.unseen.map(|(_, since)| since)
    }

    pub fn has_hole(&self, now: Timestamp) -> bool {
        match self.in_doubt_since() {
            Some(since) => now - since > REORDERING_TIME || self.early_size > MAX_EARLY_AT_HOLE,
            None => self.early_size > MAX_EARLY,
        }
    }

    /// Gives up the bytes that are missing, and goes on after them.
    pub fn skip_hole(&mut self, read: &mut impl FnMut(&[u8])) {
        let resumed = self.early.keys().next().copied();
        self.next = resumed.or(self.unseen.map(|(position, _)| position)).or(self.next);
        self.drain(read);
    }

    pub fn buffered(&self) -> usize {
        self.early_size
    }
}
