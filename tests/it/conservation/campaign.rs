//! Runs many seeds on one broker, several at a time, and reports on all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use super::broker::{Broker, Case, Topology};
use super::faults::Rendezvous;
use super::operator::{Report, run_case};
use super::scenario::Fault;

/// A case mostly waits, so more run at once than there are cores.
const CASES_AT_ONCE: usize = 6;
/// This many cases share one strike of a broker-wide fault.
const CASES_PER_STRIKE: usize = 8;

/// `CONSERVATION_SEEDS` is a count, such as `100`, or a list of ranges, such as `7-7,20-30`.
pub fn seeds_from_environment() -> Vec<u64> {
    let text = std::env::var("CONSERVATION_SEEDS").unwrap_or("20".to_owned());
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or(("1", part));
        Some(first.parse::<u64>().ok()?..=last.parse().ok()?)
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    let seeds: Vec<u64> = ranges.into_iter().flatten().flatten().collect();
    assert!(!seeds.is_empty(), "the seeds are {text:?}; give a count, or ranges such as 7-7,20-30");
    seeds
}

#[derive(Default)]
struct Tally {
    covered: BTreeMap<String, usize>,
    failed: BTreeSet<u64>,
}

pub fn run_seeds<B: Broker>(broker: &B, seeds: &[u64]) {
    let mut by_fault = BTreeMap::<Option<Fault>, Vec<Case<B::Topology>>>::new();
    for seed in seeds {
        let case = Case::generate(*seed);
        by_fault.entry(case.broker_wide_fault()).or_default().push(case);
    }
    let tally = Mutex::new(Tally::default());
    for (fault, cases) in &by_fault {
        match fault {
            None => run_independently(broker, cases, &tally),
            Some(fault) => {
                for together in cases.chunks(CASES_PER_STRIKE) {
                    run_together(broker, *fault, together, &tally);
                }
            }
        }
    }
    let Tally { covered, failed } = tally.into_inner().unwrap();
    println!("Of {} seeds on {}, so many had each of these:", seeds.len(), B::Topology::BROKER);
    for (label, count) in covered {
        println!("{count:>6}  {label}");
    }
    assert!(failed.is_empty(), "these seeds failed on {}: {failed:?}", B::Topology::BROKER);
}

fn run_independently<B: Broker>(broker: &B, cases: &[Case<B::Topology>], tally: &Mutex<Tally>) {
    let waiting = Mutex::new(cases.iter());
    let next = || waiting.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..CASES_AT_ONCE {
            scope.spawn(|| {
                while let Some(case) = next() {
                    run_and_report(broker, case, None, tally);
                }
            });
        }
    });
}

fn run_together<B: Broker>(
    broker: &B,
    fault: Fault,
    cases: &[Case<B::Topology>],
    tally: &Mutex<Tally>,
) {
    std::thread::scope(|scope| {
        let mut ours = Vec::new();
        for case in cases {
            let (one_end, other_end) = Rendezvous::pair();
            ours.push(one_end);
            scope.spawn(move || run_and_report(broker, case, Some(other_end), tally));
        }
        // All are ready; all are in mid-job; all have felt the fault.
        Rendezvous::gather(&ours, || broker.prepare_for(fault));
        Rendezvous::gather(&ours, || broker.strike(fault));
        Rendezvous::gather(&ours, || broker.heal(fault));
    });
}

fn run_and_report<B: Broker>(
    broker: &B,
    case: &Case<B::Topology>,
    rendezvous: Option<Rendezvous>,
    tally: &Mutex<Tally>,
) {
    let started = Instant::now();
    let report = catch_unwind(AssertUnwindSafe(|| run_case(broker, case, rendezvous)));
    let report = report.unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map_or("see above", String::as_str);
        Report { breaches: vec![format!("the run broke off: {cause}")], ..Report::default() }
    });
    let Case { seed, scenario, topology } = case;
    let mut tally = tally.lock().unwrap();
    let labels = [scenario.labels(), topology.labels(scenario), report.labels].concat();
    for label in BTreeSet::from_iter(labels) {
        *tally.covered.entry(label).or_default() += 1;
    }
    let verdict = if report.breaches.is_empty() { "passed" } else { "FAILED" };
    println!(
        "{} seed {seed} {verdict} in {:.0?}: {:?}, consumers {:?}, fault {:?}: {}",
        B::Topology::BROKER,
        started.elapsed(),
        scenario.action,
        Vec::from_iter(scenario.targets().into_iter().map(|it| scenario.consumers[it])),
        scenario.fault,
        report.stops.join(", then ")
    );
    if !report.breaches.is_empty() {
        tally.failed.insert(*seed);
        for breach in &report.breaches {
            println!("  - {breach}");
        }
        println!("  {scenario:?}\n  {topology:?}\n  {}", report.details);
        println!(
            "  To run it alone: make conservation BROKERS={} SEEDS={seed}-{seed}",
            B::Topology::BROKER
        );
    }
}
