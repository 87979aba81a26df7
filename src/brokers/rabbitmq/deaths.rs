//! Where a dead letter came from and why, by the broker's headers or by a framework's.

use lapin::types::{AMQPValue, FieldTable};

use super::headers::{list, number, text};
use crate::model::conventions::stack_trace;
use crate::model::{Micros, Name};

const LONGEST_CAUSE: usize = 200;
const LONGEST_QUEUE: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Death {
    /// The queue that it failed in.
    pub queue: Option<Name>,
    /// The exchange and key that it was sent with, where those are all that was recorded.
    pub route: Option<(Name, Name)>,
    pub cause: Name,
    /// By the broker's clock, to the second.
    pub at: Option<Micros>,
}

impl Death {
    pub fn is_expiry(&self) -> bool {
        &*self.cause == "expired"
    }
}

/// `holder` is the queue that the message is in.
pub fn read(headers: &FieldTable, holder: &str) -> Option<Death> {
    let by_broker = by_broker(headers);
    let by_framework = [n_service_bus, mass_transit, eventsource, spring]
        .into_iter()
        .find_map(|read| read(headers, holder));
    let Some(mut death) = by_framework else { return by_broker };
    if death.queue.is_none() && death.route.is_none() {
        death.queue = by_broker.and_then(|death| death.queue);
    }
    Some(death)
}

/// Whether a header tells of a failure, and so would mislead after a replay.
pub fn tells_of_failure(name: &str) -> bool {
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

fn death(queue: Option<&str>, cause: &str) -> Death {
    let queue = queue.filter(|name| (1..=LONGEST_QUEUE).contains(&name.len())).map(Name::from);
    Death {
        queue,
        cause: cause[..cause.floor_char_boundary(LONGEST_CAUSE)].into(),
        ..Death::default()
    }
}

/// The newest entry may be that of a delay queue, so a consumer's refusal is looked for first.
fn by_broker(headers: &FieldTable) -> Option<Death> {
    let entries = || list(headers, "x-death").iter().filter_map(AMQPValue::as_field_table);
    let refusal = entries()
        .find(|entry| matches!(text(entry, "reason"), Some("rejected" | "delivery_limit")));
    let first =
        || entries().find(|entry| text(entry, "queue") == text(headers, "x-first-death-queue"));
    let entry = refusal.or_else(first).or_else(|| entries().next_back())?;
    let at = number(entry, "time").map(Micros::seconds);
    Some(Death { at, ..death(text(entry, "queue"), text(entry, "reason").unwrap_or("unknown")) })
}

fn n_service_bus(headers: &FieldTable, _: &str) -> Option<Death> {
    let cause = text(headers, "NServiceBus.ExceptionInfo.ExceptionType").unwrap_or("failed");
    Some(death(Some(text(headers, "NServiceBus.FailedQ")?), cause))
}

fn mass_transit(headers: &FieldTable, holder: &str) -> Option<Death> {
    let reason = text(headers, "MT-Reason")?;
    let cause = text(headers, "MT-Fault-ExceptionType").unwrap_or(if reason == "dead-letter" {
        "skipped"
    } else {
        reason
    });
    let addressed = text(headers, "MT-Fault-InputAddress")
        .and_then(|address| address.split('?').next()?.rsplit('/').next());
    let addressed =
        addressed.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
    let by_name = || holder.strip_suffix("_error").or(holder.strip_suffix("_skipped"));
    Some(death(addressed.as_deref().or_else(by_name), cause))
}

fn eventsource(headers: &FieldTable, holder: &str) -> Option<Death> {
    let cause =
        text(headers, "x-dlq-error-type").or(text(headers, "x-dlq-reason").map(|_| "failed"))?;
    Some(death(holder.strip_suffix(".dlq"), cause))
}

/// The outermost exception is always the listener container's own.
fn spring(headers: &FieldTable, _: &str) -> Option<Death> {
    let trace = text(headers, "x-exception-stacktrace")
        .or(text(headers, "x-exception-message").map(|_| "failed"))?;
    let class = stack_trace::root_cause(trace).unwrap_or(stack_trace::class(trace));
    Some(match (text(headers, "x-original-exchange"), text(headers, "x-original-routingKey")) {
        (Some(""), key) => death(key, class),
        (Some(exchange), key) => Death {
            route: Some((exchange.into(), key.unwrap_or_default().into())),
            ..death(None, class)
        },
        (None, _) => death(None, class),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(pairs: &[(&str, &str)]) -> FieldTable {
        let entries = pairs
            .iter()
            .map(|(key, value)| ((*key).into(), AMQPValue::LongString((*value).into())));
        entries.collect::<std::collections::BTreeMap<_, _>>().into()
    }

    fn origin(headers: &FieldTable, holder: &str) -> String {
        let death = read(headers, holder).unwrap();
        format!("{} {}", death.queue.as_deref().unwrap_or("?"), death.cause)
    }

    #[test]
    fn the_queue_that_failed_is_not_the_delay_queue_that_came_after_it() {
        let with_deaths = |deaths: &[(&str, &str)]| {
            let entries = deaths.iter().map(|(queue, reason)| {
                AMQPValue::FieldTable(table(&[("queue", queue), ("reason", reason)]))
            });
            let mut headers = FieldTable::default();
            headers.insert(
                "x-death".into(),
                AMQPValue::FieldArray(entries.collect::<Vec<_>>().into()),
            );
            origin(&headers, "dlq")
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
