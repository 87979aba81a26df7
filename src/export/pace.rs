//! The pace at which traces go to the trace store.
//!
//! Tempo holds a trace as live for up to 20 s, and discards the traces past its limit while still
//! answering 200. So no 20 s window may hold more traces than the configured rate allows. A token
//! bucket enforces this, and the members of a cluster divide the rate equally.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;

const WINDOW_SECONDS: f64 = 20.0;
/// Small enough that a batch's spans are still in the CPU cache when they are compressed.
const MAX_TRACES_PER_BATCH: u32 = 128;

/// The state that the span encoder and the span exporter share.
pub struct Pace {
    /// Traces per second for all members together. 0 means no limit.
    per_second: u32,
    members: Box<dyn Fn() -> usize + Send + Sync>,
    has_backlog: AtomicBool,
}

impl Pace {
    pub fn new(per_second: u32, members: impl Fn() -> usize + Send + Sync + 'static) -> Self {
        Self { per_second, members: Box::new(members), has_backlog: false.into() }
    }

    /// This member's share of the limit, in traces per second. Returns `None` if there is no limit.
    pub fn rate(&self) -> Option<Rate> {
        (self.per_second > 0).then(|| Rate(f64::from(self.per_second) / (self.members)() as f64))
    }

    /// Whether the rate limit has kept spans waiting in the outbox for long.
    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(Ordering::Relaxed)
    }

    pub fn set_backlog(&self, has_backlog: bool) {
        self.has_backlog.store(has_backlog, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rate(pub f64);

impl Rate {
    /// The most traces that are sent at once.
    pub fn burst(self) -> u32 {
        (self.0 / 2.0).max(1.0) as u32
    }

    /// The bucket's refill rate: lower than the limit, because each window may begin with a burst.
    fn sustained(self) -> f64 {
        (self.0 - f64::from(self.burst()) / WINDOW_SECONDS).max(self.0 / 2.0)
    }

    pub fn traces_per_batch(rate: Option<Self>) -> u32 {
        rate.map_or(u32::MAX, Self::burst).min(MAX_TRACES_PER_BATCH)
    }
}

/// A token bucket. It starts empty, as the agent's last run may have ended with a burst.
#[derive(Debug)]
pub struct Bucket {
    tokens: f64,
    filled_at: Instant,
}

impl Bucket {
    pub fn empty() -> Self {
        Self { tokens: 0.0, filled_at: Instant::now() }
    }

    pub fn available(&mut self, rate: Rate) -> u32 {
        let elapsed = std::mem::replace(&mut self.filled_at, Instant::now()).elapsed();
        self.tokens =
            (self.tokens + elapsed.as_secs_f64() * rate.sustained()).min(rate.burst().into());
        self.tokens as u32
    }

    /// How long to wait before sending `traces`, or `None` to send now. A batch larger than a
    /// burst, made before the rate fell, waits for one burst and overdraws the bucket.
    pub fn wait_for(&mut self, traces: u32, rate: Rate) -> Option<Duration> {
        let needed = traces.min(rate.burst());
        let is_short = self.available(rate) < needed;
        is_short
            .then(|| Duration::from_secs_f64((f64::from(needed) - self.tokens) / rate.sustained()))
    }

    /// Spends tokens. Call this after the trace store has answered, because it may have ingested
    /// the traces only then.
    pub fn take(&mut self, traces: u32, rate: Rate) {
        self.available(rate);
        self.tokens -= f64::from(traces);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn no_20_seconds_hold_more_than_the_rate_gives_and_little_of_it_goes_unused() {
        let mut random = fastrand::Rng::with_seed(1);
        for per_second in [1, 7, 400, 5_000] {
            let rate = Rate(per_second.into());
            let mut bucket = Bucket::empty();
            let began = Instant::now();
            let mut sent = Vec::new();
            tokio::time::advance(Duration::from_secs(60)).await;
            while began.elapsed() < Duration::from_secs(180) {
                let traces = random.u32(1..=Rate::traces_per_batch(Some(rate)));
                while let Some(wait) = bucket.wait_for(traces, rate) {
                    tokio::time::sleep(wait + Duration::from_millis(1)).await;
                }
                bucket.take(traces, rate);
                sent.push((Instant::now(), traces));
            }
            let in_window = |first: usize| {
                let within = sent[first..]
                    .iter()
                    .take_while(|(at, _)| *at < sent[first].0 + Duration::from_secs(20));
                within.map(|(_, traces)| traces).sum::<u32>()
            };
            let most = (0..sent.len()).map(in_window).max().unwrap();
            assert!((per_second * 19..=per_second * 20).contains(&most), "{most} at {per_second}");
        }
    }
}
