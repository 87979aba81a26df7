//! Whether a flow costs more with ten times the routes, open flows, dead letters or stored flows,
//! in a database with room and in a full one.

use std::time::Duration;

use brokerscope::internals::model::event::Stage;
use brokerscope::internals::{self, Observation};

use super::support::usage::{cpu_seconds, median};
use super::{Feed, InProcess, runtime};

const FLOWS: u64 = 200_000;
/// So many of those are for each one that is dead-lettered.
const FLOWS_A_DEAD_LETTER: usize = 50;
const ROUNDS: usize = 3;
/// Somewhat less than a stored flow, and somewhat more than an open one.
const STORED_BYTES: u64 = 150;
const OPEN_BYTES: u64 = 1_100;

#[derive(Clone, Copy)]
struct Setting {
    routes: u64,
    open: u64,
    dead: u64,
    stored: u64,
}

const BASE: Setting = Setting { routes: 20, open: 5_000, dead: 5_000, stored: 100_000 };

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Answered,
    Open,
    DeadLettered,
    MostlyAnswered,
}

pub fn report() {
    let settings = [
        ("20 routes; 5,000 open, 5,000 dead, 100,000 stored", BASE),
        ("10 times the routes", Setting { routes: BASE.routes * 10, ..BASE }),
        ("10 times the open flows", Setting { open: BASE.open * 10, ..BASE }),
        ("10 times the dead letters", Setting { dead: BASE.dead * 10, ..BASE }),
        ("10 times the stored flows", Setting { stored: BASE.stored * 10, ..BASE }),
    ];
    for is_full in [true, false] {
        let round = |_| settings.map(|(_, setting)| runtime().block_on(run(setting, is_full)));
        let rounds = Vec::from_iter((0..ROUNDS).map(round));
        let heading = format!(
            "{} database, the median of {ROUNDS} rounds",
            if is_full { "a full" } else { "room in the" }
        );
        println!("{heading:<52}{:>12}{:>14}", "µs a flow", "÷ the first");
        for (index, (name, _)) in settings.iter().enumerate() {
            let cost = median(rounds.iter().map(|round| round[index])) * 1e6 / FLOWS as f64;
            let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
            println!("{name:<52}{cost:>12.2}{ratio:>14.2}");
        }
    }
}

/// Takes requests and their replies in turn, and gives each call its fate.
fn decide(observations: Vec<Observation>, fate: Fate) -> Vec<Observation> {
    let (mut decided, mut all) = (Vec::with_capacity(observations.len()), observations.into_iter());
    for number in 0.. {
        let (Some(Observation::Message(request)), Some(reply)) = (all.next(), all.next()) else {
            break;
        };
        let is_dead = fate == Fate::DeadLettered
            || (fate == Fate::MostlyAnswered && number % FLOWS_A_DEAD_LETTER == 0);
        let death = is_dead.then(|| {
            request.removed(Stage::dead_lettered("DLQ".into(), None), internals::now()).into()
        });
        decided.push(Observation::Message(request));
        decided.extend(death.or((fate != Fate::Open).then_some(reply)));
    }
    decided
}

/// Returns the CPU time of the flows that come after all the others.
async fn run(Setting { routes, open, dead, stored }: Setting, is_full: bool) -> f64 {
    let size = if is_full { stored * STORED_BYTES + (open + dead) * OPEN_BYTES } else { 1 << 40 };
    let InProcess { pipeline, database, .. } =
        InProcess::start(&format!("agent.max_database_size = {size}")).await;
    let (mut feed, mut total, mut seconds) = (Feed::over(routes), 0, 0.0);
    let phases = [
        (stored, Fate::Answered),
        (dead, Fate::DeadLettered),
        (open, Fate::Open),
        (FLOWS, Fate::MostlyAnswered),
    ];
    for (count, fate) in phases {
        let started = cpu_seconds(std::process::id());
        feed.next(count, async |observations| {
            pipeline.senders[0].send(decide(observations, fate)).await
        })
        .await;
        total += count;
        while database.last_row() < total {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        seconds = cpu_seconds(std::process::id()) - started;
    }
    pipeline.stop().await;
    let more_dead = FLOWS / FLOWS_A_DEAD_LETTER as u64;
    assert_eq!(
        ["completed", "dead_lettered"].map(|it| database.total(it)),
        [stored + FLOWS - more_dead, dead + more_dead]
    );
    assert_eq!(database.completed() + FLOWS * 3 / 4 < stored + FLOWS, is_full);
    seconds
}
