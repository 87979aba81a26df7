//! One route: its explanation, its charts and its latest failures.

use axum::http::StatusCode;
use maud::{Markup, html};

use super::{address, flows, taps, trends};
use crate::api::Problem;
use crate::api::views::{Band, Flows, RouteExplanation, RouteStats, Series, Stats, Taps, Why};
use crate::console::figures::{self, name, sentence};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, api};
use crate::model::bounds::OTHER;

const FAILURES_SHOWN: u32 = 8;

pub async fn show(visit: Visit) -> Outcome {
    let address = visit.require("route")?;
    let window = trends::window(&visit);
    let (broker, _) = visit.broker().await?;
    let of_route = |link: Link| link.with("broker", &broker.name).with("route", address);
    let scope = |path| of_route(api(&["rr", path])).with("window", window);
    let failures = of_route(api(&["rr", "flows"]))
        .with("state", flows::any_failure())
        .with("seenSince", window);
    let (why, mut stats, series, failures): (_, Stats, Series, Flows) = tokio::try_join!(
        async { Ok(visit.read::<Why>(scope("why")).await) },
        visit.read(scope("stats")),
        visit.read(scope("series")),
        visit.read(failures.with("limit", FAILURES_SHOWN)),
    )?;
    let tapped =
        visit.read::<Taps>(api(&["taps"]).with("broker", &broker.name)).await.unwrap_or_default();
    let tap_card = taps::card(&visit, &broker, Some(address), &tapped);
    let why = match why {
        Err(untraced) if untraced.status == StatusCode::NOT_FOUND => {
            return address::show(&visit, &broker, address, untraced, tap_card).await;
        }
        why => why?,
    };
    let summary = why.routes.iter().find(|summary| summary.request_address == address);
    let (summary, route) = summary.zip(stats.routes.pop()).ok_or_else(|| {
        let detail = format!("{address:?} is not traced now, and has no flow in the last {window}; the overview lists the routes");
        Problem::new(StatusCode::NOT_FOUND, detail)
    })?;
    let all_flows = of_route(Link::to("/flows")).with("seenSince", window);
    let content = html! {
        div.heading {
            div {
                p.crumbs { a href=(Link::to("/")) { "Overview" } " / route on " (name(&broker.name)) }
                h1 { (name(address)) }
            }
            (trends::window_switch(&visit))
        }
        div.stack {
            (tell(summary))
            (parts::partial_result(&stats.partial_result))
            (parts::notes(&summary.notes))
        }
        div.columns {
            @for trend in trends::trends(&route, &series) {
                section.card { h2 { (trend.label) } (trend.figure) div { (trend.chart.large(trend.label)) } }
            }
        }
        div.columns {
            (states(&route, &all_flows))
            (histogram(&route, series.routes.first().map_or(&[], |it| &it.histogram)))
        }
        (operations(&route, &all_flows))
        (tap_card)
        section {
            div.heading {
                h2 { "Latest failures" }
                div.row {
                    a href=(all_flows) { "All flows" }
                    a href=(visit.pass_on(of_route(Link::to("/map")), &["window"])) { "Who calls it" }
                    a href=(Link::to("/live").with("route", address)) { "Watch live" }
                    a href=(Link::to("/queues").with("broker", &broker.name).with("name", address)) { "Its queues" }
                }
            }
            @if failures.flows.is_empty() {
                (parts::empty(html! { "No stored flow of the last " (name(window)) " failed." }))
            } @else {
                (flows::table(&failures.flows))
            }
        }
    };
    Ok(Page::new("/", address, content).refreshed_every(5).into())
}

fn tell(summary: &RouteExplanation) -> Markup {
    // The table of failures shows these traces better than a sentence does.
    let lists_traces = |text: &&String| summary.trace_ids.iter().any(|id| text.contains(id));
    html! {
        section.card #why {
            @for (index, text) in summary.sentences.iter().filter(|it| !lists_traces(it)).enumerate() {
                p.lead[index == 0] { (sentence(text)) }
            }
            @if let Some(remedy) = &summary.remedy { p { strong { "Remedy: " } (sentence(remedy)) "." } }
        }
    }
}

fn states(route: &RouteStats, flows: &Link) -> Markup {
    let total = route.counts.values().sum();
    let rows = html! {
        @for (state, count) in &route.counts {
            tr {
                td { (parts::state(*state)) }
                td.wide { (parts::bar(Tone::of(*state), *count, total)) }
                td.n { a href=(flows.clone().with("state", state)) { (figures::count(*count)) } }
                td.n { (figures::share(*count, total)) }
            }
        }
    };
    html! {
        section.card #states {
            div.heading { h2 { "Flows by state" } (figures::coverage(&route.coverage)) }
            @if total == 0 {
                (parts::empty(html! { "No request was seen in this time." }))
            } @else {
                (parts::table("Flows by state", &["State", "", ">Flows", ">Share"], rows))
            }
        }
    }
}

fn operations(route: &RouteStats, flows: &Link) -> Markup {
    let rows = html! {
        @for it in &route.operations {
            @let of_operation = flows.clone().with("operation", &it.operation);
            @let failed = trends::failed(&it.counts);
            tr {
                td.text {
                    @if it.operation == OTHER { (OTHER) } @else { a href=(of_operation) { (name(&it.operation)) } }
                }
                td.n { (figures::count(it.counts.values().sum())) }
                td.n {
                    @if failed == 0 || it.operation == OTHER { (figures::count(failed)) }
                    @else { a href=(of_operation.clone().with("state", flows::any_failure())) { (figures::count(failed)) } }
                }
                td.n { (figures::share(failed, trends::decided(&it.counts))) }
                @for millis in [it.latency.p50_ms, it.latency.p95_ms, it.latency.p99_ms] {
                    td.n { (figures::duration(millis)) }
                }
            }
        }
    };
    let headings = ["Operation", ">Flows", ">Failed", ">Share failed", ">p50", ">p95", ">p99"];
    html! {
        @if !route.operations.is_empty() {
            section.card #operations {
                div.heading { h2 { "Operations" } (figures::coverage(&route.coverage)) }
                (parts::table("Operations", &headings, rows))
            }
        }
    }
}

fn histogram(route: &RouteStats, bands: &[Band]) -> Markup {
    let highest = bands.iter().map(|band| band.count).max().unwrap_or(0);
    let bound = |millis: f64| {
        if millis < 1e3 { format!("{millis} ms") } else { format!("{} s", millis / 1e3) }
    };
    let rows = html! {
        @for band in bands {
            tr {
                td { (bound(band.from_ms)) " to " (bound(band.to_ms)) }
                td.wide { (parts::bar(Tone::Info, band.count, highest)) }
                td.n { (figures::count(band.count)) }
            }
        }
    };
    let latency = &route.latency;
    html! {
        section.card #histogram {
            div.heading { h2 { "Latency of the answered" } (figures::coverage(&route.coverage)) }
            @if bands.is_empty() {
                (parts::empty(html! { "No request was seen together with its reply in this time." }))
            } @else {
                div.figure {
                    @for (label, millis) in [("p50", latency.p50_ms), ("p95", latency.p95_ms), ("p99", latency.p99_ms)] {
                        span.percentile { strong { (figures::duration(millis)) } " " (label) }
                    }
                }
                (parts::table("Latency histogram", &["Latency", "", ">Flows"], rows))
            }
        }
    }
}
