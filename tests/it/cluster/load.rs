//! Calls that go on while members fail, and the check of what the cluster made of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use serde_json::Value;

use crate::support::collector::{Collector, hex};
use crate::support::members::Members;
use crate::support::truth::{id_of_call, id_of_flow, true_state};
use crate::support::workload::Workload;
use crate::support::{let_pass, now, until};

pub const DEADLINE_MS: i64 = 3_000;
pub const CALLERS: usize = 6;

pub struct Load {
    is_over: Arc<AtomicBool>,
    caller: JoinHandle<Workload>,
    /// The times in which every call must get its true verdict.
    calm: Vec<Range<i64>>,
}

impl Load {
    /// The workload has the callers `c0` and so on.
    pub fn start(mut workload: Workload, queue: &'static str) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let flag = is_over.clone();
        let caller = std::thread::spawn(move || {
            for caller in (0..CALLERS).cycle().take_while(|_| !flag.load(Ordering::Relaxed)) {
                workload.run(&format!(
                    "send caller=c{caller} queue={queue} count=6 rate=50 timeout={DEADLINE_MS}"
                ));
            }
            workload
        });
        Self { is_over, caller, calm: Vec::new() }
    }

    /// After a fault has ended: waits for the members to mend, and then for some calls to be judged.
    #[track_caller]
    pub fn recover(&mut self, members: &Members, fault: &str) {
        let ended = now();
        members.wait_until_whole();
        // Whatever was sent within half a second of a change of owner may stay unknown.
        let from = now() + 2_000;
        println!("{fault}: verdicts are held to be true from {} ms after its end", from - ended);
        assert!(from - ended < 15_000, "{fault}");
        self.calm.push(from..from + 1_500);
        let_pass(3_500 + DEADLINE_MS);
        // The next fault would move the shards of the flows that still wait for their proof.
        let open = format!(
            "SELECT id FROM flows WHERE state = 'AWAITING_REPLY' AND unixepoch(requested_at, 'subsec') * 1000 < {}",
            from + 2_500
        );
        until(|| members.sql(&open), Vec::is_empty);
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
