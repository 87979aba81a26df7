//! The `[[broker.route]]` sections. Each error carries its key, relative to the broker's section.

use anyhow::Result;

use super::conventions::Conventions;
use super::error::{invalid, require};
use super::file;
use crate::model::Name;
use crate::model::conventions::Broker;
use crate::model::conventions::calls::built_in;
use crate::model::glob::Glob;
use crate::model::route::{RouteRule, RouteRules};
use crate::model::text::closest;

pub fn resolve(
    sections: Vec<file::Route>,
    discover: Option<bool>,
    conventions: &Conventions,
    broker: Broker,
) -> Result<RouteRules> {
    require!(
        discover != Some(false) || !sections.is_empty(),
        "discover",
        "with no route declared or discovered, nothing would be traced: add a [[broker.route]]"
    );
    let mut rules = RouteRules {
        declared: Vec::new(),
        discover: discover.unwrap_or(false),
        conventions: conventions.for_calls(broker),
        ignored: Vec::new(),
    };
    for (index, route) in sections.into_iter().enumerate() {
        let key = |key: &str| format!("route[{index}].{key}");
        let request = Glob::new(route.request.trim());
        require!(
            !request.pattern().is_empty(),
            key("request"),
            "give an address, or a pattern such as \"orders.*\""
        );
        require!(
            rules.declared.iter().all(|rule| rule.request != request),
            key("request"),
            "{:?} is declared twice: merge the two routes",
            route.request
        );
        let convention = route.convention.map(|typed| convention_named(&typed, &rules, broker));
        rules.declared.push(RouteRule {
            request,
            replies: route.reply.0.iter().map(|reply| Glob::new(reply)).collect(),
            deadline: route.deadline.map(|deadline| deadline.0),
            expect_replies: route.expect_replies.map_or(1, |count| count.0),
            correlation_header: route.correlation_header,
            reply_header: route.reply_header,
            convention: convention.transpose().map_err(|it| invalid!(key("convention"), "{it}"))?,
            requester: route.requester,
            responder: route.responder,
        });
    }
    Ok(rules)
}

/// Ignores case and punctuation, so that "oslo.messaging" and "Spring AMQP" are found.
fn convention_named(typed: &str, rules: &RouteRules, broker: Broker) -> Result<Name, String> {
    let bare = |name: &str| name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
    let all = rules.conventions.iter().chain(built_in()).filter(|it| it.applies_to(broker));
    let names: Vec<&str> = all.map(|convention| &*convention.name).collect();
    if let Some(name) = names.iter().find(|name| bare(name) == bare(typed)) {
        return Ok(Name::from(*name));
    }
    let remedy = match closest(&typed.to_lowercase(), names.iter().copied()) {
        Some(name) => format!("did you mean {name:?}?"),
        None => format!("use one of {}, or define it in a [[convention]]", names.join(", ")),
    };
    Err(format!("there is no convention {typed:?} for {broker}; {remedy}"))
}
