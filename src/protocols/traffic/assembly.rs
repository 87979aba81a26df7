//! Puts together the messages that span several frames.

use std::hash::Hash;

use foldhash::HashMap;

use super::action::{Format, Message};
use super::framer::{BodyLimit, Frame, Parsed};

/// The most messages that one connection may have begun and not finished.
const MAX_UNFINISHED: usize = 4_096;

/// A message whose body is still arriving. `T` is what its first frame said.
pub struct Assembly<T> {
    pub start: T,
    pub headers: Vec<u8>,
    pub body: Vec<u8>,
    /// How much of the body has passed.
    pub length: usize,
    /// How much of the body is wanted, once its start has shown that.
    pub limit: Option<usize>,
}

impl<T> Assembly<T> {
    pub fn new(start: T, headers: &[u8]) -> Self {
        Self { start, headers: headers.to_vec(), body: Vec::new(), length: 0, limit: None }
    }

    /// How much is wanted of the next piece, which has `length` bytes and begins with `start`.
    pub fn wanted(&self, start: &[u8], length: usize, limit: BodyLimit) -> Parsed<usize> {
        let limit = self.limit.map_or_else(|| limit.of(start, length), Ok)?;
        Ok(limit.saturating_sub(self.length))
    }

    pub fn add(&mut self, frame: &Frame, limit: BodyLimit) {
        let wanted = self.wanted(frame.body, frame.body_length, limit).unwrap_or(0);
        self.limit.get_or_insert(wanted);
        self.body.extend_from_slice(&frame.body[..wanted.min(frame.body.len())]);
        self.length += frame.body_length;
    }

    pub fn message(&self, format: Format) -> Message<'_> {
        let omitted = self.length - self.body.len();
        Message { format, headers: (&self.headers).into(), body: (&self.body).into(), omitted }
    }

    fn size(&self) -> usize {
        self.headers.len() + self.body.len()
    }
}

/// A connection's unfinished messages, with their total size.
pub struct Assemblies<K, T> {
    all: HashMap<K, Assembly<T>>,
    size: usize,
}

impl<K, T> Default for Assemblies<K, T> {
    fn default() -> Self {
        Self { all: HashMap::default(), size: 0 }
    }
}

impl<K: Hash + Eq, T> Assemblies<K, T> {
    pub fn get(&self, key: &K) -> Option<&Assembly<T>> {
        self.all.get(key)
    }

    pub fn take(&mut self, key: &K) -> Option<Assembly<T>> {
        self.all.remove(key).inspect(|assembly| self.size -= assembly.size())
    }

    /// Past the limit the message is dropped, so that its next frame finds no start.
    pub fn put(&mut self, key: K, assembly: Assembly<T>) {
        self.take(&key);
        if self.all.len() < MAX_UNFINISHED {
            self.size += assembly.size();
            self.all.insert(key, assembly);
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }
}
