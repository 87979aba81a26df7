//! Stored flows.

use axum::Json;
use axum::http::StatusCode;
use futures_util::TryFutureExt;
use serde::Deserialize;
use strum::IntoEnumIterator;
use utoipa::IntoParams;

use super::problem::{Path, Query};
use super::{Answer, Problem, Shared, views};
use crate::clock;
use crate::model::flow::EventKind;
use crate::model::time_input::{parse_instant, parse_start};
use crate::model::{FlowId, State, TimeDelta, Timestamp};
use crate::store::{Cursor, FlowFilter};

const DEFAULT_LIMIT: u32 = 100;
const MAX_LIMIT: u32 = 10_000;

pub fn limit(asked: Option<u32>) -> Result<u32, Problem> {
    let limit =
        Some(asked.unwrap_or(DEFAULT_LIMIT)).filter(|limit| (1..=MAX_LIMIT).contains(limit));
    limit.ok_or_else(|| {
        Problem::bad_parameter("limit", format!("give a number from 1 to {MAX_LIMIT}"))
    })
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query, rename_all = "camelCase")]
pub struct Search {
    broker: Option<String>,
    /// A request address, or a pattern.
    route: Option<String>,
    /// A method, task or pattern.
    operation: Option<String>,
    /// The service that called, and the one that answered.
    requester: Option<String>,
    responder: Option<String>,
    /// One state, or several with commas between.
    state: Option<String>,
    /// When the request was sent: a time such as `06:17` in UTC, `now`, or a duration ago such as `10m`.
    since: Option<String>,
    until: Option<String>,
    /// When the agent first saw the request, which is the time that statistics go by.
    seen_since: Option<String>,
    correlation_id: Option<String>,
    message_id: Option<String>,
    trace_id: Option<String>,
    /// A correlation, message, trace or flow id, or a `traceparent`.
    any_id: Option<String>,
    /// From 1 to 10,000. The default is 100.
    limit: Option<u32>,
    /// The `nextCursor` of the page before.
    cursor: Option<String>,
}

/// Flows, newest first.
#[utoipa::path(
    get,
    path = "/api/v1/rr/flows",
    operation_id = "flows",
    params(Search),
    responses((status = 200, body = views::Flows), (status = 400, body = Problem))
)]
pub async fn list(agent: Shared, Query(search): Query<Search>) -> Answer<views::Flows> {
    let limit = limit(search.limit)?;
    let instant = |text: &str| parse_instant(text, clock::now());
    let start = |text: &str| parse_start(text, clock::now());
    let trimmed = |text: Option<String>| text.map(|it| it.trim().to_owned());
    let broker = trimmed(search.broker);
    agent.check_broker(broker.as_deref()).await?;
    let route = agent.choose_route(broker.as_deref(), search.route.as_deref()).await?;
    let filter = FlowFilter {
        id: None,
        oldest_first: false,
        states: states(search.state.as_deref())?,
        since: parameter("since", search.since, start)?,
        seen_since: parameter("seenSince", search.seen_since, start)?,
        until: parameter("until", search.until, instant)?,
        trace_id: parameter("traceId", search.trace_id, |text| {
            const_hex::decode_to_array(text).or(Err("a trace id has 32 hexadecimal digits"))
        })?,
        before: parameter("cursor", search.cursor, |text| {
            cursor(text).ok_or("pass the `nextCursor` of an earlier answer")
        })?,
        broker,
        is_pattern: route.as_ref().is_some_and(|it| it.pattern.is_some()),
        route: route.map(|it| it.text),
        operation: trimmed(search.operation),
        requester: trimmed(search.requester),
        responder: trimmed(search.responder),
        correlation_id: search.correlation_id,
        message_id: search.message_id,
        any_id: trimmed(search.any_id),
    };
    if filter.since.zip(filter.until).is_some_and(|(since, until)| until <= since) {
        return Err(Problem::bad_parameter("until", "it is not later than `since`; swap the two"));
    }

    let ((mut found, partial_result), history) =
        tokio::try_join!(agent.queries.flows(filter, limit + 1).err_into(), agent.history())?;
    let has_more = found.len() > limit as usize;
    found.truncate(limit as usize);
    let next_cursor = found
        .last()
        .filter(|_| has_more)
        .map(|last| format!("{}_{}", last.flow.started_at.0, last.flow.id));
    Ok(Json(views::Flows {
        flows: found.iter().map(|stored| views::Flow::new(&stored.broker, &stored.flow)).collect(),
        next_cursor,
        history,
        partial_result,
    }))
}

/// One flow, with its timeline.
#[utoipa::path(
    get,
    path = "/api/v1/rr/flows/{id}",
    operation_id = "flow",
    params(("id" = String, Path)),
    responses((status = 200, body = views::FlowDetail), (status = 404, body = Problem))
)]
pub async fn one(agent: Shared, Path(id): Path<String>) -> Answer<views::FlowDetail> {
    let filter =
        FlowFilter { id: parameter("id", Some(id.clone()), str::parse)?, ..FlowFilter::default() };
    let (mut found, partial_result) = agent.queries.flows(filter, 1).await?;
    let missing = || {
        let cause = match partial_result.missing_members.join(" or ") {
            members if partial_result.partial => {
                format!("it may be with member {members}, which is out of reach")
            }
            _ => "retention may have removed it".to_owned(),
        };
        Problem::new(StatusCode::NOT_FOUND, format!("there is no flow {id}; {cause}"))
    };
    let stored = found.pop().ok_or_else(missing)?;

    let timeline = stored.flow.events.iter().map(|event| views::Event {
        at: event.at.to_iso(),
        kind: event.kind,
        detail: event.detail.as_deref().map(str::to_owned),
    });
    Ok(Json(views::FlowDetail {
        flow: views::Flow::new(&stored.broker, &stored.flow),
        explanation: stored.flow.reason.map(|reason| reason.explain().to_owned()),
        queued_ms: stored.flow.queued_for().map(TimeDelta::as_millis_f64),
        responder_ms: stored.flow.in_responder_for().map(TimeDelta::as_millis_f64),
        timeline: timeline.collect(),
        dead_letter: (stored.flow.event(EventKind::DeadLettered))
            .and_then(|event| event.dead_letter.clone()),
    }))
}

fn parameter<T, E: std::fmt::Display>(
    name: &str,
    text: Option<String>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, Problem> {
    text.map(|text| parse(text.trim()).map_err(|error| Problem::bad_parameter(name, error)))
        .transpose()
}

pub fn states(list: Option<&str>) -> Result<Vec<State>, Problem> {
    let names = list.unwrap_or_default().split(',').map(str::trim).filter(|name| !name.is_empty());
    let unknown = |name: &str| {
        let known: Vec<&str> = State::iter().map(Into::into).collect();
        Problem::bad_parameter("state", format!("{name:?} is not one of {}", known.join(", ")))
    };
    names.map(|name| name.replace('-', "_").parse().map_err(|_| unknown(name))).collect()
}

fn cursor(text: &str) -> Option<Cursor> {
    let (started_at, id) = text.split_once('_')?;
    Some(Cursor(Timestamp(started_at.parse().ok()?), id.parse::<FlowId>().ok()?.0.cast_signed()))
}
