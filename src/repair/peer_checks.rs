//! What a job must know of the other members of a cluster.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{BrokerHandle, JobManager, Outcome, RepairError};
use crate::brokers::Node;
use crate::cluster::{Cluster, Rpc};
use crate::model::repair::{ParkedOrigins, Plan, QueueState};
use crate::model::{FlowId, Name, TimeDelta, Timestamp};
use crate::store::Reader;
use crate::{clock, lock};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// A member that left this recently may only be cut off, and its jobs may still be running.
const RECENT_ABSENCE: TimeDelta = TimeDelta::minutes(10);

/// Parked origins are not worth a long wait. Without them, a replay merely sends a message to the
/// queue that it was moved from, and not to its first origin.
const PARKED_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_QUEUES_WITH_STARTS: usize = 10_000;

/// The jobs that were started on each broker's queues, since this agent started.
#[derive(Debug, Default)]
pub(super) struct Starts(HashMap<(String, String), QueueStarts>);

#[derive(Debug, Default)]
struct QueueStarts {
    own: u64,
    /// The other members that have started a job here. They may have replayed records that this
    /// member does not know of.
    members: HashSet<Name>,
}

impl Starts {
    fn on(&mut self, broker: &str, queue: &str) -> &mut QueueStarts {
        if self.0.len() >= MAX_QUEUES_WITH_STARTS {
            self.0.clear();
        }
        self.0.entry((broker.to_owned(), queue.to_owned())).or_default()
    }
}

/// How many jobs each other member had started on a queue when ours started.
pub(super) type PeerJobs = Vec<(Name, u64)>;

/// Says that the asker is starting a job on a broker's queue, and asks which job runs on it.
#[derive(Serialize, Deserialize)]
struct Running(String, String);

impl Rpc for Running {
    const NAME: &str = "running job";
    type Answer = Option<String>;
}

#[derive(Serialize, Deserialize)]
struct JobsStarted(String, String);

impl Rpc for JobsStarted {
    const NAME: &str = "jobs started";
    type Answer = u64;
}

#[derive(Serialize, Deserialize)]
struct Parked(String, String);

impl Rpc for Parked {
    const NAME: &str = "parked origins";
    type Answer = Option<ParkedOrigins>;
}

#[derive(Serialize, Deserialize)]
struct Replayed(String, String);

impl Rpc for Replayed {
    const NAME: &str = "replayed";
    type Answer = Option<HashSet<u64>>;
}

#[derive(Serialize, Deserialize)]
struct Deadlines(Name);

impl Rpc for Deadlines {
    const NAME: &str = "deadlines";
    type Answer = Option<HashMap<FlowId, Timestamp>>;
}

impl JobManager {
    pub(super) fn serve(self: &Arc<Self>, cluster: &Cluster) {
        cluster.serve(self, |jobs: Arc<Self>, asker, Running(broker, queue)| async move {
            lock(&jobs.starts).on(&broker, &queue).members.insert(asker.name);
            lock(&jobs.running).get(&(broker, queue)).map(|(id, _)| id.clone())
        });
        cluster.serve(self, |jobs: Arc<Self>, _, JobsStarted(broker, queue)| async move {
            lock(&jobs.starts).on(&broker, &queue).own
        });
        cluster.serve(self, |jobs: Arc<Self>, _, Parked(broker, queue)| async move {
            jobs.store(move |store| store.parked_in(&broker, &queue)).await.ok()
        });
        cluster.serve(self, |jobs: Arc<Self>, _, Replayed(broker, queue)| async move {
            jobs.store(move |store| store.replayed(&broker, &queue)).await.ok()
        });
        cluster.serve(self, |jobs: Arc<Self>, _, Deadlines(broker)| async move {
            jobs.own_deadlines(broker).await.ok()
        });
    }

    /// Asks all other members. Fails unless every live member answers, as a job must not start on a
    /// guess.
    async fn ask_all<Q: Rpc>(&self, rpc: Q) -> Outcome<Vec<(Name, Q::Answer)>> {
        let Some(cluster) = &self.cluster else { return Ok(Vec::new()) };
        let answers = cluster.ask_all(&rpc, ANSWER_TIMEOUT).await;
        match answers.missing.first() {
            Some(member) => Err(unanswered(member)),
            None => Ok(answers.given.into_iter().map(|(member, it)| (member.name, it)).collect()),
        }
    }

    /// Tells the other members that a job is starting, and refuses the job if one of theirs may
    /// clash with it. The queue is already claimed here, so if two members start at once, at least
    /// one sees the other.
    pub(super) async fn announce_start(
        &self,
        plan: &Plan,
        broker: &BrokerHandle,
    ) -> Outcome<PeerJobs> {
        let Some(cluster) = &self.cluster else { return Ok(PeerJobs::new()) };
        let running = self.ask_all(Running(plan.broker.clone(), plan.queue.clone())).await?;
        if let Some((member, job)) =
            running.into_iter().find_map(|(member, job)| Some((member, job?)))
        {
            return Err(RepairError::Conflict(format!(
                "job {job} is running on this queue, on member {member}; wait for it, or cancel it"
            )));
        }
        let found = broker.locate(&plan.queue, plan.select.node.as_deref()).await?.found;
        if !found.iter().any(|(_, queue)| plan.action.copies_from(queue)) {
            // A message that another member has taken is no longer in the queue.
            return Ok(PeerJobs::new());
        }

        let starters = lock(&self.starts).on(&plan.broker, &plan.queue).members.clone();
        let absent = cluster.absent_since(clock::now() - RECENT_ABSENCE);
        let unknown = absent.iter().find(|member| starters.contains(*member));
        if let (Some(member), false) = (unknown, plan.select.force) {
            return Err(RepairError::Conflict(format!(
                "member {member} started a job on this queue and has gone, so the records that it has sent are not known here; wait until it is back, or plan the job with force (--force) to send them again"
            )));
        }
        lock(&self.starts).on(&plan.broker, &plan.queue).own += 1;
        self.ask_all(JobsStarted(plan.broker.clone(), plan.queue.clone())).await
    }

    /// Fails if a member has gone, or has started a job on the queue, since `at_start`. A member
    /// that was paused or cut off must not go on copying records that another has sent since.
    pub(super) async fn check_peers_unchanged(&self, plan: &Plan, at_start: &PeerJobs) -> Outcome {
        let now = self.ask_all(JobsStarted(plan.broker.clone(), plan.queue.clone())).await?;
        let changed = at_start.iter().find(|before| !now.contains(before));
        let joined = now.iter().find(|peer| peer.1 > 0 && !at_start.contains(peer));
        changed.or(joined).map_or(Ok(()), |(member, _)| {
            Err(RepairError::Unavailable(format!(
                "member {member} has gone or has started a job on this queue, and may have sent the same records; resume the job, which skips those that any member has sent"
            )))
        })
    }

    /// The origins that moves into a queue have overwritten, as far as the members know them.
    pub async fn parked_origins(
        &self,
        broker: &str,
        found: &[(Node, QueueState)],
    ) -> Outcome<ParkedOrigins> {
        let Some((_, queue)) = found.iter().find(|(_, queue)| queue.semantics.moves_atomically)
        else {
            return Ok(ParkedOrigins::default());
        };
        let broker = broker.to_owned();
        let queue = queue.name.to_string();
        let rpc = Parked(broker.clone(), queue.clone());
        let mut parked = self.store(move |store| store.parked_in(&broker, &queue)).await?;
        if let Some(cluster) = &self.cluster {
            let answers = cluster.ask_all(&rpc, PARKED_TIMEOUT).await.given;
            for theirs in answers.into_iter().filter_map(|(_, theirs)| theirs) {
                parked.merge(theirs);
            }
        }
        Ok(parked)
    }

    /// Stores locally which records the other members have replayed.
    pub(super) async fn learn_replays(&self, broker: &str, queue: &str) -> Outcome {
        for (member, marks) in self.ask_all(Replayed(broker.to_owned(), queue.to_owned())).await? {
            let marks = marks.ok_or_else(|| unanswered(&member))?;
            let broker = broker.to_owned();
            let queue = queue.to_owned();
            self.store(move |store| store.remember_replayed(&broker, &queue, marks)).await?;
        }
        Ok(())
    }

    async fn own_deadlines(&self, broker: Name) -> Outcome<HashMap<FlowId, Timestamp>> {
        self.with_database(move |database| Reader::open(database)?.recorded_deadlines(&broker))
            .await
    }

    pub(super) async fn recorded_deadlines(
        &self,
        broker: &Name,
    ) -> Outcome<HashMap<FlowId, Timestamp>> {
        let mut all = self.own_deadlines(broker.clone()).await?;
        for (member, deadlines) in self.ask_all(Deadlines(broker.clone())).await? {
            all.extend(deadlines.ok_or_else(|| unanswered(&member))?);
        }
        Ok(all)
    }

    pub(super) fn warning_of_absence(&self) -> Option<String> {
        let absent = self.cluster.as_ref()?.absent_since(clock::now() - RECENT_ABSENCE);
        (!absent.is_empty()).then(|| format!(
            "member {} has gone, so its jobs, its replays and the deadlines of its flows are not known here",
            absent.join(", ")
        ))
    }
}

fn unanswered(member: &str) -> RepairError {
    RepairError::Unavailable(format!(
        "member {member} does not answer, and may be working on this queue; try again in a few seconds, or see `brokerscope cluster`"
    ))
}
