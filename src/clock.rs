//! The one place that reads the time.
//!
//! Evidence is a set of periods, and a period across a step of the system's clock would claim time
//! that never passed. So this clock never steps by itself: it runs steadily until it is told to
//! [`follow`], which the agent does while nothing is being observed.
//!
//! The steady time comes from tokio's clock. So a test that pauses that clock, and advances it away
//! from the system's, controls the time that every actor on its runtime reads.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::model::{TimeDelta, Timestamp};

/// A smaller change is within what a message's timestamp is allowed to be off by.
const SMALLEST_STEP: TimeDelta = TimeDelta::millis(200);
const CHECK_PERIOD: Duration = Duration::from_secs(1);

struct Steady {
    origin: Instant,
    /// The time at `origin`.
    offset: AtomicI64,
}

static STEADY: LazyLock<Steady> =
    LazyLock::new(|| Steady { origin: Instant::now(), offset: system().0.into() });

fn system() -> Timestamp {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let now = Timestamp::EPOCH + since_epoch.into();
    #[cfg(feature = "internals")]
    let now = now + crate::faults::clock_error();
    now
}

/// Returns the steady time, and how far the system's clock is ahead of it.
fn read() -> (Timestamp, TimeDelta) {
    let offset = Timestamp(STEADY.offset.load(Ordering::Relaxed));
    let steady =
        offset + tokio::time::Instant::now().into_std().duration_since(STEADY.origin).into();
    (steady, system() - steady)
}

fn is_step(lead: TimeDelta) -> bool {
    lead.0.saturating_abs() >= SMALLEST_STEP.0
}

pub fn now() -> Timestamp {
    let (steady, lead) = read();
    if is_step(lead) { steady } else { steady + lead }
}

/// What to add to a time by the system's clock, such as a packet's, to get one by this clock.
pub fn offset_from_system() -> TimeDelta {
    let (_, lead) = read();
    if is_step(lead) { TimeDelta::ZERO - lead } else { TimeDelta::ZERO }
}

/// Keeps up with the system's clock while it drifts, and returns once it has stepped.
pub async fn stepped() {
    // A step must be seen twice, since the process may have paused between reading the two clocks.
    let mut was_step = false;
    loop {
        tokio::time::sleep(CHECK_PERIOD).await;
        let (_, lead) = read();
        if !is_step(lead) {
            STEADY.offset.fetch_add(lead.0, Ordering::Relaxed);
        } else if was_step {
            return;
        }
        was_step = is_step(lead);
    }
}

/// Steps this clock to the system's time. Returns the time before and after the step.
pub fn follow() -> (Timestamp, Timestamp) {
    let (steady, lead) = read();
    STEADY.offset.fetch_add(lead.0, Ordering::Relaxed);
    (steady, steady + lead)
}
