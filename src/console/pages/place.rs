//! The queue that a page is about.

use crate::api::views::{Broker, Queue};

pub struct Place {
    pub broker: Broker,
    pub queue: String,
    /// Its counters on each node. A queue that is very new has none.
    pub readings: Vec<Queue>,
    pub(super) has_confirmation: bool,
    pub(super) is_from_elsewhere: bool,
}
