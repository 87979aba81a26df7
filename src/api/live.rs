//! The live feed of flows, over a WebSocket.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use futures_util::SinkExt;
use serde::Deserialize;
use tokio::sync::broadcast::{Receiver, error::RecvError};
use utoipa::IntoParams;

use super::problem::Query;
use super::{Agent, Problem, Shared, access, flows, live_remote};
use crate::api::live_filter::LiveFilter;
use crate::store::Transition;

/// A client that reads nothing for this long is disconnected, which frees its slot.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest incoming message, in bytes. It is small because the feed ignores what clients send.
const MAX_INCOMING: usize = 1_024;
/// How often a client's access is checked again, and a heartbeat is sent.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// A client of the feed.
pub struct Client {
    /// Whether the client's token or session is still valid.
    pub may_read: Box<dyn Fn() -> bool + Send + Sync>,
    /// A browser cannot see pings, and needs a message to tell a quiet agent from a frozen one.
    pub heartbeat: Option<&'static str>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Selection {
    /// A request address, or a pattern.
    route: Option<String>,
    /// One state, or several with commas between.
    state: Option<String>,
}

/// A WebSocket that sends a `LiveEvent` for each flow that is new or in a new state.
#[utoipa::path(
    get,
    path = "/api/v1/live",
    operation_id = "live",
    params(Selection),
    responses((status = 101, description = "The feed follows"), (status = 503, body = Problem))
)]
pub async fn feed(
    agent: Shared,
    Query(selection): Query<Selection>,
    headers: HeaderMap,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Problem> {
    let config = agent.config.clone();
    let may_read = Box::new(move || access::check_reader(&config.agent, &headers).is_ok());
    open(agent.0, selection, Client { may_read, heartbeat: None }, upgrade).await
}

pub async fn filter(
    agent: &Agent,
    route: Option<&str>,
    state: Option<&str>,
) -> Result<LiveFilter, Problem> {
    let states = flows::states(state)?;
    let (route, pattern) =
        agent.choose_route(None, route).await?.map(|it| (it.text, it.pattern)).unzip();
    Ok(LiveFilter { route, states, pattern: pattern.flatten() })
}

pub async fn open(
    agent: Arc<Agent>,
    selection: Selection,
    client: Client,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Problem> {
    let wanted = filter(&agent, selection.route.as_deref(), selection.state.as_deref()).await?;
    let upgrade = upgrade.map_err(|error| {
        Problem::new(error.status(), "this route is a WebSocket; `brokerscope watch` reads it")
    })?;
    let full = |_| {
        Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the live feed has all the clients that it can take; close one",
        )
    };
    let permit = agent.live_clients.clone().try_acquire_owned().map_err(full)?;
    let commits = agent.live.subscribe();
    let upgrade = upgrade
        .max_message_size(MAX_INCOMING)
        .max_frame_size(MAX_INCOMING)
        .read_buffer_size(MAX_INCOMING);
    Ok(upgrade.max_write_buffer_size(1 << 20).on_upgrade(async move |socket| {
        relay(socket, commits, &agent, wanted, client).await;
        drop(permit);
    }))
}

/// Sends this agent's and the other members' events to the client, until either side ends.
async fn relay(
    mut socket: WebSocket,
    mut commits: Receiver<Arc<[Transition]>>,
    agent: &Agent,
    wanted: LiveFilter,
    client: Client,
) -> Option<()> {
    let mut checks = tokio::time::interval(CHECK_PERIOD);
    checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut from_others = live_remote::follow(agent, &wanted);
    loop {
        let events = tokio::select! {
            commit = commits.recv() => match commit {
                Ok(transitions) => wanted.events(agent, Ok(&transitions)),
                Err(RecvError::Lagged(commits)) => wanted.events(agent, Err(commits)),
                Err(RecvError::Closed) => return None,
            },
            Some(events) = from_others.recv() => events,
            incoming = socket.recv() => incoming?.ok().map(|_| Vec::new())?,
            _ = checks.tick() => Vec::from_iter(client.heartbeat.map(str::to_owned)),
        };
        (client.may_read)().then_some(())?;
        let sent = async {
            for event in events {
                socket.feed(Message::text(event)).await.ok()?;
            }
            socket.flush().await.ok()
        };
        tokio::time::timeout(SEND_TIMEOUT, sent).await.ok()??;
    }
}
