//! Finds the other members, and keeps one link to each. Of any two members, the one with the lower
//! address dials.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;
use futures_util::future::join_all;
use tokio::net::{TcpListener, TcpStream, UdpSocket, lookup_host};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::channel::{self, LinkError, Receiver, Sender};
use super::link::Link;
use super::protocol::{Hello, decode, encode};
use super::{Cluster, gossip};
use crate::config::ClusterConfig;
use crate::lock;
use crate::model::cluster::Member;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_HANDSHAKES: usize = 64;
const REDIAL_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// Long enough for a stalled member's shards to move to members that can take them.
const PAUSE_AFTER_STALL: Duration = Duration::from_secs(30);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How often `join` is looked up: while alone, and otherwise.
const JOIN_PERIODS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));
const NO_PEERS_WARNING_AFTER: Duration = Duration::from_secs(10);

async fn look_up(place: &str, like: SocketAddr) -> Vec<SocketAddr> {
    let found = timeout(LOOKUP_TIMEOUT, lookup_host(place)).await;
    // A socket of one family cannot send to the other, unless it is bound to all of IPv6.
    let is_usable = |address: &SocketAddr| {
        address.is_ipv4() == like.is_ipv4() || like.ip() == IpAddr::from([0u16; 8])
    };
    found.into_iter().flatten().flatten().filter(is_usable).collect()
}

/// The address at which the others reach this member.
pub async fn own_address(config: &ClusterConfig) -> Result<SocketAddr> {
    let bind = config.bind;
    if let Some(place) = &config.advertise {
        let found = look_up(place, bind).await.first().copied();
        return found.with_context(|| format!("cluster.advertise: {place} has no address of the family of cluster.bind; give an IP address"));
    }
    if !bind.ip().is_unspecified() {
        return Ok(bind);
    }
    let host = format!("{}:{}", gethostname::gethostname().to_string_lossy(), bind.port());
    for place in config.join.iter().chain([&host]) {
        for target in look_up(place, bind).await {
            // Connecting sends nothing, and has the system choose the interface.
            let probe = UdpSocket::bind((bind.ip(), 0)).await?;
            if probe.connect(target).await.is_ok() {
                return Ok(SocketAddr::new(probe.local_addr()?.ip(), bind.port()));
            }
        }
    }
    anyhow::bail!(
        "cluster.advertise: this machine's address cannot be told; give the one at which the other members reach it"
    )
}

impl Cluster {
    /// Keeps gossiping to every `join` address that is not a member, which also heals a network
    /// partition.
    pub(super) async fn keep_joining(self: Arc<Self>) {
        let started = Instant::now();
        let mut has_warned = false;
        loop {
            let found =
                join_all(self.config.join.iter().map(|place| look_up(place, self.config.bind)))
                    .await;
            let peers = self.peers.borrow().clone();
            let non_members = found.iter().flatten().filter(|address| {
                **address != self.own.address
                    && peers.iter().all(|(peer, _)| peer.address != **address)
            });
            let mut has_greeted = false;
            for address in non_members {
                self.gossip.greet(*address);
                has_greeted = true;
            }

            let is_unanswered =
                peers.is_empty() && (has_greeted || found.iter().any(Vec::is_empty));
            if is_unanswered
                && started.elapsed() > NO_PEERS_WARNING_AFTER
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(
                    "cluster: no member answers at {}; if one runs there, see its log, and check that UDP gets through and that cluster.secret and cluster.shards are the same",
                    self.config.join.join(", ")
                );
            }
            has_warned &= peers.is_empty();
            sleep(if peers.is_empty() { JOIN_PERIODS.0 } else { JOIN_PERIODS.1 }).await;
        }
    }

    /// Publishes the live members, and dials those with a higher address than this member's.
    pub(super) async fn follow_gossip(self: Arc<Self>) {
        let mut live = self.gossip.live.clone();
        let mut dialers = HashMap::<SocketAddr, JoinHandle<_>>::default();
        while !matches!(timeout(JOIN_PERIODS.1, live.changed()).await, Ok(Err(_))) {
            let peers = gossip::peers(&live.borrow_and_update(), &self.own);
            dialers.retain(|_, dialer| !dialer.is_finished());
            let to_dial: Vec<_> =
                peers.iter().map(|it| it.0.address).filter(|it| self.own.address < *it).collect();
            self.peers.send_replace(peers.into());
            for peer in to_dial {
                dialers.entry(peer).or_insert_with(|| self.spawn(self.clone().keep_dialing(peer)));
            }
        }
    }

    /// Dials by address and not by member, as a restarted member listens before gossip reports it.
    async fn keep_dialing(self: Arc<Self>, address: SocketAddr) {
        while self.peers.borrow().iter().any(|(alive, _)| alive.address == address) {
            let mut pause = REDIAL_PAUSE;
            if !self.is_refused(address)
                && let Ok(Ok(stream)) =
                    timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(address)).await
                && let LinkError::Refused(why) = self.meet(stream, true, ()).await
            {
                self.refusals.tell(address, &why);
                pause = PAUSE_AFTER_REFUSAL;
            }
            sleep(pause).await;
        }
    }

    pub(super) async fn keep_accepting(self: Arc<Self>, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, from)) = listener.accept().await else {
                sleep(REDIAL_PAUSE).await;
                continue;
            };
            let cluster = self.clone();
            self.spawn(async move {
                if let LinkError::Refused(why) = cluster.meet(stream, false, permit).await {
                    cluster.refusals.tell(from, &why);
                }
            });
        }
    }

    /// Serves a connection until it ends. `permit` is held until the handshake is over.
    async fn meet(
        self: &Arc<Self>,
        stream: TcpStream,
        is_dialer: bool,
        permit: impl Send,
    ) -> LinkError {
        let greeted = timeout(HANDSHAKE_TIMEOUT, self.shake_hands(stream, is_dialer)).await;
        drop(permit);
        let (peer, channel) = match greeted {
            Ok(Ok(greeted)) => greeted,
            Ok(Err(broken)) => return broken,
            Err(_) => return LinkError::Lost("it did not answer".to_owned()),
        };

        let (link, unsent) = Link::new(peer.clone(), self);
        if let Some(replaced) = lock(&self.links).insert(peer.address, link.clone()) {
            replaced.ended.cancel();
        }
        let broken = link.run(self, channel, unsent).await;
        lock(&self.links).retain(|_, known| !Arc::ptr_eq(known, &link));

        if let (LinkError::Lost(why), false) =
            (&broken, self.has_left(&peer) || self.closing.is_cancelled())
        {
            tracing::warn!("cluster: lost the link to member {}: {why}", peer.name);
        }
        if let LinkError::Stall = broken {
            tracing::warn!(
                "cluster: member {} takes nothing in, and is left alone for a while; see its log and its disk",
                peer.name
            );
            lock(&self.refused_until).insert(peer.address, Instant::now() + PAUSE_AFTER_STALL);
        }
        broken
    }

    fn is_refused(&self, address: SocketAddr) -> bool {
        let mut refused_until = lock(&self.refused_until);
        refused_until.retain(|_, until| Instant::now() < *until);
        refused_until.contains_key(&address)
    }

    async fn shake_hands(
        &self,
        stream: TcpStream,
        is_dialer: bool,
    ) -> Result<(Member, (Sender, Receiver)), LinkError> {
        let (mut sender, mut receiver) = channel::open(stream, is_dialer, &self.keys).await?;
        let own = encode(&self.hello);
        let mut greet = async || sender.feed(&own).await.and(sender.flush().await);
        if is_dialer {
            greet().await?;
        }
        let theirs: Hello = decode(&receiver.next().await?)
            .ok_or_else(|| LinkError::malformed("not a greeting"))?;
        self.hello.check_compatible(&theirs).map_err(LinkError::Refused)?;
        if self.is_refused(theirs.member.address) {
            return Err(LinkError::Stall);
        }
        if !is_dialer {
            greet().await?;
        }
        Ok((theirs.member, (sender, receiver)))
    }
}
