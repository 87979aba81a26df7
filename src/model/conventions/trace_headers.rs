//! Reads the caller's trace from the headers of W3C Trace Context, B3, Jaeger and .NET.

use opentelemetry::trace::{SpanId, TraceFlags, TraceId, TraceState};

use super::view::Headers;
use crate::model::Name;
use crate::model::trace_context::TraceContext;

const LONGEST_TRACE_STATE: usize = 512;
const LONGEST_VALUE: usize = 1_024;

#[derive(Clone, Copy)]
enum TraceHeader {
    Traceparent,
    Tracestate,
    B3,
    B3TraceId,
    B3SpanId,
    B3Sampled,
    Uber,
    DiagnosticId,
}

const HEADER_COUNT: usize = TraceHeader::DiagnosticId as usize + 1;

/// A quick test on a name's first letter, which rules most headers out.
pub fn may_start_with(letter: u8) -> bool {
    matches!(letter.to_ascii_lowercase(), b't' | b'b' | b'x' | b'u' | b'd')
}

pub fn is_trace_header(name: &str) -> bool {
    named(name).is_some()
}

/// Recognises a name in any case, and with any of the escapes that JMS libraries use for a dash.
fn named(name: &str) -> Option<TraceHeader> {
    if !name.bytes().next().is_some_and(may_start_with) {
        return None;
    }
    if name.eq_ignore_ascii_case("traceparent") {
        return Some(TraceHeader::Traceparent);
    }
    let dashed = ["__dash__", "_$dash$_", "_hyphen_", "_"]
        .iter()
        .fold(name.to_ascii_lowercase(), |name, escape| name.replace(escape, "-"));
    Some(match dashed.as_str() {
        "tracestate" => TraceHeader::Tracestate,
        "b3" => TraceHeader::B3,
        "x-b3-traceid" => TraceHeader::B3TraceId,
        "x-b3-spanid" => TraceHeader::B3SpanId,
        "x-b3-sampled" => TraceHeader::B3Sampled,
        "uber-trace-id" => TraceHeader::Uber,
        "diagnostic-id" => TraceHeader::DiagnosticId,
        _ => return None,
    })
}

/// Where a header repeats, the last value counts.
pub fn read(headers: &dyn Headers) -> Option<TraceContext> {
    let mut values = [None; HEADER_COUNT];
    headers.visit(&mut |name, value| {
        if let Some(header) = named(name)
            && let Some(text) = value.text().filter(|text| text.len() <= LONGEST_VALUE)
        {
            values[header as usize] = Some(text.trim());
        }
    });
    let get = |header: TraceHeader| values[header as usize];

    if let Some(context) = get(TraceHeader::Traceparent).and_then(traceparent) {
        let state = get(TraceHeader::Tracestate).and_then(trace_state);
        return Some(TraceContext { state, ..context });
    }
    let b3_in_parts = || {
        let flags = b3_flags(get(TraceHeader::B3Sampled));
        unpadded(get(TraceHeader::B3TraceId)?, get(TraceHeader::B3SpanId)?, flags)
    };
    get(TraceHeader::B3)
        .and_then(b3)
        .or_else(b3_in_parts)
        .or_else(|| get(TraceHeader::Uber).and_then(uber))
        .or_else(|| get(TraceHeader::DiagnosticId).and_then(traceparent))
}

pub fn traceparent(value: &str) -> Option<TraceContext> {
    fn fixed<const N: usize>(digits: Option<&str>) -> Option<[u8; N]> {
        const_hex::decode_to_array(digits.filter(|digits| digits.len() == 2 * N)?).ok()
    }
    let mut fields = value.split('-');
    let [version] = fixed(fields.next())?;
    let trace_id = TraceId::from_bytes(fixed(fields.next())?);
    let span_id = SpanId::from_bytes(fixed(fields.next())?);
    let [flags] = fixed(fields.next())?;
    // Only a later version may have more fields.
    if version == 0xff || (version == 0 && fields.next().is_some()) {
        return None;
    }
    TraceContext::new(trace_id, span_id, TraceFlags::new(flags))
}

fn trace_state(value: &str) -> Option<Name> {
    if value.len() > LONGEST_TRACE_STATE {
        return None;
    }
    let members = value.split(',').map(str::trim).filter(|member| !member.is_empty());
    let members: Option<Vec<_>> = members.map(|member| member.split_once('=')).collect();
    Some(TraceState::from_key_value(members?).ok()?.header().into())
}

fn b3(value: &str) -> Option<TraceContext> {
    let mut fields = value.split('-');
    unpadded(fields.next()?, fields.next()?, b3_flags(fields.next()))
}

/// B3 leaves the choice to the receiver when the flag is absent.
fn b3_flags(flag: Option<&str>) -> TraceFlags {
    TraceFlags::default().with_sampled(!matches!(flag, Some("0" | "false")))
}

fn uber(value: &str) -> Option<TraceContext> {
    let value = value.replace("%3A", ":");
    let mut fields = value.split(':');
    let trace_id = fields.next()?;
    let span_id = fields.next()?;
    let flags = u8::from_str_radix(fields.nth(1)?, 16).ok()?;
    unpadded(trace_id, span_id, TraceFlags::new(flags))
}

/// B3 and Jaeger may leave out leading zeros.
fn unpadded(trace_id: &str, span_id: &str, flags: TraceFlags) -> Option<TraceContext> {
    TraceContext::new(TraceId::from_hex(trace_id).ok()?, SpanId::from_hex(span_id).ok()?, flags)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::model::testing::seeded;

    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    const SPAN: &str = "00f067aa0ba902b7";

    fn read(headers: &[(&str, &str)]) -> Option<(String, String, bool)> {
        let context = super::read(&headers.iter().copied().collect::<serde_json::Value>())?;
        Some((
            const_hex::encode(context.trace_id),
            const_hex::encode(context.span_id),
            context.sampled,
        ))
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

    #[test]
    fn only_a_valid_trace_state_is_passed_on() {
        let state = |state: &str| {
            let headers = serde_json::json!({"traceparent": format!("00-{TRACE}-{SPAN}-01"), "tracestate": state});
            super::read(&headers).unwrap().state
        };
        assert_eq!(state("a=1, b@c=2").as_deref(), Some("a=1,b@c=2"));
        for invalid in ["no value", "UPPER=1", &format!("a={}", "1".repeat(600))] {
            assert_eq!(state(invalid), None, "{invalid}");
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn no_text_gives_an_empty_id(
            value in "[-:0-3fé%A]{0,70}|(00-)?0{31}[01][-:]0{15}[01][-:]01(:1)?",
        ) {
            for key in ["traceparent", "b3", "uber-trace-id"] {
                if let Some((trace, span, _)) = read(&[(key, &value)]) {
                    prop_assert!(trace != "0".repeat(32) && span != "0".repeat(16));
                }
            }
        }
    }
}
