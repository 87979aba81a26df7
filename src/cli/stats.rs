//! `brokerscope stats`

use super::client::Client;
use super::{arguments, text};
use crate::api::views::{Coverage, Load, RouteStats, Stats};
use crate::model::State;
use crate::model::text::printable;

pub async fn show(options: arguments::Stats) -> anyhow::Result<()> {
    let client = Client::new(options.agent)?;
    let stats: Stats = client
        .get(&["rr", "stats"], &[("window", &Some(options.window)), ("route", &options.route)])
        .await?;
    client.print(&stats, render)
}

fn render(stats: &Stats) -> String {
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
    if !rows.is_empty() {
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
    let count = |state| route.counts.get(&state).copied().unwrap_or(0);
    let [completed, unknown, open] =
        [State::Completed, State::Unknown, State::AwaitingReply].map(count);
    // An orphan reply is not a failed request, so only the notes report it.
    let failed = route.counts.values().sum::<u64>()
        - completed
        - unknown
        - open
        - count(State::OrphanedReply);
    let mut row = load_cells(label, route.queue.as_ref());
    row.extend([completed, failed, unknown, open].map(|count| count.to_string()));
    row.extend(
        [route.latency.p50_ms, route.latency.p95_ms, route.latency.p99_ms].map(text::duration),
    );
    row.push(coverage(&route.coverage));
    row
}

fn coverage(coverage: &Coverage) -> String {
    let Some(ratio) = coverage.ratio else { return "unknown".to_owned() };
    // Round down, so that 100% means that every request was seen.
    let percent = (ratio * 1e3).floor() / 10.0;
    let about = if coverage.exact { "" } else { "~" };
    format!("{percent}% of {about}{}", coverage.total)
}
