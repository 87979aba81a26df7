//! Finds a frame boundary in a stream that is joined in the middle.
//!
//! A candidate is accepted once its frames decode and either fill whole segments or number three in
//! a row. The start of each segment is a candidate, as clients mostly write whole frames. So is
//! every other position at which a frame may start, as a busy stream's segments end anywhere.

use super::action::Side;
use super::framer::{BodyLimit, Codec, Fault, Sink, read_whole};

const FRAMES_IN_A_ROW: u8 = 3;
/// Of each of the two kinds.
const MAX_CANDIDATES: usize = 8;
/// A candidate whose frames are longer than this is given up.
const MAX_BUFFERED: usize = 4 << 20;

struct Candidate {
    start: usize,
    /// Where the first frame starts that has not been checked.
    next: usize,
    frames: u8,
    starts_segment: bool,
}

#[derive(Default)]
pub struct Search {
    /// The bytes from the oldest candidate on.
    buffer: Vec<u8>,
    /// Oldest first.
    candidates: Vec<Candidate>,
}

impl Search {
    pub fn buffered(&self) -> usize {
        self.buffer.len()
    }

    /// Takes the next segment. Returns the bytes from a boundary on, once one is found.
    pub fn feed(&mut self, codec: &dyn Codec, side: Side, segment: &[u8]) -> Option<Vec<u8>> {
        let first_new = self.buffer.len();
        self.buffer.extend_from_slice(segment);
        let new = (first_new..self.buffer.len()).map(|start| Candidate {
            start,
            next: start,
            frames: 0,
            starts_segment: start == first_new,
        });
        for mut candidate in std::mem::take(&mut self.candidates).into_iter().chain(new) {
            match candidate.check(codec, side, &self.buffer) {
                Ok(()) => return Some(self.buffer.split_off(candidate.start)),
                Err(Fault::Short) => self.keep(candidate),
                Err(Fault::Invalid) => {}
            }
        }

        self.candidates.retain(|it| self.buffer.len() - it.start <= MAX_BUFFERED);
        let oldest = self.candidates.first().map_or(self.buffer.len(), |it| it.start);
        if oldest > 0 {
            self.buffer = self.buffer.split_off(oldest);
            for candidate in &mut self.candidates {
                candidate.start -= oldest;
                candidate.next -= oldest;
            }
        }
        None
    }

    /// Where there is no room, the oldest candidate that has shown no frame makes way.
    fn keep(&mut self, new: Candidate) {
        let is_alike = |it: &Candidate| it.starts_segment == new.starts_segment;
        if self.candidates.iter().filter(|it| is_alike(it)).count() >= MAX_CANDIDATES {
            // The last few positions of any segment are too short to be ruled out.
            let is_weak = |it: &Candidate| it.frames == 0 && (new.starts_segment || new.frames > 0);
            match self.candidates.iter().position(|it| is_alike(it) && is_weak(it)) {
                Some(position) => drop(self.candidates.remove(position)),
                None => return,
            }
        }
        self.candidates.push(new);
    }
}

impl Candidate {
    fn check(&mut self, codec: &dyn Codec, side: Side, buffer: &[u8]) -> Result<(), Fault> {
        while self.frames < FRAMES_IN_A_ROW && !(self.starts_segment && self.next == buffer.len()) {
            let rest = &buffer[self.next..];
            let length = codec.plausible_length(side, rest)?;
            if length > MAX_BUFFERED {
                return Err(Fault::Invalid);
            }
            let frame = rest.get(..length).ok_or(Fault::Short)?;
            let mut sink = Sink { limit: BodyLimit(|_| 0), act: &mut |_| {} };
            read_whole(&mut *codec.joining(), side, frame, &mut sink)
                .map_err(|_| Fault::Invalid)?;
            self.next += length;
            self.frames += 1;
        }
        Ok(())
    }
}
