//! Who calls whom: the flows of a window by requester, route, operation and responder.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::problem::Query;
use super::stats::{self, Scope};
use super::views::{Coverage, PartialResult, json};
use super::{Answer, Problem, Shared};
use crate::model::Name;

/// The most calls in one answer.
const MAX_CALLS: usize = 5_000;

json! {
    pub struct ServiceMap {
        pub from: String,
        pub to: String,
        /// Those with the most failures first, and then the busiest.
        pub calls: Vec<MapCall>,
        /// How many further calls there are.
        pub left_out: usize,
        #[serde(flatten)]
        pub partial_result: PartialResult,
    }

    /// The flows that share all of these names. A null name is not known. Past the first 200 of a route
    /// in one period, one entry whose names are `(other)` sums the rest.
    pub struct MapCall {
        pub broker: String,
        pub requester: Option<String>,
        pub request_address: String,
        pub operation: Option<String>,
        pub responder: Option<String>,
        pub flows: u64,
        /// The flows that were seen, over the window, or since the route was first traced if that is later.
        pub per_second: f64,
        pub failed: u64,
        pub unknown: u64,
        /// That of the whole route.
        pub coverage: Coverage,
    }
}

/// Which services call which routes and operations, and which answer.
#[utoipa::path(get, path = "/api/v1/rr/map", operation_id = "map", params(Scope), responses((status = 200, body = ServiceMap), (status = 400, body = Problem), (status = 404, body = Problem)))]
pub async fn show(agent: Shared, Query(scope): Query<Scope>) -> Answer<ServiceMap> {
    let window = stats::window(scope.window.as_deref())?;
    let (stats, calls) = tokio::join!(stats::gather(&agent, &scope), agent.queries.calls(window));
    let ((stats, _), (calls, partial_result)) = (stats?, calls?);
    let routes = stats
        .routes
        .iter()
        .filter_map(|it| Some(((&*it.broker, it.request_address.as_deref()?), &it.coverage)));
    let coverages: foldhash::HashMap<_, _> = routes.collect();
    let (routes, _) = agent.queries.route_names().await?;
    let mut starts = foldhash::HashMap::default();
    for route in &routes {
        let start = starts.entry((&route.broker, &route.address)).or_insert(route.traced_since);
        *start = route.traced_since.min(*start);
    }
    let text = |name: &Option<Name>| name.as_deref().map(str::to_owned);
    let calls =
        calls.iter().filter_map(|((broker, route, [requester, operation, responder]), totals)| {
            let start =
                starts.get(&(broker, route)).map_or(window.from, |start| window.from.max(*start));
            let seconds = (window.to - start).as_seconds_f64().max(1.0);
            Some(MapCall {
                coverage: Coverage::clone(coverages.get(&(&**broker, &**route))?),
                broker: broker.to_string(),
                requester: text(requester),
                request_address: route.to_string(),
                operation: text(operation),
                responder: text(responder),
                flows: totals.flows.unsigned_abs(),
                per_second: totals.flows as f64 / seconds,
                failed: totals.failed.unsigned_abs(),
                unknown: totals.unknown.unsigned_abs(),
            })
        });
    let mut calls: Vec<MapCall> = calls.collect();
    calls.sort_by_key(|call| std::cmp::Reverse((call.failed, call.flows)));
    let left_out = calls.len().saturating_sub(MAX_CALLS);
    calls.truncate(MAX_CALLS);
    Ok(Json(ServiceMap {
        from: window.from.to_iso(),
        to: window.to.to_iso(),
        calls,
        left_out,
        partial_result,
    }))
}
