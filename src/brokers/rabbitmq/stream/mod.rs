//! Streams: where their members and clients are, and connections to the right nodes.

mod client;
mod clients;
mod connector;
mod messages;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use self::client::Client;
use self::connector::Connector;
pub use self::messages::OverStream;
use super::connection::Connection;
use super::management::NodeInfo;
use super::stats::{Listing, StatsReader};
use crate::brokers::health::{HealthSlot, PartHealth};
use crate::brokers::{BrokerError, ErrorKind, Topology};
use crate::model::Name;
use crate::model::text::printable;
use crate::model::topology::{
    self, Advertised, Layout, LayoutKind, LayoutSource, Members, NodeNames, Role,
};

const CLIENTS_AGE: Duration = Duration::from_secs(3);
/// How long to wait after a refusal, as each refusal is a line in the broker's log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(30);

#[derive(Default)]
struct State {
    client: Option<Client>,
    refusal: Option<(Instant, BrokerError)>,
    names: NodeNames,
    clients: Option<(Instant, Result<Vec<topology::Client>, BrokerError>)>,
}

pub struct StreamTopology {
    connection: Arc<Connection>,
    stats: Arc<StatsReader>,
    health: HealthSlot,
    state: tokio::sync::Mutex<State>,
}

impl StreamTopology {
    pub fn new(connection: Arc<Connection>, stats: Arc<StatsReader>, health: HealthSlot) -> Self {
        Self { connection, stats, health, state: Default::default() }
    }

    /// Returns `None` while no stream is known.
    pub fn health(&self) -> Option<PartHealth> {
        self.stats
            .listing()
            .filter(|listing| !listing.streams.is_empty())
            .map(|_| self.health.get())
    }

    /// Connects to a node on which the placement policy wants a client of this stream with this
    /// role.
    async fn connect(&self, stream: &str, role: Role) -> Result<Client, BrokerError> {
        let mut connector =
            Connector::new(&self.connection, &self.stats.management.facts().await?)?;
        let name = Name::from(stream);
        let mut client = connector.any().await?;
        let shown = printable(stream);
        let members = client.metadata(&[&name]).await?.remove(&name);
        let members = members.ok_or_else(|| {
            BrokerError::transient(format!("stream {shown} is not available just now"))
                .with_remedy("try again")
        })?;
        match self.connection.cluster.policy.place(role, &members) {
            Ok(Some(wanted)) => {
                let part = if wanted.first().copied() == members.leader.as_ref() {
                    "the leader"
                } else {
                    "a replica"
                };
                connector.reach(client, &wanted, &format!("{part} of stream {shown}")).await
            }
            Ok(None) => Ok(client),
            Err(why) => {
                client.close().await;
                let error = BrokerError::transient(format!("stream {shown} {why}"));
                let kind =
                    if members.leader.is_some() { ErrorKind::Config } else { ErrorKind::Transient };
                Err(BrokerError { kind, ..error })
            }
        }
    }

    /// Whether a producer and a consumer of this stream can reach their nodes.
    pub async fn try_placement(&self, stream: &str) -> Result<(), BrokerError> {
        for role in [Role::Producer, Role::Consumer] {
            self.connect(stream, role).await?.close().await;
        }
        Ok(())
    }

    /// Asks for the members of every stream. The broker announces changes only to a stream's own
    /// clients, so the agent has to poll.
    async fn ask(
        &self,
        state: &mut State,
        listing: &Listing,
        facts: &NodeInfo,
    ) -> Result<BTreeMap<Name, Members<Advertised>>, BrokerError> {
        let streams: Vec<&Name> = listing.streams.keys().collect();
        if let Some(mut client) = state.client.take()
            && let Ok(seen) = client.metadata(&streams).await
        {
            state.client = Some(client);
            return Ok(seen);
        }
        if let Some((_, error)) =
            state.refusal.as_ref().filter(|(at, _)| at.elapsed() < PAUSE_AFTER_REFUSAL)
        {
            return Err(error.clone());
        }

        let dialled = Connector::new(&self.connection, facts)?.any().await;
        state.refusal = dialled
            .as_ref()
            .err()
            .filter(|error| error.is_permanent())
            .map(|error| (Instant::now(), error.clone()));
        let mut client = dialled?;
        let seen = client.metadata(&streams).await?;
        state.client = Some(client);
        Ok(seen)
    }

    pub async fn close(&self) {
        if let Some(client) = self.state.try_lock().ok().and_then(|mut state| state.client.take()) {
            client.close().await;
        }
    }
}

#[async_trait]
impl Topology for StreamTopology {
    async fn layout(&self) -> Result<Layout, BrokerError> {
        let listing = self
            .stats
            .listing()
            .ok_or_else(|| BrokerError::transient("the queues have not been listed"))?;
        let mut layout = Layout {
            groups: Vec::new(),
            policy: Some(self.connection.cluster.policy),
            nodes: BTreeMap::new(),
            streams: listing.streams.clone(),
            clients: Vec::new(),
            kind: LayoutKind::Streams,
            source: LayoutSource::Management,
        };
        if listing.streams.is_empty() {
            self.close().await;
            return Ok(layout);
        }

        let state = &mut *self.state.lock().await;
        let facts = self.stats.management.facts().await?;
        let seen = self.ask(state, &listing, &facts).await;
        let mut listeners: Vec<(Name, u32)> = facts
            .listeners
            .iter()
            .filter(|it| it.protocol.starts_with("stream"))
            .map(|it| (it.node.clone(), it.port.into()))
            .collect();
        if facts.listeners.is_empty() {
            let running: std::collections::BTreeSet<_> =
                listing.streams.values().flat_map(Members::running).collect();
            listeners.extend(running.into_iter().map(|node| (node.clone(), 0)));
        }
        if let Ok(seen) = &seen {
            let both: Vec<_> = seen
                .iter()
                .filter_map(|(name, seen)| Some((seen, listing.streams.get(name)?)))
                .collect();
            state.names.learn(&listeners, &both);
            for (members, seen) in layout
                .streams
                .iter_mut()
                .filter_map(|(name, members)| Some((members, seen.get(name)?)))
            {
                *members = state.names.name(seen, members);
            }
            layout.source = LayoutSource::StreamProtocol;
        }

        let running = facts
            .listeners
            .iter()
            .map(|it| &it.node)
            .chain(layout.streams.values().flat_map(Members::running));
        layout.nodes = running
            .map(|node| {
                (
                    node.clone(),
                    state.names.address_of(node).map(|address| address.to_string().into()),
                )
            })
            .collect();

        let (_, clients) =
            match state.clients.take().filter(|(read_at, _)| read_at.elapsed() < CLIENTS_AGE) {
                Some(fresh) => state.clients.insert(fresh),
                None => state.clients.insert((
                    Instant::now(),
                    clients::read(&self.stats.management, &listing).await,
                )),
            };
        layout.clients =
            self.health.record(seen.and(clients.clone())).or(clients.clone()).unwrap_or_default();
        Ok(layout)
    }
}
