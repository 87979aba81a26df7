//! The one way to change a queue: planned, confirmed, audited, and safe to kill at any step.
//!
//! It knows no broker, and works through the adapters' `DeadLetters` and `MessageTransport`.

mod archive;
mod deaths;
mod peer_checks;
mod plan;
mod run;
mod scan;
mod send;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{Semaphore, watch};

pub use self::plan::Request;
pub use self::scan::{due_on_page, fill_page, scan_all};
use crate::brokers::health::PartHealth;
use crate::brokers::{Broker, Fault, Node};
use crate::cluster::Cluster;
use crate::config::BrokerConfig;
use crate::model::repair::QueueState;
use crate::model::repair::{ItemState, JobState};
use crate::store::{self, AuditEntry, Database, ItemCounts, Job, JobStore};
use crate::{clock, lock};

const MAX_RUNNING: usize = 8;
/// Reading a whole queue takes the broker's time, and our memory.
const MAX_SCANS: usize = 2;
/// How long a stop waits for the batch that is under way.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const AGENT: &str = "agent";

/// Why a request was not carried out, with the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum RepairError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unavailable(String),
}

impl From<Fault> for RepairError {
    fn from(Fault { message, needs_a_person, is_bad_input }: Fault) -> Self {
        match (is_bad_input, needs_a_person) {
            (true, _) => Self::Invalid(message),
            (_, true) => Self::Forbidden(message),
            _ => Self::Unavailable(message),
        }
    }
}

pub type Outcome<T = ()> = Result<T, RepairError>;

/// One broker, as repairs need it.
#[derive(Clone)]
pub struct BrokerHandle {
    pub config: BrokerConfig,
    pub adapter: Arc<dyn Broker>,
}

/// A queue on each node that has it.
pub struct Located {
    pub found: Vec<(Node, QueueState)>,
    /// Of the nodes that could not be asked.
    pub faults: Vec<Fault>,
}

impl BrokerHandle {
    /// The nodes that are not on standby.
    pub fn serving(&self) -> Vec<Node> {
        let nodes = self.adapter.nodes().into_iter().zip(self.adapter.health());
        nodes
            .filter(|(_, health)| !matches!(health.connection, PartHealth::Standby(_)))
            .map(|(node, _)| node)
            .collect()
    }

    pub async fn locate(&self, queue: &str, only: Option<&str>) -> Outcome<Located> {
        let (mut found, mut faults, mut nodes) = (Vec::new(), Vec::new(), self.serving());
        // In a cluster, the name of its reader may follow a node's.
        nodes.retain(|node| only.is_none_or(|name| name.split('@').next() == Some(&node.name)));
        if let (Some(name), []) = (only, &nodes[..]) {
            return Err(RepairError::NotFound(format!(
                "no serving node is called {name:?}; `brokerscope queues --json` names them"
            )));
        }
        for node in nodes {
            match node.dead_letters.queue(queue).await {
                Ok(state) => found.extend(state.map(|state| (node, state))),
                Err(fault) => faults.push(fault),
            }
        }
        match faults.first() {
            _ if !found.is_empty() => Ok(Located { found, faults }),
            Some(fault) => Err(fault.clone().into()),
            None => Err(RepairError::NotFound(format!(
                "broker {} has no queue {queue:?}; `brokerscope queues` lists them",
                self.config.name
            ))),
        }
    }
}

/// What a person says to start a job.
#[derive(Clone, Debug, Default)]
pub struct Confirmation {
    pub confirm: String,
    pub override_cap: bool,
    pub rate: Option<u32>,
}

impl Confirmation {
    pub fn check(&self, queue: &str) -> Outcome {
        if self.confirm != queue {
            return Err(RepairError::Invalid(format!(
                "the confirmation {:?} is not the queue's name; give {queue:?} exactly",
                self.confirm
            )));
        }
        if self.rate == Some(0) {
            return Err(RepairError::Invalid(
                "a rate of 0 would never end; give 1 or more, or none".to_owned(),
            ));
        }
        Ok(())
    }
}

/// Who wants a running job to stop, and in what state.
type Stop = watch::Sender<Option<(JobState, String)>>;

pub struct JobManager {
    pub sites: Vec<BrokerHandle>,
    pub scans: Semaphore,
    database: Database,
    bulk_cap: u64,
    cluster: Option<Arc<Cluster>>,
    /// By broker and queue, with each job's id.
    running: Mutex<HashMap<(String, String), (String, Stop)>>,
}

/// A job's hold on its queue.
struct Claim {
    jobs: Arc<JobManager>,
    key: (String, String),
    stop: watch::Receiver<Option<(JobState, String)>>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.jobs.running).remove(&self.key);
    }
}

impl JobManager {
    /// Jobs that an earlier run left under way are marked as interrupted. None resumes by itself.
    pub async fn open(
        sites: Vec<BrokerHandle>,
        database: Database,
        bulk_cap: u64,
        cluster: Option<Arc<Cluster>>,
    ) -> Outcome<Arc<Self>> {
        let jobs = Self {
            sites,
            scans: Semaphore::new(MAX_SCANS),
            database,
            bulk_cap,
            cluster,
            running: Mutex::default(),
        };
        for mut job in jobs.store(|store| store.jobs(Some(JobState::Running), u32::MAX)).await? {
            tracing::warn!(
                "job {0} was interrupted; `brokerscope jobs resume {0}` carries on",
                job.id
            );
            jobs.set_state(
                &mut job,
                JobState::Interrupted,
                Some("the agent stopped".to_owned()),
                AGENT,
            )
            .await?;
        }
        let jobs = Arc::new(jobs);
        jobs.cluster.iter().for_each(|cluster| jobs.serve(cluster));
        Ok(jobs)
    }

    pub fn site(&self, name: Option<&str>) -> Outcome<&BrokerHandle> {
        let names =
            || self.sites.iter().map(|site| &*site.config.name).collect::<Vec<_>>().join(", ");
        match (name, &self.sites[..]) {
            (None, [site]) => Ok(site),
            (None, _) => Err(RepairError::Invalid(format!(
                "this agent has several brokers; name one of {}",
                names()
            ))),
            (Some(name), sites) => {
                sites.iter().find(|site| *site.config.name == *name).ok_or_else(|| {
                    RepairError::NotFound(format!(
                        "no broker is called {name:?}; this agent has {}",
                        names()
                    ))
                })
            }
        }
    }

    pub async fn store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut JobStore) -> store::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        self.with_database(|database| work(&mut JobStore::open(database)?)).await
    }

    async fn with_database<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> store::Result<T> + Send + 'static,
    ) -> Outcome<T> {
        let database = self.database.clone();
        let failed = |error: &dyn std::fmt::Display| {
            RepairError::Unavailable(format!(
                "cannot use the database: {error}; check the disk's free space"
            ))
        };
        tokio::task::spawn_blocking(move || work(&database))
            .await
            .map_err(|error| failed(&error))?
            .map_err(|error| failed(&error))
    }

    pub async fn audit(&self, entry: AuditEntry) -> Outcome {
        self.with_database(move |database| entry.record(database)).await
    }

    fn archive_path(&self, id: &str) -> PathBuf {
        self.database.path().with_added_extension("archive").join(format!("{id}.jsonl"))
    }

    pub async fn job(&self, id: &str) -> Outcome<Job> {
        let wanted = id.to_owned();
        let job = self.store(move |store| store.find(&wanted)).await?;
        job.ok_or_else(|| {
            RepairError::NotFound(format!("there is no job {id:?}; `brokerscope jobs` lists them"))
        })
    }

    pub fn is_running(&self, id: &str) -> bool {
        lock(&self.running).values().any(|(running, _)| running == id)
    }

    pub async fn counts(&self, job: &Job) -> Outcome<ItemCounts> {
        let job = job.clone();
        self.store(move |store| store.counts(&job)).await
    }

    /// The state and its audit row are committed together.
    async fn set_state(
        &self,
        job: &mut Job,
        state: JobState,
        message: Option<String>,
        actor: &str,
    ) -> Outcome {
        let counts = self.counts(job).await?;
        let [done, skipped, acting, in_doubt, pending] = [
            ItemState::Done,
            ItemState::Skipped,
            ItemState::Acting,
            ItemState::InDoubt,
            ItemState::Pending,
        ]
        .map(|state| counts.count(state));
        let detail = format!(
            "job {}: {}; {done} done, {skipped} skipped, {} in doubt, {pending} to do{}",
            job.id,
            job.plan.action,
            acting + in_doubt,
            message.as_ref().map(|message| format!("; {message}")).unwrap_or_default()
        );
        let action = if state == JobState::Running {
            "JOB_START".to_owned()
        } else {
            format!("JOB_{state}")
        };
        let entry = entry(actor, &action, &job.plan.broker, &job.plan.queue, detail);
        (job.state, job.message) = (state, message);
        let job = job.clone();
        self.store(move |store| store.set_state(&job, &entry)).await
    }

    fn claim(self: &Arc<Self>, job: &Job) -> Outcome<Claim> {
        let (key, mut running) =
            ((job.plan.broker.clone(), job.plan.queue.clone()), lock(&self.running));
        if let Some((other, _)) = running.get(&key) {
            return Err(RepairError::Conflict(format!(
                "job {other} is running on this queue; wait for it, or cancel it"
            )));
        }
        if running.len() >= MAX_RUNNING {
            return Err(RepairError::Conflict(format!(
                "{MAX_RUNNING} jobs are running; wait for one, or cancel it"
            )));
        }
        let (sender, stop) = watch::channel(None);
        running.insert(key.clone(), (job.id.clone(), sender));
        Ok(Claim { jobs: self.clone(), key, stop })
    }

    /// Starts or resumes a job.
    pub async fn start(self: &Arc<Self>, id: &str, consent: &Confirmation, actor: &str) -> Outcome {
        let claim = self.claim(&self.job(id).await?)?;
        // Read again, now that nothing else can be changing it.
        let mut job = self.job(id).await?;
        consent.check(&job.plan.queue)?;
        let (count, cap, is_fresh) =
            (job.plan.count, self.bulk_cap, job.state == JobState::Planned);
        if job.state == JobState::Done {
            return Err(RepairError::Conflict(format!("job {id} is done; plan a new one")));
        }
        if count > cap && !consent.override_cap {
            return Err(RepairError::Conflict(format!(
                "job {id} has {count} messages, more than safety.bulk_cap ({cap}); select fewer, or start it with overrideCap (--override-cap)"
            )));
        }
        let site = self.site(Some(&job.plan.broker))?.clone();
        self.check_sole_job(&job.plan.broker, &job.plan.queue).await?;
        self.learn_replays(&job.plan.broker, &job.plan.queue).await?;
        job.plan.rate = consent.rate.or(job.plan.rate);
        let actor = actor.to_owned();
        let (started, has_started) = tokio::sync::oneshot::channel();
        // From here on it must not depend on the caller staying connected.
        tokio::spawn(async move {
            let jobs = claim.jobs.clone();
            let recorded = jobs.set_state(&mut job, JobState::Running, None, &actor).await;
            let is_recorded = recorded.is_ok();
            let _ = started.send(recorded);
            if is_recorded {
                run::run(claim, site, job, is_fresh, actor).await;
            }
        });
        has_started
            .await
            .unwrap_or_else(|_| Err(RepairError::Unavailable("the agent is stopping".to_owned())))
    }

    /// Stops a job after the batch that is under way.
    pub async fn cancel(self: &Arc<Self>, id: &str, actor: &str) -> Outcome {
        if self.stop(Some(id), JobState::Cancelled, actor).await {
            return Ok(());
        }
        let mut job = self.job(id).await?;
        match job.state {
            JobState::Done => Err(RepairError::Conflict(format!("job {id} is done already"))),
            JobState::Cancelled => Ok(()),
            _ => self.set_state(&mut job, JobState::Cancelled, None, actor).await,
        }
    }

    pub async fn close(&self) {
        self.stop(None, JobState::Interrupted, AGENT).await;
    }

    /// Returns whether any such job was running.
    async fn stop(&self, id: Option<&str>, state: JobState, actor: &str) -> bool {
        let stops: Vec<Stop> = lock(&self.running)
            .values()
            .filter(|(running, _)| id.is_none_or(|id| id == running))
            .map(|(_, stop)| stop.clone())
            .collect();
        stops.iter().for_each(|stop| drop(stop.send_replace(Some((state, actor.to_owned())))));
        let ended = futures_util::future::join_all(stops.iter().map(Stop::closed));
        let _ = tokio::time::timeout(STOP_PATIENCE, ended).await;
        !stops.is_empty()
    }
}

pub fn entry(actor: &str, action: &str, broker: &str, subject: &str, detail: String) -> AuditEntry {
    let [actor, action, broker, subject] = [actor, action, broker, subject].map(str::to_owned);
    AuditEntry {
        at: clock::now(),
        actor,
        action,
        broker,
        subject,
        detail: Some(detail).filter(|it| !it.is_empty()),
    }
}
