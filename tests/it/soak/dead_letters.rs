//! A replay that a fault strikes while it runs, and that is then finished as an operator would.

use serde_json::{Value, json};

use super::record::Replay;
use crate::support::agent::Agent;
use crate::support::site::Site;
use crate::support::until;

const LETTERS: u64 = 1_200;

pub struct Job {
    work: String,
    request: Value,
    job: Value,
}

impl Job {
    pub fn prepare(site: &mut Site, agent: &Agent, round: usize) -> Self {
        let work = format!("work{round}");
        let (origin, queue) = (site.name(&work), site.name(&format!("{work}-dlt")));
        match site.kind() {
            // Spring's recoverer would take a minute over so many.
            "kafka" => drop(site.workload.run(&format!(
                "topic name={origin}\ntopic name={queue}
                 produce topic={queue} count={LETTERS} value={{n}} headers=__connect.errors.topic:{origin}"
            ))),
            // What the broker dead-letters itself is not confirmed, and so does not outlast its kill.
            "rabbitmq" => drop(site.workload.run(&format!(
                "declare queue={origin}\ndeclare queue={queue}
                 fill queue={queue} count={LETTERS} headers=NServiceBus.FailedQ:{origin}"
            ))),
            _ => site.bury(&work, LETTERS),
        }
        let request = json!({"action": "replay", "broker": site.kind(), "queue": queue});
        let job = until(|| preview(agent, &request), |job| job["count"] == LETTERS);
        Self { work, request, job }
    }

    pub fn start(&self, agent: &Agent) {
        agent.start_job(&self.job);
    }

    /// Returns also the state in which the fault left the job.
    pub fn finish(self, site: &mut Site, agent: &Agent, fault: &str) -> (Replay, String) {
        let mut job = until(|| agent.job(&self.job), |job| job["state"] != "RUNNING");
        let left_as = job["state"].as_str().unwrap().to_owned();
        if left_as == "INTERRUPTED" {
            job = agent.run_job(&job);
        }
        // What is in doubt, or was left by a job that failed, takes another.
        if job["done"] != LETTERS {
            let rest = until(|| preview(agent, &self.request), |job| job["state"] == "PLANNED");
            if rest["count"] != 0 {
                agent.run_job(&rest);
            }
        }
        let replayed = site.take_replayed(&self.work);
        (Replay { fault: fault.to_owned(), buried: LETTERS, replayed }, left_as)
    }
}

fn preview(agent: &Agent, request: &Value) -> Value {
    agent.post("jobs?dryRun=true", request.clone()).1
}
