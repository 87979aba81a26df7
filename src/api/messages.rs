//! Reads and sends whole messages.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::Admin;
use super::body::Body;
use super::problem::{Path, Query};
use super::repair_views::{MessageBatch, Messages, Sent};
use super::{Agent, Answer, Problem, Shared};
use crate::brokers::repair::{Browsed, Page};
use crate::model::explain::plural::agreeing;
use crate::model::message::{Message, Transport};
use crate::model::repair::ParkedOrigins;
use crate::model::stats::queue_snapshot::QueueKind;
use crate::repair::Located;

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 500;
const LONGEST_FILTER: usize = 20_000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Listing {
    /// In the broker's filter syntax.
    filter: Option<String>,
    /// How many matching messages to pass over, on each node. In a stream or a topic, the id to start from.
    offset: Option<usize>,
    /// From 1 to 500, on each node. The default is 50.
    limit: Option<usize>,
    node: Option<String>,
}

/// A page of a queue's waiting messages, which stay in it.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}/messages", params(("broker" = String, Path), ("queue" = String, Path), Listing),
    responses((status = 200, body = Messages), (status = 400, body = Problem), (status = 404, body = Problem))
)]
pub async fn browse(
    agent: Shared,
    Path((broker, queue)): Path<(String, String)>,
    Query(listing): Query<Listing>,
) -> Answer<Messages> {
    let offset = listing.offset.unwrap_or(0);
    let limit = listing.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_LIMIT).contains(&limit) {
        return Err(Problem::bad_parameter(
            "limit",
            format!("give a number from 1 to {MAX_LIMIT}"),
        ));
    }
    let page =
        Page { filter: listing.filter.filter(|filter| !filter.trim().is_empty()), offset, limit };
    if page.filter.as_ref().is_some_and(|filter| filter.len() > LONGEST_FILTER) {
        return Err(Problem::bad_parameter(
            "filter",
            format!("keep it under {LONGEST_FILTER} bytes"),
        ));
    }
    let _permit = agent.jobs.scans.acquire().await;
    let Located { found, errors } =
        agent.jobs.broker_handle(Some(&broker))?.locate(&queue, listing.node.as_deref()).await?;
    let mut warnings: Vec<String> =
        errors.iter().map(|error| format!("a node is left out: {error}")).collect();
    if listing.node.is_none() {
        warnings.extend(agent.left_out(&broker, &queue).await);
    }
    let parked = agent.jobs.parked_origins(&broker, &found).await?;
    let mut all = Vec::new();

    let mut transport = Transport::Core;
    let mut next_offset = None;
    for (node, state) in found {
        let chosen = node.transports.choose(&state, offset)?;
        let browsed = chosen.browse(&queue, &page).await?;
        transport = transport.max(
            browsed.first().and_then(|(message, _)| message.transport).unwrap_or(chosen.kind()),
        );
        let last = browsed.last().filter(|_| browsed.len() == limit);
        next_offset = next_offset.or(last.map(|(_, last)| chosen.next_offset(&page, last)));
        let has_disturbed = !browsed.is_empty() && state.kind != QueueKind::Stream;
        if let Some(cost) = node.transports.read_cost()
            && has_disturbed
        {
            warnings.push(cost.to_owned());
        }
        all.extend(browsed);
        let hidden = state.counters.in_delivery + state.counters.scheduled;
        if hidden > 0 {
            warnings.push(format!(
                "{hidden} in delivery or scheduled on {}, and may not show",
                node.name,
                hidden = agreeing(hidden, "message is", "messages are")
            ));
        }
    }
    Ok(Json(Messages {
        transport,
        messages: with_flows(&agent, &broker, all, &parked).await?,
        next_offset,
        warnings,
    }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct NodeParam {
    /// Needed only if several nodes have a message with this id.
    node: Option<String>,
}

/// One message, with its whole body.
#[utoipa::path(
    get, path = "/api/v1/brokers/{broker}/queues/{queue}/messages/{id}", operation_id = "message",
    params(("broker" = String, Path), ("queue" = String, Path), ("id" = String, Path), NodeParam),
    responses((status = 200, body = Message), (status = 404, body = Problem))
)]
pub async fn detail(
    agent: Shared,
    Path((broker, queue, id)): Path<(String, String, String)>,
    Query(place): Query<NodeParam>,
) -> Answer<Message> {
    let id = id
        .trim()
        .parse()
        .map_err(|_| Problem::bad_parameter("id", "give the number that a browse shows as `id`"))?;
    let _permit = agent.jobs.scans.acquire().await;
    let mut all = Vec::new();
    let found =
        agent.jobs.broker_handle(Some(&broker))?.locate(&queue, place.node.as_deref()).await?.found;
    let parked = agent.jobs.parked_origins(&broker, &found).await?;
    for (node, state) in found {
        all.extend(node.transports.choose(&state, 0)?.detail(&queue, id).await?);
    }
    if all.len() > 1 {
        return Err(Problem::bad_parameter(
            "node",
            format!("several nodes have a message {id}; name one"),
        ));
    }
    let missing = || {
        Problem::new(
            StatusCode::NOT_FOUND,
            format!("{queue} has no waiting message {id}; it may have been consumed or moved"),
        )
    };
    with_flows(&agent, &broker, all, &parked).await?.pop().map(Json).ok_or_else(missing)
}

/// Adds to each message its origin and, if a flow that did not complete is stored, that flow's id.
async fn with_flows(
    agent: &Agent,
    broker: &str,
    mut browsed: Vec<Browsed>,
    parked: &ParkedOrigins,
) -> Result<Vec<Message>, Problem> {
    for (_, summary) in &mut browsed {
        parked.restore(summary);
    }
    let ids: Vec<_> = browsed.iter().filter_map(|(_, summary)| summary.flow_id(broker)).collect();
    let stored = if ids.is_empty() {
        Default::default()
    } else {
        agent.queries.not_completed_among(ids).await?
    };
    let linked = browsed.into_iter().map(|(message, summary)| {
        let flow_id = summary.flow_id(broker).filter(|id| stored.contains(id));
        let origin = summary.origin.address.as_deref().map(str::to_owned);
        Message { flow_id: flow_id.map(|id| id.to_string()), origin, ..message }
    });
    Ok(linked.collect())
}

/// Sends one message, or `{"messages":[…]}`, to this queue alone.
#[utoipa::path(
    post, path = "/api/v1/brokers/{broker}/queues/{queue}/messages", params(("broker" = String, Path), ("queue" = String, Path)),
    request_body = Message, responses((status = 200, body = Sent), (status = 400, body = Problem), (status = 403, body = Problem))
)]
pub async fn send(
    agent: Shared,
    admin: Admin,
    Path((broker, queue)): Path<(String, String)>,
    Body(body): Body<serde_json::Value>,
) -> Answer<Sent> {
    let messages = if body.get("messages").is_some() {
        serde_path_to_error::deserialize(body).map(|batch: MessageBatch| batch.messages)
    } else {
        serde_path_to_error::deserialize(body).map(|message| vec![message])
    };
    let messages = messages.map_err(|error| Problem::bad_parameter("the message", error))?;
    // Send in a separate task, so that a caller who disconnects cannot leave a send half done and
    // unrecorded.
    let sent = tokio::spawn(async move {
        let broker = agent.jobs.broker_handle(Some(&broker))?;
        let mut sent = 0;
        let outcome = agent.jobs.send(broker, &queue, &messages, &admin.0, &mut sent).await;
        let (node, transport) =
            outcome.map_err(|error| Problem { sent: Some(sent), ..error.into() })?;
        Ok(Json(Sent { transport, node: node.to_string(), sent }))
    });
    sent.await
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
}
