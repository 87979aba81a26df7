//! The one place that reads the time.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::model::Micros;

pub fn now() -> Micros {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().into()
}
