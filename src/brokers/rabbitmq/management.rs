//! The management plugin's HTTP API, on whichever listed node answers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tokio::time::Instant;
use url::Url;

use super::session::tls_error;
use crate::brokers::BrokerError;
use crate::brokers::error::most_actionable;
use crate::config::{BrokerConfig, Live, Login, RabbitConfig, Secret};
use crate::http::{read_body, root_cause};
use crate::lock;
use crate::model::Name;
use crate::model::text::printable;
use crate::model::version::Version;

const OLDEST_VERSION: [u32; 2] = [3, 13];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const VERSION_TIMEOUT: Duration = Duration::from_secs(3);
/// A node that has been silent for this long may have left the cluster.
const VERSION_AGE: Duration = Duration::from_secs(60);
const MAX_ANSWER: usize = 16 << 20;
const LONGEST_REASON: usize = 300;
/// How long to wait before trying a refused login again, as each refusal is a line in the broker's
/// log.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(15);
const FACTS_AGE: Duration = Duration::from_secs(5);

pub type Query<'a> = &'a [(&'a str, &'a str)];

/// What one node says of itself and of our user.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    pub rabbitmq_version: Option<String>,
    pub cluster_name: String,
    /// This and `listeners` are shown only to a user who may monitor.
    pub node: Option<Name>,
    pub listeners: Vec<Listener>,
    #[serde(skip)]
    pub tags: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Listener {
    pub node: Name,
    pub protocol: String,
    pub port: u16,
}

impl NodeInfo {
    pub fn is_administrator(&self) -> bool {
        self.tags.iter().any(|tag| tag == "administrator")
    }

    pub fn may_monitor(&self) -> bool {
        self.is_administrator() || self.tags.iter().any(|tag| tag == "monitoring")
    }

    /// False also if the user may not see the nodes.
    pub fn is_single_node(&self) -> bool {
        self.node.is_some() && self.listeners.iter().all(|it| Some(&it.node) == self.node.as_ref())
    }

    pub fn version(&self) -> Option<Version> {
        Version::parse(self.rabbitmq_version.as_ref()?)
    }

    pub fn is_at_least<const N: usize>(&self, wanted: [u32; N]) -> bool {
        self.version().is_some_and(|version| version.is_at_least(wanted))
    }
}

/// One of `management_urls`.
pub struct ManagementApi {
    http: reqwest::Client,
    url: Url,
    login: Live<Login>,
    has_own_login: bool,
    limiter: DefaultDirectRateLimiter,
    /// The last refusal: its time, the login that was refused, and the error.
    refusal: Mutex<Option<(Instant, Arc<Login>, BrokerError)>>,
    facts: Mutex<Option<(Instant, NodeInfo)>>,
}

pub struct Management {
    pub vhost: String,
    pub management_apis: Vec<ManagementApi>,
    /// The index of the API that answered last.
    preferred: AtomicUsize,
}

impl Management {
    pub fn new(cluster: &RabbitConfig, broker: &BrokerConfig) -> anyhow::Result<Self> {
        let uses_tls = cluster.management.iter().any(|(url, _)| url.scheme() == "https");
        let http = broker.tls.http_client(uses_tls).context("tls")?.no_proxy();
        let http = http.connect_timeout(CONNECT_TIMEOUT).timeout(ANSWER_TIMEOUT).build()?;
        let management_apis = cluster.management.iter().map(|(url, login)| ManagementApi {
            http: http.clone(),
            url: url.clone(),
            login: login.clone(),
            has_own_login: cluster.has_management_login,
            limiter: RateLimiter::direct(Quota::per_second(broker.management_rate)),
            refusal: Mutex::default(),
            facts: Mutex::default(),
        });
        Ok(Self {
            vhost: cluster.vhost.clone(),
            management_apis: management_apis.collect(),
            preferred: AtomicUsize::new(0),
        })
    }

    fn in_order(&self) -> impl Iterator<Item = (usize, &ManagementApi)> {
        let first = self.preferred.load(Ordering::Relaxed);
        self.management_apis.iter().enumerate().cycle().skip(first).take(self.management_apis.len())
    }

    /// Gets a resource. Returns `None` if the resource does not exist.
    pub async fn find<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: Query<'_>,
    ) -> Result<Option<T>, BrokerError> {
        self.call(Method::GET, path, query, None).await
    }

    /// Gets the virtual host's listing of `what`, such as its queues.
    pub async fn list<T: DeserializeOwned>(
        &self,
        what: &str,
        query: Query<'_>,
    ) -> Result<T, BrokerError> {
        let vhost = &self.vhost;
        self.find(&[what, vhost], query).await?.ok_or_else(|| {
            BrokerError::config(format!(
                "the management API shows no {what} of a virtual host {vhost:?}"
            ))
            .with_remedy("check `management_urls`, and the end of the URL in `urls`")
        })
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: Query<'_>,
        body: Option<&Json>,
    ) -> Result<Option<T>, BrokerError> {
        let mut errors = Vec::new();
        for (index, management_api) in self.in_order() {
            match management_api.call(method.clone(), path, query, body).await {
                Ok(answer) => {
                    self.preferred.store(index, Ordering::Relaxed);
                    return Ok(answer);
                }
                Err(failure) => errors.push(failure),
            }
        }
        Err(most_actionable(errors))
    }

    pub async fn facts(&self) -> Result<NodeInfo, BrokerError> {
        let mut errors = Vec::new();
        for (_, management_api) in self.in_order() {
            match management_api.facts().await {
                Ok(facts) => return self.check_version().map(|()| facts),
                Err(failure) => errors.push(failure),
            }
        }
        Err(most_actionable(errors))
    }

    pub fn version(&self) -> Option<String> {
        self.in_order().find_map(|(_, management_api)| {
            Some(printable(lock(&management_api.facts).as_ref()?.1.rabbitmq_version.as_ref()?))
        })
    }

    /// Refuses a cluster in which any node was too old when it last answered.
    pub fn check_version(&self) -> Result<(), BrokerError> {
        let [major, minor] = OLDEST_VERSION;
        for management_api in &self.management_apis {
            let facts = lock(&management_api.facts);
            let recent = facts.as_ref().filter(|(read_at, _)| read_at.elapsed() < VERSION_AGE);
            let version = recent.and_then(|(_, facts)| facts.version());
            if let Some(version) = version.filter(|it| !it.is_at_least(OLDEST_VERSION)) {
                return Err(BrokerError::config(format!("{} is RabbitMQ {version}, which is too old: brokerscope needs {major}.{minor} or later", management_api.place())).with_remedy("upgrade the broker"));
            }
        }
        Ok(())
    }

    /// Asks every node for its version, waiting no longer than `VERSION_TIMEOUT`.
    pub async fn refresh_versions(&self) {
        let asked = join_all(self.management_apis.iter().map(ManagementApi::facts));
        let _ = tokio::time::timeout(VERSION_TIMEOUT, asked).await;
    }

    /// Whether a node has a memory or disk alarm, for which the cluster blocks its publishers.
    pub async fn has_alarm(&self) -> Result<bool, BrokerError> {
        let health: Json =
            self.find(&["health", "checks", "alarms"], &[]).await?.unwrap_or_default();
        let mut alarms = health["alarms"].as_array().into_iter().flatten();
        Ok(alarms.any(|alarm| alarm["resource"] == "memory" || alarm["resource"] == "disk"))
    }

    /// How to give our user a tag.
    pub fn tag_remedy(&self, tag: &str) -> String {
        self.management_apis[0].tag_remedy(tag)
    }
}

impl ManagementApi {
    fn place(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    fn user(&self) -> String {
        self.login.user().unwrap_or_default()
    }

    fn tag_remedy(&self, tag: &str) -> String {
        let user = super::permissions::quoted(&self.user());
        format!(
            "add the tag {tag} to those that `rabbitmqctl list_users` shows for {user}, or name a user with that tag as `management_user`"
        )
    }

    pub async fn facts(&self) -> Result<NodeInfo, BrokerError> {
        if let Some((_, facts)) =
            lock(&self.facts).as_ref().filter(|(read_at, _)| read_at.elapsed() < FACTS_AGE)
        {
            return Ok(facts.clone());
        }
        let columns = [("columns", "rabbitmq_version,cluster_name,node,listeners")];
        let mut facts: NodeInfo = self
            .call(Method::GET, &["overview"], &columns, None)
            .await?
            .ok_or_else(|| self.unexpected_answer())?;
        let user: Json = self.call(Method::GET, &["whoami"], &[], None).await?.unwrap_or_default();
        facts.tags = Vec::deserialize(&user["tags"]).unwrap_or_default();
        *lock(&self.facts) = Some((Instant::now(), facts.clone()));
        Ok(facts)
    }

    fn unexpected_answer(&self) -> BrokerError {
        BrokerError::config(format!(
            "{} did not answer as RabbitMQ's management API does, or sent over 16 MiB",
            self.place()
        ))
        .with_remedy("check `management_urls`, which are usually http://host:15672")
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        query: Query<'_>,
        body: Option<&Json>,
    ) -> Result<Option<T>, BrokerError> {
        let login = self.login.current();
        if let Some((at, refused, failure)) = &*lock(&self.refusal)
            && *refused == login
            && at.elapsed() < PAUSE_AFTER_REFUSAL
        {
            return Err(failure.clone());
        }

        // In a URL these segments would name another resource.
        if path.iter().any(|segment| matches!(*segment, "" | "." | "..")) {
            return Ok(None);
        }
        let mut url = self.url.clone();
        let has_api = url.path().trim_end_matches('/').ends_with("/api");
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty();
            if !has_api {
                segments.push("api");
            }
            segments.extend(path);
        }
        let password = login.password.as_ref().map(Secret::expose);
        let mut request =
            self.http.request(method, url).query(query).basic_auth(self.user(), password);
        if let Some(body) = body {
            request = request.json(body);
        }
        self.limiter.until_ready().await;
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        let status = response.status();
        let body =
            read_body(response, MAX_ANSWER).await.map_err(|error| self.unreachable(&error))?;

        if status.is_success() {
            let body: &[u8] = if body.is_empty() { b"null" } else { &body };
            return serde_json::from_slice(body).map(Some).map_err(|_| self.unexpected_answer());
        }
        let problem: Json = serde_json::from_slice(&body).unwrap_or_default();
        // A health check that fails has answered all the same.
        if status == StatusCode::SERVICE_UNAVAILABLE && problem["status"] == "failed" {
            return T::deserialize(problem).map(Some).map_err(|_| self.unexpected_answer());
        }
        if status == StatusCode::NOT_FOUND || problem["error"] == "page_out_of_range" {
            return Ok(None);
        }
        let reason: String =
            problem["reason"].as_str().unwrap_or_default().chars().take(LONGEST_REASON).collect();
        Err(self.refused(login, status, &printable(&reason)))
    }

    fn unreachable(&self, error: &reqwest::Error) -> BrokerError {
        let place = self.place();
        let cause = root_cause(error);
        if ["certificate", "corrupt message", "alert"].iter().any(|sign| cause.contains(sign)) {
            return tls_error(&place, &cause);
        }
        BrokerError::transient(format!("cannot reach the management API at {place}: {cause}")).with_remedy("if the broker is up, run `rabbitmq-plugins enable rabbitmq_management`, or check `management_urls`")
    }

    fn refused(&self, login: Arc<Login>, status: StatusCode, reason: &str) -> BrokerError {
        let place = self.place();
        let user = self.user();
        if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return BrokerError::transient(format!(
                "the management API at {place} answered {status}: {reason}"
            ));
        }
        let lacks = |tag| {
            BrokerError::config(format!(
                "user {user:?} lacks the tag {tag} for the management API at {place}"
            ))
            .with_remedy(self.tag_remedy(tag))
        };
        let failure = match reason {
            "Not administrator user" => return lacks("administrator"),
            "Not monitor user" => return lacks("monitoring"),
            "Not management user" => lacks("monitoring"),
            _ if reason.contains("not authorised to access") => BrokerError::config(format!(
                "the management API at {place} does not show the virtual host to user {user:?}"
            ))
            .with_remedy(super::permissions::REMEDY),
            _ => BrokerError::config(format!(
                "the management API at {place} refused the login of user {user:?}"
            ))
            .with_remedy(format!(
                "check {}",
                match (self.has_own_login, &login.password_file) {
                    (true, _) => "`management_user` and `management_password`",
                    (_, Some(_)) => "`user` and what `password_file` holds",
                    _ =>
                        "the user and password, or set `management_user` and `management_password`",
                }
            )),
        };
        *lock(&self.refusal) = Some((Instant::now(), login, failure.clone()));
        failure
    }
}
