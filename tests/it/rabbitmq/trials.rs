//! The first messages of a replay decide whether the rest follow.

use serde_json::{Value, json};

use super::{bury, mortal, on_each_rabbitmq, replay, work_and_graves};
use crate::support::agent::outcome;
use crate::support::rabbitmq::Rabbit;
use crate::support::until;

on_each_rabbitmq!(a_slow_consumer_that_has_prefetched_the_whole_trial_is_waited_for);

#[track_caller]
fn assert_stopped_by_trial(job: &Value) {
    assert_eq!(
        (outcome(job), &job["diedAgain"]),
        ("FAILED 20/0/0 of 50".to_owned(), &json!(20)),
        "{job}"
    );
}

fn a_slow_consumer_that_has_prefetched_the_whole_trial_is_waited_for(rabbit: &Rabbit) {
    for kind in ["classic", "quorum"] {
        let vhost = rabbit.vhost(&format!("slow-{kind}"));
        vhost.queue("graves", json!({}));
        mortal(&vhost, "work", json!({"x-queue-type": kind}));
        let (agent, mut workload) = (vhost.agent(""), vhost.workload());
        bury(&mut workload, "work", 50, "");
        workload.run("responder name=slow queue=work mode=reject delay=150");
        assert_stopped_by_trial(&replay(&agent, json!({})));
    }
}

#[test]
fn a_trial_passes_on_a_queue_that_is_never_empty_and_strangers_deaths_do_not_count() {
    let vhost = Rabbit::shared().vhost("busy");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "classic"));
    mortal(&vhost, "other", json!({}));
    bury(&mut workload, "work", 50, "");
    workload.run(
        "responder name=healthy queue=work delay=20 prefetch=5
         caller name=shop reply=exclusive
         send caller=shop queue=work count=1000000 window=10 background=true",
    );
    let job = agent.preview(json!({"action": "replay", "queue": "graves"}));
    agent.start_job(&job);
    until(|| agent.job(&job), |job| job["done"].as_u64() >= Some(20));
    workload.run("fill queue=other count=30 identical=true\nreject queue=other count=30");
    let job = until(|| agent.job(&job), |job| job["state"] != "RUNNING");
    assert_eq!(
        (outcome(&job), &job["diedAgain"]),
        ("DONE 50/0/0 of 50".to_owned(), &json!(0)),
        "{job}"
    );
}

#[test]
fn deaths_count_in_another_queue_than_the_source_and_after_a_delay_queue() {
    let vhost = Rabbit::shared().vhost("elsewhere");
    let (agent, mut workload) = (vhost.agent(""), work_and_graves(&vhost, "classic"));
    bury(&mut workload, "work", 50, "");
    let to =
        |queue: &str| json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue});
    let mut delay = to("elsewhere");
    delay["x-message-ttl"] = json!(3_000);
    vhost.delete("queues", "work");
    for (queue, arguments) in [("elsewhere", json!({})), ("delay", delay), ("work", to("delay"))] {
        vhost.queue(queue, arguments);
    }
    workload.run("responder name=broken queue=work mode=reject");
    assert_stopped_by_trial(&replay(&agent, json!({})));
    assert_eq!(["graves", "elsewhere"].map(|queue| workload.counter(queue, "ready")), [30, 20]);
}
