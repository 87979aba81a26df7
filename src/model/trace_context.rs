//! The trace of the caller, which a flow's spans join.

use opentelemetry::trace::{SpanId, TraceFlags, TraceId};
use serde::{Deserialize, Serialize};

use super::Name;

/// The ids are kept as bytes, as the database and OTLP have them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TraceContext {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub sampled: bool,
    /// A valid W3C `tracestate`.
    pub state: Option<Name>,
}

impl TraceContext {
    /// Returns `None` if either id is invalid.
    pub fn new(trace_id: TraceId, span_id: SpanId, flags: TraceFlags) -> Option<Self> {
        (trace_id != TraceId::INVALID && span_id != SpanId::INVALID).then(|| Self {
            trace_id: trace_id.to_bytes(),
            span_id: span_id.to_bytes(),
            sampled: flags.is_sampled(),
            state: None,
        })
    }
}
