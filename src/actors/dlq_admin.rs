//! Runs jobs, and makes sure that the end of each job is recorded, even if the job panics.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use ractor::Actor;
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::{Interval, MissedTickBehavior};

use super::Outcome;
use super::supervisor::Supervisor;
use crate::actors::polling::Poller;
use crate::export::metrics::Metrics;
use crate::repair::{Claim, JobEnd, JobManager};

/// How often to retry recording the job ends that the database refused, to look for jobs that a
/// restart of this actor has aborted, and to delete old archives.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);
const CRASHED: &str = "an error in the agent stopped it";

#[derive(Clone)]
pub struct DlqAdmin {
    jobs: Arc<JobManager>,
    metrics: Arc<Metrics>,
}

pub struct State {
    /// Dropping the tasks, as a restart of this actor does, aborts the jobs.
    tasks: JoinSet<JobEnd>,
    claims: HashMap<Id, Arc<Claim>>,
    upkeep: Interval,
}

impl DlqAdmin {
    /// Starts the actor under a supervisor of its own, because a step of the clock restarts the
    /// pipeline's actors and must not stop a job.
    pub async fn start(jobs: Arc<JobManager>, metrics: &Arc<Metrics>) -> anyhow::Result<()> {
        let admin = Self { jobs, metrics: metrics.clone() };
        let children = [admin.into_child("dlq_admin")].into();
        Actor::spawn(None, Supervisor { children, metrics: metrics.clone() }, ()).await?;
        Ok(())
    }

    async fn end(&self, joined: Result<(Id, JobEnd), JoinError>, state: &mut State) {
        let id = joined.as_ref().map_or_else(JoinError::id, |(id, _)| *id);
        let Some(claim) = state.claims.remove(&id) else { return };
        match joined {
            Ok((_, end)) => self.jobs.end(end).await,
            Err(error) => {
                self.metrics.count_restart("job");
                self.jobs.end_abruptly(&claim, &format!("{CRASHED}: {error}")).await;
            }
        }
    }
}

impl Poller for DlqAdmin {
    type State = State;

    async fn start(&self) -> Outcome<State> {
        let mut upkeep = tokio::time::interval(UPKEEP_PERIOD);
        upkeep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(State { tasks: JoinSet::new(), claims: HashMap::default(), upkeep })
    }

    async fn poll(&self, state: &mut State) -> Outcome {
        tokio::select! {
            Some(started) = self.jobs.next_started() => {
                let (claim, task) = started.into_task();
                state.claims.insert(state.tasks.spawn(task).id(), claim);
            }
            Some(joined) = state.tasks.join_next_with_id() => self.end(joined, state).await,
            _ = state.upkeep.tick() => {
                // The database's failures are logged elsewhere, and the next tick tries again.
                let _ = self.jobs.record_ends().await;
                let _ = self.jobs.interrupt_abandoned(CRASHED).await;
                self.jobs.expire_archives().await;
            }
        }
        Ok(())
    }
}
