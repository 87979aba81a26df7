//! Makes a topology, a job and an incident from a seed, and plays the operator.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;

use super::adapter::{Adapter, Defect};
use super::records::Records;
use super::world::{Consumer, HOLDING, Incident, Kind, Queue, SOURCE, World};
use crate::brokers::repair::QueueReader;
use crate::lock;
use crate::model::repair::{
    Action, Criteria, Ending, Item, JobState, Plan, Planner, Progress, Search, Select,
};
use crate::model::{Name, TimeDelta};
use crate::repair::nodes::JobNode;
use crate::repair::preview::preview;
use crate::repair::runner::{self, Assignment};

pub const KINDS: [Kind; 4] = [Kind::Atomic, Kind::Acknowledged, Kind::HeadOnly, Kind::Log];
pub const INCIDENTS: [Incident; 10] = [
    Incident::AgentCrash,
    Incident::BrokerCrash,
    Incident::CutConnection,
    Incident::Alarm,
    Incident::FullDisk,
    Incident::SecondReader,
    Incident::SecondConsumer,
    Incident::EmptyBroker,
    Incident::TargetAway,
    Incident::Cancel,
];
/// The numbers from here on are of messages that came after the preview.
pub const LATECOMERS: u64 = 1_000;
const MOST_RUNS: usize = 40;

pub struct Scenario {
    pub world: Arc<Mutex<World>>,
    pub plan: Plan,
    pub records: Records,
    /// The numbers of the messages that the preview showed, or counted.
    pub previewed: BTreeSet<u64>,
    /// The numbers of all messages that were in the source before the job started.
    pub numbers: BTreeSet<u64>,
    pub endings: Vec<Ending>,
    nodes: Vec<JobNode>,
}

fn pick<T: Clone>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

fn work_queue(random: &mut fastrand::Rng, kind: Kind) -> Queue {
    let consumer = Consumer {
        handling_time: TimeDelta::millis(pick(random, &[0, 5, 5, 400, 2_000, 20_000])),
        fails_every: pick(random, &[0, 0, 1, 1, 3, 25]),
        is_on_far_node: kind == Kind::Atomic && random.bool(),
    };
    Queue {
        consumer: (random.u8(..4) > 0).then_some(consumer),
        max_length: (random.u8(..6) == 0).then(|| random.usize(1..40)),
        discards: random.u8(..15) == 0,
        ..Queue::default()
    }
}

pub fn plan(action: Action, target: Option<&str>, rate: Option<u32>) -> Plan {
    Plan {
        target: target.map(str::to_owned),
        archive: Some("archive".into()),
        rate,
        ..Plan::new(action, "main", SOURCE)
    }
}

impl Scenario {
    pub fn from_seed(seed: u64, defect: Option<Defect>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let kind = pick(&mut random, &KINDS);
        let mut world = World::new(kind, random.fork());
        let mut origins: Vec<Option<Name>> = Vec::new();
        for number in 0..random.usize(1..=3) {
            let name = Name::from(format!("work {number}"));
            world.queues.insert(name.clone(), work_queue(&mut random, kind));
            origins.extend(vec![Some(name); 10]);
        }
        origins.extend([None, Some("deleted".into())].into_iter().filter(|_| random.u8(..4) == 0));
        world.queues.insert("parked".into(), Queue::default());
        let most = pick(&mut random, &[19, 60, 300]);
        let count = random.u64(1..=most);
        let mut has_first_origin = false;
        for number in 1..=count {
            let origin = pick(&mut random, &origins);
            has_first_origin |= origin == origins[0];
            world.add_dead_letter(number, origin);
        }

        let action = pick(
            &mut random,
            &[Action::Replay, Action::Replay, Action::Replay, Action::Move, Action::Purge],
        );
        let target = if kind == Kind::HeadOnly && random.bool() { HOLDING } else { "parked" };
        let rate = pick(&mut random, &[None, None, Some(1), Some(30), Some(500)]);
        let mut criteria = Criteria::default();
        match random.u8(..4) {
            0 => criteria.limit = Some(random.usize(1..=count as usize)),
            1 if kind != Kind::HeadOnly && has_first_origin => {
                let select = Select { group: Some("work 0".to_owned()), ..Select::default() };
                criteria.search =
                    Search::new(&select, Default::default(), Default::default()).unwrap();
            }
            _ => {}
        }
        let plan = plan(action, Some(target).filter(|_| action == Action::Move), rate);
        let mut scenario = Self::previewed(world, plan, criteria, defect);

        let mut world = lock(&scenario.world);
        for number in LATECOMERS..LATECOMERS + random.u64(..30) {
            world.add_dead_letter(number, pick(&mut random, &origins));
            scenario.numbers.insert(number);
        }
        let most_calls = pick(&mut random, &[12, 40, 150]);
        world.incident =
            (random.u8(..5) > 0).then(|| (pick(&mut random, &INCIDENTS), random.u32(..most_calls)));
        drop(world);
        scenario
    }

    pub fn previewed(world: World, plan: Plan, criteria: Criteria, defect: Option<Defect>) -> Self {
        let kind = world.kind;
        let now = world.now;
        let numbers: BTreeSet<u64> =
            world.queues[SOURCE].messages.iter().map(|it| it.number).collect();
        let world = Arc::new(Mutex::new(world));
        let adapter = |is_far| Arc::new(Adapter { world: world.clone(), is_far, defect });
        let node = |name: &str, is_far| JobNode {
            name: name.into(),
            reader: adapter(is_far),
            mutator: adapter(is_far),
        };
        let mut nodes = vec![node("near", false)];
        if kind == Kind::Atomic {
            nodes.push(node("far", true));
        }
        let source = adapter(false).queue(SOURCE).now_or_never().unwrap().unwrap().unwrap();
        let sources = [(nodes[0].clone(), source)];
        let planned =
            preview(Planner::new(plan, criteria, now), &sources, &nodes, &Default::default())
                .now_or_never();
        let (plan, items) = planned.unwrap().unwrap();
        // Until a message at the head is taken, its id is its position, which here equals its
        // number.
        let previewed = items.iter().map(|item| item.identity.unwrap_or(item.id as u64)).collect();
        let records = Records {
            world: world.clone(),
            items,
            progress: Progress::default(),
            archive: Vec::new(),
            unsynced: Vec::new(),
        };
        Self { world, plan, records, previewed, numbers, endings: Vec::new(), nodes }
    }

    /// Starts or resumes the job.
    pub fn run(&mut self) -> &Ending {
        let Records { items, progress, .. } = &self.records;
        let job = Assignment {
            plan: self.plan.clone(),
            items: items.clone(),
            progress: *progress,
            criteria: Criteria::default(),
            changes: None,
            undo: None,
        };
        // Only a crash makes a call wait, and dropping the run then is that crash.
        let report = runner::run(job, self.nodes.clone(), &mut self.records).now_or_never();
        self.records.unsynced.clear();
        self.endings.push(match report {
            Some(report) => {
                self.records.store(report.unsaved, report.progress);
                report.ending
            }
            None => Ending::new(JobState::Interrupted, "the agent stopped"),
        });
        self.endings.last().unwrap()
    }

    pub fn open_items(&self) -> impl Iterator<Item = &Item> {
        self.records.items.iter().filter(|item| item.is_open())
    }

    /// Deals with the incident, and returns whether there is more to do.
    pub fn prepare_resume(&mut self) -> bool {
        let mut world = lock(&self.world);
        let had_incident = world.in_force.take().is_some();
        let resume_at = world.now + TimeDelta::seconds(world.random.i64(1..15));
        world.advance_to(resume_at);
        let is_done = self.endings.last().is_some_and(|ending| ending.state == JobState::Done);
        !is_done
            && self.endings.len() < MOST_RUNS
            && (had_incident || self.open_items().next().is_some())
    }
}
