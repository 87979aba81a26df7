//! Starting and stopping timed taps.

use axum::http::Method;
use maud::{Markup, html};

use crate::api::Problem;
use crate::api::views::{Broker, Tap, TapRequest, Taps};
use crate::console::figures::{self, name, sentence};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};
use crate::model::glob::Glob;

const LENGTHS: [(&str, &str); 4] =
    [("1m", "1 minute"), ("10m", "10 minutes"), ("30m", "30 minutes"), ("2h", "2 hours")];

/// The tap controls for one route, or for all if `route` is `None`. Empty if the broker needs no
/// tap.
pub fn card(visit: &Visitor, broker: &Broker, route: Option<&str>, taps: &Taps) -> Markup {
    let Some(cost) = &broker.tap_cost else { return html! {} };
    let covers = |tap: &Tap, route| Glob::new(&tap.route).matches(route);
    let running = taps
        .taps
        .iter()
        .filter(|tap| tap.broker == broker.name && route.is_none_or(|it| covers(tap, it)));
    let running: Vec<&Tap> = running.collect();
    let action = |path, tapped: &str| {
        let link =
            Link::to(path).with("broker", &broker.name).with("tap", tapped).maybe("route", route);
        visit.pass_on(link, &["window"])
    };
    let form = html! {
        form.filters method="post" action=(action("/taps/start", route.unwrap_or("*"))) {
            label {
                "For"
                select name="for" { @for (value, words) in LENGTHS { option value=(value) selected[value == "10m"] { (words) } } }
            }
            button.primary { @if route.is_some() { "Tap this route" } @else { "Tap every route" } }
        }
    };
    html! {
        section.card.tap {
            h2 { "See every request" @if route.is_none() { " on " (name(&broker.name)) } }
            p.muted { "What it costs: " (sentence(cost)) "." }
            div.stack {
                @for tap in &running {
                    div.row data-key=(tap.route) {
                        @if tap.in_place { (parts::badge(Tone::Good, "In place")) } @else { (parts::badge(Tone::Warn, "Not in place")) }
                        span {
                            @if tap.route == "*" { "Every route" } @else { (name(&tap.route)) }
                            " is tapped until "
                            @match &tap.until { Some(until) => (figures::time(until)), None => "the agent stops" }
                            "."
                        }
                        @if visit.may_change() {
                            form method="post" action=(action("/taps/stop", &tap.route)) {
                                @if route.is_none_or(|route| route == tap.route) {
                                    button { "Stop this tap" }
                                } @else {
                                    details {
                                        summary { "Stop this tap…" }
                                        div.row { "It covers other routes too. Stop it for all of them?" button { "Stop it for all" } }
                                    }
                                }
                            }
                        }
                    }
                }
            }
            @if running.iter().all(|tap| tap.until.is_some()) { (parts::for_admins(visit, form)) }
        }
    }
}

pub async fn start(visit: Visit) -> Outcome {
    let request = TapRequest {
        route: visit.require("tap")?.to_owned(),
        r#for: visit.require("for")?.to_owned(),
        broker: visit.get("broker").map(str::to_owned),
    };
    back(&visit, visit.change(Method::POST, api(&["taps"]), request).await).await
}

pub async fn stop(visit: Visit) -> Outcome {
    let target = visit.pass_on(api(&["taps"]), &["broker"]).with("route", visit.require("tap")?);
    back(&visit, visit.change(Method::DELETE, target, ()).await).await
}

/// Returns to the page that has the form, or shows the form again with what went wrong.
async fn back(visit: &Visitor, changed: Result<Taps, Problem>) -> Outcome {
    let page = match visit.get("route") {
        Some(_) => visit.pass_on(Link::to("/route"), &["broker", "route", "window"]),
        None => visit.pass_on(Link::to("/"), &["window"]),
    };
    let Err(problem) = changed else { return Ok(page.into()) };
    let (broker, _) = visit.broker().await?;
    let taps = visit.read(api(&["taps"]).with("broker", &broker.name)).await.unwrap_or_default();
    let content = html! {
        div.heading { h1 { "Taps" } a.button href=(page) { "Back" } }
        (parts::problem(Some(&problem)))
        (card(visit, &broker, visit.get("route"), &taps))
    };
    Ok(Page::new("/", "Taps", content).failing(Some(&problem)).into())
}
