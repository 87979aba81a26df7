//! Communication with the other members: membership by gossip, and an encrypted link to each.

mod channel;
#[cfg(feature = "internals")]
pub mod fuzzing;
mod gossip;
mod keys;
mod link;
mod packed;
mod peers;
mod protocol;
mod refusals;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow};
use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use self::gossip::Gossip;
use self::keys::Keys;
pub use self::link::{Delivery, Link, Receipt};
use self::protocol::Hello;
pub use self::protocol::{Dispatch, PeerMessage, Rpc};
pub use self::refusals::Refusal;
use self::refusals::Refusals;
use crate::config::{ClusterConfig, Config};
use crate::export::metrics::Metrics;
use crate::model::cluster::{Member, MemberMetadata};
use crate::model::text::printable;
use crate::model::{Name, Timestamp};
use crate::{clock, lock};

const SHORTEST_GOOD_SECRET: usize = 16;
const MAX_ABSENT: usize = 100;

pub type Peers = Arc<[(Member, Arc<MemberMetadata>)]>;
type Answering = BoxFuture<'static, Result<Vec<u8>, &'static str>>;
type Handler = Box<dyn Fn(&Member, &[u8]) -> Answering + Send + Sync>;
type Recipient = Box<dyn Fn(Delivery) -> BoxFuture<'static, ()> + Send + Sync>;

/// What the members answered, and the names of those that did not.
pub struct RpcAnswers<T> {
    pub given: Vec<(Member, T)>,
    pub missing: Vec<Name>,
}

pub struct Cluster {
    pub own: Member,
    pub config: ClusterConfig,
    hello: Hello,
    keys: Keys,
    gossip: Gossip,
    listener: Mutex<Option<TcpListener>>,
    peers: watch::Sender<Peers>,
    links: Mutex<HashMap<SocketAddr, Arc<Link>>>,
    /// The addresses that are refused a link after a stall, each with the end of its refusal.
    refused_until: Mutex<HashMap<SocketAddr, tokio::time::Instant>>,
    /// Former members, each with when it went and whether it announced that it was leaving.
    absent: Mutex<Vec<(Member, Timestamp, bool)>>,
    receive_buffer: Arc<Semaphore>,
    recipient: OnceLock<Recipient>,
    handlers: Mutex<HashMap<&'static str, Handler>>,
    refusals: Arc<Refusals>,
    metrics: Arc<Metrics>,
    closing: CancellationToken,
}

impl Cluster {
    /// Binds the TCP and UDP ports. Joining and linking start only with [`Self::open`].
    pub async fn bind(config: &Config, metrics: &Arc<Metrics>) -> Result<Option<Arc<Self>>> {
        let Some(section) = config.cluster.clone() else { return Ok(None) };
        let bind = section.bind;
        let shards = section.shards;
        let bind_error = |error| {
            anyhow!(
                "cluster.bind: cannot listen on {bind}: {error}; stop what uses it, or give another address"
            )
        };
        let listener = TcpListener::bind(bind).await.map_err(bind_error)?;
        let socket = UdpSocket::bind(bind).await.map_err(bind_error)?;
        let own = Member {
            name: printable(&config.agent.name).into(),
            address: peers::own_address(&section).await?,
            generation: clock::now().0.cast_unsigned(),
        };
        let keys = Keys::new(&section.secret);
        let refusals = Arc::new(Refusals::new(metrics.clone()));
        let brokers =
            config.brokers.iter().map(|it| (it.name.clone(), it.kind.to_string())).collect();
        Ok(Some(Arc::new(Self {
            hello: Hello { member: own.clone(), shards, brokers },
            gossip: Gossip::start(&own, socket, &keys, shards, refusals.clone()).await?,
            listener: Mutex::new(Some(listener)),
            peers: watch::Sender::default(),
            links: Mutex::default(),
            refused_until: Mutex::default(),
            absent: Mutex::default(),
            receive_buffer: Arc::new(Semaphore::new(link::RECEIVE_BUFFER)),
            recipient: OnceLock::new(),
            handlers: Mutex::default(),
            metrics: metrics.clone(),
            closing: CancellationToken::new(),
            config: section,
            own,
            keys,
            refusals,
        })))
    }

    pub fn open(self: &Arc<Self>) {
        if self.config.secret.expose().len() < SHORTEST_GOOD_SECRET {
            tracing::warn!(
                "cluster.secret is short enough to be guessed, and members trust each other fully; use the output of `openssl rand -hex 32`"
            );
        }
        self.spawn(self.clone().keep_joining());
        self.spawn(self.clone().follow_gossip());
        if let Some(listener) = lock(&self.listener).take() {
            self.spawn(self.clone().keep_accepting(listener));
        }
    }

    pub fn close(&self) {
        self.closing.cancel();
        self.gossip.stop();
        for (_, link) in lock(&self.links).drain() {
            link.ended.cancel();
        }
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<Option<()>> {
        tokio::spawn(self.closing.clone().run_until_cancelled_owned(work))
    }

    pub async fn advertise(&self, metadata: &MemberMetadata) {
        self.gossip.advertise(metadata).await;
    }

    /// The other members that are alive, and have not said that they are leaving.
    pub fn peers(&self) -> Vec<(Member, Arc<MemberMetadata>)> {
        let peers = self.peers.borrow().clone();
        let leaving = peers.iter().filter(|(_, metadata)| metadata.is_leaving);
        for (peer, _) in leaving {
            self.note_absence(peer, true);
        }
        peers.iter().filter(|(peer, _)| !self.has_left(peer)).cloned().collect()
    }

    pub fn note_absence(&self, member: &Member, has_left: bool) {
        if !self.has_left(member) {
            let mut absent = lock(&self.absent);
            absent.retain(|(known, ..)| known != member);
            absent.insert(0, (member.clone(), clock::now(), has_left));
            absent.truncate(MAX_ABSENT);
        }
    }

    pub fn has_left(&self, member: &Member) -> bool {
        lock(&self.absent).iter().any(|(known, _, has_left)| known == member && *has_left)
    }

    /// The members that have gone since `since` and not come back, whose databases cannot be
    /// queried.
    pub fn absent_since(&self, since: Timestamp) -> Vec<Name> {
        let peers = self.peers();
        let is_back = |name: &Name| {
            *name == self.own.name || peers.iter().any(|(peer, _)| peer.name == *name)
        };
        let absent = lock(&self.absent);
        let gone = absent.iter().filter(|(member, at, _)| *at >= since && !is_back(&member.name));
        gone.map(|(member, ..)| member.name.clone()).collect()
    }

    pub fn recent_refusals(&self) -> Vec<Refusal> {
        self.refusals.recent()
    }

    pub fn link(&self, peer: &Member) -> Option<Arc<Link>> {
        lock(&self.links)
            .get(&peer.address)
            .filter(|link| link.peer == *peer && link.is_usable())
            .cloned()
    }

    /// All links, including those to members that gossip has not reported yet.
    pub fn links(&self) -> Vec<Arc<Link>> {
        lock(&self.links).values().cloned().collect()
    }

    pub fn on_delivery<F: Future<Output = ()> + Send + 'static>(
        &self,
        take: impl Fn(Delivery) -> F + Send + Sync + 'static,
    ) {
        let _ = self.recipient.set(Box::new(move |delivery| take(delivery).boxed()));
    }

    async fn deliver(&self, delivery: Delivery) {
        if let Some(take) = self.recipient.get() {
            take(delivery).await;
        }
    }

    /// Registers the handler for one kind of RPC. Each call gets a clone of `context`.
    pub fn serve<Q: Rpc, C: Clone + Send + Sync + 'static, F>(
        &self,
        context: &C,
        answer: impl Fn(C, Member, Q) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Q::Answer> + Send + 'static,
    {
        let context = context.clone();
        let handler = move |from: &Member, body: &[u8]| {
            let answering =
                protocol::decode(body).map(|rpc| answer(context.clone(), from.clone(), rpc));
            let encoded = async move {
                let answer = answering.ok_or("it cannot read the request")?.await;
                Ok(protocol::encode(&answer))
            };
            encoded.boxed()
        };
        lock(&self.handlers).insert(Q::NAME, Box::new(handler));
    }

    fn answer(&self, from: &Member, name: &str, body: &[u8]) -> Answering {
        let unknown = || async { Err("it runs a release that does not know the request") }.boxed();
        lock(&self.handlers).get(name).map_or_else(unknown, |handler| handler(from, body))
    }

    /// Sends an RPC to one member. The error names the member, and says why there is no answer.
    pub async fn ask<Q: Rpc>(
        &self,
        peer: &Member,
        rpc: &Q,
        max_wait: Duration,
    ) -> Result<Q::Answer, String> {
        let answer = match self.link(peer) {
            Some(link) => link.ask(rpc, max_wait).await,
            None => Err("there is no link to it".to_owned()),
        };
        answer.map_err(|why| format!("member {} gave no answer: {why}", peer.name))
    }

    pub async fn ask_all<Q: Rpc>(&self, rpc: &Q, max_wait: Duration) -> RpcAnswers<Q::Answer> {
        let peers = self.peers();
        let asked = join_all(peers.iter().map(|(peer, _)| self.ask(peer, rpc, max_wait))).await;
        let mut answers = RpcAnswers { given: Vec::new(), missing: Vec::new() };
        for ((peer, _), answer) in peers.into_iter().zip(asked) {
            match answer {
                Ok(answer) => answers.given.push((peer, answer)),
                Err(_) => answers.missing.push(peer.name),
            }
        }
        answers
    }
}
