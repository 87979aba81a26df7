//! Calls that go on while members fail, and the check of what the cluster made of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use serde_json::Value;

use crate::support::agent::count_by;
use crate::support::collector::{Collector, hex};
use crate::support::members::Members;
use crate::support::truth::{id_of_call, id_of_flow, true_state};
use crate::support::workload::Workload;
use crate::support::{now, until};

pub const DEADLINE_MS: i64 = 3_000;
pub const CALLERS: usize = 6;

pub struct Load {
    is_over: Arc<AtomicBool>,
    sent: Arc<AtomicUsize>,
    caller: JoinHandle<Workload>,
    /// The times in which every call must get its true verdict.
    calm: Vec<Range<i64>>,
}

impl Load {
    /// The workload has the callers `c0` and so on.
    pub fn start(mut workload: Workload, queue: &'static str) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let sent = Arc::new(AtomicUsize::new(0));
        let (flag, count) = (is_over.clone(), sent.clone());
        let caller = std::thread::spawn(move || {
            for caller in (0..CALLERS).cycle().take_while(|_| !flag.load(Ordering::Relaxed)) {
                workload.run(&format!(
                    "send caller=c{caller} queue={queue} count=6 rate=50 timeout={DEADLINE_MS}"
                ));
                count.fetch_add(6, Ordering::Relaxed);
            }
            workload
        });
        Self { is_over, sent, caller, calm: Vec::new() }
    }

    /// Returns once so many more calls have been made. Fifty take about a second.
    pub fn wait_for_calls(&self, count: usize) {
        let goal = self.sent.load(Ordering::Relaxed) + count;
        until(|| self.sent.load(Ordering::Relaxed), |sent| *sent >= goal);
    }

    /// After a fault has ended: waits for the members to mend, and then for some calls to be judged.
    #[track_caller]
    pub fn recover(&mut self, members: &Members) {
        const SENT_AT: &str = "unixepoch(requested_at, 'subsec') * 1000";
        members.wait_until_whole();
        // Only a shard that is in place can prove a timeout, and each caller's replies are one shard.
        let proven = format!(
            "SELECT reply_address FROM flows WHERE state = 'TIMED_OUT' AND {SENT_AT} > {}",
            now()
        );
        until(
            || count_by(&members.sql(&proven), "reply_address"),
            |shards| shards.len() == CALLERS,
        );
        let from = now();
        self.wait_for_calls(75);
        let calm = from..now();
        // The next fault would move the shards of the flows that still wait for their proof.
        let later =
            format!("SELECT id FROM flows WHERE state = 'TIMED_OUT' AND {SENT_AT} > {}", calm.end);
        until(|| members.sql(&later), |flows| !flows.is_empty());
        let open = format!(
            "SELECT id FROM flows WHERE state = 'AWAITING_REPLY' AND {SENT_AT} <= {}",
            calm.end
        );
        until(|| members.sql(&open), Vec::is_empty);
        self.calm.push(calm);
    }

    /// Checks that no verdict was ever false, and that those of the calm times are true. Returns each
    /// call with its flows.
    #[track_caller]
    pub fn finish(self, members: &Members, collector: &Collector) -> Vec<(Value, Vec<Value>)> {
        self.is_over.store(true, Ordering::Relaxed);
        let mut workload = self.caller.join().unwrap();
        (0..CALLERS).for_each(|caller| drop(workload.run(&format!("await caller=c{caller}"))));
        until(|| members.sql("SELECT * FROM flows WHERE state = 'AWAITING_REPLY'"), Vec::is_empty);
        until(|| members.sql("SELECT spans FROM rr_outbox"), Vec::is_empty);

        let is_error = |status: &opentelemetry_proto::tonic::trace::v1::Status| status.code == 2;
        let errors =
            collector.spans().into_iter().filter(|span| span.status.as_ref().is_some_and(is_error));
        let mut blamed: BTreeSet<String> = errors.map(|span| hex(&span.trace_id)).collect();
        let mut flows = BTreeMap::<String, Vec<Value>>::new();
        members
            .sql("SELECT * FROM flows WHERE state <> 'ORPHANED_REPLY'")
            .into_iter()
            .for_each(|it| flows.entry(id_of_flow(&it)).or_default().push(it));
        let calls: Vec<_> = workload
            .fates()
            .into_iter()
            .map(|it| (flows.remove(&id_of_call(&it)).unwrap_or_default(), it))
            .collect();
        let mut judged = vec![BTreeSet::new(); self.calm.len()];
        for (flows, call) in &calls {
            let truth = true_state(call);
            for flow in flows {
                assert!(flow["state"] == truth || flow["state"] == "UNKNOWN", "{call} has {flow}");
                if truth != "COMPLETED" {
                    blamed.remove(flow["trace_id"].as_str().unwrap());
                }
            }
            if let Some(calm) = self.calm.iter().position(|it| it.contains(&sent_at(call))) {
                assert!(
                    matches!(&flows[..], [flow] if flow["state"] == truth),
                    "in calm {calm}, {call} has {flows:?}"
                );
                judged[calm].insert(truth);
            }
        }
        assert_eq!(blamed, BTreeSet::new(), "these were exported as failures, and are none");
        assert!(
            judged.iter().all(|it| it.contains("COMPLETED") && it.contains("TIMED_OUT")),
            "{judged:?}"
        );
        calls.into_iter().map(|(flows, call)| (call, flows)).collect()
    }
}

pub fn sent_at(call: &Value) -> i64 {
    call["sentAt"].as_i64().unwrap()
}

/// In milliseconds.
pub fn gaps(members: &Members, reasons: &str) -> Vec<Range<i64>> {
    let millis =
        |column| format!("CAST(unixepoch({column}, 'subsec') * 1000 AS INTEGER) AS {column}");
    let query = format!(
        "SELECT {}, {} FROM coverage_gaps WHERE instr('{reasons}', reason)",
        millis("started_at"),
        millis("ended_at")
    );
    members
        .sql(&query)
        .iter()
        .map(|it| it["started_at"].as_i64().unwrap()..it["ended_at"].as_i64().unwrap())
        .collect()
}
