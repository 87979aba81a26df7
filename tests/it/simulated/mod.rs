//! Hours and days of an agent's life, on a clock that the test drives.

mod agent;
mod days;

use std::time::Duration;

use brokerscope::internals::model::{State, TimeDelta, Timestamp};
use brokerscope::internals::{self, Reader};

use self::agent::{Call, SimulatedAgent, on_paused_clock};
use self::days::{Plan, simulate};

/// `cargo bench --bench months` runs thirty.
#[test]
fn three_days_at_a_full_database_give_no_false_verdict_and_lose_no_failure() {
    let plan = Plan {
        seed: 1,
        days: 3,
        step_seconds: 120,
        calls_a_step: 10,
        storm_calls: 200,
        days_with_a_restart: 1..3,
        max_database_size: 1 << 20,
    };
    let days = on_paused_clock(simulate(&plan, |day| println!("{day:?}")));
    assert!(days[2].file_bytes * 10 <= days[1].file_bytes * 12, "{days:?}");
}

/// Stores 1,000 successes and then 15,000 failures while Tempo is down, and brings it back.
async fn after_an_outage(sections: &str) -> (SimulatedAgent, Timestamp) {
    let (agent, route) = (SimulatedAgent::start(sections).await, "orders".into());
    agent.tempo.0.lock().unwrap().is_down = true;
    for (second, fate) in
        (0..20).map(|it| (it, if it < 5 { State::Completed } else { State::DeadLettered }))
    {
        let (now, count) = (internals::now(), if fate == State::Completed { 200 } else { 1_000 });
        let calls = (0..count).map(|number| Call::new(fate, second * 1_000 + number, &route));
        let end =
            |call: &Call| if fate == State::Completed { call.reply(now) } else { call.death(now) };
        agent.pipeline.senders[0]
            .send(calls.flat_map(|call| [call.request(now), end(&call)]).collect())
            .await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    tokio::time::sleep(Duration::from_secs(60)).await;
    let backlog = || Reader::open(&agent.database).unwrap().backlog().unwrap();
    assert_eq!(backlog().spans, 17_000);
    assert!(internals::now() - backlog().since.unwrap() > TimeDelta::seconds(79));

    agent.tempo.0.lock().unwrap().is_down = false;
    let back_at = internals::now();
    while backlog().spans > 0 {
        assert!(internals::now() - back_at < TimeDelta::minutes(5));
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    (agent, back_at)
}

#[test]
fn failures_behind_an_outage_all_arrive_first_and_at_a_pace_that_tempo_keeps() {
    on_paused_clock(async {
        let (agent, back_at) = after_an_outage("").await;
        let received = agent.tempo.0.lock().unwrap();
        assert_eq!((received.spans, received.failures), (17_000, 15_000));
        assert!(
            (7_500..=8_000).contains(&received.live.most_at_once),
            "{}",
            received.live.most_at_once
        );
        assert!(received.first_success_at >= Some(received.last_failure_at));
        assert!(received.last_failure_at - back_at < TimeDelta::seconds(50));
    });
}

#[test]
fn with_no_limit_on_the_pace_tempo_discards_a_third_of_them() {
    on_paused_clock(async {
        let (agent, _) = after_an_outage("otlp.max_successes_per_second = 0").await;
        assert_eq!(agent.tempo.0.lock().unwrap().failures, 10_000);
    });
}
