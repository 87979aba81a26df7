//! The same flows through two members on loopback: read by their owner, and read by the other.

use std::time::Duration;

use super::support::free_port;
use super::support::members::{SECRET, sections};
use super::support::usage::{cpu_seconds, median};
use super::{FLOWS, InProcess, RUNS, feed, runtime};

pub fn report(alone: f64) {
    let mut costs = [Vec::new(), Vec::new()];
    for reader in [0, 1].into_iter().cycle().take(2 * RUNS) {
        let (seconds, was_forwarded) = runtime().block_on(run(reader));
        costs[usize::from(was_forwarded)].push(seconds / FLOWS as f64);
    }
    let [local, forwarded] = costs.map(|runs| median(runs.into_iter()));
    println!(
        "{:<44}{:>12}{:>18}{:>14}",
        "decoded, correlated and stored", "µs a flow", "flows/CPU-second", "÷ alone"
    );
    for (name, cost) in [
        ("by an agent that is alone", alone),
        ("by the member that read it", local),
        ("by another member, both ends counted", forwarded),
    ] {
        println!("{name:<44}{:>12.2}{:>18.0}{:>14.2}", cost * 1e6, 1.0 / cost, cost / alone);
    }
    println!("forwarded ÷ local: {:.2}", forwarded / local);
}

/// Returns the CPU time of both members, and whether the flows were forwarded.
async fn run(reader: usize) -> (f64, bool) {
    let ports = [free_port(), free_port()];
    let start = async |number: usize| {
        InProcess::start(&sections(
            &format!("m{number}"),
            ports[number],
            &ports,
            &format!("secret = '{SECRET}'"),
        ))
        .await
    };
    let members = [start(0).await, start(1).await];
    while members
        .iter()
        .any(|it| it.broker.sharing.as_ref().unwrap().share().table.members.len() < 2)
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let link = members[reader].cluster.as_ref().unwrap().links().remove(0);
    let (started, pipeline) = (cpu_seconds(std::process::id()), &members[reader].pipeline);
    feed(async |observations| {
        pipeline.intakes[0].send(observations).await;
        while link.is_busy() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
    while members
        .iter()
        .map(|it| it.database.number("SELECT coalesce(max(seq), 0) FROM rr_flow"))
        .sum::<u64>()
        < FLOWS
    {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let seconds = cpu_seconds(std::process::id()) - started;
    let completed = members.each_ref().map(|it| it.database.completed());
    assert!(completed.contains(&FLOWS) && completed.contains(&0));
    (seconds, completed[reader] == 0)
}
