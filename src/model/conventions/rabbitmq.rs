//! Where a dead letter on RabbitMQ came from and why, by the broker's headers or by a framework's.

use super::stack_trace;
use crate::model::{Micros, Name};

const LONGEST_CAUSE: usize = 200;
const LONGEST_QUEUE: usize = 255;

/// A message's headers, or a table inside them. A header of another type counts as missing.
pub trait Headers {
    fn text(&self, name: &str) -> Option<&str>;

    fn number(&self, name: &str) -> Option<i64>;

    /// The tables in an array.
    fn tables(&self, name: &str) -> Vec<&Self>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureInfo {
    /// The queue that it failed in.
    pub queue: Option<Name>,
    /// The exchange and key that it was sent with, where those are all that was recorded.
    pub route: Option<(Name, Name)>,
    pub cause: Name,
    /// By the broker's clock, to the second.
    pub at: Option<Micros>,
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
    if failure.queue.is_none() && failure.route.is_none() {
        failure.queue = by_broker.and_then(|failure| failure.queue);
    }
    Some(failure)
}

/// Whether a header tells of a failure, and so would mislead after a replay.
pub fn describes_failure(name: &str) -> bool {
    const NAMES: [&str; 12] = [
        "x-death",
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

fn failure(queue: Option<&str>, cause: &str) -> FailureInfo {
    let queue = queue.filter(|name| (1..=LONGEST_QUEUE).contains(&name.len())).map(Name::from);
    FailureInfo {
        queue,
        cause: cause[..cause.floor_char_boundary(LONGEST_CAUSE)].into(),
        ..FailureInfo::default()
    }
}

/// The newest entry may be that of a delay queue, so a consumer's refusal is looked for first.
fn by_broker(headers: &impl Headers) -> Option<FailureInfo> {
    let deaths = headers.tables("x-death");
    let entries = || deaths.iter();
    let refusal =
        entries().find(|entry| matches!(entry.text("reason"), Some("rejected" | "delivery_limit")));
    let first =
        || entries().find(|entry| entry.text("queue") == headers.text("x-first-death-queue"));
    let entry = refusal.or_else(first).or_else(|| entries().next_back())?;
    let at = entry.number("time").map(Micros::seconds);
    Some(FailureInfo {
        at,
        ..failure(entry.text("queue"), entry.text("reason").unwrap_or("unknown"))
    })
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
        assert_eq!(read(&table(&[("x-death", "not a list")]), "dlq"), None);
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
