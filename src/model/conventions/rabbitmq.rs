//! Where a dead letter on RabbitMQ came from and why, by the broker's headers or by a framework's.

use super::stack_trace;
use crate::model::{Name, Timestamp};

const LONGEST_CAUSE: usize = 200;
/// Of a queue's name, and of a routing key.
const LONGEST_NAME: usize = 255;
/// A queue with one of these in its name keeps messages for later, and does no work on them.
const WAITING_WORDS: [&str; 6] = ["delay", "wait", "retry", "dlq", "dead", "park"];

/// A move writes these where the origin was known only by the name of the queue that the message
/// was in. The origin holds only while the message is in the queue that `PARKED_IN` names.
pub const PARKED_IN: &str = "x-brokerscope-parked-in";
pub const ORIGIN: &str = "x-brokerscope-origin";

/// A message's headers, or a table inside them. A header of another type counts as missing.
pub trait Headers {
    fn text(&self, name: &str) -> Option<&str>;

    fn number(&self, name: &str) -> Option<i64>;

    /// The first text in an array.
    fn first_text(&self, name: &str) -> Option<&str>;

    /// The tables in an array.
    fn tables(&self, name: &str) -> Vec<&Self>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureInfo {
    /// The queue that it failed in.
    pub queue: Option<Name>,
    /// The exchange and key that it was sent with, where those are all that was recorded.
    pub route: Option<(Name, Name)>,
    /// The routing key with which it reached that queue.
    pub routing_key: Option<Name>,
    /// The time to live that it had there, in milliseconds, and that the broker removed.
    pub expiration: Option<u64>,
    pub cause: Name,
    /// By the broker's clock, to the second.
    pub at: Option<Timestamp>,
}

impl FailureInfo {
    pub fn is_expiry(&self) -> bool {
        &*self.cause == "expired"
    }
}

/// `holder` is the queue that the message is in.
pub fn read(headers: &impl Headers, holder: &str) -> Option<FailureInfo> {
    let by_broker = by_broker(headers);
    let by_framework = [n_service_bus, mass_transit, eventsource, spring]
        .into_iter()
        .find_map(|read| read(headers, holder));
    let Some(mut failure) = by_framework else { return by_broker };
    if headers.text(PARKED_IN) == Some(holder) {
        failure.queue = name(headers.text(ORIGIN));
    } else if failure.queue.is_none() && failure.route.is_none() {
        failure.queue = by_broker.as_ref().and_then(|failure| failure.queue.clone());
    }
    let key = headers.text("x-original-routingKey").or(headers.text("x-original-routing-key"));
    let in_same_queue = by_broker.filter(|by_broker| by_broker.queue == failure.queue);
    failure.routing_key = routing_key(key).or(in_same_queue.and_then(|it| it.routing_key));
    Some(failure)
}

/// Whether a header tells of a failure, and so would mislead after a replay.
pub fn describes_failure(name: &str) -> bool {
    const NAMES: [&str; 15] = [
        PARKED_IN,
        ORIGIN,
        "x-death",
        "retry-count",
        "x-original-exchange",
        "x-original-routingKey",
        "x-original-routing-key",
        "x-last-retry-at",
        "MT-Reason",
        "MT-Redelivery-Count",
        "NServiceBus.FailedQ",
        "NServiceBus.TimeOfFailure",
        "NServiceBus.Retries",
        "NServiceBus.Retries.Timestamp",
        "NServiceBus.FLRetries",
    ];
    const PREFIXES: [&str; 6] = [
        "x-first-death-",
        "x-last-death-",
        "x-exception-",
        "x-dlq-",
        "MT-Fault-",
        "NServiceBus.ExceptionInfo.",
    ];
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn routing_key(text: Option<&str>) -> Option<Name> {
    text.filter(|text| text.len() <= LONGEST_NAME).map(Name::from)
}

fn name(text: Option<&str>) -> Option<Name> {
    routing_key(text).filter(|name| !name.is_empty())
}

fn failure(queue: Option<&str>, cause: &str) -> FailureInfo {
    FailureInfo {
        queue: name(queue),
        cause: cause[..cause.floor_char_boundary(LONGEST_CAUSE)].into(),
        ..FailureInfo::default()
    }
}

/// Entries are newest first. A delay queue's may lie before or behind that of the work queue, so a
/// consumer's refusal is looked for first. Among expiries, a message's last is where it was awaited.
fn by_broker(headers: &impl Headers) -> Option<FailureInfo> {
    let deaths = headers.tables("x-death");
    let entry = deaths.iter().min_by_key(|entry| match entry.text("reason") {
        Some("rejected" | "delivery_limit") => 0,
        Some("maxlen") => 1,
        _ if !is_named_for_waiting(entry.text("queue").unwrap_or_default()) => 2,
        _ => 3,
    })?;
    Some(FailureInfo {
        at: entry.number("time").map(Timestamp::from_seconds),
        routing_key: routing_key(entry.first_text("routing-keys")),
        expiration: entry.text("original-expiration").and_then(|millis| millis.parse().ok()),
        ..failure(entry.text("queue"), entry.text("reason").unwrap_or("unknown"))
    })
}

fn is_named_for_waiting(queue: &str) -> bool {
    let queue = queue.to_ascii_lowercase();
    WAITING_WORDS.iter().any(|word| queue.contains(word))
}

fn n_service_bus(headers: &impl Headers, _: &str) -> Option<FailureInfo> {
    let cause = headers.text("NServiceBus.ExceptionInfo.ExceptionType").unwrap_or("failed");
    Some(failure(Some(headers.text("NServiceBus.FailedQ")?), cause))
}

fn mass_transit(headers: &impl Headers, holder: &str) -> Option<FailureInfo> {
    let reason = headers.text("MT-Reason")?;
    let cause = headers.text("MT-Fault-ExceptionType").unwrap_or(if reason == "dead-letter" {
        "skipped"
    } else {
        reason
    });
    let addressed = headers
        .text("MT-Fault-InputAddress")
        .and_then(|address| address.split('?').next()?.rsplit('/').next());
    let addressed =
        addressed.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
    let by_name = || holder.strip_suffix("_error").or(holder.strip_suffix("_skipped"));
    Some(failure(addressed.as_deref().or_else(by_name), cause))
}

fn eventsource(headers: &impl Headers, holder: &str) -> Option<FailureInfo> {
    let cause =
        headers.text("x-dlq-error-type").or(headers.text("x-dlq-reason").map(|_| "failed"))?;
    Some(failure(holder.strip_suffix(".dlq"), cause))
}

/// The outermost exception is always the listener container's own.
fn spring(headers: &impl Headers, _: &str) -> Option<FailureInfo> {
    let trace = headers
        .text("x-exception-stacktrace")
        .or(headers.text("x-exception-message").map(|_| "failed"))?;
    let class = stack_trace::root_cause(trace).unwrap_or(stack_trace::class(trace));
    Some(match (headers.text("x-original-exchange"), headers.text("x-original-routingKey")) {
        (Some(""), key) => failure(key, class),
        (Some(exchange), key) => FailureInfo {
            route: Some((exchange.into(), key.unwrap_or_default().into())),
            ..failure(None, class)
        },
        (None, _) => failure(None, class),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    impl Headers for Json {
        fn text(&self, name: &str) -> Option<&str> {
            self[name].as_str()
        }

        fn number(&self, name: &str) -> Option<i64> {
            self[name].as_i64()
        }

        fn first_text(&self, name: &str) -> Option<&str> {
            self[name][0].as_str()
        }

        fn tables(&self, name: &str) -> Vec<&Self> {
            self[name].as_array().into_iter().flatten().collect()
        }
    }

    fn table(pairs: &[(&str, &str)]) -> Json {
        pairs.iter().copied().collect()
    }

    fn origin(headers: &impl Headers, holder: &str) -> String {
        let failure = read(headers, holder).unwrap();
        format!("{} {}", failure.queue.as_deref().unwrap_or("?"), failure.cause)
    }

    #[test]
    fn the_queue_that_failed_is_not_the_delay_queue_that_came_after_it() {
        let with_deaths = |deaths: &[(&str, &str)]| {
            let entries =
                deaths.iter().map(|(queue, reason)| json!({"queue": queue, "reason": reason}));
            origin(&json!({"x-death": entries.collect::<Json>()}), "dlq")
        };
        assert_eq!(with_deaths(&[("wait", "expired"), ("work", "rejected")]), "work rejected");
        assert_eq!(
            with_deaths(&[("work", "delivery_limit"), ("delay", "expired")]),
            "work delivery_limit"
        );
        assert_eq!(with_deaths(&[("wait", "expired"), ("work", "maxlen")]), "work maxlen");
        assert_eq!(with_deaths(&[("mail", "expired"), ("later", "expired")]), "mail expired");
        assert_eq!(with_deaths(&[("mail.retry", "expired"), ("mail", "expired")]), "mail expired");
        assert_eq!(read(&table(&[("x-death", "not a list")]), "dlq"), None);
    }

    #[test]
    fn the_routing_key_is_the_one_that_the_failed_queue_saw() {
        let key = |headers: &Json| read(headers, "dlq").unwrap().routing_key.unwrap();
        let mut headers = json!({"x-death": [
            {"queue": "wait", "reason": "expired", "routing-keys": ["wait"]},
            {"queue": "work", "reason": "rejected", "routing-keys": ["order.made", "cc"]},
        ]});
        assert_eq!(&*key(&headers), "order.made");
        headers["x-exception-message"] = json!("boom");
        headers["x-original-routingKey"] = json!("by.spring");
        assert_eq!(&*key(&headers), "by.spring");
    }

    #[test]
    fn a_parked_message_keeps_its_origin_only_where_it_was_parked() {
        let parked = table(&[("MT-Reason", "fault"), (PARKED_IN, "a_error"), (ORIGIN, "orders")]);
        assert_eq!(origin(&parked, "a_error"), "orders fault");
        assert_eq!(origin(&parked, "b_error"), "b fault");
    }

    #[test]
    fn each_framework_names_its_queue_and_its_exception() {
        let trace = "org.Wrapper: outer\n\tat a\nCaused by: java.io.IOException: x\nCaused by: com.shop.NoStock\n\tat b";
        let spring = [
            ("x-exception-stacktrace", trace),
            ("x-original-exchange", ""),
            ("x-original-routingKey", "orders"),
        ];
        assert_eq!(origin(&table(&spring), "errors"), "orders com.shop.NoStock");
        let fault = [
            ("MT-Reason", "fault"),
            ("MT-Fault-ExceptionType", "Boom"),
            ("MT-Fault-InputAddress", "rabbitmq://h/v/a%20b?bind=true"),
        ];
        assert_eq!(origin(&table(&fault), "parked"), "a b Boom");
        assert_eq!(
            origin(&table(&[("MT-Reason", "dead-letter")]), "orders_skipped"),
            "orders skipped"
        );
        assert_eq!(origin(&table(&[("NServiceBus.FailedQ", "Sales")]), "error"), "Sales failed");
        assert_eq!(
            origin(&table(&[("x-dlq-error-type", "KeyError")]), "events.billing.dlq"),
            "events.billing KeyError"
        );
    }
}
