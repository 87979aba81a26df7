//! Saturated JMS request-reply on a real broker: unobserved, with OpenTelemetry's Java agent in the
//! clients, sampled, tapped, and with the agent frozen or killed, in turn within one run.

#[allow(dead_code)]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::Value;

use support::agent::{Agent, route};
use support::artemis::Artemis;
use support::collector::Collector;
use support::usage::{cpu_seconds, median, memory_megabytes};
use support::workload::Workload;
use support::{free_port, until};

const LANES: u64 = 4;
const FLOWS: u64 = 120_000;
/// Calls made one after the other, to time what a single caller feels.
const LONE_CALLS: u64 = 4_000;
const ROUNDS: usize = 5;
/// Its place in a round.
const TAPPED: usize = 2;
const LONGEST_LAG: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Unobserved,
    Instrumented,
    Sampled,
    Tapped,
    Frozen,
    Killed,
}

#[derive(Default)]
struct Run {
    seconds: f64,
    broker_seconds: f64,
    agent_seconds: f64,
    client_seconds: f64,
    spans: f64,
    lone_seconds: f64,
    coverage: f64,
    completed: f64,
    peak_megabytes: f64,
}

fn main() {
    let (broker, collector) = (Artemis::start("--tuned"), Collector::start(free_port(), false));
    let options = ["--tuned", "--traces-to", &collector.url];
    let instrumented = Workload::start("workload", &options, &[("port", broker.port.to_string())]);
    let mut workloads = [Workload::on(&broker), instrumented];
    let mut run = |mode| {
        measure(mode, &broker, &mut workloads[usize::from(mode == Mode::Instrumented)], &collector)
    };
    // Lets the JVMs compile their hot paths.
    for mode in [Mode::Unobserved, Mode::Instrumented, Mode::Tapped, Mode::Instrumented] {
        run(mode);
    }
    let modes = [
        (Mode::Unobserved, "unobserved"),
        (Mode::Sampled, "sampled"),
        (Mode::Tapped, "tapped"),
        (Mode::Instrumented, "Java agent"),
        (Mode::Frozen, "agent frozen"),
        (Mode::Killed, "agent killed"),
    ];
    let rounds: Vec<_> = (0..ROUNDS).map(|_| modes.map(|(mode, _)| run(mode))).collect();

    println!("{FLOWS} Core flows over {LANES} queues, the median of {ROUNDS} rounds");
    println!(
        "{:<14}{:>9}{:>14}{:>14}{:>24}{:>9}{:>7}{:>14}{:>12}",
        "",
        "flows/s",
        "÷ unobserved",
        "range",
        "µs a flow: broker",
        "clients",
        "agent",
        "lone call µs",
        "spans/flow"
    );
    let typical = |mode: usize, figure: fn(&Run) -> f64| {
        median(rounds.iter().map(|round| figure(&round[mode])))
    };
    let per_flow = |seconds: f64| seconds * 1e6 / FLOWS as f64;
    for (mode, (_, name)) in modes.iter().enumerate() {
        let mut kept = Vec::from_iter(rounds.iter().map(|it| it[0].seconds / it[mode].seconds));
        kept.sort_by(f64::total_cmp);
        println!(
            "{name:<14}{:>9.0}{:>14.2}{:>14}{:>24.1}{:>9.1}{:>7.1}{:>14.0}{:>12.2}",
            FLOWS as f64 / typical(mode, |run| run.seconds),
            kept[ROUNDS / 2],
            format!("{:.2} to {:.2}", kept[0], kept[ROUNDS - 1]),
            per_flow(typical(mode, |run| run.broker_seconds)),
            per_flow(typical(mode, |run| run.client_seconds)),
            per_flow(typical(mode, |run| run.agent_seconds)),
            typical(mode, |run| run.lone_seconds) * 1e6 / LONE_CALLS as f64,
            typical(mode, |run| run.spans) / FLOWS as f64,
        );
    }
    let worst = |figure: fn(&Run) -> f64, pick: fn(f64, f64) -> f64| {
        rounds.iter().map(|round| figure(&round[TAPPED])).reduce(pick).unwrap()
    };
    let agent_seconds = typical(TAPPED, |run| run.agent_seconds);
    println!(
        "the agent, storing and exporting every flow: {:.1} µs a flow, {:.2} of the unobserved broker's",
        per_flow(agent_seconds),
        agent_seconds / typical(0, |run| run.broker_seconds)
    );
    println!(
        "in its worst round: coverage {:.4}, {:.4} of the flows COMPLETED, {:.1} MB at the peak",
        worst(|run| run.coverage, f64::min),
        worst(|run| run.completed, f64::min),
        worst(|run| run.peak_megabytes, f64::max)
    );
}

fn measure(mode: Mode, broker: &Artemis, workload: &mut Workload, collector: &Collector) -> Run {
    for lane in 0..LANES {
        workload.run(&format!(
            "responder name=r{lane} queue=load.{lane} correlate=correlation-id
             caller name=c{lane} reply=queue:replies.{lane}"
        ));
    }
    let capture = if mode == Mode::Sampled { "sample" } else { "tap" };
    let settings = format!(
        "[[broker]]\nurls = {:?}\ncapture = '{capture}'\n{}reply = 'replies.*'\n[otlp]\nendpoint = {:?}\nmax_successes_per_second = 0",
        broker.url("tapper"),
        route("load.*", "10s"),
        collector.url
    );
    let has_agent = ![Mode::Unobserved, Mode::Instrumented].contains(&mode);
    let mut agent = has_agent.then(|| Agent::with_config(&settings).with_status("OBSERVING"));
    match (mode, &mut agent) {
        (Mode::Frozen, Some(agent)) => agent.process.signal("STOP"),
        (Mode::Killed, Some(agent)) => drop(agent.process.end("KILL")),
        _ => {}
    }
    let tapping = agent.as_ref().filter(|_| mode == Mode::Tapped);
    let running = agent.as_ref().filter(|_| mode != Mode::Killed);
    let agent_seconds = || running.map_or(0.0, |agent| cpu_seconds(agent.process.0.id()));
    let clients = workload.process_id();
    let (clients_before, spans_before) = (cpu_seconds(clients), collector.span_count());
    // The Java agent writes its own trace context.
    let trace = if mode == Mode::Instrumented { "none" } else { "sampled" };
    let broker_seconds = || cpu_seconds(broker.process.0.id());

    let (started, broker_before, agent_before) =
        (Instant::now(), broker_seconds(), agent_seconds());
    for lane in 0..LANES {
        let count = FLOWS / LANES;
        workload.run(&format!("send caller=c{lane} queue=load.{lane} count={count} window=200 correlation=unique trace={trace} background=true"));
    }
    (0..LANES).for_each(|lane| drop(workload.run(&format!("await caller=c{lane} within=600000"))));
    let mut run = Run {
        seconds: started.elapsed().as_secs_f64(),
        broker_seconds: broker_seconds() - broker_before,
        client_seconds: cpu_seconds(clients) - clients_before,
        ..Run::default()
    };
    if let Some(agent) = tapping {
        // What the agent has not stored a while after the last reply, it has lost.
        let (ended, all) = (Instant::now(), FLOWS as f64);
        let query = "SELECT total(requests_seen) AS seen, total(completed) AS completed, (SELECT count(*) FROM rr_outbox) AS unsent FROM route_stats";
        let is_done = |sums: &Value| {
            sums["unsent"] == 0 && (sums["completed"] == all || ended.elapsed() > LONGEST_LAG)
        };
        let sums = until(|| agent.sql(query).remove(0), is_done);
        run.peak_megabytes = memory_megabytes(agent.process.0.id(), "VmHWM");
        [run.coverage, run.completed] =
            ["seen", "completed"].map(|sum| sums[sum].as_f64().unwrap() / FLOWS as f64);
    }
    run.agent_seconds = agent_seconds() - agent_before;
    run.spans = (collector.span_count() - spans_before) as f64;

    let started = Instant::now();
    workload
        .run(&format!("send caller=c0 queue=load.0 count={LONE_CALLS} window=1\nawait caller=c0"));
    run.lone_seconds = started.elapsed().as_secs_f64();
    assert_eq!(workload.run("fates summary=true")["UNANSWERED"], 0);
    workload.run("forget");
    (0..LANES)
        .for_each(|lane| drop(workload.run(&format!("stop name=c{lane}\nstop name=r{lane}"))));

    if let Some(agent) = &mut agent {
        match mode {
            Mode::Frozen => agent.process.signal("CONT"),
            Mode::Killed => agent.start_again(),
            _ => {}
        }
        agent.wait_for_status("OBSERVING");
        agent.process.end("TERM");
    }
    until(|| workload.tap_objects("divertNames"), Vec::is_empty);
    run
}
