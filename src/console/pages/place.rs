//! The queue that a page is about.

use crate::api::views::{Broker, Queue};

pub struct Place {
    pub broker: Broker,
    pub queue: String,
    /// The queue's counters on each node. A very new queue has none.
    pub readings: Vec<Queue>,
    /// The visitor has agreed, on one of the console's own pages, to browse the queue.
    pub(super) has_confirmation: bool,
    /// The request came from another site.
    pub(super) is_from_elsewhere: bool,
}
