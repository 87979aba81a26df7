//! Whether a flow costs more with ten times the routes, open flows or stored flows.

use std::time::Duration;

use super::support::usage::{cpu_seconds, median};
use super::{Feed, InProcess, runtime};

const FLOWS: u64 = 200_000;
const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
struct Setting {
    routes: u64,
    open: u64,
    stored: u64,
}

const BASE: Setting = Setting { routes: 20, open: 5_000, stored: 100_000 };

pub fn report() {
    let settings = [
        ("20 routes, 5,000 open, 100,000 stored", BASE),
        ("10 times the routes", Setting { routes: BASE.routes * 10, ..BASE }),
        ("10 times the open flows", Setting { open: BASE.open * 10, ..BASE }),
        ("10 times the stored flows", Setting { stored: BASE.stored * 10, ..BASE }),
    ];
    let rounds = (0..ROUNDS).map(|_| settings.map(|(_, setting)| runtime().block_on(run(setting))));
    let rounds = Vec::from_iter(rounds);
    println!(
        "{:<44}{:>12}{:>18}",
        format!("the median of {ROUNDS} rounds"),
        "µs a flow",
        "÷ the first"
    );
    for (index, (name, _)) in settings.iter().enumerate() {
        let cost = median(rounds.iter().map(|round| round[index])) * 1e6 / FLOWS as f64;
        let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
        println!("{name:<44}{cost:>12.2}{ratio:>18.2}");
    }
}

/// Returns the CPU time of the flows that come after the stored and the open ones.
async fn run(Setting { routes, open, stored }: Setting) -> f64 {
    let InProcess { pipeline, database, .. } = InProcess::start("").await;
    let (mut feed, mut total, mut seconds) = (Feed::over(routes), 0, 0.0);
    for (count, are_answered) in [(stored, true), (open, false), (FLOWS, true)] {
        let started = cpu_seconds(std::process::id());
        feed.next(count, async |mut observations| {
            let mut is_request = false;
            observations.retain(|_| {
                is_request = !is_request;
                is_request || are_answered
            });
            pipeline.intakes[0].send(observations).await;
        })
        .await;
        total += count;
        while database.last_row() < total {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        seconds = cpu_seconds(std::process::id()) - started;
    }
    pipeline.stop().await;
    assert_eq!(database.completed(), stored + FLOWS);
    assert_eq!(database.number("SELECT count(*) FROM rr_open"), open);
    seconds
}
