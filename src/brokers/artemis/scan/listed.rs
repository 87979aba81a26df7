//! The messages of a scan that management lists, a page at a time.

use std::collections::VecDeque;

use super::amqp_bodies::{Place, Places};
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::rows::{self, Row};
use crate::protocols::core;

/// Over Core a row takes some 16 kB, so this limit keeps an answer small for the broker's heap.
const MAX_PAGE: usize = 200;

pub struct Listed {
    filter: Option<String>,
    page_size: usize,
    pub pages_read: usize,
    is_last_page: bool,
    waiting: VecDeque<(Row, Place)>,
    previous_ids: Vec<i64>,
    pub places: Places,
}

impl Listed {
    /// `expected` is how many messages the caller is likely to take.
    pub fn new(filter: Option<String>, expected: usize) -> Self {
        Self {
            filter,
            page_size: expected.clamp(1, MAX_PAGE),
            pages_read: 0,
            is_last_page: false,
            waiting: VecDeque::new(),
            previous_ids: Vec::new(),
            places: Places::default(),
        }
    }

    pub async fn peek(&mut self, control: &Control, queue: &str) -> core::Result<Option<&Row>> {
        while self.waiting.is_empty() && !self.is_last_page {
            let filter = self.filter.as_deref();
            let page = rows::page(control, queue, filter, self.pages_read, self.page_size).await?;
            let ids: Vec<i64> = page.iter().map(Row::id).collect();
            self.pages_read += 1;
            self.is_last_page = ids.len() < self.page_size || ids == self.previous_ids;
            // An arrival of higher priority pushes messages from one page on to the next.
            for row in page.into_iter().filter(|row| !self.previous_ids.contains(&row.id())) {
                let place = self.places.add(&row);
                self.waiting.push_back((row, place));
            }
            self.previous_ids = ids;
        }
        Ok(self.waiting.front().map(|(row, _)| row))
    }

    /// Takes the row that [`Self::peek`] returned.
    pub fn take(&mut self) -> Option<(Row, Place)> {
        self.waiting.pop_front()
    }

    /// Fetches no more pages. For when every message is known to have been seen.
    pub fn skip_rest(&mut self) {
        self.is_last_page = true;
    }
}
