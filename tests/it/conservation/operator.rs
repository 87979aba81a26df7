//! Takes one case from the first failure to the verdict, through the agent's API as an operator would.

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::broker::{Broker, Case, Rules, Site, Topology};
use super::faults::Rendezvous;
use super::oracle::{Evidence, Row, Stop, judge};
use super::scenario::{Consumer, Group, LATECOMERS, Names, Scenario, Selection};
use crate::support::agent::{Agent, route};
use crate::support::{let_pass, until};

const MOST_RESUMES: usize = 4;
/// After a resume that got nowhere, since a broker that has just started may not serve every queue yet.
const RESUME_PAUSE_MS: i64 = 2_000;
/// How long messages that are on their way between two queues get to arrive.
const SETTLING_TIME: Duration = Duration::from_secs(8);
/// How long a start is tried again while the agent refuses it.
const START_PATIENCE: Duration = Duration::from_secs(60);
/// A trial of 20 messages takes this consumer 6 s.
const SLOW_CONSUMER_MS: u64 = 300;

#[derive(Default)]
pub struct Report {
    pub breaches: Vec<String>,
    /// How each run of the job ended.
    pub stops: Vec<String>,
    /// What happened, for the count of what was covered.
    pub labels: Vec<String>,
    pub details: String,
}

pub struct Operator<'a, S> {
    pub scenario: &'a Scenario,
    pub names: &'a Names,
    pub site: S,
    pub agent: Agent,
    pub evidence: Evidence,
    pub rules: Rules,
    /// The number of the message that has each of the agent's ids.
    numbers: HashMap<String, u64>,
}

pub fn run_case<B: Broker>(
    broker: &B,
    case: &Case<B::Topology>,
    rendezvous: Option<Rendezvous>,
) -> Report {
    static RUNS: AtomicU32 = AtomicU32::new(0);
    let names = Names(format!("seed{}-{}", case.seed, RUNS.fetch_add(1, Ordering::Relaxed)));
    let scenario = &case.scenario;
    let mut site = broker.site(case, &names);
    site.declare();
    scenario.groups.iter().for_each(|group| site.bury(group));
    site.finish_topology();
    let evidence = Evidence { before: site.snapshot(), ..Evidence::default() };
    // The route keeps the agent from looking for requests in every other case's queues.
    let config =
        format!("{}\n{}[safety]\nmanagement_rate = 200", site.section(), route("nothing", "1s"));
    let mut operator = Operator {
        scenario,
        names: &names,
        site,
        agent: Agent::with_config(&config).with_status("OBSERVING"),
        evidence,
        rules: case.topology.rules(scenario),
        numbers: HashMap::new(),
    };
    operator.set_consumers(|consumer| consumer);
    if operator.preview() {
        if scenario.has_latecomers {
            operator.bury_after_preview(&LATECOMERS);
        }
        operator.start_under_fault(rendezvous);
        operator.resume_until_over();
    } else {
        drop(rendezvous);
    }
    operator.conclude()
}

impl<S: Site> Operator<'_, S> {
    pub fn job(&self) -> Value {
        until(|| self.agent.job(&self.evidence.preview), |job| job["state"].is_string())
    }

    pub fn archive_path(&self) -> Option<&Path> {
        self.evidence.preview["archive"].as_str().map(Path::new)
    }

    /// Returns the status of the answer, and keeps the reason of a refusal.
    pub fn try_start(&mut self) -> u16 {
        let path = format!("jobs/{}/start", self.evidence.preview["id"].as_str().unwrap());
        let (status, answer) = self.agent.post(&path, json!({"confirm": self.names.source()}));
        self.evidence.refusal = (status != 200).then(|| answer["detail"].to_string());
        status
    }

    /// Tries again while the broker is out of reach.
    pub fn start(&mut self) {
        let end = Instant::now() + START_PATIENCE;
        while self.try_start() == 503 && Instant::now() < end {
            let_pass(500);
        }
    }

    pub fn bury_after_preview(&mut self, group: &Group) {
        self.site.bury(group);
        let mut new = self.site.snapshot();
        new.retain(|sighting| sighting.number.is_some_and(|it| group.numbers.contains(&it)));
        self.evidence.before.extend(new);
    }

    fn set_consumers(&mut self, change: impl Fn(Consumer) -> Consumer) {
        for (queue, consumer) in self.scenario.consumers.into_iter().enumerate() {
            let behaviour = match change(consumer) {
                Consumer::Absent => continue,
                Consumer::Succeeds => String::new(),
                Consumer::Fails => "fail-every=1".to_owned(),
                Consumer::FailsSlowly => format!("fail-every=1 delay={SLOW_CONSUMER_MS}"),
                Consumer::FailsSome => "fail-every=7".to_owned(),
            };
            let keys = self.site.worker_keys(queue);
            let name = self.names.queue(queue);
            self.site.workload().run(&format!("worker queue={name} {behaviour} {keys}"));
        }
    }

    /// Returns whether there is a job to start.
    fn preview(&mut self) -> bool {
        let source = self.names.source();
        if !self.rules.takes_from_head {
            let path = format!("brokers/main/queues/{source}/messages?limit=500");
            let page = until(|| self.agent.get(&path), |page| page["status"] != 503);
            let messages = page["messages"].as_array().unwrap_or_else(|| panic!("{page}"));
            self.numbers.extend(messages.iter().filter_map(id_and_number));
        }
        let select = match self.scenario.selection {
            Selection::All => json!({}),
            Selection::Limit => json!({"limit": self.scenario.limit()}),
            Selection::Origin => json!({"group": self.names.queue(0)}),
            Selection::Filter => json!({"filter": "colour = 'red'"}),
            Selection::Ids => {
                let selected = self.numbers.iter().filter(|(_, it)| self.scenario.selects(**it));
                json!({"ids": selected.map(|(id, _)| id).collect::<Vec<_>>()})
            }
        };
        let action = format!("{:?}", self.scenario.action).to_lowercase();
        let target = (action == "move").then(|| self.names.queue(self.scenario.targets()[0]));
        let request = json!({
            "action": action, "queue": source, "target": target, "select": select,
            "rate": self.scenario.rate,
        });
        let post = || self.agent.post("jobs?dryRun=true", request.clone());
        let (status, answer) = until(post, |(status, _)| *status != 503);
        if status == 200 {
            self.evidence.preview = answer;
        } else {
            self.evidence.refusal = Some(answer["detail"].to_string());
        }
        status == 200
    }

    fn resume_until_over(&mut self) {
        self.wait_for_stop();
        let is_mended = self.scenario.is_mended;
        self.set_consumers(|consumer| match consumer {
            Consumer::Absent => Consumer::Absent,
            _ if is_mended => Consumer::Succeeds,
            Consumer::FailsSlowly => Consumer::Fails,
            other => other,
        });
        for _ in 0..MOST_RESUMES {
            let open = self.evidence.stops.last().unwrap().open_count();
            let state = self.job()["state"].take();
            if state == "DONE" || (state == "FAILED" && open == 0) {
                return;
            }
            self.agent.wait_for_status("OBSERVING");
            self.start();
            self.wait_for_stop();
            let is_stuck = self.evidence.stops.last().unwrap().open_count() == open;
            let is_full =
                self.scenario.targets().iter().any(|it| self.rules.targets[*it].is_limited);
            if is_stuck && is_full {
                return;
            }
            if is_stuck {
                let_pass(RESUME_PAUSE_MS);
            }
        }
    }

    fn wait_for_stop(&mut self) {
        let job = until(
            || {
                let_pass(100);
                self.job()
            },
            |job| job["state"] != "RUNNING",
        );
        let archived = self.read_archive();
        self.evidence.archived = archived.iter().map(|(_, number)| *number).collect();
        if self.rules.takes_from_head {
            self.numbers.extend(archived);
        }
        let path = format!("jobs/{}/messages?limit=10000", job["id"].as_str().unwrap());
        let listed = self.agent.get(&path);
        let row = |row: &Value| Row {
            number: self.numbers.get(row["id"].as_str().unwrap()).copied(),
            state: row["state"].as_str().unwrap().to_owned(),
        };
        let rows = listed["messages"].as_array().unwrap().iter().map(row).collect();
        self.evidence.stops.push(Stop { job, rows });
    }

    /// The ids and numbers of the messages that could be restored from it.
    fn read_archive(&self) -> Vec<(String, u64)> {
        let text = self.archive_path().and_then(|path| std::fs::read_to_string(path).ok());
        let text = text.unwrap_or_default();
        let messages = text.lines().filter_map(|line| serde_json::from_str(line).ok());
        messages.filter_map(|message| id_and_number(&message)).collect()
    }

    fn conclude(mut self) -> Report {
        let mut read_topics = Vec::new();
        for (queue, consumer) in self.scenario.consumers.into_iter().enumerate() {
            if consumer != Consumer::Absent {
                let name = self.names.queue(queue);
                let answer = self.site.workload().run(&format!("finish queue={name}"));
                self.evidence.consumed.extend(self.site.sightings(&answer));
                if self.rules.is_log {
                    read_topics.push(name);
                }
            }
        }
        let end = Instant::now() + SETTLING_TIME;
        let verdict = loop {
            self.evidence.after = self.site.final_snapshot();
            // A record that a consumer has read is counted as consumed, or as dead again.
            let Evidence { before, after, .. } = &mut self.evidence;
            after.retain(|it| !read_topics.contains(&it.queue) || before.contains(it));
            let verdict = judge(self.scenario, &self.rules, self.names, &self.evidence);
            if verdict.breaches.is_empty() || Instant::now() > end {
                break verdict;
            }
            let_pass(2_000);
        };
        let Self { mut site, agent, evidence, .. } = self;
        let last_job = evidence.stops.last().map_or(&evidence.preview, |stop| &stop.job);
        let details = format!("The job: {last_job}\n  The agent's log:\n{}", agent.log());
        drop(agent);
        site.clean_up();
        Report {
            breaches: verdict.breaches,
            stops: evidence.stops.iter().map(Stop::to_string).collect(),
            labels: verdict.labels,
            details,
        }
    }
}

/// Of a message as the API shows it, if its body is whole.
fn id_and_number(message: &Value) -> Option<(String, u64)> {
    let text = message["body"].as_str()?.strip_prefix("message ")?.strip_suffix('.')?;
    let number = text.split_once(' ')?.0.parse().ok()?;
    Some((message["id"].as_str()?.to_owned(), number))
}
