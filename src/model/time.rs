//! Instants and lengths of time, both in microseconds.
//!
//! Arithmetic saturates, because senders put any number in a message's timestamp.

use std::ops::{Add, Div, Mul, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// An instant: microseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const EPOCH: Self = Self(0);
    /// Earlier than every real instant.
    pub const MIN: Self = Self(i64::MIN);
    /// Later than every real instant.
    pub const MAX: Self = Self(i64::MAX);

    pub const fn from_millis(millis: i64) -> Self {
        Self(TimeDelta::millis(millis).0)
    }

    pub const fn from_seconds(seconds: i64) -> Self {
        Self(TimeDelta::seconds(seconds).0)
    }

    pub fn since_epoch(self) -> TimeDelta {
        TimeDelta(self.0)
    }

    /// Seconds since the epoch, rounded down.
    pub fn whole_seconds(self) -> i64 {
        self.since_epoch().whole_seconds()
    }

    /// RFC 3339 text in UTC, to the millisecond.
    pub fn to_iso(self) -> String {
        let instant = jiff::Timestamp::from_microsecond(self.0).unwrap_or_default();
        format!("{instant:.3}")
    }
}

/// A length of time. Unlike a [`Duration`] it can be negative, as when two clocks disagree.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct TimeDelta(pub i64);

impl TimeDelta {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    pub const fn millis(millis: i64) -> Self {
        Self(millis.saturating_mul(1_000))
    }

    pub const fn seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1_000_000))
    }

    pub const fn minutes(minutes: i64) -> Self {
        Self::seconds(minutes * 60)
    }

    pub fn as_millis_f64(self) -> f64 {
        self.0 as f64 / 1e3
    }

    pub fn as_seconds_f64(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// Rounded down.
    pub fn whole_seconds(self) -> i64 {
        self.0.div_euclid(1_000_000)
    }

    /// A negative length becomes zero.
    pub fn as_duration(self) -> Duration {
        Duration::from_micros(self.0.max(0) as u64)
    }

    /// Text for a person: `850 ms`, `12.5 s`, `3 min`.
    pub fn to_words(self) -> String {
        let seconds = self.as_seconds_f64();
        match seconds {
            ..0.01 => format!("{:.1} ms", seconds * 1e3),
            ..1.0 => format!("{:.0} ms", seconds * 1e3),
            ..120.0 => format!("{} s", (seconds * 10.0).round() / 10.0),
            ..7200.0 => format!("{:.0} min", seconds / 60.0),
            _ => format!("{:.0} h", seconds / 3600.0),
        }
    }
}

impl From<Duration> for TimeDelta {
    fn from(duration: Duration) -> Self {
        Self(i64::try_from(duration.as_micros()).unwrap_or(i64::MAX))
    }
}

macro_rules! saturating {
    ($($trait:ident::$method:ident($left:ty, $right:ty) -> $output:ident by $operation:ident;)*) => {$(
        impl $trait<$right> for $left {
            type Output = $output;
            fn $method(self, other: $right) -> $output {
                $output(self.0.$operation(other.0))
            }
        }
    )*};
}

saturating! {
    Add::add(Timestamp, TimeDelta) -> Timestamp by saturating_add;
    Sub::sub(Timestamp, TimeDelta) -> Timestamp by saturating_sub;
    Sub::sub(Timestamp, Timestamp) -> TimeDelta by saturating_sub;
    Add::add(TimeDelta, TimeDelta) -> TimeDelta by saturating_add;
    Sub::sub(TimeDelta, TimeDelta) -> TimeDelta by saturating_sub;
}

impl Mul<i64> for TimeDelta {
    type Output = Self;
    fn mul(self, factor: i64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Div<i64> for TimeDelta {
    type Output = Self;
    fn div(self, divisor: i64) -> Self {
        Self(self.0 / divisor)
    }
}

/// The smaller of two optional values, where a missing one does not count.
pub fn least<T: Ord>(left: Option<T>, right: Option<T>) -> Option<T> {
    match (left, right) {
        (Some(left), Some(right)) => Some(left.min(right)),
        (left, right) => left.or(right),
    }
}
