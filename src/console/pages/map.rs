//! Who calls whom: a picture of the services and routes, and the same calls as a table.

use maud::{Markup, html};

use super::map_links::{flows_of, operation_of};
use super::map_picture::UNKNOWN;
use super::{flows, map_picture, trends};
use crate::api::map::{MapCall, ServiceMap};
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts;
use crate::console::request::{Visit, Visitor, api};

/// More calls than this cannot be told apart in one picture.
const CALLS_A_PAGE: usize = 60;

pub async fn show(visit: Visit) -> Outcome {
    let target = visit
        .pass_on(api(&["rr", "map"]), &["broker", "route"])
        .with("window", trends::window(&visit));
    let ServiceMap { mut calls, left_out, partial_result, .. } = visit.read(target).await?;
    let has_any = !calls.is_empty();
    calls.retain(|it| {
        let names = [&it.requester, &it.operation, &it.responder].into_iter().flatten();
        names.chain([&it.request_address]).any(|name| parts::is_named(&visit, name))
    });
    let (shown, pages) = parts::paginate(&visit, &calls, CALLS_A_PAGE)?;
    let content = html! {
        div.heading { h1 { "Who calls whom" } (trends::window_switch(&visit)) }
        div.heading {
            (parts::name_filter(&visit, &["window", "broker", "route"]))
            @if let Some(route) = visit.get("route") {
                span { "Only " (name(route)) ". " a href=(visit.here().without("route").without("broker")) { "Show every route" } }
            }
        }
        section {
            (parts::partial_result(&partial_result))
            @if !shown.is_empty() {
                (map_picture::draw(&visit, shown))
                p.muted { "The rates are of the requests that were seen. A click leads to the flows." }
                (table(&visit, shown))
            } @else if has_any {
                (parts::empty(html! { "No service, route or operation has such a name." }))
            } @else {
                (parts::empty(html! { "No request was seen in this time. " a href=(Link::to("/")) { "The overview" } " says how to see more." }))
            }
            (pages)
            @if left_out > 0 { p.muted { (figures::counted(left_out as u64, "quieter call")) " left out; a route's page leads to its own." } }
        }
    };
    Ok(Page::new("/map", "Who calls whom", content).refreshed_every(10).into())
}

fn table(visit: &Visitor, calls: &[MapCall]) -> Markup {
    let service = |service: &Option<String>| html! { @match service { Some(it) => (name(it)), None => span.muted { (UNKNOWN) } } };
    let rows = html! {
        @for call in calls {
            @let services = [("requester", call.requester.as_deref()), ("responder", call.responder.as_deref())];
            @let own_flows = flows_of(visit, operation_of(call).into_iter().chain(services));
            tr {
                td.text { (service(&call.requester)) }
                td.text {
                    a href=(visit.pass_on(Link::route(&call.broker, &call.request_address), &["window"])) { (name(&call.request_address)) }
                    @if let Some(operation) = &call.operation { " " span.muted { (name(operation)) } }
                }
                td.text { (service(&call.responder)) }
                td.n { a href=(own_flows) { (figures::count(call.flows)) } }
                td.n { (figures::rate(Some(call.per_second))) }
                td.n {
                    @if call.failed == 0 { "0" } @else { a href=(own_flows.clone().with("state", flows::any_failure())) { (figures::count(call.failed)) } }
                }
                td.n { (figures::count(call.unknown)) }
                td { (figures::coverage(&call.coverage)) }
            }
        }
    };
    let headings = [
        "Requester",
        "Route and operation",
        "Responder",
        ">Flows",
        ">A second",
        ">Failed",
        ">Unknown",
        "Of the route",
    ];
    parts::table("Calls", &headings, rows)
}
