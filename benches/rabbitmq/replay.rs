//! Replays 40,000 durable dead letters, against a dynamic shovel that moves the same.
//!
//! `BROKERSCOPE_BASELINE` names a second binary, such as an older release, to time in the same run.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::agent::program;
use crate::support::rabbitmq::{Rabbit, Vhost};
use crate::support::usage::{TRIAL_WAIT_SECONDS, median, memory_megabytes};
use crate::support::workload::Workload;

const COUNT: u64 = 40_000;
const ROUNDS: usize = 5;

/// One round of one program.
struct Timing {
    preview: f64,
    replay: f64,
    peak_megabytes: f64,
}

struct Round {
    shovel: f64,
    ours: Timing,
    baseline: Option<Timing>,
}

pub fn run() {
    let rabbit = Rabbit::start("replay", "");
    let baseline = std::env::var("BROKERSCOPE_BASELINE").ok();
    for (kind, arguments) in [
        ("classic", json!({})),
        ("quorum", json!({"x-queue-type": "quorum", "x-delivery-limit": -1})),
    ] {
        let vhost = rabbit.vhost(kind);
        vhost.queue("graves", arguments);
        let mut workload = vhost.workload();
        let mut round = || Round {
            shovel: shovel(&vhost, &mut workload),
            ours: replay(&program(), &vhost, &mut workload),
            baseline: baseline.as_deref().map(|program| replay(program, &vhost, &mut workload)),
        };
        let rounds: Vec<Round> = (0..ROUNDS).map(|_| round()).collect();
        let middle = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure));
        let working = |round: &Round| round.ours.replay - TRIAL_WAIT_SECONDS;
        println!(
            "{COUNT} dead letters in a {kind} queue, the median of {ROUNDS} rounds: a shovel takes {:.2} s, and a replay \
             less the trial's wait {:.2} s, {:.2} times that, after a preview of {:.2} s; the agent's peak is {:.1} MB",
            middle(&|it| it.shovel),
            middle(&working),
            middle(&|it| working(it) / it.shovel),
            middle(&|it| it.ours.preview),
            rounds.iter().map(|it| it.ours.peak_megabytes).fold(0.0, f64::max)
        );
        if let Some(baseline) = &baseline {
            let theirs = |round: &Round| round.baseline.as_ref().unwrap().replay;
            println!(
                "a replay by {baseline}: {:.2} s; ours less the trial's wait takes {:.2} times that",
                middle(&theirs),
                middle(&|it| working(it) / theirs(it))
            );
        }
    }
}

/// Each dies at once of its time to live, with the headers that the broker gives a dead letter.
fn bury_all(vhost: &Vhost, workload: &mut Workload) {
    vhost.delete("queues", "work");
    workload.run(&format!(
        "declare queue=work dead-letter=graves\nfill queue=work count={COUNT} size=256 ttl=0"
    ));
    workload.wait_for_queue("graves", "ready", COUNT);
}

fn shovel(vhost: &Vhost, workload: &mut Workload) -> f64 {
    bury_all(vhost, workload);
    let uri = format!("amqp:///{}", vhost.path);
    let shovel = json!({"src-uri": uri, "src-queue": "graves", "src-predeclared": true, "dest-uri": uri, "dest-queue": "work", "dest-predeclared": true, "ack-mode": "on-confirm"});
    let started = Instant::now();
    vhost.put("parameters/shovel", "back", json!({"value": shovel}));
    workload.wait_for_queue("work", "ready", COUNT);
    let seconds = started.elapsed().as_secs_f64();
    vhost.delete("parameters/shovel", "back");
    seconds
}

fn replay(program: &str, vhost: &Vhost, workload: &mut Workload) -> Timing {
    bury_all(vhost, workload);
    let agent = crate::program_with_defaults(program, vhost);
    let started = Instant::now();
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    let preview = started.elapsed().as_secs_f64();

    let started = Instant::now();
    agent.start_job(&job);
    while agent.sql("SELECT 1 FROM rr_job WHERE state = 'RUNNING'").len() == 1 {
        std::thread::sleep(Duration::from_millis(20));
    }
    let replay = started.elapsed().as_secs_f64();
    assert_eq!(agent.job(&job)["done"], COUNT);
    assert_eq!(["work", "graves"].map(|queue| workload.counter(queue, "ready")), [COUNT, 0]);
    Timing { preview, replay, peak_megabytes: memory_megabytes(agent.process.0.id(), "VmHWM") }
}
