//! EasyNetQ, which wraps a failed message in a JSON error and sends that to one error queue.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::envelopes::{self, DEEPEST, Envelope, UNREADABLE, Unwrapped, field};
use super::names::{queue_name, routing_key};
use super::{Convention, FAILED, FailureInfo, Holder, OriginKind, stack_trace, values};
use crate::model::conventions::HeaderValue;
use crate::model::message::Typed;

pub const CONVENTION: Convention = Convention {
    read: |_, _| None,
    adds: &[],
    holders: &[Holder::Named("EasyNetQ_Default_Error_Queue")],
    origin: OriginKind::Envelope(unwrap),
};

const ERROR_TYPE: &str = "EasyNetQ.SystemMessages.Error";
const DAMAGED: &str = "EasyNetQ stored its binary body as text, and so lost some of the bytes";
const AMBIGUOUS: &str =
    "the body in it may or may not be in base64, which EasyNetQ does not record; send it by hand";

fn unwrap(envelope: &Envelope) -> Option<Unwrapped> {
    envelope.kind?.strip_prefix(ERROR_TYPE).filter(|assembly| assembly.starts_with([',', ':']))?;
    let error: Json = serde_json::from_slice(envelope.body).ok()?;
    let text = |name: &str| field(&error, name).as_str();
    let properties = field(&error, "BasicProperties");
    let cause = text("Exception").and_then(stack_trace::dotnet_root_cause).or(Some(FAILED));
    let key = routing_key(text("RoutingKey").map(HeaderValue::Text));
    let located = match text("Queue") {
        Some(queue) => FailureInfo::new(queue_name(Some(queue)), cause),
        None => FailureInfo::of_route(text("Exchange"), key.clone(), cause),
    };
    let failure = FailureInfo {
        failed_at: text("DateTime").map(HeaderValue::Text).and_then(values::time),
        routing_key: key,
        expiration: field(properties, "Expiration").as_str().and_then(milliseconds),
        ..located.with_text(text("Exception").and_then(stack_trace::dotnet_root_text))
    };
    let body = text("Message").ok_or(UNREADABLE).and_then(body);
    let original = body.and_then(|body| envelopes::message(properties, &body, header_value));
    Some(Unwrapped { failure, original, keeps_headers: true })
}

/// The body is stored as text, or in base64 if the application chose that serialiser. Nothing says
/// which, but EasyNetQ's own bodies are JSON.
fn body(stored: &str) -> Result<Vec<u8>, &'static str> {
    let is_json = |bytes: &[u8]| serde_json::from_slice::<IgnoredAny>(bytes).is_ok();
    match BASE64_STANDARD.decode(stored) {
        _ if stored.contains(char::REPLACEMENT_CHARACTER) => Err(DAMAGED),
        Ok(decoded) if decoded.is_empty() || is_json(&decoded) => Ok(decoded),
        Ok(_) if !is_json(stored.as_bytes()) => Err(AMBIGUOUS),
        _ => Ok(stored.into()),
    }
}

/// A time to live is its digits, or from version 7 a .NET `TimeSpan`: `[d.]hh:mm:ss[.fffffff]`.
fn milliseconds(text: &str) -> Option<u64> {
    let [hours, minutes, seconds] = text.split(':').collect::<Vec<_>>()[..] else {
        return text.parse::<u32>().ok().map(u64::from);
    };
    let (days, hours) = hours.split_once('.').unwrap_or(("0", hours));
    let mut total = 0.0;
    for (part, unit) in [(days, 86_400e3), (hours, 3_600e3), (minutes, 60e3), (seconds, 1e3)] {
        total += part.parse::<f64>().ok()? * unit;
    }
    (0.0..=u32::MAX.into()).contains(&total).then(|| total.round() as u64)
}

/// Version 8 writes each value with a number for its type. Earlier versions write plain JSON.
fn header_value(json: &Json, depth: usize) -> Option<Typed> {
    let Some(kind) = field(json, "Type").as_u64() else {
        return envelopes::plain_value(json, depth);
    };
    let value = field(json, "Value");
    let bytes = || BASE64_STANDARD.decode(value.as_str()?).ok();
    Some(match kind {
        _ if depth > DEEPEST => return None,
        1 | 2 | 8 | 13 => envelopes::plain_value(value, depth)?,
        3 => Typed::UnsignedByte(value.as_i64()?.try_into().ok()?),
        4 => Typed::Byte(value.as_i64()?.try_into().ok()?),
        5 => Typed::Short(value.as_i64()?.try_into().ok()?),
        6 => Typed::Int(value.as_i64()?.try_into().ok()?),
        7 => Typed::UnsignedInt(value.as_i64()?.try_into().ok()?),
        9 => Typed::Float(value.as_f64()? as f32),
        10 => Typed::Double(value.as_f64()?),
        11 => decimal(&value.as_number()?.to_string())?,
        12 => Typed::Timestamp(value.as_u64()?),
        // The .NET client gives every string that it receives as bytes.
        14 => Typed::RawString(bytes()?),
        15 => {
            let items = value.as_array()?.iter().map(|item| header_value(item, depth + 1));
            Typed::Array(items.collect::<Option<_>>()?)
        }
        16 => Typed::Table(envelopes::table(value, depth, header_value)?),
        17 => Typed::Bytes(bytes()?),
        _ => return None,
    })
}

fn decimal(digits: &str) -> Option<Typed> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let value = format!("{whole}{fraction}").parse::<i32>().ok()?.cast_unsigned();
    Some(Typed::Decimal { value, scale: fraction.len().try_into().ok()? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::conventions::dead_letters::Place;

    fn unwrapped(error: &Json) -> Unwrapped {
        let kind = Some("EasyNetQ.SystemMessages.Error, EasyNetQ");
        let body = error.to_string();
        unwrap(&Envelope {
            headers: &Json::Null,
            kind,
            body: body.as_bytes(),
            place: Place::default(),
        })
        .unwrap()
    }

    #[test]
    fn headers_keep_their_types_in_the_forms_of_both_serialisers() {
        let headers = |headers: Json| {
            let error =
                json!({"Queue": "q", "Message": "{}", "BasicProperties": {"Headers": headers}});
            let headers = unwrapped(&error).original?.headers;
            Ok(Vec::from_iter(headers.iter().map(|header| header.typed().unwrap())))
        };
        let typed = json!({
            "a": {"Type": 6, "Value": 7},
            "b": {"Type": 15, "Value": [{"Type": 14, "Value": "/w=="}]},
            "c": {"Type": 11, "Value": 1.25},
        });
        let list = Typed::Array(vec![Typed::RawString(vec![0xff])]);
        assert_eq!(
            headers(typed),
            Ok(vec![Typed::Int(7), list, Typed::Decimal { value: 125, scale: 2 }])
        );
        let plain = json!({"$type": "Dictionary", "a": 7, "b": "eu"});
        assert_eq!(headers(plain), Ok(vec![Typed::Long(7), Typed::String("eu".into())]));
        assert_eq!(headers(json!({"a": {"Type": 99, "Value": 1}})), Err(UNREADABLE));
        let deep = (0..DEEPEST + 1).fold(json!(1), |inner, _| json!({"a": inner}));
        assert_eq!(headers(deep), Err(UNREADABLE));
    }

    #[test]
    fn a_body_is_never_guessed() {
        assert_eq!(
            [body(r#"{"n":1}"#), body("eyJuIjoxfQ==")],
            [(); 2].map(|()| Ok(br#"{"n":1}"#.into()))
        );
        assert_eq!(
            [body("1234"), body("plain text")],
            [Ok("1234".into()), Ok("plain text".into())]
        );
        assert_eq!([body("CJYB"), body("\u{8}\u{fffd}")], [Err(AMBIGUOUS), Err(DAMAGED)]);
    }

    #[test]
    fn a_time_to_live_is_read_in_both_forms() {
        let read =
            ["1500", "00:00:01.5000000", "1.00:01:00", "-00:01", "NaN:0:0"].map(milliseconds);
        assert_eq!(read, [Some(1_500), Some(1_500), Some(86_460_000), None, None]);
    }
}
