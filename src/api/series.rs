//! Routes over time, for charts.

use axum::Json;

use super::problem::Query;
use super::{Answer, Problem, Shared, stats, views};
use crate::model::Timestamp;
use crate::store::{RouteSeries, RouteTotals, StoredGap, Window};

const MAX_ROUTES: usize = 50;

/// Each route's counts and latency step by step, its latency histogram and its gaps.
#[utoipa::path(
    get, path = "/api/v1/rr/series",
    params(
        ("route" = Vec<String>, Query, description = "A request address. Repeat it for up to 50."),
        ("window" = Option<String>, Query, description = "How far back to look. The default is `15m`."),
        ("broker" = Option<String>, Query),
    ),
    responses((status = 200, body = views::Series), (status = 400, body = Problem))
)]
pub async fn series(
    agent: Shared,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Answer<views::Series> {
    let mut addresses = Vec::new();
    let mut length = None;
    let mut broker = None;
    for (name, value) in parameters {
        match name.as_str() {
            "route" => addresses.push(value),
            "window" => length = Some(value),
            "broker" => broker = Some(value),
            _ => return Err(Problem::bad_parameter(&name, "give only route, window and broker")),
        }
    }
    if !(1..=MAX_ROUTES).contains(&addresses.len()) {
        return Err(Problem::bad_parameter("route", format!("give it 1 to {MAX_ROUTES} times")));
    }
    broker.as_deref().map(|name| agent.broker(name)).transpose()?;

    let window = stats::window(length.as_deref())?;
    let (mut routes, gaps, partial_result) =
        agent.queries.series(window, addresses.clone()).await?;
    routes.retain(|route| broker.as_deref().is_none_or(|name| *name == *route.broker));
    for address in addresses.iter().filter(|it| routes.iter().all(|route| *route.address != **it)) {
        agent.choose_route(broker.as_deref(), Some(address)).await?;
    }
    Ok(Json(views::Series {
        from: window.from.to_iso(),
        to: window.to.to_iso(),
        step_seconds: window.step().unsigned_abs(),
        routes: routes.iter().map(|route| describe(route, window, &gaps)).collect(),
        partial_result,
    }))
}

fn describe(route: &RouteSeries, window: Window, gaps: &[StoredGap]) -> views::RouteSeries {
    let step = window.step();
    let from = window.from.whole_seconds();
    let empty = RouteTotals::default();
    let starts = (from - from % step..=window.to.whole_seconds()).step_by(step as usize);
    let points = starts.map(|start| {
        let totals = route.steps.get(&start).unwrap_or(&empty);
        views::Point {
            at: Timestamp::from_seconds(start).to_iso(),
            counts: totals.counts(),
            latency: stats::latency(&totals.latencies),
            seen: totals.seen,
            total: totals.counted(),
        }
    });

    let mut whole = RouteTotals::default();
    for totals in route.steps.values() {
        whole.merge(totals);
    }
    let bands = whole.latencies.bands().into_iter().map(|(bounds, count)| views::Band {
        from_ms: bounds.start.as_millis_f64(),
        to_ms: bounds.end.as_millis_f64(),
        count,
    });

    let own = gaps.iter().filter(|gap| {
        gap.broker == route.broker && gap.address.as_ref().is_none_or(|it| *it == route.address)
    });
    let gaps = own.map(|gap| views::Gap {
        from: gap.period.from.to_iso(),
        to: gap.period.through.to_iso(),
        reason: gap.cause.reason(),
    });
    // A log is read from before the agent's start, so the first step may precede `traced_since`.
    let first_step =
        route.steps.keys().next().map_or(Timestamp::MAX, |start| Timestamp::from_seconds(*start));
    views::RouteSeries {
        traced_since: route.traced_since.min(first_step).to_iso(),
        broker: route.broker.to_string(),
        request_address: route.address.to_string(),
        points: points.collect(),
        histogram: bands.collect(),
        gaps: gaps.collect(),
    }
}
