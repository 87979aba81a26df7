//! A replay's first messages, and what the agent makes of their fate.

use serde_json::json;

use super::{configure, dead_letters, declare, outcome, preview_replay, repairing};
use crate::support::artemis::Artemis;
use crate::support::workload::encoded;
use crate::support::{assert_says, let_pass, until};

crate::on_each_version!(
    the_trial_waits_for_a_slow_consumer_and_for_redeliveries_at_any_rate,
    other_messages_being_consumed_do_not_pass_the_trial,
    other_messages_deaths_do_not_stop_a_replay,
    deaths_count_in_whichever_queue_they_land,
);

fn the_trial_waits_for_a_slow_consumer_and_for_redeliveries_at_any_rate(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    for (name, redelivery_delay, consumer) in
        [("slow", 0, "delay=100 protocol=amqp"), ("redelivered", 2_000, "prefetch=0")]
    {
        declare(
            &mut workload,
            name,
            json!({"maxDeliveryAttempts": 2, "redeliveryDelay": redelivery_delay}),
        );
        dead_letters(&mut workload, name, "count=300");
        workload.run(&format!("responder name={name} queue={name} mode=rollback {consumer}"));
        let request = json!({"action": "replay", "queue": format!("{name}.dead"), "rate": 200});
        let job = agent.run_job(&agent.preview(request));
        assert_eq!(outcome(&job), "FAILED 20/0/0 of 300", "{name}");
        assert_says(&job["message"], &["20 of the 20", "died again"]);
    }
}

fn other_messages_being_consumed_do_not_pass_the_trial(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    let (replayed, live) = (encoded("n < 1000"), encoded("n >= 1000"));
    // The trial's messages wait, are in delivery, or are scheduled.
    for (name, holder) in [("busy.ready", ""), ("busy.held", "hang"), ("busy.delayed", "rollback")]
    {
        declare(&mut workload, name, json!({"maxDeliveryAttempts": 2, "redeliveryDelay": 600_000}));
        dead_letters(&mut workload, name, "count=50 protocol=amqp");
        workload
            .run(&format!("responder name={name}.live queue={name} mode=ignore selector={live}"));
        if !holder.is_empty() {
            workload.run(&format!(
                "responder name={name} queue={name} mode={holder} selector={replayed}"
            ));
        }
        let job = preview_replay(&agent, name);
        agent.start_job(&job);
        until(|| agent.job(&job), |job| job["done"] == 20);
        workload.run(&format!("fill queue={name} from=1000 count=100"));
        workload.wait_for_queue(name, "messagesAcknowledged", 100);
        let_pass(2_000);
        assert_eq!(outcome(&agent.job(&job)), "RUNNING 20/0/0 of 50", "{name}");
        agent.command(&["jobs", "cancel", job["id"].as_str().unwrap()]);
    }
}

fn other_messages_deaths_do_not_stop_a_replay(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    declare(&mut workload, "mixed", json!({"maxDeliveryAttempts": 1}));
    dead_letters(&mut workload, "mixed", "count=50 ids=false");
    // This one stays in the queue throughout, so that it is never empty.
    workload.run("fill queue=mixed from=500 count=1");
    workload.run(&format!(
        "responder name=bad queue=mixed mode=rollback selector={}",
        encoded("n >= 1000")
    ));
    let job = preview_replay(&agent, "mixed");
    agent.start_job(&job);
    until(|| agent.job(&job), |job| job["done"] == 20);
    workload.run("fill queue=mixed from=1000 count=40 ids=false");
    workload.wait_for_queue("mixed.dead", "messageCount", 70);
    workload.run(&format!(
        "responder name=good queue=mixed mode=ignore selector={}",
        encoded("n < 500")
    ));

    let job = until(|| agent.job(&job), |job| job["state"] != "RUNNING");
    assert_eq!(outcome(&job), "DONE 50/0/0 of 50");
    assert_eq!(job["diedAgain"], 0);
}

fn deaths_count_in_whichever_queue_they_land(broker: &Artemis) {
    let (agent, mut workload) = repairing(broker, "");
    let created = json!({"deadLetterAddress": "created", "autoCreateDeadLetterResources": true, "maxDeliveryAttempts": 1});
    let never_matching = format!("selector={}", encoded("n < 0"));
    for (name, settings, consumer, landing) in [
        ("lands.anew", created, "mode=rollback", "DLQ.lands.anew"),
        (
            "lands.expired",
            json!({"expiryDelay": 100, "expiryAddress": "lands.late"}),
            &never_matching,
            "lands.late",
        ),
    ] {
        workload.run("queue name=lands.late create=true");
        declare(&mut workload, name, json!({}));
        dead_letters(&mut workload, name, "count=10 ids=false protocol=amqp");
        dead_letters(&mut workload, name, "from=10 count=40 ids=false");
        configure(&mut workload, name, settings);
        workload.run(&format!("responder name={name} queue={name} {consumer}"));
        let job = agent.run_job(&preview_replay(&agent, name));
        assert_eq!(outcome(&job), "FAILED 20/0/0 of 50", "{name}");
        assert_says(&job["message"], &["20 of the 20", "died again"]);
        assert_eq!(workload.counter(landing, "messageCount"), 20);
    }
}
