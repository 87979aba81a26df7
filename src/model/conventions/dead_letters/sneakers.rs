//! Sneakers and Kicks, whose `Maxretry` handler publishes a failed message to `<queue>-error`.
//!
//! The handler describes the failure and the original's properties in JSON. Recent versions put
//! that in the header `retry_info`. Older ones put it in the body, with the original in base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value as Json;

use super::envelopes::{self, Envelope, UNREADABLE, Unwrapped};
use super::names::queue_name;
use super::{Convention, FAILED, FailureInfo, OriginKind, values};
use crate::model::conventions::HeaderValue;

pub const CONVENTION: Convention = Convention {
    read: |_, _| None,
    adds: &[],
    // `<queue>-error` is found as the parking queue of a retry loop.
    holders: &[],
    origin: OriginKind::Envelope(unwrap),
};

fn unwrap(envelope: &Envelope) -> Option<Unwrapped> {
    let in_header = envelope.headers.get("retry_info").and_then(HeaderValue::bytes);
    let in_body = Some(envelope.body).filter(|body| body.starts_with(br#"{"error":"#));
    let log: Json = serde_json::from_slice(in_header.or(in_body)?).ok()?;
    // A message that has been given up before has a list, with the latest failure first.
    let latest = log.get(0).unwrap_or(&log);
    latest["num_attempts"].as_u64()?;
    let body = match in_header {
        Some(_) => Ok(envelope.body.to_vec()),
        None => BASE64_STANDARD.decode(latest["payload"].as_str()?.replace('\n', "")),
    };

    let properties = &latest["properties"];
    // Several queues may share an error queue, so the retries' own record counts first.
    let mut deaths = properties["headers"]["x-death"].as_array().into_iter().flatten();
    let rejection = deaths.find(|death| death["reason"] == "rejected");
    let queue = rejection.and_then(|death| death["queue"].as_str());
    let queue = queue.or(envelope.place.queue.strip_suffix("-error"));
    let cause = latest["error_class"].as_str().or(latest["error"].as_str());
    let failure = FailureInfo {
        failed_at: latest["failed_at"].as_str().map(HeaderValue::Text).and_then(values::time),
        ..FailureInfo::new(queue_name(queue), cause.and_then(values::first_line).or(Some(FAILED)))
            .with_text(latest["error_message"].as_str())
    };
    let original = body
        .or(Err(UNREADABLE))
        .and_then(|body| envelopes::message(properties, &body, envelopes::plain_value));
    Some(Unwrapped { failure, original, keeps_headers: properties.is_object() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::conventions::dead_letters::Place;

    fn told(headers: &Json, body: &str) -> Option<String> {
        let place = Place::in_queue("thumbs-error");
        let Unwrapped { failure, original, .. } =
            unwrap(&Envelope { headers, kind: None, body: body.as_bytes(), place })?;
        Some(format!("{} {} {}", failure.origin?, failure.cause?, original.unwrap().body?))
    }

    #[test]
    fn both_forms_give_the_queue_the_error_and_the_body() {
        let old = r#"{"error":"reject","num_attempts":6,"payload":"cGlj\ndHVyZQ==\n"}"#;
        assert_eq!(told(&Json::Null, old).unwrap(), "thumbs reject picture");
        let deaths =
            json!([{"queue": "w", "reason": "expired"}, {"queue": "crops", "reason": "rejected"}]);
        let info = json!([{"error_class": "IOError", "num_attempts": 6, "properties": {"headers": {"x-death": deaths}}}]);
        let headers = json!({"retry_info": info.to_string()});
        assert_eq!(told(&headers, "picture").unwrap(), "crops IOError picture");
    }

    #[test]
    fn an_applications_own_error_is_no_envelope() {
        assert_eq!(told(&Json::Null, r#"{"error":"none","payload":"cGlj"}"#), None);
        assert_eq!(told(&json!({"retry_info": "3"}), "picture"), None);
    }
}
