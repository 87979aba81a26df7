//! The HTTP API. `views` and `repair_views` define its JSON, which the command line and the console
//! deserialize.

pub mod access;
mod annotation;
mod audit;
mod base_path;
mod body;
mod brokers;
mod cluster;
mod connections;
mod dlq;
pub mod download;
mod export;
pub mod flows;
mod jobs;
pub mod live;
pub mod live_filter;
mod live_remote;
pub mod map;
mod messages;
mod metrics;
mod names;
pub mod problem;
mod relay;
mod relayed_calls;
pub mod repair_views;
mod selection;
mod series;
mod sign_outs;
mod stats;
mod taps;
mod topology;
pub mod views;
mod why;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router, middleware};
use tokio::sync::Semaphore;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::connections::serve;
pub use self::problem::Problem;
pub use self::sign_outs::SignOuts;
use crate::actors::{LiveFeed, WatchedBroker};
use crate::clock;
use crate::cluster::Cluster;
use crate::config::Config;
use crate::export::metrics::Metrics;
use crate::query::Queries;
use crate::repair::JobManager;
use crate::store::Database;

const MAX_LIVE_CLIENTS: usize = 32;

/// The state that all handlers share.
pub struct Agent {
    pub config: Arc<Config>,
    brokers: Arc<[Arc<WatchedBroker>]>,
    metrics: Arc<Metrics>,
    live: LiveFeed,
    queries: Arc<Queries>,
    live_clients: Arc<Semaphore>,
    exports: Arc<Semaphore>,
    jobs: Arc<JobManager>,
    cluster: Option<Arc<Cluster>>,
    subscriptions: live_remote::Subscriptions,
}

type Shared = axum::extract::State<Arc<Agent>>;
type Answer<T> = Result<Json<T>, Problem>;

impl Agent {
    pub fn new(
        config: Arc<Config>,
        brokers: Arc<[Arc<WatchedBroker>]>,
        database: Database,
        metrics: Arc<Metrics>,
        live: LiveFeed,
        jobs: Arc<JobManager>,
        cluster: Option<Arc<Cluster>>,
    ) -> Self {
        let queries = Queries::start(config.clone(), brokers.clone(), database, cluster.clone());
        let live_clients = Arc::new(Semaphore::new(MAX_LIVE_CLIENTS));
        Self {
            config,
            brokers,
            metrics,
            live,
            queries,
            live_clients,
            exports: Arc::new(Semaphore::new(export::MAX_EXPORTS)),
            jobs,
            cluster,
            subscriptions: Default::default(),
        }
    }

    fn broker(&self, name: &str) -> Result<&WatchedBroker, Problem> {
        let found = self.brokers.iter().find(|broker| *broker.config.name == *name);
        found.map(Arc::as_ref).ok_or_else(|| self.no_such_broker(name))
    }

    pub fn no_such_broker(&self, name: &str) -> Problem {
        let own = self.brokers.iter().map(|broker| broker.config.name.clone());
        let names: Vec<_> =
            own.chain(self.foreign_brokers().into_iter().map(|(name, _)| name)).collect();
        Problem::new(
            StatusCode::NOT_FOUND,
            format!("no broker is called {name:?}; this agent has {}", names.join(", ")),
        )
    }

    async fn history(&self) -> Result<views::History, Problem> {
        let retained_since = clock::now() - self.config.agent.retention;
        Ok(views::History::new(&self.queries.history(retained_since).await?, retained_since))
    }
}

#[derive(OpenApi)]
#[openapi(
    info(title = "brokerscope", description = "Which requests were answered, how fast, and which were not and why."),
    components(schemas(Problem, views::LiveEvent)),
    security((), ("token" = []))
)]
struct Document;

pub fn router(agent: Arc<Agent>) -> Router {
    let guarded = OpenApiRouter::new()
        .routes(routes!(metrics::scrape))
        .routes(routes!(brokers::list))
        .routes(routes!(brokers::queues))
        .routes(routes!(brokers::findings))
        .routes(routes!(topology::show))
        .routes(routes!(cluster::show))
        .routes(routes!(stats::stats))
        .routes(routes!(stats::diagnostics))
        .routes(routes!(series::series))
        .routes(routes!(map::show))
        .routes(routes!(flows::list))
        .routes(routes!(flows::one))
        .routes(routes!(live::feed))
        .routes(routes!(why::why))
        .routes(routes!(taps::list, taps::start, taps::stop))
        .routes(routes!(audit::list))
        .routes(routes!(messages::browse, messages::send))
        .routes(routes!(messages::detail))
        .routes(routes!(messages::queue))
        .routes(routes!(messages::scans))
        .routes(routes!(export::export))
        .routes(routes!(dlq::list))
        .routes(routes!(dlq::groups))
        .routes(routes!(jobs::list, jobs::create))
        .routes(routes!(jobs::one))
        .routes(routes!(jobs::messages))
        .routes(routes!(jobs::start))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::undo))
        .routes(routes!(jobs::archive))
        .layer(DefaultBodyLimit::max(body::MAX_BYTES))
        .route_layer(middleware::from_fn_with_state(agent.clone(), relay::to_owner))
        .route_layer(middleware::from_fn_with_state(agent.clone(), access::require_reader));

    let open = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(alive))
        .routes(routes!(ready));
    let (router, mut document) = open.merge(guarded).split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    // Keep the OpenAPI document as serialized text, which takes a fraction of the memory.
    let document = axum::body::Bytes::from(document.to_json().unwrap_or_default());

    let router = router
        .route(
            "/openapi.json",
            get(async move || ([("content-type", "application/json")], document)),
        )
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "there is no such route; /openapi.json lists them")
        })
        .method_not_allowed_fallback(async || {
            Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "this route does not take that method; see /openapi.json",
            )
        })
        .with_state(agent.clone());
    if let Some(cluster) = &agent.cluster {
        relay::serve(cluster, &agent, &router);
        cluster.serve(&agent, live_remote::tell);
    }
    router
}

/// The agent is running, whatever the state of its brokers.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, body = String)))]
async fn alive() -> &'static str {
    "ok\n"
}

/// The agent has started. Brokers are not checked: an unready sidecar would take its broker out of
/// service.
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, body = String)))]
async fn ready() -> &'static str {
    "ok\n"
}
