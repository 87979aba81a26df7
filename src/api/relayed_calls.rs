//! What a member keeps of the calls that others have relayed to it: the way to cancel each, and the
//! downloads, which are fetched a chunk at a time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::response::{AppendHeaders, IntoResponse, Response};
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::try_unfold;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::cluster::{Cluster, Rpc};
use crate::lock;
use crate::model::cluster::Member;

/// A download of which no chunk is fetched for this long is dropped.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RelayedCalls {
    /// By the call's id. Dropping a sender cancels its call.
    running: Mutex<HashMap<u64, oneshot::Sender<()>>>,
    /// By an id that changes with each chunk.
    downloads: Mutex<HashMap<u64, BodyDataStream>>,
}

pub fn new_id() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}

#[derive(Serialize, Deserialize)]
struct Cancel(u64);

impl Rpc for Cancel {
    const NAME: &str = "cancel call";
    type Answer = ();
}

#[derive(Serialize, Deserialize)]
struct NextChunk(u64);

#[derive(Serialize, Deserialize)]
enum Chunk {
    /// The bytes, and the id under which the rest is kept.
    Data(#[serde(with = "serde_bytes")] Vec<u8>, u64),
    End,
    Failed,
}

impl Rpc for NextChunk {
    const NAME: &str = "next chunk";
    type Answer = Chunk;
}

/// Stands for a download in the answer to a relayed call.
#[derive(Serialize, Deserialize)]
pub struct Download {
    id: u64,
    headers: Vec<(String, String)>,
}

impl RelayedCalls {
    pub fn serve(self: &Arc<Self>, cluster: &Cluster) {
        cluster.serve(self, async |calls: Arc<Self>, _, Cancel(id)| {
            drop(lock(&calls.running).remove(&id))
        });
        cluster.serve(self, async |calls: Arc<Self>, _, NextChunk(id)| {
            let Some(mut body) = lock(&calls.downloads).remove(&id) else { return Chunk::Failed };
            match body.next().await {
                Some(Ok(bytes)) => Chunk::Data(bytes.into(), calls.keep_body(body)),
                Some(Err(_)) => Chunk::Failed,
                None => Chunk::End,
            }
        });
    }

    /// Returns `None` if the member that relayed the call has cancelled it.
    pub async fn run<T>(&self, id: u64, call: impl Future<Output = T>) -> Option<T> {
        let (sender, cancelled) = oneshot::channel();
        {
            let mut running = lock(&self.running);
            running.retain(|_, sender| !sender.is_closed());
            running.insert(id, sender);
        }
        tokio::select! {
            answer = call => Some(answer),
            _ = cancelled => None,
        }
    }

    pub fn keep(self: &Arc<Self>, response: Response) -> Download {
        let headers = response.headers().iter();
        let headers =
            headers.filter_map(|(name, it)| Some((name.to_string(), it.to_str().ok()?.to_owned())));
        Download {
            headers: headers.collect(),
            id: self.keep_body(response.into_body().into_data_stream()),
        }
    }

    fn keep_body(self: &Arc<Self>, body: BodyDataStream) -> u64 {
        let (calls, id) = (self.clone(), new_id());
        lock(&self.downloads).insert(id, body);
        tokio::spawn(async move {
            tokio::time::sleep(IDLE_TIMEOUT).await;
            lock(&calls.downloads).remove(&id);
        });
        id
    }
}

impl Download {
    pub fn fetch(self, cluster: Arc<Cluster>, owner: Member) -> Response {
        let chunks = try_unfold(self.id, move |id| {
            let (cluster, owner) = (cluster.clone(), owner.clone());
            async move {
                match cluster.ask(&owner, &NextChunk(id), IDLE_TIMEOUT).await? {
                    Chunk::Data(bytes, rest) => Ok(Some((Bytes::from(bytes), rest))),
                    Chunk::End => Ok(None),
                    Chunk::Failed => Err("the member has ended the download".to_owned()),
                }
            }
        });
        (AppendHeaders(self.headers), Body::from_stream(chunks)).into_response()
    }
}

/// Cancels a relayed call when it is dropped, as when the caller disconnects.
pub struct CancelOnDrop(pub Option<(Arc<Cluster>, Member, u64)>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let Some((cluster, owner, id)) = self.0.take() {
            tokio::spawn(async move { cluster.ask(&owner, &Cancel(id), IDLE_TIMEOUT).await });
        }
    }
}
