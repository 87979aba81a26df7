//! The messages of one connection that wait for their acknowledgement.
//!
//! A settlement has only numbers, and often stands for many messages. Messages that are no requests
//! are kept by their number alone, because a settlement may reach up to one of them.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::model::Name;
use crate::model::event::MessageRef;
use crate::protocols::traffic::action::{Numbers, Side, Tag};

/// Beyond these, the oldest message of a consumer gets no time of acknowledgement.
const MAX_IN_SCOPE: usize = 4_096;
const MAX_SCOPES: usize = 1_024;

pub struct Request {
    pub message: MessageRef,
    pub routing_key: Option<Name>,
}

type Numbered = (u64, Option<Box<Request>>);

#[derive(Default)]
pub struct Unsettled {
    /// By the side that settles them and by scope, oldest first.
    scopes: HashMap<(Side, u64), VecDeque<Numbered>>,
    count: usize,
}

impl Unsettled {
    pub fn add(&mut self, settler: Side, Tag { scope, number }: Tag, request: Option<Request>) {
        let key = (settler, scope);
        if !self.scopes.contains_key(&key) {
            if request.is_none() {
                return;
            } else if self.scopes.len() >= MAX_SCOPES {
                self.clear();
            }
        }
        let messages = self.scopes.entry(key).or_default();
        if request.is_some() || !messages.is_empty() {
            let is_full = messages.len() >= MAX_IN_SCOPE && messages.pop_front().is_some();
            messages.push_back((number, request.map(Box::new)));
            self.count += usize::from(!is_full);
        }
    }

    /// Removes the messages that `numbers` name, and gives each request among them to `settled`.
    pub fn settle(
        &mut self,
        settler: Side,
        scope: u64,
        numbers: &Numbers,
        settled: impl FnMut(Request),
    ) {
        let Some(messages) = self.scopes.get_mut(&(settler, scope)) else { return };
        let position = |wanted| messages.iter().position(|(number, _)| number == wanted);
        let range = match numbers {
            Numbers::Range(range) => {
                let start = messages.partition_point(|(number, _)| number < range.start());
                start..messages.partition_point(|(number, _)| number <= range.end()).max(start)
            }
            Numbers::Through(last) => position(last).map_or(0..0, |last| 0..last + 1),
            Numbers::Only(only) => position(only).map_or(0..0, |only| only..only + 1),
        };
        self.count -= range.len();
        messages.drain(range).filter_map(|(_, request)| Some(*request?)).for_each(settled);
        if messages.is_empty()
            && (*numbers == Numbers::Range(0..=u64::MAX) || messages.capacity() > 256)
        {
            self.scopes.remove(&(settler, scope));
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Roughly the memory that is held.
    pub fn size(&self) -> usize {
        self.count * (size_of::<Request>() + 64)
    }
}
