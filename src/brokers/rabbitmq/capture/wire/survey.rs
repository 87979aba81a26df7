//! Lists the cluster's listeners and connections, and the consumers and links of older connections.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use foldhash::HashMap;
use serde::Deserialize;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::or_default;
use crate::brokers::rabbitmq::management::{Listener, Management};
use crate::brokers::rabbitmq::session::CONNECTION_PREFIX;
use crate::brokers::rabbitmq::stats::Named;
use crate::brokers::wire::not_on_this_host;
use crate::clock;
use crate::config::RabbitConfig;
use crate::model::ids::hash;
use crate::model::{GapCause, Name};
use crate::protocols::connection::Protocol;
use crate::protocols::traffic::action::{LinkId, ListedLink, Login, Side};
use crate::wire::survey::{ListedConnection, MAX_PORTS, Survey, is_local, socket_address};

const MAX_PAGES: u32 = 60;
const COLUMNS: &str =
    "name,node,vhost,user,protocol,port,peer_host,peer_port,user_provided_name,container_id";
const CONSUMER_COLUMNS: &str = "queue.name,consumer_tag,ack_required,channel_details";
/// Each AMQP 1.0 connection takes a call of its own.
const SESSIONS_AT_ONCE: usize = 10;

#[derive(Deserialize)]
struct Page {
    items: Vec<Connection>,
    page_count: u32,
}

/// The broker lists a connection's name, node, virtual host and user at once. The other fields come
/// from its statistics, up to five seconds later.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Connection {
    name: String,
    node: String,
    #[serde(deserialize_with = "or_default")]
    vhost: Option<Name>,
    #[serde(deserialize_with = "or_default")]
    user: Option<Name>,
    #[serde(deserialize_with = "or_default")]
    protocol: String,
    #[serde(deserialize_with = "or_default")]
    port: u16,
    #[serde(flatten)]
    peer: Peer,
    #[serde(deserialize_with = "or_default")]
    user_provided_name: Option<Name>,
    #[serde(deserialize_with = "or_default")]
    container_id: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Peer {
    #[serde(deserialize_with = "or_default")]
    peer_host: String,
    #[serde(deserialize_with = "or_default")]
    peer_port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Consumer {
    queue: Named,
    consumer_tag: Name,
    ack_required: bool,
    #[serde(deserialize_with = "or_default")]
    channel_details: Channel,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Channel {
    connection_name: String,
    number: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Session {
    channel_number: u16,
    incoming_links: Vec<Link>,
    outgoing_links: Vec<Link>,
}

#[derive(Deserialize)]
struct Link {
    handle: u32,
    #[serde(default, alias = "source_address", deserialize_with = "or_default")]
    target_address: Option<Name>,
}

fn server(node: &str) -> u64 {
    hash(0, node.as_bytes())
}

/// Whether a login is an agent's, or is to another virtual host than `vhost`.
pub fn is_irrelevant(login: &Login, vhost: &str) -> bool {
    let is_own = |name: &Name| {
        name.starts_with(CONNECTION_PREFIX)
            || name.starts_with(crate::brokers::amqp10::CLIENT_ID_PREFIX)
    };
    login.name.as_ref().is_some_and(is_own)
        || login.virtual_host.as_ref().is_some_and(|it| **it != *vhost)
}

pub async fn take(
    management: &Management,
    cluster: &RabbitConfig,
    lacking_links: &[SocketAddr],
    described: &mut HashMap<String, Connection>,
) -> Result<Survey, BrokerError> {
    let mut url_ports = BTreeSet::new();
    for endpoint in cluster.nodes.iter().map(|node| &node.endpoint) {
        url_ports.extend(is_local(&endpoint.host).await.then_some(endpoint.port));
    }
    if url_ports.is_empty() {
        return Err(not_on_this_host());
    }
    let facts = management.facts().await?;
    if !facts.may_monitor() {
        let cause = "reading the wire needs the list of all connections, for which the user lacks the tag monitoring";
        return Err(BrokerError::config(cause).with_remedy(management.tag_remedy("monitoring")));
    }

    let asked_at = clock::now();
    let current = connections(management, ("disable_stats", "true")).await?;
    let is_wanted = |it: &Connection| it.vhost.as_deref() == Some(&management.vhost);
    if current.iter().any(|it| is_wanted(it) && !described.contains_key(&it.name)) {
        let all = connections(management, ("columns", COLUMNS)).await?;
        *described = all.into_iter().map(|it| (it.name.clone(), it)).collect();
    }
    let listed = Vec::from_iter(current.iter().map(|it| described.get(&it.name).unwrap_or(it)));
    let mut survey = of_listeners(&facts.listeners, &url_ports);
    survey.asked_at = asked_at;
    survey.servers.extend(listed.iter().map(|it| server(&it.node)));
    survey.servers.sort_unstable();
    survey.servers.dedup();
    survey.connections =
        listed.iter().map(|it| it.describe(&management.vhost, &facts.listeners)).collect();

    let mut consumers = None;
    let mut sessions_read = 0;
    let lacking: foldhash::HashSet<_> = lacking_links.iter().collect();
    for (Connection { name, .. }, connection) in listed.iter().zip(&mut survey.connections) {
        if !connection.is_described
            || !connection.ends.is_some_and(|(client, _)| lacking.contains(&client))
        {
            continue;
        } else if connection.protocol == Some(Protocol::Amqp091) {
            let by_connection = match &mut consumers {
                Some(consumers) => consumers,
                // Without them a delivery's queue is told by its routing key, or is a gap.
                None => consumers.insert(self::consumers(management).await.unwrap_or_default()),
            };
            connection.links = Some(by_connection.remove(name).unwrap_or_default());
        } else if sessions_read < SESSIONS_AT_ONCE {
            sessions_read += 1;
            connection.links = Some(links(management, name).await);
        }
    }
    Ok(survey)
}

/// The ports of the servers that `urls` names on this host. Behind a proxy it names none, and then
/// any server may be the one that is here.
fn of_listeners(listeners: &[Listener], url_ports: &BTreeSet<u16>) -> Survey {
    let on_port =
        |port| listeners.iter().filter(move |it| it.port == port).map(|it| server(&it.node));
    let named: BTreeSet<u64> = url_ports.iter().flat_map(|port| on_port(*port)).collect();
    let is_sole = |port: &&u16| on_port(**port).collect::<BTreeSet<_>>().len() == 1;
    let ports = listeners
        .iter()
        .filter(|it| named.is_empty() || named.contains(&server(&it.node)))
        .filter_map(|it| {
            let unreadable = match &*it.protocol {
                "amqp" => None,
                // These bring no message to a queue, but for those of the API, which the counters show.
                "clustering" | "http" | "https" | "stream" | "stream/ssl" => return None,
                other if other.ends_with("prometheus") || other.contains("examples") => {
                    return None;
                }
                other if other.ends_with("/ssl") || other.starts_with("https") => {
                    Some(GapCause::TlsTraffic)
                }
                _ => Some(GapCause::UndecodedProtocol),
            };
            Some((it.port, unreadable))
        });
    Survey {
        ports: ports.take(MAX_PORTS).collect(),
        servers: listeners.iter().map(|it| server(&it.node)).collect(),
        local_servers: url_ports
            .iter()
            .filter(is_sole)
            .filter_map(|port| on_port(*port).next())
            .collect(),
        ..Survey::default()
    }
}

async fn connections(
    management: &Management,
    option: (&str, &str),
) -> Result<Vec<Connection>, BrokerError> {
    let mut all = Vec::new();
    for number in 1..=MAX_PAGES {
        let page = number.to_string();
        let query = [("page", &*page), ("page_size", "500"), option];
        let Some(Page { items, page_count }) = management.find(&["connections"], &query).await?
        else {
            return Ok(all);
        };
        all.extend(items);
        if number >= page_count {
            return Ok(all);
        }
    }
    Err(BrokerError::config(format!(
        "the broker has over {} connections, which are too many to follow",
        all.len()
    ))
    .with_remedy("set capture = \"tap\""))
}

/// With `reverse_dns_lookups` the host is a name, which no packet will match.
fn client_address(host: &str, port: u16) -> SocketAddr {
    socket_address(host, port).unwrap_or((std::net::Ipv4Addr::UNSPECIFIED, port).into())
}

impl Connection {
    /// The client's address and the broker's port, from a name such as `[::1]:40000 -> [::1]:5672`.
    fn ends_by_name(&self) -> Option<(SocketAddr, u16)> {
        let (client, broker) = self.name.split_once(" -> ")?;
        let ((host, port), (_, own_port)) = (client.rsplit_once(':')?, broker.rsplit_once(':')?);
        Some((client_address(host, port.parse().ok()?), own_port.parse().ok()?))
    }

    fn describe(&self, vhost: &str, listeners: &[Listener]) -> ListedConnection {
        let login = Login {
            user: self.user.clone(),
            name: self.user_provided_name.clone().or(self.container_id.clone()),
            virtual_host: self.vhost.clone(),
            session: None,
        };
        let ends = match &*self.protocol {
            "" => self.ends_by_name(),
            protocol if protocol.starts_with("Direct") || self.port == 0 => None,
            _ => Some((client_address(&self.peer.peer_host, self.peer.peer_port), self.port)),
        };
        let port = ends.map(|(_, port)| port);
        let is_stream =
            listeners.iter().any(|it| Some(it.port) == port && it.protocol.starts_with("stream"));
        ListedConnection {
            server: server(&self.node),
            ends,
            is_described: !self.protocol.is_empty(),
            protocol: match &*self.protocol {
                "AMQP 0-9-1" | "AMQP 0-9" | "AMQP 0-8" => Some(Protocol::Amqp091),
                "AMQP 1-0" | "AMQP 1.0" => Some(Protocol::Amqp10),
                _ => None,
            },
            // A reply that goes to a stream is never taken as missing.
            is_irrelevant: is_irrelevant(&login, vhost) || is_stream,
            login,
            links: None,
        }
    }
}

/// By the name of their connection.
async fn consumers(
    management: &Management,
) -> Result<HashMap<String, Vec<ListedLink>>, BrokerError> {
    let mut by_connection = HashMap::<_, Vec<_>>::default();
    for consumer in
        management.list::<Vec<Consumer>>("consumers", &[("columns", CONSUMER_COLUMNS)]).await?
    {
        let Channel { connection_name, number } = consumer.channel_details;
        by_connection.entry(connection_name).or_default().push(ListedLink {
            sender: Side::Broker,
            id: LinkId::ConsumerTag { channel: number, tag: consumer.consumer_tag },
            address: consumer.queue.name,
            is_settled: !consumer.ack_required,
        });
    }
    Ok(by_connection)
}

/// The broker lists an AMQP 1.0 connection's links from 4.1 on.
async fn links(management: &Management, connection: &str) -> Vec<ListedLink> {
    let sessions =
        management.find::<Vec<Session>>(&["connections", connection, "sessions"], &[]).await;
    let mut all = Vec::new();
    for Session { channel_number: channel, incoming_links, outgoing_links } in
        sessions.ok().flatten().unwrap_or_default()
    {
        for (sender, links) in [(Side::Client, incoming_links), (Side::Broker, outgoing_links)] {
            all.extend(links.into_iter().filter_map(|Link { handle, target_address }| {
                let id = LinkId::Handle { channel, handle };
                Some(ListedLink { sender, id, address: target_address?, is_settled: false })
            }));
        }
    }
    all
}
