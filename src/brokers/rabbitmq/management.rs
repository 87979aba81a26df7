//! The management plugin's HTTP API, on whichever listed node answers.

mod refusals;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use reqwest::{Method, StatusCode};
use rustls::ClientConfig;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tokio::time::Instant;
use url::Url;

use super::login::Logins;
use super::permissions::enable_plugins;
use super::session::{open_socket, tls_error};
use crate::brokers::BrokerError;
use crate::brokers::error::most_actionable;
use crate::config::{BrokerConfig, Endpoint, Live, Login, LoginMethod, RabbitConfig};
use crate::http::{AnyError, SingleConnection, is_tls_failure, read_body, root_cause};
use crate::lock;
use crate::model::Name;
use crate::model::TimeDelta;
use crate::model::text::printable;
use crate::model::version::Version;
use crate::tls::TlsFiles;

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
    /// If present, every request goes over this, and not over the pool of `http`.
    connection: Option<SingleConnection>,
    url: Url,
    login: Live<Login>,
    logins: Logins,
    has_own_login: bool,
    limiter: Arc<DefaultDirectRateLimiter>,
    /// The last refusal: its time, the login that was refused, and the error.
    refusal: Mutex<Option<(Instant, Arc<Login>, BrokerError)>>,
    facts: Mutex<Option<(Instant, NodeInfo)>>,
}

pub struct Management {
    pub vhost: String,
    pub management_apis: Vec<Arc<ManagementApi>>,
    pub logins: Logins,
    tls: Option<TlsFiles>,
    /// The index of the API that answered last.
    preferred: AtomicUsize,
}

impl Management {
    pub fn new(
        cluster: &RabbitConfig,
        broker: &BrokerConfig,
        logins: Logins,
    ) -> anyhow::Result<Self> {
        let uses_tls = cluster.management.iter().any(|(url, _)| url.scheme() == "https");
        let http = broker.tls.http_client(uses_tls).context("tls")?.no_proxy();
        let http = http.connect_timeout(CONNECT_TIMEOUT).build()?;
        let management_apis = cluster.management.iter().map(|(url, login)| ManagementApi {
            http: http.clone(),
            connection: None,
            logins: logins.clone(),
            url: url.clone(),
            login: login.clone(),
            has_own_login: cluster.has_management_login,
            limiter: RateLimiter::direct(Quota::per_second(broker.management_rate)).into(),
            refusal: Mutex::default(),
            facts: Mutex::default(),
        });
        Ok(Self {
            vhost: cluster.vhost.clone(),
            management_apis: management_apis.map(Arc::new).collect(),
            logins,
            tls: uses_tls.then(|| broker.tls.clone()),
            preferred: AtomicUsize::new(0),
        })
    }

    pub fn login_may_end_within(&self, margin: TimeDelta) -> bool {
        self.management_apis.iter().any(|api| self.logins.may_end_within(&api.login, margin))
    }

    /// The TLS settings for [`ManagementApi::on_new_connection`].
    pub fn tls(&self) -> Result<Option<Arc<ClientConfig>>, BrokerError> {
        let config = self.tls.as_ref().map(|files| files.client_config().map(Arc::new));
        config.transpose().map_err(|error| BrokerError::config(format!("tls: {error:#}")))
    }

    fn in_order(&self) -> impl Iterator<Item = (usize, &Arc<ManagementApi>)> {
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
        let asked = join_all(self.management_apis.iter().map(|it| it.facts()));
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

    /// This API over one new connection, whose calls fail once that connection has ended.
    pub async fn on_new_connection(
        &self,
        tls: Option<Arc<ClientConfig>>,
    ) -> Result<Self, BrokerError> {
        let endpoint = Endpoint {
            host: self.url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned(),
            port: self.url.port_or_known_default().unwrap_or_default(),
            uses_tls: self.url.scheme() == "https",
        };
        let connecting = async {
            let socket = tokio::time::timeout(CONNECT_TIMEOUT, open_socket(&endpoint, tls)).await;
            SingleConnection::over(socket??).await
        };
        Ok(Self {
            connection: Some(connecting.await.map_err(|error| self.unreachable(&*error))?),
            http: self.http.clone(),
            url: self.url.clone(),
            login: self.login.clone(),
            logins: self.logins.clone(),
            has_own_login: self.has_own_login,
            limiter: self.limiter.clone(),
            refusal: Mutex::default(),
            facts: Mutex::default(),
        })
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
        let credentials = self.logins.credentials(&self.login).await?;
        if let Some((at, refused, failure)) = &*lock(&self.refusal)
            && *refused == credentials.login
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
        let request = self.http.request(method, url).query(query);
        let mut request = match credentials.login.method {
            LoginMethod::Token => request.bearer_auth(credentials.password()),
            _ => request.basic_auth(credentials.user(), Some(credentials.password())),
        };
        if let Some(body) = body {
            request = request.json(body);
        }
        self.limiter.until_ready().await;
        let (status, body) = self.send(request).await.map_err(|error| self.unreachable(&*error))?;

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
        Err(self.refused(&credentials, status, &printable(&reason)))
    }

    async fn send(
        &self,
        request: reqwest::RequestBuilder,
    ) -> Result<(StatusCode, Vec<u8>), AnyError> {
        let exchange = async {
            let response = match &self.connection {
                Some(connection) => connection.send(request.build()?).await?,
                None => request.send().await?,
            };
            Ok((response.status(), read_body(response, MAX_ANSWER).await?))
        };
        let outcome = tokio::time::timeout(ANSWER_TIMEOUT, exchange).await;
        outcome.unwrap_or_else(|_| Err("operation timed out".into()))
    }

    fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> BrokerError {
        let place = self.place();
        let cause = root_cause(error);
        if is_tls_failure(&cause) {
            return tls_error(&place, &cause);
        }
        BrokerError::transient(format!("cannot reach the management API at {place}: {cause}")).with_remedy(format!("if the broker is up, set `management_urls` to the address of its management UI, or {}", enable_plugins("rabbitmq_management")))
    }
}
