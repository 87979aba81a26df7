//! What the limits on age and size delete, and what they keep.

use super::*;
use crate::model::repair::{Item, JobState};
use crate::model::{Change, Gap, GapCause};

const LIMIT: u64 = 1 << 20;

impl Rig {
    fn size(&self) -> u64 {
        self.sql("SELECT page_count * page_size AS x FROM pragma_page_count, pragma_page_size")
            .parse()
            .unwrap()
    }

    fn count(&self, state: &str) -> u64 {
        self.sql(&format!("SELECT count(*) AS x FROM flows WHERE state = '{state}'"))
            .parse()
            .unwrap()
    }

    /// Calls that are answered after their deadline.
    fn late_calls(&mut self, count: i64, sent: i64) {
        self.calls(count, sent, 6_000);
    }
}

#[test]
fn a_full_database_gives_up_successes_and_keeps_failures_and_totals() {
    let mut rig = Rig::new(LIMIT);
    rig.time_out("old failure", 0);
    rig.see([], 1_000_000);
    for round in 0..4 {
        rig.calls(5_000, 1_000_000 + round * 1_000, 5);
        rig.do_housekeeping(1_010_000);
    }
    let size = rig.size();
    assert!((LIMIT / 2..=LIMIT).contains(&size), "{size}");
    assert_eq!(
        rig.sql("SELECT DISTINCT state AS x FROM flows ORDER BY requested_at"),
        "TIMED_OUT COMPLETED"
    );
    assert_eq!(
        rig.sql("SELECT count(*) AS x FROM flows WHERE request_message_id LIKE '1000000-%'"),
        "0"
    );
    assert_eq!(rig.sql("SELECT completed AS x FROM route_stats"), "20000");
}

#[test]
fn age_takes_old_flows_but_not_open_ones_or_the_totals() {
    let mut rig = Rig::new(u64::MAX);
    rig.calls(3, 0, 5);
    rig.time_out("still in the queue", 0);
    let eleven_hours = 11 * 3_600_000;
    rig.see([request("still in the queue", 0).held(eleven_hours)], eleven_hours);
    rig.calls(1, eleven_hours, 5);
    rig.do_housekeeping(eleven_hours);
    assert_eq!(
        rig.sql("SELECT state AS x FROM flows ORDER BY requested_at"),
        "TIMED_OUT COMPLETED"
    );
    assert_eq!(rig.sql("SELECT flows AS x FROM route_stats"), "5");
}

#[test]
fn a_database_full_of_failures_keeps_the_latest_successes_and_says_how_far_back_each_goes() {
    let mut rig = Rig::new(LIMIT);
    for round in 0..30 {
        rig.late_calls(400, round * 10_000);
        rig.calls(100, round * 10_000 + 7_000, 5);
        rig.do_housekeeping(round * 10_000 + 8_000);
        assert!(rig.size() <= LIMIT);
    }
    let successes = rig.count("COMPLETED");
    let failures = rig.count("LATE_REPLY");
    assert!(successes >= 200 && failures > 2_000, "{successes} and {failures}");

    let reader = rig.reader();
    let history = rig.reader().history(Timestamp::MIN).unwrap();
    assert!(
        history.failures_cut_at.is_some() && history.failures_since() < history.successes_since()
    );
    for (state, since, per_round) in [
        (State::Completed, history.successes_since(), 100),
        (State::LateReply, history.failures_since(), 400),
    ] {
        let filter = FlowFilter {
            states: vec![state],
            since: Some(since.unwrap() + TimeDelta(1)),
            ..FlowFilter::default()
        };
        let rounds = (at(297_001) - since.unwrap()).whole_seconds() / 10;
        assert_eq!(
            reader.flows(&filter, 99_999).unwrap().len() as i64,
            rounds * per_round,
            "{state}"
        );
    }
    let by_id = |id: &str| {
        let filter = FlowFilter { message_id: Some(id.into()), ..FlowFilter::default() };
        reader.flows(&filter, 9).unwrap().len()
    };
    assert_eq!(["297000-99", "230000-7", "237000-7", "0-7"].map(by_id), [1, 1, 0, 0]);
}

#[test]
fn the_housekeeping_after_a_commit_keeps_up_with_it() {
    let mut rig = Rig::new(LIMIT);
    for round in 0..40 {
        rig.late_calls(500, round * 10_000);
        rig.writer.do_housekeeping(at(round * 10_000 + 7_000), 500).unwrap();
        assert!(rig.size() <= LIMIT + LIMIT / 10, "{} in round {round}", rig.size());
    }
}

#[test]
fn a_full_database_drops_no_span_until_spans_pass_their_share() {
    let mut rig = Rig::new(LIMIT);
    for round in 0..15 {
        rig.late_calls(500, round * 10_000);
    }
    rig.do_housekeeping(200_000);
    rig.spans = Some(Recorder::default());
    let mut waiting = |rounds: std::ops::Range<i64>| {
        for round in rounds {
            rig.calls(500, 200_000 + round * 1_000, 5);
            rig.do_housekeeping(200_500 + round * 1_000);
        }
        rig.reader().backlog().unwrap().spans
    };
    assert_eq!(waiting(0..4), 2_000);
    assert!((2_000..10_000).contains(&waiting(4..40)));
    assert!(rig.count("LATE_REPLY") > 0 && rig.size() <= LIMIT);
}

#[test]
fn totals_that_outgrow_their_share_lose_their_oldest_minutes_and_not_the_flows() {
    let mut rig = Rig::new(LIMIT);
    for minute in 0..590 {
        let gaps = (0..40).map(|n| {
            let gap = Gap::everywhere(
                GapCause::CaptureIncomplete,
                during(minute * 60_000, minute * 60_000),
            );
            (0, Change::Gap(Gap { address: Some(format!("queue-{n}").into()), ..gap }))
        });
        rig.writer.commit(&Vec::from_iter(gaps), at(minute * 60_000), None).unwrap();
        rig.late_calls(10, minute * 60_000);
        rig.do_housekeeping(minute * 60_000 + 7_000);
    }
    let minutes: u64 = rig.sql("SELECT count(*) AS x FROM route_minutes").parse().unwrap();
    assert!(
        (30..300).contains(&minutes) && rig.count("LATE_REPLY") > 1_500 && rig.size() <= LIMIT,
        "{minutes}"
    );
}

fn preview(id: &str, count: i64) -> Job {
    let plan = serde_json::json!({
        "action": "purge", "broker": "main", "queue": "DLQ", "select": {}, "count": count, "exact": true, "warnings": [],
    });
    Job {
        seq: 0,
        id: id.into(),
        created_at: at(0),
        state: JobState::Planned,
        message: None,
        plan: serde_json::from_value(plan).unwrap(),
        progress: Default::default(),
        archive_bytes: 0,
    }
}

#[test]
fn previews_evict_no_flow_and_only_the_latest_large_one_is_kept() {
    const MESSAGES: i64 = 20_000;
    let mut rig = Rig::new(LIMIT);
    rig.calls(2_000, 0, 5);
    let mut jobs = JobStore::open(&rig.database).unwrap();
    let items = Vec::from_iter(
        (0..MESSAGES).map(|position| Item::new(position as usize, &"host:61616".into(), position)),
    );
    for id in ["first", "second", "third"] {
        let entry = AuditEntry {
            job: None,
            at: at(0),
            actor: "".into(),
            action: "".into(),
            broker: "".into(),
            subject: "".into(),
            detail: None,
        };
        jobs.add(&preview(id, MESSAGES), &items, &entry, LIMIT / 10).unwrap();
        rig.do_housekeeping(1_000);
    }
    assert_eq!(
        (rig.count("COMPLETED"), rig.sql("SELECT id AS x FROM rr_job")),
        (2_000, "third".into())
    );
    rig.do_housekeeping(25 * 3_600_000);
    assert_eq!(rig.sql("SELECT count(*) AS x FROM rr_job_item"), "0");
    assert!(rig.size() <= LIMIT);
}

#[test]
fn a_retired_route_is_listed_only_with_its_totals_and_its_row_goes_after_them() {
    const DAY: i64 = 24 * 3_600_000;
    let mut rig = Rig::new(u64::MAX);
    rig.calls(1, 0, 5);
    rig.writer.commit(&[(0, Change::RouteForgotten("orders".into()))], at(1_000), None).unwrap();
    let listed = |minutes| {
        rig.reader()
            .route_totals(Window::last(TimeDelta::minutes(minutes), at(600_000)), None)
            .unwrap()
            .len()
    };
    assert_eq!([listed(5), listed(15)], [0, 1]);
    let rows = [399, 402].map(|day| {
        rig.do_housekeeping(day * DAY);
        rig.sql("SELECT count(*) AS x FROM rr_expectation")
    });
    assert_eq!(rows, ["1", "0"]);
}

#[test]
fn an_open_flow_outlasts_newer_failures_and_is_the_next_to_go_once_it_is_closed() {
    let mut rig = Rig::new(LIMIT);
    rig.time_out("open", 0);
    let mut is_kept_through = |first: i64| {
        for round in 0..15 {
            rig.late_calls(500, first + round * 10_000);
            rig.do_housekeeping(first + round * 10_000 + 7_000);
        }
        rig.count("TIMED_OUT") == 1
    };
    assert_eq!([30_000, 1_000_000].map(&mut is_kept_through), [true, false]);
}
