//! The same flows through two members on loopback: read by their owner, and read by the other.

use std::time::Duration;

use super::support::free_port;
use super::support::members::{SECRET, sections};
use super::support::usage::{cpu_seconds, median};
use super::{FLOWS, Feed, InProcess, runtime};

const ROUNDS: usize = 7;

pub fn report() {
    let rounds = (0..ROUNDS).map(|_| {
        let mut runs = [0, 1].map(|reader| runtime().block_on(run(reader)));
        runs.sort_by_key(|(_, was_forwarded)| *was_forwarded);
        assert!(!runs[0].1 && runs[1].1);
        runs.map(|(seconds, _)| seconds / FLOWS as f64)
    });
    let rounds: Vec<[f64; 2]> = rounds.collect();
    println!("in a cluster of two, the median of {ROUNDS} rounds");
    for (index, name) in
        ["stored by the member that read it", "forwarded, both ends counted"].iter().enumerate()
    {
        let cost = median(rounds.iter().map(|round| round[index]));
        println!("{name:<44}{:>12.2}{:>18.0}", cost * 1e6, 1.0 / cost);
    }
    let ratios: Vec<f64> = rounds.iter().map(|[local, forwarded]| forwarded / local).collect();
    println!("forwarded ÷ local: {:.2}, of {ratios:.2?}", median(ratios.iter().copied()));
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
        .any(|it| it.broker.cluster_state.as_ref().unwrap().assignment().table.members.len() < 2)
    {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let link = members[reader].cluster.as_ref().unwrap().links().remove(0);
    let (started, pipeline) = (cpu_seconds(std::process::id()), &members[reader].pipeline);
    Feed::over(1)
        .next(FLOWS, async |observations| {
            pipeline.senders[0].send(observations).await;
            while link.is_busy() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        })
        .await;
    while members.iter().map(|it| it.database.last_row()).sum::<u64>() < FLOWS {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let seconds = cpu_seconds(std::process::id()) - started;
    let completed = members.each_ref().map(|it| it.database.completed());
    assert!(completed.contains(&FLOWS) && completed.contains(&0));
    (seconds, completed[reader] == 0)
}
