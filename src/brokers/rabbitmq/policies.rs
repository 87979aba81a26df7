//! Works out a queue's effective settings from its arguments, the policies and the operator
//! policies.
//!
//! The management API reports these settings seconds late, and for a classic queue it names no
//! operator policy. Where more than one policy may be in force, the strictest settings are used.

use serde::Deserialize;
use serde_json::Value as Json;

use super::catalog::{Definition, Queue, or_default};
use crate::brokers::rabbitmq::settings::{DeadLetterRoute, Settings};
use crate::model::Name;

const DEFAULT_DELIVERY_LIMIT: u64 = 20;
/// The broker passes over a policy that has a key which the queue's type does not support.
const STREAM_KEYS: [&str; 6] = [
    "max-age",
    "stream-max-segment-size-bytes",
    "stream-filter-size-bytes",
    "initial-cluster-size",
    "selector-fields",
    "selector-field-max-bytes",
];
const QUORUM_KEYS: [&str; 5] = [
    "delivery-limit",
    "dead-letter-strategy",
    "max-in-memory-length",
    "max-in-memory-bytes",
    "target-group-size",
];
const CLASSIC_KEYS: [&str; 8] = [
    "max-priority",
    "queue-mode",
    "queue-master-locator",
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub name: String,
    pub pattern: String,
    #[serde(rename = "apply-to")]
    pub apply_to: String,
    pub priority: i64,
    #[serde(deserialize_with = "or_default")]
    pub definition: Definition,
}

impl Policy {
    /// `kind` is a queue's type, or "exchange".
    fn fits(&self, kind: &str) -> bool {
        let has_any = |keys: &[&str]| keys.iter().any(|key| self.definition.contains_key(*key));
        let is_supported = match kind {
            "classic" => !has_any(&STREAM_KEYS) && !has_any(&QUORUM_KEYS),
            "quorum" => !has_any(&STREAM_KEYS) && !has_any(&CLASSIC_KEYS),
            _ => true,
        };
        is_supported
            && match &*self.apply_to {
                "exchanges" => kind == "exchange",
                "queues" => kind != "exchange",
                "classic_queues" => kind == "classic",
                "quorum_queues" => kind == "quorum",
                "streams" => kind == "stream",
                _ => true,
            }
    }

    /// Whether the pattern matches `name`. Returns `None` if the pattern uses syntax that only the
    /// broker's matcher knows.
    fn matches(&self, name: &str) -> Option<bool> {
        fancy_regex::Regex::new(&self.pattern).ok()?.is_match(name).ok()
    }
}

/// Each policy that may be in force, and `None` if there may be no policy. There are several
/// candidates on a tie, or with a pattern that cannot be read. `named` is the policy that the
/// broker reports.
pub fn candidates<'a>(
    policies: &'a [Policy],
    name: &str,
    kind: &str,
    named: Option<&str>,
) -> Vec<Option<&'a Policy>> {
    if let Some(policy) = policies.iter().find(|policy| Some(&*policy.name) == named) {
        return vec![Some(policy)];
    }
    let fitting = policies.iter().filter(|policy| policy.fits(kind));
    let matching: Vec<_> = fitting
        .map(|policy| (policy, policy.matches(name)))
        .filter(|(_, matches)| *matches != Some(false))
        .collect();
    let certain = matching.iter().filter(|(_, matches)| matches.is_some());
    let highest = certain.map(|(policy, _)| policy.priority).max();
    let mut found: Vec<_> = matching
        .iter()
        .filter(|(policy, _)| Some(policy.priority) >= highest)
        .map(|(policy, _)| Some(*policy))
        .collect();
    if highest.is_none() {
        found.push(None);
    }
    found
}

/// The policies of one virtual host.
#[derive(Debug, Default)]
pub struct Policies {
    pub users: Vec<Policy>,
    pub operators: Vec<Policy>,
    /// From RabbitMQ 4.0 a quorum queue has a delivery limit unless a negative one lifts it.
    pub has_default_delivery_limit: bool,
}

impl Policies {
    pub fn settings(&self, queue: &Queue) -> Settings {
        if queue.is_stream() {
            return Settings::default();
        }
        let of = |policies, named| candidates(policies, &queue.name, &queue.r#type, named);
        let operators = of(&self.operators, queue.operator_policy.as_deref());
        let mut possible = Vec::new();
        for user in of(&self.users, queue.policy.as_deref()) {
            possible.extend(operators.iter().map(|operator| self.under(queue, user, *operator)));
        }
        possible.into_iter().reduce(Settings::strictest).unwrap_or_default()
    }

    fn under(&self, queue: &Queue, user: Option<&Policy>, operator: Option<&Policy>) -> Settings {
        let by_policy = |key: &str| {
            let values = [operator, user].map(|policy| policy?.definition.get(key));
            values.into_iter().flatten()
        };
        let values = |key: &str| queue.argument(key).into_iter().chain(by_policy(key));
        let lowest = |key: &str| values(key).filter_map(Json::as_u64).min();
        let text = |key: &str| values(key).next().and_then(Json::as_str).map(Name::from);
        let overflow = match queue.is_classic() {
            true => values("overflow").next(),
            false => by_policy("overflow").next().or(queue.argument("overflow")),
        };
        let has_negative_limit = values("delivery-limit").any(|limit| limit.as_i64() < Some(0));
        let delivery_limit = match (self.has_default_delivery_limit, has_negative_limit) {
            _ if queue.is_classic() => None,
            (true, false) => lowest("delivery-limit").or(Some(DEFAULT_DELIVERY_LIMIT)),
            // Before 4.0 a negative limit discards a message at its first return.
            (false, true) => Some(0),
            (true, true) | (false, false) => lowest("delivery-limit"),
        };
        Settings {
            message_ttl: lowest("message-ttl"),
            expires: lowest("expires"),
            max_length: lowest("max-length"),
            max_bytes: lowest("max-length-bytes"),
            rejects_publish: overflow.is_some_and(|overflow| overflow == "reject-publish"),
            dead_letter: text("dead-letter-exchange").map(|exchange| DeadLetterRoute {
                exchange,
                routing_key: text("dead-letter-routing-key"),
            }),
            delivery_limit,
            delays_returns: !queue.is_classic()
                && values("delayed-retry-type").any(|kind| kind != "disabled"),
        }
    }

    /// The alternate exchange that a policy gives an exchange.
    pub fn alternate_exchange(&self, exchange: &str, named: Option<&str>) -> Option<Name> {
        let policy = (*candidates(&self.users, exchange, "exchange", named).first()?)?;
        policy.definition.get("alternate-exchange")?.as_str().map(Name::from)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(queue: Json, users: Json, operators: Json, is_4: bool) -> Settings {
        let policies = Policies {
            users: serde_json::from_value(users).unwrap(),
            operators: serde_json::from_value(operators).unwrap(),
            has_default_delivery_limit: is_4,
        };
        policies.settings(&serde_json::from_value(queue).unwrap())
    }

    fn queue(kind: &str, arguments: Json) -> Json {
        json!({"name": "shop.work", "type": kind, "arguments": arguments})
    }

    fn for_all(definition: Json) -> Json {
        json!([{"pattern": "", "definition": definition}])
    }

    #[test]
    fn the_lowest_limit_holds_and_the_argument_names_the_dead_letter_exchange() {
        let found = settings(
            queue("classic", json!({"x-max-length": 9, "x-dead-letter-exchange": "own"})),
            for_all(json!({"max-length": 7, "message-ttl": 5, "dead-letter-exchange": "other"})),
            for_all(json!({"max-length": 3, "message-ttl": 8})),
            true,
        );
        assert_eq!((found.max_length, found.message_ttl), (Some(3), Some(5)));
        assert_eq!(&*found.dead_letter.unwrap().exchange, "own");
    }

    #[test]
    fn a_policys_overflow_beats_the_argument_only_on_a_quorum_queue() {
        for (kind, rejects) in [("classic", true), ("quorum", false)] {
            let queue = queue(kind, json!({"x-overflow": "reject-publish"}));
            let found = settings(queue, for_all(json!({"overflow": "drop-head"})), json!([]), true);
            assert_eq!(found.rejects_publish, rejects, "{kind}");
        }
    }

    #[test]
    fn only_the_highest_policy_that_fits_counts_and_doubt_gives_the_lowest_limit() {
        let limit = |others: Json| {
            let mut all =
                vec![json!({"pattern": "work", "priority": 1, "definition": {"max-length": 50}})];
            all.extend(others.as_array().unwrap().iter().cloned());
            settings(queue("classic", json!({})), json!([]), all.into(), true).max_length
        };
        let other = |pattern: &str, priority: i64, length: u64| json!([{"pattern": pattern, "priority": priority, "definition": {"max-length": length}}]);
        assert_eq!(limit(other("", 0, 5)), Some(50));
        assert_eq!(limit(other("^(?!amq)", 2, 500)), Some(500));
        assert_eq!(limit(other("^work", 2, 500)), Some(50));
        assert_eq!(limit(other("", 1, 5)), Some(5));
        assert_eq!(limit(other("(", 2, 5)), Some(5));
        assert_eq!(limit(other("(", 2, 500)), Some(50));
        for unfit in [
            json!({"priority": 2, "apply-to": "quorum_queues", "definition": {"max-length": 500}}),
            json!({"priority": 2, "definition": {"delivery-limit": 5}}),
        ] {
            assert_eq!(limit(json!([unfit])), Some(50));
        }
    }

    #[test]
    fn a_delivery_limit_is_read_as_each_version_does() {
        for (argument, policy, on_3, on_4) in [
            (None, None, None, Some(20)),
            (Some(-1), None, Some(0), None),
            (None, Some(-1), Some(0), None),
            (Some(5), Some(-1), Some(0), Some(5)),
            (Some(50), Some(30), Some(30), Some(30)),
        ] {
            let table = |key: &str, limit: Option<i64>| {
                limit.map_or(json!({}), |limit| json!({key: limit}))
            };
            let limit = |is_4| {
                let queue = queue("quorum", table("x-delivery-limit", argument));
                let users = for_all(table("delivery-limit", policy));
                settings(queue, users, json!([]), is_4).delivery_limit
            };
            assert_eq!((limit(false), limit(true)), (on_3, on_4), "{argument:?} {policy:?}");
        }
    }
}
