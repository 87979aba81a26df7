mod operations;
mod retention;

use std::path::Path;

use rusqlite::Connection;
use tempfile::TempDir;

use super::*;
use crate::model::correlate::tracker::Settings;
use crate::model::flow::EventKind;
use crate::model::observation::Scope;
use crate::model::route::{RouteRule, RouteRules};
use crate::model::testing::{SAMPLING, at, claim, during, reply, request};
use crate::model::{Flow, MessageEvent, Observation, State, TimeDelta, Timestamp, Tracker};

/// Records what would be exported, and stores a batch of 100 bytes for each verdict.
#[derive(Default)]
struct Recorder {
    exported: Vec<(State, bool)>,
    span_batches: Vec<SpanBatch>,
}

impl SpanSink for Recorder {
    fn add(
        &mut self,
        _: usize,
        flow: &Flow,
        is_amendment: bool,
        _: Option<f64>,
        _: Timestamp,
    ) -> bool {
        self.exported.push((flow.state, is_amendment));
        self.span_batches.push(SpanBatch {
            spans: 1,
            traces: 1,
            class: super::SpanClass::of(flow),
            request: vec![0; 100],
        });
        true
    }

    fn take(&mut self) -> Vec<SpanBatch> {
        std::mem::take(&mut self.span_batches)
    }
}

/// A tracker that writes to a real database.
struct Rig {
    folder: TempDir,
    database: Database,
    writer: Writer,
    tracker: Tracker,
    next_row: u64,
    spans: Option<Recorder>,
}

fn resumed_tracker(writer: &Writer) -> (Tracker, u64) {
    let rule = RouteRule { deadline: Some(TimeDelta::seconds(5)), ..RouteRule::new("orders") };
    let settings = Settings {
        profile: SAMPLING,
        is_member: false,
        limits: crate::model::bounds::Limits::DEFAULT,
        broker: "main".into(),
        node_count: 1,
        rules: RouteRules::new(vec![rule]),
        sample_interval: TimeDelta::seconds(1),
    };
    let Resumption { trackers: mut saved, next_row, .. } = writer.saved().unwrap();
    (Tracker::new(settings, saved.remove(0)), next_row)
}

impl Rig {
    fn new(max_bytes: u64) -> Self {
        let folder = TempDir::new().unwrap();
        let database = Database::open(&folder.path().join("test.db")).unwrap();
        let names = BrokerNames { broker: "main".into(), nodes: vec!["host:61616".into()] };
        let writer = Writer::open(
            &database,
            vec![names],
            Retention { age: TimeDelta::minutes(600), max_bytes },
        )
        .unwrap();
        let (tracker, next_row) = resumed_tracker(&writer);
        Self { folder, database, writer, tracker, next_row, spans: None }
    }

    fn restart(&mut self) {
        (self.tracker, self.next_row) = resumed_tracker(&self.writer);
    }

    fn see(&mut self, events: impl IntoIterator<Item = MessageEvent>, now: i64) {
        for event in events {
            self.tracker.handle(Observation::Message(Box::new(event)));
        }
        let changes: Vec<_> = self
            .tracker
            .poll(at(now), &mut self.next_row)
            .into_iter()
            .map(|change| (0, change))
            .collect();
        self.writer.commit(&changes, at(now), self.spans.as_mut().map(|spans| spans as _)).unwrap();
    }

    /// `count` calls that start at `sent` and take `latency`.
    fn calls(&mut self, count: i64, sent: i64, latency: i64) {
        let calls = (0..count).flat_map(|n| {
            let id = format!("{sent}-{n}");
            [request(&id, sent).correlated(&format!("c{id}")), reply(&id, sent + latency)]
        });
        self.see(calls, sent + latency + 10);
    }

    fn time_out(&mut self, id: &str, sent: i64) {
        let period = during(sent - 1_000, sent + 6_000);
        self.tracker.handle(claim(0, Scope::Address("replies".into()), period));
        self.see([request(id, sent).held(sent + 500)], sent + 20_000);
    }

    fn do_housekeeping(&mut self, now: i64) {
        while self.writer.do_housekeeping(at(now), 0).unwrap().has_more {}
    }

    fn sql(&self, query: &str) -> String {
        let connection = Connection::open(self.folder.path().join("test.db")).unwrap();
        connection
            .query_row(
                &format!("SELECT coalesce(group_concat(x, ' '), '') FROM ({query})"),
                [],
                |row| row.get(0),
            )
            .unwrap()
    }

    fn reader(&self) -> Reader {
        Reader::open(&self.database).unwrap()
    }
}

#[test]
fn the_views_show_text_states_and_iso_times() {
    let mut rig = Rig::new(u64::MAX);
    rig.calls(1, 1_001, 40);
    assert_eq!(
        rig.sql("SELECT concat_ws('|', broker, request_address, reply_address, reply_kind, state, correlation_id, request_message_id,
            requested_at, replied_at, latency_ms, latency_source, matched_by, capture, length(id), length(trace_id)) AS x FROM flows"),
        "main|orders|replies|QUEUE|COMPLETED|c1001-0|1001-0|2027-01-15T08:00:01.001Z|2027-01-15T08:00:01.041Z|40.0|MESSAGE|MESSAGE_ID|TAP|16|32"
    );
    rig.time_out("m", 2_000);
    assert_eq!(
        rig.sql("SELECT kind AS x FROM flow_events JOIN flows ON id = flow_id WHERE state = 'TIMED_OUT' ORDER BY at"),
        "REQUESTED SEEN_DELIVERED VERDICT"
    );
    assert_eq!(rig.sql("SELECT concat_ws('|', flows, completed, timed_out, coverage IS NULL) AS x FROM route_stats"), "2|1|1|1");
}

#[test]
fn percentiles_are_for_the_window_asked() {
    let mut rig = Rig::new(u64::MAX);
    rig.calls(30, 65_000, 2_000);
    rig.calls(10, 100_000, 20);
    let within = |seconds| {
        let totals = rig
            .reader()
            .route_totals(Window::last(TimeDelta::seconds(seconds), at(130_000)), None)
            .unwrap()
            .remove(0);
        (totals.seen, totals.latencies.percentile(0.5).map(|p50| (p50.0 + 5_000) / 10_000 * 10))
    };
    assert_eq!(
        [within(20), within(40), within(70), within(7_200)],
        [(0, None), (10, Some(20)), (40, Some(2_010)), (40, Some(2_010))]
    );
}

#[test]
fn an_amendment_moves_the_flow_in_the_totals_and_is_exported_as_one() {
    let mut rig = Rig::new(u64::MAX);
    rig.spans = Some(Recorder::default());
    rig.time_out("m", 1_000);
    rig.restart();
    rig.see([reply("m", 30_000)], 30_100);
    assert_eq!(rig.sql("SELECT concat_ws('|', flows, timed_out, late_reply, requests_seen) AS x FROM route_stats"), "1|0|1|1");
    assert_eq!(rig.sql("SELECT count(*) AS x FROM rr_open"), "0");
    let found = rig.reader().flows(&FlowFilter::default(), 9).unwrap();
    let verdicts = rig
        .reader()
        .timeline(&found[0])
        .unwrap()
        .into_iter()
        .filter(|event| event.kind == EventKind::Verdict);
    assert_eq!(verdicts.count(), 2);
    assert_eq!(rig.spans.unwrap().exported, [(State::TimedOut, false), (State::LateReply, true)]);
}

#[test]
fn messages_that_are_found_again_after_a_restart_make_no_second_flow() {
    let mut rig = Rig::new(u64::MAX);
    rig.spans = Some(Recorder::default());
    rig.see([request("m", 1_000).held(1_500), request("n", 1_000).held(1_500)], 1_500);
    rig.see([reply("m", 2_000).waiting(2_500), reply("n", 2_000).waiting(2_500)], 2_500);
    rig.restart();
    for now in [60_000, 90_000] {
        rig.see([request("m", 1_000).held(now), reply("n", 2_000).waiting(now)], now);
    }
    assert_eq!(rig.sql("SELECT state AS x FROM flows"), "COMPLETED COMPLETED");
    assert_eq!(rig.spans.unwrap().exported.len(), 2);
}

#[test]
fn a_commit_that_fails_writes_nothing_and_can_be_made_again() {
    let mut rig = Rig::new(u64::MAX);
    for event in [request("m", 0), reply("m", 5)] {
        rig.tracker.handle(Observation::Message(Box::new(event)));
    }
    let changes: Vec<_> =
        rig.tracker.poll(at(50), &mut rig.next_row).into_iter().map(|change| (0, change)).collect();
    let other_connection = Connection::open(rig.folder.path().join("test.db")).unwrap();
    other_connection
        .execute_batch(
            "CREATE TRIGGER full BEFORE INSERT ON rr_rollup BEGIN SELECT raise(FAIL, 'full'); END",
        )
        .unwrap();
    assert!(rig.writer.commit(&changes, at(50), None).is_err());
    assert_eq!(rig.sql("SELECT state AS x FROM flows"), "");
    other_connection.execute_batch("DROP TRIGGER full").unwrap();
    rig.writer.commit(&changes, at(50), None).unwrap();
    assert_eq!(rig.sql("SELECT request_address || completed AS x FROM route_stats"), "orders1");
}

#[test]
fn flows_are_found_by_any_id_in_sealed_and_open_blocks_and_pages_do_not_overlap() {
    let mut rig = Rig::new(u64::MAX);
    rig.calls(9_000, 1_000, 5);
    rig.do_housekeeping(2_000);
    assert_eq!(rig.sql("SELECT filter IS NOT NULL AS x FROM rr_block"), "1 1 0");
    let reader = rig.reader();
    let find = |filter| {
        reader.flows(&filter, 9).unwrap().into_iter().map(|stored| stored.flow).collect::<Vec<_>>()
    };
    for n in [0, 5_000, 8_999] {
        let found = find(FlowFilter {
            correlation_id: Some(format!("c1000-{n}")),
            ..FlowFilter::default()
        });
        assert_eq!(found.len(), 1);
        assert_eq!(find(FlowFilter { id: Some(found[0].id), ..FlowFilter::default() }), found);
        assert_eq!(
            find(FlowFilter { trace_id: Some(found[0].trace_id()), ..FlowFilter::default() }),
            found
        );
        let trace = const_hex::encode(found[0].trace_id());
        let ids = [format!("c1000-{n}"), format!("1000-{n}"), format!("ID:1000-{n}")];
        let traces = [format!("00-{trace}-00f067aa0ba902b7-01"), trace.to_uppercase()];
        for id in ids.into_iter().chain(traces).chain([found[0].id.to_string()]) {
            assert_eq!(find(FlowFilter { any_id: Some(id), ..FlowFilter::default() }), found);
        }
    }
    assert_eq!(
        find(FlowFilter { correlation_id: Some("' OR 1 --".into()), ..FlowFilter::default() }),
        []
    );

    let mut ids = Vec::new();
    let mut before = None;
    while let page @ [.., last] =
        &reader.flows(&FlowFilter { before, ..FlowFilter::default() }, 2_500).unwrap()[..]
    {
        before = Some(last.cursor());
        ids.extend(page.iter().map(|stored| stored.flow.id));
    }
    assert_eq!(
        (ids.len(), ids.iter().collect::<std::collections::BTreeSet<_>>().len()),
        (9_000, 9_000)
    );
}

#[test]
fn a_route_s_flows_come_in_the_order_of_time_whatever_blocks_they_are_in() {
    let mut rig = Rig::new(u64::MAX);
    rig.time_out("late", 1_000);
    for sent in [50_000, 30_000, 40_000] {
        rig.calls(3_000, sent, 5);
    }
    rig.do_housekeeping(60_000);
    assert_eq!(rig.sql("SELECT block AS x FROM rr_block_route"), "0 1");
    rig.see([reply("late", 2_000)], 60_000);
    let page = |filter: FlowFilter| {
        let found = rig.reader().flows(&filter, 3_500).unwrap();
        found.iter().map(StoredFlow::cursor).collect::<Vec<_>>()
    };
    let middle = page(FlowFilter::default()).pop();
    for filter in [
        FlowFilter::default(),
        FlowFilter { oldest_first: true, ..FlowFilter::default() },
        FlowFilter { before: middle, ..FlowFilter::default() },
        FlowFilter {
            until: Some(at(2_000)),
            states: vec![State::Completed],
            ..FlowFilter::default()
        },
        FlowFilter { since: Some(at(40_000)), until: Some(at(50_000)), ..FlowFilter::default() },
    ] {
        let by_time = page(filter.clone());
        assert!(!by_time.is_empty(), "{filter:?}");
        assert!(
            page(FlowFilter { route: Some("orders".into()), ..filter.clone() }) == by_time,
            "{filter:?}"
        );
        assert_eq!(page(FlowFilter { route: Some("other".into()), ..filter }), []);
    }
}

#[test]
fn hours_add_up_to_their_minutes_and_follow_amendments() {
    const HOUR: i64 = 3_600_000;
    let mut rig = Rig::new(u64::MAX);
    rig.calls(1, HOUR / 2, 10);
    rig.time_out("m", HOUR + 1_000);
    for hour in 1..5 {
        rig.see([request("m", HOUR + 1_000).held(hour * HOUR + 100_000)], hour * HOUR + 100_000);
        rig.calls(hour, hour * HOUR + 200_000, 10 * hour);
    }
    let now = 4 * HOUR + 300_000;
    let summary = |rig: &Rig, hours: i64| {
        let window = Window::last(TimeDelta::minutes(60 * hours), at(now));
        let totals = rig.reader().route_totals(window, None).unwrap().remove(0);
        let steps = rig.reader().route_series(window, &["orders".into()]).unwrap().remove(0).steps;
        assert_eq!(steps.values().map(|step| step.seen).sum::<u64>(), totals.seen);
        (totals.counts(), totals.latencies, steps.len())
    };
    let from_minutes = [3, 4, 70].map(|hours| summary(&rig, hours));
    assert_eq!(from_minutes[1].0, [(State::Completed, 11), (State::TimedOut, 1)].into());
    rig.do_housekeeping(now);
    assert_eq!(rig.sql("SELECT seen AS x FROM rr_rollup WHERE span = 3600"), "1 2 2 3");
    assert_eq!([3, 4, 70].map(|hours| summary(&rig, hours)), from_minutes);
    rig.see([reply("m", now)], now + 10);
    assert_eq!(summary(&rig, 70).0, [(State::Completed, 11), (State::LateReply, 1)].into());
}

#[test]
fn a_database_that_cannot_be_used_is_refused_and_left_as_it_is() {
    let folder = TempDir::new().unwrap();
    let ours = |path: &Path| drop(Database::open(path).unwrap());
    let sql =
        |path: &Path, statement| Connection::open(path).unwrap().execute_batch(statement).unwrap();
    type Prepare<'a> = &'a dyn Fn(&Path);
    let cases: [(&str, Prepare); 4] = [
        ("is not a SQLite database; give another", &|path| {
            std::fs::write(path, "some notes\n".repeat(99)).unwrap()
        }),
        ("belongs to another program; give another", &|path| sql(path, "CREATE TABLE mine (x)")),
        ("newer brokerscope (format 9, and this one reads 5); upgrade", &|path| {
            ours(path);
            sql(path, "PRAGMA user_version = 9");
        }),
        ("is corrupt; move it aside", &|path| {
            ours(path);
            let mut bytes = std::fs::read(path).unwrap();
            bytes[5 * 4_096..9 * 4_096].fill(0xa5);
            std::fs::write(path, bytes).unwrap();
        }),
    ];
    for (number, (expected, prepare)) in cases.into_iter().enumerate() {
        let path = folder.path().join(format!("{number}.db"));
        prepare(&path);
        let before = std::fs::read(&path).unwrap();
        let message = Database::open(&path).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert!(std::fs::read(&path).unwrap() == before, "{expected}");
    }
}
