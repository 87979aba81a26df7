//! The other members' part of the live feed.
//!
//! The member that a client is connected to polls the others for events. Each of those keeps a
//! subscription to its own feed for that client, and drops it once the polls have stopped.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Agent;
use crate::api::live_filter::LiveFilter;
use crate::cluster::Rpc;
use crate::lock;
use crate::model::cluster::Member;
use crate::store::Transition;

const PERIOD: Duration = Duration::from_millis(200);
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
/// A subscription that has not been polled for this long is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SUBSCRIPTIONS: usize = 256;

/// The subscriptions of other members' clients, by client id, each with the time of its last poll.
pub type Subscriptions = Mutex<HashMap<u64, (Receiver<Arc<[Transition]>>, Instant)>>;

#[derive(Serialize, Deserialize)]
pub struct PollFeed {
    client: u64,
    wanted: LiveFilter,
}

impl Rpc for PollFeed {
    const NAME: &str = "live";
    /// Each event as JSON.
    type Answer = Vec<String>;
}

/// Answers a poll with the events since the client's last poll. A new client gets no events while
/// `MAX_SUBSCRIPTIONS` subscriptions exist.
pub async fn tell(
    agent: Arc<Agent>,
    _: Member,
    PollFeed { client, wanted }: PollFeed,
) -> Vec<String> {
    let mut subscriptions = lock(&agent.subscriptions);
    let mut events = Vec::new();
    subscriptions.retain(|_, (_, asked_at)| asked_at.elapsed() < IDLE_TIMEOUT);
    if subscriptions.len() < MAX_SUBSCRIPTIONS || subscriptions.contains_key(&client) {
        let (commits, asked_at) =
            subscriptions.entry(client).or_insert_with(|| (agent.live.subscribe(), Instant::now()));
        *asked_at = Instant::now();
        for _ in 0..commits.len() {
            match commits.try_recv() {
                Ok(transitions) => events.extend(wanted.events(&agent, Ok(&transitions))),
                Err(TryRecvError::Lagged(commits)) => {
                    events.extend(wanted.events(&agent, Err(commits)))
                }
                Err(_) => break,
            }
        }
    }
    events
}

/// Polls the other members for events until the returned receiver is dropped.
pub fn follow(agent: &Agent, wanted: &LiveFilter) -> mpsc::Receiver<Vec<String>> {
    let (sender, events) = mpsc::channel(1);
    let rpc = PollFeed { client: uuid::Uuid::new_v4().as_u64_pair().1, wanted: wanted.clone() };
    if let Some(cluster) = agent.cluster.clone() {
        tokio::spawn(async move {
            loop {
                let answers = cluster.ask_all(&rpc, QUERY_TIMEOUT).await;
                let events = answers.given.into_iter().flat_map(|(_, events)| events);
                if sender.send(events.collect()).await.is_err() {
                    return;
                }
                tokio::time::sleep(PERIOD).await;
            }
        });
    }
    events
}
