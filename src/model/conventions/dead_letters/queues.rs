//! Dead letters in a queue, whose headers are a table with no order.

use super::names::{queue_name, routing_key};
use super::{
    CONVENTIONS, Convention, Declared, FailureInfo, OriginKind, Place, is_listed, x_death,
};
use crate::model::conventions::Headers;

/// A move writes these two headers if the origin was known only from where the message was.
/// `ORIGIN` holds only while the message is in the queue that `PARKED_IN` names.
pub const PARKED_IN: &str = "x-brokerscope-parked-in";
pub const ORIGIN: &str = "x-brokerscope-origin";

/// The two spellings in which frameworks note the routing key of the failed delivery.
const ROUTING_KEYS: [&str; 2] = ["x-original-routingKey", "x-original-routing-key"];

fn conventions() -> impl Iterator<Item = &'static Convention> {
    CONVENTIONS.iter().filter(|convention| matches!(convention.origin, OriginKind::Queue))
}

/// The user's conventions count before a framework's headers, and those before the broker's.
pub fn read(declared: &[Declared], headers: &dyn Headers, place: Place) -> Option<FailureInfo> {
    let by_broker = x_death::read(headers);
    let by_user = declared.iter().find_map(|it| it.read_in_queue(headers));
    let by_framework = || conventions().find_map(|it| (it.read)(headers, place));
    let Some(mut failure) = by_user.or_else(by_framework) else { return by_broker };
    if !restore_parked(&mut failure, headers, place)
        && failure.origin.is_none()
        && failure.route.is_none()
    {
        failure.origin = by_broker.as_ref().and_then(|failure| failure.origin.clone());
    }
    let noted = || ROUTING_KEYS.iter().find_map(|name| routing_key(headers.get(name)));
    let in_same_queue = by_broker.filter(|by_broker| by_broker.origin == failure.origin);
    failure.routing_key = failure.routing_key.or_else(noted).or_else(|| in_same_queue?.routing_key);
    Some(failure)
}

/// Gives `failure` the origin that a move to this place recorded. Returns whether there was one.
pub(super) fn restore_parked(
    failure: &mut FailureInfo,
    headers: &dyn Headers,
    place: Place,
) -> bool {
    let is_parked = headers.text(PARKED_IN) == Some(place.queue);
    if is_parked {
        failure.origin = queue_name(headers.text(ORIGIN));
        failure.route = None;
    }
    is_parked
}

/// Whether a header tells of a failure, and so would mislead after a replay.
pub fn describes_failure(declared: &[Declared], name: &str) -> bool {
    let general: [&[&str]; 3] = [&[PARKED_IN, ORIGIN], &ROUTING_KEYS, x_death::HEADERS];
    let mut lists = general.into_iter().chain(conventions().map(|convention| convention.adds));
    lists.any(|patterns| is_listed(patterns, name.as_bytes()))
        || declared.iter().any(|it| !it.is_for_topics() && it.adds(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    fn table(pairs: &[(&str, &str)]) -> Json {
        pairs.iter().copied().collect()
    }

    fn origin(headers: &dyn Headers, holder: &str) -> String {
        let failure = read(&[], headers, Place::in_queue(holder)).unwrap();
        format!("{} {}", failure.origin.as_deref().unwrap_or("?"), failure.cause.unwrap())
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
        assert_eq!(read(&[], &table(&[("x-death", "not a list")]), Place::default()), None);
    }

    #[test]
    fn the_routing_key_is_the_one_that_the_failed_queue_saw() {
        let key =
            |headers: &Json| read(&[], headers, Place::default()).unwrap().routing_key.unwrap();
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
        let failed = [
            ("MT-Reason", "fault"),
            ("MT-Fault-ExceptionType", "Boom"),
            ("MT-Fault-InputAddress", "rabbitmq://h/v/a%20b?bind=true"),
        ];
        assert_eq!(origin(&table(&failed), "parked"), "a b Boom");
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

    #[test]
    fn spring_with_no_stack_trace_gives_its_text_or_at_least_its_origin() {
        let mut headers = json!({"x-original-exchange": "", "x-original-routingKey": "orders"});
        headers["x-exception-message"] = Json::Null;
        assert_eq!(origin(&headers, "errors"), "orders failed");
        headers["x-exception-message"] = json!("no price\nfor 7");
        assert_eq!(origin(&headers, "errors"), "orders no price");
    }

    #[test]
    fn spring_cloud_stream_names_its_group_and_plain_spring_is_not_taken_for_it() {
        let headers = table(&[("x-original-exchange", "shop"), ("x-original-routingKey", "made")]);
        let origin = |queue, exchange, key| {
            read(&[], &headers, Place { queue, exchange, key }).unwrap().origin
        };
        assert_eq!(origin("billing.dlq", "DLX", "billing"), Some("billing".into()));
        assert_eq!(origin("shop.billing.dlq", "own", "shop.billing"), Some("shop.billing".into()));
        assert_eq!(origin("made.dlq", "errors", "made"), None);
        assert_eq!(origin("shop.all.dlq", "DLX", "error.made"), None);
    }
}
