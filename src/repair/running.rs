//! A job that has been started: its place among the running ones, its records, and how it ends.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::archive::{self, ArchiveWriter};
use super::nodes::BrokerHandle;
use super::peer_checks::PeerJobs;
use super::runner::{self, Assignment, JobContext, Report, Undo};
use super::{AGENT, JobManager, Outcome, RepairError, crash_point};
use crate::model::Timestamp;
use crate::model::repair::{Criteria, Ending, Item, JobState, MAX_ITEMS, Progress, Search, Select};
use crate::store::{Job, JobStore};
use crate::{clock, lock};

const MAX_RUNNING: usize = 8;
pub(super) const AGENT_STOPPED: &str = "the agent stopped";

/// The state that someone wants a running job to stop in, and who that is.
pub(super) type StopRequest = Option<(JobState, String)>;

/// A guard that keeps other jobs off a queue until it is dropped.
pub struct Claim {
    jobs: Arc<JobManager>,
    key: (String, String),
    id: String,
    stop: watch::Receiver<StopRequest>,
    actor: String,
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.jobs.running).remove(&self.key);
    }
}

/// A job whose start is on record, for `DlqAdmin` to run.
pub struct StartedJob {
    pub(super) claim: Claim,
    pub(super) broker: BrokerHandle,
    pub(super) job: Job,
    pub(super) peers: PeerJobs,
}

/// How a job ended, kept until the database has stored it.
#[derive(Clone)]
pub struct JobEnd {
    job: Job,
    pub(super) report: Report,
    actor: String,
}

impl StartedJob {
    /// Returns the claim and the task that runs the job. The caller keeps the claim until the job's
    /// end is recorded. The task shares the claim, as an aborted task runs on until its next await.
    pub fn into_task(self) -> (Arc<Claim>, impl Future<Output = JobEnd> + Send + 'static) {
        let Self { claim, broker, job, peers } = self;
        let mut context = Context {
            jobs: claim.jobs.clone(),
            job,
            stop: claim.stop.clone(),
            peers,
            origin: (Instant::now(), clock::now()),
            store: None,
            archive: None,
            is_archive_synced: true,
        };
        let claim = Arc::new(claim);
        let held = claim.clone();
        let task = async move {
            let report = match context.assignment(&broker).await {
                Ok(job) => runner::run(job, broker.job_nodes(), &mut context).await,
                Err(error) => Report::of(error.into(), context.job.progress),
            };
            crash_point("finished");
            let stop = context.stop.borrow().clone();
            let honoured_stop = stop.filter(|(state, _)| *state == report.ending.state);
            let actor = honoured_stop.map_or_else(|| held.actor.clone(), |(_, actor)| actor);
            JobEnd { job: context.job, report, actor }
        };
        (claim, task)
    }
}

struct Context {
    jobs: Arc<JobManager>,
    /// The job, with `archive_bytes` as last stored in the database.
    job: Job,
    stop: watch::Receiver<StopRequest>,
    peers: PeerJobs,
    /// The start of the job's monotonic clock, so that a step of the system clock does not stall or
    /// rush the job.
    origin: (Instant, Timestamp),
    store: Option<tokio::sync::Mutex<JobStore>>,
    archive: Option<ArchiveWriter>,
    is_archive_synced: bool,
}

impl Context {
    async fn assignment(&self, broker: &BrokerHandle) -> Outcome<Assignment> {
        let Job { plan, progress, .. } = self.job.clone();
        // Only the conditions on headers are tested again. The others were settled at the preview.
        let Select { filter, header, .. } = plan.select.clone();
        let on_headers = Select { filter, header, ..Select::default() };
        let search = Search::new(&on_headers, broker.adapter.queue_semantics(), clock::now());
        let mut criteria =
            Criteria { search: search.map_err(RepairError::Invalid)?, ..Criteria::default() };
        self.jobs.add_replayed(&mut criteria, &plan).await?;
        if plan.holding_queue.is_some() {
            self.jobs.add_deadlines(&mut criteria, &plan, broker).await?;
        }
        let job = self.job.clone();
        let items = self.jobs.store(move |store| store.items(&job, &[], 0, MAX_ITEMS)).await?;
        let changes =
            if plan.edited { Some(self.jobs.edit_changes(&self.job.id).await?) } else { None };
        let undo = plan
            .undoes
            .as_ref()
            .map(|id| Undo { archive: self.jobs.archives.path(id, true), nodes: broker.serving() });
        Ok(Assignment { plan, items, progress, criteria, changes, undo })
    }

    fn archive_path(&self) -> &Path {
        Path::new(self.job.plan.archive.as_deref().unwrap_or_default())
    }

    fn archive_error(&self, error: &std::io::Error) -> RepairError {
        RepairError::of_file("write", self.archive_path(), error)
    }

    fn write_archive(&mut self, line: &[u8]) -> std::io::Result<()> {
        let archive = match self.archive.take() {
            Some(archive) => archive,
            None => {
                block_in_place(|| ArchiveWriter::open(self.archive_path(), self.job.archive_bytes))?
            }
        };
        self.is_archive_synced = false;
        self.archive.insert(archive).add(line)
    }

    fn commit(&mut self, items: &[Item], progress: Progress, is_copy: bool) -> Outcome {
        let mut job = Job { progress, ..self.job.clone() };
        if let (Some(archive), false) = (&mut self.archive, self.is_archive_synced) {
            job.archive_bytes = archive.sync().map_err(|error| self.archive_error(&error))?;
            self.is_archive_synced = true;
            crash_point("archived");
        }
        let store = match self.store.take() {
            Some(store) => store,
            None => JobStore::open(&self.jobs.database).map_err(RepairError::of_database)?.into(),
        };
        let saved = self.store.insert(store).get_mut().update(&job, items, is_copy);
        saved.map_err(RepairError::of_database)?;
        self.job = job;
        Ok(())
    }
}

#[async_trait]
impl JobContext for Context {
    fn now(&self) -> Timestamp {
        self.origin.1 + self.origin.0.elapsed().into()
    }

    async fn wait_until(&mut self, time: Timestamp) {
        let deadline = self.origin.0 + (time - self.origin.1).as_duration();
        let _ = tokio::time::timeout_at(deadline, self.stop.wait_for(Option::is_some)).await;
    }

    fn stop_request(&self) -> Option<Ending> {
        let state = self.stop.borrow().as_ref()?.0;
        let message = (state == JobState::Interrupted).then(|| AGENT_STOPPED.to_owned());
        Some(Ending { state, message })
    }

    fn archive(&mut self, line: &[u8]) -> Outcome {
        self.write_archive(line).map_err(|error| self.archive_error(&error))
    }

    async fn save(&mut self, items: Vec<Item>, progress: Progress, is_copy: bool) -> Outcome {
        block_in_place(|| self.commit(&items, progress, is_copy))
    }

    async fn remember_replayed(&mut self, marks: Vec<u64>) -> Outcome {
        let (broker, queue) = (self.job.plan.broker.clone(), self.job.plan.queue.clone());
        let marks = marks.into_iter().collect();
        self.jobs.store(move |store| store.remember_replayed(&broker, &queue, marks)).await
    }

    async fn check_peers(&mut self) -> Outcome {
        self.jobs.check_peers_unchanged(&self.job.plan, &self.peers).await
    }
}

/// Truncates a stopped job's archive to what the job has recorded, so that it can be restored.
pub(super) fn trim_archive(job: &Job) {
    let Some(path) = &job.plan.archive else { return };
    if let Err(error) = archive::trim(Path::new(path), job.archive_bytes) {
        tracing::warn!(
            "the archive {path} may end in messages that job {} left alone: {error}",
            job.id
        );
    }
}

impl JobManager {
    pub(super) fn claim(self: &Arc<Self>, job: &Job, actor: &str) -> Outcome<Claim> {
        let key = (job.plan.broker.clone(), job.plan.queue.clone());
        let mut running = lock(&self.running);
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
        Ok(Claim { jobs: self.clone(), key, id: job.id.clone(), stop, actor: actor.to_owned() })
    }

    /// Waits for the next job that someone starts.
    pub async fn next_started(&self) -> Option<StartedJob> {
        self.inbox.lock().await.recv().await
    }

    /// Records a job's end. If the database cannot store it now, it is kept for `record_ends`.
    pub async fn end(&self, end: JobEnd) {
        trim_archive(&end.job);
        let id = end.job.id.clone();
        let state = end.report.ending.state;
        lock(&self.unrecorded).insert(id.clone(), end);
        if let Err(error) = self.record_ends().await {
            tracing::error!("job {id} ended as {state}, which is not on record yet: {error}");
        }
    }

    /// Ends a job whose task has gone without a report.
    pub async fn end_abruptly(&self, claim: &Claim, cause: &str) {
        match self.job(&claim.id).await {
            Ok(job) => self.interrupt(job, cause).await,
            Err(error) => tracing::error!("job {} stopped ({cause}), and then: {error}", claim.id),
        }
    }

    async fn interrupt(&self, job: Job, cause: &str) {
        tracing::warn!(
            "job {0} was interrupted ({cause}); `brokerscope jobs resume {0}` carries on",
            job.id
        );
        let report = Report::of(Ending::new(JobState::Interrupted, cause), job.progress);
        self.end(JobEnd { job, report, actor: AGENT.to_owned() }).await;
    }

    /// Marks as interrupted the jobs that are stored as running but are not. No job resumes by
    /// itself.
    pub async fn interrupt_abandoned(self: &Arc<Self>, cause: &str) -> Outcome {
        let listed = self.store(|store| store.in_state(JobState::Running)).await?;
        for listed in listed {
            // Its own end, with its last outcomes, waits for the database and must not be replaced.
            if lock(&self.unrecorded).contains_key(&listed.id) {
                continue;
            }
            let Ok(_claim) = self.claim(&listed, AGENT) else { continue };
            // Read the job again, as it may have ended since it was listed.
            let job = self.job(&listed.id).await?;
            if job.state == JobState::Running {
                self.interrupt(job, cause).await;
            }
        }
        Ok(())
    }

    /// Writes the ends that are not on record, each with its last items and its audit row.
    pub async fn record_ends(&self) -> Outcome {
        let _guard = self.recording.lock().await;
        let ends: Vec<JobEnd> = lock(&self.unrecorded).values().cloned().collect();
        for JobEnd { mut job, report, actor } in ends {
            let Report { ending, unsaved, progress, is_copy } = report;
            job.progress = progress;
            let ended = job.clone();
            self.store(move |store| store.update(&ended, &unsaved, is_copy)).await?;
            self.set_state(&mut job, ending.state, ending.message, &actor).await?;
            lock(&self.unrecorded).remove(&job.id);
        }
        Ok(())
    }
}
