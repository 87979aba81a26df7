//! Thirty simulated days through the real correlator, store and exporter, with a database that the
//! first day fills. The last day must cost no more than the second.

#[allow(dead_code)]
#[path = "../tests/it/simulated/agent.rs"]
mod agent;
#[path = "../tests/it/simulated/days.rs"]
mod days;
#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use self::days::{Day, Plan, simulate};

fn figures(day: &Day) -> [f64; 3] {
    [day.memory_megabytes, day.file_bytes as f64 / 1e6, day.cpu_seconds * 1e6 / day.flows as f64]
}

fn main() {
    brokerscope::internals::limit_malloc_arenas();
    let plan = Plan {
        seed: 2027,
        days: 30,
        step_seconds: 20,
        calls_a_step: 40,
        storm_calls: 10_000,
        // The rest is one run, so that a leak has time to show.
        days_with_a_restart: 0..12,
        max_database_size: 24 << 20,
    };
    println!(
        "{:>4}{:>10}{:>10}{:>12}{:>10}{:>12}",
        "day", "flows", "unknown", "memory MB", "file MB", "µs a flow"
    );
    let mut number = 0;
    let days = agent::on_paused_clock(simulate(&plan, |day| {
        let ([memory, file, cpu], Day { flows, unknown, .. }) = (figures(day), day);
        number += 1;
        println!("{number:>4}{flows:>10}{unknown:>10}{memory:>12.1}{file:>10.1}{cpu:>12.1}");
    }));
    let (second, last) = (figures(&days[1]), figures(&days[days.len() - 1]));
    let [memory, file, cpu] = [0, 1, 2].map(|index| last[index] / second[index]);
    println!("{:<24}{memory:>12.2}{file:>10.2}{cpu:>12.2}", "day 30 ÷ day 2");
}
