//! A route's rate, failures and latency: each as a figure with its coverage, and as a chart.

use std::collections::BTreeMap;
use std::ops::Range;

use maud::{Markup, html};

use crate::api::views::{Point, RouteSeries, RouteStats, Series};
use crate::console::charts::{Chart, Layer, Shape};
use crate::console::request::Visitor;
use crate::console::{figures, parts};
use crate::model::explain::why::is_failed;
use crate::model::{State, TimeDelta, Timestamp};

const WINDOWS: [&str; 7] = ["1m", "5m", "15m", "1h", "6h", "24h", "7d"];

pub fn window(visit: &Visitor) -> &str {
    visit.get("window").unwrap_or("15m")
}

pub fn window_switch(visit: &Visitor) -> Markup {
    parts::switch(visit, "window", window(visit), WINDOWS)
}

pub fn failed(counts: &BTreeMap<State, u64>) -> u64 {
    counts.iter().filter(|(state, _)| is_failed(**state)).map(|(_, count)| count).sum()
}

fn count(counts: &BTreeMap<State, u64>, state: State) -> u64 {
    counts.get(&state).copied().unwrap_or(0)
}

/// The requests that have a verdict.
pub fn decided(counts: &BTreeMap<State, u64>) -> u64 {
    failed(counts) + count(counts, State::Completed) + count(counts, State::Unknown)
}

/// The rate over the part of a step that lies in the window. The window cuts its first and last
/// step short, which must not look like a fall in traffic.
fn per_second(count: u64, start: Timestamp, step: TimeDelta, window: &Range<Timestamp>) -> f64 {
    let within = (start + step).min(window.end) - start.max(window.start);
    count as f64 / within.as_seconds_f64().max(1.0)
}

pub struct Trend<'a> {
    pub label: &'static str,
    pub figure: Markup,
    pub chart: Chart<'a>,
}

pub fn trends<'a>(stats: &RouteStats, series: &'a Series) -> Vec<Trend<'a>> {
    let is_own = |it: &&RouteSeries| {
        it.broker == stats.broker && Some(&it.request_address) == stats.request_address.as_ref()
    };
    let Some(route) = series.routes.iter().find(is_own) else { return Vec::new() };
    let layer = |label, class, shape, value: &dyn Fn(&Point) -> Option<f64>| Layer {
        label,
        class,
        shape,
        values: route.points.iter().map(value).collect(),
    };
    let bars = |label, class, value: &dyn Fn(&Point) -> f64| {
        layer(label, class, Shape::Bars, &|point| Some(value(point)))
    };
    let trend = |label, strong: String, rest: String, layers, format| Trend {
        label,
        figure: html! { div.figure { strong { (strong) } span { (rest) } (figures::coverage(&stats.coverage)) } },
        chart: Chart { series, route, layers, format },
    };
    let window = figures::instant(&series.from)..figures::instant(&series.to);
    let step = TimeDelta::seconds(series.step_seconds as i64);
    let rate = |count, point: &Point| per_second(count, figures::instant(&point.at), step, &window);
    let now = stats.queue.as_ref().and_then(|queue| queue.in_per_second);
    let (failures, decided) = (failed(&stats.counts), decided(&stats.counts));
    vec![
        trend(
            "Rate",
            figures::rate(now),
            "a second now".to_owned(),
            vec![
                bars("counted by the broker", "counted", &|point| rate(point.total, point)),
                bars("seen", "seen", &|point| rate(point.seen, point)),
            ],
            |rate| format!("{}/s", figures::rate(Some(rate))),
        ),
        trend(
            "Failures",
            figures::count_or_none((decided > 0).then_some(failures)),
            if decided == 0 {
                "no verdict".to_owned()
            } else {
                format!("of {} failed", figures::count(decided))
            },
            vec![
                bars("failed or unknown", "unknown", &|point| match count(
                    &point.counts,
                    State::Unknown,
                ) {
                    0 => 0.0,
                    unknown => (unknown + failed(&point.counts)) as f64,
                }),
                bars("failed", "failed", &|point| failed(&point.counts) as f64),
            ],
            |count| figures::counted(count as u64, "request"),
        ),
        trend(
            "Latency",
            figures::duration(stats.latency.p95_ms),
            if stats.latency.samples == 0 { "no latency known" } else { "p95" }.to_owned(),
            vec![
                layer("p50", "p50", Shape::Line, &|point| point.latency.p50_ms),
                layer("p95", "p95", Shape::Line, &|point| point.latency.p95_ms),
            ],
            |millis| figures::duration(Some(millis)),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::at;

    #[test]
    fn steady_traffic_has_one_rate_in_whole_and_in_cut_steps() {
        let rate = |(count, start)| {
            per_second(count, at(start), TimeDelta::seconds(10), &(at(6_000)..at(22_000)))
        };
        assert_eq!([(20, 0), (50, 10_000), (10, 20_000)].map(rate), [5.0; 3]);
    }
}
