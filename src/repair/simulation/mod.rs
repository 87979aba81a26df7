//! Runs whole jobs against an in-memory broker: seeded searches for a lost message, and the cases
//! that need a clock.

mod adapter;
mod records;
mod referee;
mod scenario;
mod world;

use std::collections::BTreeSet;

use self::adapter::Defect;
use self::scenario::{INCIDENTS, KINDS, Scenario, plan};
use self::world::{Consumer, HOLDING, Incident, Kind, Queue, SOURCE, World};
use crate::lock;
use crate::model::repair::{Action, Criteria, ItemState};
use crate::model::{TimeDelta, Timestamp};

const SEEDS: u64 = 1_000;

/// Runs a seed's job, and resumes it while there is more to do. Returns the incident if it
/// happened.
fn play(seed: u64, defect: Option<Defect>) -> Result<(Kind, Option<Incident>), String> {
    let mut scenario = Scenario::from_seed(seed, defect);
    let (kind, incident) = {
        let world = lock(&scenario.world);
        (world.kind, world.incident.map(|(incident, _)| incident))
    };
    loop {
        scenario.run();
        let checked = referee::check(&scenario, incident);
        let has_more = scenario.prepare_resume();
        let is_left_to_resume = incident == Some(Incident::BrokerCrash) && has_more;
        // Consumers have had more time since, in which a copy may have been dropped.
        let checked = checked.and_then(|()| {
            if is_left_to_resume { Ok(()) } else { referee::check(&scenario, incident) }
        });
        checked.map_err(|breach| {
            format!(
                "seed {seed}, {kind:?}, {} with {incident:?}: {breach}; {:?}",
                scenario.plan.action, scenario.endings
            )
        })?;
        if !has_more {
            let has_happened = lock(&scenario.world).has_had_incident;
            return Ok((kind, incident.filter(|_| has_happened)));
        }
    }
}

/// `BROKERSCOPE_SEEDS` overrides the number of seeds.
#[test]
fn no_job_loses_a_message_or_misstates_one() {
    let seeds =
        std::env::var("BROKERSCOPE_SEEDS").ok().and_then(|it| it.parse().ok()).unwrap_or(SEEDS);
    let (covered, breaches): (Vec<_>, Vec<_>) =
        (0..seeds).map(|seed| play(seed, None)).partition(Result::is_ok);
    assert!(
        breaches.is_empty(),
        "{} seeds fail, first: {:#?}",
        breaches.len(),
        &breaches[..breaches.len().min(12)]
    );
    let covered: BTreeSet<String> =
        covered.into_iter().map(|it| format!("{:?}", it.unwrap())).collect();
    assert_eq!(covered.len(), KINDS.len() * (INCIDENTS.len() + 1), "{covered:#?}");
}

#[test]
fn the_search_finds_each_defect_that_is_planted_in_the_adapter() {
    for (defect, breach) in [
        (Defect::LosesRoutingKey, "is lost"),
        (Defect::TakesUnseenForGone, "is gone, and still in the queue"),
        (Defect::GoesByIdAlone, "is in no item, and was touched"),
        (Defect::TakesUnconfirmedForUnsent, "is doubled"),
        (Defect::TakesDeliveredForConsumed, "whose consumer fails them all"),
    ] {
        let is_caught = |seed| play(seed, Some(defect)).is_err_and(|found| found.contains(breach));
        assert!((0..SEEDS).any(is_caught), "{defect:?}");
    }
}

/// A replay of `count` dead letters of each of these queues, in turn.
fn replay(kind: Kind, count: u64, rate: Option<u32>, queues: &[Queue]) -> Scenario {
    let mut world = World::new(kind, fastrand::Rng::with_seed(0));
    for (index, queue) in (0..).zip(queues) {
        world.queues.insert(format!("work {index}").into(), queue.clone());
        for number in 1..=count {
            world.add_dead_letter(index * count + number, Some(format!("work {index}").into()));
        }
    }
    for message in &mut world.queue(SOURCE).messages {
        message.can_die = true;
        message.can_be_archived = true;
    }
    Scenario::previewed(world, plan(Action::Replay, None, rate), Criteria::default(), None)
}

fn consumed(handling_millis: i64, fails_every: u64) -> Queue {
    let consumer = Consumer {
        handling_time: TimeDelta::millis(handling_millis),
        fails_every,
        is_on_far_node: false,
    };
    Queue { consumer: Some(consumer), ..Queue::default() }
}

/// Runs the job, and formats its state, how many items are done, how many were dead-lettered again,
/// and its message.
fn outcome(scenario: &mut Scenario) -> String {
    let ending = scenario.run().clone();
    let done = scenario.records.items.iter().filter(|item| item.state == ItemState::Done).count();
    let died = scenario.records.progress.died_again;
    format!("{} {done} {died}; {}", ending.state, ending.message.unwrap_or_default())
}

#[track_caller]
fn assert_outcome(scenario: &mut Scenario, start: &str) {
    let outcome = outcome(scenario);
    assert!(outcome.starts_with(start), "{outcome}");
}

#[test]
fn the_trial_stops_a_replay_whose_consumer_fails_slowly_at_any_rate() {
    for kind in KINDS {
        for rate in [None, Some(1), Some(60), Some(200), Some(10_000)] {
            let mut scenario = replay(kind, 300, rate, &[consumed(2_000, 1)]);
            assert_outcome(
                &mut scenario,
                "FAILED 20 20; 20 of the 20 replayed messages have died again",
            );
        }
    }
}

#[test]
fn a_replay_of_fewer_than_a_trial_fails_if_they_die_again() {
    assert_outcome(
        &mut replay(Kind::Acknowledged, 3, None, &[consumed(900, 1)]),
        "FAILED 3 3; 3 of the 3",
    );
    assert_outcome(&mut replay(Kind::Acknowledged, 3, None, &[consumed(900, 3)]), "DONE 3 1");
}

#[test]
fn each_target_has_a_trial_of_its_own_on_whichever_node_its_consumer_is() {
    let mut far = consumed(10, 1);
    if let Some(consumer) = &mut far.consumer {
        consumer.is_on_far_node = true;
    }
    let mut queues = vec![consumed(10, 0); 12];
    queues.push(far);
    let mut scenario = replay(Kind::Atomic, 50, None, &queues);
    assert_outcome(
        &mut scenario,
        "FAILED 260 20; 20 of the 20 replayed messages have died again in work 12",
    );
}

#[test]
fn a_trial_that_is_not_consumed_in_a_minute_stops_the_job_and_a_resume_sends_the_rest() {
    let mut scenario = replay(Kind::Atomic, 100, None, &[consumed(10_000, 0)]);
    assert_outcome(
        &mut scenario,
        "FAILED 20 0; the trial messages in work 0 were not consumed within 60 s",
    );
    let waited = lock(&scenario.world).now - Timestamp::from_seconds(1);
    assert!((TimeDelta::seconds(60)..TimeDelta::seconds(62)).contains(&waited), "{waited:?}");
    assert_outcome(&mut scenario, "DONE 100 0");
}

#[test]
fn a_resume_after_deaths_has_a_new_trial() {
    let mut scenario = replay(Kind::Log, 100, None, &[consumed(1, 1)]);
    assert_outcome(&mut scenario, "FAILED 20 20");
    assert_outcome(&mut scenario, "FAILED 40 40");
    *lock(&scenario.world).queue("work 0") = consumed(1, 0);
    assert_outcome(&mut scenario, "DONE 100 40");
}

#[test]
fn with_no_consumer_the_preview_says_so_and_the_replay_goes_ahead_at_its_rate() {
    let mut scenario = replay(Kind::Acknowledged, 300, Some(10), &[Queue::default()]);
    assert!(scenario.plan.warnings[0].starts_with("work 0 has no consumer"));
    assert_outcome(&mut scenario, "DONE 300 0");
    let took = lock(&scenario.world).now - Timestamp::from_seconds(1);
    assert!((TimeDelta::seconds(29)..TimeDelta::seconds(32)).contains(&took), "{took:?}");
}

#[test]
fn a_target_that_is_away_or_full_interrupts_the_job_and_skips_nothing() {
    let full = Queue { max_length: Some(30), ..Queue::default() };
    let mut scenario =
        replay(Kind::Acknowledged, 50, None, &[Queue::default(), full, Queue::default()]);
    lock(&scenario.world).queue("work 0").away_until = Timestamp::from_seconds(60);
    assert_outcome(&mut scenario, "INTERRUPTED 80 0; 70 messages are left to do");
    let mut world = lock(&scenario.world);
    world.advance_to(Timestamp::from_seconds(60));
    world.queue("work 1").max_length = None;
    drop(world);
    assert_outcome(&mut scenario, "DONE 150 0");
}

#[test]
fn a_job_whose_messages_are_all_skipped_has_failed() {
    let discarding = Queue { discards: true, ..Queue::default() };
    let mut scenario = replay(Kind::HeadOnly, 30, None, &[discarding]);
    assert_outcome(&mut scenario, "FAILED 0 0; every message was skipped");
    assert_eq!(lock(&scenario.world).queues[HOLDING].messages.len(), 30);
}
