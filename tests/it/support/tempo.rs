//! Tempo's documented limit on live traces, past which it discards spans and still answers 200.

use std::collections::{HashMap, VecDeque};

const MAX_LIVE_TRACES: usize = 10_000;
/// A trace stays live for 10 to 20 s after its last span. This is the worse case.
const LIVE_MILLIS: i64 = 20_000;

#[derive(Default)]
pub struct LiveTraces {
    last_span_at: HashMap<Vec<u8>, i64>,
    arrivals: VecDeque<(i64, Vec<u8>)>,
    pub most_at_once: usize,
    pub discarded_spans: usize,
}

impl LiveTraces {
    /// Returns whether Tempo would keep a span that arrives at this time, in milliseconds.
    pub fn admit(&mut self, trace_id: &[u8], now: i64) -> bool {
        while let Some((at, id)) = self.arrivals.pop_front_if(|(at, _)| now - *at >= LIVE_MILLIS) {
            if self.last_span_at.get(&id) == Some(&at) {
                self.last_span_at.remove(&id);
            }
        }
        if self.last_span_at.len() >= MAX_LIVE_TRACES && !self.last_span_at.contains_key(trace_id) {
            self.discarded_spans += 1;
            return false;
        }
        self.last_span_at.insert(trace_id.to_vec(), now);
        self.arrivals.push_back((now, trace_id.to_vec()));
        self.most_at_once = self.most_at_once.max(self.last_span_at.len());
        true
    }
}
