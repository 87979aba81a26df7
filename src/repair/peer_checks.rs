//! What a job must know of the other members of a cluster.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{JobManager, Outcome, RepairError};
use crate::cluster::{Cluster, Question};
use crate::model::{FlowId, Micros, Name};
use crate::store::Reader;
use crate::{clock, lock};

const PATIENCE: Duration = Duration::from_secs(20);
/// A member that has gone this lately may only be cut off, and its jobs may be running still.
const DOUBT: Micros = Micros::minutes(10);

#[derive(Serialize, Deserialize)]
struct Running(String, String);

impl Question for Running {
    const NAME: &str = "running job";
    type Answer = Option<String>;
}

#[derive(Serialize, Deserialize)]
struct Replayed(String, String);

impl Question for Replayed {
    const NAME: &str = "replayed";
    type Answer = Option<HashSet<u64>>;
}

#[derive(Serialize, Deserialize)]
struct Deadlines(Name);

impl Question for Deadlines {
    const NAME: &str = "deadlines";
    type Answer = Option<HashMap<FlowId, Micros>>;
}

impl JobManager {
    pub(super) fn serve(self: &Arc<Self>, cluster: &Cluster) {
        cluster.serve(self, |jobs: Arc<Self>, _, Running(broker, queue)| async move {
            lock(&jobs.running).get(&(broker, queue)).map(|(id, _)| id.clone())
        });
        cluster.serve(self, |jobs: Arc<Self>, _, Replayed(broker, queue)| async move {
            jobs.store(move |store| store.replayed(&broker, &queue)).await.ok()
        });
        cluster.serve(self, |jobs: Arc<Self>, _, Deadlines(broker)| async move {
            jobs.own_deadlines(broker).await.ok()
        });
    }

    /// Every member that is alive must answer, as a job is not begun on a guess.
    async fn ask_all<Q: Question>(&self, question: Q) -> Outcome<Vec<(Name, Q::Answer)>> {
        let Some(cluster) = &self.cluster else { return Ok(Vec::new()) };
        let answers = cluster.ask_all(&question, PATIENCE).await;
        match answers.missing.first() {
            Some(member) => Err(unanswered(member)),
            None => Ok(answers.given.into_iter().map(|(member, it)| (member.name, it)).collect()),
        }
    }

    /// It is asked with the queue claimed here, so of two members that start at once one sees the other.
    pub(super) async fn check_sole_job(&self, broker: &str, queue: &str) -> Outcome {
        let answers = self.ask_all(Running(broker.to_owned(), queue.to_owned())).await?;
        answers.into_iter().find_map(|(member, job)| Some((member, job?))).map_or(Ok(()), |(member, job)| {
            Err(RepairError::Conflict(format!("job {job} is running on this queue, on member {member}; wait for it, or cancel it")))
        })
    }

    /// Remembers here the records that other members have replayed.
    pub(super) async fn learn_replays(&self, broker: &str, queue: &str) -> Outcome {
        for (member, marks) in self.ask_all(Replayed(broker.to_owned(), queue.to_owned())).await? {
            let (marks, broker, queue) =
                (marks.ok_or_else(|| unanswered(&member))?, broker.to_owned(), queue.to_owned());
            self.store(move |store| store.remember_replayed(&broker, &queue, marks)).await?;
        }
        Ok(())
    }

    async fn own_deadlines(&self, broker: Name) -> Outcome<HashMap<FlowId, Micros>> {
        self.with_database(move |database| Reader::open(database)?.recorded_deadlines(&broker))
            .await
    }

    pub(super) async fn recorded_deadlines(
        &self,
        broker: &Name,
    ) -> Outcome<HashMap<FlowId, Micros>> {
        let mut all = self.own_deadlines(broker.clone()).await?;
        for (member, deadlines) in self.ask_all(Deadlines(broker.clone())).await? {
            all.extend(deadlines.ok_or_else(|| unanswered(&member))?);
        }
        Ok(all)
    }

    pub(super) fn warning_of_absence(&self) -> Option<String> {
        let absent = self.cluster.as_ref()?.absent_since(clock::now() - DOUBT);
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
