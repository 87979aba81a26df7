//! Runs a job for the first time, under its scenario's fault, and ends the fault.

use std::process::{Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::broker::Site;
use super::operator::Operator;
use super::scenario::{Action, Fault, STRANGERS};
use crate::support::relay::Passage;
use crate::support::{Process, let_pass};

/// A fault that stops no job ends after this long.
const FAULT_LENGTH: Duration = Duration::from_secs(4);
/// An agent waits for a blocked publisher much longer than for a closed connection.
const ALARM_LENGTH: Duration = Duration::from_secs(40);
/// How long a request that is under way has to reach the relay, before its answer is cut off.
const STALL_MS: i64 = 200;

/// Where a case waits for the others that share a broker-wide fault. Unlike a barrier, it does not
/// wait for a case that has ended.
pub struct Rendezvous {
    to_other: Sender<()>,
    from_other: Receiver<()>,
}

impl Rendezvous {
    pub fn pair() -> (Self, Self) {
        let (to_second, from_first) = channel();
        let (to_first, from_second) = channel();
        (
            Self { to_other: to_second, from_other: from_second },
            Self { to_other: to_first, from_other: from_first },
        )
    }

    /// Acts once every case waits, and then lets them go on.
    pub fn gather(cases: &[Self], act: impl FnOnce()) {
        let waiting: Vec<_> = cases.iter().filter(|case| case.from_other.recv().is_ok()).collect();
        act();
        waiting.iter().for_each(|case| case.to_other.send(()).unwrap());
    }

    fn wait(&self) {
        self.to_other.send(()).unwrap();
        self.from_other.recv().expect("the broker did not survive its fault");
    }
}

impl<S: Site> Operator<'_, S> {
    pub fn start_under_fault(&mut self, rendezvous: Option<Rendezvous>) {
        let Some(fault) = self.scenario.fault else { return self.start() };
        if let Some(rendezvous) = rendezvous {
            return self.share_fault(fault, &rendezvous);
        }
        match fault {
            Fault::AgentKilled => self.kill_agent(),
            Fault::ConnectionCut => self.cut_connections(),
            Fault::DiskFull => self.fill_disk(),
            Fault::ReaderHolds => self.hold_messages(),
            Fault::ReaderTakes => {
                let count = self.scenario.groups[0].count() / 3;
                self.evidence.taken = self.site.take(&self.names.source(), count);
                self.start();
            }
            Fault::TargetAway => self.take_target_away(),
            Fault::SourceRemade => self.remake_source(),
            Fault::BrokerKilled | Fault::Alarm | Fault::NewVolume => {
                unreachable!("a broker-wide fault has a rendezvous")
            }
        }
    }

    fn kill_agent(&mut self) {
        self.start_and_wait_for_batch();
        self.agent.process.0.kill().unwrap();
        self.agent.process.wait();
        self.agent.start_again();
    }

    fn cut_connections(&mut self) {
        let relay = self.site.relay().unwrap().clone();
        self.start_and_wait_for_batch();
        relay.set(Passage::Stalled);
        let_pass(STALL_MS);
        relay.set(Passage::Cut);
        self.let_fault_last(FAULT_LENGTH);
        relay.set(Passage::Open);
    }

    /// A limit on the size of files fails the archive or the database, whichever reaches it first.
    fn fill_disk(&mut self) {
        self.agent.process.end("TERM");
        self.agent.start_again_ignoring_signal("XFSZ");
        let database = std::fs::metadata(self.agent.file("brokerscope.db-wal"));
        let used = database.map_or(0, |file| file.len());
        self.agent.limit_file_size(&(used + self.scenario.free_bytes).to_string());
        self.try_start();
        self.let_fault_last(FAULT_LENGTH);
        self.agent.limit_file_size("unlimited");
    }

    fn hold_messages(&mut self) {
        let count = self.scenario.groups[0].count() / 3;
        let source = self.names.source();
        self.site.workload().run(&format!("take queue={source} count={count} hold=true"));
        self.try_start();
        self.let_fault_last(FAULT_LENGTH);
        self.site.workload().run("release");
    }

    fn take_target_away(&mut self) {
        let target = self.names.queue(self.scenario.targets()[0]);
        self.site.delete_queue(&target);
        self.evidence.before.retain(|sighting| sighting.queue != target);
        self.try_start();
        self.let_fault_last(FAULT_LENGTH);
        self.site.declare();
    }

    fn remake_source(&mut self) {
        // Kafka deletes records by offset and takes no condition, so nothing can save a topic that is
        // replaced between a purge's last read and its request.
        let is_resumed = self.rules.is_log && self.scenario.action == Action::Purge;
        if is_resumed {
            self.kill_agent();
        } else {
            self.freeze_in_mid_batch();
        }
        let source = self.names.source();
        self.site.delete_queue(&source);
        self.evidence.before.retain(|sighting| sighting.queue != source);
        self.site.declare();
        self.bury_after_preview(&STRANGERS);
        self.agent.process.signal("CONT");
    }

    /// Each agent is frozen in mid-batch until all are, so that one strike finds every job running.
    fn share_fault(&mut self, fault: Fault, rendezvous: &Rendezvous) {
        rendezvous.wait();
        self.freeze_in_mid_batch();
        rendezvous.wait();
        self.agent.process.signal("CONT");
        self.let_fault_last(if fault == Fault::Alarm { ALARM_LENGTH } else { FAULT_LENGTH });
        rendezvous.wait();
        if fault == Fault::NewVolume {
            self.evidence.before.clear();
            self.site.declare();
            self.bury_after_preview(&STRANGERS);
        }
    }

    fn freeze_in_mid_batch(&mut self) {
        // The shell is started beforehand, since that can take longer than a batch.
        let script = format!("read _; kill -STOP {}", self.agent.process.0.id());
        let shell = Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()).spawn();
        let mut shell = Process(shell.unwrap());
        self.start_and_wait_for_batch();
        drop(shell.0.stdin.take());
        assert!(shell.wait().success());
    }

    /// A batch is archived just before the broker is asked to act on it.
    fn start_and_wait_for_batch(&mut self) {
        self.start();
        let mut size = 0;
        let mut writes = 0;
        let mut asked_at = Instant::now();
        while writes < self.scenario.strike_after_writes {
            let new_size = self.archive_path().and_then(|path| path.metadata().ok());
            let new_size = new_size.map_or(0, |file| file.len());
            writes += u32::from(new_size > size);
            size = new_size;
            if asked_at.elapsed() > Duration::from_millis(300) {
                let job = self.job();
                if job["state"] != "RUNNING" || (size == 0 && job["done"] != 0) {
                    break;
                }
                asked_at = Instant::now();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(self.scenario.strike_delay_ms));
    }

    fn let_fault_last(&self, longest: Duration) {
        let end = Instant::now() + longest;
        while Instant::now() < end && self.job()["state"] == "RUNNING" {
            let_pass(200);
        }
    }
}
