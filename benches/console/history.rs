//! Made-up flows, written to a database by the agent's own writer.

use std::path::Path;

use brokerscope::internals::model::correlate::tracker::FlowChange;
use brokerscope::internals::model::flow::*;
use brokerscope::internals::model::ids::hash;
use brokerscope::internals::model::stats::coverage::{Counted, CounterSample};
use brokerscope::internals::model::trace_context::TraceContext;
use brokerscope::internals::model::{Change, FlowId, Name, TimeDelta, Timestamp};
use brokerscope::internals::{self, BrokerNames, Database, Retention, Writer};

pub const ROUTES: u64 = 20;
/// Only the very first flows are on it, so that finding them is as hard as it gets.
pub const RARE_ROUTE: &str = "route.rare";
const FLOWS_A_COMMIT: u64 = 1_000;

pub fn route(number: u64) -> String {
    format!("route.{number}")
}

/// Spreads the flows evenly over `length`, up to now.
pub fn write(path: &Path, flows: u64, length: TimeDelta) {
    let database = Database::open(path).unwrap();
    let names = BrokerNames { broker: "main".into(), nodes: Vec::new() };
    let retention = Retention { age: length + length, max_bytes: u64::MAX };
    let mut writer = Writer::open(&database, vec![names], retention).unwrap();
    let start = internals::now() - length;
    let time_of = |row: u64| start + TimeDelta(length.0 / flows as i64 * row as i64);
    for first in (1..=flows).step_by(FLOWS_A_COMMIT as usize) {
        let mut changes = Vec::new();
        for row in first..first + FLOWS_A_COMMIT {
            let flow = flow(row, time_of(row));
            let reading =
                CounterSample { at: flow.started_at, added: row, ..CounterSample::default() };
            let address = flow.request_address.clone().unwrap();
            let change = FlowChange {
                row,
                is_new: true,
                first_seen: flow.started_at,
                flow,
                may_reappear: Default::default(),
                open: None,
                imported: None,
            };
            changes.push((0, Change::Flow(change.into())));
            changes.push((0, Change::Counted(Counted { address, node: 0, requests: 1, reading })));
        }
        let now = time_of(first + FLOWS_A_COMMIT);
        writer.commit(&changes, now, None).unwrap();
        while writer.do_housekeeping(now, 0).unwrap().has_more {}
    }
}

/// Two in a hundred time out, and latencies spread evenly over the powers of ten from 1 ms to 1 s.
pub fn flow(row: u64, started_at: Timestamp) -> Flow {
    let random = |salt: u64| hash(salt, &row.to_le_bytes());
    let wide = |salt: u64| u128::from(random(salt)) << 64 | u128::from(random(salt + 100));
    let address = if row <= 10 { RARE_ROUTE.to_owned() } else { route(random(0) % ROUTES) };
    let is_answered = random(1) % 100 >= 2;
    let value = TimeDelta(10_f64.powf(3.0 + (random(2) % 3_000) as f64 / 1e3) as i64);
    let latency = Latency { value, error: TimeDelta::millis(1), source: LatencySource::Observed };
    Flow {
        id: FlowId(random(3)),
        request_address: Some(address.into()),
        reply_to: ReplyTo { kind: ReplyKind::Queue, address: "replies".into() },
        state: if is_answered { State::Completed } else { State::TimedOut },
        reason: None,
        correlation_id: Some(Name::from(format!("{:032x}", wide(4)))),
        request_message_id: Some(Name::from(format!("ID:{}", uuid::Uuid::from_u128(wide(5))))),
        started_at,
        deadline: Some(Deadline {
            at: started_at + TimeDelta::seconds(5),
            source: DeadlineSource::Route,
        }),
        replied_at: is_answered.then_some(started_at + value),
        latency: is_answered.then_some(latency),
        matched_by: is_answered.then_some(MatchedBy::MessageId),
        reply_count: is_answered.into(),
        capture: Capture::Tap,
        trace: Some(TraceContext {
            trace_id: wide(6).to_be_bytes(),
            span_id: random(7).to_be_bytes(),
            sampled: true,
            state: None,
        }),
        labels: Labels {
            operation: Some(format!("operation.{}", random(8) % 3).into()),
            requester: Some(format!("service.{}", random(9) % 2).into()),
            ..Labels::default()
        },
        producer: None,
        redeliveries: 0,
        events: Vec::new(),
    }
}
