//! The one way to change a queue: planned, confirmed, audited, and safe to kill at any step.
//!
//! This module knows no particular broker, and works through the traits of `brokers::repair`. What
//! a job does next is decided in `model::repair`; `preview` and `runner` carry those decisions out.

mod archive;
mod edit;
mod nodes;
mod peer_checks;
mod plan;
mod preview;
mod runner;
mod running;
mod scans;
mod search;
mod send;
#[cfg(test)]
mod simulation;
mod undo;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{mpsc, watch};

use self::archive::Archives;
pub use self::nodes::BrokerHandle;
use self::peer_checks::Starts;
pub use self::plan::Request;
use self::running::{AGENT_STOPPED, StartedJob, StopRequest, trim_archive};
pub use self::running::{Claim, JobEnd};
use self::scans::Scans;
pub use self::search::{Collector, Source, check_selector};
pub use self::undo::undo_obstacle;
use crate::brokers::{BrokerError, ErrorKind};
use crate::cluster::Cluster;
use crate::config::Config;
use crate::model::repair::{Ending, ItemState, JobState};
use crate::store::{self, AuditEntry, Database, ItemCounts, Job, JobStore};
use crate::{clock, lock};

/// How long a stop waits for the batch that is under way.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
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

impl From<BrokerError> for RepairError {
    fn from(error: BrokerError) -> Self {
        let message = error.to_string();
        match error.kind {
            ErrorKind::Input => Self::Invalid(message),
            ErrorKind::Config | ErrorKind::Permission => Self::Forbidden(message),
            ErrorKind::Transient => Self::Unavailable(message),
        }
    }
}

impl RepairError {
    fn of_database(error: impl std::fmt::Display) -> Self {
        Self::Unavailable(format!("cannot use the database: {error}; check the disk's free space"))
    }

    pub fn of_file(verb: &str, path: &std::path::Path, error: &std::io::Error) -> Self {
        let remedy =
            if verb == "write" { "check the disk's free space" } else { "put the file back" };
        Self::Unavailable(format!("cannot {verb} {}: {error}; {remedy}", path.display()))
    }
}

impl From<RepairError> for Ending {
    fn from(error: RepairError) -> Self {
        match error {
            RepairError::Unavailable(message) => Self::new(JobState::Interrupted, message),
            error => Self::new(JobState::Failed, error.to_string()),
        }
    }
}

pub type Outcome<T = ()> = Result<T, RepairError>;

/// Lets a test crash a job the second time it reaches `step`, so that one batch is done by then. A
/// job reaches "finished" only once.
fn crash_point(step: &str) {
    crate::crash_point::crash_point(step, u64::from(step != "finished"));
}

/// What an operator supplies to start a job.
#[derive(Clone, Debug, Default)]
pub struct Confirmation {
    pub confirm: String,
    pub override_cap: bool,
    /// `None` keeps the job's rate, and 0 lifts it.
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
        Ok(())
    }
}

/// A running job's id, and the way to stop it.
type RunningJob = (String, watch::Sender<StopRequest>);

pub struct JobManager {
    pub broker_handles: Vec<BrokerHandle>,
    pub scans: Scans,
    config: Arc<Config>,
    database: Database,
    archives: Archives,
    cluster: Option<Arc<Cluster>>,
    /// The running jobs, by broker and queue.
    running: Mutex<HashMap<(String, String), RunningJob>>,
    starts: Mutex<Starts>,
    /// Started jobs on their way to `DlqAdmin`. Each has a claim, which bounds their number.
    outbox: mpsc::UnboundedSender<StartedJob>,
    inbox: tokio::sync::Mutex<mpsc::UnboundedReceiver<StartedJob>>,
    /// The ends that are not in the database yet, by job id. No job starts while there are any.
    unrecorded: Mutex<HashMap<String, JobEnd>>,
    recording: tokio::sync::Mutex<()>,
}

impl JobManager {
    /// Opens the manager, and marks the jobs that an earlier run left running as interrupted.
    pub async fn open(
        broker_handles: Vec<BrokerHandle>,
        database: Database,
        config: Arc<Config>,
        cluster: Option<Arc<Cluster>>,
    ) -> Outcome<Arc<Self>> {
        let (started_sender, started_receiver) = mpsc::unbounded_channel();
        let jobs = Arc::new(Self {
            broker_handles,
            scans: Scans::default(),
            config,
            archives: Archives::beside(database.path()),
            database,
            cluster,
            running: Mutex::default(),
            starts: Mutex::default(),
            outbox: started_sender,
            inbox: started_receiver.into(),
            unrecorded: Mutex::default(),
            recording: tokio::sync::Mutex::default(),
        });

        if let Err(error) = jobs.archives.restrict() {
            tracing::warn!("cannot close the archives' folder to other users: {error}");
        }
        let interrupted = jobs.store(|store| store.in_state(JobState::Interrupted)).await?;
        for job in &interrupted {
            trim_archive(job);
        }
        jobs.interrupt_abandoned(AGENT_STOPPED).await?;
        if let Some(cluster) = &jobs.cluster {
            jobs.serve(cluster);
        }
        Ok(jobs)
    }

    pub fn broker_handle(&self, name: Option<&str>) -> Outcome<&BrokerHandle> {
        let names = || {
            self.broker_handles
                .iter()
                .map(|broker_handle| &*broker_handle.config.name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        match (name, &self.broker_handles[..]) {
            (None, [broker_handle]) => Ok(broker_handle),
            (None, _) => Err(RepairError::Invalid(format!(
                "this agent has several brokers; name one of {}",
                names()
            ))),
            (Some(name), broker_handles) => broker_handles
                .iter()
                .find(|broker_handle| *broker_handle.config.name == *name)
                .ok_or_else(|| {
                    RepairError::NotFound(format!(
                        "no broker is called {name:?}; this agent has {}",
                        names()
                    ))
                }),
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
        tokio::task::spawn_blocking(move || work(&database))
            .await
            .map_err(RepairError::of_database)?
            .map_err(RepairError::of_database)
    }

    pub async fn audit(&self, entry: AuditEntry) -> Outcome {
        self.with_database(move |database| entry.record(database)).await
    }

    /// A private file with no name, on the database's disk.
    pub fn temporary_file(&self) -> Outcome<std::fs::File> {
        let made = self.archives.temporary_file();
        made.map_err(|error| {
            RepairError::of_file("write", &self.archives.path("export", false), &error)
        })
    }

    pub async fn expire_archives(self: &Arc<Self>) {
        let jobs = self.clone();
        let expired = tokio::task::spawn_blocking(move || {
            let max_age = jobs.config.agent.retention.as_duration();
            jobs.archives.expire(max_age, jobs.config.max_archive_size, |id| jobs.is_running(id))
        });
        if let Ok(Err(error)) = expired.await {
            tracing::debug!("cannot delete old archives: {error}");
        }
    }

    pub async fn job(&self, id: &str) -> Outcome<Job> {
        // Read `unrecorded` before the database: an end leaves that map only once the database has
        // it.
        let unrecorded = lock(&self.unrecorded)
            .get(id)
            .map(|end| (end.report.ending.clone(), end.report.progress));
        // While the job has its claim, its last outcomes are still on their way to the database.
        let unrecorded = unrecorded.filter(|_| !self.is_running(id));
        let wanted = id.to_owned();
        let job = self.store(move |store| store.find(&wanted)).await?.ok_or_else(|| {
            RepairError::NotFound(format!("there is no job {id:?}; `brokerscope jobs` lists them"))
        })?;
        Ok(match unrecorded {
            Some((Ending { state, message }, progress)) => Job { state, message, progress, ..job },
            None => job,
        })
    }

    pub fn is_running(&self, id: &str) -> bool {
        lock(&self.running).values().any(|(running, _)| running == id)
    }

    pub async fn counts(&self, job: &Job) -> Outcome<ItemCounts> {
        let job = job.clone();
        self.store(move |store| store.counts(&job)).await
    }

    /// Sets a job's state, and commits the state and its audit row together.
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
        let died_again = match job.progress.died_again {
            0 => String::new(),
            count => format!(", {count} died again"),
        };
        let detail = format!(
            "job {}: {}; {done} done, {skipped} skipped, {} in doubt, {pending} to do{died_again}{}",
            job.id,
            if job.plan.edited {
                "replay of an edited copy".to_owned()
            } else {
                job.plan.action.to_string()
            },
            acting + in_doubt,
            message.as_ref().map(|message| format!("; {message}")).unwrap_or_default()
        );
        let action = if state == JobState::Running {
            "JOB_START".to_owned()
        } else {
            format!("JOB_{state}")
        };
        let entry = AuditEntry {
            job: Some(job.id.to_string()),
            ..entry(actor, &action, &job.plan.broker, &job.plan.queue, detail)
        };
        job.state = state;
        job.message = message;
        let job = job.clone();
        self.store(move |store| store.set_state(&job, &entry)).await
    }

    /// Starts or resumes a job.
    pub async fn start(
        self: &Arc<Self>,
        id: &str,
        confirmation: &Confirmation,
        actor: &str,
    ) -> Outcome {
        let claim = self.claim(&self.job(id).await?, actor)?;
        self.record_ends().await?;
        // Read the job again, now that nothing else can be changing it.
        let mut job = self.job(id).await?;
        confirmation.check(&job.plan.queue)?;
        if job.state == JobState::Done {
            return Err(RepairError::Conflict(format!("job {id} is done; plan a new one")));
        }
        if let Some(undo) = &job.plan.undone_by {
            return Err(RepairError::Conflict(format!(
                "job {id} has been undone by job {undo}; plan a new one"
            )));
        }
        let count = job.plan.count;
        let cap = self.config.bulk_cap;
        if count > cap && !confirmation.override_cap {
            return Err(RepairError::Conflict(format!(
                "job {id} has {count} messages, more than safety.bulk_cap ({cap}); select fewer, or start it with overrideCap (--override-cap)"
            )));
        }

        let broker = self.broker_handle(Some(&job.plan.broker))?.clone();
        let peers = self.announce_start(&job.plan, &broker).await?;
        job.plan.rate = confirmation.rate.or(job.plan.rate).filter(|rate| *rate > 0);
        self.begin_undo(&job).await?;
        let jobs = self.clone();
        let actor = actor.to_owned();
        // The rest runs in its own task, so that it does not depend on the caller staying
        // connected.
        let started = tokio::spawn(async move {
            jobs.set_state(&mut job, JobState::Running, None, &actor).await?;
            let _ = jobs.outbox.send(StartedJob { claim, broker, job, peers });
            Ok(())
        });
        started.await.map_err(|_| RepairError::Unavailable("the agent is stopping".to_owned()))?
    }

    /// Stops a job after the batch that is under way.
    pub async fn cancel(self: &Arc<Self>, id: &str, actor: &str) -> Outcome {
        if self.is_running(id) {
            // The job records its end itself, which a broker that hangs can delay for long.
            let Job { plan, .. } = self.job(id).await?;
            let asked = entry(
                actor,
                "JOB_CANCEL",
                &plan.broker,
                &plan.queue,
                format!("job {id}: asked to stop"),
            );
            // A full disk must not keep a job from being stopped.
            let _ = self.audit(AuditEntry { job: Some(id.to_owned()), ..asked }).await;
        }
        if self.stop(Some(id), JobState::Cancelled, actor).await {
            return Ok(());
        }
        self.record_ends().await?;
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

    /// Asks the job `id`, or all jobs, to stop in `state`, and waits up to `STOP_TIMEOUT`. Returns
    /// whether any such job was running.
    async fn stop(&self, id: Option<&str>, state: JobState, actor: &str) -> bool {
        let stops: Vec<_> = lock(&self.running)
            .values()
            .filter(|(running, _)| id.is_none_or(|id| id == running))
            .map(|(_, stop)| stop.clone())
            .collect();
        for stop in &stops {
            stop.send_replace(Some((state, actor.to_owned())));
        }
        let ended = futures_util::future::join_all(stops.iter().map(watch::Sender::closed));
        let _ = tokio::time::timeout(STOP_TIMEOUT, ended).await;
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
        job: None,
    }
}
