//! Each route over a window: its figures, and what they mean.

use std::collections::BTreeMap;

use axum::Json;
use serde::Deserialize;
use utoipa::IntoParams;

use super::problem::Query;
use super::{Agent, Answer, Problem, Shared, brokers, cluster, taps, views};
use crate::brokers::health::Status;
use crate::clock;
use crate::model::capture::profile::Visibility;
use crate::model::explain::diagnostics::{self, Note, NoteKind, RouteFacts};
use crate::model::intervals::IntervalSet;
use crate::model::stats::coverage::ratio;
use crate::model::stats::histogram::Histogram;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::model::time_input::parse_duration;
use crate::model::{GapCause, Name, TimeDelta};
use crate::query::snapshot::{BrokerSnapshot, ClusterSnapshot, Depth};
use crate::store::{OperationTotals, RouteOperations, RouteTotals, StoredGap, Window};

const MAX_UNTRACED: usize = 10;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Scope {
    /// How far back to look, such as `90s` or `2h`. The default is `15m`.
    pub window: Option<String>,
    broker: Option<String>,
    /// A request address, or a pattern.
    route: Option<String>,
}

impl Scope {
    fn route(&self) -> Option<&str> {
        self.route.as_deref().filter(|route| !route.trim().is_empty())
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatsParams {
    /// How far back to look, such as `90s` or `2h`. The default is `15m`.
    window: Option<String>,
    broker: Option<String>,
    /// A request address, or a pattern.
    route: Option<String>,
    /// With `false`, each route's `operations` is left empty, which makes a long window faster.
    operations: Option<bool>,
}

/// Counts, latency percentiles and coverage for each route.
#[utoipa::path(get, path = "/api/v1/rr/stats", params(StatsParams), responses((status = 200, body = views::Stats), (status = 400, body = Problem)))]
pub async fn stats(agent: Shared, Query(query): Query<StatsParams>) -> Answer<views::Stats> {
    let scope = Scope { window: query.window, broker: query.broker, route: query.route };
    let window = window(scope.window.as_deref())?;
    let operations = async {
        match query.operations {
            Some(false) => Ok(RouteOperations::new()),
            _ => agent.queries.operations(window, scope.route()).await,
        }
    };
    let (gathered, operations) = tokio::join!(gather(&agent, &scope), operations);
    let (mut stats, mut operations) = (gathered?.0, operations?);
    for route in &mut stats.routes {
        let address = route.request_address.as_deref().unwrap_or_default();
        let own = operations.remove(&(route.broker.as_str().into(), address.into()));
        route.operations =
            own.unwrap_or_default().busiest_first().iter().map(operation_stats).collect();
    }
    Ok(Json(stats))
}

/// For each route, why it fails or why little of it is seen.
#[utoipa::path(get, path = "/api/v1/rr/diagnostics", params(Scope), responses((status = 200, body = views::Diagnostics), (status = 400, body = Problem)))]
pub async fn diagnostics(agent: Shared, Query(scope): Query<Scope>) -> Answer<views::Diagnostics> {
    let (views::Stats { routes, notes, partial_result, .. }, cluster_snapshot) =
        gather(&agent, &scope).await?;
    let routes = routes.into_iter().map(
        |views::RouteStats { broker, request_address, coverage, notes, .. }| {
            let on_route = |finding: &crate::model::stats::findings::Finding| {
                Some(&*finding.address) == request_address.as_deref()
            };
            let findings = cluster_snapshot
                .broker(&broker)
                .map(|watched| brokers::findings_of(watched, on_route))
                .unwrap_or_default();
            views::RouteDiagnostics { broker, request_address, coverage, findings, notes }
        },
    );
    Ok(Json(views::Diagnostics { routes: routes.collect(), notes, partial_result }))
}

pub fn window(length: Option<&str>) -> Result<Window, Problem> {
    let length = parse_duration(length.unwrap_or("15m"));
    Ok(Window::last(length.map_err(|error| Problem::bad_parameter("window", error))?, clock::now()))
}

pub async fn gather<'a>(
    agent: &'a Agent,
    scope: &Scope,
) -> Result<(views::Stats, ClusterSnapshot<'a>), Problem> {
    let window = window(scope.window.as_deref())?;
    scope.broker.as_deref().map(|name| agent.broker(name)).transpose()?;
    let chosen = agent.choose_route(scope.broker.as_deref(), scope.route.as_deref()).await?;
    let (totals, history, cluster_snapshot) = tokio::join!(
        agent.queries.totals(window, scope.route()),
        agent.history(),
        agent.queries.cluster_snapshot(Depth::Queues)
    );
    let (totals, gaps, partial_result) = totals?;
    let is_wanted = |broker: &str| scope.broker.as_deref().is_none_or(|wanted| wanted == broker);

    let mut routes = Vec::new();
    for route in totals.iter().filter(|route| is_wanted(&route.broker)) {
        let broker = cluster_snapshot.broker(&route.broker);
        let is_traced = broker.zip(route.address.as_ref()).is_some_and(|(broker, address)| {
            broker.config.routes.get().may_trace(address) && !route.is_retired
        });
        let is_asked_for = chosen
            .as_ref()
            .is_none_or(|it| route.address.as_ref().is_some_and(|address| it.matches(address)));
        if is_asked_for && (is_traced || !route.verdicts.is_empty()) {
            routes.push(route_stats(route, broker, &gaps));
        }
    }

    let mut untraced = Vec::new();
    let mut notes = Vec::new();
    for broker in cluster_snapshot.brokers.iter().filter(|broker| is_wanted(&broker.config.name)) {
        let busy = if scope.route.is_none() { busy_untraced(broker, &totals) } else { Vec::new() };
        let has_routes = routes.iter().any(|route| *route.broker == *broker.config.name);
        if !broker.current_views().is_empty() && (!has_routes || !busy.is_empty()) {
            let is_tapped = broker.is_tapped(None);
            let name = &broker.config.name;
            let rules = broker.config.routes.get();
            let reads_all = broker.adapter.queue_semantics().retains_consumed
                && scope.route.is_none()
                && rules.discovers();
            let in_log = reads_all.then(|| diagnostics::explain_no_requests_in_log(name));
            let is_blind = scope.route.is_none() && broker.taps_in_force().is_empty();
            notes.push(counters_only(broker).filter(|_| is_blind).or(in_log).unwrap_or_else(
                || {
                    let asked_for = scope.route.as_deref();
                    diagnostics::explain_missing_routes(
                        name,
                        rules.discovers(),
                        has_routes,
                        is_tapped,
                        asked_for,
                    )
                },
            ));
        }
        notes.extend(blind_spots(broker, &gaps));
        untraced.extend(busy);
    }
    notes.extend(cluster::notes(agent));
    // Coverage is unknown while a member is missing: that member may have counted requests that the
    // others saw, or seen requests that they counted.
    for route in routes.iter_mut().filter(|_| partial_result.partial) {
        route.coverage.ratio = None;
        route.coverage.exact = false;
        route.notes.retain(|note| note.kind != NoteKind::LowCoverage);
    }

    let from = window.from.to_iso();
    let to = window.to.to_iso();
    let partial_result = partial_result.and(cluster_snapshot.partial_result.clone());
    Ok((
        views::Stats { from, to, routes, untraced, notes, history: history?, partial_result },
        cluster_snapshot,
    ))
}

pub fn facts(
    route: &RouteTotals,
    broker: Option<&BrokerSnapshot>,
    gaps: &[StoredGap],
) -> RouteFacts {
    let located = broker.zip(route.address.as_deref());
    let is_own = |gap: &&StoredGap| {
        gap.broker == route.broker && gap.address.is_some() && gap.address == route.address
    };
    RouteFacts {
        verdicts: route.verdicts.clone(),
        seen: route.seen,
        total: route.counted(),
        retains_consumed: broker.is_some_and(|it| it.adapter.queue_semantics().retains_consumed),
        is_tapped: located.is_some_and(|(broker, address)| broker.is_tapped(Some(address))),
        exists: located
            .filter(|(broker, _)| !broker.current_views().is_empty())
            .map(|(broker, address)| address_load(broker, address).is_some()),
        not_sampled: located.and_then(|(broker, address)| obstacle(broker, address)),
        gaps: total_lengths(gaps.iter().filter(is_own)),
    }
}

fn route_stats(
    route: &RouteTotals,
    broker: Option<&BrokerSnapshot>,
    gaps: &[StoredGap],
) -> views::RouteStats {
    let of_broker = || gaps.iter().filter(|gap| gap.broker == route.broker);
    let queue = broker
        .zip(route.address.as_deref())
        .and_then(|(broker, address)| address_load(broker, address));
    views::RouteStats {
        broker: route.broker.to_string(),
        request_address: route.address.as_deref().map(str::to_owned),
        counts: route.counts(),
        latency: latency(&route.latencies),
        coverage: views::Coverage {
            ratio: ratio(route.seen, route.counted()),
            seen: route.seen,
            total: route.counted(),
            exact: of_broker().all(|gap| !gap.cause.hides_counters()),
        },
        queue,
        notes: diagnostics::diagnose(&facts(route, broker, gaps)),
        operations: Vec::new(),
    }
}

fn operation_stats((operation, totals): &(Name, OperationTotals)) -> views::OperationStats {
    views::OperationStats {
        operation: operation.to_string(),
        counts: totals.counts(),
        latency: latency(&totals.latencies),
    }
}

pub fn latency(latencies: &Histogram) -> views::Latency {
    let percentile = |share| latencies.percentile(share).map(TimeDelta::as_millis_f64);
    views::Latency {
        p50_ms: percentile(0.5),
        p95_ms: percentile(0.95),
        p99_ms: percentile(0.99),
        samples: latencies.count(),
    }
}

fn total_lengths<'a>(gaps: impl Iterator<Item = &'a StoredGap>) -> BTreeMap<GapCause, TimeDelta> {
    let mut by_cause = BTreeMap::<GapCause, IntervalSet>::new();
    for gap in gaps {
        by_cause.entry(gap.cause).or_default().insert(gap.period);
    }
    by_cause.into_iter().map(|(cause, periods)| (cause, periods.total_length())).collect()
}

/// Explains why `address` cannot be sampled, or returns `None` if it can be.
fn obstacle(broker: &BrokerSnapshot, address: &str) -> Option<Note> {
    let nodes = broker.adapter.nodes();
    nodes.iter().find_map(|node| node.browser.as_ref()?.obstacle(address)).or(counters_only(broker))
}

fn counters_only(broker: &BrokerSnapshot) -> Option<Note> {
    let cannot_sample = broker.profile.visibility == Visibility::CountersOnly;
    cannot_sample.then(|| diagnostics::explain_counters_only(&broker.config.name))
}

/// Sums the load of an address's queues. Returns `None` if no current snapshot has such a queue.
pub fn address_load(broker: &BrokerSnapshot, address: &str) -> Option<views::Load> {
    let views = broker.current_views();
    let per_node =
        views.iter().filter_map(|(_, view)| Some((&**view, view.snapshot.addresses.get(address)?)));
    let queues: Vec<_> = per_node
        .flat_map(|(view, stats)| stats.queues.iter().map(move |queue| (view, queue)))
        .collect();
    (!queues.is_empty()).then(|| brokers::load(queues))
}

/// The busiest addresses that would become routes if a request were seen on them.
fn busy_untraced(broker: &BrokerSnapshot, known: &[RouteTotals]) -> Vec<views::Untraced> {
    let name = &broker.config.name;
    let watch_list = broker.watch_list.borrow().clone();
    let mut busy = BTreeMap::new();
    for (_, view) in broker.current_views() {
        for (address, queue) in view.snapshot.queues() {
            let has_traffic =
                view.assessment.rates.get(&queue.name).is_some_and(|rates| rates.incoming > 0.0);
            let is_candidate = matches!(queue.kind, QueueKind::Regular | QueueKind::Topic)
                && broker.config.routes.get().discovers()
                && !watch_list.replies.contains_key(address);
            if has_traffic
                && is_candidate
                && !known
                    .iter()
                    .any(|route| route.broker == *name && route.address.as_ref() == Some(address))
            {
                busy.entry(address.to_string())
                    .or_insert_with(|| address_load(broker, address).unwrap_or_default());
            }
        }
    }
    let mut busy: Vec<_> = busy
        .into_iter()
        .map(|(address, queue)| views::Untraced { broker: name.to_string(), address, queue })
        .collect();
    let rate = |untraced: &views::Untraced| untraced.queue.in_per_second.unwrap_or(0.0);
    busy.sort_by(|left, right| rate(right).total_cmp(&rate(left)));
    busy.truncate(MAX_UNTRACED);
    busy
}

/// The parts of a broker's adapter that do not work now.
pub fn problem_notes(broker: &BrokerSnapshot) -> Vec<Note> {
    let described = brokers::describe(broker);
    let name = &described.name;
    let mut notes = Vec::new();
    if described.status != Status::Observing {
        for problem in described
            .parts
            .values()
            .filter(|part| part.status != Status::Observing)
            .filter_map(|part| part.problem.as_ref())
        {
            let cause = &problem.cause;
            let remedy = problem.remedy.clone().unwrap_or_default();
            notes.push(Note::new(
                NoteKind::BrokerNotObserved,
                format!("broker {name} is {}: {cause}", described.status),
                remedy,
            ));
        }
    }
    notes
}

/// Notes on what hides a whole broker's traffic from the agent, now or during `gaps`.
pub fn blind_spots(broker: &BrokerSnapshot, gaps: &[StoredGap]) -> Vec<Note> {
    let name = &broker.config.name;
    let mut notes = problem_notes(broker);
    notes.extend(taps::notes(broker));
    if let Some(checkpoint) = &*broker.checkpoint.borrow() {
        let read = checkpoint.positions.iter().filter(|position| !position.is_unreadable);
        let slowest = read.min_by_key(|position| position.through);
        let now = clock::now() - broker.config.sample_interval;
        notes.extend(slowest.and_then(|it| diagnostics::explain_delay(&it.topic, it.through, now)));
    }
    let blind =
        total_lengths(gaps.iter().filter(|gap| *gap.broker == **name && gap.address.is_none()));
    notes.extend(diagnostics::explain_gaps(&format!("broker {name}"), &blind));
    notes
}
