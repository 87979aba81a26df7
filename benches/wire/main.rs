//! Saturated request-reply on a real broker: unobserved, beside a bare packet reader, with
//! `capture = "wire"`, and with OpenTelemetry's Java agent in the clients, in turn within one run.
//!
//! Arguments pick brokers and loads by their names, as in `-- rabbitmq small`.

mod bare_reader;
#[allow(dead_code)]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use serde_json::Value;

use self::bare_reader::BareReader;
use self::support::agent::{Agent, Capture};
use self::support::artemis::Artemis;
use self::support::collector::Collector;
use self::support::rabbitmq::Rabbit;
use self::support::usage::{cpu_seconds, median, memory_megabytes};
use self::support::workload::Workload;
use self::support::{free_port, until};

const ROUNDS: usize = 5;
/// What the agent has not stored this long after the last reply, it has lost.
const LONGEST_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    /// Each has a responder, and each of the two has a connection.
    callers: u64,
    /// Of a request's body, in bytes.
    size: u64,
    /// The most open calls of one caller.
    window: u64,
    flows: u64,
}

const LOADS: [Load; 4] = [
    Load { name: "small", callers: 2, size: 256, window: 400, flows: 80_000 },
    Load { name: "medium", callers: 2, size: 16_000, window: 100, flows: 24_000 },
    Load { name: "large", callers: 2, size: 1_000_000, window: 4, flows: 600 },
    Load { name: "many", callers: 500, size: 256, window: 4, flows: 40_000 },
];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Unobserved,
    BareReader,
    Wire,
    JavaAgent,
}

const MODES: [(Mode, &str); 4] = [
    (Mode::Unobserved, "unobserved"),
    (Mode::BareReader, "bare reader"),
    (Mode::Wire, "wire"),
    (Mode::JavaAgent, "Java agent"),
];

struct Broker {
    name: &'static str,
    process: u32,
    port: u16,
    url_keys: String,
    script: &'static str,
}

#[derive(Default)]
struct Run {
    seconds: f64,
    broker_seconds: f64,
    client_seconds: f64,
    agent_seconds: f64,
    /// The share of the flows that are stored as `COMPLETED`.
    completed: f64,
    peak_megabytes: f64,
}

fn main() {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with('-')));
    let is_wanted = |name: &str, among: &[&str]| {
        words.iter().any(|word| word == name) || !words.iter().any(|word| among.contains(&&**word))
    };
    let loads =
        Vec::from_iter(LOADS.iter().filter(|it| is_wanted(it.name, &LOADS.map(|it| it.name))));
    let brokers = ["artemis", "rabbitmq"];
    if is_wanted("artemis", &brokers) {
        let artemis = Artemis::start("--tuned");
        let (process, port, url_keys) =
            (artemis.process.0.id(), artemis.port, format!("urls = {:?}", artemis.url("observer")));
        let broker = Broker { name: "Artemis", process, port, url_keys, script: "workload" };
        loads.iter().for_each(|load| report(&broker, load));
    }
    if is_wanted("rabbitmq", &brokers) {
        let rabbit = Rabbit::start("wire", "");
        let (process, port) = (rabbit.nodes.control("pid 1").parse().unwrap(), rabbit.amqp_port(1));
        let url_keys = format!(
            "urls = 'amqp://guest:guest@127.0.0.1:{port}/%2F'\nmanagement_urls = 'http://127.0.0.1:{}'",
            rabbit.http_port(1)
        );
        let broker =
            Broker { name: "RabbitMQ", process, port, url_keys, script: "rabbitmq-workload" };
        loads.iter().for_each(|load| report(&broker, load));
    }
}

/// The plain clients and the instrumented ones both stay connected, each to queues of their own.
fn attach(broker: &Broker, load: &Load, options: &[&str]) -> Workload {
    let mut workload =
        Workload::start(broker.script, options, &[("port", broker.port.to_string())]);
    for caller in 0..load.callers {
        let (queue, replies) =
            (queue(&workload, caller), format!("replies.{}.{caller}", workload.process_id()));
        let reply = if broker.name == "RabbitMQ" {
            workload.run(&format!("declare queue={queue}"));
            "exclusive".to_owned()
        } else {
            format!("queue:{replies}")
        };
        workload.run(&format!(
            "responder name=r{caller} queue={queue} correlate=correlation-id
            caller name=c{caller} reply={reply}"
        ));
    }
    workload
}

/// Many callers share a few services.
fn queue(workload: &Workload, caller: u64) -> String {
    format!("load.{}.{}", workload.process_id(), caller % 20)
}

fn report(broker: &Broker, load: &Load) {
    let collector = Collector::start(free_port(), false);
    let mut workloads = [&["--tuned"][..], &["--tuned", "--traces-to", &collector.url]]
        .map(|it| attach(broker, load, it));
    let mut run = |mode| {
        measure(
            mode,
            broker,
            load,
            &mut workloads[usize::from(mode == Mode::JavaAgent)],
            &collector,
        )
    };
    // Lets the JVMs compile their hot paths.
    for mode in [Mode::Unobserved, Mode::JavaAgent].repeat(3) {
        run(mode);
    }
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| MODES.map(|(mode, _)| run(mode))));

    let Load { size, callers, flows, .. } = load;
    println!(
        "{}: {flows} calls of {size} bytes on {} connections, the median of {ROUNDS} rounds",
        broker.name,
        2 * callers
    );
    println!(
        "{:<12}{:>9}{:>7}{:>14}{:>19}{:>9}{:>8}{:>21}",
        "",
        "flows/s",
        "kept",
        "range",
        "µs a flow: broker",
        "clients",
        "agent",
        "broker ÷ unobserved"
    );
    let per_flow = |seconds: f64| seconds * 1e6 / *flows as f64;
    for (index, (mode, name)) in MODES.into_iter().enumerate() {
        let each = |figure: fn(&Run, &Run) -> f64| {
            rounds.iter().map(move |round| figure(&round[index], &round[0]))
        };
        let kept = || each(|run, unobserved| unobserved.seconds / run.seconds);
        println!(
            "{name:<12}{:>9.0}{:>7.2}{:>14}{:>19.1}{:>9.1}{:>8.1}{:>21.2}",
            *flows as f64 / median(each(|run, _| run.seconds)),
            median(kept()),
            format!("{:.2} to {:.2}", kept().fold(f64::MAX, f64::min), kept().fold(0.0, f64::max)),
            per_flow(median(each(|run, _| run.broker_seconds))),
            per_flow(median(each(|run, _| run.client_seconds))),
            per_flow(median(each(|run, _| run.agent_seconds))),
            median(each(|run, unobserved| run.broker_seconds / unobserved.broker_seconds)),
        );
        if mode == Mode::Wire {
            println!(
                "{:<12}agent ÷ unobserved broker {:.2}; in its worst round {:.4} of the flows stored, {:.0} MB at the peak",
                "",
                median(each(|run, unobserved| run.agent_seconds / unobserved.broker_seconds)),
                each(|run, _| run.completed).fold(1.0, f64::min),
                each(|run, _| run.peak_megabytes).fold(0.0, f64::max),
            );
        }
    }
    println!();
}

fn measure(
    mode: Mode,
    broker: &Broker,
    load: &Load,
    workload: &mut Workload,
    collector: &Collector,
) -> Run {
    let settings = format!(
        "[[broker]]\n{}\n{}[otlp]\nendpoint = {:?}",
        broker.url_keys,
        Capture::Wire.key(),
        collector.url
    );
    let agent =
        (mode == Mode::Wire).then(|| Agent::in_own_session(&settings).with_status("OBSERVING"));
    let bare_reader = (mode == Mode::BareReader).then(|| BareReader::start(broker.port));
    let agent_seconds = || agent.as_ref().map_or(0.0, |agent| cpu_seconds(agent.process.0.id()));
    let processes = [broker.process, workload.process_id()];
    // The Java agent writes its own trace context.
    let trace = if mode == Mode::JavaAgent { "none" } else { "sampled" };
    let Load { callers, size, window, flows, .. } = *load;

    let (started, before, agent_before) =
        (Instant::now(), processes.map(cpu_seconds), agent_seconds());
    for caller in 0..callers {
        let (queue, count) = (queue(workload, caller), flows / callers);
        workload.run(&format!(
            "send caller=c{caller} queue={queue} count={count} size={size} window={window} correlation=unique trace={trace} background=true"
        ));
    }
    (0..callers)
        .for_each(|caller| drop(workload.run(&format!("await caller=c{caller} within=600000"))));
    let (seconds, after) = (started.elapsed().as_secs_f64(), processes.map(cpu_seconds));
    let mut run = Run {
        seconds,
        broker_seconds: after[0] - before[0],
        client_seconds: after[1] - before[1],
        ..Run::default()
    };

    if let Some(agent) = &agent {
        let (ended, query) =
            (Instant::now(), "SELECT total(completed) AS completed FROM route_stats");
        let is_done =
            |sums: &Value| sums["completed"] == flows as f64 || ended.elapsed() > LONGEST_LAG;
        run.completed =
            until(|| agent.sql(query).remove(0), is_done)["completed"].as_f64().unwrap()
                / flows as f64;
        run.peak_megabytes = memory_megabytes(agent.process.0.id(), "VmHWM");
        run.agent_seconds = agent_seconds() - agent_before;
        if run.completed < 1.0 {
            eprintln!(
                "gaps: {}",
                Value::from(
                    agent.sql(
                        "SELECT reason, sum(seconds) AS seconds FROM coverage_gaps GROUP BY 1"
                    )
                )
            );
        }
    }
    bare_reader.into_iter().for_each(BareReader::stop);
    assert_eq!(workload.run("fates summary=true")["UNANSWERED"], 0);
    workload.run("forget");
    run
}
