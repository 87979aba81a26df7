//! The first page: what is wrong, then every route.

use std::cmp::Reverse;

use maud::{Markup, html};

use super::{taps, trends};
use crate::api::views::{Broker, Brokers, Finding, Findings, RouteStats, Series, Stats, Taps};
use crate::console::charts;
use crate::console::figures::{self, name};
use crate::console::frame::{Outcome, Page};
use crate::console::link::Link;
use crate::console::parts::{self, Tone};
use crate::console::request::{Visit, Visitor, api};
use crate::model::State;
use crate::model::explain::diagnostics::LOW_COVERAGE;
use crate::model::explain::plural;
use crate::model::explain::why::is_failed;
use crate::model::flow::Capture;

const ROUTES_A_PAGE: usize = 20;
/// How many findings, and how many failing routes, are shown. The rest are folded away.
const PROBLEM_NOTES_SHOWN: usize = 5;
const MOST_PROBLEM_NOTES: usize = 100;

pub async fn show(visit: Visit) -> Outcome {
    let scope = |path| api(&["rr", path]).with("window", trends::window(&visit));
    let (mut stats, Findings { mut findings, .. }, Brokers { brokers, .. }): (Stats, _, _) = tokio::try_join!(
        visit.read(scope("stats").with("operations", false)),
        visit.read(api(&["findings"])),
        visit.read(api(&["brokers"])),
    )?;
    // In a cluster this call goes to another member. The page must load even if that call fails.
    let tapped = visit.read::<Taps>(api(&["taps"])).await.unwrap_or_default();
    parts::sort_findings(&mut findings);
    stats.routes.sort_by_key(|route| {
        Reverse((
            trends::failed(&route.counts),
            route.request_address.is_some(),
            route.coverage.total,
        ))
    });
    let is_listed = |route: &&RouteStats| {
        parts::is_named(&visit, route.request_address.as_deref().unwrap_or_default())
    };
    let listed: Vec<&RouteStats> = stats.routes.iter().filter(is_listed).collect();
    let (shown, pages) = parts::paginate(&visit, &listed, ROUTES_A_PAGE)?;
    let addresses = shown.iter().filter_map(|route| route.request_address.as_ref());
    let series: Option<Series> = match addresses.clone().next() {
        Some(_) => Some(
            visit.read(addresses.fold(scope("series"), |link, it| link.with("route", it))).await?,
        ),
        None => None,
    };
    let content = html! {
        div.heading { h1 { "Overview" } (trends::window_switch(&visit)) }
        div.stack {
            @for broker in &brokers { (describe(broker)) }
            (parts::partial_result(&stats.partial_result))
        }
        section #trouble { (problem_note(&visit, &stats, &findings)) }
        section #routes {
            div.heading {
                h2 { "Routes" }
                @if let Some(series) = &series { (legend(shown, series)) }
            }
            div.stack {
                @if stats.routes.len() > ROUTES_A_PAGE || visit.get("name").is_some() { (parts::name_filter(&visit, &["window"])) }
            }
            @if stats.routes.is_empty() {
                (parts::empty(html! { "No route is known yet. A route is an address to which requests, messages with a reply-to, are sent." }))
            } @else if shown.is_empty() {
                (parts::empty(html! { "No route has such a name." }))
            } @else {
                div.routes { @for route in shown { (row(&visit, route, series.as_ref(), brokers.len() > 1)) } }
            }
            (pages)
            (parts::notes(stats.notes.iter().filter(|note| !parts::is_alarming(note))))
            (parts::history(&stats.history))
        }
        div.stack { (untraced(&stats)) }
        @for broker in &brokers { (taps::card(&visit, broker, None, &tapped)) }
    };
    Ok(Page::new("/", "Overview", content).refreshed_every(5).into())
}

fn describe(broker: &Broker) -> Markup {
    let capture = match (broker.capture, &broker.tap_cost, &broker.read_cost) {
        (Capture::Wire, ..) => "read from the wire",
        (_, None, _) => "needs no tap",
        (Capture::Tap, ..) => "tapped",
        (_, _, Some(_)) => "counters only",
        _ => "sampling",
    };
    html! {
        p.row {
            (parts::status(broker.status))
            a href=(Link::to("/topology").with("broker", &broker.name)) { strong { (name(&broker.name)) } }
            span.muted { (broker.kind) " · " (figures::counted(broker.servers.max(broker.nodes.len()) as u64, "node")) " · " (capture) }
        }
    }
}

fn problem_note(visit: &Visitor, stats: &Stats, findings: &[Finding]) -> Markup {
    let alarms: Vec<_> = stats.notes.iter().filter(|note| parts::is_alarming(note)).collect();
    let failing: Vec<_> = stats.routes.iter().filter(|it| trends::failed(&it.counts) > 0).collect();
    let is_blind = stats.routes.iter().all(|route| route.coverage.seen == 0)
        || stats
            .routes
            .iter()
            .any(|it| it.coverage.ratio.is_some_and(|ratio| ratio < LOW_COVERAGE));
    html! {
        h2 { "What is wrong" }
        (parts::notes(alarms.iter().copied()))
        @if alarms.is_empty() && failing.is_empty() && findings.is_empty() {
            (parts::notice(if is_blind { Tone::Info } else { Tone::Good }, html! {
                "No queue is stuck, and no request is known to have failed in the last " (name(trends::window(visit))) "."
                @if is_blind { " Few or no requests were seen, though, so this says little of them." }
            }))
        } @else {
            div.troubles {
                @if !failing.is_empty() { (folded(&failing, "failing route", |route| failure(visit, route))) }
                @if !findings.is_empty() { (folded(findings, "finding", |it| parts::finding(it, place_of(it)))) }
            }
        }
    }
}

fn folded<T>(items: &[T], noun: &str, show: impl Fn(&T) -> Markup) -> Markup {
    let (first, rest) = items.split_at(items.len().min(PROBLEM_NOTES_SHOWN));
    html! {
        div.stack {
            @for item in first { (show(item)) }
            @if !rest.is_empty() {
                details {
                    summary { (figures::counted(rest.len() as u64, &format!("more {noun}"))) }
                    div.stack {
                        @for item in rest.iter().take(MOST_PROBLEM_NOTES) { (show(item)) }
                        @if rest.len() > MOST_PROBLEM_NOTES { p.muted { "The API lists the rest." } }
                    }
                }
            }
        }
    }
}

fn place_of(finding: &Finding) -> Link {
    match finding.is_of_queue() {
        true => Link::queue("/queue", &finding.broker, &finding.subject),
        false if finding.is_of_topology() => Link::to("/topology").with("broker", &finding.broker),
        false => Link::to("/queues").with("broker", &finding.broker),
    }
}

fn title(visit: &Visitor, route: &RouteStats) -> Markup {
    let orphans =
        || Link::to("/flows").with("broker", &route.broker).with("state", State::OrphanedReply);
    html! {
        @match &route.request_address {
            Some(address) => a href=(visit.pass_on(Link::route(&route.broker, address), &["window"])) { (name(address)) },
            None => a href=(orphans()) { "Replies that fit several routes" },
        }
    }
}

/// Such as `3 timed out`.
fn counts(state: State, count: u64) -> String {
    let words = figures::words(state).to_lowercase();
    match state {
        State::LateReply | State::ErrorReply | State::OrphanedReply => {
            plural::agreeing(figures::count(count), &words, &words.replace("reply", "replies"))
        }
        _ => format!("{} {words}", figures::count(count)),
    }
}

fn failure(visit: &Visitor, route: &RouteStats) -> Markup {
    let failed = trends::failed(&route.counts);
    let decided = trends::decided(&route.counts);
    let states = route.counts.iter().filter(|(state, _)| is_failed(**state));
    let states = states.map(|(state, count)| counts(*state, *count));
    parts::notice(
        Tone::Bad,
        html! {
            strong { (title(visit, route)) } ": " (figures::share(failed, decided)) " failed ("
            (states.collect::<Vec<_>>().join(", ")) ") " (figures::coverage(&route.coverage))
        },
    )
}

fn row(visit: &Visitor, route: &RouteStats, series: Option<&Series>, names_broker: bool) -> Markup {
    let notable = route.counts.iter().filter(|(state, _)| **state != State::Completed);
    html! {
        div.route {
            div {
                h3 { (title(visit, route)) @if names_broker { " " span.coverage { "on " (name(&route.broker)) } } }
                div.row {
                    @for (state, count) in notable {
                        (parts::badge(Tone::of(*state), &counts(*state, *count)))
                    }
                    @if route.counts.is_empty() {
                        span.muted {
                            @match route.notes.first() {
                                Some(note) if route.coverage.total == 0 => (figures::sentence(&note.message)),
                                _ => "no flow of it is known in this time",
                            }
                        }
                    }
                }
            }
            @for trend in series.map(|series| trends::trends(route, series)).unwrap_or_default() {
                div { (trend.figure) (trend.chart.small(trend.label)) }
            }
        }
    }
}

fn legend(routes: &[&RouteStats], series: &Series) -> Markup {
    let trends = routes.iter().map(|route| trends::trends(route, series)).find(|it| !it.is_empty());
    let layers: Vec<_> =
        trends.into_iter().flatten().rev().flat_map(|it| it.chart.layers).collect();
    charts::legend(&layers, series.routes.iter().any(charts::has_gaps))
}

fn untraced(stats: &Stats) -> Markup {
    let rows = html! {
        @for it in &stats.untraced {
            tr {
                td.text { a href=(Link::route(&it.broker, &it.address)) { (name(&it.address)) } }
                td.n { (figures::rate(it.queue.in_per_second)) }
                td.n { (figures::count(it.queue.depth)) }
                td.n { (figures::count(it.queue.consumers)) }
            }
        }
    };
    html! {
        @if !stats.untraced.is_empty() {
            h2 { "Busy addresses on which no request was seen" }
            (parts::table("Busy addresses", &["Address", ">Added a second", ">Messages", ">Consumers"], rows))
        }
    }
}
