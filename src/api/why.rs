//! Explains in plain sentences what is happening on a route.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use strum::IntoEnumIterator;
use utoipa::IntoParams;

use super::problem::Query;
use super::{Agent, Answer, Problem, Shared, brokers, names, stats, views};
use crate::clock;
use crate::model::capture::responders::consumer_name;
use crate::model::explain::diagnostics::{self, NoteKind};
use crate::model::explain::why::{Backlog, RouteSummary, is_failed};
use crate::model::flow::DeadlineSource;
use crate::model::glob::Glob;
use crate::model::stats::findings::FindingKind;
use crate::model::{State, TimeDelta};
use crate::query::snapshot::{BrokerSnapshot, ClusterSnapshot, Depth};
use crate::store::{FlowFilter, RouteOperations, RouteTotals, StoredGap, Window};

const EXAMPLES: u32 = 3;
/// How many of the latest error replies are read for their types.
const ERRORS_READ: u32 = 200;
/// How many of the latest flows are read for their time in the queue.
const FLOWS_TIMED: u32 = 200;
/// The most routes explained for one pattern. The routes with the most failures are chosen.
const MAX_ROUTES: usize = 10;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WhyParams {
    /// A request address, or a pattern.
    route: String,
    broker: Option<String>,
    /// How far back to look. The default is `15m`.
    window: Option<String>,
}

/// What is happening on a route, in plain sentences.
#[utoipa::path(get, path = "/api/v1/rr/why", params(WhyParams), responses((status = 200, body = views::Why), (status = 404, body = Problem)))]
pub async fn why(agent: Shared, Query(query): Query<WhyParams>) -> Answer<views::Why> {
    let window = stats::window(query.window.as_deref())?;
    query.broker.as_deref().map(|name| agent.broker(name)).transpose()?;
    let (totals, cluster_snapshot) = tokio::join!(
        agent.queries.totals(window, Some(&query.route)),
        agent.queries.cluster_snapshot(Depth::Responders)
    );
    let (mut routes, gaps, partial_result) = totals?;
    let asked = Glob::new(query.route.trim());
    let known = routes.clone();
    routes.retain(|route| {
        query.broker.as_deref().is_none_or(|name| *name == *route.broker)
            && route.address.as_deref().is_some_and(|address| asked.matches(address))
    });
    if routes.is_empty() {
        return Err(no_such_route(&cluster_snapshot, asked.pattern(), &known));
    }
    routes.sort_by_key(|route| {
        let failed = route.verdicts.iter().filter(|((state, _), _)| is_failed(*state));
        std::cmp::Reverse(failed.map(|(_, count)| count).sum::<u64>())
    });

    let operations = agent.queries.operations(window, Some(&query.route)).await?;
    let mut explanations = Vec::new();
    for route in routes.iter().take(MAX_ROUTES) {
        explanations
            .push(tell(&agent, &cluster_snapshot, route, window, &gaps, &operations).await?);
    }
    Ok(Json(views::Why { routes: explanations, partial_result }))
}

fn no_such_route(
    cluster_snapshot: &ClusterSnapshot,
    asked: &str,
    known: &[RouteTotals],
) -> Problem {
    let mut views = cluster_snapshot.brokers.iter().flat_map(|broker| broker.current_views());
    if !views.any(|(_, view)| view.snapshot.addresses.contains_key(asked)) {
        return names::no_such_route(
            asked,
            known.iter().filter_map(|route| route.address.as_deref()),
        );
    }
    let remedy = "the address exists, but is not declared or has shown no request; `brokerscope tap` sees healthy ones";
    Problem::new(StatusCode::NOT_FOUND, format!("{asked:?} is not a route; {remedy}"))
}

async fn tell(
    agent: &Agent,
    cluster_snapshot: &ClusterSnapshot<'_>,
    route: &RouteTotals,
    window: Window,
    gaps: &[StoredGap],
    operations: &RouteOperations,
) -> Result<views::RouteExplanation, Problem> {
    let broker = cluster_snapshot.broker(&route.broker);
    let address = route.address.clone().unwrap_or_default();
    let failed = FlowFilter {
        broker: Some(route.broker.to_string()),
        route: Some(address.to_string()),
        states: State::iter().filter(|state| is_failed(*state)).collect(),
        seen_since: Some(window.from),
        ..FlowFilter::default()
    };
    let has_successes = route.verdicts.contains_key(&(State::Completed, None));
    let (latest, _) = agent.queries.flows(failed.clone(), EXAMPLES).await?;
    let first =
        agent.queries.flows(FlowFilter { oldest_first: true, ..failed.clone() }, 1).await?.0.pop();
    let has_errors = route.verdicts.contains_key(&(State::ErrorReply, None));
    let errors = FlowFilter { states: vec![State::ErrorReply], ..failed.clone() };
    let (errors, _) = agent.queries.flows(errors, if has_errors { ERRORS_READ } else { 0 }).await?;
    let (newest, _) = agent
        .queries
        .flows(FlowFilter { states: Vec::new(), ..failed.clone() }, FLOWS_TIMED)
        .await?;
    let own_operations = operations.get(&(route.broker.clone(), address.clone()));
    let own_operations = own_operations.map(|it| it.busiest_first()).unwrap_or_default();
    // Successes have no index of their own, so query for one only if the totals show that one
    // exists.
    let limit = u32::from(has_successes && !latest.is_empty());
    let answered = agent
        .queries
        .flows(FlowFilter { states: vec![State::Completed], ..failed }, limit)
        .await?
        .0
        .pop();

    let summary = RouteSummary {
        window: TimeDelta::seconds((window.to - window.from).whole_seconds()),
        facts: stats::facts(route, broker, gaps),
        failing: first
            .zip(latest.first())
            .map(|(first, last)| (first.flow.started_at, last.flow.started_at)),
        last_answered: answered.map(|it| it.flow.started_at),
        backlog: broker.and_then(|broker| backlog(broker, &address)),
        responders: broker.map(|broker| broker.responder_events(&address)).unwrap_or_default(),
        examples: latest
            .iter()
            .map(|it| (it.flow.state, const_hex::encode(it.flow.trace_id())))
            .collect(),
        operations: own_operations.into_iter().map(|(name, it)| (name, it.counts())).collect(),
        splits: newest
            .iter()
            .filter_map(|it| Some([it.flow.queued_for()?, it.flow.in_responder_for()?]))
            .collect(),
        error_types: errors.into_iter().filter_map(|it| it.flow.labels.error_type).collect(),
    };

    let mut notes = diagnostics::diagnose(&summary.facts);
    notes.retain(|note| note.kind != NoteKind::Failures);
    let mut deadlines = latest.iter().chain(&newest).filter_map(|it| it.flow.deadline);
    if deadlines.any(|deadline| deadline.source == DeadlineSource::Default) {
        notes.push(diagnostics::explain_default_deadline(&address));
    }
    notes.extend(broker.into_iter().flat_map(|broker| stats::blind_spots(broker, gaps)));
    Ok(views::RouteExplanation {
        broker: route.broker.to_string(),
        request_address: address.to_string(),
        sentences: summary.tell(clock::now()),
        remedy: summary.remedy().map(str::to_owned),
        trace_ids: summary.examples.into_iter().map(|(_, trace_id)| trace_id).collect(),
        notes,
    })
}

fn backlog(broker: &BrokerSnapshot, address: &str) -> Option<Backlog> {
    let load = stats::address_load(broker, address)?;
    let mut consumers = Vec::new();
    for (_, view) in broker.current_views() {
        let queues = view.snapshot.addresses.get(address).map_or(&[][..], |stats| &stats.queues);
        let own =
            view.consumers.iter().filter(|it| queues.iter().any(|queue| queue.name == it.queue));
        consumers.extend(
            own.map(|it| (consumer_name(it.user.as_deref(), &it.remote_address), it.holds)),
        );
    }
    let stalls = brokers::findings_of(broker, |it| {
        it.kind == FindingKind::Stalled && *it.address == *address
    });
    Some(Backlog {
        waiting: load.depth.saturating_sub(load.in_delivery),
        held: load.in_delivery,
        consumer_count: load.consumers,
        consumers,
        is_lag: broker.adapter.queue_semantics().retains_consumed,
        is_stalled: !stalls.is_empty(),
    })
}
