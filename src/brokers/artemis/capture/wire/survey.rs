//! Lists one node's acceptors and connections, and the addresses of older AMQP connections.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::brokers::amqp10::CLIENT_ID_PREFIX;
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::listing::{self, Cell, EVERYTHING};
use crate::clock;
use crate::config::Endpoint;
use crate::model::{GapCause, Name, TimeDelta, Timestamp};
use crate::protocols::connection::Protocol;
use crate::protocols::core::{self, CoreError};
use crate::protocols::traffic::action::{LinkId, ListedLink, Login, Side};
use crate::wire::survey::{ListedConnection, MAX_PORTS, Ports, Survey, socket_address};

const MAX_ROWS: usize = 30_000;
const ACCEPTORS_MAX_AGE: TimeDelta = TimeDelta::minutes(1);
const DEFAULT_PORT: u16 = 61616;
/// A node is one server.
const SERVER: u64 = 0;

/// An element of `acceptorsAsJSON`. Its other parameters include passwords, and are not kept.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Acceptor {
    factory_class_name: String,
    params: Parameters,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Parameters {
    port: Option<Cell>,
    ssl_enabled: Cell,
    /// A list with commas. Empty for all protocols.
    protocols: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConnectionRow {
    #[serde(rename = "connectionID")]
    connection_id: String,
    remote_address: String,
    local_address: String,
    users: String,
    session_count: Cell,
    protocol: String,
    #[serde(rename = "clientID")]
    client_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SessionRow {
    id: String,
    #[serde(rename = "connectionID")]
    connection_id: String,
}

/// A producer or a consumer.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LinkRow {
    address: Name,
    remote_address: String,
}

#[derive(Default)]
pub struct Surveyor {
    /// The ports of the acceptors, with the contact over which they were read, and when.
    acceptors: Option<(Ports, u64, Timestamp)>,
    /// The ids of the Core connections of the last listing, with whether each is an agent's.
    is_own: HashMap<String, bool>,
}

/// Reads `host:port`, with or without a scheme before it.
fn address_of(listed: &str) -> Option<SocketAddr> {
    let (host, port) = listed.rsplit('/').next()?.rsplit_once(':')?;
    socket_address(host, port.parse().ok()?)
}

async fn rows<T: DeserializeOwned>(
    control: &Control,
    operation: &str,
    condition: &str,
) -> core::Result<Vec<T>> {
    let listed = listing::list(control, operation, condition, MAX_ROWS, 1).await?;
    if listed.count > MAX_ROWS {
        return Err(CoreError::Management(format!(
            "there are over {MAX_ROWS}, which are too many to follow"
        )));
    }
    Ok(listed.rows)
}

impl Surveyor {
    pub async fn take(
        &mut self,
        control: &Control,
        endpoint: &Endpoint,
        lacking_links: &[SocketAddr],
    ) -> core::Result<Survey> {
        let mut ports = self.acceptors(control).await?;
        let asked_at = clock::now();
        let listed: Vec<ConnectionRow> = rows(control, "listConnections", EVERYTHING).await?;
        self.find_own(control, &listed).await?;
        let mut connections = Vec::from_iter(listed.iter().map(|row| self.describe(row)));
        if ports.is_empty() {
            // The acceptors are not known, so go by the ports that are in use.
            let in_use = connections.iter().filter_map(|it| Some((it.ends?.1, None)));
            ports.extend(
                in_use.chain([(endpoint.port, endpoint.uses_tls.then_some(GapCause::TlsTraffic))]),
            );
        }

        // Every other protocol names its address in each message.
        let lacking: HashSet<_> = lacking_links.iter().collect();
        let lacks =
            |it: &ListedConnection| it.ends.is_some_and(|(client, _)| lacking.contains(&client));
        if connections.iter().any(lacks) {
            let mut links = sole_addresses(control).await?;
            for connection in connections.iter_mut().filter(|it| lacks(it)) {
                connection.links =
                    connection.ends.map(|(client, _)| links.remove(&client).unwrap_or_default());
            }
        }
        let ports = ports.into_iter().take(MAX_PORTS).collect();
        Ok(Survey {
            asked_at,
            ports,
            servers: vec![SERVER],
            local_servers: Vec::new(),
            connections,
        })
    }

    /// Empty for a broker before 2.20, and for a role that is denied the attribute.
    async fn acceptors(&mut self, control: &Control) -> core::Result<Ports> {
        if let Some((ports, contact, read_at)) = &self.acceptors
            && *contact == control.number
            && clock::now() - *read_at < ACCEPTORS_MAX_AGE
        {
            return Ok(ports.clone());
        }
        let acceptors: Vec<Acceptor> =
            match control.attribute::<String>("broker", "acceptorsAsJSON").await {
                Ok(json) => serde_json::from_str(&json).unwrap_or_default(),
                Err(CoreError::Management(_) | CoreError::JolokiaRefused(_)) => Vec::new(),
                Err(error) => return Err(error),
            };
        let ports = acceptors.iter().filter(|it| !it.factory_class_name.contains("InVM")).map(
            |Acceptor { params, .. }| {
                let is_decoded = params.protocols.is_empty()
                    || params.protocols.split(',').any(|it| protocol(it.trim()).is_some());
                let unreadable = match params.ssl_enabled.0 {
                    0 => (!is_decoded).then_some(GapCause::UndecodedProtocol),
                    _ => Some(GapCause::TlsTraffic),
                };
                (params.port.as_ref().map_or(DEFAULT_PORT, |port| port.0 as u16), unreadable)
            },
        );
        Ok(self.acceptors.insert((ports.collect(), control.number, clock::now())).0.clone())
    }

    /// A Core connection has no name, so an agent's is known by the names of its sessions.
    async fn find_own(&mut self, control: &Control, listed: &[ConnectionRow]) -> core::Result<()> {
        let core = listed.iter().filter(|row| row.protocol == "CORE" && row.session_count.0 > 0);
        if core.clone().any(|row| !self.is_own.contains_key(&row.connection_id)) {
            let sessions: Vec<SessionRow> =
                rows(control, "listSessions", &listing::contains("id", CLIENT_ID_PREFIX)).await?;
            let own = sessions.iter().filter(|session| session.id.starts_with(CLIENT_ID_PREFIX));
            let own: HashSet<&String> = own.map(|session| &session.connection_id).collect();
            self.is_own = core
                .map(|row| (row.connection_id.clone(), own.contains(&row.connection_id)))
                .collect();
        }
        Ok(())
    }

    fn describe(&self, row: &ConnectionRow) -> ListedConnection {
        let given = |text: &str| (!text.is_empty()).then(|| Name::from(text));
        ListedConnection {
            server: SERVER,
            ends: address_of(&row.remote_address)
                .zip(address_of(&row.local_address).map(|it| it.port())),
            is_described: true,
            protocol: protocol(&row.protocol),
            is_irrelevant: row.client_id.starts_with(CLIENT_ID_PREFIX)
                || self.is_own.get(&row.connection_id) == Some(&true),
            login: Login {
                user: given(&row.users),
                name: given(&row.client_id),
                ..Login::default()
            },
            links: None,
        }
    }
}

fn protocol(name: &str) -> Option<Protocol> {
    match name {
        "CORE" => Some(Protocol::Core),
        "AMQP" => Some(Protocol::Amqp10),
        "OPENWIRE" => Some(Protocol::OpenWire),
        _ => None,
    }
}

/// The broker lists no link's handle. So an address is known only for a client whose links in one
/// direction all have it.
async fn sole_addresses(control: &Control) -> core::Result<HashMap<SocketAddr, Vec<ListedLink>>> {
    let mut links = HashMap::<_, Vec<_>>::default();
    for (sender, operation) in [(Side::Client, "listProducers"), (Side::Broker, "listConsumers")] {
        let mut addresses = HashMap::<SocketAddr, BTreeSet<Name>>::default();
        let listed = match rows::<LinkRow>(control, operation, EVERYTHING).await {
            // A link that closes meanwhile can fail the listing.
            Err(CoreError::Management(_)) => continue,
            listed => listed?,
        };
        for LinkRow { address, remote_address } in listed {
            if let Some(client) = address_of(&remote_address) {
                addresses.entry(client).or_default().insert(address);
            }
        }
        for (client, mut all) in addresses.into_iter().filter(|(_, all)| all.len() == 1) {
            let named = all.pop_first().filter(|address| !matches!(&**address, "" | "ANONYMOUS"));
            let link = named.map(|address| ListedLink {
                sender,
                id: LinkId::Any,
                address,
                is_settled: false,
            });
            links.entry(client).or_default().extend(link);
        }
    }
    Ok(links)
}
