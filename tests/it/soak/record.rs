//! All that a soak saw, for the referee. Times are in milliseconds, and brokers go by their kind.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

pub const DEADLINE_MS: i64 = 2_000;
/// Responders leave one request in this many unanswered.
pub const DROP_EVERY: usize = 5;

#[derive(Clone, Debug)]
pub struct Call {
    pub id: String,
    pub sent_at: i64,
    /// The state that it has earned in its caller's eyes.
    pub truth: &'static str,
    pub latency: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct Flow {
    pub id: String,
    pub state: String,
    pub reason: String,
}

#[derive(Clone, Debug)]
pub struct Round {
    pub fault: String,
    /// From its first call to its last.
    pub traffic: Range<i64>,
    pub ended_at: i64,
    /// The broker whose own failure it was, and which may therefore fail its applications.
    pub stricken: Option<&'static str>,
    /// How far the agent's clock was off during it.
    pub clock_error: i64,
}

/// One broker's part.
#[derive(Clone, Debug, Default)]
pub struct Books {
    pub broker: &'static str,
    pub calls: Vec<Call>,
    /// By the id of their call.
    pub flows: HashMap<String, Vec<Flow>>,
    pub strays: Vec<Flow>,
    pub gaps: Vec<Range<i64>>,
    /// What its applications complained of, and when.
    pub errors: Vec<(i64, String)>,
    pub replays: Vec<Replay>,
    pub leftovers: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Replay {
    pub fault: String,
    pub buried: u64,
    /// The numbers of the letters that came back.
    pub replayed: Vec<u64>,
}

/// Taken after each round of the agent's last life.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub megabytes: f64,
    pub files: f64,
    pub threads: f64,
    pub tasks: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub rounds: Vec<Round>,
    pub books: Vec<Books>,
    /// The states that spans gave each flow, by its id.
    pub exported: HashMap<String, BTreeSet<String>>,
    pub usage: Vec<Usage>,
    /// Lines of the agent's log that tell of a crash which was not ordered.
    pub crashes: Vec<String>,
}
