//! Membership: chitchat, over datagrams that only members can read or write.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use chitchat::transport::{Socket, Transport};
use chitchat::{
    ChitchatConfig, ChitchatHandle, ChitchatId, ChitchatMessage, FailureDetectorConfig, NodeState,
};
use chitchat::{Deserializable, Serializable};
use tokio::net::UdpSocket;
use tokio::sync::watch;

use super::keys::{DatagramKey, Keys};
use super::protocol::PROTOCOL_VERSION;
use super::refusals::{Refusal, Refusals};
use crate::lock;
use crate::model::cluster::{Member, MemberMetadata};
use crate::model::text::printable;

const INTERVAL: Duration = Duration::from_millis(250);
const METADATA_KEY: &str = "metadata";
const LARGEST_DATAGRAM: usize = 65_536;
/// Dead members are still contacted for half of this time. After that, only a `join` address brings
/// them back.
const DEAD_MEMORY: Duration = Duration::from_secs(600);

type Live = std::collections::BTreeMap<ChitchatId, NodeState>;

pub struct Gossip {
    handle: ChitchatHandle,
    pub live: watch::Receiver<Live>,
}

impl Gossip {
    pub async fn start(
        own: &Member,
        socket: UdpSocket,
        keys: &Keys,
        shards: u32,
        refusals: Arc<Refusals>,
    ) -> anyhow::Result<Self> {
        let config = ChitchatConfig {
            chitchat_id: ChitchatId::new(own.name.to_string(), own.generation, own.address),
            cluster_id: "brokerscope".to_owned(),
            gossip_interval: INTERVAL,
            listen_addr: socket.local_addr()?,
            seed_nodes: Vec::new(),
            // With a window of one, a member is dead after 3.3 to 4.7 s of silence at any cluster
            // size.
            failure_detector_config: FailureDetectorConfig::new(
                16.0,
                1,
                INTERVAL * 2,
                INTERVAL,
                DEAD_MEMORY,
            ),
            marked_for_deletion_grace_period: DEAD_MEMORY,
            catchup_callback: None,
            extra_liveness_predicate: None,
        };
        let key = keys.for_gossip().ok().context("cannot derive a key")?;
        let sealed = Sealed { socket, key, shards, refusals, buffer: vec![0; LARGEST_DATAGRAM] };
        let handle =
            chitchat::spawn_chitchat(config, Vec::new(), &Opened(Mutex::new(Some(sealed)))).await?;
        let live = handle.with_chitchat(|chitchat| chitchat.live_nodes_watcher()).await;
        Ok(Self { handle, live })
    }

    pub async fn advertise(&self, metadata: &MemberMetadata) {
        let text = serde_json::to_string(metadata).unwrap_or_default();
        self.handle
            .with_chitchat(|chitchat| chitchat.self_node_state().set(METADATA_KEY, &text))
            .await;
    }

    pub fn greet(&self, address: SocketAddr) {
        let _ = self.handle.gossip(address);
    }

    pub fn stop(&self) {
        self.handle.abort();
    }
}

/// The other live members. Just after a restart gossip lists an address twice, so only its latest
/// generation is returned.
pub fn peers(live: &Live, own: &Member) -> Vec<(Member, Arc<MemberMetadata>)> {
    let is_latest = |id: &ChitchatId| {
        live.keys().all(|other| {
            other.gossip_advertise_addr != id.gossip_advertise_addr
                || other.generation_id <= id.generation_id
        })
    };
    let others =
        live.iter().filter(|(id, _)| id.gossip_advertise_addr != own.address && is_latest(id));
    let peers = others.filter_map(|(id, state)| {
        let member = Member {
            name: printable(&id.node_id).into(),
            address: id.gossip_advertise_addr,
            generation: id.generation_id,
        };
        Some((member, serde_json::from_str(state.get(METADATA_KEY)?).ok()?))
    });
    peers.collect()
}

/// Hands chitchat a socket that is bound already.
struct Opened(Mutex<Option<Sealed>>);

#[async_trait]
impl Transport for Opened {
    async fn open(&self, _: SocketAddr) -> anyhow::Result<Box<dyn Socket>> {
        Ok(Box::new(lock(&self.0).take().context("the socket is in use")?))
    }
}

/// Each datagram is the shard count, the protocol version and chitchat's message, sealed.
struct Sealed {
    socket: UdpSocket,
    key: DatagramKey,
    shards: u32,
    refusals: Arc<Refusals>,
    buffer: Vec<u8>,
}

impl Sealed {
    fn open(&mut self, length: usize) -> Result<ChitchatMessage, Refusal> {
        let plain = self.key.open(&mut self.buffer[..length]).ok_or_else(Refusal::wrong_secret)?;
        let malformed = || Refusal {
            cause: "its gossip is malformed".to_owned(),
            remedy: "run the same release on every member",
        };
        let (shards, rest) = plain.split_first_chunk().ok_or_else(malformed)?;
        let mut message =
            rest.strip_prefix(&[PROTOCOL_VERSION]).ok_or_else(Refusal::other_protocol)?;
        match u32::from_be_bytes(*shards) {
            theirs if theirs != self.shards => Err(Refusal::other_shard_count(theirs, self.shards)),
            _ => ChitchatMessage::deserialize(&mut message).map_err(|_| malformed()),
        }
    }
}

#[async_trait]
impl Socket for Sealed {
    async fn send(&mut self, to: SocketAddr, message: ChitchatMessage) -> anyhow::Result<()> {
        let mut datagram = self.shards.to_be_bytes().to_vec();
        datagram.push(PROTOCOL_VERSION);
        message.serialize(&mut datagram);
        self.key.seal(&mut datagram).ok().context("cannot seal a datagram")?;
        Ok(self.socket.send_to(&datagram, to).await.map(drop)?)
    }

    /// Never returns an error, as that would end the gossip for good.
    async fn recv(&mut self) -> anyhow::Result<(SocketAddr, ChitchatMessage)> {
        loop {
            let Ok((length, from)) = self.socket.recv_from(&mut self.buffer).await else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            match self.open(length) {
                Ok(message) => return Ok((from, message)),
                Err(why) => self.refusals.tell(from, &why),
            }
        }
    }
}
