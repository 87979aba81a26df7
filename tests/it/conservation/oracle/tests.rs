//! The oracle must find each fault that is planted in the evidence of a faultless job.

use serde_json::json;

use super::*;
use crate::conservation::scenario::{Group, QUEUE_COUNT, Selection};

const COUNT: u64 = 30;
const RESIDENT: u64 = 3_000;

fn sighting(role: &str, number: u64, mark: &str) -> Sighting {
    let queue = format!("test.{role}");
    Sighting { queue, number: Some(number), mark: mark.to_owned(), flaw: None }
}

/// A replay of all but the last dead letter, into a queue that holds one live message.
fn faultless_replay() -> (Scenario, Evidence) {
    let scenario = Scenario {
        action: Action::Replay,
        selection: Selection::Filter,
        rate: None,
        groups: vec![
            Group { origin: 0, numbers: 0..COUNT, is_red: true },
            Group { origin: 0, numbers: COUNT..COUNT + 1, is_red: false },
        ],
        padding: 0,
        consumers: [Consumer::Absent; QUEUE_COUNT],
        is_mended: false,
        has_latecomers: false,
        fault: None,
        strike_after_writes: 1,
        strike_delay_ms: 0,
        free_bytes: 0,
    };
    let untouched = [sighting("orders", RESIDENT, "old"), sighting("dlq", COUNT, "old")];
    let with_untouched = |role, mark| {
        (0..COUNT).map(|number| sighting(role, number, mark)).chain(untouched.clone()).collect()
    };
    let job = json!({
        "state": "DONE", "count": COUNT, "done": COUNT, "skipped": 0, "inDoubt": 0, "diedAgain": 0,
    });
    let rows = (0..COUNT).map(|it| Row { number: Some(it), state: "DONE".to_owned() }).collect();
    let evidence = Evidence {
        before: with_untouched("dlq", "old"),
        after: with_untouched("orders", "new"),
        archived: (0..COUNT).collect(),
        preview: job.clone(),
        stops: vec![Stop { job, rows }],
        ..Evidence::default()
    };
    (scenario, evidence)
}

/// Has the job give its first message another state.
fn restate_first(evidence: &mut Evidence, state: &str, field: &str) {
    let stop = &mut evidence.stops[0];
    stop.rows[0].state = state.to_owned();
    stop.job["done"] = json!(COUNT - 1);
    stop.job[field] = json!(1);
}

fn breaches(plant: impl FnOnce(&mut Scenario, &mut Evidence)) -> String {
    let (mut scenario, mut evidence) = faultless_replay();
    plant(&mut scenario, &mut evidence);
    judge(&scenario, &Rules::default(), &Names("test".to_owned()), &evidence).breaches.join("\n")
}

#[test]
fn a_faultless_job_passes_and_so_does_a_double_that_is_in_doubt_after_a_fault() {
    assert_eq!(breaches(|_, _| ()), "");
    let double_in_doubt = breaches(|scenario, evidence| {
        scenario.fault = Some(Fault::AgentKilled);
        evidence.after.push(sighting("orders", 0, "newer"));
        restate_first(evidence, "IN_DOUBT", "inDoubt");
    });
    assert_eq!(double_in_doubt, "");
}

#[test]
fn each_planted_fault_is_found() {
    type Plant = fn(&mut Scenario, &mut Evidence);
    let plants: [(&str, Plant); 18] = [
        ("DONE, but LOST", |_, it| drop(it.after.remove(0))),
        ("not in the job, but LOST", |_, it| drop(it.after.pop())),
        ("DOUBLED in its target", |_, it| it.consumed.push(sighting("orders", 0, "newer"))),
        ("still a dead letter", |_, it| it.after.push(sighting("dlq", 0, "old"))),
        ("never reached its target", |_, it| it.after[0] = sighting("dlq", 0, "old")),
        ("does not belong", |_, it| it.after.push(sighting("bystander", 0, "new"))),
        ("gone from test.orders", |_, it| it.after.retain(|it| it.number != Some(RESIDENT))),
        ("damaged", |_, it| it.after[0].number = None),
        ("another key", |_, it| it.after[0].flaw = Some("another key".to_owned())),
        ("not in the archive", |_, it| it.archived.clear()),
        ("SKIPPED, but it was sent", |_, it| restate_first(it, "SKIPPED", "skipped")),
        ("nothing stood in its way", |_, it| {
            it.after[0] = sighting("dlq", 0, "old");
            restate_first(it, "SKIPPED", "skipped");
        }),
        ("nothing went wrong", |_, it| restate_first(it, "IN_DOUBT", "inDoubt")),
        ("lists 30 as done", |_, it| it.stops[0].job["done"] = json!(29)),
        ("only 0 died again", |_, it| it.stops[0].job["diedAgain"] = json!(1)),
        ("without cause", |_, it| it.stops[0].job["state"] = json!("FAILED")),
        ("not in its selection", |_, it| it.stops[0].rows[0].number = Some(COUNT)),
        ("failed the whole trial", |scenario, _| scenario.consumers[0] = Consumer::Fails),
    ];
    for (expected, plant) in plants {
        let found = breaches(plant);
        assert!(found.contains(expected), "{expected:?} is not in {found:?}");
    }
}
