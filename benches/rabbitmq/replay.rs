//! Replays 40,000 durable dead letters, against a dynamic shovel that moves the same.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::rabbitmq::Rabbit;
use crate::support::usage::{median, memory_megabytes};
use crate::support::workload::Workload;

const COUNT: u64 = 40_000;
const ROUNDS: usize = 5;

pub fn run() {
    let rabbit = Rabbit::start("replay", "");
    for (kind, arguments) in [
        ("classic", json!({})),
        ("quorum", json!({"x-queue-type": "quorum", "x-delivery-limit": -1})),
    ] {
        let vhost = rabbit.vhost(kind);
        vhost.queue("graves", arguments);
        let (agent, mut workload) = (crate::agent_with_defaults(&vhost), vhost.workload());
        // Each dies at once of its time to live, with the headers that the broker gives a dead letter.
        let bury_all = |workload: &mut Workload| {
            vhost.delete("queues", "work");
            workload.run(&format!("declare queue=work dead-letter=graves\nfill queue=work count={COUNT} size=256 ttl=0"));
            workload.wait_for_queue("graves", "ready", COUNT);
        };
        let uri = format!("amqp:///{kind}");
        let shovel = json!({"src-uri": uri, "src-queue": "graves", "src-predeclared": true, "dest-uri": uri, "dest-queue": "work", "dest-predeclared": true, "ack-mode": "on-confirm"});
        let mut round = || {
            bury_all(&mut workload);
            let started = Instant::now();
            vhost.put("parameters/shovel", "back", json!({"value": shovel}));
            workload.wait_for_queue("work", "ready", COUNT);
            let shovelled = started.elapsed().as_secs_f64();
            vhost.delete("parameters/shovel", "back");

            bury_all(&mut workload);
            let started = Instant::now();
            let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
            let (preview, started) = (started.elapsed().as_secs_f64(), Instant::now());
            agent.start_job(&job);
            while agent.sql("SELECT 1 FROM rr_job WHERE state = 'RUNNING'").len() == 1 {
                std::thread::sleep(Duration::from_millis(20));
            }
            let replayed = started.elapsed().as_secs_f64();
            assert_eq!(agent.job(&job)["done"], COUNT);
            assert_eq!(
                ["work", "graves"].map(|queue| workload.counter(queue, "ready")),
                [COUNT, 0]
            );
            [shovelled, preview, replayed, replayed / shovelled]
        };
        let rounds: Vec<_> = (0..ROUNDS).map(|_| round()).collect();
        let [shovelled, preview, replayed, ratio] =
            std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
        println!(
            "{COUNT} dead letters in a {kind} queue, the median of {ROUNDS} rounds: a shovel takes {shovelled:.2} s, \
             and a replay {replayed:.2} s, {ratio:.2} times that, after a preview of {preview:.2} s; the agent's peak is {:.1} MB",
            memory_megabytes(agent.process.0.id(), "VmHWM")
        );
    }
}
