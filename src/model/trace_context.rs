//! The caller's trace, read from a message's headers.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::Name;
use super::hex::from_hex;

const MAX_TRACE_STATE: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TraceContext {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub sampled: bool,
    pub state: Option<Name>,
}

/// A header that can carry trace context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Traceparent,
    Tracestate,
    B3,
    B3TraceId,
    B3SpanId,
    B3Sampled,
    Uber,
    DiagnosticId,
}

impl Carrier {
    /// A quick test on a key's first letter, to spare most keys from being decoded.
    pub fn may_start_with(letter: u8) -> bool {
        matches!(letter.to_ascii_lowercase(), b't' | b'b' | b'x' | b'u' | b'd')
    }

    /// Recognises a key in any case, and with any of the escapes that JMS libraries use for a dash.
    pub fn named(key: &str) -> Option<Self> {
        if key.eq_ignore_ascii_case("traceparent") {
            return Some(Self::Traceparent);
        }
        let dashed = ["__dash__", "_$dash$_", "_hyphen_", "_"]
            .iter()
            .fold(key.to_ascii_lowercase(), |key, escape| key.replace(escape, "-"));
        Some(match dashed.as_str() {
            "tracestate" => Self::Tracestate,
            "b3" => Self::B3,
            "x-b3-traceid" => Self::B3TraceId,
            "x-b3-spanid" => Self::B3SpanId,
            "x-b3-sampled" => Self::B3Sampled,
            "uber-trace-id" => Self::Uber,
            "diagnostic-id" => Self::DiagnosticId,
            _ => return None,
        })
    }
}

/// The trace headers of one message.
#[derive(Debug, Default)]
pub struct Carriers(SmallVec<[(Carrier, Name); 2]>);

impl Carriers {
    pub fn add(&mut self, carrier: Carrier, value: impl Into<Name>) {
        if self.get(carrier).is_none() {
            self.0.push((carrier, value.into()));
        }
    }

    fn get(&self, wanted: Carrier) -> Option<&str> {
        self.0.iter().find(|(carrier, _)| *carrier == wanted).map(|(_, value)| value.trim())
    }

    pub fn context(&self) -> Option<TraceContext> {
        if let Some(context) = self.get(Carrier::Traceparent).and_then(traceparent) {
            let state = self.get(Carrier::Tracestate).filter(|text| text.len() <= MAX_TRACE_STATE);
            return Some(TraceContext { state: state.map(Name::from), ..context });
        }
        (self.get(Carrier::B3).and_then(b3))
            .or_else(|| {
                let sampled = self.get(Carrier::B3Sampled);
                padded(self.get(Carrier::B3TraceId)?, self.get(Carrier::B3SpanId)?, b3_on(sampled))
            })
            .or_else(|| self.get(Carrier::Uber).and_then(uber))
            .or_else(|| self.get(Carrier::DiagnosticId).and_then(traceparent))
    }
}

pub fn traceparent(value: &str) -> Option<TraceContext> {
    let mut fields = value.split('-');
    let [version] = from_hex(fields.next()?)?;
    let (trace_id, span_id) = (from_hex(fields.next()?)?, from_hex(fields.next()?)?);
    let [flags] = from_hex(fields.next()?)?;
    let is_valid = version != 0xff && (version > 0 || fields.next().is_none());
    checked(trace_id, span_id, flags & 1 == 1).filter(|_| is_valid)
}

fn b3(value: &str) -> Option<TraceContext> {
    let mut fields = value.split('-');
    padded(fields.next()?, fields.next()?, b3_on(fields.next()))
}

/// B3 leaves the choice to the receiver when the flag is absent.
fn b3_on(flag: Option<&str>) -> bool {
    !matches!(flag, Some("0" | "false"))
}

fn uber(value: &str) -> Option<TraceContext> {
    let value = value.replace("%3A", ":");
    let mut fields = value.split(':');
    let (trace_id, span_id) = (fields.next()?, fields.next()?);
    let flags = u8::from_str_radix(fields.nth(1)?, 16).ok()?;
    padded(trace_id, span_id, flags & 1 == 1)
}

fn padded(trace_id: &str, span_id: &str, sampled: bool) -> Option<TraceContext> {
    checked(from_hex(&format!("{trace_id:0>32}"))?, from_hex(&format!("{span_id:0>16}"))?, sampled)
}

fn checked(trace_id: [u8; 16], span_id: [u8; 8], sampled: bool) -> Option<TraceContext> {
    let is_valid = trace_id != [0; 16] && span_id != [0; 8];
    is_valid.then_some(TraceContext { trace_id, span_id, sampled, state: None })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::hex::to_hex;
    use crate::model::testing::seeded;

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const SPAN: &str = "00f067aa0ba902b7";

    fn read(headers: &[(&str, &str)]) -> Option<(String, String, bool)> {
        let mut carriers = Carriers::default();
        for (key, value) in headers {
            assert!(Carrier::may_start_with(key.as_bytes()[0]));
            carriers.add(Carrier::named(key).unwrap(), value.to_string());
        }
        let context = carriers.context()?;
        Some((to_hex(&context.trace_id), to_hex(&context.span_id), context.sampled))
    }

    #[test]
    fn every_convention_gives_the_same_context() {
        let w3c = format!("00-{TRACE}-{SPAN}-01");
        let forms: [&[(&str, &str)]; 6] = [
            &[("TraceParent", &w3c)],
            &[("traceparent", &format!("01-{TRACE}-{SPAN}-03-later"))],
            &[("b3", &format!("{TRACE}-{SPAN}-d-05e3ac9a4f6e3b90"))],
            &[("X__dash__B3__dash__TraceId", TRACE), ("x_HYPHEN_b3_HYPHEN_spanid", SPAN)],
            &[("uber_$dash$_trace_$dash$_id", &format!("{TRACE}:f067aa0ba902b7:0:1"))],
            &[("traceparent", "junk"), ("Diagnostic_Id", &w3c)],
        ];
        for form in forms {
            assert_eq!(read(form), Some((TRACE.into(), SPAN.into(), true)), "{form:?}");
        }
    }

    #[test]
    fn an_unsampled_parent_says_so() {
        assert!(!read(&[("traceparent", &format!("00-{TRACE}-{SPAN}-00"))]).unwrap().2);
        assert!(!read(&[("b3", &format!("{TRACE}-{SPAN}-0"))]).unwrap().2);
    }

    #[test]
    fn invalid_parents_are_ignored() {
        for value in [
            format!("ff-{TRACE}-{SPAN}-01"),
            format!("00-{}-{SPAN}-01", "0".repeat(32)),
            format!("00-{TRACE}-{SPAN}-01-more"),
            format!("00-{TRACE}-{SPAN}"),
        ] {
            assert_eq!(read(&[("traceparent", &value)]), None, "{value}");
        }
        assert_eq!(read(&[("b3", "1")]), None);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn no_text_gives_an_empty_id(value in "[-:0-3fé%A]{0,70}") {
            for key in ["traceparent", "b3", "uber-trace-id"] {
                if let Some((trace, span, _)) = read(&[(key, &value)]) {
                    prop_assert!(trace != "0".repeat(32) && span != "0".repeat(16));
                }
            }
        }
    }
}
