//! `brokerscope stats`

use std::collections::BTreeMap;

use super::arguments::{self, GroupBy};
use super::client::Client;
use super::text;
use crate::api::views::{Coverage, Latency, Load, OperationStats, RouteStats, Stats};
use crate::model::State;
use crate::model::explain::why::is_failed;
use crate::model::text::printable;

pub async fn show(options: arguments::Stats) -> anyhow::Result<()> {
    let arguments::Scope { window, route, broker, agent } = options.scope;
    let client = Client::new(agent)?;
    let parameters = [("window", &window), ("route", &route), ("broker", &broker)];
    let stats: Stats = client.get(&["rr", "stats"], &parameters).await?;
    client.print(&stats, |stats| render(stats, options.by))
}

fn render(stats: &Stats, by: GroupBy) -> String {
    let brokers = stats
        .routes
        .iter()
        .map(|route| &route.broker)
        .chain(stats.untraced.iter().map(|queue| &queue.broker));
    let has_several_brokers = brokers.clone().min() != brokers.max();
    let label = |broker: &str, address: Option<&str>| {
        let address = address.unwrap_or("(stray replies)");
        if has_several_brokers { format!("{broker}/{address}") } else { address.to_owned() }
    };
    let headings = [
        "ROUTE",
        ">IN/S",
        ">OUT/S",
        ">DEPTH",
        ">OK",
        ">FAILED",
        ">UNKNOWN",
        ">OPEN",
        ">P50",
        ">P95",
        ">P99",
        ">COVERAGE",
    ];
    let traced = stats
        .routes
        .iter()
        .map(|route| row(label(&route.broker, route.request_address.as_deref()), route));
    let untraced = stats.untraced.iter().map(|untraced| {
        let mut row =
            load_cells(label(&untraced.broker, Some(&untraced.address)), Some(&untraced.queue));
        row.resize(headings.len() - 1, text::NONE.to_owned());
        row.push("none seen".to_owned());
        row
    });
    let rows: Vec<_> = traced.chain(untraced).collect();

    let mut parts = vec![format!("Since {}", text::time(&stats.from))];
    if by == GroupBy::Operation {
        parts.push(operations(stats, label));
    } else if !rows.is_empty() {
        parts.push(text::table(&headings, rows));
    }
    for route in stats.routes.iter().filter(|route| !route.notes.is_empty()) {
        let name = printable(&label(&route.broker, route.request_address.as_deref()));
        parts.push(format!("{name}\n{}", text::notes("  ", &route.notes)));
    }
    parts.push(text::notes("", &stats.notes));
    parts.extend(stats.history.describe(text::time));
    text::paragraphs(parts)
}

fn load_cells(label: String, load: Option<&Load>) -> Vec<String> {
    let [incoming, outgoing] =
        [load.and_then(|load| load.in_per_second), load.and_then(|load| load.out_per_second)]
            .map(text::rate);
    vec![label, incoming, outgoing, text::or_none(load.map(|load| load.depth))]
}

fn row(label: String, route: &RouteStats) -> Vec<String> {
    let mut row = load_cells(label, route.queue.as_ref());
    row.extend(flow_cells(&route.counts, &route.latency));
    row.push(coverage(&route.coverage));
    row
}

/// The cells from `OK` to `P99`.
fn flow_cells(counts: &BTreeMap<State, u64>, latency: &Latency) -> Vec<String> {
    let count = |state| counts.get(&state).copied().unwrap_or(0);
    // An orphan reply is not a failed request, so only the notes report it.
    let failed = counts.iter().filter(|(state, _)| is_failed(**state)).map(|(_, n)| n).sum();
    let counts =
        [count(State::Completed), failed, count(State::Unknown), count(State::AwaitingReply)];
    let percentiles = [latency.p50_ms, latency.p95_ms, latency.p99_ms].map(text::duration);
    counts.map(|count| count.to_string()).into_iter().chain(percentiles).collect()
}

fn operations(stats: &Stats, label: impl Fn(&str, Option<&str>) -> String) -> String {
    let mut rows = Vec::new();
    for route in &stats.routes {
        for OperationStats { operation, counts, latency } in &route.operations {
            let mut row =
                vec![label(&route.broker, route.request_address.as_deref()), operation.clone()];
            row.extend(flow_cells(counts, latency));
            row.push(coverage(&route.coverage));
            rows.push(row);
        }
    }
    if rows.is_empty() {
        return "No flow of this time has an operation. Operations come from a framework that the agent \
            recognises, or from a [[convention]] in the configuration."
            .to_owned();
    }
    let headings = [
        "ROUTE",
        "OPERATION",
        ">OK",
        ">FAILED",
        ">UNKNOWN",
        ">OPEN",
        ">P50",
        ">P95",
        ">P99",
        ">COVERAGE",
    ];
    text::table(&headings, rows)
}

pub fn coverage(coverage: &Coverage) -> String {
    let Some(ratio) = coverage.ratio else { return "unknown".to_owned() };
    // Round down, so that 100% means that every request was seen.
    let percent = (ratio * 1e3).floor() / 10.0;
    let about = if coverage.exact { "" } else { "~" };
    format!("{percent}% of {about}{}", coverage.total)
}
