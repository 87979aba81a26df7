//! Wires the agent together, and shuts it down in order.

mod health_log;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use futures_util::future::{join_all, join3};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::actors::{DlqAdmin, LiveFeed, Pipeline, WatchedBroker, resume_taps};
use crate::brokers::{self, Broker};
use crate::cluster::Cluster;
use crate::config::{BrokerConfig, Config};
use crate::export::metrics::Metrics;
use crate::export::otlp::{OtlpClient, TraceStore};
use crate::model::capture::tap::TapChange;
use crate::repair::{BrokerHandle, JobManager};
use crate::store::Database;
use crate::tls::ServerTls;
use crate::wire::PacketSocket;
use crate::{api, console};

const TAP_DRAIN: Duration = Duration::from_secs(3);
/// This deadline and the next two count from the stop signal. A container is killed after ten
/// seconds.
const HANDOFF_DEADLINE: Duration = Duration::from_secs(6);
const TAPS_REMOVED_FROM: Duration = Duration::from_secs(7);
const STOPPED_BY: Duration = Duration::from_secs(9);

pub struct Agent {
    brokers: Arc<[Arc<WatchedBroker>]>,
    pipeline: Pipeline,
    jobs: Arc<JobManager>,
    cluster: Option<Arc<Cluster>>,
    health_changed: watch::Receiver<()>,
    server: tokio::task::JoinHandle<std::io::Result<()>>,
    greeting: String,
}

impl Agent {
    /// `sockets` has one for each node whose packets are to be read.
    pub async fn start(config: Config, sockets: Vec<PacketSocket>) -> Result<Self> {
        // The steps that can fail without leaving a file behind come first.
        let serving = config.agent.serving.clone();
        let tls = serving.tls.as_ref().map(ServerTls::server_config).transpose();
        let tls = tls.context("agent.tls")?.map(|tls| Arc::new(tls).into());
        let listener = listen(serving.listen).await?;
        let exporter = config.otlp.as_ref().map(OtlpClient::new).transpose().context("otlp")?;
        let exporter = exporter.map(|client| Arc::new(client) as Arc<dyn TraceStore>);
        let metrics = Arc::new(Metrics::default());
        let cluster = Cluster::bind(&config, &metrics).await?;
        let (health_sender, health_changed) = watch::channel(());
        let brokers = config.brokers.iter().map(|broker| {
            let adapter = brokers::start(broker, &config.agent, health_sender.clone())
                .with_context(|| format!("broker {}", broker.name))?;
            Ok(Arc::new(WatchedBroker::new(broker.clone(), adapter, cluster.as_ref())))
        });
        let brokers: Arc<[_]> = brokers.collect::<Result<_>>()?;
        let mut sockets = sockets.into_iter();
        for broker in brokers.iter() {
            broker.start_captures(&mut sockets).context("cannot start to read packets")?;
        }
        let database = Database::open(&config.agent.database)?;
        for broker in brokers.iter().filter(|broker| !broker.sees_all_untapped()) {
            resume_taps(broker, &database).context("cannot read the stored taps")?;
        }

        let mut greeting = format!(
            "brokerscope {} serves its console at {}://{}{}, keeps flows in {} and sends {}",
            env!("CARGO_PKG_VERSION"),
            serving.scheme(),
            listener.local_addr()?,
            serving.base_path,
            config.agent.database.display(),
            exporter.as_ref().map_or("no spans (see --otlp)".to_owned(), |client| format!(
                "spans to {}",
                client.destination()
            )),
        );
        if let Some(cluster) = &cluster {
            let own = &cluster.own;
            greeting += &format!(". It is member {} at {}", own.name, own.address);
        }

        let config = Arc::new(config);
        let handles = brokers.iter().map(|broker| BrokerHandle {
            config: broker.config.clone(),
            adapter: broker.adapter.clone(),
        });
        let jobs =
            JobManager::open(handles.collect(), database.clone(), config.clone(), cluster.clone())
                .await?;
        DlqAdmin::start(jobs.clone(), &metrics).await?;
        let pipeline = Pipeline::start(&config, &brokers, &database, exporter, &metrics).await?;

        let sign_outs = api::SignOuts::open(database.clone(), cluster.clone());
        let sign_outs = sign_outs.context("cannot read the stored sign-outs")?;
        let api_state = Arc::new(api::Agent::new(
            config,
            brokers.clone(),
            database,
            metrics,
            pipeline.live.clone(),
            jobs.clone(),
            cluster.clone(),
        ));
        let api_router = api::router(api_state.clone());
        let router = console::router(api_state, api_router, sign_outs);
        #[cfg(feature = "internals")]
        let router = crate::faults::routes().fallback_service(router);
        let server = tokio::spawn(api::serve(listener, tls, serving.base_path, router));
        if let Some(cluster) = &cluster {
            cluster.open();
        }
        Ok(Self { brokers, pipeline, jobs, cluster, health_changed, server, greeting })
    }

    pub fn live_feed(&self) -> &LiveFeed {
        &self.pipeline.live
    }

    /// Runs until `stop`, or until it is plain from the start that no node will ever be read.
    pub async fn run_until(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let health = health_log::keep(&self.brokers, &self.greeting, &mut self.health_changed);
        let outcome = tokio::select! {
            () = stop => Ok(()),
            error = health => Err(error),
            error = self.pipeline.follow_clock() => Err(error),
        };
        self.shut_down().await;
        outcome
    }

    /// Shuts down in order. No unresponsive broker, peer or trace store can delay this past its
    /// deadline.
    async fn shut_down(self) {
        let began = Instant::now();
        let removal_time = self.brokers.iter().map(|broker| broker.tap_removal_time()).max();
        // Remove the taps while the readers still run, so that the last copies are stored. The
        // adapter's `close` finishes the removal.
        let tapped = self
            .brokers
            .iter()
            .filter(|broker| broker.cluster_state.is_none() && !broker.taps_in_force().is_empty());
        let untapped =
            join_all(tapped.map(|broker| broker.change_taps(TAP_DRAIN, TapChange::Suspend)));
        let handed_over = join3(untapped, self.pipeline.leave(), self.jobs.close());
        let _ = timeout_at(began + HANDOFF_DEADLINE, handed_over).await;

        let drained = self.pipeline.stop().shared();
        let _ = timeout_at(began + TAPS_REMOVED_FROM, drained.clone()).await;
        if let Some(cluster) = &self.cluster {
            cluster.close();
        }

        // Extend the deadline if needed, so that a large tap is not left half removed.
        let deadline = (began + STOPPED_BY).max(Instant::now() + removal_time.unwrap_or_default());
        let closed = self.brokers.iter().map(async |broker| {
            if timeout_at(deadline, broker.adapter.close()).await.is_err() {
                tracing::warn!(
                    "broker {} did not answer in time; if it was tapped, the next start or `brokerscope cleanup` removes that",
                    broker.config.name
                );
            }
        });
        let _ = tokio::join!(join_all(closed), timeout_at(deadline, drained));
        self.server.abort();
    }
}

/// Connects to a broker, does one job with it, and disconnects.
pub async fn visit<T>(
    config: &Config,
    broker: &BrokerConfig,
    job: impl AsyncFnOnce(&dyn Broker) -> T,
) -> Result<T> {
    let adapter = brokers::start(broker, &config.agent, watch::Sender::default())
        .with_context(|| format!("broker {}", broker.name))?;
    let outcome = job(&*adapter).await;
    adapter.close().await;
    Ok(outcome)
}

async fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("cannot listen on {address}: the port is in use, perhaps by another agent; stop that, or give another with --listen"),
        _ => anyhow!("cannot listen on {address}: {error}; give another address with --listen"),
    })
}
