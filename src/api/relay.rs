//! Relays an API request to the member that must handle it, and returns that member's answer.
//!
//! A client may call any member, but some work can be done by only one. A queue is handled by the
//! reader of its node, a job by the member that stores it, and a broker that this agent does not
//! list by a member that does. [`to_owner`] relays such requests whole. Handlers that combine the
//! answers of several members use the `call` methods instead.
//!
//! A request travels one hop at most: a member never passes on a request marked [`Relayed`]. The
//! first member checks the token, and sends the admin's name along for the audit log.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tower::ServiceExt;

use super::access::Admin;
use super::relayed_calls::{CancelOnDrop, Download, RelayedCalls, new_id};
use super::views::PartialResult;
use super::{Agent, Problem, Shared, download};
use crate::api::access::Relayed;
use crate::cluster::{Cluster, Rpc};
use crate::model::Name;
use crate::model::cluster::Member;
use crate::model::explain::plural::agreeing;
use crate::model::repair::Select;
use crate::query::snapshot::Depth;
use crate::repair::{self, Source};

/// Long, because a preview reads a whole queue. The wait ends sooner if the other member dies.
const QUERY_TIMEOUT: Duration = Duration::from_secs(600);
/// The status of an answer whose body is a [`Download`].
const IS_DOWNLOAD: u16 = StatusCode::PARTIAL_CONTENT.as_u16();

/// Whether another member relayed the request, in which case it must not be relayed again.
pub struct IsRelayed(pub bool);

impl<S: Sync> FromRequestParts<S> for IsRelayed {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(parts.extensions.get::<Relayed>().is_some()))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Call {
    method: String,
    target: String,
    body: Vec<u8>,
    admin: Option<String>,
    /// Names the call, so that it can be cancelled.
    #[serde(default)]
    id: u64,
}

impl Rpc for Call {
    const NAME: &str = "call";
    /// The HTTP status and the JSON body.
    type Answer = (u16, Vec<u8>);
}

impl Call {
    /// `path` is under `/api/v1/`. Parameters with no value are left out.
    pub fn new(method: Method, path: &str, parameters: &[(&str, Option<&str>)]) -> Self {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(parameters.iter().filter_map(|(name, value)| Some((name, (*value)?))));
        Self {
            method: method.to_string(),
            target: format!("/api/v1/{path}?{}", query.finish()),
            body: Vec::new(),
            admin: None,
            id: new_id(),
        }
    }

    /// Makes the call on behalf of `admin`, with `body` as JSON.
    pub fn by(self, admin: &Admin, body: Option<&impl Serialize>) -> Self {
        let body = body.and_then(|body| serde_json::to_vec(body).ok()).unwrap_or_default();
        Self { admin: Some(admin.0.clone()), body, ..self }
    }
}

#[derive(Serialize, Deserialize)]
struct HasJob(String);

impl Rpc for HasJob {
    const NAME: &str = "has job";
    type Answer = bool;
}

pub fn serve(cluster: &Cluster, agent: &Arc<Agent>, router: &Router) {
    let calls = Arc::new(RelayedCalls::default());
    calls.serve(cluster);
    cluster.serve(&(router.clone(), calls), handle);
    cluster
        .serve(agent, async |agent: Arc<Agent>, _, HasJob(id)| agent.jobs.job(&id).await.is_ok());
}

async fn handle(
    (router, calls): (Router, Arc<RelayedCalls>),
    from: Member,
    call: Call,
) -> (u16, Vec<u8>) {
    let relayed = Relayed { admin: call.admin.map(|admin| format!("{admin} via {}", from.name)) };
    let request = Request::builder().method(&*call.method).uri(call.target).extension(relayed);
    let response = match request
        .header(header::CONTENT_TYPE, "application/json")
        .body(Body::from(call.body))
    {
        Ok(request) => match calls.run(call.id, router.oneshot(request)).await {
            Some(response) => response.into_response(),
            None => unavailable("the call was cancelled".to_owned()).into_response(),
        },
        Err(error) => Problem::new(StatusCode::BAD_REQUEST, error.to_string()).into_response(),
    };
    if response.headers().get(header::CONTENT_TYPE).is_some_and(|it| it == download::CONTENT_TYPE) {
        return (IS_DOWNLOAD, serde_json::to_vec(&calls.keep(response)).unwrap_or_default());
    }
    let status = response.status().as_u16();
    (status, to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default().into())
}

fn unavailable(why: String) -> Problem {
    let detail = format!(
        "{why}; see `brokerscope cluster`. If this was a change, see `brokerscope audit` before you try it again"
    );
    Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail)
}

fn read<T: DeserializeOwned>((status, body): (u16, Vec<u8>)) -> Result<T, Problem> {
    let malformed = |_| unavailable("a member's answer is malformed".to_owned());
    match status {
        200 => serde_json::from_slice(&body).map_err(malformed),
        _ => Err(serde_json::from_slice(&body).unwrap_or_else(malformed)),
    }
}

/// Relays requests about one queue, one job, or a broker that this agent does not list.
pub async fn to_owner(
    agent: Shared,
    IsRelayed(is_relayed): IsRelayed,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let Some(cluster) = agent.cluster.as_ref().filter(|_| !is_relayed) else {
        return Ok(next.run(request).await);
    };

    let (mut parts, body) = request.into_parts();
    let admin = Admin::from_request_parts(&mut parts, &agent).await.map(|admin| admin.0);
    let (admin, bytes) = match parts.method {
        Method::GET => (admin.ok(), Default::default()),
        _ => (Some(admin?), super::body::read(body).await?),
    };

    let is_json = parts
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|it| it.as_bytes().starts_with(b"application/json"));
    let owner = if bytes.is_empty() || is_json {
        owner_of(&agent, cluster, &parts, &bytes).await?
    } else {
        None
    };
    let Some(owner) = owner.filter(|owner| *owner != cluster.own) else {
        return Ok(next.run(Request::from_parts(parts, bytes.into())).await);
    };

    let target = parts.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    let id = new_id();
    let call = Call { method: parts.method.to_string(), target, body: bytes.into(), admin, id };
    let only_reads = parts.method == Method::GET || call.target.contains("dryRun=true");
    let mut cancel = CancelOnDrop(only_reads.then(|| (cluster.clone(), owner.clone(), id)));
    let answer = cluster.ask(&owner, &call, QUERY_TIMEOUT).await.map_err(unavailable)?;
    cancel.0 = None;
    match answer {
        (200, body) => Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response()),
        (IS_DOWNLOAD, body) => Ok(read::<Download>((200, body))?.fetch(cluster.clone(), owner)),
        refused => read::<()>(refused).map(IntoResponse::into_response),
    }
}

/// Returns the member that must handle a request, or `None` to handle it here.
async fn owner_of(
    agent: &Agent,
    cluster: &Cluster,
    parts: &Parts,
    body: &[u8],
) -> Result<Option<Member>, Problem> {
    let path = parts.uri.path().split('/').skip(3);
    let path: Vec<_> =
        path.map(|it| percent_encoding::percent_decode_str(it).decode_utf8_lossy()).collect();
    let query = url::form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
    let parameter = |name| query.into_iter().find(|(key, _)| key == name).map(|(_, value)| value);
    Ok(match path.iter().map(|it| &**it).collect::<Vec<_>>()[..] {
        ["brokers", broker, "queues" | "dlq", queue, ..] => {
            agent.queue_owner(broker, queue, parameter("node").as_deref()).await
        }
        ["brokers", broker, "dlq" | "topology"] => agent.queue_owner(broker, "", None).await,
        ["brokers", broker, ..] => agent.lister_of(broker),
        ["rr", "stats" | "series" | "diagnostics" | "why" | "map"] => {
            parameter("broker").and_then(|broker| agent.lister_of(&broker))
        }
        ["jobs"] => match serde_json::from_slice::<repair::Request>(body) {
            Ok(job) => {
                let only_broker = agent
                    .jobs
                    .broker_handle(None)
                    .ok()
                    .map(|broker_handle| &*broker_handle.config.name);
                let node = job.select.as_ref().and_then(|select| select.node.as_deref());
                agent
                    .queue_owner(
                        job.broker.as_deref().or(only_broker).unwrap_or_default(),
                        &job.queue,
                        node,
                    )
                    .await
            }
            Err(_) => None,
        },
        ["jobs", id, ..] if agent.jobs.job(id).await.is_err() => {
            let answers =
                cluster.ask_all(&HasJob(id.to_owned()), crate::query::QUERY_TIMEOUT).await;
            let holder =
                answers.given.into_iter().find(|(_, has_it)| *has_it).map(|(member, _)| member);
            let missing = PartialResult::without(answers.missing)
                .and(agent.queries.absent_since(crate::model::Timestamp::MIN));
            if holder.is_none() && missing.partial {
                let detail = format!(
                    "no member that answers has a job {id:?}; it may be with {}, and can be resumed once that is back",
                    missing.missing_members.join(" or ")
                );
                return Err(Problem::new(StatusCode::NOT_FOUND, detail));
            }
            holder
        }
        _ => None,
    })
}

impl Agent {
    /// Returns a member that lists `broker`, or `None` if this agent lists it or no member does.
    pub(super) fn lister_of(&self, broker: &str) -> Option<Member> {
        self.foreign_brokers()
            .into_iter()
            .find(|(name, _)| **name == *broker)
            .map(|(_, member)| member)
    }

    /// The brokers that only other members list, each with one member that lists it.
    pub(super) fn foreign_brokers(&self) -> Vec<(Name, Member)> {
        let mut foreign: Vec<(Name, Member)> = Vec::new();
        for (peer, metadata) in self.cluster.iter().flat_map(|cluster| cluster.peers()) {
            for listed in &metadata.brokers {
                if self.brokers.iter().all(|own| own.config.name != listed.broker)
                    && foreign.iter().all(|(name, _)| *name != listed.broker)
                {
                    foreign.push((listed.broker.clone(), peer.clone()));
                }
            }
        }
        foreign
    }

    /// Returns the reader of the node that holds most of a queue's messages. Only the reader can
    /// tell its own browses of a queue from an application's activity.
    async fn queue_owner(&self, broker: &str, queue: &str, node: Option<&str>) -> Option<Member> {
        let Some(cluster_state) = self.broker(broker).ok().and_then(|it| it.cluster_state.as_ref())
        else {
            return self.lister_of(broker);
        };
        let assignment = cluster_state.assignment();
        let tap_leader = assignment
            .tap_leader()
            .or(assignment.roles.readers.values().next().map(|it| &it.member))
            .cloned();
        if assignment
            .roles
            .readers
            .values()
            .all(|reader| Some(&reader.member) == tap_leader.as_ref())
        {
            return tap_leader;
        }
        let cluster_snapshot = self.queries.cluster_snapshot(Depth::Queues).await;
        let nodes = cluster_snapshot
            .broker(broker)?
            .nodes
            .iter()
            .filter(|it| node.is_none_or(|name| name == it.health.name));
        nodes
            .max_by_key(|node| (node.depth_of(queue), node.view.is_some()))?
            .reader
            .clone()
            .map(|(member, _)| member)
    }

    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        member: &Member,
        call: Call,
    ) -> Result<T, Problem> {
        let cluster =
            self.cluster.as_ref().ok_or_else(|| unavailable("this agent is alone".to_owned()))?;
        read(cluster.ask(member, &call, QUERY_TIMEOUT).await.map_err(unavailable)?)
    }

    /// Sends `call` to every other member, each of which answers from its own state. A member whose
    /// answer is an error counts as missing.
    pub(super) async fn call_all<T: DeserializeOwned>(
        &self,
        call: Call,
    ) -> (Vec<T>, PartialResult) {
        let Some(cluster) = &self.cluster else { return Default::default() };
        let mut answers = cluster.ask_all(&call, crate::query::QUERY_TIMEOUT).await;
        let mut parsed = Vec::new();
        for (member, answer) in answers.given {
            match read(answer) {
                Ok(value) => parsed.push(value),
                Err(_) => answers.missing.push(member.name),
            }
        }
        (parsed, PartialResult::without(answers.missing))
    }

    /// For each broker that this agent does not list, gets `path` from a member that lists it.
    /// Failed calls are left out, and a relayed request makes no calls.
    pub(super) async fn call_listers<T: DeserializeOwned>(
        &self,
        path: &str,
        relayed: IsRelayed,
    ) -> Vec<(Name, T)> {
        let mut answers = Vec::new();
        for (broker, member) in self.foreign_brokers().into_iter().filter(|_| !relayed.0) {
            if let Ok(answer) = self.call(&member, Call::new(Method::GET, path, &[])).await {
                answers.push((broker, answer));
            }
        }
        answers
    }

    /// Checks a selection and finds its queue, with a warning for each node that is out of reach.
    pub(super) async fn source(
        &self,
        broker: &str,
        queue: &str,
        select: &Select,
    ) -> Result<Source, Problem> {
        let mut source = self.jobs.source(broker, queue, select).await?;
        if select.node.is_none() {
            source.omissions.extend(self.left_out(broker, queue).await);
        }
        Ok(source)
    }

    /// Warnings about the messages that this agent would miss in a queue, because they are on nodes
    /// that only other members can reach.
    pub(super) async fn left_out(&self, broker: &str, queue: &str) -> Vec<String> {
        if self
            .broker(broker)
            .ok()
            .and_then(|it| it.cluster_state.as_ref())
            .is_none_or(|it| it.assignment().roles.readers.len() < 2)
        {
            return Vec::new();
        }
        let cluster_snapshot = self.queries.cluster_snapshot(Depth::Queues).await;
        let remote_nodes =
            cluster_snapshot.broker(broker).map(|seen| seen.out_of_reach()).unwrap_or_default();
        let warnings = remote_nodes.into_iter().filter_map(|node| {
            let name = &node.health.name;
            match node.depth_of(queue) {
                Some(depth @ 1..) => Some(format!("{depth} left out, as another member reads node {name}; ask again with that node", depth = agreeing(depth, "message is", "messages are"))),
                _ => node.view.is_none().then(|| format!("a node is left out: {name} is not being read")),
            }
        });
        warnings.collect()
    }
}
