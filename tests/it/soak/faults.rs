//! The faults, and the order in which a seed deals them.

use std::fs::File;
use std::io::Write;

use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceResponse,
};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use prost::Message;

use super::world::{BROKERS, World};
use crate::support::relay::Passage;
use crate::support::{let_pass, until};

/// The actors of an agent that is alone. A supervisor is woken by the end of a child.
const ACTORS: [&str; 15] = [
    "metadata_refresher",
    "notification_listener",
    "browse_sampler",
    "tap_reader",
    "tap_controller",
    "tap_watcher",
    "log_reader",
    "dlq_admin",
    "dlq_watcher",
    "topology_refresher",
    "shard_owner",
    "correlator",
    "store_writer",
    "span_exporter",
    "broker_supervisor,metadata_refresher",
];

/// Brokers go by their place in [`BROKERS`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    KillAgent,
    PauseAgent,
    KillBroker(usize),
    PauseBroker(usize),
    CutConnections,
    StallConnections,
    CollectorDown,
    CollectorSlow,
    CollectorThrottles,
    CollectorRejectsSome,
    DiskFull,
    LongRead,
    WriteLock,
    StepClock(i64),
    Panic(&'static str),
}

pub struct Dealer(TestRunner);

impl Dealer {
    pub fn new(seed: u64) -> Self {
        Self(TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() }))
    }

    fn draw<S: Strategy>(&mut self, strategy: S) -> S::Value {
        strategy.new_tree(&mut self.0).unwrap().current()
    }

    /// Each fault once. The agent's death comes first, so that its next life meets all the others.
    pub fn deck(&mut self) -> Vec<Fault> {
        use Fault::*;
        let mut faults = vec![PauseAgent, CutConnections, StallConnections, DiskFull, LongRead];
        faults.extend([CollectorDown, CollectorSlow, CollectorThrottles, CollectorRejectsSome]);
        faults.extend([WriteLock, StepClock(90_000), StepClock(-90_000)]);
        faults.extend((0..BROKERS.len()).flat_map(|it| [KillBroker(it), PauseBroker(it)]));
        faults.extend(ACTORS.map(Panic));
        [vec![KillAgent], self.draw(Just(faults).prop_shuffle())].concat()
    }

    /// From shorter than any timeout of the agent's to longer than most.
    pub fn length(&mut self) -> i64 {
        self.draw(prop_oneof![3 => 1_000..6_000i64, 1 => 6_000..20_000i64])
    }
}

impl Fault {
    pub fn name(self) -> String {
        match self {
            Self::KillBroker(index) => format!("KillBroker({})", BROKERS[index]),
            Self::PauseBroker(index) => format!("PauseBroker({})", BROKERS[index]),
            _ => format!("{self:?}").replace('"', ""),
        }
    }

    pub fn stricken(self) -> Option<usize> {
        match self {
            Self::KillBroker(index) | Self::PauseBroker(index) => Some(index),
            _ => None,
        }
    }

    /// Returns once it is over, having seen that it took hold where that can be seen.
    pub fn inflict(self, world: &mut World, millis: i64) {
        let World { agent, collector, .. } = &*world;
        let logged = agent.log().len();
        let wait_for_log = |words: &str| {
            until(|| agent.log().split_off(logged), |news| news.contains(words));
        };
        match self {
            Self::KillAgent => {
                world.agent.process.end("KILL");
                let_pass(millis);
                world.agent.start_again();
            }
            Self::PauseAgent => {
                agent.process.signal("STOP");
                let_pass(millis);
                agent.process.signal("CONT");
            }
            Self::KillBroker(index) => world.kill_and_restart(index),
            Self::PauseBroker(index) => {
                world.signal_broker(index, "STOP");
                let_pass(millis);
                world.signal_broker(index, "CONT");
            }
            Self::CutConnections | Self::StallConnections => {
                let passage =
                    if self == Self::CutConnections { Passage::Cut } else { Passage::Stalled };
                world.to_brokers.iter().for_each(|relay| relay.set(passage));
                let_pass(millis);
                world.to_brokers.iter().for_each(|relay| relay.set(Passage::Open));
            }
            Self::CollectorDown | Self::CollectorSlow => {
                let passage =
                    if self == Self::CollectorDown { Passage::Cut } else { Passage::Stalled };
                world.to_collector.set(passage);
                let_pass(millis);
                world.to_collector.set(Passage::Open);
            }
            Self::CollectorThrottles | Self::CollectorRejectsSome => {
                let partial_success = Some(ExportTracePartialSuccess {
                    rejected_spans: 1,
                    error_message: "old".into(),
                });
                let (status, body, words) = match self {
                    Self::CollectorThrottles => (429, Vec::new(), "429"),
                    _ => (
                        200,
                        ExportTraceServiceResponse { partial_success }.encode_to_vec(),
                        "rejected",
                    ),
                };
                (0..1_000).for_each(|_| collector.fail_next(status, body.clone()));
                wait_for_log(words);
                let_pass(millis);
                collector.mend();
            }
            Self::DiskFull => {
                // The write-ahead log would go on in the room that it has.
                let query = "PRAGMA wal_checkpoint(TRUNCATE)";
                let is_busy = || world.database().query_row(query, [], |row| row.get::<_, bool>(0));
                until(is_busy, |is_busy| *is_busy == Ok(false)).unwrap();
                let (path, block) = (world.disk.join("filler"), vec![1; 1 << 20]);
                let mut filler = File::create(&path).unwrap();
                while filler.write_all(&block).is_ok() {}
                wait_for_log("disk is full");
                let_pass(millis);
                std::fs::remove_file(path).unwrap();
            }
            Self::LongRead | Self::WriteLock => {
                let (database, mode) =
                    (world.database(), if self == Self::LongRead { "" } else { "IMMEDIATE" });
                database.execute_batch(&format!("BEGIN {mode}")).unwrap();
                database.query_row("SELECT count(*) FROM flows", [], |_| Ok(())).unwrap();
                let_pass(millis);
            }
            Self::StepClock(error) => {
                agent.inject(&format!("clock/{error}"));
                wait_for_log("clock stepped");
                let_pass(millis);
                agent.inject("clock/0");
            }
            Self::Panic(actors) => {
                agent.inject(&format!("panic/{actors}"));
                wait_for_log(&format!("the {} stopped", actors.split(',').next().unwrap()));
            }
        }
    }
}
