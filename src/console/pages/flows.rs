//! Lists of flows: filtered, or found by an id.

use maud::{Markup, html};
use strum::IntoEnumIterator;

use crate::api::views::{Flow, Flows};
use crate::console::figures::{self, name, name_or_none};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts;
use crate::console::request::{Visit, Visitor, api};
use crate::model::State;
use crate::model::explain::why::is_failed;

const FLOWS_A_PAGE: u32 = 50;
const FILTERS: [&str; 9] = [
    "broker",
    "route",
    "operation",
    "requester",
    "responder",
    "state",
    "since",
    "until",
    "seenSince",
];

pub async fn list(visit: Visit) -> Outcome {
    let found = visit.read::<Flows>(visit.pass_on(page_of(&visit), &FILTERS)).await;
    let is_filtered = FILTERS.iter().any(|filter| visit.get(filter).is_some());
    let if_none = html! {
        @if is_filtered {
            "No stored flow passes these filters. " a href=(Link::to("/flows")) { "Clear them" } "."
        } @else {
            "No flow is stored yet. " a href=(Link::to("/")) { "The overview" } " says what can be seen, and how to see more."
        }
    };
    let content = html! {
        h1 { "Flows" }
        form.filters {
            @if visit.config().brokers.len() > 1 { (parts::field(&visit, "Broker", "broker", "any")) } @else { (parts::hidden(&visit, &["broker"])) }
            (parts::field(&visit, "Route", "route", "any"))
            (parts::field(&visit, "Operation", "operation", "any"))
            @for (label, parameter) in [("Requester", "requester"), ("Responder", "responder"), ("First seen since", "seenSince")] {
                @if visit.get(parameter).is_some() { (parts::field(&visit, label, parameter, "any")) }
            }
            (state_choice(&visit))
            (parts::field(&visit, "Since", "since", "10m, or 06:17"))
            (parts::field(&visit, "Until", "until", "now"))
            button { "Filter" }
        }
        @match &found {
            Ok(found) => (results(&visit, found, if_none)),
            Err(problem) => (parts::problem(Some(problem))),
        }
    };
    Ok(Page::new("/flows", "Flows", content).failing(found.as_ref().err()).into())
}

pub async fn search(visit: Visit) -> Outcome {
    let id = visit.require("q")?.trim().trim_matches(['"', '\'']);
    let found: Flows = visit.read(page_of(&visit).with("anyId", id)).await?;
    if let ([flow], None, false) =
        (&found.flows[..], visit.get("cursor"), found.partial_result.partial)
    {
        return Ok(Link::flow(&flow.id).into());
    }
    let if_none = html! {
        "No stored flow has this as its correlation, message, trace or flow id. The whole id is needed. "
        "A request that was not seen has no flow, and retention removes old ones."
    };
    let content = html! {
        h1 { "Flows with the id " (name(id)) }
        (results(&visit, &found, if_none))
    };
    Ok(Page::new("/flows", "Search", content).into())
}

fn page_of(visit: &Visitor) -> Link {
    visit.pass_on(api(&["rr", "flows"]).with("limit", FLOWS_A_PAGE), &["cursor"])
}

/// The value of a `state` filter that matches every failure.
pub fn any_failure() -> String {
    let failed: Vec<&str> =
        State::iter().filter(|state| is_failed(*state)).map(Into::into).collect();
    failed.join(",")
}

pub fn state_choice(visit: &Visitor) -> Markup {
    let mut choices =
        vec![(String::new(), "Any".to_owned()), (any_failure(), "Any failure".to_owned())];
    choices.extend(State::iter().map(|state| (state.to_string(), figures::words(state))));
    parts::choice(visit, "State", "state", choices)
}

fn results(visit: &Visitor, found: &Flows, if_none: Markup) -> Markup {
    let newest = visit.here().without("cursor");
    html! {
        (parts::partial_result(&found.partial_result))
        @if found.flows.is_empty() { (parts::empty(if_none)) } @else { (table(&found.flows)) }
        @if found.next_cursor.is_none() { (parts::history(&found.history)) }
        nav.pages aria-label="Pages" {
            @if visit.get("cursor").is_some() { a.button href=(newest) { "Newest" } }
            @if let Some(cursor) = &found.next_cursor { a.button href=(newest.clone().with("cursor", cursor)) { "Older" } }
        }
    }
}

pub fn table(flows: &[Flow]) -> Markup {
    let rows = html! {
        @for flow in flows {
            tr {
                td {
                    a href=(Link::flow(&flow.id)) {
                        (figures::exact_time(flow.requested_at.as_ref().or(flow.replied_at.as_ref()).map_or(figures::NONE, String::as_str)))
                    }
                }
                td { (parts::state(flow.state)) }
                td.text {
                    @match &flow.request_address {
                        Some(address) => a href=(Link::route(&flow.broker, address)) { (name(address)) },
                        None => (figures::NONE),
                    }
                    @if let Some(operation) = flow.operation.as_ref().filter(|_| flow.operation != flow.request_address) {
                        " " span.muted { (name(operation)) }
                    }
                }
                td.muted {
                    @if let Some(reason) = flow.reason { (figures::words(reason)) }
                    @else if let Some(error_type) = &flow.error_type { (name(error_type)) }
                }
                td.n { (figures::duration(flow.latency_ms)) }
                td.text.long.id { (name_or_none(flow.correlation_id.as_deref().or(flow.request_message_id.as_deref()))) }
            }
        }
    };
    parts::table(
        "Flows",
        &["Sent", "State", "Route", "Reason", ">Latency", "Correlation or message id"],
        rows,
    )
}
